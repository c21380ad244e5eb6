"""The log that a model holds: its users, its items and every user's history."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mindrec.config import LogShape
from mindrec.data.batch import NO_EVENTS, Events, Labels
from mindrec.data.clock import (
    LONG_AGO,
    MIN_EVENTS_TO_JUDGE,
    WITNESSES,
    Clock,
    Judgement,
    Past,
    UserTimes,
    start_of,
)
from mindrec.data.erasures import Erasures
from mindrec.data.events import kinds_of, moments_of, negative_kinds
from mindrec.data.flattening import Arrays, flattened, restored
from mindrec.data.ids import FEW_IDS, Vocabulary
from mindrec.data.linking import with_links, with_owners
from mindrec.data.links import NOBODY
from mindrec.data.meanings import negative_among
from mindrec.data.merging import (
    at_counted_times,
    in_time_order,
    sorted_by_time,
    timed_after,
    updated_negatives,
)
from mindrec.data.overlay import Patch, Patched, as_draft, with_rows
from mindrec.data.repeats import changed_rows, find_repeats, reconciled, with_origins
from mindrec.data.retention import Retention, were_retired
from mindrec.data.sequences import (
    LEARNED,
    LIFTED,
    STAMPED,
    UNTIMED,
    Sequences,
    stable_order,
)
from mindrec.data.times import Time
from mindrec.data.visitors import are_tokens
from mindrec.errors import DataError, warn

MAX_KINDS = 64
# Where the unit of the times is unknown, the log is taken to span this many days.
ASSUMED_DAYS = 100
POPULAR_SHARE = 0.1  # of the items that had a user in the period

_NO_ROWS = np.zeros(0, np.int64)
_EVENT_TABLES = ("histories", "negatives", "misdated")
TABLES = (*_EVENT_TABLES, "impressions")
# The cached properties that a model folder keeps, each with a value of its form.
_SUMMARIES = {
    "counts": _NO_ROWS,
    "span": 0.0,
    "_start": 0.0,
    "_witness_window": 0.0,
    "_witnesses": UserTimes(_NO_ROWS, _NO_ROWS),
}


class Expired(NamedTuple):
    """The times up to which a log has let things go, and so can't recognise them any more.

    Attributes:
        single: The visitors with a single event.
        everyone: The ids of all visitors.
        events: Anyone's events, which were retired.
    """

    single: float = LONG_AGO
    everyone: float = LONG_AGO
    events: float = LONG_AGO

    @property
    def visitors(self) -> float:
        """The time up to which any visitor has expired."""
        return max(self.single, self.everyone)


class Merged(NamedTuple):
    """The result of merging a batch of events into `Interactions`.

    Attributes:
        interactions: The log with the new events.
        users: The sorted codes of the users whose events changed.
        given: How many events the batch had.
        new: How many of those the log did not hold yet.
        checked: Whether events that the log already held could be recognised, by times or ids.
        added: A row for each of `users`, with the batch's events that joined their history.
    """

    interactions: "Interactions"
    users: np.ndarray
    given: int = 0
    new: int = 0
    checked: bool = True
    added: Sequences = Sequences.empty(0)

    def including(self, users: np.ndarray) -> "Merged":
        """Adds the sorted codes of other users whose events changed."""
        if not len(users):
            return self
        everyone = np.union1d(self.users, users)
        rows = np.full(len(everyone), -1)
        rows[everyone.searchsorted(self.users)] = np.arange(len(self.users))
        return self._replace(users=everyone, added=self.added.take(rows))

    def describe(self) -> str:
        if not self.checked:
            return (
                f"{self.new:,} events added; without times, it can't be known whether they were "
                "delivered before"
            )
        return f"{self.new:,} new events, and {self.given - self.new:,} that the model already held"


@dataclass(frozen=True, eq=False)
class Interactions:
    """Every user's events, in integer codes and in time order.

    It never changes in place: `merge` returns a new one that shares the untouched histories. After
    a small merge, `histories.take` stays cheap, while whole columns such as `histories.items` are
    built on first use. See `mindrec.data.overlay`.

    Attributes:
        users: The ids of the users, and the tokens of the visitors, who count as users here.
        histories: A row for each user. Events that the network has learned are marked `LEARNED`.
        catalogue_size: How many items the network knows. Later codes wait for the next update.
        kinds: The names of the event kinds; `kinds[n]` has the code `n + 1`.
        newest: The time that the clock has reached, from which trends decay. A few users' events
            may be later, until others confirm them; see `Clock.judge`.
        negative_kinds: The kinds, such as dislikes, that never enter `histories`.
        negatives: A row for each user with their events of those kinds, or None if there are none.
        misdated: A row for each user with their events whose times were not believed, or None.
            Such an event is also stored in the usual way, as one without a time. Its copy here
            keeps the time that it came with, by which it is recognised if it comes again.
        impressions: A row for each user with what they were shown lately, or None. See
            `mindrec.data.impressions`.
        links: A row for each visitor, whose entries are the codes of the users that it was linked
            to, and when. None if there are no links. See `mindrec.data.links`.
        expired: Up to which times visitors and events have gone; see `mindrec.expiry`.
        retention: How long they are kept.
        erasures: The users who were forgotten, whose older events it refuses.
    """

    users: Vocabulary = field(default_factory=Vocabulary)
    items: Vocabulary = field(default_factory=Vocabulary)
    histories: Sequences = field(
        default_factory=lambda: replace(Sequences.empty(0), marks=np.zeros(0, np.uint8))
    )
    catalogue_size: int = 0
    clock: Clock = field(default_factory=Clock)
    kinds: tuple[str, ...] = ()
    newest: float = LONG_AGO
    negative_kinds: tuple[str, ...] = ()
    negatives: Sequences | None = None
    misdated: Sequences | None = None
    impressions: Sequences | None = None
    links: Sequences | None = None
    expired: Expired = field(default_factory=Expired)
    retention: Retention = field(default_factory=Retention)
    erasures: Erasures = field(default_factory=Erasures)

    def __post_init__(self) -> None:
        object.__setattr__(self, "clock", self.clock.recognising(self.newest))

    @classmethod
    def of(
        cls,
        events: pd.DataFrame,
        time_unit: str | None = None,
        negative_events: str | Iterable[str] | None = None,
        erasures: Erasures | None = None,
        links: Events = NO_EVENTS,
    ) -> "Interactions":
        """Builds a log from checked events, all of which count as learned.

        `time_unit` and `negative_events` are the options of `fit`, and are checked here.
        `erasures` and `links` are those of an earlier model.
        """
        table = Events.of_frame(events)
        kinds = tuple(table.kinds.values.tolist())
        negative = negative_kinds(negative_events, kinds)
        clock = Clock.for_times(table.times if len(table) else None, time_unit)
        blank = cls(
            clock=clock,
            kinds=kinds if len(kinds) <= MAX_KINDS else (),  # known, so their names decide no more
            negative_kinds=negative,
            erasures=erasures or Erasures(),
        )
        # The links of forgotten users must come first. The others need the log's ids.
        blank = blank.merge_links(links).interactions
        interactions = blank.merge(table).interactions.merge_links(links).interactions
        if negative and not interactions.kinds:
            raise DataError(f"negative_events needs an event column of at most {MAX_KINDS} kinds")
        if negative and not interactions.histories.event_count:
            raise DataError("every event is of a kind in negative_events: nothing is left to learn")
        return interactions.all_learned()

    def tables(self) -> dict[str, Sequences]:
        """Returns the tables of events and impressions, by their field's name."""
        return {name: getattr(self, name) for name in TABLES if getattr(self, name) is not None}

    # Adding events.

    def merge(self, events: Events) -> Merged:
        """Adds events, except those that the log already holds and those of forgotten users."""
        linked = with_owners(self._ready_for(events), events)
        if not len(linked.events) and not len(linked.changed) and linked.log.links is self.links:
            return Merged(self, _NO_ROWS)
        log: Interactions = linked.log
        return log._merge_table(linked.events).including(linked.changed)

    def merge_links(self, links: Events) -> Merged:
        """Adds another log's links, and gives their users the events that they claim."""
        log, moved = with_links(self, links)
        return Merged(log, _NO_ROWS).including(moved)

    def _ready_for(self, events: Events) -> "Interactions":
        if not len(events):
            return self
        clock = Clock.for_times(events.times) if self.clock.kind == "none" else self.clock
        times, _ = clock.read_times(events.times)
        if times is None and clock.kind != "none" and events.own_times is None:
            has_all_ids = events.id_hashes is not None and events.id_hashes.all()
            warn(
                f"the model's times are {clock.kind}, and these events have no such times: they "
                "are put after all others"
                + ("" if has_all_ids else ", and will count again if they are sent again")
            )
        has_ids = events.id_hashes is not None and bool(events.id_hashes.any())
        return self._able_to_hold(clock, times, events.kinds.values.tolist(), has_ids)

    def with_room_for_ids(self) -> "Interactions":
        """Gives the tables a column for the hashes of their rows' own ids."""
        return self._able_to_hold(self.clock, None, [], True)

    def _merge_table(self, events: Events) -> Merged:
        """Adds events whose rows all name their owners."""
        events = self._without_expired(self._without_retired(events))
        if not len(events):
            return Merged(self, _NO_ROWS)
        times, is_timed = self.clock.read_times(events.times)
        grown, users, rows, items = self.coded(events)
        log: Interactions = grown
        columns = with_origins(log._columns(items, times, is_timed, events.kinds), events)
        # Times that suit no clock still give the order of a frame's rows.
        is_ordered_by_own = times is None and events.own_times is None
        order, offsets = _by_row(
            rows, len(users), events.times if is_ordered_by_own else columns.times
        )
        arrived = columns.at(order, offsets)
        if events.were_judged is not None:
            return log._merge(users, arrived, log._believed(users, arrived))
        arrivals = None if events.arrivals is None else events.arrivals[order]
        return log._merge(users, arrived, log._judged(users, arrived, arrivals), arrivals)

    def _without_retired(self, events: Events) -> Events:
        """Drops a frame's events of the retired period, which may have been counted already.

        A live event stays, as nobody else may have it. The next update retires it.
        """
        is_frame = events.own_times is None and events.were_judged is None
        if self.expired.events == LONG_AGO or not is_frame:
            return events
        times, _ = self.clock.read_times(events.times)
        if times is None:
            return events
        is_old = times <= self.expired.events
        if self.clock.day is None and is_old.any():
            held = self.histories.take(self.users.codes(events.users.values))
            is_old &= were_retired(held, events.users.places, times)
        if not is_old.any():
            return events
        warn(
            f"left out {is_old.sum():,} events up to {self.clock.show(self.expired.events)}: the "
            "model has retired events of that time, so it can't tell whether it has counted these. "
            "Only fit takes them"
        )
        return events.take(~is_old)

    def _without_expired(self, events: Events) -> Events:
        """Drops the old events of unknown visitors, which may have been counted and expired."""
        if self.expired.visitors == LONG_AGO or not len(events):
            return events
        times, is_timed = self.clock.read_times(events.times)
        if times is None or times.min() > self.expired.visitors:
            return events
        places, ids = events.users
        limits = np.where(np.bincount(places) == 1, self.expired.visitors, self.expired.everyone)
        limits[~are_tokens(ids) | (self.users.codes(ids) >= 0)] = LONG_AGO
        timed = slice(None) if is_timed is None else is_timed
        is_old = np.zeros(len(events), bool)
        is_old[timed] = times <= limits[places][timed]
        if is_old.any() and events.arrivals is None:
            warn(
                f"left out {is_old.sum():,} anonymous events up to "
                f"{self.clock.show(self.expired.visitors)}: visitors of that time have expired, so "
                "the model can't tell whether it has counted them. Only fit takes them"
            )
        return events.take(~is_old)

    def with_users(self, ids: Labels, is_wanted: np.ndarray) -> tuple["Interactions", np.ndarray]:
        """Adds the users of a column's wanted rows, and returns each row's code, or else -1."""
        wanted = ids if is_wanted.all() else ids.take(is_wanted)
        codes = np.full(len(is_wanted), -1)
        if not len(wanted.values):
            return self, codes
        users, own_codes = _with_codes(self.users, wanted)
        codes[is_wanted] = own_codes[wanted.places]
        return self._with_vocabularies(users, self.items), codes

    def with_tables(self, **tables: Sequences) -> "Interactions":
        """Replaces tables among which events have moved."""
        log = self._changed(**tables)
        histories = tables.get("histories", self.histories)
        if histories.event_count != self.histories.event_count:
            vars(log).pop("counts", None)
        return log

    def as_draft(self) -> "Interactions":
        """Returns an equal log into which a few events are merged faster, for one request."""
        tables = {name: as_draft(table) for name, table in self.tables().items()}
        links = None if self.links is None else as_draft(self.links)
        return self._changed(users=self.users.as_draft(), links=links, **tables)

    def coded(self, events: Events) -> tuple["Interactions", np.ndarray, np.ndarray, np.ndarray]:
        """Gives a table's ids their codes.

        Returns:
            The log with any new ids, the sorted codes of the table's users, each row's position
            among those, and each row's item code.
        """
        # Only the distinct ids are looked up: hashing is slow once the ids outgrow the CPU's cache.
        all_users, user_codes = _with_codes(self.users, events.users)
        all_items, item_codes = _with_codes(self.items, events.items)
        users, rows = np.unique(user_codes, return_inverse=True)
        return (
            self._with_vocabularies(all_users, all_items),
            users,
            rows.astype(np.int32)[events.users.places],
            item_codes.astype(np.int32)[events.items.places],
        )

    def with_ids(
        self, *, users: pd.Series | None = None, items: pd.Series | None = None
    ) -> "Interactions":
        """Adds users or items that may have no events."""
        all_users = self.users if users is None else self.users.extended(users)
        all_items = self.items if items is None else self.items.extended(items)
        return self._with_vocabularies(all_users, all_items)

    def _with_vocabularies(self, all_users: Vocabulary, all_items: Vocabulary) -> "Interactions":
        if all_users is self.users and all_items is self.items:
            return self
        tables = {name: with_rows(table, len(all_users)) for name, table in self.tables().items()}
        if self.links is not None:
            tables["links"] = with_rows(self.links, len(all_users))
        return self._changed(users=all_users, items=all_items, **tables)

    def with_impressions(
        self, impressions: Sequences, arrived: UserTimes | None = None
    ) -> "Interactions":
        """Replaces the table of impressions, which has gained the rows that `arrived`."""
        log = self._changed(impressions=impressions)
        if arrived is not None and "_shown_clock" in vars(self):
            until, witnesses = self._shown_clock
            vars(log)["_shown_clock"] = self._confirmed_shown(witnesses.joined(arrived), until)
        return log

    def with_erasures(self, erasures: Erasures) -> "Interactions":
        """Adds erasures, whose users the log must not hold any more."""
        return self._changed(erasures=self.erasures | erasures)

    def with_retention(self, durations: Mapping[str, str]) -> "Interactions":
        """Changes some values of the retention, which the next update applies."""
        log = copy(self)  # with all cached values
        vars(log)["retention"] = self.retention.changed(durations)
        return log

    def confirming(self, reached: Time) -> "Interactions":
        """Moves the clock to the last event that is confirmed by a time known to have passed."""
        times, _ = self.clock.read_times(np.array([reached], object))
        if times is None or times[0] <= self.newest:
            return self
        ahead = self._witnesses.times
        ahead = ahead[ahead <= times[0].item() + self._witness_window]
        return self._changed(newest=max([self.newest, *ahead.tolist()]))

    def keeping(self, is_kept: np.ndarray, until: float = LONG_AGO) -> "Interactions":
        """Keeps only some events of the histories, and sets the clock back to what they confirm.

        Negative events count for that up to the last of them, or up to `until` if that is later.
        """
        log: Interactions = replace(self, histories=self.histories.keep(is_kept))
        if not self.has_times or not is_kept.any():
            return log
        last = np.asarray(log.histories.times).max().item()
        # The latest few users decide, and the last day nearly always has them.
        events = log._timed_events(max(last - self.day, LONG_AGO))
        events = events.keep(events.times <= max(last, until))
        if len(np.unique(events.users)) < WITNESSES:
            events = log._timed_events(LONG_AGO)
            events = events.keep(events.times <= max(last, until))
        newest = last
        if len(events.times):
            newest, _ = self.clock.confirmed(events, len(self.users), self._witness_window)
        return replace(log, newest=min(newest, self.newest))

    def all_learned(self) -> "Interactions":
        """Marks every event as learned, and takes every item into the catalogue."""
        histories = self.histories.folded()
        marks = np.asarray(histories.marks) | np.uint8(LEARNED)
        histories = replace(histories, marks=marks)
        return replace(self, histories=histories, catalogue_size=len(self.items))

    def with_whole_catalogue(self) -> "Interactions":
        """Takes every item into the catalogue, without touching the events."""
        if self.catalogue_size == len(self.items):
            return self
        whole = self._changed(catalogue_size=len(self.items))
        if "counts" in vars(whole):
            vars(whole)["counts"] = np.pad(self.counts, (0, len(self.items) - len(self.counts)))
        return whole

    def only_users(self, rows: np.ndarray) -> "Interactions":
        """Keeps only these users, with new codes in this order. Links to others lead to nobody."""
        tables: dict[str, Any] = {name: table.take(rows) for name, table in self.tables().items()}
        if self.links is not None:
            codes = np.full(len(self.users) + 1, NOBODY, np.int32)
            codes[rows] = np.arange(len(rows))
            links = self.links.take(rows)
            tables["links"] = replace(links, items=codes[links.items])
        return replace(self, users=Vocabulary(self.users.ids[rows]), **tables)

    # Encoding events without adding them.

    def item_codes(self, ids: object) -> np.ndarray:
        """Returns each id's code within the catalogue, or -1."""
        codes = self.items.codes(ids)
        return np.where(codes < self.catalogue_size, codes, -1)

    def kind_codes(self, names: Iterable[str]) -> np.ndarray:
        """Returns each kind's code, or 0 for an unknown one."""
        codes = [self.kinds.index(name) + 1 if name in self.kinds else 0 for name in names]
        return np.array(codes, np.uint8)

    def encode(self, events: pd.DataFrame, users: Vocabulary) -> Sequences:
        """Returns a history for each of `users`, with -1 for items outside the catalogue.

        Negative events are left out; `rejected_in` finds their items.
        """
        return self._positive(self._encode_frame(events, users))

    def as_newest(self, clicks: Sequences) -> Sequences:
        """Turns bare item codes into events that have just happened."""
        return self._columns(clicks.items, None, None, None).at(slice(None), clicks.offsets)

    # Negative events.

    def negative_with(self, kinds: Iterable[str]) -> tuple[str, ...]:
        """Returns the negative kinds once these have arrived. A new kind's name decides for it."""
        return (*self.negative_kinds, *negative_among(sorted(set(kinds) - set(self.kinds))))

    def rejected(self, users: np.ndarray) -> Sequences:
        """Returns the catalogue's items that each user has rejected, and not taken since."""
        if self.negatives is None:
            return Sequences.empty(len(users))
        return self._still_rejected(self.negatives.take(users))

    def negatives_as_of(self, time: float) -> "Interactions":
        """Returns the log with its negative events as they stood at `time`, for evaluation."""
        if self.negatives is None or self.negatives.times is None:
            return self
        earlier = self.negatives.keep(self.negatives.times <= time)
        earlier = replace(earlier, marks=np.asarray(earlier.marks) & ~np.uint8(LIFTED))
        users = np.flatnonzero(earlier.lengths)
        histories = self.histories.take(users)
        histories = histories.keep(np.asarray(histories.times) <= time)
        nothing = histories.take(np.arange(len(users)), last=0)
        codes = self.kind_codes(self.negative_kinds)
        rows = updated_negatives(histories, earlier.take(users), nothing, codes)
        return self._changed(negatives=with_rows(earlier, len(earlier), Patch(users, rows)))

    def rejected_in(self, events: pd.DataFrame, users: Vocabulary) -> Sequences | None:
        """Does what `rejected` does for a frame's events, or gives None if none is negative."""
        if not self.negative_kinds:
            return None
        encoded = self._encode_frame(events, users)
        if not self._is_negative(encoded).any():
            return None
        nothing = encoded.take(np.arange(len(encoded)), last=0)
        codes = self.kind_codes(self.negative_kinds)
        return self._still_rejected(updated_negatives(nothing, nothing, encoded, codes))

    # Time.

    @property
    def has_times(self) -> bool:
        return self.clock.kind != "none"

    @property
    def newest_shown(self) -> float:
        """What `newest` is for the impressions, which may run past the last event."""
        return max(self.newest, self._shown_clock[0])

    @property
    def day(self) -> float:
        """The ticks in a day. Where the unit is unknown, a fixed share of the log stands in."""
        if self.clock.day is not None:
            return self.clock.day
        span = self.span if self._start is None else float(self.newest) - self._start
        return (span or 1.0) / ASSUMED_DAYS

    def duration(self, text: object, name: str) -> float:
        """Converts a duration such as "2d" to the unit of the stored times; see `Clock`."""
        return self.clock.duration(text, name)

    # Summaries of the whole log.

    def summaries(self) -> Arrays:
        """Returns what lists and merges need, and what it takes a pass over the log to find."""
        log = replace(self)  # without what merges have carried on
        parts = (flattened(getattr(log, name), f"log.{name}") for name in _SUMMARIES)
        return {path: array for part in parts for path, array in part.items()}

    def with_summaries(self, arrays: Arrays) -> "Interactions":
        """Returns the log with those of its `summaries` that are among these arrays."""
        log = replace(self)
        for name, example in _SUMMARIES.items():
            with suppress(KeyError):
                vars(log)[name] = restored(example, f"log.{name}", arrays)
        return log

    def learned_histories(self) -> Sequences:
        """Returns only the events that the network was trained on."""
        return self.histories.keep(self.histories.marked(LEARNED))

    @cached_property
    def learned(self) -> np.ndarray:
        """How many events of each user were trained on."""
        waiting = np.flatnonzero(~self.histories.marked(LEARNED))
        return self.histories.lengths - np.diff(waiting.searchsorted(self.histories.offsets))

    @cached_property
    def counts(self) -> np.ndarray:
        """How many learned events each item of the catalogue has."""
        items = self.histories.items[self.histories.marked(LEARNED)]
        return np.bincount(items, minlength=self.catalogue_size)

    @cached_property
    def span(self) -> float:
        """The time that the log covers, or 0 without times."""
        start = start_of(self.histories.times)
        return 0.0 if start is None else float(self.newest) - start

    @cached_property
    def popular_lately(self) -> tuple[np.ndarray, str]:
        """Which items had the most users lately, and the words that name that period.

        The period is the newest week of a log with dates, and otherwise its newest thirtieth.
        """
        if self.histories.times is None:
            return np.zeros(len(self.items), bool), ""
        has_dates = self.clock.kind == "dates"
        period = int(self.duration("1w", "the period")) if has_dates else self.span / 30
        recent = self.histories.items_only().keep(self.histories.times > self.newest - period)
        users = np.bincount(recent.distinct().items, minlength=len(self.items))
        least = np.quantile(users[users > 0], 1 - POPULAR_SHARE) if users.any() else 0
        return users >= max(least, 2), "this week" if has_dates else "lately"

    def shape(self) -> LogShape:
        """Returns the figures from which default settings are chosen."""
        histories = self.histories
        return LogShape(
            int(np.count_nonzero(histories.lengths)),
            int(np.count_nonzero(self.counts)),
            histories.event_count,
            float(histories.tied().mean()),
        )

    # The steps of encoding.

    @cached_property
    def _no_events(self) -> Sequences:
        """A table without rows, which shows the columns that the histories have."""
        return self.histories.take(_NO_ROWS)

    def _columns(
        self,
        items: np.ndarray,
        times: np.ndarray | None,
        is_timed: np.ndarray | None,
        kinds: Labels | None,
    ) -> Sequences:
        """Puts events into one row, with the columns that the histories have.

        Args:
            items: The events' item codes.
            times: The times of the events that have one, in ticks.
            is_timed: Which events those are, if only some are.
            kinds: The events' kinds.
        """
        count = len(items)
        marks = np.full(count, UNTIMED, np.uint8)
        all_times = None
        if self._no_events.times is not None:
            dtype = self._no_events.times.dtype
            if times is None:
                all_times = np.full(count, self.newest, dtype)
            elif is_timed is None:
                all_times = times.astype(np.result_type(dtype, times), copy=False)
                marks[:] = 0
            else:
                # An event without a time takes the newest time that came before it.
                all_times = np.full(count, self.newest, np.result_type(dtype, times))
                all_times[is_timed] = np.maximum(times, self.newest)
                all_times = np.maximum.accumulate(all_times)
                all_times[is_timed] = times
                marks[is_timed] = 0
        codes = None
        if self._no_events.kinds is not None:
            places, names = kinds or Labels(np.full(count, -1), np.zeros(0, object))
            codes = np.append(self.kind_codes(names), np.uint8(0))[places]  # place -1 gives 0
        items = items.astype(np.int32, copy=False)
        hashes = None if self._no_events.id_hashes is None else np.zeros(count, np.int64)
        return Sequences(items, np.array([0, count]), all_times, codes, marks, hashes)

    def _encode_frame(self, events: pd.DataFrame, users: Vocabulary) -> Sequences:
        kinds = None
        if self.kinds:
            places, names = kinds_of(events)
            kinds = Labels(places, np.array(names, object))
        items = self.item_codes(events["item_id"])
        columns = self._columns(items, self.clock.read(events), None, kinds)
        return columns.at(*_by_row(users.codes(events["user_id"]), len(users), moments_of(events)))

    def _is_negative(self, events: Sequences) -> np.ndarray:
        if not self.negative_kinds or events.kinds is None:
            return np.zeros(events.event_count, bool)
        return np.isin(events.kinds, self.kind_codes(self.negative_kinds))

    def _positive(self, events: Sequences) -> Sequences:
        return events.keep(~self._is_negative(events))

    def _still_rejected(self, negatives: Sequences) -> Sequences:
        in_catalogue = (negatives.items >= 0) & (negatives.items < self.catalogue_size)
        return negatives.items_only().keep(in_catalogue & ~negatives.marked(LIFTED))

    # The steps of merging.

    def _changed(self, **changes: Any) -> "Interactions":
        """Does what `replace` does, but keeps cached values that new events don't outdate."""
        changed = replace(self, **changes)
        # The start is measured again whenever the histories have been rebuilt anyway.
        kept = ["counts", "_witnesses", "_shown_clock"]
        kept += ["_witness_window"] if changed.clock == self.clock else []
        kept += ["_start"] if isinstance(changed.histories, Patched) else []
        cached = {name: vars(self).get(name) for name in kept}
        vars(changed).update({name: value for name, value in cached.items() if value is not None})
        return changed

    def _able_to_hold(
        self, clock: Clock, times: np.ndarray | None, kind_names: list[str], has_ids: bool
    ) -> "Interactions":
        """Returns the log with a clock, kinds and columns that suit these new events."""
        kinds = tuple(dict.fromkeys([*self.kinds, *kind_names]))
        if len(kinds) > MAX_KINDS:
            warn(
                f"the event column has over {MAX_KINDS} distinct values, so its new ones are not "
                "taken as kinds"
            )
            kinds = self.kinds
        negative = self.negative_with(kinds)
        held_times = self._no_events.times
        adds_times = times is not None and held_times is None
        adds_fractions = (
            times is not None
            and held_times is not None
            and times.dtype.kind == "f"
            and held_times.dtype.kind != "f"
        )
        adds_kinds = bool(kinds) and self._no_events.kinds is None
        adds_ids = has_ids and self._no_events.id_hashes is None
        if not (adds_times or adds_fractions or adds_kinds or adds_ids):
            return (
                self if kinds == self.kinds else self._changed(kinds=kinds, negative_kinds=negative)
            )

        # This copies the whole log, but each of these cases can happen only once.
        def widened(table: Sequences) -> Sequences:
            if adds_times:
                long_ago = np.full(table.event_count, LONG_AGO, np.asarray(times).dtype)
                marks = np.asarray(table.marks) | np.uint8(UNTIMED)
                table = replace(table, times=long_ago, marks=marks)
            if adds_fractions:
                table = replace(table, times=np.asarray(table.times, np.float64))
            if adds_kinds:
                table = replace(table, kinds=np.zeros(table.event_count, np.uint8))
            if adds_ids:
                table = replace(table, id_hashes=np.zeros(table.event_count, np.int64))
            return table

        tables = {name: widened(table.folded()) for name, table in self.tables().items()}
        return self._changed(clock=clock, kinds=kinds, negative_kinds=negative, **tables)

    def _merge(
        self,
        users: np.ndarray,
        arrived: Sequences,
        judgement: Judgement,
        arrivals: np.ndarray | None = None,
    ) -> Merged:
        """Adds encoded events, which have a row for each of the sorted `users`."""
        is_timed = ~arrived.marked(UNTIMED)
        nothing = self._no_events.take(np.full(len(users), -1))
        held = dict.fromkeys(_EVENT_TABLES, nothing)
        held |= {name: table.take(users) for name, table in self.tables().items() if name in held}

        is_negative = self._is_negative(arrived)
        partners = find_repeats(arrived, list(held.values()), is_negative, self.clock, arrivals)
        is_new = partners < 0
        is_kept = is_new.copy()
        is_changed = np.zeros(len(users), bool)
        for name in ("histories", "negatives"):
            before = held[name]
            held[name], arrived, replaces = reconciled(before, arrived, partners)
            is_changed |= changed_rows(before, held[name])
            is_kept |= replaces
            partners = partners - before.event_count
        histories = held["histories"]

        counted = at_counted_times(arrived, is_timed, judgement, histories)
        is_misdated = is_kept & is_timed & counted.marked(UNTIMED)
        kept = counted.keep(is_kept)
        changes = {}
        if is_misdated.any():
            # A log's copy of a stamped event must find the one in the history, and only that.
            copies = replace(arrived, marks=np.asarray(arrived.marks) & ~np.uint8(STAMPED))
            changes["misdated"] = in_time_order(held["misdated"], copies.keep(is_misdated))
            kept = sorted_by_time(kept)
        is_changed |= kept.lengths > 0

        positive = self._positive(kept)
        if held["negatives"].event_count or positive.event_count < kept.event_count:
            codes = self.kind_codes(self.negative_kinds)
            changes["negatives"] = updated_negatives(histories, held["negatives"], kept, codes)
        changes["histories"] = in_time_order(histories, positive)
        added = positive
        if (is_kept != is_new).any():
            added = sorted_by_time(self._positive(counted.keep(is_new)))

        tables = {
            name: with_rows(
                self.tables().get(name, self._no_events), len(self.users), Patch(users, rows)
            )
            for name, rows in changes.items()
        }
        if not is_changed.all():
            added = added.take(np.flatnonzero(is_changed))
        log = self._changed(clock=judgement.clock, newest=judgement.newest, **tables)
        vars(log)["_witnesses"] = judgement.witnesses
        is_checked = is_timed if arrived.id_hashes is None else is_timed | (arrived.id_hashes != 0)
        new = int(is_new.sum())
        return Merged(log, users[is_changed], len(is_new), new, bool(is_checked.all()), added)

    # What the clock needs to know.

    @cached_property
    def _start(self) -> float | None:
        """When the log begins, or None if it has too few timed events. Small merges keep it."""
        return start_of(self.histories.times, MIN_EVENTS_TO_JUDGE)

    @cached_property
    def _witnesses(self) -> UserTimes:
        """The events that can still help to confirm a later time. Merges keep them up to date."""
        return self._timed_events(self._witnesses_since)

    @cached_property
    def _shown_clock(self) -> tuple[float, UserTimes]:
        """The latest confirmed time of an impression, and its witnesses."""
        shown = timed_after(self.impressions, self._witnesses_since)
        return self._confirmed_shown(shown, self.newest)

    @cached_property
    def _witness_window(self) -> float:
        """It goes by the learned events alone, which are the same however later ones arrive."""
        times = self.histories.times
        learned = _NO_ROWS if times is None else times[self.histories.marked(LEARNED)]
        return self.clock.witness_window(learned)

    @property
    def _witnesses_since(self) -> float:
        return max(self.newest - self._witness_window, LONG_AGO)

    def _confirmed_shown(self, shown: UserTimes, until: float) -> tuple[float, UserTimes]:
        shown = self.clock.until_now(shown)
        return self.clock.confirmed(shown, len(self.users), self._witness_window, until)

    def _timed_events(self, since: float) -> UserTimes:
        return timed_after(self.histories, since).joined(timed_after(self.negatives, since))

    def _believed(self, users: np.ndarray, arrived: Sequences) -> Judgement:
        """Moves the clock as far as these events confirm, without doubting any of their times."""
        events = UserTimes(users.astype(np.int32)[arrived.rows()], np.asarray(arrived.times))
        witnesses = self._witnesses.joined(events)
        window = self._witness_window
        newest, witnesses = self.clock.confirmed(witnesses, len(self.users), window, self.newest)
        is_believed = np.ones(arrived.event_count, bool)
        return Judgement(self.clock, newest, witnesses, is_believed, events.times)

    def _judged(
        self, users: np.ndarray, arrived: Sequences, arrivals: np.ndarray | None
    ) -> Judgement:
        """Has the clock judge the new events that have times, and warns of those that it doubts."""
        is_timed = ~arrived.marked(UNTIMED)
        if arrived.times is None or not is_timed.any():
            return Judgement(self.clock, self.newest, self._witnesses, is_timed[:0], _NO_ROWS)
        events = UserTimes(users.astype(np.int32)[arrived.rows()], arrived.times)
        events = events if is_timed.all() else events.keep(is_timed)
        # Only events after a long gap need the doubted ones, which are slow to find in a large log.
        misdated = self.misdated if self.clock.may_follow_gap(events, self.newest) else None
        doubted = timed_after(misdated, self.newest)
        past = Past(
            self.newest,
            self._start,
            len(self.users),
            self._witness_window,
            self._witnesses,
            doubted,
        )
        judgement = self.clock.judge(past, events, None if arrivals is None else arrivals[is_timed])
        # A site's visitors can't mend their clocks, so only a frame's rows are worth a warning.
        is_doubted = ~judgement.is_believed
        if is_doubted.any() and (arrivals is None or self.clock.present(judgement.newest) is None):
            items = arrived.items[is_timed][is_doubted]
            self._warn_of_misdated(events.keep(is_doubted), items, judgement.newest)
        return judgement

    def _warn_of_misdated(self, events: UserTimes, items: np.ndarray, newest: float) -> None:
        examples = [
            f"user {user!r:.60}, item {item!r:.60}, at {self.clock.show(time)}"
            for user, item, time in zip(
                self.users.ids_of(events.users[:3]).tolist(),
                self.items.ids_of(items[:3]).tolist(),
                events.times[:3].tolist(),
                strict=True,
            )
        ]
        subject = "1 event is" if len(items) == 1 else f"{len(items):,} events are"
        warn(
            f"{subject} dated far past the log's end, {self.clock.show(newest)}, or in the future "
            f"({'; '.join(examples)}): check the year, the unit and the time zone. Such events "
            "count as if they had just happened, and don't move the model's clock"
        )


def _with_codes(known: Vocabulary, ids: Labels) -> tuple[Vocabulary, np.ndarray]:
    """Returns a vocabulary that has a column's ids, and the code of each distinct one."""
    values = ids.values
    if not len(known) and not known.is_integer:
        return Vocabulary(values), np.arange(len(values))
    codes = known.codes(values.tolist() if len(values) <= FEW_IDS else values)
    is_new = codes < 0
    if is_new.any():
        known = known.extended(values[is_new])
        codes[is_new] = known.codes(values[is_new])
    return known, codes


def _by_row(
    rows: np.ndarray, count: int, times: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the order that sorts events into `count` rows by time, and those rows' offsets.

    Row -1 leaves an event out.
    """
    by_time = np.arange(len(rows)) if times is None else np.argsort(times, kind="stable")
    ends = np.bincount(rows + 1, minlength=count + 1).cumsum()
    order = by_time[stable_order(rows[by_time])]
    return order[ends[0] :], ends - ends[0]
