"""The flags that state a question's options, and the files that they name."""

import argparse
import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pandas as pd
from tqdm import tqdm

from mindrec.cli.arguments import comma_list
from mindrec.data.ids import Vocabulary
from mindrec.engine import Engine
from mindrec.errors import ConfigError, DataError, quote_values, warn
from mindrec.io import cells, read_features
from mindrec.io.columns import usual_column
from mindrec.io.interactions import LogReader
from mindrec.io.tables import read_tables
from mindrec.kinds import Choice, Kind, Number, Switch
from mindrec.models.options import (
    Conditions,
    Data,
    ItemIds,
    Name,
    Names,
    NumberMap,
    Option,
    PlacementName,
    SeenPeriods,
)
from mindrec.models.placement_settings import REPLACEABLE
from mindrec.models.placements import placed
from mindrec.models.request import OPTIONS, PlacementUse, Request, options_of
from mindrec.system import between

log = logging.getLogger(__name__)

ROWS_PER_BLOCK = 200_000
USERS_PER_BLOCK = 4096
_SUBJECTS = ("user", "user_file", "visitor", "history", "all")
IDS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "ID"}


def add_subject_arguments(parser: argparse.ArgumentParser, *, everyone: bool) -> Any:
    """Add the flags that say whom a question is about. Returns the group that needs one.

    --visitor may replace that one, or join --user.
    """
    group = parser.add_mutually_exclusive_group()
    parser.add_argument("--visitor", **IDS, help="cookies or devices; with --user, in pairs")
    group.add_argument("--user", **IDS, help="users whose history the model holds")
    group.add_argument("--user-file", metavar="PATH", help="the same, from a file's user column")
    group.add_argument("--history", **IDS, help="one user's items, oldest first")
    if everyone:
        group.add_argument("--all", action="store_true", help="every user, streamed")
    return group


def require_subject(args: argparse.Namespace) -> None:
    """Refuse a command that doesn't say whom it is about, before the model is loaded."""
    flags = [name for name in _SUBJECTS if name in vars(args)]
    if not any(vars(args)[name] for name in flags):
        names = ", ".join("--" + name.replace("_", "-") for name in flags)
        raise ConfigError(f"one of the arguments {names} is required")


def add_question_flags(
    parser: argparse.ArgumentParser, question: Callable[..., Any], **defaults: Any
) -> None:
    """Add a flag for each option of a method of `Recommender`, except for whom it is about.

    `defaults` are those in which the command differs from the method.
    """
    group = parser.add_argument_group("options of the question")
    options = options_of(question)
    for name, option in options.items():
        if name not in ("users", "visitors", "history"):
            _add_flag(group, option._replace(default=defaults.get(name, option.default)))
    if "placement" in options:
        # A placement stands in for the flags that are left out, so those must stay None.
        fallbacks = {name: options[name].default for name in REPLACEABLE if name in options}
        parser.set_defaults(**dict.fromkeys(fallbacks), fallbacks=fallbacks)


def _add_flag(group: Any, option: Option) -> None:
    kind = option.kind
    flag = "-k" if option.name == "k" else "--" + option.name.replace("_", "-")
    help = option.help.replace("%", "%%")
    if option.default is not None and not isinstance(kind, Switch):
        help += f" The default is {option.default}."
    if option.name == "exclude_seen":
        # It is on by default, so it needs a flag that turns it off.
        either = group.add_mutually_exclusive_group()
        either.add_argument("--repeats", action="store_true", help="Don't leave out what was seen.")
        if isinstance(kind, SeenPeriods):
            help = (
                "Leave out only what the user saw in this time, such as 14d. Or by kind of event: "
                "purchase,view:1d is what they ever bought, and what they viewed in the last day."
            )
            either.add_argument(flag, type=_seen_periods, metavar="DURATION", help=help)
    elif isinstance(kind, ItemIds):
        either = group.add_mutually_exclusive_group()
        either.add_argument(flag, **IDS, help=help)
        either.add_argument(
            f"{flag}-file",
            metavar="PATH",
            help="The same, from a file. One with a user column gives each user their own.",
        )
    else:
        group.add_argument(flag, **{"default": option.default, "help": help} | _parsing(kind, help))


def _seen_periods(text: str) -> str | dict[str, bool | str]:
    """Read a duration, or kinds of event, each with a duration or else for ever."""
    is_duration = text.strip()[:1].isdigit() and ":" not in text
    if is_duration or not comma_list(text):
        return text
    kinds = (entry.partition(":") for entry in comma_list(text))
    return {kind: duration if colon else True for kind, colon, duration in kinds}


def _parsing(kind: Kind, help: str) -> dict[str, Any]:
    """Return the arguments of `add_argument` that read a value of this kind."""
    match kind:
        case Switch():
            return {"action": "store_true"}
        case Number():
            metavar = "N" if kind.is_whole else "F"
            return {"type": between(kind.low, kind.high), "metavar": metavar}
        case Choice():
            return {"choices": kind.values}
        case Name() | PlacementName():
            return {"metavar": "NAME"}
        case Names():
            return {"nargs": "+", "action": "extend", "metavar": "NAME"}
        case Conditions():
            return {"action": "append", "metavar": "CONDITION", "help": f"{help} Repeatable."}
        case NumberMap():
            return _map_parsing(kind, help)
        case Data():
            return {"metavar": "PATH"}
    raise NotImplementedError(f"no flag reads a {type(kind).__name__}")


def _map_parsing(kind: NumberMap, help: str) -> dict[str, Any]:
    form = f"{kind.key}:{kind.value}".upper()
    example = "'{}:{}'".format(*kind.example)

    def entry(text: str) -> tuple[str, float]:
        key, _, number = text.rpartition(":")
        try:
            return key, int(number) if kind.numbers.is_whole else float(number)
        except ValueError:
            message = f"write {form}, such as {example}, not {text!r}"
            raise argparse.ArgumentTypeError(message) from None

    help += f" For example {example}. Repeatable."
    return {"action": "append", "type": entry, "metavar": form, "help": help}


def request_of(args: argparse.Namespace, engine: Engine) -> Request:
    """Return the request that a command's flags state, with the files that they name read."""
    values = {name: _value_of(option, vars(args), engine) for name, option in OPTIONS.items()}
    given = {name: value for name, value in values.items() if value is not None}
    fallbacks = vars(args).get("fallbacks", {})
    if "placement" in given:
        given["placement"] = PlacementUse(given["placement"], fallbacks.keys() - given.keys())
    return placed(Request(**fallbacks | given), engine)


def _value_of(option: Option, flags: dict[str, Any], engine: Engine) -> Any:
    """Return an option's value as Python would give it, or None if no flag sets it."""
    name = option.name
    if name == "users":
        return _users_of(flags, engine)
    if name == "visitors":
        return flags.get("visitor")
    if name == "exclude_seen":
        return False if flags.get("repeats") else flags.get(name)
    path = flags.get(f"{name}_file")
    if path is not None:
        ids = read_ids(path, "item", engine, pairs=True, timed=name == "context")
        if name != "context":
            _warn_if_mostly_unknown(ids, path, engine)
        return ids
    value = flags.get(name)
    if value is None:
        return None
    if name == "user_features":
        return read_features(value, "user")
    if name == "history" or isinstance(option.kind, ItemIds):
        return ids_in(value, engine.interactions.items)
    if isinstance(option.kind, Names):
        return [part for word in value for part in comma_list(word)]
    if isinstance(option.kind, NumberMap):
        return dict(value)
    return value


def _warn_if_mostly_unknown(ids: Any, path: str, engine: Engine) -> None:
    """Warn about a file whose items the model mostly lacks, as when its ids are misspelled."""
    items = pd.Series(ids["item_id"] if isinstance(ids, pd.DataFrame) else ids).drop_duplicates()
    unknown = items[engine.interactions.item_codes(items) < 0]
    if len(unknown) > len(items) / 2:
        warn(
            f"the model doesn't know {len(unknown):,} of the {len(items):,} items in {path}, such "
            f"as {quote_values(unknown.tolist(), 3)}: check the file's column and its ids' spelling"
        )


def _users_of(flags: dict[str, Any], engine: Engine) -> Any:
    if flags.get("user") is not None:
        return ids_in(flags["user"], engine.interactions.users)
    if flags.get("user_file") is not None:
        return read_ids(flags["user_file"], "user", engine)
    known = engine.interactions.users
    return known.ids_of(known.accounts()) if flags.get("all") else None


def blocks_of(request: Request, least: int = 1) -> list[Request]:
    """Return the request for a few thousand users at a time, so that memory stays bounded.

    Fewer users are cut into about `least` blocks.
    """
    users = [] if request.users is None else list(request.users)
    step = max(1, min(USERS_PER_BLOCK, ROWS_PER_BLOCK // request.k, math.ceil(len(users) / least)))
    if len(users) <= step or request.visitors is not None:
        return [request]
    return [replace(request, users=users[at : at + step]) for at in range(0, len(users), step)]


def with_progress(blocks: list[Request]) -> Iterable[Request]:
    """Show a bar on a terminal while several blocks are gone through."""
    return tqdm(blocks, unit="block", disable=len(blocks) < 2 or None, leave=False)


def in_blocks(request: Request) -> Iterable[Request]:
    """Return `blocks_of` the request, `with_progress`."""
    return with_progress(blocks_of(request))


def ids_in(words: list[str], known: Vocabulary) -> list[str]:
    """Return the ids in a flag's words. Commas separate them, except within a known id."""
    ids = []
    for word, code in zip(words, known.codes(words), strict=True):
        ids += [word] if code >= 0 else comma_list(word)
    return ids


def read_ids(
    path: str, role: str, engine: Engine, *, pairs: bool = False, timed: bool = False
) -> Any:
    """Read the ids of users or of items from a file, whose columns may be named as the log's were.

    Args:
        role: "user" or "item".
        pairs: If the file names users too, return a frame of events.
        timed: The rows are clicks, so their times are read and repeated ids are kept.
    """
    detected = (engine.notes.reading or {}).get("detected", {})
    every_table = read_tables(path, role, list(detected.values()), None)
    tables = [table for table in every_table if len(table.data)]
    if not tables:
        return []

    def column(names: list[str], wanted: str) -> int | None:
        if detected.get(wanted) in names:
            return names.index(detected[wanted])
        return usual_column(names, wanted, f"the name {wanted}_id")

    if pairs:
        names = tables[0].data.column_names
        has_users = column(names, "user") is not None if tables[0].has_header else len(names) > 1
        if has_users:
            # Candidates and exclusions are no clicks, whatever a column of labels or kinds says.
            options: dict[str, Any] = (
                {} if timed else dict.fromkeys(("time", "click", "event"), False)
            )
            # Whoever a question names is one person, even "guest".
            return LogReader(**options, guests=(), detected=detected).read(path).events
        if len(names) > 1:
            log.warning(
                "%s has no column named like user_id, so its items count for every user", path
            )
    ids = []
    for table in tables:
        names = table.data.column_names
        # A file's only column may have any name, unless the name says that it is of the other role.
        other_role = "user" if role == "item" else "item"
        is_only_column = len(names) == 1 and column(names, other_role) is None
        place = column(names, role) if table.has_header and not is_only_column else 0
        if place is None:
            raise DataError(
                f"{table.name} has no {role} column among {quote_values(names)}: name it {role}_id"
            )
        found = table.cells(place)
        if found.null_count:
            warn(f"rows left out of {table.name}: {found.null_count:,} (no {role} id)")
        ids += cells.as_ids(found.drop_null(), role, from_text=table.is_text).tolist()
    return ids if timed else pd.Series(ids).unique().tolist()
