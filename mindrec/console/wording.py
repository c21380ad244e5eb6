"""Settings, times and numbers in words, for someone who has not read the manual."""

import json
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo

from mindrec.console.times import in_zone
from mindrec.data.placements import CHALLENGER
from mindrec.errors import FieldFault
from mindrec.evaluation.outcomes import CLICK_RATE, CONVERSION, VALUE
from mindrec.io.filters import Condition
from mindrec.models.placement_settings import RULES, Fields
from mindrec.questions.finding import ItemCard
from mindrec.ranking.plans import BOOST, HIDE, PIN

OPERATORS = {
    "=": "is",
    "!=": "is not",
    "~": "contains",
    "!~": "does not contain",
    ">": "is above",
    ">=": "is at least",
    "<": "is below",
    "<=": "is at most",
}
LABELS = {
    "name": "Name",
    "k": "Number of products",
    "when": "Aim at",
    "exclude_seen": "Products they have had",
    "where": "Condition",
    "max_per": "Limit",
    "rules": "Rule",
    "candidates": "Choose only among",
    "exclude": "Never show",
    "value": "Favour a high",
    "diversity": "Variety",
    "diversify_by": "Variety of",
    "explore": "Places for little-seen products",
    "max_shown": "Drop after so many unclicked showings",
    CHALLENGER: "A/B test",
    "others": "Other settings",
}
WHEN_LABELS = {
    "now": "the next click",
    "live": "the rest of this visit",
    "later": "the coming days",
}
SEEN_LABELS = {"true": "leave them out", "false": "may show them again"}
_PARTS_OF_RULES = {"rank": ", position", "by": ", factor", "from": ", start", "until": ", end"}
_FIGURES = {
    CLICK_RATE: "Click rate",
    VALUE: "Value per list",
    "users": "People",
    "per list": "Figure",
    "challenger - main": "Difference",
}
_FIRST = ("k", RULES, "where", "max_per", CHALLENGER)  # in a description
NAMED_ITEMS = 3  # of a longer list, a sentence only counts the rest
HUES = 8  # the tiles that stand in for pictures have so many colours


def time_in_words(value: str | float, zone: ZoneInfo) -> str:
    """Writes a time such as "8 Jan 2027, 09:00 CET"."""
    moment = in_zone(value, zone)
    return f"{moment.day} {moment:%b %Y, %H:%M %Z}"


def age_in_words(unix_time: float) -> str:
    """Writes how long ago something was, such as "5 minutes ago"."""
    seconds = time.time() - unix_time
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


def counted(number: int, noun: str) -> str:
    """Writes a number with its noun, such as "1,200 events"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def as_sentence(text: object) -> str:
    """Gives a message of the library a capital letter and a full stop."""
    text = str(text).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


def seen_in_words(value: str) -> str:
    """Describes `exclude_seen`, which is given as "true", "false" or a duration."""
    days = value.removesuffix("d")
    period = counted(int(days), "day") if days.isdecimal() else value
    return SEEN_LABELS.get(value, f"leave out those of the last {period}")


def field_label(field: str) -> str:
    """Names a field of a placement as its form does, such as "Rule 1" for "rules.0"."""
    name, number, part, *_ = [*field.split("."), "", ""]
    label = LABELS.get(name, name)
    if not number.isdecimal():
        return label
    return f"{label} {int(number) + 1}{_PARTS_OF_RULES.get(part, '')}"


def advice_on(fault: FieldFault) -> str:
    """Returns a fault's message without the names that settings have only in code."""
    if fault.message.startswith("it must be after from"):
        return "it must end after it starts. With no time, it ends as that day begins"
    return re.sub(r"^(k|rank|max_shown|the max_per of .*?) must ", "it must ", fault.message)


def figure_label(name: str) -> str:
    """Names a metric or a column of the outcomes, such as "Purchase rate"."""
    if name.startswith(CONVERSION):
        return f"{name.removeprefix(CONVERSION).capitalize()} rate"
    return _FIGURES.get(name, name.capitalize())


def named_ids(settings: Fields | None) -> Iterator[Any]:
    """Yields the ids of the items that the sentences about some settings name."""
    settings = settings or {}
    lists = [settings.get("candidates"), settings.get("exclude")]
    for rule in settings.get(RULES) or ():
        lists += [[rule[PIN]] if PIN in rule else None, *map(rule.get, (HIDE, BOOST, "if"))]
    for ids in lists:
        yield from ids[:NAMED_ITEMS] if isinstance(ids, list) else ()
    if settings.get(CHALLENGER):
        yield from named_ids(settings[CHALLENGER]["settings"])


@dataclass(frozen=True)
class Narrator:
    """Puts placements into sentences. `cards` must have their `named_ids`."""

    cards: Mapping[str, ItemCard]
    zone: ZoneInfo

    def sentences(self, settings: Fields | None) -> list[str]:
        """Returns a sentence for each option, condition and rule."""
        given = {name: value for name, value in (settings or {}).items() if value is not None}
        names = [name for name in dict.fromkeys([*_FIRST, *given]) if name in given]
        return [each for name in names for each in self._sentences_of(name, given)]

    def changes(self, old: Fields | None, new: Fields | None) -> list[tuple[str, str]]:
        """Returns pairs of "removed", "added" or "changed" and a sentence."""
        if new is None:
            return [("removed", "The whole placement")]
        before, after = self.sentences(old), self.sentences(new)
        changes = [("removed", each) for each in before if each not in after]
        changes += [("added", each) for each in after if each not in before]
        if not changes and old is not None and self._details(old) != self._details(new):
            return [("changed", "The order of the rules, or the products within a long list")]
        return changes

    @staticmethod
    def _details(settings: Fields) -> list[str]:
        """Returns what the sentences don't tell in full."""
        names = (RULES, "candidates", "exclude")
        return [json.dumps(settings.get(name) or None, sort_keys=True) for name in names]

    def _sentences_of(self, name: str, settings: Fields) -> list[str]:
        value = settings[name]
        label = LABELS.get(name, name)
        match name:
            case "k":
                return [f"Show {counted(value, 'product')}"]
            case "where":
                return [f"Only products whose {_condition(each)}" for each in value]
            case "max_per":
                return [f"At most {most} with the same {each}" for each, most in value.items()]
            case "boost":
                return [self._rule({BOOST: each, "by": by}) for each, by in value.items()]
            case "rules":
                return list(map(self._rule, value))
            case "candidates" | "exclude":
                return [f"{label} {self._selection(value)}"]
            case "diversity" | "explore":
                return [f"{label}: {100 * value:g}%"]
            case "when" | "value":
                return [f"{label} {WHEN_LABELS.get(value, value) if name == 'when' else value}"]
            case "exclude_seen" if not isinstance(value, dict):
                return [f"{label}: {seen_in_words(str(value).lower())}"]
            case "challenger":
                return [self.test(settings)]
        shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return [f"{label}: {shown}"]

    def test(self, settings: Fields) -> str:
        """Returns the sentence about a placement's A/B test."""
        main = {name: value for name, value in settings.items() if name != CHALLENGER}
        test = settings[CHALLENGER]
        words = {"removed": "without", "added": "with", "changed": "another"}
        changes = self.changes(main, main | test["settings"])
        differences = "; ".join(f"{words[kind]} “{sentence}”" for kind, sentence in changes)
        return f"A/B test: {100 * test['share']:g}% of people get it {differences or 'unchanged'}"

    def _rule(self, rule: Fields) -> str:
        if PIN in rule:
            parts = [f"Pin {self._selection([rule[PIN]])} at position {rule.get('rank', 1)}"]
        elif HIDE in rule:
            parts = [f"Hide {self._selection(rule[HIDE])}"]
        else:
            parts = [f"Boost {self._selection(rule[BOOST])} by a factor of {rule['by']:g}"]
        if rule.get("unless_seen"):
            parts.append("unless they have had it")
        ends = [name for name in ("from", "until") if name in rule]
        parts += [f"{name} {time_in_words(rule[name], self.zone)}" for name in ends]
        if "if" in rule:
            parts.append(f"only beside {self._selection(rule['if'])}")
        return ", ".join(parts)

    def _selection(self, value: str | list[Any]) -> str:
        if isinstance(value, str):
            return f"products whose {_condition(value)}"
        titles = [f"“{self.cards[str(item)].title}”" for item in value[:NAMED_ITEMS]]
        more = f" and {len(value) - NAMED_ITEMS:,} more" if len(value) > NAMED_ITEMS else ""
        return (", ".join(titles) or "no product") + more


def _condition(text: str) -> str:
    column, operator, value = Condition.parse(text)
    return f"{column} {OPERATORS.get(operator, OPERATORS['='])} {value}"


def _price(price: object) -> str:
    return f"{price:,.2f}" if isinstance(price, int | float) else str(price)


def _hue(title: str) -> int:
    return zlib.crc32(title.encode(errors="replace")) % HUES


FILTERS = {
    "time": time_in_words,
    "ago": age_in_words,
    "counted": counted,
    "sentence": as_sentence,
    "seen": seen_in_words,
    "label": field_label,
    "advice": advice_on,
    "figure": figure_label,
    "price": _price,
    "hue": _hue,
}
