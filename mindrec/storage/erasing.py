"""Deleting the store's rows of forgotten users and visitors, within one transaction."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from mindrec.data.erasures import Erasure, Erasures
from mindrec.data.times import Time, is_later, latest
from mindrec.storage import tables
from mindrec.storage.transaction import ROWS_PER_STATEMENT, Transaction, parts

_ABOUT_USERS = (tables.events, tables.impressions, tables.lists)


def erase_rows(
    writing: Transaction, erasures: Erasures, severed: dict[str, Time]
) -> dict[str, Time]:
    """Deletes erased users' rows, and the anonymous rows that were linked to them.

    Args:
        severed: For some visitors, the last time at which a model linked them to an erased user.

    Returns:
        For each erased user or visitor who had rows, the latest time of those.
    """
    _erase_linked(writing, erasures, severed)
    ends: dict[str, Time] = {}
    for table in _ABOUT_USERS:
        erased = erased_in(writing, table.c.user_id, erasures)
        unwanted = []
        for row in writing.where_in(table.c.user_id, list(erased)):
            moment = row.time if "time" in table.c else None
            # A `forget` in Python may be saved long after it was made. What happened since stays.
            if not erased[row.user_id].precedes(moment):
                unwanted.append(row)
                ends[row.user_id] = latest([ends.get(row.user_id), moment])
        _delete(writing, table, unwanted)
        if "visitor" in table.c:
            visitors = list(erased_in(writing, table.c.visitor, erasures))
            for part in parts(visitors, ROWS_PER_STATEMENT):
                unlinked = table.update().where(table.c.visitor.in_(part)).values(visitor=None)
                writing.connection.execute(unlinked)
            ends = dict.fromkeys(visitors) | ends
    return ends


def erased_in(reading: Transaction, column: sa.Column, erasures: Erasures) -> dict[str, Erasure]:
    """Returns the ids in a column that are erased, each with its erasure."""
    ids = list(reading.connection.scalars(sa.select(column).distinct().where(column.is_not(None))))
    return {ids[place]: erasure for place, erasure in erasures.find(ids).items()}


def _erase_linked(writing: Transaction, erasures: Erasures, severed: dict[str, Time]) -> None:
    """Deletes the anonymous rows of erased users, and gives an erased visitor's to their users."""
    events = tables.events.c
    users = erased_in(writing, events.user_id, erasures)
    erased_visitors = erased_in(writing, events.visitor, erasures)
    until = dict(severed)
    for row in writing.where_in(events.user_id, list(users)):
        if row.visitor is not None:
            until[row.visitor] = latest([until.get(row.visitor), row.time])
    visitors = [*until, *erased_visitors.keys() - until]
    logins = defaultdict(list)
    for row in sorted(writing.where_in(events.visitor, visitors), key=lambda row: row.revision):
        logins[row.visitor].append(row)

    for table in (tables.events, tables.impressions):
        unwanted = []
        for row in writing.where_in(table.c.user_id, visitors):
            later = (login for login in logins[row.user_id] if login.revision > row.revision)
            owner = next((login.user_id for login in later), None)
            if owner in users or (owner is None and _is_before(row, until.get(row.user_id))):
                unwanted.append(row)
            elif owner is not None and row.user_id in erased_visitors:
                given = table.update().where(table.c.revision == row.revision)
                writing.connection.execute(given.values(user_id=owner))
        _delete(writing, table, unwanted)
    _delete(writing, tables.lists, writing.where_in(tables.lists.c.user_id, list(until)))


def _is_before(row: sa.Row, login: Time) -> bool:
    """Says whether a row that was stored after a login had happened before it."""
    if row.time is None or login is None:
        return False
    return not is_later(row.time, login) if row.own_time else is_later(login, row.time)


def _delete(writing: Transaction, table: sa.Table, rows: list[Any]) -> None:
    (key,) = table.primary_key
    for part in parts([getattr(row, key.name) for row in rows], ROWS_PER_STATEMENT):
        writing.connection.execute(table.delete().where(key.in_(part)))
