"""Making lists that obey the rules and are never short, for the engine and the baselines alike."""

from dataclasses import replace
from functools import partial, reduce
from typing import Protocol

import numpy as np

from mindrec.data.impressions import passed_over
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.limits import require_memory
from mindrec.ranking.caps import RankedItems, capped_lists
from mindrec.ranking.exploration import explore
from mindrec.ranking.pairs import find, without
from mindrec.ranking.pins import WaitingPins
from mindrec.ranking.rules import Options, Rules
from mindrec.retrieval.index import Lists

USERS_PER_BLOCK = 2048
RESULTS_PER_BLOCK = 2**17
BYTES_PER_RESULT = 100
VALUE_DEPTH = 4


class Ranker(Protocol):
    """A fitted model in integer codes. It never changes, so any number of threads can ask it."""

    @property
    def interactions(self) -> Interactions:
        """The users, the items and the histories."""

    @property
    def rules(self) -> Rules:
        """The items' attributes, as masks and bonuses."""

    @property
    def day(self) -> float:
        """The length of a day in the unit of the log's times, or what stands in for it."""

    @property
    def by_popularity(self) -> np.ndarray:
        """The catalogue in the order of `popularity`, the best first."""

    def answers(self, when: str) -> bool:
        """Return whether this question can be asked."""

    def view(self, when: str | None, for_accounts: bool = False) -> "Ranker":
        """Return the ranker whose catalogue this question uses: for "live", new items too."""

    def popularity(self, options: Options) -> np.ndarray:
        """Return each item's score for an unknown user: a logarithm, if there is a boost."""

    def require_grouping(self, name: str) -> None:
        """Raise `ConfigError` unless lists can be diversified by this name."""

    def is_personalised(self, query: Query) -> np.ndarray:
        """Return which users are known well enough to get a list of their own."""

    def rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        """Return up to `options.k` items for each user, all of whom are personalised."""

    def lists(self, query: Query, options: Options) -> Lists:
        """Return `make_lists` for this ranker."""


def make_lists(
    ranker: Ranker, query: Query, options: Options, ranked: RankedItems | None = None
) -> Lists:
    """Return each user's list, which obeys every option and is as full as they allow.

    `ranked` replaces the ranker's own order of the items.
    """
    require_memory(
        len(query) * options.k * BYTES_PER_RESULT,
        "this many recommendations",
        "ask for fewer users at a time",
    )
    lists = Lists.empty(len(query), options.k)
    page = partial(_page, ranked or partial(_ranked, ranker), ranker.rules)
    for rows in blocks(len(query), options.k and options.k + options.offset):
        lists.put(rows, _last_page(page, ranker, query.take(rows), options))
    return lists


def _last_page(page: RankedItems, ranker: Ranker, query: Query, options: Options) -> Lists:
    """Return the page that the offset asks for.

    Retrieval depends on k, so the top of one long list could differ from the earlier pages. Making
    those pages again is what keeps the next one free of repeats and gaps.
    """
    seen = seen_items(query, options)
    barred = _barred_items(ranker, query, options)
    excluded = _joined([seen, barred])
    pins = WaitingPins(options.pins, ranker.rules, query, seen, barred) if options.pins else None
    if pins is not None:
        excluded = excluded.join(pins.items())

    def next_page(own: Options, skipped: int) -> Lists:
        if pins is None:
            return page(query, excluded, own)
        return pins.page(page, query, excluded, own, skipped)

    skipped = 0
    for length in _earlier_pages(options):
        earlier = next_page(replace(options, k=length), skipped)
        excluded = excluded.join(Sequences.from_table(earlier.items))
        skipped += length
    return next_page(options, skipped)


def _earlier_pages(options: Options) -> list[int]:
    """Return the lengths of the pages that the offset skips."""
    whole_pages, remainder = divmod(options.offset, options.k)
    first = [remainder] if remainder else []
    return first + [options.k] * whole_pages


def _page(
    ranked: RankedItems, rules: Rules, query: Query, excluded: Sequences, options: Options
) -> Lists:
    if options.max_per:
        lists = capped_lists(ranked, rules, query, excluded, options)
    else:
        lists = ranked(query, excluded, options)
    if options.exploration is not None:
        explore(lists, ranked, rules, query, excluded, options)
    return lists


def _ranked(ranker: Ranker, query: Query, excluded: Sequences, options: Options) -> Lists:
    """Rank items for the users who are known, and fill what is left with popular items."""
    lists = Lists.empty(len(query), options.k)
    known = np.flatnonzero(ranker.is_personalised(query))
    if len(known) == len(query):
        lists.put(known, _best(ranker, query, excluded, options))
    elif len(known):
        lists.put(known, _best(ranker, query.take(known), excluded.take(known), options))
    _fill_with_popular(ranker, lists, query, excluded, options)
    return lists


def _best(ranker: Ranker, query: Query, excluded: Sequences, options: Options) -> Lists:
    if options.boost is None or "value" not in options.boost.terms:
        return ranker.rank(query, excluded, options)
    # Values differ within a band, so the search of a band must go deeper than k.
    depth = min(VALUE_DEPTH * options.k, ranker.rules.catalogue_size)
    searched = VALUE_DEPTH * options.searched
    deep = ranker.rank(query, excluded, replace(options, k=depth, searched=searched))
    return Lists(*(part[:, : options.k] for part in deep))


def excluded_items(ranker: Ranker, query: Query, options: Options) -> Sequences:
    """Return the items that are ruled out for each user alone."""
    return _joined([seen_items(query, options), _barred_items(ranker, query, options)])


def pins_of(ranker: Ranker, query: Query, options: Options) -> WaitingPins:
    """Return the pins that each user is to get."""
    seen = seen_items(query, options)
    barred = _barred_items(ranker, query, options)
    return WaitingPins(options.pins or (), ranker.rules, query, seen, barred)


def seen_items(query: Query, options: Options) -> Sequences:
    """Return the items that `exclude_seen` leaves out for each user."""
    histories = query.histories
    if options.exclude_seen:
        return histories.items_only()
    if options.seen_since is None:
        return Sequences.empty(len(query))
    kinds = 0 if histories.kinds is None else histories.kinds
    since = np.take(options.seen_since, kinds, mode="clip")
    times = np.zeros(histories.event_count) if histories.times is None else histories.times
    return histories.items_only().keep(times >= since)


def _barred_items(ranker: Ranker, query: Query, options: Options) -> Sequences:
    """Return the items that each user must not get, even if they are pinned."""
    parts = [Sequences.empty(len(query))]
    if ranker.interactions.negatives is not None:
        parts.append(ranker.interactions.rejected(query.users))
    if options.max_shown is not None:
        parts.append(passed_over(ranker.interactions, query.users, options.max_shown))
    return _joined(parts if query.exclude is None else [*parts, query.exclude])


def _joined(parts: list[Sequences]) -> Sequences:
    filled = [part for part in parts if part.event_count]
    return reduce(Sequences.join, filled) if filled else parts[0]


def allowed_pairs(
    pairs: Sequences, query: Query, excluded: Sequences, options: Options
) -> Sequences:
    """Return the (user, item) pairs that break no rule."""
    if options.eligible is not None:
        pairs = pairs.keep(options.eligible.mask[pairs.items])
    if query.candidates is not None and pairs is not query.candidates:
        is_candidate, _ = find(np.sort(query.candidates.keys()), pairs.keys())
        pairs = pairs.keep(is_candidate)
    return without(pairs, excluded)


def blocks(users: int, k: int) -> list[np.ndarray]:
    """Return the rows of `users` lists of length `k`, in blocks whose memory is bounded."""
    if not k:
        return []
    step = max(1, min(USERS_PER_BLOCK, RESULTS_PER_BLOCK // k))
    return [np.arange(start, min(start + step, users)) for start in range(0, users, step)]


def _fill_with_popular(
    ranker: Ranker, lists: Lists, query: Query, excluded: Sequences, options: Options
) -> None:
    """Complete the short lists, in place."""
    short = np.flatnonzero(lists.items[:, -1] < 0)
    if not len(short):
        return
    k = options.k
    popularity = ranker.popularity(options)
    if options.boost is not None:
        popularity = popularity + options.boost.bonuses

    def in_order(items: np.ndarray) -> np.ndarray:
        return items[np.argsort(-popularity[items], kind="stable")]

    # This many are enough even for a user who has all of their exclusions among them.
    needed = 2 * k + excluded.lengths[short].max()
    order = ranker.by_popularity
    heads = [order[:0]]
    for level in options.levels():
        eligible = order if level is None else order[level.mask[order]]
        heads.append(eligible[:needed])
    popular = in_order(np.concatenate(heads))
    own_candidates = None
    if query.candidates is not None:
        own_candidates = allowed_pairs(query.candidates, query, excluded, options)

    for row in short.tolist():
        items = lists.items[row]
        scores = lists.scores[row]
        filled = np.count_nonzero(items >= 0)
        ruled_out = np.concatenate([excluded[row], items[:filled]])
        offered = popular if own_candidates is None else in_order(own_candidates[row])
        offered = offered[: k + len(ruled_out)]
        extra = offered[~np.isin(offered, ruled_out)][: k - filled]
        places = slice(filled, filled + len(extra))
        items[places] = extra
        # A popularity could exceed the model's scores above it, and scores must fall along a list.
        scores[places] = min(0, scores[filled - 1]) if filled else popularity[extra]
