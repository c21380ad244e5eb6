"""Product exports of shop systems, and filters on what they hold."""

import datetime

import pyarrow as pa
import pytest

from mindrec import DataError, MindrecWarning, read_dataset, read_features
from mindrec.io import read_attributes
from mindrec.io.filters import Condition

pytestmark = pytest.mark.filterwarnings("error::mindrec.MindrecWarning")

VARIANTS = """\
Handle,Title,Vendor,Tags,Variant SKU,Variant Inventory Qty,Variant Barcode,Image Src
boot,Boot,Acme,"wet, rubber",B-1,3,111,https://example.com/1.jpg
boot,,,,B-2,0,,
boot,,,,,,,https://example.com/2.jpg
cap,Cap,,sun,C-1,5,,
"""
PATHS = """\
ID,Name,Categories,Tags,Brand
1,"Cup > Mug, blue","Home > Cups, Home > Pots\\, Pans, Sale","gift,blue","Smith, Jones"
2,Hoe,Garden,,Acme
"""


@pytest.mark.parametrize("reader", [read_features, read_attributes])
def test_variants_share_their_products_cells_but_not_each_others(read, reader):
    items = read(VARIANTS, reader).set_index("item_id")
    assert items.index.tolist() == ["B-1", "B-2", "C-1"]
    assert items.loc["B-2", ["Title", "Vendor", "Tags"]].tolist() == ["Boot", "Acme", "wet|rubber"]
    assert items["Variant Inventory Qty"].astype(int).tolist() == [3, 0, 5]
    assert items["Variant Barcode"].isna().tolist() == [False, True, True]
    assert items["Vendor"].isna().tolist() == [False, False, True]


def test_a_log_of_handles_gets_a_row_for_each_product(write):
    with pytest.warns(MindrecWarning, match="first variant's 'Variant SKU', 'Variant Inv"):
        data = read_dataset(write("log", "user,item\n1,cap\n"), items=write("items", VARIANTS))
    assert data.items[["item_id", "Title"]].to_numpy().tolist() == [
        ["boot", "Boot"],
        ["cap", "Cap"],
    ]


def test_a_variant_without_a_sku_is_counted(read):
    with pytest.warns(MindrecWarning, match=r"1 \(no item id\)"):
        assert read(VARIANTS.replace("B-1", ""), read_features)["Title"].tolist() == ["Boot", "Cap"]


def test_paths_and_tags_become_several_categories(read):
    assert read(PATHS, read_features).iloc[0].tolist() == [
        1,
        "Cup > Mug, blue",
        "Home|Home > Cups|Home > Pots, Pans|Sale",
        "gift|blue",
        "Smith, Jones",
    ]


def test_a_comma_within_one_path_separates_nothing(read):
    feed = "id\tproduct_type\n1\tHome > Dining, Bar\n"
    assert read(feed, read_features)["product_type"][0] == "Home|Home > Dining, Bar"


def test_a_code_beside_a_number_is_a_currency_only_in_a_price(read):
    with pytest.warns(MindrecWarning, match="'model' is taken as categories"):
        items = read("id,sale_price,model\n1,5 USD,GTX 970\n2,,GTX 980\n", read_features)
    assert items.iloc[0].tolist() == [1, 5.0, "GTX 970"]


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ("c=home", [0, 1]),
        ("c=Cups", [0, 2]),
        ("c=Home > Cups", [0]),
        ("c=Sale,Garden", [0, 2]),
        ("c!=Cups", [1, 3, 4, 5]),
        ("c=in stock", [4]),
        ("availability=in stock", [4, 5]),
        ("availability=in_stock", [4, 5]),
    ],
)
def test_a_condition_matches_a_tag_a_path_or_one_level(condition, rows):
    cells = ["Home|Home > Cups|Sale", "Home", "Garden > Cups", None, "in stock", "in_stock"]
    assert Condition.parse(condition).holds_for_items(pa.array(cells)).nonzero()[0].tolist() == rows


def test_a_word_among_numbers_meets_no_comparison():
    stock = pa.array(["4", "call us", "0", "2 weeks"])
    assert Condition.parse("stock>0").holds_for_items(stock).tolist() == [True, False, False, False]
    assert Condition.parse("stock<1").holds_for_items(stock).tolist() == [False, False, True, False]
    with pytest.raises(DataError, match="'red' is not a plain number"):
        Condition.parse("colour>0").holds_for_items(pa.array(["red"]))


@pytest.mark.parametrize(
    ("row", "message"),
    [("1.200;9,50", r"'1\.200'.*thousands"), ("4;\uff19\uff0e\uff15", "as categories")],
)
def test_a_number_that_may_be_misread_gets_a_warning(read, row, message):
    with pytest.warns(MindrecWarning, match=message):
        read(f"id;stock;price\n1;{row}\n", read_attributes)
    assert read("id;weight;price\n1;1.200;9.50\n", read_attributes)["weight"][0] == 1.2


@pytest.mark.parametrize(
    "date", ["13 Mar 2024", "13 MARCH 2024", "March 13, 2024", "13-Mar-24", "13 Mar 2024 00:00"]
)
def test_an_attributes_date_may_name_its_month(read, date):
    items = read(f"id;published\n1;{date}\n", read_attributes)
    assert items["published"].tolist() == [datetime.date(2024, 3, 13)]


@pytest.mark.parametrize("text", ["13 May 2024 edition", "12 Marbles 2024", "May 2024"])
def test_text_that_only_resembles_a_date_stays_text(read, text):
    assert read(f"id;note\n1;{text}\n", read_attributes)["note"].tolist() == [text]
