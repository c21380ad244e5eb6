"""What the ranking has learned: its weights for each question, and its tables of items."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mindrec.data.interactions import ASSUMED_DAYS, Interactions
from mindrec.data.sequences import LEARNED
from mindrec.ranking.cooccurrence import together_table
from mindrec.ranking.departed import Departed
from mindrec.ranking.link_table import LinkTable
from mindrec.ranking.whens import WHENS

# In days: 5 and 30 minutes, 3 and 18 hours, 4.5 and 27 days, and no decay.
HALF_LIVES = np.array([1 / 288, 1 / 48, 1 / 8, 0.75, 4.5, 27, np.inf])
# The half-life of a user's taste and of the `together` table, as a share of the log's span.
TASTE_HALF_LIFE = 1 / 3
# An update rebuilds the tables of items once this share of the events has been added or removed.
REBUILD_SHARE = 0.005
# Weights are a moving average over at least this many visits or users.
MIN_MEMORY = 200


class Weights(NamedTuple):
    """One question's weights, by the names of the features' columns.

    Attributes:
        personal: For users with a history. The `repeat.*` weights apply only to a user's own items
            and the others are fitted without those, so that lists with and without seen items
            each have weights of their own, and yet a pair has one score.
        guest: For users of whom nothing is known, over the columns of the item alone.
        examples: How many visits or users the weights stand for. 0 if they were never fitted.
    """

    personal: dict[str, float]
    guest: dict[str, float]
    examples: int = 0

    def averaged_with(self, newer: "Weights") -> "Weights":
        """Return the mean with newer weights, by their examples. A weight that they lack stays."""
        total = self.examples + newer.examples
        share = newer.examples / total

        def moved(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
            means = {name: (1 - share) * old.get(name, 0.0) + share * new[name] for name in new}
            return old | means

        memory = min(total, max(self.examples, newer.examples, MIN_MEMORY))
        return Weights(moved(self.personal, newer.personal), moved(self.guest, newer.guest), memory)


def fallback_weights() -> dict[str, Weights]:
    """Return the weights of a ranking that could not be fitted, from which fitting starts."""
    return {
        name: Weights(when.fallback, when.guest_fallback)
        for name, when in WHENS.items()
        if when.fallback is not None
    }


@dataclass(frozen=True, eq=False)
class Ranking:
    """The learned part of the ranking, which is saved with a model.

    Attributes:
        span: The time that the log covered when the weights were fitted, or 0 without times.
        day: The length of a day then, or 0.
        half_lives: Those of the items' counts, in the unit of the log's times.
        repeat_half_lives: Those of a user's own counts.
        weights: By the name of each `when` that has any.
        neighbours: The `together` table, `[items, items]`.
        links: Each item's strongest links among the learned events.
        changed_events: How many events were learned or erased since those two were built.
        departed: The counts of the visitors who have expired with a single event.
    """

    span: float
    day: float
    half_lives: np.ndarray
    repeat_half_lives: np.ndarray
    weights: dict[str, Weights]
    neighbours: sparse.csr_array
    links: LinkTable
    changed_events: int = 0
    departed: Departed = field(default_factory=Departed)

    @classmethod
    def of(cls, interactions: Interactions, span: float) -> "Ranking":
        """Return a log's ranking with fallback weights.

        `span` is the time that the whole log covers, of which this may be the older part. With 0,
        the ranking goes without times, and has no weights yet.
        """
        links = LinkTable.of_learned(interactions)
        if not span:
            never = HALF_LIVES[-1:]
            return cls(0.0, 0.0, never, never, {}, together_table(interactions, np.inf), links)
        day = interactions.clock.day or span / ASSUMED_DAYS
        half_lives = day * HALF_LIVES
        table = together_table(interactions, span * TASTE_HALF_LIFE)
        return cls(span, day, half_lives, half_lives[1:], fallback_weights(), table, links)

    @property
    def has_times(self) -> bool:
        """Whether it was fitted on a log with times."""
        return self.span > 0

    @cached_property
    def neighbour_sums(self) -> np.ndarray:
        """The sum of each row of `neighbours`, and then a 0 that stands for all new items."""
        return np.append(self.neighbours.sum(axis=1, dtype=np.float64), 0)

    def after_learning(self, interactions: Interactions) -> "Ranking":
        """Return the ranking for when an update has learned all of this log's events and items.

        The tables take seconds to build. So a few new events leave the `together` table as it is,
        and are added to the links that are kept.
        """
        changed = self.changed_events + int((~interactions.histories.marked(LEARNED)).sum())
        if changed > REBUILD_SHARE * len(interactions.histories.items):
            return self.with_tables_of(interactions.all_learned())
        links = self.links.including(LinkTable.of_unlearned(interactions.histories))
        size = len(interactions.items)
        old = self.neighbours
        offsets = np.pad(old.indptr, (0, size - old.shape[0]), "edge")
        table = sparse.csr_array((old.data, old.indices, offsets), (size, size))
        return replace(self, neighbours=table, links=links, changed_events=changed)

    def with_tables_of(self, interactions: Interactions) -> "Ranking":
        """Return the ranking with both tables built anew from a log."""
        table = together_table(interactions, self.span * TASTE_HALF_LIFE or np.inf)
        links = LinkTable.of_learned(interactions)
        return replace(self, neighbours=table, links=links, changed_events=0)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON values and the arrays that a model folder keeps of the ranking."""
        settings = {
            "span": self.span,
            "day": self.day,
            "questions": {when: weights._asdict() for when, weights in self.weights.items()},
            "changed_events": self.changed_events,
        }
        arrays = {
            "half_lives": self.half_lives,
            "repeat_half_lives": self.repeat_half_lives,
            "cosines": self.neighbours.data,
            "neighbours": self.neighbours.indices,
            "offsets": self.neighbours.indptr,
        }
        if len(self.links.keys):
            arrays |= {f"links.{name}": each for name, each in self.links._asdict().items()}
        if len(self.departed.items):
            arrays |= {f"departed.{name}": each for name, each in self.departed._asdict().items()}
        return settings, arrays

    @classmethod
    def from_stored(cls, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> "Ranking":
        """Restore what `to_stored` returned."""
        items = len(arrays["offsets"]) - 1
        departed = [f"departed.{name}" for name in Departed._fields]
        links = [f"links.{name}" for name in LinkTable._fields]
        table = arrays["cosines"], arrays["neighbours"], arrays["offsets"]
        return cls(
            settings["span"],
            settings["day"],
            arrays["half_lives"],
            arrays["repeat_half_lives"],
            {when: Weights(**weights) for when, weights in settings["questions"].items()},
            sparse.csr_array(table, (items, items)),
            LinkTable(*(arrays[name] for name in links if name in arrays)),
            settings["changed_events"],
            Departed(*(arrays[name] for name in departed if name in arrays)),
        )
