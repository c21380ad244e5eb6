"""Raw ids, and their dense integer codes."""

import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.errors import DataError, MindrecError, quote_values, warn

# A plain whole number. One with leading zeros or a plus sign stays text, so 007 is not 7.
_WHOLE = r"^(0|-?[1-9][0-9]{0,18})(\.0+)?$"
_WHOLE_PATTERN = re.compile(_WHOLE)
# Up to this many ids are looked up one by one, which is quicker than building an index of them.
FEW_IDS = 24
# A vocabulary's newest part is joined to the one before unless that is this many times larger.
_GROWTH = 8
_SMALL_PART = 256


@contextmanager
def as_data_errors(what: str) -> Iterator[None]:
    """Turns any exception of the block into a `DataError` that says `what` was being read.

    A cell can be any object, so there is no short list of what Arrow, pandas or NumPy may raise.
    """
    try:
        yield
    except (MindrecError, Warning):
        raise
    except Exception as error:
        raise DataError(
            f"can't read {what} ({type(error).__name__}: {str(error)[:200]})"
        ) from error


def parse_ids(text: pa.Array) -> pa.Array:
    """Reads text as integers if all of it is whole numbers. Either way, 17850.0 becomes 17850."""
    if pc.any(pc.match_substring(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, _WHOLE, r"\1")
    if pc.all(pc.match_substring_regex(text, _WHOLE)).as_py():
        with suppress(pa.ArrowInvalid):  # past 64 bits
            return text.cast(pa.int64())
    return text


def canonical_text(value: object) -> str:
    """Writes an id as text, so that 196, 196.0, "196" and b"196" are one id."""
    if type(value) is str:
        return value
    if isinstance(value, bytes):
        return _bytes_as_text(value)
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    try:
        return str(value)
    except (ValueError, RecursionError) as error:  # thousands of digits, or of levels
        raise DataError(
            f"a value of type {type(value).__name__} is too large to be an id"
        ) from error


@as_data_errors("the ids")
def clean_ids(column: pd.Series) -> pd.Series:
    """Converts ids to integers or text, the two types that a saved model returns unchanged."""
    if column.isna().any():
        raise DataError(
            f"{column.name} is missing in {column.isna().sum():,} rows: "
            "drop them, or let read_interactions do it"
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(column.cat.categories.dtype)
    kind = pd.api.types.infer_dtype(column)
    if column.empty:
        return column
    if kind == "string":
        pa.array(column)  # refuses a lone surrogate, which no model could save
        return column
    if kind in ("floating", "mixed-integer-float"):
        # The largest whole number that float16, float32 or float64 is sure to hold exactly.
        exact = {2: 2**11, 4: 2**24}.get(getattr(column.dtype, "itemsize", 8), 2**53)
        if (column.abs() > exact).any():
            raise DataError(
                f"{column.name} holds floats too large to be exact: "
                "read the ids as integers or text"
            )
        kind = "integer" if (column % 1 == 0).all() else kind
    if kind == "integer" and int(column.min()) >= -(2**63) and int(column.max()) < 2**63:
        return column.astype(np.int64)
    if not all(map(pd.api.types.is_hashable, column)):
        raise DataError(
            f"{column.name} holds lists: pass one id a row, or let read_interactions unpack them"
        )
    return clean_ids(
        pd.Series([canonical_text(value) for value in column], column.index, name=column.name)
    )


@as_data_errors("the ids")
def as_id_list(values: Any, name: str) -> list[Any]:
    """Checks that the option `name` is a flat collection of ids, and returns it as a list."""
    if isinstance(values, str | bytes | dict | pd.DataFrame) or not isinstance(values, Iterable):
        raise DataError(f"{name} must be a list of ids, not {type(values).__name__}")
    ids = values.tolist() if hasattr(values, "tolist") else list(values)
    try:
        hash(tuple(ids))
    except TypeError:
        raise DataError(f"{name} must be a flat list of ids") from None
    return ids


class Vocabulary:
    """Distinct ids, each with a code: its position in the order of first appearance.

    It never changes in place. The ids are stored in a few parts, each much smaller than the one
    before, so that adding an id rebuilds only the hash table of a small part.
    """

    @as_data_errors("the ids")
    def __init__(self, ids: Iterable[Any] = ()) -> None:
        index = pd.Index(ids)
        self.is_integer = index.dtype.kind == "i"
        # Look-ups in Arrow-backed text would convert the whole index on every call.
        self._parts = [index if self.is_integer else index.astype(object)]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @cached_property
    def ids(self) -> pd.Index:
        """All ids, by code. After `extended` this copies them; `ids_of` does not."""
        return _joined(self._parts)

    def ids_of(self, codes: np.ndarray) -> np.ndarray:
        """Returns the id of each code. Code -1 gives an arbitrary one."""
        first, *others = (part.to_numpy() for part in self._parts)
        if not others:
            return first[codes]
        ids = first.take(codes, mode="clip")
        start = len(first)
        for part in others:
            is_later = codes >= start
            ids[is_later] = part.take(codes[is_later] - start, mode="clip")
            start += len(part)
        return ids

    def spelling(self, value: object) -> str | None:
        """Returns the one way to write an id as text, or None if it can't be an id of this type."""
        if not self.is_integer:
            return canonical_text(value)
        number = _as_integer(value)
        return None if number is None else str(number)

    @as_data_errors("the ids")
    def codes(self, values: Any) -> np.ndarray:
        """Returns the code of each value, or -1."""
        if type(values) is list and len(values) <= FEW_IDS:
            return np.array([self._code(value) for value in values], np.int64)
        if getattr(values, "dtype", None) == np.int64 and self.is_integer:
            return self._find(values)
        if isinstance(values, pd.Series):
            positions, distinct = pd.factorize(values, use_na_sentinel=False)
            return self.codes(distinct.tolist())[positions]
        if self.is_integer:
            return self._codes_of_numbers(values)
        return self._codes_of_texts(values)

    @as_data_errors("the ids")
    def extended(self, column: pd.Series) -> "Vocabulary":
        """Appends the new ids of a cleaned column. Existing codes stay as they are."""
        distinct = column.unique()
        if not len(self) and not self.is_integer:
            return Vocabulary(distinct)
        new = distinct[self.codes(distinct) < 0].tolist()
        if not new:
            return self
        if not self.is_integer:
            return self._with_part(pd.Index(list(map(canonical_text, new)), dtype=object))
        numbers = [_as_integer(value) for value in new]
        if None not in numbers:
            return self._with_part(pd.Index(list(dict.fromkeys(numbers)), dtype=np.int64))
        texts = quote_values((value for value in new if _as_integer(value) is None), 3)
        warn(f"every {column.name} is now text, because of {texts}")
        return Vocabulary([canonical_text(value) for value in [*self.ids, *new]])

    def _with_part(self, part: pd.Index) -> "Vocabulary":
        parts = list(self._parts)
        while parts and _GROWTH * (len(part) + _SMALL_PART) > len(parts[-1]):
            part = _joined([parts.pop(), part])
        vocabulary = Vocabulary(part)
        vocabulary._parts = [*parts, part]
        return vocabulary

    def _code(self, value: object) -> int:
        keys: Iterable[int | str | None]
        if self.is_integer:
            keys = [_as_integer(value)]
        else:
            text = canonical_text(value)
            keys = [text, _other_spelling(text)]
        for key in keys:
            start = 0
            for part in self._parts:
                if key is not None and key in part:
                    return start + part.get_loc(key)
                start += len(part)
        return -1

    def _codes_of_numbers(self, values: Any) -> np.ndarray:
        if set(map(type, values)) == {int}:
            plain = np.array(values)
            if plain.dtype == np.int64:
                return self._find(plain)
        numbers = [_as_integer(value) for value in values]
        found = self._find(np.array([number or 0 for number in numbers], np.int64))
        return np.where([number is None for number in numbers], -1, found)

    def _codes_of_texts(self, values: Any) -> np.ndarray:
        texts = pd.Index([canonical_text(value) for value in values], dtype=object)
        found = self._find(texts)
        missing = np.flatnonzero(found < 0)
        if len(missing):
            others = [_other_spelling(text) for text in texts[missing]]
            found[missing] = self._find(pd.Index(others, dtype=object))
        return found

    def _find(self, keys: Any) -> np.ndarray:
        """Looks up keys that already have this vocabulary's type."""
        first, *others = self._parts
        codes = first.get_indexer(keys)
        start = len(first)
        for part in others:
            found = part.get_indexer(keys)
            codes = np.where(found >= 0, start + found, codes)
            start += len(part)
        return codes


def _joined(parts: list[pd.Index]) -> pd.Index:
    if len(parts) == 1:
        return parts[0]
    ids = np.concatenate([part.to_numpy() for part in parts])
    return pd.Index(ids, dtype=ids.dtype)


def _bytes_as_text(value: bytes) -> str:
    """Decodes a binary id if it is printable text. Others are written as a UUID, or in hex."""
    with suppress(UnicodeDecodeError):
        text = value.decode()
        if text.isprintable():
            return text
    return str(uuid.UUID(bytes=value)) if len(value) == 16 else f"0x{value.hex()}"


def _other_spelling(text: str) -> str:
    """Gives 1 for 1.0 and the reverse. An export writes 1.0 whenever its column has gaps."""
    match = _WHOLE_PATTERN.fullmatch(text)
    if not match:
        return text
    return match[1] if match[2] else f"{text}.0"


def _as_integer(value: object) -> int | None:
    """Returns the 64-bit integer that a value stands for, if there is one."""
    if type(value) is not int:
        match = _WHOLE_PATTERN.fullmatch(canonical_text(value))
        if not match:
            return None
        value = int(match[1])
    return value if -(2**63) <= value < 2**63 else None
