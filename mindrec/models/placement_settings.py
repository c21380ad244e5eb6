"""The form of a placement's settings: reading them, and naming each field that is wrong.

What depends on a model, such as whether an attribute exists, is checked in `placements`.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from mindrec.data.events import require_unicode
from mindrec.data.ids import canonical_text
from mindrec.data.placements import CHALLENGER
from mindrec.errors import ConfigError, FieldFault, MindrecError, PlacementError, suggestion
from mindrec.io.filters import Condition
from mindrec.kinds import Number, Switch
from mindrec.models.options import MAX_SERVED_NAMES, NumberMap, as_texts
from mindrec.models.request import BOOST_FACTOR, MAX_OFFSET, OPTIONS
from mindrec.ranking.plans import BOOST, HIDE, PIN, REQUIRE, PlacementRule, Selection
from mindrec.ranking.rules import Among

# A request's own value replaces the placement's.
REPLACEABLE = (
    *("k", "when", "exclude_seen", "max_shown", "value", "diversity", "diversify_by"),
    *("explore", "seed", "attributes"),
)
# These hold beside the request's own, so that no caller can lift them.
BINDING = ("where", "candidates", "exclude", "boost", "max_per")
RULES = "rules"
MAX_PLACEMENT_RULES = 200
MAX_IDS = 10_000
MAX_TEXT = 1000
DEFAULT_SHARE = 0.5
_NAME = re.compile(r"\w[\w-]{0,63}")
_OWN_FIELDS = {PIN: ("rank", "unless_seen"), HIDE: (), BOOST: ("by",)}
_RULE_EXAMPLE = '{"pin": 50, "rank": 1}, {"hide": "brand=acme"} or {"boost": "tag=sale", "by": 2}'

Fields = dict[str, Any]


class Faults(list[FieldFault]):
    """The faults that have been found so far."""

    @contextmanager
    def of(self, field: str) -> Iterator[None]:
        """Note an error in the block as a fault of this field, and go on after the block."""
        try:
            yield
        except MindrecError as error:
            self.append(FieldFault(field, str(error)))


def require_name(name: object) -> None:
    """Refuse a name that could not stand as it is in a URL's path or a metric's label."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        message = f"use up to 64 letters, digits, - and _, such as home, not {name!r:.80}"
        raise PlacementError([FieldFault("name", message)])


def well_formed(settings: object) -> Fields:
    """Return a placement's settings as JSON values, or raise `PlacementError` with all faults."""
    faults = Faults()
    found = _read_settings(settings, "", faults)
    if faults:
        raise PlacementError(faults)
    return {name: value for name, value in found.items() if value is not None}


def _read_settings(given: object, prefix: str, faults: Faults) -> Fields:
    """Read the main settings, or with a `prefix` those of the challenger."""
    known = [*REPLACEABLE, *BINDING, RULES, *([] if prefix else [CHALLENGER])]
    found: Fields = {}
    for name, value in _fields(given, known, prefix, '{"k": 12, "rules": []}', faults).items():
        with faults.of(prefix + name):
            if value is None:
                found[name] = None
            elif name == RULES:
                found[name] = _read_rules(value, prefix + name, faults)
            elif name == CHALLENGER:
                found[name] = _read_challenger(value, faults)
            else:
                found[name] = _read_option(name, value)
    return found


def _fields(given: object, known: list[str], prefix: str, example: str, faults: Faults) -> Fields:
    """Return the known fields of an object, and note any others."""
    if not isinstance(given, Mapping):
        message = f"write an object such as {example}, not {given!r:.60}"
        faults.append(FieldFault(prefix.rstrip(".") or "settings", message))
        return {}
    for name in given:
        if name not in known:
            faults.append(
                FieldFault(f"{prefix}{name!s:.60}", f"unknown: {suggestion(name, known)}")
            )
    return {name: value for name, value in given.items() if name in known}


def _read_option(name: str, value: Any) -> Any:
    kind = OPTIONS[name].kind
    if name in ("candidates", "exclude"):
        return _read_ids(value)
    if name == "where":
        return [_read_condition(text) for text in as_texts(value, name)]
    if name == "attributes":
        names = list(as_texts(value, name))
        Number(0, MAX_SERVED_NAMES).check("the number of attributes", len(names))
        return names
    if isinstance(kind, Number):  # a server must be able to give what any placement asks for
        kind = Number(kind.low, kind.served_high)
    value = kind.check(name, value)
    if isinstance(kind, NumberMap) and name == "boost":
        return {_read_condition(text): factor for text, factor in value.items()}
    return value


def _read_challenger(given: object, faults: Faults) -> Fields:
    prefix = f"{CHALLENGER}."
    example = '{"share": 0.5, "settings": {"k": 6}}'
    fields = _fields(given, ["settings", "share", "seed"], prefix, example, faults)
    found = {"share": DEFAULT_SHARE, "seed": 0}
    for name, kind in {"share": Number(0.0, 1), "seed": Number(0, 10**9)}.items():
        with faults.of(prefix + name):
            found[name] = kind.check(name, fields.get(name, found[name]))
    if "settings" not in fields and isinstance(given, Mapping):
        raise ConfigError(f"give the settings in which it differs, as in {example}")
    settings = _read_settings(fields.get("settings", {}), f"{prefix}settings.", faults)
    return found | {"settings": settings}


def _read_rules(given: object, field: str, faults: Faults) -> list[Fields]:
    if not isinstance(given, list | tuple):
        raise ConfigError(f"write a list of rules, such as {_RULE_EXAMPLE}")
    if len(given) > MAX_PLACEMENT_RULES:
        raise ConfigError(f"a placement may have {MAX_PLACEMENT_RULES} rules, not {len(given):,}")
    return [_read_rule(rule, f"{field}.{place}", faults) for place, rule in enumerate(given)]


def _read_rule(given: object, field: str, faults: Faults) -> Fields:
    actions = [name for name in _OWN_FIELDS if isinstance(given, Mapping) and name in given]
    if len(actions) != 1:
        message = f"a rule has exactly one of pin, hide and boost, as in {_RULE_EXAMPLE}"
        faults.append(FieldFault(field, message))
        return {}
    (action,) = actions
    readers: dict[str, Any] = {
        action: _read_id if action == PIN else _read_selection,
        "rank": lambda value: Number(1, MAX_OFFSET).check("rank", value),
        "unless_seen": lambda value: Switch().check("unless_seen", value),
        "by": lambda value: BOOST_FACTOR.check("the factor", value),
        "from": _read_time,
        "until": _read_time,
        "if": _read_selection,
    }
    known = [action, *_OWN_FIELDS[action], "from", "until", "if"]
    fields = _fields(given, known, f"{field}.", _RULE_EXAMPLE, faults)
    rule = {}
    for name, value in fields.items():
        with faults.of(f"{field}.{name}"):
            if value is not None or name == action:
                rule[name] = readers[name](value)
    if action == BOOST and fields.get("by") is None:
        faults.append(
            FieldFault(f"{field}.by", "a boost needs a factor, such as 2, or 0.5 to bury")
        )
    if _seconds(rule.get("from"), -math.inf) >= _seconds(rule.get("until"), math.inf):
        message = f"it must be after from, since the rule ends as {rule['until']} begins"
        faults.append(FieldFault(f"{field}.until", message))
    return rule


def _read_id(value: object) -> int | str:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int or (isinstance(value, str) and 0 < len(value) <= MAX_TEXT):
        require_unicode([str(value)], "ids")
        return value
    raise ConfigError(f"an item's id is a whole number or a text, not {value!r:.60}")


def _read_ids(value: object) -> list[int | str]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise ConfigError(f"write a list of items' ids, not {value!r:.60}")
    ids = list(value)
    if len(ids) > MAX_IDS:
        raise ConfigError(f"a list may have {MAX_IDS:,} ids: for more, give the items an attribute")
    return list(map(_read_id, ids))


def _read_condition(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise ConfigError(f"a condition may have {MAX_TEXT:,} characters, not {len(text):,}")
    require_unicode([text], "conditions")
    Condition.parse(text)
    return text


def _read_selection(value: object) -> str | list[int | str]:
    """Read a condition, a list of ids, or one id that is a number."""
    if not isinstance(value, str):
        return _read_ids(value if isinstance(value, Iterable) else [value])
    try:
        return _read_condition(value)
    except ConfigError as error:
        raise ConfigError(f"{error}. To name items, put their ids in a list") from None


def _read_time(value: object) -> str:
    text = value.isoformat() if isinstance(value, date) else value
    try:
        _seconds(text.strip(), 0)  # type: ignore[attr-defined]
    except (AttributeError, ValueError, OverflowError):
        raise ConfigError(
            f"write a time such as 2027-01-08 or 2027-01-08T09:00+01:00, not {value!r:.60}"
        ) from None
    return str(text).strip()


def read_rule_time(text: str) -> datetime:
    """Read a rule's ISO 8601 time. One without a zone is in UTC."""
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _seconds(text: str | None, default: float) -> float:
    """Return a rule's time as a Unix time."""
    return default if text is None else read_rule_time(text).timestamp()


def rules_of(name: str, value: Any, field: str) -> list[PlacementRule]:
    """Return the rules that a well-formed setting stands for. `field` is where it stands."""
    if name == "where":
        return [PlacementRule(f"{field}.{n}", REQUIRE, text) for n, text in enumerate(value)]
    if name == "boost":
        return [PlacementRule(field, BOOST, text, factor) for text, factor in value.items()]
    if name == RULES:
        return [_rule_of(rule, f"{field}.{place}") for place, rule in enumerate(value)]
    return [PlacementRule(field, REQUIRE if name == "candidates" else HIDE, _selection(value))]


def _rule_of(rule: Fields, field: str) -> PlacementRule:
    (action,) = rule.keys() & _OWN_FIELDS
    return PlacementRule(
        field,
        action,
        _selection([rule[PIN]] if action == PIN else rule[action]),
        rule.get("rank", 1) if action == PIN else rule.get("by", 0),
        _seconds(rule.get("from"), -math.inf),
        _seconds(rule.get("until"), math.inf),
        _selection(rule["if"]) if "if" in rule else None,
        rule.get("unless_seen", False),
    )


def _selection(value: str | list[int | str]) -> Selection:
    return value if isinstance(value, str) else Among(frozenset(map(canonical_text, value)))
