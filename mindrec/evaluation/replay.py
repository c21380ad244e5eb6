"""Scoring live lists: walking through a period by visit or by click, as a site would have."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from mindrec.data.batch import Batch, Events
from mindrec.data.events import as_events, as_impressions, chosen_kinds, with_linked_users
from mindrec.data.interactions import Interactions
from mindrec.data.next_clicks import ReplayKind
from mindrec.data.splits import Kinds, of_kinds
from mindrec.data.visitors import is_token
from mindrec.data.visits import Visits, first_event_times, has_kind, visit_pause
from mindrec.errors import ConfigError, DataError
from mindrec.evaluation.comparison import Comparison
from mindrec.evaluation.past import just_before, newest_trained, without_later_links
from mindrec.evaluation.scoring import as_of, checked_depths, own_target_events, score_lists
from mindrec.kinds import Switch
from mindrec.limits import MAX_HISTORY, require_number
from mindrec.models.base import Model
from mindrec.models.recommender import Recommender
from mindrec.models.request import Request
from mindrec.ranking.listing import Ranker
from mindrec.ranking.whens import LATER, LIVE, NOW
from mindrec.state import apply
from mindrec.training.walk import NOTHING, RowsAtCut, Timeline, rows_at_cuts, walk

VISITS = 1500


def replay(
    models: Mapping[str, Model],
    events: pd.DataFrame,
    *,
    by: str = "visit",
    as_guest: bool = False,
    impressions: pd.DataFrame | None = None,
    k: int | Iterable[int] = 10,
    exclude_seen: bool = True,
    when: str | None = None,
    target_events: Kinds = None,
    visits: int = VISITS,
    seed: int = 0,
) -> pd.DataFrame:
    """Walk through a later period, and score each model's list before each visit or click.

    A visit is a run of one user's events with pauses of under 30 minutes. Before a question, each
    model has been told every earlier event as by `remember`, and nothing later. Only visits that
    begin after the newest event that any of the models was trained on count. No model is trained
    or changed.

    Where the events have `visitor_id`, a visit goes on through a login. A question names only the
    ids that the site had by then: before the login, the visitor alone.

    Where the unit of the timestamps is unknown, the first model's log is taken to span 100 days.
    Fit it with `time_unit=` to avoid that.

    Args:
        models: Two or more fitted models, by name. The first is set against each of the others.
        events: The period's events, with times. It may be the whole log.
        by: "visit" asks at the start of a returning user's visit, whose items are the targets.
            "click" asks within anyone's visit, and the target is its next click on another item.
            Among a user's events with the same time, the order of the rows decides.
        as_guest: By click, ask with only the visit's clicks so far, as `history`.
        impressions: What was shown in the period, as `Recommender.fit` takes it. What a user was
            shown in the 30 minutes before a question could give it away, and is heard after it.
        k: The list length, or several.
        exclude_seen: Take the items that a user had before the question out of both the list and
            the targets. For a guest, those are the visit's.
        when: The question to ask. By click the default is "now". By visit it is "live", or "later"
            for a model that lacks it.
        target_events: Only events of these kinds are targets. By default those that the first
            model was fitted for. `()` stands for all kinds.
        visits: Score a random sample of at most this many visits, or clicks. All events are heard
            anyway.
        seed: Chooses the sample.

    Returns:
        The frame that `compare` returns, with means over visits or clicks. The intervals treat the
        user as the unit. The verdict is on recall at the smallest `k`.
        `attrs` has the `verdict`, `when`, the `counts` of `visits`, `users` and
        `targets`, and `under_a_day_old`: the share of targets whose first event was less than a
        day before the question, or None where the unit of time is unknown.

    Raises:
        ConfigError: If `models` does not map two or more names to models, or an option is invalid.
        DataError: If the events or a model have no times, or no visit is left to score.
        ModelError: If a model is not fitted.
    """
    _require_models(models)
    depths = checked_depths(k)
    if target_events is None:
        target_events = own_target_events(next(iter(models.values())))
    kind = ReplayKind(by, as_guest)
    period = Period.of(models, events, exclude_seen, target_events, visits, seed, kind)
    comparison = period.with_impressions(impressions).compare(models, depths, when)
    frame = comparison.frame()
    frame.attrs["counts"] = comparison.counts
    frame.attrs["under_a_day_old"] = share_under_a_day_old(period.log, period.visits)
    return frame


class Person(NamedTuple):
    """The ids in a question. One of the two may be None."""

    user: Any
    visitor: str | None

    @classmethod
    def of_row(cls, rows: Events, row: int) -> "Person":
        """Return the ids that came with an event."""
        event = rows.take(slice(row, row + 1))
        (user,) = event.users.tolist()
        if is_token(user):
            return cls(None, user)
        visitor = "" if event.visitors is None else event.visitors.tolist()[0]
        return cls(user, visitor or None)


@dataclass(frozen=True, eq=False)
class Period:
    """The events to walk through, and the visits among them that are scored.

    Attributes:
        events: The events.
        cut: The walk starts after this time.
        log: The first model's events up to the cut, and then these. Visits are in its codes.
        day: The first model's length of a day.
        kind: Whether the visits are cut at their start or before a click, and how they are asked.
        visits: The visits to score.
        cuts: Where each of them is cut among `events`.
        people: For each of them, the ids that the site had: a user's, a visitor's token, or both.
        exclude_seen: Whether the targets leave out what the user had before.
        impressions: What was shown.
    """

    events: Timeline
    cut: float
    log: Interactions
    day: float
    kind: ReplayKind
    visits: Visits
    cuts: list[RowsAtCut]
    people: list[Person]
    exclude_seen: bool
    impressions: Timeline = NOTHING

    @classmethod
    def of(
        cls,
        models: Mapping[str, Model],
        events: pd.DataFrame,
        exclude_seen: bool,
        target_events: Kinds,
        limit: int,
        seed: int,
        kind: ReplayKind | None = None,
    ) -> "Period":
        """Choose the visits, from arguments as `replay` takes them. By default, by visit."""
        kind = kind or ReplayKind()
        require_number("visits", limit, 1, 10**12, whole=True)
        require_number("seed", seed, 0, 2**32 - 1, whole=True)
        Switch().check("exclude_seen", exclude_seen)
        events = as_events(events)
        times = _times_of(events, models)
        trained_until = max(newest_trained(model) for model in models.values())
        cut = max(trained_until, just_before(times))
        first = next(iter(models.values())).engine
        rows = Events.of_frame(events)
        log = _state_at(first, cut).interactions.merge(rows).interactions
        is_target = has_kind(log, log.kind_codes(chosen_kinds(target_events, log.kinds)))
        visits = kind.sample(
            log, cut, first.day, is_target, exclude_seen=exclude_seen, limit=limit, seed=seed
        )
        if not len(visits.users):
            raise DataError(_why_no_visit(log, times, trained_until, exclude_seen, kind))
        timeline = Timeline.of(rows, times)
        owners = _owners_of(events, log)[np.argsort(times, kind="stable")]
        cuts = rows_at_cuts(timeline, owners, visits)
        people = [Person.of_row(timeline.rows, each.page) for each in cuts]
        return cls(timeline, cut, log, first.day, kind, visits, cuts, people, exclude_seen)

    def with_impressions(self, impressions: pd.DataFrame | None) -> "Period":
        """Return the period with those of the impressions that came after the cut."""
        if impressions is None:
            return self
        impressions = as_impressions(impressions)
        if impressions.empty:
            return self
        times = self.log.clock.read(impressions)
        if times is None:
            raise DataError("a replay needs impressions with the same kind of times as the events")
        rows = np.flatnonzero(times > self.cut)
        rows = rows[np.argsort(times[rows], kind="stable")]
        users = self.log.users.codes(impressions["user_id"])[rows]
        heard_at = self._held_back(users, times[rows])
        later = Events.of_impressions(impressions.iloc[rows])
        return replace(self, impressions=Timeline.of(later, heard_at))

    def _held_back(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return when these users' impressions, which are in the order of their times, are heard.

        A click follows the list that it was made in, which would give it away. So a list waits for
        the last question about its user that comes within a visit's pause.
        """
        starts = self.visits.starts
        tokens = self.log.users.codes([person.visitor or "" for person in self.people])
        asked = pd.DataFrame(
            {
                "user": np.column_stack([self.visits.users, tokens]).ravel().astype(np.int64),
                "time": starts.repeat(2).astype(np.float64),
                "visit": np.arange(len(starts)).repeat(2),
            }
        )
        pause = visit_pause(self.day)
        shown = pd.DataFrame({"user": users.astype(np.int64), "time": times + pause})
        asked = asked[asked["user"] >= 0]
        last = pd.merge_asof(shown, asked, on="time", by="user", tolerance=pause)["visit"]
        return np.where(last.isna(), times, starts[last.fillna(0).astype(int)])

    def lists_of(self, model: Model, k: int, when: str | None) -> np.ndarray:
        """Return a model's list at each visit's cut, as `[visits, k]`, padded with -1.

        This does what `remember` and `recommend` do, but without their frames, which would take
        most of the time.
        """
        events = self.events
        shown = self.impressions
        if not isinstance(model, Recommender):
            # A baseline would take a dislike for a click.
            kinds = events.rows.kinds
            negative = np.flatnonzero(np.isin(kinds.values, self.log.negative_kinds))
            events = events.keep(~np.isin(kinds.places, negative))
            shown = NOTHING
        is_past = events.times <= self.cut
        start: Any = _state_at(model.engine, self.cut)
        start = apply(start, Batch(events.rows.take(is_past)))
        states = walk(start, self.visits.starts, events.keep(~is_past), shown)

        question = Request(k=k, when=when, exclude_seen=self.exclude_seen, on_unknown="ignore")
        lists = np.full((len(self.cuts), min(k, len(self.log.items))), -1)
        progress = tqdm(states, total=len(lists), unit=self.kind.by, disable=None, leave=False)
        for row, state in enumerate(progress):
            ranker = self.cuts[row].told(state, self.events)
            # An item may have been published since the last event.
            at_visit = replace(question, now=self.visits.starts[row].item())
            request = self._about(at_visit, row).encode(ranker)
            (items,) = ranker.lists(request.query, request.options).items
            catalogue = ranker.view(request.options.when).interactions.items
            ids = catalogue.ids_of(items[items >= 0][: lists.shape[1]])
            lists[row, : len(ids)] = self.log.items.codes(ids.tolist())
        return lists

    def _about(self, question: Request, row: int) -> Request:
        """Return the question for one of the visits."""
        if self.kind.as_guest:
            clicks = self.visits.clicks[row][-MAX_HISTORY:]
            return replace(question, history=self.log.items.ids_of(clicks).tolist())
        user, visitor = self.people[row]
        users = None if user is None else [user]
        return replace(question, users=users, visitors=None if visitor is None else [visitor])

    def evaluate(self, model: Model, depths: list[int], when: str | None) -> pd.DataFrame:
        """Do what `evaluate` does for a holdout, with a row for each visit or click."""
        when = when or (NOW.name if self.kind.is_by_click else _live_question(model))
        visits = self.visits
        lists = self.lists_of(model, depths[-1], when)
        scores = score_lists(lists, visits.targets, visits.users, depths)
        counts = {
            "visits": visits.distinct_count(),
            "users": len(np.unique(visits.users)),
            "targets": len(visits.targets.items),
        }
        scores.attrs = {"counts": counts, "when": when}
        return scores

    def compare(
        self, models: Mapping[str, Model], depths: list[int], when: str | None
    ) -> Comparison:
        """Evaluate each model. The verdict is on the shortest lists, whose top a visitor sees."""
        scores = {name: self.evaluate(model, depths, when) for name, model in models.items()}
        first = next(iter(scores.values()))
        return Comparison(scores, depths, depths[0], first.attrs["when"])


def share_under_a_day_old(log: Interactions, visits: Visits) -> float | None:
    """Return the share of targets whose first event was less than a day before their question."""
    if log.clock.day is None or not len(visits.users):
        return None
    targets = visits.targets
    ages = visits.starts[targets.rows()] - first_event_times(log)[targets.items]
    return float((ages < log.clock.day).mean())


def _state_at(ranker: Ranker, time: float) -> Ranker:
    """Return a model's state without what it has only remembered of the time after `time`."""
    return without_later_links(as_of(ranker, time), time)


def _owners_of(events: pd.DataFrame, log: Interactions) -> np.ndarray:
    """Return the code of the user whose history each event is in, or -1 for a negative one."""
    owners = log.users.codes(with_linked_users(events)["user_id"])
    if log.negative_kinds:
        owners[of_kinds(events, log.negative_kinds)] = -1
    return owners


def _live_question(model: Model) -> str:
    return LIVE.name if model.engine.answers(LIVE.name) else LATER.name


def _require_models(models: object) -> None:
    if (
        not isinstance(models, Mapping)
        or len(models) < 2
        or not all(isinstance(name, str) for name in models)
        or not all(isinstance(model, Model) for model in models.values())
    ):
        raise ConfigError(
            'models must map two or more names to fitted models, as in {"ours": a, "rival": b}. '
            "Finished lists can't be replayed"
        )


def _times_of(events: pd.DataFrame, models: Mapping[str, Model]) -> np.ndarray:
    """Return the events' times on the clock that all the models share."""
    clocks = {name: model.engine.interactions.clock for name, model in models.items()}
    first = next(iter(clocks.values()))
    for name, clock in clocks.items():
        if clock.kind == "none":
            raise DataError(f"a replay needs times, and {name!r} was fitted on events without any")
        if (clock.kind, clock.unit) != (first.kind, first.unit):
            raise DataError(f"{name!r} and the first model have different kinds of timestamp")
    times = first.read(events)
    if times is None:
        raise DataError(f"a replay needs timestamps that are {first.kind}, as the models' are")
    return times


def _why_no_visit(
    log: Interactions, times: np.ndarray, trained_until: float, exclude_seen: bool, kind: ReplayKind
) -> str:
    if times.max() <= trained_until:
        cause = "none of these is later"
    elif kind.is_by_click:
        cause = f"after that no visit goes on to {'a new' if exclude_seen else 'another'} item"
    elif exclude_seen:
        cause = "after that no user who had been there before comes back for a new item"
    else:
        cause = "after that no user who had been there before comes back"
    return (
        "there is no visit to replay: a model was trained on events up to "
        f"{log.clock.show(trained_until)}, and {cause}. Give later events, or train on a split by "
        "time"
    )
