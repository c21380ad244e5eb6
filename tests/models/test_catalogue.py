"""One catalogue: what `set_items` says places new items at once, and the next update learns it."""

import copy
import time

import numpy as np
import pandas as pd
import pytest
import torch

from mindrec import Recommender
from mindrec.data import arrivals
from mindrec.data.arrivals import Arrivals
from mindrec.ranking.news import NEWS_DAYS, News
from mindrec.storage import facts
from mindrec.updates.retraining import refitted

USERS = range(1, 101)


@pytest.fixture(scope="module")
def trained(fit_small):
    return fit_small(dim=16, epochs=8, batch_size=256)


@pytest.fixture
def shop(trained):
    return copy.copy(trained)


@pytest.fixture
def launch(small):
    """A new item of each topic."""
    topics = small.items["topic"].unique()
    return pd.DataFrame({"item_id": 1000 + np.arange(len(topics)), "topic": topics})


def old_items(small, count):
    return small.items.sample(count, replace=True, random_state=0).assign(
        item_id=10_000 + np.arange(count)
    )


def share_of(items, lists):
    return lists["item_id"].isin(items["item_id"]).mean()


def launched(model):
    catalogue = model.engine.live_catalogue
    days = catalogue.news.days(np.arange(len(catalogue.items)), 0)
    return {item: day for item, day in zip(catalogue.items.ids, days, strict=True) if day >= 0}


def test_a_new_item_is_listed_at_once_for_those_who_like_its_kind(shop, small, launch):
    lists = shop.set_items(launch).recommend(USERS, k=20, when="live", attributes="topic")
    assert 0.01 < share_of(launch, lists) < 0.2
    liked = small.events.merge(small.items)[["user_id", "topic"]].drop_duplicates()
    new = lists[lists["item_id"] >= 1000]
    assert len(new.merge(liked)) > 0.9 * len(new)
    for when in ("live", "later"):
        assert share_of(launch, shop.update().recommend(USERS, k=20, when=when)) > 0.01


@pytest.mark.parametrize("weight", [-1.0, 1.0])
def test_a_head_start_never_lowers_an_items_trend(shop, launch, monkeypatch, weight):
    weights = shop.engine.ranking.weights
    personal = {"trend.6": weight, "trend.unclicked": -0.1}
    monkeypatch.setitem(weights, "live", weights["live"]._replace(personal=personal))
    pairs = launch[["item_id"]].assign(user_id=1)
    trends = shop.set_items(launch).score(pairs, when="live")["trend"]
    assert trends.min() > 0 if weight > 0 else trends.tolist() == pytest.approx([-0.1] * len(pairs))


def test_a_new_items_own_page_shows_its_kind(shop, launch):
    shop.set_items(launch)
    pages = shop.recommend(history=launch.assign(user_id=launch["topic"]), k=5, attributes="topic")
    assert (pages["user_id"] == pages["topic"]).mean() > 0.8
    similar = shop.similar_items(launch["item_id"], k=5, attributes="topic")
    assert (similar["topic"] == launch["topic"].to_numpy().repeat(5)).mean() > 0.8


def test_a_corrected_new_item_moves_and_a_change_of_stock_embeds_nothing(shop, launch):
    before = shop.set_items(launch).engine.live_catalogue.vectors
    shop.set_items(pd.DataFrame({"item_id": [1, 1000], "stock": 3}))
    assert shop.engine.live_catalogue.vectors is before
    after = shop.set_items(launch[1:2].assign(item_id=1000)).engine.live_catalogue.vectors
    assert torch.allclose(after, before[[1, *range(1, len(launch))]])


def test_an_item_is_as_new_after_a_restart_an_update_and_a_rollback(shop, launch, tmp_path):
    shop.set_items(launch[:4]).set_items(launch[:6]).save(tmp_path)
    assert launched(Recommender.load(tmp_path)) == launched(shop)
    facts.set_items(tmp_path, [launch[:8]])
    expected = launched(Recommender.load(tmp_path))
    assert len(expected) == 8
    assert len(set(expected.values())) == 3
    facts.set_items(tmp_path, [launch[:8]])  # as a feed that is sent whole each hour
    assert launched(Recommender.load(tmp_path)) == expected
    Recommender.load(tmp_path).update().save(tmp_path)
    for version in (1, 2):
        assert launched(Recommender.load(tmp_path, version=version)) == expected
    Recommender.load(tmp_path).save(tmp_path / "copy")
    assert launched(Recommender.load(tmp_path / "copy")) == expected


def test_a_head_start_fades_by_the_logs_clock(shop):
    clock = shop.engine.interactions.clock
    now = time.time()
    news = News(np.array([np.nan, now]), np.array([[0]]), 100, clock)
    fresh, fading, old = (
        news.head_starts(np.array([0, 1]), clock.ticks(int(now + share * NEWS_DAYS * 86_400)))
        for share in (-1, 0.5, 2)
    )
    assert fresh.places.tolist() == [1]
    np.testing.assert_allclose([fresh.shares, fading.shares], [[1], [0.5]], atol=1e-3)
    assert old is None


@pytest.mark.parametrize("part", [1, 70, 6000])
def test_an_upload_is_no_news_in_however_many_parts(part):
    upload = np.arange(6000) // part * 0.1
    times = np.concatenate([np.full(1000, np.nan), upload, np.full(20, 86_400)])
    judged = Arrivals.of(times, np.ones(1000), 1000)
    assert np.flatnonzero(judged.times > -1).tolist() == list(range(7000, 7020))
    assert np.flatnonzero(judged.is_dormant).tolist() == list(range(1000, 7000))


def test_a_large_upload_changes_no_list_and_can_still_be_asked_for(
    shop, small, launch, monkeypatch
):
    monkeypatch.setattr(arrivals, "LAUNCH_BOUNDS", (100, 500))
    upload = old_items(small, 1000).assign(shelf="archive")
    plain = copy.copy(shop).set_items(launch)
    shop.set_items(upload).set_items(launch)
    for ask in (
        lambda model: model.recommend([*USERS, -1], when="live", on_unknown="ignore"),
        lambda model: model.similar_items([1, 1000]),
    ):
        assert ask(shop)["item_id"].tolist() == ask(plain)["item_id"].tolist()
    assert share_of(upload, shop.recommend(USERS, when="live", explore=0.3)) == 0
    assert len(shop.engine.view("live").hot_items.codes) == len(small.items) + len(launch)
    found = shop.recommend(history=[1, 2, 3], where="shelf=archive", attributes="topic")
    assert set(found["topic"]) == {small.items["topic"][0]}
    assert len(shop.update().engine.table) == len(small.items) + len(launch)


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_an_update_learns_new_columns_and_keeps_the_vectors(fit_small, small, launch, similarity):
    options = {"item_features": None}
    model = fit_small(dim=16, epochs=8, batch_size=256, similarity=similarity, options=options)
    before = model.engine.table
    model.set_items(small.items[["item_id", "topic"]].assign(price=np.linspace(1, 9, 240))).update()
    assert list(model.engine.trained.item_features.columns) == ["topic", "price"]
    assert torch.allclose(model.engine.table[: len(before)], before, atol=1e-5)
    similar = model.set_items(launch).similar_items(launch["item_id"], k=5, attributes="topic")
    assert (similar["topic"] == launch["topic"].to_numpy().repeat(5)).mean() > 0.7


def test_the_command_learns_a_changed_catalogue_once(saved, launch, cli):
    facts.set_items(saved, [launch.assign(colour="red", embedding=[[0.5, 1.5]] * len(launch))])
    cli("update", "--model", saved)
    features = Recommender.load(saved).engine.trained.item_features
    assert "colour=red" in features.tokens
    assert len(features.scales["embedding"][0]) == 2
    facts.set_items(saved, [launch[["item_id"]].assign(stock=7)])
    cli("update", "--model", saved)
    assert Recommender.load(saved).engine.notes.version == 2


@pytest.mark.parametrize(
    ("values", "followed"), [(range(9), 0), (np.arange(9.0), 0), (["da", "weg"], 1)]
)
def test_a_column_that_keeps_changing_is_left_alone_whatever_its_name(
    shop, small, tmp_path, values, followed
):
    rng = np.random.default_rng(0)
    cells = []
    before = shop.engine.table
    for _ in range(4):
        frame = small.items[["item_id"]].assign(lager=rng.choice(values, len(small.items)))
        shop.set_items(frame).update()
        cells.append(shop.engine.trained.item_features.columns["lager"])
    assert cells[0] != cells[1] if followed else cells[0] == cells[1]
    assert cells[1] == cells[2] == cells[3]
    is_clicked = shop.engine.interactions.counts > 0
    assert torch.allclose(shop.engine.table[is_clicked], before[is_clicked], atol=1e-5)
    shop.save(tmp_path)
    assert Recommender.load(tmp_path).engine.trained.item_features.churn["lager"] > 0


def test_a_retraining_takes_new_columns_and_drops_changing_ones(model, small):
    model = copy.copy(model)
    for shift in (0, 1):
        model.set_items(small.items[["item_id"]].assign(lager=small.items.index % 7 + shift))
        model.update()
    model.set_items(small.items[["item_id"]].assign(colour="red"))
    features = refitted(model.engine, model.config, torch.device("cpu")).trained.item_features
    assert "colour=red" in features.tokens
    assert "lager" not in features.columns
    assert "lager" in features.churn
