import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from capsnet_core import (
    DenseCapsules,
    PrimaryCapsules,
    dynamic_routing,
    margin_loss,
    route_by_gram,
    squash,
)


def plain_routing(votes, iterations, logits, weights, normalize, scale):
    """Route one example with loops, a vote at a time."""
    outputs, inputs, _ = votes.shape
    logits = logits.clone()
    for _ in range(iterations):
        coupling = torch.stack(
            [logits[:, i].softmax(0) * weights[:, i] for i in range(inputs)], dim=1
        )
        capsules = []
        for o in range(outputs):
            total = sum(coupling[o, i] * votes[o, i] for i in range(inputs)) / (
                coupling[o].sum() if normalize else 1
            )
            capsules.append(total.dot(total) / (1 + total.dot(total)) * total / total.norm())
            for i in range(inputs):
                logits[o, i] += scale * votes[o, i].dot(capsules[o])
    return torch.stack(capsules), coupling


@given(
    st.integers(0, 999),
    st.integers(1, 4),
    st.integers(1, 6),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0.0, 1.0, 10.0]),
)
def test_routing_equals_the_plain_loop(
    seed, outputs, inputs, iterations, normalize, shared, detach, scale
):
    torch.manual_seed(seed)
    votes = torch.randn(2, 1 if shared else outputs, inputs, 3, dtype=torch.float64)
    logits = torch.randn(2, outputs, inputs).double()
    weights = torch.rand(2, outputs, inputs).double()
    routed = dynamic_routing(votes, iterations, logits, weights, normalize, detach, scale)
    for row in range(2):
        own = votes[row].expand(outputs, -1, -1)
        expected = plain_routing(own, iterations, logits[row], weights[row], normalize, scale)
        torch.testing.assert_close((routed.capsules[row], routed.coupling[row]), expected)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 6), st.integers(1, 5))
def test_routing_by_the_gram_matrix_equals_routing_the_votes(seed, outputs, inputs, iterations):
    torch.manual_seed(seed)
    votes = 3 * torch.randn(2, 1, 1, inputs, 3, dtype=torch.float64)
    logits = torch.randn(2, 5, outputs, inputs).double()
    logits[:, 0, 1:] = -torch.inf
    weights = torch.randn(2, 5, 1, inputs).double().relu()
    expected = dynamic_routing(votes, iterations, logits, weights, normalize=True).coupling
    shares = route_by_gram((votes @ votes.mT)[:, 0], iterations, logits, weights)
    torch.testing.assert_close(shares * weights, expected)


def test_every_prefix_at_once_equals_each_prefix_alone():
    torch.manual_seed(0)
    votes = torch.randn(2, 1, 1, 7, 4)
    logits = torch.randn(2, 7, 3, 7)
    together = dynamic_routing(
        votes, logits=logits, weights=torch.ones(7, 7).tril()[:, None]
    ).capsules
    for end in range(1, 8):
        alone = dynamic_routing(votes[:, 0, :, :end], logits=logits[:, end - 1, :, :end]).capsules
        torch.testing.assert_close(together[:, end - 1], alone)


def test_each_inputs_coupling_sums_to_one_over_outputs():
    coupling = dynamic_routing(torch.randn(3, 5, 4)).coupling
    torch.testing.assert_close(coupling.sum(dim=0), torch.ones(5))


@pytest.mark.parametrize("normalize", [False, True])
def test_an_inactive_output_gets_nothing_and_gradients_stay_finite(normalize):
    votes = torch.randn(2, 5, 4, requires_grad=True)
    routed = dynamic_routing(votes, logits=torch.tensor([[0.0], [-torch.inf]]), normalize=normalize)
    routed.capsules.sum().backward()
    assert not routed.coupling[1].any()
    assert not routed.capsules[1].any()
    assert votes.grad.isfinite().all()


def test_detach_treats_the_agreement_as_a_constant():
    votes = torch.randn(3, 5, 4, requires_grad=True)
    routed = dynamic_routing(votes, detach=True)
    fixed = squash((routed.coupling.detach()[..., None] * votes).sum(dim=1))
    gradients = [
        torch.autograd.grad(capsules.sum(), votes)[0]
        for capsules in (routed.capsules, fixed, dynamic_routing(votes).capsules)
    ]
    torch.testing.assert_close(gradients[0], gradients[1])
    assert not torch.allclose(gradients[0], gradients[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [0.0, 1e-30, 1e4])
@pytest.mark.parametrize("dim", [1, 3, 7, 16])
def test_squash_is_safe_at_the_extremes(dtype, value, dim):
    vectors = torch.full((2, dim), value, dtype=dtype, requires_grad=True)
    squashed = squash(vectors)
    squashed.sum().backward()
    assert squashed.dtype == dtype
    assert vectors.grad.isfinite().all()
    assert (squashed.double().norm(dim=-1) <= 1).all()


def test_squash_follows_the_formula():
    torch.testing.assert_close(squash(torch.tensor([3.0, 4.0])), torch.tensor([0.6, 0.8]) * 25 / 26)


@pytest.mark.parametrize("iterations", [1, 2, 3, 5])
def test_every_layer_parameter_gets_a_gradient(iterations):
    layers = torch.nn.Sequential(
        PrimaryCapsules(2, 3, 4, kernel_size=3), DenseCapsules(12, 4, 5, 6, iterations=iterations)
    )
    layers(torch.randn(2, 2, 5, 5)).capsules.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layers.parameters())


def test_votes_use_a_matrix_for_each_pair():
    layer = DenseCapsules(3, 4, 5, 6)
    capsules = torch.randn(2, 3, 4)
    torch.testing.assert_close(
        layer.votes(capsules)[1, 4, 2], capsules[1, 2] @ layer.weight[2, :, 4]
    )


def test_a_large_batch_is_routed_as_a_whole_would_be():
    layer = DenseCapsules(3, 4, 5, 6, agreement_scale=0.5)
    inputs = torch.randn(101, 3, 4)
    whole = dynamic_routing(layer.votes(inputs), agreement_scale=0.5)
    torch.testing.assert_close(layer(inputs), whole)


def test_a_detached_layer_gives_the_same_capsules_and_learns_through_the_last_sum_alone():
    layer = DenseCapsules(3, 4, 5, 6, detach=True)
    inputs = torch.randn(2, 3, 4)
    votes = layer.votes(inputs)
    exact = dynamic_routing(votes)
    last_sum = squash((exact.coupling.detach()[..., None] * votes).sum(dim=2))
    capsules = layer(inputs).capsules
    torch.testing.assert_close(capsules, exact.capsules)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), layer.weight) for each in (capsules, last_sum))
    )


def test_margin_loss_value():
    loss = margin_loss(torch.tensor([[0.5, 0.3, 0.05]]), torch.tensor([[1, 0, 0]]))
    assert loss.item() == pytest.approx(0.4**2 + 0.5 * 0.2**2)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="iterations"):
        dynamic_routing(torch.ones(2, 2, 2), iterations=0)
    with pytest.raises(ValueError, match="0/1 labels"):
        margin_loss(torch.ones(4, 10), torch.arange(4))
