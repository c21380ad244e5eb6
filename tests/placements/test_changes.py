"""Placements in a folder and its store: history, undo, conflicts, and the commands."""

import shutil
from pathlib import Path

import pytest

import mindrec
from mindrec import ConfigError, MindrecWarning, PlacementConflictError, Recommender
from mindrec.data.placements import Placement
from mindrec.storage.facts import open_store
from mindrec.storage.placements import set_placements
from tests.storage.helpers import load

FIXTURES = Path(__file__).parents[1] / "fixtures"


def lengths(folder):
    history = mindrec.placement_history(folder, "home")
    assert history["revision"].tolist() == list(range(1, len(history) + 1))
    assert history["time"].is_monotonic_increasing
    return [settings and settings["k"] for settings in history["settings"]]


def test_every_change_is_kept_and_undo_walks_back(folder):
    model = load(folder)
    for k in (1, 2, 3):
        model.set_placement("home", {"k": k})
    model.save(folder)
    model.save(folder)
    assert len(mindrec.versions(folder)) == 1
    for _ in range(3):
        mindrec.undo_placement(folder, "home")
    assert lengths(folder) == [1, 2, 3, 2, 1, None]
    with pytest.raises(ConfigError, match="no change left to undo"):
        mindrec.undo_placement(folder, "home")
    with pytest.raises(PlacementConflictError, match="is at revision 6"):
        mindrec.undo_placement(folder, "home", to=3, based_on=5)
    assert mindrec.undo_placement(folder, "home", to=3, based_on=6) == 7
    assert load(folder).placements == {"home": {"k": 3}}


def test_of_two_writers_from_one_revision_the_store_takes_the_first(folder):
    with open_store(folder, write=True) as store:
        (first,) = set_placements(store, {"home": {"k": 1}}, {"home": 0})
        store.add_placements([first.changed({"k": 2}, 0)])
        other = first.changed({"k": 9}, 0)
        with pytest.raises(PlacementConflictError):
            store.add_placements([Placement("cart", {}, 1, 1), other])
        assert list(store.placements()) == ["home"]
    assert lengths(folder) == [1, 2]


def test_a_save_does_not_undo_a_later_change_in_the_store(folder):
    model = load(folder).set_placement("home", {"k": 1})
    load(folder).set_placement("home", {"k": 2}).save(folder)
    with pytest.warns(MindrecWarning, match="'home' has been changed in the store"):
        model.save(folder)
    assert lengths(folder) == [2]


def test_a_folder_without_its_store_has_the_placements_of_its_last_save(folder, tmp_path):
    load(folder).set_placement("home", {"k": 1}).set_placement("home", {"k": 2}).save(folder)
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("store.*"))
    assert load(copy).placements == {"home": {"k": 2}}
    load(copy).set_placement("home", {"k": 3}).save(copy)
    assert mindrec.placement_history(copy, "home")["revision"].tolist() == [2, 3]
    load(copy).save(tmp_path / "elsewhere")
    assert load(tmp_path / "elsewhere").placements == {"home": {"k": 3}}


def test_a_store_of_format_3_gains_placements(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-3-shop/model", tmp_path / "model")
    Recommender.load(folder).set_placement("home", {"k": 2}).save(folder)
    assert lengths(folder) == [2]
