"""Lists in the middle of a visit: for a guest, and before and after a login."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from common import TIME_UNITS, fitted, leave_one_out, load, run_parts, with_margin
from live import MODES, cut

import mindrec
from mindrec.data.next_clicks import ReplayKind
from mindrec.data.visits import first_event_times
from mindrec.evaluation.intervals import Estimate
from mindrec.evaluation.replay import Period, Person
from mindrec.evaluation.scoring import score_lists

LOGS = ["deskdrop", "ebnerd", "shop"]
CLICKS = 2000
LOGIN_CLICKS = 500
K = 10
METRIC = f"recall@{K}"
PAUSE = 1800  # seconds
GENRE_USERS = 200
GENRE_CLICKS = 5
MIN_GENRE_ITEMS = 50


def by_user(values: pd.Series, form: str = ".3f") -> str:
    """The mean, and half the width of a 95% interval in which each user counts once."""
    estimate = Estimate.of_mean(values)
    low, high = estimate.interval()
    return f"{estimate.value:{form}} ±{(high - low) / 2:.3f}"


def guests(name: str) -> list[dict[str, Any]]:
    """Recall@10 for the next click, asked with the visit's clicks as `history`.

    No list can hold an item before anyone's first click on it. "known" leaves those clicks out.
    """
    model, train, later = cut(name)
    rival = mindrec.LiveTrending(by="click", as_guest=True, time_unit=TIME_UNITS.get(name))
    models: dict[str, Any] = {"mindrec": model, "LiveTrending": rival.fit(train)}
    rows = []
    for mode, exclude_seen in MODES.items():
        kind = ReplayKind("click", as_guest=True)
        period = Period.of(models, later, exclude_seen, None, CLICKS, 0, kind)
        ours, theirs = (period.evaluate(each, [K], None)[METRIC] for each in models.values())
        visits = period.visits
        is_known = first_event_times(period.log)[visits.targets.items] < visits.starts
        rows.append(
            {
                "targets": mode,
                "clicks": len(ours),
                "users": ours.index.nunique(),
                "LiveTrending": by_user(theirs),
                "mindrec": by_user(ours),
                "difference": by_user(ours - theirs.to_numpy(), "+.3f"),
                "gain": f"{ours.mean() / theirs.mean() - 1:+.1%}",
                "known clicks": is_known.sum(),
                "LiveTrending, known": by_user(theirs[is_known]),
                "mindrec, known": by_user(ours[is_known]),
            }
        )
    return rows


def logging_in_last(events: pd.DataFrame) -> pd.DataFrame:
    """Give each visit a new cookie, and leave it anonymous until its last event."""
    events = events.sort_values("timestamp", kind="stable")
    users = events["user_id"]
    pauses = events.groupby("user_id")["timestamp"].diff()
    if pauses.dtype.kind == "m":
        pauses = pauses.dt.total_seconds()
    visit_numbers = (~(pauses < PAUSE)).groupby(users).cumsum()
    cookies = events.groupby([users, visit_numbers]).ngroup()
    is_last = ~cookies.duplicated(keep="last")
    return events.assign(visitor_id=cookies, user_id=users.astype(object).where(is_last, None))


def login(name: str) -> list[dict[str, Any]]:
    """Recall@10 for the same clicks: as a visitor, and as the user with that visitor.

    Both are asked without `when`. New items are those that the user has never had.
    """
    model, _, later = cut(name)
    events = logging_in_last(later)
    rows = []
    for mode, exclude_seen in MODES.items():
        before = Period.of(
            {"mindrec": model}, events, exclude_seen, None, LOGIN_CLICKS, 0, ReplayKind("click")
        )
        visits = before.visits
        accounts = before.log.users.ids_of(visits.users).tolist()
        pairs = zip(accounts, before.people, strict=True)
        after = replace(before, people=[Person(user, each.visitor) for user, each in pairs])
        anonymous, known = (
            score_lists(period.lists_of(model, K, None), visits.targets, visits.users, [K])
            for period in (before, after)
        )
        rows.append(
            {
                "targets": mode,
                "clicks": len(known),
                "users": known.index.nunique(),
                "visitor": by_user(anonymous[METRIC]),
                "logged in": by_user(known[METRIC]),
                "difference": by_user(known[METRIC] - anonymous[METRIC].to_numpy(), "+.3f"),
            }
        )
    return rows


def genres(name: str) -> list[dict[str, Any]]:
    """The share of a list that has the genre of a visit's five clicks, around a login.

    Each user gets a random genre, and clicks on items of it that are new to them, by popularity.
    """
    data = load(name)
    train, valid, _ = leave_one_out(data.events)
    model = fitted(mindrec.Config(), train, valid, data.items, data.users)
    assert data.items is not None
    items = data.items.assign(genre=data.items["genres"].str.split("|")).explode("genre")
    labels = items.groupby("genre")["item_id"].agg(set)
    labels = labels[labels.map(len) >= MIN_GENRE_ITEMS]
    popularity = train["item_id"].value_counts()
    rng = np.random.default_rng(0)
    shares = []
    for user in rng.choice(train["user_id"].unique(), GENRE_USERS, replace=False).tolist():
        genre = labels.iloc[rng.integers(len(labels))]
        seen = train.loc[train["user_id"] == user, "item_id"]
        unseen = popularity[popularity.index.isin(genre) & ~popularity.index.isin(seen)]
        clicks = rng.choice(unseen.index, GENRE_CLICKS, replace=False, p=unseen / unseen.sum())
        times = train["timestamp"].max() + 60 * np.arange(1, GENRE_CLICKS + 1)
        visit = pd.DataFrame({"visitor_id": "cookie", "item_id": clicks, "timestamp": times})
        told = copy.copy(model).remember(visit)
        lists = {
            "the user, before the visit": model.recommend([user], k=K, when="now"),
            "the visitor": told.recommend(visitors=["cookie"], k=K),
            "logged in": told.recommend([user], visitors=["cookie"], k=K),
        }
        shares.append({who: rows["item_id"].isin(genre).mean() for who, rows in lists.items()})
    return [{who: with_margin(values, 2) for who, values in pd.DataFrame(shares).items()}]


if __name__ == "__main__":
    run_parts(
        __doc__,
        {"guests": guests, "login": login, "genres": genres},
        {"guests": LOGS, "login": LOGS, "genres": ["ml-100k"]},
    )
