import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mindrec import DataError, Recommender
from mindrec.data.features import Features, check_features, words_of
from mindrec.data.ids import Vocabulary


def features(**columns):
    frame = check_features(pd.DataFrame({"item_id": [1, 2, 3], **columns}), "item_id")
    return Features().merged(frame, "item_id", Vocabulary([3, 2, 1, 4])).fitted()


@pytest.mark.parametrize(
    "tags", [["a|b", "a | b", None], [["a", "b"], ["a", "b"], []], [["a", "b"], "a|b", np.nan]]
)
def test_lists_in_any_form_share_one_unit_of_weight(tags):
    fitted = features(tags=tags)
    assert fitted.tokens == ["tags=a", "tags=b"]
    assert fitted.encoded.weights.tolist() == [[0, 0], [0.5, 0.5], [0.5, 0.5], [0, 0]]


def test_a_web_address_is_neither_a_token_nor_a_label():
    fitted = features(image=["https://shop.example/none.png"] * 3, brand=["a", "a", "b"])
    assert fitted.tokens == ["brand=a"]
    assert fitted.label_columns == ["brand"]


def test_integers_are_categories_floats_are_numbers_and_titles_are_neither():
    fitted = features(brand=[17, 17, 5], price=[1.0, np.nan, 3.0], title=["x", "x", "y"])
    assert fitted.tokens == ["brand=17"]
    assert fitted.columns["title"].to_pylist() == ["y", "x", "x", None]
    assert fitted.encoded.numbers.tolist() == [[1], [0], [-1], [0]]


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


@pytest.mark.parametrize(
    ("title", "words"),
    [
        ("RED Mug, red (2 pack)", ["red", "mug", "pack"]),
        ("Cre\u0300me br\u00fbl\u00e9e", ["crème", "brûlée"]),
        ("Зимняя шапка", ["зимняя", "шапка"]),
        ("हिंदी किताब।", ["हिंदी", "किताब"]),
        ("كِتَاب جديد", ["كِتَاب", "جديد"]),
        ("绿茶杯", ["绿茶", "茶杯", "杯"]),
        ("\uff35\uff33\uff22电线", ["usb", "电线", "线"]),
        (None, []),
    ],
)
def test_title_words_in_any_script(title, words):
    assert words_of(pa.array([title], pa.string())).to_pylist() == [words]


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
    assert loaded.engine.table.equal(model.engine.table)
    loaded.update(
        item_features=items[:2].assign(item_id=[901, 902], brand=77).drop(columns="price")
    )
    clicked = np.flatnonzero(model.engine.interactions.counts)
    np.testing.assert_allclose(loaded.engine.table[clicked], model.engine.table[clicked], atol=1e-6)
    assert len(loaded.similar_items([901])) == 10


@pytest.mark.parametrize(
    ("of", "columns", "cause"),
    [
        ("item", {"item_id": [1], "sku": ["a-1"]}, "its column 'sku' has the events' ids"),
        ("item", {"item_id": ["A1"]}, "letter case"),
        ("user", {"user_id": ["007"]}, "leading zeros"),
        ("user", {"user_id": [8]}, "such as 8, and the events have 7: .*--users-id-col"),
    ],
)
def test_features_of_other_ids_than_the_logs_are_refused_with_the_cause(of, columns, cause):
    events = pd.DataFrame({"user_id": 7, "item_id": ["a-1", "a-2"]})
    with pytest.raises(DataError, match=f"no {of} of {of}_features occurs.*{cause}"):
        Recommender().fit(events, **{f"{of}_features": pd.DataFrame(columns)})
