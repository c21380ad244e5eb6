"""What the store keeps for the servers' trainers: whose turn it is, and how the last ones went."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

Outcome = Literal["learned", "unchanged", "untrained", "refused", "failed"]
Task = Literal["update", "retraining"]


@dataclass(frozen=True)
class Run:
    """A task that has ended. Its times are Unix times, and its message names no user.

    Attributes:
        setbacks: How many runs of this task in a row were refused or have failed, up to this one.
    """

    outcome: Outcome
    message: str
    started: float
    finished: float
    setbacks: int = 0


@dataclass(frozen=True)
class Turn:
    """A trainer's lease, which it renews for as long as it works.

    Attributes:
        trainer: Its random name.
        renewed: The Unix time of the last renewal, on that trainer's machine.
    """

    trainer: str
    task: Task
    started: float
    renewed: float


@dataclass(frozen=True)
class UpdateState:
    """The turn that is being taken, if any, and the last run of each task."""

    turn: Turn | None = None
    update: Run | None = None
    retraining: Run | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "UpdateState":
        kinds = {"turn": Turn, "update": Run, "retraining": Run}
        return cls(**{name: kinds[name](**each) for name, each in values.items() if each})


class WatchedFile(NamedTuple):
    """A file of the watched folder, as it was when it was last read.

    Attributes:
        name: Its path within the folder.
        modified: Its time of modification, in nanoseconds.
        version: The version that served once it was dealt with. None if it could not be read.
        problem: Why it was left out, if it was.
    """

    name: str
    size: int
    modified: int
    version: int | None = None
    problem: str | None = None
