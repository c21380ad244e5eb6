"""Finding the columns that hold the user, the item and the time."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import pyarrow as pa

from mindrec.data.events import CLICK_FLAGS
from mindrec.errors import DataError, quote_values, suggestion, warn
from mindrec.io.cells import all_match, holds_records, tidy
from mindrec.io.times import looks_like_time

Column = str | int | None


def _id_names(*nouns: str) -> list[str]:
    suffixes = ("id", "idx", "no", "number", "code", "key", "")
    return [noun + suffix for noun in nouns for suffix in suffixes]


# Names of columns in which one cell holds several items.
ITEM_LISTS = [
    "items", "itemids", "itemidlist", "itemlist", "itemseq", "history", "sequence", "products",
    "productids",
]  # fmt: skip
# The names of each role's column, as `plain` spells them, in order of preference.
USUAL_NAMES = {
    "user": [
        *_id_names("user", "customer", "visitor", "reviewer", "client", "member", "buyer"),
        *_id_names("account", "person", "cust"), "uid", "username", "userpseudoid", "profileid",
        *_id_names("session"), "sid", "usersession",
    ],
    # A cookie or a device, beside a user column.
    "visitor": [
        "visitorid", "anonymousid", "anonid", "userpseudoid", "fullvisitorid", "cookieid",
        "browserid", "deviceid", "visitor", "cookie", "sessionid", "usersession", "session",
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
        "timestamps", "times",
    ],
    "event": [
        "eventtype", "event", "eventname", "behaviortype", "behavior", "behaviour", "action",
        "actiontype",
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
        r"(customer|user|buyer|client|contact|billing)?email(address|billing)?",
        "anonymousid|amplitudeid",
    ],
    "item": [r"(lineitem|item|product|variant|seller|merchant)sku|(variant|listing)id", "aid"],
}
_ROLES = ("user", "visitor", "item", "time", "clock")
_TIME_OF_DAY = r"^\s*\d{1,2}:\d\d(:[\d.]+)?\s*([AaPp][Mm])?\s*$"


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
        return tidy(self.data.column(at), ("", "NULL", "null", "\\N") if self.is_text else ("",))

    def candidates(self, role: str, taken: Collection[int] = ()) -> list[int]:
        """Return the positions of the columns that suit `role`, best first."""
        schema = self.data.schema
        skipped = {at for at, column in enumerate(schema) if holds_records(column.type)}
        if not self.is_nested and self.first_field is not None:
            skipped.update(range(self.first_field, len(schema)))
        return candidates(schema.names, role, skipped.union(taken), by_field=self.is_nested)

    def usual_column(self, role: str, option: str, taken: Collection[int] = ()) -> int | None:
        """Like the function `usual_column`, but also looks into a nested log's records."""
        return _best(self.data.column_names, self.candidates(role, taken), role, option)


def plain(name: object) -> str:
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
    return _best(names, candidates(names, role, taken), role, option)


def _best(names: Sequence[str], ranked: list[int], role: str, option: str) -> int | None:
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


def find_roles(table: Table, given: dict[str, Column], detected: dict[str, str]) -> dict[str, int]:
    """Return the positions of a log's "user", "visitor", "item" and "time" columns.

    Args:
        table: The log.
        given: The column that the caller chose for each role, or None to find it.
        detected: The names of an earlier log's columns, which are preferred to the usual names.

    Returns:
        Positions by role. "time" is absent if the log has none, and so is one of "user" and
        "visitor". "clock" is added if the time of day has a column of its own, beside the dates.
    """
    names = table.data.column_names
    given = {role: name for role, name in given.items() if role != "visitor" or name is not None}
    found = {
        role: named_column(names, name, table.name)
        for role, name in given.items()
        if name is not None
    }
    if len(set(found.values())) < len(found):
        raise DataError(f"the {', '.join(found)} must be different columns")
    missing = [role for role in given if role not in found]
    if table.has_header:
        found = _roles_by_name(table, _with_visitor(table, found, detected), given, detected)
    else:
        missing = [role for role in missing if role != "user" or "visitor" not in found]
        if "user" in missing or "item" in missing:
            found = _roles_by_position(table, found, missing)
    for role in ("item",) if "visitor" in found else ("user", "item"):
        if role not in found:
            _refuse_without(table, role)
    if "time" in given and "time" not in found:
        _warn_of_unused_times(table, found.values())
    return {role: found[role] for role in _ROLES if role in found}


def _with_visitor(table: Table, found: dict[str, int], detected: dict[str, str]) -> dict[str, int]:
    """Add the column of visitors. Unless it was named, it must stand beside one of users."""
    names = table.data.column_names
    taken = set(found.values())
    if "visitor" in found:
        return found
    if detected.get("visitor") in names and names.index(detected["visitor"]) not in taken:
        return found | {"visitor": names.index(detected["visitor"])}
    users = [found["user"]] if "user" in found else table.candidates("user", taken)
    if detected.get("user") in names:
        taken.add(names.index(detected["user"]))
    visitors = table.candidates("visitor", taken.union(users[:1]))
    return found | {"visitor": visitors[0]} if users and visitors else found


def _refuse_without(table: Table, role: str) -> NoReturn:
    schema = table.data.schema
    records = [column.name for column in schema if holds_records(column.type)]
    names = [name for name in schema.names if name not in records]
    message = f"{table.name} has no {role} column among {quote_values(names, 30)}"
    if records:
        message += f", or in the lists or records {quote_values(records)}"
    example = ", with a dotted name for a record's field" if records else ""
    raise DataError(f"{message}: use {role}= or --{role}-col{example}")


def _roles_by_name(
    table: Table, found: dict[str, int], given: dict[str, Column], detected: dict[str, str]
) -> dict[str, int]:
    names = table.data.column_names
    missing = [role for role in given if role not in found]
    found = found | (_date_and_clock(table) if "time" in missing else {})
    for role in missing:
        if role in found:
            continue
        taken = [*found.values()]
        if role == "user" and "visitor" in found:
            # A column of sessions is no account, unless it is all that stands for the user.
            accounts = set(table.candidates("user", taken)) - set(table.candidates("visitor"))
            is_named = "visitor" in given or "visitor" in detected
            taken += table.candidates("visitor") if accounts or is_named else []
        if detected.get(role) in names and names.index(detected[role]) not in taken:
            found[role] = names.index(detected[role])
        elif (at := table.usual_column(role, f"{role}= or --{role}-col", taken)) is not None:
            found[role] = at
    return found


def _date_and_clock(table: Table) -> dict[str, int]:
    """Find a date and a time of day that have a column each."""
    names = [plain(name) for name in table.data.column_names]
    dates = [at for at, name in enumerate(names) if "date" in name]
    clocks = [
        at
        for at, name in enumerate(names)
        if name == "time" and all_match(table.data.column(at)[:200], _TIME_OF_DAY)
    ]
    return {"time": dates[0], "clock": clocks[0]} if len(dates) == len(clocks) == 1 else {}


def _roles_by_position(table: Table, found: dict[str, int], missing: list[str]) -> dict[str, int]:
    """Take the last column of times as the time, and the first others as the user and item."""
    names = table.data.column_names
    id_roles = [role for role in missing if role != "time"]
    free = [at for at, name in enumerate(names) if name.isdigit() and at not in found.values()]
    timed = [at for at in free if at > 0 and looks_like_time(table.data.column(at))]
    if timed and "time" in missing and len(free) > len(id_roles):
        found = found | {"time": timed[-1]}
        free.remove(timed[-1])
    found = found | dict(zip(id_roles, free, strict=False))
    guess = ", ".join(f"{role} {found[role]}" for role in ("user", "item", "time") if role in found)
    warn(
        f"no header: taking the columns {guess} (from 0); "
        "choose with --user-col, --item-col and --time-col"
    )
    return found


def _warn_of_unused_times(table: Table, used: Collection[int]) -> None:
    unused = [
        name
        for at, name in enumerate(table.data.column_names)
        if at not in used
        and not holds_records(table.data.column(at).type)
        and (looks_like_time(table.data.column(at)) or re.search("time|date", plain(name)))
    ]
    if unused:
        warn(
            f"column {quote_values(unused)} looks like a time, yet row order is used: "
            "name it with time= or --time-col"
        )
