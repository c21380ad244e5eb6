"""What an erasure means for the events that a log already holds."""

from typing import Any

import numpy as np

from mindrec.data.batch import Events
from mindrec.data.erasures import Erasures
from mindrec.data.interactions import TABLES, Interactions
from mindrec.data.read_back import kind_names, written_times
from mindrec.data.sequences import STAMPED, Sequences
from mindrec.data.times import latest


def covering(erasures: Erasures, log: Interactions) -> Erasures:
    """Extends each erasure over what the log holds of its user, but what surely happened later."""
    ends = {}
    for user, erasure in erasures.find(log.users.ids).items():
        tables = (getattr(log, name) for name in TABLES)
        times = (time for table in tables for time in written_times(log, _row(table, user)))
        possible = (time for time in times if log.clock.is_possible(time, log.newest))
        ends[log.users.ids[user]] = latest(time for time in possible if not erasure.precedes(time))
    return erasures.reaching_each(ends)


def later_events(log: Interactions, erasures: Erasures) -> tuple[list[int], Events]:
    """Returns the codes of the users to remove, and those users' events after their erasure."""
    removed = []
    later: list[tuple[Any, ...]] = []
    for user, erasure in erasures.find(log.users.ids).items():
        user_id = str(log.users.ids[user])
        rows: list[tuple[Any, ...]] = []
        for table in (log.histories, log.negatives):
            own = _row(table, user)
            items = map(str, log.items.ids_of(own.items))
            hashes = [0] * own.event_count if own.id_hashes is None else own.id_hashes.tolist()
            origins = (~own.marked(STAMPED), hashes)
            columns = zip(
                items, written_times(log, own), kind_names(log, own), *origins, strict=True
            )
            rows += [(user_id, *event) for event in columns]
        kept = [row for row in rows if erasure.admits(row[2])]
        shown = written_times(log, _row(log.impressions, user))
        has_only_later = kept and len(kept) == len(rows) and all(map(erasure.admits, shown))
        if not has_only_later:
            removed.append(user)
            later += kept
    users, item_ids, times, kinds, own_times, hashes = (
        [row[column] for row in later] for column in range(6)
    )
    return removed, Events.of_live(users, item_ids, times, own_times, kinds=kinds, id_hashes=hashes)


def _row(table: Sequences | None, user: int) -> Sequences:
    return Sequences.empty(1) if table is None else table.take(np.array([user]))
