import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import mindrec
from mindrec import DataError
from mindrec.models import lookup


def test_interests_split_a_list_by_planted_topic(planted):
    data, test, model = planted
    topic = data.items.set_index("item_id")["topic"]
    agreement = []
    covered = []
    for user, rows in model.recommend(range(1, 201), k=30, when="now").groupby("user_id"):
        agreement.append(adjusted_rand_score(topic[rows["item_id"]], rows["interest"]))
        own = set(topic[test.history["item_id"][test.history["user_id"] == user]])
        covered.append(len(own & set(topic[rows["item_id"]])) / len(own))
    assert np.mean(agreement) >= 0.8
    assert np.mean(covered) >= 0.85


def test_ages_count_back_from_the_newest_click(model):
    weights = model.interests(history=[5, 9, 30])
    assert set(zip(weights["item_id"], weights["age"], strict=True)) == {(5, 2), (9, 1), (30, 0)}


def test_the_newest_clicks_are_the_ones_kept(model):
    history = list(range(1, 61))
    long, newest, oldest = (
        model.recommend(history=part, exclude_seen=False, when="vectors")
        for part in (history, history[-12:], history[:12])
    )
    assert long.equals(newest)
    assert not long.equals(oldest)


def test_a_history_past_the_limit_is_refused(model, monkeypatch):
    monkeypatch.setattr(lookup, "MAX_HISTORY", 3)
    with pytest.raises(DataError, match="may have 3 clicks"):
        model.recommend(history=[1, 2, 3, 4])


def test_only_active_interests_are_searched(fit_small):
    assert set(fit_small(preset="paper").recommend(history=[1, 50], k=200)["interest"]) == {0}


def test_a_profile_given_with_a_history_equals_a_stored_one(model, small):
    history = small.events["item_id"][small.events["user_id"] == 2]
    paid, free = (
        model.recommend(
            history=history, user_features=pd.DataFrame({"plan": [plan]}), when="vectors"
        )["score"]
        for plan in ("paid", "free")
    )
    assert np.allclose(paid, model.recommend([2], when="vectors")["score"], atol=1e-4)
    assert not np.allclose(paid, free, atol=1e-4)
    with pytest.raises(DataError, match="without the features 'age'"):
        model.recommend([2], user_features=pd.DataFrame({"user_id": [2], "age": [3]}))


def test_similar_items_share_a_topic(planted):
    data, _, model = planted
    topic = data.items.set_index("item_id")["topic"]
    similar = model.similar_items([1, "41", 81], k=5)
    assert topic[similar["item_id"]].tolist() == topic[similar["query_item_id"]].tolist()
    assert len(similar) == 15
    assert (similar["item_id"] != similar["query_item_id"]).all()


def test_diversity_shares_the_list(model, small):
    topic = small.items.set_index("item_id")["topic"]
    users = range(1, 60)

    def spread(by, diversity):
        listed = model.recommend(users, k=8, diversity=diversity, diversify_by=by)
        assert len(listed.drop_duplicates(["user_id", "item_id"])) == 8 * len(users)
        assert listed.merge(small.events).empty
        return (
            listed.assign(topic=topic[listed["item_id"]].to_numpy())
            .groupby("user_id")[by]
            .nunique()
            .mean()
        )

    for by in ("interest", "topic"):
        none, half, full = (spread(by, diversity) for diversity in (0, 0.5, 1))
        assert none < half
        assert half <= full
    assert spread("topic", 1) == 8


def test_later_is_the_default_only_for_known_users_without_a_context(grocer_model, grocer):
    def ask(when=None, **who):
        return grocer_model.recommend(**who, when=when)

    assert ask(users=[1]).equals(ask("later", users=[1]))
    assert not ask(users=[1]).equals(ask("now", users=[1]))
    assert ask(users=[1], context=[5]).equals(ask("now", users=[1], context=[5]))
    assert ask(history=grocer.events[:9]).equals(ask("now", history=grocer.events[:9]))


def test_later_needs_a_model_with_times(fit_small, small):
    with pytest.raises(mindrec.ConfigError, match="with times"):
        fit_small(small.events.drop(columns="timestamp")).recommend([1], when="later")


@pytest.mark.parametrize("question", ["recommend", "explain", "shelves", "interests"])
def test_a_context_counts_as_the_newest_clicks_and_is_not_kept(model, small, question):
    ask = getattr(model, question)
    before = ask([2])
    cart = pd.DataFrame({"user_id": [2, 2, 3], "item_id": [200, 201, 5]})
    newest = small.events["timestamp"].max()
    just_made = cart[:2].assign(timestamp=[newest + 1, newest + 2])
    expected = ask(history=pd.concat([small.events.query("user_id == 2"), just_made]))
    for context in ([200, 201], cart):
        pd.testing.assert_frame_equal(
            ask([2], context=context).iloc[:, 1:], expected.iloc[:, 1:], atol=1e-4
        )
    assert ask([2]).equals(before)


@pytest.mark.parametrize("when", ["now", "later"])
@pytest.mark.parametrize("question", ["recommend", "shelves"])
def test_the_order_of_a_basket_changes_no_answer_even_at_the_windows_edge(
    grocer_model, when, question
):
    days = np.repeat([0, 1, 2], [3, 9, 7])
    assert 7 < grocer_model.config.window < 7 + 9
    history = pd.DataFrame(
        {"user_id": 1, "item_id": np.arange(19) * 6 + 1, "event": ["view", "purchase"] * 9 + [None]}
    )
    history["timestamp"] = pd.Timestamp("2024-04-01") + pd.to_timedelta(days, "D")
    first, *others = (
        getattr(grocer_model, question)(
            history=history.sample(frac=1, random_state=seed), when=when
        )
        for seed in range(4)
    )
    for other in others:
        pd.testing.assert_frame_equal(other, first, atol=1e-5)


def test_vectors_reproduce_the_scores_for_vectors(model):
    items = model.item_vectors().set_index("item_id")["vector"]
    listed = model.recommend([5], when="vectors")
    products = np.stack(model.user_vectors([5])["vector"]) @ np.stack(items[listed["item_id"]]).T
    np.testing.assert_allclose(products.max(axis=0), listed["score"], atol=1e-4)
    assert products.argmax(axis=0).tolist() == listed["interest"].tolist()


def test_vectors_are_for_everyone_or_for_the_known_among_those_asked(model, small):
    assert sorted(model.item_vectors()["item_id"]) == small.items["item_id"].tolist()
    assert (
        model.user_vectors().groupby("user_id").size().between(1, model.config.interests).sum()
        == 120
    )
    assert model.item_vectors([9, "nothing", 4], on_unknown="ignore")["item_id"].tolist() == [9, 4]
    assert model.user_vectors(["nobody"], on_unknown="ignore").empty


def test_writing_to_a_vector_leaves_the_model_alone(model):
    model.item_vectors()["vector"][0][:] = 0
    assert model.item_vectors()["vector"][0].any()


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.recommend(["nobody"]),
        lambda model: model.recommend([1], candidates=[1, "nothing"]),
        lambda model: model.explain(history=[1, "nothing"]),
        lambda model: model.shelves(
            [1], context=pd.DataFrame({"user_id": [1], "item_id": ["nothing"]})
        ),
        lambda model: model.score(pd.DataFrame({"user_id": [1], "item_id": ["nothing"]})),
        lambda model: model.similar_items(["nothing"]),
        lambda model: model.forget(["nobody"]),
        lambda model: model.remember(pd.DataFrame({"user_id": [1], "item_id": [1]})),
    ],
)
def test_a_warning_points_at_the_callers_line(own_grocer, call):
    with pytest.warns(mindrec.MindrecWarning) as caught:
        call(own_grocer)
    assert [(each.filename, each.lineno) for each in caught] == [
        (__file__, call.__code__.co_firstlineno)
    ]
