import numpy as np
import pandas as pd
import pytest

from mindrec import DataError, MindrecWarning, split
from mindrec.data.clicklog import ClickLog
from mindrec.data.events import as_events
from mindrec.data.ids import Vocabulary


def events(users, items, times=None):
    return pd.DataFrame({"user_id": users, "item_id": items} | ({} if times is None else {"timestamp": times}))


def first_history(frame):
    log = ClickLog().with_events(as_events(frame))
    return log.items.ids[log.histories[0]].tolist(), log.histories[0].tolist()


def test_ties_follow_row_order_whatever_the_items_are_called():
    original, renamed = (first_history(events(1, names, [5, 5, 5, 1])) for names in ([30, 10, 20, 40], [1, 3, 2, 0]))
    assert original[0] == [40, 30, 10, 20]
    assert original[1] == renamed[1]


@pytest.mark.parametrize(
    "times",
    [[1700000001, 1700000000], [2**62 + 1, 2**62], pd.to_datetime([1700000001, 1700000000], unit="s", utc=True)],
)
def test_close_times_are_told_apart(times):
    assert first_history(events(1, ["late", "early"], times))[0] == ["early", "late"]


def test_look_ups_accept_either_spelling_and_nothing_else():
    asked = [196, "196", 196.0, "0196", True, None, 2**70, "x"]
    for ids in ([1, 196], ["1", "196"]):
        assert Vocabulary(ids).codes(asked).tolist() == [1, 1, 1, -1, -1, -1, -1, -1]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (events([1, None], [1, 2]), "user_id is missing in 1"),
        (events(1, [1, 2], ["a", "b"]), "numbers or datetimes"),
        (events(1, [1, 2], [1, np.nan]), "timestamp is missing"),
        (events(1, [2.0**60, 2]), "too large to be exact"),
        (events([], []), "empty"),
        (pd.DataFrame({"user": [1]}), "no user_id column"),
        ("clicks.csv", "read_interactions"),
    ],
)
def test_unusable_events(frame, cause):
    with pytest.raises(DataError, match=cause):
        split(frame)


def test_the_last_click_split():
    train, test = split(events([1, 1, 1, 2], ["a", "c", "b", "z"], [1, 3, 2, 9]))
    assert [frame["item_id"].tolist() for frame in (train, test.history, test.targets)] == [
        ["a", "b", "z"],
        ["a", "b"],
        ["c"],
    ]


def test_a_last_click_split_of_baskets_warns():
    with pytest.warns(MindrecWarning, match="100% of the last clicks share"):
        split(events([1, 1, 2, 2], [1, 2, 3, 4], [5, 5, 6, 6]))


def test_the_time_cut_takes_the_last_tenth_and_never_divides_a_basket(small):
    train, test = split(small.events, "time")
    assert len(test.targets) == round(len(small.events) / 10)
    assert train["timestamp"].max() < test.targets["timestamp"].min()
    assert split(events(1, range(10), [1] * 7 + [2] * 3), "time")[1].targets["item_id"].tolist() == [7, 8, 9]
    with pytest.raises(DataError, match="needs timestamps"):
        split(events(1, range(10)), "time")


def test_held_out_users(small):
    train, test = split(small.events, "user")
    assert test.targets["user_id"].nunique() == 12
    assert not train["user_id"].isin(test.targets["user_id"]).any()
    assert pd.concat([train, test.history, test.targets]).sort_index().equals(small.events)
    history, targets = (frame.groupby("user_id")["timestamp"] for frame in (test.history, test.targets))
    assert (history.max() <= targets.min()).all()
    assert history.size().equals(((history.size() + targets.size()) * 0.8).astype(int))
    assert len(test.sample(5).users()) == 5
