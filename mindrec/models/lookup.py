"""Raw ids to codes, with the unknown ones reported."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindrec.data.ids import as_id_list
from mindrec.errors import DataError, listing
from mindrec.limits import require_choice
from mindrec.warning import warn

ON_UNKNOWN = ("warn", "raise", "ignore")


class Lookup:
    """`unknown` gathers the distinct ids that had no code."""

    def __init__(self, on_unknown: str) -> None:
        require_choice("on_unknown", on_unknown, ON_UNKNOWN)
        self.on_unknown, self.unknown = on_unknown, dict[Any, None]()

    def codes(self, codes_of: Callable[[list[Any]], np.ndarray], ids: Any, name: str) -> np.ndarray:
        """Each id's code, or -1."""
        ids = as_id_list(ids, name)
        codes = codes_of(ids)
        self.report([ids[row] for row in np.flatnonzero(codes < 0)], name)
        return codes

    def report(self, ids: list[Any], name: str) -> None:
        unknown = dict.fromkeys(ids)
        self.unknown |= unknown
        if unknown and self.on_unknown != "ignore":
            message = f"unknown {name}: {listing(unknown)}"
            if self.on_unknown == "raise":
                raise DataError(message)
            warn(message)
