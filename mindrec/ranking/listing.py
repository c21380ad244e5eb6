"""Making lists that obey the rules and are never short, for the engine and the baselines alike."""

from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from mindrec.data.impressions import passed_over
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.limits import require_memory
from mindrec.ranking.caps import capped_lists
from mindrec.ranking.exploration import explore
from mindrec.ranking.pairs import find, without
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


def make_lists(ranker: Ranker, query: Query, options: Options) -> Lists:
    """Return each user's list, which obeys every option and is as full as they allow."""
    require_memory(
        len(query) * options.k * BYTES_PER_RESULT,
        "this many recommendations",
        "ask for fewer users at a time",
    )
    lists = Lists.empty(len(query), options.k)
    if not options.k:
        return lists
    for rows in blocks(len(query), options.k + options.offset):
        block = query.take(rows)
        excluded = excluded_items(ranker, block, options)
        # Retrieval depends on k, so the top of one long list could differ from the earlier pages.
        # Making those pages again is what keeps the next one free of repeats and gaps.
        for length in _earlier_pages(options):
            earlier = _page(ranker, block, excluded, replace(options, k=length))
            excluded = excluded.join(Sequences.from_table(earlier.items))
        lists.put(rows, _page(ranker, block, excluded, options))
    return lists


def _earlier_pages(options: Options) -> list[int]:
    """Return the lengths of the pages that the offset skips."""
    whole_pages, remainder = divmod(options.offset, options.k)
    first = [remainder] if remainder else []
    return first + [options.k] * whole_pages


def _page(ranker: Ranker, query: Query, excluded: Sequences, options: Options) -> Lists:
    ranked = partial(_ranked, ranker)
    if options.max_per:
        lists = capped_lists(ranked, ranker.rules, query, excluded, options)
    else:
        lists = ranked(query, excluded, options)
    if options.exploration is not None:
        explore(lists, ranked, ranker.rules, query, excluded, options)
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
    deep = ranker.rank(query, excluded, replace(options, k=depth))
    return Lists(*(part[:, : options.k] for part in deep))


def excluded_items(ranker: Ranker, query: Query, options: Options) -> Sequences:
    """Return the items that are ruled out for each user alone."""
    histories = query.histories
    if options.exclude_seen:
        excluded = histories.items_only()
    elif options.seen_since is not None:
        excluded = histories.items_only().keep(np.asarray(histories.times) >= options.seen_since)
    else:
        excluded = Sequences.empty(len(query))
    if ranker.interactions.negatives is not None:
        excluded = excluded.join(ranker.interactions.rejected(query.users))
    if options.max_shown is not None:
        excluded = excluded.join(passed_over(ranker.interactions, query.users, options.max_shown))
    return excluded if query.exclude is None else excluded.join(query.exclude)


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
