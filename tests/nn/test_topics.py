"""The topic tower against the same formulas, written for one history with loops."""

import pytest
import torch
from torch.nn.functional import normalize

import capsnet_core
from mindrec.nn import topics
from mindrec.nn.tower import Clicks
from tests.nn.test_towers import as_row, tower, whole


def unit(vectors):
    return normalize(vectors, dim=-1)


def plain_seeds(units, weights, count):
    def density(click):
        return weights[click].sqrt() * (weights * (units @ units[click]).relu() ** 2).sum()

    def covered(click):
        return max([0.0, *(units[click] @ units[seed] for seed in seeds)])

    seeds = []
    for _ in range(count):
        seeds.append(
            max(range(len(units)), key=lambda click: density(click) * (1 - covered(click)) ** 2)
        )
    return seeds


def plain_shares(units, weights, architecture):
    """Return each click's share in each topic, as `[K, clicks]`."""
    votes = topics.SHARPNESS * units
    logits = []
    for seed in plain_seeds(units, weights, architecture.interests):
        logits.append(votes @ units[seed])
    for _ in range(architecture.iterations):
        shares = torch.stack(logits).softmax(dim=0)
        for number, coupling in enumerate(shares * weights):
            mean = coupling @ votes / coupling.sum()
            logits[number] = logits[number] + votes @ (mean * mean.norm() / (1 + mean @ mean))
    return shares


def plain_merged(shares, units, weights):
    """Each topic joins the first that points its way, or the one which that has joined."""
    directions = unit((shares * weights) @ units)
    owners = []
    merged = torch.zeros_like(shares)
    for number, direction in enumerate(directions):
        first = next(
            other
            for other in range(number + 1)
            if directions[other] @ direction >= topics.SAME_TOPIC
        )
        owners.append(number if first == number else owners[first])
        merged[owners[-1]] += shares[number]
    return merged[sorted(set(owners))]


def plain_interests(network, vectors, kinds, profile):
    architecture = network.architecture
    states = network.lengthened(vectors)
    logits = torch.zeros(len(vectors), 2)
    if network.kinds is not None:
        states = states + network.kinds[kinds, :-2]
        logits = network.kinds[kinds, -2:]
    encoded = states
    if network.encoder is not None:
        encoded = network.encoder(
            states[None], torch.arange(1, len(states) + 1)[None], len(states)
        )[0]
    vectors, states, encoded, logits = (
        each[-network.reach :] for each in (vectors, states, encoded, logits)
    )
    slow, fast = (network.prior[: len(vectors)].flip(0) + logits).softmax(dim=0).T

    recent = network.context_vote(fast @ encoded) + network.newest_gate * encoded[-1]
    context = unit(network.head(recent + profile) + recent)
    a, b, c, d = network.mix
    interests = []
    even = 1 / architecture.interests
    for share in plain_merged(plain_shares(unit(vectors), slow, architecture), unit(vectors), slow):
        topic = unit((share * slow) @ states @ network.topic_vote)
        strength = 1 + c * (share @ slow - even) + d * (share @ fast - even)
        interests.append(unit(a * context + b * topic) * strength / architecture.temperature)
    return torch.stack(interests)


@pytest.mark.parametrize("kinds", [0, 3])
@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("length", [1, 4, 17, 40])
def test_the_tower_equals_the_plain_formulas(kinds, layers, length):
    network = tower("default", kinds, encoder_layers=layers, window=40)
    clicks = as_row(torch.randn(length, 8))
    profile = torch.randn(8)
    vectors, active, _ = network(clicks, torch.tensor([length]), profile[None])
    expected = plain_interests(network, clicks.vectors[0], clicks.kinds[0], profile)
    torch.testing.assert_close(vectors[active], expected, atol=2e-3, rtol=1e-3)


def test_the_routing_is_capsnet_cores(monkeypatch):
    calls = []

    def watched(*arguments, **options):
        calls.append(arguments)
        return capsnet_core.route_by_gram(*arguments, **options)

    assert topics.route_by_gram is capsnet_core.route_by_gram
    monkeypatch.setattr(topics, "route_by_gram", watched)
    whole(tower("default"), torch.randn(9, 8))
    assert len(calls) == 1


def test_clicks_of_one_topic_share_an_interest_whatever_their_ages():
    network = tower("default")
    topic = torch.arange(16) % 4
    interests = whole(network, torch.eye(8)[topic] + 0.1 * torch.randn(16, 8))
    owners = interests.coupling[0, :, -16:].argmax(dim=0)
    assert sorted(owners[:4].tolist()) == [0, 1, 2, 3]
    assert owners.equal(owners[:4][topic])


def test_the_kind_of_an_event_counts_and_an_unlearned_kind_is_no_kind():
    network = tower("default", 2)
    vectors = torch.randn(1, 5, 8)

    def interests(kinds):
        return network(Clicks(vectors, kinds), torch.tensor([5]), torch.zeros(1, 8)).vectors

    assert not torch.allclose(
        interests(torch.full((1, 5), 1)), interests(torch.full((1, 5), 2)), atol=1e-3
    )
    assert interests(torch.full((1, 5), 3)).equal(interests(None))


@pytest.mark.parametrize("layers", [0, 1])
def test_a_position_with_a_hidden_history_is_a_user_without_clicks(layers):
    network = tower("default", encoder_layers=layers)
    profiles = torch.randn(16, 8)
    blind = torch.ones(1, 16, dtype=torch.bool)
    trained = network.prefixes(
        as_row(torch.randn(16, 8)), torch.arange(1, 17)[None], profiles, blind
    )
    asked = network(Clicks(torch.randn(16, 1, 8)), torch.zeros(16, dtype=torch.long), profiles)
    torch.testing.assert_close(trained.vectors, asked.vectors, atol=2e-4, rtol=1e-4)
