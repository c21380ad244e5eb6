"""Logs whose rows are not all clicks, or not in order, or that have no rows."""

import pandas as pd
import pytest

from mindrec import DataError, MindrecWarning, Recommender, read_dataset, read_interactions
from mindrec.io import read_impressions
from mindrec.io.interactions import LogReader

pytestmark = pytest.mark.filterwarnings("error::mindrec.MindrecWarning")


def shown(name="is_click", no="0", yes="1"):
    return f"user,item,ts,{name}\n1,a,5,{no}\n1,b,5,{yes}\n2,a,6,{no}\n"


@pytest.mark.parametrize(
    ("name", "no", "yes"),
    [
        ("is_click", "0", "1"),
        ("click", "0.0", "1.0"),
        ("Clicked", "FALSE", "TRUE"),
        ("clicks", "0", "3"),
    ],
)
def test_unclicked_rows_are_impressions_and_no_events(read, name, no, yes):
    log = shown(name, no, yes)
    events = read(log)
    assert events.to_dict("list") == {"user_id": [1], "item_id": ["b"], "timestamp": [5]}
    assert events.attrs["reading"]["left_out"] == {"shown, not clicked": 2}
    assert read(log, read_impressions)["click"].tolist() == [False, True, False]
    assert len(read(log, click=False)) == 3


@pytest.mark.parametrize(
    ("log", "name", "doubt"),
    [
        (shown("label", "-1"), "label", "2 rows were only shown"),
        (shown("clicked", "", "yes"), "clicked", "empty in 2 rows"),
        (shown("click,clicked", "0,1", "1,1"), "click", "disagree"),
    ],
)
def test_an_unclear_column_is_refused_with_advice_that_works(read, log, name, doubt):
    with pytest.raises(DataError, match=f"{doubt}.*--click-col '{name}'.*--click-col none"):
        read(log)
    assert read(log, click=name)["item_id"].tolist() == ["b"]
    assert len(read(log, click=False)) == 3


def test_a_filter_on_the_column_says_which_rows_are_events(read):
    assert len(read(shown("label"), where="label=0,1")) == 3


def test_a_file_without_the_column_has_only_clicks(write, tmp_path):
    write("a.csv", shown())
    write("b.csv", "user,item,ts\n3,c,7\n")
    write("c.csv", "user,item,ts,is_click\n")
    assert read_interactions(tmp_path)["item_id"].tolist() == ["b", "c"]


@pytest.mark.parametrize(
    ("log", "count"), [(shown(), 3), (shown(no="1"), None), ("user,item,clk\n1,a,0\n1,b,1\n", None)]
)
def test_the_commands_get_impressions_where_a_model_can_use_them(write, log, count):
    reader = LogReader()
    reader.read(write("log.csv", log))
    assert (None if reader.impressions is None else len(reader.impressions)) == count


@pytest.mark.parametrize("flags", [[0, 1], [False, True], ["No", "Yes"], [0.0, None]])
def test_a_frame_with_unclicked_rows_is_not_learned_as_clicks(flags):
    frame = pd.DataFrame({"user_id": 1, "item_id": [1, 2], "Is_Click": flags})
    with pytest.raises(DataError, match="'Is_Click' says that 1 rows of train were not clicked"):
        Recommender().fit(frame)


@pytest.mark.parametrize(
    "log",
    [shown(no="1"), shown("label", "0", "7"), shown("label", "EMI", "Sony"), shown(no="", yes="")],
)
def test_other_columns_of_those_names_get_no_warning(read, log):
    assert len(read(log)) == 3


def test_a_nested_boolean_click():
    events = [{"sku": "a", "clicked": False}, {"sku": "b", "clicked": True}]
    log = pd.DataFrame({"user": [1], "shown": [events]})
    assert read_dataset(log).events["item_id"].tolist() == ["b"]


def test_impressions_need_no_click_column(read):
    assert list(read("user,item,ts\n1,a,5\n", read_impressions)) == [
        "user_id",
        "item_id",
        "timestamp",
    ]


def test_a_click_column_with_other_values_is_refused(read):
    with pytest.raises(DataError, match=r"click column 'is_click'.*'maybe'"):
        read(shown(yes="maybe"), click="is_click")


def test_rare_users_are_counted_by_their_clicks(read):
    events = read(shown() + "3,a,7,1\n3,b,8,1\n", click="is_click", min_user_events=2)
    assert events["user_id"].tolist() == [3, 3]
    assert events.attrs["reading"]["left_out"] == {
        "shown, not clicked": 2,
        "user with fewer than 2 events": 1,
    }


@pytest.mark.parametrize("name", ["order_number", "BasketNo", "position"])
def test_an_order_that_the_rows_do_not_follow_gets_a_warning(read, name):
    log = f"user,{name},item\n1,2,b\n1,1,a\n1,10,c\n"
    with pytest.warns(MindrecWarning, match=f"time='{name}'"):
        read(log)
    assert read(log, time=name).sort_values("timestamp")["item_id"].tolist() == ["a", "b", "c"]
    assert len(read(log, time=False)) == 3
    assert len(read(f"user,{name},item\n1,2,a\n2,1,a\n1,10,b\n")) == 3


def test_an_order_is_checked_across_files(write, tmp_path):
    write("a.csv", "user,order_number,item\n1,2,b\n")
    write("b.csv", "user,order_number,item\n1,1,a\n")
    with pytest.warns(MindrecWarning, match="order of baskets"):
        read_interactions(tmp_path)


@pytest.mark.parametrize("end", ["", "\n", "\r\n\r\n"])
def test_a_header_without_rows_is_a_quiet_day(read, end):
    with pytest.warns(MindrecWarning, match="no rows"):
        events = read("user,item,date,qty,event" + end, where="qty>0", event_types="buy")
    assert events.to_dict("list") == {"user_id": [], "item_id": [], "timestamp": [], "event": []}


def test_one_bad_cell_does_not_hide_a_click_column(read):
    log = shown() + "2,b,6,#DIV/0!\n"
    with pytest.raises(DataError, match="#DIV/0!"):
        read(log)
    with pytest.raises(DataError, match="#DIV/0!"):
        read(log, read_impressions)
