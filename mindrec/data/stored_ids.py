"""Ids in plain arrays, which are searched where they lie in a file, without a hash table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xxhash

from mindrec.data.visitors import are_tokens

_NUMBER, _TEXT, _TOKEN = range(3)


@dataclass(frozen=True, eq=False)
class StoredIds:
    """Distinct ids, with those methods of a pandas `Index` that a `Vocabulary` needs.

    Attributes:
        keys: For each code, the id if that is an integer, and otherwise a hash of it.
        order: The codes in the order of their keys.
        kinds: Whether each id is an integer, a visitor's token or other text. Empty if all are
            integers, as the next two are then.
        letters: The texts in UTF-8, one after another.
        offsets: Where each id's letters start, and then where the last one's end.
    """

    keys: np.ndarray
    order: np.ndarray
    kinds: np.ndarray
    letters: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, ids: pd.Index) -> "StoredIds | None":
        """Returns None in the unlikely case that two of the ids have the same key."""
        values = ids.to_numpy()
        kinds = letters = np.zeros(0, np.uint8)
        offsets = np.zeros(0, np.int64)
        if values.dtype == object:
            is_text = np.array([isinstance(each, str) for each in values], bool)
            kinds = np.select([are_tokens(values), is_text], [_TOKEN, _TEXT]).astype(np.uint8)
            texts = pa.array(np.where(is_text, values, ""), pa.large_string())
            offsets = np.frombuffer(texts.buffers()[1], np.int64, len(values) + 1)
            letters = np.frombuffer(texts.buffers()[2], np.uint8, offsets[-1])
        keys = _keys_of(values)
        order = np.argsort(keys)
        is_distinct = np.diff(keys[order]).all()
        return cls(keys, order, kinds, letters, offsets) if is_distinct else None

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_numpy().tolist())

    def __contains__(self, wanted: int | str) -> bool:
        return self.get_loc(wanted) >= 0

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object if len(self.kinds) else np.int64)

    def get_loc(self, wanted: int | str) -> int:
        """Returns one id's code, or -1."""
        place = int(self.keys.searchsorted(_key_of(wanted), sorter=self.order))
        code = int(self.order[min(place, len(self) - 1)])
        return code if self._id_of(code) == wanted else -1

    def get_indexer(self, wanted: Any) -> np.ndarray:
        """Returns each id's code, or -1."""
        wanted = np.asarray(wanted)
        places = self.keys.searchsorted(_keys_of(wanted), sorter=self.order)
        codes = self.order.take(places, mode="clip")
        return np.where(self.take(codes) == wanted, codes, -1)

    def take(self, codes: np.ndarray) -> np.ndarray:
        """Returns the id of each code."""
        if not len(self.kinds):
            return self.keys[codes]
        buffers = pa.py_buffer(self.offsets), pa.py_buffer(self.letters)
        texts = pa.LargeStringArray.from_buffers(len(self), *buffers)
        ids = texts.take(codes.ravel()).to_numpy(zero_copy_only=False).reshape(codes.shape)
        is_number = self.kinds[codes] == _NUMBER
        ids[is_number] = self.keys[codes[is_number]]
        return ids

    def to_numpy(self) -> np.ndarray:
        """Returns all ids."""
        return self.take(np.arange(len(self)))

    def are_tokens(self, codes: np.ndarray) -> np.ndarray:
        """Returns which of these codes are those of visitors."""
        return self.kinds[codes] == _TOKEN if len(self.kinds) else np.zeros(len(codes), bool)

    def _id_of(self, code: int) -> int | str:
        if not len(self.kinds) or self.kinds[code] == _NUMBER:
            return int(self.keys[code])
        return self.letters[self.offsets[code] : self.offsets[code + 1]].tobytes().decode()


def _key_of(value: int | str) -> int:
    if isinstance(value, str):
        return xxhash.xxh3_64_intdigest(value.encode(errors="surrogatepass")) - 2**63
    return value


def _keys_of(ids: np.ndarray) -> np.ndarray:
    if ids.dtype == object:
        return np.fromiter(map(_key_of, ids), np.int64, len(ids))
    return ids.astype(np.int64, copy=False)
