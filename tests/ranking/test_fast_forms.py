"""The array operations that are written for speed, each against its plain form."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from mindrec.data.linking import _running_maxima
from mindrec.data.overlay import Patch, as_draft, with_rows
from mindrec.data.sequences import Sequences, stable_order
from mindrec.ranking import sparse_rows
from mindrec.ranking.catalogue import ItemVectors
from mindrec.ranking.columns import log_of_one_plus
from mindrec.ranking.pairs import distinct_codes, largest_columns, top_places
from mindrec.ranking.recent import visit_lengths

generators = st.integers(0, 999).map(np.random.default_rng)


def random_rows(rng, items=30, longest=200):
    lengths = rng.integers(longest, size=6) * (rng.random(6) < 0.7)
    return Sequences.from_lengths(rng.integers(items, size=lengths.sum()), lengths)


@given(generators, st.sampled_from([0, 5, 256, 1023, 1024]), st.sampled_from([2, 52, 53, 54, 62]))
def test_stable_order(rng, count, bits):
    keys = rng.choice([-(2**bits), -1, 0, 1, 2**bits - 1], count)
    assert stable_order(keys).tolist() == np.argsort(keys, kind="stable").tolist()


@given(generators, st.sampled_from([0, 7, 900]), st.sampled_from([3, 5000, 10**6]))
def test_distinct_codes(rng, count, size):
    codes = rng.integers(size, size=count, dtype=np.int32)
    np.testing.assert_equal(distinct_codes(codes), np.unique(codes, return_inverse=True))


@given(generators, st.integers(1, 300))
def test_top_places(rng, k):
    pairs = random_rows(rng)
    scores = rng.choice([-np.inf, -2.5, -1e-9, 0, 1e-9, 3], pairs.event_count)
    table = pd.DataFrame({"row": pairs.rows(), "loss": -scores})
    best = table.sort_values(["row", "loss"], kind="stable").groupby("row").head(k)
    places, ranks = top_places(pairs, scores, k)
    assert places.tolist() == best.index.tolist()
    assert ranks.tolist() == best.groupby("row").cumcount().tolist()


@given(generators, st.integers(1, 25), st.sampled_from([0, -np.inf]), st.sampled_from([3, 1000]))
def test_largest_columns(rng, count, floor, levels):
    values = (rng.integers(levels, size=(4, 20)) - 1).astype(np.float32)
    values[rng.random(values.shape) < 0.3] = -np.inf
    found = largest_columns(values, count, floor)
    for row, own in enumerate(values):
        best = np.argsort(-own, kind="stable")[:count]
        assert found[row].tolist() == sorted(best[own[best] > floor])


@given(generators, st.sampled_from([None, 25.0, 40.0]))
def test_visit_lengths(rng, now):
    rows = random_rows(rng, longest=6)
    times = [np.sort(rng.integers(30, size=length)) for length in rows.lengths]
    expected = []
    for own in times:
        gaps = np.diff(own, append=own[-1:] if now is None else now)[: len(own)]
        expected.append(int(np.cumprod(gaps[::-1] < 5).sum()))
    histories = Sequences(rows.items, rows.offsets, np.concatenate(times))
    assert visit_lengths(histories, 5, now).tolist() == expected


@given(generators)
def test_running_maxima(rng):
    values = rng.choice([-1e18, 0.5, 7, np.inf], 300)
    groups = rng.integers(-1, 40, 300)
    assert _running_maxima(values, groups).tolist() == list(
        pd.Series(values).groupby(groups).cummax()
    )


@pytest.mark.parametrize("most_copied", [0, 10**6])
def test_weighted_sums_of_sparse_rows(most_copied, monkeypatch):
    monkeypatch.setattr(sparse_rows, "MAX_COPIED_ROWS", most_copied)
    rng = np.random.default_rng(0)
    table = (rng.random((30, 40)) * (rng.random((30, 40)) < 0.2)).astype(np.float32)
    rows = random_rows(rng)
    weights = rng.random(rows.event_count, np.float32)
    expected = np.zeros((len(rows), 40))
    np.add.at(expected, rows.rows(), weights[:, None] * table[rows.items])
    sums = sparse_rows.SparseRows.of_weighted_sums(sparse.csr_array(table), rows, weights)
    found = sums.at(np.arange(len(rows))[:, None], np.arange(40))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(("items", "longest"), [(25, 200), (30, 200), (30, 4)])
def test_products_of_pairs(items, longest):
    torch.manual_seed(0)
    table = torch.randn(30, 8)
    vectors = torch.randn(6, 3, 8)
    pairs = random_rows(np.random.default_rng(0), items, longest)
    expected = torch.einsum("pnd,pd->pn", vectors[pairs.rows()], table[pairs.items])
    found = ItemVectors(table[:25], table[25:]).products(vectors, pairs)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_log_of_one_plus():
    values = np.append(0, np.logspace(-12, 12, 200))
    np.testing.assert_allclose(log_of_one_plus(values), np.log1p(values), atol=1e-7, rtol=3e-7)


def test_a_draft_has_the_same_rows_and_copies_none():
    rng = np.random.default_rng(0)
    base = random_rows(rng)
    table, draft = base, as_draft(base)
    for rows in ([1, 4], [4, 7], [0]):
        patch = Patch(np.array(rows), random_rows(rng).take(np.arange(len(rows))))
        table, draft = (with_rows(each, 9, patch) for each in (table, draft))
    assert draft.layers[0] is base
    np.testing.assert_equal(draft.take(np.arange(9)).columns, table.columns)
    assert draft.event_count == table.event_count
