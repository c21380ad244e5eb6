import json
import re

import pandas as pd
import pytest

from mindrec import Recommender
from mindrec.cli import recommend

QUICK = ("--epochs", 2, "--dim", 16)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("split", ["last", "time", "user"])
def test_train_and_evaluate_agree_and_the_model_knows_whole_histories(cli, small_csv, small, split):
    trained = json.loads(cli("train", "--data", small_csv, "--split", split, "--json", *QUICK)[1])
    assert (trained["data"]["users"], trained["data"]["events"]) == (120, len(small.events))
    assert set(trained["metrics"]) == {"mind", "popular", "item_knn"}
    low, high = trained["intervals"]["mind"]["recall@50"]
    assert low < trained["metrics"]["mind"]["recall@50"] < high
    status, out, err = cli("evaluate", "--model", "runs/clicks", "--data", small_csv, "--split", split, "--json")
    assert status == 0
    assert json.loads(out)["metrics"] == trained["metrics"]
    assert "trained on" not in err
    assert Recommender.load("runs/clicks").recommend(range(1, 121), k=999, on_unknown="raise").merge(small.events).empty


@pytest.mark.parametrize("options", [["--refit"], ["--split", "none"]])
def test_a_model_trained_on_everything_says_so_when_scored(cli, small_csv, options):
    status, out, _ = cli("train", "--data", small_csv, *options, *QUICK)
    assert status == 0
    assert "too high" not in out
    assert "120 targets were trained on" in cli("evaluate", "--model", "runs/clicks", "--data", small_csv)[1]


def test_titles_stay_text_in_the_terminal_and_the_report(cli, small_csv, small, tmp_path):
    small.items.assign(title="<script>x</script>\x1b[2J$\\x$").to_csv("items.csv", index=False)
    status, out, _ = cli("train", "--data", small_csv, "--items", "items.csv", "--repeats", *QUICK)
    page = (tmp_path / "runs/clicks/report.html").read_text()
    assert status == 0
    assert "BuyAgain" in out
    assert "<script>x" in out
    assert "\x1b" not in out
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3
    assert page.count("<svg") == 3


def test_recommend_and_explain(cli, saved, model):
    expected = model.recommend(history=[1, 21], k=3)["item_id"].tolist()
    listed = json.loads(cli("recommend", "--model", saved, "--history", "1,21", "-k", 3, "--json")[1])["items"]
    assert [row["item_id"] for row in listed] == expected
    assert "popular" in cli("recommend", "--model", saved, "--user", "nobody")[1]
    out = cli("explain", "--model", saved, "--history", 1, 21)[1]
    assert "interest 3" in out
    assert "Baking 1 [21]" in out
    assert f"[{expected[0]}]" in out


@pytest.mark.parametrize(("name", "read"), [("all.parquet", pd.read_parquet), ("all.csv", pd.read_csv)])
def test_every_users_list_is_streamed(cli, saved, model, monkeypatch, name, read):
    monkeypatch.setattr(recommend, "USERS_PER_BLOCK", 50)
    assert cli("recommend", "--model", saved, "--all", "--out", name)[0] == 0
    columns = ["user_id", "item_id", "rank"]
    assert read(name)[columns].equals(model.recommend(range(1, 121))[columns])


def test_ids_are_not_formulas_in_csv(cli, fit_small, small):
    fit_small(
        small.events.assign(item_id="=A" + small.events["item_id"].astype(str)), options={"item_features": None}
    ).save("m")
    _, out, err = cli("recommend", "--model", "m", "--all")
    assert out.count(",'=A") == 1200
    assert "formulas" in err


def test_update_and_forget(cli, saved, tmp_path):
    (tmp_path / "new.csv").write_text("user,item\n900,1\n900,7777\n")
    assert cli("update", "--model", saved, "--data", "new.csv")[0] == 0
    assert "7777" in cli("explain", "--model", saved, "--user", 900)[1]
    assert cli("forget", "--model", saved, "--user", 900)[1].endswith(": 1\n")
    assert cli("recommend", "--model", saved, "--user", 900, "--on-unknown", "raise")[0] == 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --data missing.csv", "no such file"),
        ("train --data empty.csv", "no events"),
        ("train --data clicks.csv --user-col shopper", "no column 'shopper'"),
        ("train --data clicks.csv --epochs 0", "epochs must"),
        ("train --data clicks.csv --preset best", "--preset"),
        ("train --data clicks.csv --device tpu", "unknown device"),
        ("train --data clicks.csv -k 0", "-k"),
        ("train --data clicks.csv --out clicks.csv/model", "can't write"),
        ("train --data clicks.csv --out .", "not a model folder"),
        ("recommend --model nowhere --user 1", "no model"),
        ("recommend --model nowhere --all --out x.xls", ".parquet or .csv"),
        ("update --model nowhere", "no model"),
        ("", "required"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(cli, small_csv, tmp_path, command, cause):
    (tmp_path / "empty.csv").write_text("user,item\n")
    status, _, err = cli(*command.split())
    assert status == 2
    assert err.count("\n") == 1
    assert cause in err


def test_movielens_beats_the_baselines(cli, public_data):
    public_data("ml-100k")
    metrics = json.loads(cli("train", "--data", "movielens", "--epochs", 4, "--json")[1])["metrics"]
    assert metrics["mind"]["hit_rate@10"] >= 0.18
    assert metrics["mind"]["ndcg@50"] > metrics["item_knn"]["ndcg@50"] > 1.5 * metrics["popular"]["ndcg@50"]
