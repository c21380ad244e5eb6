"""The commands that ask a saved model."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest

import mindrec
from mindrec.cli import requests


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ask(cli, saved):
    def run(command, *arguments):
        status, out, err = cli(
            command, "--model", saved, *arguments, *["--json"] * (command != "vectors")
        )
        assert status == 0, err
        return pd.DataFrame(json.loads(out)["items"])

    return run


def by_user(rows):
    return rows.groupby("user_id")["item_id"].agg(list).to_dict()


@pytest.mark.parametrize("command", ["recommend", "explain", "shelves"])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "--when now --repeats --diversity 1",
            {"when": "now", "exclude_seen": False, "diversity": 1},
        ),
        ("--context 30,31 32", {"context": [30, 31, 32]}),
        (
            "--where topic=jazz,chess --where item_id>45",
            {"where": ["topic=jazz,chess", "item_id>45"]},
        ),
        (
            "--boost topic=chess:50 --attributes title,topic",
            {"boost": {"topic=chess": 50}, "attributes": ["title", "topic"]},
        ),
        ("--candidates 60,61,62 --exclude 61", {"candidates": [60, 61, 62], "exclude": [61]}),
    ],
)
def test_flags_are_the_librarys_options(ask, model, command, flags, options):
    listed = ask(command, "--user", "1,2", *flags.split())
    expected = getattr(model, command)
    expected = expected([1, 2], **options, **({"clicks": 5} if command == "explain" else {}))
    assert list(listed) == list(expected)
    assert by_user(listed) == by_user(expected)


def test_files_give_each_user_their_own_lists(ask):
    Path("users.csv").write_text("name,CustomerID\nAda,1\nBo,2\n")
    Path("found.csv").write_text("user,item\n1,5\n1,6\n2,5\n")
    Path("mailed.csv").write_text("user_id,item_id,rank\n1,5,1\n")
    files = "--user-file users.csv --candidates-file found.csv --exclude-file mailed.csv --repeats"
    assert by_user(ask("recommend", *files.split())) == {1: [6], 2: [5]}


@pytest.mark.parametrize("content", ["item_id\n5\n6\n5\n", "5\n6\n"])
def test_a_file_of_items_counts_for_everyone(ask, content):
    Path("items.csv").write_text(content)
    listed = ask("recommend", "--user", 1, "--candidates-file", "items.csv", "--repeats")
    assert sorted(listed["item_id"]) == [5, 6]


def test_an_empty_file_excludes_nothing(ask):
    Path("mailed.csv").write_text("user_id,item_id\n")
    assert len(ask("recommend", "--user", 1, "--exclude-file", "mailed.csv")) == 10


def test_a_context_file_follows_each_history(ask, model):
    carts = pd.DataFrame({"user_id": [1, 1, 2], "item_id": [30, 31, 200]})
    carts.to_csv("carts.csv", index=False)
    listed = ask("recommend", "--user", 1, 2, "--context-file", "carts.csv")
    assert by_user(listed) == by_user(model.recommend([1, 2], context=carts))


def test_what_is_printed_for_people(cli, saved, model):
    best = model.recommend(history=[1, 21], attributes="title").iloc[0]
    shelves = model.shelves([1], attributes="title")
    assert best["title"] in cli("recommend", "--model", saved, "--history", "1,21")[1]
    assert "popular" in cli("recommend", "--model", saved, "--user", "nobody")[1]
    explained = cli("explain", "--model", saved, "--history", 1, 21)[1]
    assert "Baking 1 [21]" in explained
    assert f"[{best['item_id']}]  (goes with" in explained
    printed = cli("shelves", "--model", saved, "--user", 1)[1]
    assert [text for text in [*shelves["label"], *shelves["title"]] if text not in printed] == []


def test_an_item_that_is_new_today_is_printed_with_its_title(cli, own_grocer):
    own_grocer.set_items(pd.DataFrame({"item_id": [999], "title": "Quince"})).save("shop")
    flags = ("--model", "shop", "--user", 1, "--when", "live", "--candidates", 999)
    for command in ("recommend", "explain", "shelves"):
        assert "Quince" in cli(command, *flags)[1]
    assert "\n999," in cli("similar", "--model", "shop", "--all", "-k", 1)[1]


def test_explain_gives_reasons_on_request(ask, model):
    reasons = model.explain([1], clicks=5, reasons=True)["reason"]
    assert ask("explain", "--user", 1, "--reasons")["reason"].tolist() == reasons.tolist()


def test_explain_shows_a_withdrawn_click_by_its_id_alone(cli, saved, small):
    title = small.items.set_index("item_id")["title"][5]
    explain = ("explain", "--model", saved, "--history", "5,6")
    assert f"%  {title} [5]\n" in cli(*explain)[1]
    Path("stock.csv").write_text("item_id,available\n5,false\n")
    cli("set-items", "--model", saved, "--items", "stock.csv")
    assert "%  5\n" in cli(*explain)[1]


def test_similar_and_audience(ask, model):
    similar = model.similar_items([1, 2], where="topic=jazz")
    assert (
        ask("similar", "--item", "1,2", "--where", "topic=jazz")["item_id"].tolist()
        == similar["item_id"].tolist()
    )
    assert (
        ask("audience", "--item", 3, "-k", 7)["user_id"].tolist()
        == model.audience([3], k=7)["user_id"].tolist()
    )


def test_score_keeps_every_pair(ask, cli, saved, model):
    pairs = pd.DataFrame({"user_id": [2, 1, 2], "item_id": [5, 9999, 6]})
    pairs.to_csv("pairs.csv", index=False)
    expected = model.score(pairs, on_unknown="ignore")
    pd.testing.assert_frame_equal(
        ask("score", "--pairs", "pairs.csv"), expected, check_dtype=False, atol=1e-5
    )
    assert "Astronomy 6" in cli("score", "--model", saved, "--pairs", "pairs.csv")[1]


def test_vectors(ask, cli, saved, model):
    assert ask("vectors", "--item", 3)["vector"][0] == model.item_vectors([3])["vector"][0].tolist()
    for flag, expected in {
        "--all": model.user_vectors(),
        "--all-items": model.item_vectors(),
    }.items():
        cli("vectors", "--model", saved, flag, "--out", "vectors.parquet")
        pd.testing.assert_frame_equal(
            pd.read_parquet("vectors.parquet"), expected, check_dtype=False, atol=1e-5
        )


@pytest.mark.parametrize("command", ["recommend", "shelves"])
@pytest.mark.parametrize(
    ("name", "read"), [("all.parquet", pd.read_parquet), ("all.csv", pd.read_csv)]
)
def test_every_users_list_is_streamed(cli, saved, model, monkeypatch, command, name, read):
    monkeypatch.setattr(requests, "USERS_PER_BLOCK", 50)
    assert cli(command, "--model", saved, "--all", "--out", name)[0] == 0
    assert by_user(read(name)) == by_user(getattr(model, command)(range(1, 121)))


@pytest.fixture(scope="module")
def odd_text(fit_small, small, tmp_path_factory):
    events = small.events.assign(item_id="=A\x1b[2J" + small.events["item_id"].astype(str))
    titles = pd.DataFrame({"item_id": events["item_id"].unique(), "title": "@SUM\x1b[2J"})
    path = tmp_path_factory.mktemp("odd")
    fit_small(events, options={"item_features": None}).set_items(titles).save(path)
    return path


def test_ids_and_titles_are_not_formulas_in_csv(cli, odd_text):
    _, out, err = cli("recommend", "--model", odd_text, "--all", "--attributes", "title")
    assert out.count(",'=A\x1b") == 1200
    assert out.count(",'@SUM") == 1200
    assert "formulas" in err


@pytest.mark.parametrize(
    "command", ["recommend --all", "shelves --user 1", "explain --user 1", "similar --all -k 1"]
)
def test_control_characters_stay_text_on_a_terminal(cli, odd_text, monkeypatch, command):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = cli(*command.split(), "--model", odd_text)[1]
    assert "\\x1b[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("recommend --model nowhere --user 1", "no model"),
        ("recommend --model nowhere --all --out x.xls", ".parquet or .csv"),
        ("recommend --model model --user 1 --where topik=jazz", "did you mean 'topic'"),
        ("recommend --model model --user 1 --boost topic=jazz", "CONDITION:FACTOR"),
        ("recommend --model model --user 1 --exclude-file missing.csv", "no such file"),
        ("recommend --model model --user-file items.csv", "no user column"),
        ("score --model model --pairs items.csv", "a user and an item column"),
        ("vectors --model model --all --out x.csv", ".parquet"),
        ("set-items --model model --items items.csv", "no values"),
        ("update --model nowhere", "no model"),
        ("", "required"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(cli, saved, command, cause):
    Path("items.csv").write_text("item_id\n1\n")
    status, _, err = cli(*command.split())
    assert status == 2
    assert err.splitlines()[-1].startswith("error: ")
    assert cause in err


def test_the_version_is_shown(cli):
    assert cli("--version")[:2] == (0, f"{mindrec.__version__}\n")
