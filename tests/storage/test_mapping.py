"""A version keeps what is counted from its log, and its files are mapped rather than read."""

import copy
import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from mindrec import ModelError, expiry
from mindrec.data.ids import Vocabulary, visitor_token
from mindrec.data.overlay import Patch, differing_rows, with_rows
from mindrec.data.sequences import Sequences
from mindrec.ranking import changes
from mindrec.ranking.activity import Activity
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.newcomers import MIN_NEW_ACCOUNTS
from mindrec.storage import folder as folders
from mindrec.storage import mapping, model_files, saving
from tests.storage.helpers import lists, load, places_that_hold

END = pd.Timestamp("2024-04-10")
USERS = [1, 2, "leaver-17", 5000]


@pytest.fixture(autouse=True)
def every_file_is_mapped(monkeypatch):
    monkeypatch.setattr(mapping, "MIN_MAPPED_BYTES", 1)


def clicks(people, items, hours, column="user_id"):
    rows = pd.MultiIndex.from_product([people, items], names=[column, "item_id"])
    return rows.to_frame(index=False).assign(timestamp=END + pd.Timedelta(hours=hours))


@pytest.fixture(scope="module")
def learned(grocer_model):
    """Has learned visitors, a login, a text id and impressions."""
    model = copy.copy(grocer_model)
    model.remember(clicks(["a", "b", "c"], [7, 8, 9], 1, "visitor_id"))
    model.remember(clicks([2], [10], 2).assign(visitor_id="a"))
    shown = clicks([1, 2, "leaver-17"], [7, 30], 2.9)
    return model.update(clicks([1, 3, 4, "leaver-17"], [7, 141], 3), impressions=shown, epochs=1)


@pytest.fixture
def folder(learned, tmp_path):
    learned.save(tmp_path / "model")
    return tmp_path / "model"


def with_a_busy_hour(model):
    model.remember(clicks([3], [11], 4).assign(visitor_id="b"), impressions=clicks([1], [8], 4))
    for user in range(5000, 5002 + MIN_NEW_ACCOUNTS):
        model.remember(clicks([user], [7, 142], 5))
    return model


def recounted(model):
    """Returns a model that has worked everything out again from its log and its network."""
    engine = model.engine
    log = engine.interactions
    log = replace(log, users=Vocabulary(log.users.ids))
    fresh = copy.copy(model)
    fresh._engine = engine.of(engine.trained, log, engine.rules.attributes, replace(engine.ranking))
    return fresh


def assert_same_scores(model, expected):
    pairs = pd.MultiIndex.from_product([USERS, [7, 8, 30, 141]], names=["user_id", "item_id"])
    for when in ("now", "live", "later"):
        scores = (
            each.score(pairs.to_frame(index=False), when=when, on_unknown="ignore")
            for each in (model, expected)
        )
        pd.testing.assert_frame_equal(*scores, atol=1e-3)


def never_counting():
    return mock.patch.object(Activity, "of", side_effect=AssertionError("the log was counted"))


@pytest.mark.parametrize("has_unlearned", [False, True])
def test_stored_state_equals_state_recounted_from_the_log(learned, tmp_path, has_unlearned):
    model = copy.copy(learned)
    model.recommend([1])
    (with_a_busy_hour(model) if has_unlearned else model).save(tmp_path)
    with never_counting():
        loaded = load(tmp_path)
        stored = loaded.engine.activity.to_stored()
    fresh = recounted(loaded).engine
    np.testing.assert_equal(stored, fresh.activity.to_stored())
    assert any(name.startswith("returning.Trend") for name in stored)
    for name in ("counts", "span", "_start", "_witness_window", "_witnesses"):
        np.testing.assert_equal(
            vars(loaded.engine.interactions)[name], getattr(fresh.interactions, name)
        )
    assert loaded.engine.table.equal(fresh.table)
    for features in (loaded.engine.trained.item_features, loaded.engine.trained.user_features):
        np.testing.assert_equal(features.encoded, replace(features).encoded)
    assert_same_scores(loaded, recounted(model))
    assert lists(pickle.loads(pickle.dumps(loaded))) == lists(loaded)


def test_the_large_arrays_lie_in_the_files(folder):
    engine = load(folder).engine
    files = [np.frombuffer(content, np.uint8) for content in folders._MAPPED]
    arrays = [
        engine.interactions.histories.items,
        engine.interactions.users._parts[0].keys,
        engine.table.numpy(),
        engine.trained.network.items.ids.weight.numpy(),
        engine.ranking.neighbours.data,
        engine.ranking.neighbours.indices,
        engine.ranking.links.keys,
        engine.activity.returning[Trend].users.stored.base,
        engine.stored_interests.table.base,
    ]
    for number, array in enumerate(arrays):
        assert any(np.may_share_memory(array, file) for file in files), number


def test_live_events_and_a_crowd_of_new_accounts_need_no_recount(folder):
    with never_counting():
        model = with_a_busy_hour(load(folder))
        assert model.engine.activity.newcomers.has_accounts
        lists(model)
    assert_same_scores(model, recounted(model))


def test_going_back_to_the_learned_events_needs_no_recount(folder):
    model = load(folder)
    expected = recounted(model)
    model.remember(clicks(range(20, 30), [7, 8], 9)).remember(clicks([1], [30], -50))
    with never_counting():
        model._engine = model.engine.as_of(-np.inf)
        lists(model)
    assert_same_scores(model, expected)


def test_counts_outlive_the_expiry_of_visitors_ids(folder, monkeypatch):
    engine = load(folder).engine
    monkeypatch.setattr(expiry, "_horizon", lambda log: log.newest)
    expired = expiry.without_absent_ids(engine)
    assert expired.interactions.users.codes([visitor_token("c")]) == [-1]
    counted = expired.with_interactions(expired.interactions).activity.to_stored()
    np.testing.assert_equal(expired.activity.to_stored(), counted)


def test_the_count_does_not_depend_on_the_size_of_its_blocks(learned, monkeypatch):
    whole = recounted(learned).engine.activity.to_stored()
    monkeypatch.setattr(changes, "EVENTS_PER_BLOCK", (300, 300))
    for name, array in recounted(learned).engine.activity.to_stored().items():
        np.testing.assert_allclose(array, whole[name], atol=1e-4, err_msg=name)


def test_another_release_counts_again(folder, monkeypatch):
    expected = lists(load(folder))
    monkeypatch.setattr(model_files, "__version__", "9.0.0")
    with mock.patch.object(Activity, "of", side_effect=Activity.of) as count:
        assert lists(load(folder)) == expected
    assert count.called


def test_forget_reaches_the_stored_ids_and_counts_and_spares_a_running_model(folder):
    running = load(folder)
    before = lists(running)
    expected = recounted(load(folder).forget(["leaver-17"]))
    (derived,) = folder.glob("derived-*")
    assert derived.name in places_that_hold("leaver-17", folder)
    saving.forget_users(folder, ["leaver-17"])
    assert not derived.exists()
    assert places_that_hold("leaver-17", folder) == []
    np.testing.assert_equal(
        load(folder).engine.activity.to_stored(), expected.engine.activity.to_stored()
    )
    assert lists(running) == before
    assert_same_scores(with_a_busy_hour(running), recounted(running))


@pytest.mark.parametrize("name", ["derived", "histories", "interests"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_damaged_file_is_neither_loaded_nor_saved_as_a_good_one(folder, name, is_cut):
    model = load(folder)
    (path,) = folder.glob(f"{name}-*")
    with path.open("r+b") as file:
        file.truncate(0) if is_cut else file.write(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(ModelError, match=f"damaged: {path.name}"):
        load(folder)
    with pytest.raises(ModelError, match="damaged since the model was loaded"):
        model.save(folder.with_name("copy"))


def test_arrays_are_read_as_the_library_reads_them():
    arrays = {f"a{n}": np.arange(6).reshape(2, 3).T.astype(kind) for n, kind in enumerate("?Bilfd")}
    arrays |= {"one": np.array(2**62), "none": np.zeros((3, 0))}
    content = mapping.as_safetensors(arrays)
    for read in (mapping.arrays_in(content), safetensors.numpy.load(content)):
        for name, array in arrays.items():
            np.testing.assert_array_equal(read[name], array, strict=True)


numbers = st.integers(-3, 3) | st.sampled_from([2**63 - 1, -(2**63)])
ids = numbers | st.sampled_from(["1", "2.0", "007", "é", "x" * 40, *map(visitor_token, "ab")])


@given(st.lists(numbers | ids, min_size=1, max_size=8, unique=True), st.lists(ids, max_size=30))
def test_stored_ids_answer_as_a_vocabulary_in_memory_does(held, asked):
    plain = Vocabulary(np.array(held, object))
    stored = Vocabulary.from_stored("ids", plain.to_stored("ids"))
    more = pd.Series(["new", visitor_token("c")], dtype=object)
    with mock.patch("mindrec.data.ids._GROWTH", 0):
        pairs = [(stored, plain), (stored.extended(more), plain.extended(more))]
    for got, expected in pairs:
        codes = np.arange(len(expected))[::-1]
        for values in (asked, np.array([*held, *asked, "new"], object), np.arange(-3, 3)):
            assert got.codes(values).tolist() == expected.codes(values).tolist()
        assert got.ids_of(codes).tolist() == expected.ids_of(codes).tolist()
        assert got.are_visitors(codes).tolist() == expected.are_visitors(codes).tolist()
        assert got.to_arrow() == expected.to_arrow()


def test_the_rows_that_differ_are_found_with_or_without_patches():
    old = Sequences.from_lengths(np.arange(30_000), [3] * 10_000)
    patch = Patch(
        np.array([4, 9, 10_001]), Sequences.from_lengths(np.array([12, 13, 0, 5]), [3, 0, 1])
    )
    new = with_rows(old, 10_003, patch)
    assert differing_rows(old, new).tolist() == [4, 9, 10_001]
    assert new.layers[1]  # it was not folded to find them
    assert differing_rows(old, new.folded()).tolist() == [4, 9, 10_001]
