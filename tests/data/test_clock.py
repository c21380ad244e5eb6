"""Units and durations, and wrong dates that must not move the clock."""

import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindrec import ConfigError, DataError, MindrecWarning, Recommender
from mindrec.data.batch import Events
from mindrec.data.clock import DAY, PAUSE_USERS, Clock
from mindrec.data.events import as_events
from mindrec.data.interactions import Interactions
from tests.storage.helpers import live_table

pytestmark = pytest.mark.filterwarnings("error")

START = 1_500_000_000
END = 30 * DAY
YEAR = 365 * DAY
# Ways to write seconds since the log's start.
FORMS = {
    "dates": lambda seconds: np.array(START + seconds, "M8[s]"),
    "unix": lambda seconds: START + seconds,
    "counter": lambda seconds: seconds,
}
WRONG = [
    ("dates", 82 * YEAR),  # 2099
    ("dates", 7000 * YEAR),
    ("dates", 999 * START),  # milliseconds, read as seconds
    ("dates", YEAR),
    ("unix", 82 * YEAR),
    ("unix", 999 * START),
    ("counter", 1000 * END),
]


def events(form, users, seconds, item=1):
    times = FORMS[form](np.broadcast_to(seconds, len(users)).astype(np.int64))
    return as_events(pd.DataFrame({"user_id": users, "item_id": item, "timestamp": times}))


def month(form):
    return events(form, np.arange(301) % 50, np.arange(301) * END // 300, np.arange(301) % 7)


def days_moved(log, form):
    return (log.newest - Interactions.of(month(form)).newest) / (log.clock.day or DAY)


@pytest.mark.parametrize(("form", "wrong"), WRONG)
def test_a_wrong_date_is_named_and_changes_nothing_else(form, wrong):
    clean = Interactions.of(month(form))
    night = events(form, [1, 2, 77], [END + DAY // 4, END + 5, wrong], item=9)
    with pytest.warns(MindrecWarning, match="1 event is dated far past.*user 77, item 9"):
        merged = clean.merge(Events.of_frame(night))
        again = merged.interactions.merge(Events.of_frame(night))
        fitted = Interactions.of(pd.concat([month(form), night]))
        refitted = fitted.merge(Events.of_frame(night))
    assert (merged.new, again.new, refitted.new) == (3, 0, 0)
    for log in (merged.interactions, fitted):
        assert log.span / (log.clock.day or DAY) == 30.25
        assert log.histories.times.max() == log.newest
        assert log.histories[log.users.codes([77])[0]].tolist() == log.items.codes([9]).tolist()


@pytest.mark.parametrize(("form", "wrong"), [each for each in WRONG if each[1] != YEAR])
def test_no_number_of_users_confirms_an_impossible_date(form, wrong):
    with pytest.warns(MindrecWarning, match="50 events are dated far past"):
        merged = Interactions.of(month(form)).merge(Events.of_frame(events(form, range(50), wrong)))
    assert days_moved(merged.interactions, form) == 0


def test_a_log_that_follows_the_wall_clock_does_not_jump_to_next_week():
    now = pd.Timestamp.now("UTC").timestamp() - START
    log = Interactions.of(events("dates", range(200), now - np.arange(200) * DAY))
    with pytest.warns(MindrecWarning, match="dated far past"):
        assert (
            log.merge(Events.of_frame(events("dates", [1], now + 3 * DAY))).interactions.newest
            == log.newest
        )


@pytest.mark.parametrize("form", FORMS)
def test_a_real_pause_moves_the_clock(form):
    later = events(form, range(20), END + YEAR)
    assert (
        days_moved(Interactions.of(month(form)).merge(Events.of_frame(later)).interactions, form)
        == 365
    )
    assert days_moved(Interactions.of(pd.concat([month(form), later])), form) == 365


@pytest.mark.parametrize("form", FORMS)
def test_single_events_confirm_a_pause_together_and_count_once(form):
    log = Interactions.of(month(form))
    later = events(form, range(PAUSE_USERS), END + YEAR)
    for row in range(PAUSE_USERS - 1):
        with pytest.warns(MindrecWarning, match="dated far past"):
            log = log.merge(Events.of_frame(later[row : row + 1])).interactions
    assert days_moved(log, form) == 0
    log = log.merge(Events.of_frame(later[-1:])).interactions
    assert days_moved(log, form) == 365
    assert log.merge(Events.of_frame(later)).new == 0


def test_one_users_basket_is_no_pause():
    with pytest.warns(MindrecWarning, match="40 events"):
        log = Interactions.of(pd.concat([month("dates"), events("dates", [1] * 40, YEAR)]))
    assert days_moved(log, "dates") == 0


def test_a_majority_of_placeholder_times_does_not_discredit_the_real_ones():
    placeholders = events("counter", range(400), 0)
    assert Interactions.of(pd.concat([placeholders, month("unix")])).newest == START + END


def test_a_live_event_after_a_misdated_one_stays_at_the_clock():
    log = Interactions.of(month("dates"))
    with pytest.warns(MindrecWarning, match="2099"):
        merged = log.merge(
            live_table([("1", "2", "2099-01-01T00:00:00", ""), ("1", "3", None, "")])
        )
    assert merged.added.times.tolist() == [log.newest] * 2
    assert merged.interactions.misdated.event_count == 1


@pytest.mark.parametrize(
    ("times", "unit", "ticks"),
    [
        (pd.to_datetime(["2024-03-01"]), None, 1800 * 10**9),
        (pd.to_timedelta(["3h"]), None, 1800 * 10**9),
        ([START], None, 1800),
        ([START * 1000], None, 1800_000),
        ([START + 0.5], None, 1800),
        ([5], "s", 1800),
        ([5], "h", 0.5),
        ([START], "ms", 1800_000),
    ],
)
def test_durations_are_in_the_logs_unit(times, unit, ticks):
    frame = as_events(pd.DataFrame({"user_id": 1, "item_id": 1, "timestamp": times}))
    log = Interactions.of(frame, unit)
    assert log.duration("30m", "x") == log.duration("0.5h", "x") == ticks
    assert log.duration("2w", "x") == log.duration("14d", "x") == 14 * 48 * ticks


@pytest.mark.parametrize(
    ("clock", "text", "cause"),
    [
        (Clock("numbers"), "2d", "window can't use the duration 2d.*time_unit="),
        (Clock(), "2d", "has no times"),
        *((Clock("dates"), text, "window needs a duration") for text in ("2", "-2d", "3M", 2)),
    ],
)
def test_unusable_durations_are_refused_by_name(clock, text, cause):
    with pytest.raises(ConfigError, match=cause):
        clock.duration(text, "window")


@pytest.mark.parametrize(
    ("form", "unit", "cause"),
    [("dates", "s", "leave it out"), ("unix", "sec", "unknown time_unit")],
)
def test_a_unit_that_cannot_apply_is_refused(form, unit, cause):
    with pytest.raises(ConfigError, match=cause):
        Interactions.of(month(form), unit)


@pytest.mark.parametrize("form", ["dates", "unix"])
@pytest.mark.parametrize(
    "cells",
    [
        pa.array([START, None], pa.timestamp("s", "Asia/Tokyo")),
        pa.array(["2017-07-14T04:40+02:00", " "]),
        pa.array([START * 1000, None]),
    ],
)
def test_an_attribute_is_read_on_the_logs_clock(form, cells):
    clock = Interactions.of(month(form)).clock
    seconds = clock.read_attribute(cells, "published") / clock.day * DAY
    np.testing.assert_allclose(seconds, [START, np.nan], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("clock", "cell", "cause"),
    [
        (Clock("dates"), "soon", "'soon'"),
        (Clock("dates"), 5, "not Unix times"),
        (Clock("numbers"), "2024-03-01", "as the log writes"),
    ],
)
def test_an_attribute_that_is_no_time_is_named(clock, cell, cause):
    with pytest.raises(DataError, match=f"published.*{cause}"):
        clock.read_attribute(pa.array([cell]), "published")


def test_a_saved_model_recognises_a_misdated_row_and_keeps_its_unit(fit_small, tmp_path):
    night = events("counter", [1, 2], [END + 5, 1000 * END])
    with pytest.warns(MindrecWarning) as caught:
        options = {"item_features": None, "user_features": None, "time_unit": "s"}
        fit_small(pd.concat([month("counter"), night]), epochs=1, options=options).save(tmp_path)
        log = Recommender.load(tmp_path, device="cpu").remember(night).engine.interactions
    assert sum("dated far past" in str(each.message) for each in caught) == 2
    assert (log.histories.event_count, log.newest) == (303, END + 5)
    assert log.duration("1d", "x") == DAY


def merged(log, *frames):
    for frame in frames:
        log = log.merge(Events.of_frame(frame)).interactions
    return log


@pytest.mark.parametrize("form", ["dates", "unix"])
def test_the_clock_moves_once_enough_users_confirm_a_time(form):
    log = merged(Interactions.of(month(form)), events(form, [1] * 30, END + 4 * DAY))
    assert days_moved(log, form) == 0
    log = merged(log, events(form, [2], END + 3 * DAY))
    assert days_moved(log, form) == 0
    log = merged(log, events(form, [3], END + 2 * DAY))
    assert days_moved(log, form) == 2


def test_in_a_quiet_log_one_event_after_a_usual_gap_moves_the_clock():
    late = events("unix", [1], END + DAY // 8)
    assert days_moved(merged(Interactions.of(month("unix")), late), "unix") == 1 / 8
    busy = events("unix", np.arange(3001) % 50, END - np.arange(3001))
    assert merged(Interactions.of(busy), late).newest == START + END


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3 * DAY)), min_size=1), st.randoms())
def test_the_clock_does_not_depend_on_order_or_batches(rows, random):
    def frame(rows):
        users, seconds = np.array(rows).T
        return events("unix", users, END + seconds)

    log = Interactions.of(month("unix"))
    one_by_one = [frame([row]) for row in random.sample(rows, len(rows))]
    assert merged(log, *one_by_one).newest == merged(log, frame(rows)).newest


def current_log(hours_ahead=0):
    now = int(time.time()) - START
    seconds = now + 3600 * hours_ahead - 60 * np.arange(1, 301)
    return Interactions.of(events("unix", np.arange(300) % 50, seconds)), START + now


def test_a_live_event_from_the_future_counts_at_its_arrival_and_only_once():
    log, now = current_log()
    live = Events.of_live(["7"], ["3"], [now + 3600], [True], arrivals=[now - 30])
    first = log.merge(live)
    assert first.added.times.tolist() == [now - 30]
    assert first.interactions.newest == log.newest
    assert first.interactions.merge(live).new == 0


def test_on_a_current_log_one_fresh_event_moves_the_clock():
    log, now = current_log(hours_ahead=-5)
    assert merged(log, events("unix", [1], now - START)).newest == now


def test_a_log_in_local_time_keeps_its_times_and_a_few_fast_clocks_do_not_pass_for_one():
    local, now = current_log(hours_ahead=9)
    assert (local.clock.is_local, local.newest) == (True, now + 9 * 3600 - 60)
    log, now = current_log()
    with pytest.warns(MindrecWarning, match="4 events are dated"):
        log = merged(log, events("unix", range(4), now - START + 9 * 3600))
    assert (log.clock.is_local, log.newest) == (False, now - 60)
