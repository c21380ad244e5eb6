"""What came of the lists that were served: click rates, conversions, value, and the A/B test."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.clock import parse_duration
from mindrec.data.placements import CHALLENGER, MAIN
from mindrec.errors import ConfigError, DataError, warn
from mindrec.evaluation.intervals import Estimate, difference_of_ratios, rate_interval
from mindrec.limits import require_choice
from mindrec.storage.facts import open_store
from mindrec.storage.folder import model_folder
from mindrec.storage.versions import contents_of

NO_TEST = "none"
NO_PLACEMENT = "(none)"  # which no placement can be named
GROUPINGS = ("day", "version", "arm")
ALL_GROUPINGS = (*GROUPINGS, "test", "placement")
WINDOW = "1d"

CLICK_RATE = "click_rate"
CONVERSION = "conversion:"  # followed by the kind of event
VALUE = "value"

# Each arm needs so many users, and so many of them should be expected to have the outcome. Below
# that, a mean over users is too far from normal for its interval to hold.
MIN_USERS = 30
MIN_USERS_WITH_OUTCOME = 10
# Arms are called unbalanced if a fair split would be so far off in fewer than this share of tests.
MISMATCH_LEVEL = 0.001
# While servers are restarted in turn, so many of a test's lists may come from those without it.
MAX_OUTSIDE_SHARE = 0.01

COMPARISON_COLUMNS = ["metric", MAIN, CHALLENGER, "difference", "low", "high"]


def outcomes(
    path: str | PathLike[str],
    *,
    by: str | Iterable[str] = GROUPINGS,
    window: str = WINDOW,
    since: str | None = None,
    store: str | None = None,
) -> pd.DataFrame:
    """Report what users did with the lists that `mindrec serve --record-lists` returned.

    An event that names a `list_id` is credited to that list, if the list held its item. Any other
    event is credited to the user's last list that held the item, within `window`. Times are those
    at which the server sent the list and received the event.

    Every metric is per list. "click_rate" is the share of lists that were credited with any event,
    other than the model's negative events. "conversion:KIND" is the share with an event of that
    kind. "value" is the sum of the credited events' values.

    An A/B test is its challenger, share and seed, and each is judged by itself. A warning is given
    if its arms' sizes don't match the share, or if some server ran without it. A placement's test
    of two settings is judged likewise, on that placement's lists. It gives a list its "arm" and
    "test", unless two models were being compared too.

    Args:
        path: The folder of the main model.
        by: What to group by: any of "day" (in UTC), "version", "placement", "arm" and "test".
            Where there were several tests, "arm" brings "test" with it.
        window: How long after a list an event without a `list_id` is credited to it, such as "2h".
        since: Only use the lists of this last period, such as "14d". By default all that are kept.
        store: The URL of the store. By default the folder's own.

    Returns:
        A row for each group and `metric`, with the columns in `by`, the group's numbers of `lists`
        and `users`, the metric's `total`, and its `mean` with a 95% interval from `low` to `high`.
        Intervals treat the user as the unit; "value" has none unless ten users have a value.
        `attrs["verdict"]` says in one sentence whether the newest challenger's click rate differs
        from the main arm's. `attrs["comparison"]` has a dict for each `metric`, with the means of
        `main` and `challenger`, their `difference`, and its interval from `low` to `high`, which
        is None where there is too little data. `attrs["notes"]` lists what was left out.
        `attrs["tests"]` has those three for each `test`, newest first.

    Raises:
        ConfigError: If `by` names something else, or a duration can't be read.
        DataError: If no list was recorded.
        ModelError: If the folder holds no model, or its store can't be reached.
    """
    by = checked_groupings(by)
    return Outcomes.read(path, window, since, store).frame(by)


def checked_groupings(by: str | Iterable[str]) -> list[str]:
    """Check the `by` of `outcomes`, and return its distinct names."""
    names = list(by) if isinstance(by, Iterable) and not isinstance(by, str) else [by]
    if not names:
        raise ConfigError(f"by needs at least one of {', '.join(ALL_GROUPINGS)}")
    for name in names:
        require_choice("by", name, ALL_GROUPINGS)
    return list(dict.fromkeys(names))


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The served lists, and what each was credited with.

    Attributes:
        lists: A row for each list: `served`, `day`, `version`, `arm`, `share` (that of its arm),
            `test`, `is_anonymous`, and `user`, a code. Each anonymous list is a user of its own.
            Then `placement`, and for its own test `placement_arm`, `placement_share` and
            `placement_test`.
        credits: The same rows, with a column for each metric.
        credit_notes: How many events were credited, and by which rule.
    """

    lists: pd.DataFrame
    credits: pd.DataFrame
    credit_notes: list[str]

    @classmethod
    def read(
        cls, path: str | PathLike[str], window: str, since: str | None, store: str | None
    ) -> "Outcomes":
        """Read a folder's store. The arguments are those of `outcomes`."""
        parse_duration(window, "window")
        start = 0.0 if since is None else time.time() - parse_duration(since, "since")
        negative_kinds = contents_of(model_folder(path)).version().get("negative_events", ())
        with open_store(path, store) as opened:
            lists, events = opened.lists_and_events(start)
            set_aside = opened.counts({})["set_aside"]
        if lists.empty:
            period = "" if since is None else f" in the last {since}"
            raise DataError(
                f"no list of {path} was recorded{period}: serve it with --record-lists and --events"
            )
        if set_aside:
            warn(f"{set_aside:,} events of a refused night are set aside, so its rates are too low")
        result = cls.of(lists, events, window, negative_kinds)
        for test in result.tests:
            if test.mismatch:
                warn(f"in the test of {test.name}, {test.mismatch}")
        return result

    @classmethod
    def of(
        cls,
        lists: pd.DataFrame,
        events: pd.DataFrame,
        window: str = WINDOW,
        negative_kinds: Iterable[str] = (),
    ) -> "Outcomes":
        """Credit events to lists. The frames are those of `Store.lists_and_events`."""
        lists = lists.sort_values("served", kind="stable", ignore_index=True)
        events = events.sort_values("received", kind="stable", ignore_index=True)
        rows = _credited_lists(lists, events, parse_duration(window, "window"))
        credited = events.assign(row=rows)[rows >= 0]

        def has_any(chosen: pd.DataFrame) -> np.ndarray:
            return np.bincount(chosen["row"], minlength=len(lists)) > 0

        credits = {CLICK_RATE: has_any(credited[~credited["kind"].isin(list(negative_kinds))])}
        for kind, of_kind in credited[credited["kind"] != ""].groupby("kind"):
            credits[f"{CONVERSION}{kind}"] = has_any(of_kind)
        valued = credited.dropna(subset="value")
        if len(valued):
            credits[VALUE] = np.bincount(valued["row"], valued["value"].astype(float), len(lists))

        # The arm went by the visitor where there was one, so that is the unit.
        users, known = pd.factorize(lists["visitor"].astype(object).fillna(lists["user_id"]))
        is_anonymous = users < 0
        users[is_anonymous] = len(known) + np.arange(is_anonymous.sum())
        days = lists["served"].to_numpy().astype("M8[s]").astype("M8[D]")
        described = lists[["served", "version", "arm", "share"]].assign(
            day=days, test=_test_names(lists), user=users, is_anonymous=is_anonymous
        )
        described = described.join(_placement_columns(lists))
        only_placement = described["placement_test"].notna() & (described["test"] == NO_TEST)
        for name in ("test", "arm", "share"):
            described[name] = described[name].mask(only_placement, described[f"placement_{name}"])
        return cls(described, pd.DataFrame(credits), _credit_notes(events, rows, window))

    def groupings(self, by: list[str]) -> list[str]:
        """Return `by`, with "test" if one arm's rows would otherwise pool several tests."""
        tested = self.lists["placement"][self.lists["placement_test"].notna()]
        is_mixed = len(self.tests) > 1 or (len(tested) and self.lists["placement"].nunique() > 1)
        is_pooling = "arm" in by and "test" not in by and is_mixed
        return ["test", *by] if is_pooling else by

    def table(self, by: list[str]) -> pd.DataFrame:
        """Return the rows that `outcomes` documents, grouped by just these columns."""
        rows = []
        for key, lists in self.lists.groupby(by):
            totals, counts = _by_user(self.credits, lists)
            for metric, column in totals.items():
                values = column.to_numpy(float)
                estimate = Estimate.of_ratio(values, counts)
                interval = (math.nan, math.nan)
                if metric != VALUE:
                    interval = rate_interval(values, counts)
                elif np.count_nonzero(values) >= MIN_USERS_WITH_OUTCOME:
                    interval = estimate.interval()
                figures = (values.sum(), estimate.value, *interval)
                rows.append((*key, metric, len(lists), len(counts), *figures))
        columns = [*by, "metric", "lists", "users", "total", "mean", "low", "high"]
        return pd.DataFrame(rows, columns=columns)

    def frame(self, by: list[str]) -> pd.DataFrame:
        """Return the result of `outcomes`."""
        frame = self.table(self.groupings(by))
        frame.attrs = {
            "verdict": self.verdict,
            "comparison": [] if self.test is None else self.test.rows,
            "notes": self.notes,
            "tests": [test.summary() for test in self.tests],
        }
        return frame

    @cached_property
    def tests(self) -> "list[ABTest]":
        """The A/B tests in which the challenger served a list, newest first."""
        of_models = self.lists[self.lists["test"] != self.lists["placement_test"]]
        scopes = [(of_models, self.lists, self.credits)]
        for _, lists in self.lists.groupby("placement"):
            if lists["placement_test"].notna().any():
                credits = self.credits.loc[lists.index].reset_index(drop=True)
                own = _by_placement_test(lists).reset_index(drop=True)
                scopes.append((own, own, credits))
        found = [
            (served, ABTest.of(str(name), lists, credits))
            for tested, lists, credits in scopes
            for name, served in _last_challenged(tested).items()
        ]
        return [test for _, test in sorted(found, key=lambda pair: -pair[0])]

    @property
    def test(self) -> "ABTest | None":
        """The newest of those, if there is one."""
        return self.tests[0] if self.tests else None

    @property
    def verdict(self) -> str:
        """One sentence on the challenger, or on the click rate if there was none."""
        if self.test is not None:
            return self.test.verdict
        totals, counts = _by_user(self.credits, self.lists)
        low, high = rate_interval(totals[CLICK_RATE].to_numpy(float), counts)
        return (
            f"No challenger was served. The click rate is {self.credits[CLICK_RATE].mean():.2%} "
            f"(95% interval {low:.2%} to {high:.2%}), over {counts.sum():,} lists for "
            f"{len(counts):,} users."
        )

    @property
    def notes(self) -> list[str]:
        """What a reader of the figures should know."""
        return self.credit_notes + ([] if self.test is None else self.test.notes)


@dataclass(frozen=True)
class ABTest:
    """The challenger against the main arm, over the users who were split between them at random.

    Attributes:
        name: Its challenger, share and seed.
        share: The share of users that the challenger was meant to get.
        main_users: How many users the main arm had.
        challenger_users: How many the challenger had.
        outside_share: The share of its period's lists that came from servers without it.
        rows: For each metric, a dict with the keys in `COMPARISON_COLUMNS`.
        notes: Which lists were compared.
    """

    name: str
    share: float
    main_users: int
    challenger_users: int
    outside_share: float
    rows: list[dict[str, Any]]
    notes: list[str]

    @classmethod
    def of(cls, name: str, lists: pd.DataFrame, credits: pd.DataFrame) -> "ABTest":
        """Compare the arms of one test, from the frames of `Outcomes`."""
        own = lists.index[lists["test"] == name]
        outside_share = 1 - len(own) / (own[-1] - own[0] + 1)
        lists = lists.loc[own]
        share = float(_challengers_share(lists).iloc[0])
        first, last = pd.to_datetime(lists["served"].iloc[[0, -1]], unit="s")
        notes = [f"the test of {name} ran from {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC"]
        if lists["is_anonymous"].any():
            count = lists["is_anonymous"].sum()
            notes.append(
                f"{count:,} lists without a user or a visitor always got the main arm: not compared"
            )
            lists = lists[~lists["is_anonymous"]]
        challenged = (lists["arm"] == CHALLENGER).groupby(lists["user"]).mean()
        in_both = challenged.index[~challenged.isin([0, 1])]
        if len(in_both):
            notes.append(f"{len(in_both):,} users were in both arms, and are not compared")
        totals, counts = _by_user(credits, lists[~lists["user"].isin(in_both)])
        is_challenger = challenged.drop(in_both).to_numpy() == 1
        rows = [
            {"metric": metric, **_compared(column.to_numpy(float), counts, is_challenger)}
            for metric, column in totals.items()
        ]
        sizes = int((~is_challenger).sum()), int(is_challenger.sum())
        return cls(name, share, *sizes, outside_share, rows, notes)

    def summary(self) -> dict[str, Any]:
        """Return its entry of the `attrs["tests"]` that `outcomes` documents."""
        return {
            "test": self.name,
            "verdict": self.verdict,
            "comparison": self.rows,
            "notes": self.notes,
        }

    @cached_property
    def mismatch(self) -> str:
        """A warning if the challenger did not get its share, or else ""."""
        from scipy import stats  # slow to import

        if self.outside_share > MAX_OUTSIDE_SHARE:
            return (
                f"{self.outside_share:.1%} of the period's lists came from a server without that "
                "challenger, share and seed. They are not compared, but their users saw both "
                "arms, so don't trust the comparison"
            )
        users = self.main_users + self.challenger_users
        if not users:
            return ""
        if stats.binomtest(self.challenger_users, users, self.share).pvalue >= MISMATCH_LEVEL:
            return ""
        return (
            f"the challenger has {self.challenger_users / users:.1%} of {users:,} users, but its "
            f"share is {self.share:.1%}: lists of one arm were lost, so don't trust the comparison"
        )

    @property
    def verdict(self) -> str:
        """One sentence on the click rate. Judging by every metric would find false gains."""
        row = self.rows[0]
        sizes = f"{self.challenger_users:,} and {self.main_users:,} users"
        if row["low"] is None:
            return (
                f"Too little data to tell: the challenger and the main arm have {sizes}. Each "
                f"needs {MIN_USERS} users, and enough for {MIN_USERS_WITH_OUTCOME} to click."
            )
        figures = (
            f"a click rate of {row[CHALLENGER]:.2%} against {row[MAIN]:.2%}, a difference of "
            f"{100 * row['difference']:+.2f} points (95% interval {100 * row['low']:+.2f} to "
            f"{100 * row['high']:+.2f}), over {sizes}"
        )
        if row["low"] > 0:
            sentence = f"The challenger is ahead, with {figures}."
        elif row["high"] < 0:
            sentence = f"The challenger is behind, with {figures}."
        else:
            sentence = f"Chance could explain the difference: the challenger has {figures}."
        if self.mismatch:
            sentence += " But the challenger did not get its share, so don't trust that."
        return sentence


def _credited_lists(lists: pd.DataFrame, events: pd.DataFrame, window: float) -> np.ndarray:
    """Return the row of the list that each event is credited to, or -1. Both are in time order."""
    rows = _credited_by_user(lists, events, window)
    if lists["visitor"].isna().all() and events["visitor"].isna().all():
        return rows
    # A list from before a login has only the visitor, and one after it may have both.
    lists, events = (
        each.assign(user_id=each["visitor"].astype(object).fillna(each["user_id"]))
        for each in (lists, events)
    )
    return np.maximum(rows, _credited_by_user(lists, events, window))


def _credited_by_user(lists: pd.DataFrame, events: pd.DataFrame, window: float) -> np.ndarray:
    rows = np.full(len(events), -1)
    is_wanted = lists["user_id"].isin(events["user_id"]) | lists["list_id"].isin(events["list_id"])
    listed = lists.loc[is_wanted, ["list_id", "user_id", "served", "item_ids"]].explode("item_ids")
    listed = listed.rename(columns={"item_ids": "item_id"}).reset_index(names="row")
    # One type on both sides, even where a column is empty or has only gaps.
    ids = dict.fromkeys(["list_id", "user_id", "item_id"], "string")
    listed = listed.astype(ids | {"served": float})
    events = events.astype(ids | {"received": float}).reset_index(names="event")

    is_named = events["list_id"].notna()
    named = events[is_named].merge(listed, on=["list_id", "item_id"])
    rows[named["event"]] = named["row"]
    unnamed = pd.merge_asof(
        events[~is_named],
        listed.dropna(subset=["user_id", "item_id"]),
        left_on="received",
        right_on="served",
        by=["user_id", "item_id"],
        tolerance=window,
    ).dropna(subset="row")
    rows[unnamed["event"]] = unnamed["row"]
    return rows


def _credit_notes(events: pd.DataFrame, rows: np.ndarray, window: str) -> list[str]:
    if events.empty:
        return ["no event was received: the server needs --events, and the site must send them"]
    is_named = events["list_id"].notna().to_numpy()
    is_credited = rows >= 0
    notes = [
        f"of {len(events):,} events, {(is_named & is_credited).sum():,} are credited by their "
        f"list_id, and {(~is_named & is_credited).sum():,} to the user's last list that held the "
        f"item, within {window}"
    ]
    strays = (is_named & ~is_credited).sum()
    if strays:
        notes.append(
            f"{strays:,} events are not credited, as the list that they name is not recorded in "
            "this period, or did not hold their item"
        )
    return notes


def _by_user(credits: pd.DataFrame, lists: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each user's totals over some of the lists, and how many of those they had."""
    by_user = credits.loc[lists.index].groupby(lists["user"])
    return by_user.sum(), by_user.size().to_numpy()


def _test_names(lists: pd.DataFrame) -> pd.Series:
    """Name each list's A/B test by its challenger, share and seed, or else `NO_TEST`.

    Click rates vary from day to day. Pooling periods with different shares would weight the days
    differently in each arm, which alone would make the arms differ.
    """

    def name(challenger: str, share: float, seed: float) -> str:
        if challenger:
            return f"{challenger}, share {share:.10g}, seed {seed:.0f}"
        # Lists from before format 4 have only a share.
        return f"share {share:.10g}" if share else NO_TEST

    parts = pd.DataFrame(
        {
            "challenger": lists["challenger"].astype(object).fillna(""),
            "share": _challengers_share(lists),
            "seed": lists["seed"].astype(float).fillna(0),
        }
    )
    numbers = parts.groupby(list(parts), sort=False).ngroup()
    names = [name(*row) for row in parts.drop_duplicates().itertuples(index=False)]
    return pd.Series(np.array(names, object)[numbers], lists.index)


def _placement_columns(lists: pd.DataFrame) -> pd.DataFrame:
    """Return each list's placement, and its part in that placement's test, if there was one."""
    names = ["placement", "placement_test", "placement_arm", "placement_share"]
    columns = lists.reindex(columns=names).astype(object).astype({"placement_share": float})
    return columns.assign(placement=columns["placement"].where(pd.notna, NO_PLACEMENT))


def _by_placement_test(lists: pd.DataFrame) -> pd.DataFrame:
    """Return described lists with the `test`, `arm` and `share` of their placement's test."""
    return lists.assign(
        test=lists["placement_test"], arm=lists["placement_arm"], share=lists["placement_share"]
    )


def _last_challenged(lists: pd.DataFrame) -> pd.Series:
    """Return for each test the time at which its challenger last served a list."""
    return lists[lists["arm"] == CHALLENGER].groupby("test")["served"].max()


def _challengers_share(lists: pd.DataFrame) -> pd.Series:
    """Return the share that the challenger had when each list was served."""
    return lists["share"].where(lists["arm"] == CHALLENGER, 1 - lists["share"]).round(10)


def _compared(totals: np.ndarray, counts: np.ndarray, is_challenger: np.ndarray) -> dict[str, Any]:
    """Return one metric's mean in each arm, and their difference if the data can tell it."""
    row: dict[str, Any] = dict.fromkeys(COMPARISON_COLUMNS[1:])
    for arm, is_in_arm in {MAIN: ~is_challenger, CHALLENGER: is_challenger}.items():
        if is_in_arm.any():
            row[arm] = float(totals[is_in_arm].sum() / counts[is_in_arm].sum())
    smaller = min(is_challenger.sum(), (~is_challenger).sum())
    # The expected number is used, so that an arm with no clicks at all can still be found worse.
    if smaller < MIN_USERS or smaller * np.mean(totals != 0) < MIN_USERS_WITH_OUTCOME:
        return row
    estimate = difference_of_ratios(totals, counts, is_challenger)
    if math.isfinite(estimate.variance):
        row["difference"] = estimate.value
        row["low"], row["high"] = estimate.interval()
    return row


# Tables of text, which the command prints and the page shows.


def outcomes_table(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Format `Outcomes.table` with a row for each group, and a column for each metric."""
    cells = [
        _figure(row.metric, row.mean) + _range(row.metric, row.low, row.high)
        for row in rows.itertuples()
    ]
    keys = [*by, "lists", "users"]
    table = rows.assign(cell=cells).pivot(index=keys, columns="metric", values="cell")
    table = table[rows["metric"].unique()].reset_index()
    if "day" in by:
        table["day"] = table["day"].dt.strftime("%Y-%m-%d")
    table[["lists", "users"]] = table[["lists", "users"]].map("{:,}".format)
    return table


def comparison_table(test: ABTest) -> pd.DataFrame:
    """Return a row for each metric, with the two arms and their difference."""
    rows = []
    for row in test.rows:
        metric = row["metric"]
        difference = "too little data"
        if row["difference"] is not None:
            difference = _figure(metric, row["difference"], "+")
            difference += _range(metric, row["low"], row["high"], "+")
        means = [_figure(metric, row[arm]) for arm in (MAIN, CHALLENGER)]
        rows.append([metric, *means, difference])
    return pd.DataFrame(rows, columns=["per list", MAIN, CHALLENGER, "challenger - main"])


def _figure(metric: Any, value: Any, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign},.3f}" if metric == VALUE else f"{value:{sign}.2%}"


def _range(metric: Any, low: Any, high: Any, sign: str = "") -> str:
    if math.isnan(low):
        return ""
    return f" ({_figure(metric, low, sign)} to {_figure(metric, high, sign)})"
