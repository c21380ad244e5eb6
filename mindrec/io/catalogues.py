"""The conventions of shops' catalogues: rows for variants, lists of tags, and category paths."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.data.features import title_column
from mindrec.errors import quote_values, warn
from mindrec.io import cells
from mindrec.io.columns import plain

# The names of the column that says which product a variant belongs to.
HANDLES = ("handle", "urlhandle")
PATH_SEPARATOR = " > "
_MAX_PATH_LEVELS = 16
# Commas separate values only under these names. Elsewhere they are part of a value.
_LIST_NAMES = r"(product|item)?(tags|categories|keywords|labels|collections|genres)"
# Under these names, a slash may separate the levels of a path.
_PATH_NAMES = r"categor|kategor|warengruppe|producttype|taxonomy|breadcrumb|カテゴリ|分類"

Columns = dict[int, pa.ChunkedArray]  # by position in the file


def join_variants(columns: Columns, names: list[str], id_at: int) -> Columns:
    """Give every variant its product's cells, in a catalogue laid out as Shopify's is.

    There, a product's rows share a handle, and only the first has its title, vendor and tags. Later
    rows are variants, or only add an image; those are no items, and are dropped. If the handle is
    the id, each product keeps its first row.
    """
    handle_at = next((at for at in columns if plain(names[at]) in HANDLES), None)
    if handle_at is None or pa.types.is_nested(columns[handle_at].type):
        return columns
    first_row = _first_rows(columns[handle_at])
    is_later = first_row != np.arange(len(first_row))

    shared = dict(columns)
    is_variant = ~is_later
    varying = []
    for at, column in columns.items():
        if at == handle_at or "image" in plain(names[at]):
            continue
        filled_later = cells.to_mask(column.is_valid()) & is_later
        is_variant |= filled_later
        if filled_later.any():
            varying.append(names[at])
        elif at != id_at and not plain(names[at]).startswith("variant"):
            shared[at] = column.take(first_row)
    if id_at == handle_at and varying:
        warn(f"each product gets its first variant's {quote_values(varying)}")
    kept = ~is_later if id_at == handle_at else is_variant
    return {at: column.filter(kept) for at, column in shared.items()}


def without_repeats(columns: Columns, names: list[str], id_at: int) -> Columns:
    """Keep the first of the rows that share an id, if they describe one thing.

    They do if they are equal. Rows with titles also do if a later one has the same handle, or the
    same title or that title with an addition, as a variant has, or under half of the cells, as a
    translation has. Other repeats stay, and are refused later.
    """
    ids = columns[id_at]
    if pa.types.is_nested(ids.type) or len(ids.drop_null().unique()) == len(ids.drop_null()):
        return columns
    first_row = _first_rows(ids)
    later = np.flatnonzero(first_row != np.arange(len(ids)))
    flat = {at: each for at, each in columns.items() if not pa.types.is_nested(each.type)}
    first, repeats = (
        pd.DataFrame(
            {at: each.take(rows).cast(pa.string()).to_pandas() for at, each in flat.items()}
        )
        for rows in (first_row[later], later)
    )
    differs = repeats.notna() & (repeats != first)
    is_same = ~differs.any(axis=1) & (len(flat) == len(columns))
    titled = {names[at]: at for at in flat if first[at].notna().any()}
    if (title := title_column(titled)) is not None:
        pairs = zip(first[titled[title]].fillna(""), repeats[titled[title]].fillna(""), strict=True)
        is_same |= np.array(
            [not new or new.startswith(f"{old} ") or new == old for old, new in pairs]
        )
        is_same |= repeats.count(axis=1) < first.count(axis=1) / 2
        for at in [at for at in flat if plain(names[at]) in HANDLES]:
            is_same |= repeats[at] == first[at]
    if not is_same.all():
        return columns
    message = f"only the first row is kept of the ids {quote_values(repeats[id_at].unique(), 4)}"
    varying = quote_values(names[at] for at in flat if differs[at].any())
    warn(f"{message}, whose rows differ in {varying}" if varying else f"{message}, which repeat")
    is_kept = first_row == np.arange(len(ids))
    return {at: column.filter(is_kept) for at, column in columns.items()}


def _first_rows(keys: pa.ChunkedArray) -> np.ndarray:
    """Return for each row the first one with its key. A row without a key is its own first."""
    rows = pd.Series(np.arange(len(keys)))
    groups = keys.dictionary_encode().combine_chunks().indices.to_pandas()
    return rows.groupby(groups).transform("first").fillna(rows).to_numpy(np.int64)


def split_categories(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite lists of tags and category paths in a text column as `a|b`.

    A path counts at each of its levels, so "Kitchen > Pans, Sale" in a column of "Categories"
    becomes "Kitchen|Kitchen > Pans|Sale".
    """
    name = plain(re.sub(r"\(.*\)", "", name))  # a hint such as "Tags (x,y,z...)"
    if re.fullmatch(_LIST_NAMES, name):
        # WooCommerce writes a comma within a value as "\,".
        column = pc.replace_substring_regex(column, r"(^|[^\\\s])(\s*,)+\s*", r"\1|")
        column = pc.replace_substring(column, "\\,", ",")
    is_markup = bool(cells.matching(column, "<"))
    if re.search(_PATH_NAMES, name) and not is_markup:
        column = _with_usual_separator(column)
    if is_markup or not cells.matching(column, PATH_SEPARATOR):
        return column
    encoded = column.dictionary_encode().combine_chunks()
    expanded = pa.array(map(_with_ancestors, encoded.dictionary.to_pylist()), pa.string())
    return pa.chunked_array([expanded.take(encoded.indices)])


def _with_usual_separator(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite paths such as "Home>Pans", and "Home/Pans" if most cells are written so."""
    if cells.matching(column, ">"):
        return pc.replace_substring_regex(column, r"\s*>+\s*", PATH_SEPARATOR)
    trimmed = pc.utf8_trim(cells.blanked(column, cells.NO_VALUE), "/")
    distinct = trimmed.drop_null().unique()
    paths = cells.matching(distinct, "/")
    # A top level that is listed by itself is a path too.
    tops = pc.replace_substring_regex(paths, r"\s*/.*", "")
    count = len(paths) + cells.to_mask(pc.is_in(distinct, tops)).sum()
    if count <= max(1, len(distinct) / 2) or cells.matching(paths, "//"):
        return column
    return pc.replace_substring_regex(trimmed, r"\s*/\s*", PATH_SEPARATOR)


def _with_ancestors(cell: str) -> str:
    values = []
    for path in cell.split("|"):
        levels = [level.strip() for level in path.split(PATH_SEPARATOR, _MAX_PATH_LEVELS - 1)]
        values += [PATH_SEPARATOR.join(levels[: depth + 1]) for depth in range(len(levels))]
    return "|".join(dict.fromkeys(values))
