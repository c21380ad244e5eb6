import datetime

import pandas as pd
import pytest

from mindrec import ConfigError, DataError, MindrecWarning
from mindrec.data.attributes import Attributes
from mindrec.data.cells import attributes_of, checked_cells, with_cells

pytestmark = pytest.mark.filterwarnings("error")


def set_in_turn(*frames):
    return with_cells(Attributes(), checked_cells(frames, {}))


def items(**columns):
    return pd.DataFrame({"item_id": [1, 2, 3], **columns})


def listed(model, user=1, **options):
    return set(model.recommend([user], k=200, exclude_seen=False, **options)["item_id"])


def test_text_in_a_numeric_attribute_is_refused_and_lists_go_on(own_grocer):
    own_grocer.set_items(items(stock=[1, 0, 2]))
    with pytest.raises(DataError, match=r"stock holds numbers.*'call us' for item 2"):
        own_grocer.set_items(items(Stock=["4", "call us", "0"]))
    assert listed(own_grocer, where="stock>0") == {1, 3}


@pytest.mark.parametrize(
    ("cells", "stored"),
    [([" 4", "", "0"], [4, None, 0]), (["+1.5", None, "1e2"], [1.5, None, 100])],
)
def test_numbers_written_as_text_stay_numbers(cells, stored):
    attributes = set_in_turn(items(stock=1), items(stock=cells))
    assert attributes.columns["stock"].to_pylist() == stored


def test_a_new_column_may_mix_numbers_and_text_but_says_so():
    with pytest.warns(MindrecWarning, match="size holds numbers except 'XL' for item 3"):
        attributes = set_in_turn(items(size=[38, 40, "XL"]))
    assert attributes.columns["size"].to_pylist() == ["38", "40", "XL"]


def test_where_matches_any_value_of_a_list(own_grocer):
    own_grocer.set_items(
        items(tags=[["gift", "blue"], ["blue"], ["Gift"]], sizes=[[38, 40], [], [40]])
    )
    assert listed(own_grocer, where="tags=gift") == listed(own_grocer, where="sizes=40") == {1, 3}


def test_available_among_features_withdraws_items_unless_it_is_no_flag():
    flags = attributes_of(items(Available=["yes", "0", ""]))
    assert flags.columns["available"].to_pylist() == [True, False, None]
    with pytest.warns(MindrecWarning, match="withdraws no item"):
        assert not attributes_of(items(available=[12, 0, 3])).columns
    with pytest.raises(DataError, match="soon"):
        attributes_of(items(available=[True, False, "soon"]))


DAY = datetime.date(2024, 3, 1)
NOON = datetime.datetime(2024, 3, 1, 12)


@pytest.mark.parametrize(
    ("name", "good", "bad", "named"),
    [
        ("price", 9.9, False, "false"),
        ("price", 9, DAY, "2024-03-01"),
        ("price", 9.9, "1e999", "'1e999'"),
        ("published", 1_700_000_000, False, "false"),
        ("published", "1700000000", "soon", "'soon'"),
        ("launch", DAY, "soon", "'soon'"),
        ("launch", "2024-03-01T12:00:00Z", "2024-02-30", "'2024-02-30'"),
        ("launch", NOON, 5, "5"),
        ("sale", True, "no", "'no'"),
        ("sale", True, 2, "2"),
    ],
)
def test_a_cell_of_another_type_is_refused_alone_or_among_good_ones(name, good, bad, named):
    first = items(**{name: good})
    with pytest.raises(DataError, match=f"{name} holds .* can't take {named} for item 2:"):
        set_in_turn(first, pd.DataFrame({"item_id": [2], name: [bad]}))
    with pytest.raises(DataError, match=f"{name} holds .* can't take .* for item 2:"):
        set_in_turn(first, items(**{name: pd.Series([good, bad, None], dtype=object)}))


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (9, 9.5, [9, 9.5, 9]),
        (2**62 + 1, 3.0, [2**62 + 1, 3, 2**62 + 1]),
        (True, "FALSE", [True, False, True]),
        (True, 0, [True, False, True]),
        ("a", 5, ["a", "5", "a"]),
        (NOON, "2024-03-01T14:00:00+02:00", [NOON] * 3),
        (DAY, "2024-03-01 12:00", [NOON.replace(hour=0), NOON, NOON.replace(hour=0)]),
        (float("nan"), "a", [None, "a", None]),
    ],
)
def test_a_cell_that_suits_its_column_is_converted(first, later, expected):
    attributes = set_in_turn(items(x=first), pd.DataFrame({"item_id": [2], "x": [later]}))
    assert attributes.columns["x"].to_pylist() == expected


def test_a_first_published_with_a_word_among_its_times_is_refused():
    with pytest.raises(DataError, match="'soon' for item 3"):
        attributes_of(items(published=["2024-03-01", "2024-03-02", "soon"]))


@pytest.mark.parametrize(("name", "good"), [("published", NOON), ("available", True)])
def test_the_features_of_an_update_are_checked_like_any_cells(own_grocer, name, good):
    engine = own_grocer.set_items(items(**{name: good})).engine
    with pytest.raises(DataError, match="'soon' for item 2"):
        own_grocer.update(item_features=items(**{name: [good, "soon", good]}))
    assert own_grocer.engine is engine


def test_a_type_changes_on_request_and_loses_no_cell(own_grocer):
    def sizes():
        shown = own_grocer.recommend(history=[], candidates=[1, 2, 3], attributes="size")
        return shown.sort_values("item_id")["size"].tolist()

    own_grocer.set_items(items(size=[38, 40, 42]))
    own_grocer.set_items(pd.DataFrame({"item_id": [3], "size": "XL"}), types={"Size": "text"})
    assert sizes() == ["38", "40", "XL"]
    with pytest.raises(DataError, match="size can't hold numbers while it has 'XL' for item 3"):
        own_grocer.set_items(types={"size": "number"})
    own_grocer.set_items(pd.DataFrame({"item_id": [3], "size": 44}), types={"size": "number"})
    assert sizes() == [38, 40, 44]


@pytest.mark.parametrize(
    ("types", "cause"),
    [
        ({"aile": "text"}, "did you mean 'aisle'"),
        ({"aisle": "numbr"}, "did you mean 'number'"),
        ("aisle", "types must be"),
    ],
)
def test_an_unknown_column_or_type_is_refused(own_grocer, types, cause):
    with pytest.raises(ConfigError, match=cause):
        own_grocer.set_items(types=types)


def test_a_word_in_a_column_of_text_breaks_no_rule_on_its_numbers_or_dates(own_grocer):
    frame = items(price=["5", "false", "7"], launch=["2024-04-09", "soon", "2020-01-01"])
    own_grocer.set_items(frame, types={"price": "text", "launch": "text"})
    assert listed(own_grocer, where="launch>now-30d") == {1}
    assert listed(own_grocer, where="launch<2024-01-01") == {3}
    assert set(own_grocer.recommend(history=[], k=2, value="price")["item_id"]) == {1, 3}


@pytest.mark.parametrize(
    ("first", "later"), [(0.5, [2**53 + 1, 1, 2]), (1, [str(2**53 + 1), "0.5", "2"])]
)
def test_a_long_whole_number_is_refused_where_it_would_be_rounded(first, later):
    with pytest.raises(DataError, match="for item 1, which would be rounded"):
        set_in_turn(items(x=first), items(x=later))


def test_a_first_fraction_is_refused_while_the_column_has_a_long_whole_number(own_grocer):
    own_grocer.set_items(items(x=[2**53 + 1, 1, 2]))
    with pytest.raises(DataError, match="for item 1, which would be rounded"):
        own_grocer.set_items(pd.DataFrame({"item_id": [2], "x": 0.5}))
    assert listed(own_grocer.set_items(items(x=[0.5, 1, 2])), where="x<1") == {1}


def test_dates_are_read_as_a_logs_are_and_a_doubt_is_refused():
    published = attributes_of(items(published=["13.03.2024", "1.3.2024", "2024年3月1日"]))
    assert published.columns["published"].to_pylist() == [DAY.replace(day=13), DAY, DAY]
    for cell, cause in ("1/3/2024", "day from month"), ("2024-03-01 12:00 CST", "several meanings"):
        with pytest.raises(DataError, match=f"in published, .*{cause}"):
            attributes_of(items(published=cell))


def test_a_name_is_the_title_wherever_a_description_stands():
    assert attributes_of(items(description="Holds tea", product_name="Pot")).title == "product_name"
