"""The column in which a feed's log says which of the rows that were shown were clicked."""

import numpy as np
import pyarrow as pa

from mindrec.errors import DataError, quote_values
from mindrec.io import cells
from mindrec.io.columns import Table, candidates, last_part


def click_columns(table: Table, taken: set[int]) -> list[int]:
    """Return the positions of the columns whose names, and most of whose cells, tell of clicks."""
    names = table.data.column_names
    found = []
    for at in candidates(names, "click", taken, by_field=True):
        clicks = cells.as_clicks(table.cells(at).drop_null())
        are_classes = last_part(names[at]) == "label" and (clicks > 1).any()
        if np.isnan(clicks).sum() < len(clicks) / 2 and not are_classes:
            found.append(at)
    return found


def require_clear_clicks(table: Table, found: list[int], kept: np.ndarray) -> None:
    """Refuse to guess that rows were not clicked, unless the columns that were found say so."""
    names = table.data.column_names
    columns = [table.cells(at).filter(kept) for at in found]
    unclicked = [cells.as_clicks(column) <= 0 for column in columns]
    name = names[found[0]]
    if any((other != unclicked[0]).any() for other in unclicked[1:]):
        doubt = f"the columns {quote_values(names[at] for at in found)} disagree"
    elif empty := cells.blanked(columns[0], cells.NO_VALUE).null_count:
        doubt = f"{name!r} is empty in {empty:,} rows"
    elif last_part(name) == "label" and unclicked[0].any():
        doubt = f"{name!r} may mean that {unclicked[0].sum():,} rows were only shown"
    else:
        return
    raise DataError(
        f"can't tell which rows of {table.name} are clicks, as {doubt}. Pass click={name!r} "
        f"(--click-col {name!r}) if only the rows that it marks are, or click=False "
        "(--click-col none) if every row is"
    )


def settle_found_clicks(parts: list[dict[str, pa.ChunkedArray]]) -> None:
    """Keep a click column that was found by name only if some row is not a click.

    The rows of a file without one are all clicks.
    """
    marked = [part["click"] for part in parts if "click" in part]
    has_unclicked = not all(cells.to_mask(clicks).all() for clicks in marked)
    for part in parts:
        if has_unclicked:
            part.setdefault("click", pa.chunked_array([pa.repeat(True, len(part["item"]))]))
        else:
            part.pop("click", None)
