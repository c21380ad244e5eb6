"""Whether a user will take one of their own items again."""

from collections.abc import Iterator

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.ranking.columns import Columns
from mindrec.ranking.counts import decayed
from mindrec.ranking.features.base import Feature
from mindrec.ranking.recent import FADES
from mindrec.ranking.signals import Listed, Pairs, Users, cached_on_argument

_VERBS = {
    **dict.fromkeys(("purchase", "buy", "order", "transaction"), "bought"),
    **dict.fromkeys(("view", "pv"), "viewed"),
    **dict.fromkeys(("cart", "addtocart", "add_to_cart"), "put in the cart"),
    "click": "clicked",
}


class Repeat(Feature):
    """A user's own events on an item. Only their own items have these columns.

    repeat.own       1
    repeat.habit     log(the user's events per distinct item)
    repeat.history   log(the user's events)
    repeat.events_N  log(1 + the user's events on the item), at half-life N
    repeat.kind_N    the same for events of kind N, without decay
    repeat.lately    the same with a half-life of 20 of the user's events
    repeat.hour      the same for events at about this time of day
    repeat.since     log(1 + the half hours since the newest of them)
    repeat.others    log(1 + the user's events since then)
    repeat.visit_*   for a question that follows the visit; see `_in_visit`
    repeat.TERM_PART each other feature's columns again, to count differently for own items
    """

    term = "repeat"
    short_term = r"repeat\.(hour|events_0)"

    def own_columns(self, pairs: Pairs) -> Columns:
        is_own, places = pairs.own
        counts = self._counts(pairs.users)
        others = pairs.columns.keep(is_own)
        again = [f"repeat.{name.replace('.', '_')}" for name in others.names]
        values = np.concatenate([counts.values[:, places], others.values])
        return Columns(counts.names + again, values)

    def unsearchable(self, users: Users) -> Sequences:
        return users.own.pairs

    def effects(self, pairs: Pairs) -> np.ndarray:
        is_own, places = pairs.own
        effects = np.zeros((len(pairs), len(pairs.users.own.keys)), np.float32)
        if len(places):
            effects[is_own, places] = self.own_columns(pairs).weighted(pairs.users.weights)
        return effects

    def reasons(self, listed: Listed) -> Iterator[tuple[int, str]]:
        rows = listed.pairs.rows()
        for place in np.flatnonzero(listed.terms[self.term] > 0).tolist():
            history = listed.histories.take(rows[[place]])
            is_item = history.items == listed.pairs.items[place]
            if is_item.any():
                yield place, _how_often(history, is_item, listed.interactions.kinds)

    @cached_on_argument
    def _counts(self, users: Users) -> Columns:
        """Return the columns that are not copies, for all own items."""
        histories = users.histories
        own = users.own
        later_events = histories.ages()
        if users.signals.ranking.has_times:
            counts = _by_time(users)
        else:
            counts = {"events": own.sums(np.ones(len(later_events)))}
        if histories.kinds is not None:
            for kind in np.unique(histories.kinds[histories.kinds > 0]):
                counts[f"kind_{kind}"] = own.sums(histories.kinds == kind)
        counts["lately"] = own.sums(np.exp2(-np.minimum(later_events / 20, 60)))
        counts["others"] = later_events[own.newest]
        events = np.maximum(histories.lengths, 1)
        named = {
            "own": np.ones(len(own.keys)),
            "habit": np.log(events / np.maximum(own.pairs.lengths, 1))[users.own_rows],
            "history": np.log(events)[users.own_rows],
        }
        named |= {name: np.log1p(values) for name, values in counts.items()}
        if users.signals.when.follows_visit:
            named |= _in_visit(users)
        return Columns.of({f"repeat.{name}": values for name, values in named.items()})


def _by_time(users: Users) -> dict[str, np.ndarray]:
    """Return the counts for all own items that depend on their events' times."""
    ranking = users.signals.ranking
    own = users.own
    now = users.signals.now
    times = np.asarray(users.histories.times)
    days = np.maximum(now - times.astype(np.float64), 0) / ranking.day
    decays = decayed(times, now, ranking.repeat_half_lives).T
    counts = {f"events_{number}": own.sums(decay) for number, decay in enumerate(decays)}
    # A bell curve around the time of day, about two hours wide, that halves every eight weeks.
    closeness = 4 * (np.cos(2 * np.pi * (days % 1)) - 1) - np.minimum(days / 80, 40)
    counts["hour"] = own.sums(np.exp(closeness))
    counts["since"] = np.minimum(days[own.newest], ranking.span / ranking.day) * 48
    return counts


def _in_visit(users: Users) -> dict[str, np.ndarray]:
    """Return the columns for all own items that depend on the clicks just made.

    visit_own     1 for an item of this visit
    visit_FADE    log(1 + its recent clicks), with each of the `FADES`
    visit_before  1 for the item of the click before the last
    visit_again   1 for that of the last click, if the click before was on it too
    visit_length  log(1 + the visit's clicks)
    """
    recent = users.recent
    own = users.own
    places = own.of_event[recent.places]

    def sums(values: np.ndarray) -> np.ndarray:
        return np.bincount(places, values, len(own.keys))

    lengths = users.visit_lengths[users.own_rows]
    named = {fade: np.log1p(sums(each)) for fade, each in zip(FADES, recent.weights, strict=True)}
    named["own"] = users.last_events - own.newest < lengths
    named["before"] = sums(recent.ages == 1)
    named["again"] = sums(recent.ages <= 1) == 2
    named["length"] = np.log1p(lengths)
    return {f"visit_{name}": values for name, values in named.items()}


def _how_often(history: Sequences, is_item: np.ndarray, kind_names: tuple[str, ...]) -> str:
    """Return a user's events on an item in words, such as "bought 4 times"."""

    def times(count: int) -> str:
        return "once" if count == 1 else f"{count} times"

    if history.kinds is None or not history.kinds[is_item].all():
        # Without kinds, events that come in baskets are taken for purchases.
        verb = "bought" if history.tied().mean() >= 0.5 else "clicked"
        return f"{verb} {times(is_item.sum())}"
    kinds, counts = np.unique(history.kinds[is_item], return_counts=True)
    names = [kind_names[kind - 1] for kind in kinds]
    return ", ".join(
        f"{_VERBS.get(name, name)} {times(count)}"
        for name, count in zip(names, counts, strict=True)
    )
