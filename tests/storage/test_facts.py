"""Facts outlive models: item attributes and live events, through retraining, copies and moves."""

import copy
import pickle
import random
import shutil
import sqlite3
import time
from functools import partial

import pandas as pd
import pytest

import mindrec
from mindrec import DataError, MindrecWarning, ModelError
from mindrec.data.interactions import Interactions
from mindrec.storage import backups, facts, saving
from mindrec.storage.folder import STORE, STORE_RECORD, changing
from mindrec.storage.migrations import EVENTS
from mindrec.storage.store import DAY, Store
from tests.storage.helpers import (
    FIXTURES,
    LiveEvent,
    append,
    attribute,
    history,
    killed_while,
    lists,
    load,
    places_that_hold,
    send,
)
from tests.storage.postgres import PASSWORD

WITHDRAWAL = pd.DataFrame({"item_id": [7], "available": False, "stock": 0})
CLICKS = [LiveEvent("900", item) for item in ("7", "8", "7")]


@pytest.fixture
def folder(model, tmp_path, store_url):
    """A saved model, on each kind of store."""
    copy.copy(model).save(tmp_path / "model", store=store_url)
    return tmp_path / "model"


@pytest.fixture(autouse=True)
def password(no_store_of_the_developer, monkeypatch):
    """Lets a test leave the store out, as a user with PostgreSQL's usual variable can."""
    monkeypatch.setenv("PGPASSWORD", PASSWORD)


@pytest.fixture(scope="module")
def retrained(fit_small):
    """Shared between tests: don't change it."""
    return fit_small(epochs=1)


def is_listed(model, item):
    return item in model.recommend(history=[1], k=999)["item_id"].tolist()


def version_files(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("how", ["rows", "python"])
def test_a_withdrawal_writes_no_version_and_outlives_a_retraining(folder, retrained, how):
    before = version_files(folder)
    if how == "rows":
        facts.set_items(folder, [WITHDRAWAL])
    else:
        load(folder).set_items(WITHDRAWAL).save(folder)
    assert version_files(folder) == before
    assert not is_listed(load(folder), 7)

    retrained.save(folder, on_worse="ignore")
    assert retrained.last_save.kept_items == len(retrained.engine.rules.attributes.items)
    assert lists(load(folder)) != lists(load(folder, version=1))
    assert not is_listed(load(folder), 7)
    assert attribute(load(folder), "stock", 7) == 0


def test_starting_afresh_drops_attributes_and_live_events_but_no_erasure(folder, retrained):
    facts.set_items(folder, [WITHDRAWAL])
    send(folder, None, *CLICKS)
    saving.forget_users(folder, [5])
    retrained.save(folder, keep_facts=False)
    send(folder, None, CLICKS[1])
    loaded = load(folder)
    assert is_listed(loaded, 7)
    assert set(loaded.engine.rules.attributes.columns) == set(
        retrained.engine.rules.attributes.columns
    )
    assert (history(loaded, 900), history(loaded, 5)) == ([8], [])


def test_another_catalogue_gets_a_warning_that_names_the_flag(saved, fit_small, small):
    events = small.events.assign(item_id=small.events["item_id"] + 5000)
    other = fit_small(events, epochs=1, options={"item_features": None})
    with pytest.warns(MindrecWarning, match="only 0 of them.*--start-afresh"):
        other.save(saved, on_worse="ignore")


def test_the_later_write_wins_whichever_is_saved_last(folder, small):
    def topic(name, *items):
        return pd.DataFrame({"item_id": items, column: name})

    column = small.items.columns.drop(["item_id", "title"])[0]
    facts.set_items(folder, [topic("before", 1, 2, 3)])
    model = load(folder).update(item_features=topic("update", 1, 2))
    facts.set_items(folder, [topic("during", 2, 3)])
    model.save(folder)
    loaded = load(folder)
    assert [attribute(loaded, column, item) for item in (1, 2, 3)] == ["update", "during", "during"]


def test_available_among_the_item_features_is_obeyed_and_kept(fit_small, small, saved, retrained):
    items = small.items.assign(available=small.items["item_id"] != 7)
    fit_small(epochs=1, options={"item_features": items}).save(saved, on_worse="ignore")
    retrained.save(saved, on_worse="ignore")
    assert not is_listed(load(saved), 7)


def test_rows_are_checked_against_the_known_types_and_wait_for_no_update(folder):
    with changing(folder):
        facts.set_items(folder, [WITHDRAWAL])
    frames = [WITHDRAWAL.assign(stock=5), pd.DataFrame({"item_id": [8], "Stock": "plenty"})]
    with pytest.raises(DataError, match="plenty"):
        facts.set_items(folder, frames)
    assert attribute(load(folder), "stock", 7) == 0


def test_facts_from_a_model_that_an_update_overtook_undo_nothing(saved):
    stale = load(saved)
    load(saved).update().save(saved)
    stale.set_items(WITHDRAWAL).save(saved)
    assert mindrec.versions(saved)["serving"].tolist() == [False, True]
    assert not is_listed(load(saved), 7)


def test_a_save_takes_all_facts_to_a_new_folder_that_stands_alone(folder, tmp_path):
    facts.set_items(folder, [WITHDRAWAL])
    send(folder, None, *CLICKS)
    saving.forget_users(folder, [5])
    load(folder).save(tmp_path / "next")
    facts.set_items(folder, [WITHDRAWAL.assign(available=True)])
    moved = load(tmp_path / "next")
    assert not is_listed(moved, 7)
    assert history(moved, 900) == [7, 8, 7]
    assert moved.engine.interactions.erasures.find([5])


def test_an_old_backup_saved_over_the_folder_undoes_no_withdrawal(saved, tmp_path):
    load(saved).set_items(WITHDRAWAL.assign(available=True)).save(tmp_path / "backup")
    facts.set_items(saved, [WITHDRAWAL])
    load(tmp_path / "backup").save(saved)
    assert not is_listed(load(saved), 7)


def test_a_folder_copied_without_its_store_keeps_what_was_saved(saved, small, tmp_path):
    load(saved).update().save(saved)
    load(saved).set_items(WITHDRAWAL).forget([5]).save(saved)
    bare = shutil.copytree(saved, tmp_path / "bare", ignore=shutil.ignore_patterns(f"{STORE}*"))
    mindrec.rollback(bare)
    old_click = small.events.query("user_id == 5").iloc[0]
    assert not send(bare, None, LiveEvent("5", "7", int(old_click["timestamp"]), own_time=True))
    with pytest.warns(MindrecWarning, match="forgotten"):
        model = load(bare).remember(small.events)
    assert not is_listed(model, 7)
    assert history(model, 5) == []


def test_live_events_count_once_through_updates_rollbacks_and_retraining(folder, retrained):
    send(folder, None, *CLICKS[:2])
    model = load(folder)
    send(folder, None, CLICKS[2])
    model.update(epochs=1).save(folder)
    assert history(model, 900) == [7, 8]
    assert history(load(folder), 900) == [7, 8, 7]
    mindrec.rollback(folder)
    assert history(load(folder), 900) == [7, 8, 7]
    mindrec.rollback(folder, to=2)
    retrained.save(folder, on_worse="ignore")
    assert retrained.last_save.kept_events == 3
    assert history(load(folder), 900) == [7, 8, 7]
    assert facts.describe_store(folder)["waiting"] == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killing_saves_and_the_database_loses_and_doubles_no_fact(folder, store_url, request):
    rng = random.Random(0)
    outcomes = []
    for night in range(1, 7):
        send(folder, None, LiveEvent("900", str(night)))
        facts.set_items(folder, [pd.DataFrame({"item_id": [night], "stock": night})])
        model = load(folder).update(epochs=1, on_worse="ignore").forget([night])
        model.set_items(pd.DataFrame({"item_id": [night], "price": night}))
        database = request.getfixturevalue("postgres") if store_url and night % 3 == 0 else None
        # Each night is cut off later in its save, and the last one is not.
        step = rng.randrange(20 * night - 19, 20 * night) if night < 6 else 0
        save = partial(model.save, folder, keep_versions=2)
        outcomes.append(killed_while(save, step, instead=database and database.kill))
        if database:
            database.start()
        loaded = load(folder)
        nights = list(range(1, night + 1))
        assert history(loaded, 900) == [attribute(loaded, "stock", n) for n in nights] == nights
        if not outcomes[-1]:
            assert (attribute(loaded, "price", night), history(loaded, night)) == (night, [])
    assert set(outcomes) == {True, False}


def test_live_impressions_count_once_through_an_update_and_a_rollback(folder):
    def count():
        return load(folder).engine.interactions.impressions.event_count

    with facts.open_store(folder, write=True) as store:
        append(store, shown=[LiveEvent("1", "7"), LiveEvent("1", "8")])
    assert count() == 2
    load(folder).update().save(folder)
    assert count() == 2
    mindrec.rollback(folder)
    assert count() == 2


def test_a_refused_nights_events_stay_out_until_they_are_released(folder):
    send(folder, None, LiveEvent("666", "9"), *CLICKS[:2])
    load(folder).set_items(WITHDRAWAL).save(folder)  # must not take them into the version
    refused = load(folder)
    send(folder, None, CLICKS[2])
    assert facts.set_aside(folder, refused.engine) == 3
    load(folder).update(epochs=1).save(folder)
    assert (history(load(folder), 666), history(load(folder), 900)) == ([], [7])
    assert facts.release_events(folder, without_users=[666]) == (2, 1)
    assert (history(load(folder), 666), history(load(folder), 900)) == ([], [7, 7, 8])


def test_only_a_folder_that_saves_prunes_and_a_copy_too_far_behind_is_told(
    model, postgres_url, tmp_path, monkeypatch
):
    folder = tmp_path / "model"
    copy.copy(model).save(folder, store=postgres_url, keep_versions=2)
    behind = shutil.copytree(folder, tmp_path / "behind")
    send(behind, None, *CLICKS)
    later = time.time() + 8 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    for kept in (3, 0):
        assert not load(behind).engine.notes.missed
        load(folder).update(epochs=1).save(folder)
        assert facts.describe_store(folder)["events"] == kept
    assert history(load(folder), 900) == [7, 8, 7]
    with pytest.warns(MindrecWarning, match="too old for its store"):
        assert load(behind).engine.notes.missed


def test_following_a_store_gives_what_a_load_gives(folder):
    engine = load(folder).engine
    with facts.open_store(folder) as store:
        assert facts.catch_up(engine, store) is engine
        send(folder, None, *CLICKS)
        facts.set_items(folder, [WITHDRAWAL])
        saving.forget_users(folder, [5])
        engine = facts.catch_up(engine, store)
        assert (attribute(engine, "stock", 7), history(engine, 5)) == (0, [])
        assert facts.catch_up(engine, store) is engine
    assert history(engine, 900) == [7, 8, 7]
    assert engine.notes == load(folder).engine.notes


def test_events_with_and_without_times_are_merged_in_one_go(saved, model, monkeypatch):
    newest = model.engine.interactions.newest
    events = [LiveEvent("900", str(n), newest + n if n % 2 else None) for n in range(1, 41)]
    send(saved, None, *events)
    calls = []
    merge = Interactions.merge
    monkeypatch.setattr(
        Interactions, "merge", lambda *arguments: calls.append(1) or merge(*arguments)
    )
    assert history(load(saved), 900) == list(range(1, 41))
    assert len(calls) == 1


def test_copying_a_version_back_over_its_folder_doubles_no_event(saved, tmp_path):
    send(saved, None, *CLICKS[:2])
    load(saved).update(epochs=1).save(tmp_path / "next")
    send(saved, None, CLICKS[2])
    shutil.copytree(tmp_path / "next", saved, dirs_exist_ok=True)
    assert history(load(saved), 900) == [7, 8, 7]


def test_the_password_is_neither_saved_nor_pickled_and_nothing_falls_back(
    model, postgres, postgres_url, tmp_path, monkeypatch
):
    monkeypatch.delenv("PGPASSWORD")
    folder = tmp_path / "model"
    copy.copy(model).save(folder, store=postgres_url)
    loaded = load(folder, postgres_url)
    assert b"s3cret" not in pickle.dumps(loaded)
    loaded.set_items(WITHDRAWAL).save(folder)
    assert places_that_hold("s3cret", folder, postgres_url) == []

    for action in (load, model.save, lambda path: facts.set_items(path, [WITHDRAWAL])):
        with pytest.raises(ModelError, match=r"use the store.*password"):
            action(folder)
    with pytest.raises(ModelError, match="does not hold the facts"):
        load(folder, postgres.new_store())
    assert not list(folder.glob(f"{STORE}*"))
    monkeypatch.setenv("MINDREC_STORE", postgres_url)
    assert not is_listed(load(folder), 7)


@pytest.mark.parametrize("how", ["move", "save", "serve"])
def test_the_facts_move_to_postgresql_with_the_first_write(saved, postgres_url, model, how):
    facts.set_items(saved, [WITHDRAWAL])
    send(saved, None, *CLICKS[:2])
    load(saved).update(epochs=1).save(saved)
    send(saved, None, CLICKS[2])
    with facts.open_store(saved) as unaware_server:
        loaded = load(saved, postgres_url)
        assert history(loaded, 900) == [7, 8, 7]
        if how == "move":
            facts.move_store(saved, postgres_url)
        elif how == "save":
            loaded.save(saved)
        else:
            facts.open_store(saved, postgres_url, write=True).close()
        with pytest.raises(ModelError, match="has moved"):
            append(unaware_server, CLICKS)
    assert not list(saved.glob(f"{STORE}*"))
    assert history(load(saved), 900) == [7, 8, 7]
    assert not is_listed(load(saved), 7)


def test_a_new_folder_on_a_shared_store_gets_all_attributes(
    saved, postgres_url, fit_small, tmp_path
):
    facts.move_store(saved, postgres_url)
    fit_small(epochs=1, options={"item_features": None}).save(tmp_path / "new", store=postgres_url)
    assert attribute(load(tmp_path / "new"), "title", 7) == attribute(load(saved), "title", 7)


def test_a_lost_database_is_replaced_only_when_asked(saved, postgres):
    facts.move_store(saved, postgres.new_store())
    load(saved).set_items(WITHDRAWAL).save(saved)
    send(saved, None, *CLICKS)
    facts.move_store(saved, postgres.new_store())
    assert history(load(saved), 900) == [7, 8, 7]
    facts.move_store(saved, postgres.new_store(), lost=True)
    assert history(load(saved), 900) == []
    assert not is_listed(load(saved), 7)


def test_a_backup_is_whole_and_stands_alone(folder, tmp_path):
    load(folder).update().save(folder)
    facts.set_items(folder, [WITHDRAWAL])
    send(folder, None, *CLICKS)
    backup = tmp_path / "backup"
    backups.back_up(folder, backup)
    send(folder, None, *CLICKS)
    assert not (backup / STORE_RECORD).exists()
    assert mindrec.versions(backup).equals(mindrec.versions(folder))
    assert history(load(backup), 900) == [7, 8, 7]
    assert not is_listed(load(backup), 7)
    with pytest.raises(ModelError, match="not empty"):
        backups.back_up(folder, backup)


def test_a_challenger_hears_the_main_stores_events(folder, retrained, tmp_path):
    retrained.save(tmp_path / "other")
    send(folder, None, *CLICKS)
    with facts.open_store(folder) as store:
        assert history(load(tmp_path / "other", store), 900) == [7, 8, 7]
    assert Store(tmp_path / "other").identity() is None


@pytest.fixture
def format_2(tmp_path):
    """A folder of the last release, in which user 77's click on item 17 waits."""
    return shutil.copytree(FIXTURES / "format-2-shop/model", tmp_path / "old")


def test_the_waiting_events_of_format_2_count_once_after_they_reach_the_store(format_2):

    with sqlite3.connect(format_2 / EVENTS) as database:
        database.execute("UPDATE events SET time = NULL, copy = NULL")  # can't be recognised
    database.close()
    model = load(format_2)
    facts.set_items(format_2, [WITHDRAWAL])
    assert not (format_2 / EVENTS).exists()
    assert history(load(format_2), 77) == [17]
    model.update(epochs=1).save(format_2)
    assert history(load(format_2), 77) == [17]
    mindrec.rollback(format_2)
    assert history(load(format_2), 77) == [17]


def test_the_waiting_events_of_format_2_can_be_set_aside(format_2):
    assert facts.set_aside(format_2, load(format_2).engine) == 1
    assert history(load(format_2), 77) == []


def test_a_withdrawal_outlives_a_fit_in_python(saved, small):
    model = load(saved).set_items(WITHDRAWAL).fit(small.events, on_epoch=lambda _: True)
    assert not is_listed(model, 7)
    model.save(saved, on_worse="ignore")
    assert not is_listed(load(saved), 7)


def test_a_value_that_this_process_already_holds_is_written_all_the_same(saved):
    facts.set_items(saved, [WITHDRAWAL])
    model = load(saved)
    facts.set_items(saved, [WITHDRAWAL.assign(available=True)])
    model.set_items(WITHDRAWAL).save(saved)
    assert not is_listed(load(saved), 7)
