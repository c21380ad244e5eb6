"""New accounts and cookies in users' lists. pipelines/bad_nights.py measures it on real logs."""

import copy

import numpy as np
import pandas as pd
import pytest

from mindrec.data.batch import Events
from mindrec.data.interactions import Interactions
from mindrec.ranking.newcomers import MIN_NEW_ACCOUNTS, Newcomers

USERS = range(1, 41)
FAKES = range(5000, 5400)
MADE_UP = [9001, 9002, 9003]


def clicks(model, users, items, hours_ago=0):
    pairs = pd.MultiIndex.from_product([users, items], names=["user_id", "item_id"])
    moment = pd.Timestamp(model.engine.interactions.newest) - pd.Timedelta(hours=hours_ago)
    return pairs.to_frame(index=False).assign(timestamp=moment)


def listed(model):
    return model.recommend(USERS, when="live")["item_id"]


@pytest.mark.parametrize("column", ["user_id", "visitor_id"])
def test_newcomers_alone_put_no_item_into_users_lists_even_if_they_come_back(grocer_model, column):
    model = copy.copy(grocer_model)
    pushed = [min(set(range(1, 121)) - set(listed(model))), *MADE_UP]
    for hours_ago in (48, 0):
        model.remember(clicks(model, FAKES, pushed, hours_ago).rename(columns={"user_id": column}))
    assert {*pushed} <= set(model.recommend(history=[], when="live")["item_id"])
    assert not {*pushed} & set(listed(model))


def test_a_hit_takes_off_once_a_few_returning_users_join_in(grocer_model):
    few = copy.copy(grocer_model).remember(clicks(grocer_model, range(51, 56), [9001]))
    hit = copy.copy(few).remember(clicks(few, FAKES, [9001]))
    pair = pd.DataFrame({"user_id": [1], "item_id": 9001})
    assert hit.score(pair, when="live")["trend"][0] > few.score(pair, when="live")["trend"][0] + 0.5
    assert (listed(hit) == 9001).sum() > len(USERS) / 2


def test_scores_do_not_depend_on_whether_new_accounts_came_one_by_one(grocer_model):
    events = clicks(grocer_model, FAKES[: MIN_NEW_ACCOUNTS + 2], [7, 9001])
    pairs = pd.DataFrame({"user_id": 1, "item_id": [7, 8, 9001]})
    running = copy.copy(grocer_model)
    for _, own in events.groupby("user_id"):
        scores = running.remember(own).score(pairs, when="live")
    at_once = copy.copy(grocer_model).remember(events)
    fresh = at_once.engine.with_interactions(at_once.engine.interactions)
    at_once._engine = fresh
    np.testing.assert_allclose(
        scores["score"], at_once.score(pairs, when="live")["score"], atol=1e-3
    )


@pytest.mark.parametrize(("gap", "are_bounded"), [(60, False), (2 * 86_400, True)])
def test_new_accounts_count_in_full_where_accounts_do_not_return(gap, are_bounded):
    def events(users, times):
        pairs = pd.MultiIndex.from_product([users, times], names=["user_id", "timestamp"])
        return pairs.to_frame(index=False).assign(item_id=1)

    log = Interactions.of(events(USERS, [0, gap]))
    log = log.merge(Events.of_frame(events(FAKES, [gap]))).interactions
    assert Newcomers(log, 86_400).has_accounts == are_bounded
