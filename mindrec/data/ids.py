"""Raw ids, and their dense integer codes."""

import copy
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import cached_property
from itertools import chain, compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.flattening import Arrays, flattened
from mindrec.data.stored_ids import StoredIds
from mindrec.data.visitors import are_tokens, is_token, token_of
from mindrec.errors import DataError, MindrecError

# A plain whole number. One with leading zeros or a plus sign stays text, so 007 is not 7.
_WHOLE = r"^(0|-?[1-9][0-9]{0,18})(\.0+)?$"
_WHOLE_PATTERN = re.compile(_WHOLE)
# Up to this many ids are looked up one by one, which is quicker than building an index of them.
FEW_IDS = 24
FEW_TEXTS = 96  # the same for texts, whose index takes longer to build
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


def is_missing(value: Any) -> bool:
    """Tells whether a single value stands for no id."""
    return pd.isna(value) is True or value == ""


def visitor_token(visitor: object) -> str:
    """Returns the id under which a model holds a visitor. 17, "17" and "17.0" are one visitor."""
    number = _as_integer(visitor)
    return token_of(canonical_text(visitor) if number is None else str(number))


@as_data_errors("the ids")
def clean_ids(column: pd.Series) -> pd.Series:
    """Converts ids to integers or text, the two types that a saved model returns unchanged."""
    if column.dtype == np.int64:
        return column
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
    if kind == "mixed-integer" and _are_numbers_or_tokens(column):
        return column  # users' whole numbers, among visitors' tokens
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
    before, so that adding an id rebuilds only the hash table of a small part. The first part of one
    that was loaded is `StoredIds`, which needs none.

    Attributes:
        holds_numbers: Whether whole numbers are held as integers, whatever text has joined them.
        is_integer: Whether all ids are integers, but for any tokens of visitors.
        is_draft: Whether it stems from `as_draft`.
    """

    is_draft = False

    @as_data_errors("the ids")
    def __init__(self, ids: Iterable[Any] = ()) -> None:
        index = pd.Index(ids)
        if index.dtype == object:
            index = pd.Index(narrowed(index.to_numpy()), copy=False)
        is_typed = index.dtype.kind == "i"
        # Look-ups in Arrow-backed text would convert the whole index on every call.
        index = index if is_typed else index.astype(object)
        self._parts: list[Any] = [index]
        self.is_integer = is_typed or (len(index) > 0 and _are_numbers_or_tokens(index))
        self.holds_numbers = self.is_integer or index.inferred_type == "mixed-integer"

    @classmethod
    def of_texts(cls, texts: pa.Array) -> "Vocabulary":
        """Reverses `to_arrow`, for a vocabulary that `holds_numbers` among other ids."""
        ids = texts.to_numpy(zero_copy_only=False)
        is_whole = pc.match_substring_regex(texts, _WHOLE).to_numpy(zero_copy_only=False)
        ids[is_whole] = [_key(text) for text in ids[is_whole]]
        return cls(ids)

    def to_stored(self, name: str) -> Arrays:
        """Returns the arrays in which `from_stored` can look ids up, or none if there are none."""
        stored = StoredIds.of(self.ids) if len(self) else None
        if stored is None:
            return {}
        flags = np.array([self.is_integer, self.holds_numbers, self.has_visitors])
        return flattened(stored, name) | {name: flags}

    @classmethod
    def from_stored(cls, name: str, arrays: Arrays) -> "Vocabulary":
        """Reverses `to_stored`, without reading the ids."""
        vocabulary = cls()
        columns = (arrays[f"{name}.{each.name}"] for each in fields(StoredIds))
        vocabulary._parts = [StoredIds(*columns)]
        flags = arrays[name].tolist()
        vocabulary.is_integer, vocabulary.holds_numbers, vocabulary.has_visitors = flags
        return vocabulary

    def to_arrow(self) -> pa.Array:
        """Returns the ids as integers, or else all as text."""
        if self.ids.dtype.kind == "i":
            return pa.array(self.ids, pa.int64())
        return pa.array(list(map(str, self.ids)) if self.holds_numbers else self.ids, pa.string())

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @cached_property
    def ids(self) -> pd.Index:
        """All ids, by code. After `extended` this copies them; `ids_of` does not."""
        return _joined(self._parts)

    def ids_of(self, codes: np.ndarray) -> np.ndarray:
        """Returns the id of each code. Code -1 gives an arbitrary one."""
        first, *others = self._parts
        if isinstance(first, StoredIds):
            ids = first.take(np.clip(codes, 0, len(first) - 1))
        else:
            ids = first.to_numpy().take(codes, mode="clip" if others else "raise")
        start = len(first)
        for part in (each.to_numpy() for each in others):
            is_later = codes >= start
            ids = ids.astype(np.result_type(ids, part), copy=False)
            ids[is_later] = part.take(codes[is_later] - start, mode="clip")
            start += len(part)
        return narrowed(ids) if self.is_integer and ids.dtype == object else ids

    def spelling(self, value: object) -> str:
        """Returns the one way to write an id as text."""
        return str(_key(value)) if self.holds_numbers else canonical_text(value)

    @cached_property
    def has_visitors(self) -> bool:
        return any(are_tokens(part).any() for part in self._parts)

    def are_visitors(self, codes: np.ndarray) -> np.ndarray:
        """Returns which codes are those of visitors."""
        first = self._parts[0]
        if not self.has_visitors:
            return np.zeros(len(codes), bool)
        if not isinstance(first, StoredIds):
            return are_tokens(self.ids_of(codes))
        is_later = codes >= len(first)
        is_visitor = first.are_tokens(np.where(is_later, 0, codes))
        if is_later.any():
            is_visitor[is_later] = are_tokens(self.ids_of(codes[is_later]))
        return is_visitor

    def accounts(self) -> np.ndarray:
        """Returns the codes that are not those of visitors."""
        return self._accounts

    @cached_property
    def _accounts(self) -> np.ndarray:
        return np.flatnonzero(~self.are_visitors(np.arange(len(self))))

    @as_data_errors("the ids")
    def codes(self, values: Any) -> np.ndarray:
        """Returns the code of each value, or -1."""
        if _are_few(values):
            return np.array([self._code(value) for value in values], np.int64)
        if getattr(values, "dtype", None) == np.int64 and self.holds_numbers:
            return self._find(values)
        if isinstance(values, pd.Series):
            positions, distinct = pd.factorize(values, use_na_sentinel=False)
            return self.codes(distinct.tolist())[positions]
        if self.holds_numbers:
            return self._codes_of_numbers(values)
        return self._codes_of_texts(values)

    @as_data_errors("the ids")
    def extended(self, column: pd.Series | np.ndarray) -> "Vocabulary":
        """Appends the new ids of a cleaned column. Existing codes stay as they are."""
        distinct = pd.unique(column)
        if not len(self) and not self.is_integer:
            return Vocabulary(distinct)
        new = distinct[self.codes(distinct) < 0].tolist()
        if not new:
            return self
        is_text = self.is_integer and not _are_numbers_or_tokens(map(_key, new))
        if is_text and all(map(is_token, chain(*self._parts))):
            # The first users decide the type of the ids, as they would without visitors.
            return Vocabulary([*self.ids, *dict.fromkeys(map(canonical_text, new))])
        keys = list(dict.fromkeys(map(_key if self.holds_numbers else canonical_text, new)))
        are_integers = all(type(key) is int for key in keys)
        return self._with_part(pd.Index(keys, dtype=np.int64 if are_integers else object))

    def as_draft(self) -> "Vocabulary":
        """Returns an equal one that is soon thrown away, and so never joins its parts."""
        draft: Vocabulary = copy.copy(self)
        draft.is_draft = True
        return draft

    def _with_part(self, part: pd.Index) -> "Vocabulary":
        vocabulary: Vocabulary = copy.copy(self)
        for cached in ("ids", "_accounts"):
            vars(vocabulary).pop(cached, None)
        vocabulary.is_integer = self.is_integer and (
            part.dtype != object or _are_numbers_or_tokens(part)
        )
        vocabulary.has_visitors = self.has_visitors or bool(are_tokens(part).any())
        parts = list(self._parts)
        while parts and not self.is_draft and _GROWTH * (len(part) + _SMALL_PART) > len(parts[-1]):
            part = _joined([parts.pop(), part])
        vocabulary._parts = [*parts, part]
        return vocabulary

    def _code(self, value: object) -> int:
        keys: Iterable[int | str]
        if self.holds_numbers:
            keys = [_key(value)]
        else:
            text = canonical_text(value)
            keys = [text, _other_spelling(text)]
        for key in keys:
            start = 0
            for part in self._parts:
                if key in part:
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
        is_text = np.array([number is None for number in numbers], bool)
        found[is_text] = -1
        if is_text.any():
            texts = [canonical_text(value) for value in compress(values, is_text)]
            found[is_text] = self._find(pd.Index(texts, dtype=object))
        return found

    def _codes_of_texts(self, values: Any) -> np.ndarray:
        texts = pd.Index([canonical_text(value) for value in values], dtype=object)
        found = self._find(texts)
        missing = np.flatnonzero(found < 0)
        if len(missing):
            others = [_other_spelling(text) for text in texts[missing]]
            found[missing] = self._find(pd.Index(others, dtype=object))
        return found

    def _find(self, keys: Any) -> np.ndarray:
        """Looks up keys that are all integers, or all text."""
        codes = np.full(len(keys), -1)
        start = 0
        for part in self._parts:
            # Looking for text among integers would convert them all.
            if part.dtype == object or keys.dtype != object:
                found = part.get_indexer(keys)
                codes = np.where(found >= 0, start + found, codes) if start else found
            start += len(part)
        return codes


def _are_few(ids: Any) -> bool:
    """Tells whether these are Python's own values, and so few that a loop finds them fastest."""
    if type(ids) is not list and not (isinstance(ids, np.ndarray) and ids.dtype == object):
        return False
    return len(ids) <= FEW_IDS or (len(ids) <= FEW_TEXTS and type(ids[0]) is str)


def narrowed(ids: np.ndarray) -> np.ndarray:
    """Returns an array of ids as 64-bit integers if they all are such, and otherwise as it is."""
    if pd.api.types.infer_dtype(ids.ravel(), skipna=False) == "integer":
        with suppress(OverflowError):
            return ids.astype(np.int64)
    return ids


def _joined(parts: list[Any]) -> pd.Index:
    if len(parts) == 1 and isinstance(parts[0], pd.Index):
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


def _are_numbers_or_tokens(ids: Iterable[Any]) -> bool:
    return all(type(each) is int or is_token(each) for each in ids)


def _key(value: object) -> int | str:
    """Returns an id as a vocabulary that `holds_numbers` has it."""
    number = _as_integer(value)
    return canonical_text(value) if number is None else number


def _as_integer(value: object) -> int | None:
    """Returns the 64-bit integer that a value stands for, if there is one."""
    if type(value) is not int:
        match = _WHOLE_PATTERN.fullmatch(canonical_text(value))
        if not match:
            return None
        value = int(match[1])
    return value if -(2**63) <= value < 2**63 else None
