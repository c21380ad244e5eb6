"""A shop's rules, as masks and bonuses over the catalogue."""

import math
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from cachetools import LRUCache

from mindrec.data.attributes import AVAILABLE, PUBLISHED, Attributes
from mindrec.data.clock import Clock
from mindrec.data.column_types import NUMBER, prevailing_type, read_as, without_strays
from mindrec.data.features import as_arrow
from mindrec.data.ids import Vocabulary
from mindrec.data.sequences import Sequences
from mindrec.errors import ConfigError, DataError
from mindrec.io.filters import Condition, Unmatched
from mindrec.limits import MAX_RULES
from mindrec.ranking.whens import NOW
from mindrec.retrieval.index import Eligible

# So many masks and bonuses are cached at least, and more of them while they are small.
CACHED_RULES = 32
MAX_CACHED_RULES = 2048
CACHED_CELLS = 2**26
# Ranking by value searches so many bands of value, each with a search of its own.
VALUE_BANDS = 12
# An item without a value scores this much less than the cheapest one, which puts it last.
WORTHLESS = 30.0
# In some shops' exports `published` says whether an item is published, and not when.
FLAGS = {"", "true", "false", "yes", "no", "1", "0", "-1", "1.0", "0.0", "-1.0"}
_CALENDAR = Clock("dates")
_ROUNDING = 1e-13  # the relative error of a time that was converted through floats
_ORDERINGS = {">": np.greater, ">=": np.greater_equal, "<": np.less, "<=": np.less_equal}
_RELATIVE_TIME = re.compile(r"now\s*(?:([+-])\s*(.*))?", re.IGNORECASE)


class TimeBound(NamedTuple):
    """A condition such as `published>now-2d`, with its time worked out on the model's clock."""

    column: str
    operator: str
    time: float
    clock: Clock


class Embargo(NamedTuple):
    """Holds back the items that are published at `time` or later, on this clock."""

    time: float
    clock: Clock


class Among(NamedTuple):
    """The condition of being one of some items, whose ids are given as text."""

    ids: frozenset[str]


class Unmet(NamedTuple):
    """The opposite of a condition."""

    rule: "Rule"


Rule = str | TimeBound | Embargo | Among | Unmet


def search_depth(k: int) -> int:
    """Return how many items a ranking's search finds for a list of `k`, as none sees every term."""
    return 2 * k + 20


def rule_at(text: str | Among, clock: Clock, now: float) -> Rule:
    """Return a condition as it stands, or as a `TimeBound` if it compares with `now`."""
    if isinstance(text, Among) or "now" not in text.lower():
        return text
    column, operator, value = Condition.parse(text)
    relative = _RELATIVE_TIME.fullmatch(value)
    if relative is None or operator not in _ORDERINGS:
        return text
    if clock.kind == "none":
        raise ConfigError(f"can't apply {text}: the model's log has no times, so it has no now")
    sign, duration = relative.groups()
    shift = 0.0 if sign is None else clock.duration(duration, f"the condition {text}")
    return TimeBound(column, operator, now - shift if sign == "-" else now + shift, clock)


class Boost:
    """What the business adds to each item's score: the logarithm of a factor on its odds.

    Args:
        terms: The bonuses by the name of their term: "boost", and "value" if it was asked for.
        bands: A number for each item. Items with the same number have about the same bonus.
    """

    def __init__(self, terms: dict[str, np.ndarray], bands: np.ndarray) -> None:
        self.terms = terms
        self.bonuses = np.sum(list(terms.values()), axis=0)
        self._bands = bands
        self._levels: tuple[Eligible | None, list[Eligible]] | None = None

    def levels(self, eligible: Eligible | None) -> list[Eligible]:
        """Return the eligible items, in a set for each band.

        An index knows nothing of bonuses, but within one band they change little or no order.
        """
        known = self._levels
        if known is None or known[0] is not eligible:
            allowed = True if eligible is None else eligible.mask
            levels = [Eligible((self._bands == band) & allowed) for band in np.unique(self._bands)]
            known = (eligible, [level for level in levels if level.count])
            self._levels = known
        return known[1]


class Groups(NamedTuple):
    """The catalogue, grouped by the values of one attribute. An item may be in several groups."""

    members: Sequences  # each item's groups
    names: list[str]
    sizes: np.ndarray


class Rules:
    """Turns conditions on the attributes of one catalogue into masks and bonuses.

    Recent results are cached, since a page sends the same rules with every request.
    """

    def __init__(self, attributes: Attributes, items: Vocabulary, catalogue_size: int) -> None:
        self.attributes = attributes
        self.items = items
        self.catalogue_size = catalogue_size
        room = min(MAX_CACHED_RULES, max(CACHED_RULES, CACHED_CELLS // (1 + 8 * catalogue_size)))
        self._cache: LRUCache[Hashable, Any] = LRUCache(room)
        self._masks: LRUCache[Hashable, Any] = LRUCache(2 * room)
        self._unmatched: LRUCache[Hashable, Any] = LRUCache(CACHED_RULES)
        self._publications: dict[Clock, tuple[Clock, np.ndarray]] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Rules, (self.attributes, self.items, self.catalogue_size)

    def with_attributes(self, attributes: Attributes) -> "Rules":
        """Return the rules for the same catalogue with other attributes."""
        rules = Rules(attributes, self.items, self.catalogue_size)
        if attributes.items is self.attributes.items and "rows" in vars(self):
            # Looking up a large catalogue again would cost far more than a change of stock.
            rules.rows = self.rows
        return rules

    @cached_property
    def rows(self) -> np.ndarray:
        """Each item's row among the attributes, or -1."""
        if not len(self.attributes.items):
            return np.full(self.catalogue_size, -1)
        return self.attributes.items.codes(self.items.ids[: self.catalogue_size])

    def values(self, name: str, items: np.ndarray) -> pa.Array:
        """Return one attribute of these items."""
        return self.attributes.values(self.attributes.name(name), self.rows[items])

    def titles(self, items: np.ndarray) -> list[str]:
        """Return each item's title, or its id if it has none."""
        name = self.attributes.title
        ids = self.items.ids_of(items)
        titles = [None] * len(items) if name is None else self.values(name, items).to_pylist()
        return [str(title or item) for title, item in zip(titles, ids, strict=True)]

    def groups(self, name: str) -> Groups:
        """Return the catalogue grouped by an attribute."""
        name = self.attributes.name(name)

        def build() -> Groups:
            members, names = self.attributes.groups(name, self.rows)
            return Groups(members, names, np.bincount(members.items, minlength=len(names)))

        return self.cached(("groups", name), build)

    def eligible(self, where: tuple[Rule, ...] = ()) -> Eligible | None:
        """Return the available items that meet all conditions, or None if no rule applies."""
        withdrawing = AVAILABLE in self.attributes.columns
        if not where and not withdrawing:
            return None

        def build() -> Eligible:
            masks = [self.holds(condition) for condition in where]
            if withdrawing:
                available = self.attributes.values(AVAILABLE, self.rows).fill_null(True)
                masks.append(available.to_numpy(zero_copy_only=False))
            return Eligible(np.logical_and.reduce(masks))

        return self.cached(("where", where), build)

    def on_offer(self, items: np.ndarray, embargo: tuple[Rule, ...]) -> np.ndarray:
        """Return which items are available and published, so that a page may name them."""
        eligible = self.eligible(embargo)
        return np.ones(items.shape, bool) if eligible is None else eligible.mask[items]

    def published(self, clock: Clock) -> np.ndarray | None:
        """Return each item's `published` on a clock, or NaN. None if that is absent or a flag.

        Raises:
            DataError: Its cells can't be placed on the clock.
        """
        name = self.attributes.stored_name(PUBLISHED)
        if name is None:
            return None
        distinct = self.attributes.columns[name].unique().drop_null()
        if len(distinct) <= len(FLAGS):
            spellings = {str(cell).lower() for cell in distinct.to_pylist()}
            if spellings <= FLAGS:
                return None
        return self._times(name, clock)

    def embargo(self, clock: Clock, now: float) -> tuple[Rule, ...]:
        """Return the rule that holds back what is not published by `now`, or none if all is.

        The rule names the next publication, so that its mask stays cached until then.
        """
        if clock not in self._publications:
            self._publications[clock] = self._publication_times(clock)
        own_clock, times = self._publications[clock]
        if not len(times):
            return ()
        if own_clock != clock:
            now = _real_time(own_clock)
        elif clock.present(now) is not None:
            # Items appear on time on a current log, however long ago its last event was.
            now = max(now, _real_time(clock))
        now += abs(now) * _ROUNDING
        if times[-1] <= now:
            return ()
        return (Embargo(float(times[times.searchsorted(now, side="right")]), own_clock),)

    def _publication_times(self, clock: Clock) -> tuple[Clock, np.ndarray]:
        """Return the clock that `published` is written on, and its distinct times in order."""
        # Dates count by the real time in a log that has none, such as one of basket numbers.
        clocks = [_CALENDAR, clock] if clock.day is None else [clock, _CALENDAR]
        for each in clocks:
            with suppress(DataError):  # `LiveCatalogue.published` warns of what is no time
                times = self.published(each)
                if times is not None:
                    return each, np.unique(times[~np.isnan(times)])
        return clock, np.zeros(0)

    def boost(self, factors: tuple[tuple[Rule, float], ...], value: str | None = None) -> Boost:
        """Return the bonuses for pairs of a condition and a factor, and for an item's `value`."""

        def build() -> Boost:
            bonuses = np.zeros(self.catalogue_size, np.float32)
            for condition, factor in factors:
                bonuses += self.holds(condition) * np.float32(math.log(factor))
            distinct, bands = np.unique(bonuses, return_inverse=True)
            if len(distinct) > MAX_RULES + 1:
                # Each band costs a search, so near bonuses share one.
                edges = np.linspace(distinct[0], distinct[-1], MAX_RULES, endpoint=False)
                bands = np.searchsorted(edges, bonuses, side="right")
            if value is None:
                return Boost({"boost": bonuses}, bands)
            log_values, value_bands = self._log_values(value)
            return Boost({"boost": bonuses, "value": log_values}, bands * VALUE_BANDS + value_bands)

        return self.cached(("boost", factors, value), build)

    def unmatched(self, conditions: tuple[str, ...]) -> list[Unmatched]:
        """Return the values in these conditions that no item has, be it withdrawn or new."""

        def build() -> list[Unmatched]:
            parsed = [Condition.parse(text) for text in dict.fromkeys(conditions)]
            listing = [each for each in parsed if each.lists_values]
            return [found for each in listing for found in each.unmatched(self._every(each.column))]

        return self.cached(conditions, build, self._unmatched)

    def _every(self, name: str) -> pa.Array:
        """Return a column's cells for all items of which anything is known."""
        if name.lower() != "item_id":
            return self.attributes.columns[self.attributes.name(name)]
        return self._every_id

    @cached_property
    def _every_id(self) -> pa.Array:
        is_in_catalogue = np.zeros(len(self.attributes.items) + 1, bool)
        is_in_catalogue[self.rows] = True
        others = pd.Series(self.attributes.items.ids[~is_in_catalogue[:-1]], name="item_id")
        return _id_cells(self.items.extended(others) if len(others) else self.items)

    def _log_values(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the logarithm of each item's value, and its band, from 0 for a worthless one."""
        column = self.values(name, np.arange(self.catalogue_size))
        if prevailing_type(column, [NUMBER]) != NUMBER:
            raise ConfigError(f"value needs an attribute of numbers, and {name!r} is not one")
        column = read_as(column, NUMBER)
        values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        has_value = np.isfinite(values) & (values > 0)
        if not has_value.any():
            raise ConfigError(f"value needs items whose {name!r} is above 0, and there are none")
        logs = np.log(values[has_value])
        log_values = np.full(len(values), logs.min() - WORTHLESS, np.float32)
        log_values[has_value] = logs
        lower_edges = np.linspace(logs.min(), logs.max(), VALUE_BANDS - 1, endpoint=False)
        bands = np.zeros(len(values), np.int64)
        bands[has_value] = np.searchsorted(lower_edges, logs, side="right")
        return log_values, bands

    def _times(self, name: str, clock: Clock) -> np.ndarray:
        """Return an attribute as times on this clock, with NaN for an empty cell."""

        def build() -> np.ndarray:
            values = self.values(name, np.arange(self.catalogue_size))
            return clock.read_attribute(without_strays(values), name)

        return self.cached(("times", name.casefold(), clock), build)

    def codes(self, among: Among) -> np.ndarray:
        """Return the codes of those of some items that are in the catalogue."""

        def build() -> np.ndarray:
            codes = self.items.codes(list(among.ids))
            return codes[(codes >= 0) & (codes < self.catalogue_size)]

        return self.cached(("codes", among), build, self._masks)

    def holds(self, rule: Rule) -> np.ndarray:
        """Return which items of the catalogue meet a condition. The mask must not be changed."""
        return self.cached(rule, lambda: self._mask_of(rule), self._masks)

    def _mask_of(self, rule: Rule) -> np.ndarray:
        if isinstance(rule, Unmet):
            return ~self.holds(rule.rule)
        if isinstance(rule, Among):
            return Eligible.among(self.codes(rule), self.catalogue_size).mask
        if isinstance(rule, Embargo):
            return ~(self._times(PUBLISHED, rule.clock) >= rule.time)
        if isinstance(rule, TimeBound):
            return _ORDERINGS[rule.operator](self._times(rule.column, rule.clock), rule.time)
        condition = Condition.parse(rule)
        if condition.column.lower() == "item_id":
            values = _id_cells(self.items)[: self.catalogue_size]
        else:
            values = self.attributes.values(self.attributes.name(condition.column), self.rows)
        return condition.holds_for_items(values)

    def cached(
        self, key: Hashable, build: Callable[[], Any], cache: LRUCache[Hashable, Any] | None = None
    ) -> Any:
        """Return the cached value for `key`, or build it while other threads go on."""
        cache = self._cache if cache is None else cache
        with self._lock:
            value = cache.get(key)
        if value is None:
            value = build()
            with self._lock:
                cache[key] = value
        return value


def _real_time(clock: Clock) -> float:
    """Return the real time in ticks, with the fraction that `published` may have too."""
    return (_CALENDAR.wall() or 0) * clock.ticks(1) / _CALENDAR.ticks(1)


def _id_cells(items: Vocabulary) -> pa.Array:
    """Return the ids as whole numbers, or as text if any is text."""
    return as_arrow(pd.Series(items.ids))


class Pin(NamedTuple):
    """An item's code, its rank from 1 over all pages, and whether it obeys `exclude_seen`."""

    item: int
    rank: int
    unless_seen: bool = False


@dataclass(frozen=True)
class Exploration:
    """The `share` of places to explore. `exposure` says how much each item has been seen."""

    share: float
    seed: int
    exposure: np.ndarray = field(compare=False)  # it is the same for one engine


@dataclass(frozen=True)
class Options:
    """The options that all users of a request share, checked and in item codes.

    Requests to one engine that have equal options can be answered together.

    Attributes:
        seen_since: Is set in place of `exclude_seen` where only the items that a user has seen
            since some time are left out. It has a time for each code of a kind of event, and the
            last is for all further kinds.
        for_accounts: Is set for a request that names a user; see `Engine.view`.
        embargo: As `Rules.embargo` gave it. `eligible` obeys it already.
        pins: As `pins.settled` returns them, or None for a request without a placement.
        pinned: The items that are pinned on the page being made, which count for its caps.
        searched: If not 0, the ranking searches only as deep as for a list of this length.
    """

    k: int
    exclude_seen: bool = True
    when: str = NOW.name
    eligible: Eligible | None = None
    boost: Boost | None = None
    diversity: float = 0.0
    diversify_by: str = "interest"
    seen_since: tuple[float, ...] | None = None
    max_per: tuple[tuple[str, int], ...] = ()
    max_shown: int | None = None
    offset: int = 0
    exploration: Exploration | None = None
    for_accounts: bool = False
    embargo: tuple[Rule, ...] = ()
    pins: tuple[Pin, ...] | None = None
    pinned: tuple[int, ...] = ()
    searched: int = 0

    def levels(self) -> list[Eligible | None]:
        """Return sets of items, each of which an index can search in score order."""
        return [self.eligible] if self.boost is None else [*self.boost.levels(self.eligible)]
