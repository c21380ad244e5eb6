"""What the ranking does with impressions."""

import copy

import numpy as np
import pandas as pd
import pytest

import mindrec
from mindrec import Recommender
from mindrec.data import impressions
from mindrec.data.batch import Events
from mindrec.data.impressions import passed_over
from mindrec.data.sequences import CLICKED
from mindrec.ranking.features.impressions import ClickRate
from tests.storage.helpers import live_table

NOW = pd.Timestamp("2024-04-09 23:00")


def shown(user, item, times=1, start=NOW):
    moments = start + pd.to_timedelta(np.arange(times), "min")
    return pd.DataFrame({"user_id": user, "item_id": item, "timestamp": moments})


def passed(model, user, at_least):
    log = model.engine.view("live").interactions
    found = passed_over(log, log.users.codes([user]), at_least)
    return log.items.ids_of(found.items).tolist()


@pytest.mark.parametrize("when", ["live", "later"])
def test_passing_an_item_over_lowers_it_for_that_user_under_repeat(own_grocer, when):
    best = own_grocer.recommend([1], k=1, when=when)["item_id"].item()
    asked = pd.DataFrame({"user_id": [1, 2], "item_id": best})
    before = own_grocer.score(asked, when=when)
    after = own_grocer.remember(impressions=shown(1, best, 30)).score(asked, when=when)
    change = after - before
    np.testing.assert_allclose(change["repeat"], [-np.log(31), 0], atol=1e-4)
    np.testing.assert_allclose(change["score"], change["repeat"], atol=1e-4)
    assert own_grocer.recommend([1], k=1, when=when)["item_id"].item() != best


def test_passes_count_once_and_end_with_a_click(own_grocer):
    rows = pd.concat([shown(1, 7, 3), shown(1, 8, 2), shown(1, 900, 3), shown(2, 9, 5)])
    own_grocer.remember(impressions=rows).remember(impressions=rows)
    assert passed(own_grocer, 1, 3) == [7, 900]
    assert passed(own_grocer, "nobody", 1) == []
    own_grocer.remember(shown(1, 7, start=NOW + pd.Timedelta(seconds=90)))
    own_grocer.remember(impressions=shown(1, 900).assign(click=1))
    assert passed(own_grocer, 1, 2) == [8, 900]
    assert passed(own_grocer, 1, 3) == []


@pytest.mark.parametrize("order", ["stamped, retried, logged", "logged, stamped, retried"])
def test_an_impression_counts_once_though_it_is_retried_and_logged(grocer_model, order):
    def live(seconds, event_id):
        at = (NOW + pd.Timedelta(seconds=seconds)).isoformat()
        return Events.of_live(
            ["1", "1"], ["7", "8"], [at] * 2, [False] * 2, id_hashes=[event_id] * 2
        )

    logged = pd.concat([shown(1, 7).assign(click=0), shown(1, 8).assign(click=1)])
    tables = {
        "stamped": live(3, event_id=11),
        "retried": live(9, event_id=11),
        "logged": Events.of_impressions(logged),
    }
    log = grocer_model.engine.interactions
    for name in [*order.split(", "), "logged"]:
        log = impressions.merge_impressions(log, tables[name]).interactions
    kept = log.impressions.take(log.users.codes([1]))
    assert log.items.ids_of(kept.items[kept.marked(CLICKED)]).tolist() == [8]
    assert kept.event_count == 2
    log = impressions.merge_impressions(log, live(60, event_id=12)).interactions
    assert log.impressions.event_count == 4


def test_the_servers_records_equal_a_frame(grocer_model):
    log = grocer_model.engine.interactions
    at = "2024-04-09T23:00:00"
    live = live_table([(1, 7, at, ""), (1, 8, at, ""), (2, 7, None, "")])
    merged = impressions.merge_impressions(log, live).interactions
    frame = pd.concat([shown(1, 7), shown(1, 8)])
    assert impressions.merge_impressions(merged, Events.of_impressions(frame)).new == 0
    assert merged.impressions.event_count == 3


def test_only_recent_rows_are_kept(own_grocer, monkeypatch):
    monkeypatch.setattr(impressions, "MAX_PER_USER", 5)
    old = shown(2, 8, 3, start=NOW - pd.Timedelta(days=15))
    own_grocer.remember(impressions=pd.concat([shown(1, 7, 20), old]))
    assert own_grocer.engine.interactions.impressions.event_count == 5


def test_a_misdated_row_is_named_and_changes_no_other_count(own_grocer):
    def counts():
        engine = own_grocer.engine
        return engine.signals[ClickRate].shown.at(engine.interactions.item_codes([7]))

    own_grocer.remember(impressions=shown(1, 7))
    before = counts()
    with pytest.warns(mindrec.MindrecWarning, match="far past"):
        own_grocer.remember(impressions=shown(2, 8, start=pd.Timestamp("2099-01-01")))
    np.testing.assert_allclose(counts(), before)


def test_impressions_are_saved_and_forgotten(own_grocer, tmp_path):
    own_grocer.remember(impressions=pd.concat([shown(1, 7, 3), shown(2, 8, 3), shown(777, 9)]))
    own_grocer.forget([1, 777]).save(tmp_path)
    model = Recommender.load(tmp_path, device="cpu")
    assert passed(model, 2, 3) == [8]
    assert model.engine.interactions.impressions.event_count == 3
    with pytest.warns(mindrec.MindrecWarning, match="forgotten"):
        model.remember(impressions=shown(1, 7, 3))
    assert passed(model, 1, 1) == []


@pytest.mark.parametrize("frame", [shown(1, 7).assign(click="yes"), shown(1, 7)[["user_id"]], None])
def test_a_bad_frame_is_refused_and_changes_nothing(own_grocer, frame):
    engine = own_grocer.engine
    with pytest.raises(mindrec.DataError, match="impressions"):
        own_grocer.remember(None if frame is None else shown(1, 7), impressions=frame)
    assert own_grocer.engine is engine


@pytest.mark.parametrize("has_click_column", [True, False])
def test_fit_learns_that_clicks_count_against_how_often_an_item_was_shown(has_click_column):
    """Every item gets the same clicks, but odd ones are shown a third as often as even ones."""
    rng = np.random.default_rng(0)
    chances = np.tile([3, 1], 15) / 60
    lists = np.stack([rng.choice(30, 4, replace=False, p=chances) for _ in range(3000)])
    rows = pd.DataFrame(
        {"user_id": rng.integers(1000, size=3000).repeat(4), "item_id": lists.ravel()}
    )
    rows["timestamp"] = NOW + pd.to_timedelta(np.arange(3000).repeat(4), "min")
    rows["click"] = rng.random(len(rows)) < np.where(rows["item_id"] % 2, 0.6, 0.2)
    events = rows[rows["click"]].drop(columns="click")
    rows = rows if has_click_column else rows.drop(columns="click")
    model = Recommender(mindrec.Config(dim=8, epochs=1), device="cpu").fit(events, impressions=rows)

    asked = pd.DataFrame({"user_id": events["user_id"].iloc[0], "item_id": range(30)})
    scores = model.score(asked, when="shown")["score"]
    assert scores[1::2].mean() > scores[::2].mean() + 0.6
    listed = model.recommend([1], k=2, when="shown", candidates=range(8), exclude_seen=False)
    assert (listed["item_id"] % 2 == 1).all()
    with pytest.raises(mindrec.ConfigError, match="candidates"):
        model.recommend([1], when="shown")

    def ask(k, candidates, **options):
        return model.recommend([1], k=k, candidates=candidates, exclude_seen=False, **options)

    for eight in (range(8), pd.DataFrame({"user_id": 1, "item_id": range(8)})):
        assert ask(8, eight).equals(ask(8, eight, when="shown"))
        assert ask(7, eight).equals(ask(7, eight, when="later"))
    assert ask(8, iter(range(8))).equals(ask(8, range(8), when="shown"))

    # A live click comes after its impression, and the running counts must follow both.
    more = rows[-8:].assign(user_id=5001).drop(columns="click", errors="ignore")
    running = model.remember(impressions=more).remember(more[-2:]).score(asked, when="shown")
    assert model.engine.interactions.impressions.marked(CLICKED)[-8:].sum() == 2
    recounted = copy.copy(model)
    recounted._engine = model.engine.with_interactions(model.engine.interactions)
    pd.testing.assert_frame_equal(recounted.score(asked, when="shown"), running, atol=1e-4)


def test_shown_needs_impressions(grocer_model):
    with pytest.raises(mindrec.ConfigError, match="learned from impressions"):
        grocer_model.recommend([1], when="shown", candidates=[1, 2])
