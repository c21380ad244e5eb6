"""A folder keeps its last versions, and any of them can serve."""

import shutil

import pandas as pd
import pytest

import mindrec
from mindrec import ConfigError, ModelError
from mindrec.storage import facts
from mindrec.storage.folder import MANIFEST
from tests.storage.helpers import FIXTURES, attribute, history, lists, load


def night(folder, item, **options):
    """Updates the folder with one click of user 900, a second after its newest event."""
    model = load(folder)
    time = max(model.engine.interactions.newest, 0) + 1
    click = pd.DataFrame({"user_id": [900], "item_id": item, "timestamp": time})
    model.update(click, epochs=1).save(folder, **options)
    return model


def kept(folder):
    listed = mindrec.versions(folder)
    return listed["version"].tolist(), listed.query("serving")["version"].item()


def test_the_last_five_are_kept_and_share_their_unchanged_files(saved, small):
    for item in range(1, 7):
        model = night(saved, item)
    listed = mindrec.versions(saved)
    assert kept(saved) == ([3, 4, 5, 6, 7], 7)
    assert (listed["events"] - len(small.events)).tolist() == [2, 3, 4, 5, 6]
    assert listed["check"].iloc[-1] == model.engine.notes.check["summary"]
    assert [len(list(saved.glob(f"{name}-*"))) for name in ("histories", "items")] == [5, 1]

    night(saved, 7, keep_versions=2)
    night(saved, 8)
    assert kept(saved) == ([8, 9], 9)
    assert len(list(saved.glob("histories-*"))) == 2


def test_only_a_training_makes_a_version(saved):
    model = load(saved)
    model.remember(pd.DataFrame({"user_id": [900], "item_id": 7, "timestamp": 1})).save(saved)
    model.set_items(pd.DataFrame({"item_id": [7], "stock": 0})).forget([5]).save(saved)
    assert kept(saved) == ([1], 1)
    assert mindrec.versions(saved)["check"].tolist() == ["not checked"]


def test_a_rollback_serves_the_old_lists_names_the_period_and_undoes_no_fact(saved, model):
    newest = model.engine.interactions.newest
    bad = night(saved, 1)
    bad.set_items(pd.DataFrame({"item_id": [7], "stock": 3})).save(saved)
    result = mindrec.rollback(saved)
    assert (result.version, result.previous) == (1, 2)
    assert f"after {newest} and up to {newest + 1}" in str(result)
    assert lists(load(saved)) == lists(model)
    assert attribute(load(saved), "stock", 7) == 3
    with pytest.raises(ModelError, match="has changed since"):
        bad.update().save(saved)
    mindrec.rollback(saved, to="2")
    assert history(load(saved), 900) == [1]


def test_the_next_update_builds_on_the_version_that_serves_and_can_return_to_it(saved):
    night(saved, 1)
    mindrec.rollback(saved)
    night(saved, 2)
    assert history(load(saved), 900) == [2]
    assert mindrec.rollback(saved).version == 1
    night(saved, 3, keep_versions=2)
    assert kept(saved) == ([1, 4], 4)


def test_a_rollback_that_cannot_work_changes_nothing(saved, tmp_path):
    with pytest.raises(ModelError, match="no version before 1"):
        mindrec.rollback(saved)
    first = next(saved.glob("histories-*"))
    night(saved, 1)
    manifest = (saved / MANIFEST).read_bytes()
    with pytest.raises(ConfigError, match="no version 9, only 1, 2"):
        mindrec.rollback(saved, to=9)
    first.write_bytes(b"")
    with pytest.raises(ModelError, match="damaged"):
        mindrec.rollback(saved)
    assert (saved / MANIFEST).read_bytes() == manifest
    with pytest.raises(ModelError, match="no model"):
        mindrec.rollback(tmp_path / "nothing")


def test_a_challengers_version_is_not_pruned(saved):
    with facts.open_store(saved, write=True) as store:
        facts.hold_challenger(store, saved, 1)
    night(saved, 1, keep_versions=1)
    night(saved, 2)
    assert kept(saved) == ([1, 3], 3)


@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
@pytest.mark.parametrize("name", ["format-1", "format-2-variants/features"])
def test_a_folder_of_an_older_format_is_version_1(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "model")
    old = load(folder)
    assert (
        mindrec.versions(folder)["events"].item() == old.engine.interactions.histories.event_count
    )
    night(folder, 1)
    assert kept(folder) == ([1, 2], 2)
    mindrec.rollback(folder)
    assert lists(load(folder)) == lists(old)


def test_negative_and_misdated_events_are_saved(fit_small, small, tmp_path):
    events = small.events.assign(event="view")
    events.loc[events.index[0], "event"] = "dislike"
    events.loc[events.index[-1], "timestamp"] *= 1000
    with pytest.warns(mindrec.MindrecWarning):
        model = fit_small(events, epochs=1, options={"negative_events": "dislike"})
    model.save(tmp_path)
    interactions = load(tmp_path).engine.interactions
    assert interactions.negative_kinds == ("dislike",)
    assert (interactions.negatives.event_count, interactions.misdated.event_count) == (1, 1)
