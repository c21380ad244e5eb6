"""However the same events and facts arrive, the state is the same.

A state machine changes two Python processes, a server and their folder in any order, and compares
each with a naive model made of lists.
"""

import shutil
import tempfile
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pandas as pd
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mindrec
from mindrec.data.ids import visitor_token
from mindrec.data.placements import in_use
from mindrec.serving.live_model import LiveModel
from mindrec.storage import facts, placements, saving
from tests.storage.helpers import LiveEvent, append, attribute, history, load

START = 1_800_000_000  # the real time at which each run begins, in Unix seconds
HOUR = 3600
USERS = (1, 2, 101)  # the last user and the last item are not in the first log
# This user's one cookie, which is anonymous in some events and logged in in others.
MEMBER = 3
COOKIE = visitor_token("cookie")
ITEMS = (1, 2, 101)
CONFIG = mindrec.Config(dim=4, epochs=1, window=4, encoder_layers=0, interests=2, negatives=0)
# Within a week nothing is pruned, so the naive model needs no rule for that.
MOST_ERASURES = 8


class Event(NamedTuple):
    second: int  # the real time at which it happened
    user: int | str
    item: int
    is_login: bool = False


class Cell(NamedTuple):
    second: int
    item: int
    available: bool


class Setting(NamedTuple):
    second: int
    placement: str
    k: int  # 0 deletes it


@dataclass(frozen=True)
class Naive:
    """All that a process or a folder has been told."""

    events: list[Event] = field(default_factory=list)
    shown: list[Event] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    erasures: list[tuple[int, int]] = field(default_factory=list)  # the second, and the user
    logins: list[int] = field(default_factory=list)  # their seconds
    settings: list[Setting] = field(default_factory=list)

    def __add__(self, other):
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Naive(*(sorted({*own, *more}) for own, more in pairs))

    def facts(self):
        return Naive(cells=self.cells, erasures=self.erasures, settings=self.settings)

    def items_of(self, user, events):
        erased = max((second for second, who in self.erasures if who == user), default=0)
        own = (event for event in events if self.owner(event) == user)
        return [event.item for event in own if event.second > erased]

    def owner(self, event):
        is_claimed = event.user == COOKIE and event.second <= max(self.logins, default=0)
        return MEMBER if is_claimed else event.user

    def available(self, item):
        return [None, *(cell.available for cell in self.cells if cell.item == item)][-1]

    def placements(self):
        lengths = {each.placement: each.k for each in self.settings}
        return {name: {"k": k} for name, k in lengths.items() if k}


@dataclass
class Process:
    model: mindrec.Recommender
    naive: Naive
    training: int  # stands for its last `fit` or `update`


FIRST_LOG = [
    Event(START - 60 * minutes, 1 + minutes % 12, 1 + minutes * 7 % 11)
    for minutes in range(60, 0, -1)
]


def written(second, form):
    """Returns a real time as a log of this form writes it."""
    if form == "unix":
        return second
    return pd.Timestamp(second + 9 * HOUR * (form == "local"), unit="s")


def frame(events, form):
    rows = [
        (each.user, each.item, written(each.second, form), COOKIE if each.is_login else None)
        for each in events
    ]
    columns = ["user_id", "item_id", "timestamp", "visitor_id"]
    return pd.DataFrame(rows, columns=columns) if rows else None


@cache
def first_model(form):
    model = mindrec.Recommender(CONFIG, device="cpu", index="exact")
    return model.fit(frame(FIRST_LOG, form))


def shown_items(engine, user):
    log = engine.interactions
    if log.impressions is None:
        return []
    return log.items.ids_of(log.impressions.take(log.users.codes([user])).items).tolist()


users = st.sampled_from(USERS)
items = st.sampled_from(ITEMS)
flags = st.booleans()
processes = st.sampled_from([0, 1])
# Places in the list of all that has happened, counted from its end. They may repeat.
picks = st.lists(st.integers(0, 7), max_size=4)
erasures = st.tuples(st.just("forget"), users)
# With so few cells, writes often meet.
cells = st.tuples(st.just("set"), st.sampled_from([1, 101]), flags)
placement_names = st.sampled_from(["home", "cart"])
fact_changes = erasures | cells | st.tuples(st.just("place"), placement_names, st.integers(0, 3))


class Shop(RuleBasedStateMachine):
    """What happens is kept in `world`, and is delivered later, twice or never."""

    def __init__(self, form):
        super().__init__()
        self.form = form
        self.now = float(START)
        self.world = Naive()
        self.stack = ExitStack()
        self.stack.enter_context(mock.patch.object(time, "time", self.tick))
        self.stack.enter_context(mock.patch.object(time, "time_ns", lambda: int(self.tick() * 1e9)))
        self.stack.enter_context(warnings.catch_warnings(action="ignore"))
        self.folder = Path(tempfile.mkdtemp()) / "model"
        self.stack.callback(shutil.rmtree, self.folder.parent)

    def teardown(self):
        self.stack.close()

    def tick(self):
        self.now += 1e-4
        return self.now

    def wait(self, seconds=60):
        self.now = float(int(self.now) + seconds)
        return int(self.now)

    def happen(self, user, item, is_login=False):
        """The user is shown an item, and clicks it."""
        shown = Event(self.wait(), user, item)
        self.world += Naive([Event(self.wait(), user, item, is_login)], [shown])
        self.wait()

    def picked(self, clicks, shown):
        def some(rows, places):
            return list(dict.fromkeys(rows[-1 - place % len(rows)] for place in places))

        events = some(self.world.events, clicks)
        logins = [event.second for event in events if event.is_login]
        return Naive(events, some(self.world.shown, shown), logins=logins)

    def in_folder(self):
        return self.versions[self.serving] + self.store

    def change_fact(self, change, process=None):
        """Forgets a user, or sets a cell or a placement, in a process or straight in the folder."""
        model = process and process.model
        if change[0] == "set":
            _, item, available = change
            told = Naive(cells=[Cell(self.wait(), item, available)])
            rows = pd.DataFrame({"item_id": [item], "available": [available]})
            model.set_items(rows) if model else facts.set_items(self.folder, [rows])
        elif change[0] == "place":
            _, name, k = change
            known = (process.naive if process else self.store).placements()
            wanted = {"k": k} if k else None
            if known.get(name) == wanted:
                return
            told = Naive(settings=[Setting(self.wait(), name, k)])
            if model:
                model.set_placement(name, wanted)
            else:
                with facts.open_store(self.folder, write=True) as store:
                    placements.set_placements(store, {name: wanted}, {})
        elif len(self.world.erasures) < MOST_ERASURES:
            _, user = change
            self.happen(user, 1)  # a last click, which no file has brought yet
            told = Naive(erasures=[(self.wait(), user)])
            model.forget([user]) if model else saving.forget_users(self.folder, [user])
            # Until then, a date without a zone can't be told from an earlier one in local time.
            self.wait(15 * HOUR)
        else:
            return
        self.world += told
        if process:
            process.naive += told
        else:
            self.store += told

    @initialize()
    def open_shop(self):
        first_model(self.form).save(self.folder, keep_versions=100)
        self.versions = {0: Naive(FIRST_LOG)}  # by training
        self.serving = 0
        self.store = Naive()
        for item in (1, 101):
            self.change_fact(("set", item, False))
        self.processes = [Process(load(self.folder), self.in_folder(), 0) for _ in range(2)]
        self.server = LiveModel(self.folder, load)
        self.stack.callback(self.server.store.close)
        self.served = self.in_folder()
        for user in USERS:
            self.happen(user, 2)

    @rule(user=users, item=items)
    def click(self, user, item):
        self.happen(user, item)

    @rule(item=items, logs_in=flags)
    def visit(self, item, logs_in):
        self.happen(COOKIE, item)
        if logs_in:
            self.happen(MEMBER, item, is_login=True)

    @rule(place=processes, clicks=picks, shown=picks, learns=flags)
    def remember_or_update(self, place, clicks, shown, learns):
        process = self.processes[place]
        told = self.picked([0, *clicks], shown)
        events = frame(told.events, self.form)
        impressions = frame(told.shown, self.form)
        if learns:
            process.model.update(events, impressions=impressions, epochs=1, on_worse="ignore")
            process.training = self.wait()
        else:
            process.model.remember(events, impressions=impressions)
        process.naive += told

    @rule(clicks=picks, shown=picks)
    def report_live(self, clicks, shown):
        def rows(events):
            times = [written(event.second, self.form) for event in events]
            times = times if self.form == "unix" else [each.isoformat() for each in times]
            pairs = zip(events, times, strict=True)
            return [
                LiveEvent(str(each.user), str(each.item), at, True, visitor=each.is_login * COOKIE)
                for each, at in pairs
            ]

        told = self.picked(clicks, shown)
        with facts.open_store(self.folder, write=True) as store:
            append(store, rows(told.events), shown=rows(told.shown))
        self.store += told

    @rule(place=processes, changes=st.lists(fact_changes, min_size=1, max_size=2), saves=flags)
    def change_in_python(self, place, changes, saves):
        for change in changes:
            self.change_fact(change, self.processes[place])
        if saves:
            self.save(place)

    @rule(changes=st.lists(fact_changes, min_size=1, max_size=2))
    def change_by_command(self, changes):
        for change in changes:
            self.change_fact(change)

    @precondition(lambda self: self.store.settings)
    @rule(place=st.integers(0, 9))
    def restore_placement(self, place):
        name = self.store.settings[-1].placement
        history = mindrec.placement_history(self.folder, name)
        revision, _, settings = history.iloc[place % len(history)]
        second = self.wait()
        mindrec.undo_placement(self.folder, name, to=revision, based_on=len(history))
        self.store += Naive(settings=[Setting(second, name, settings["k"] if settings else 0)])

    @rule(
        place=processes,
        clicks=picks,
        shown=picks,
        meanwhile=st.none() | st.tuples(fact_changes, flags),
    )
    def fit(self, place, clicks, shown, meanwhile):
        def on_epoch(_):
            if meanwhile:
                change, in_python = meanwhile
                self.change_fact(change, process if in_python else None)
            return True

        process = self.processes[place]
        # A log shows that it is in local time only by many users who are ahead of UTC.
        crowd = [Event(self.wait(1), user, 3) for user in range(20, 32)]
        told = Naive(FIRST_LOG + crowd) + self.picked(clicks, shown)
        impressions = frame(told.shown, self.form)
        process.model.fit(frame(told.events, self.form), impressions=impressions, on_epoch=on_epoch)
        process.naive = replace(process.naive, events=[], shown=[]) + told
        process.training = self.wait()

    @rule(place=processes)
    def save(self, place):
        process = self.processes[place]
        process.model.save(self.folder, overwrite=True, on_worse="ignore")
        inherited = Naive(logins=self.versions[self.serving].logins)
        learned = replace(process.naive, cells=[], erasures=[], settings=[])
        self.versions[process.training] = learned + inherited
        self.serving = process.training
        self.store += process.naive.facts()

    @rule(place=processes)
    def load(self, place):
        self.processes[place] = Process(load(self.folder), self.in_folder(), self.serving)

    @precondition(lambda self: len(self.versions) > 1)
    @rule(place=st.integers(0, 9))
    def rollback(self, place):
        place %= len(self.versions)
        mindrec.rollback(self.folder, to=int(mindrec.versions(self.folder)["version"][place]))
        self.serving = list(self.versions)[place]

    @invariant()
    def each_holds_what_it_was_told(self):
        for process in self.processes:
            self.assert_same(process.model.engine, process.naive)
        # A server follows the store more often than the folder, so at first it has the old version.
        self.server.follow_store()
        self.assert_same(self.server.engine, self.served + self.store)
        assert self.server.follow_folder() != "failed"
        self.served = self.in_folder()
        self.assert_same(self.server.engine, self.served)

    def assert_same(self, engine, naive):
        for user in (*USERS, MEMBER, COOKIE):
            assert history(engine, user) == naive.items_of(user, naive.events)
            assert shown_items(engine, user) == naive.items_of(user, naive.shown)
        has_column = "available" in engine.rules.attributes.columns
        for item in ITEMS:
            available = attribute(engine, "available", item) if has_column else None
            assert available == naive.available(item)
        stored = {each.name: each.settings for each in in_use(engine.placements)}
        assert stored == naive.placements()
        log = engine.interactions
        assert log.newest <= log.clock.read(frame([Event(int(self.now), 1, 1)], self.form))[0]


@pytest.mark.parametrize("form", ["utc", "local", "unix"])
def test_the_state_is_that_of_a_naive_model_however_things_arrive(form):
    steps = settings(max_examples=10, stateful_step_count=25, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Shop(form), settings=steps)
