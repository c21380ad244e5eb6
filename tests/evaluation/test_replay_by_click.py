"""Replaying the next click within a visit, for users, guests and visitors, and its baseline."""

import copy
import math
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from mindrec import ConfigError, DataError, LiveTrending, replay
from mindrec.data.next_clicks import ReplayKind
from mindrec.engine import Engine
from mindrec.evaluation.replay import Period
from mindrec.models.baselines import live
from mindrec.models.baselines.live_terms import NearbyClicks
from tests.evaluation.test_replay import PAST, START, log

LATER = log(
    ("cy", "news", 0),  # a first visit
    ("cy", "news", 1),  # a reload
    ("cy", "old", 2),
    ("cy", "news", 3),
    ("ann", "news", 4),
    ("ann", "old", 4),  # in one basket with the news; she had it in an earlier visit
    ("ann", "other", 50),  # after a pause
)


@pytest.fixture(scope="module")
def rival():
    return LiveTrending(by="click").fit(PAST)


def period_of(model, events, *, by="click", as_guest=False, exclude_seen=False):
    return Period.of({"a": model}, events, exclude_seen, None, 1000, 0, ReplayKind(by, as_guest))


def questions_in(period, model):
    """Return the engine and the query of each of a replay's questions."""
    with mock.patch.object(Engine, "lists", autospec=True, side_effect=Engine.lists) as lists:
        period.lists_of(model, 10, "now")
    return [call.args[:2] for call in lists.call_args_list]


def after_the_log(grocer, *rows):
    """From (user, visitor, item, minutes after the grocer's last event)."""
    events = pd.DataFrame(rows, columns=["user_id", "visitor_id", "item_id", "timestamp"])
    times = grocer.events["timestamp"].max() + pd.to_timedelta(events["timestamp"], "min")
    return events.assign(timestamp=times, event="view")


@pytest.mark.parametrize(
    ("exclude_seen", "as_guest", "visits", "expected"),
    [
        (False, False, 2, ["news > old", "news old > news", "news > old"]),
        (True, True, 2, ["news > old", "news > old"]),
        (True, False, 1, ["news > old"]),
    ],
)
def test_the_clicks_that_are_scored(rival, exclude_seen, as_guest, visits, expected):
    options = {"exclude_seen": exclude_seen, "as_guest": as_guest}
    found = period_of(rival, LATER, **options)

    def named(codes):
        return " ".join(dict.fromkeys(found.log.items.ids_of(codes)))

    cuts = range(len(found.cuts))
    clicks, targets = found.visits.clicks, found.visits.targets
    assert [f"{named(clicks[row])} > {named(targets[row])}" for row in cuts] == expected
    result = replay({"a": rival, "b": rival}, LATER, by="click", **options)
    assert result.attrs["counts"] == {"visits": visits, "users": visits, "targets": len(expected)}
    assert result.attrs["when"] == "now"


@pytest.mark.parametrize("as_guest", [False, True])
def test_a_list_is_that_of_remember_and_recommend_before_the_click(grocer_model, grocer, as_guest):
    """The basket's earlier rows are heard, but not its later ones, nor others' at that time."""
    rows = [(1, None, 5, 60), (2, None, 9, 61), (1, None, 6, 61), (1, None, 7, 61)]
    events = after_the_log(grocer, *rows, (1, None, 8, 61)).drop(columns="visitor_id")
    period = period_of(grocer_model, events, as_guest=as_guest)
    lists = period.lists_of(grocer_model, 10, "live")
    who = {"history": [5, 6]} if as_guest else {"users": [1]}
    told = copy.copy(grocer_model).remember(events.iloc[[0, 2]])
    expected = told.recommend(**who, when="live", exclude_seen=False)
    assert period.log.items.ids_of(lists[1]).tolist() == expected["item_id"].tolist()
    known = len(grocer.events)
    heard = [each.interactions.histories.event_count for each, _ in questions_in(period, told)]
    assert heard == [known + 1, known + 2, known + 3]


@pytest.mark.parametrize("remembers_the_login", [False, True])
def test_a_question_has_only_the_ids_that_the_site_had(grocer_model, grocer, remembers_the_login):
    events = after_the_log(
        grocer, (None, "c", 5, 60), (None, "c", 6, 61), (1, "c", 7, 62), (1, "c", 8, 63)
    )
    model = copy.copy(grocer_model).remember(events) if remembers_the_login else grocer_model
    own = grocer.events.query("user_id == 1").sort_values("timestamp", kind="stable")

    def histories(by):
        asked = questions_in(period_of(model, events, by=by), model)
        return [each.interactions.items.ids_of(q.histories.items).tolist() for each, q in asked]

    assert histories("click") == [[5], [5, 6], [*own["item_id"], 5, 6, 7]]
    assert histories("visit") == [[]]


@pytest.mark.parametrize("shown_to", [{"user_id": 1}, {"visitor_id": "c"}])
def test_a_list_that_was_clicked_in_waits_for_the_visits_last_question(
    grocer_model, grocer, shown_to
):
    visit = (None, "c", 5, 60), (None, "c", 6, 62), (1, "c", 7, 63)
    events = after_the_log(grocer, *visit, (2, None, 9, 1))
    shown = pd.DataFrame({**shown_to, "item_id": [4, 7], "click": [0, 1]})
    shown["timestamp"] = events["timestamp"][0] + pd.to_timedelta([-40, 1], "min")
    period = period_of(grocer_model, events).with_impressions(shown)
    heard = questions_in(period, grocer_model)[-1][0].interactions
    assert heard.items.ids_of(heard.impressions.items).tolist() == [4]


def test_links_count_nearby_clicks_by_their_distance():
    events = log(
        *[("ann", item, minute) for minute, item in enumerate("xaby")],
        ("ann", "z", 40),  # too late to be linked
        *[("bob", item, minute) for minute, item in enumerate("ay")],
    )
    known = LiveTrending().fit(events).engine.interactions
    history = known.histories.take(known.users.codes(["bob"]))
    nearby = NearbyClicks.of(known, history, known.span)

    def links(backward_weight, fade):
        (values,) = nearby.links(math.inf, backward_weight, (fade,))
        return values[known.items.codes(list("xabyz"))]

    # Onward, only "a" has links: to "b" at a distance of 1, and to "y" at 2 and at 1.
    assert links(0, 0.5) == pytest.approx(np.array([0, 0, 1, 1.5, 0]) / 1.5)
    from_a = np.array([1, 0, 1, 1.5, 0])
    from_y = np.array([1 / 3, 1.5, 1, 0, 0])
    expected = 0.5 * from_a / (from_a.sum() + 1) + from_y / (from_y.sum() + 1)
    assert links(1, 0.5) == pytest.approx(expected / expected.max())


def test_tuning_by_click_finds_that_each_item_leads_to_the_next(monkeypatch):
    """Its five users have each had nearly every item, so co-visitation tells nothing."""
    monkeypatch.setattr(live, "TUNING_CLICKS", 40)
    rng = np.random.default_rng(0)
    rows = [
        (visit % 5, (first + step) % 100, 60 * visit + step)
        for visit, first in enumerate(rng.integers(100, size=330))
        for step in range(3)
    ]
    events = log(*rows)
    models = {
        "by click": LiveTrending(by="click", as_guest=True).fit(events[:900]),
        "by visit": LiveTrending().fit(events[:900]),
    }
    result = replay(models, events, by="click", as_guest=True, visits=30)
    recalls = result.query("metric == 'recall@10'").set_index("model")["mean"]
    assert models["by click"].settings["new items"]["link_weight"] > 0
    assert recalls["by click"] > 0.9 > 0.5 > recalls["by visit"]


def test_a_login_counts_in_the_baseline_as_if_the_user_had_been_known():
    visit = log(("bob", "news", 0), ("bob", "old", 1), ("bob", "scoop", 2))
    anonymous = visit.assign(visitor_id="c", user_id=[None, None, "bob"])
    known = LiveTrending().fit(PAST).remember(visit)
    linked = LiveTrending().fit(PAST).remember(anonymous[:2]).remember(anonymous[2:])
    pd.testing.assert_frame_equal(linked.recommend(["ann"]), known.recommend(["ann"]))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"by": "day"}, ConfigError, "unknown by"),
        ({"as_guest": True}, ConfigError, "replay by click"),
        ({"by": "click"}, DataError, "no visit goes on to a new item"),
    ],
)
def test_what_cannot_be_replayed_by_click(rival, options, error, cause):
    events = pd.DataFrame({"user_id": ["ann"], "item_id": "news", "timestamp": START})
    with pytest.raises(error, match=cause):
        replay({"a": rival, "b": rival}, events, **options)
