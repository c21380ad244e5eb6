"""Placements in a folder and its store: history, undo, conflicts, and the commands."""

import json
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


def test_of_two_writers_from_one_revision_the_store_takes_the_first(folder, store_url):
    with open_store(folder, store_url, write=True) as store:
        (first,) = set_placements(store, {"home": {"k": 1}}, {"home": 0})
        store.add_placements([first.changed({"k": 2}, 0)])
        other = first.changed({"k": 9}, 0)
        with pytest.raises(PlacementConflictError):
            store.add_placements([Placement("cart", {}, 1, 1), other])
        assert list(store.placements()) == ["home"]
        assert [each.settings for each in store.placement_history("home")] == [{"k": 1}, {"k": 2}]
    assert Recommender.load(folder, store=store_url).placements == {"home": {"k": 2}}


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


def test_the_commands_store_list_and_use_placements(folder, cli, tmp_path):
    given = {"home": {"k": 3, "rules": [{"pin": 51, "rank": 2}]}, "sale": {"where": ["stock>8"]}}
    path = tmp_path / "placements.json"
    path.write_text(json.dumps(given), "utf-16")

    def run(command, *flags):
        status, out, err = cli(command, "--model", folder, *flags)
        assert status == 0, err
        return json.loads(out) if "--json" in flags else out

    for _ in range(2):
        assert "home: at revision 1" in run("placements", "--set", path)
    assert run("placements", "--json") == given
    listed = run("recommend", "--user", 1, "--placement", "home", "--json")["items"]
    assert [item["pinned"] for item in listed] == [False, True, False]
    assert (
        len(run("similar", "--item", 1, "--placement", "home", "-k", 10, "--json")["items"]) == 10
    )
    assert "Drinks no. 51 [51]  (pinned)" in run("explain", "--user", 1, "--placement", "home")
    page = run("page", "--user", 1, "--placements", "home,sale", "--json")["items"]
    assert [item["placement"] for item in page] == ["home"] * 3 + ["sale"] * 10
    by_kind = run("recommend", "--user", 1, "--exclude-seen", "purchase:30d,view", "--json")
    expected = load(folder).recommend([1], exclude_seen={"purchase": "30d", "view": True})
    assert [item["item_id"] for item in by_kind["items"]] == expected["item_id"].tolist()

    for text, message in (
        ('{"home": {"k": 4}, "sale": {"k": 0}}', "sale.k: k must be"),
        ('{"home": {"k": 4, "k": 5}}', "'k' twice"),
        ('{"k": 4}', "by name"),
        ('{"home": {"k": 4},}', "line 1 column"),
    ):
        path.write_text(text)
        status, _, err = cli("placements", "--model", folder, "--set", path)
        assert (status, message in err) == (2, True), err
    run("placements", "--delete", "home", "--based-on", 1)
    run("placements", "--undo", "home")
    assert lengths(folder) == [3, None, 3]
    assert "deleted" in run("placements", "--history", "home")
