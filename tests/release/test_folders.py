"""What a release stored opens, whole, in every later one. Never regenerate these folders."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mindrec
from mindrec import MindrecWarning, Recommender
from tests.release.record import (
    HISTORY,
    USERS,
    catalogue_lists,
    kept_lists,
    shop_lists,
    visitor_lists,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = sorted(path.parent for path in FIXTURES.glob("format-*-variants/*/model.json"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def folder(request):
    return request.param


def assert_the_recorded_lists(model, folder):
    expected = pd.read_csv(folder.parent / "lists.csv").query("model == @folder.name")
    listed = pd.concat([model.recommend(USERS, k=5), model.recommend(history=HISTORY, k=5)])
    assert listed["item_id"].tolist() == expected["item_id"].tolist()
    assert listed["interest"].tolist() == expected["interest"].tolist()
    np.testing.assert_allclose(listed["score"], expected["score"], atol=1e-3)


def test_the_folders_are_found():
    assert len(FOLDERS) >= 18


def test_it_lists_the_same_items_before_and_after_a_save(folder, tmp_path):
    model = Recommender.load(folder, device="cpu")
    assert_the_recorded_lists(model, folder)
    model.save(tmp_path)
    again = Recommender.load(tmp_path, device="cpu")
    assert_the_recorded_lists(again, folder)
    assert again.config == model.config
    assert not again.config.warm_start
    assert again.learning_curve.equals(model.learning_curve)


def test_it_explains(folder):
    explained = Recommender.load(folder).explain(history=HISTORY, k=2, clicks=3)
    assert sorted(explained["clicked_item_id"]) == sorted(HISTORY * 2)


def test_it_learns_timed_events_and_those_that_were_waiting(folder, tmp_path):
    events = pd.DataFrame(
        {"user_id": 1, "item_id": [998, 997], "timestamp": [1_800_000_001, 1_800_000_000]}
    )
    Recommender.load(folder).update(events, epochs=1).save(tmp_path)
    model = Recommender.load(tmp_path)
    assert {997, 998, 999} <= set(model.recommend([3], k=999)["item_id"])
    ages = model.interests([1]).drop_duplicates("age").set_index("age")["item_id"]
    assert ages[[0, 1]].tolist() == [998, 997]


def test_profiles_and_stored_interests_of_format_1(tmp_path):
    model = Recommender.load(FIXTURES / "format-1")
    expected = pd.read_csv(FIXTURES / "format-1.csv", dtype={"item_id": str})
    # Given the profiles again, the network computes what is otherwise read from the folder.
    for profiles in (None, pd.DataFrame({"user_id": [1, 2, 3], "plan": ["free", "paid", "free"]})):
        listed = model.recommend([1, 2, 3], k=5, user_features=profiles)
        assert listed["item_id"].tolist() == expected["item_id"].tolist()
        np.testing.assert_allclose(listed["score"], expected["score"], atol=1e-3)
    model.update().save(tmp_path)
    assert "later" in set(Recommender.load(tmp_path).recommend([2], k=999)["item_id"])


def test_the_ranking_attributes_and_live_event_of_format_2():
    listed = shop_lists(Recommender.load(FIXTURES / "format-2-shop/model", device="cpu"))
    expected = pd.read_csv(FIXTURES / "format-2-shop/lists.csv")
    pd.testing.assert_frame_equal(
        listed.reset_index(drop=True), expected, check_dtype=False, atol=1e-3
    )


def test_format_2_remembers_how_its_log_was_read(cli, tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2-shop/model", tmp_path / "model")
    rows = [
        "user_id,item_id,timestamp,event,quantity",
        "1,998,2024-02-14,view,1",
        "1,999,2024-02-14,view,0",
    ]
    (tmp_path / "day.csv").write_text("\n".join(rows) + "\n")
    assert cli("update", "--model", folder, "--data", tmp_path / "day.csv")[0] == 0
    model = Recommender.load(folder)
    assert {998, 999} & set(model.item_vectors()["item_id"]) == {998}
    assert model.interests([77])["item_id"].unique().tolist() == [17]


def test_the_versions_and_facts_of_format_3(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-3-shop/model", tmp_path / "model")
    expected = pd.read_csv(FIXTURES / "format-3-shop/lists.csv")
    pd.testing.assert_frame_equal(kept_lists(folder), expected, check_dtype=False, atol=1e-3)
    assert set(expected["version"]) == {1, 2}

    model = Recommender.load(folder)
    assert 9001 in set(model.recommend([1], k=999, when="live", where="stock>2")["item_id"])
    assert 19 not in set(model.recommend(history=[], k=999)["item_id"])
    old_event = {"user_id": [5], "item_id": [1], "timestamp": pd.Timestamp("2024-01-01")}
    with pytest.warns(MindrecWarning):
        model.update(pd.DataFrame(old_event)).save(folder)
    assert Recommender.load(folder).user_vectors([5], on_unknown="ignore").empty


def test_a_version_of_format_2_lists_the_same_after_a_newer_one_is_saved_beside_it(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-2-shop" / "model", tmp_path / "model")
    before = shop_lists(Recommender.load(folder, device="cpu"))
    Recommender.load(folder, device="cpu").update(epochs=1, on_worse="ignore").save(folder)
    pd.testing.assert_frame_equal(shop_lists(Recommender.load(folder, version=1)), before)


def test_the_visitors_and_links_of_format_4(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-4-visitors/model", tmp_path / "model")
    expected = pd.read_csv(FIXTURES / "format-4-visitors/lists.csv")
    pd.testing.assert_frame_equal(visitor_lists(folder), expected, check_dtype=False, atol=1e-3)

    model = Recommender.load(folder)
    assert set(model.interests(["ann"])["item_id"]) == {17, 18}
    assert set(model.interests(visitors=["shared"])["item_id"]) == {40}
    assert len(model.engine.ranking.departed.items)
    assert list(model.placements) == ["home"]
    mindrec.undo_placement(folder, "home")
    assert Recommender.load(folder).placements == {"home": {"k": 2}}
    first = mindrec.demo_data(users=80, items_per_topic=8).events.query("user_id == 5")
    first = first.nsmallest(1, "timestamp").drop(columns="user_id").assign(visitor_id="c-5")
    with pytest.warns(MindrecWarning, match="linked to forgotten users"):
        model.remember(first)


def test_the_launches_and_learned_columns_of_format_4(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-4-catalogue/model", tmp_path / "model")
    expected = pd.read_csv(FIXTURES / "format-4-catalogue/lists.csv")
    pd.testing.assert_frame_equal(catalogue_lists(folder), expected, check_dtype=False, atol=1e-3)

    model = Recommender.load(folder).update()
    assert "size=large" in model.engine.trained.item_features.tokens
    assert {9001, 9002} <= set(model.recommend([1], k=999, when="later")["item_id"])
