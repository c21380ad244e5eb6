"""Events inside records and lists of records, in the shapes that analytics tools export."""

import json
import warnings

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrec import DataError, MindrecWarning, read_dataset, read_interactions

pytestmark = pytest.mark.filterwarnings("error::mindrec.MindrecWarning")


def rows(frame):
    return list(frame.itertuples(index=False, name=None))


@pytest.fixture(params=["json lines", "json array", "parquet", "frame", "frame of parquet"])
def source(request, write, tmp_path):
    def source(records):
        if request.param == "json lines":
            return write("log", "".join(json.dumps(record) + "\n" for record in records))
        if request.param == "json array":
            return write("log", json.dumps(records))
        if request.param == "frame":
            return pd.DataFrame(records)
        pq.write_table(pa.Table.from_pylist(records), tmp_path / "log")
        return tmp_path / "log" if request.param == "parquet" else pd.read_parquet(tmp_path / "log")

    return source


def test_a_list_of_events_is_a_row_for_each(source):
    first = [{"aid": 7, "ts": 10, "type": "clicks"}, {"aid": 8, "ts": 20, "type": "carts"}]
    log = source([{"session": 1, "events": first}, {"session": 2, "events": first[:1]}])
    assert rows(read_dataset(log).events) == [
        (1, 7, 10, "clicks"),
        (1, 8, 20, "carts"),
        (2, 7, 10, "clicks"),
    ]


def test_a_records_fields_are_columns(source):
    log = source(
        [
            {"event": "view", "properties": {"distinct_id": "u", "time": 5, "sku": "a", "qty": 0}},
            {"event": "buy", "properties": {"distinct_id": "v", "time": 6, "sku": "b", "qty": 2}},
        ]
    )
    assert rows(read_dataset(log).events) == [("u", "a", 5, "view"), ("v", "b", 6, "buy")]
    for where in ("qty>0", "properties.qty>0"):
        assert rows(read_interactions(log, where=where)) == [("v", "b", 6, "buy")]


def test_an_id_is_named_by_its_record_at_any_depth(source):
    visits = [{"ts": 1, "items": [{"id": 5}, {"id": 6}]}, {"ts": 2, "items": [{"id": 7}]}]
    log = source([{"user": {"id": 1}, "visits": visits}])
    assert rows(read_interactions(log)) == [(1, 5, 1), (1, 6, 1), (1, 7, 2)]


def test_items_bring_their_titles_and_a_row_without_items_is_counted(source):
    parameters = [{"key": "page", "value": {"string_value": "home"}}]
    event = {"user_pseudo_id": "u", "event_timestamp": 9, "event_params": parameters}
    log = source([event | {"items": [{"item_id": "a", "item_name": "Mug"}]}, event | {"items": []}])
    with pytest.warns(MindrecWarning, match=r"1 \(no item id\)"):
        data = read_dataset(log)
    assert rows(data.events) == [("u", "a", 9)]
    assert rows(data.items) == [("a", "Mug")]


def test_views_name_one_product_and_orders_list_several(source):
    products = [{"product_id": "b", "price": 2.5}, {"product_id": "c", "price": 9.0}]
    view = {"product_id": "a", "price": 7, "products": products[:1]}
    log = source(
        [
            {"userId": "u", "event": "viewed", "properties": view},
            {"userId": "u", "event": "ordered", "properties": {"products": products}},
        ]
    )
    events = read_dataset(log, where="price>5").events
    assert rows(events) == [("u", "a", "viewed"), ("u", "c", "ordered")]


def test_a_dotted_name_picks_one_of_two_lists(source):
    log = source([{"user": 1, "seen": [{"sku": 5}, {"sku": 6}], "bought": [{"sku": 7}]}])
    with pytest.raises(DataError, match=r"'seen\.sku' and 'bought\.sku'.*--item-col"):
        read_interactions(log)
    assert rows(read_interactions(log, item="bought.sku")) == [(1, 7)]


def test_a_dotted_name_picks_one_of_two_fields(source):
    log = source([{"user": 1, "from": {"sku": 5}, "to": {"sku": 6}}])
    with pytest.warns(MindrecWarning, match=r"'to\.sku' could serve too"):
        assert rows(read_interactions(log)) == [(1, 5)]
    with pytest.raises(DataError, match=r"name one of 'from\.sku', 'to\.sku'"):
        read_interactions(log, item="sku")
    assert rows(read_interactions(log, item="to.sku")) == [(1, 6)]


def test_a_log_with_columns_of_its_own_keeps_its_rows(source):
    extras = {"user": {"id": 9}, "related": [{"item_id": 7}, {"item_id": 8}], "page": {"time": 4}}
    log = source([extras | {"customer": 1, "sku": 2}])
    with pytest.warns(MindrecWarning, match=r"'page\.time' looks like a time"):
        assert rows(read_interactions(log)) == [(1, 2)]
    assert rows(read_interactions(log, user=3, time="page.time")) == [(1, 2, 4)]


def test_dotted_headers_are_fields_too(read):
    assert rows(read("properties.distinct_id,properties.sku,properties.time\n1,2,3\n")) == [
        (1, 2, 3)
    ]


def test_a_field_may_change_its_type_or_first_appear_late(read):
    early = json.dumps({"user": 1, "p": {"sku": 2}}) + "\n"
    late = json.dumps({"user": 1, "p": {"sku": "2024-01-01", "new": [{"a": 1}]}})
    assert read(early * 300 + late)["item_id"].tolist()[-2:] == ["2", "2024-01-01"]


def test_text_as_polars_sends_it():
    entry = pa.struct([("sku", pa.string_view())])
    log = pa.table(
        {
            "user": pa.array(["u"], pa.string_view()),
            "lines": pa.array([[{"sku": "a"}, {"sku": "b"}]], pa.large_list(entry)),
        }
    )
    assert rows(read_interactions(log)) == [("u", "a"), ("u", "b")]


@settings(max_examples=30)
@given(
    sessions=st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), max_size=3), max_size=5)
)
def test_every_entry_is_an_event_or_is_counted(sessions):
    sessions = [[1], *sessions]
    lists = [items and [{"aid": item} for item in items] for items in sessions]
    with warnings.catch_warnings(action="ignore", category=MindrecWarning):
        events = read_interactions(pd.DataFrame({"session": range(len(lists)), "events": lists}))
    entries = [(user, item) for user, items in enumerate(sessions) for item in items or [None]]
    assert rows(events) == [entry for entry in entries if entry[1] is not None]
    assert len(events) + sum(events.attrs["reading"]["left_out"].values()) == len(entries)
