import json
import multiprocessing
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from mindrec import ModelError, Recommender
from mindrec.storage import folder as folders


def lists(model):
    return model.recommend([1, 2, 3]).to_json()


def test_a_new_process_gives_identical_lists(model, saved, python):
    code = (
        "import sys, mindrec; print(mindrec.Recommender.load(sys.argv[1], device='cpu').recommend([1, 2, 3]).to_json())"
    )
    assert python(code, saved).strip() == lists(model) == lists(model)


def test_damage_to_any_file_is_detected(saved):
    for path in [path for path in saved.iterdir() if path.name != folders.LOCK]:
        whole = path.read_bytes()
        for damaged in (
            whole[:-9],
            b"",
            whole.replace(b"1", b"2", 1).replace(b'version": 2', b'version": 0') + b" " * (b"1" not in whole),
        ):
            path.write_bytes(damaged)
            with pytest.raises(ModelError, match="damaged"):
                Recommender.load(saved)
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


def save_and_die(model, folder, lives):
    """Be killed at the `lives`-th step that touches the disk."""
    left = [lives]

    def counting(function):
        def counted(*arguments, **options):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return counted

    os.fsync, Path.replace, Path.unlink = counting(os.fsync), counting(Path.replace), counting(Path.unlink)
    model.save(folder)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_of_a_save_leaves_the_old_model_or_the_new(model, saved, fit_small, tmp_path):
    new, outcomes = fit_small(), []
    for lives in range(1, 100):
        folder = shutil.copytree(saved, tmp_path / str(lives))
        process = multiprocessing.get_context("fork").Process(
            target=save_and_die, args=(new, folder, lives), daemon=True
        )
        process.start()
        process.join(60)
        outcomes.append([lists(model), lists(new)].index(lists(Recommender.load(folder, device="cpu"))))
        new.save(folder)
        named = {entry["name"] for entry in json.loads((folder / "model.json").read_text())["files"].values()}
        assert {path.name for path in folder.iterdir()} - {folders.LOCK} == named | {"model.json"}
        if process.exitcode != -signal.SIGKILL:
            break
    assert process.exitcode == 0
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(0), outcomes.count(1)) > 2


@pytest.mark.parametrize("room", [0, 500, 20_000])
def test_a_full_disk_leaves_the_old_model_and_no_litter(model, saved, fit_small, room):
    new, before, limits = fit_small(), sorted(saved.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ModelError, match="File too large"):
            new.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(saved.iterdir()) == before
    assert lists(Recommender.load(saved, device="cpu")) == lists(model)


def test_a_load_that_a_save_overtakes_gets_the_new_model(saved, fit_small, monkeypatch):
    new, read = fit_small(), folders._read_verified

    def overtaken(*arguments):
        monkeypatch.setattr(folders, "_read_verified", read)
        new.save(saved)
        return read(*arguments)

    monkeypatch.setattr(folders, "_read_verified", overtaken)
    assert lists(Recommender.load(saved, device="cpu")) == lists(new)
