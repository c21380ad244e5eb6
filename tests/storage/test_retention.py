"""Old events leave the model for the archive: none is lost, and none counts twice."""

import copy
import json
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindrec
from mindrec import ConfigError, MindrecWarning, expiry
from mindrec.data import retention
from mindrec.data.sequences import Sequences
from mindrec.storage import archive, saving
from mindrec.storage.versions import contents_of
from tests.storage.helpers import LiveEvent, history, load, places_that_hold, send

START = pd.Timestamp("2020-01-01")
GONE = "left long ago"
pytestmark = pytest.mark.filterwarnings("ignore:the ranking could not be fitted")


def events_of(rows):
    """Makes a frame from (user, item, day) rows. A user "c…" is a visitor."""
    users, items, days = zip(*rows, strict=True)
    is_visitor = pd.Series(users).str.startswith("c")
    return pd.DataFrame(
        {
            "user_id": pd.Series(users).mask(is_visitor),
            "visitor_id": pd.Series(users).where(is_visitor),
            "item_id": items,
            "timestamp": START + pd.to_timedelta(days, "D"),
        }
    )


def counted(events):
    """Counts a frame's events. Visitors are not told apart, as they lose their ids."""
    columns = events.assign(user_id=events["user_id"].fillna("anonymous"))
    columns = columns[columns.columns.intersection(["user_id", "item_id", "timestamp"])]
    return Counter(map(tuple, columns[sorted(columns)].astype(object).to_numpy()))


def archived(folder):
    return sum(part["rows"] for part in contents_of(folder).archive)


def daily(first, last):
    return [(f"u{n}", (day + n) % 30, day) for day in range(first, last) for n in range(3)]


@pytest.fixture(scope="module")
def log():
    """400 days of three regulars, two who come seldom, one who has left, and two visitors."""
    others = [("yearly", 1, 0), ("yearly", 2, 200), (GONE, 3, 1), (GONE, 4, 2), ("profiled", 5, 3)]
    return events_of(daily(0, 400) + others + [("c1", 6, 250), ("c1", 7, 251), ("c2", 8, 390)])


def fit(events, **options):
    config = mindrec.Config(dim=4, epochs=1, window=4, encoder_layers=0)
    return mindrec.Recommender(config, device="cpu", index="exact").fit(events, **options)


@pytest.fixture(scope="module")
def fitted(log):
    return fit(log, user_features=pd.DataFrame({"user_id": ["profiled"], "plan": "paid"}))


@pytest.fixture(scope="module")
def retired(fitted):
    """Has retired events that wait for a save. Shared between tests: don't change it."""
    return copy.copy(fitted).set_retention(events="90d", visitors="90d").update(on_worse="ignore")


@pytest.fixture
def folder(fitted, retired, tmp_path):
    """Its version 1 has all events, and version 2 has retired some."""
    for model in (fitted, retired):
        copy.copy(model).save(tmp_path / "model")
    return tmp_path / "model"


def test_an_update_retires_old_events_but_a_seldom_customers(log, retired, folder):
    for model in (retired, load(folder)):
        users = model.engine.interactions.users
        assert history(model, "u0") == [day % 30 for day in range(300, 400)]
        assert history(model, "yearly") == [1, 2]
        assert set(users.ids[users.accounts()]) == {"u0", "u1", "u2", "yearly", "profiled"}
        assert len(users) == 6
    assert archived(folder) == 3 * 300 + 5
    assert counted(mindrec.export_events(folder)) == counted(log)


def test_the_model_stays_level_and_the_archive_has_the_rest(log, folder, monkeypatch):
    monkeypatch.setattr(archive, "ROWS_PER_FILE", 1000)
    for first in (400, 440):
        load(folder).update(events_of(daily(first, first + 40)), on_worse="ignore").save(folder)
        assert len(history(load(folder), "u0")) == retention.NEWEST_EVENTS
    assert [part["rows"] for part in contents_of(folder).archive] == [1000, 145]
    everything = pd.concat([log, events_of(daily(400, 480))])
    assert counted(mindrec.export_events(folder)) == counted(everything)


def test_retired_events_count_once_however_they_come_again(log, folder):
    before = archived(folder), load(folder).engine.interactions.histories.event_count
    with pytest.warns(MindrecWarning, match="has retired events of that time"):
        model = load(folder).remember(log)
    assert model.engine.interactions.histories.event_count == before[1]

    mindrec.rollback(folder)
    assert counted(mindrec.export_events(folder)) == counted(log)
    load(folder).update(on_worse="ignore").save(folder)
    assert archived(folder) == before[0]
    fit(mindrec.export_events(folder)).save(folder, on_worse="ignore")
    load(folder).update(on_worse="ignore").save(folder)
    assert archived(folder) == before[0]
    assert counted(mindrec.export_events(folder)) == counted(log)


def test_a_retraining_on_files_archives_the_live_events_that_they_lack(log, fitted, tmp_path):
    at = START + pd.Timedelta(days=399)
    copy.copy(fitted).save(tmp_path)
    send(
        tmp_path, None, LiveEvent("u0", "20", at.isoformat()), LiveEvent("u1", "20", at.isoformat())
    )
    load(tmp_path).save(tmp_path / "copy")  # which has them in its version, and in no store
    in_files = pd.concat([log, events_of([("u1", 20, 399.0001)])])
    fit(in_files).save(tmp_path / "copy", on_worse="ignore", keep_versions=1)
    everything = pd.concat([in_files, events_of([("u0", 20, 399)])])
    assert counted(mindrec.export_events(tmp_path / "copy")) == counted(everything)


def test_the_archive_and_the_retention_go_along_to_another_folder(log, folder, tmp_path):
    model = load(folder).forget([GONE], on_unknown="ignore")
    for _ in range(2):
        model.save(tmp_path / "other")
    assert counted(mindrec.export_events(tmp_path / "other")) == counted(log[log.user_id != GONE])
    assert load(tmp_path / "other").engine.interactions.retention.events == 90


def test_forget_reaches_retired_events(retired, folder, tmp_path):
    assert len(load(folder).export_user(GONE)["archived_events"]) == 2
    assert len(retired.export_user(GONE)["archived_events"]) == 2
    assert GONE.encode() not in pickle.dumps(copy.copy(retired).forget([GONE], on_unknown="ignore"))
    load(folder).save(folder, keep_versions=1)
    assert [name[:7] for name in places_that_hold(GONE, folder)] == ["archive"]
    assert saving.forget_users(folder, [GONE]) == 1
    copy.copy(retired).save(folder)  # whose update ran before that
    assert places_that_hold(GONE, folder) == []


def test_events_are_deleted_only_if_that_is_asked_for(log, folder, cli):
    status, out, _ = cli("retention", "--model", folder, "--archive", "50d", "--json")
    assert (status, json.loads(out)["events"], json.loads(out)["archive"]) == (0, "90d", "50d")
    load(folder).update(on_worse="ignore").save(folder)
    assert cli("export-events", "--model", folder, "--out", folder.parent / "all.parquet")[0] == 0
    left = mindrec.read_interactions(folder.parent / "all.parquet")
    assert len(left) == 3 * 50 + 1
    assert left["timestamp"].min() == START + pd.Timedelta(days=350)


def test_a_log_that_goes_on_after_years_keeps_its_users(fitted):
    crowd = events_of([(f"new {n}", n, 2000) for n in range(20)])
    model = copy.copy(fitted).update(crowd, on_worse="ignore")
    assert model.engine.interactions.newest == crowd["timestamp"].max().value
    # The log already fills the 400 days, and the pause adds a week to the age of its events.
    assert history(model, "u0") == history(fitted, "u0")[7:]
    assert history(model, "yearly") == [1, 2]


def test_one_click_visitors_beyond_the_limit_are_archived(log, fitted, monkeypatch, tmp_path):
    monkeypatch.setattr(expiry, "MAX_SINGLES", 2)
    crowd = events_of([(f"c-{n}", n % 2, 398 + n // 9) for n in range(10)])
    copy.copy(fitted).update(crowd, on_worse="ignore").save(tmp_path)
    assert archived(tmp_path) == 10
    assert counted(mindrec.export_events(tmp_path)) == counted(pd.concat([log, crowd]))


@pytest.mark.parametrize("has_positions", [False, True])
def test_without_ages_a_history_is_cut_to_its_newest_events(
    log, has_positions, monkeypatch, tmp_path
):
    monkeypatch.setattr(retention, "MAX_EVENTS_PER_USER", 50)
    monkeypatch.setattr(expiry, "MAX_VISITORS", 1)
    events = log.assign(timestamp=np.arange(len(log)))
    events = events if has_positions else events.drop(columns="timestamp")
    model = fit(events).update(on_worse="ignore")
    assert history(model, "u0") == [day % 30 for day in range(350, 400)]
    for _ in range(2):
        model.save(tmp_path)
    assert archived(tmp_path) == 3 * 350 + (0 if has_positions else 2)
    assert counted(mindrec.export_events(tmp_path)) == counted(events)
    with pytest.raises(ConfigError, match="the retention of events can't use the duration"):
        model.set_retention(events="90d")
    if has_positions:
        late = pd.DataFrame({"user_id": ["yearly"], "item_id": 9, "timestamp": 5})
        with pytest.warns(MindrecWarning, match="left out 1,050 events"):
            model.remember(pd.concat([events, late]))
        assert (len(history(model, "u0")), history(model, "yearly")) == (50, [9, 1, 2])


@pytest.mark.parametrize("text", ["6m", "1y", "", 90, "0d"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(ConfigError, match="the retention of visitors"):
        mindrec.Recommender().set_retention(visitors=text)


@given(st.lists(st.lists(st.integers(0, 6), max_size=8), max_size=4), st.integers(1, 5))
def test_the_newest_events_stay_with_their_whole_baskets(rows, count):
    rows = list(map(sorted, rows))
    times = np.array([time for row in rows for time in row], np.int64)
    table = Sequences.from_lengths(times, list(map(len, rows)), times=times)
    expected = [sum(other > time for other in row) >= count for row in rows for time in row]
    assert retention.beyond_newest(table, count).tolist() == expected
