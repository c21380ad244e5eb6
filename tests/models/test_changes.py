"""update, remember and forget."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import mindrec
from mindrec import DataError, Recommender

LATER = 1_707_800_000  # just after the demo's newest event
FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1-variants/encoder"


def purchases(users, items, day="2024-04-11"):
    return pd.DataFrame(
        {"user_id": users, "item_id": items, "timestamp": pd.Timestamp(day), "event": "purchase"}
    )


def event_count(model):
    return len(model.engine.interactions.histories.items)


def test_an_update_learns_new_things_and_keeps_the_old(planted, tmp_path):
    _, test, trained = planted
    trained.save(tmp_path)
    model = Recommender.load(tmp_path)
    rng = np.random.default_rng(0)
    new = pd.DataFrame(
        [
            (f"new {user}", f"kite {item}")
            for user in range(150)
            for item in rng.permutation(12)[:6]
        ],
        columns=["user_id", "item_id"],
    ).assign(timestamp=lambda events: LATER + events.index)
    assert model.update(new) is model
    model.save(tmp_path)
    model = Recommender.load(tmp_path)
    assert model.recommend(["new 3"], k=5)["item_id"].str.startswith("kite").all()
    before, after = (mindrec.evaluate(each, test)["ndcg@50"].mean() for each in (trained, model))
    assert after > 0.95 * before


def test_remembered_clicks_count_at_once_and_are_learned_later(saved):
    model = Recommender.load(saved)
    best = model.recommend([1], k=1)["item_id"].item()
    model.remember(
        pd.DataFrame({"user_id": [1, 1, 500], "item_id": [best, 7000, best], "timestamp": LATER})
    ).save(saved)
    model = Recommender.load(saved)
    assert not {best, 7000} & set(model.recommend([1, 500], k=999, on_unknown="raise")["item_id"])
    assert 7000 in set(model.update().recommend([2], k=999)["item_id"])


def test_a_failed_update_changes_nothing(saved, model):
    loaded = Recommender.load(saved, device="cpu")
    with pytest.raises(DataError, match="colour"):
        loaded.update(
            pd.DataFrame({"user_id": [1], "item_id": [2], "timestamp": LATER}),
            user_features=pd.DataFrame({"user_id": [2], "colour": ["red"]}),
        )
    assert loaded.recommend([1]).equals(model.recommend([1]))


def test_forgotten_users_leave_the_folder(fit_small, small, tmp_path):
    named = {"user_id": lambda frame: "customer-" + frame["user_id"].astype(str)}
    model = fit_small(
        small.events.assign(**named), options={"user_features": small.users.assign(**named)}
    )
    model.save(tmp_path)
    others = model.recommend(["customer-1", "customer-8"], when="vectors")
    model.forget(["customer-7"]).save(tmp_path)
    (users,), (histories,) = (list(tmp_path.glob(f"{name}-*")) for name in ("users", "histories"))
    assert "customer-7" not in set(pd.read_parquet(users)["user_id"])
    assert len(load_file(histories)["items"]) == (small.events["user_id"] != 7).sum()
    for each in (model, Recommender.load(tmp_path, device="cpu")):
        assert each.recommend(["customer-1", "customer-8"], when="vectors").equals(others)
        with pytest.raises(DataError, match="customer-7"):
            each.recommend(["customer-7"], on_unknown="raise")
    model.forget(small.users.assign(**named)["user_id"], on_unknown="ignore").save(tmp_path)
    assert len(Recommender.load(tmp_path).recommend(history=[1])) == 10


def test_stored_interests_follow_every_change_to_a_history(saved, small):
    model = Recommender.load(saved)
    new = pd.DataFrame(
        {"user_id": [9, 9, 700], "item_id": [101, 102, 5], "timestamp": [LATER, LATER + 1, LATER]}
    )
    model.remember(new).forget([3, 4]).save(saved)
    histories = pd.concat([small.events, new]).query("user_id in (2, 9, 10, 700)")
    for each in (model, Recommender.load(saved)):
        assert each.engine.stored_interests is not None
        pd.testing.assert_frame_equal(
            each.recommend([2, 9, 10, 700], when="now"),
            each.recommend(history=histories),
            atol=1e-4,
        )


def test_a_repeated_update_changes_nothing(own_grocer, grocer, tmp_path):
    night = pd.concat([grocer.events[-200:], purchases([1, 1, 2, 900], [5, 5, 141, 141])])
    own_grocer.update(night).save(tmp_path)
    assert event_count(own_grocer) == len(grocer.events) + 4
    again = Recommender.load(tmp_path, device="cpu").update(night)
    assert event_count(again) == event_count(own_grocer)
    assert again.recommend([1, 2, 900]).equals(own_grocer.recommend([1, 2, 900]))


def test_remembering_and_then_updating_equals_updating(own_grocer):
    night = purchases([1, 1, 2, 900], [5, 6, 141, 141])
    direct = copy.copy(own_grocer).update(night)
    assert "4 events not learned yet" in repr(own_grocer.remember(night))
    assert own_grocer.update(night).recommend([1, 2, 900]).equals(direct.recommend([1, 2, 900]))
    assert "not learned" not in repr(own_grocer)


def test_a_late_event_is_not_taken_for_the_newest(own_grocer):
    own_grocer.remember(purchases([900], [5], "2024-04-02")).remember(
        purchases([900], [6], "2024-04-01")
    )
    weights = own_grocer.interests([900])
    assert set(zip(weights["item_id"], weights["age"], strict=True)) == {(6, 1), (5, 0)}


def test_a_new_kind_of_event_is_remembered_saved_and_learned(own_grocer, tmp_path):
    own_grocer.remember(purchases(1, [5, 6]).assign(event="wish")).save(tmp_path)
    assert Recommender.load(tmp_path, device="cpu").recommend([1]).equals(own_grocer.recommend([1]))
    own_grocer.update().save(tmp_path)
    assert Recommender.load(tmp_path).engine.trained.network.kinds == 3


def test_items_that_wait_for_an_update_stay_out_of_lists_after_a_forget(own_grocer):
    own_grocer.remember(purchases(np.repeat(np.arange(1, 30), 2), [5, 900] * 29)).forget([100])
    assert (
        900 not in own_grocer.recommend(range(1, 30), k=200, exclude_seen=False)["item_id"].tolist()
    )


def test_a_model_that_has_forgotten_everyone_can_go_on(own_grocer, tmp_path):
    own_grocer.forget(range(1, 201)).save(tmp_path)
    model = Recommender.load(tmp_path)
    assert model.audience([1]).empty
    assert len(model.update().update(purchases(1, [5, 6])).recommend([1])) == 10


@pytest.mark.parametrize(
    "times", [[2**62 + 1, 2**62], [0.2, 0.1], pd.to_datetime([2**60 + 1, 2**60])]
)
def test_a_migrated_model_keeps_exact_times_and_knows_a_file_sent_twice(times, tmp_path):
    model = Recommender.load(FORMAT_1)
    events = pd.DataFrame({"user_id": 1, "item_id": [7, 8], "timestamp": times})
    before = event_count(model)
    model.update(events, epochs=1).save(tmp_path)
    model = Recommender.load(tmp_path).update(events, epochs=1)
    assert event_count(model) == before + 2
    assert model.interests([1]).drop_duplicates("age").nsmallest(2, "age")["item_id"].tolist() == [
        7,
        8,
    ]


def test_threads_lose_no_event_and_see_no_half_of_a_change(own_grocer, grocer):
    def write(first):
        for user in range(first, first + 8):
            own_grocer.remember(purchases(user, [1, 2, 3]))

    def read():
        for _ in range(12):
            listed = own_grocer.recommend(
                range(1000, 1024), k=3, candidates=[1, 2, 3], on_unknown="ignore"
            )
            assert set(listed["user_id"].value_counts()) <= {3}
            assert len(own_grocer.recommend([1, 2])) == 20

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(5) as pool:
            jobs = [
                pool.submit(read),
                pool.submit(read),
                *(pool.submit(write, first) for first in (1000, 1008, 1016)),
            ]
    finally:
        sys.setswitchinterval(interval)
    assert [job.exception() for job in jobs] == [None] * 5
    assert event_count(own_grocer) == len(grocer.events) + 24 * 3


def test_a_deep_copy_changes_apart_from_its_original(grocer_model, grocer):
    twin = copy.deepcopy(grocer_model).update(purchases(900, [5, 6]))
    assert event_count(twin) == len(grocer.events) + 2
    assert event_count(grocer_model) == len(grocer.events)
