"""The shop's year through a server, with an update every night, as its trainer runs them.

    python pipelines/replay_year.py [--customers SHARE] [--days N] [--keep-events DURATION]

The first month is trained on. Each later day's orders go to `POST /events`, and the titles of new
items to `POST /items`. The real time is set back to that day, so that the store is pruned too.
At each month's end, the server's lists are scored on the next month, beside those of a fresh `fit`.
"""

import argparse
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import pandas as pd
import psutil
from common import cpu_seconds, fitted, gain, hardware, load, print_table

import mindrec
from mindrec import Config, cli
from mindrec.serving.schemas import MAX_BATCH
from mindrec.storage.folder import STORE
from mindrec.storage.versions import contents_of
from mindrec.updates.learning import Updater
from mindrec.updates.tasks import run_retraining, run_update

DEPTH = 50
USERS_PER_REQUEST = 100
WAIT_SECONDS = 300
SPAWN = multiprocessing.get_context("spawn")
Row = dict[str, Any]


def shift_real_time(offset: Any) -> None:
    """Make this process's real time differ from the true one by a shared number of seconds."""
    true_time = time.time_ns
    time.time_ns = lambda: true_time() + int(offset.value) * 10**9
    time.time = lambda: time.time_ns() / 1e9


def serve(folder: Path, port: int, offset: Any) -> None:
    shift_real_time(offset)
    cli.main(["serve", "--model", str(folder), "--port", str(port), "--events", "--set-items"])


class Server:
    """`mindrec serve`, in a process of its own."""

    def __init__(self, client: httpx.Client, process: psutil.Process) -> None:
        self.client = client
        self.process = process

    def post(self, route: str, **body: Any) -> Any:
        return self.client.post(route, json=body).raise_for_status().json()

    def send(self, route: str, rows: list[Row]) -> None:
        for start in range(0, len(rows), MAX_BATCH):
            self.post(f"/{route}", **{route: rows[start : start + MAX_BATCH]})

    def wait_for(self, version: int) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.client.get("/health").json()["version"] == version:
                    return
            time.sleep(0.2)
        raise TimeoutError(f"the server has not switched to version {version}")

    def lists(self, users: list[int], exclude_seen: bool) -> pd.DataFrame:
        options = {"k": DEPTH, "when": "later", "exclude_seen": exclude_seen}
        rows = [
            (each["user_id"], item["item_id"], rank)
            for start in range(0, len(users), USERS_PER_REQUEST)
            for each in self.post(
                "/recommend/batch", users=users[start : start + USERS_PER_REQUEST], **options
            )["lists"]
            for rank, item in enumerate(each["items"], 1)
        ]
        return pd.DataFrame(rows, columns=["user_id", "item_id", "rank"])

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@contextmanager
def running_server(folder: Path, offset: Any) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    process = SPAWN.Process(target=serve, args=(folder, port, offset))
    process.start()
    try:
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, timeout=WAIT_SECONDS, trust_env=False) as client:
            server = Server(client, psutil.Process(process.pid))
            server.wait_for(1)
            yield server
    finally:
        process.terminate()
        process.join()


class Year:
    """The replay's data, and what it has measured so far."""

    def __init__(self, folder: Path, share: float) -> None:
        data = load("shop")
        assert data.items is not None
        self.folder = folder
        customers = data.events["user_id"].drop_duplicates().sample(frac=share, random_state=0)
        is_sampled = data.events["user_id"].isin(customers)
        self.events = data.events.loc[is_sampled, ["user_id", "item_id", "timestamp"]]
        self.titles = data.items[["item_id", "title"]].dropna()
        self.days = self.events["timestamp"].dt.floor("D")
        self.first_days = self.days.groupby(self.events["item_id"]).min()
        self.updater = Updater(folder, lambda lines: None)
        self.update_seconds: list[float] = []
        self.retraining_seconds = 0.0
        self.outcomes: Counter[str] = Counter()
        self.recalls: dict[tuple[str, bool], list[float]] = {}

    def fit_until(self, day: pd.Timestamp) -> mindrec.Recommender:
        events = self.events[self.days <= day]
        titles = self.titles[self.titles["item_id"].isin(events["item_id"])]
        return fitted(Config(), events, None, titles)

    def replay(self, day: pd.Timestamp, server: Server) -> None:
        """Send a day's new items and orders, and do what the server's trainer would at night."""
        new = self.titles[self.titles["item_id"].map(self.first_days) == day]
        server.send("items", new.to_dict("records"))
        orders = self.events[self.days == day].rename(
            columns={"user_id": "user", "item_id": "item"}
        )
        orders = orders.assign(timestamp=orders["timestamp"].dt.strftime("%Y-%m-%dT%H:%M:%SZ"))
        server.send("events", orders.to_dict("records"))

        started = time.process_time()
        done = run_update(self.updater, None)
        updated = time.process_time()
        self.update_seconds.append(updated - started)
        self.outcomes[f"update {done.outcome}"] += 1
        if done.is_retraining_due:
            self.outcomes[f"retraining {run_retraining(self.updater).outcome}"] += 1
            self.retraining_seconds += time.process_time() - updated

    def month_until(self, day: pd.Timestamp, server: Server) -> Row:
        """Measure the month that ends with this day."""
        contents = contents_of(self.folder)
        server.wait_for(contents.serving)
        sizes = {path.name: path.stat().st_size / 2**20 for path in self.folder.iterdir()}
        store = sum(size for name, size in sizes.items() if name.startswith(STORE))
        row = {
            "month": f"{day:%Y-%m}",
            "events in the model": f"{contents.version()['events']:,}",
            **self.accuracy(day, server),
            "worker, MiB": max(each.memory_info().rss for each in server.processes()) // 2**20,
            "files, MiB": round(sum(sizes.values()) - store),
            "store, MiB": round(store, 1),
            "start-up, s": round(min(cpu_seconds(self.start_up) for _ in range(3)), 2),
            "update, s": round(statistics.median(self.update_seconds), 1),
            "retraining, s": round(self.retraining_seconds) or None,
        }
        self.update_seconds = []
        self.retraining_seconds = 0.0
        return row

    def start_up(self) -> None:
        mindrec.Recommender.load(self.folder).recommend(self.events["user_id"][:1], when="live")

    def accuracy(self, day: pd.Timestamp, server: Server) -> Row:
        """Score the lists for the next month's returning customers: new items, and with repeats."""
        past = self.events[self.days <= day]
        coming = self.events[(self.days > day) & (self.days <= day + pd.Timedelta(days=30))]
        coming = coming[coming["user_id"].isin(past["user_id"])]
        if coming.empty:
            return {}
        holdout = mindrec.Holdout(past, coming)
        users = coming["user_id"].unique().tolist()
        fresh = self.fit_until(day)

        def fresh_lists(users: list[int], exclude_seen: bool) -> pd.DataFrame:
            return fresh.recommend(users, k=DEPTH, when="later", exclude_seen=exclude_seen)

        askers = {"served": server.lists, "fresh": fresh_lists}
        recalls = {
            (name, is_new): mindrec.evaluate(
                ask(users, is_new), holdout, k=DEPTH, exclude_seen=is_new
            )[f"recall@{DEPTH}"]
            for name, ask in askers.items()
            for is_new in (True, False)
        }
        for key, values in recalls.items():
            self.recalls.setdefault(key, []).append(values.mean())
        row = {
            name: " / ".join(f"{recalls[name, is_new].mean():.3f}" for is_new in (True, False))
            for name in askers
        }
        return row | {"gain, new items": gain(recalls["served", True], recalls["fresh", True])}

    def overall_gain(self, is_new: bool) -> str:
        """Compare the months' means with those of the fresh fits."""
        return gain(*(pd.Series(self.recalls[name, is_new]) for name in ("served", "fresh")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, help="replay only so many, for a quick run")
    parser.add_argument("--customers", type=float, default=1.0, help="the share of them to take")
    parser.add_argument("--keep-events", metavar="DURATION", help="in place of the default")
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        year = Year(Path(scratch, "shop"), args.customers)
        days = pd.DatetimeIndex(year.days.unique()).sort_values()
        months = days.to_period("M")
        history = days[months == months[0]]
        later = days[len(history) :][: args.days]
        offset = SPAWN.Value("d", 0.0, lock=False)
        shift_real_time(offset)

        def go_to_end_of(day: pd.Timestamp) -> None:
            offset.value += (day + pd.Timedelta(hours=23)).timestamp() - time.time()

        go_to_end_of(history[-1])
        year.fit_until(history[-1]).set_retention(events=args.keep_events).save(year.folder)
        rows = []
        with running_server(year.folder, offset) as server:
            for _, month in pd.Series(later).groupby(later.to_period("M")):
                for day in month:
                    go_to_end_of(day)
                    year.replay(day, server)
                rows.append(year.month_until(day, server))
                print(rows[-1], dict(year.outcomes), f"{time.process_time():.0f} CPU s", flush=True)
            used = sum(sum(each.cpu_times()[:2]) for each in server.processes())
        print_table(rows)
        print(f"{dict(year.outcomes)}; the server used {used:.0f} CPU s")
        print(f"against fresh fits: {year.overall_gain(True)} / {year.overall_gain(False)}")
        sent = (year.days <= later[-1]).sum()
        print(f"{len(mindrec.export_events(year.folder)):,} of {sent:,} events are in the folder")


if __name__ == "__main__":
    main()
