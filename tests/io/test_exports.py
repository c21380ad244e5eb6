"""The habits of real exports: each is read rightly, warned of, or refused with its cause."""

import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pytest

from mindrec import ConfigError, DataError, MindrecWarning, read_features, read_interactions
from mindrec.data.ids import Vocabulary

pytestmark = pytest.mark.filterwarnings("error::mindrec.MindrecWarning")
KEPT_ALIVE = []  # a memory pool must outlive its buffers


def pairs(events):
    return list(zip(events["user_id"], events["item_id"], strict=True))


def json_lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


@pytest.fixture
def times(read):
    def times(*cells, end="\n", **options):
        return read(
            "user;item;time\n" + "\n".join(f"1;2;{cell}" for cell in cells) + end, **options
        )["timestamp"]

    return times


@pytest.mark.parametrize("empty", ["NULL", "null", "\\N"])
def test_a_databases_empty_cell_is_no_id(read, empty):
    with pytest.warns(MindrecWarning, match="rows left out"):
        events = read(f"user,item\n{empty},a\nann,{empty}\n{empty},b\nann,c\n")
    assert pairs(events) == [("ann", "c")]
    assert events.attrs["reading"]["left_out"] == {"no user id": 2, "no item id": 1}


def test_a_databases_empty_cell_is_no_category(read):
    assert read("id,brand\n1,NULL\n2,x\n", read_features)["brand"].isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("A7 B8 C9", "look like lists"),
        ("tea|milk", "look like lists"),
        ("tea, milk, jam", "look like lists"),
        ("4.00638E+12", "rounded by a spreadsheet"),
        ("4,00638E+12", "rounded by a spreadsheet"),
        ("undefined", "counts as"),
    ],
)
def test_a_doubtful_id_is_kept_with_a_warning(read, cell, message):
    with pytest.warns(MindrecWarning, match=message):
        assert pairs(read(f"user\titem\n1\t{cell}\n2\tD1\n"))[0] == (1, cell)


@pytest.mark.parametrize("cell", ["Toy Story 2", "Crosby, Stills & Nash", "12E45"])
def test_an_ordinary_id_is_not_doubted(read, cell):
    assert pairs(read(f"user\titem\n1\t{cell}\n")) == [(1, cell)]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("cell", ['"weird" al', '"a" and "b"', '7" single', 'say "hi"'])
def test_quotes_inside_a_cell_stay(read, separator, cell):
    log = f'user,item\n1,{cell}\n2,"x, y"\n3,z\n'.replace(",", separator)
    assert read(log)["item_id"].tolist() == [cell, f"x{separator} y", "z"]


def test_spaces_go_before_a_quoted_cell_and_stay_inside_it(read):
    assert pairs(read('user, item\n1, "Hello, ""you"""\n')) == [(1, 'Hello, "you"')]


def test_a_lone_quote_between_tabs_is_text(read):
    assert read('user\titem\n1\t"Intro\n2\tb\n')["item_id"].tolist() == ['"Intro', "b"]


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
@pytest.mark.parametrize("between", ["", "2,b,x\n", "2,b,x\n\n3,c,y\n"])
@pytest.mark.parametrize(
    ("opens", "closes"), [('1,"Huge,x', '4,TV 40",y'), ('1,a,"Huge', '4,d,TV 40"')]
)
def test_two_stray_quotes_never_swallow_rows(read, separator, between, opens, closes):
    with pytest.raises(DataError, match=r"quote.*Huge"):
        read(f"user,item,note\n{opens}\n{between}{closes}\n5,e,z\n".replace(",", separator))


@pytest.mark.parametrize("note", ["one\ntwo", "a mug\nred, large", 'a ""b""\n\nc,d,e'])
def test_a_quoted_cell_may_span_lines(read, note):
    assert read(f'id,title\n1,"{note}"\n2,x\n', read_features)["title"].tolist() == [
        note.replace('""', '"'),
        "x",
    ]


@pytest.mark.parametrize(
    ("written", "title"),
    [(r"A \"B\", c", 'A "B", c'), (r"12\"", '12"'), (r"\"a\\b\"", '"a\\b"'), ("C:\\", "C:\\")],
)
def test_quotes_escaped_by_a_backslash(read, written, title):
    assert read(f'"id","title"\n"1","{written}"\n"2","x"\n', read_features)["title"].tolist() == [
        title,
        "x",
    ]


NESTED = [
    {
        "id": 1,
        "price": 2.5,
        "tags": ["a"],
        "specs": {"size": 1},
        "photos": [{"url": "x"}],
        "paths": [["a", "b"]],
    },
    {"id": 2, "price": None, "tags": [], "specs": {}, "photos": [], "paths": []},
]


@pytest.mark.parametrize("form", ["json", "frame", "arrow", "csv"])
def test_nested_features_are_skipped_with_a_warning(write, form):
    source = {
        "json": write("a", json_lines(NESTED)),
        "frame": pd.DataFrame(NESTED),
        "arrow": pa.Table.from_pylist(NESTED),
        "csv": write("b", pd.DataFrame(NESTED).to_csv(index=False)),
    }[form]
    with pytest.warns(MindrecWarning, match="skipped: 'specs', 'photos', 'paths'"):
        assert list(read_features(source)) == ["item_id", "price", "tags"]


@pytest.mark.parametrize("length", [1, 5000])
def test_indented_objects(read, length):
    records = [{"user": 1, "item": item, "text": "x" * length, "more": {"a": 1}} for item in "ab"]
    assert pairs(read(json_lines(records, indent=2))) == [(1, "a"), (1, "b")]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("above", ["# export", "// users, items", "Clicks\n"])
def test_a_comment_above_json_is_named(read, above, indent):
    with pytest.raises(DataError, match="line 1 is not valid JSON"):
        read(f"{above}\n" + json_lines([{"user": 1, "item": 2}] * 2, indent=indent))


def test_a_cut_off_json_line_is_counted(read):
    with pytest.warns(MindrecWarning, match=r"1 \(cut-off"):
        assert len(read(json_lines([{"user": 1, "item": 2}] * 300)[:-4])) == 299


@pytest.mark.parametrize("item", ["2023-07-09", "2023-07-09 10:00:00", 10**20])
def test_json_ids_stay_as_written(read, item):
    assert pairs(read(json_lines([{"user": 1, "item": item}]))) == [(1, str(item))]


@pytest.mark.parametrize("late", [{"item": "x"}, {"item": 10**20}, {"item": "x", "new": {"a": 1}}])
def test_a_json_row_unlike_the_first_ones_is_read(read, late):
    events = read(json_lines([{"user": 1, "item": 2}] * 300 + [{"user": 1} | late]))
    assert events["item_id"].iloc[-1] == str(late["item"])


@pytest.mark.parametrize("plain_rows", [0, 300])
def test_nested_keys_that_differ_by_row_take_linear_memory(read, plain_rows):
    log = json_lines(
        {"user": 1, "item": 2, "cart": None if n < plain_rows else {f"k{n}": 1}}
        for n in range(4000)
    )
    usual = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(usual)
    KEPT_ALIVE.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        assert len(read(log)) == 4000
        assert (
            tracemalloc.get_traced_memory()[1] + pool.max_memory() < 40 * 2**20
        )  # 4000 x 4000 cells take 128 MB
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)


@pytest.mark.parametrize("pattern", ["", "*/*/*.csv"])
def test_a_key_value_folder_is_a_column(write, tmp_path, pattern):
    write("run=1/action=add%20to%20cart/user=7/a.csv", "item,qty\n1,1\n")
    write("run=1/action=view/user=8/a.csv", "item,qty\n2,1\n")
    assert pairs(read_interactions(tmp_path / "run=1" / pattern, event_types="add to cart")) == [
        (7, 1)
    ]
    assert list(read_features(tmp_path / "run=1" / pattern)) == ["item_id", "qty", "action", "user"]


def test_a_folder_may_hold_the_time(write, tmp_path):
    write("date=20230514/a.csv", "user,item\n1,2")
    assert read_interactions(tmp_path)["timestamp"].tolist() == [pd.Timestamp("2023-05-14")]


@pytest.mark.parametrize(
    "header", ["Email,Lineitem sku", "Billing Email,Variant SKU", "buyer-email,Listing ID"]
)
def test_a_shops_orders(read, header):
    assert pairs(read(f"Name,{header}\n#1,a@b.example,CUP\n")) == [("a@b.example", "CUP")]


def test_an_email_is_no_rival_to_an_id(read):
    assert pairs(read("email,customer_id,sku\na@b.example,1,2\n")) == [(1, 2)]


def test_a_whole_number_is_one_id_among_text_too(read):
    assert read("user,item\n3.0,a\n3,a\nanon,a\n3.50,a\n")["user_id"].tolist() == [
        "3",
        "3",
        "anon",
        "3.50",
    ]


@pytest.mark.parametrize(("known", "asked"), [("3.0", 3), ("3.0", "3"), ("3", "3.0")])
def test_a_vocabulary_knows_both_spellings(known, asked):
    assert len(Vocabulary(["anon", known]).extended(pd.Series([asked]))) == 2


def test_a_vocabulary_that_holds_both_spellings_keeps_them_apart():
    assert Vocabulary(["3.0", "3"]).codes(["3", "3.0"]).tolist() == [1, 0]


@pytest.mark.parametrize("item", ["é", "£5", "東京", "→★", "ǅ", "# coding: latin-1 é"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_anything_else(read, item, encoding):
    events = read(f"user,item\n1,{item}\n".encode(encoding))
    assert pairs(events) == [(1, item)]
    assert events.attrs["reading"]["encoding"] == encoding


@pytest.mark.parametrize("item", ["€5 “Œuf”", "señor", "Ångström", "½"])
def test_western_text_is_read_and_reported(read, item):
    with pytest.warns(MindrecWarning, match="as cp1252.*--encoding"):
        events = read(f"user,item\n1,{item}\n".encode("cp1252"))
    assert pairs(events) == [(1, item)]
    assert events.attrs["reading"]["encoding"] == "cp1252"


@pytest.mark.parametrize(
    ("item", "encoding"), [("чай", "cp1251"), ("お茶", "shift_jis"), ("é", "utf-16-le")]
)
@pytest.mark.parametrize("reader", [read_interactions, read_features])
def test_a_named_encoding(read, item, encoding, reader):
    assert read(f"user,item\n1,{item}\n".encode(encoding), reader, encoding=encoding)[
        "item_id"
    ].tolist() == [item]


def test_a_named_encoding_names_the_line_that_breaks_it(read):
    with pytest.raises(DataError, match="line 3 is not utf-8"):
        read("user,item\n1,thé\n".encode() + "2,thé\n".encode("latin-1"), encoding="utf-8")


@pytest.mark.parametrize("encoding", ["klingon", "hex", 8])
def test_an_unknown_encoding(read, encoding):
    with pytest.raises(ConfigError, match="unknown encoding"):
        read("user,item\n1,2\n", encoding=encoding)


@pytest.mark.parametrize(
    "cells",
    [
        ("11/28/2022 14:30", "11/29/2022 15:45", "2/3/2023 8:10"),
        ("28 September 2022", "29 September 2022", "3 May 2023"),
        ("2022-11-28 14:30:00.25", "2022-11-28 14:30:01", "2022-11-28 14:30:02"),
        ("100", "200", "7"),
        ("2024-03-01T10:00:00.250", "2024-03-01T10:00:01.500", "2024-03-01T10:00:02"),
        ("2024-03-01 10:00:00.125", "2024-03-01 10:00:01.375", "2024-03-01 10:00:02.5"),
        ("1650000000.25", "1650000001.75", "1650000002"),
    ],
)
def test_a_short_last_time_is_not_cut_off(times, cells):
    assert len(times(*cells, end="")) == 3


@pytest.mark.parametrize(
    "cells",
    [
        ("11/28/2022 14:30", "2/3/2023 8:1"),
        ("1650000000", "16500"),
        ("1650000000.5", "16500"),
        ("2024-03-01T10:00:00.250+02:00", "2024-03-01T10:00:02"),
        ("2024-03-01 10:00:00.250", "2024-03-01 10:00"),
    ],
)
def test_a_last_time_without_its_end_is_cut_off(times, cells):
    with pytest.warns(MindrecWarning, match="cut-off"):
        assert len(times(*cells, end="")) == 1


@pytest.mark.parametrize("odd", [0, -1, 86400, 99999999999])
def test_an_odd_time_leaves_the_units_repaired(times, odd):
    with pytest.warns(MindrecWarning, match="1650000007 .* milliseconds"):
        assert times(odd, 1650000000000, 1650000007).tolist() == [odd, 1650000000000, 1650000007000]


def test_one_time_in_a_finer_unit_leaves_the_others_alone(times):
    with pytest.warns(MindrecWarning, match="1650000001500 .* to seconds"):
        found = times(1650000000, 1650000001500, 1650000002)
    assert found.tolist() == [1650000000, 1650000001, 1650000002]


@pytest.mark.parametrize("far", ["01/01/2099", "31/12/9999"])
def test_one_far_date_leaves_the_others_alone(times, far):
    assert times("13/02/2024", far, "01/03/2024")[2] == pd.Timestamp("2024-03-01")


def test_a_counter_is_not_a_mix_of_units(times):
    counter = [3**power for power in range(30)]
    assert times(*counter).tolist() == counter


@pytest.mark.parametrize(
    "cells", [("23-05-14", "23-06-02"), ("23/12/30 9:00", "24/01/02 9:00"), ("23-05-14",)]
)
def test_a_short_year_that_may_come_first_needs_the_option(times, cells):
    with pytest.raises(DataError, match=r"ambiguous.*--month-first"):
        times(*cells)
    with pytest.warns(MindrecWarning, match="year, month and day"):
        assert times(*cells, day_first=False)[0].year == 2023
    assert times(*cells, day_first=True).max().day == 23


@pytest.mark.parametrize(
    "cells", [("14-05-23", "29-05-23"), ("14/05/23",), ("05/14/23", "05/29/23")]
)
def test_a_short_year_that_comes_last(times, cells):
    assert times(*cells)[0] == pd.Timestamp("2023-05-14")


@pytest.mark.parametrize(
    "form",
    [
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%y, %I:%M%p",
        "%Y-%m-%d %I:%M:%S.%f\u202f%p",
        "%b %d, %Y %I:%M %p +0000",
    ],
)
def test_every_hour_with_am_and_pm(times, form):
    hours = pd.date_range("2023-05-31 00:07", periods=48, freq="h")
    assert times(*hours.strftime(form)).tolist() == hours.tolist()


@pytest.mark.parametrize(
    ("cells", "amounts"),
    [
        (("$5", "$7"), [5, 7]),
        (("£1,250.50", "-£3"), [1250.5, -3]),
        (("9,99 €", "12 €"), [9.99, 12]),
        (("USD 5", "USD 7"), [5, 7]),
        (("9.50 GBP", "1,120.00 GBP"), [9.5, 1120]),
        (("9,50 EUR", "1.120,00 EUR"), [9.5, 1120]),
    ],
)
def test_prices_in_one_currency_are_amounts(read, cells, amounts):
    assert read("id;price\n1;{}\n2;{}\n".format(*cells), read_features)["price"].tolist() == amounts


@pytest.mark.parametrize(
    "cells", [("2,500", "980"), ("$5", "€7"), ("5 USD", "7 EUR"), ("5%", "7%"), ("5 kr", "7 kr")]
)
def test_other_amounts_get_a_warning(read, cells):
    with pytest.warns(MindrecWarning, match="taken as categories"):
        read("id;price\n1;{}\n2;{}\n".format(*cells), read_features)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("Item Id\n501\n502\n", [501, 502]),
        ("Variant SKU\nA 1\nB 2\n", ["A 1", "B 2"]),
        ("sku\nBlue Mug\nRed Mug\n", ["Blue Mug", "Red Mug"]),
    ],
)
def test_one_column_is_not_split_at_spaces(read, text, ids):
    assert read(text, read_features)["item_id"].tolist() == ids


def test_one_column_may_have_a_title_above_it(read):
    with pytest.warns(MindrecWarning, match="line above the table"):
        assert read("To block\nVariant SKU\nA 1\n", read_features)["item_id"].tolist() == ["A 1"]


def test_one_column_may_have_any_name(read):
    assert read("Sold out\n7\n8\n", read_features, id=0)["item_id"].tolist() == [7, 8]


def test_the_quote_that_protects_a_spreadsheet_is_no_part_of_an_id(read):
    written = ["'-x1", "'=a", "'+1", "'@b", "''-c", "'tis", "o'-d"]
    events = read("user,item\n" + "".join(f"1,{cell}\n" for cell in written))
    assert events["item_id"].tolist() == ["-x1", "=a", "+1", "@b", "'-c", "'tis", "o'-d"]
