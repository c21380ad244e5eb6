"""A placement's form: the texts that were typed, and their translation to and from settings.

Its fields have the names by which the library reports faults, such as "rules.0.rank".
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any
from zoneinfo import ZoneInfo

from mindrec.console.picking import Picker
from mindrec.console.times import TimeFields, zone_named
from mindrec.console.views import FormFields
from mindrec.data.placements import CHALLENGER
from mindrec.errors import ConfigError
from mindrec.io.filters import Condition
from mindrec.models.placement_settings import RULES, Faults, Fields
from mindrec.ranking.plans import BOOST, HIDE, PIN

ITEMS, CONDITION, ALWAYS = "items", "condition", "always"
_WHOLE_NUMBERS = ("k", "max_shown")
_PERCENTAGES = ("diversity", "explore")
_CHOICES = ("when", "value", "diversify_by", "exclude_seen")
_PLAIN = (*_WHOLE_NUMBERS, *_PERCENTAGES, *_CHOICES)
_ITEM_LISTS = ("candidates", "exclude")
# In place of an unreadable condition, so that the faults of the later ones keep their numbers.
_STAND_IN = "item_id!=0"
_SWITCHES = {"true": True, "false": False}


@dataclass
class ConditionFields:
    """A condition in its three parts."""

    attribute: str = ""
    operator: str = "="
    value: str = ""

    @classmethod
    def read(cls, fields: FormFields, name: str) -> "ConditionFields":
        return cls(*_texts(fields, name, "attribute", "operator", "value"))

    @classmethod
    def of(cls, text: str) -> "ConditionFields":
        attribute, operator, value = Condition.parse(text)
        return cls(attribute, "=" if operator == "==" else operator, value)

    def setting(self) -> str:
        if not self.attribute or not self.value:
            raise ConfigError("choose an attribute, and type the value to compare it with")
        # The space keeps a value such as "=5" from being read as a part of the operator.
        space = " " if self.value[0] in "<>=~" else ""
        return f"{self.attribute}{self.operator}{space}{self.value}"


@dataclass
class SelectionFields:
    """Some products, or a condition. `by` says which counts, and may also be `ALWAYS`."""

    by: str = ITEMS
    items: Picker = field(default_factory=Picker)
    condition: ConditionFields = field(default_factory=ConditionFields)

    @classmethod
    def read(cls, fields: FormFields, name: str) -> "SelectionFields":
        by = fields.get(f"{name}.by", ITEMS)
        return cls(by, Picker.read(fields, name), ConditionFields.read(fields, name))

    @classmethod
    def of(cls, value: str | list[Any] | None) -> "SelectionFields":
        if isinstance(value, str):
            return cls(CONDITION, condition=ConditionFields.of(value))
        return cls(ALWAYS) if value is None else cls(items=Picker.of(value))

    def setting(self) -> str | list[Any] | None:
        if self.by != ITEMS:
            return self.condition.setting() if self.by == CONDITION else None
        if self.items.fault or not self.items.ids:
            raise ConfigError(self.items.fault or "find a product by its title, and choose it")
        return self.items.setting()


@dataclass
class RuleFields:
    """One row of the rules."""

    action: str
    items: SelectionFields = field(default_factory=SelectionFields)
    rank: str = "1"
    by: str = "2"
    unless_seen: bool = False
    start: TimeFields = field(default_factory=TimeFields)
    end: TimeFields = field(default_factory=TimeFields)
    only_if: SelectionFields = field(default_factory=lambda: SelectionFields(ALWAYS))

    @classmethod
    def read(cls, fields: FormFields, name: str) -> "RuleFields":
        action, rank, by, unless_seen = _texts(fields, name, "action", "rank", "by", "unless_seen")
        action = action if action in (PIN, BOOST) else HIDE
        start, end = (
            TimeFields(*_texts(fields, f"{name}.{each}", "day", "time", "stored"))
            for each in ("from", "until")
        )
        items = SelectionFields.read(fields, f"{name}.{action}")
        only_if = SelectionFields.read(fields, f"{name}.if")
        return cls(action, items, rank, by, bool(unless_seen), start, end, only_if)

    @classmethod
    def of(cls, rule: Fields, zone: ZoneInfo) -> "RuleFields":
        (action,) = rule.keys() & {PIN, HIDE, BOOST}
        return cls(
            action,
            SelectionFields.of([rule[PIN]] if action == PIN else rule[action]),
            str(rule.get("rank", "")),
            f"{rule.get('by', 2):.12g}",
            rule.get("unless_seen", False),
            TimeFields.of(rule.get("from"), zone),
            TimeFields.of(rule.get("until"), zone),
            SelectionFields.of(rule.get("if")),
        )

    def setting(self, name: str, zone: ZoneInfo, faults: Faults) -> Fields:
        rule: Fields = {}
        with faults.of(f"{name}.{self.action}"):
            items = self.items.setting()
            rule[self.action] = items[-1] if self.action == PIN and items else items
        if self.action == PIN:
            with faults.of(f"{name}.rank"):
                rule["rank"] = _number(self.rank)
            rule["unless_seen"] = self.unless_seen or None
        if self.action == BOOST:
            with faults.of(f"{name}.by"):
                rule["by"] = _number(self.by)
                if (rule["by"] or 0) <= 0:
                    raise ConfigError("type a number above 0. To keep products out, hide them")
        for end, typed in {"from": self.start, "until": self.end}.items():
            with faults.of(f"{name}.{end}"):
                rule[end] = typed.setting(zone)
        with faults.of(f"{name}.if"):
            rule["if"] = self.only_if.setting()
        return {key: value for key, value in rule.items() if value is not None}


@dataclass
class CapFields:
    """One entry of `max_per`."""

    attribute: str = ""
    most: str = "2"


@dataclass
class PlacementForm:
    """All of a placement but its A/B test.

    Attributes:
        zone: That of the rules' times.
        plain: The options that are one field each, by name.
        lists: `candidates` and `exclude`.
        others: The settings that have no field, as JSON, so that a save keeps them.
    """

    zone: ZoneInfo
    plain: dict[str, str]
    where: list[ConditionFields]
    max_per: list[CapFields]
    rules: list[RuleFields]
    lists: dict[str, Picker]
    others: str

    @classmethod
    def read(cls, fields: FormFields) -> "PlacementForm":
        """Returns the form as it was posted."""

        def rows(name: str, part: str) -> Iterator[str]:
            names = (f"{name}.{number}" for number in count())
            return takewhile(lambda row: f"{row}.{part}" in fields, names)

        return cls(
            zone_named(fields.get("zone", "")),
            {name: fields.get(name, "").strip() for name in _PLAIN},
            [ConditionFields.read(fields, row) for row in rows("where", "value")],
            [
                CapFields(*_texts(fields, row, "attribute", "most"))
                for row in rows("max_per", "most")
            ],
            [RuleFields.read(fields, row) for row in rows(RULES, "action")],
            {name: Picker.read(fields, name) for name in _ITEM_LISTS},
            fields.get("others", "").strip(),
        )

    @classmethod
    def of(cls, settings: Fields, zone: ZoneInfo) -> "PlacementForm":
        """Returns the form that shows stored settings."""
        left = {name: value for name, value in settings.items() if name != CHALLENGER}
        plain = dict.fromkeys(_PLAIN, "")
        for name in _PLAIN:
            if name in left and not isinstance(left[name], dict):
                value = left.pop(name)
                text = str(value).lower() if isinstance(value, bool) else str(value)
                plain[name] = f"{100 * value:.10g}" if name in _PERCENTAGES else text
        return cls(
            zone,
            plain,
            [ConditionFields.of(text) for text in left.pop("where", [])],
            [CapFields(name, str(most)) for name, most in left.pop("max_per", {}).items()],
            [RuleFields.of(rule, zone) for rule in left.pop(RULES, [])],
            # An empty list of candidates allows no item, while an empty picker allows all.
            {name: Picker.of(left.pop(name) if left.get(name) else []) for name in _ITEM_LISTS},
            json.dumps(left, ensure_ascii=False) if left else "",
        )

    def add_row(self, kind: str) -> str:
        """Adds an empty condition, cap or rule, and returns the name of its row."""
        if kind == "where":
            self.where.append(ConditionFields())
        elif kind == "max_per":
            self.max_per.append(CapFields())
        else:
            self.rules.append(RuleFields(kind if kind in (PIN, BOOST) else HIDE))
            kind = RULES
        return f"{kind}.{len(self._rows()[kind]) - 1}"

    def remove_row(self, row: str) -> str:
        """Removes a row such as "rules.2", and returns the name of its section."""
        name, _, number = row.partition(".")
        with suppress(KeyError, IndexError, ValueError):
            del self._rows()[name][int(number)]
        return name

    def _rows(self) -> dict[str, list[Any]]:
        return {"where": self.where, "max_per": self.max_per, RULES: self.rules}

    def uses(self, names: Iterable[str]) -> bool:
        """Says whether one of these plain fields is filled in, or a list, or the other settings."""
        has_items = any(picker.ids or picker.text for picker in self.lists.values())
        return has_items or bool(self.others) or any(self.plain[name] for name in names)

    def pickers(self, *, only_in_use: bool = False) -> list[Picker]:
        """Returns the pickers. One is not in use if its rule goes by a condition instead."""
        selections = [each for rule in self.rules for each in (rule.items, rule.only_if)]
        of_rules = [each.items for each in selections if each.by == ITEMS or not only_in_use]
        return [*of_rules, *self.lists.values()]

    def settings(self, faults: Faults) -> Fields:
        """Returns the settings, and notes in `faults` each field that can't be read."""
        found: Fields = {}
        for name, text in self.plain.items():
            with faults.of(name):
                found[name] = _plain_setting(name, text) if text else None
        found |= {"where": [], "max_per": {}}
        for number, condition in enumerate(self.where):
            found["where"].append(_STAND_IN)
            with faults.of(f"where.{number}"):
                found["where"][-1] = condition.setting()
        for number, cap in enumerate(self.max_per):
            with faults.of(f"max_per.{number}"):
                if not cap.attribute or not cap.most or cap.attribute in found["max_per"]:
                    raise ConfigError("give a number, and an attribute that has no other limit")
                found["max_per"][cap.attribute] = _number(cap.most)
        numbered = enumerate(self.rules)
        found[RULES] = [rule.setting(f"{RULES}.{n}", self.zone, faults) for n, rule in numbered]
        for name, picker in self.lists.items():
            with faults.of(name):
                if picker.fault:
                    raise ConfigError(picker.fault)
                found[name] = picker.setting()
        found = {name: value for name, value in found.items() if value not in (None, [], {})}
        with faults.of("others"):
            found |= self._other_settings(found)
        return found

    def _other_settings(self, found: Fields) -> Fields:
        try:
            others = json.loads(self.others or "{}")
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"this is not valid JSON ({error})") from None
        if not isinstance(others, dict):
            raise ConfigError('write a JSON object, such as {"seed": 1}')
        for name in others.keys() & {*found, CHALLENGER}:
            raise ConfigError(f"{name} has a field of its own in this form: take it out here")
        return others


def _texts(fields: FormFields, name: str, *parts: str) -> list[str]:
    return [fields.get(f"{name}.{part}", "").strip() for part in parts]


def _plain_setting(name: str, text: str) -> Any:
    if name in _PERCENTAGES:
        return share_in(text)
    if name in _WHOLE_NUMBERS:
        return _number(text)
    return _SWITCHES.get(text, text) if name == "exclude_seen" else text


def share_in(percentage: str) -> float:
    """Reads a percentage as a share from 0 to 1."""
    number = _number(percentage.rstrip("% "))
    if number is None or not 0 <= number <= 100:
        raise ConfigError(f"type a percentage from 0 to 100, not “{percentage:.40}”")
    return round(number / 100, 12)


def _number(text: str) -> float | None:
    """Reads a number, or None from an empty field. 0,5 is a half, but 1,000 is ambiguous."""
    if not text:
        return None
    _, _, decimals = text.partition(",")
    try:
        number = float(text if len(decimals) == 3 else text.replace(",", "."))
    except ValueError:
        raise ConfigError(f"type a plain number, not “{text:.40}”") from None
    return int(number) if number.is_integer() else number
