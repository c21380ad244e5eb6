"""The store's tables. Their names have a prefix, so that they can share a database."""

import json
import re
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa

_ESCAPES = {"\0": "\x010", "\x01": "\x011"}
_ESCAPED = re.compile("\x01(?:([01])|u([0-9a-f]{6}))")
_NOT_ASCII = re.compile("[^\0-\x7f]")

# Python's codec for each engine whose database has an encoding that lacks some characters.
NARROW_CODECS: WeakKeyDictionary[sa.Dialect, str] = WeakKeyDictionary()


class _Text(sa.TypeDecorator[str]):
    """Any text. What PostgreSQL can't hold is escaped: NUL, and what its encoding lacks."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if not value:
            return value
        value = value.replace("\x01", _ESCAPES["\x01"]).replace("\0", _ESCAPES["\0"])
        if value.isascii() or dialect not in NARROW_CODECS:
            return value
        return _NOT_ASCII.sub(partial(_as_storable, NARROW_CODECS[dialect]), value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value and "\x01" in value:
            return _ESCAPED.sub(lambda match: chr(int(match[1] or match[2], 16)), value)
        return value


def _as_storable(codec: str, match: re.Match[str]) -> str:
    character = match[0]
    is_held = character.encode(codec, "ignore").decode(codec) == character
    return character if is_held else f"\x01u{ord(character):06x}"


class _Json(sa.TypeDecorator[Any]):
    """JSON as plain text, in which both databases keep every number exact."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


# SQLite's INTEGER has 64 bits, and as a primary key it needs no index of its own.
_Revision = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# In the `info` of a column or a table, the first format that has it. An older store gets it with
# its next write.
SINCE = "since"
# In the `info` of a column: it keeps its first value when its row is replaced.
IS_FIXED = "is_fixed"

metadata = sa.MetaData()

# One row, which each writer locks until it commits.
state = sa.Table(
    "mindrec_state",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("revision", _Revision, nullable=False),  # the last number that was given out
    sa.Column("writer", sa.Text, nullable=False),  # who took it
    sa.Column("pruned", _Revision, nullable=False),  # the last revision that was deleted for age
    sa.Column("erasure_keys", _Json, nullable=False),
    sa.Column("attribute_types", _Json, nullable=False),
    # For each refused night, the revisions of its first event and of its being set aside.
    sa.Column("refusals", _Json, nullable=False),
    sa.Column("moved_to", _Text),
)

writers = sa.Table(
    "mindrec_writers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("revision", _Revision, nullable=False, index=True),  # of its last write
)

cells = sa.Table(
    "mindrec_item_cells",
    metadata,
    sa.Column("attribute", _Text, primary_key=True),
    sa.Column("item_id", _Text, primary_key=True),
    sa.Column("value", _Text),
    sa.Column("type", sa.Text, nullable=False),  # Arrow's name for it
    sa.Column("written", sa.Double, nullable=False),  # Unix seconds, like every real time here
    sa.Column("revision", _Revision, nullable=False, index=True),
    # When its item arrived, if the catalogue lacked it then.
    sa.Column("arrived", sa.Double, info={SINCE: 4, IS_FIXED: True}),
    sqlite_with_rowid=False,
)

erasures = sa.Table(
    "mindrec_erasures",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("salt", sa.Text, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("time", _Json),
    sa.Column("erased_at", sa.Double, nullable=False),
    sa.Column("revision", _Revision, nullable=False, index=True),
)


def _visitor() -> sa.Column:
    """Declares the token of a row's visitor, if it has a user too. Otherwise `user_id` holds it."""
    return sa.Column("visitor", _Text, info={SINCE: 4})


def _live_table(name: str, *columns: sa.Column) -> sa.Table:
    """Declares a table for what the site reports about its users."""
    return sa.Table(
        name,
        metadata,
        sa.Column("revision", _Revision, primary_key=True, autoincrement=False),
        sa.Column("user_id", _Text, nullable=False),
        *columns,
        sa.Column("time", _Json),  # on the model's clock
        sa.Column("own_time", sa.Boolean, nullable=False),
        sa.Column("list_id", _Text),
        sa.Column("received", sa.Double, nullable=False),
        # Recognises a row that is sent again. Only a row with an id or its own time has one.
        sa.Column("repeat_key", sa.Text, unique=True),
        sa.Column("id_hash", sa.BigInteger, info={SINCE: 4}),  # of its event_id
    )


events = _live_table(
    "mindrec_events",
    sa.Column("item_id", _Text, nullable=False),
    sa.Column("kind", _Text, nullable=False),
    sa.Column("value", sa.Double),
    sa.Column("set_aside", sa.Boolean, nullable=False, default=False),
    _visitor(),
)

# Servers count these events whenever they look at the store.
sa.Index(
    "mindrec_events_set_aside",
    events.c.revision,
    sqlite_where=events.c.set_aside == sa.true(),
    postgresql_where=events.c.set_aside,
)

impressions = _live_table("mindrec_impressions", sa.Column("item_ids", _Json, nullable=False))

lists = sa.Table(
    "mindrec_lists",
    metadata,
    sa.Column("list_id", _Text, primary_key=True),
    sa.Column("served", sa.Double, nullable=False, index=True),
    sa.Column("user_id", _Text),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("arm", sa.Text, nullable=False),
    sa.Column("share", sa.Double, nullable=False),
    sa.Column("route", sa.Text, nullable=False),
    sa.Column("item_ids", _Json, nullable=False),
    sa.Column("explored", _Json, nullable=False),
    _visitor(),
    # With the share, these identify the A/B test that the server was running, if any.
    sa.Column("challenger", _Text, info={SINCE: 4}),
    sa.Column("seed", sa.BigInteger, info={SINCE: 4}),
    sa.Column("placement", _Text, info={SINCE: 4}),
    # The placement's own A/B test, if it ran one, with the list's arm in it and that arm's share.
    sa.Column("placement_test", _Text, info={SINCE: 4}),
    sa.Column("placement_arm", sa.Text, info={SINCE: 4}),
    sa.Column("placement_share", sa.Double, info={SINCE: 4}),
)

# Every change of a placement is a row, which is never altered.
placements = sa.Table(
    "mindrec_placements",
    metadata,
    sa.Column("name", _Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),  # `Placement.revision`
    sa.Column("settings", _Json),
    sa.Column("written", sa.Double, nullable=False),
    sa.Column("undo_to", sa.Integer),
    sa.Column("revision", _Revision, nullable=False, index=True),
    info={SINCE: 4},
)

challengers = sa.Table(
    "mindrec_challengers",
    metadata,
    sa.Column("folder", _Text, primary_key=True),
    sa.Column("training_id", sa.Text, primary_key=True),
    sa.Column("cursor", _Json, nullable=False),  # the live events that its version holds
    sa.Column("used", sa.Double, nullable=False),
)

# At most one row, which is an `UpdateState`.
updates = sa.Table(
    "mindrec_updates", metadata, sa.Column("state", _Json, nullable=False), info={SINCE: 4}
)

# The console's logins that were ended, until their cookies would have expired.
logouts = sa.Table(
    "mindrec_logouts",
    metadata,
    sa.Column("login", sa.Text, primary_key=True),
    sa.Column("expires", sa.Double, nullable=False),
    info={SINCE: 4},
)

# The columns are the fields of `WatchedFile`.
watched_files = sa.Table(
    "mindrec_watched_files",
    metadata,
    sa.Column("name", _Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("modified", sa.BigInteger, nullable=False),
    sa.Column("version", sa.Integer),
    sa.Column("problem", _Text),
    info={SINCE: 4},
)
