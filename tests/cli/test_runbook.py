"""The commands that look after a folder, in the order of docs/runbook.md."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import mindrec
from mindrec import Recommender
from mindrec.evaluation import report
from mindrec.storage.facts import describe_store, open_store
from mindrec.training.faults import Fault, NewEvents
from tests.release.pages import folders_to_run
from tests.storage.helpers import LiveEvent, append

SHOP = "runs/shop"
CRAWLER = 666666
WITHDRAWN = 140


@pytest.fixture(autouse=True)
def shop(grocer, own_grocer, tmp_path, monkeypatch):
    """A saved model, an ordinary day, and a day with a crawler."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "render_report", lambda *_: "")
    own_grocer.save(SHOP)
    events = grocer.events.sort_values("timestamp")
    monday = events[-40:].assign(timestamp=events["timestamp"] + pd.Timedelta("1D"))
    tuesday = monday.assign(timestamp=monday["timestamp"] + pd.Timedelta("1D"))
    times = pd.date_range(tuesday["timestamp"].max(), periods=600, freq="s")
    crawl = pd.DataFrame({"user_id": CRAWLER, "item_id": [*range(1, 101)] * 6, "timestamp": times})
    monday.to_csv("monday.csv", index=False)
    pd.concat([tuesday, crawl.assign(event="view")]).to_csv("tuesday.csv", index=False)
    events.query("user_id <= 30").to_csv("history.csv", index=False)
    Path("stock.csv").write_text(f"item_id,available\n{WITHDRAWN},false\n")


@pytest.fixture(params=folders_to_run("runbook"))
def follow(request, cli, monkeypatch):
    """Run a section's commands, and return all that they printed."""
    page = (request.param / "runbook.md").read_text()
    sections = dict(re.findall(r"## (.*?)\n(.*?)(?=\n## |\Z)", page, re.S))

    def run(title, replacements=None):
        printed = ""
        for line in "".join(re.findall(r"```sh\n(.*?)```", sections[title], re.S)).splitlines():
            for old, new in (replacements or {}).items():
                line = line.replace(old, new)
            program, *arguments = shlex.split(line, comments=True)
            if program == "export":
                monkeypatch.setenv(*arguments[0].split("=", 1))
                continue
            status, out, err = cli(*arguments)
            assert status == (3 if "# exits with 3" in line else 0), err
            printed += out + err
        return printed

    return run


def send(*users):
    with open_store(SHOP, write=True) as store:
        append(store, [LiveEvent(str(user), "5") for user in users])


def holds(user, folder=SHOP):
    return Recommender.load(folder).engine.interactions.users.codes([user])[0] >= 0


def is_listed(item, folder=SHOP):
    listed = Recommender.load(folder).recommend([3], k=200, exclude_seen=False)
    return item in listed["item_id"].tolist()


def serving():
    return mindrec.versions(SHOP).query("serving")["version"].item()


def test_the_runbook(follow):
    assert "saved as version 2" in follow("The nightly job")
    assert not is_listed(WITHDRAWN)

    send(CRAWLER, 777)
    printed = follow("A refused night")
    assert re.search(rf"the update was refused: .*{CRAWLER}", printed)
    assert "events of 1 suspects are set aside" in printed
    assert set(pd.read_csv("set-aside.csv")["user_id"]) == {CRAWLER}
    assert (serving(), holds(CRAWLER), holds(777)) == (3, False, True)

    printed = follow("A rollback")
    assert re.search(r"\n3 +yes .* passed", printed)
    assert "version 2 serves now, instead of 3. The next update needs the files" in printed
    assert (serving(), holds(777), is_listed(WITHDRAWN)) == (4, True, False)

    follow("An erasure")
    # This history is a small part of the log, to be quick, and so fails the check.
    printed = follow("Retraining", {"--split none": "--split none --epochs 1 --dim 8 --force"})
    assert "kept from before: the attributes of 140 items, and 1 live events" in printed
    assert (serving(), holds(17), holds(18), is_listed(WITHDRAWN)) == (5, False, True, False)

    follow("A backup")
    assert mindrec.versions("backups/shop").equals(mindrec.versions(SHOP))
    assert holds(777, "backups/shop")


def test_the_move_to_postgresql(follow, postgres, postgres_url, monkeypatch, cli):
    send(777)
    password = re.search(r"(:[^:]*)@", postgres_url)[1]
    urls = {
        "postgresql://shop:secret@db.example/shop": postgres_url,
        "postgresql://shop@db.example/shop": postgres_url.replace(password, ""),
    }
    printed = follow("The move to PostgreSQL", urls)
    assert "store: postgresql://" in printed
    assert password not in printed
    monkeypatch.delenv("MINDREC_STORE")
    assert cli("recommend", "--model", SHOP, "--user", 777)[0] == 2
    flags = ("--model", SHOP, "--store", postgres_url)
    assert cli("update", *flags, "--epochs", 1)[0] == 0
    other = ("--model", SHOP, "--store", postgres.new_store())
    for command in ("versions", "rollback"):
        assert "does not hold the facts" in cli(command, *other)[2]
        assert serving() == 2
        assert cli(command, *flags)[0] == 0
    assert serving() == 1
    assert cli("set-items", *flags, "--items", "stock.csv")[0] == 0
    assert cli("recommend", *flags, "--user", 777, "--on-unknown", "raise")[0] == 0


def test_a_refused_night_does_not_block_the_next_and_can_be_forced(cli):
    update = ("update", "--model", SHOP, "--epochs", 1, "--data")
    send(*[CRAWLER] * 600)
    assert cli(*update, "monday.csv", "--out", "trial")[0] == 3
    assert describe_store(SHOP)["set_aside"] == 0
    assert cli(*update, "monday.csv")[0] == 3
    assert serving() == 2
    status, _, err = cli(*update, "monday.csv")
    assert (status, holds(CRAWLER)) == (0, False)
    assert "600 events of a refused night are still set aside" in err
    assert cli("store", "--model", SHOP, "--drop")[1] == "600 live events were deleted\n"

    assert cli(*update, "tuesday.csv", "--force", "--keep-versions", 2)[0] == 0
    versions = json.loads(cli("versions", "--model", SHOP, "--json")[1])["versions"]
    assert [(row["version"], row["check"][:5]) for row in versions] == [(2, "passe"), (3, "worse")]


def test_only_the_suspects_events_are_set_aside_and_none_is_lost(cli):
    def learned():
        return Recommender.load(SHOP).engine.interactions.counts.sum()

    before = learned()
    send(777)
    update = ("update", "--model", SHOP, "--epochs", 1)
    for _ in range(2):  # a job that is repeated stores nothing twice
        assert cli(*update, "--data", "tuesday.csv")[0] == 3
        assert (serving(), learned(), describe_store(SHOP)["set_aside"]) == (2, before + 41, 600)
    cli("store", "--model", SHOP, "--release")
    assert cli(*update, "--force", "--data", "monday.csv")[0] == 0
    assert learned() == before + 41 + 600 + 40
    assert "0 new events" in cli(*update, "--data", "tuesday.csv")[1]


def test_a_broken_file_keeps_no_live_event_out(cli):
    swapped = pd.read_csv("history.csv").query("item_id > 100")
    swapped = swapped.assign(user_id=swapped["item_id"], item_id=swapped["user_id"] + 5000)
    send(*range(5001, 5031))
    cli("update", "--model", SHOP, "--epochs", 1)
    swapped.to_csv("swapped.csv", index=False)
    send(777)
    status, _, err = cli("update", "--model", SHOP, "--epochs", 1, "--data", "swapped.csv")
    assert (status, "look swapped" in err) == (3, True)
    counts = describe_store(SHOP)
    assert (serving(), holds(777), counts["waiting"], counts["set_aside"]) == (3, True, 0, 0)


def test_live_events_that_fail_without_suspects_are_all_set_aside(cli, monkeypatch):
    monkeypatch.setattr(NewEvents, "faults", lambda _: [Fault("broken")])
    send(777, 778)
    assert cli("update", "--model", SHOP, "--epochs", 1, "--data", "monday.csv")[0] == 3
    assert (serving(), describe_store(SHOP)["set_aside"]) == (1, 2)


def test_starting_afresh_drops_all_facts_but_erasures(cli):
    send(777)
    cli("set-items", "--model", SHOP, "--items", "stock.csv")
    cli("forget", "--model", SHOP, "--user", 17)
    flags = "--data history.csv --split none --epochs 1 --dim 8 --start-afresh"
    assert "kept from before" not in cli("train", "--out", SHOP, *flags.split())[1]
    assert (holds(777), holds(17), is_listed(WITHDRAWN)) == (False, False, True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("rollback", "no version before 1"),
        ("rollback --to 9", "keeps no version '9'"),
        ("store --without-user 1", "with --release"),
        ("store --out aside.txt", ".parquet or .csv"),
        ("store --lost", "with --move-to"),
        ("store --back-up runs", "not empty"),
        ("update --store nonsense", "postgresql"),
        ("outcomes", "--record-lists"),
        ("outcomes --window soon", "a duration"),
        ("outcomes --by week", "unknown by"),
        ("outcomes --out page.pdf", ".html"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(cli, command, cause):
    status, _, err = cli(*command.split(), "--model", SHOP)
    assert status == 2
    assert cause in err.splitlines()[-1]
