"""Reading back what a folder holds: all of its events, or everything about one person."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import sqlalchemy as sa
import torch

from mindrec.data import archived
from mindrec.data.batch import NO_EVENTS, Batch, Events
from mindrec.data.erasures import Erasures
from mindrec.data.events import moments_of
from mindrec.data.ids import Vocabulary, canonical_text, is_missing, parse_ids, visitor_token
from mindrec.data.linking import links_of
from mindrec.data.read_back import kind_names, written_times
from mindrec.data.sequences import CLICKED
from mindrec.data.times import Time, listed, unix_nanoseconds
from mindrec.data.visitors import are_tokens
from mindrec.engine import Engine
from mindrec.errors import DataError, ModelError
from mindrec.state import apply
from mindrec.storage import facts, tables
from mindrec.storage.archive import read_archive
from mindrec.storage.erasing import ABOUT_PEOPLE, Traces, is_before
from mindrec.storage.facts import ModelPath, Url
from mindrec.storage.folder import CHECKPOINTS, REPORT, has_model, model_folder
from mindrec.storage.saving import load_model
from mindrec.storage.store import Store
from mindrec.storage.versions import Contents, events_cursor, read_contents

Record = dict[str, Any]

# The part of a person's export that each table of a model and of the store goes to.
_MODEL_PARTS = {
    "histories": "events",
    "negatives": "negative_events",
    "misdated": "misdated_events",
    "impressions": "impressions",
}
_STORE_PARTS = dict(
    zip(ABOUT_PEOPLE, ("stored_events", "stored_impressions", "lists"), strict=True)
)
PARTS = (
    *_MODEL_PARTS.values(),
    "archived_events",
    *_STORE_PARTS.values(),
    "links",
    "features",
    "interests",
    "erasures",
    "unread_files",
)


def export_events(path: ModelPath, *, store: str | None = None) -> pd.DataFrame:
    """Returns all events that a model folder holds, oldest first, as `fit` takes them.

    Those are its archive, the events of the serving version, and the live events that wait for an
    update. Events that are set aside are left out.

    Args:
        path: The model folder.
        store: The URL of its store, as for `Recommender.load`.

    Returns:
        A frame of `user_id` and `item_id`, and as far as the log has them `visitor_id`, `timestamp`
        and `event`. Anonymous events have a token as their `visitor_id`, and no `user_id`.

    Raises:
        ConfigError: If `path` is a URL, or `store` is not one.
        ModelError: If the folder holds no model or is damaged, or its store can't be reached.
    """
    folder = model_folder(path)
    log = load_model(folder, torch.device("cpu"), "exact", store)[0].engine.interactions
    events = archived.all_events(log)

    def read(contents: Contents) -> list[pd.DataFrame]:
        # A `forget` that was cut off has not reached the archive yet.
        unapplied = log.erasures - contents.erasures()
        return [archived.without_forgotten(rows, unapplied) for rows in read_archive(contents)]

    parts = read_contents(folder, read)
    own = archived.as_plain_text(archived.plain_rows(log, events))
    kinds = {each["timestamp"].dtype.kind == "M" for each in [*parts, own] if "timestamp" in each}
    if len(kinds) > 1:
        raise ModelError(
            f"{folder} has events with dates and events with numbers as their times: read its "
            "archive-*.parquet files, and convert them"
        )
    if parts:
        older = pd.concat(parts)
        # After a rollback or a new `fit`, the model holds some of these again.
        parts = [older[archived.unmatched(older, archived.archive_rows(log, events))]]
    rows = pd.concat([*parts, own]).drop(columns=archived.RETIRED_AT, errors="ignore")
    if "timestamp" in rows:
        rows["timestamp"] = rows["timestamp"].fillna(rows["timestamp"].min())
        rows = rows.sort_values("timestamp", kind="stable")
    rows = rows.reset_index(drop=True)
    places, owners = pd.factorize(rows["user_id"])
    is_anonymous = are_tokens(owners)[places]
    rows.insert(1, "visitor_id", rows["user_id"].where(is_anonymous))
    rows["user_id"] = rows["user_id"].mask(is_anonymous)
    for name, ids in (("user_id", log.users), ("item_id", log.items)):
        if ids.holds_numbers:
            rows[name] = pd.arrays.ArrowExtensionArray(parse_ids(pa.array(rows[name], pa.string())))
    return rows.dropna(axis=1, how="all")


def export_person(
    user: Any,
    visitor: Any,
    folder: Path | None,
    store: Store | Url = None,
    engine: Engine | None = None,
    retired: Iterable[pd.DataFrame] = (),
) -> dict[str, Any]:
    """Returns all that is held about a user or a visitor; see `Recommender.export_user`.

    Args:
        folder: The folder to search, with its store and its challengers' folders.
        engine: A model in memory to search too, and `retired` are its events that wait for a save.
    """
    person = _Person(user, visitor)
    if engine is not None:
        person.add_links(links_of(engine.interactions))
        person.add_model(engine)
        person.add_erasures(engine.interactions.erasures)
    person.add_archive(retired)
    if folder is None or not folder.exists():
        return person.export()
    if isinstance(store, Store):
        person.add_folders(folder, store)
    else:
        with facts.open_store(folder, store) as opened:
            person.add_folders(folder, opened)
    return person.export()


class _Person:
    """Collects what is held about one user or visitor. A record that several places have is one."""

    def __init__(self, user: Any, visitor: Any) -> None:
        if (user is None) == (visitor is None):
            raise DataError("an export needs either a user or a visitor")
        given = visitor if user is None else user
        if not pd.api.types.is_scalar(given) or is_missing(given):
            raise DataError(f"an export needs one id, not {given!r:.60}")
        self._is_visitor = user is None
        self._given = canonical_text(given)
        self._id = visitor_token(visitor) if user is None else self._given
        # An erasure recognises an id however it is spelled. This one is never stored.
        self._matcher = Erasures.of_users([self._id], None)
        self._parts: dict[str, Counter[str]] = {name: Counter() for name in PARTS}
        # For each of the person's visitors, the time and the user of its links to anyone.
        self._links: dict[str, set[tuple[Time, str]]] = defaultdict(set)

    def export(self) -> dict[str, Any]:
        """Returns the records of each part, oldest first."""
        parts = {name: list(map(json.loads, each.elements())) for name, each in self._parts.items()}
        for records in parts.values():
            records.sort(key=lambda record: _sort_key(record.get("timestamp")))
        return {"visitor_id" if self._is_visitor else "user_id": self._given, **parts}

    def add_folders(self, main: Path, store: Store) -> None:
        """Searches a folder, and those that have been its challengers, as `forget` does."""
        self._add_folder(main, store)
        for folder in sorted({each.folder for each in store.challengers()} - {main.resolve()}):
            if has_model(folder):
                with facts.own_store(folder, store) as own:
                    self._add_folder(folder, own)

    def add_links(self, links: Events) -> None:
        """Notes the links that lead to or from the person, and any others of those visitors."""
        if links.visitors is None:
            return
        side = links.visitors if self._is_visitor else links.users
        is_own = np.isin(side.places, list(self._matcher.find(side.values)))
        places = links.visitors.places
        shared = links.take(np.isin(places, places[is_own]))
        visitors = shared.visitors.tolist() if shared.visitors else []
        columns = (visitors, shared.listed_times(), shared.users.tolist())
        for visitor, moment, user in zip(*columns, strict=True):
            self._add_link(visitor, moment, str(user))

    def add_model(self, engine: Engine) -> None:
        """Takes the person's rows of a model's tables."""
        log = engine.interactions
        code = log.users.codes([self._id])
        if code[0] < 0:
            return
        for name, table in log.tables().items():
            own = table.take(code)
            columns = {
                "item_id": list(map(str, log.items.ids_of(own.items))),
                "timestamp": written_times(log, own),
            }
            if name == "impressions":
                columns["click"] = own.marked(CLICKED).tolist()
            else:
                columns["event"] = [kind or None for kind in kind_names(log, own)]
            self._add(_MODEL_PARTS[name], _records(columns))
        features = engine.trained.user_features
        if code[0] < features.rows:
            cells = {name: column[code[0]].as_py() for name, column in features.columns.items()}
            known = {name: cell for name, cell in cells.items() if cell is not None}
            self._add("features", [known] if known else [])
        stored = engine.stored_interests
        if stored is not None and stored.holds(code)[0]:
            self._add("interests", [{"vectors": stored.of_accounts(code)[0].tolist()}])

    def add_archive(self, parts: Iterable[pd.DataFrame]) -> None:
        """Takes the person's rows of an archive."""
        records = []
        for rows in parts:
            ids = np.asarray(rows["user_id"].unique(), object)
            own = rows[rows["user_id"].isin(ids[list(self._matcher.find(ids))])]
            times = moments_of(own)
            records += _records(
                {
                    "item_id": own["item_id"].tolist(),
                    "timestamp": [None] * len(own) if times is None else _in_iso(times),
                    "event": [None if pd.isna(kind) else kind for kind in own["event"]],
                }
            )
        self._add("archived_events", records)

    def add_erasures(self, erasures: Erasures) -> None:
        """Notes when the person was forgotten, which is kept with a hash of their id."""
        self._add("erasures", [each._asdict() for each in erasures.find([self._id]).values()])

    def _add_folder(self, folder: Path, store: Store) -> None:
        def add_contents(contents: Contents) -> None:
            links = [contents.links_of(fields) for fields in contents.models()]
            for each in links:
                self.add_links(each)
            self._add_store(store.traces(self._matcher, dict.fromkeys(self._links)))
            self.add_erasures(contents.erasures() | store.erasures())
            for fields in contents.models():
                if (contents.ids_of(fields, "user").codes([self._id, *self._links]) >= 0).any():
                    stored = contents.bare_model(fields)
                    logins = self._logins(store, events_cursor(fields))
                    # An older version may hold the person's events under a visitor's token.
                    self.add_model(apply(stored.engine, Batch(logins, links=self._own(links))))
            self.add_archive(read_archive(contents))

        read_contents(folder, add_contents)
        names = [name for name in (REPORT, *CHECKPOINTS) if (folder / name).exists()]
        self._add("unread_files", [{"name": name} for name in names])

    def _own(self, links: list[Events]) -> Events:
        """Returns the links of the person's visitors, among those of some models."""
        own = [NO_EVENTS]
        for each in links:
            if each.visitors is not None:
                is_own = Vocabulary(list(self._links)).codes(each.visitors.values) >= 0
                own.append(each.take(is_own[each.visitors.places]))
        return Events.stack(own)

    def _logins(self, store: Store, cursor: dict[str, int]) -> Events:
        """Returns the events after a cursor by anyone who has logged in from those visitors."""
        users = {user for links in self._links.values() for _, user in links}
        return store.logins_since(cursor, Erasures.of_users(users, None)) if users else NO_EVENTS

    def _add_store(self, traces: Traces) -> None:
        for visitor, logins in traces.logins.items():
            for login in logins:
                self._add_link(visitor, login.time, login.user_id)
        for table, rows in traces.rows.items():
            own = [row._asdict() for row in rows if self._owns(row, traces)]
            self._add(_STORE_PARTS[table], own)
        if self._is_visitor:
            lists = [row for row in traces.rows[tables.lists] if row.visitor in traces.people]
            self._add("links", [{"visitor": self._id, "timestamp": row.served} for row in lists])

    def _owns(self, row: sa.Row, traces: Traces) -> bool:
        """Says whether a stored row is the person's, and not someone else's at their computer."""
        owner = traces.next_user(row)
        if owner is None:
            links = sorted(self._links.get(row.user_id, ()), key=lambda link: _sort_key(link[0]))
            owner = next((user for moment, user in links if is_before(row, moment)), row.user_id)
        return self._is(owner)

    def _add_link(self, visitor: str, moment: Time, user: str) -> None:
        self._links[visitor].add((moment, user))
        # A visitor's export does not say who logged in, as that may be someone else.
        if self._is(visitor) or self._is(user):
            written = (
                pd.Timestamp(moment).round("us").isoformat() if isinstance(moment, str) else moment
            )
            self._add("links", [{"visitor": visitor, "timestamp": written}])

    def _is(self, person: str) -> bool:
        return bool(self._matcher.find([person]))

    def _add(self, part: str, records: list[Record]) -> None:
        self._parts[part] |= Counter(map(json.dumps, records))


def _records(columns: dict[str, Any]) -> list[Record]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _in_iso(times: np.ndarray) -> list[Time]:
    """Writes times as a model's clock does."""
    if times.dtype.kind == "M":
        return [each.isoformat() for each in pd.DatetimeIndex(times)]
    return listed(times)


def _sort_key(moment: Time) -> float:
    """Puts what has no time last."""
    if moment is None:
        return np.inf
    return unix_nanoseconds(moment) or (0 if isinstance(moment, str) else moment)
