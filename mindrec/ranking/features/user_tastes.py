"""Placing an item by the tastes of its users, which works from its first click."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from mindrec.data.sequences import LEARNED, Sequences, offsets_of
from mindrec.ranking.changes import HistoryChange
from mindrec.ranking.columns import Columns
from mindrec.ranking.features.base import SHRINKAGE, Basis, Feature
from mindrec.ranking.features.interest import Interest
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.pairs import DistinctItems, distinct_codes
from mindrec.ranking.signals import Items, Pairs, Users, cached_on_argument
from mindrec.ranking.tables import RowTable
from mindrec.ranking.tastes import taste_changes, tastes_of


@dataclass(frozen=True, eq=False)
class UserTastes(Feature):
    """The mean taste of an item's users. These tastes leave out what all items share.

    interest.users  the product of the user's taste with the mean taste of the item's users

    Attributes:
        sums: For each item, the sum of its users' unit tastes over their learned events.
    """

    term = "interest"
    search_weights: ClassVar = {"interest.users": 0.2}
    from_basis = ("basis",)

    basis: Basis
    sums: RowTable

    @classmethod
    def empty(cls, basis: Basis) -> Self:
        return cls(basis, RowTable.of(basis.vectors[:0]))

    def after(self, change: HistoryChange) -> Self:
        sums = self.sums
        gained = change.gained
        # A login can bring a user learned events, which changes their taste for all their items.
        is_redone = _learned_events(change.before) != _learned_events(change.after)
        is_redone &= change.before.lengths > 0
        if is_redone.any():
            undone = change.old.pairs.keep(is_redone[change.old.pairs.rows()])
            sums = _with_tastes(sums, undone, -self._learned_tastes(change.before, change.old))
            own = change.new.pairs
            gained = own.keep(is_redone[own.rows()] | np.isin(own.keys(), gained.keys()))
        if len(gained.items):
            sums = _with_tastes(sums, gained, self._learned_tastes(change.after, change.new))
        return self if sums is self.sums else replace(self, sums=sums)

    def means(self, items: Items) -> np.ndarray:
        """Return the mean taste of each item's users, `[items, dim]`."""
        means = self._sums_of(items)
        means /= self._sizes(items)[:, None]
        return means

    def pair_columns(self, pairs: Pairs) -> Columns:
        tastes = self._tastes(pairs.users).cpu().numpy()[pairs.rows]
        products = np.einsum("pd,pd->p", tastes, self._sums_of(pairs.items))
        return Columns.of({"interest.users": products / self._sizes(pairs.items)})

    def add_to_search(self, scores: Tensor, users: Users, rows: slice, items: Items) -> None:
        weight = users.weight("interest.users")
        if weight:
            sums, sizes = self._on_device(items)
            scores.addcdiv_(self._tastes(users)[rows] @ sums.T, sizes, value=weight)

    def effects(self, pairs: Pairs) -> np.ndarray:
        user = pairs.users
        changes = taste_changes(user, self._own_vectors(user))
        return user.weight("interest.users") * (self.means(pairs.items) @ changes.T)

    def _sums_of(self, items: Items) -> np.ndarray:
        """Return the items' `sums`. One with a head start has its relatives' mean as its prior."""
        sums = self.sums[items.codes]
        if items.head_starts is not None:
            places, shares, relatives = items.head_starts
            means = self.means(items.relatives).reshape(*relatives.shape, -1).mean(axis=1)
            sums[places] += SHRINKAGE * shares[:, None] * means
        return sums

    def _sizes(self, items: Items) -> np.ndarray:
        return items.signals[Trend].all_users(items) + SHRINKAGE

    def _learned_tastes(self, events: Sequences, distinct: DistinctItems) -> np.ndarray:
        """Return the unit vector from the centre towards each user's learned items, or zeros."""
        vectors = self.basis.vectors
        own = distinct.pairs
        was_learned = distinct.sums(events.marked(LEARNED)) > 0
        weights = (was_learned & self.basis.is_learned[own.items]).astype(np.float32)
        items = np.minimum(own.items, len(vectors) - 1)
        matrix = sparse.csr_array((weights, items, own.offsets), (len(own), len(vectors)))
        totals = np.bincount(own.rows(), weights, len(own)).astype(np.float32)
        sums = matrix @ vectors - totals[:, None] * self.basis.centre
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-6)

    @cached_on_argument
    def _on_device(self, items: Items) -> tuple[Tensor, Tensor]:
        """Return the sums and the sizes of some sorted, distinct items."""
        count = len(items.codes)
        is_catalogue = items.codes[-1] == count - 1
        if is_catalogue and count not in self._first_sums:
            self._first_sums[count] = self.sums.head(count)
        sums = self._first_sums[count] if is_catalogue else self.sums[items.codes]
        device = items.signals.vectors.learned.device
        return torch.from_numpy(sums).to(device), torch.from_numpy(self._sizes(items)).to(device)

    @cached_property
    def _first_sums(self) -> dict[int, np.ndarray]:
        """The sums of a whole catalogue, by its size. All questions share them."""
        return {}

    @cached_on_argument
    def _own_vectors(self, users: Users) -> Tensor:
        """Return the own items' vectors less the centre.

        For an item that the network has not learned, the mean taste of its users stands in. While
        it has few, so does the vector that its features give it.
        """
        items = users.own.pairs.items
        vectors = users.signals[Interest].own_vectors(users)
        centred = vectors - vectors.new_tensor(self.basis.centre)
        unlearned = np.flatnonzero(~self.basis.is_learned[items])
        if len(unlearned):
            new = Items(users.signals, items[unlearned])
            described = functional.normalize(vectors[unlearned], dim=1).cpu().numpy()
            shares = described.any(axis=1) * SHRINKAGE / self._sizes(new)
            priors = shares[:, None] * (described - self.basis.centre)
            centred[unlearned] = centred.new_tensor(self.means(new) + priors)
        return centred

    @cached_on_argument
    def _tastes(self, users: Users) -> Tensor:
        return tastes_of(users, self._own_vectors(users))


def _learned_events(events: Sequences) -> np.ndarray:
    return np.diff(offsets_of(events.marked(LEARNED))[events.offsets])


def _with_tastes(sums: RowTable, pairs: Sequences, tastes: np.ndarray) -> RowTable:
    """Add each user's taste to the sums of the items in their row of `pairs`."""
    items, places = distinct_codes(pairs.items)
    ones = np.ones(len(places), np.float32)
    has_user = sparse.csc_array((ones, places, pairs.offsets), (len(items), len(pairs)))
    return sums.with_rows(items, sums[items] + has_user @ tastes)
