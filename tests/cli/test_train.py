import html
import json
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mindrec import Config, Recommender, evaluate, run_experiment, split
from mindrec.evaluation import report, scoring
from mindrec.models.baselines import live, tuning
from mindrec.training import ranking_weights

QUICK = ("--epochs", 2, "--dim", 16)
SCORE = ("evaluate", "--model", "runs/clicks", "--data", "clicks.csv")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch, small_csv):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(cli, monkeypatch):
    """`mindrec train` on clicks.csv, without the time that charts and tuning take."""
    monkeypatch.setattr(report, "render_report", lambda *_: "")
    monkeypatch.setattr(tuning, "MIN_USERS", 10**6)

    def run(*options):
        status, out, err = cli("train", "--data", "clicks.csv", *QUICK, *options)
        assert status == 0, err
        return json.loads(out) if "--json" in options else out

    return run


@pytest.mark.parametrize("by", ["last", "time", "user"])
def test_train_and_evaluate_agree_and_the_model_has_learned_every_event(cli, train, small, by):
    trained = train("--split", by, "--json")
    assert (trained["data"]["users"], trained["data"]["events"]) == (120, len(small.events))
    assert set(trained["metrics"]) == {"mind", "ease", "item_knn", "trending", "popular"}
    assert "replay" not in trained
    low, high = trained["intervals"]["mind"]["recall@50"]
    assert low < trained["metrics"]["mind"]["recall@50"] < high
    for command in (SCORE, SCORE[:3]):
        scored = json.loads(cli(*command, "--json")[1])
        assert scored["metrics"] == trained["metrics"]
        assert scored["evaluation"]["trained_targets"] == 0
    model = Recommender.load("runs/clicks")
    assert model.engine.interactions.learned.sum() == len(small.events)
    unseen = model.recommend(range(1, 121), k=999, on_unknown="raise")
    assert unseen.merge(small.events).empty


@pytest.mark.parametrize(("by", "when"), [("last", "now"), ("time", "later")])
def test_the_printed_call_returns_the_lists_that_were_scored(small, by, when, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_USERS", 10**6)
    # A call made today has today's trend, where a score has that of each user's last click.
    monkeypatch.setattr(scoring, "_follows_trend", lambda *_: False)
    result = run_experiment(small, Config(epochs=1, dim=8), by=by, exclude_seen=False)
    assert f'for when="{when}"' in result.verdict
    assert any("not scored here" in note for note in result.summary["notes"]) == (when == "now")
    train, test = split(small.events, by)
    model = Recommender(result.model.config).fit(train, None, small.items, small.users)
    lists = eval(result.summary["call"], {"model": model, "users": test.users().ids})
    scores = evaluate(lists, test, exclude_seen=False)
    assert scores["ndcg@50"].mean() == pytest.approx(result.summary["metrics"]["mind"]["ndcg@50"])


def test_several_last_clicks_are_each_predicted_from_all_before(cli, small, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_USERS", 10**6)
    out = cli("train", "--data", "clicks.csv", *QUICK, "--test-clicks", 3)[1]
    scored = json.loads(cli(*SCORE, "--test-clicks", 3, "--json")[1])
    assert (scored["evaluation"]["users"], scored["evaluation"]["targets"]) == (120, 360)
    assert scored["evaluation"]["trained_targets"] == 0

    model = Recommender.load("runs/clicks", version="tested")
    events = small.events
    recalls = []
    for _ in range(3):
        events, test = split(events)
        recalls.append(evaluate(model, test)["recall@50"])
    by_user = pd.concat(recalls, axis=1).mean(axis=1)
    assert scored["metrics"]["mind"]["recall@50"] == pytest.approx(by_user.mean())
    interval = stats.ttest_1samp(by_user, 0).confidence_interval()
    assert scored["intervals"]["mind"]["recall@50"] == pytest.approx(list(interval))

    tested, held, result = out.split("\n\n")[-2].splitlines()
    gap = scored["differences"][scored["best_baseline"]]["recall@50"]
    assert tested == "Tested on each user's last 3 clicks, one at a time: 360 targets of 120 users."
    assert f"top 50 held {by_user.mean():.1%}" in held
    assert f"interval of {100 * gap['low']:+.1f} to {100 * gap['high']:+.1f}" in result
    assert ("chance" in result) == (gap["low"] <= 0 <= gap["high"])
    assert scored["verdict"] in html.unescape(Path("runs/clicks/report.html").read_text())


@pytest.mark.parametrize("options", [["--refit", "--split", "time"], ["--split", "none"]])
def test_no_model_is_scored_on_events_that_it_learned(cli, train, options):
    train(*options)
    status, out, err = cli(*SCORE, "--split", "last")
    assert (status, out) == (2, "")
    assert "of this split's targets, so its score would be too high" in err
    has_test = "--refit" in options
    assert [cli(*command)[0] for command in (SCORE, SCORE[:3])] == [0 if has_test else 2] * 2


def test_without_a_file_evaluate_prints_trains_test_even_after_an_update(cli, train, small):
    train()
    table = cli(*SCORE)[1].split("\n\n")[1]
    newest = small.events["timestamp"].max()
    small.events[:9].assign(timestamp=newest + 1).to_csv("day.csv", index=False)
    assert cli("update", "--model", "runs/clicks", "--data", "day.csv", "--epochs", 1)[0] == 0
    assert table in cli(*SCORE[:3])[1]
    assert cli(*SCORE)[0] == 2
    assert "needs --data" in cli(*SCORE[:3], "-k", 5)[2]


def test_a_baseline_that_wins_is_named_as_the_winner(cli, train, monkeypatch):
    # The links would make up for the untrained network.
    monkeypatch.setattr(ranking_weights, "_beats_vectors", lambda *_: False)
    assert "\nmindrec loses: it is" in train("--learning-rate", 1e-9)
    assert cli(*SCORE)[1].startswith("mindrec loses: it is")


def test_evaluate_reads_the_log_and_picks_the_targets_as_training_did(cli, train, small):
    events = small.events.assign(event=np.where(small.events.index % 3, "view", "buy"))
    events.to_csv("clicks.csv", index=False)
    at = events["timestamp"].quantile(0.8, "lower")
    trained = train("--where", "item_id>20", "--target-events", "buy", "--at", at, "--json")
    assert trained["evaluation"]["targets"] == len(
        events.query("item_id > 20 and event == 'buy' and timestamp >= @at")
    )
    assert json.loads(cli(*SCORE, "--at", at, "--json")[1])["metrics"] == trained["metrics"]


@pytest.mark.parametrize("name", ["live.csv", "live.parquet"])
def test_lists_from_a_file_are_scored(train, small, name):
    last = small.events.groupby("user_id").tail(1)[["user_id", "item_id"]]
    lists = pd.concat([last.assign(rank=10), last.assign(item_id=9999, rank=9)])
    write = lists.to_csv if name.endswith("csv") else lists.to_parquet
    write(name, index=False)
    result = train("--lists", name, "-k", 2, "--json")
    assert result["metrics"][name]["mrr@2"] == 0.5
    assert result["best_baseline"] != name


def test_separation_says_whether_the_labels_were_seen(cli, train, small):
    small.items[["item_id", "title"]].to_csv("titles.csv", index=False)
    small.items[["item_id", "topic"]].to_csv("topics.csv", index=False)
    train("--items", "titles.csv")
    assert "by the labels title: the model saw title" in cli(*SCORE)[1]
    assert "by the labels topic: the model saw none" in cli(*SCORE, "--items", "topics.csv")[1]


def test_a_fairer_test_is_named_for_baskets_and_repeats(train, small):
    assert "fairer" not in train()
    again = small.events.groupby("user_id").tail(1).query("user_id > 60")
    pd.concat([small.events, again]).to_csv("clicks.csv", index=False)
    out = train()
    assert "--split time is the fairer test" in out
    assert "50% of the targets are repeats" in out


def test_titles_stay_text_in_the_terminal_and_the_report(cli, small):
    small.items.assign(title="<script>x</script>\x1b[2J$\\x$").to_csv("items.csv", index=False)
    small.events.to_csv("<script>$\\x$.csv", index=False)
    options = "--items", "items.csv", "--repeats", "--lists", "<script>$\\x$.csv"
    out = cli("train", "--data", "clicks.csv", *options, *QUICK)[1]
    page = Path("runs/clicks/report.html").read_text()
    assert "BuyAgain" in page
    assert "Because of <script>x" in out
    assert "\x1b" not in out
    assert "<script" not in page
    assert "Because of &lt;script&gt;" in page
    assert html.unescape(re.search(r'class="verdict">(.*?)<', page)[1]) in out
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3


def test_every_setting_has_its_help_and_range(cli):
    shown = " ".join(cli("train", "--help-all")[1].split())
    assert [each.name for each in fields(Config) if each.metadata["help"][:25] not in shown] == []
    assert "(1 to 64; default: 4)" in shown


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--data missing.csv", "no such file"),
        ("--data empty.csv", "no events"),
        ("--user-col shopper", "no column 'shopper'"),
        ("--epochs 0", "epochs must"),
        ("--preset best", "--preset"),
        ("--device tpu", "unknown device"),
        ("--device mps", "not supported"),
        ("-k 0", "-k"),
        ("--out clicks.csv/model", "can't write"),
        ("--out .", "not a model folder"),
        ("--at tomorrow", "at must be a number"),
        ("--folds 2 --split user", "split by user"),
        ("--folds 20", "too short"),
        ("--test-clicks 2 --split time", "split by last"),
        ("--test-clicks 100", "too short"),
        ("--test-clicks 2 --lists clicks.csv", "finished lists"),
        ("--as-guest", "replay by click"),
        ("--replay-by click --no-replay", "turns off"),
        ("--target-events buy", "event column"),
        ("--lists holes.csv", "an id in each row"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(cli, options, cause):
    Path("empty.csv").write_text("user,item\n")
    Path("holes.csv").write_text("user,item\n1,2\n1,\n")
    status, _, err = cli("train", "--data", "clicks.csv", *options.split())
    assert status == 2
    assert err.count("\n") == 1
    assert cause in err


def test_movielens_beats_the_baselines(cli, public_data):
    public_data("ml-100k")
    metrics = json.loads(cli("train", "--data", "movielens", "--epochs", 4, "--json")[1])["metrics"]
    assert metrics["mind"]["hit_rate@10"] >= 0.18
    assert metrics["item_knn"]["ndcg@50"] > 1.5 * metrics["popular"]["ndcg@50"]
    assert metrics["mind"]["ndcg@50"] > metrics["item_knn"]["ndcg@50"]


@pytest.fixture
def next_day(train, small):
    """Train on the older events, and write the others to day.csv."""
    at = small.events["timestamp"].quantile(0.9, "lower")
    small.events.query("timestamp >= @at").to_csv("day.csv", index=False)
    return at, train("--at", at, "--json")


def test_a_later_file_is_the_whole_test(cli, next_day):
    _, trained = next_day
    _, out, err = cli(*SCORE[:-1], "day.csv", "--json")
    assert "as train tested it" in err
    scored = json.loads(out)
    assert scored["evaluation"] == trained["evaluation"]
    assert scored["metrics"]["mind"] == pytest.approx(trained["metrics"]["mind"])
    assert "split by last" in cli(*SCORE[:-1], "day.csv", "--split", "last")[1]

    day = pd.read_csv("day.csv")
    day.assign(item_id=9999, timestamp=day["timestamp"] + 10**7).to_csv("day.csv", index=False)
    status, _, err = cli(*SCORE[:-1], "day.csv")
    assert (status, "as train tested it" in err) == (0, False)


def test_a_replay_scores_what_followed_the_training(cli, next_day, monkeypatch):
    monkeypatch.setattr(live, "TUNING_VISITS", 5)
    replay = ("--replay", "--visits", 10)
    whole = json.loads(cli(*SCORE, *replay, "--json")[1])
    assert set(whole["metrics"]) == {"mind", "live_trending"}
    out = cli(*SCORE[:-1], "day.csv", *replay)[1]
    assert out.startswith(whole["verdict"])
    assert "were under a day old" in out
    assert cli(*SCORE, *replay, "--split", "user")[0] == 2
    monkeypatch.setattr(live, "TUNING_CLICKS", 5)
    guests = json.loads(
        cli(*SCORE, "--replay-by", "click", "--as-guest", "--visits", 1, "--json")[1]
    )
    assert (guests["when"], guests["evaluation"]["targets"]) == ("now", 1)
    assert guests["call"].startswith("model.recommend(history=")


def test_negative_events_are_no_models_targets_and_the_unit_of_time_is_kept(cli, train, small):
    events = small.events.assign(event=np.where(small.events.index % 5, "view", "dislike"))
    events["timestamp"] -= events["timestamp"].min()
    events.to_csv("clicks.csv", index=False)
    at = events["timestamp"].quantile(0.8, "lower")
    trained = train("--negative-events", "dislike", "--time-unit", "s", "--at", at, "--json")
    views = events.query("event == 'view' and timestamp >= @at")
    assert trained["evaluation"]["targets"] == len(views)
    assert json.loads(cli(*SCORE, "--at", at, "--json")[1])["metrics"] == trained["metrics"]
    assert Recommender.load("runs/clicks").engine.interactions.clock.day == 86_400


@pytest.mark.parametrize("by", ["last", "time"])
def test_where_items_go_stale_fast_train_replays(cli, monkeypatch, by):
    monkeypatch.setattr(tuning, "MIN_USERS", 10**6)
    rng = np.random.default_rng(0)
    hours = np.sort(rng.uniform(0, 240, 400))
    newest_article = (hours / 4).astype(int)
    feed = pd.DataFrame(
        {
            "user_id": rng.integers(40, size=400),
            "item_id": newest_article - rng.integers(3, size=400),
            "timestamp": 1_700_000_000 + (hours * 3600).astype(int),
        }
    )
    feed.to_csv("feed.csv", index=False)
    if by == "time":
        monkeypatch.setattr(report, "render_report", lambda *_: "the question to ask")
    out = cli("train", "--data", "feed.csv", *QUICK, "--split", by)[1]
    assert out.split("\n\n")[-3].startswith("Tested on the newest visits, replayed visit by visit")
    assert (
        '100% of the targets were under a day old: items go stale fast here, so when="live"' in out
    )
    assert "the question to ask" in Path("runs/feed/report.html").read_text()


@pytest.mark.parametrize("source", ["--click-col click", "--impressions shown.csv"])
def test_impressions_reach_train_and_update(cli, train, small, source):
    events = small.events.sort_values("timestamp")
    newest = events["timestamp"].max()
    passed = pd.DataFrame({"user_id": 1, "item_id": [7, 8, 8], "click": 0})
    passed["timestamp"] = [newest - 1, newest - 1, newest + 5]

    def deliver(rows):
        rows.to_csv("shown.csv", index=False)
        is_one_file = "click-col" in source
        log = pd.concat([events.assign(click=1), rows]) if is_one_file else events
        log.to_csv("clicks.csv", index=False)

    def listed(max_shown):
        options = {"candidates": [7, 8], "exclude_seen": False, "max_shown": max_shown}
        return set(Recommender.load("runs/clicks").recommend([1], **options)["item_id"])

    deliver(passed[:2])
    train("--split", "time", *source.split())
    assert (listed(1), listed(2)) == (set(), {7, 8})
    deliver(passed)
    # A click column is remembered from training.
    flags = ["--data", "clicks.csv"] if "click-col" in source else source.split()
    update = ("update", "--model", "runs/clicks", "--epochs", 1, *flags)
    assert "of which 1 are new" in cli(*update)[1]
    assert listed(2) == {7}
    assert "nothing to learn" in cli(*update)[1]
