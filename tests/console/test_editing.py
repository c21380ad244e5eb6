"""The form of a placement."""

from zoneinfo import ZoneInfo

import pytest

from mindrec import ConfigError
from mindrec.console.times import TimeFields
from mindrec.storage.database import StoreError
from mindrec.storage.store import Store
from tests.console.conftest import ODD_ID, Page

HOME = "/console/placements/home"
EVERYTHING = {
    "k": 9,
    "when": "vectors",
    "exclude_seen": {"purchase": True, "view": "1d"},
    "max_shown": 3,
    "value": "price",
    "diversity": 0.15,
    "diversify_by": "aisle",
    "explore": 0.07,
    "seed": 5,
    "attributes": ["title"],
    "where": ["stock>0", "title!~'a, b'", "item_id!=4"],
    "candidates": list(range(1, 100)),
    "exclude": ["gone", "007"],
    "boost": {"aisle=fish": 1.5},
    "max_per": {"aisle": 4},
    "rules": [
        {"pin": ODD_ID, "rank": 2, "unless_seen": True, "from": "2020-01-01T09:00:30"},
        {"pin": 5, "until": "9999-12-31T23:59"},
        {"hide": "aisle=fruit", "if": [1, 2]},
        {"boost": [7, 8], "by": 0.125, "if": "price>=3"},
    ],
    "challenger": {"share": 0.3, "seed": 2, "settings": {"rules": [{"pin": 9}], "k": None}},
}


def put(client, settings, based_on=0):
    client.put(
        "/placements/home", json={"settings": settings, "based_on": based_on}
    ).raise_for_status()


def stored(client):
    return client.get("/placements/home").json()


def press(client, page, button, changes=None, status=200, path=HOME):
    return Page(client.post(path, data=page.fields | (changes or {}) | {"do": button}), status)


def test_saving_the_form_keeps_every_setting(console):
    put(console, EVERYTHING)
    console.cookies["mindrec_zone"] = "Asia%2FTokyo"
    page = Page(console.get(HOME))
    assert page.fields["rules.0.from.time"] == ["18:00"]
    assert "from 1 Jan 2020, 18:00 JST" in page.text
    assert "Nothing is changed yet" in page.text
    press(console, press(console, page, "preview"), "save", {"k": "8"})
    assert stored(console)["settings"] == EVERYTHING | {"k": 8}
    assert "Pin “Bakery no. 5” at position 1" in Page(console.get("/console/placements")).text


def test_a_placement_is_made_without_the_script(console):
    new = {"path": "/console/new-placement"}
    page = Page(console.get(new["path"]))
    for button in (
        "add hide",
        "add pin",
        "add boost",
        "add where",
        "add max_per",
        "remove rules.0",
    ):
        page = press(console, page, button, {"name": "home"}, **new)
        assert "Please mend" not in page.text
    typed = {
        "zone": "Europe/Berlin",
        "rules.0.pin.text": "fish no. 6",
        "rules.0.until.day": "2099-07-01",
        "rules.1.boost.text": "DAIRY NO. 21",
        "rules.1.by": "0,5",
        "where.0.attribute": "stock",
        "where.0.operator": ">",
        "where.0.value": "0",
        "max_per.0.attribute": "aisle",
    }
    page = press(console, page, "save", typed, 422, **new)
    assert "several products match “fish no. 6”" in page.text
    offer = next(each["value"] for _, each in page.tags if each.get("name") == "rules.0.pin.offer")
    press(console, page, "save", {"rules.0.pin.offer": offer}, **new)
    assert stored(console)["settings"] == {
        "k": 12,
        "where": ["stock>0"],
        "max_per": {"aisle": 2},
        "rules": [
            {"pin": int(offer), "rank": 1, "until": "2099-07-01T00:00+02:00"},
            {"boost": [21], "by": 0.5},
        ],
    }
    again = press(console, Page(console.get(new["path"])), "save", {"name": "home"}, 422, **new)
    assert "there is a placement “home” already" in again.text


def test_a_faulty_form_keeps_what_was_typed_and_names_each_field(console):
    put(console, {"where": ["stock>0", "price>1"], "rules": [{"pin": 5}, {"boost": [6], "by": 2}]})
    typed = {
        "k": "0",
        "diversity": "150",
        "where.1.value": "",
        "rules.0.rank": '"top"',
        "rules.0.pin.text": "<kelp>",
        "rules.1.from.day": "2027-02-01",
        "rules.1.until.day": "2027-01-01",
        "others": "{</textarea>",
    }
    page = press(console, Page(console.get(HOME)), "save", typed, 422)
    assert {name: page.fields[name] for name in typed} == {n: [v] for n, v in typed.items()}
    marked = {each["name"] for _, each in page.tags if each.get("aria-invalid")}
    assert marked == set(typed) - {"rules.1.from.day"}
    assert "Rule 1: no product has “<kelp>”" in page.text
    assert "Number of products: it must be a whole number from 1" in page.text
    assert "Rule 2, end: it must end after it starts" in page.text
    ids = {each.get("id") for _, each in page.tags}
    assert {
        each["href"][1:] for _, each in page.tags if each.get("href", "").startswith("#")
    } <= ids
    assert stored(console)["revision"] == 1

    typed = {"where.1.value": "cheap", "where.0.attribute": ""}
    page = press(console, Page(console.get(HOME)), "save", typed, 422)
    assert "Condition 1: choose an attribute" in page.text
    assert "Condition 2: can't apply price>cheap" in page.text


def test_a_store_that_is_away_costs_nobody_what_they_typed(console, monkeypatch):
    put(console, {"k": 4})
    page = Page(console.get(HOME))

    def fail(*_, **__):
        raise StoreError("the database is away")

    monkeypatch.setattr(Store, "_reading", fail)
    page = press(console, page, "save", {"k": "6"}, 422)
    assert "Nothing was changed: the database is away" in page.text
    assert page.fields["k"] == ["6"]


def test_a_conflict_shows_the_other_change_and_keeps_what_was_typed(console):
    put(console, {"k": 4})
    mine = Page(console.get(HOME))
    assert "undo" not in [each.get("value") for _, each in mine.tags]  # it would delete
    put(console, {"k": 4, "rules": [{"hide": "aisle=fish"}]}, based_on=1)
    # Neither a preview nor a new row may count as having seen it.
    mine = press(console, press(console, mine, "preview", {"k": "6"}), "remove rules.0")
    conflict = press(console, mine, "save", status=409)
    assert "Added Hide products whose aisle is fish" in conflict.text.partition("Saving again")[0]
    assert (conflict.fields["k"], stored(console)["revision"]) == (["6"], 2)
    press(console, conflict, "save")
    assert stored(console)["settings"] == {"k": 6}

    assert "meanwhile" in Page(console.post(HOME, data={"do": "undo", "based_on": 2}), 422).text
    console.post(HOME, data={"do": "undo", "based_on": 3})
    assert "rules" in stored(console)["settings"]
    assert "is deleted" in Page(console.post(HOME, data={"do": "delete", "based_on": 4})).text
    console.post(HOME, data={"do": "restore", "based_on": 5, "to": 1})
    assert stored(console)["settings"] == {"k": 4}


def test_the_preview_shows_both_lists_for_a_person_and_a_day(console):
    put(console, {"k": 3, "rules": [{"pin": 140, "from": "2099-01-01", "if": [9]}]})
    page = Page(console.get(HOME))
    before = [f"no. {item} " for item in console.listed(user=7, placement="home")]
    shown = press(console, page, "preview", {"who": "7", "k": "1"}).text.partition("Before 1")[2]
    assert [shown.count(title) for title in before] == [2, 1, 1]
    for changes, pins in [
        ({"preview": "9"}, 0),
        ({"day": "2099-01-02"}, 0),
        ({"preview": "9", "day": "2099-01-02"}, 2),
    ]:
        assert press(console, page, "preview", changes).text.count("140.50 pinned") == pins
    assert "No user or visitor" in press(console, page, "preview", {"who": "nobody"}).text
    assert stored(console)["revision"] == 1


@pytest.mark.parametrize(("winner", "left"), [("main", {"k": 4}), ("challenger", {"explore": 0.1})])
def test_a_change_can_be_tried_on_some_people_first(console, winner, left):
    put(console, {"k": 4})
    page = Page(console.get(HOME))
    assert "needs a change" in press(console, page, "save", {"test": "start"}, 422).text
    page = press(console, page, "save", {"test": "start", "share": "20", "k": "", "explore": "10"})
    test = {"share": 0.2, "seed": 0, "settings": {"k": None, "explore": 0.1}}
    assert stored(console)["settings"] == {"k": 4, "challenger": test}
    press(console, page, "save", {"test": winner})
    assert stored(console)["settings"] == left


def test_a_time_that_the_clocks_skip_is_refused():
    with pytest.raises(ConfigError, match="skip 02:30"):
        TimeFields("2027-03-28", "02:30").setting(ZoneInfo("Europe/Berlin"))
    moved = TimeFields.of("2027-01-01", ZoneInfo("UTC")).setting(ZoneInfo("Asia/Tokyo"))
    assert moved == "2027-01-01T00:00+09:00"
