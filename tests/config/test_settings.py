import json
import math
from dataclasses import asdict, fields
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from mindrec import Config, ConfigError
from mindrec.config import PRESETS, LogShape, resolve
from mindrec.data.interactions import Interactions
from mindrec.kinds import Number

SHAPE = LogShape(1000, 500, 40_000)
KINDS = {each.name: each.metadata["kind"] for each in fields(Config)}
RANGES = {name: (kind.low, kind.high) for name, kind in KINDS.items() if isinstance(kind, Number)}
# From 1,000 events to 100 million, 2% at a time.
SIZES = np.geomspace(1e3, 1e8, 580).astype(int).tolist()
GROWING_LOGS = {
    "more users": [LogShape(events // 40, 300, events) for events in SIZES],
    "longer histories": [LogShape(500, 300, events) for events in SIZES],
    "more of everything": [LogShape(events // 8, events // 15, events, 0.3) for events in SIZES],
    "more baskets": [
        LogShape(4000, 3000, 400_000, share) for share in np.linspace(0, 1, 400).tolist()
    ],
}


def test_every_setting_has_help():
    assert [each.name for each in fields(Config) if not each.metadata.get("help")] == []
    assert [each.name for each in fields(Config) if f" {each.name}: " not in Config.__doc__] == []


@pytest.mark.parametrize("name", RANGES)
def test_a_range_holds_at_both_ends(name):
    low, high = RANGES[name]
    for value in (low, high):
        assert getattr(Config(**{name: value}), name) == value
    for value in (low - 1, high + 1) if math.isfinite(high) else (low - 1,):
        with pytest.raises(ConfigError, match=f"{name} must be"):
            Config(**{name: value})


@pytest.mark.parametrize(
    "settings",
    [
        {"dim": 8.5},
        {"dim": True},
        {"interests": None},
        {"dropout": float("nan")},
        {"extractor": "b2"},
        {"residual": 1},
        {"dims": 8},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Config.preset("default", **settings)


def test_numpys_numbers_survive_json():
    config = Config(dim=np.int64(8), dropout=np.float32(0.5))
    assert Config(**json.loads(json.dumps(asdict(config)))) == config


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("changes", [{}, {"time_budget": 60}])
def test_resolving_leaves_nothing_open_and_holds_on_another_log(preset, changes):
    settings = resolve(Config.preset(preset, **changes), SHAPE)
    assert [
        name for part in settings for name, value in asdict(part).items() if value is None
    ] == []
    assert resolve(settings.as_config(), LogShape(10**5, 10**4, 10**7, 0.9)) == settings


def test_what_a_user_sets_is_kept_even_if_zero():
    given = {"dim": 9, "dropout": 0.0, "negatives": 0, "encoder_layers": 0, "mask_seen": False}
    resolved = resolve(Config(**given), LogShape(6000, 3000, 10**6)).as_config()
    assert {name: getattr(resolved, name) for name in given} == given


def test_a_time_budget_alone_sets_no_limit_on_epochs():
    assert resolve(Config(time_budget=60), SHAPE).as_config().epochs is None


@pytest.mark.parametrize("log", GROWING_LOGS)
@pytest.mark.parametrize("layers", [0, 2])
def test_no_default_jumps_when_a_log_grows_a_little(log, layers):
    configs = [
        asdict(resolve(Config(encoder_layers=layers), shape).as_config())
        for shape in GROWING_LOGS[log]
    ]
    for before, after in pairwise(configs):
        for name in (name for name in before if before[name] != after[name]):
            assert name in RANGES
            rounding = {"dim": 16, "negatives": 8 * 16}.get(
                name, int(isinstance(before[name], int))
            )
            assert after[name] == pytest.approx(before[name], rel=0.1, abs=rounding), name


@pytest.mark.parametrize("log", GROWING_LOGS)
def test_an_encoder_comes_one_layer_at_a_time(log):
    layers = [resolve(Config(), shape).architecture.encoder_layers for shape in GROWING_LOGS[log]]
    assert np.abs(np.diff(layers)).max() <= 1


def test_a_logs_shape():
    events = pd.DataFrame(
        {"user_id": [1, 1, 1, 2], "item_id": [5, 6, 5, 5], "timestamp": [1, 2, 2, 2]}
    )
    assert Interactions.of(events).shape()[:4] == (2, 2, 4, 0.25)


def test_baskets_get_a_longer_horizon():
    clicks, baskets = (
        resolve(Config(), SHAPE._replace(basket_share=share)).schedule for share in (0.0, 0.95)
    )
    assert baskets.horizon > 5 * clicks.horizon
