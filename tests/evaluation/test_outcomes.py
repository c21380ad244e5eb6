"""Crediting events to served lists, and the statistics of an A/B test."""

import json
import re
import time

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mindrec
from mindrec.evaluation.intervals import rate_interval
from mindrec.evaluation.outcomes import Outcomes, _compared
from mindrec.storage.facts import open_store
from mindrec.storage.records import ServedList
from pipelines.ab_simulation import simulate
from tests.storage.helpers import LiveEvent, append

HOUR = 3600


def lists_of(*rows):
    """From (list id, hour, user, items)."""
    lists = pd.DataFrame(rows, columns=["list_id", "served", "user_id", "item_ids"])
    lists["served"] *= HOUR
    lists[["visitor", "challenger", "seed"]] = None
    return lists.assign(item_ids=lists["item_ids"].map(list), version="1", arm="main", share=1.0)


def events_of(*rows):
    """From (hour, user, item, list id, kind, value)."""
    events = pd.DataFrame(
        rows, columns=["received", "user_id", "item_id", "list_id", "kind", "value"]
    )
    return events.assign(received=events["received"] * HOUR, visitor=None)


LISTS = lists_of(
    ("first", 0, "ann", "ab"),
    ("second", 1, "ann", "bc"),
    ("bob's", 2, "bob", "ab"),
    ("guest's", 3, None, "ab"),
    ("last", 30, "ann", "ab"),
)


@pytest.mark.parametrize(
    ("hour", "user", "item", "named", "credited"),
    [
        (5, "ann", "b", None, "second"),
        (5, "ann", "a", None, "first"),
        (0.5, "ann", "b", None, "first"),
        (24.5, "ann", "a", None, None),
        (1, "bob", "a", None, None),
        (5, "bob", "c", None, None),
        (5, "cy", "a", None, None),
        (99, "ann", "b", "first", "first"),
        (5, "cy", "a", "guest's", "guest's"),
        (5, "ann", "c", "first", None),
        (5, "ann", "a", "lost", None),
    ],
)
def test_which_list_an_event_is_credited_to(hour, user, item, named, credited):
    outcomes = Outcomes.of(LISTS, events_of((hour, user, item, named, "", None)))
    found = LISTS["list_id"][outcomes.credits["click_rate"]].tolist()
    assert found == ([credited] if credited else [])


def test_the_figures_by_day():
    events = events_of(
        (0.1, "ann", "a", None, "view", None),
        (0.2, "ann", "a", None, "buy", 5.0),
        (0.3, "ann", "b", None, "buy", 7.0),
        (2.1, "bob", "a", None, "dislike", None),
    )
    rows = Outcomes.of(LISTS, events, negative_kinds=["dislike"]).frame(["day"])
    first, second = (day.set_index("metric") for _, day in rows.groupby("day"))
    assert first["mean"].to_dict() == {
        "click_rate": 1 / 4,
        "conversion:buy": 1 / 4,
        "conversion:dislike": 1 / 4,
        "conversion:view": 1 / 4,
        "value": 12 / 4,
    }
    assert first.loc["value", ["lists", "users", "total"]].tolist() == [4, 3, 12]
    assert second.loc["click_rate", "mean"] == 0 < second.loc["click_rate", "high"]
    assert rows.attrs["verdict"].startswith("No challenger was served")


def test_without_events_it_says_what_is_missing():
    assert "needs --events" in Outcomes.of(LISTS, events_of()).notes[0]


def draw(rng, users, share, gain):
    """Each user's clicks, lists and arm. Users differ widely in both activity and click rate."""
    is_challenger = rng.random(users) < share
    counts = np.ceil(rng.lognormal(1, 1, users)).astype(int)
    rates = np.minimum(rng.beta(1, 9, users) * (1 + gain * is_challenger), 1)
    return rng.binomial(counts, rates).astype(float), counts, is_challenger


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_equal_arms_differ_in_about_one_run_of_twenty(share):
    rng = np.random.default_rng(0)
    rows = [_compared(*draw(rng, 1000, share, 0)) for _ in range(1000)]
    assert 0.025 < np.mean([row["low"] > 0 or row["high"] < 0 for row in rows]) < 0.065


@pytest.mark.parametrize("clicks", [0, 40])
def test_a_rates_interval_is_scipys_where_all_users_agree(clicks):
    expected = stats.binomtest(clicks, 40).proportion_ci(method="wilson")
    assert rate_interval(np.full(40, clicks / 40), np.ones(40)) == pytest.approx(expected)


def test_a_rates_interval_counts_a_users_equal_trials_as_one():
    clicked = np.arange(2000) < 100
    expected = stats.binomtest(100, 2000).proportion_ci(method="wilson")
    assert rate_interval(5.0 * clicked, np.full(2000, 5)) == pytest.approx(expected, rel=1e-3)


def test_a_rates_interval_holds_it_95_times_in_100():
    rng = np.random.default_rng(0)
    intervals = [rate_interval(*draw(rng, 500, 0, 0)[:2]) for _ in range(500)]
    assert 0.92 < np.mean([low < 0.1 < high for low, high in intervals]) < 0.98


@pytest.mark.parametrize(
    ("users", "gain", "verdict"),
    [
        (4000, 0.4, "The challenger is ahead"),
        (400, -1, "The challenger is behind"),
        (400, 0, "Chance could explain"),
        (50, 0.4, "Too little data to tell"),
    ],
)
def test_the_verdict(users, gain, verdict):
    outcomes = Outcomes.of(*simulate(np.random.default_rng(0), users, 0.5, gain))
    assert outcomes.verdict.startswith(verdict)
    assert not outcomes.test.mismatch


def test_only_users_who_were_split_at_the_newest_share_are_compared():
    rng = np.random.default_rng(0)
    lists, events = simulate(rng, 400, 0.5, 0)
    alone = Outcomes.of(lists, events).test
    own = lists.assign(list_id="x" + lists["list_id"], arm="main")
    others = [
        own.assign(served=0.0, share=0.9, user_id="early" + own["user_id"]),
        own.assign(served=4e9, share=1.0, challenger=None, seed=None),
        own.assign(user_id=None),
        lists.assign(list_id="y" + lists["list_id"], user_id="in both arms"),
    ]
    assert Outcomes.of(pd.concat([lists, *others]), events).test.rows == alone.rows


def one_after_another(first, second):
    lists, events = second
    month = 30 * 24 * HOUR
    lists = lists.assign(served=lists["served"] + month, list_id="x" + lists["list_id"])
    events = events.assign(received=events["received"] + month, list_id="x" + events["list_id"])
    return Outcomes.of(pd.concat([first[0], lists]), pd.concat([first[1], events]))


@pytest.mark.parametrize("change", [{"challenger": "version 3"}, {"seed": 1}])
def test_two_tests_with_one_share_are_judged_apart(change):
    rng = np.random.default_rng(0)
    better = simulate(rng, 2000, 0.5, 1)
    lists, events = simulate(rng, 400, 0.5, -0.7)
    worse = (lists.assign(**change), events)
    outcomes = one_after_another(better, worse)
    assert outcomes.verdict.startswith("The challenger is behind")
    assert [test.mismatch for test in outcomes.tests] == ["", ""]
    rows = outcomes.frame(["arm"])
    for found, alone in zip(rows.attrs["tests"], (worse, better), strict=True):
        expected = Outcomes.of(*alone).frame(["arm"])
        assert found["comparison"] == list(map(pytest.approx, expected.attrs["comparison"]))
        means = rows[rows["test"] == found["test"]]["mean"]
        assert means.tolist() == pytest.approx(expected["mean"].tolist())


def test_lists_that_name_no_challenger_are_a_test_of_their_own():
    lists, events = simulate(np.random.default_rng(0), 100, 0.1, 0)
    outcomes = one_after_another(
        (lists.assign(challenger=None, seed=None), events), (lists, events)
    )
    assert [test.name for test in outcomes.tests] == ["version 2, share 0.1, seed 0", "share 0.1"]


@pytest.mark.parametrize("other", [{"challenger": None, "share": 1.0, "arm": "main"}, {"seed": 1}])
def test_a_server_without_the_test_is_noticed_and_a_restart_is_not(other):
    lists, events = simulate(np.random.default_rng(0), 400, 0.5, 0)
    lists = lists.sort_values("served", ignore_index=True)

    def mismatch(is_elsewhere):
        mixed = pd.concat([lists[~is_elsewhere], lists[is_elsewhere].assign(**other)])
        (test,) = (test for test in Outcomes.of(mixed, events).tests if "seed 0" in test.name)
        return test.mismatch

    is_second = lists.index % 2 == 1
    assert "50.0% of the period's lists came from a server without" in mismatch(is_second)
    assert mismatch(is_second & (lists.index < 20)) == ""


def test_the_command_and_its_page(cli, saved, tmp_path):
    kind = "<script>$\\x$"
    lists = [
        ServedList(f"l{user}", time.time() - 60, str(user), "1", arm, share, "/recommend", ["5"])
        for user, (arm, share) in enumerate([("main", 0.9), ("challenger", 0.1)] * 100)
    ]
    events = [LiveEvent(str(user), "5", kind=kind, value=2.0) for user in range(0, 200, 3)]
    with open_store(saved, write=True) as store:
        store.add_lists(lists)
        append(store, events)
    with pytest.warns(mindrec.MindrecWarning, match="50.0% of 200 users, but its share is 10.0%"):
        rows = mindrec.outcomes(saved, by="arm")
    assert rows.query("metric == 'click_rate'")["mean"].tolist() == [0.33, 0.34]

    out = cli("outcomes", "--model", saved, "--out", tmp_path / "page.html")[1]
    assert out.startswith(rows.attrs["verdict"])
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 2
    printed = json.loads(cli("outcomes", "--model", saved, "--json", "--since", "1h")[1])
    assert printed["comparison"] == rows.attrs["comparison"]
    assert cli("outcomes", "--model", saved, "--since", "10s")[0] == 2
