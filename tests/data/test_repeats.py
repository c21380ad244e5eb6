"""An event counts once, by whichever routes and in whichever order its copies come."""

import itertools
import time
import uuid

import pandas as pd
import pytest

import mindrec
from mindrec.data.batch import Batch, Events
from mindrec.data.events import as_events, hash_ids
from mindrec.data.ids import visitor_token
from mindrec.data.interactions import Interactions
from mindrec.data.sequences import LEARNED

MINUTE = 60
HOUR = 3600
DAY = 86_400
# Noon, two days ago.
NOON = (int(time.time()) // DAY - 2) * DAY + 12 * HOUR

pytestmark = pytest.mark.filterwarnings("ignore:.*have no such times")


@pytest.fixture(scope="module")
def log():
    rows = [(str(user), "old", NOON - 2 * DAY - user, "view") for user in range(5)]
    rows.append(("0", "bad", NOON - 2 * DAY, "dislike"))
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event"])
    return Interactions.of(as_events(frame), negative_events="dislike")


def logged(*seconds, **columns):
    """Ann's rows in a file, so many seconds after noon."""
    times = {"timestamp": [NOON + each for each in seconds]} if seconds else {}
    frame = pd.DataFrame({"user_id": "ann", "item_id": "hat", **times, **columns})
    return Batch.of_frames(frame).events


def live(second, event_id=None, *, own_time=False, has_stamp=True, kind="", user="ann"):
    """Ann's event that reaches the server so many seconds after noon."""
    at = NOON + second
    times = [at if has_stamp else None]
    hashes = hash_ids([event_id])
    return Events.of_live(
        [user], ["hat"], times, [own_time], kinds=[kind], arrivals=[at], id_hashes=hashes
    )


def after(log, *tables):
    for table in tables:
        log = log.merge(table).interactions
    return log


def seconds_of(log, table="histories"):
    return (getattr(log, table).take(log.users.codes(["ann"])).times - NOON).tolist()


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ([live(3), logged(1), logged(1)], [1]),
        ([live(3, has_stamp=False), logged(1)], [1]),
        ([live(3), live(50), logged(1)], 2),
        ([live(3), logged(1, 40)], [1, 40]),
        ([live(3), live(43), logged(1), logged(40)], [1, 40]),
        ([live(3), logged(-HOUR, HOUR)], [-HOUR, 3, HOUR]),
        ([live(3), live(1, own_time=True)], [1, 3]),
        ([live(3), logged(-12 * HOUR)], [-12 * HOUR]),
        ([live(3), logged(12 * HOUR)], [3, 12 * HOUR]),
        ([live(3, kind="view"), logged(1, event="buy")], [1, 3]),
        ([live(3, kind="view"), logged(1)], [1]),
        ([live(3, "a"), logged(1)], [1]),
        ([live(3), logged(1, event_id="a")], [1]),
        ([live(3, 7), live(9, "7"), logged(-5 * HOUR, event_id=7.0)], [-5 * HOUR]),
        ([live(3, "a"), logged(1, event_id="b")], [1, 3]),
        ([logged(1, event_id="a"), logged(1, event_id="b")], [1, 1]),
        ([logged(1, 2, 3, 3, event_id=["a", "a", None, ""]), logged(1)], [1, 3, 3]),
        ([logged(event_id=["a", "b", "a"]), logged(event_id=["b"])], 2),
    ],
)
def test_copies_count_once_in_any_order(log, tables, expected):
    for order in itertools.permutations(tables):
        found = seconds_of(after(log, *order))
        assert (found if isinstance(expected, list) else len(found)) == expected


def test_an_id_that_other_users_items_or_kinds_share_loses_no_event(log):
    rows = [("ann", "hat", "view"), ("bob", "hat", "view"), ("ann", "cap", "view")]
    rows.append(("ann", "hat", "buy"))
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "event"]).assign(event_id=1)
    assert log.merge(Batch.of_frames(frame).events).new == 4


def test_a_column_of_codes_is_not_taken_for_ids(log):
    with pytest.warns(mindrec.MindrecWarning, match="event_id has only 2 values in 40 rows"):
        assert log.merge(logged(*range(40), event_id=[1, 2] * 20)).new == 40


def test_the_logs_copy_of_a_learned_event_is_not_learned_or_counted_again(log):
    merged = after(log, live(3, kind="view")).all_learned().merge(logged(1))
    histories = merged.interactions.histories
    assert (merged.new, merged.added.event_count, len(merged.users)) == (0, 0, 1)
    assert histories.marked(LEARNED).all()
    assert histories.kinds.all()


def test_a_stamped_dislike_is_matched_too(log):
    merged = after(log, live(3, kind="dislike"), logged(1, event="dislike"))
    assert (seconds_of(merged), seconds_of(merged, "negatives")) == ([], [1])


def test_a_guests_stamped_event_is_matched_across_a_login(log):
    guest = live(3, user=visitor_token("cookie"))
    login = logged(MINUTE, visitor_id="cookie", item_id="cap")
    for order in itertools.permutations([guest, logged(1), login]):
        assert len(seconds_of(after(log, *order))) == 2


def test_a_log_in_local_time_is_matched_across_its_zone(log):
    local = log._changed(clock=log.clock._replace(is_local=True))
    assert seconds_of(after(local, live(3), logged(9 * HOUR))) == [9 * HOUR]


def test_the_hash_of_an_id_never_changes():
    """Models and stores keep it."""
    assert hash_ids(["é-1", None]).tolist() == [-682692178334266017, 0]


def test_a_file_may_hold_ids_as_bytes(log, tmp_path):
    frame = pd.DataFrame({"user": "ann", "item": "hat", "timestamp": [NOON, NOON + 1, NOON + 2]})
    ids = [uuid.UUID(int=2**127 + number).bytes for number in (1, 1, 2)]
    frame.assign(event_id=ids).to_parquet(tmp_path / "log.parquet")
    events = mindrec.read_interactions(tmp_path / "log.parquet")
    assert log.merge(Batch.of_frames(events).events).new == 2


def test_a_model_fitted_with_ids_knows_them_after_a_save_and_an_erasure(fit_small, small, tmp_path):
    events = small.events.assign(event_id=range(len(small.events)))
    fit_small(pd.concat([events, events[:50]]), epochs=1).forget([120]).save(tmp_path)
    model = mindrec.Recommender.load(tmp_path)
    model.remember(events[events["user_id"] < 9].drop(columns="timestamp"))
    assert model.engine.interactions.histories.event_count == (events["user_id"] != 120).sum()
