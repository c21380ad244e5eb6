"""Finding items by the words of their titles, and what a page shows of each."""

import re
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from mindrec.data.attributes import AVAILABLE, Attributes
from mindrec.data.events import require_unicode
from mindrec.engine import Engine
from mindrec.errors import ConfigError
from mindrec.io.cells import to_mask
from mindrec.ranking.rules import Rules

MAX_TEXT = 1000
MAX_WORDS = 20  # each costs a pass over the titles that are left
_ACCENTS = r"[\x{0300}-\x{036f}]"
# For each, the names of attributes that hold it, the surest first.
_PICTURE_NAMES = (
    r"(main|product)?(image|img|picture|photo|thumbnail)s?(url|link|src)?",
    r".*(image|img|picture|photo|thumbnail)s?(url|link|src)?\d?",
)
_PRICE_NAMES = ("price", "(unit|variant|regular|retail|list)price|preis|prix|precio", ".*price")
# Of a cell with several addresses, the first. Any other scheme could run code or read a file.
_PICTURE = re.compile(
    r"(https?://|data:image/).+?(?=[,;]? https?://|[,;]https?://| ?\||$)", re.IGNORECASE
)


class ItemCard(NamedTuple):
    """What a page shows of an item. `picture` is an http, https or data address."""

    item_id: Any
    title: str
    is_known: bool = False
    picture: str | None = None
    price: float | str | None = None
    is_withdrawn: bool = False


def matching_items(engine: Engine, text: str, k: int) -> np.ndarray:
    """Return the codes in the widest view of up to `k` items whose titles hold all words of a text.

    First comes the item with that id, then those with that title, then those whose titles start
    with it. Ties go to the most clicked. If the items have no titles, their ids stand in.
    """
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise ConfigError(f"search for a text of up to {MAX_TEXT:,} characters, not {text!r:.60}")
    require_unicode([text], "searches")
    words = _folded(pa.array([text]))[0].as_py().split()
    if len(words) > MAX_WORDS:
        raise ConfigError(f"search for up to {MAX_WORDS} words, not {len(words)}")
    view = engine.widest_view()
    titles, rows = _titles(view.rules)
    closeness = _closeness(titles, words)[rows]
    (by_id,) = view.interactions.item_codes([text.strip()])
    if by_id >= 0:
        closeness[by_id] = closeness.max() + 1

    codes = np.flatnonzero(closeness)
    counts = engine.interactions.counts
    clicks = np.where(codes < len(counts), counts.take(codes, mode="clip"), 0)
    merit = closeness[codes] + clicks / (1 + clicks.max(initial=0))
    if len(codes) > k:
        kept = np.sort(np.argpartition(-merit, k)[:k])
        codes, merit = codes[kept], merit[kept]
    return codes[np.argsort(-merit, kind="stable")]


def _titles(rules: Rules) -> tuple[pa.Array, np.ndarray]:
    """Return the folded texts to search, and each item's row among them, or -1."""
    name = rules.attributes.title
    if name is not None:
        return _folded_once(rules.attributes.columns[name])[1], rules.rows

    def ids() -> pa.Array:
        return _folded(rules.items.to_arrow())

    return rules.cached("folded ids", ids), np.arange(rules.catalogue_size)


# A change of stock gives new `Rules`, but keeps the column of titles. The cache holds that column,
# so that no other can get its `id`.
@cached(LRUCache(2), key=id, lock=Lock())
def _folded_once(column: pa.Array) -> tuple[pa.Array, pa.Array]:
    return column, _folded(column)


def _folded(cells: pa.Array) -> pa.Array:
    """Return cells as text in lower case, and without accents."""
    texts = pc.ascii_lower(cells.cast(pa.string()).fill_null(""))
    is_other = pc.invert(pc.string_is_ascii(texts))
    others = pc.utf8_lower(pc.utf8_normalize(texts.filter(is_other), "NFKD"))
    return pc.replace_with_mask(texts, is_other, pc.replace_substring_regex(others, _ACCENTS, ""))


def _closeness(titles: pa.Array, words: list[str]) -> np.ndarray:
    """Return 0 for a title that lacks a word, and else 1 to 3. An extra last entry is for none."""
    closeness = np.zeros(len(titles) + 1, np.int8)
    if not words:
        return closeness + 1
    rows = np.arange(len(titles))
    for word in sorted(set(words), key=len, reverse=True):
        has_word = pc.match_substring(titles, word)
        titles = titles.filter(has_word)
        rows = rows[to_mask(has_word)]
    phrase = " ".join(words)
    closeness[rows] = 1
    closeness[rows] += to_mask(pc.starts_with(titles, phrase))
    closeness[rows] += to_mask(pc.equal(titles, phrase))
    return closeness


def cards_of(engine: Engine, ids: list[Any]) -> list[ItemCard]:
    """Return a card for each id. An item without a title has its id for one."""
    view = engine.widest_view()
    rules = view.rules
    every_code = view.interactions.item_codes(ids)
    codes = every_code[every_code >= 0]

    def cells(name: str | None) -> list[Any]:
        return [None] * len(codes) if name is None else rules.values(name, codes).to_pylist()

    attributes = rules.attributes
    known = map(
        ItemCard,
        rules.items.ids_of(codes).tolist(),
        rules.titles(codes),
        [True] * len(codes),
        map(_picture_in, cells(picture_column(attributes))),
        cells(price_column(attributes)),
        (cell is False for cell in cells(attributes.stored_name(AVAILABLE))),
    )
    return [
        next(known) if code >= 0 else ItemCard(item, str(item))
        for item, code in zip(ids, every_code, strict=True)
    ]


def picture_column(attributes: Attributes) -> str | None:
    """Return the attribute whose name says that it holds the addresses of pictures, if any does."""
    return _column_named(attributes, _PICTURE_NAMES)


def price_column(attributes: Attributes) -> str | None:
    """Return the attribute whose name says that it holds the prices, if any does."""
    return _column_named(attributes, _PRICE_NAMES)


def _column_named(attributes: Attributes, patterns: tuple[str, ...]) -> str | None:
    plain = {name: re.sub(r"[\W_]", "", name.lower()) for name in attributes.columns}
    found = (name for each in patterns for name in plain if re.fullmatch(each, plain[name]))
    return next(found, None)


def _picture_in(cell: object) -> str | None:
    match = _PICTURE.match(" ".join(cell.split())) if isinstance(cell, str) else None
    return match[0] if match else None
