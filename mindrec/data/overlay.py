"""Replacing a few rows of a `Sequences` without copying the others.

Changed rows are kept in patches on top of an unchanged base table, as in a log-structured merge
tree. A patch is merged into the one below it when it has grown to a share of that one's size, so
there are only a few patches, and an event is copied only a few times for each of them.
"""

from typing import Any, NamedTuple

import numpy as np

from mindrec.data.sequences import Sequences, offsets_of

# A layer is merged into the one below unless that is this many times larger.
GROWTH = 8
# Copying this many entries costs about as much as looking through one more layer.
SMALL_LAYER = 1024

_NO_ROWS = np.zeros(0, np.int64)


class Patch(NamedTuple):
    """New contents for some rows: `values` has a row for each of the sorted `rows`."""

    rows: np.ndarray
    values: Sequences


def with_rows(table: Sequences, count: int, patch: Patch | None = None) -> Sequences:
    """Returns `table` grown to `count` rows, with the patch's rows replaced.

    The patch must have the table's columns. `table` itself does not change.
    """
    if patch is not None and len(patch.rows) == count:
        return patch.values
    base, patches = table.layers if isinstance(table, Patched) else (table, ())
    is_draft = isinstance(table, Draft)
    event_count = table.event_count
    if patch is not None and len(patch.rows):
        event_count += patch.values.event_count - _gathered(base, patches, patch.rows).event_count
        while patches and not is_draft and _is_due(patch.values, patches[-1].values):
            rows = np.union1d(patches[-1].rows, patch.rows)
            nothing = base.take(rows[:0])
            patch = Patch(rows, _gathered(nothing, (patches[-1], patch), rows))
            patches = patches[:-1]
        if not patches and not is_draft and _is_due(patch.values, base):
            return _folded(base, (patch,), count)
        patches = (*patches, patch)
    elif count == len(table):
        return table
    return (Draft if is_draft else Patched).of(base, patches, count, event_count)


def as_draft(table: Sequences) -> "Patched":
    """Returns an equal `Draft`."""
    layers = table.layers if isinstance(table, Patched) else (table, ())
    return Draft.of(*layers, len(table), table.event_count)


class Patched(Sequences):
    """A `Sequences` that is stored as a base table and patches, oldest first.

    `take`, indexing, `len` and `event_count` cost only as much as the rows asked for. The first
    use of anything else builds the whole table, which then replaces the layers.
    """

    layers: tuple[Sequences, tuple[Patch, ...]]

    items = property(lambda self: self.folded().items)
    offsets = property(lambda self: self.folded().offsets)
    times = property(lambda self: self.folded().times)
    kinds = property(lambda self: self.folded().kinds)
    marks = property(lambda self: self.folded().marks)
    id_hashes = property(lambda self: self.folded().id_hashes)

    def __new__(cls, *columns: Any, **named: Any) -> Any:
        # `dataclasses.replace` calls the class with whole columns, which make a plain table.
        return Sequences(*columns, **named) if columns or named else super().__new__(cls)

    @classmethod
    def of(
        cls, base: Sequences, patches: tuple[Patch, ...], count: int, event_count: int
    ) -> "Patched":
        table = cls.__new__(cls)
        vars(table).update(layers=(base, patches), _count=count, _event_count=event_count)
        return table

    def __len__(self) -> int:
        return vars(self)["_count"]

    def __getitem__(self, row: int) -> np.ndarray:
        return self.take(np.array([row])).items

    @property
    def event_count(self) -> int:
        return vars(self)["_event_count"]

    def take(self, rows: np.ndarray, last: int | np.ndarray | None = None) -> Sequences:
        return _gathered(*self.layers, rows, last)

    def folded(self) -> Sequences:
        """Returns the whole table as a plain `Sequences`."""
        base, patches = self.layers
        if patches or len(base) < len(self):
            base = _folded(base, patches, len(self))
            # One assignment, so that other threads see either the old layers or the new.
            vars(self)["layers"] = (base, ())
        return base


class Draft(Patched):
    """A table that is soon thrown away, so that merging its patches would not pay."""


def differing_rows(old: Sequences, new: Sequences) -> np.ndarray:
    """Returns sorted rows, among which are all those in which a table differs from an older one.

    If the table is the older one with patches, only those are looked at.
    """
    if isinstance(new, Patched):
        base, patches = new.layers
        if not isinstance(old, Patched) and base.items is old.items and base.offsets is old.offsets:
            return np.unique(np.concatenate([_NO_ROWS, *(patch.rows for patch in patches)]))
    old, new = old.folded(), new.folded()
    differs = np.pad(old.lengths, (0, len(new) - len(old))) != new.lengths
    old = old.keep(np.repeat(~differs[: len(old)], old.lengths))
    new = new.keep(np.repeat(~differs, new.lengths))
    for before, after in zip(old.columns, new.columns, strict=True):
        if before is not None and after is not None:
            places = np.flatnonzero(before != after)
            differs[new.offsets.searchsorted(places, "right") - 1] = True
    return np.flatnonzero(differs)


def _is_due(upper: Sequences, lower: Sequences) -> bool:
    """Tells whether a layer has grown enough to be merged into the one below it."""
    size = upper.event_count + len(upper) + SMALL_LAYER
    return GROWTH * size > lower.event_count + len(lower)


def _gathered(
    base: Sequences,
    patches: tuple[Patch, ...],
    rows: np.ndarray,
    last: int | np.ndarray | None = None,
) -> Sequences:
    """Takes each row from the newest layer that has it. A row that none has is empty."""
    if not len(rows):
        return base.take(rows)
    # Layer 0 is the base. `places` are row numbers within each row's own layer.
    layers = np.zeros(len(rows), np.int8)
    places = np.where(rows < len(base), rows, -1)
    for number, patch in enumerate(patches, 1):
        found = patch.rows.searchsorted(rows)
        is_patched = patch.rows.take(found, mode="clip") == rows
        layers[is_patched] = number
        places[is_patched] = found[is_patched]
    tables = [base, *(patch.values for patch in patches)]
    (used,) = np.bincount(layers).nonzero()
    if len(used) == 1:
        return tables[used[0]].take(places, last)
    parts = []
    for number in used.tolist():
        own = layers == number
        own_last = last[own] if isinstance(last, np.ndarray) else last
        parts.append(tables[number].take(places[own], own_last))
    return Sequences.stack(parts).take(layers.argsort(kind="stable").argsort())


def _folded(base: Sequences, patches: tuple[Patch, ...], count: int) -> Sequences:
    """Builds one plain table of `count` rows."""
    offsets = np.pad(base.offsets, (0, count - len(base)), "edge")
    if not patches:
        return base.at(slice(None), offsets)
    rows = np.unique(np.concatenate([patch.rows for patch in patches]))
    changed = _gathered(base, patches, rows)
    is_changed = np.zeros(count, bool)
    is_changed[rows] = True
    lengths = np.diff(offsets)
    is_kept = np.repeat(~is_changed, lengths)
    lengths[rows] = changed.lengths
    is_new = np.repeat(is_changed, lengths)

    def combined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        column = np.empty(len(is_new), old.dtype)
        column[is_new] = new
        column[~is_new] = old[is_kept]
        return column

    others = (
        None if old is None else combined(old, new)
        for old, new in zip(base.columns[1:], changed.columns[1:], strict=True)
    )
    return Sequences(combined(base.items, changed.items), offsets_of(lengths), *others)
