"""Choosing rows by a column's value, and by how often users and items occur."""

import re
from collections import Counter
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.column_types import MAX_EXACT_FLOAT, TEXT, TIME, is_blank, read_as, type_of
from mindrec.data.dates import read_dates
from mindrec.data.ids import as_data_errors
from mindrec.errors import ConfigError, DataError
from mindrec.io.catalogues import PATH_SEPARATOR
from mindrec.io.cells import (
    NO_VALUE,
    as_numbers,
    blanked,
    is_text,
    matching,
    non_numbers,
    plain_decimals,
    tidy,
    to_mask,
)
from mindrec.io.columns import plain
from mindrec.io.equality import (
    Keys,
    distinct_cells,
    equal_cells,
    equal_values,
    inferred_keys,
    nearest_cell,
    typed_keys,
)
from mindrec.io.times import parse_times

_CONDITION = re.compile(r"([^<>=!~]+)(>=|<=|==|!=|!~|=|>|<|~)([^<>=].*)")
_CONTAINS = ("~", "!~")
_QUOTED = re.compile(r"""(['"])(.*)\1""")
_NUMBER = r"^\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*$"
_ORDERINGS = {">": np.greater, ">=": np.greater_equal, "<": np.less, "<=": np.less_equal}
MAX_UNMATCHED = 3  # values that are named for one condition


class Unmatched(NamedTuple):
    """A value in a rule that no item has, with the nearest one that some item has, if any is."""

    rule: str
    value: str
    nearest: str | None

    def __str__(self) -> str:
        advice = "" if self.nearest is None else f": the nearest is {self.nearest!r:.60}"
        return f"no item has the value {self.value!r:.60} of the rule {self.rule:.80}{advice}"


class Condition(NamedTuple):
    """A filter such as `Quantity>0`, `event=view,cart`, `Country!=France` or `title~linen`.

    Its text is parsed, and never evaluated as code.
    """

    column: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: object) -> "Condition":
        """Split a filter's text into its column, operator and value."""
        match = _CONDITION.fullmatch(text) if isinstance(text, str) else None
        if not match:
            raise ConfigError(
                f"can't read the filter {text!r}: write a column, one of = != < <= > >= "
                "~ !~, and a value"
            )
        condition = cls(match[1].strip(), match[2], match[3].strip())
        if condition.operator in _CONTAINS and "" in condition._values.to_pylist():
            raise ConfigError(f"can't read the filter {text!r}: every text contains an empty one")
        return condition

    def __str__(self) -> str:
        return "".join(self)

    @as_data_errors("a filter's column")
    def holds(self, column: pa.ChunkedArray, day_first: bool | None) -> np.ndarray:
        """Return a mask of the cells that meet the condition.

        An empty cell is unequal to everything, and neither larger nor smaller.
        """
        column = tidy(column)
        if self.operator in _CONTAINS:
            contains = np.logical_or.reduce(self._containing(column))
            return ~contains if self.operator == "!~" else contains
        if self.operator in _ORDERINGS:
            column = blanked(column, NO_VALUE)
            result = to_mask(column.is_valid()).copy()
            if result.any():
                result[result] = self._compare(column.drop_null(), day_first)
            return result
        cells, places = distinct_cells(column)
        readings = typed_keys(cells, self._values)
        if type_of(column.type) == TEXT and not _QUOTED.fullmatch(self.value):
            readings += inferred_keys(cells, self._values, day_first)
        equal = to_mask(pa.array(equal_cells(readings)).take(places))
        return ~equal if self.operator == "!=" else equal

    @as_data_errors("a condition's attribute")
    def holds_for_items(self, values: pa.Array) -> np.ndarray:
        """Like `holds`, for an attribute of the items, whose cells may have several values.

        "Kitchen > Pans|Sale" equals the whole text, each of its parts, and each level of a path.
        In a comparison, a cell such as "call us" among numbers or dates counts as empty.
        """
        column = pa.chunked_array([values])
        if self.operator in _CONTAINS:
            return self.holds(column, None)
        if self.operator in _ORDERINGS:
            return self._orders_text(column) if is_text(column) else self.holds(column, None)
        cells, places = distinct_cells(tidy(column))
        parts, owners = _parts(cells)
        is_equal = np.zeros(len(cells), bool)
        is_equal[owners[equal_cells(self._item_keys(parts))]] = True
        equal = to_mask(pa.array(is_equal).take(places))
        return ~equal if self.operator == "!=" else equal

    @property
    def lists_values(self) -> bool:
        """Whether the operator is =, !=, ~ or !~."""
        return self.operator not in _ORDERINGS

    @as_data_errors("a condition's attribute")
    def unmatched(self, values: pa.Array) -> list[Unmatched]:
        """Return the first few of the listed values that no cell of an attribute has."""
        if self.operator in _CONTAINS:
            found = zip(self._values.to_pylist(), self._containing(values), strict=True)
            absent = [Unmatched(str(self), text, None) for text, mask in found if not mask.any()]
            return absent[:MAX_UNMATCHED]
        parts, _ = _parts(distinct_cells(tidy(pa.chunked_array([values])))[0])
        is_missing = ~equal_values(self._item_keys(parts))
        kind = type_of(parts.type) or TEXT
        if self.operator == "!=" and kind != TEXT:
            # stock!=0 is right while nothing is sold out. Only a value of another type is a slip.
            is_missing &= to_mask(read_as(self._values, kind).is_null())
        missing = self._values.filter(is_missing).unique()[:MAX_UNMATCHED].to_pylist()
        return [Unmatched(str(self), value, nearest_cell(parts, value)) for value in missing]

    @property
    def _values(self) -> pa.Array:
        """The values that the condition lists. One in quotes may hold commas."""
        quoted = _QUOTED.fullmatch(self.value)
        return pa.array([quoted[2]] if quoted else list(map(str.strip, self.value.split(","))))

    def _containing(self, column: pa.Array | pa.ChunkedArray) -> list[np.ndarray]:
        """Return for each listed value which cells contain it, in any letter case."""
        texts = column.cast(pa.string())
        values = self._values.to_pylist()
        return [to_mask(pc.match_substring(texts, each, ignore_case=True)) for each in values]

    def _item_keys(self, parts: pa.Array) -> list[Keys]:
        values = self._values
        if plain(self.column) == "availability" and is_text(parts):
            # Product feeds write both "in stock" and "in_stock".
            parts, values = (pc.replace_substring(each, "_", " ") for each in (parts, values))
        readings = typed_keys(parts, values)
        if is_text(parts) and matching(values, "/"):
            # The reader has rewritten a path such as Home/Kitchen.
            readings += typed_keys(parts, pc.replace_substring(values, "/", PATH_SEPARATOR))
        return readings

    def _orders_text(self, column: pa.ChunkedArray) -> np.ndarray:
        """Compare an attribute of text by those of its cells that are numbers, or else dates."""
        is_numeric = re.match(_NUMBER, self.value)
        if not is_numeric:
            self._time(None)
        is_usable = pc.match_substring_regex(column, _NUMBER if is_numeric else r"\d")
        try:
            return self.holds(
                pc.if_else(is_usable, column, None) if pc.any(is_usable).as_py() else column, None
            )
        except DataError:
            # The reader's own message would advise its options, which a question does not have.
            wanted = "a plain number" if is_numeric else "a date such as 2024-03-01"
            raise DataError(
                f"can't apply {self}: {self.column} holds text, and {non_numbers(column)} is not "
                f"{wanted}"
            ) from None

    def _time(self, day_first: bool | None) -> pd.Timestamp:
        """Return the value as a time."""
        dates = read_dates(pa.array([self.value.strip("'\"")]), day_first)
        if np.isnat(dates.times[0]):
            fault = dates.doubt or f"{self.value!r:.60} is neither a number nor a date"
            raise DataError(f"can't apply {self}: {fault}. Write a date such as 2024-03-01")
        return pd.Timestamp(dates.times[0])

    def _compare(self, column: pa.ChunkedArray, day_first: bool | None) -> np.ndarray:
        value = pa.array([self.value.strip("'\"")])
        bound = as_numbers(pa.chunked_array([value]))
        is_temporal = pa.types.is_temporal(column.type)
        # Beside dates, a number such as 20240301 is a date too.
        if bound is None or (is_temporal and not is_blank(read_as(value, TIME))):
            limit = self._time(day_first)
            cells = parse_times(column, day_first)
            if cells.dtype.kind == "M":
                return _ORDERINGS[self.operator](cells, limit).to_numpy()
        elif not is_temporal:
            return self._compare_numbers(plain_decimals(column), bound[0].as_py())
        raise DataError(
            f"can't apply {self}: the column's cells and the value must both be numbers, "
            "or both dates"
        )

    def _compare_numbers(self, column: pa.ChunkedArray, bound: float) -> np.ndarray:
        if (numbers := as_numbers(column)) is None:
            raise DataError(f"can't apply {self}: {non_numbers(column)} is not a plain number")
        compare = _ORDERINGS[self.operator]
        result = compare(numbers.to_numpy(), bound)
        if is_text(column) and abs(bound) >= MAX_EXACT_FLOAT:
            # One fraction has made floats of all cells, and those close to the bound equal to it.
            is_close = numbers.to_numpy() == bound
            exact = np.array(list(map(Decimal, column.filter(is_close).to_pylist())), object)
            result[is_close] = compare(exact, bound)
        return result


def _parts(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the cells with their tags and the levels of their paths, and each one's cell."""
    parts = [cells]
    owners = [np.arange(len(cells))]
    for separator in (r"\|", rf"\||{PATH_SEPARATOR}"):
        if is_text(cells) and matching(cells, separator):
            lists = pc.split_pattern_regex(cells, separator)
            parts.append(tidy(lists.flatten()))
            owners.append(pc.list_parent_indices(lists).to_numpy())
    return pa.concat_arrays(parts), np.concatenate(owners)


def k_core(events: pd.DataFrame, minimums: dict[str, int], left_out: Counter[str]) -> np.ndarray:
    """Return a mask of the rows that remain once rare users and items are dropped, repeatedly.

    `minimums` gives the fewest events for "user" and "item". Dropped rows are added to `left_out`.
    """
    codes = {side: pd.factorize(events[f"{side}_id"])[0] for side in minimums if minimums[side] > 1}
    kept = np.ones(len(events), bool)
    while True:
        count_before = kept.sum()
        for side, code in codes.items():
            rare = kept & (np.bincount(code, weights=kept) < minimums[side])[code]
            left_out[f"{side} with fewer than {minimums[side]} events"] += int(rare.sum())
            kept &= ~rare
        if kept.sum() == count_before:
            return kept
