"""Settings, presets, and the rules that fit the open settings to the data."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from mindrec.errors import ConfigError
from mindrec.limits import require_choice, require_number

CHOICES = {
    "extractor": ("b2i", "comirec-dr", "comirec-sa", "none"),
    "attention": ("calibrated", "paper"),
    "similarity": ("cosine", "dot"),
}
# Whole-number bounds mark a whole-number setting.
RANGES: dict[str, tuple[float, float]] = {
    "interests": (1, 64),
    "dim": (2, 2048),
    "window": (1, 2048),
    "iterations": (1, 20),
    "encoder_layers": (0, 24),
    "attention_power": (0.01, 1000.0),
    "balance": (0.0, 100.0),
    "temperature": (0.001, 100.0),
    "dropout": (0.0, 0.95),
    "negatives": (0, 1_000_000),
    "horizon": (1, 10_000),
    "epochs": (1, 100_000),
    "batch_size": (1, 1_048_576),
    "learning_rate": (1e-9, math.inf),
    "patience": (1, 100_000),
    "time_budget": (0.001, 1e8),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """How a `Recommender` is built and trained. A setting left at None is chosen from the data by `fit`."""

    interests: int = 4
    dim: int | None = None
    window: int | None = None
    extractor: str = "b2i"
    iterations: int = 3
    adaptive_interests: bool = False
    recency_prior: bool = True
    residual: bool = True
    encoder_layers: int | None = None
    attention: str = "calibrated"
    attention_power: float | None = None
    balance: float = 0.3
    similarity: str = "cosine"
    temperature: float | None = None
    dropout: float | None = None
    negatives: int | None = None
    mask_seen: bool | None = None
    horizon: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    patience: int = 4
    time_budget: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if name in CHOICES:
                require_choice(name, value, CHOICES[name])
            elif name not in RANGES:
                if not isinstance(value, bool):
                    raise ConfigError(f"{name} must be True or False, not {value!r}")
            else:
                low, high = RANGES[name]
                require_number(name, value, low, high, whole=isinstance(low, int))
                # NumPy's numbers would not survive JSON.
                object.__setattr__(self, name, type(low)(value))

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Config":
        """One of "default", "large", "paper", "comirec-dr" and "comirec-sa", with any settings changed."""
        require_choice("preset", name, PRESETS)
        for setting in changes:
            require_choice("setting", setting, [field.name for field in fields(cls)])
        return cls(**{**PRESETS[name], **changes})


_PUBLISHED: dict[str, Any] = {
    "dim": 64,
    "window": 20,
    "recency_prior": False,
    "residual": False,
    "encoder_layers": 0,
    "attention": "paper",
    "balance": 0.0,
    "similarity": "dot",
    "dropout": 0.0,
    "horizon": 1,
    "negatives": 512,
    "mask_seen": False,
    "learning_rate": 0.004,
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "large": {"dim": 128, "negatives": 4096, "epochs": 60, "patience": 8},
    "paper": {**_PUBLISHED, "adaptive_interests": True},
    "comirec-dr": {**_PUBLISHED, "extractor": "comirec-dr"},
    "comirec-sa": {**_PUBLISHED, "extractor": "comirec-sa"},
}


class LogShape(NamedTuple):
    users: int
    items: int
    events: int
    repeat_share: float = 0.0  # of clicks on an item that the user has clicked before
    basket_share: float = 0.0  # of clicks with the same timestamp as the user's click before


def fit_to_data(config: Config, shape: LogShape) -> Config:
    """Fill the open settings from the log's size and density. docs/model.md gives the reasons."""
    long_histories, dense = shape.events / shape.users >= 30, shape.events / shape.items >= 80
    layers = config.encoder_layers
    if layers is None:
        layers = 2 if long_histories and shape.events >= 500_000 else 0
    # A small sparse log has few steps to train, and so the time for wider vectors and more negatives.
    wide = not long_histories and 50_000 <= shape.events <= 400_000
    long_but_sparse = long_histories and not dense
    chosen: dict[str, Any] = {
        "dim": 128 if wide else 64,
        "negatives": 1024 if wide else 512,
        "encoder_layers": layers,
        "window": (96 if layers else 50) if long_histories else 24,
        "temperature": 1.0 if config.similarity == "dot" else 0.11 if long_but_sparse else 0.08,
        "attention_power": 3.0 if config.attention == "calibrated" else None,
        "dropout": 0.2 if dense else 0.5 if wide else 0.4,
        "mask_seen": shape.repeat_share < 0.01,
        "horizon": 200 if shape.basket_share > 0.8 else 3 if long_histories else 1,
        "epochs": None if config.time_budget else min(14, max(2 if dense else 5, round(12e6 / shape.events))),
        "batch_size": max(64, min(1024, shape.events // 100), min(4096, shape.events // 1000)),
        "learning_rate": 0.004 if (long_histories and dense) or layers else 0.008,
    }
    return replace(config, **{name: value for name, value in chosen.items() if getattr(config, name) is None})
