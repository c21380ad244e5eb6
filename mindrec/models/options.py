"""How an option of a question is declared, and the kinds of value that only options take.

The options themselves are the fields of `Request`. An option's *kind* checks its values, is the
type of its field in the server, and tells the commands which flag to build.
"""

from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Annotated, Any, NamedTuple

from annotated_types import MaxLen

from mindrec.data.clock import parse_duration
from mindrec.errors import ConfigError
from mindrec.kinds import Kind, Number
from mindrec.limits import MAX_RULES

MAX_SERVED_RULES = 8
MAX_SERVED_NAMES = 32

# A string in a request to the server.
Text = Annotated[str, MaxLen(1000)]


class Data(Kind):
    """Users, a history or profiles. They are checked as they are looked up in a model."""


class ItemIds(Kind):
    """A list of items for all users alike, or a frame that gives each user their own."""


class SeenPeriods(Kind):
    """True, False or a duration such as "14d", or a mapping from kinds of event to those."""

    annotation = bool | str | dict[str, bool | str]
    requirement = (
        'must be True or False, or a duration, or those by kind, as in {"purchase": True, '
        '"view": "1d"}'
    )
    served = bool | Text | Annotated[dict[Text, bool | Text], MaxLen(MAX_RULES)]

    def check(self, name: str, value: Any) -> Any:
        value = super().check(name, dict(value) if isinstance(value, Mapping) else value)
        for period in value.values() if isinstance(value, dict) else [value]:
            if isinstance(period, str):
                parse_duration(period, name)
        return value


class PlacementName(Kind):
    """The name of a placement. It is checked as it is looked up in a model."""

    served = Text


class Name(Kind):
    """The name of an attribute."""

    annotation = str
    requirement = "takes the name of an attribute"
    served = Text


class Names(Kind):
    """The name of an attribute, or a list of them. `as_texts` checks it."""

    served = Annotated[list[Text], MaxLen(MAX_SERVED_NAMES)]


class Conditions(Kind):
    """A condition on an attribute, or a list of them. `as_texts` checks it."""

    served = Text | Annotated[list[Text], MaxLen(MAX_SERVED_RULES)]


class NumberMap(Kind):
    """A mapping from texts to numbers, such as `example`.

    `key` and `value` say in one word what the texts and the numbers are.
    """

    annotation = dict[str, Any]

    def __init__(self, key: str, value: str, numbers: Number, example: tuple[str, float]) -> None:
        self.key = key
        self.value = value
        self.numbers = numbers
        self.example = example
        self.requirement = f'must map {key}s to {value}s, as in {{"{example[0]}": {example[1]}}}'

    @property
    def served(self) -> Any:
        return Annotated[dict[Text, self.numbers.served], MaxLen(MAX_SERVED_RULES)]  # type: ignore[name-defined]

    def check(self, name: str, value: Any) -> Any:
        entries = super().check(name, dict(value) if isinstance(value, Mapping) else value)
        keys = as_texts(entries, name)
        return {key: self.numbers.check(f"the {name} of {key!r}", entries[key]) for key in keys}


class Option(NamedTuple):
    """The declaration of one option. `help` is written in whole sentences, for any interface."""

    name: str
    kind: Kind
    default: Any
    help: str


def option(kind: Kind, default: Any, help: str) -> Any:
    """Declare a dataclass field to be an option."""
    return field(default=default, metadata={"kind": kind, "help": help})


def as_texts(value: Any, name: str) -> tuple[str, ...]:
    """Return None, one text or several as a tuple, and refuse anything else."""
    if value is None:
        return ()
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    texts = tuple(value) if is_list else (value,)
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{name} takes text, or a list of texts, not {value!r}")
    if len(texts) > MAX_RULES:
        raise ConfigError(f"{name} may have {MAX_RULES} entries, not {len(texts):,}")
    return texts
