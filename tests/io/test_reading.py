import csv
import gzip
import io
import re
import zipfile
from datetime import date

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrec import DataError, MindrecError, MindrecWarning, read_features, read_interactions
from mindrec.io import read_attributes, sources, tables

HEADER = "user_id,item_id,timestamp\n"
ROWS = (
    "1,café,2024-01-13 09:00:00\n"
    "1,b,2024-01-13 09:00:00\n"
    "2,007,2024-02-01 15:30:00\n"
    "1,NA,2024-03-02 00:00:00\n"
)
CLEAN = HEADER + ROWS
EXPECTED = [
    (1, "café", pd.Timestamp("2024-01-13 09:00")),
    (1, "b", pd.Timestamp("2024-01-13 09:00")),
    (2, "007", pd.Timestamp("2024-02-01 15:30")),
    (1, "NA", pd.Timestamp("2024-03-02")),
]
FRAME = pd.DataFrame(EXPECTED, columns=["userId", "SKU", "Event Time"])


def rows(events):
    return list(events.itertuples(index=False, name=None))


def written(method, **options):
    buffer = io.BytesIO()
    getattr(FRAME, method)(buffer, index=False, **options)
    return buffer.getvalue()


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.csv", content)
    return buffer.getvalue()


FORMS = {
    **{
        f"separator {mark!r}": CLEAN.replace(",", mark)
        for mark in (",", ";", "\t", "|", "::", " , ")
    },
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "latin-1")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "title": "Clicks, as exported\n\nShop: north,,\n" + CLEAN,
    "declared separator": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing separator": HEADER + ROWS.replace("\n", ",\n"),
    "no final line break": CLEAN.strip(),
    "newest first": HEADER + "".join(reversed(ROWS.splitlines(keepends=True))),
    "whole numbers with a point": CLEAN.replace("\n1,", "\n1.0,"),
    "recbole": "user_id:token\titem_id:token\ttimestamp:float\n" + ROWS.replace(",", "\t"),
    "date and time apart": "user,item,Date,Time\n" + ROWS.replace(" ", ","),
    "quoted": written("to_csv", quoting=1),
    "gzip": gzip.compress(CLEAN.encode()),
    "zip": zipped(log=CLEAN),
    "parquet": written("to_parquet"),
    "xlsx": written("to_excel"),
    "json lines": written("to_json", orient="records", lines=True, date_format="iso"),
    "json array": written("to_json", orient="records", date_format="iso"),
}


@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_events(read, form):
    assert rows(read(FORMS[form])) == EXPECTED


def test_a_frame_a_folder_and_a_glob(tmp_path):
    lines = ROWS.splitlines(keepends=True)
    (tmp_path / "day-2.csv").write_text(HEADER + lines[0])
    (tmp_path / "day-10.csv.gz").write_bytes(gzip.compress((HEADER + "".join(lines[1:])).encode()))
    (tmp_path / "day-11.csv").write_text(HEADER)
    for source in (FRAME, tmp_path, tmp_path / "day-*"):
        assert rows(read_interactions(source)) == EXPECTED


@pytest.mark.parametrize("tail", ["3,x", '3,"x', "3,x,2024-04-0", "3"])
def test_a_cut_off_last_line_is_left_out_with_a_warning(read, tail):
    with pytest.warns(MindrecWarning, match=r"1 \(cut-off"):
        assert rows(read(CLEAN + tail)) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "ids"),
    [
        (["007", "7", "NA", "9007199254740993"],) * 2,
        (["17850.0", "9007199254740993"], [17850, 9007199254740993]),
        (["1", "9" * 20],) * 2,
        (["007", "7"],) * 2,
        (["0", "-0"],) * 2,
        (["0x10", "16"],) * 2,
        (["1.5", "2"],) * 2,
        (["-3", "9007199254740993"], [-3, 9007199254740993]),
    ],
)
def test_ids_keep_their_identity(read, cells, ids):
    assert read("user,item\n" + "".join(f"1,{cell}\n" for cell in cells))["item_id"].tolist() == ids


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["1700000000", "1700000001000", "1700000002000000"],
            [1700000000 * 10**6, 1700000001 * 10**6, 1700000002 * 10**6],
        ),
        (
            ["2024-01-01T12:00:00+02:00", "2024-01-01T10:30:00.5Z"],
            ["2024-01-01 10:00", "2024-01-01 10:30:00.5"],
        ),
        (["2024-01-02", "2024/1/3"], ["2024-01-02", "2024-01-03"]),
        (["1/2/2024 12:05 AM", "1/13/2024 1:05 PM"], ["2024-01-02 00:05", "2024-01-13 13:05"]),
        (["01.02.24 9:00", "13.02.24 9:00"], ["2024-02-01 09:00", "2024-02-13 09:00"]),
        (["3 Feb 2024", "March 4 2024"], ["2024-02-03", "2024-03-04"]),
    ],
)
def test_times(read, cells, expected):
    times = read("user,item,time\n" + "".join(f"1,2,{cell}\n" for cell in cells))[
        "timestamp"
    ].tolist()
    assert times == [pd.Timestamp(each) if isinstance(each, str) else each for each in expected]


def test_an_unsettled_day_and_month_needs_the_option(read):
    log = "user,item,date\n1,2,01/02/2024\n"
    with pytest.raises(DataError, match="--day-first"):
        read(log)
    assert [read(log, day_first=first)["timestamp"][0].month for first in (True, False)] == [2, 1]


@pytest.mark.parametrize(
    "log",
    [
        "user,items\n1,5 6 7\n2,8\n",
        "user,history\n1,5|6|7\n2,8\n",
        'user,item\n1,"[5, 6, 7]"\n2,[8]\n',
        '{"user": 1, "items": [5, 6, 7]}\n{"user": 2, "items": [8]}\n',
        "1 5 6 7\n2 8\n",
    ],
)
def test_a_list_of_items_for_each_user(read, log):
    assert rows(read(log)) == [(1, 5), (1, 6), (1, 7), (2, 8)]


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("user_id,account_id,item\n1,2,3\n", "'account_id' could serve too.*--user-col"),
        ("user,item,when\n1,2,2024-01-01\n", "'when' looks like a time.*--time-col"),
        ("1::2::5::978300760\n", "user 0, item 1, time 3"),
        ("user,item\n1,2\n3,None\n", "'None' counts as an item id"),
    ],
)
def test_a_doubtful_choice_gets_a_warning(read, log, message):
    with pytest.warns(MindrecWarning, match=message):
        read(log)


@pytest.mark.filterwarnings("error")
def test_columns_by_position_and_by_name(read):
    assert rows(read("a,9,x\nb,8,y\n", user=2, item=0, time=1)) == [("x", "a", 9), ("y", "b", 8)]
    assert rows(read("Who,What,date\n1,2,3\n", user="who", item="What", time=False)) == [(1, 2)]


def test_every_row_left_out_is_counted(read):
    log = "user,item,event,price\n,1,buy,5\n1,1,view,5\n1,1,BUY,-5\n1,1,buy,5\n"
    log += "1,2,buy,5\n2,1,cart,5\n2,2,buy,5\n3,2,buy,5\n3,3,buy,5\n"
    with pytest.warns(MindrecWarning, match="no user id"):
        events = read(
            log, where="price>0", event_types=["buy", "cart"], min_user_events=2, min_item_events=2
        )
    assert rows(events) == [(1, 1, "buy"), (1, 2, "buy"), (2, 1, "cart"), (2, 2, "buy")]
    reasons = [
        "no user id",
        "not price>0",
        "not event=buy,cart",
        "item with fewer than 2 events",
        "user with fewer than 2 events",
    ]
    assert events.attrs["reading"]["left_out"] == dict.fromkeys(reasons, 1)


def test_a_filter_on_dates(read):
    assert rows(read(CLEAN, where=["timestamp >= 2024-02-01", "item_id != NA"])) == EXPECTED[2:3]


@pytest.mark.parametrize(
    ("log", "options", "cause"),
    [
        ("", {}, "no events"),
        (HEADER + ",1,2\n1,,2\n", {}, "no events left"),
        (HEADER + ",1,2\n", {}, "no user column.*'user_id' is empty"),
        ("who,item\nann,2\n", {}, "no user column.*--user-col"),
        (CLEAN, {"item": "itemid2"}, "did you mean 'item_id'"),
        (CLEAN, {"user": 7}, "no column 7"),
        (CLEAN + "1,2,3,4\n1,b,2024-05-01\n", {}, "row 6: expected 3 cells"),
        (CLEAN + "1,2,soon\n", {}, "'soon' as a time"),
        ('user,item,note\n1,2,"open\n3,4,x\n5,6,y\n', {}, "never closed"),
        (CLEAN, {"where": "item_id>3"}, "'café', .* is not a plain number"),
        (CLEAN, {"where": "user_id"}, "can't read the filter"),
        (CLEAN, {"where": "user_id=9"}, r"4 \(not user_id=9\)"),
        (gzip.compress(CLEAN.encode())[:-12], {}, "can't read"),
        (b"\x00\x01\x02", {}, "not text"),
    ],
)
def test_bad_files_name_the_cause(read, log, options, cause):
    with pytest.raises(MindrecError, match=cause):
        read(log, **options)


def test_limits_on_lines_and_unpacked_size(read, monkeypatch):
    monkeypatch.setattr(sources, "_ALWAYS_ALLOWED_BYTES", 1000)
    for bomb in (gzip.compress(b"1,2\n" * 10**6), zipped(log="1,2\n" * 10**6)):
        with pytest.raises(DataError, match="unpacks to more than the limit"):
            read(bomb)
    monkeypatch.setattr(tables, "MAX_LINE_BYTES", 100)
    with pytest.raises(DataError, match="line longer"):
        read(CLEAN + "x" * 101)


PIECES = [
    "user", "item", "items", "time", ",", ",", ";", "\t", " ", "::", "|", "\n", "\n", '"', "[", "]",
    "{", "}", ":", "1", "7.5", "1e999", "é", "13/1/24", "2024-01-01", "null",
]  # fmt: skip


@st.composite
def damaged_files(draw):
    content = draw(st.sampled_from(list(FORMS.values())))
    content = content.encode() if isinstance(content, str) else content
    at = draw(st.integers(0, len(content)))
    cut = draw(st.integers(0, 12))
    return (
        content[:at]
        + draw(st.binary(max_size=4) | st.sampled_from(PIECES).map(str.encode))
        + content[at + cut :]
    )


@settings(max_examples=400)
@given(
    content=st.binary(max_size=60)
    | st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
    | damaged_files()
)
@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
def test_any_bytes_give_usable_ids_or_an_error_of_our_own_wording(read, content):
    for reader in (read_interactions, read_features):
        try:
            frame = read(content, reader)
        except DataError as error:
            # Only a damaged archive may be described by a library's own exception.
            is_packed = isinstance(content, bytes) and content.startswith(
                (b"PK", b"PAR1", b"\x1f\x8b", b"BZh", b"\xfd7z")
            )
            assert is_packed or not re.search(r"\(\w*(Error|Arrow\w+): ", str(error))
            assert len(str(error)) < 2000
            continue
        assert pd.api.types.infer_dtype(frame["item_id"]) in ("integer", "string", "empty")
        # In a catalogue, the other two are features like any, whose cells may be empty.
        needed = ["item_id"] if reader is read_features else ["user_id", "item_id", "timestamp"]
        assert not frame.filter(needed).isna().any(axis=None)
        assert not frame["item_id"].astype(str).eq("").any()


@given(
    items=st.lists(st.text('ab,;\t"\\é\n ', max_size=6).map("x{}y".format), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@settings(max_examples=100)
@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
def test_what_a_csv_writer_wrote_comes_back(read, items, separator, quoting):
    events = pd.DataFrame({"user_id": 1, "item_id": items, "timestamp": range(len(items))})
    try:
        found = read(
            f"sep={separator}\n" + events.to_csv(index=False, sep=separator, quoting=quoting)
        )
    except DataError as error:
        assert "never closed in its row" in str(error)
        assert any(separator in item.partition("\n")[2] for item in items)
    else:
        assert rows(found) == rows(events)


def test_feature_files(read):
    text = "sku;Title;brand;tags;price;stock;vector\n"
    text += '007;A, b;17;x|y;1,50;3;"[0.5, 1]"\n8;C;;z;NA;4;"[1.5, 2]"\n'
    features = read(text, read_features, numeric=["stock"])
    assert rows(features[["item_id", "Title", "tags", "stock"]]) == [
        ("007", "A, b", "x|y", 3.0),
        ("8", "C", "z", 4.0),
    ]
    assert features["brand"][0] == "17"
    assert features["price"][0] == 1.5
    assert list(features["vector"][1]) == [1.5, 2]
    assert list(
        read("1::Toy Story (1995)::Comedy|Family\n2::Big Night::Drama\n", read_features)
    ) == [
        "item_id",
        "title",
        "2",
    ]
    with pytest.raises(DataError, match="several rows for user_id 1"):
        read("id,age\n1,2\n1,3\n", read_features, of="user")


@pytest.mark.filterwarnings("ignore::mindrec.MindrecWarning")
@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("ml-1m-ratings.dat", (1, 1193, 978300760)),
        ("ml-25m-ratings.csv", (1, 296, 1147880044)),
        ("taobao.csv", (543462, 1715, 1511658000)),
        ("yoochoose-clicks.dat", (1, 214536502, pd.Timestamp("2014-04-07 10:51:09.277"))),
    ],
)
def test_native_samples(public_data, name, first):
    assert rows(read_interactions(public_data("formats") / name))[0] == first


def test_the_shops_log(public_data):
    with pytest.warns(MindrecWarning, match="135,080"):
        events = read_interactions(public_data("online-retail"))
    assert len(events) == 541_909 - 135_080
    assert rows(events[:1]) == [(17850, "85123A", pd.Timestamp("2010-12-01 08:26"))]


@pytest.mark.parametrize("prices", [("1,234.25", "1.5"), ("1.234,25", "1,5"), ("1 234,25", "1,5")])
def test_grouped_digits_and_a_total_row(read, prices):
    with pytest.warns(MindrecWarning, match="left out"):
        features = read("id;price\n1;{}\n2;{}\nTotal;7\n".format(*prices), read_features)
    assert rows(features) == [(1, 1234.25), (2, 1.5)]


def test_attributes_get_their_own_types(read):
    text = "sku,Name,stock,new,since,code\nA,12,4,TRUE,03/02/2024,007\nB,13,,false,04/02/2024,8\n"
    frame = read(text, read_attributes, day_first=True)
    assert rows(frame)[0] == ("A", "12", 4, True, date(2024, 2, 3), "007")
    assert frame["stock"].isna().tolist() == [False, True]
    with pytest.raises(DataError, match="--day-first"):
        read(text, read_attributes)
    with pytest.raises(DataError, match="no values beside its ids"):
        read("sku\nA\n", read_attributes)


def test_a_stray_cell_among_numbers_is_named(read):
    with pytest.warns(MindrecWarning, match="categories, because of 'ask'"):
        read("id,price\n1,2.5\n2,ask\n", read_features)
