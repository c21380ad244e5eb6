"""The commands that change a saved model."""

import json
from pathlib import Path

import pandas as pd
import pytest

import mindrec
from mindrec import Recommender

HEADER = "shopper,item,timestamp,Quantity,Description\n"
DAY = (
    HEADER
    + "900,1,1800000000,1,damaged\n900,7777,1800000001,2,Kite\n900,2,1800000002,-1,returned\n"
)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("day.csv").write_text(DAY)


@pytest.fixture(scope="module")
def filtered(fit_small, small):
    log = small.events.rename(columns={"user_id": "shopper"}).assign(Quantity=1)
    return fit_small(mindrec.read_interactions(log, user="shopper", where="Quantity>0"))


@pytest.fixture
def update(cli, filtered):
    filtered.save("shop")

    def run(*flags):
        status, out, err = cli(
            "update", "--model", "shop", "--data", "day.csv", "--epochs", 1, *flags
        )
        assert status == 0, err
        return out

    return run


def titles(*items):
    listed = Recommender.load("shop").recommend(history=[], candidates=items, attributes="title")
    return dict(zip(listed["item_id"], listed["title"], strict=True))


def test_a_file_without_times_counts_once_until_it_is_rolled_back(update):
    Path("day.csv").write_text("shopper,item,Quantity\n900,1,1\n900,2,1\n")
    update("--time-col", "none")
    assert "was learned before" in update("--time-col", "none")
    first, second = mindrec.versions("shop")["events"]
    assert second == first + 2
    mindrec.rollback("shop")
    update("--time-col", "none")
    assert mindrec.versions("shop")["events"].tolist() == [first, second, second]


def test_update_reads_as_training_did_and_says_so(update):
    out = update()
    assert "read as in training, with user='shopper', where=['Quantity>0']" in out
    assert "2 new events" in out


def test_a_flag_replaces_its_option_for_one_night(update):
    assert "3 new events" in update("--where", "")
    assert "where=['Quantity>0']" in update()


def test_a_repeated_file_changes_nothing(update):
    update()
    manifest = Path("shop/model.json").read_bytes()
    assert "0 new events, and 2 that the model already held" in update()
    assert Path("shop/model.json").read_bytes() == manifest


def test_a_day_without_events_learns_the_waiting_ones(update):
    waiting = pd.DataFrame({"user_id": [900], "item_id": 1, "timestamp": 1_700_000_000})
    Recommender.load("shop").remember(waiting).save("shop")
    Path("day.csv").write_text(HEADER)
    assert "nothing to learn" not in update()
    assert "nothing to learn" in update()


def test_without_times_update_says_what_cannot_be_known(update):
    assert "can't be known" in update("--time-col", "none")


def test_a_model_without_reading_options_keeps_the_first_updates(cli, saved):
    cli(
        "update",
        "--model",
        saved,
        "--data",
        "day.csv",
        "--user-col",
        "shopper",
        "--where",
        "Quantity>0",
        "--epochs",
        1,
    )
    assert "0 new events" in cli("update", "--model", saved, "--data", "day.csv")[1]


def test_a_days_titles_fill_gaps_only(update):
    update()
    assert titles(1, 7777) == {1: "Astronomy 1", 7777: "Kite"}


def test_a_days_titles_fill_the_gaps_of_its_catalogue(update):
    Path("new.csv").write_text("item_id,title,topic\n8888,Rook,chess\n")
    update("--items", "new.csv")
    assert titles(1, 7777, 8888) == {1: "Astronomy 1", 7777: "Kite", 8888: "Rook"}


def test_a_title_that_was_set_ahead_wins_over_the_days(update, cli):
    Path("new.csv").write_text("item_id,title\n7777,Box kite\n")
    assert "1 of them are kept" in cli("set-items", "--model", "shop", "--items", "new.csv")[1]
    update()
    assert titles(7777) == {7777: "Box kite"}


@pytest.mark.parametrize(
    "users", [["23,24"], ["23", "24"], ["23", "--user", "24"], ["23,", "24", "nobody"]]
)
def test_forget_takes_each_spelling(cli, saved, users):
    assert cli("forget", "--model", saved, "--user", *users)[1].endswith(": 2\n")
    assert Recommender.load(saved).engine.interactions.users.codes([23, 24]).tolist() == [-1, -1]


def test_forget_keeps_an_id_with_a_comma_whole(cli, saved):
    with pytest.warns(mindrec.MindrecWarning):
        Recommender.load(saved).remember(pd.DataFrame({"user_id": ["23,24"], "item_id": 1})).save(
            saved
        )
    assert cli("forget", "--model", saved, "--user", "23,24")[1].endswith(": 1\n")
    assert (
        Recommender.load(saved).engine.interactions.users.codes([23, 24, "23,24"]) < 0
    ).tolist() == [False, False, True]


def test_forgetting_nobody_is_an_error_that_changes_nothing(cli, saved):
    (saved / "report.html").touch()
    status, _, err = cli("forget", "--model", saved, "--user", "9998,9999")
    assert status == 2
    assert "nobody was removed" in err
    assert (saved / "report.html").exists()


@pytest.fixture
def stocked(cli, saved):
    Path("stock.csv").write_text(
        "item_id,stock,price,launch,sale,code,available\n"
        "1,10,2.50,01/02/2024,TRUE,007,yes\n"
        "2,9,12,03/01/2024,false,7,yes\n"
        "3,n/a,,,,8,\n"
        "4,50,1,01/02/2024,true,007,no\n"
    )
    status, _, err = cli("set-items", "--model", saved, "--items", "stock.csv", "--day-first")
    assert status == 0, err
    return lambda *flags: json.loads(
        cli("recommend", "--model", saved, "--history", 50, "--json", *flags)[1]
    )["items"]


@pytest.mark.parametrize(
    "where",
    ["stock>9", "price<10", "launch>2024-01-15", "launch=2024-02-01", "sale=true", "code=007"],
)
def test_attributes_from_a_file_work_in_where(stocked, where):
    assert [item["item_id"] for item in stocked("--where", where)] == [1]


def test_attributes_from_a_file_keep_their_types(stocked):
    items = stocked("--candidates", 1, 3, "--attributes", "stock,launch,sale,code")
    shown = {item["item_id"]: json.dumps(list(item.values())[5:]) for item in items}
    assert shown == {1: '[10, "2024-02-01", true, "007"]', 3: '[null, null, null, "8"]'}
