"""The replay that `train` and `evaluate --replay` run: a model beside the tuned live baseline."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.interactions import ASSUMED_DAYS, Interactions
from mindrec.data.next_clicks import ReplayKind
from mindrec.data.visits import find_visits, has_kind
from mindrec.evaluation.assessment import (
    LIVE_BASELINE,
    MODEL,
    Protocol,
    Results,
)
from mindrec.evaluation.past import events_until
from mindrec.evaluation.replay import VISITS, Period, share_under_a_day_old
from mindrec.models.baselines import LiveTrending
from mindrec.models.recommender import Recommender
from mindrec.ranking.whens import LIVE

log = logging.getLogger(__name__)

# Items go stale fast where at least this share of the targets is under a day old.
MANY_FRESH_TARGETS = 0.2
# In a shorter log, most items would seem new only because it has just begun.
MIN_DAYS = 3


@dataclass(frozen=True)
class LiveAssessment(Results):
    """The results of a replay. `replay` describes `under_a_day_old`."""

    kind: ReplayKind
    under_a_day_old: float | None
    rival_settings: dict[str, Any]

    @classmethod
    def of(
        cls,
        model: Recommender,
        events: pd.DataFrame,
        impressions: pd.DataFrame | None,
        protocol: Protocol,
        kind: ReplayKind,
        visits: int = VISITS,
    ) -> "LiveAssessment":
        """Replay those of `events` that came after the model's training.

        The baseline is fitted and tuned on the events that the model held by then.
        """
        period = Period.of(
            {MODEL: model},
            events,
            protocol.exclude_seen,
            protocol.target_events,
            visits,
            protocol.seed,
            kind,
        )
        period = period.with_impressions(impressions)
        log.info("tuning the live baseline, and replaying %d %ss", len(period.cuts), kind.by)
        interactions = model.engine.interactions
        past = events_until(interactions, period.cut)
        rival = LiveTrending(
            by=kind.by,
            as_guest=kind.as_guest,
            target_events=protocol.target_events or None,
            time_unit=interactions.clock.time_unit,
        ).fit(past)
        comparison = period.compare({MODEL: model, LIVE_BASELINE: rival}, protocol.depths, None)
        settings = rival.engine.settings[protocol.exclude_seen]._asdict()
        fresh = share_under_a_day_old(period.log, period.visits)
        return cls(comparison, protocol, kind, fresh, settings)

    @property
    def verdict(self) -> str:
        return f"Replayed {self._manner}, {super().verdict}"

    @property
    def _manner(self) -> str:
        guests = " for guests" if self.kind.as_guest else ""
        return f"{self.kind.by} by {self.kind.by}{guests}"

    def tested_on(self) -> str:
        return f"the newest visits, replayed {self._manner}"

    def call(self) -> str:
        call = super().call()
        return call.replace("(users,", "(history=clicks,") if self.kind.as_guest else call

    def heading(self) -> str:
        return (
            "replay: {targets:,} targets in {visits:,} visits of {users:,} users, "
            'asked "{when}", 95% intervals'
        ).format(**self.counts, when=self.comparison.when)

    def advice(self) -> list[str]:
        fresh = self.under_a_day_old
        return self.notes() if fresh is None or self._is_stale_fast else []

    @property
    def _is_stale_fast(self) -> bool:
        """Whether the targets of visits are so fresh that "live" is the question to ask."""
        return not self.kind.is_by_click and (self.under_a_day_old or 0) >= MANY_FRESH_TARGETS

    def notes(self) -> list[str]:
        fresh = self.under_a_day_old
        if fresh is None:
            return [
                "the unit of the timestamps is unknown, so the log was taken to span "
                f"{ASSUMED_DAYS} days: train with --time-unit, so that 30 minutes end a visit"
            ]
        note = f"{fresh:.0%} of the targets were under a day old"
        if self._is_stale_fast:
            note += ': items go stale fast here, so when="live" is the question to ask'
            if self.comparison.when != LIVE.name:
                note += ", which this model can answer after its next update"
        return [note]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "by": self.kind.by,
            "as_guest": self.kind.as_guest,
            "under_a_day_old": self.under_a_day_old,
            "baseline_settings": self.rival_settings,
        }


def goes_stale_fast(events: pd.DataFrame, protocol: Protocol, time_unit: str | None) -> bool:
    """Tell whether many targets in the log's newest period were under a day old."""
    if "timestamp" not in events:
        return False
    with warnings.catch_warnings(action="ignore"):  # `fit` gives the same warnings
        interactions = Interactions.of(
            events, time_unit=time_unit, negative_events=protocol.negative_events
        )
    day = interactions.clock.day
    if day is None or interactions.span < MIN_DAYS * day:
        return False
    times = np.asarray(interactions.histories.times)
    cut = np.quantile(times, 1 - protocol.fraction, method="lower")
    is_target = has_kind(interactions, interactions.kind_codes(protocol.target_events))
    visits = find_visits(interactions, cut, day, is_target, exclude_seen=protocol.exclude_seen)
    visits = visits.sample(VISITS, protocol.seed)
    return (share_under_a_day_old(interactions, visits) or 0) >= MANY_FRESH_TARGETS
