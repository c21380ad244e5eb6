"""The kinds of value that a setting or an option takes. pydantic checks values against them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PurePath
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Interval, MinLen

from mindrec.errors import ConfigError, suggestion


class Kind:
    """The values that a setting or an option takes.

    Attributes:
        annotation: The type that pydantic checks a value against.
        requirement: The same in words, to follow the name in an error.
    """

    annotation: Any = Any
    requirement: str

    @property
    def served(self) -> Any:
        """The type of the server's field, whose limits may be lower."""
        return self.annotation

    def check(self, name: str, value: Any) -> Any:
        """Return the value, with Python's scalar in place of NumPy's, or raise `ConfigError`."""
        plain = value.item() if isinstance(value, np.generic) else value
        try:
            return self._validate(plain, strict=True)
        except ValueError:
            raise ConfigError(f"{name} {self.requirement}, not {value!r}") from None

    @cached_property
    def _validate(self) -> Callable[..., Any]:
        return _validator_of(self.annotation)


@cache
def _validator_of(annotation: Any) -> Callable[..., Any]:
    from pydantic import TypeAdapter  # slow to import, and not needed for --help

    return TypeAdapter(annotation).validator.validate_python


class Switch(Kind):
    """True or False."""

    annotation = bool
    requirement = "must be True or False"


class Text(Kind):
    """Text that is not empty. A path counts as its text."""

    annotation = Annotated[str, MinLen(1)]
    requirement = "must be a name or a path"

    def check(self, name: str, value: Any) -> Any:
        return super().check(name, str(value) if isinstance(value, PurePath) else value)


class Number(Kind):
    """A number from `low` to `high`, and a whole number if `low` is one.

    `served_high` is the server's own upper limit, where that is lower.
    """

    def __init__(self, low: float, high: float, served_high: float | None = None) -> None:
        self.low = low
        self.high = high
        self.served_high = high if served_high is None else served_high
        self.is_whole = isinstance(low, int)
        self.annotation = self._up_to(high)
        noun = "a whole number" if self.is_whole else "a number"
        self.requirement = f"must be {noun} from {low:,} to {high:,}"

    @property
    def served(self) -> Any:
        return self._up_to(self.served_high)

    def _up_to(self, high: float) -> Any:
        return Annotated[type(self.low), Interval(ge=self.low, le=high)]


@dataclass(frozen=True)
class Choice(Kind):
    """One of a few words."""

    values: Collection[str]

    @property
    def served(self) -> Any:
        return Literal[tuple(self.values)]

    def check(self, name: str, value: Any) -> Any:
        # No validator is built, as `register_extractor` adds words after the declaration.
        if not isinstance(value, str) or value not in self.values:
            raise ConfigError(f"unknown {name} {value!r}: {suggestion(value, self.values)}")
        return value
