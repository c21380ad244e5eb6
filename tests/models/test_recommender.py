import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import mindrec
from mindrec import DataError, Recommender
from mindrec.data import queries


def test_interests_split_a_list_by_planted_topic(planted):
    data, test, model = planted
    topic = data.items.set_index("item_id")["topic"]
    agreement, covered = [], []
    for user, rows in model.recommend(range(1, 201), k=30).groupby("user_id"):
        agreement.append(adjusted_rand_score(topic[rows["item_id"]], rows["interest"]))
        own = set(topic[test.history["item_id"][test.history["user_id"] == user]])
        covered.append(len(own & set(topic[rows["item_id"]])) / len(own))
    assert np.mean(agreement) >= 0.8
    assert np.mean(covered) >= 0.85
    assert mindrec.evaluate(model, test)["interest_similarity"].mean() < 0.8


def test_explanations_are_faithful(planted):
    _, test, model = planted
    rng, drops = np.random.default_rng(0), []
    for _, events in list(test.history.groupby("user_id"))[:60]:
        history = events["item_id"].to_numpy()
        explained = model.explain(history=history, k=30)
        older = explained[explained.groupby("rank")["age"].transform("min") >= 3][:3]
        if len(older) == 3:
            removals = older["age"].to_numpy(int), rng.choice(len(history), 3, replace=False), np.arange(3)
            after = [
                model.recommend(history=np.delete(history, -1 - ages), candidates=older["item_id"]) for ages in removals
            ]
            drops.append([older["score"].iloc[0] - rows["score"].item() for rows in after])
    heaviest, random, newest = np.mean(drops, axis=0)
    assert len(drops) > 30
    assert heaviest > 2 * max(random, newest, 0.05)


def test_explain_is_recommend_with_the_interests_clicks(model):
    explained, weights = model.explain([1, 2], clicks=2), model.interests([1, 2])
    assert explained.iloc[::2, :5].reset_index(drop=True).equals(model.recommend([1, 2]))
    np.testing.assert_allclose(weights.groupby(["user_id", "interest"])["weight"].sum(), 1, atol=1e-5)
    row = explained.iloc[-2]
    heaviest = (
        weights[(weights["user_id"] == 2) & (weights["interest"] == row["interest"])].nlargest(1, "weight").iloc[0]
    )
    assert (row["clicked_item_id"], row["age"]) == (heaviest["item_id"], heaviest["age"])
    assert model.explain(history=[])[["clicked_item_id", "weight"]].isna().all(axis=None)


def test_ages_count_back_from_the_newest_click(model):
    weights = model.interests(history=[5, 9, 30])
    assert set(zip(weights["item_id"], weights["age"], strict=True)) == {(5, 2), (9, 1), (30, 0)}


def test_the_newest_clicks_are_the_ones_kept(model):
    history = list(range(1, 61))
    long, newest, oldest = (
        model.recommend(history=part, exclude_seen=False) for part in (history, history[-12:], history[:12])
    )
    assert long.equals(newest)
    assert not long.equals(oldest)


def test_a_history_past_the_limit_is_refused(model, monkeypatch):
    monkeypatch.setattr(queries, "MAX_HISTORY", 3)
    with pytest.raises(DataError, match="may have 3 clicks"):
        model.recommend(history=[1, 2, 3, 4])


def test_only_active_interests_are_searched(fit_small):
    assert set(fit_small(preset="paper").recommend(history=[1, 50], k=200)["interest"]) == {0}


def test_a_profile_given_with_a_history_equals_a_stored_one(model, small):
    history = small.events["item_id"][small.events["user_id"] == 2]
    paid, free = (
        model.recommend(history=history, user_features=pd.DataFrame({"plan": [plan]}))["score"]
        for plan in ("paid", "free")
    )
    assert np.allclose(paid, model.recommend([2])["score"], atol=1e-4)
    assert not np.allclose(paid, free, atol=1e-4)
    with pytest.raises(DataError, match="without the features 'age'"):
        model.recommend([2], user_features=pd.DataFrame({"user_id": [2], "age": [3]}))


def test_similar_items_share_a_topic(planted):
    data, _, model = planted
    topic, similar = data.items.set_index("item_id")["topic"], model.similar_items([1, "41", 81], k=5)
    assert topic[similar["item_id"]].tolist() == topic[similar["query_item_id"]].tolist()
    assert len(similar) == 15
    assert (similar["item_id"] != similar["query_item_id"]).all()


def test_diversity_shares_the_list(model, small):
    topic, users = small.items.set_index("item_id")["topic"], range(1, 60)

    def spread(by, diversity):
        listed = model.recommend(users, k=8, diversity=diversity, diversify_by=by)
        assert len(listed.drop_duplicates(["user_id", "item_id"])) == 8 * len(users)
        assert listed.merge(small.events).empty
        return listed.assign(topic=topic[listed["item_id"]].to_numpy()).groupby("user_id")[by].nunique().mean()

    for by in ("interest", "topic"):
        assert spread(by, 0) < spread(by, 0.5) <= spread(by, 1)
    assert spread("topic", 1) == 8


def test_an_update_learns_new_things_and_keeps_the_old(planted, tmp_path):
    _, test, trained = planted
    trained.save(tmp_path)
    model, rng = Recommender.load(tmp_path), np.random.default_rng(0)
    new = pd.DataFrame(
        [(f"new {user}", f"kite {item}") for user in range(150) for item in rng.permutation(12)[:6]],
        columns=["user_id", "item_id"],
    )
    with pytest.warns(mindrec.MindrecWarning, match="now text"):
        assert model.update(new) is model
    model.save(tmp_path)
    model = Recommender.load(tmp_path)
    assert model.recommend(["new 3"], k=5)["item_id"].str.startswith("kite").all()
    before, after = (mindrec.evaluate(each, test)["ndcg@50"].mean() for each in (trained, model))
    assert after > 0.95 * before


def test_items_with_features_and_no_clicks_reach_the_right_users(saved, small):
    topics = small.items["topic"].unique()
    model = Recommender.load(saved).update(
        item_features=pd.DataFrame({"item_id": 1000 + np.arange(12), "topic": topics})
    )
    one_topic_each = small.items.groupby("topic").head(4).rename(columns={"topic": "user_id"})
    listed = model.recommend(history=one_topic_each, k=1, candidates=range(1000, 1012))
    assert (listed["item_id"] == 1000 + np.arange(12)).sum() >= 9  # chance gives 1


def test_remembered_clicks_count_at_once_and_are_learned_later(saved):
    model = Recommender.load(saved)
    best = model.recommend([1], k=1)["item_id"].item()
    model.remember(pd.DataFrame({"user_id": [1, 1, 500], "item_id": [best, 7000, best]})).save(saved)
    model = Recommender.load(saved)
    assert not {best, 7000} & set(model.recommend([1, 500], k=999, on_unknown="raise")["item_id"])
    assert 7000 in set(model.update().recommend([2], k=999)["item_id"])


def test_a_failed_update_changes_nothing(saved, model):
    copy = Recommender.load(saved, device="cpu")
    with pytest.raises(DataError, match="colour"):
        copy.update(pd.DataFrame({"user_id": [1], "item_id": [2]}), pd.DataFrame({"item_id": [2], "colour": ["red"]}))
    assert copy.recommend([1]).equals(model.recommend([1]))


def test_forgotten_users_leave_the_folder(fit_small, small, tmp_path):
    named = {"user_id": lambda frame: "customer-" + frame["user_id"].astype(str)}
    model = fit_small(small.events.assign(**named), options={"user_features": small.users.assign(**named)})
    model.save(tmp_path)
    others = model.recommend(["customer-1", "customer-8"])
    model.forget(["customer-7"]).save(tmp_path)
    (users,), (histories,) = (list(tmp_path.glob(f"{name}-*")) for name in ("users", "histories"))
    assert "customer-7" not in set(pd.read_parquet(users)["user_id"])
    assert pd.read_parquet(histories)["clicks"].map(len).sum() == (small.events["user_id"] != 7).sum()
    for each in (model, Recommender.load(tmp_path, device="cpu")):
        assert each.recommend(["customer-1", "customer-8"]).equals(others)
        with pytest.raises(DataError, match="customer-7"):
            each.recommend(["customer-7"], on_unknown="raise")
    model.forget(small.users.assign(**named)["user_id"], on_unknown="ignore").save(tmp_path)
    assert len(Recommender.load(tmp_path).recommend(history=[1])) == 10


def test_stored_interests_follow_every_change_to_a_history(saved, small):
    model = Recommender.load(saved)
    new = pd.DataFrame({"user_id": [9, 9, 700], "item_id": [101, 102, 5]})
    model.remember(new).forget([3, 4]).save(saved)
    histories = pd.concat([small.events[["user_id", "item_id"]], new]).query("user_id in (2, 9, 10, 700)")
    for each in (model, Recommender.load(saved)):
        assert each._fitted.stored_interests is not None
        pd.testing.assert_frame_equal(each.recommend([2, 9, 10, 700]), each.recommend(history=histories), atol=1e-4)
