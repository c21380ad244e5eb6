import numpy as np
import pandas as pd
import pytest

import mindrec
from mindrec import ConfigError, DataError, rolling_splits, split

DAYS = pd.date_range("2024-03-01", periods=6)


def log(times=DAYS, **columns):
    return pd.DataFrame({"user_id": 1, "item_id": list("abcdef"), "timestamp": times, **columns})


def items(frame):
    return "".join(frame["item_id"])


@pytest.mark.parametrize(
    ("times", "at"),
    [
        (DAYS, "2024-03-05"),
        (DAYS, DAYS[4].date()),
        (DAYS, np.datetime64("2024-03-04T12:00")),
        (DAYS, "2024-03-05T02:00+02:00"),
        (DAYS.tz_localize("Asia/Tokyo"), "2024-03-05"),
        (range(6), 4),
        (range(6), "3.5"),
        (2**62 + np.arange(6), str(2**62 + 4)),
    ],
)
def test_events_from_the_moment_on_are_held_out(times, at):
    train, test = split(log(times), at=at)
    assert (items(train), items(test.targets)) == ("abcd", "ef")


@pytest.mark.parametrize(
    ("times", "options", "error", "cause"),
    [
        (DAYS, {"at": "3/5/2024"}, ConfigError, "a date such as"),
        (DAYS, {"at": 4}, ConfigError, "a date such as"),
        (range(6), {"at": "2024-03-05"}, ConfigError, "runs from 0 to 5"),
        (DAYS, {"at": "2030-01-01"}, DataError, "no events on one side"),
        (DAYS, {"at": "2024-03-05", "by": "user"}, ConfigError, "split by user"),
        (DAYS, {"target_events": "buy"}, DataError, "event column"),
    ],
)
def test_a_bad_cut_names_the_cause(times, options, error, cause):
    with pytest.raises(error, match=cause):
        split(log(times), **options)


def test_other_kinds_are_history_but_not_targets():
    train, test = split(log(event=["view", "buy"] * 3), at="2024-03-03", target_events="BUY")
    assert (items(train), items(test.history), items(test.targets)) == ("ab", "ab", "df")


def test_nothing_after_the_last_target_is_trained_on():
    train, test = split(log(event=["view", "buy", "view", "buy", "view", "view"]), target_events="buy")
    assert (items(train), items(test.history), items(test.targets)) == ("abc", "abc", "d")


def test_a_period_without_the_target_kind_is_refused():
    with pytest.raises(DataError, match="no held-out event"):
        split(log(event=["buy"] + ["view"] * 5), "time", target_events="buy")


def test_each_fold_is_tested_up_to_the_next_cut():
    folds = rolling_splits(log(), 2, at="2024-03-05")
    assert [(items(train), items(test.targets)) for train, test in folds] == [("ab", "cd"), ("abcd", "ef")]


def test_too_many_folds_are_refused():
    with pytest.raises(DataError, match="too short for 3 periods"):
        rolling_splits(log(), 3, at="2024-03-05")


@pytest.mark.parametrize("by", ["last", "time", "user"])
def test_how_the_log_was_read_survives(small_csv, by):
    events = mindrec.read_interactions(small_csv, where="item_id>3")
    assert split(events, by)[0].attrs["reading"] == events.attrs["reading"]
