"""The library's errors and warnings."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from typing import Any

# torch's decorators and contextlib stand between some of mindrec's own stack frames.
_OWN_PACKAGES = ("mindrec", "torch", "contextlib")


class MindrecError(Exception):
    """The base of every error that mindrec raises on purpose. Its message names the cause."""


class ConfigError(MindrecError, ValueError):
    """A setting or argument is invalid, or asks for something that this machine lacks."""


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
