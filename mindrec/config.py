"""Settings, presets, and the rules that fit the open settings to the data."""

import math
import os, json
from dataclasses import dataclass, fields, replace
from typing import Any

from mindrec.errors import ConfigError
from mindrec.limits import require_choice, require_number

X = json.loads(os.environ.get("X", "{}"))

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
    "attention_power": (0.0, math.inf),
    "temperature": (0.001, 100.0),
    "dropout": (0.0, 0.95),
    "negatives": (0, 1_000_000),
    "horizon": (1, 64),
    "specialization": (0.0, 1.0),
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
    dim: int = 64
    window: int | None = None
    extractor: str = "b2i"
    iterations: int = 3
    adaptive_interests: bool = False
    recency_prior: bool = True
    residual: bool = True
    encoder_layers: int | None = None
    attention: str = "calibrated"
    attention_power: float | None = None
    specialization: float = 0.0
    similarity: str = "cosine"
    temperature: float | None = None
    dropout: float | None = None
    negatives: int = 512
    horizon: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.004
    patience: int = 5
    time_budget: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in CHOICES:
                require_choice(name, value, CHOICES[name])
            elif name not in RANGES:
                if not isinstance(value, bool):
                    raise ConfigError(f"{name} must be True or False, not {value!r}")
            elif value is not None or field.default is not None:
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
    "window": 20,
    "recency_prior": False,
    "residual": False,
    "encoder_layers": 0,
    "attention": "paper",
    "similarity": "dot",
    "dropout": 0.0,
    "horizon": 1,
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "large": {"dim": 128, "negatives": 8192, "epochs": 200, "patience": 15, "learning_rate": 0.002},
    "paper": {**_PUBLISHED, "adaptive_interests": True},
    "comirec-dr": {**_PUBLISHED, "extractor": "comirec-dr"},
    "comirec-sa": {**_PUBLISHED, "extractor": "comirec-sa"},
}


def fit_to_data(config: Config, *, users: int, items: int, events: int) -> Config:
    """Fill the open settings from the log's size and density."""
    long_histories = events / users >= 30
    chosen: dict[str, Any] = {
        "window": 96 if long_histories else 24,
        "encoder_layers": 2 if long_histories else 0,
        "temperature": 0.08 if config.similarity == "cosine" else 1.0,
        "dropout": 0.2 if events / items >= 100 else 0.5,
        "horizon": 1,
        "batch_size": min(2048, max(64, events // 100)),
        "epochs": None if config.time_budget else min(25, max(2, round(20e6 / events))),
    }
    return replace(config, **{name: value for name, value in chosen.items() if getattr(config, name) is None})
