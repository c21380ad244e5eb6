"""Named columns of numbers, whose weighted sum is a score."""

from itertools import compress
from typing import NamedTuple

import numpy as np


class Columns(NamedTuple):
    """Some features' values for some items or pairs. `values` is `[names, items or pairs]`."""

    names: list[str]
    values: np.ndarray

    @classmethod
    def of(cls, named: dict[str, np.ndarray]) -> "Columns":
        return cls(list(named), np.array(list(named.values()), np.float32))

    @classmethod
    def stack(cls, parts: list["Columns"], length: int) -> "Columns":
        """Return all columns of the parts, each of which has `length` items or pairs."""
        names = [name for part in parts for name in part.names]
        nothing = np.zeros((0, length), np.float32)
        return cls(names, np.concatenate([nothing, *(part.values for part in parts)]))

    def only(self, is_kept: np.ndarray) -> "Columns":
        """Return the columns where a mask over the names is true."""
        return Columns(list(compress(self.names, is_kept)), self.values[is_kept])

    def keep(self, is_kept: np.ndarray) -> "Columns":
        """Return the items or pairs where a mask is true."""
        return Columns(self.names, self.values.compress(is_kept, axis=1))

    def weighted(self, weights: dict[str, float]) -> np.ndarray:
        """Return the weighted sum. A column without a weight counts for nothing."""
        vector = np.array([weights.get(name, 0.0) for name in self.names], np.float32)
        # BLAS rounds the last few sums differently, which would break ties between identical
        # items in a way that depends on what else is scored with them.
        return np.einsum("f,fp->p", vector, self.values)


def log_of_one_plus(values: np.ndarray) -> np.ndarray:
    """Return `log1p` in float32, to within 1e-7. NumPy's `log` is five times as fast."""
    sums = np.add(values, 1, dtype=np.float32)
    return np.log(sums, out=sums)
