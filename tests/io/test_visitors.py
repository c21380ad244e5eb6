"""Logs that have a column of visitors."""

import json

import pandas as pd
import pytest

import mindrec

pytestmark = pytest.mark.filterwarnings("error")

ROWS = ",c-1,7,1\n9007199254740993,c-1,8,2\n12,,9,3\n,c-2,7,4\n"


def read(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(text)
    return mindrec.read_interactions(tmp_path / "log.csv", **options)


@pytest.mark.parametrize("name", ["anonymousId", "user_pseudo_id", "Visitor ID", "session_id"])
def test_no_anonymous_row_is_dropped(tmp_path, name):
    events = read(tmp_path, f"userId,{name},item,time\n{ROWS}")
    assert events["user_id"].tolist() == [pd.NA, 9007199254740993, 12, pd.NA]
    assert events["visitor_id"].fillna("").tolist() == ["c-1", "c-1", "", "c-2"]
    assert events.attrs["reading"]["columns"]["visitor"] == name


def test_a_named_column_of_visitors_needs_no_users_and_sessions_are_none(tmp_path):
    events = read(tmp_path, "who,session_id,item\nc-1,5,7\n", visitor="who")
    assert (events["user_id"].isna().all(), events["visitor_id"].tolist()) == (True, ["c-1"])


def test_a_log_in_which_every_row_has_a_user_or_with_one_id_column_has_no_visitors(tmp_path):
    for header in ("user_id,session_id,item", "visitorid,other,item"):
        assert list(read(tmp_path, f"{header}\n1,2,3\n")) == ["user_id", "item_id"]


def test_a_row_with_neither_id_is_counted(tmp_path):
    with pytest.warns(mindrec.MindrecWarning, match="no user id"):
        assert len(read(tmp_path, f"user,visitor,item,time\n{ROWS},,7,5\n")) == 4


def test_a_users_anonymous_events_count_towards_their_minimum(tmp_path):
    events = read(tmp_path, f"user,visitor,item,time\n{ROWS}", min_user_events=2)
    assert events["item_id"].tolist() == [7, 8]


@pytest.mark.filterwarnings("default")
def test_the_commands_train_on_it_update_from_it_and_answer_for_a_visitor(small, tmp_path, cli):
    log = small.events.assign(cookie="c" + small.events["user_id"].astype(str))
    log.assign(user_id=log["user_id"].where(log["user_id"] < 60)).to_csv(tmp_path / "a.csv")
    log.nlargest(1, "timestamp").drop(columns="user_id").assign(cookie="new").to_csv(
        tmp_path / "b.csv"
    )
    model = ("--model", tmp_path / "m")
    status, out, err = cli("train", "--data", tmp_path / "a.csv", "--epochs", 1, "--out", model[1])
    assert status == 0, err
    assert "59 users" in out + err
    assert cli("update", *model, "--data", tmp_path / "b.csv")[0] == 0
    for command in ("recommend", "explain", "shelves"):
        status, out, err = cli(command, *model, "--visitor", "new", "c100")
        assert (status, "c100" in out) == (0, True), err
    items = json.loads(cli("recommend", *model, "--visitor", "new", "--json")[1])["items"]
    assert all(item["interest"] is not None for item in items)
    assert "--visitor" in cli("recommend", *model)[2]
