"""The soak test's shop: its traffic and its changes, with a record of what was acknowledged."""

import itertools
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Lock
from typing import Any

import httpx
import pandas as pd

import mindrec
from mindrec.errors import MindrecError

USERS = 150
ITEMS_PER_TOPIC = 20
# Events without an id are counted by user and item, so these users' events come by one way each.
FILE_USERS = range(10_000, 10_030)
NO_RETRY_USERS = range(20_000, 20_030)
MAX_WITHDRAWN = 12
# Servers follow the store within about a second. They get this many seconds of a working database.
GRACE_SECONDS = 5
# A request that its sender has given up on may still be read by a worker so much later.
LATE_REQUEST_SECONDS = 20
# 0 is no answer. A placement's change conflicts with an earlier one whose answer was lost.
EXPECTED_STATUSES = {200, 0, 409, 503}
Body = dict[str, Any]


@dataclass
class Record:
    """What the servers have been told, and what they answered.

    Attributes:
        ids: The user, or None, of each acknowledged event that has an id.
        sure: By user and item, the events without an id that were acknowledged or are in a file.
        unsure: Those that were sent once and got no clear answer, so may or may not be stored.
        withdrawn: For each withdrawn item, `store_seconds` when that was acknowledged.
        store_seconds: For how long the database has been up, in all.
        wrongly_listed: The withdrawn items that were in a list after their grace.
        lists_at_risk: The lists that were made while any item's grace was over.
    """

    ids: dict[str, int | None] = field(default_factory=dict)
    sure: Counter[tuple[int, int]] = field(default_factory=Counter)
    unsure: Counter[tuple[int, int]] = field(default_factory=Counter)
    erased: set[int] = field(default_factory=set)
    withdrawn: dict[int, float] = field(default_factory=dict)
    store_seconds: float = 0.0
    wrongly_listed: list[int] = field(default_factory=list)
    lists_at_risk: int = 0
    answers: Counter[int] = field(default_factory=Counter)  # by status, with 0 for none
    changes: Counter[str] = field(default_factory=Counter)


class Site:
    """A shop whose people each keep to a few topics. Any number of threads may send its traffic."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.record = Record()
        self.urls: list[str] = []
        self.catalogue = folder / "items.csv"
        self.inbox = folder / "inbox"
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._lock = Lock()
        self._client = httpx.Client(timeout=5, trust_env=False, headers={"Connection": "close"})
        self._unanswered: list[Body] = []
        self._closed: dict[int, float] = {}  # users who have left, and when
        self._visits: Counter[int] = Counter()  # those that are going on, by user
        self._active = list(range(1, USERS + 1))
        self._lately_listed = [1]

        data = mindrec.demo_data(users=USERS, items_per_topic=ITEMS_PER_TOPIC, seed=seed)
        assert data.items is not None
        data.items.assign(stock=5).to_csv(self.catalogue, index=False)
        self._items = data.items["item_id"].tolist()
        self.inbox.mkdir()
        times = data.events["timestamp"]
        past = data.events.assign(timestamp=times + int(time.time()) - 3600 - times.max())
        past.to_csv(self.inbox / "history.csv", index=False)
        self.record.sure.update(zip(past["user_id"], past["item_id"], strict=True))

    def call(self, method: str, path: str, body: Body | None = None, url: str = "") -> Any:
        """Sends a request to any server, and returns the answer, or None if it did not succeed."""
        url = url or self._random.choice(self.urls)
        try:
            response = self._client.request(method, url + path, json=body)
        except httpx.TransportError:
            response = httpx.Response(0)
        if response.status_code not in EXPECTED_STATUSES:
            print(path, body, response.status_code, response.text, file=sys.stderr)
        with self._lock:
            self.record.answers[response.status_code] += 1
        return response.json() if response.is_success else None

    # Traffic.

    def browse(self, stop: Event, pause: float) -> None:
        """Makes visits of lists and clicks until told to stop."""
        while not stop.is_set():
            with self._lock:
                user = self._random.choice(self._active)
                self._visits[user] += 1
            self._visit(user, pause)
            with self._lock:
                self._visits[user] -= 1
            self._click_without_an_id()

    def _visit(self, user: int, pause: float) -> None:
        who: Body = {"visitor": f"cookie-{next(self._numbers)}"}
        logs_in_at = self._random.choice([0, 0, 2, None])
        for page in range(4):
            if page == logs_in_at:
                who = who | {"user": user}
            self._ask(who)
            self._click(who, None if logs_in_at is None else user, self._item_for(user))
            time.sleep(pause)

    def repeat_unanswered(self) -> bool:
        """Sends again the events that got no answer, and says whether all have one by now."""
        with self._lock:
            waiting, self._unanswered = self._unanswered, []
        if waiting and self.call("POST", "/events", {"events": waiting[:1000]}):
            waiting = waiting[1000:]
        with self._lock:
            self._unanswered += waiting
            return not self._unanswered

    def _item_for(self, user: int) -> int:
        topic = (user + 5 * self._random.randrange(3)) % (len(self._items) // ITEMS_PER_TOPIC)
        return 1 + topic * ITEMS_PER_TOPIC + int(ITEMS_PER_TOPIC * self._random.random() ** 2)

    def _ask(self, who: Body) -> None:
        questions: list[tuple[str, Body]] = [
            ("/recommend", who | {"k": 20}),
            ("/recommend", who | {"where": "stock>0", "exclude_seen": False}),
            ("/recommend", who | {"placement": "home"}),
            ("/recommend", {"history": self._lately_listed[:3]}),
            ("/shelves", who),
            ("/similar", {"item": self._random.choice(self._items)}),
        ]
        path, body = self._random.choice(questions)
        record = self.record
        before = record.withdrawn.copy()
        asked_at = record.store_seconds
        answer = self.call("POST", path, body)
        if answer is None:
            return
        rows = answer.get("shelves", [answer])
        listed = [item["item_id"] for row in rows for item in row["items"]]
        self._lately_listed = listed or self._lately_listed
        barred = {
            item
            for item, since in before.items()
            if asked_at > since + GRACE_SECONDS and record.withdrawn.get(item) == since
        }
        with self._lock:
            record.lists_at_risk += bool(barred)
            record.wrongly_listed += barred.intersection(listed)

    def _click(self, who: Body, owner: int | None, item: int) -> None:
        event: Body = who | {"item": item, "event_id": f"click-{next(self._numbers)}"}
        # It counts as acknowledged from here on, since it is sent until it is.
        self.record.ids[event["event_id"]] = owner
        if self.call("POST", "/events", {"events": [event]}) is None:
            with self._lock:
                self._unanswered.append(event)

    def _click_without_an_id(self) -> None:
        user = self._random.choice(NO_RETRY_USERS)
        item = self._item_for(user)
        answer = self.call("POST", "/events", {"events": [{"user": user, "item": item}]})
        with self._lock:
            (self.record.sure if answer else self.record.unsure)[user, item] += 1

    # Changes.

    def change_attributes(self) -> None:
        """Withdraws an item that is being listed, or brings one back, and changes some stock."""
        withdrawn = self.record.withdrawn
        if len(withdrawn) >= MAX_WITHDRAWN:
            item = next(iter(withdrawn))
            del withdrawn[item]
            self.call("POST", "/items", {"items": [{"item_id": item, "available": True}]})
        item = self._lately_listed[0]
        rows = [{"item_id": each, "stock": self._random.randrange(9)} for each in self._items[::20]]
        if self.call("POST", "/items", {"items": [*rows, {"item_id": item, "available": False}]}):
            withdrawn.setdefault(item, self.record.store_seconds)
            self.record.changes["withdrawals"] += 1

    def change_placement(self) -> bool:
        """Gives the home page new rules, which pin and boost even what is withdrawn."""
        known = self.call("GET", "/placements")
        if known is None:
            return False
        rules = [
            {"pin": self._random.choice([*self.record.withdrawn] or self._items), "rank": 1},
            {"boost": self._random.choice(["topic=jazz", "topic=chess", "stock>4"]), "by": 3},
        ]
        revision = max((each["revision"] for each in known["placements"]), default=0)
        body = {"settings": {"k": 12, "rules": rules}, "based_on": revision}
        is_stored = self.call("PUT", "/placements/home", body) is not None
        self.record.changes["placement changes"] += is_stored
        return is_stored

    def deliver_file(self) -> None:
        """Writes a file in two halves, cut within a line, and sometimes a copy of it."""
        users = self._random.choices(FILE_USERS, k=30)
        rows = pd.DataFrame({"user_id": users, "item_id": map(self._item_for, users)})
        text = rows.assign(timestamp=int(time.time())).to_csv(index=False)
        path = self.inbox / f"orders-{next(self._numbers)}.csv"
        path.write_text(text[: text.index("\n", len(text) // 2) - 3])
        time.sleep(3)
        path.write_text(text)
        if self._random.random() < 0.5:
            path.with_stem(f"{path.stem}-again").write_text(text)
        with self._lock:
            self.record.sure.update(zip(rows["user_id"], rows["item_id"], strict=True))
        self.record.changes["files"] += 1

    def close_account(self) -> None:
        """Takes a user out of the traffic. `erase_closed` then forgets them."""
        if len(self._active) > USERS // 3:
            self._closed[self._active.pop()] = time.monotonic()

    def erase_closed(self, erase: Callable[[list[int]], None]) -> bool:
        """Forgets the users who have left, and says whether that is done.

        An event that came after its user's erasure would rightly start a new user. So this waits
        until none of theirs can be on its way.
        """
        since = time.monotonic() - LATE_REQUEST_SECONDS
        users = [user for user, left in self._closed.items() if left < since]
        users = [user for user in users if not self._visits[user]]
        if users and self.repeat_unanswered():
            try:
                erase(users)
            except MindrecError:
                return False
            self.record.erased.update(users)
            self.record.changes["erasures"] += len(users)
            self._closed = {user: left for user, left in self._closed.items() if user not in users}
        return not self._closed
