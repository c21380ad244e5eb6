"""Visitors, logins and what they do to histories, trends and the model's size."""

import copy
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindrec
from mindrec import DataError, MindrecWarning, expiry
from mindrec.data.batch import Events
from mindrec.data.clock import DAY
from mindrec.data.events import as_events
from mindrec.data.ids import visitor_token
from mindrec.data.interactions import Interactions
from mindrec.models.request import Request
from mindrec.ranking.features.trend import Trend
from mindrec.storage import facts
from tests.storage.helpers import history, load, places_that_hold

COLUMNS = ["user_id", "visitor_id", "item_id", "timestamp"]


@pytest.fixture
def own(model):
    return copy.copy(model)


def clicks(model, *rows, after=0):
    """Returns events of (user, visitor, item), a second apart, that follow the model's newest."""
    start = model.engine.interactions.newest + after + 1
    timed = [(*row, start + place) for place, row in enumerate(rows)]
    return pd.DataFrame(timed, columns=COLUMNS).astype({"user_id": "Int64"})


def anonymous(model, visitor):
    return history(model, visitor_token(visitor))


def listed(model, *users, **options):
    return model.recommend(*users, **options)["item_id"].tolist()


def trend(model, item, **who):
    pairs = pd.DataFrame([who | {"item_id": item}])
    return model.score(pairs, when="live", on_unknown="ignore")["trend"].item()


def test_an_event_with_only_a_visitor_counts_at_once_for_them_and_in_the_trends(own):
    before = trend(own, 7, visitor_id="someone else")
    own.remember(clicks(own, (None, "c-1", 7), (None, "c-1", 8)).drop(columns="user_id"))
    result = own.recommend(visitors=["c-1"], when="now")
    assert result["item_id"].tolist() == listed(own, history=[7, 8], when="now")
    assert result["user_id"].isna().all()
    assert set(result["visitor_id"]) == {"c-1"}
    assert trend(own, 7, visitor_id="someone else") != before


def test_the_default_is_the_next_click_during_a_visit_and_live_after_it(own):
    def default_is(when, *users):
        asked = (own.recommend(*users, visitors=["c"], when=each) for each in (None, when))
        return next(asked).equals(next(asked))

    own.remember(clicks(own, (None, "c", 7), (None, "c", 8)))
    assert [default_is("now"), default_is("now", [1]), default_is("live")] == [True, True, False]
    own.remember(clicks(own, *((user, None, 1) for user in range(2, 6)), after=3600))
    assert [default_is("live"), default_is("live", [1]), default_is("now")] == [True, True, False]


def test_visitors_and_users_are_separate_sets_of_ids(own):
    before = history(own, 1)
    own.remember(clicks(own, (None, 1, 7)))
    assert (history(own, 1), anonymous(own, "1")) == (before, [7])
    assert own.recommend([1])["user_id"].dtype == np.int64
    assert own.user_vectors()["user_id"].dtype == np.int64
    assert own.audience([8], k=999)["user_id"].dtype == np.int64


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.filterwarnings("ignore:the model's times are")
def test_a_login_gives_the_user_the_events_so_far_and_the_visitor_starts_empty(
    own, timed, together
):
    before = history(own, 1)
    rows = clicks(own, (None, "c", 7), (None, "c", 8), (1, "c", 9), (None, "c", 10))
    rows = rows if timed else rows.drop(columns="timestamp")
    for part in [rows[:3]] if together else [rows[:2], rows[2:3]]:
        own.remember(part)
    assert (history(own, 1), anonymous(own, "c")) == ([*before, 7, 8, 9], [])
    assert listed(own, visitors=["c"]) == listed(own, visitors=["never seen"])
    own.remember(rows[3:])
    assert (history(own, 1), anonymous(own, "c")) == ([*before, 7, 8, 9], [10])


def test_a_question_with_both_has_both_histories_by_time_and_writes_nothing(own):
    rows = clicks(own, (None, "c", 7), (1, None, 8), (None, "c", 9))
    as_one_user = copy.copy(own).remember(rows.assign(user_id=1, visitor_id=None))
    engine = own.remember(rows).engine
    # The two models' trends and links differ, since a visitor counts in those only within bounds.
    pd.testing.assert_frame_equal(
        own.recommend([1], visitors=["c"], when="vectors").drop(columns="visitor_id"),
        as_one_user.recommend([1], when="vectors"),
    )
    asked = Request(users=[1], visitors=["c"], when="now").encode(engine)
    assert (
        asked.query.histories[0].tolist() == as_one_user.engine.interactions.histories[0].tolist()
    )
    assert own.engine is engine
    both = own.recommend([1, None, 2], visitors=["c", "c", None], k=1)
    assert both["user_id"].tolist() == [1, pd.NA, 2]
    assert both["visitor_id"].tolist()[:2] == ["c", "c"]


@pytest.mark.parametrize("question", ["explain", "shelves", "interests", "user_vectors"])
def test_every_question_takes_a_visitor(own, question):
    own.remember(clicks(own, (None, "c", 7), (None, "c", 8)))
    assert set(getattr(own, question)(visitors=["c"], on_unknown="raise")["visitor_id"]) == {"c"}


def test_unusable_ids_are_refused_by_name(own):
    with pytest.raises(DataError, match="1 rows of events have neither"):
        own.remember(clicks(own, (None, "c", 7), (None, "", 8)))
    with pytest.raises(DataError, match="taken in pairs"):
        own.recommend([1, 2], visitors=["c"])


@given(
    st.lists(st.tuples(st.sampled_from([None, None, 1, 2]), st.sampled_from("ab")), min_size=1),
    st.randoms(use_true_random=False),
)
def test_each_event_goes_to_the_next_login_however_the_rows_are_batched(rows, random):
    table = [(user, visitor, place, place + 10) for place, (user, visitor) in enumerate(rows)]
    expected = {}
    for place, (_, visitor) in enumerate(rows):
        logins = [user for user, same in rows[place:] if same == visitor and user]
        expected.setdefault(logins[0] if logins else visitor_token(visitor), []).append(place)

    def events(part):
        return as_events(pd.DataFrame(part, columns=COLUMNS))

    log = Interactions.of(events([(9, None, 0, 0), (9, None, 0, 5)]))
    cuts = sorted({0, len(table), *(random.randrange(len(table)) for _ in range(3))})
    # The last batch sends everything again.
    for start, end in [*pairwise(cuts), (0, len(table))]:
        log = log.merge(Events.of_frame(events(table[start:end]))).interactions
    assert log.histories.event_count == 2 + len(table)
    for owner, items in expected.items():
        (code,) = log.users.codes([owner])
        assert log.items.ids_of(log.histories[code]).tolist() == items


def test_an_anonymous_event_that_comes_late_still_goes_to_the_user(own):
    rows = clicks(own, (None, "c", 7), (1, "c", 8))
    own.remember(rows[1:]).remember(rows[:1])
    assert (history(own, 1)[-2:], anonymous(own, "c")) == ([7, 8], [])


def test_after_a_login_the_scores_are_those_of_a_fresh_count(own, tmp_path):
    own.update(clicks(own, (None, "c", 7), (None, "c", 8)), on_worse="ignore")
    pairs = pd.DataFrame({"user_id": 2, "item_id": range(1, 30)})
    for asked in (pairs, pairs.assign(user_id=None, visitor_id="d")):
        own.score(asked, when="live")  # so that the counts exist, and must follow
    own.remember(clicks(own, (None, "d", 7), (1, "c", 9))).save(tmp_path)
    for asked in (pairs, pairs.assign(user_id=None, visitor_id="d")):
        running, fresh = (each.score(asked, when="live") for each in (own, load(tmp_path)))
        np.testing.assert_allclose(running["score"], fresh["score"], atol=1e-3)


def test_first_visits_alone_put_no_item_into_users_lists(grocer_model):
    model = copy.copy(grocer_model)
    users = range(1, 41)
    lists = model.recommend(users, when="live")
    unlisted = min(set(range(1, 121)) - set(lists["item_id"]))
    cookies = [f"fake {n}" for n in range(2000)]
    newest = pd.Timestamp(model.engine.interactions.newest)
    rush = pd.DataFrame({"visitor_id": cookies, "timestamp": newest})
    for item in (lists["item_id"].mode()[0], unlisted, 9001):
        model.remember(rush.assign(item_id=item))
    assert {unlisted, 9001} <= set(listed(model, visitors=["guest"]))
    assert not {unlisted, 9001} & set(listed(model, users, when="live"))
    assert not {unlisted, 9001} & set(listed(model, users, visitors=list(users)))


# Forgetting.


def test_forgetting_a_user_erases_what_was_linked_and_keeps_it_out(own, small, tmp_path):
    rows = clicks(own, (None, "c", 7), (1, "c", 8), (None, "c", 9), (2, "c", 10), (None, "c", 11))
    own.remember(rows[:1]).save(tmp_path)  # a version that knows of no link
    load(tmp_path).update(rows[1:], on_worse="ignore").save(tmp_path)
    load(tmp_path).forget([1]).save(tmp_path)
    assert anonymous(load(tmp_path, version=1), "c") == []

    again = pd.concat([small.events, rows.drop(index=1)])
    with pytest.warns(MindrecWarning) as caught:
        remembered = load(tmp_path).remember(rows.drop(index=1))
        refitted = load(tmp_path).fit(again, on_epoch=lambda _: True)
        kept = facts.drop_erased(tmp_path, mindrec.Dataset(again)).events
    assert sum("1 anonymous events" in str(each.message) for each in caught) == 3
    assert kept["item_id"].tolist()[-3:] == [9, 10, 11]
    for model in (remembered, refitted):
        assert history(model, 2)[-2:] == [9, 10]
        assert len(history(model, 2)) == len(history(own, 2)) + 2
        assert (history(model, 1), anonymous(model, "c")) == ([], [11])


def test_forgetting_a_visitor_leaves_what_a_login_gave_to_a_user(own, tmp_path):
    rows = clicks(own, (None, "c", 7), (1, "c", 8), (None, "c", 9))
    own.remember(rows).save(tmp_path)
    load(tmp_path).forget(visitors=["c"], on_unknown="raise").save(tmp_path)
    assert places_that_hold(visitor_token("c"), tmp_path) == []
    with pytest.warns(MindrecWarning, match="left out 2 events"):
        model = load(tmp_path).remember(rows)
    assert (history(model, 1), anonymous(model, "c")) == (history(own, 1), [])
    assert model.engine.interactions.users.codes([visitor_token("c")]) == [-1]


def test_a_link_outlives_a_retraining_on_a_file_that_lacks_it(own, small, fit_small, tmp_path):
    rows = clicks(own, (None, "c", 7), (1, "c", 8))
    own.remember(rows).save(tmp_path)
    fit_small(pd.concat([small.events, rows[:1]]), epochs=1).save(tmp_path, on_worse="ignore")
    assert (history(load(tmp_path), 1)[-1], anonymous(load(tmp_path), "c")) == (7, [])


# Logs with both columns.


def test_a_log_with_both_columns_loses_no_row_in_a_split_a_fit_or_a_folder(small, tmp_path):
    events = small.events.sort_values("timestamp")
    is_known = (events["user_id"] % 2 == 0) & (events.groupby("user_id").cumcount() == 3)
    events = events.assign(
        visitor_id="c" + events["user_id"].astype(str), user_id=events["user_id"].where(is_known)
    )
    train, test = mindrec.split(events)
    assert len(train) + len(test.targets) == len(events)
    model = mindrec.Recommender(mindrec.Config(dim=8, epochs=1), device="cpu").fit(train)
    assert len(mindrec.evaluate(model, test)) > 100
    model.remember(test.targets).save(tmp_path)
    model = load(tmp_path)
    for user in (1, 2):
        own = events.loc[events["visitor_id"] == f"c{user}", "item_id"].tolist()
        linked = 4 if user == 2 else 0
        assert (history(model, user), anonymous(model, f"c{user}")) == (own[:linked], own[linked:])
    assert places_that_hold("c117", tmp_path) == []


# Any id.


def test_text_ids_join_whole_numbers_which_stay_numbers(own, tmp_path):
    rows = pd.DataFrame({"user_id": ["ann", "1"], "item_id": ["sku-1", "007"]})
    own.remember(rows.assign(timestamp=own.engine.interactions.newest))
    own.set_items(pd.DataFrame({"item_id": ["sku-2"]}).assign(stock=1)).save(tmp_path)
    for model in (own, load(tmp_path), load(tmp_path).update(on_worse="ignore")):
        asked = ["sku-1", "sku-2", 7, "007"]
        result = model.recommend([2, "ann"], when="live", candidates=asked, exclude_seen=False)
        assert set(result["user_id"]) == {2, "ann"}
        assert set(result["item_id"]) == set(asked)


# Expiry.


def test_one_click_visitors_beyond_the_limit_leave_only_their_trend(own, monkeypatch, tmp_path):
    rows = clicks(own, *((None, f"c{n}", 7 + n % 3) for n in range(300)))
    whole = copy.copy(own).update(rows, on_worse="ignore").engine
    monkeypatch.setattr(expiry, "MAX_SINGLES", 10)
    own.update(rows, on_worse="ignore").save(tmp_path)
    model = load(tmp_path)
    assert len(model.engine.interactions.users) == len(whole.interactions.users) - 290
    assert (anonymous(model, "c289"), anonymous(model, "c290")) == ([], [9])
    with pytest.warns(MindrecWarning, match="left out 290 anonymous events"):
        model.remember(rows)
    items = np.arange(len(whole.table))
    counts = [each.activity.value[Trend].users.at(items) for each in (model.engine, whole)]
    np.testing.assert_allclose(*counts, atol=1e-6)


def test_visitors_who_stay_away_expire_and_what_they_taught_stays(own):
    own.set_retention(visitors="30d")
    rows = clicks(own, (None, "a", 7), (None, "b", 8), (None, "b", 9), (1, "c", 7), (None, "c", 8))
    own.update(rows, on_worse="ignore")
    events = own.engine.interactions.histories.event_count
    crowd = [(user, None, 1) for user in range(2, 14)]
    own.update(clicks(own, *crowd, after=29 * DAY), on_worse="ignore")
    assert [anonymous(own, name) for name in "abc"] == [[7], [8, 9], [8]]
    users = own.engine.activity.value[Trend].users.at(own.engine.interactions.item_codes([7, 8, 9]))
    own.update(clicks(own, *crowd, after=2 * DAY), on_worse="ignore")
    assert [anonymous(own, name) for name in "abc"] == [[], [], []]
    log = own.engine.interactions
    assert log.histories.event_count == events + 2 * len(crowd) - 1
    later = own.engine.activity.value[Trend].users.at(log.item_codes([7, 8, 9]))
    assert later[:, -1] == pytest.approx(users[:, -1])
    # The link is a fact, and stays.
    assert log.links.take(log.users.codes([visitor_token("c")])).items == log.users.codes([1])
