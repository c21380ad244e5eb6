"""The decayed counter that the ranking and the baselines share."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from mindrec.data.interactions import Interactions
from mindrec.ranking.changes import Increments
from mindrec.ranking.counts import DecayedCounts

ITEMS = np.arange(4)


def increments(events, sign=1):
    """From (item, time)."""
    items, times = np.array(events, np.int64).reshape(-1, 2).T
    return Increments(items, times.astype(float), np.full(len(items), sign))


def test_each_user_counts_once_by_their_newest_event():
    events = pd.DataFrame(
        {"user_id": [1, 1, 2, 3], "item_id": list("aaab"), "timestamp": [0, 10, 20, 0]}
    )
    counts = DecayedCounts.of_users(Interactions.of(events).histories, np.array([10, np.inf]), 20)
    np.testing.assert_allclose(counts.at(ITEMS[:2]), [[1.5, 2], [0.25, 1]])


def test_counts_survive_any_number_of_half_lives():
    counts = DecayedCounts.empty(np.array([1.0, np.inf]), 0)
    for now in (0, 400, 5000, 5001):
        counts = counts.after(increments([(0, now)]), now)
    np.testing.assert_allclose(counts.until(5002).at(ITEMS[:2]), [[0.75, 4], [0, 0]])


def test_an_event_from_the_future_counts_for_one_until_the_clock_passes_it():
    counts = DecayedCounts.empty(np.array([1.0]), 0).after(increments([(0, 9000)]), 0)
    seen = [counts.until(now).at(ITEMS[:1]).item() for now in (0, 5000, 9000, 9001)]
    assert seen == [1, 1, 1, 0.5]


EVENTS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), max_size=4)


@given(st.lists(st.tuples(EVENTS, EVENTS, st.integers(0, 10)), max_size=5))
def test_any_batches_give_the_sum_over_the_events(batches):
    """Each batch adds events that stay, and others that the next one takes back."""
    half_lives = np.array([3.0, np.inf])
    counts = DecayedCounts.empty(half_lives, 0)
    now = 0
    staying = []
    passing = []
    for kept, temporary, step in batches:
        now += step
        counts = counts.after(increments(kept + temporary).joined(increments(passing, -1)), now)
        staying += kept
        passing = temporary
        expected = np.zeros((len(ITEMS), 2))
        for item, time in staying + passing:
            expected[item] += 0.5 ** (max(now - time, 0) / half_lives)
        np.testing.assert_allclose(counts.at(ITEMS), expected, atol=1e-9)
