"""What the network reads of the catalogue: every column, but for those that keep changing."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.attributes import Attributes
from mindrec.data.features import (
    CATEGORIES,
    NUMBER,
    TEXT_VECTORS,
    VECTOR,
    Features,
    as_feature,
    as_lists,
    is_for_rules_only,
)
from mindrec.errors import DataError, warn

# A column is changing once its churn reaches this. In a column of amounts, the churn is the sum
# over the updates of the share of cells that have changed.
MAX_CHURN = 0.1
# Labels are edited now and then, and may all be rewritten once. So there an update adds half of
# `MAX_CHURN` if more than this share has changed, and otherwise nothing.
MAX_EDITED_SHARE = 0.05
MIN_MOVE = 0.25  # in standard deviations; a number that moves less says the same of its item
_AMOUNT = r"(?i)^(-?\d+(\.\d+)?|true|false)$"
_DECIMALS = re.compile(r"-?\d+\.\d+(e-?\d+)?(\|-?[\d.]+(e-?\d+)?)+")


def is_changing(features: Features, name: str) -> bool:
    """Tells whether updates have found that a column keeps changing, as stock does."""
    return features.churn.get(name, 0.0) >= MAX_CHURN


def followed_columns(features: Features, attributes: Attributes) -> dict[str, str]:
    """Returns the attribute that each feature follows, for the features that follow one."""
    stored = {name.casefold(): name for name in attributes.columns}
    names = (name for name in features.columns if not is_changing(features, name))
    followed = {name: stored.get(name.casefold()) for name in names}
    return {name: source for name, source in followed.items() if source is not None}


def described(features: Features, attributes: Attributes, rows: np.ndarray) -> Features:
    """Returns some rows of the attributes, in the columns and the encoding of `features`."""
    empty = features.take(np.full(len(rows), -1))
    cells = _read(features, attributes, rows, followed_columns(features, attributes).items())
    return replace(empty, columns=empty.columns | cells)


def following(
    known: Features, given: Features, attributes: Attributes, rows: np.ndarray
) -> Features:
    """Brings features up to date with the catalogue, with its new columns too.

    Args:
        known: What the network has read so far. A changing column keeps these cells.
        given: The same rows with any new frame of features, which may also hold vectors.
        attributes: The catalogue.
        rows: Each item's row in it, or -1.
    """
    taken = {name.casefold() for name in [*given.columns, *given.churn]}
    new = [name for name in attributes.columns if name.casefold() not in taken]
    sources = [*followed_columns(given, attributes).items()]
    sources += [(name, name) for name in new if not is_for_rules_only(name)]
    columns = dict(given.columns)
    for name, cells in _read(given, attributes, rows, sources).items():
        if name in columns:
            columns[name] = pc.coalesce(cells, columns[name].cast(cells.type))
        elif cells.null_count < len(cells):
            columns[name] = cells

    churn = dict(known.churn)
    for name in known.columns:
        if added := _churn(known, name, columns[name]):
            churn[name] = churn.get(name, 0.0) + added
    judged = replace(given, churn=churn)
    columns = {
        name: known.columns[name] if is_changing(judged, name) else column
        for name, column in columns.items()
        if name in known.columns or not is_changing(judged, name)
    }
    if TEXT_VECTORS in columns:
        is_same = pc.equal(replace(judged, columns=columns).texts(), known.texts())
        columns[TEXT_VECTORS] = pc.if_else(is_same, columns[TEXT_VECTORS], None)
    return replace(judged, columns=columns)


def afresh(features: Features, words: bool) -> Features:
    """Returns the features for a training from scratch, which leaves the changing columns out."""
    churn = {name: each for name, each in features.churn.items() if is_changing(features, name)}
    columns = {name: column for name, column in features.columns.items() if name not in churn}
    return replace(features, columns=columns, tokens=[], scales={}, words=words, churn=churn)


def _read(
    features: Features, attributes: Attributes, rows: np.ndarray, sources: Iterable[tuple[str, str]]
) -> dict[str, pa.Array]:
    """Converts some rows of attributes to features. `sources` pairs the names of the two."""
    columns = {}
    for name, source in sources:
        values = attributes.values(source, rows)
        kind = features.columns[name].type if name in features.columns else None
        if kind == CATEGORIES and pa.types.is_temporal(values.type):
            continue  # the network knows each day by its spelling, which the rules have not kept
        if kind == VECTOR or (kind is None and _is_written_vector(values)):
            with suppress(pa.ArrowException):
                values = as_lists(values).cast(VECTOR)
        try:
            column = as_feature(name, values, kind)
            if column.type == VECTOR:  # refuses vectors of another length
                alone = Features(len(column), {name: column}, scales=_scale_of(features, name))
                _ = alone.fitted().encoded
            columns[name] = column
        except DataError as error:
            warn(f"the network goes without the catalogue's {name!r}, because {error}")
    return columns


def _scale_of(features: Features, name: str) -> dict[str, tuple[list[float], list[float]]]:
    return {each: scale for each, scale in features.scales.items() if each == name}


def _is_written_vector(values: pa.Array) -> bool:
    """Tells whether a column holds lists of decimals, which the catalogue keeps as text."""
    first = values.drop_null()[:1].to_pylist()
    return any(isinstance(cell, str) and _DECIMALS.fullmatch(cell) for cell in first)


def _churn(known: Features, name: str, new: pa.Array) -> float:
    """Returns what a column's new cells add to its churn. Filling an empty cell is no change."""
    old = known.columns[name]
    if old.type not in (NUMBER, CATEGORIES) or is_changing(known, name):
        return 0.0
    if old.type == NUMBER:
        _, (spread,) = known.scales.get(name, (None, [0.0]))
        is_changed = pc.greater(pc.abs(pc.subtract(new, old)), MIN_MOVE * spread)
        return pc.mean(is_changed).as_py() or 0.0
    is_changed = pc.not_equal(pc.binary_join(new, "|"), pc.binary_join(old, "|"))
    share = pc.mean(is_changed).as_py() or 0.0
    if share and pc.all(pc.match_substring_regex(old.flatten(), _AMOUNT)).as_py():
        return share
    return MAX_CHURN / 2 * (share > MAX_EDITED_SHARE)
