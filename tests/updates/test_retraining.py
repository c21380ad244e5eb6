"""A start from a catalogue alone, the first training, and later ones from scratch."""

import time

import numpy as np
import pandas as pd
import pytest

import mindrec
from mindrec import Recommender
from mindrec.data.batch import Batch
from mindrec.data.clock import DAY
from mindrec.state import apply
from mindrec.storage import facts
from mindrec.storage.saving import forget_users
from mindrec.updates import retraining
from mindrec.updates.learning import Updater
from mindrec.updates.tasks import log_lines, run_retraining, run_update
from mindrec.updates.untrained import is_untrained, untrained_engine
from tests.release.pages import shorten_training
from tests.serving.conftest import open_server  # noqa: F401
from tests.storage.helpers import LiveEvent, append


@pytest.fixture
def new_shop(open_server, small, tmp_path):  # noqa: F811
    small.items.to_csv(tmp_path / "items.csv", index=False)
    flags = ["--items", tmp_path / "items.csv", "--events", "--set-items", "--update-every", "1h"]
    return open_server(tmp_path / "shop", *flags)


def topics(client, **body):
    items = client.ask("/recommend", k=5, attributes=["topic"], **body)["items"]
    return {item["topic"] for item in items}


def test_a_new_shop_serves_from_its_catalogue_until_it_can_train(
    new_shop, small, tmp_path, monkeypatch, cli
):
    folder = tmp_path / "shop"
    topic_of = small.items.set_index("item_id")["topic"]
    assert new_shop.listed(visitor="first", k=3) == [1, 2, 3]
    new_shop.ask("/events", events=[{"visitor": "first", "item": 50}])
    new_shop.ask("/events", events=[{"visitor": name, "item": 130} for name in "abc"])
    new_shop.ask("/items", items=[{"item_id": 1, "available": False}])
    new_shop.catch_up()
    assert new_shop.listed(visitor="next", k=3) == [130, 50, 2]
    assert topics(new_shop, history=[90]) - {topic_of[130]} == {topic_of[90]}
    assert topics(new_shop, visitor="first") - {topic_of[130]} == {topic_of[50]}
    new_shop.ask("/events", events=[{"user": 900 + user, "item": 200} for user in range(12)])
    new_shop.ask("/events", events=[{"user": 950, "item": 90}])
    new_shop.catch_up()
    # New accounts are all that the trend has.
    assert new_shop.ask("/score", user=950, items=[200])["items"][0]["trend"] > 2
    done = run_update(Updater(folder, log_lines), None)
    assert (done.outcome, done.is_retraining_due) == ("untrained", False)

    shorten_training(monkeypatch)
    events = small.events.assign(timestamp=pd.to_datetime(small.events["timestamp"], unit="s"))
    events[:500].to_csv(tmp_path / "few.csv", index=False)
    events[500:].to_csv(tmp_path / "more.csv", index=False)
    update = ("update", "--model", folder, "--data")
    assert "the first training needs" in cli(*update, tmp_path / "few.csv")[1]
    assert is_untrained(Recommender.load(folder).engine)
    assert "trained from scratch, and saved as version 2" in cli(*update, tmp_path / "more.csv")[1]
    new_shop.catch_up()
    details = new_shop.get("/health").json()["details"]
    assert (details["events"], details["unlearned_events"]) == (len(events) + 17, 0)
    assert 1 not in new_shop.listed(user=1, k=500, exclude_seen=False)


def test_the_first_training_waits_until_the_ranking_can_be_fitted(small):
    def is_due(people, clicks, return_daily):
        events = pd.DataFrame({"user_id": np.repeat(np.arange(people), clicks)})
        days = events.index % clicks if return_daily else events["user_id"]
        events["timestamp"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
        events["item_id"] = 1 + events.index % 200
        return retraining.is_due(apply(untrained_engine(small.items), Batch.of_frames(events)))

    assert is_due(100, 25, return_daily=True)
    assert not is_due(100, 25, return_daily=False)
    assert is_due(300, 25, return_daily=False)
    assert not is_due(25, 100, return_daily=True)


def test_a_shop_that_opens_months_after_its_server_still_gets_times(
    new_shop, tmp_path, monkeypatch
):
    later = time.time_ns() + 90 * DAY * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    run_update(Updater(tmp_path / "shop", log_lines), None)
    interactions = Recommender.load(tmp_path / "shop").engine.interactions
    assert interactions.clock.present(interactions.newest) == later


def test_a_drifted_model_is_trained_from_scratch_and_loses_no_fact(
    fit_small, small, tmp_path, monkeypatch
):
    folder = tmp_path / "shop"
    updater = Updater(folder, log_lines)
    events = small.events.sort_values("timestamp")
    first = int(0.9 * (1 - retraining.MAX_UPDATED_SHARE) * len(events))
    model = fit_small(events[:first], epochs=1).update(events[first:][:20], on_worse="ignore")
    assert not retraining.is_due(model.engine)
    model.update(events, epochs=1, on_worse="ignore").save(folder)
    facts.set_items(folder, [pd.DataFrame({"item_id": [9001], "topic": ["chess"]})])
    with facts.open_store(folder, write=True) as store:
        append(store, [LiveEvent("5", "9001")])
    assert run_update(updater, None).is_retraining_due

    def refitted_while_the_shop_goes_on(*arguments):
        forget_users(folder, [7])
        with facts.open_store(folder, write=True) as store:
            append(store, [LiveEvent("5", "8")])
        return refitted(*arguments)

    refitted = retraining.refitted
    monkeypatch.setattr(retraining, "refitted", refitted_while_the_shop_goes_on)
    assert run_retraining(updater)[:2] == ("learned", "saved as version 3")
    engine = Recommender.load(folder).engine
    log = engine.interactions
    kept = (events["user_id"] != 7).sum()
    assert (log.counts.sum(), log.histories.event_count) == (kept + 1, kept + 2)
    assert not retraining.is_due(engine)
    new_item = engine.trained.item_features.take(log.items.codes([9001]))
    assert new_item.columns["topic"].to_pylist() == [["chess"]]

    monkeypatch.setattr(retraining, "refitted", lambda old, *_: mindrec.rollback(folder) and old)
    with pytest.raises(mindrec.ModelError, match="has changed"):
        run_retraining(updater)
    monkeypatch.setattr(retraining, "refitted", lambda old, *_: old)
    monkeypatch.setattr("mindrec.training.check.MIN_LOG_SHARE", 2)
    assert run_retraining(updater).outcome == "refused"
    assert mindrec.versions(folder).query("serving")["version"].item() == 2
