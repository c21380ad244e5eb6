"""An export has all that `forget` erases and nothing of anyone else, and a restore undoes none."""

import copy
import json
import shutil
import time
from collections import Counter

import pandas as pd
import pytest
import sqlalchemy as sa

import mindrec
from mindrec import DataError, ModelError
from mindrec.data.ids import visitor_token
from mindrec.data.sequences import Sequences
from mindrec.storage import backups, facts, saving, tables
from mindrec.storage.erasing import ABOUT_PEOPLE
from mindrec.storage.exporting import PARTS
from mindrec.storage.folder import MANIFEST, REPORT, STORE
from mindrec.storage.records import ServedList
from mindrec.storage.versions import contents_of
from tests.storage.helpers import LiveEvent, append, history, load, places_that_hold, send

USER = "o'brien"
COOKIE = visitor_token("shared computer")


def frame(model, *rows, **columns):
    """Makes events from (user, visitor, item) rows, a second apart, after the model's newest."""
    events = pd.DataFrame(rows, columns=["user_id", "visitor_id", "item_id"])
    return events.assign(timestamp=model.engine.interactions.newest + 1 + events.index, **columns)


@pytest.fixture(scope="module")
def versions(fit_small, small):
    """A model in which the user's first event is still a visitor's, and its update with a login."""
    events = small.events.assign(user_id=small.events["user_id"].astype(str).replace("7", USER))
    events = events.assign(event=["dislike" if row % 5 == 0 else "view" for row in events.index])
    profiles = small.users.assign(user_id=small.users["user_id"].astype(str).replace("7", USER))
    options = {"user_features": profiles, "negative_events": "dislike"}
    first = fit_small(events, epochs=1, options=options)
    first.remember(frame(first, (None, COOKIE, "before"), ("8", COOKIE, 1), (None, COOKIE, "mine")))
    second = copy.copy(first).set_retention(events="1d")
    with pytest.MonkeyPatch.context() as patch, pytest.warns(mindrec.MindrecWarning, match="dated"):
        patch.setattr("mindrec.data.retention.NEWEST_EVENTS", 3)
        patch.setattr("mindrec.data.retention.ABSENCE_FACTOR", 10**4)
        second.remember(frame(second, (USER, None, "misdated")).assign(timestamp=4 * 10**9))
        rows = frame(first, (USER, COOKIE, "login"), (None, COOKIE, "after")).eval(
            "timestamp = timestamp + 9"
        )
        second.update(rows, impressions=frame(first, (USER, None, "shown")), on_worse="ignore")
    return first, second


@pytest.fixture
def folder(versions, tmp_path, store_url):
    folder = tmp_path / "model"
    for model in versions:
        copy.copy(model).save(folder, store=store_url)
    (folder / REPORT).write_text("pictures")
    phone = visitor_token("phone")

    def served(name, user, visitor=None):
        listed = ServedList(name, time.time(), user, "2", "challenger", 0.5, "/recommend", ["1"])
        return listed._replace(visitor=visitor, challenger="other", seed=3)

    with facts.open_store(folder, store_url, write=True) as store:
        append(store, [LiveEvent(USER, "suspect")])
        store.set_aside({}, None)
        store.add_lists([served("as a guest", phone), served("someone else's", "8")])
        append(store, [LiveEvent(phone, "on the phone")], shown=[LiveEvent(phone, "glimpsed")])
        append(store, [LiveEvent(USER, "live", visitor=phone), LiveEvent(phone, "next person")])
        store.add_lists([served("logged in", USER, phone)])
    return folder


def stored_rows(folder, url):
    with facts.open_store(folder, url) as store, store._reading() as reading:
        return {
            table: {
                json.dumps(row._asdict()) for row in reading.connection.execute(sa.select(table))
            }
            for table in tables.metadata.sorted_tables
        }


def items_by_table(folder):
    """Counts the items in every table of every version's log, whatever tables it may have."""
    contents = contents_of(folder)
    logs = [contents.bare_model(fields).engine.interactions for fields in contents.models()]
    return [
        {
            name: Counter(map(str, log.items.ids_of(table.items)))
            for name, table in vars(log).items()
            if isinstance(table, Sequences) and name != "links" and not name.startswith("_")
        }
        for log in logs
    ]


def items_in(held, *parts):
    return Counter(record["item_id"] for part in parts for record in held[part])


def test_an_export_has_all_that_forget_erases(folder, store_url):
    held = json.loads(json.dumps(load(folder, store_url).export_user(USER)))
    assert [name for name in PARTS if not held[name]] == ["erasures"]
    text = json.dumps(held)
    assert not [word for word in ("before", "after", "next person", "else's") if word in text]
    assert {record["arm"] for record in held["lists"]} == {"challenger"}
    assert [record["set_aside"] for record in held["stored_events"]] == [True, False, False]
    assert held["features"] == [{"plan": ["free"]}]

    rows = stored_rows(folder, store_url)
    items = items_by_table(folder)
    events = len(mindrec.export_events(folder, store=store_url))
    archived = sum(part["rows"] for part in contents_of(folder).archive)
    saving.forget_users(folder, [USER], store_url)
    assert places_that_hold("brien", folder, store_url) == []

    exported = {json.dumps(record) for name in PARTS for record in held[name]}
    for table, left in stored_rows(folder, store_url).items():
        if table not in (tables.state, tables.writers):
            assert rows[table] - left <= exported, table.name
    parts = [name for name in PARTS if held[name] and "item_id" in held[name][0]]
    for before, after in zip(items, items_by_table(folder), strict=True):
        for name in before:
            assert before[name] - after[name], f"the user has no row in {name}"
            assert before[name] - after[name] <= items_in(held, *parts), name
    assert archived - sum(part["rows"] for part in contents_of(folder).archive) == len(
        held["archived_events"]
    )
    assert len(mindrec.export_events(folder, store=store_url)) < events
    after = load(folder, store_url).export_user(USER)
    assert [name for name in PARTS if after[name]] == ["erasures"]


def test_every_table_that_names_people_is_searched():
    def names_people(table):
        return any("user" in name or "visitor" in name for name in table.c.keys())  # noqa: SIM118

    assert set(filter(names_people, tables.metadata.sorted_tables)) == set(ABOUT_PEOPLE)


@pytest.mark.parametrize("store_url", [None])
def test_a_visitors_export_has_nothing_of_those_who_logged_in(folder, versions, cli):
    status, out, _ = cli("export-user", "--model", folder, "--visitor", "shared computer")
    held = json.loads(out)
    assert (status, items_in(held, "events"), len(held["links"])) == (0, {"after": 1}, 2)
    phone = load(folder).export_user(visitor="phone")
    assert items_in(phone, "stored_events") == {"next person": 1}
    assert (phone["lists"], phone["stored_impressions"]) == ([], [])
    assert "brien" not in out + json.dumps(phone)
    assert "holds nothing about" in cli("export-user", "--model", folder, "--user", "nobody")[2]
    assert items_in(versions[1].export_user(8.0), "events")["before"] == 1
    for ids in ({}, {"user": 1, "visitor": 1}, {"user": [1]}, {"user": ""}):
        with pytest.raises(DataError, match="an export needs"):
            versions[0].export_user(**ids)


@pytest.mark.parametrize(
    ("store_url", "lost"),
    [
        ("sqlite", []),
        ("sqlite", [f"{STORE}*"]),
        ("sqlite", [MANIFEST, "*-????????????????.*"]),
        ("postgres", ["*"]),
    ],
    indirect=["store_url"],
)
def test_a_restore_brings_no_forgotten_user_back(versions, tmp_path, store_url, lost):
    folder, backup = tmp_path / "model", tmp_path / "backup"
    copy.copy(versions[0]).save(folder, store=store_url)
    send(folder, store_url, LiveEvent(USER, "1"), LiveEvent("8", "backed up"))
    backups.back_up(folder, backup, store_url)
    copy.copy(versions[1]).save(folder, store=store_url)
    saving.forget_users(folder, [USER], store_url)
    send(folder, store_url, LiveEvent("8", "later"))
    for pattern in lost:
        for path in folder.glob(pattern):
            path.unlink()

    restored = backups.restore(folder, backup, store_url)
    assert restored == (1, 1, lost != [f"{STORE}*"])
    assert places_that_hold("brien", folder, store_url) == []
    model = load(folder, store_url)
    assert history(model, "8")[-1] == ("later" if restored.kept_store else "backed up")
    if lost in ([], [f"{STORE}*"]):  # only a later version knows of the user's login
        assert history(model, COOKIE) == []
    assert history(load(backup), USER)


def test_a_restore_that_cant_know_the_erasures_has_to_be_told_so(saved, tmp_path, cli):
    backups.back_up(saved, tmp_path / "backup")
    shutil.rmtree(saved)
    with pytest.raises(ModelError, match="who was forgotten"):
        backups.restore(saved, tmp_path / "backup")
    assert cli("store", "--model", saved, "--restore", tmp_path / "backup", "--lost")[0] == 0
    assert history(load(saved), 1)
    assert cli("store", "--model", saved, "--restore", saved)[0] == 2
