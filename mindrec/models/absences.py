"""Why an item is not in someone's list: the rules that keep it out, or else its score."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mindrec.data.events import is_frame
from mindrec.data.ids import as_id_list
from mindrec.data.impressions import passed_over
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.errors import DataError
from mindrec.io.filters import Condition
from mindrec.models.request import EncodedRequest, Request
from mindrec.questions.terms import terms_of
from mindrec.ranking.caps import Caps
from mindrec.ranking.exploration import EXPLORED
from mindrec.ranking.listing import pins_of, seen_items
from mindrec.ranking.pins import PINNED
from mindrec.ranking.plans import HIDE, PIN, PlacementRule
from mindrec.ranking.rules import Options

MAX_ASKED_ITEMS = 100
# An item's rank by score is found in a list of this length.
RANKED_DEPTH = 1000
_ROUNDING = 1e-4  # of a score, which depends a little on the batch that it is computed in


class Cause(NamedTuple):
    """One cause of an item's absence: its name, the same in words, and the setting behind it."""

    cause: str
    reason: str
    setting: str | None = None


def why_not(engine: Engine, items: Any, request: Request, asked: EncodedRequest) -> pd.DataFrame:
    """Answer `Recommender.why_not`. `asked` is `request`, encoded."""
    ids = list(dict.fromkeys(as_id_list(items, "items")))
    if len(ids) > MAX_ASKED_ITEMS:
        raise DataError(f"why_not takes up to {MAX_ASKED_ITEMS} items, not {len(ids):,}")
    if len(asked.query) != 1:
        raise DataError(f"why_not is about one person's list, and got {len(asked.query):,}")
    inquiry = Inquiry(engine, request, asked)
    codes = inquiry.view.interactions.item_codes(ids)
    known = np.flatnonzero(codes >= 0)
    terms = inquiry.terms(codes[known]).set_axis(known)
    is_in_widest = engine.widest_view().interactions.item_codes(ids) >= 0
    rows = []
    for place, (item, code) in enumerate(zip(ids, codes.tolist(), strict=True)):
        rank = None
        if code >= 0:
            causes, rank = inquiry.causes(code, terms["score"][place])
        elif is_in_widest[place]:
            reason = f'it is new, so lists for "{asked.options.when}" lack it until the next update'
            causes = [Cause("new", reason, "when")]
        else:
            causes = [Cause("unknown", "the model knows no item with this id")]
        rows += [(place, item, *cause, rank) for cause in causes]
    frame = pd.DataFrame(rows, columns=["place", "item_id", *Cause._fields, "rank"])
    frame = frame.astype({"rank": "Int64"}).join(terms, on="place")
    return frame.drop(columns="place")


class Inquiry:
    """One person's list, and the other lists that show what each of its options has changed."""

    def __init__(self, engine: Engine, request: Request, asked: EncodedRequest) -> None:
        self._query = asked.query
        self._options = asked.options
        self.view = engine.view(asked.options.when, asked.options.for_accounts)
        self._rules = self.view.rules
        self._request = request
        self._conditions = request.conditions_of_one(self.view)
        lists = self.view.lists(self._query, self._options)
        is_filled = lists.items[0] >= 0
        self._listed = lists.items[0, is_filled]
        self._is_by_score = ~np.isin(lists.interests[0, is_filled], [PINNED, EXPLORED])
        self._scores = self.terms(self._listed)["score"].to_numpy()
        self._pins = pins_of(self.view, self._query, self._options).items()[0]

    def terms(self, items: np.ndarray) -> pd.DataFrame:
        """Return these items' `score`, and the terms that sum to it."""
        pairs = Sequences.from_table(items[None])
        terms = pd.DataFrame(terms_of(self.view, self._query, pairs, self._options))
        terms.insert(0, "score", terms.sum(axis=1))
        return terms

    def causes(self, item: int, score: float) -> tuple[list[Cause], int | None]:
        """Return all that keeps an item out, and its rank in the list or else by score."""
        if item in self._listed:
            rank = self._listed.tolist().index(item) + 1
            return [Cause("listed", f"it is in the list, at rank {rank}")], rank
        if barriers := [*self._catalogue_barriers(item), *self._personal_barriers(item)]:
            return barriers, None
        if item in self._pins:
            (rank,) = (pin.rank for pin in self._options.pins or () if pin.item == item)
            reason = f"it is pinned at rank {rank}, and the list ends at {self._options.k}"
            return [Cause("pinned_later", reason, "rules")], rank
        rank = self._rank_by_score(item, score)
        return [*self._idle_pins(item), *self._losses(item, score, rank)], rank

    def _catalogue_barriers(self, item: int) -> Iterator[Cause]:
        available = self._rules.eligible()
        if available is not None and not available.mask[item]:
            yield Cause("withdrawn", "it is withdrawn: its attribute available is false")
        if not all(self._rules.holds(rule)[item] for rule in self._options.embargo):
            reason = f"it is not published yet: {self._cell('published', item)}"
            yield Cause("unpublished", reason)
        for rule, condition in self._conditions:
            if not self._rules.holds(condition)[item]:
                yield self._broken(rule, item)

    def _broken(self, rule: PlacementRule, item: int) -> Cause:
        """Describe a condition, a list of items or a rule that the item is against."""
        if rule.action != HIDE and isinstance(rule.items, str):
            cell = self._cell(Condition.parse(rule.items).column, item)
            return Cause("condition", f"it fails the condition {rule.items}: {cell}", rule.field)
        if rule.action != HIDE:
            return Cause("not_a_candidate", "it is not one of the candidates", rule.field)
        if rule.field.endswith("exclude"):
            return Cause("excluded", "it is one of the excluded items", rule.field)
        hidden = f"all with {rule.items}" if isinstance(rule.items, str) else "it"
        return Cause("hidden", f"rule {_number_of(rule)} hides {hidden}", rule.field)

    def _personal_barriers(self, item: int) -> Iterator[Cause]:
        query, options, log = self._query, self._options, self.view.interactions
        candidates, exclude = self._request.candidates, self._request.exclude

        def is_named(given: Any, by_user: Sequences | None) -> bool:
            if is_frame(given):
                return by_user is not None and item in by_user[0]
            return given is not None and item in log.item_codes(list(given))

        if candidates is not None and not is_named(candidates, query.candidates):
            yield Cause("not_a_candidate", "it is not one of the candidates", "candidates")
        is_rejected = item in log.rejected(query.users)[0]
        if is_named(exclude, query.exclude):
            yield Cause("excluded", "it is one of the excluded items", "exclude")
        elif query.exclude is not None and item in query.exclude[0]:
            is_rejected = True  # by a visitor, or in an event that is not merged yet
        if is_rejected:
            yield Cause("rejected", "they have a negative event for it, such as a return")
        if options.max_shown and item in passed_over(log, query.users, options.max_shown)[0]:
            reason = f"they were shown it {options.max_shown} times or more, and did not click"
            yield Cause("passed_over", reason, "max_shown")
        is_pinned_anyway = any(p.item == item and not p.unless_seen for p in options.pins or ())
        if item in seen_items(query, options)[0] and not is_pinned_anyway:
            yield Cause("seen", "it is in their history, which the list leaves out", "exclude_seen")

    def _idle_pins(self, item: int) -> Iterator[Cause]:
        """Yield the rules that would pin an item at another time, or beside other items."""
        plan = self._request.placement
        for rule in () if plan is None else plan.rules:
            if rule.action != PIN or rule.item_code(self._rules) != item:
                continue
            if time.time() < rule.start:
                limit = f"only from {datetime.fromtimestamp(rule.start, UTC):%Y-%m-%d %H:%M} UTC"
            elif time.time() >= rule.end:
                continue
            elif rule.only_if is not None:
                limit = "only beside certain other items"
            else:
                limit = "never in a list that is about the item itself"
            yield Cause("idle_pin", f"rule {_number_of(rule)} pins it, but {limit}", rule.field)

    def _losses(self, item: int, score: float, rank: int | None) -> Iterator[Cause]:
        """Yield why an item that breaks no rule has lost its place to others."""
        options = self._options
        caps = list(self._full_caps(item, score))
        yield from caps
        lowest = self._scores[self._is_by_score].min(initial=np.inf)
        is_short = len(self._listed) < options.k
        if not self._is_by_score.all() and item in self._without_pins_and_exploration:
            yield Cause("displaced", "pinned or explored items have taken its place")
        elif score <= lowest + _ROUNDING and not (is_short and caps):
            place = f"below the first {RANKED_DEPTH:,}" if rank is None else f"at rank {rank:,}"
            reason = f"its score of {score:.2f} puts it {place}, and the list ends at {options.k}"
            if np.isfinite(lowest):
                reason += f", with a score of {lowest:.2f}"
            yield Cause("score", reason)
        elif not caps and options.diversity:
            reason = "its score is high enough, but diversity gave its place to another kind"
            yield Cause("diversity", reason, "diversity")
        elif not caps:
            reason = "its score is high enough, but the search for candidates did not find it"
            yield Cause("not_retrieved", reason)

    def _full_caps(self, item: int, score: float) -> Iterator[Cause]:
        is_before = ~self._is_by_score | (self._scores >= score - _ROUNDING)
        before = self._listed if self._options.diversity else self._listed[is_before]
        for name, most in dict.fromkeys(self._options.max_per):
            cap = Caps(self._rules, Options(1, max_per=((name, most),)))
            if not cap.admitted([item], 1, before.tolist()):
                reason = f"the list has its limit of {most} for one {name}"
                yield Cause("cap", f"{reason}: {self._cell(name, item)}", "max_per")

    def _rank_by_score(self, item: int, score: float) -> int | None:
        """Return an item's rank among those that break no rule, or None if it is very low."""
        items, scores = self._by_score
        places = np.flatnonzero(items == item)
        is_earlier = np.arange(len(items)) < (places[0] if len(places) else len(items))
        # Of items with the same score, those that the list has first count as better.
        is_better = scores > np.where(is_earlier, score - _ROUNDING, score + _ROUNDING)
        better = int(np.count_nonzero(is_better))
        return better + 1 if better < RANKED_DEPTH else None

    @cached_property
    def _by_score(self) -> tuple[np.ndarray, np.ndarray]:
        depth = min(RANKED_DEPTH, self._rules.catalogue_size)
        items = self._unpinned(k=depth, max_per=(), diversity=0.0)
        return items, self.terms(items)["score"].to_numpy()

    @cached_property
    def _without_pins_and_exploration(self) -> np.ndarray:
        return self._unpinned()

    def _unpinned(self, **changes: Any) -> np.ndarray:
        options = replace(self._options, pins=None, exploration=None, **changes)
        items = self.view.lists(self._query, options).items[0]
        return items[items >= 0]

    def _cell(self, name: str, item: int) -> str:
        """Say what an item has in an attribute."""
        codes = np.array([item])
        if name.lower() == "item_id":
            return f"its id is {self._rules.items.ids_of(codes)[0]}"
        (cell,) = self._rules.values(name, codes).to_pylist()
        return f"it has no {name}" if cell is None else f"its {name} is {cell!s:.80}"


def _number_of(rule: PlacementRule) -> int:
    """Return a rule's place among a placement's `rules`, from 1."""
    return int(rule.field.rpartition(".")[2]) + 1
