"""Reading a log's events back, in the form that the store keeps."""

import numpy as np

from mindrec.data.batch import Events, Labels
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, RECEIVED, UNTIMED, Sequences
from mindrec.data.times import Time


def as_table(log: Interactions, events: Sequences) -> Events:
    """Returns events that have a row for each of a log's users, with their ids, kinds and times."""
    times = events.times
    if times is not None and log.clock.kind == "dates":
        times = times.view(f"M8[{log.clock.unit}]")
    kinds = np.zeros(events.event_count, np.int32) if events.kinds is None else events.kinds
    return Events(
        Labels(events.rows(), log.users.ids),
        Labels(events.items, log.items.ids),
        Labels(kinds.astype(np.int32) - 1, np.array(log.kinds, object)),
        times,
    )


def unstored_events(log: Interactions, users: np.ndarray) -> Events:
    """Returns these users' events that are neither learned nor from a store, as a file's are."""
    events = log.histories.take(users)
    events = events.keep(~events.marked(LEARNED | RECEIVED))
    return Events.of_live(
        list(map(str, log.users.ids_of(users[events.rows()]))),
        list(map(str, log.items.ids_of(events.items))),
        written_times(log, events),
        (~events.marked(UNTIMED)).tolist(),
        kinds=kind_names(log, events),
        has_zone=[True] * events.event_count,
        id_hashes=None if events.id_hashes is None else events.id_hashes.tolist(),
    )


def written_times(log: Interactions, events: Sequences) -> list[Time]:
    """Returns the time of each of a log's events, or None for one that came without."""
    if events.times is None:
        return [None] * events.event_count
    pairs = zip(events.times.tolist(), events.marked(UNTIMED), strict=True)
    return [None if is_untimed else log.clock.written(ticks) for ticks, is_untimed in pairs]


def kind_names(log: Interactions, events: Sequences) -> list[str]:
    """Returns the kind of each of a log's events, or "" for one that came without."""
    if events.kinds is None:
        return [""] * events.event_count
    names = ("", *log.kinds)
    return [names[code] for code in events.kinds]
