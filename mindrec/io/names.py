"""The names that columns usually have, best first, and finding a column by them."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

from mindrec.errors import DataError, MindrecWarning, listing, suggestion

Column = str | int | None


def _ids(*nouns: str) -> list[str]:
    return [noun + suffix for noun in nouns for suffix in ("id", "idx", "no", "number", "code", "key", "")]


ITEM_LISTS = ["items", "itemids", "itemidlist", "itemlist", "itemseq", "history", "sequence", "products", "productids"]
USUAL_NAMES = {
    "user": [
        *_ids("user", "customer", "visitor", "reviewer", "client", "member", "buyer", "account", "person", "cust"),
        "uid", "username", "userpseudoid", "profileid", *_ids("session"), "sid", "usersession",
    ],
    "item": [
        *_ids("item", "movie", "product", "article"), "stockcode", "stockid", "asin", "parentasin", *_ids("sku"),
        "iid", "isbn", *_ids("track", "song", "video", "book", "game", "news", "content", "business", "anime"),
        *_ids("artist"), *ITEM_LISTS,
    ],
    "time": [
        "timestamp", "eventtime", "eventtimestamp", "unixreviewtime", "unixtime", "datetime", "ts", "time", "timems",
        "timestampms", "invoicedate", "createdat", "clicktime", "ordertime", "orderdate", "purchasedate",
        "transactiondate", "eventdate", "reviewtime", "tdat", "date", "timestamps", "times",
    ],
    "event": ["eventtype", "event", "eventname", "behaviortype", "behavior", "behaviour", "action", "actiontype"],
}  # fmt: skip


def plain(name: object) -> str:
    """A name without case, spacing, punctuation or RecBole's type suffix."""
    name = re.sub(r":(token|float)(_seq)?$", "", unicodedata.normalize("NFKC", str(name)).strip())
    return re.sub(r"[\W_]", "", name.lower())


def named_column(names: Sequence[str], wanted: str | int, source: str) -> int:
    """The position of a column that was given by name, in any spelling, or by position."""
    if wanted in names:
        return names.index(wanted)
    if re.fullmatch(r"[0-9]{1,9}", str(wanted)) and int(wanted) < len(names):
        return int(wanted)
    alike = [position for position, name in enumerate(names) if plain(name) == plain(wanted)]
    if len(alike) != 1 or not isinstance(wanted, str):
        raise DataError(f"{source} has no column {wanted!r}: {suggestion(wanted, names)}")
    return alike[0]


def usual_column(names: Sequence[str], role: str, option: str, taken: Sequence[int | None] = ()) -> int | None:
    """The position of the column with the most usual name for `role`. Rivals are named in a warning."""
    usual = USUAL_NAMES[role]
    ranked = sorted(
        (usual.index(plain(name)), at) for at, name in enumerate(names) if plain(name) in usual and at not in taken
    )
    if len(ranked) > 1:
        best, *others = (names[position] for _, position in ranked)
        message = f"using {best!r} as the {role} column, though {listing(others)} could serve too: choose with {option}"
        warnings.warn(message, MindrecWarning, stacklevel=2)
    return ranked[0][1] if ranked else None
