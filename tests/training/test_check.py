"""The check of an update, on generated logs. pipelines/bad_nights.py runs it on real ones."""

import copy
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from mindrec import Config, ConfigError, MindrecWarning, Recommender
from mindrec.data.attributes import Attributes
from mindrec.data.batch import Events
from mindrec.data.interactions import Interactions
from mindrec.engine import Engine
from mindrec.errors import UpdateRefusedError
from mindrec.training.check import checked_update
from mindrec.training.faults import NewEvents

DAY = 86_400


def feed(days=20, readers=lambda day: range(80), seed=0):
    """Eight articles appear each day. Each reader reads four of the last two days' articles."""
    rng = np.random.default_rng(seed)
    rows = [
        (reader, 1000 + 8 * day + article, int((day + rng.random()) * DAY))
        for day in range(days)
        for reader in readers(day)
        for article in rng.choice(16, 4, replace=False)
    ]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])


def last_day(events):
    is_last = events["timestamp"] // DAY == events["timestamp"].max() // DAY
    return events[~is_last], events[is_last]


def crowd(users, items, today):
    """Every one of `users` clicks every one of `items`, at one of today's times."""
    pairs = pd.MultiIndex.from_product([users, items], names=["user_id", "item_id"])
    times = np.resize(today["timestamp"], len(pairs))
    return pairs.to_frame(index=False).assign(timestamp=times)


def faults(past, *today):
    events = NewEvents(Interactions.of(past).merge(Events.of_frame(pd.concat(today))).interactions)
    return [name for name in ("swapped_columns", "flood", "burst") if getattr(events, name)()]


def suspects(*today):
    log = Interactions.of(PAST).merge(Events.of_frame(pd.concat(today))).interactions
    return {user for fault in NewEvents(log).faults() for user in log.users.ids_of(fault.suspects)}


def browsing(users, items, depth):
    """Each of `users` clicks a random few of `items`. `depth` draws how many."""
    rng = np.random.default_rng(0)
    rows = [(user, item) for user in users for item in rng.permutation(items)[: depth(rng)]]
    frame = pd.DataFrame(rows, columns=["user_id", "item_id"])
    return frame.assign(timestamp=np.resize(TODAY["timestamp"], len(frame)))


def swapped(events):
    return events.rename(columns={"user_id": "item_id", "item_id": "user_id"})


PAST, TODAY = last_day(feed())
FAKE_USERS = crowd(range(9000, 9200), range(1000, 1008), TODAY)


@pytest.fixture(scope="module")
def news():
    return Recommender(Config(dim=8, epochs=1, batch_size=512), device="cpu").fit(PAST)


@pytest.mark.filterwarnings("error")
def test_an_ordinary_night_passes_although_yesterdays_articles_have_left_the_lists(news):
    check = copy.copy(news).update(TODAY).engine.notes.check
    assert json.loads(json.dumps(check)) == check
    assert (check["verdict"], check["users"], check["new_events"]) == ("passed", 80, len(TODAY))
    assert check["period"] == [TODAY["timestamp"].min(), TODAY["timestamp"].max()]


def test_a_refusal_names_the_cause_and_leaves_the_model(news):
    model = copy.copy(news)
    with pytest.raises(UpdateRefusedError, match=r"200 new users.*1000 \(200\)") as refusal:
        model.update(FAKE_USERS)
    assert model.engine is news.engine
    assert {"item_id": 1000, "events": 200} in refusal.value.check["top_items"]
    assert refusal.value.check["top_users"][0] == {"user_id": 9000, "events": 8}
    assert refusal.value.check["suspects"] == [*range(9000, 9200)]


def test_events_that_arrived_live_are_checked_like_those_of_a_file(news):
    events = pd.concat([TODAY, FAKE_USERS])
    with pytest.raises(UpdateRefusedError) as from_file:
        copy.copy(news).update(events)
    with pytest.raises(UpdateRefusedError) as live:
        copy.copy(news).remember(events).update()
    assert live.value.check == from_file.value.check


def test_a_warning_applies_the_update_and_the_saved_result_holds_no_id(news):
    with pytest.warns(MindrecWarning, match="9000"):
        model = copy.copy(news).update(pd.concat([TODAY, FAKE_USERS]), on_worse="warn")
    assert model.engine.notes.check["verdict"] == "worse"
    assert "9000" not in model.engine.notes.check["summary"]
    assert "top_users" not in model.engine.notes.check
    assert 9000 in model.engine.interactions.users.ids


def test_damage_of_no_known_kind_is_caught_by_the_lists(news):
    """A broken feed gives the known readers random old articles."""
    random_items = np.random.default_rng(0).choice(PAST["item_id"].unique(), len(TODAY))
    broken = TODAY.assign(item_id=random_items)
    assert faults(PAST, broken) == []
    with pytest.raises(UpdateRefusedError, match="refused: returning users' NDCG"):
        copy.copy(news).update(broken)


def test_a_ranking_that_has_collapsed_is_caught_although_the_network_is_sound(news):
    old = news.engine
    later = old.ranking.weights["later"]
    negated = later._replace(personal={name: -value for name, value in later.personal.items()})
    ranking = replace(old.ranking, weights=old.ranking.weights | {"later": negated})
    new = replace(old, ranking=ranking).with_interactions(old.interactions)
    with pytest.raises(UpdateRefusedError, match=r'refused: [^;]* for "later"'):
        checked_update(old, new, old.interactions, "raise")


def test_a_network_that_has_collapsed_is_caught(grocer_model):
    old = grocer_model.engine
    network = copy.deepcopy(old.trained.network)
    network.items.ids.weight.normal_(generator=torch.Generator().manual_seed(0))
    new = Engine.of(
        old.trained._replace(network=network), old.interactions, Attributes(), old.ranking
    )
    with pytest.raises(UpdateRefusedError, match=r'refused: [^;]* for "vectors"'):
        checked_update(old, new, old.interactions, "raise")


@pytest.mark.filterwarnings("error")
def test_ignore_skips_the_check_and_another_word_is_refused(news):
    model = copy.copy(news).update(swapped(TODAY), on_worse="ignore")
    assert model.engine.notes.check["verdict"] == "unchecked"
    with pytest.raises(ConfigError, match="on_worse"):
        model.update(on_worse="refuse")


@pytest.mark.filterwarnings("ignore:the ranking could not be fitted")
def test_too_few_users_pass_and_the_result_says_so():
    past, today = last_day(feed(days=4, readers=lambda day: range(10)))
    model = Recommender(Config(dim=8, epochs=1)).fit(past).update(today)
    assert "fewer than 30 returning users" in model.engine.notes.check["summary"]


def test_a_log_without_times_is_checked_too(fit_small, small):
    events = small.events.drop(columns="timestamp")
    newest = events.groupby("user_id").tail(1)
    model = fit_small(events.drop(newest.index), epochs=1).update(newest)
    assert model.engine.notes.check["verdict"] == "passed"


def test_each_known_fault_is_found():
    assert faults(PAST, TODAY) == []
    assert faults(PAST, swapped(TODAY)) == ["swapped_columns"]
    assert faults(PAST, TODAY, crowd([7], np.arange(600) % 100 + 1000, TODAY)) == ["flood"]
    assert faults(PAST, TODAY, FAKE_USERS) == ["burst"]


def test_swapped_columns_are_found_where_every_users_number_is_also_an_items():
    past, today = (events.assign(item_id=events["item_id"] - 1000) for events in (PAST, TODAY))
    assert faults(past, today) == []
    assert faults(past, swapped(today[today["item_id"] <= past["item_id"].max()])) == [
        "swapped_columns"
    ]


def test_a_campaign_is_no_burst():
    newcomers = range(9000, 9900)
    assert faults(PAST, TODAY, crowd(newcomers, [1000, 1001], TODAY)) == []
    assert faults(PAST, TODAY, crowd(newcomers, TODAY["item_id"].unique(), TODAY)) == []


GUESTS = range(20_000, 22_000)
LAUNCH = range(5000, 5006)
CAMPAIGNS = {
    "a launch": browsing(GUESTS, LAUNCH, lambda rng: rng.geometric(0.6)),
    "a launch that all look through": crowd(GUESTS, LAUNCH, TODAY),
    "a collection": browsing(GUESTS, range(5000, 5040), lambda rng: rng.geometric(0.2)),
    "a clearance": browsing(GUESTS, range(1020, 1032), lambda rng: rng.geometric(0.3)),
}
FAKES = range(9000, 9060)
ATTACKS = {
    "a few": crowd(FAKES, range(1000, 1006), TODAY),
    "random subsets": browsing(FAKES, range(1000, 1014), lambda rng: rng.integers(6, 12)),
    "made-up items": crowd(FAKES, range(7000, 7012), TODAY),
    "camouflage": pd.concat(
        [crowd(FAKES, range(1000, 1006), TODAY), browsing(FAKES, range(1152, 1168), lambda _: 8)]
    ),
}


@pytest.mark.parametrize("campaign", CAMPAIGNS)
def test_a_campaign_has_no_suspects_and_hides_none(campaign):
    assert suspects(TODAY, CAMPAIGNS[campaign]) == set()
    crawlers = crowd([7, 8], np.arange(600) % 100 + 1000, TODAY)
    assert suspects(TODAY, CAMPAIGNS[campaign], crawlers) == {7, 8}


@pytest.mark.parametrize("attack", ATTACKS)
def test_only_the_fake_users_are_suspects(attack):
    readers = browsing(range(8000, 8100), range(1152, 1168), lambda _: 6)
    assert suspects(TODAY, readers, ATTACKS[attack]) == {*FAKES}
    assert suspects(TODAY, CAMPAIGNS["a launch"], ATTACKS[attack]) == {*FAKES}


def test_a_campaign_of_new_users_and_visitors_is_learned(news):
    campaign = CAMPAIGNS["a launch"]
    cookies = campaign[1500:].rename(columns={"user_id": "visitor_id"})
    model = copy.copy(news).remember(campaign[:1500]).remember(cookies).update(TODAY, epochs=1)
    assert model.engine.notes.check["verdict"] == "passed"
    log = model.engine.interactions
    assert log.counts[log.item_codes(list(LAUNCH))].sum() == len(campaign)


def test_a_site_whose_visitors_never_return_has_no_bursts():
    past, today = last_day(feed(days=30, readers=lambda day: range(200 * day, 200 * day + 200)))
    assert faults(past, today[today["item_id"] > past["item_id"].max()]) == []


def test_a_customer_who_always_orders_much_is_no_flood():
    order = crowd([7], range(1000, 1600), TODAY)
    assert faults(pd.concat([PAST, order.assign(timestamp=5 * DAY)]), TODAY, order) == []


def test_new_items_whose_numbers_are_also_those_of_users_are_not_swapped():
    past, today = last_day(feed(days=3, readers=lambda day: range(1100)))
    assert faults(past, today[today["item_id"] > past["item_id"].max()]) == []
