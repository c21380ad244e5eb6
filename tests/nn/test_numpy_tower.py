import numpy as np
import pytest
import torch

from mindrec.data.sequences import Sequences
from mindrec.nn.network import infer_interests
from mindrec.nn.numpy_tower import NumpyTopicTower
from tests.nn.test_towers import VARIANTS, tower

TOPIC_VARIANTS = [
    *(settings for name, settings in VARIANTS if name == "default" and "extractor" not in settings),
    {"encoder_layers": 2, "window": 48, "dim": 64, "interests": 7, "iterations": 1},
    {"encoder_layers": 1, "window": 5, "interests": 1, "kinds": 2},
]


@pytest.mark.parametrize("settings", TOPIC_VARIANTS)
@pytest.mark.parametrize("has_kinds", [False, True])
def test_the_numpy_tower_equals_the_torch_one(settings, has_kinds):
    reference = tower("default", **settings)
    dim = reference.architecture.dim
    rng = np.random.default_rng(0)
    # Three clusters, so that some topics are merged and some are not.
    table = torch.randn(3, dim).repeat(20, 1) + 0.6 * torch.randn(60, dim)
    reference.centre_on(table, np.ones(60))
    lengths = [0, 1, 3, 4, 5, 17, 32, 33, 48, 70]
    items = rng.integers(60, size=sum(lengths))
    kinds = rng.integers(6, size=len(items), dtype=np.uint8) if has_kinds else None
    histories = Sequences.from_lengths(items, lengths, kinds=kinds)
    profiles = torch.randn(len(lengths), dim)
    expected = infer_interests(reference, table, histories, profiles).searchable().numpy()

    fast = NumpyTopicTower(reference)
    for rows in [np.arange(len(lengths)), *np.arange(len(lengths))[:, None]]:
        found = fast(table.numpy(), histories.take(rows), profiles.numpy()[rows])
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected[rows], atol=5e-4, rtol=1e-4)
