import pandas as pd
import pytest

from mindrec import DataError, MindrecWarning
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
