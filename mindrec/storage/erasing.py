"""Finding the store's rows about some users and visitors, and deleting those of the forgotten."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from mindrec.data.erasures import Erasure, Erasures
from mindrec.data.times import Time, is_later, latest
from mindrec.storage import tables
from mindrec.storage.transaction import ROWS_PER_STATEMENT, Transaction, parts

ABOUT_PEOPLE = (tables.events, tables.impressions, tables.lists)


class Traces:
    """The rows that name some people, or the visitors from which they have logged in.

    The first `search` reads the whole store, and needs no lock. A second one reads little more than
    what was written since, so a transaction that holds off the writers can afford it.

    Args:
        erasures: Stand for the people, whose ids they recognise.
        severed: For some visitors, the last time at which a model linked them to those people.

    Attributes:
        people: Those of their ids that the store has, each with its erasure.
        rows: The rows that were found, for each of `ABOUT_PEOPLE`.
        linked_until: For each of their visitors, the time of its last link to them.
        logins: The events that link a visitor to anyone, in order, for each visitor that was found.
    """

    def __init__(self, erasures: Erasures, severed: dict[str, Time]) -> None:
        self.people: dict[str, Erasure] = {}
        self.rows: dict[sa.Table, list[sa.Row]] = {table: [] for table in ABOUT_PEOPLE}
        self.linked_until = dict(severed)
        self.logins: dict[str, list[sa.Row]] = {}
        self._erasures = erasures
        self._hashed: set[str] = set()
        self._visitors: set[str] = set()
        self._revision: int | None = None

    def search(self, reading: Transaction) -> None:
        """Brings the rows up to date, except that only the first search finds lists."""
        is_new = {table: self._is_new(table) for table in ABOUT_PEOPLE}
        for table in ABOUT_PEOPLE:
            self._recognise_people(reading, table, is_new[table])
        events = tables.events
        for row in _naming(reading, events, self.people, is_new[events]):
            if row.user_id in self.people and row.visitor is not None:
                earlier = self.linked_until.get(row.visitor)
                self.linked_until[row.visitor] = latest([earlier, row.time])
        new_visitors = self.linked_until.keys() - self._visitors
        for table, known in self.rows.items():
            key = _key_of(table)
            rows = reading.where_in(key, [getattr(row, key.name) for row in known])
            rows += _naming(reading, table, [*self.people, *self._visitors], is_new[table])
            rows += _naming(reading, table, new_visitors)
            by_key = {getattr(row, key.name): row for row in rows}
            self.rows[table] = [by_key[each] for each in sorted(by_key)]
        self._visitors |= new_visitors
        self._revision = reading.state["revision"]
        self.logins = defaultdict(list)
        for row in self.rows[events]:
            if row.visitor is not None:
                self.logins[row.visitor].append(row)

    def search_lists(self, reading: Transaction) -> None:
        """Replaces the rows with the lists alone, which have no revision to tell the new ones."""
        self._recognise_people(reading, tables.lists)
        lists = _naming(reading, tables.lists, [*self.people, *self._visitors])
        self.rows = {tables.lists: lists}

    def next_user(self, row: sa.Row) -> str | None:
        """Returns who logged in next from the visitor of an anonymous row, if anyone did."""
        for login in self.logins.get(row.user_id, ()):
            if login.received >= row.served if _is_list(row) else login.revision > row.revision:
                return login.user_id
        return None

    def _is_new(self, table: sa.Table) -> Any:
        if self._revision is None:
            return sa.true()
        return table.c.revision > self._revision if "revision" in table.c else sa.false()

    def _recognise_people(self, reading: Transaction, table: sa.Table, *conditions: Any) -> None:
        for column in _id_columns(reading, table):
            query = sa.select(column).distinct().where(column.is_not(None), *conditions)
            ids = [each for each in reading.connection.scalars(query) if each not in self._hashed]
            self._hashed.update(ids)
            self.people |= {ids[place]: each for place, each in self._erasures.find(ids).items()}


def erase_rows(writing: Transaction, traces: Traces) -> dict[str, Time]:
    """Deletes erased people's rows, and the anonymous rows that were linked to them.

    An erased visitor's rows that a login has claimed go to that user.

    Returns:
        For each erased user or visitor who had rows, the latest time of those.
    """
    people = traces.people
    ends: dict[str, Time] = {}
    for table, rows in traces.rows.items():
        key = _key_of(table)
        unwanted = []
        unlinked = []
        for row in rows:
            own_key = getattr(row, key.name)
            moment = None if _is_list(row) else row.time
            owner = None if _is_list(row) else traces.next_user(row)
            if _was_linked(row, owner, traces):
                unwanted.append(own_key)
            elif row.user_id in people and owner is not None:
                writing.connection.execute(table.update().where(key == own_key), {"user_id": owner})
            # A `forget` in Python may be saved long after it was made. What happened since stays.
            elif row.user_id in people and not people[row.user_id].precedes(moment):
                unwanted.append(own_key)
                ends[row.user_id] = latest([ends.get(row.user_id), moment])
            if "visitor" in table.c and row.visitor in people:
                unlinked.append(own_key)
                ends.setdefault(row.visitor, None)
        for part in parts(unlinked, ROWS_PER_STATEMENT):
            writing.connection.execute(table.update().where(key.in_(part)).values(visitor=None))
        for part in parts(unwanted, ROWS_PER_STATEMENT):
            writing.connection.execute(table.delete().where(key.in_(part)))
    return ends


def is_before(row: sa.Row, login: Time) -> bool:
    """Says whether a row that no later row of the store links had happened before a login."""
    if _is_list(row):
        return is_later(login, row.served)
    if row.time is None or login is None:
        return False
    return not is_later(row.time, login) if row.own_time else is_later(login, row.time)


def _was_linked(row: sa.Row, owner: str | None, traces: Traces) -> bool:
    """Says whether an anonymous row is an erased user's. In doubt, a list is."""
    if row.user_id not in traces.linked_until:
        return False
    if _is_list(row) or owner in traces.people:
        return True
    return owner is None and is_before(row, traces.linked_until[row.user_id])


def _is_list(row: sa.Row) -> bool:
    return "served" in row._fields


def _naming(
    reading: Transaction, table: sa.Table, ids: Iterable[str], *conditions: Any
) -> list[sa.Row]:
    """Returns the rows that have one of these ids as their user or their visitor."""
    columns = _id_columns(reading, table)
    return [row for each in columns for row in reading.where_in(each, list(ids), *conditions)]


def _id_columns(reading: Transaction, table: sa.Table) -> list[sa.Column]:
    columns = (table.c[name] for name in ("user_id", "visitor") if name in table.c)
    return [column for column in columns if not reading.lacks(column)]


def _key_of(table: sa.Table) -> sa.Column:
    (key,) = table.primary_key
    return key
