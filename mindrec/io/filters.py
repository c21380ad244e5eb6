"""Choosing rows by a column's value, and by how often users and items occur."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.errors import ConfigError, DataError, listing
from mindrec.io.cells import (
    as_numbers,
    is_text,
    non_numbers,
    plain_decimals,
    tidy,
    to_mask,
    without_placeholders,
)
from mindrec.io.times import parse_times

_ORDERINGS = {">": np.greater, ">=": np.greater_equal, "<": np.less, "<=": np.less_equal}


class Condition(NamedTuple):
    """Text such as `Quantity>0`, `event=view,cart` or `Country!=France`. It is parsed, never evaluated."""

    column: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: object) -> "Condition":
        match = re.fullmatch(r"([^<>=!]+)(>=|<=|==|!=|=|>|<)([^<>=].*)", text) if isinstance(text, str) else None
        if not match:
            raise ConfigError(f"can't read the filter {text!r}: write a column, one of = != < <= > >=, and a value")
        return cls(match[1].strip(), match[2], match[3].strip())

    def __str__(self) -> str:
        return "".join(self)

    def holds(self, column: pa.ChunkedArray, day_first: bool | None) -> np.ndarray:
        """An empty cell is unequal to everything, and neither larger nor smaller."""
        column = tidy(column)
        if self.operator in _ORDERINGS:
            column = without_placeholders(column)
            result = to_mask(column.is_valid()).copy()
            if result.any():
                result[result] = self._compare(column.drop_null(), day_first)
            return result
        quoted = re.fullmatch(r"""(['"])(.*)\1""", self.value)
        values = pa.array([quoted[2]] if quoted else [value.strip() for value in self.value.split(",")])
        equal = to_mask(pc.is_in(_comparable(column), _comparable(values)))
        return ~equal if self.operator == "!=" else equal

    def _compare(self, column: pa.ChunkedArray, day_first: bool | None) -> np.ndarray:
        value = pa.chunked_array([[self.value.strip("'\"")]])
        if (bound := as_numbers(value)) is None:
            cells, limit = parse_times(column, day_first), parse_times(value, day_first)[0]
            if cells.dtype.kind == "M":
                return _ORDERINGS[self.operator](cells, limit).to_numpy()
        elif not pa.types.is_temporal(column.type):
            if (numbers := as_numbers(plain_decimals(column) if is_text(column) else column)) is None:
                raise DataError(f"can't apply {self}: {listing(non_numbers(column), 3)} is not a plain number")
            return _ORDERINGS[self.operator](numbers.to_numpy(), bound[0].as_py())
        raise DataError(f"can't apply {self}: the column's cells and the value must both be numbers, or both dates")


def _comparable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text in which case doesn't matter, and 5 equals 5.0."""
    return pc.replace_substring_regex(pc.utf8_lower(column.cast(pa.string())), r"^(-?\d+)\.0+$", r"\1")


def too_rare(events: pd.DataFrame, min_user_events: int, min_item_events: int) -> Iterator[tuple[str, np.ndarray]]:
    """Reasons and the rows that they remove, repeated until both minimums hold."""
    wanted = {"user": min_user_events, "item": min_item_events}
    codes = {side: pd.factorize(events[f"{side}_id"])[0] for side, least in wanted.items() if least > 1}
    kept, settled = np.ones(len(events), bool), not codes
    while not settled:
        settled = True
        for side, code in codes.items():
            rare = kept & (np.bincount(code, weights=kept) < wanted[side])[code]
            if rare.any():
                kept, settled = kept & ~rare, False
                yield f"{side} with fewer than {wanted[side]} events", rare
