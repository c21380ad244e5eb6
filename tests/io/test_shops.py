"""What shop systems, tills and analytics tools export: times, guests, kinds and columns."""

import io
import json
import warnings

import pandas as pd
import pytest

from mindrec import (
    ConfigError,
    DataError,
    MindrecWarning,
    read_attributes,
    read_dataset,
    read_features,
    read_impressions,
    read_interactions,
)
from mindrec.io.interactions import LogReader

pytestmark = pytest.mark.filterwarnings("error::mindrec.MindrecWarning")


def columns_of(events):
    return events.attrs["reading"]["columns"]


def times_of(events):
    return sorted(events["timestamp"].dt.strftime("%m-%d %H:%M"))


@pytest.mark.parametrize(
    ("header", "early", "late"),
    [
        ("Sale Date;Sale Time", "2027-05-31;6:07", "2027-05-31;18:30:00"),
        ("Time;Date", "6:07 AM;5/31/2027", "6:30 PM;5/31/2027"),
        ("Belegdatum;Uhrzeit", "31.05.2027 00:00:00;06:07 Uhr", "31.05.2027 00:00:00;18:30 Uhr"),
        ("sales_ymd;sales_time", "20270531;607", "20270531;1830"),
        ("売上日;売上時刻", "2027年5月31日;60700", "2027年5月31日;183000"),
        ("Date;Time;TimeZone", "2027-05-30;23:07;PDT", "2027-06-01;03:30;JST"),
        ("ordered_on;birth_date", "202705310607;1990-01-01", "202705311830;1990-01-01"),
    ],
)
def test_a_time_is_found_whole(read, header, early, late):
    events = read(f"user;item;{header}\n1;a;{early}\n1;b;{late}\n")
    assert times_of(events) == ["05-31 06:07", "05-31 18:30"]


@pytest.mark.parametrize("time", ["Day", "Opened", "Day+Opened"])
def test_a_time_of_day_is_never_dropped_in_silence(read, time):
    log = "user,item,Day,Opened\n1,a,2027-05-31,06:07\n"
    if time == "Day":
        with pytest.warns(MindrecWarning, match=r"--time-col 'Day\+Opened'"):
            read(log, time=time)
    elif time == "Opened":
        with pytest.raises(DataError, match="'06:07' as a time"):
            read(log, time=time)
    else:
        assert times_of(read(log, time=time)) == ["05-31 06:07"]


def test_a_frames_dates_and_times_of_day_are_joined():
    moment = pd.Timestamp("2027-05-31 06:07")
    frame = pd.DataFrame([{"user": 1, "item": 2, "date": moment.date(), "time": moment.time()}])
    assert times_of(read_interactions(frame)) == ["05-31 06:07"]


def test_numbers_are_dates_only_if_most_spell_one(read):
    log = "user,item,time\n1,a,{}\n1,b,{}\n1,c,{}\n"
    assert times_of(read(log.format(20270228, 20270301, 20270301)))[0] == "02-28 00:00"
    assert read(log.format(20270131, 20270140, 20270155))["timestamp"][2] == 20270155
    with pytest.raises(DataError, match="'20270229' as a time"):
        read(log.format(20270228, 20270229, 20270301))


def test_a_spreadsheets_day_numbers_are_dates_under_such_a_name(read):
    with pytest.warns(MindrecWarning, match="a spreadsheet's dates"):
        assert times_of(read("user;item;Order Date\n1;a;46538,75\n")) == ["05-31 18:00"]
        assert times_of(read("user;item;Date;Time\n1;a;46538;6:07\n")) == ["05-31 06:07"]
        assert str(read("sku,published\na,46538\n", read_features)["published"][0]) == "2027-05-31"
    assert read("user,item,timestamp\n1,a,46538\n")["timestamp"][0] == 46538


def test_one_fraction_rounds_no_nanoseconds(read):
    log = f"user,item,ts\n1,a,{2**60 + 1}\n1,b,{2**60 + 2}.5\n"
    assert read(log)["timestamp"].tolist() == [2**60 + 1, 2**60 + 2]


def test_a_zone_with_several_meanings_is_refused_until_it_is_given(read):
    log = "user,item,time\n1,a,2027-05-31 11:37 IST\n"
    with pytest.raises(DataError, match=r"IST has several meanings.*--zones"):
        read(log)
    for zone in ("+05:30", "Asia/Kolkata"):
        events = read(log, zones={"IST": zone}, where="time>2027-01-01")
        assert times_of(events) == ["05-31 06:07"]
    with pytest.raises(ConfigError, match="must be an offset"):
        read(log, zones={"IST": "India"})


def orders(rows_of):
    rows = [f"{user},{n},x{n}\n" for user, count in rows_of.items() for n in range(count)]
    return "customer,order_id,sku\n" + "".join(rows)


PEOPLE = {user: 2 + user % 3 for user in range(1, 21)}


@pytest.mark.parametrize(
    ("guest", "rows", "people"),
    [
        ("0", 15, PEOPLE),
        ("0.0", 15, PEOPLE),
        ("99999", 15, PEOPLE),
        ("0", 4, {user + 5000: count for user, count in PEOPLE.items()}),
        ("0", 4, {f"u{user}@example.org": count for user, count in PEOPLE.items()}),
        ("-1", 1, PEOPLE),
        ("Guest", 1, PEOPLE),
        ("anonymous", 1, PEOPLE),
    ],
)
def test_an_id_for_all_guests_is_no_person(read, guest, rows, people):
    log = orders({guest: rows} | people)
    with pytest.warns(MindrecWarning, match=f"{rows} .guest id.*--guests none.*--visitor-col"):
        assert set(read(log)["user_id"]) == set(people)
    assert read(log, guests=[])["user_id"].nunique() == len(people) + 1
    by_order = read(log, visitor="order_id")
    assert by_order["user_id"].isna().sum() == rows


@pytest.mark.parametrize("people", [PEOPLE, {1: 2}, {}])
def test_a_real_user_0_is_a_person_unless_told_otherwise(read, people):
    events = read(orders({0: 3} | people))
    assert (events["user_id"] == 0).sum() == 3
    assert events.attrs["reading"]["placeholders"] == {"0": False}
    with pytest.warns(MindrecWarning, match="guest id '0'"):
        assert 0 not in set(read(orders({0: 3, 7: 1} | people), guests=0)["user_id"])


@pytest.mark.parametrize(("user", "rows"), [(0, 8), (500, 50)])
def test_a_doubtful_person_is_named(read, user, rows):
    with pytest.warns(MindrecWarning, match=f"taken as one person.*--guests {user}"):
        assert (read(orders({user: rows} | PEOPLE))["user_id"] == user).sum() == rows


@pytest.mark.parametrize(("in_training", "at_night", "kept"), [(40, 1, 0), (2, 40, 40)])
def test_what_training_decided_holds_for_a_nights_file(write, in_training, at_night, kept):
    with warnings.catch_warnings(action="ignore", category=MindrecWarning):
        trained = read_interactions(write("all.csv", orders({0: in_training} | PEOPLE)))
        options = json.loads(json.dumps(trained.attrs["reading"]["options"]))
        night = LogReader(**options).read(write("night.csv", orders({0: at_night} | PEOPLE))).events
    assert (night["user_id"] == 0).sum() == kept


@pytest.mark.parametrize(
    ("shown", "clicked"),
    [
        ("view_item_list", "select_item"),
        ("view_promotion", "view_item"),
        ("Product List Viewed", "Product Viewed"),
        ("Product List Filtered", "Product Added to Wishlist"),
        ("list_view", "list_click"),
        ("productImpression", "impression_click"),
    ],
)
def test_views_of_a_list_are_impressions(read, shown, clicked):
    log = f"user,item,ts,event,ecommerce_action\n1,a,5,track,{shown}\n1,b,6,track,{clicked}\n"
    events = read(log)
    assert events[["item_id", "event"]].to_numpy().tolist() == [["b", clicked.lower()]]
    assert events.attrs["reading"]["impression_kinds"] == {shown.lower(): 1}
    assert read(log, read_impressions)["item_id"].tolist() == ["a"]
    assert len(read(log, event=False)) == 2


def test_other_kinds_of_impression_can_be_named(read):
    log = "user,item,ts,FeedbackType\n1,a,5,Seen\n1,b,6,like\n"
    assert read(log)["event"].tolist() == ["seen", "like"]
    assert read(log, impression_events="seen")["event"].tolist() == ["like"]


def test_a_click_column_outranks_the_kind(read):
    events = read("user,item,ts,event,clicked\n1,a,5,impression,0\n1,b,5,impression,1\n")
    assert events[["item_id", "event"]].to_numpy().tolist() == [["b", "click"]]


def test_only_a_status_that_undoes_an_order_is_a_kind_and_it_holds_for_all_its_rows(read):
    log = (
        "Name,Email,Financial Status,Lineitem sku\n#1,a,paid,x\n#1,a,,y\n#2,b,Refunded,x\n#2,b,,y\n"
    )
    assert read(log)["event"].tolist() == ["", "", "refunded", "refunded"]


def test_returns_that_would_count_as_purchases_are_named(read):
    log = "user,item,Qty,type\n1,a,2,sale\n1,a,-2,{}\n"
    with pytest.warns(MindrecWarning, match="--where 'Qty>0'"):
        read(log.format("sale"))
    assert len(read(log.format("sale"), where="Qty>0")) == 1
    assert read(log.format("Return"))["event"].tolist() == ["sale", "return"]


def test_an_empty_column_has_no_role(read):
    log = "user_id,Email,item_id,Variant ID,timestamp,Paid at\n,a@example.org,,7,,2027-05-31\n"
    assert columns_of(read(log)) == {"user": "Email", "item": "Variant ID", "time": "Paid at"}


def test_a_first_file_without_rows_chooses_no_column(write, tmp_path):
    write("a.csv", "user,sku,listing_id\n")
    write("b.csv", "user,sku,listing_id\n1,,7\n")
    assert read_interactions(tmp_path)["item_id"].tolist() == [7]


@pytest.mark.parametrize(
    ("name", "cells", "other", "fault"),
    [
        ("Item #", (2, 1, 1), "SKU", "row numbers"),
        ("Item No.", (1, 2, 1), "Item Name", "row numbers"),
        ("item_id", (71, 73, 74), "product_id", "row numbers"),
        ("SKU", ("", "", "z"), "Listing ID", "mostly empty"),
    ],
)
def test_a_column_that_only_seems_to_be_the_item_is_passed_over(read, name, cells, other, fault):
    log = f"user,{name},{other}\n" + "1,{},a\n1,{},b\n2,{},a\n".format(*cells)
    with pytest.warns(MindrecWarning, match=f"since '{name}'.* {fault}"):
        assert read(log)["item_id"].tolist() == ["a", "b", "a"]


def test_real_item_numbers_are_kept(read):
    assert read("user,Item #,Item Name\n1,5,a\n1,6,b\n2,5,a\n")["item_id"].tolist() == [5, 6, 5]


def test_a_name_beats_a_description_and_an_orders_name(read):
    log = "Name,Email,Description,Lineitem name,sku\n#1,a,Keeps tea warm,Cosy,x\n"
    assert read(log, read_dataset).items["title"].tolist() == ["Cosy"]


def test_error_cells_and_a_footer_are_counted(read):
    log = "user,item,a,b,c,d\n1,#N/A,,,,\n#REF!,x,,,,\n1,#7,,,,\n,,,,,\n3,records\nSeller: me\n"
    with pytest.warns(MindrecWarning, match=r"2 \(line below.*2 \(error cell"):
        assert read(log)["item_id"].tolist() == ["#7"]


def test_a_mistyped_value_of_a_filter_gets_the_nearest(read, write, tmp_path):
    log = "user,item,Country,qty\n1,a,Portugal,1.0\n2,b,Norway,10\n"
    with pytest.raises(DataError, match=r"'Portgual' of .* the nearest is 'Portugal'"):
        read(log, where="Country=Portgual")
    with pytest.warns(MindrecWarning, match="the nearest is 'Norway'"):
        read(log, where="Country!=Norwya")
    write("days/a.csv", log)
    write("days/b.csv", log.replace("Norway", "Norwich"))
    assert len(read_interactions(tmp_path / "days", where=["Country=Norwich", "qty!=0"])) == 1


def test_a_catalogues_dates_follow_the_logs_order_unless_they_show_their_own(write):
    log = write("log.csv", "user,item,date\n1,a,30/05/2027\n")
    items = write("items.csv", "sku,published,restock\na,04/05/2027,06/30/2027\n")
    row = read_dataset(log, items=items).items.iloc[0]
    assert (str(row["published"]), str(row["restock"])) == ("2027-05-04", "2027-06-30")
    with pytest.raises(DataError, match=r"'published'.*--day-first"):
        read_features(items)


@pytest.mark.parametrize("reader", [read_features, read_attributes])
@pytest.mark.parametrize(
    "cell", ["2027-05-01T08:00+0200/2027-05-09T08:00+0200", "13.05.2027 - 20.05.2027", "10-14-16"]
)
def test_periods_and_codes_stay_text(read, reader, cell):
    assert read(f"sku\tnote\na\t{cell}\n", reader)["note"].tolist() == [cell]


def test_protected_ids_are_those_of_the_log(write):
    log = write("log.csv", "user,sku\n1,0071\n1,72\n1,'73-B\n")
    items = write("items.csv", 'sku,name\n"=""0071""",A\n\'72,B\n="73-B",C\n')
    data = read_dataset(log, items=items)
    assert (
        data.items["item_id"].tolist() == data.events["item_id"].tolist() == ["0071", "72", "73-B"]
    )


@pytest.mark.parametrize(
    "repeat", ["a,Bowl,Oak,1.5,x", "a,Bowl,Oak,2.5,x", "a,Bowl - Blue,Oak,2.5,x", "a,Schale,,,"]
)
def test_a_repeated_sku_keeps_its_first_row(read, repeat):
    with pytest.warns(MindrecWarning, match="first row is kept of the ids 'a'"):
        items = read(f"sku,name,brand,price,tag\na,Bowl,Oak,1.5,x\n{repeat}\n", read_features)
    assert items[["name", "price"]].to_numpy().tolist() == [["Bowl", 1.5]]


@pytest.mark.parametrize("items", ["sku,name\na,Bowl\na,Spade\n", "sku,stock\na,1\na,0\n"])
def test_one_sku_for_different_things_is_refused(read, items):
    with pytest.raises(DataError, match="column 'sku', has several rows for item_id 'a'"):
        read(items, read_attributes)


@pytest.mark.parametrize(
    ("name", "cells", "first"),
    [
        ("Categories (x,y,z...)", ("Toys/Kites,Sale", "Toys/Tops"), "Toys|Toys > Kites|Sale"),
        ("category_path", ("/Toys/Kites/", "Toys", "N/A"), "Toys|Toys > Kites"),
        ("Kategorie", ("Toys>Kites", "Cats/Dogs"), "Toys|Toys > Kites"),
        ("category", ("Cats/Dogs", "Toys", "Food"), "Cats/Dogs"),
        ("size", ("S/M", "S/L"), "S/M"),
    ],
)
def test_a_slash_separates_levels_only_in_a_column_of_paths(read, name, cells, first):
    rows = "".join(f"{number};{cell}\n" for number, cell in enumerate(cells))
    assert read(f"sku;{name}\n{rows}", read_features)[name][0] == first


def test_an_error_cell_is_named_and_leaves_the_prices_numbers(read):
    with pytest.warns(MindrecWarning, match="'price' has '#WERT!' for 'b'"):
        prices = read("sku;price\na;1,50\nb;#WERT!\n", read_features)["price"]
    assert prices.fillna(-1).tolist() == [1.5, -1]
    with pytest.raises(DataError, match="'available' has '#REF!' for 'a'"):
        read("sku,available\na,#REF!\n", read_attributes)


def test_one_fraction_rounds_no_long_number_of_a_catalogue(read):
    with pytest.warns(MindrecWarning, match="exactly"):
        items = read(f"sku,serial\na,{2**53 + 1}\nb,0.5\n", read_attributes)
    assert items["serial"][0] == str(2**53 + 1)


def test_a_sheet_is_chosen_by_its_header_or_by_name(write):
    content = io.BytesIO()
    with pd.ExcelWriter(content) as book:
        for name, row in {
            "Stock": {"sku": "a", "title": "Bowl"},
            "May": {"user": 5, "sku": "a"},
            "June": {"user": 6, "sku": "a"},
        }.items():
            pd.DataFrame([row]).to_excel(book, sheet_name=name, index=False)
    path = write("shop.xlsx", content.getvalue())
    with pytest.warns(MindrecWarning, match="read the sheet '(May|Stock)'"):
        data = read_dataset(path, items=path)
    assert (data.events["user_id"][0], data.items["title"][0]) == (5, "Bowl")
    assert (
        read_dataset(path, sheet="june", items=path, items_sheet="Stock").events["user_id"][0] == 6
    )
    with pytest.raises(DataError, match="no sheet 'Juen': did you mean 'June'"):
        read_interactions(path, sheet="Juen")
