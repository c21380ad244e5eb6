"""The frames and the JSON of a release keep their columns and keys."""

import json

import pandas as pd
import pytest

import mindrec


def test_frames_keep_their_columns(model, small, small_csv):
    listed = ["user_id", "item_id", "score", "rank", "interest"]
    assert list(model.recommend([1])) == listed
    assert list(model.explain([1])) == [*listed, "clicked_item_id", "age", "weight"]
    assert list(model.interests([1])) == ["user_id", "interest", "item_id", "age", "weight"]
    assert list(model.similar_items([1])) == ["query_item_id", "item_id", "score", "rank"]
    assert list(model.learning_curve) == ["epoch", "loss", "valid_ndcg", "seconds"]
    assert list(mindrec.read_interactions(small.events)) == ["user_id", "item_id", "timestamp"]
    train, test = mindrec.split(small.events)
    scores = mindrec.evaluate(mindrec.Popular().fit(train), test, k=5)
    assert list(scores) == ["recall@5", "hit_rate@5", "ndcg@5", "mrr@5"]
    assert list(mindrec.summarize(scores)) == ["mean", "low", "high"]


def test_a_fitted_config_trains_another_model(model, small):
    again = mindrec.Recommender(model.config, device="cpu").fit(small.events[:300])
    assert again.config == model.config


@pytest.mark.parametrize(
    "times", [[5, 6], [0.5, 1.5], pd.to_datetime(["2024-03-01", "2024-03-02"]), None]
)
@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
def test_new_events_may_have_any_kind_of_time(saved, times):
    events = pd.DataFrame(
        {"user_id": 900, "item_id": [7, 8]} | ({} if times is None else {"timestamp": times})
    )
    weights = mindrec.Recommender.load(saved).remember(events).interests([900])
    assert set(zip(weights["item_id"], weights["age"], strict=True)) == {(7, 1), (8, 0)}


def test_the_commands_json_keeps_its_keys(cli, small_csv, tmp_path):
    model = ("--model", tmp_path / "model")
    trained = json.loads(
        cli("train", "--data", small_csv, "--epochs", 1, "--dim", 8, "--out", model[1], "--json")[1]
    )
    scored = json.loads(cli("evaluate", *model, "--data", small_csv, "--json")[1])
    assert {"config", "training", "model"} <= set(trained)
    assert {"epochs", "seconds"} <= set(trained["training"])
    assert mindrec.Config(**trained["config"]).dim == 8
    metrics = {
        f"{name}@{k}"
        for name in ("hit_rate", "recall", "ndcg", "mrr", "coverage")
        for k in (10, 50)
    }
    counts = {
        "users",
        "targets",
        "users_without_history",
        "users_with_only_repeats",
        "repeat_targets",
    }
    for result in (trained, scored):
        assert {"users", "items", "events", "files", "columns", "left_out"} <= set(result["data"])
        assert {"interest_similarity", "interests_in_use@10"} <= set(result["diagnostics"])
        assert counts | {"new_item_targets", "trained_targets"} <= set(result["evaluation"])
        for name in ("mind", "item_knn", "popular"):
            assert set(result["metrics"][name]) == metrics
            assert len(result["intervals"][name]["recall@50"]) == 2
    listed = ["user_id", "item_id", "score", "rank", "interest"]
    for command, keys in {
        "recommend": listed,
        "explain": [*listed, "clicked_item_id", "age", "weight"],
    }.items():
        assert list(json.loads(cli(command, *model, "--user", 1, "--json")[1])["items"][0]) == keys
