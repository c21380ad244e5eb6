import numpy as np
import pytest
import torch

from mindrec import Config
from mindrec.config import LogShape, resolve
from mindrec.data.features import Features
from mindrec.nn.layers import Dropout, Relu, attention_weights, inverse_length, with_length
from mindrec.nn.network import Network
from mindrec.nn.tower import Clicks

VARIANTS = [
    ("default", {"encoder_layers": 0}),
    ("default", {"encoder_layers": 2, "window": 48}),
    ("default", {"encoder_layers": 0, "kinds": 3}),
    ("default", {"encoder_layers": 1, "kinds": 3, "window": 40}),
    (
        "default",
        {
            "adaptive_interests": True,
            "recency_prior": False,
            "residual": False,
            "similarity": "dot",
        },
    ),
    ("default", {"encoder_layers": 0, "extractor": "b2i"}),
    ("default", {"encoder_layers": 2, "extractor": "b2i", "window": 48}),
    ("default", {"encoder_layers": 1, "extractor": "none", "window": 48}),
    ("paper", {}),
    ("comirec-dr", {}),
    ("comirec-sa", {}),
]


def tower(preset, kinds=0, **settings):
    torch.manual_seed(0)
    config = Config.preset(preset, **{"dim": 8, "window": 20, **settings})
    architecture = resolve(config, LogShape(10, 10, 100)).architecture
    user_tower = (
        Network(architecture, Features(1), Features(1), kinds).users.eval().requires_grad_(False)
    )
    # Some weights start at zero, which would hide their paths.
    for weight in user_tower.parameters():
        weight += 0.1 * torch.randn_like(weight)
    return user_tower


def as_row(clicks):
    """Make a row of clicks. A kind is derived from the vector, so slicing keeps them together."""
    return Clicks(clicks[None], (clicks[None, :, :3] > 0).sum(dim=-1))


def whole(user_tower, clicks, length=None):
    """Return the interests of one history, of which the last `length` clicks are real."""
    return user_tower(as_row(clicks), torch.tensor([length or len(clicks)]), torch.zeros(1, 8))


@pytest.mark.parametrize(("preset", "settings"), VARIANTS)
def test_prefix_routing_of_a_packed_row_equals_each_history_alone(preset, settings):
    user_tower = tower(preset, **settings)
    clicks = torch.randn(48, 8)
    counts = torch.cat([torch.arange(1, 6), torch.arange(1, 44)])
    packed = user_tower.prefixes(as_row(clicks), counts[None], torch.zeros(48, 8))
    for end, count in enumerate(counts.tolist()):
        alone = whole(user_tower, clicks[end + 1 - count : end + 1])
        torch.testing.assert_close(packed.vectors[end], alone.vectors[0], atol=2e-4, rtol=1e-4)
        assert packed.active[end].equal(alone.active[0])


@pytest.mark.parametrize(("preset", "settings"), VARIANTS)
@pytest.mark.parametrize("cut", [2, 21])
def test_no_prefix_sees_a_later_click(preset, settings, cut):
    user_tower = tower(preset, **settings)
    clicks = torch.randn(48, 8)
    changed = torch.cat([clicks[:cut], torch.randn(48 - cut, 8)])
    before, after = (
        user_tower.prefixes(as_row(row), torch.arange(1, 49)[None], torch.zeros(48, 8)).vectors
        for row in (clicks, changed)
    )
    torch.testing.assert_close(before[:cut], after[:cut])
    assert not torch.allclose(before[cut], after[cut], atol=1e-3)


@pytest.mark.parametrize(("preset", "settings"), VARIANTS)
@pytest.mark.parametrize("width", [5, 50])
def test_padding_changes_nothing(preset, settings, width):
    user_tower = tower(preset, **settings)
    padded = torch.randn(width, 8) * 100
    padded[-3:] /= 100
    torch.testing.assert_close(
        whole(user_tower, padded, 3).vectors,
        whole(user_tower, padded[-3:]).vectors,
        atol=2e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("clicks", "active"), [(1, 1), (2, 1), (3, 1), (4, 2), (7, 2), (8, 3), (16, 4), (40, 4)]
)
def test_the_adaptive_count(clicks, active):
    interests = whole(tower("paper"), torch.randn(clicks, 8))
    assert interests.active[0].tolist() == [True] * active + [False] * (4 - active)
    assert not interests.coupling[0, active:].any()


@pytest.mark.parametrize("power", [1.0, 2.0, 50.0, torch.inf])
def test_attention_keeps_the_sign_and_skips_inactive_interests(power):
    weights = attention_weights(
        torch.tensor([-3.0, 1.0, 9.0]), torch.tensor([True, True, False]), power
    )
    assert weights[1] > weights[0]
    assert weights[2] == 0
    assert weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("shape", [(), (5, 3, 1)])
def test_with_length_has_the_gradients_of_its_formula(shape):
    torch.manual_seed(0)
    vectors = torch.randn(5, 3, 8, dtype=torch.float64).index_fill(0, torch.tensor(2), 0)
    inputs = [vectors.requires_grad_(), torch.randn(shape, dtype=torch.float64).requires_grad_()]
    results = with_length(*inputs), vectors * inputs[1] * inverse_length(vectors)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.sin().sum(), inputs) for result in results)
    )


def test_an_item_has_one_vector_everywhere(model):
    table = model.engine.table
    items = model.engine.trained.network.items
    torch.testing.assert_close(items(torch.tensor([5, 9])), table[[5, 9]])
    np.testing.assert_array_equal(model.engine.index.index.reconstruct_n(), table)
    assert not torch.allclose(
        torch.nn.functional.normalize(items.ids.weight, dim=-1), table, atol=0.01
    )


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_fast_layers_match_torchs(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(999, 101)).numpy()
    assert np.mean(dropped == 0) == pytest.approx(rate, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    values = torch.randn(50)
    assert Relu()(values).equal(values.relu())
