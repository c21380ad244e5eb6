"""A folder holds a whole model at every moment, and nobody else's files are touched."""

import json
import resource
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import mindrec
from mindrec import ConfigError, MindrecWarning, ModelError, Recommender
from mindrec.storage import folder as folders
from mindrec.storage import versions
from tests.storage.helpers import history, killed_while, lists, load

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps attributes of")


def is_manifest_copy(path):
    return path.name.startswith("manifest-")


def test_a_new_process_gives_identical_lists(model, saved, python):
    code = """
import sys, mindrec
print(mindrec.Recommender.load(sys.argv[1], device="cpu").recommend([1, 2, 3]).to_json())
"""
    assert python(code, saved).strip() == lists(model)


def test_the_same_question_gets_the_same_answer(model):
    assert lists(model) == lists(model)


def test_damage_to_any_file_is_detected(saved):
    for path in [
        path for path in saved.iterdir() if path.name != folders.LOCK and not is_manifest_copy(path)
    ]:
        whole = path.read_bytes()
        for damaged in (whole[:-9], b"", whole[:-12] + bytes([whole[-12] ^ 1]) + whole[-11:]):
            path.write_bytes(damaged)
            with pytest.raises(ModelError, match="damaged"):
                Recommender.load(saved)
        if path.name != folders.MANIFEST:
            path.unlink()
            with pytest.raises(ModelError, match=path.name):
                Recommender.load(saved)
        path.write_bytes(whole)


def test_a_newer_format_is_neither_read_nor_overwritten(model, saved):
    manifest = saved / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    for action in (Recommender.load, model.save):
        with pytest.raises(ModelError, match="upgrade mindrec"):
            action(saved)


@pytest.mark.parametrize("name", ["notes.txt", "model.json"])
def test_other_peoples_folders_are_left_alone(model, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ModelError, match="not a model folder"):
        model.save(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.parametrize("url", ["madeup://a:secret@127.0.0.1/m", Path("madeup://127.0.0.1/m")])
def test_a_url_is_refused_at_once(model, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for action in (model.save, Recommender.load, mindrec.versions, mindrec.rollback):
        with pytest.raises(ConfigError, match="a model folder is local") as error:
            action(url)
        assert "secret" not in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_of_a_save_leaves_the_old_model_or_the_new(
    model, saved, grocer_model, tmp_path
):
    new = grocer_model
    save = partial(new.save, on_worse="ignore")  # it has another catalogue
    outcomes = []
    # Each file takes four steps, so every third step meets each kind of step.
    for step in range(1, 100, 3):
        folder = shutil.copytree(saved, tmp_path / str(step))
        was_killed = killed_while(partial(save, folder, keep_versions=1), step)
        outcomes.append([lists(model), lists(new)].index(lists(load(folder))))
        save(folder)
        named = {entry["name"] for entry in versions.contents_of(folder).entries()}
        expected = {*named, folders.LOCK, folders.MANIFEST, folders.STORE}
        others = [path for path in folder.iterdir() if path.name not in expected]
        assert list(map(is_manifest_copy, others)) == [True]
        if not was_killed:
            break
    assert not was_killed
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) > 2


@pytest.mark.parametrize("room", [0, 500, 20_000])
def test_a_full_disk_leaves_the_old_model_and_no_litter(model, saved, grocer_model, room):
    before = sorted(saved.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ModelError, match="File too large"):
            grocer_model.save(saved, on_worse="ignore")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(saved.iterdir()) == before
    assert lists(Recommender.load(saved, device="cpu")) == lists(model)


def test_a_load_that_a_save_overtakes_gets_the_new_model(saved, grocer_model, monkeypatch):
    read_file = versions.read_file

    def overtaken(*arguments):
        monkeypatch.setattr(versions, "read_file", read_file)
        grocer_model.save(saved, keep_versions=1, on_worse="ignore")
        return read_file(*arguments)

    monkeypatch.setattr(versions, "read_file", overtaken)
    assert lists(load(saved)) == lists(grocer_model)


def with_click(model, user):
    return model.remember(pd.DataFrame({"user_id": [user], "item_id": 7, "timestamp": 1}))


def test_a_save_does_not_undo_anothers_change_unless_told_to(saved, monkeypatch):
    stale = load(saved)
    with_click(load(saved), 900).save(saved)
    monkeypatch.chdir(saved.parent)
    for spelled in (saved, saved.name):
        with pytest.raises(ModelError, match=r"has changed since.*overwrite=True"):
            stale.save(spelled)
    assert history(load(saved), 900) == [7]
    stale.save(saved, overwrite=True)
    assert history(load(saved), 900) == []


def test_a_models_own_saves_are_no_conflict(saved, tmp_path):
    model = load(saved)
    for user, folder in enumerate((saved, tmp_path / "backup", saved), 900):
        with_click(model, user).save(folder)
    assert history(load(saved), 902) == [7]


def test_a_backup_elsewhere_does_not_lift_the_guard(saved, tmp_path):
    stale = load(saved)
    stale.save(tmp_path / "backup")
    with_click(load(saved), 900).save(saved)
    with pytest.raises(ModelError, match="has changed since"):
        stale.save(saved)


def test_a_save_repairs_damage(model, saved):
    loaded = load(saved)
    next(saved.glob("weights-*")).write_bytes(b"")
    loaded.save(saved)
    assert lists(load(saved)) == lists(model)
    (saved / folders.MANIFEST).write_text("{")
    before = sorted(saved.iterdir())
    with pytest.raises(ModelError, match=r"delete it, and the folder's copy.*drop its versions"):
        model.save(saved)
    assert sorted(saved.iterdir()) == before
    with pytest.warns(MindrecWarning, match="damaged"):
        model.save(saved, overwrite=True)
    assert lists(load(saved)) == lists(model)


@pytest.mark.filterwarnings("error")
def test_a_folder_without_its_manifest_opens_and_a_save_repairs_it(model, saved):
    (saved / folders.MANIFEST).unlink()
    with pytest.warns(MindrecWarning, match="is lost"):
        recovered = Recommender.load(saved, device="cpu")
    assert lists(recovered) == lists(model)
    recovered.save(saved)
    assert lists(Recommender.load(saved, device="cpu")) == lists(model)


def test_another_model_is_not_saved_over_a_folder_without_its_manifest(grocer_model, saved):
    (saved / folders.MANIFEST).unlink()
    before = sorted(saved.iterdir())
    with pytest.raises(ModelError, match="is lost"):
        grocer_model.save(saved, on_worse="ignore")
    assert sorted(saved.iterdir()) == before
    grocer_model.save(saved, overwrite=True, on_worse="ignore")
    assert lists(Recommender.load(saved, device="cpu")) == lists(grocer_model)
