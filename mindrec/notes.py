"""What a model remembers about itself: how it was made, and how far it has followed its store."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

# For each writer of a store, the last of its revisions that a reader has seen.
Cursor = dict[str, int]


class Position(NamedTuple):
    """How far a reader has followed a store's two kinds of change."""

    events: Cursor  # and impressions
    snapshot: Cursor  # attributes and erasures


class Check(TypedDict):
    """What the check of an update found. It holds no id that `forget` would have to erase.

    Attributes:
        verdict: "passed", "worse" or "unchecked".
        summary: The verdict with its reasons, in words.
        before: The next-click score before the update, if it was measured.
        after: The same after it.
        users: How many users were scored.
        new_events: How many events the update learned.
        period: The oldest and the newest of their times, on the model's clock.
    """

    verdict: str
    summary: str
    before: float | None
    after: float | None
    users: int
    new_events: int
    period: list[float] | None


class Sheet(TypedDict):
    """The results of a test as they are printed: a table's columns, and the lines around it."""

    above: list[str]
    table: dict[str, list[str]]
    below: list[str]


class Trial(TypedDict):
    """The test that `train` ran. It holds no id that `forget` would have to erase.

    Attributes:
        split: The `by`, `fraction`, `at` and `test_clicks` with which the log was split.
        figures: The results as JSON values.
        sheets: The results as text: the split's, and then any replay's.
    """

    split: dict[str, Any]
    figures: dict[str, Any]
    sheets: list[Sheet]


@dataclass(frozen=True)
class Notes:
    """Facts about an engine that no list depends on.

    Attributes:
        reading: The reader's options for the training log, by name, for reading later files alike.
        fit_id: Identifies the `fit` that it stems from. Updates keep it.
        check: The check of the update that made it, or of the save with which it replaced a model.
        trial: The test by the `train` that it stems from.
        updated_events: How many events it has learned by updates since that `fit`.
        seconds: The CPU time of its `fit`, if a benchmark measured that.
        imported: For each writer of events outside the store, the number of the last that it holds.
        untimed_files: Hashes of the last files that it learned whose events had no times or ids.
        position: How far it has followed a store.
        revision: The last revision of that store whose events it holds. Not saved.
        missed: Whether the store had pruned events before it got them. Not saved.
        version: The number under which `versions` lists it, or 0 unless it was loaded. Not saved.
        saved_at: The Unix time at which that version was first saved. Not saved here.
    """

    reading: dict[str, Any] | None = None
    fit_id: str = ""
    check: Check | None = None
    trial: Trial | None = None
    updated_events: int = 0
    seconds: float = 0.0
    imported: dict[str, int] = field(default_factory=dict)
    untimed_files: tuple[str, ...] = ()
    position: Position = field(default_factory=lambda: Position({}, {}))
    revision: int = 0
    missed: bool = False
    version: int = 0
    saved_at: float = 0.0

    def to_json(self) -> dict[str, Any]:
        """Returns what a version's entry in the manifest keeps."""
        values = {
            "reading": self.reading,
            "fit_id": self.fit_id,
            "check": self.check,
            "trial": self.trial,
            "updated_events": self.updated_events,
            "seconds": self.seconds,
            "live_events": self.imported,
            "untimed_files": list(self.untimed_files),
            "store": {"events": self.position.events},
        }
        return {name: value for name, value in values.items() if value}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Notes":
        """Reverses `to_json`."""
        return cls(
            reading=values.get("reading"),
            fit_id=values.get("fit_id", ""),
            check=values.get("check"),
            trial=values.get("trial"),
            updated_events=values.get("updated_events", 0),
            seconds=values.get("seconds", 0.0),
            imported=values.get("live_events", {}),
            untimed_files=tuple(values.get("untimed_files", ())),
            position=Position(values.get("store", {}).get("events", {}), {}),
        )
