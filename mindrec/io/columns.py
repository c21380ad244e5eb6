"""A table of any source, and the names that its columns usually have."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import pyarrow as pa

from mindrec.data.events import CLICK_FLAGS
from mindrec.errors import DataError, quote_values, suggestion, warn
from mindrec.io.cells import holds_records, sample_of, tidy
from mindrec.limits import MAX_COLUMNS

Column = str | int | None


def _id_names(*nouns: str) -> list[str]:
    forms = ("{}id", "id{}", "{}idx", "{}no", "{}number", "{}code", "{}cd", "{}key", "{}")
    return [form.format(noun) for noun in nouns for form in forms]


# Names of columns in which one cell holds several items.
ITEM_LISTS = [
    "items", "itemids", "itemidlist", "itemlist", "itemseq", "history", "sequence", "products",
    "productids",
]  # fmt: skip
# The names of each role's column, as `plain` spells them, in order of preference.
USUAL_NAMES = {
    "user": [
        # A till's plain "User" is the cashier, so a customer's id comes before it.
        *_id_names("user")[:-1], *_id_names("customer")[:-1], "user", "customer",
        *_id_names("visitor", "reviewer", "client", "member", "buyer"),
        *_id_names("account", "person", "cust"), "uid", "username", "userpseudoid", "profileid",
        *_id_names("session"), "sid", "usersession",
    ],
    # A cookie or a device, beside a user column.
    "visitor": [
        "visitorid", "anonymousid", "anonid", "userpseudoid", "fullvisitorid", "cookieid",
        "domainuserid", "idvisitor", "browserid", "deviceid", "visitor",
        "cookie", "sessionid", "usersession", "session",
    ],
    "item": [
        *_id_names("item", "movie", "product", "article"), "stockcode", "stockid", "asin",
        "parentasin", *_id_names("sku"), "iid", "isbn",
        *_id_names("track", "song", "video", "book", "game", "news", "content", "business"),
        *_id_names("anime", "artist"), *ITEM_LISTS,
    ],
    "time": [
        "timestamp", "eventtime", "eventtimestamp", "unixreviewtime", "unixtime", "datetime", "ts",
        "time", "timems", "timestampms", "invoicedate", "createdat", "clicktime", "ordertime",
        "orderdate", "purchasedate", "transactiondate", "eventdate", "reviewtime", "tdat", "date",
        "timestamps", "times", "derivedtstamp",
    ],
    "event": [
        "eventtype", "event", "eventname", "behaviortype", "behavior", "behaviour", "action",
        "actiontype", "feedbacktype", "interactiontype", "activitytype", "eventkind",
    ],
    "event_id": ["eventid"],
    # Whether an item that was shown was clicked.
    "click": [*CLICK_FLAGS, "label"],
    # The order of a user's events or baskets, in a log without times.
    "order": [
        noun + suffix
        for suffix in ("number", "num", "no", "seq", "sequence", "index", "id")
        for noun in ("order", "basket", "visit", "invoice", "transaction", "sequence", "seq")
    ] + ["position", "step", "seq", "order", "basket"],
}  # fmt: skip
# Patterns that are tried, in order, only where no column has one of the usual names.
FALLBACK_NAMES = {
    "user": [
        "distinctid",
        "(customer|buyer)user(id|name)?",
        "kunden?(id|nr|nummer)?|(顧客|会員|ユーザー?)(id|コード|番号|no|cd)",
        r"(customer|user|buyer|client|contact|billing|from)?email(address|adresse|billing)?",
        "anonymousid|amplitudeid|domainuserid",
    ],
    "item": [
        r".*sku|(variant|listing)id",
        "(artikel|produkt)(id|nr|nummer)|商品(id|コード|番号|cd)|品番",
        "aid|(product|item)reference|ean|gtin|upc|plu|barcode|jan(コード|code)",
    ],
}
_SAMPLE = 2000


@dataclass
class Table:
    """The rows of one file or frame.

    Attributes:
        name: The file's name, for messages.
        data: The cells. Without a header, the columns are named "0", "1" and so on.
        has_header: Whether the source names its columns.
        is_text: Whether the source is text, so that its cells' types have to be inferred.
        open_ended: Whether the last row has no line break, so that it may have been cut short.
        left_out: The number of lines that were skipped, by reason.
        encoding: The encoding of a text file.
        first_field: The position from which the columns are fields of records, if any are.
        is_nested: Whether the user or the item has to be found among such fields.
    """

    name: str
    data: pa.Table
    has_header: bool = True
    is_text: bool = True
    open_ended: bool = False
    left_out: Counter[str] = field(default_factory=Counter)
    encoding: str = ""
    first_field: int | None = None
    is_nested: bool = False

    def cells(self, at: int) -> pa.ChunkedArray:
        """Return a tidy column. In text, NULL and \\N are how a database writes an empty cell."""
        return tidy(self.data.column(at), self._empty)

    def candidates(self, role: str, taken: Collection[int] = ()) -> list[int]:
        """Return the positions of the columns that suit `role`, best first."""
        schema = self.data.schema
        skipped = {at for at, column in enumerate(schema) if holds_records(column.type)}
        if not self.is_nested and self.first_field is not None:
            skipped.update(range(self.first_field, len(schema)))
        return candidates(schema.names, role, skipped.union(taken), by_field=self.is_nested)

    def share_filled(self, at: int) -> float:
        """Return about what share of a column's cells have a value. It is 0 only if none has."""
        cells = tidy(sample_of(self.data.column(at), _SAMPLE), self._empty)
        if cells.null_count == len(cells):
            cells = self.cells(at)
        return 1 - cells.null_count / len(cells) if len(cells) else 1.0

    def filled_candidates(self, role: str, taken: Collection[int] = ()) -> list[int]:
        """Like `candidates`, but a column without values counts as absent."""
        skipped = set(taken)
        while True:
            ranked = self.candidates(role, skipped)
            empty = {at for at in ranked if not self.share_filled(at)}
            if not empty:
                return ranked
            skipped |= empty

    def well_filled(self, role: str, taken: Collection[int] = ()) -> list[int]:
        """Return all columns whose names suit `role`, but for those far emptier than others."""
        ranked: list[int] = []
        while more := self.filled_candidates(role, {*taken, *ranked}):
            ranked += more
        shares = {at: self.share_filled(at) for at in ranked}
        return [at for at in ranked if shares[at] >= max(shares.values()) / 2]

    def candidates_among(self, role: str, positions: Collection[int]) -> list[int]:
        """Like `candidates`, with only some columns to choose from."""
        return self.candidates(role, set(range(self.data.num_columns)) - set(positions))

    @property
    def _empty(self) -> tuple[str, ...]:
        anywhere = ("", "(not set)")  # the second is Google Analytics' empty cell
        return (*anywhere, "NULL", "null", "\\N") if self.is_text else anywhere


@lru_cache(4 * MAX_COLUMNS, typed=True)
def plain(name: Hashable) -> str:
    """Return a column's name without case, spacing, punctuation or RecBole's type suffix."""
    name = re.sub(r":(token|float)(_seq)?$", "", unicodedata.normalize("NFKC", str(name)).strip())
    return re.sub(r"[\W_]", "", name.lower())


def last_part(name: str) -> str:
    """Return the plain name of a field, without the names of the records around it."""
    return plain(name.rpartition(".")[2])


def _field_spellings(name: str) -> set[str]:
    """Return the plain names that a field answers to: `a.items.id` is "id" and "itemid"."""
    record = last_part(name.rpartition(".")[0])
    return {last_part(name), record.removesuffix("s") + last_part(name)}


def columns_named(names: Sequence[str], wanted: str | int) -> list[int]:
    """Return the positions of the columns that a name or position may mean.

    An exact name wins over a position, that over another spelling, and that over a record's field.
    """
    if wanted in names:
        return [names.index(wanted)]
    if re.fullmatch(r"[0-9]{1,9}", str(wanted)) and int(wanted) < len(names):
        return [int(wanted)]
    if not isinstance(wanted, str):
        return []
    alike = [at for at, name in enumerate(names) if plain(name) == plain(wanted)]
    undotted = [at for at in alike if "." not in names[at]]
    fields = [at for at, name in enumerate(names) if last_part(name) == plain(wanted)]
    return undotted or alike or fields


def named_column(names: Sequence[str], wanted: str | int, source: str) -> int:
    """Return the position of the one column that a name or position means."""
    found = columns_named(names, wanted)
    if not found:
        raise DataError(f"{source} has no column {wanted!r}: {suggestion(wanted, names)}")
    if len(found) > 1:
        choices = quote_values(names[at] for at in found)
        raise DataError(f"{source} has several columns like {wanted!r}: name one of {choices}")
    return found[0]


def usual_column(
    names: Sequence[str], role: str, option: str, taken: Collection[int] = ()
) -> int | None:
    """Return the position of the column with the most usual name for `role`, or None.

    If other columns could serve too, a warning names them and the `option` that chooses. Columns
    at the positions in `taken` are skipped.
    """
    return best_column(names, candidates(names, role, taken), role, option)


def best_column(names: Sequence[str], ranked: list[int], role: str, option: str) -> int | None:
    """Return the first of the `ranked` positions, with a warning if there are more."""
    if len(ranked) > 1:
        best, *others = (names[at] for at in ranked)
        warn(
            f"using {best!r} as the {role} column, though {quote_values(others)} could serve too: "
            f"choose with {option}"
        )
    return ranked[0] if ranked else None


def candidates(
    names: Sequence[str], role: str, taken: Collection[int] = (), *, by_field: bool = False
) -> list[int]:
    """Return the positions of the columns whose names suit `role`, best first.

    With `by_field`, a dotted name is matched by its last parts.
    """
    free = {
        at: _field_spellings(name) if by_field else {plain(name)}
        for at, name in enumerate(names)
        if at not in taken
    }
    ranked = [at for usual in USUAL_NAMES[role] for at in free if usual in free[at]]
    for pattern in map(re.compile, FALLBACK_NAMES.get(role, ())):
        ranked = ranked or [at for at in free if any(map(pattern.fullmatch, free[at]))]
    return list(dict.fromkeys(ranked))
