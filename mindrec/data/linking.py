"""Applying links to a log: whose a batch's events are, and moving those that it already holds."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.batch import NO_EVENTS, Events, Labels
from mindrec.data.clock import LONG_AGO, Clock
from mindrec.data.erasures import Erasures, warn_of_forgotten
from mindrec.data.events import claiming_rows
from mindrec.data.ids import Vocabulary
from mindrec.data.links import NOBODY, UNLINKED, Entries
from mindrec.data.merging import in_time_order, updated_negatives
from mindrec.data.overlay import Patch, with_rows
from mindrec.data.repeats import find_repeats, group_numbers
from mindrec.data.sequences import UNTIMED, Sequences, offsets_of, pair_keys, stable_order
from mindrec.data.times import listed
from mindrec.data.visitors import are_tokens
from mindrec.errors import warn

if TYPE_CHECKING:  # its `merge` calls this module
    from mindrec.data.interactions import Interactions

_NO_ROWS = np.zeros(0, np.int64)
_NO_LINKS = replace(Sequences.empty(0), times=np.zeros(0))
# Among entries with the same time: an event with a time of its own goes to any link of that time.
# One that the server stamped comes after the links that are known, in the order of its arrival.
_TIMED_EVENT = -1
_KNOWN_LINK = 0


class Linked(NamedTuple):
    """A log with new links, a table whose rows name their owners, and the rows that changed."""

    log: "Interactions"
    events: Events
    changed: np.ndarray = _NO_ROWS


def with_owners(log: "Interactions", events: Events) -> Linked:
    """Gives a table's anonymous rows to the users who are linked to them, and keeps its links.

    The rows of forgotten users are dropped, and so are those that were linked to them.
    """
    is_admitted = events.admitted(log.erasures)
    if events.visitors is None and log.links is None:
        return Linked(log, _only_admitted(events, is_admitted))
    is_anonymous = are_tokens(events.users.values)[events.users.places]
    is_link = np.zeros(len(events), bool)
    if events.visitors is not None:
        # A forgotten visitor's old event is still its user's, but links nothing.
        by_visitor = replace(events, users=events.visitors)
        is_link = (events.visitors.places >= 0) & ~is_anonymous
        if log.erasures:
            is_link[is_link] = by_visitor.take(is_link).admitted(log.erasures)
    rows = np.flatnonzero((is_anonymous & is_admitted) | is_link)
    if not len(rows):
        return Linked(log, _only_admitted(events, is_admitted))

    part = events if len(rows) == len(events) else events.take(rows)
    is_link = is_link[rows]
    log, people = log.with_users(part.users, is_admitted[rows])
    visitors = people.copy()
    users = np.where(is_link, people, UNLINKED)  # a forgotten user got no code, which is `NOBODY`
    if part.visitors is not None:
        log, codes = log.with_users(part.visitors, is_link)
        visitors[is_link] = codes[is_link]

    known = _known_links(log, np.unique(visitors))
    times, is_timed = _times_of(log, part, visitors, known)
    has_own_time = is_timed if part.own_times is None else is_timed & part.own_times
    order = np.where(has_own_time & ~is_link, _TIMED_EVENT, np.arange(1, len(rows) + 1))
    entries = Entries(visitors, times, order, users)
    owners = entries.owners(known)
    if part.own_times is None:
        # Without a time, a file's row can't be told from one that was erased.
        was_erased = np.isin(visitors, known.visitors[known.users == NOBODY])
        owners[was_erased & ~is_timed & (owners == UNLINKED)] = NOBODY

    # A link without a time claims all that its visitor has had so far.
    claiming = entries._replace(times=np.where(is_timed, times, np.inf)).keep(is_link)
    log, changed = _with_moved_events(log, claiming, claims_untimed=True)
    log = _with_new_links(log, entries.keep(is_link))
    owner_of_row = np.full(len(events), UNLINKED)
    owner_of_row[rows[~is_link]] = owners[~is_link]
    return Linked(log, _given_to(events, owner_of_row, is_admitted, log), changed)


def with_links(log: "Interactions", links: Events) -> tuple["Interactions", np.ndarray]:
    """Adds the links of another log that concern this one. Also returns whose events changed."""
    if not len(links) or links.visitors is None:
        return log, _NO_ROWS
    ticks, _ = _ticks_of(links, log.clock, LONG_AGO)
    is_named = links.users.places >= 0
    is_named[is_named] = links.take(is_named).admitted(log.erasures)
    is_known = log.users.codes(links.visitors.values)[links.visitors.places] >= 0
    is_known |= np.append(log.users.codes(links.users.values), -1)[links.users.places] >= 0
    is_wanted = is_known | ~is_named
    grown, users = log.with_users(links.users, is_named & is_wanted)
    grown, visitors = grown.with_users(links.visitors, is_wanted)
    # An event at the very time of a link may have come after it. In doubt, it is erased.
    order = np.where(is_named, _TIMED_EVENT - 1, _KNOWN_LINK)
    entries = Entries(visitors, ticks, order, users).keep(is_wanted)
    grown, changed = _with_moved_events(grown, entries, claims_untimed=False)
    return _with_new_links(grown, entries), changed


def links_of(log: "Interactions") -> Events:
    """Returns a log's links, as a table without items. That of a forgotten user has no user."""
    return NO_EVENTS if log.links is None else as_links(log.links.folded(), log.users, log.clock)


def as_links(table: Sequences, users: Vocabulary, clock: Clock) -> Events:
    """Does the work of `links_of`, for the parts of a log that it needs."""
    count = table.event_count
    ticks = np.asarray(table.times, np.float64)
    is_timed = (ticks != LONG_AGO) & (clock.kind != "none")
    known = ticks[is_timed]
    if clock.kind == "dates":
        known = known.astype(np.int64).view(f"M8[{clock.unit}]")
    times = np.full(count, None)
    times[is_timed] = listed(known)

    def names(codes: np.ndarray) -> Labels:
        used = Labels(codes, np.arange(len(users))).take(slice(None))
        return Labels(used.places, users.ids_of(used.values).astype(object))

    nothing = Labels(np.full(count, -1, np.int32), np.zeros(0, object))
    return Events(
        names(table.items),
        nothing,
        nothing,
        times,
        has_zone=np.zeros(count, bool),
        own_times=np.ones(count, bool),
        list_ids=np.full(count, None),
        values=np.full(count, None),
        visitors=names(table.rows()) if count else None,
        id_hashes=np.zeros(count, np.int64),
    )


def severed_links(links: Events, erasures: Erasures) -> Events:
    """Returns the links of these erased users, and those that lead to nobody already, as such."""
    is_severed = links.users.places < 0
    found = erasures.find(links.users.values)
    for row in np.flatnonzero(np.isin(links.users.places, list(found))):
        is_severed[row] = not found[links.users.places[row]].precedes(np.asarray(links.times)[row])
    severed = links.take(is_severed)
    return replace(severed, users=Labels.of_list([""] * len(severed)))


def without_erased(events: pd.DataFrame, links: Events) -> pd.DataFrame:
    """Drops a checked frame's anonymous events that these links give to forgotten users."""
    if "visitor_id" not in events or links.visitors is None:
        return events
    clock = Clock.of(events)
    link_times, _ = _ticks_of(links, clock, LONG_AGO)
    severed = pd.Series(link_times, links.visitors.tolist())[links.users.places < 0]
    is_erased = claiming_rows(events, clock.read(events), severed) == NOBODY
    _warn_of_erased(is_erased)
    return events[~is_erased] if is_erased.any() else events


def _warn_of_erased(is_erased: np.ndarray) -> None:
    if is_erased.any():
        warn(f"left out {is_erased.sum():,} anonymous events that were linked to forgotten users")


def _ticks_of(events: Events, clock: Clock, otherwise: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's time, or `otherwise` if none suits the clock; and which rows had one."""
    given, is_timed = clock.read_times(events.times)
    if is_timed is None:
        is_timed = np.full(len(events), given is not None)
    times = np.full(len(events), float(otherwise))
    if given is not None:
        times[is_timed] = given
    return times, is_timed


def _known_links(log: "Interactions", visitors: np.ndarray) -> Entries:
    table = _NO_LINKS if log.links is None else log.links.take(visitors)
    order = np.full(table.event_count, _KNOWN_LINK)
    return Entries(visitors[table.rows()], np.asarray(table.times), order, table.items)


def _times_of(
    log: "Interactions", events: Events, visitors: np.ndarray, known: Entries
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's time, and which rows came with one.

    A row without one happens now, but not before any earlier row or link of its visitor.
    """
    times, is_timed = _ticks_of(events, log.clock, log.newest)
    if not is_timed.all():
        both = np.concatenate([known.times, times])
        latest = _running_maxima(both, np.concatenate([known.visitors, visitors]))
        times[~is_timed] = latest[len(known.times) :][~is_timed]
    return times, is_timed


def _running_maxima(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns the largest value so far in each entry's group."""
    ascending = values.argsort()
    ranks = np.empty(len(values), np.int64)
    ranks[ascending] = np.arange(len(values))
    # A later group's keys are all larger, so one running maximum serves all groups.
    order = stable_order(groups)
    ranks[order] = np.maximum.accumulate(pair_keys(groups, ranks)[order]) & (2**32 - 1)
    return values[ascending[ranks]]


def _given_to(
    events: Events, owners: np.ndarray, is_admitted: np.ndarray, log: "Interactions"
) -> Events:
    """Returns the admitted rows with these users in place of their visitors, and without links."""
    events = replace(events, visitors=None)
    if (owners == UNLINKED).all():
        return _only_admitted(events, is_admitted)
    is_claimed = owners >= 0
    if is_claimed.any():
        users = events.users
        codes, places = np.unique(owners[is_claimed], return_inverse=True)
        all_places = users.places.copy()
        all_places[is_claimed] = len(users.values) + places
        values = np.concatenate([users.values.astype(object), log.users.ids_of(codes)])
        events = replace(events, users=Labels(all_places, values))
        # Someone who has come back after being forgotten gets no rows from before that.
        is_admitted = is_admitted.copy()
        is_admitted[is_claimed] = events.take(is_claimed).admitted(log.erasures)
    is_erased = owners == NOBODY
    if events.arrivals is None:
        _warn_of_erased(is_erased)
    return _only_admitted(events.take(~is_erased), is_admitted[~is_erased])


def _only_admitted(events: Events, is_admitted: np.ndarray) -> Events:
    warn_of_forgotten(events.users.places[~is_admitted])
    return events if is_admitted.all() else events.take(is_admitted)


def _with_new_links(log: "Interactions", links: Entries) -> "Interactions":
    """Stores links. Of a visitor's consecutive links to one user, the last says all."""
    if not len(links.times):
        return log
    visitors = np.unique(links.visitors)
    known = _known_links(log, visitors)
    # A link that is given again must not come between two others of its time.
    both = known.joined(links)
    groups = group_numbers(pair_keys(both.visitors, both.users), both.times)
    is_held = np.zeros(len(groups), bool)
    is_held[groups[: len(known.times)]] = True
    both = known.joined(links.keep(~is_held[groups[len(known.times) :]]))
    both = both.keep(np.lexsort((both.times, both.visitors)))
    is_last = np.ones(len(both.times), bool)
    is_last[:-1] = (np.diff(both.visitors) != 0) | (np.diff(both.users) != 0)
    both = both.keep(is_last)
    if np.array_equal(both.times, known.times) and np.array_equal(both.users, known.users):
        return log
    lengths = np.bincount(visitors.searchsorted(both.visitors), minlength=len(visitors))
    rows = Sequences.from_lengths(both.users, lengths, times=both.times)
    table = _NO_LINKS if log.links is None else log.links
    return log.with_tables(links=with_rows(table, len(log.users), Patch(visitors, rows)))


def _with_moved_events(
    log: "Interactions", links: Entries, *, claims_untimed: bool
) -> tuple["Interactions", np.ndarray]:
    """Moves the held events and impressions that these links claim. Also returns whose changed."""
    visitors = np.unique(links.visitors)
    tables = {}
    changed = _NO_ROWS
    for name, table in log.tables().items():
        own = table.take(visitors)
        if not own.event_count:
            continue
        count = own.event_count
        times = np.full(count, LONG_AGO) if own.times is None else own.times
        times = times.astype(np.float64)
        if not claims_untimed:
            times[own.marked(UNTIMED)] = np.inf
        order = np.full(count, _TIMED_EVENT)
        owners = Entries(visitors[own.rows()], times, order, np.full(count, UNLINKED)).owners(links)
        if (owners == UNLINKED).all():
            continue
        table = with_rows(table, len(log.users), Patch(visitors, own.keep(owners == UNLINKED)))
        patch = _merged_into(table, own, owners, log.clock)
        tables[name] = with_rows(table, len(log.users), patch)
        emptied = visitors[own.rows()[owners != UNLINKED]]
        changed = np.union1d(changed, np.concatenate([emptied, patch.rows]))
    if not tables:
        return log, changed
    return _with_lifted_negatives(log.with_tables(**tables), changed), changed


def _merged_into(table: Sequences, events: Sequences, owners: np.ndarray, clock: Clock) -> Patch:
    """Returns the owners' rows with these events, except those that they hold already."""
    places = np.flatnonzero(owners >= 0)
    users, rows = np.unique(owners[places], return_inverse=True)
    times = places if events.times is None else events.times[places]
    lengths = np.bincount(rows, minlength=len(users))
    moved = events.at(places[np.lexsort((times, rows))], offsets_of(lengths))
    held = table.take(users)
    is_new = find_repeats(moved, [held], np.zeros(len(places), bool), clock) < 0
    return Patch(users, in_time_order(held, moved.keep(is_new)))


def _with_lifted_negatives(log: "Interactions", users: np.ndarray) -> "Interactions":
    """Marks these users' negative events that their other events now follow."""
    if log.negatives is None:
        return log
    negatives = log.negatives.take(users)
    nothing = negatives.take(np.arange(len(users)), last=0)
    codes = log.kind_codes(log.negative_kinds)
    rows = updated_negatives(log.histories.take(users), negatives, nothing, codes)
    return log.with_tables(negatives=with_rows(log.negatives, len(log.users), Patch(users, rows)))
