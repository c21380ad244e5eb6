"""The library's errors and warnings."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from typing import Any, NamedTuple

# torch's decorators and contextlib stand between some of mindrec's own stack frames.
_OWN_PACKAGES = ("mindrec", "torch", "contextlib")


class MindrecError(Exception):
    """The base of every error that mindrec raises on purpose. Its message names the cause."""


class ConfigError(MindrecError, ValueError):
    """A setting or argument is invalid, or asks for something that this machine lacks."""


class FieldFault(NamedTuple):
    """What is wrong with one field of a placement, such as "rules.0.rank" for the first rule's."""

    field: str
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}"


class PlacementError(ConfigError):
    """A placement's name or settings can't be used, so nothing was changed.

    Args:
        faults: Each faulty `field`, with a `message`. It is kept as the attribute `faults`.
    """

    def __init__(self, faults: Iterable[FieldFault]) -> None:
        self.faults = list(faults)
        super().__init__(self.faults)

    def __str__(self) -> str:
        more = f"; and {len(self.faults) - 10} more" if len(self.faults) > 10 else ""
        return "; ".join(map(str, self.faults[:10])) + more


class PlacementConflictError(ConfigError):
    """Someone else has changed a placement since the revision that a change was based on.

    Args:
        name: The placement's.
        revision: Its newest revision, which is kept as the attribute `revision`.
        based_on: The one that the refused change was based on.
    """

    def __init__(self, name: str, revision: int, based_on: int) -> None:
        super().__init__(name, revision, based_on)
        self.revision = revision

    def __str__(self) -> str:
        name, revision, based_on = self.args
        start = f"revision {based_on}" if based_on else "its being new"
        return (
            f"the placement {name!r} is at revision {revision}, and this change is based on "
            f"{start}, so nothing was changed: look at it again, and base your change on {revision}"
        )


class UnknownPlacementError(ConfigError):
    """No placement has this name. The message lists the known ones."""

    def __str__(self) -> str:
        name, known = self.args
        advice = f"the known ones are {quote_values(known, 100)}" if known else "none is set yet"
        return f"unknown placement {name!r:.80}: {advice}"


class DataError(MindrecError, ValueError):
    """Events, features or ids can't be used as given."""


class ModelError(MindrecError):
    """A model is not fitted yet, or its folder can't be read or written."""


class TrainingError(MindrecError, RuntimeError):
    """Training had to stop."""


class UpdateRefusedError(TrainingError):
    """An update or a new model failed its check, so the earlier model was left as it was.

    Args:
        message: What got worse, and what was unusual about the new events.
        check: What the check measured, with `top_users` and `top_items`: those with the most new
            events. Its `suspects` are the ids of the users, and the tokens of the visitors, without
            whose new events the update may pass. It is kept as the attribute `check`.
    """

    def __init__(self, message: str, check: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.check = check or {}


class MindrecWarning(UserWarning):
    """The result is usable, but may not be what was meant."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turns a failed import into an error that names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{error}: install mindrec with its [{extra}] extra") from error


def quote_values(values: Iterable[object], limit: int = 8) -> str:
    """Quotes the first `limit` values for a message, each cut to a readable length."""
    shown = [repr(value)[:60] for value in islice(values, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def suggestion(name: object, known: Iterable[str]) -> str:
    """Ends a message about an unknown name with the closest known one, or with all of them."""
    known = list(known)
    close = get_close_matches(str(name), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {quote_values(known, 30)}"


def warn(message: str) -> None:
    """Issues a `MindrecWarning` that points at the caller's own line, outside of mindrec."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _OWN_PACKAGES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, MindrecWarning, stacklevel=level)
