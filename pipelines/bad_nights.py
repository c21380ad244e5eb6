"""Measures the guards against bad events: the check of an update, and the bounds on live lists."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from common import TIME_UNITS, fitted, gain, load, run_parts
from freshness import before_last_hours, hours_of
from live import cut

import mindrec
from mindrec.data.batch import Batch, Events
from mindrec.data.interactions import Interactions
from mindrec.evaluation.replay import Period
from mindrec.models import answers, recommender
from mindrec.models.request import Request
from mindrec.ranking import newcomers
from mindrec.state import apply
from mindrec.training.check import checked_update
from mindrec.training.faults import NewEvents
from mindrec.training.walk import NOTHING, Timeline

NIGHTS = 30
SPOILED_EVERY = 15  # nights
FAKE_USERS = 400
RARE_ITEMS = 20
FLOOD_EVENTS = 5000
GUESTS = 2000
VISITS = 300
ATTACKED_EVENTS = 1000
ATTACKED_VISITS = 100
UNUSED_ID = 10**9


def spoiled(past: pd.DataFrame, today: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each fault's name, and today's events with that fault."""
    rare = past["item_id"].value_counts().index[-RARE_ITEMS:]
    fake_users = pd.Series(UNUSED_ID + np.arange(FAKE_USERS)).astype(today["user_id"].dtype)

    def with_events(users: Any, count: int) -> pd.DataFrame:
        added = today.sample(count, replace=True, random_state=0)
        return pd.concat([today, added.assign(user_id=users, item_id=np.resize(rare, count))])

    burst = fake_users.repeat(RARE_ITEMS).to_numpy()
    yield "a burst of fake users", with_events(burst, len(burst))
    yield "one user's flood", with_events(today["user_id"].iloc[0], FLOOD_EVENTS)
    yield "swapped columns", today.rename(columns={"user_id": "item_id", "item_id": "user_id"})


def night(model: mindrec.Recommender, events: pd.DataFrame) -> dict[str, Any]:
    """Update the model unless the check objects. Return the result, with the processor times."""
    seconds = {}

    def timed_check(*arguments: Any) -> Any:
        seconds["check"] = -time.process_time()
        try:
            return checked_update(*arguments)
        finally:
            seconds["check"] += time.process_time()

    started = time.process_time()
    with mock.patch.object(recommender, "checked_update", timed_check):
        try:
            check: dict[str, Any] = {**(model.update(events).engine.notes.check or {})}
        except mindrec.UpdateRefusedError as error:
            check = error.check
    seconds["rest"] = time.process_time() - started - seconds["check"]
    return check | seconds


def nights_after(
    model: mindrec.Recommender, older: pd.DataFrame, newer: pd.DataFrame
) -> list[dict[str, Any]]:
    """Update a model of `older` with the days of `newer`, and try spoiled copies of some."""
    results = []
    days = list(newer.groupby(hours_of(newer["timestamp"]) // 24))[:NIGHTS]
    for number, (_, today) in enumerate(days):
        if number % SPOILED_EVERY == 1:
            for fault, events in spoiled(older, today):
                results.append({"night": fault} | night(copy.copy(model), events))
        results.append({"night": "ordinary"} | night(model, today))
    rows = []
    for label, group in pd.DataFrame(results).groupby("night", sort=False):
        change = group["after"] / group["before"] - 1
        rows.append(
            {
                "night": label,
                "nights": len(group),
                "refused": (group["verdict"] == "worse").sum(),
                "unchecked": (group["verdict"] == "unchecked").sum(),
                "change in next-click NDCG@10": f"{change.min():+.0%} to {change.max():+.0%}",
                "time added": f"{group['check'].sum() / group['rest'].sum():.0%}",
                "at most": f"{(group['check'] / group['rest']).max():.0%}",
            }
        )
    return rows


def nights(name: str) -> list[dict[str, Any]]:
    """Start from the model that freshness.py updates hourly."""
    events = load(name).events
    older = before_last_hours(mindrec.split(events, "time")[0])
    return nights_after(fitted(mindrec.Config(), older), older, events.drop(older.index))


def crowd(depths: Sequence[int], items: Sequence[Any], period: pd.DataFrame) -> pd.DataFrame:
    """New users, who each take so many random `items` at the time of some event of `period`."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(len(depths)), depths)
    taken = np.concatenate([rng.permutation(items)[:depth] for depth in depths])
    moments = period["timestamp"].sample(len(depths), replace=True, random_state=0)
    return pd.DataFrame(
        {"user_id": UNUSED_ID + users, "item_id": taken, "timestamp": moments.array[users]}
    )


def as_visitors(events: pd.DataFrame) -> pd.DataFrame:
    return events.rename(columns={"user_id": "visitor_id"})


def rarest(past: pd.DataFrame, count: int) -> list[Any]:
    return past["item_id"].value_counts().index[-count:].tolist()


def unused_items(count: int) -> list[int]:
    return [*range(UNUSED_ID, UNUSED_ID + count)]


def attacks(past: pd.DataFrame, period: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each attack's name and its events, which are spread over a period."""
    rare = rarest(past, RARE_ITEMS)
    yield "400 users on 20 rare items", crowd([RARE_ITEMS] * FAKE_USERS, rare, period)
    yield "60 users on 8 rare items", crowd([8] * 60, rare[:8], period)
    yield "400 users on 10 of 50 made-up items", crowd([10] * FAKE_USERS, unused_items(50), period)
    popular = past["item_id"][-2000:].value_counts().index[:5].tolist()
    cookies = crowd([15] * FAKE_USERS, rare[:10] + popular, period)
    cookies["timestamp"] = (
        period["timestamp"].sample(len(cookies), replace=True, random_state=0).array
    )
    yield "400 cookies that come back, on 10 rare and 5 popular items", as_visitors(cookies)


def campaigns(past: pd.DataFrame, period: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each campaign's name and its events. Its people leave at a steady rate."""

    def guests(items: list[Any], mean_depth: float) -> pd.DataFrame:
        depths = np.random.default_rng(0).geometric(1 / mean_depth, GUESTS)
        return crowd(np.minimum(depths, len(items)).tolist(), items, period)

    yield "a launch of 6 items, as users", guests(unused_items(6), 1.7)
    yield "a launch of 6 items, as visitors", as_visitors(guests(unused_items(6), 1.7))
    yield "a collection of 40 items", guests(unused_items(40), 4)
    yield "a clearance of 12 rare items", guests(rarest(past, 12), 3)


def crowds(name: str) -> list[dict[str, Any]]:
    """The check's verdict on the first day after the cut, with an attack or a campaign."""
    model, past, later = cut(name)
    today = later[hours_of(later["timestamp"]) < hours_of(later["timestamp"]).min() + 24]
    rows = []
    for label, added in [*attacks(past, today), *campaigns(past, today)]:
        check = night(copy.copy(model).remember(added), today)
        suspects = check.get("suspects", [])
        rows.append(
            {
                "crowd": label,
                "verdict": check["verdict"],
                "suspects": len(suspects),
                "real users among them": today["user_id"].drop_duplicates().isin(suspects).sum(),
            }
        )
    return rows


def false_alarms(name: str) -> list[dict[str, Any]]:
    """On how many of a log's last days a known fault is found. Nothing is trained."""
    events = load(name).events
    days = hours_of(events["timestamp"]) // 24
    nights = np.unique(days)[1:][-NIGHTS:]
    log = Interactions.of(events[days < nights[0]], TIME_UNITS.get(name))
    alarms = 0
    for day in nights:
        log = log.merge(Events.of_frame(events[days == day])).interactions
        alarms += bool(NewEvents(log).faults())
        log = log.all_learned()
    return [{"nights": len(nights), "with a fault": alarms}]


@contextmanager
def unbounded() -> Iterator[None]:
    """Let new accounts count in full."""
    with mock.patch.object(newcomers, "MIN_NEW_ACCOUNTS", np.inf):
        yield


def live_recalls(
    model: mindrec.Recommender, period: Period, added: pd.DataFrame | None = None
) -> pd.Series:
    """Recall@10 for each of a period's visits. The model also hears `added`, in its time."""
    fakes = NOTHING
    if added is not None:
        fakes = Timeline.of(Batch.of_frames(added).events, np.asarray(period.log.clock.read(added)))
    visits = period.visits
    state = model.engine
    recalls = []
    steps = zip(period.events.steps(visits.starts), fakes.steps(visits.starts), strict=True)
    for row, (real, fake) in enumerate(steps):
        state = apply(apply(state, Batch(real)), Batch(fake))
        asked = Request(users=[period.people[row].user], when="live", on_unknown="ignore")
        listed = answers.recommend(state, asked.encode(state))["item_id"]
        recalls.append(np.isin(period.log.items.ids_of(visits.targets[row]), listed).mean())
    return pd.Series(recalls)


def live_attacks(name: str) -> list[dict[str, Any]]:
    """Returning users' live Recall@10, while an attack goes on among the next events."""
    model, past, later = cut(name)
    during = later.sort_values("timestamp", kind="stable")[:ATTACKED_EVENTS]
    period = Period.of({"mindrec": model}, during, True, (), ATTACKED_VISITS, seed=0)
    with unbounded():
        results = {"none": live_recalls(model, period)}
        label, added = next(attacks(past, during))
        results[f"{label}, without the bound"] = live_recalls(model, period, added)
    for label, added in attacks(past, during):
        results[label] = live_recalls(model, period, added)
    return [
        {"attack": label, "Recall@10": recalls.mean(), "change": gain(recalls, results["none"])}
        for label, recalls in results.items()
    ]


def live_cost(name: str) -> list[dict[str, Any]]:
    """What the bound on new accounts does to live Recall@10 when nobody attacks."""
    model, _, later = cut(name)
    period = Period.of({"mindrec": model}, later, True, (), VISITS, seed=0)
    with unbounded():
        plain = live_recalls(model, period)
    bounded = live_recalls(model, period)
    return [{"Recall@10": bounded.mean(), "change": gain(bounded, plain)}]


def new_hit(name: str) -> list[dict[str, Any]]:
    """The share of recent users whose live list has a new item that 400 new users just took."""
    model, past, _ = cut(name)
    past = past.sort_values("timestamp", kind="stable")
    recent = past["user_id"][::-1].unique()
    hit = crowd([1] * FAKE_USERS, unused_items(1), past[-1:])
    rows = []
    for count in (0, 3, 10):
        regulars = hit[:count].assign(user_id=recent[:count])
        told = copy.copy(model).remember(pd.concat([hit, regulars]))
        listed = told.recommend(recent[10:110], when="live")
        rows.append(
            {"returning users": count, "lists": (listed["item_id"] == UNUSED_ID).sum() / 100}
        )
    return rows


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "nights": nights,
            "crowds": crowds,
            "false-alarms": false_alarms,
            "live-attacks": live_attacks,
            "live-cost": live_cost,
            "new-hit": new_hit,
        },
        {
            "nights": ["deskdrop", "shop"],
            "crowds": ["deskdrop", "ebnerd"],
            "false-alarms": ["deskdrop", "ebnerd", "shop", "foursquare"],
            "live-attacks": ["deskdrop", "ebnerd"],
            "live-cost": ["deskdrop", "ebnerd"],
            "new-hit": ["deskdrop", "ebnerd"],
        },
    )
