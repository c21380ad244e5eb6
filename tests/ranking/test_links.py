"""The table of links, against a count made of plain loops."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.ranking import link_table
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.features import links
from mindrec.ranking.link_table import REACH, UNIT, LinkTable

# Each event is an item, and whether the network has learned it.
ROWS = st.lists(
    st.lists(st.tuples(st.integers(0, 7), st.sampled_from([True, True, False])), max_size=30),
    min_size=3,
    max_size=3,
)


def as_histories(rows):
    events = np.array([event for row in rows for event in row], np.int32).reshape(-1, 2)
    marks = (events[:, 1] * LEARNED).astype(np.uint8)
    return Sequences.from_lengths(events[:, 0], list(map(len, rows)), marks=marks)


def as_dict(table):
    return {divmod(key, 2**32): tuple(pair) for key, pair in zip(*table, strict=True)}


def counted(rows):
    onward = Counter()
    for row in rows:
        strongest = Counter()
        for place, (source, is_learned) in enumerate(row):
            for distance, (target, also_learned) in enumerate(row[place + 1 :][:REACH], 1):
                if not (is_learned and also_learned):
                    strongest[source, target] = max(strongest[source, target], UNIT / distance)
        onward += strongest
    pairs = {*onward, *(pair[::-1] for pair in onward)}
    return {pair: (onward[pair], onward[pair] + onward[pair[::-1]]) for pair in pairs}


@given(ROWS)
def test_a_user_counts_once_by_the_closest_pair_that_has_a_new_event(rows):
    assert as_dict(LinkTable.of_unlearned(as_histories(rows))) == counted(rows)


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_the_live_links_depend_only_on_where_the_histories_end_up(states):
    feature = links.Links(LinkTable(), LinkTable(), LinkTable())
    before = as_histories([[], [], []])
    with patch.object(links, "MIN_PATCH", 20):
        for rows in states:
            feature = feature.after(HistoryChange(np.arange(3), before, as_histories(rows), 0))
            before = as_histories(rows)
    assert as_dict(LinkTable.sum([feature.live, feature.patch])) == counted(states[-1])


def test_an_item_keeps_only_its_strongest_links(monkeypatch):
    monkeypatch.setattr(link_table, "LINKS_PER_ITEM", 2)
    monkeypatch.setattr(link_table, "EVENTS_PER_BLOCK", 4)
    monkeypatch.setattr(link_table, "LINKS_PER_BLOCK", 3)
    followers = [1, 2, 2, 3, 3, 3]
    events = [(user, item) for user, last in enumerate(followers) for item in (0, last)]
    log = Interactions.of(pd.DataFrame(events, columns=["user_id", "item_id"]))
    table = LinkTable.of_learned(log)
    first = np.array([0])
    assert as_dict(table.take(first)) == {(0, 2): (2 * UNIT,) * 2, (0, 3): (3 * UNIT,) * 2}

    newer = replace(as_histories([[(0, False), (4, False)]] * 5), marks=None)
    updated = table.including(LinkTable.of_unlearned(newer))
    assert set(as_dict(updated)) == {(0, 3), (0, 4), (1, 0), (2, 0), (3, 0), (4, 0)}
