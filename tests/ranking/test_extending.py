"""A new feature is one class and a new `when` is one row: nothing else has to know of them."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

from mindrec import Config, Recommender
from mindrec.data.sequences import Sequences
from mindrec.ranking import features, targets
from mindrec.ranking.columns import Columns
from mindrec.ranking.features import Feature
from mindrec.ranking.tables import RowTable
from mindrec.ranking.whens import WHENS, When

START = pd.Timestamp("2024-01-01")
ITEMS = 400
USERS = list(range(50))


@dataclass(frozen=True, eq=False)
class Sequel(Feature):
    """Whether an item's code follows that of the item that the user took last."""

    term = "sequel"

    last: RowTable

    @classmethod
    def empty(cls, basis):
        return cls(RowTable.of(np.zeros(0, np.int32), -1))

    def after(self, change):
        has_events = change.after.lengths > 0
        items = change.after.items[change.after.offsets[1:][has_events] - 1]
        return replace(self, last=self.last.with_rows(change.users[has_events], items))

    def pair_columns(self, pairs):
        sequels = self._sequels(pairs.users)[pairs.rows]
        return Columns.of({"sequel.next": pairs.items.codes == sequels})

    def candidates(self, users, depth, eligible):
        return Sequences.from_table(self._sequels(users)[:, None])

    def reasons(self, listed):
        for place in np.flatnonzero(listed.terms[self.term] > 0):
            yield place, "the next episode"

    def _sequels(self, users):
        return (self.last[users.codes] + 1) % ITEMS


@pytest.fixture(scope="module")
def episodes():
    """Each user watches a few episodes in order. The first user gives the items their codes."""
    rng = np.random.default_rng(0)
    rows = [(-1, item, 0.0) for item in range(ITEMS)]
    for user in range(300):
        days = np.sort(rng.uniform(1, 100, 5))
        items = (rng.integers(ITEMS) + np.arange(5)) % ITEMS
        rows += [(user, item, day) for item, day in zip(items, days, strict=True)]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    return events.assign(timestamp=START + pd.to_timedelta(events["timestamp"], "D"))


@pytest.fixture
def with_sequels():
    features.FEATURES.append(Sequel)
    yield
    features.FEATURES.remove(Sequel)


def fitted(events):
    return Recommender(Config(dim=8, epochs=1), device="cpu").fit(events)


@pytest.mark.usefixtures("with_sequels")
def test_a_new_feature_is_fitted_served_explained_and_saved(episodes, tmp_path):
    model = fitted(episodes)
    assert model.engine.ranking.weights["live"].personal["sequel.next"] > 1

    jumps = pd.DataFrame({"user_id": USERS, "item_id": np.arange(len(USERS)) * 7})
    model.recommend(USERS, when="live")  # the counts exist from now on, and must be kept up
    model.remember(jumps.assign(timestamp=START + pd.Timedelta(days=100)))
    # The network and `together` have learned what follows the users' earlier episodes, not these.
    listed = model.recommend(USERS, k=5, when="live")
    sequels = listed.merge(jumps.assign(item_id=jumps["item_id"] + 1))
    assert len(sequels) == len(USERS)
    explained = model.explain([0], k=5, when="live", reasons=True).groupby("item_id")["reason"]
    assert "the next episode" in explained.first()[1]

    scored = model.score(sequels[["user_id", "item_id"]], when="live")
    assert (scored["sequel"] > 1).all()
    terms = scored[["interest", "trend", "repeat", "together", "sequel", "boost"]]
    np.testing.assert_allclose(terms.sum(axis=1), sequels["score"], atol=1e-4)

    model.save(tmp_path)
    loaded = Recommender.load(tmp_path, device="cpu")
    pd.testing.assert_frame_equal(loaded.recommend(USERS, k=5, when="live"), listed, atol=1e-4)


def test_a_model_from_before_a_feature_gives_the_same_lists(grocer_model, tmp_path, request):
    expected = grocer_model.recommend(USERS[1:], when="live")
    copy.copy(grocer_model).save(tmp_path)
    request.getfixturevalue("with_sequels")
    loaded = Recommender.load(tmp_path, device="cpu")
    pd.testing.assert_frame_equal(loaded.recommend(USERS[1:], when="live"), expected, atol=1e-4)


def test_a_new_when_is_fitted_on_its_own_targets_and_can_be_asked(grocer, monkeypatch, tmp_path):
    def first_items(period):
        """Whoever visits is taken to want their first item again."""
        examples = targets.visits(period)
        histories = period.log.histories
        firsts = histories.items[histories.offsets[examples.users]]
        return examples._replace(targets=Sequences.from_table(firsts[:, None]))

    monkeypatch.setitem(WHENS, "again", When(name="again", help="repeats", targets=first_items))
    fitted(grocer.events).save(tmp_path)
    model = Recommender.load(tmp_path, device="cpu")

    def share_of_first_items(when):
        listed = model.recommend(USERS[1:], k=3, when=when, exclude_seen=False)
        oldest = grocer.events.sort_values("timestamp", kind="stable").groupby("user_id").head(1)
        return len(listed.merge(oldest, on=["user_id", "item_id"])) / len(USERS[1:])

    assert share_of_first_items("again") > share_of_first_items("live") + 0.3
