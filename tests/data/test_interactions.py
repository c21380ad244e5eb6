"""Exact times, and batches of events that are safe to send again."""

import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindrec import DataError, MindrecWarning
from mindrec.data.batch import Events
from mindrec.data.events import as_events, history_order
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import MAX_KINDS, Interactions
from tests.storage.helpers import live_table

COLUMNS = ["user_id", "item_id", "timestamp", "event"]
# So few values that equal times and wholly equal events are common.
LOGS = st.lists(
    st.tuples(
        st.integers(1, 3), st.integers(1, 3), st.integers(0, 6), st.sampled_from(["view", "buy"])
    ),
    min_size=1,
    max_size=30,
)


def events(users, items, times=None, **others):
    columns = {"user_id": users, "item_id": items} | ({} if times is None else {"timestamp": times})
    return as_events(pd.DataFrame(columns | others))


def frame(rows):
    return pd.DataFrame(rows, columns=COLUMNS)


def first_history(interactions):
    return interactions.items.ids[interactions.histories[0]].tolist()


def held(interactions):
    histories = interactions.histories
    users, items = interactions.users.ids[histories.rows()], interactions.items.ids[histories.items]
    kinds = [interactions.kinds[kind - 1] for kind in histories.kinds]
    return list(zip(users, items, histories.times.tolist(), kinds, strict=True))


def test_ties_follow_row_order_whatever_the_items_are_called():
    original, renamed = (
        Interactions.of(events(1, names, [5, 5, 5, 1]))
        for names in ([30, 10, 20, 40], [1, 3, 2, 0])
    )
    assert first_history(original) == [40, 30, 10, 20]
    assert original.histories[0].tolist() == renamed.histories[0].tolist()


@pytest.mark.parametrize(
    "times",
    [
        [1700000001, 1700000000],
        [2**62 + 1, 2**62],
        np.array([2**62 + 1, 2**62], np.uint64),
        [1700000000.001, 1700000000.0],
        pd.to_datetime([1700000001, 1700000000], unit="s", utc=True),
        pd.to_datetime([1700000000 * 10**9 + 1, 1700000000 * 10**9]),
        np.array(["9999-01-01T00:00:01", "9999-01-01"], "M8[s]"),
    ],
)
def test_close_times_are_told_apart(times):
    interactions = Interactions.of(events(1, ["late", "early"], times))
    assert first_history(interactions) == ["early", "late"]
    assert not interactions.histories.tied().any()


@pytest.mark.parametrize(
    ("times", "kind", "newest"),
    [
        ([2**62 + 1], "numbers", "4611686018427387905"),
        ([0.25], "numbers", "0.25"),
        (pd.to_datetime(["2024-03-01 12:00+02:00"]), "dates", "2024-03-01 10:00:00"),
        (np.array(["1500-01-01"], "M8[s]"), "dates", "1500-01-01 00:00:00"),
    ],
)
def test_a_log_knows_what_its_times_are(times, kind, newest):
    interactions = Interactions.of(events(1, [1], times))
    assert interactions.clock.kind == kind
    assert interactions.clock.show(interactions.newest) == newest


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (
            pd.to_datetime(["2024-03-01 10:00"]).as_unit("s"),
            pd.to_datetime(["2024-03-01 12:00+02:00"]).as_unit("ns"),
        ),
        (pd.to_timedelta(["3h"]).as_unit("s"), pd.to_timedelta(["3h"]).as_unit("ms")),
        ([5], [5.0]),
        ([5.0], [5]),
    ],
)
def test_one_moment_written_two_ways_is_one_event(first, again):
    assert (
        Interactions.of(events(1, [1], first)).merge(Events.of_frame(events(1, [1], again))).new
        == 0
    )


def test_a_fraction_is_not_rounded_to_a_logs_whole_times():
    interactions = (
        Interactions.of(events(1, ["a", "c"], [1, 2]))
        .merge(Events.of_frame(events(1, ["b"], [1.5])))
        .interactions
    )
    assert interactions.histories.times.tolist() == [1, 1.5, 2]


def test_a_late_event_takes_its_place_by_time():
    interactions = (
        Interactions.of(events(1, ["a", "d"], [1, 9]))
        .merge(Events.of_frame(events(1, ["e", "b"], [9, 3])))
        .interactions
    )
    assert first_history(interactions) == ["a", "b", "d", "e"]
    assert interactions.learned.tolist() == [2]


def test_two_real_purchases_count_twice_and_not_again_when_resent():
    twice = events(1, ["milk", "milk"], [5, 5])
    merged = Interactions.of(twice[:1]).merge(Events.of_frame(twice))
    assert merged.new == 1
    assert merged.describe() == "1 new events, and 1 that the model already held"
    assert merged.interactions.merge(Events.of_frame(twice)).new == 0


def test_a_view_and_a_purchase_at_one_time_are_two_events():
    assert (
        Interactions.of(events(1, [1], [5], event="view"))
        .merge(Events.of_frame(events(1, [1], [5], event="buy")))
        .new
        == 1
    )


@given(LOGS)
def test_a_file_read_with_and_without_its_kinds_counts_once(rows):
    with_kinds, without = frame(rows), frame(rows).drop(columns="event")
    assert Interactions.of(with_kinds).merge(Events.of_frame(without)).new == 0
    assert Interactions.of(without).merge(Events.of_frame(with_kinds)).new == 0


@given(LOGS, st.randoms(use_true_random=False))
def test_live_events_with_or_without_kinds_count_once_beside_the_nights_file(rows, random):
    older = (1, 1, -1, "view")
    live = [(*row[:3], random.choice(["", row[3]])) for row in rows if random.random() < 0.7]
    log = Interactions.of(frame([older])).merge(live_table(live)).interactions
    merged = log.merge(Events.of_frame(frame(rows)))
    assert merged.new == merged.added.event_count == len(rows) - len(live)
    assert sorted(held(merged.interactions)) == sorted([older, *rows])
    assert merged.interactions.merge(live_table(live)).new == 0


@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.integers(0, 9)), min_size=1))
def test_records_are_merged_alike_together_or_one_by_one(clicks):
    log = Interactions.of(events(1, list("abc"), [1, 2, 3], event="view"))
    # A time of its own for each, since equal events would be repeats when sent one by one.
    records = [
        ("2", item, time and time + place / 1000, "view")
        for place, (item, time) in enumerate(clicks)
        if time != 0
    ]
    singly = log.with_ids(users=pd.Series([2]))
    together = singly.merge(live_table(records)).interactions
    for record in records:
        singly = singly.merge(live_table([record])).interactions
    user = np.array([1])
    tables = [each.histories.take(user) for each in (singly, together)]
    first, second = ([np.asarray(each).tolist() for each in table.columns] for table in tables)
    assert first == second


def test_binary_ids_get_a_readable_form():
    key = uuid.UUID(int=2**127 + 5)
    users = events([b"ann", key.bytes, b"\xff\x00"], 1)["user_id"]
    assert users.tolist() == ["ann", str(key), "0xff00"]
    assert Vocabulary(users).codes([b"ann", key, key.bytes]).tolist() == [0, 1, 1]


def test_a_lazy_table_that_fails_while_it_is_read_gives_our_error():
    class Relation:
        def __arrow_c_stream__(self, requested_schema=None):
            raise LookupError("no such file")

    def batches():
        yield from ()
        raise OSError("no such file")

    stream = pa.RecordBatchReader.from_batches(pa.schema({"user_id": pa.int64()}), batches())
    for table in (Relation(), stream):
        with pytest.raises(DataError, match=r"can't read events as a table.*no such file"):
            as_events(table)


@given(
    LOGS,
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3)), max_size=6),
    st.randoms(use_true_random=False),
)
def test_overlapping_periods_in_any_order_add_up_to_the_log(rows, periods, random):
    periods = [*periods, (0, 3), (3, 3)]
    random.shuffle(periods)
    interactions, new = Interactions(), 0
    for start, length in periods:
        part = [row for row in rows if start <= row[2] <= start + length]
        merged = interactions.merge(Events.of_frame(frame(random.sample(part, len(part)))))
        interactions, new = merged.interactions, new + merged.new
    assert sorted(held(interactions)) == sorted(rows)
    assert new == len(rows)
    assert (
        np.diff(interactions.histories.times)[interactions.histories.ages()[:-1] > 0] >= 0
    ).all()


@given(LOGS, LOGS)
def test_a_merge_leaves_the_earlier_log_as_it_was(first, second):
    interactions = Interactions.of(frame(first))
    before = held(interactions)
    interactions.merge(Events.of_frame(frame(second)))
    assert held(interactions) == before


@pytest.mark.filterwarnings("error")
def test_without_times_a_batch_is_appended_and_says_what_it_cannot_know():
    merged = Interactions.of(events(1, ["a", "b"])).merge(Events.of_frame(events(1, ["a"])))
    assert first_history(merged.interactions) == ["a", "b", "a"]
    assert "can't be known" in merged.describe()


@pytest.mark.parametrize("times", [None, pd.to_datetime(["1970-01-01", "1970-01-02"])])
def test_events_off_the_logs_clock_go_last_and_form_no_basket(times):
    with pytest.warns(MindrecWarning, match="times are numbers"):
        interactions = (
            Interactions.of(events(1, ["a"], [10**18]))
            .merge(Events.of_frame(events(1, ["b", "c"], times)))
            .interactions
        )
    assert first_history(interactions) == ["a", "b", "c"]
    assert not interactions.histories.tied().any()


def test_the_first_timed_events_follow_untimed_ones_and_can_be_repeated():
    timed = events(1, ["d", "c"], [-4, -5])
    interactions = Interactions.of(events(1, ["a", "b"])).merge(Events.of_frame(timed)).interactions
    assert first_history(interactions) == ["a", "b", "c", "d"]
    assert not interactions.histories.tied().any()
    assert interactions.merge(Events.of_frame(timed)).new == 0


def test_kinds_ignore_case_and_spaces_and_may_be_missing():
    interactions = Interactions.of(events(1, range(4), event=["View", " view", None, "BUY"]))
    assert interactions.kinds == ("view", "buy")
    assert interactions.histories.kinds.tolist() == [1, 1, 0, 2]


@pytest.mark.parametrize(
    "values", [range(MAX_KINDS + 1), [{"page": 1}, {"page": 2}], [["a"], ["b"]]]
)
def test_an_event_column_that_holds_no_kinds_is_passed_over(values):
    with pytest.warns(MindrecWarning, match="event column"):
        assert Interactions.of(events(1, range(len(values)), event=values)).kinds == ()


def test_look_ups_accept_either_spelling_and_nothing_else():
    asked = [196, "196", 196.0, "0196", True, None, 2**70, "x"]
    for ids in ([1, 196], ["1", "196"]):
        assert Vocabulary(ids).codes(asked).tolist() == [1, 1, 1, -1, -1, -1, -1, -1]


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ([1.0, np.inf], "infinite"),
        (np.array([0, 2**50], "M8[s]"), "too far"),
        (np.array([0, 2**50], "m8[s]"), "too far"),
    ],
)
def test_impossible_times_are_refused(times, cause):
    with pytest.raises(DataError, match=cause):
        events(1, [1, 2], times)


@given(
    st.lists(
        st.tuples(st.sampled_from([-1, 0, 1, 2**31 - 1]), st.integers(-2, 2)),
        min_size=1,
        max_size=30,
    )
)
def test_histories_are_ordered_by_user_then_time_then_row(rows):
    users, times = np.array(rows).T
    expected = sorted(range(len(rows)), key=rows.__getitem__)
    assert history_order(pd.DataFrame({"timestamp": times}), users).tolist() == expected
