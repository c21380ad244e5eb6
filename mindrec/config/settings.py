"""The settings that a user may give, each with its help and its range, and the presets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from mindrec.kinds import Choice, Kind, Number, Switch, Text
from mindrec.limits import require_choice

# `register_extractor` appends to this list.
EXTRACTOR_NAMES = ["topics", "b2i", "comirec-dr", "comirec-sa", "none"]


def _setting(kind: Kind, default: Any, help: str) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help})


def _number(default: float | None, low: float, high: float, help: str) -> Any:
    return _setting(Number(low, high), default, help)


def _choice(choices: Sequence[str], help: str) -> Any:
    return _setting(Choice(choices), choices[0], help)


def _switch(default: bool | None, help: str) -> Any:
    return _setting(Switch(), default, help)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Says how a `Recommender` is built and trained.

    `fit` chooses each setting that is left at None from the size and density of the log, and
    `Recommender.config` then shows its choice.

    Args:
        interests: How many interest vectors each user gets (K in the MIND paper).
        dim: The width of item and interest vectors.
        window: How many of a user's newest clicks the network reads.
        extractor: How clicks become interests. "topics" routes them to capsules by topic, "b2i" is
            MIND's routing, "comirec-dr" and "comirec-sa" are ComiRec's two extractors, and "none"
            gives one vector, from the newest click. `register_extractor` adds names of your own.
        iterations: The rounds of dynamic routing.
        adaptive_interests: Give a history of n clicks at most log2(n) interests, as MIND does.
        recency_prior: Weight clicks by how recent they are.
        residual: Give the newest click a path to the interests that bypasses the routing.
        encoder_layers: How many transformer layers read the clicks before the routing.
        title_words: Use the words of item titles as features.
        text_model: A pretrained sentence encoder, whose vectors of the items' titles and
            descriptions become a feature: a name on the Hugging Face hub, or a folder. It needs
            the `text` extra.
        unordered_baskets: Treat a user's events with one timestamp as a set.
        attention: Which items choose among the interests in the loss: with "calibrated" every
            candidate does, as in retrieval; with "paper" the target chooses for all, as in MIND.
        attention_power: How sharply an item picks its best interest. With `attention="paper"`, None
            means hard attention.
        balance: The weight of the penalty on unused interests, which "b2i" needs.
        similarity: How an interest scores an item: "cosine" or "dot".
        temperature: What the scores are divided by.
        dropout: The share of click features that are hidden in training.
        negatives: How many items are sampled as negatives for each batch. 0 takes all items.
        mask_seen: Keep a history's own clicks out of its negatives.
        horizon: How many clicks ahead a training target may lie.
        warm_start: On a large log, start the item vectors from co-occurrence, and train for about
            half as many epochs.
        epochs: The most passes over the events. If only `time_budget` is set, there is no limit.
        batch_size: How many training targets are in one step.
        learning_rate: Adam's peak learning rate.
        patience: Stop after this many epochs without a better validation score.
        time_budget: Finish `fit` within this many seconds. None sets no limit.
        seed: The seed of all random choices, which makes a run repeatable.

    Raises:
        ConfigError: A value has the wrong type, or is outside its range or choices.
    """

    interests: int = _number(4, 1, 64, "vectors for each user")
    dim: int | None = _number(None, 2, 2048, "the width of item and interest vectors")
    window: int | None = _number(None, 1, 2048, "how many of the newest clicks the network reads")
    extractor: str = _choice(EXTRACTOR_NAMES, "how clicks become interests")
    iterations: int = _number(3, 1, 20, "rounds of routing")
    adaptive_interests: bool = _switch(
        False, "give a history of n clicks at most log2(n) interests, as MIND does"
    )
    recency_prior: bool = _switch(True, "weight clicks by their age")
    residual: bool = _switch(True, "give the newest click a path of its own")
    encoder_layers: int | None = _number(None, 0, 24, "transformer layers before the routing")
    title_words: bool = _switch(True, "use the words of item titles as features")
    text_model: str | None = _setting(
        Text(), None, "a sentence encoder for the titles: its name on the hub, or its folder"
    )
    unordered_baskets: bool = _switch(True, "treat a user's events with one timestamp as a set")
    attention: str = _choice(
        ("calibrated", "paper"), "whether every candidate attends, or the label alone"
    )
    attention_power: float | None = _number(
        None, 0.01, 1000.0, "how sharply an item picks its best interest"
    )
    balance: float | None = _number(
        None, 0.0, 100.0, "the penalty on unused interests, which b2i needs"
    )
    similarity: str = _choice(("cosine", "dot"), "how an interest scores an item")
    temperature: float | None = _number(None, 0.001, 100.0, "divides the scores")
    dropout: float | None = _number(
        None, 0.0, 0.95, "the share of click features hidden in training"
    )
    negatives: int | None = _number(None, 0, 1_000_000, "items sampled for each batch; 0 takes all")
    mask_seen: bool | None = _switch(None, "keep a history's own clicks out of its negatives")
    horizon: int | None = _number(
        None, 1, 10_000, "how many clicks ahead a training target may lie"
    )
    warm_start: bool = _switch(True, "on a large log, start from co-occurrence and train for less")
    epochs: int | None = _number(None, 1, 100_000, "passes over the events")
    batch_size: int | None = _number(None, 1, 1_048_576, "training targets in a step")
    learning_rate: float | None = _number(None, 1e-9, math.inf, "Adam's peak rate")
    patience: int = _number(
        4, 1, 100_000, "stop after so many epochs without a better validation score"
    )
    time_budget: float | None = _number(None, 0.001, 1e8, "finish training within so many seconds")
    seed: int = _number(0, 0, 2**32 - 1, "makes a run repeatable")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not setting.default:
                # The config is saved as JSON, which can't hold NumPy's numbers.
                plain = setting.metadata["kind"].check(setting.name, value)
                object.__setattr__(self, setting.name, plain)

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "Config":
        """Return a named set of settings.

        Args:
            name: "default"; "large", a wider model that trains longer; or a published model:
                "paper" (MIND), "comirec-dr" or "comirec-sa".
            **changes: Settings that replace the preset's.

        Returns:
            The preset's config, with the changes.

        Raises:
            ConfigError: The preset or a setting is unknown, or a value is invalid.
        """
        require_choice("preset", name, PRESETS)
        for setting in changes:
            require_choice("setting", setting, [each.name for each in fields(cls)])
        return cls(**{**PRESETS[name], **changes})


# What the published models share: they have none of this library's additions.
_PUBLISHED: dict[str, Any] = {
    "dim": 64,
    "window": 20,
    "recency_prior": False,
    "residual": False,
    "encoder_layers": 0,
    "title_words": False,
    "unordered_baskets": False,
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
    "paper": {**_PUBLISHED, "extractor": "b2i", "adaptive_interests": True},
    "comirec-dr": {**_PUBLISHED, "extractor": "comirec-dr"},
    "comirec-sa": {**_PUBLISHED, "extractor": "comirec-sa"},
}
