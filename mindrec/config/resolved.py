"""The settings of a fitted model, in which every value has been chosen."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from mindrec.config.settings import Config

# The values of the settings that may stay None: hard attention, no limits, and no encoder.
UNLIMITED: dict[str, Any] = {
    "attention_power": math.inf,
    "time_budget": math.inf,
    "epochs": 0,
    "text_model": "",
}


@dataclass(frozen=True)
class Architecture:
    """The settings that are needed to rebuild a network. `Config` describes each."""

    interests: int
    dim: int
    window: int
    extractor: str
    iterations: int
    adaptive_interests: bool
    recency_prior: bool
    residual: bool
    encoder_layers: int
    title_words: bool
    text_model: str
    unordered_baskets: bool
    similarity: str
    temperature: float
    dropout: float


@dataclass(frozen=True)
class Schedule:
    """The settings that only training needs. With 0 `epochs`, the time budget ends the run."""

    attention: str
    attention_power: float
    balance: float
    negatives: int
    mask_seen: bool
    horizon: int
    epochs: int
    batch_size: int
    learning_rate: float
    patience: int
    time_budget: float
    seed: int
    warm_start: bool


class Settings(NamedTuple):
    """A complete config, divided into the network's part and the training's part."""

    architecture: Architecture
    schedule: Schedule

    @classmethod
    def of(cls, config: Config) -> "Settings":
        """Divide a config whose values have all been chosen."""
        values = {
            name: UNLIMITED[name] if value is None else value
            for name, value in asdict(config).items()
        }

        def part(kind: Any) -> Any:
            return kind(**{field.name: values[field.name] for field in fields(kind)})

        return cls(part(Architecture), part(Schedule))

    def as_config(self) -> Config:
        """Return the config that gives these same settings on any data."""
        values = asdict(self.architecture) | asdict(self.schedule)
        return Config(
            **{name: value for name, value in values.items() if value != UNLIMITED.get(name)}
        )
