"""A forgotten user leaves no trace, and their old events come back by no route."""

import copy
import pickle
import shutil
import time
from unittest.mock import Mock

import pandas as pd
import pytest

import mindrec
from mindrec import Dataset, MindrecWarning, ModelError
from mindrec.data.clock import Clock
from mindrec.data.erasures import Erasures
from mindrec.storage import facts, saving
from mindrec.storage.folder import CHECKPOINTS, REPORT
from mindrec.storage.records import ServedList
from tests.storage.helpers import (
    FIXTURES,
    LiveEvent,
    append,
    history,
    load,
    places_that_hold,
    send,
)

USER = "o'brien; --"
pytestmark = pytest.mark.filterwarnings("ignore:left out")


@pytest.fixture(scope="module")
def data(small):
    """The small log, in which user 7 has an id that is easy to search for."""

    def renamed(frame):
        return frame.assign(user_id=frame["user_id"].astype(str).replace("7", USER))

    return Dataset(renamed(small.events), small.items, renamed(small.users))


@pytest.fixture(scope="module")
def fit(fit_small, data):
    def fitted(data=data):
        return fit_small(data.events, epochs=1, options={"user_features": data.users})

    return fitted


@pytest.fixture(scope="module")
def named(fit):
    """Shared between tests: don't change it."""
    return fit()


@pytest.fixture
def folder(named, tmp_path):
    named.save(tmp_path / "model")
    return tmp_path / "model"


def click(model, seconds, item=7):
    """Returns a click of the user, so long after the model's newest event."""
    at = model.engine.interactions.newest + seconds
    return pd.DataFrame({"user_id": [USER], "item_id": item, "timestamp": at})


@pytest.mark.parametrize("how", ["without a model", "python"])
def test_no_file_and_no_row_holds_the_id(named, tmp_path, store_url, how):
    folder = tmp_path / "model"
    named.save(folder, store=store_url)
    load(folder, store_url).update(click(named, 60), epochs=1).save(folder)
    mindrec.rollback(folder)  # so that a kept version is ahead of the serving one's clock
    others = load(folder, store_url).recommend(["1", "8"], when="vectors")
    for name in (REPORT, *CHECKPOINTS):
        (folder / name).write_text("pictures")
    with facts.open_store(folder, store_url, write=True) as server:
        events = [LiveEvent(USER if row % 2 else f"other {row}", "7") for row in range(1000)]
        append(server, events, shown=[LiveEvent(USER, "7")])
        server.add_lists([ServedList("a", time.time(), USER, "1", "main", 1, "/recommend", ["7"])])
        served = load(folder, store_url).engine
        assert len(places_that_hold("brien", folder, store_url)) >= 4

        if how == "python":
            model = load(folder, store_url).forget([USER])
            append(server, [LiveEvent(USER, "8", named.engine.interactions.newest + 99)])
            served = facts.catch_up(served, server)
            model.save(folder)
        else:
            assert saving.forget_users(folder, [USER, "nobody"], store_url) == 1
        assert USER not in facts.catch_up(served, server).interactions.users.ids
        assert places_that_hold("brien", folder, store_url) == []
    assert not any((folder / name).exists() for name in (REPORT, *CHECKPOINTS))
    assert mindrec.versions(folder)["serving"].tolist() == [True, False]
    assert load(folder, store_url).recommend(["1", "8"], when="vectors").equals(others)
    assert history(load(folder, store_url, version=2), "other 0") == [7]


def test_old_events_come_back_by_no_route(folder, data, fit):
    saving.forget_users(folder, [USER])
    own = data.events.query("user_id == @USER")
    with pytest.warns(MindrecWarning, match=f"left out {len(own)} events of 1 forgotten"):
        load(folder).remember(data.events).save(folder)
    load(folder).remember(own.drop(columns="timestamp")).save(folder)
    load(folder).update(data.events, user_features=data.users).save(folder)
    live = [LiveEvent(USER, "7", at, own_time=True) for at in own["timestamp"].tolist()]
    assert not send(folder, None, *live)
    refitted = load(folder).fit(data.events, user_features=data.users)
    assert USER not in refitted.engine.interactions.users.ids
    assert places_that_hold("brien", folder) == []

    trained = fit(facts.drop_erased(folder, data))
    trained.save(folder)
    assert trained.last_save.erased_users == 0
    assert places_that_hold("brien", folder) == []


def test_a_forget_during_a_training_is_not_undone_by_its_save(folder, named, fit):
    updating = load(folder).update(epochs=1)
    saving.forget_users(folder, [USER])
    for model in (updating, copy.copy(named)):
        model.save(folder)
        assert model.last_save.erased_users == 1
        assert places_that_hold("brien", folder) == []


def test_later_events_start_a_new_user_who_can_be_forgotten_again(folder, named, data, fit):
    model = load(folder).forget([USER])
    model.save(folder)
    send(folder, None, LiveEvent(USER, "8"))
    model.save(folder)
    assert history(load(folder), USER) == [8]
    fit(data._replace(events=pd.concat([data.events, click(named, 60)]))).save(folder)
    assert history(load(folder), USER) == [7, 8]
    load(folder).update(epochs=1).save(folder)
    assert history(load(folder), USER) == [7, 8]
    saving.forget_users(folder, [USER])
    assert places_that_hold("brien", folder) == []


def test_old_impressions_stay_out_too(folder, named, data, fit):
    shown = click(named, -60, item=9)
    saving.forget_users(folder, [USER])
    load(folder).remember(impressions=shown).save(folder)
    assert places_that_hold("brien", folder) == []

    others = data.events.query("user_id != @USER")
    returned = fit(data._replace(events=pd.concat([others, click(named, 60)])))
    returned.remember(impressions=shown).save(folder)
    assert returned.engine.interactions.impressions.event_count == 1
    assert load(folder).engine.interactions.impressions.event_count == 0
    assert history(load(folder), USER) == [7]


def test_a_model_in_memory_obeys_its_own_erasure_and_its_pickle_holds_no_id(named, data, tmp_path):
    model = copy.copy(named).forget([USER]).update(data.events, user_features=data.users)
    assert b"brien" not in pickle.dumps(model)
    pickle.loads(pickle.dumps(model)).save(tmp_path)
    assert history(load(tmp_path).remember(data.events), USER) == []


def test_an_erasure_that_was_cut_off_counts_at_once_and_the_next_save_finishes_it(
    folder, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(saving._Save, "commit", Mock(side_effect=KeyboardInterrupt))
        saving.forget_users(folder, [USER])
    assert history(load(folder), USER) == []
    load(folder).save(folder)
    assert places_that_hold("brien", folder) == []


def test_forget_reaches_a_challengers_folder(folder, named, tmp_path):
    named.save(tmp_path / "other")
    with facts.open_store(folder, write=True) as store:
        facts.hold_challenger(store, tmp_path / "other")
    saving.forget_users(folder, [USER])
    assert places_that_hold("brien", tmp_path / "other") == []


@pytest.mark.parametrize("in_python", [False, True])
def test_forget_fails_while_a_challenger_holds_the_user(folder, named, tmp_path, in_python):
    named.save(tmp_path / "other")
    with facts.open_store(folder, write=True) as store:
        facts.hold_challenger(store, tmp_path / "other")
    (tmp_path / "other/model.json").write_text("damaged")

    def forget():
        if in_python:
            load(folder).forget([USER]).save(folder)
        else:
            saving.forget_users(folder, [USER])

    with pytest.raises(ModelError, match="may remain in the files of a challenger"):
        forget()
    assert places_that_hold("brien", folder) == []


def test_forgetting_deletes_nothing_in_someone_elses_folder(folder, tmp_path):
    (tmp_path / REPORT).write_text("mine")
    with pytest.raises(ModelError, match="not a model folder"):
        load(folder).forget([USER]).save(tmp_path)
    assert (tmp_path / REPORT).exists()


@pytest.mark.parametrize(("name", "user"), [("format-1", 2), ("format-2-shop/model", 77)])
def test_a_folder_of_an_older_format_forgets(name, user, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "model")
    assert saving.forget_users(folder, [user]) == 1
    assert history(load(folder), user) == []
    assert history(load(folder), 1) == history(load(FIXTURES / name), 1)


def test_the_key_can_be_kept_outside_the_folder(folder, data, monkeypatch):
    monkeypatch.setenv("MINDREC_ERASURE_KEY", "kept elsewhere")
    saving.forget_users(folder, [USER])
    assert history(load(folder).remember(data.events), USER) == []
    assert places_that_hold("kept elsewhere", folder) == []
    monkeypatch.setenv("MINDREC_ERASURE_KEY", "another")
    model = load(folder)
    with pytest.raises(ModelError, match="MINDREC_ERASURE_KEY"):
        model.remember(data.events)


ERASED_AT = 1_700_000_000


@pytest.mark.parametrize("limit", [ERASED_AT, ERASED_AT * 1000, "2023-11-14T22:13:20"])
@pytest.mark.parametrize(
    "as_times",
    [
        lambda seconds: seconds,
        lambda seconds: seconds * 1000.0,
        lambda seconds: pd.to_datetime(seconds, unit="s"),
        lambda seconds: pd.to_datetime(seconds, unit="s", utc=True).dt.tz_convert("Asia/Tokyo"),
    ],
    ids=["seconds", "milliseconds", "dates", "zoned"],
)
def test_another_export_of_the_log_or_a_wrong_date_brings_nobody_back(limit, as_times):
    seconds = ERASED_AT + pd.Series([-1, 0, 1, 10**9 * 2, -1])
    users = ["17", "17.0", "17", "17", "18"]
    events = pd.DataFrame({"user_id": users, "timestamp": as_times(seconds)})
    assert Erasures.of_users([17], limit).filter_events(events).index.tolist() == [2, 4]


def test_a_current_log_is_erased_up_to_the_present():
    now = int(time.time())
    until = Clock("numbers").recognising(now).erasure_time(now - 86_400)
    events = pd.DataFrame({"user_id": 17, "timestamp": [now - 60, now + 60]})
    assert Erasures.of_users([17], until).filter_events(events).index.tolist() == [1]


@pytest.mark.parametrize("hours_ahead", [0, 9, 14])
def test_the_last_hours_stay_out_of_a_log_in_local_time(fit_small, small, tmp_path, hours_ahead):
    now = pd.Timestamp(time.time_ns()) + pd.Timedelta(hours=hours_ahead)
    # The file ends last night, so nothing in it shows that its times are ahead of UTC.
    ages = pd.to_timedelta(small.events["timestamp"].max() - small.events["timestamp"], "s")
    events = small.events.assign(timestamp=now - pd.Timedelta(hours=20) - ages)
    fit_small(events, epochs=1).save(tmp_path)
    saving.forget_users(tmp_path, [7])
    tonight = pd.DataFrame({"user_id": [7], "item_id": 1, "timestamp": now - pd.Timedelta("1min")})
    assert history(load(tmp_path).remember(tonight), 7) == []


def test_a_forget_during_a_fit_covers_events_that_only_the_fit_has(folder, named, data, fit):
    model = copy.copy(named)
    events = pd.concat([data.events, click(named, 60)])
    model.fit(events, on_epoch=lambda _: saving.forget_users(folder, [USER]))
    model.save(folder, on_worse="ignore")
    assert places_that_hold("brien", folder) == []
    assert history(load(folder).remember(events), USER) == []
