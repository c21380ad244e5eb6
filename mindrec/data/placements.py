"""A placement as a fact: its settings, and the revision that gave it those."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

# The two sides of an A/B test, be it of two models or of two settings of a placement.
MAIN = "main"
CHALLENGER = "challenger"
# A revision is dated at least so many seconds after the one before, whatever the clocks say.
_LEAST_STEP = 1e-5


@dataclass(frozen=True, eq=False)
class Placement:
    """One revision of a placement.

    Attributes:
        name: The name by which the site asks for it.
        settings: Its options and rules as JSON values, or None if this revision deleted it.
        written: The Unix time of the change.
        revision: Its number among the changes of this placement, from 1.
        undo_to: The revision whose settings an undo brings back. 0 stands for the time before
            the first, and None means that nothing is left to undo.
    """

    name: str
    settings: dict[str, Any] | None
    written: float = 0.0
    revision: int = 0
    undo_to: int | None = None

    @property
    def time(self) -> datetime:
        """The time of the change, in UTC."""
        return datetime.fromtimestamp(self.written, UTC)

    def changed(self, settings: dict[str, Any] | None, now: float) -> "Placement":
        """Returns the next revision, which has these settings."""
        written = max(now, self.written + _LEAST_STEP)
        return Placement(self.name, settings, written, self.revision + 1, self.revision)


# The newest revision of each placement, by its name. Deleted ones stay, to keep their numbering.
Placements = Mapping[str, Placement]


def newest_revision(placements: Placements, name: str) -> Placement:
    """Returns a placement's newest revision, or revision 0 if it has never been set."""
    return placements.get(name) or Placement(name, None)


def in_use(placements: Placements) -> list[Placement]:
    """Returns the placements that are not deleted, by name."""
    return [each for _, each in sorted(placements.items()) if each.settings is not None]
