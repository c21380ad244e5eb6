"""The store's contract, which SQLite and PostgreSQL both keep."""

import datetime
import inspect
import multiprocessing
import os
import pickle
import random
import re
import shutil
import sqlite3
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from mindrec import ConfigError, DataError
from mindrec.data.attributes import Attributes
from mindrec.data.batch import Events
from mindrec.data.cells import checked_cells, with_cells
from mindrec.data.erasures import Erasures
from mindrec.notes import Position
from mindrec.storage import database
from mindrec.storage import store as stores
from mindrec.storage.database import Address, StoreError
from mindrec.storage.folder import STORE
from mindrec.storage.free_space import zero_free_space
from mindrec.storage.records import ServedList
from mindrec.storage.store import DAY, Store
from tests.storage.helpers import LiveEvent, append, rows_of, table

START = Position({}, {})
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def place(store_url, tmp_path):
    return Address(store_url) if store_url else tmp_path


@pytest.fixture
def store(place):
    with Store(place) as opened:
        yield opened


def clicks(user, *items):
    return [LiveEvent(user, str(item)) for item in items]


def items_in(changes):
    return changes.batch.events.items.tolist()


def erase(store, users, until=None):
    return store.erase(Erasures.of_users(users, until).salted_like(store.erasures()))


def served(list_id, user, at):
    return ServedList(list_id, at, user, "3", "main", 0.9, "/recommend", ["7", "8"], [1])


def test_a_store_that_was_never_written_reads_as_empty_and_appears_later(store, place, tmp_path):
    assert store.changes_since(START).position == START
    assert store.identity() is None
    assert not list(tmp_path.iterdir())
    with Store(place) as other:
        append(other, clicks("ann", 1))
    assert items_in(store.changes_since(START)) == ["1"]


def test_events_and_impressions_come_back_exactly_and_once(store):
    odd = "o'brien; -- \0 \x010 \\ é%s"
    events = [
        LiveEvent(odd, odd, 2**62 + 1, True, odd, "view", 0.1),
        LiveEvent("7", "8", "2024-01-01T00:00:00.000001"),
        LiveEvent("7", "8", 0.1 + 0.2),
        LiveEvent("7", "8"),
    ]
    shown = [LiveEvent(odd, item, 5, True, "list") for item in (odd, "8")]
    (stored,) = append(store, events, shown=shown)
    changes = store.changes_since(START)
    assert rows_of(changes.batch.events) == stored == events
    assert rows_of(changes.batch.impressions) == shown
    assert changes.revision == 5  # the items of one list share a row
    again = store.changes_since(changes.position)
    assert (items_in(again), len(again.batch.impressions)) == ([], 0)
    assert again.position == changes.position


def test_only_an_event_with_its_own_time_is_known_when_it_is_sent_again(store):
    timed = LiveEvent("ann", "1", 5, own_time=True)
    stamped = LiveEvent("ann", "1", 5)
    batches = [[timed, timed, stamped], [timed, stamped], [timed] * 3]
    assert list(map(len, append(store, *batches))) == [3, 1, 1]
    assert list(map(len, append(store, *batches))) == [1, 1, 0]


def test_attributes_keep_their_types_and_the_later_write_wins_cell_by_cell(store, monkeypatch):
    monkeypatch.setattr(stores, "CELLS_PER_COMMIT", 7)
    frames = [
        pd.DataFrame(
            {
                "item_id": [1, 2],
                "stock": [2**62 + 1, 0],
                "price": [0.1 + 0.2, np.nan],
                "size": [1, 2],
                "available": ["yes", "no"],
                "note": ["007", "a\0b"],
                "day": [datetime.date(2024, 1, 1), None],
                "at": pd.to_datetime(["2024-01-01 10:00:00.5", None]).tz_localize("Europe/Paris"),
                "empty": None,
            }
        ),
        pd.DataFrame({"item_id": [2, 3], "Size": [2.5, 3.5], "note": None}),
        pd.DataFrame({"item_id": ["x", "1"], "available": False}),
    ]
    expected = Attributes()
    followed = Attributes()
    position = START
    for frame in frames:
        expected = with_cells(expected, checked_cells([frame], expected.types))
        store.set_cells(checked_cells([frame], store.attribute_types()))
        changes = store.changes_since(position)
        followed = with_cells(followed, changes.batch.cells)
        position = changes.position
    for attributes in (followed, with_cells(Attributes(), store.changes_since(START).batch.cells)):
        rows = attributes.items.codes(expected.items.ids)
        assert {name: attributes.values(name, rows) for name in attributes.columns} == (
            expected.columns
        )


def test_an_id_too_long_to_index_is_refused_on_both(store):
    with pytest.raises(DataError, match="1,000 bytes"):
        store.set_cells(checked_cells([pd.DataFrame({"item_id": ["é" * 501], "stock": 1})], {}))


def test_an_erasure_deletes_every_row_and_admits_only_later_events(store):
    append(store, [LiveEvent("ann", "1", 20), LiveEvent("bob", "2")], shown=clicks("ann", 1))
    before = time.time()
    store.add_lists([served("a", "ann", before), served("b", None, before)])
    erasures, found = erase(store, ["ann", "cy"], until=10)
    assert found == {"ann"}
    assert {place: each.time for place, each in erasures.find(["bob", "ann"]).items()} == {1: 20}

    old, later = (LiveEvent("ann", str(at), at, own_time=True) for at in (20, 21))
    append(store, [old, later, LiveEvent("ann", "3")])
    store.add_lists([served("late", "ann", before), served("new", "ann", time.time())])
    changes = store.changes_since(START)
    assert items_in(changes) == ["2", "21", "3"]
    assert not changes.batch.impressions
    assert list(changes.batch.erasures.find(["ann", "bob", "cy"])) == [0, 2]
    assert store.lists_and_events()[0]["list_id"].tolist() == ["b", "new"]


def test_what_is_written_while_an_erasure_searches_is_erased_too(store, place, monkeypatch):
    append(store, clicks("ann", 1) + clicks("cookie", 2) + clicks("bob", 3))
    search = Store.traces

    def search_while_a_server_writes(*arguments):
        traces = search(*arguments)
        with Store(place) as server:
            login = LiveEvent("ann", "4", visitor="cookie")
            append(server, [login, *clicks("cy", 5), *clicks("bob", 6)], shown=clicks("ann", 7))
            server.add_lists([served(user, user, 1.0) for user in ("ann", "bob", "cookie", "dee")])
        return traces

    monkeypatch.setattr(Store, "traces", search_while_a_server_writes)
    assert erase(store, ["ann", "cy", "dee"])[1] == {"ann", "cy", "dee"}
    changes = store.changes_since(START)
    assert (items_in(changes), len(changes.batch.impressions)) == (["3", "6"], 0)
    assert store.lists_and_events()[0]["list_id"].tolist() == ["bob"]


def test_wiping_leaves_no_copy_of_a_moved_row_and_lets_a_server_write(tmp_path, monkeypatch):
    rng = random.Random(0)
    users = [f"<user {rng.randrange(400)}>" for _ in range(6000)]
    events = [LiveEvent(user, "i" * rng.randrange(1, 200), n, True) for n, user in enumerate(users)]
    with Store(tmp_path) as server, Store(tmp_path) as store:
        append(server, events)
        # Rows move between pages as those empty, and that is what leaves copies behind.
        for first in range(0, 360, 40):
            erase(server, [f"<user {number}>" for number in range(first, first + 40)])
        staying = [each for each in events if int(each.user[6:-1]) >= 360]

        def erased_ids_in_files():
            content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
            return {int(number) for number in re.findall(rb"<user (\d+)>", content)} & {*range(360)}

        with monkeypatch.context() as patch:
            patch.setattr(database, "zero_free_space", lambda *_: None)
            store.wipe_deleted_rows()
        assert erased_ids_in_files()

        def zero_while_a_server_writes(path, pages, page_bytes):
            if isinstance(pages, range):
                server.set_aside({}, None)  # which rewrites every page of events, as it is now
            zero_free_space(path, pages, page_bytes)

        monkeypatch.setattr(database, "zero_free_space", zero_while_a_server_writes)
        store.wipe_deleted_rows()
        assert not erased_ids_in_files()
        server.release()
        assert not erased_ids_in_files()
        assert rows_of(store.changes_since(START).batch.events) == staying
    with closing(sqlite3.connect(tmp_path / STORE)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_wiping_gives_way_to_a_long_read(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.2)
    with Store(tmp_path) as store, Store(tmp_path) as other:
        append(store, clicks("ann", 1))
        with other._reading():
            erase(store, ["ann"])
            with pytest.raises(StoreError, match="busy"):
                store.wipe_deleted_rows()
        store.wipe_deleted_rows()
        assert not any(b"ann" in path.read_bytes() for path in tmp_path.iterdir())


def test_events_that_are_set_aside_wait_for_a_release(store):
    append(store, clicks("ann", 1))
    learned = store.changes_since(START).position
    append(store, clicks("bot", 2) + clicks("ann", 3, 4))
    tried = store.changes_since(learned).position
    append(store, clicks("ann", 5))
    assert store.set_aside(learned.events, tried.events) == 3
    assert store.changes_since(tried).needs_reload

    reloaded = store.changes_since(learned)
    assert (items_in(reloaded), reloaded.needs_reload) == (["5"], False)
    assert store.release(without_users=["bot"], without_items=["4"]) == (1, 2)
    assert items_in(store.changes_since(reloaded.position)) == ["3"]
    assert store.set_aside(learned.events, None) == store.drop_set_aside() == 2
    assert items_in(store.changes_since(START)) == ["1"]


def test_an_event_is_pruned_only_when_it_is_old_and_nobody_needs_it(store, monkeypatch, tmp_path):
    def left_after(days, kept):
        monkeypatch.setattr(time, "time", lambda: start + days * DAY)
        store.prune(kept)
        return items_in(store.changes_since(START))

    start = time.time()
    cursors = []
    for item in range(4):
        append(store, clicks("ann", item))
        cursors.append(store.head())
    assert left_after(6, cursors[3:]) == ["0", "1", "2", "3"]
    assert left_after(8, cursors) == ["1", "2", "3"]
    assert store.changes_since(START).missed
    assert not store.changes_since(Position(cursors[0], {})).missed

    store.note_challenger(tmp_path, "other", cursors[1])
    assert left_after(8.5, cursors[3:]) == ["2", "3"]
    store.add_lists([served("a", "ann", start)])
    assert left_after(34, cursors[3:]) == ["2", "3"]
    assert left_after(36, cursors[3:]) == []
    assert store.counts({})["lists"] == 0


def test_a_reader_of_one_copy_gets_exactly_the_other_copys_new_events(store, tmp_path):
    (tmp_path / "copy").mkdir()
    append(store, clicks("ann", 1))
    with Store(tmp_path / "copy") as copy:
        store.copy_to(copy)
        append(store, clicks("ann", 2, 3, 4))
        append(copy, clicks("ann", 5))
        changes = copy.changes_since(store.changes_since(START).position)
        assert items_in(changes) == ["5"]
        assert items_in(store.changes_since(changes.position)) == []
        with pytest.raises(StoreError, match="other facts"):
            store.copy_to(copy)


def test_events_after_a_restore_from_a_backup_are_not_skipped(tmp_path):
    (tmp_path / "backup").mkdir()
    with Store(tmp_path) as store, Store(tmp_path / "backup") as backup:
        append(store, clicks("ann", 1))
        store.copy_to(backup)
        backup.close()
        append(store, clicks("ann", 2, 3))
        position = store.changes_since(START).position
        for path in tmp_path.glob(f"{STORE}-*"):
            path.unlink()
        (tmp_path / "backup" / STORE).replace(tmp_path / STORE)
        append(store, clicks("ann", 4))
        assert items_in(store.changes_since(position)) == ["4"]
    assert items_in(Store(tmp_path).changes_since(START)) == ["1", "4"]


def write_for_ever(place, name, acknowledgements):
    """Appends numbered pairs of events, and notes each pair that was acknowledged in a file."""
    store = Store(place)
    with acknowledgements.open("ab", buffering=0) as file:
        for number in range(10**9):
            with suppress(StoreError):
                append(store, clicks(name, number), clicks(name, number))
                file.write(f"{name} {number}\n".encode())
            time.sleep(0.002)


def test_killing_writers_and_the_database_loses_and_doubles_nothing(
    place, store_url, request, tmp_path
):
    def start():
        name = str(len(writers))
        writers.append(FORK.Process(target=write_for_ever, args=(place, name, log), daemon=True))
        writers[-1].start()

    def follow(until_acknowledged):
        nonlocal position
        deadline = time.monotonic() + 60
        while True:
            # A connection must not be open during a fork.
            with Store(place) as store:
                changes = store.changes_since(position)
            position = changes.position
            seen.extend(f"{event.user} {event.item}" for event in rows_of(changes.batch.events))
            if log.read_bytes().count(b"\n") >= until_acknowledged:
                return
            assert time.monotonic() < deadline

    rng = random.Random(0)
    with Store(place) as store:  # imports the driver once, for all writers
        store.identity()
    log = tmp_path / "acknowledged"
    log.touch()
    writers = []
    seen = []
    position = START
    try:
        for _ in range(3):
            start()
        for turn in range(5):
            follow(log.read_bytes().count(b"\n") + rng.randrange(5, 20))
            time.sleep(rng.random() / 100)
            rng.choice([each for each in writers if each.is_alive()]).kill()
            start()
            if store_url and turn % 3 == 1:
                request.getfixturevalue("postgres").kill()
                request.getfixturevalue("postgres").start()
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    follow(0)
    assert set(log.read_text().splitlines()) <= set(seen)
    assert set(pd.Series(seen).value_counts()) == {2}


def test_while_the_database_is_away_calls_fail_and_then_work_again(postgres, postgres_url):
    with Store(Address(postgres_url)) as store:
        append(store, clicks("ann", 1))
        postgres.kill()
        for call in (lambda: append(store, clicks("ann", 2)), lambda: store.changes_since(START)):
            with pytest.raises(StoreError, match="can't use the store") as error:
                call()
            assert "s3cret" not in str(error.getrepr(chain=True, style="native"))
        postgres.start()
        append(store, clicks("ann", 3))
        assert items_in(store.changes_since(START)) == ["1", "3"]


def test_a_writer_that_holds_the_lock_delays_no_reader(place, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.05)
    with Store(place) as first, Store(place) as second:
        append(first, clicks("ann", 1))
        with first._writing() as writing:
            stores.append_events(writing, [table(clicks("a", 2))])
            assert items_in(second.changes_since(START)) == ["1"]
            with pytest.raises(StoreError, match="lock"):
                append(second, clicks("ann", 3))
        assert items_in(second.changes_since(START)) == ["1", "2"]


def test_servers_that_start_together_create_one_store(place):
    def start(number):
        with Store(place) as store:
            barrier.wait()
            append(store, clicks("ann", number))

    barrier = threading.Barrier(4)
    threads = [threading.Thread(target=start, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with Store(place) as store:
        assert sorted(items_in(store.changes_since(START))) == ["0", "1", "2", "3"]


def test_a_new_file_that_another_process_is_setting_up_is_waited_for(tmp_path):
    with closing(sqlite3.connect(tmp_path / STORE, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(0.2, other.rollback).start()
        with Store(tmp_path) as store:
            assert append(store, clicks("ann", 1))[0]


def read_as_another_user(folder, pipe):
    if os.geteuid() == 0:  # root can write anywhere
        os.setuid(65534)
    pipe.send(items_in(Store(folder).changes_since(START)))


@pytest.mark.parametrize("copied", ["during a write", "without the index", "at rest"])
def test_a_read_only_copy_opens(tmp_path, copied):
    with tempfile.TemporaryDirectory() as name, Store(tmp_path) as store:
        copy = Path(name)
        append(store, clicks("ann", 1))
        store.changes_since(START)  # imports all that the other user will need
        with closing(sqlite3.connect(tmp_path / STORE)) as writer:
            # A small cache makes the unfinished write reach the disk.
            writer.execute("PRAGMA cache_size = 1")
            writer.execute("UPDATE mindrec_events SET item_id = hex(zeroblob(100000))")
            shutil.copytree(tmp_path, copy, dirs_exist_ok=True)
        store.close()
        if copied != "during a write":
            (copy / f"{STORE}-shm").unlink()
        if copied == "at rest":
            (copy / f"{STORE}-wal").unlink()
            shutil.copy(tmp_path / STORE, copy)
        for path in (*copy.iterdir(), copy):
            path.chmod(0o555)
        ours, theirs = FORK.Pipe()
        reader = FORK.Process(target=read_as_another_user, args=(copy, theirs))
        reader.start()
        reader.join(60)
        assert reader.exitcode == 0
        assert ours.recv() == ["1"]


@pytest.mark.parametrize("is_open", [False, True], ids=["a command", "a server"])
@pytest.mark.parametrize("backs_up", [False, True], ids=["a load", "a backup"])
def test_a_read_only_folder_gives_one_moments_rows_while_its_owner_writes(
    tmp_path, monkeypatch, is_open, backs_up
):
    def write_before_the_events_are_read(_connection, _cursor, statement, *_):
        if statement.startswith("SELECT") and "FROM mindrec_events" in statement and not written:
            written.append(True)
            erase(owner, ["ann"])
            append(owner, clicks("bob", 3))
            if not is_open:
                owner.close()

    written = []
    (tmp_path / "backup").mkdir()
    with Store(tmp_path) as owner, Store(tmp_path / "backup") as backup:
        append(owner, clicks("ann", 1) + clicks("bob", 2))
        if not is_open:
            owner.close()
        monkeypatch.setattr(os, "access", lambda *_: False)
        reader = Store(tmp_path)
        sa.event.listen(
            reader._database._engine, "before_cursor_execute", write_before_the_events_are_read
        )
        if backs_up:
            reader.copy_to(backup)
        changes = (backup if backs_up else reader).changes_since(START)
    assert written
    assert (items_in(changes), len(changes.batch.erasures)) in [(["1", "2"], 0), (["2", "3"], 1)]


def test_every_method_that_reads_starts_again_when_it_is_overtaken():
    readers = [
        method
        for name, method in vars(Store).items()
        if not name.startswith("_") and inspect.isfunction(method)
        if "self._reading()" in inspect.getsource(method)
    ]
    assert readers
    assert [method.__name__ for method in readers if not hasattr(method, "__wrapped__")] == []


def test_the_log_stays_short_and_is_never_emptied_beside_a_write(tmp_path, monkeypatch):
    def try_to_write(_connection, _cursor, statement, *_):
        if "wal_checkpoint" in statement:
            other = sqlite3.connect(tmp_path / STORE, timeout=0)
            with closing(other), pytest.raises(sqlite3.OperationalError, match="locked"):
                other.execute("BEGIN IMMEDIATE")
            checkpoints.append(statement)

    checkpoints = []
    monkeypatch.setattr(database, "LOG_BYTES", 100_000)
    with Store(tmp_path) as store:
        sa.event.listen(store._database._engine, "before_cursor_execute", try_to_write)
        for item in range(30):
            append(store, clicks("ann", item))
        assert 2 < len(checkpoints) < 15
        assert (tmp_path / f"{STORE}-wal").stat().st_size < 150_000
        with store._writing() as writing:
            assert writing.connection.exec_driver_sql("PRAGMA wal_autocheckpoint").scalar() == 0


def test_two_schemas_share_one_session_of_a_pooler_and_leave_nothing_in_it(postgres, pooled):
    import psycopg

    urls = [postgres.new_store() for _ in range(2)]
    with Store(Address(pooled(urls[0]))) as first, Store(Address(pooled(urls[1]))) as second:
        for item in range(8):  # psycopg prepares a statement once it has run five times
            append(first, clicks("ann", item))
            append(second, clicks("bob", "x"))
    for url, expected in zip(urls, ("01234567", "x" * 8), strict=True):
        with Store(Address(url)) as direct:
            assert items_in(direct.changes_since(START)) == list(expected)
    with psycopg.connect(pooled(urls[0]).partition("?")[0]) as other:
        assert other.execute("SHOW lock_timeout").fetchone() == ("0",)


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1", "EUC_JP"])
def test_a_database_of_any_encoding_holds_any_text(postgres, encoding):
    odd = "é¥日本🙂\x01u000041"
    with Store(Address(postgres.new_database(encoding))) as store:
        append(store, clicks(odd, odd) + clicks("bob", "é"))
        assert items_in(store.changes_since(START)) == [odd, "é"]
        assert erase(store, [odd])[1] == {odd}
        with store._reading() as reading:  # as earlier releases wrote it
            assert reading.connection.scalar(sa.text("SELECT item_id FROM mindrec_events")) == "é"


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / STORE).write_text("not a database" * 100)
    with pytest.raises(StoreError, match=f"{STORE} is damaged"):
        Store(tmp_path).changes_since(START)


@pytest.mark.parametrize(
    "url", ["postgres://ann:s3cret@db/shop", "postgresql+psycopg://ann@db/shop?password=s3cret"]
)
def test_an_address_never_shows_its_password(url):
    address = Address(url)
    assert str(address) == repr(address) == "postgresql://ann@db/shop"
    assert b"s3cret" not in pickle.dumps(address)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:x@s3cret@db/shop",
        "postgresql://ann:x@y/s3cret@db/shop",
        "postgresql://ann:s3cret/shop",
        "host=db password=s3cret",
        "mysql://ann:s3cret@db/shop",
    ],
)
def test_a_malformed_address_is_refused_without_its_password(url):
    with pytest.raises(ConfigError, match="URL") as error:
        Address(url)
    assert "s3cret" not in str(error.getrepr(chain=True, style="native"))


def test_arrivals_by_period_and_logouts(store):
    assert store.arrivals(0, 10, 2) == ([0, 0], None)
    assert not store.is_logged_out("a")
    events = Events.of_live(["u"] * 4, ["i"] * 4, [None] * 4, [False] * 4)
    store.import_events(events, "abcd", received=[95, 100, 109, 125])
    assert store.arrivals(100, 10, 3) == ([2, 0, 1], 125)
    store.log_out("expired", time.time() - 1)
    for _ in range(2):
        store.log_out("a", time.time() + 60)
    assert [store.is_logged_out(each) for each in ("a", "b", "expired")] == [True, False, False]
