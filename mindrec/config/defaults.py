"""Rules that choose, from a log's size and density, the settings that a user left at None.

Every rule is continuous, so that a log that grows a little gets nearly the same model.
docs/model.md gives the reasons.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mindrec.config.resolved import Settings
from mindrec.config.settings import Config

# A smaller log trains in seconds anyway, and has too few steps to make up for a shortcut.
MIN_SHORTCUT_EVENTS = 40_000


class LogShape(NamedTuple):
    """The figures of a log that the defaults depend on."""

    users: int
    items: int  # with at least one event
    events: int
    basket_share: float = 0.0  # the share of events with the same time as the user's previous one


def resolve(config: Config, shape: LogShape) -> Settings:
    """Return the config's settings, with each None replaced by a value that suits the log."""
    per_user = shape.events / shape.users
    per_item = shape.events / shape.items

    layers = _encoder_layers(shape) if config.encoder_layers is None else config.encoder_layers
    depth = min(layers, 2)
    # Near 0 for a log with some equal times, and near 1 for one that is made of baskets.
    baskets = shape.basket_share**4
    base_epochs = _between(3, 14 * (100_000 / shape.events) ** 0.7, 14)
    saved = 0.0
    if takes_shortcuts(config, shape.events):
        # Starting from co-occurrence saves about half of the base epochs.
        phased_in = min(1, 2 * (shape.events / MIN_SHORTCUT_EVENTS - 1))
        saved = phased_in * _between(1.2, 7 * (100_000 / shape.events) ** 0.7, 7)
    epochs = (base_epochs * (1 + depth) - saved) / (1 + baskets / 4)
    # Long histories use several later clicks as targets, unless an encoder can learn their order.
    lookahead = _between(1, per_user / 30, 3) ** (1 - depth / 2)
    # More items need wider vectors, until the table's memory and the search's time matter more.
    width = min(1.1 * shape.items**0.5 + 16 * layers, 32_000_000 / shape.items)
    dim = 16 * round(_between(64, width, 128) / 16)
    # Telling one item from more others takes a wider range of scores.
    temperature = _between(0.07, 0.08 * (12_500 / shape.items) ** 0.25, 0.08)

    chosen: dict[str, Any] = {
        "dim": dim,
        "negatives": 8 * dim,
        "encoder_layers": round(layers),
        "window": round(_between(24, 14 + 3.5 * per_user**0.5, 60) * (1 + 0.3 * depth)),
        "temperature": 1.0 if config.similarity == "dot" else round(temperature, 3),
        "attention_power": 3.0 if config.attention == "calibrated" else None,
        "balance": 0.0 if config.extractor == "topics" else 0.3,
        "dropout": round(_between(0.15, 0.5 - 0.15 * math.log(per_item / 12), 0.5), 2),
        "mask_seen": True,
        "horizon": round(lookahead * 64**baskets),
        "epochs": None if config.time_budget else round(epochs),
        "batch_size": max(64, min(1024, shape.events // 100), min(4096, shape.events // 1000)),
        "learning_rate": round(_between(0.004, 0.008 * (60 / per_item) ** 0.5, 0.008), 4),
    }
    missing = {name: value for name, value in chosen.items() if getattr(config, name) is None}
    if config.text_model and Path(config.text_model).is_dir():
        # Servers and updates may run in another directory.
        missing["text_model"] = str(Path(config.text_model).absolute())
    return Settings.of(replace(config, **missing))


def takes_shortcuts(config: Config, events: int) -> bool:
    """Return whether `fit` starts from co-occurrence, and may train one network in place of two.

    Both need item vectors of unit length, so the published presets are trained as published.
    """
    return config.warm_start and config.similarity == "cosine" and events >= MIN_SHORTCUT_EVENTS


def _encoder_layers(shape: LogShape) -> float:
    """Return the encoder's depth, unrounded so that the rules that use it stay continuous."""
    # An encoder learns from the order of events, which short histories and baskets don't have.
    per_user = shape.events / shape.users
    ordered_events = shape.events * (1 - shape.basket_share) * min(1, per_user / 50) ** 2
    return math.log2(_between(1, ordered_events / 125_000, 4))


def _between(low: float, value: float, high: float) -> float:
    return max(low, min(value, high))
