"""A trained model in integer codes: the network, its index, the histories and the ranking."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindrec.config import Schedule, Settings
from mindrec.data.attributes import Attributes
from mindrec.data.features import Features
from mindrec.data.ids import Vocabulary
from mindrec.data.impressions import impressions_until, passes_of_users, with_clicks
from mindrec.data.interactions import TABLES, Interactions, Merged
from mindrec.data.placements import Placements
from mindrec.data.queries import Query
from mindrec.data.sequences import LEARNED, Sequences
from mindrec.errors import ConfigError
from mindrec.limits import require_choice
from mindrec.nn.extractors import Interests
from mindrec.nn.network import Network, TrainedTower, as_read, infer_interests
from mindrec.notes import Notes
from mindrec.ranking.activity import LazyActivity
from mindrec.ranking.catalogue import ItemVectors, LiveCatalogue, LiveIndex
from mindrec.ranking.diversity import diversified
from mindrec.ranking.exposure import exposure_of
from mindrec.ranking.features.base import SHRINKAGE
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.features.user_tastes import UserTastes
from mindrec.ranking.listing import USERS_PER_BLOCK, allowed_pairs, make_lists
from mindrec.ranking.pairs import top_lists, union
from mindrec.ranking.rules import Options, Rules
from mindrec.ranking.scorers import RankingScorer, Scores, VectorScorer
from mindrec.ranking.shortlists import HotItems, guest_ranking
from mindrec.ranking.signals import Items, Signals, Users
from mindrec.ranking.sparse_rows import MAX_DENSE_CELLS
from mindrec.ranking.weights import Ranking
from mindrec.ranking.whens import LATER, LIVE, NOW, WHENS, When
from mindrec.retrieval.choice import build_index
from mindrec.retrieval.index import ExactIndex, Index, Lists
from mindrec.stored_interests import MAX_STORED_BYTES, StoredInterests

SAMPLE_USERS = 300
CATEGORY_POOL = 200
MIN_BLOCK = 32  # users; with fewer, the fixed cost of a block outweighs its speed


class TrainedNetwork(NamedTuple):
    """A network, with what it was built on and how its training went."""

    network: Network
    schedule: Schedule
    item_features: Features
    user_features: Features
    target_events: tuple[str, ...]
    record: dict[str, Any]

    @property
    def settings(self) -> Settings:
        return Settings(self.network.architecture, self.schedule)


@dataclass(frozen=True, eq=False)
class Engine:
    """A trained model in integer codes, and the `Ranker` of a `Recommender`.

    An engine never changes. A change gives a new one that shares what stayed the same, so any
    number of threads can ask it without a lock, and none sees half of a change. Change the log or
    the attributes only through its methods, which keep the other fields in step.

    Attributes:
        table: The vectors of the items that the network knows, `[items, dim]`.
        live_catalogue: Those items, and the ones that arrived since the last update.
        ranking: None for a model that has no weights for any question.
        activity: The running counts that the ranking reads. None without a ranking.
        stored_interests: None if they would take more than `MAX_STORED_BYTES`.
        notes: How it was made, and how far it has followed its store.
        placements: The newest revision of each placement.
        question: Whose weights it ranks by. Any but `LATER` marks another engine's `view`.
        for_accounts: Marks a `view` in which `Newcomers` count only within bounds.
    """

    interactions: Interactions
    rules: Rules
    trained: TrainedNetwork
    table: Tensor
    index: Index
    live_catalogue: LiveCatalogue
    user_tower: TrainedTower
    ranking: Ranking | None = None
    activity: LazyActivity | None = None
    stored_interests: StoredInterests | None = None
    notes: Notes = field(default_factory=Notes)
    placements: Placements = field(default_factory=dict)
    question: When = LATER
    for_accounts: bool = False

    @classmethod
    def of(
        cls,
        trained: TrainedNetwork,
        interactions: Interactions,
        attributes: Attributes,
        ranking: Ranking | None = None,
        table: Tensor | None = None,
    ) -> "Engine":
        """Return an engine that searches exactly, until it is `indexed`.

        `table` has the items' vectors, if they are at hand.
        """
        tower = trained.network.eval().requires_grad_(False).items
        table = tower.table() if table is None else table
        rules = Rules(attributes, interactions.items, interactions.catalogue_size)
        catalogue = LiveCatalogue(interactions, rules, tower, trained.item_features, table)
        user_tower = TrainedTower(trained.network.users)
        index = ExactIndex(table)
        engine = cls(interactions, rules, trained, table, index, catalogue, user_tower, ranking)
        return engine.with_interactions(interactions)

    # Changes.

    def indexed(self, kind: str, saved: Any = None) -> "Engine":
        """Return the engine with an index of this kind. `saved` is an IVF index of its table."""

        def sample_interests() -> Tensor:
            sample = self.sample_of_users()
            # The sample is empty once every user has been forgotten.
            return self.interest_vectors(sample) if len(sample) else self.table[:SAMPLE_USERS, None]

        return replace(self, index=build_index(kind, self.table, sample_interests, saved))

    def with_stored_interests(self, changed: np.ndarray | None = None) -> "Engine":
        """Compute the stored interests of the sorted users `changed`, or of everyone."""
        architecture = self.trained.network.architecture
        users = self.interactions.users
        shape = (architecture.interests, architecture.dim)
        stored = self.stored_interests
        if stored is None or changed is None:
            stored = StoredInterests.of(users, np.zeros((0, *shape), np.float32))
            changed = np.arange(len(users))
        changed = changed[~users.are_visitors(changed)]
        size = stored.size + np.count_nonzero(stored.rows[changed] < 0)
        if 4 * size * math.prod(shape) > MAX_STORED_BYTES:
            return replace(self, stored_interests=None)
        if len(changed):
            interests = self._computed_interests(Query.of_users(self.interactions, changed))
            stored = stored.with_users(changed, interests.cpu().numpy())
        return replace(self, stored_interests=stored)

    def with_attributes(self, attributes: Attributes) -> "Engine":
        """Return the engine with other attributes of the items."""
        return self._with_rules(self.rules.with_attributes(attributes))

    def with_interactions(self, interactions: Interactions) -> "Engine":
        """Return the engine with any other log that has the same codes for the network's items."""
        activity = None
        if self.ranking is not None:
            vectors = self.table.cpu().numpy()
            activity = LazyActivity(interactions, vectors, self.ranking)
        engine = replace(self, interactions=interactions, activity=activity, stored_interests=None)
        return engine.with_current_items(self.interactions.items)

    def rewound(self, interactions: Interactions) -> "Engine":
        """Do what `with_interactions` does, for this log with any other unlearned events.

        The learned events are not counted again.
        """
        engine = self.with_interactions(interactions)
        if self.activity is None or self.ranking is None:
            return engine
        return replace(engine, activity=self.activity.rewound(interactions, self.ranking))

    def after(self, merged: Merged) -> "Engine":
        """Return the engine with new events, which count at once but are not learned yet.

        The cost depends on those events' users, and not on the size of the log.
        """
        activity = self.activity and self.activity.after(merged.interactions, merged.users)
        engine = replace(self, interactions=merged.interactions, activity=activity)
        if self.stored_interests is not None:
            engine = engine.with_stored_interests(merged.users)
        engine = engine.with_current_items(self.interactions.items)
        if merged.interactions.impressions is None:
            return engine
        clicked = with_clicks(merged.interactions, merged.users)
        return engine.after_impressions(merged._replace(interactions=clicked))

    def after_impressions(self, merged: Merged) -> "Engine":
        """Return the engine with new impressions, at a cost that depends only on their users."""
        interactions = merged.interactions
        activity = self.activity and self.activity.after_impressions(interactions, merged.users)
        engine = replace(self, interactions=interactions, activity=activity)
        return engine.with_current_items(self.interactions.items)

    def as_of(self, time: float) -> "Engine":
        """Return the engine without the events after `time` that it has only remembered."""
        interactions = self.interactions.negatives_as_of(time)
        histories = interactions.histories
        is_known = histories.marked(LEARNED)
        if histories.times is not None:
            is_known |= histories.times <= time
        if is_known.any() and not is_known.all():
            interactions = interactions.keeping(is_known, time)
        interactions = impressions_until(interactions, max(time, interactions.newest))
        if interactions is self.interactions:
            return self
        return self.rewound(_without_unused_items(interactions))

    def without_users(self, users: np.ndarray) -> "Engine":
        """Return the engine without these users' ids, histories and profiles.

        The ranking's tables, like the network, hold no user and are left to later updates.
        """
        kept = np.setdiff1d(np.arange(len(self.interactions.users)), users)
        interactions = self.interactions.only_users(kept)
        ranking = self.ranking
        if ranking is not None:
            erased = len(self.interactions.histories.items) - len(interactions.histories.items)
            ranking = replace(ranking, changed_events=ranking.changed_events + erased)
        profiled = kept[kept < self.trained.user_features.rows]
        trained = self.trained._replace(
            network=self.trained.network.with_profiles_of(profiled),
            user_features=self.trained.user_features.take(profiled),
        )
        engine = replace(self, ranking=ranking, trained=trained).with_interactions(interactions)
        if self.stored_interests is None:
            return engine
        interests = self.stored_interests.of_accounts(kept[interactions.users.accounts()])
        return replace(engine, stored_interests=StoredInterests.of(interactions.users, interests))

    def with_current_items(self, before: Vocabulary) -> "Engine":
        """Bring the rules and the live catalogue up to date, if the items were `before`."""
        items = self.interactions.items
        if items is before:
            return self
        return self._with_rules(self.rules)

    def _with_rules(self, rules: Rules) -> "Engine":
        catalogue = self.live_catalogue.changed(self.interactions, rules)
        return replace(self, rules=rules, live_catalogue=catalogue)

    # The questions that it answers.

    @property
    def day(self) -> float:
        return (self.ranking and self.ranking.day) or self.interactions.day

    def answers(self, when: str) -> bool:
        asked = WHENS[when]
        return self.is_ranked(when) or asked.improves_vectors or not asked.is_ranked

    def is_ranked(self, when: str | None) -> bool:
        """Return whether the ranking has weights for this question."""
        return self.ranking is not None and when in self.ranking.weights

    @property
    def is_live(self) -> bool:
        """Whether the catalogue has the items that are new since the last update."""
        return self.question.has_new_items

    def view(self, when: str | None, for_accounts: bool = False) -> "Engine":
        """Return the engine that answers this question, which is only for asking.

        If the question `has_new_items`, its catalogue, rules and index also have the items that are
        new since the last update. Its `table` does not; `vectors` does.

        Args:
            for_accounts: The question names a user. `Newcomers` then count only within bounds,
                here and in any further view, as anyone can make cookies and accounts.
        """
        if for_accounts and not self.for_accounts and self.activity is not None:
            return self._for_accounts.view(when) if self.activity.has_newcomers else self.view(when)
        if when is None or when == self.question.name or not self.is_ranked(when):
            return self
        if when not in self._views:
            self._views[when] = self._view_for(WHENS[when])
        return self._views[when]

    def widest_view(self) -> "Engine":
        """Return a view that has the items that are new since the last update, if any view does."""
        return self.view(LIVE.name if self.is_ranked(LIVE.name) else NOW.name)

    @cached_property
    def _for_accounts(self) -> "Engine":
        return replace(self, for_accounts=True)

    @cached_property
    def _views(self) -> dict[str, "Engine"]:
        return {}

    def _view_for(self, question: When) -> "Engine":
        catalogue = self.live_catalogue
        if self.is_live or not question.has_new_items or len(catalogue.items) == len(self.table):
            return replace(self, question=question)
        interactions = replace(
            self.interactions, items=catalogue.items, catalogue_size=len(catalogue.items)
        )
        index = LiveIndex(self.index, ItemVectors(self.table, catalogue.vectors), catalogue)
        return replace(
            self, interactions=interactions, rules=catalogue.rules, index=index, question=question
        )

    # The items.

    @cached_property
    def vectors(self) -> ItemVectors:
        """The vector of each item of the catalogue. That of a new item comes from its features."""
        new = self.live_catalogue.vectors if self.is_live else self.table[:0]
        return ItemVectors(self.table, new)

    @cached_property
    def signals(self) -> Signals:
        """What the ranking knows. Only an engine with a ranking has it."""
        assert self.ranking is not None
        assert self.activity is not None
        catalogue = self.live_catalogue
        # Only a ranking that holds items without clicks back by itself may lengthen their vectors.
        has_guard = "trend.unclicked" in self.ranking.weights[self.question.name].personal
        lengths = catalogue.lengths if has_guard else None
        known = self.vectors, catalogue.published, lengths, catalogue.news, catalogue.awake
        activity = self.activity.for_accounts if self.for_accounts else self.activity.value
        return Signals(self.question, self.ranking, activity, *known)

    @cached_property
    def placed_items(self) -> tuple[ItemVectors, Index]:
        """`vectors` and an index of them, in which a new item moves from where its features put it
        to the mean taste of its users, as it gains them."""
        if not len(self.vectors.new) or not self.live_catalogue.with_events:
            return self.vectors, self.index
        count = self.live_catalogue.with_events
        new = Items(self.signals, len(self.table) + np.arange(count))
        tastes = self.table.new_tensor(self.signals[UserTastes].means(new))
        users = self.table.new_tensor(self.signals[Trend].all_users(new))[:, None]
        placed = self.vectors.new.clone()
        placed[:count] = placed[:count] * SHRINKAGE / (users + SHRINKAGE) + tastes
        vectors = ItemVectors(self.table, placed)
        assert isinstance(self.index, LiveIndex)
        return vectors, LiveIndex(self.index.learned, vectors, self.live_catalogue)

    @cached_property
    def exposure(self) -> np.ndarray:
        """How many chances each item of the catalogue has had, or infinity if it is dormant."""
        if not self.is_ranked(LATER.name):
            return self.interactions.counts.astype(np.float64)
        exposure = np.full(self.interactions.catalogue_size, np.inf)
        exposure[self.signals.searched] = exposure_of(Items(self.signals, self.signals.searched))
        return exposure

    @property
    def category_columns(self) -> list[str]:
        """The attributes that the network knows as categories, and that can label a shelf."""
        columns = self.rules.attributes.columns
        return [name for name in self.trained.item_features.label_columns if name in columns]

    def require_grouping(self, name: str) -> None:
        if name != "interest":
            require_choice("diversify_by", name, ["interest", *self.rules.attributes.columns])

    def popularity(self, options: Options) -> np.ndarray:
        if self.is_ranked(self.question.name):
            return self._for_guests[0]
        counts = self.interactions.counts
        return counts if options.boost is None else np.log1p(counts)

    @cached_property
    def by_popularity(self) -> np.ndarray:
        if self.is_ranked(self.question.name):
            return self._for_guests[1]
        return np.argsort(-self.popularity(Options(1)), kind="stable")

    @cached_property
    def _for_guests(self) -> tuple[np.ndarray, np.ndarray]:
        return guest_ranking(self.signals)

    # The users.

    def sample_of_users(self) -> Query:
        """Return a fixed sample of the users whom the network has learned from."""
        users = np.random.default_rng(0).permutation(np.flatnonzero(self.interactions.learned))
        return Query.of_users(self.interactions, users[:SAMPLE_USERS])

    def is_personalised(self, query: Query) -> np.ndarray:
        network = self.trained.network
        has_clicks = query.histories.lengths > 0
        if has_clicks.all() or network.profiles.is_empty or not network.users.answers_from_profile:
            return has_clicks
        return has_clicks | self.profiles(query).any(dim=1).cpu().numpy()

    def profiles(self, query: Query) -> Tensor:
        """Return the users' profile vectors. One that came with the query replaces the stored."""
        embedding = self.trained.network.profiles
        profiles = embedding.of_users(query.users)
        if query.profiles is not None and query.has_profile is not None and query.has_profile.any():
            given = np.flatnonzero(query.has_profile)
            profiles[given] = embedding.embed(query.profiles.take(given).encoded)
        return profiles

    def for_network(self, query: Query) -> Query:
        """Return the query without its events on new items, which the network can't read."""
        histories = query.histories.keep(query.histories.items < len(self.table))
        return query if histories is query.histories else replace(query, histories=histories)

    def interests(self, query: Query) -> Interests:
        """Run the network on the users' histories and profiles."""
        histories = self.for_network(query).histories
        tower = self.trained.network.users
        return infer_interests(tower, self.table, histories, self.profiles(query))

    def interest_vectors(self, query: Query) -> Tensor:
        """Return the users' interests as `[users, K, dim]`, ready for a search."""
        stored = self.stored_interests
        if stored is None or query.as_stored is False:
            return self._computed_interests(query)
        (others,) = (~(stored.holds(query.users) & query.as_stored)).nonzero()
        if len(others) == len(query):
            return self._computed_interests(query)
        interests = torch.from_numpy(stored.of_accounts(query.users)).to(self.table.device)
        if len(others):
            interests[others] = self._computed_interests(query.take(others))
        return interests

    def _computed_interests(self, query: Query) -> Tensor:
        return self.user_tower(self.table, self.for_network(query).histories, self.profiles(query))

    def ranking_interests(self, query: Query) -> Tensor:
        """Return `interest_vectors`, with zeros for users of whom the network can read nothing.

        For a user who has clicked only new items, it reads the vectors that those were given.
        """
        interests = self.interest_vectors(query)
        is_read = self.is_personalised(self.for_network(query))
        if is_read.all():
            return interests
        interests = interests * interests.new_tensor(is_read)[:, None, None]
        rows = np.flatnonzero(~is_read)
        clicks = as_read(self.trained.network.users, query.histories.take(rows))
        clicks = clicks.keep(clicks.items < self.vectors.count)
        clicks = clicks.keep(self.vectors.take(clicks.items).any(dim=1).cpu().numpy())
        has_clicks = np.flatnonzero(clicks.lengths)
        if len(has_clicks):
            table = self.vectors.take(clicks.items) / self.trained.network.items.lengths.min()
            places = replace(clicks, items=np.arange(len(table), dtype=np.int32)).take(has_clicks)
            profiles = table.new_zeros(len(places), table.shape[1])
            interests[rows[has_clicks]] = self.user_tower(table, places, profiles)
        return interests

    # Lists.

    def lists(self, query: Query, options: Options) -> Lists:
        """Return each user's list, which obeys the rules and is as full as they allow."""
        is_unrestricted = query.candidates is None and options.eligible is None
        if WHENS[options.when].needs_candidates and is_unrestricted:
            raise ConfigError(
                f'when="{options.when}" orders items that are about to be shown: pass them as '
                'candidates, or ask "live" to choose from the catalogue'
            )
        return make_lists(self.view(options.when, options.for_accounts), query, options)

    def prepare(self, options: Options, *, for_guests: bool) -> None:
        """Build what all lists with these options share, which the first of them would do."""
        view = self.view(options.when, options.for_accounts)
        if for_guests:
            view.popularity(options)
        elif view.is_ranked(options.when):
            _ = view.hot_items

    def scorer(self, query: Query, when: str) -> VectorScorer:
        """Return the scorer of these users for a question, whose `view` this engine must be."""
        if not self.is_ranked(when):
            return VectorScorer(self.vectors, self.index, self.interest_vectors(query))
        assert when == self.question.name
        weights = self.signals.ranking.weights[when].personal
        passes = passes_of_users(self.interactions, query.users, query.histories)
        interests = self.ranking_interests(query)
        users = Users(self.signals, weights, query.users, query.histories, passes, interests)
        return RankingScorer(self.index, users, self.hot_items)

    def scores(self, scorer: VectorScorer, pairs: Sequences, options: Options) -> Scores:
        """Return the pairs' scores with any boost."""
        scores = scorer.score(pairs)
        if options.boost is not None:
            scores.terms["boost"] = options.boost.bonuses[pairs.items]
        return scores

    @property
    def users_per_block(self) -> int:
        """How many users to rank at once: if possible, so few that their tables are dense."""
        width = max(self.vectors.count, len(self.interactions.users)) + 2
        dense = MAX_DENSE_CELLS // width
        return min(dense, 4 * MIN_BLOCK) if dense >= MIN_BLOCK else USERS_PER_BLOCK

    @torch.inference_mode()
    def rank(self, query: Query, excluded: Sequences, options: Options) -> Lists:
        step = self.users_per_block
        if not self.is_ranked(options.when) or len(query) <= step:
            return self.rank_by(self.scorer(query, options.when), query, excluded, options)
        lists = Lists.empty(len(query), options.k)
        for start in range(0, len(query), step):
            rows = np.arange(start, min(start + step, len(query)))
            lists.put(rows, self.rank(query.take(rows), excluded.take(rows), options))
        return lists

    def rank_by(
        self, scorer: VectorScorer, query: Query, excluded: Sequences, options: Options
    ) -> Lists:
        """Retrieve candidates, drop those that break a rule, score the rest, and keep the best."""
        k = options.k
        is_plain = query.candidates is None and not options.boost and not options.diversity
        if is_plain and type(scorer) is VectorScorer:
            return scorer.search(k, excluded, options.eligible)
        by_category = bool(options.diversity) and options.diversify_by != "interest"
        pairs = query.candidates
        if pairs is None:
            depth = min(self.vectors.count, 2 * k + CATEGORY_POOL) if by_category else k
            parts = [slice(None)]
            if options.diversity and not by_category:
                parts = [slice(number, number + 1) for number in range(scorer.interests.shape[1])]
            found = [
                each for part in parts for each in scorer.candidates(depth, excluded, options, part)
            ]
            pairs = found[0] if len(found) == 1 else union([Sequences.empty(len(query)), *found])
        pairs = allowed_pairs(pairs, query, excluded, options)
        scores = self.scores(scorer, pairs, options)
        if not options.diversity:
            return top_lists(pairs, scores.total, k, scores.interests)
        groups = self.rules.groups(options.diversify_by).members if by_category else None
        return diversified(pairs, scores.total, scores.interests, groups, k, options.diversity)

    @cached_property
    def hot_items(self) -> HotItems:
        """The items that every list of this question scores exactly."""
        weights = self.signals.ranking.weights[self.question.name].personal
        return HotItems(self.signals, weights)


def _without_unused_items(interactions: Interactions) -> Interactions:
    """Drop the items outside the catalogue that no row names, so that no list can hold them."""
    tables = {name: getattr(interactions, name) for name in TABLES}
    tables = {name: table.folded() for name, table in tables.items() if table is not None}
    is_used = np.arange(len(interactions.items)) < interactions.catalogue_size
    for table in tables.values():
        is_used[table.items] = True
    if is_used.all():
        return interactions
    codes = (is_used.cumsum() - 1).astype(np.int32)
    tables = {name: replace(table, items=codes[table.items]) for name, table in tables.items()}
    return replace(interactions, items=Vocabulary(interactions.items.ids[is_used]), **tables)
