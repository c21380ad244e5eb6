"""What = and != take to be equal, in a log and among attributes."""

import datetime

import pandas as pd
import pyarrow as pa
import pytest

from mindrec.io.filters import Condition

BIG = 2**62
DAYS = [datetime.date(2024, 3, 1), datetime.date(2024, 3, 2)]
IN_PARIS = pd.to_datetime(["2024-03-01 13:00", "2024-03-01 12:00"]).tz_localize("Europe/Paris")


@pytest.mark.parametrize(
    ("cells", "value"),
    [
        ([9.9, 9.09], "9.90"),
        (pa.array([9.9, 9.09], pa.float32()), "9.90,abc"),
        ([1000, 100], "1e3,100.5,1e999"),
        ([BIG + 1, BIG], f"{BIG + 1},0.5"),
        (pa.array([2**64 - 1, 2**64 - 2], pa.uint64()), str(2**64 - 1)),
        ([False, True], "0"),
        ([True, False], "Yes"),
        ([0, 1], "false"),
        (["FALSE", "TRUE"], "0"),
        (DAYS, "2024-03-01T00:00"),
        (IN_PARIS, "2024-03-01 12:00"),
        (["007", "7"], "007"),
        ([f"sku-{number}" for number in range(5000)], "SKU-0"),
        (["no", "0", "de"], "NO"),
    ],
)
def test_only_the_first_cell_equals_the_value(cells, value):
    cells = pa.array(cells)
    cells = pa.concat_arrays([cells, pa.nulls(1, cells.type)])
    expected = [True] + [False] * (len(cells) - 1)
    assert Condition("x", "=", value).holds_for_items(cells).tolist() == expected
    assert (~Condition("x", "!=", value).holds_for_items(cells)).tolist() == expected
    assert Condition("x", "=", value).holds(pa.chunked_array([cells]), None).tolist() == expected


def test_an_attribute_of_text_is_compared_as_text():
    versions = pa.array(["1.10", "1.1"])
    assert Condition.parse("x=1.1").holds_for_items(versions).tolist() == [False, True]


@pytest.mark.parametrize(
    ("first", "second", "where"),
    [
        ("9.9", "9.09", "x=9.90"),
        ("9.9E+00", "9.9E+01", "x=9.90"),
        ("9,90", "1.234,5", "x=9.9"),
        ("true", "false", "x!=0"),
        ("1.10", "1.1", 'x="1.10"'),
        ("12345678901234567890", "12345678901234567891", "x=12345678901234567890"),
        ("13/03/2024", "14/03/2024", "x=2024-03-13"),
    ],
)
def test_a_text_files_cells_are_compared_as_what_they_spell(read, first, second, where):
    log = f"user;item;ts;x\n1;a;1;{first}\n1;b;2;{second}\n"
    assert read(log, where=where)["item_id"].tolist() == ["a"]


@pytest.mark.parametrize(
    ("cells", "rule", "expected"),
    [
        (["Acme", "Bolt"], "x=bolt,acne,zzz", [("acne", "Acme"), ("zzz", None)]),
        (["Acme", "Bolt"], "x!=Blot", [("Blot", "Bolt")]),
        (["Kitchen > Pans|Sale"], "x=pans,sale,pnas", [("pnas", "Pans")]),
        (
            [f"Brand {number}" for number in range(5000)],
            "x=brnd 4321",
            [("brnd 4321", "Brand 4321")],
        ),
        ([9.9, 20.0], "x=9.95,20,free", [("9.95", "9.9"), ("free", None)]),
        ([3, 4], "x!=0,none", [("none", None)]),
        ([False], "x=true", [("true", None)]),
        (DAYS, "x=2024-03-05", [("2024-03-05", "2024-03-02")]),
        ([None], "x=a", [("a", None)]),
    ],
)
def test_the_values_that_no_cell_has_come_with_the_nearest(cells, rule, expected):
    found = Condition.parse(rule).unmatched(pa.array(cells))
    assert [(each.value, each.nearest) for each in found] == expected


def test_one_fraction_rounds_no_cell_in_a_comparison(read):
    log = f"user,item,x\n1,a,{BIG + 1}\n1,b,{BIG}\n1,c,0.5\n"
    assert read(log, where=f"x>{BIG}")["item_id"].tolist() == ["a"]


def test_a_path_may_be_written_with_slashes_and_a_date_without_dashes():
    paths = pa.array(["Toys|Toys > Kites", "Toys"])
    assert Condition.parse("x=Toys/Kites").holds_for_items(paths).tolist() == [True, False]
    assert Condition.parse("x>20240301").holds_for_items(pa.array(DAYS)).tolist() == [False, True]
