"""Small merges leave the big tables alone, and give what one large merge would."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from mindrec.data import ids, overlay
from mindrec.data.batch import Events
from mindrec.data.ids import Vocabulary
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from tests.storage.helpers import live_table


def random_log(rng, count, users):
    return pd.DataFrame(
        {
            "user_id": rng.integers(users, size=count),
            "item_id": rng.integers(users, size=count),
            "timestamp": rng.permutation(count),
            "event": rng.choice(["view", "buy"], count),
        }
    )


def contents(table):
    return [np.asarray(column).tolist() for column in (table.offsets, *table.columns)]


@pytest.mark.parametrize("id_type", [int, str])
def test_every_snapshot_equals_a_log_built_at_once(monkeypatch, id_type):
    monkeypatch.setattr(overlay, "SMALL_LAYER", 0)
    monkeypatch.setattr(overlay, "GROWTH", 2)
    monkeypatch.setattr(ids, "_SMALL_PART", 0)
    monkeypatch.setattr(ids, "_GROWTH", 2)
    rng = np.random.default_rng(0)
    events = random_log(rng, 400, 300).astype({"user_id": id_type, "item_id": id_type})
    log = Interactions().merge(Events.of_frame(events[:200])).interactions
    snapshots = {}
    for end in range(202, 401, 2):
        log = snapshots[end] = log.merge(Events.of_frame(events[end - 2 : end])).interactions
    layers = [getattr(each.histories, "layers", (None, ()))[1] for each in snapshots.values()]
    assert max(map(len, layers)) > 2
    assert min(map(len, layers)) == 0

    for end in list(snapshots)[::3]:
        log = snapshots[end]
        expected = Interactions().merge(Events.of_frame(events[:end])).interactions
        rows = rng.integers(-1, len(expected.users), 40)
        for last in (None, 1, rng.integers(3, size=40)):
            taken = log.histories.take(rows, last)
            assert contents(taken) == contents(expected.histories.take(rows, last))
        assert log.histories.event_count == end
        codes = np.arange(len(expected.users))
        assert log.users.ids_of(codes).tolist() == expected.users.ids.tolist()
        assert log.users.codes(expected.users.ids).tolist() == codes.tolist()
        assert log.users.codes([expected.users.ids[-1], -5]).tolist() == [codes[-1], -1]
        assert contents(log.histories) == contents(expected.histories)
        assert log.items.ids.equals(expected.items.ids)


@pytest.fixture(scope="module")
def large():
    return Interactions.of(random_log(np.random.default_rng(0), 30_000, 5000))


def test_a_small_merge_and_its_reads_copy_neither_histories_nor_ids(large, monkeypatch):
    counts = large.counts
    monkeypatch.setattr(overlay, "_folded", None)
    log = large
    for user in (7, 9001, 9002):
        log = log.merge(live_table([(str(user), "9999", 30_000 + user, "buy")])).interactions
    query = Query.of_users(log, log.users.codes([7, 9002]))
    assert query.ids.tolist() == [7, 9002]
    assert log.items.ids_of(log.histories[query.users[1]]).tolist() == [9999]
    assert log.counts is counts
    assert log.with_whole_catalogue().counts.tolist() == [*counts, 0]
    assert log.histories.layers[0] is large.histories
    for grown, old in ((log.users, large.users), (log.items, large.items)):
        assert grown._parts[0] is old._parts[0]
        assert "ids" not in vars(grown)


def test_a_patched_table_can_be_pickled_and_replaced(large):
    patched = large.merge(live_table([("7", "1", None, "")])).interactions.histories
    assert isinstance(patched, overlay.Patched)
    copied = pickle.loads(pickle.dumps(patched))
    assert contents(copied) == contents(patched)
    assert replace(patched, kinds=None).take(np.arange(3)).kinds is None


def test_few_and_many_ids_are_looked_up_alike():
    asked = [196, "196", "196.0", "0196", True, None, 2**70, "x", b"1", 1.5]
    for known in ([1, 196], ["1", "196"], ["1.0", "196", "196.0"]):
        vocabulary = Vocabulary(known)
        assert vocabulary.codes(asked).tolist() * 5 == vocabulary.codes(asked * 5).tolist()
