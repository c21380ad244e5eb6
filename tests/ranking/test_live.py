"""Live lists, and the running counts behind both questions."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mindrec
from mindrec import Recommender
from mindrec.data.batch import Batch, Events
from mindrec.ranking import activity, shortlists, sparse_rows, tables
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.signals import Items
from mindrec.ranking.tables import RowTable
from mindrec.ranking.weights import HALF_LIVES, Weights
from mindrec.state import apply

USERS = list(range(1, 41))
NOW = pd.Timestamp("2024-04-10")
FISH = range(61, 81)


def events_of(users, item, time=NOW):
    return pd.DataFrame({"user_id": users, "item_id": item, "timestamp": time, "event": "purchase"})


def pairs_of(users, items):
    index = pd.MultiIndex.from_product([users, items], names=["user_id", "item_id"])
    return index.to_frame(index=False)


@pytest.fixture(scope="module")
def fish_eaters(grocer):
    return grocer.events.loc[grocer.events["item_id"].isin(FISH), "user_id"].unique().tolist()


@pytest.fixture(scope="module")
def today(grocer_model, fish_eaters):
    """Since the last update, 20 buyers of fish took item 900, and item 901 was only described."""
    model = copy.copy(grocer_model).remember(events_of(fish_eaters[-20:], 900))
    return model.set_items(pd.DataFrame({"item_id": [901], "aisle": "dairy", "stock": 3}))


def test_a_new_item_is_listed_from_its_events_and_for_those_it_suits(today, fish_eaters):
    listed = today.recommend(fish_eaters[:20], k=5, when="live")
    assert (listed["item_id"] == 900).sum() >= 15
    assert 900 not in today.recommend(fish_eaters, k=140)["item_id"].tolist()
    scored = today.score(pairs_of(range(1, 101), [900]), when="live")
    personal = scored["interest"] + scored["together"]
    eats_fish = scored["user_id"].isin(fish_eaters)
    assert personal[eats_fish].mean() > personal[~eats_fish].mean() + 0.5


def test_an_item_is_listed_from_its_attributes_alone_for_those_it_suits(today, grocer):
    found = today.recommend([1], when="live", where="stock>0", attributes="aisle")
    assert found[["item_id", "aisle"]].to_numpy().tolist() == [[901, "dairy"]]
    listed = today.recommend(USERS, when="live").query("item_id == 901")
    buyers = grocer.events.merge(grocer.items).query("aisle == 'dairy'")["user_id"]
    assert len(listed) > 0
    assert listed["user_id"].isin(buyers).all()


def test_a_new_item_can_be_withdrawn_excluded_and_boosted(today):
    def top(model, **options):
        return set(model.recommend(USERS, k=3, when="live", **options)["item_id"])

    assert 900 in top(today)
    assert 900 not in top(today, exclude=[900])
    assert 901 in top(today, boost={"item_id=901": 1e9})
    withdrawal = pd.DataFrame({"item_id": [900], "available": False})
    assert 900 not in top(copy.copy(today).set_items(withdrawal))


def test_similar_items_knows_new_items_by_their_features_or_their_users(today, grocer):
    similar = today.similar_items([900, 901], k=5).merge(grocer.items)
    aisles = similar.groupby("query_item_id")["aisle"].agg(lambda found: found.mode()[0])
    assert aisles.to_dict() == {900: "fish", 901: "dairy"}


def test_every_question_takes_new_items(today, fish_eaters):
    explained = today.explain(fish_eaters[:5], k=5, when="live", reasons=True, clicks=1)
    new = explained[explained["item_id"] == 900]
    assert len(new)
    assert new["reason"].str.startswith("new today; rising now").all()
    assert new["clicked_item_id"].isin(FISH).mean() > 0.5
    assert 900 in today.shelves(fish_eaters[:5], when="live")["item_id"].tolist()
    audience = today.audience([900], k=20, when="live")
    assert audience["user_id"].isin(fish_eaters[:-20]).mean() > 0.7


def test_a_user_with_only_a_new_item_gets_what_its_users_take(today):
    for question in (today.recommend, today.explain, today.shelves):
        listed = question(history=[900], k=5, when="live")
        assert listed["item_id"].nunique() == 5
        assert 900 not in listed["item_id"].tolist()
    explained = today.explain(history=[900], k=20, when="live")
    assert explained["item_id"].isin(FISH).sum() >= 5


def test_a_recently_published_item_outscores_an_old_one(own_grocer):
    published = [NOW - pd.Timedelta(hours=2), NOW - pd.Timedelta(days=60)]
    own_grocer.set_items(pd.DataFrame({"item_id": [902, 903], "published": published}))
    recent, old = own_grocer.score(pairs_of([1], [902, 903]), when="live")["trend"]
    assert recent > old + 1


def test_an_item_gains_for_users_whose_last_finished_visit_was_before_it_appeared(own_grocer):
    """Item 900 appears two hours ago. User 3's visit of a minute ago is still going on."""
    minutes_ago = {1: [180], 2: [60], 3: [180, 1], 1000: [1]}
    events = [
        events_of([user], 7, NOW - pd.Timedelta(minutes=minutes))
        for user, visits in minutes_ago.items()
        for minutes in visits
    ]
    events += [events_of([4], 900, NOW - pd.Timedelta(hours=2)), events_of([5], 7)]
    engine = own_grocer.remember(pd.concat(events)).engine
    live = engine.ranking.weights["live"]._replace(personal={"trend.since_visit": 2.0})
    ranking = replace(engine.ranking, weights=engine.ranking.weights | {"live": live})
    own_grocer._engine = replace(engine, ranking=ranking)
    scored = own_grocer.score(pairs_of(list(minutes_ago), [900]), when="live")
    assert scored["trend"].tolist() == [2, 0, 2, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flags", [[True, False], [1, -1], ["TRUE", "FALSE"]])
def test_a_published_flag_is_no_time(own_grocer, flags):
    expected = own_grocer.recommend([1], when="live")
    own_grocer.set_items(pd.DataFrame({"item_id": [139, 140], "Published": flags}))
    pd.testing.assert_frame_equal(own_grocer.recommend([1], when="live"), expected)


def test_a_new_items_users_outweigh_its_features_as_they_come(today, grocer):
    mislabelled = copy.copy(today).set_items(pd.DataFrame({"item_id": [900], "aisle": "dairy"}))
    similar = mislabelled.similar_items([900], k=5).merge(grocer.items)
    assert similar["aisle"].mode()[0] == "fish"


def test_a_ranking_with_other_half_lives_gets_live_weights_from_its_next_update(own_grocer):
    engine = own_grocer.engine
    span = engine.ranking.span
    old = replace(
        engine.ranking,
        half_lives=span * np.array([1 / 300, 1 / 30, np.inf]),
        repeat_half_lives=span * np.array([1 / 100, 1 / 10, np.inf]),
        weights={"later": Weights({"interest.best": 0.7}, {"trend.2": 1.0}, 200)},
    )
    own_grocer._engine = replace(engine, ranking=old).with_interactions(engine.interactions)
    with pytest.raises(mindrec.ConfigError, match="next update"):
        own_grocer.recommend([1], when="live")

    own_grocer.update(events_of([1], 7), epochs=1).remember(events_of(range(1000, 1100), 900))
    assert own_grocer.recommend(history=[], k=1, when="live")["item_id"].item() == 900
    for weights in own_grocer.engine.ranking.weights.values():
        assert weights.personal["interest.best"] == 0.7
        assert weights.personal["repeat.events_5"] != 0


def test_one_user_cannot_make_a_trend(grocer_model):
    times = NOW - pd.to_timedelta(np.arange(300), "s")
    once = copy.copy(grocer_model).remember(events_of([900], 7))
    often = copy.copy(grocer_model).remember(events_of([900] * 300, 7, times))
    asked = pairs_of([1], [7])
    pd.testing.assert_frame_equal(often.score(asked, when="live"), once.score(asked, when="live"))


@pytest.mark.parametrize("had_it", [False, True])
@pytest.mark.parametrize("hours", [-3, 0, 20])
def test_a_live_event_counts_once_in_the_trend(own_grocer, hours, had_it):
    def counts():
        signals = own_grocer.engine.view("live").signals
        codes = own_grocer.engine.interactions.items.codes([7])
        return signals[Trend].counts(Items(signals, codes))[:, 0]

    own_grocer.remember(events_of(range(1000, 1010), 8))
    days = max(-hours, 0) / 24
    expected = counts() + 0.5 ** (days / HALF_LIVES)
    if had_it:
        own_grocer.remember(events_of([2000], 7, NOW - pd.Timedelta(hours=5)))
    time = NOW + pd.Timedelta(hours=hours)
    live = Events.of_live(["2000"], ["7"], [time.isoformat()], [True], kinds=["purchase"])
    own_grocer._engine = apply(own_grocer.engine, Batch(live))
    np.testing.assert_allclose(counts(), expected, atol=1e-4)

    # A file brings it again, beside a new event for which the user's history is counted anew.
    own_grocer.remember(pd.concat([events_of([2000], 7, time), events_of([2000], 9)]))
    np.testing.assert_allclose(counts(), expected, atol=1e-4)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(198, 203), st.integers(138, 143), st.integers(-200, 60)),
        min_size=2,
        max_size=8,
    )
)
def test_running_counts_equal_a_recount(grocer_model, rows):
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    events["timestamp"] = NOW + pd.to_timedelta(events["timestamp"], "h")
    asked = pairs_of([1, 199, 200], range(130, 141))
    model = copy.copy(grocer_model)
    before = model.score(asked, when="live")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "SMALL_BYTES", 0)
        model.remember(events[::2]).remember(events)
    running = model.score(asked, when="live")
    model._engine = model.engine.with_interactions(model.engine.interactions)
    pd.testing.assert_frame_equal(running, model.score(asked, when="live"), atol=1e-4)
    pd.testing.assert_frame_equal(grocer_model.score(asked, when="live"), before)


@given(st.lists(st.dictionaries(st.integers(0, 40), st.integers(0, 9), max_size=12), max_size=8))
def test_a_row_table_acts_as_a_dictionary_and_its_older_states_stay(changes):
    states = [(RowTable.of(np.arange(5), -1), dict(enumerate(range(5))))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "SMALL_BYTES", 0)
        for change in changes:
            table, expected = states[-1]
            codes = np.array(sorted(change), np.int64)
            table = table.with_rows(codes, np.array([change[code] for code in codes]))
            states.append((table, expected | change))
    for table, expected in states:
        assert table.head(45).tolist() == [expected.get(code, -1) for code in range(45)]


def test_a_large_row_table_keeps_its_base_until_half_of_its_rows_have_changed(monkeypatch):
    monkeypatch.setattr(tables, "SMALL_BYTES", 0)
    rng = np.random.default_rng(0)
    expected = np.append(np.arange(2000), np.full(100, -1))
    table = first = RowTable.of(np.arange(2000), -1)
    for step in range(200):
        codes = np.unique(rng.integers(2100, size=10))
        expected[codes] = rng.integers(100, size=len(codes))
        table = table.with_rows(codes, expected[codes])
        assert (table.head(2100) == expected).all()
        if step == 70:
            assert table.base is first.base
            assert len(table.patches) == 2
    assert table.base is not first.base


@pytest.mark.parametrize("lookups_per_row", [0, 10**6])
def test_sparse_tables_score_as_dense_ones_do(today, monkeypatch, lookups_per_row):
    monkeypatch.setattr(sparse_rows, "LOOKUPS_PER_ROW", lookups_per_row)
    dense = today.recommend(USERS, when="live", where="item_id>20")
    monkeypatch.setattr(sparse_rows, "MAX_DENSE_CELLS", 0)
    sparse = today.recommend(USERS, when="live", where="item_id>20")
    pd.testing.assert_frame_equal(sparse, dense, atol=1e-4)


@pytest.mark.parametrize("max_touched", [0, 100])
def test_a_rush_reaches_lists_from_beyond_the_hot_items(grocer_model, monkeypatch, max_touched):
    monkeypatch.setattr(shortlists, "HOT_ITEMS", 5)
    monkeypatch.setattr(activity, "MAX_TOUCHED", max_touched)
    model = copy.copy(grocer_model)
    model._engine = model.engine.with_interactions(model.engine.interactions)
    assert 121 not in model.recommend(USERS, k=1, when="live")["item_id"].tolist()
    model.remember(events_of([*range(41, 201), *range(1000, 4000)], 121))
    assert (model.recommend(USERS, k=1, when="live")["item_id"] == 121).sum() > 10
    for_guest = model.recommend(history=[], k=140, when="live")
    assert for_guest["item_id"].iloc[0] == 121
    assert for_guest["item_id"].nunique() == 140
    assert for_guest["score"].is_monotonic_decreasing


def test_live_lists_survive_a_save_and_a_pickle(today, tmp_path):
    expected = today.recommend(USERS, when="live")
    copy.copy(today).save(tmp_path)
    for model in (Recommender.load(tmp_path, device="cpu"), pickle.loads(pickle.dumps(today))):
        pd.testing.assert_frame_equal(model.recommend(USERS, when="live"), expected, atol=1e-4)


def test_rewinding_drops_later_events_and_their_items(grocer_model):
    model = copy.copy(grocer_model).remember(events_of(USERS, 900))
    model._engine = model.engine.as_of(grocer_model.engine.interactions.newest)
    pd.testing.assert_frame_equal(
        model.recommend(USERS, k=200, when="live"),
        grocer_model.recommend(USERS, k=200, when="live"),
        atol=1e-4,
    )


def test_forget_keeps_remembered_events_out_of_the_together_table(own_grocer):
    own_grocer.remember(pd.concat([events_of(range(1000, 1100), item) for item in (1, 100)]))
    table = own_grocer.engine.ranking.neighbours
    assert (own_grocer.forget([5]).engine.ranking.neighbours != table).nnz == 0


def test_only_a_sizeable_update_rebuilds_the_together_table(own_grocer):
    first, second = own_grocer.engine.interactions.item_codes([1, 100])

    def link_after_update(users):
        day = pd.concat([events_of(users, item) for item in (1, 100)])
        own_grocer.update(day, epochs=1, on_worse="ignore")
        return own_grocer.engine.ranking.neighbours[first, second]

    before = own_grocer.engine.ranking.neighbours[first, second]
    assert link_after_update(range(1000, 1010)) == before
    assert link_after_update(range(1010, 1020)) > before + 0.05


def test_the_replay_teaches_a_feed_that_new_items_win():
    """An article appears every two hours, and readers take only the newest three."""
    rng = np.random.default_rng(0)
    hours = np.sort(rng.uniform(6, 240, 3000))
    events = pd.DataFrame(
        {
            "user_id": rng.integers(100, size=len(hours)),
            "item_id": (hours // 2).astype(int) - rng.integers(3, size=len(hours)),
            "timestamp": NOW + pd.to_timedelta(hours, "h"),
        }
    )
    model = Recommender(mindrec.Config(dim=8, epochs=1), device="cpu").fit(events[:2700])
    model.remember(events[2700:])
    newest = set(range(events["item_id"].max() - 3, events["item_id"].max() + 1))
    listed = model.recommend([*range(50), "guest"], k=2, when="live", on_unknown="ignore")
    assert listed["item_id"].isin(newest).mean() > 0.9


def test_live_needs_times(fit_small, small):
    model = fit_small(small.events.drop(columns="timestamp"))
    with pytest.raises(mindrec.ConfigError, match=r'when="live" needs .* times'):
        model.recommend([1], when="live")
