"""Each event of a watched folder is learned once, whatever happens to the files."""

import argparse
import gzip
import shutil
from dataclasses import replace

import pandas as pd
import pytest

import mindrec
from mindrec import Recommender
from mindrec.cli import deploy
from mindrec.storage.facts import describe_store, open_store
from mindrec.storage.store import Store
from mindrec.training import updating
from mindrec.training.faults import Fault, NewEvents
from mindrec.training.stopping import Progress
from mindrec.updates import watching
from mindrec.updates.tasks import run_update
from tests.storage.helpers import LiveEvent, append

BAD_USER = 666


class Shop:
    """A model folder and a watched one, whose update runs when the test says so."""

    def __init__(self, folder, inbox, now):
        self.folder, self.inbox, self.now = folder, inbox, now
        inbox.mkdir()
        parser = argparse.ArgumentParser()
        deploy.add_serve_arguments(parser)
        args = parser.parse_args(f"--model {folder} --watch {inbox} --update-every 1h".split())
        self.updater, watch = deploy._trainer(args, deploy._timetable(args)).tasks["update"].args
        self.watch = replace(watch, quiet_seconds=0)
        self._learned = self._count()

    def text(self, user, rows, timed=True):
        frame = pd.DataFrame({"user_id": user, "item_id": [1 + row % 7 for row in range(rows)]})
        if timed:
            frame["timestamp"] = self.now + frame.index
        return frame.to_csv(index=False)

    def put(self, name, user, rows, timed=True):
        (self.inbox / name).write_text(self.text(user, rows, timed))

    def update(self):
        """Returns the outcome, and how many more events the serving version has learned."""
        outcome = run_update(self.updater, self.watch).outcome
        before, self._learned = self._learned, self._count()
        return outcome, self._learned - before

    def left_out(self):
        with open_store(self.folder) as store:
            return {each.name: each.problem for each in store.watched_files(only_left_out=True)}

    def _count(self):
        return Recommender.load(self.folder).engine.interactions.counts.sum()


@pytest.fixture(autouse=True)
def quick_updates(monkeypatch):
    """What counts here is which events are learned, and not how well."""
    monkeypatch.setattr(updating, "train_on_new_events", lambda *_: Progress(outcome="finished"))
    monkeypatch.setattr("mindrec.models.recommender.reweighted", lambda engine, _: engine.ranking)
    monkeypatch.setattr("mindrec.training.check.MIN_USERS", 10**6)


@pytest.fixture
def shop(saved, small, tmp_path):
    return Shop(saved, tmp_path / "inbox", small.events["timestamp"].max())


@pytest.mark.parametrize("timed", [True, False], ids=["timed", "untimed"])
@pytest.mark.filterwarnings("ignore:the model's times are numbers")
def test_no_file_counts_twice(shop, monkeypatch, timed):
    shop.put("monday.csv", 901, 10, timed)
    shutil.copy(shop.inbox / "monday.csv", shop.inbox / "monday (copy).csv")
    with monkeypatch.context() as crash:  # between the save and the account of the files
        crash.setattr(Store, "note_watched_files", lambda *_: None)
        assert shop.update() == ("learned", 10)
    assert shop.update() == ("unchanged", 0)

    shop.put("monday.csv", 901, 13, timed)
    assert shop.update() == ("learned", 3)
    shop.watch = replace(shop.watch, read=None)  # no file is read again
    assert shop.update() == ("unchanged", 0)


def test_a_file_without_times_that_the_model_was_trained_on_adds_nothing(
    fit_small, small, tmp_path
):
    events = small.events.drop(columns="timestamp")
    fit_small(events, epochs=1).save(tmp_path / "untimed")
    shop = Shop(tmp_path / "untimed", tmp_path / "inbox", 0)
    events[:200].to_csv(shop.inbox / "old.csv", index=False)
    events[:2].to_csv(shop.inbox / "repeats.csv", index=False)
    assert shop.update() == ("learned", 2)


def test_a_file_that_is_still_being_written_waits_and_blocks_no_other(shop, monkeypatch):
    monkeypatch.setattr(watching, "UNFINISHED_LINE_FACTOR", 10**6)
    shop.watch = replace(shop.watch, quiet_seconds=0.01)
    text = shop.text(901, 10)
    packed = gzip.compress(shop.text(902, 20).encode())
    (shop.inbox / "cut.csv").write_text(text[:-6])
    (shop.inbox / "cut.csv.gz").write_bytes(packed[:-9])
    shop.put("upload.csv.part", 903, 40)
    shop.put("whole.csv", 904, 3)
    with pytest.warns(mindrec.MindrecWarning, match="upload.csv.part"):
        assert shop.update() == ("learned", 3)
    assert list(shop.left_out()) == ["cut.csv.gz"]

    (shop.inbox / "cut.csv").write_text(text)
    (shop.inbox / "cut.csv.gz").write_bytes(packed)
    (shop.inbox / "upload.csv.part").rename(shop.inbox / "upload.csv")
    assert shop.update() == ("learned", 70)
    assert shop.left_out() == {}

    # A last line without an end counts after the longer wait.
    monkeypatch.setattr(watching, "UNFINISHED_LINE_FACTOR", 1)
    (shop.inbox / "typed.csv").write_text(shop.text(905, 2).strip())
    assert shop.update() == ("learned", 2)


def test_a_file_that_changes_while_it_is_read_waits(shop):
    def read_while_it_grows(path, reading):
        content = read(path, reading)
        shop.put(path.name, 901, 9)
        return content

    shop.put("growing.csv", 901, 4)
    read = shop.watch.read
    shop.watch = replace(shop.watch, read=read_while_it_grows)
    assert shop.update() == ("unchanged", 0)
    shop.watch = replace(shop.watch, read=read)
    assert shop.update() == ("learned", 9)


def test_bad_files_are_singled_out_and_kept(shop, monkeypatch):
    def faults(events):
        return [Fault("broken")] * (events.count >= 100)

    monkeypatch.setattr(NewEvents, "faults", faults)
    shop.put("a.csv", 901, 3)
    shop.put("refused.csv", BAD_USER, 100)
    shop.put("z.csv", 902, 4)
    (shop.inbox / "notes.csv").write_text("colour\nred\n")
    with open_store(shop.folder, write=True) as store:
        append(store, [LiveEvent("903", "5")])
    assert shop.update() == ("refused", 8)
    assert shop.left_out().keys() == {"notes.csv", "refused.csv"}
    assert "broken" in shop.left_out()["refused.csv"]
    assert describe_store(shop.folder)["set_aside"] == 0
    assert shop.update() == ("unchanged", 0)
    assert len(shop.left_out()) == 2

    shop.put("refused.csv", BAD_USER, 5)
    (shop.inbox / "notes.csv").unlink()
    assert (shop.update(), shop.left_out()) == (("learned", 5), {})


def test_a_rollback_brings_back_only_the_files_that_are_still_there(shop):
    shop.put("good.csv", 901, 3)
    shop.put("wrong.csv", BAD_USER, 5)
    assert shop.update() == ("learned", 8)
    (shop.inbox / "wrong.csv").unlink()
    mindrec.rollback(shop.folder)
    assert shop.update() == ("learned", -5)


def test_a_folder_that_goes_missing_is_reported(shop):
    shop.inbox.rmdir()
    assert shop.update() == ("unchanged", 0)
    assert "is missing" in shop.left_out()["."]
    shop.inbox.mkdir()
    shop.update()
    assert shop.left_out() == {}
