"""What `fit` and `update` learn besides the network's gradient steps, as a user sees it."""

import copy

import numpy as np
import pandas as pd

import mindrec
from mindrec.data.batch import Events
from mindrec.training.co_clicks import move_towards_co_clicks


def test_update_refits_the_rankings_weights(grocer, grocer_model):
    """Users bought a staple at every visit. In the new days nobody buys anything again."""
    events = grocer.events
    rng = np.random.default_rng(0)
    rows = [
        (user, item, events["timestamp"].max() + pd.Timedelta(hours=rng.integers(1, 200)))
        for user, had in events.groupby("user_id")["item_id"]
        for item in rng.choice(np.setdiff1d(grocer.items["item_id"], had), 4, replace=False)
    ]
    days = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"]).assign(event="purchase")
    staples = events.groupby("user_id", as_index=False)["item_id"].agg(lambda had: had.mode()[0])

    # Both copies hold the same histories, so only the weights can make their terms differ.
    remembered = copy.copy(grocer_model).remember(days).score(staples, when="later")
    updated = copy.copy(grocer_model).update(days, epochs=1).score(staples, when="later")
    assert remembered["repeat"].mean() > 1
    assert updated["repeat"].mean() < 0.7 * remembered["repeat"].mean()


def test_fit_learns_which_trend_to_show_unknown_users():
    """Ten items sell all the time. Every fifth day another is on sale, and never sells again."""
    rng = np.random.default_rng(0)
    steady = [
        (user, item, rng.uniform(0, 100))
        for item in range(10)
        for user in rng.choice(200, 150, replace=False)
    ]
    on_sale = [
        (user, 100 + day, day - rng.uniform(0, 0.5))
        for day in range(5, 101, 5)
        for user in rng.choice(200, 60, replace=False)
    ]
    events = pd.DataFrame(steady + on_sale, columns=["user_id", "item_id", "timestamp"])
    model = mindrec.Recommender(mindrec.Config(dim=8, epochs=1), device="cpu").fit(events)

    # An even mix of recent and all-time counts would put the last day's sale first.
    listed = model.recommend(["unknown"], when="later", k=5, on_unknown="ignore")
    assert set(listed["item_id"]) < set(range(10))


def test_update_moves_a_new_item_towards_the_items_that_it_is_clicked_with(grocer, own_grocer):
    """Each aisle gets an item with no features, and too few clicks for gradients to place it."""
    rng = np.random.default_rng(0)
    aisles = grocer.items.query("aisle != 'seasonal'").groupby("aisle")["item_id"]
    new_items = {aisle: 500 + number for number, aisle in enumerate(aisles.groups)}
    visits = [
        [*rng.choice(items, 4, replace=False), new_items[aisle]]
        for aisle, items in aisles
        for _ in range(3)
    ]
    rows = [(user, item) for user, visit in enumerate(visits, 1000) for item in visit]
    day = pd.DataFrame(rows, columns=["user_id", "item_id"]).assign(event="purchase")
    day["timestamp"] = grocer.events["timestamp"].max() + pd.to_timedelta(day.index + 1, "min")

    own_grocer.update(day, epochs=1)
    similar = own_grocer.similar_items(new_items.values(), k=10, candidates=grocer.items["item_id"])
    similar = similar.merge(grocer.items)
    is_own_aisle = similar["aisle"].map(new_items) == similar["query_item_id"]
    assert is_own_aisle.mean() > 0.8


def test_placing_items_by_their_co_clicks_leaves_their_popularity(grocer, grocer_model):
    """Popularity is an item's part along the mean item. Raising it made small updates drift."""
    engine = grocer_model.engine
    again = grocer.events.assign(timestamp=grocer.events["timestamp"] + pd.Timedelta(days=100))
    network = copy.deepcopy(engine.trained.network)
    move_towards_co_clicks(network, engine.interactions.merge(Events.of_frame(again)).interactions)
    moves = network.items.ids.weight - engine.trained.network.items.ids.weight
    centre = network.users.centre
    assert moves.norm(dim=1).mean() > 0.01
    assert (moves @ centre / centre.norm()).abs().max() < 1e-5


def test_an_hour_of_events_refits_the_live_weights_but_not_those_for_later(grocer, own_grocer):
    before = own_grocer.engine.ranking.weights
    hour = grocer.events.groupby("user_id").head(1)
    hour = hour.assign(timestamp=grocer.events["timestamp"].max() + pd.Timedelta(hours=1))
    after = own_grocer.update(hour, epochs=1, on_worse="ignore").engine.ranking.weights
    assert after["later"] == before["later"]
    assert after["live"] != before["live"]
