"""Dislikes and returns: never learned from, and their items stay out of their users' lists."""

import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mindrec
from mindrec import ConfigError, DataError, Holdout, MindrecWarning, Recommender
from mindrec.data.batch import Events
from mindrec.data.interactions import Interactions

CONFIG = mindrec.Config(dim=8, epochs=1, window=8, batch_size=256, encoder_layers=0)
COLUMNS = ["user_id", "item_id", "timestamp", "event"]
END = 1_500_000_000
ITEMS = set(range(30))


def frame(*rows):
    return pd.DataFrame(rows, columns=COLUMNS)


def missing(model, user, **options):
    """The items that a list of everything leaves out."""
    who = {} if "history" in options else {"users": [user]}
    listed = model.recommend(**who, k=100, exclude_seen=False, **options)
    return ITEMS - set(listed["item_id"])


@pytest.fixture(scope="module")
def views():
    rng = np.random.default_rng(0)
    times = END - 600 * np.arange(1200)[::-1]
    return frame(
        *zip(
            rng.integers(60, size=1200),
            rng.integers(30, size=1200),
            times,
            ["view"] * 1200,
            strict=True,
        )
    )


@pytest.fixture(scope="module")
def fitted(views):
    """Every user dislikes item 3 in the end."""
    dislikes = frame(*((user, 3, END, "Dislike") for user in range(60)))
    log = pd.concat([views, dislikes])
    return Recommender(CONFIG, device="cpu").fit(log, negative_events="dislike")


@pytest.fixture
def model(fitted):
    return copy.copy(fitted)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=12),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_an_item_is_rejected_while_its_last_event_is_negative(clicks, timed, random):
    first = [(0, item, 0, "view") for item in range(3)] + [(1, 0, 0, "dislike")]
    rows = [
        (0, item, time, "dislike" if is_negative else "view")
        for time, (item, is_negative) in enumerate(clicks, 1)
    ]
    columns = COLUMNS if timed else ["user_id", "item_id", "event"]
    log = Interactions.of(frame(*first)[columns], negative_events="dislike")
    # With times, events may come in any order, and twice.
    arrivals = random.sample(rows, len(rows)) if timed else rows
    while arrivals:
        count = random.randint(1, 3)
        log = log.merge(Events.of_frame(frame(*arrivals[:count])[columns])).interactions
        arrivals = arrivals[count:]
    if timed:
        log = log.merge(Events.of_frame(frame(*rows[:3]))).interactions
    expected = {item for item, is_negative in dict(clicks).items() if is_negative}
    assert set(log.rejected(np.array([0]))[0]) == expected
    assert log.histories.event_count == 3 + sum(not is_negative for _, is_negative in clicks)


def test_dislikes_can_be_wound_back_to_an_earlier_time():
    kinds = ["view", "dislike", "view", "dislike"]
    log = Interactions.of(frame(*((1, 1, *each) for each in enumerate(kinds))), None, "dislike")
    rejected = [log.negatives_as_of(time).rejected(np.array([0])).event_count for time in range(4)]
    assert rejected == [0, 1, 0, 1]


def test_dislikes_teach_nothing(views, fitted):
    """The network, the trend and the co-clicks are all computed from the histories."""
    ours = fitted.engine.interactions.histories
    plain = Interactions.of(views).histories
    for column, expected in zip(ours.columns, plain.columns, strict=True):
        np.testing.assert_array_equal(column, expected)


def test_fresh_dislikes_change_no_one_elses_list(fitted, model):
    model.remember(frame(*((user, 9, END, "dislike") for user in range(1, 60))))
    pd.testing.assert_frame_equal(model.recommend([0], k=30), fitted.recommend([0], k=30))


@pytest.mark.parametrize("when", ["now", "live", "later"])
def test_a_disliked_item_is_in_no_list_of_its_user(fitted, when):
    assert missing(fitted, 1, when=when) == {3}
    assert 3 not in set(fitted.shelves([1], k=30, exclude_seen=False, when=when)["item_id"])
    assert 1 not in set(fitted.audience([3], exclude_seen=False, when=when)["user_id"])


def test_dislikes_hold_through_every_change(model, tmp_path):
    night = frame((1, 4, END + 1, "dislike"), (2, 3, END + 1, "view"), (99, 5, END + 1, "dislike"))
    model.remember(night).forget([0]).save(tmp_path)
    model = Recommender.load(tmp_path, device="cpu")
    assert model.engine.interactions.merge(Events.of_frame(night)).new == 0
    assert [missing(model, user) for user in (1, 2, 99)] == [{3, 4}, set(), {5}]
    model.update(frame((1, 3, END + 2, "view"), (2, 6, END + 2, "dislike")), on_worse="ignore")
    assert [missing(model, user) for user in (1, 2, 99)] == [{4}, {6}, {5}]
    model.forget([1]).remember(frame((1, 7, END + 3, "view")))
    assert missing(model, 1) == set()


def test_dislikes_in_a_given_history_or_context_count_too(fitted):
    history = frame((77, 1, END, "view"), (77, 2, END + 1, "dislike"))
    assert missing(fitted, 77, history=history) == {2}
    assert missing(fitted, 1, context=frame((1, 8, END + 1, "dislike"))) == {3, 8}
    with_dislike, without = (
        fitted.recommend(history=events, exclude=[2]) for events in (history, history[:1])
    )
    pd.testing.assert_frame_equal(with_dislike, without)


def test_a_misdated_dislike_can_still_be_lifted(model):
    with pytest.warns(MindrecWarning, match="dated far past"):
        model.remember(frame((1, 4, END * 1000, "dislike")))
    assert missing(model, 1) == {3, 4}
    assert missing(model.remember(frame((1, 4, END + 1, "view"))), 1) == {3}


def test_a_dislike_is_no_target(fitted):
    history = frame((70, 1, END, "view"), (71, 1, END, "view"))
    targets = frame(
        (70, 2, END + 1, "view"), (70, 4, END + 1, "dislike"), (71, 4, END + 1, "dislike")
    )
    scores = mindrec.evaluate(fitted, Holdout(history, targets), k=30)
    assert scores.index.tolist() == [70]
    assert scores.attrs["counts"]["targets"] == 1


@pytest.mark.parametrize("when", ["now", "later"])
def test_remembered_dislikes_of_the_held_out_period_change_no_score(views, model, when):
    targets = frame(*((user, 5, END + 1, "view") for user in range(60)))
    test = Holdout(views, targets)
    before = mindrec.evaluate(model, test, k=30, when=when, exclude_seen=False)
    model.remember(targets.assign(timestamp=END + 2, event="dislike"))
    after = mindrec.evaluate(model, test, k=30, when=when, exclude_seen=False)
    pd.testing.assert_frame_equal(after, before)


@pytest.mark.parametrize(
    ("kinds", "options", "error", "cause"),
    [
        (["view", "dislike"], {"negative_events": "dislik"}, ConfigError, "did you mean"),
        (["dislike"] * 2, {}, DataError, "nothing is left"),
        ([None] * 2, {}, DataError, "negative_events needs events with an event column"),
        (["view", "dislike"], {"target_events": "dislike"}, ConfigError, "both"),
    ],
)
def test_negative_events_that_cannot_work_are_refused(kinds, options, error, cause):
    log = frame(*((1, item, item, kind) for item, kind in enumerate(kinds)))
    with pytest.raises(error, match=cause):
        Recommender(CONFIG).fit(log, **{"negative_events": "dislike", **options})
