import numpy as np
import pandas as pd
import pytest

from mindrec import DataError, Recommender
from mindrec.data.features import Features, check_features
from mindrec.data.ids import Vocabulary


def features(**columns):
    frame = check_features(pd.DataFrame({"item_id": [1, 2, 3], **columns}), "item_id")
    return Features().merged(frame, "item_id", Vocabulary([3, 2, 1, 4])).fitted()


@pytest.mark.parametrize("tags", [["a|b", "a | b", None], [["a", "b"], ["a", "b"], []], [["a", "b"], "a|b", np.nan]])
def test_lists_in_any_form_share_one_unit_of_weight(tags):
    fitted = features(tags=tags)
    assert fitted.tokens == ["tags=a", "tags=b"]
    assert fitted.encode().weights.tolist() == [[0, 0], [0.5, 0.5], [0.5, 0.5], [0, 0]]


def test_integers_are_categories_floats_are_numbers_and_titles_are_neither():
    fitted = features(brand=[17, 17, 5], price=[1.0, np.nan, 3.0], title=["x", "x", "y"])
    assert fitted.tokens == ["brand=17"]
    assert fitted.titles.to_pylist() == ["y", "x", "x", None]
    assert fitted.encode().numbers.tolist() == [[1], [0], [-1], [0]]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([[1.0], [1.0, 2.0], [3.0]], "differ in length"),
        ([1.0, np.inf, 2.0], "infinite"),
        (["|".join("x" * 300)] * 3, "256"),
    ],
)
def test_unusable_features(column, cause):
    with pytest.raises(DataError, match=cause):
        features(odd=column)


def test_every_kind_survives_saving_and_updating(fit_small, small, tmp_path):
    rng, count = np.random.default_rng(0), len(small.items)
    items = small.items.assign(
        price=rng.random(count),
        brand=rng.integers(5, size=count),
        vector=list(rng.random((count, 3))),
        sale=rng.random(count) > 0.5,
        added=pd.date_range("2020", periods=count),
        blank=None,
        shelf=pd.Categorical(["top", "low"] * (count // 2)),
    )
    model = fit_small(options={"item_features": items})
    model.save(tmp_path)
    loaded = Recommender.load(tmp_path, device="cpu")
    assert loaded._fitted.table.equal(model._fitted.table)
    loaded.update(item_features=items[:2].assign(item_id=[901, 902], brand=77).drop(columns="price"))
    np.testing.assert_allclose(loaded._fitted.table[:100], model._fitted.table[:100], atol=1e-6)
    assert len(loaded.similar_items([901])) == 10
