import argparse
import json

import pandas as pd
import pytest

from mindrec import ConfigError, DataError, MindrecWarning, read_dataset, read_interactions
from mindrec.cli.data import (
    add_data_arguments,
    add_features,
    describe_data,
    load_log,
)
from mindrec.data.events import summarize_events

LOG = "user,item,Action,Description,qty\n1,5,View,Lamp,1\n1,6,,Desk,2\n2,x7,BUY,Rug,0\n"


def flags(*words):
    parser = argparse.ArgumentParser()
    add_data_arguments(parser, impressions=True)
    return parser.parse_args(["--data", *map(str, words)])


def load_events(args, remembered=None):
    return load_log(args, remembered)[0]


def load_dataset(args, remembered=None):
    return add_features(args, load_events(args, remembered))


def options_of(*words):
    return json.loads(json.dumps(load_events(flags(*words)).events.attrs["reading"]["options"]))


def test_both_readers_keep_the_event_types(read):
    assert read(LOG, read_dataset).events["event"].tolist() == ["view", "", "buy"]
    assert read(LOG, read_interactions)["event"].tolist() == ["view", "", "buy"]
    assert list(read(LOG, event=False)) == ["user_id", "item_id"]


def test_event_types_follow_lists_and_files_without_them(write, tmp_path):
    write("a.csv", "user,items,event\n1,5 6,Cart\n")
    write("b.csv", "user,item\n2,7\n")
    assert read_dataset(tmp_path).events["event"].tolist() == ["cart", "cart", ""]


@pytest.mark.parametrize(
    ("catalogue", "column", "titles"),
    [
        ({"sku": [6, 5], "Name": ["Oak desk", None]}, "Name", ["Oak desk", "Lamp", "Rug"]),
        ({"sku": [6, 5], "brand": [1, 2]}, "title", ["Desk", "Lamp", "Rug"]),
    ],
)
def test_the_logs_titles_fill_a_catalogues_gaps(read, catalogue, column, titles):
    items = read(LOG, read_dataset, items=pd.DataFrame(catalogue)).items
    assert items["item_id"].tolist() == ["6", "5", "x7"]
    assert items[column].tolist() == titles


def test_the_command_reads_what_python_reads(write):
    log = write("log.csv", LOG)
    people = write("people.csv", "age,who\n30,1\n41,2\n")
    ours = read_dataset(log, users=people, users_id="who", users_numeric=["age"], where="qty>0")
    words = "--users", people, "--users-id-col", "who", "--users-numeric", "age", "--where", "qty>0"
    for frame, other in zip(ours, load_dataset(flags(log, *words)), strict=True):
        pd.testing.assert_frame_equal(frame, other)
    assert ours.users["age"].tolist() == [30.0, 41.0]
    assert ours.items["title"].tolist() == ["Lamp", "Desk"]


def test_an_option_without_its_file_is_refused(read):
    with pytest.raises(ConfigError, match="items_id"):
        read(LOG, read_dataset, items_id="sku")


@pytest.mark.parametrize(("proof", "month"), [("25/01/2024", 4), ("01/25/2024", 3)])
def test_a_days_file_gets_the_date_order_that_training_proved(write, proof, month):
    remembered = options_of(write("all.csv", f"user,item,date\n1,2,{proof}\n"))
    events = load_events(
        flags(write("day.csv", "user,item,date\n1,2,03/04/2024\n")), remembered
    ).events
    assert events["timestamp"][0].month == month


@pytest.mark.parametrize(
    ("words", "items"),
    [
        ((), ["5"]),
        (("--where", ""), ["5", "x7"]),
        (("--event-types", ""), ["5", "6"]),
        (("--where", "qty=0"), ["x7"]),
    ],
)
def test_filters_are_remembered_until_a_flag_replaces_them(write, words, items):
    log = write("log.csv", LOG)
    remembered = options_of(log, "--where", "qty>0", "--event-types", "view,buy")
    assert (
        load_events(flags(log, *words), remembered).events["item_id"].astype(str).tolist() == items
    )


def test_a_remembered_filter_needs_its_column(write):
    remembered = options_of(write("log.csv", LOG), "--where", "qty>0")
    with pytest.raises(DataError, match=r"no column 'qty'.*as in training.*--where ''"):
        load_events(flags(write("day.csv", "user,item\n1,2\n")), remembered)


@pytest.mark.parametrize("day", ["user_id,visitor,item\n9,1,2\n", "customer,item\n1,2\n"])
def test_a_detected_column_is_kept_where_the_new_file_has_it(write, day):
    remembered = options_of(write("log.csv", "visitor,item\n1,2\n"))
    assert load_events(flags(write("day.csv", day)), remembered).events["user_id"].tolist() == [1]


def test_the_summary_leaves_the_options_out(read):
    assert "options" not in summarize_events(read(LOG))


def test_an_unknown_option_is_refused(read):
    with pytest.raises(ConfigError, match="did you mean 'where'"):
        read(LOG, read_dataset, were="qty>0")


@pytest.mark.parametrize(
    "header", ["asin,track_id,rank", "track_id,id,rank", "item_id,catalogue_code,rank"]
)
def test_a_catalogue_joins_on_the_column_whose_values_the_log_uses(write, header):
    log = write("log.csv", "user,track_id\n1,7\n1,8\n")
    items = write("items.csv", f"{header}\nA,7,8\nB,8,7\n")
    assert read_dataset(log, items=items).items["item_id"].tolist() == [7, 8]
    assert load_dataset(flags(log, "--items", items)).items["item_id"].tolist() == [7, 8]


def test_row_numbers_do_not_outweigh_the_logs_own_name(write):
    log = write("log.csv", "user,sku\n1,1\n1,2\n1,3\n")
    items = read_dataset(log, items=write("items.csv", "id,sku\n1,3\n2,2\n3,9\n")).items
    assert items["item_id"].tolist() == [3, 2, 9]


def test_a_catalogue_that_shares_no_id_with_the_log_gets_a_warning(read):
    with pytest.warns(MindrecWarning, match="none of the log's item ids.*--items-id-col"):
        read(LOG, read_dataset, items=pd.DataFrame({"sku": ["other"]}))


def test_a_recbole_folder_brings_its_features(write, tmp_path):
    write("set.inter", "user_id:token\titem_id:token\n1\t5\n")
    write("set.item", "item_id:token\tgenre:token_seq\n5\ta b\n")
    write("set.user", "user_id:token\tage:float\n1\t30\n")
    write("set.kg", "head_id:token\ttail_id:token\n5\t6\n")
    for data in read_dataset(tmp_path), load_dataset(flags(tmp_path)):
        assert len(data.events) == 1
        assert list(data.items["genre"][0]) == ["a", "b"]
        assert data.users["age"].tolist() == [30]


def test_a_named_encoding_is_remembered_and_shown(write):
    log, items = (
        write(name, "user,item\n1,чай\n".encode("cp1251")) for name in ("log.csv", "items.csv")
    )
    data = load_dataset(flags(log, "--items", items), options_of(log, "--encoding", "cp1251"))
    assert data.events["item_id"].tolist() == ["чай"]
    assert data.items["item_id"].tolist() == ["чай"]
    assert "1 file in cp1251" in describe_data(summarize_events(data.events))[1]


def test_a_guessed_encoding_is_not_remembered(write):
    with pytest.warns(MindrecWarning, match="cp1252"):
        assert (
            options_of(write("log.csv", "user,item\n1,thé\n".encode("cp1252")))["encoding"] is None
        )


def test_a_click_column_gives_events_and_impressions_and_is_remembered(write):
    log = write("log.csv", "user,item,hit\n1,a,0\n1,b,1\n")
    data, impressions = load_log(flags(log), options_of(log, "--click-col", "hit"))
    assert data.events["item_id"].tolist() == ["b"]
    assert impressions.to_numpy().tolist() == [[1, "a", False], [1, "b", True]]


def test_a_file_of_impressions_may_use_the_logs_names_but_not_its_filters(write):
    log = write("log.csv", "who,item,qty\n1,a,1\n")
    shown = write("shown.csv", "item,who\nb,1\n")
    args = flags(log, "--user-col", "who", "--where", "qty>0", "--impressions", shown)
    assert load_log(args)[1].to_numpy().tolist() == [[1, "b"]]
    args.click_col = "qty"
    with pytest.raises(ConfigError, match="already gives impressions"):
        load_log(args)


@pytest.mark.parametrize(("rows", "shown"), [("", 0), ("1,a,0\n", 1)])
def test_only_an_update_takes_a_day_without_clicks(write, rows, shown):
    args = flags(write("day.csv", "user,item,click\n" + rows), "--click-col", "click")
    with pytest.raises(DataError, match="no events"):
        load_log(args)
    with pytest.warns(MindrecWarning, match="no events"):
        data, impressions = load_log(args, allow_empty=True)
    assert (len(data.events), len(impressions)) == (0, shown)
