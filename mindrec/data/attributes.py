"""The catalogue as it was told: items' titles, stock, prices and the like."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.features import as_lists, title_column
from mindrec.data.ids import Vocabulary
from mindrec.data.sequences import Sequences
from mindrec.errors import ConfigError, suggestion

AVAILABLE = "available"
PUBLISHED = "published"


@dataclass(frozen=True, eq=False)
class Attributes:
    """Arrow columns with a row for each of `items`, which need not be in the catalogue yet.

    A cell that holds a list is stored as the text `a|b`.

    Attributes:
        arrived: The Unix time at which each item was first described, or NaN if that was by `fit`.
            None if it is NaN for all.
    """

    items: Vocabulary = field(default_factory=Vocabulary)
    columns: dict[str, pa.Array] = field(default_factory=dict)
    arrived: np.ndarray | None = None

    def name(self, wanted: object) -> str:
        """Returns a column's stored name, ignoring case. "title" finds any title column."""
        name = self.stored_name(wanted)
        if name:
            return name
        if not self.columns:
            raise ConfigError(
                f"the items have no attribute {wanted!r}, nor any other: set some first"
            )
        raise ConfigError(
            f"the items have no attribute {wanted!r}: {suggestion(wanted, self.columns)}"
        )

    @property
    def types(self) -> dict[str, pa.DataType]:
        """The type of each column."""
        return {name: column.type for name, column in self.columns.items()}

    @property
    def title(self) -> str | None:
        """The name of the column that holds the titles, if there is one."""
        return title_column(self.columns)

    def rows_of(self, items: Vocabulary) -> np.ndarray:
        """Returns each of these items' row, or -1."""
        return self.items.codes(items.ids) if len(self.items) else np.full(len(items), -1)

    def values(self, name: str, rows: np.ndarray) -> pa.Array:
        """Returns some rows of a column. Row -1 gives a null."""
        return self.columns[name].take(pa.array(rows, pa.int64(), mask=rows < 0))

    def groups(self, name: str, rows: np.ndarray) -> tuple[Sequences, list[str]]:
        """Returns each row's values as codes of groups, and the groups' names."""
        lists = as_lists(self.values(name, rows))
        coded = lists.flatten().dictionary_encode()
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        members = Sequences.from_lengths(coded.indices.to_numpy(), lengths)
        return members, coded.dictionary.to_pylist()

    def stored_name(self, wanted: object) -> str | None:
        """Does what `name` does, but gives None for a column that is not there."""
        if not isinstance(wanted, str):
            return None
        if wanted in self.columns:
            return wanted
        matches = (name for name in self.columns if name.casefold() == wanted.casefold())
        return next(matches, self.title if wanted.lower() == "title" else None)
