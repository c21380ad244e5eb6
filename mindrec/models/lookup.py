"""Looking up the raw ids of a request, to build a `Query` in integer codes."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.events import as_events, as_frame, as_pairs, is_frame, require_unicode
from mindrec.data.features import Features, check_features
from mindrec.data.ids import (
    Vocabulary,
    as_id_list,
    canonical_text,
    is_missing,
    narrowed,
    visitor_token,
)
from mindrec.data.interactions import Interactions
from mindrec.data.merging import in_time_order
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.visitors import is_token
from mindrec.errors import DataError, quote_values, warn
from mindrec.limits import MAX_HISTORY, require_choice
from mindrec.ranking.pairs import union

ON_UNKNOWN = ("warn", "raise", "ignore")
# The `ids` of a query for one history that names no user.
ANONYMOUS = np.array([pd.NA], dtype=object)


class IdLookup:
    """Turns ids into codes, and treats the unknown ones as `on_unknown` says.

    `unknown` gathers the distinct ids that had no code, in the order in which they were met.
    """

    def __init__(self, on_unknown: str) -> None:
        require_choice("on_unknown", on_unknown, ON_UNKNOWN)
        self.on_unknown = on_unknown
        self.unknown: dict[Any, None] = {}

    def codes(self, codes_of: Callable[[list[Any]], np.ndarray], ids: Any, name: str) -> np.ndarray:
        """Return each id's code, or -1. `name` says in a message what the ids are."""
        ids = as_id_list(ids, name)
        codes = codes_of(ids)
        self.report([ids[row] for row in np.flatnonzero(codes < 0)], name)
        return codes

    def report(self, ids: list[Any], name: str) -> None:
        """Record these ids as unknown, and warn or raise if that was asked for."""
        unknown = dict.fromkeys(ids)
        self.unknown |= unknown
        if not unknown or self.on_unknown == "ignore":
            return
        message = f"unknown {name}: {quote_values(unknown)}"
        if self.on_unknown == "raise":
            raise DataError(message)
        warn(message)


def query_of_users(interactions: Interactions, users: Any, lookup: IdLookup) -> Query:
    """Return a row for each distinct user. An unknown user's row has no events."""
    asked = list({canonical_text(user): user for user in as_id_list(users, "users")}.values())
    codes = lookup.codes(interactions.users.codes, asked, "users")
    if len(set(codes.tolist())) < len(codes):
        # "7" and "7.0" are spelled differently, and may still be one user.
        is_first = ~pd.Index(codes).duplicated() | (codes < 0)
        asked = list(compress(asked, is_first))
        codes = codes[is_first]
    query = Query.of_users(interactions, codes)
    known = codes >= 0
    if known.all():
        return query
    require_unicode(map(canonical_text, asked), "users")
    # An array of objects keeps each id exact, where floats would round the large ones.
    ids = np.fromiter(asked, object, len(asked))
    ids[known] = query.ids[known]
    return replace(query, ids=narrowed(ids), as_stored=False)


def query_of_visitors(
    interactions: Interactions, visitors: Any, users: Any, lookup: IdLookup
) -> Query:
    """Return a row for each distinct visitor, or for each pair of a visitor and a user.

    A pair has the user's history and the visitor's, by time. Either of the two may be None. An
    unknown visitor is not reported, as everyone is one on their first page.
    """
    visitors = as_id_list(visitors, "visitors")
    users = [None] * len(visitors) if users is None else as_id_list(users, "users")
    if len(users) != len(visitors):
        raise DataError(
            f"users and visitors are taken in pairs, so they must be of one length, not "
            f"{len(users):,} and {len(visitors):,}: write None for an id that a pair lacks"
        )
    pairs = {}
    for user, visitor in zip(users, visitors, strict=True):
        token = None if is_missing(visitor) else visitor_token(visitor)
        key = token if is_missing(user) else user
        if key is None:
            raise DataError("each pair of users and visitors needs at least one of the two ids")
        pairs[interactions.users.spelling(key), token] = key, visitor
    keys = [key for key, _ in pairs.values()]
    require_unicode(map(canonical_text, keys), "users")
    codes = interactions.users.codes(keys)
    unknown = compress(keys, codes < 0)
    lookup.report([key for key in unknown if not is_token(key)], "users")
    query = Query.of_users(interactions, codes)
    ids = np.fromiter(keys, object, len(keys))
    ids[codes >= 0] = query.ids[codes >= 0]
    given = np.fromiter((visitor for _, visitor in pairs.values()), object, len(keys))
    query = replace(query, ids=narrowed(ids), visitors=given, as_stored=bool((codes >= 0).all()))
    if all(user is None for user in users):
        return query

    others = interactions.users.codes([token or "" for _, token in pairs])
    others[others == codes] = -1
    if (others < 0).all():
        return query
    anonymous = Query.of_users(interactions, others).histories
    if anonymous.event_count:
        query = replace(query, histories=in_time_order(query.histories, anonymous), as_stored=False)
    rejected = interactions.rejected(others)
    return query.excluding(rejected) if rejected.event_count else query


def query_of_people(
    interactions: Interactions, users: Any, visitors: Any, lookup: IdLookup
) -> Query:
    """Return the query for stored users, for visitors, or for pairs of the two."""
    if visitors is None:
        return query_of_users(interactions, users, lookup)
    return query_of_visitors(interactions, visitors, users, lookup)


def query_of_history(interactions: Interactions, history: Any, lookup: IdLookup) -> Query:
    """Return one row for a list of items, or a row for each user of an events frame."""
    if not is_frame(history):
        clicks = _encode_clicks(interactions, history, "history", lookup)
        return Query(ANONYMOUS, np.array([-1]), clicks)
    events = as_events(history, "history", allow_empty=True)
    users = Vocabulary(events["user_id"].unique())
    histories = _encode_events(interactions, events, users, "history", lookup)
    query = Query(users.ids.to_numpy(), interactions.users.codes(users.ids), histories)
    return query.excluding(interactions.rejected_in(events, users))


def with_context(query: Query, context: Any, interactions: Interactions, lookup: IdLookup) -> Query:
    """Add clicks after the histories: a list to every user's, or a frame's events to their own."""
    if is_frame(context):
        events = as_events(context, "context", allow_empty=True)
        users = _users_of(query, "context")
        added = _encode_events(interactions, events, users, "context", lookup)
        query = query.excluding(interactions.rejected_in(events, users))
    else:
        clicks = _encode_clicks(interactions, context, "context", lookup)
        added = clicks.take(np.zeros(len(query), np.int64))
    return replace(query, histories=query.histories.join(added), as_stored=False)


def own_items(
    query: Query, frame: Any, name: str, interactions: Interactions, lookup: IdLookup
) -> Sequences:
    """Return the distinct items that a frame of `user_id` and `item_id` gives each row."""
    frame = as_pairs(frame, name)
    rows = _users_of(query, name).codes(frame["user_id"])
    ids = frame["item_id"][rows >= 0]
    rows = rows[rows >= 0]
    items = interactions.item_codes(ids)
    known = items >= 0
    lookup.report(ids[~known].unique().tolist(), name)
    return union([Sequences.from_pairs(rows[known], items[known], len(query))])


def with_profiles(query: Query, frame: Any, fitted: Features) -> Query:
    """Give the users the frame's profiles, encoded as the `fitted` ones are.

    A history without a user takes the frame's only row, which needs no id.
    """
    ids = query.ids
    if ids is ANONYMOUS:
        frame = as_frame(frame, "user_features")
        if len(frame) != 1:
            raise DataError(
                f"user_features for one anonymous history must have one row, not {len(frame)}"
            )
        ids = np.array([0])
        frame = frame.assign(user_id=0)
    frame = check_features(frame, "user_id")
    fitted.require_known_columns(frame, "user_id")
    users = Vocabulary(frame["user_id"])
    rows = users.codes(ids)
    without_rows = fitted.take(np.zeros(0, np.int64))
    profiles = without_rows.merged(frame, "user_id", users).take(rows)
    return replace(query, profiles=profiles, has_profile=rows >= 0, as_stored=False)


def _encode_clicks(interactions: Interactions, ids: Any, name: str, lookup: IdLookup) -> Sequences:
    """Return a list of item ids as one history, which ends at the model's newest time."""
    ids = as_id_list(ids, name)
    _require_short(len(ids))
    codes = interactions.item_codes(ids)
    is_known = codes >= 0
    if not is_known.all():
        lookup.report(list(compress(ids, ~is_known)), f"items in the {name}")
        codes = codes[is_known]
    return interactions.as_newest(Sequences(codes, np.array([0, len(codes)])))


def _encode_events(
    interactions: Interactions, events: pd.DataFrame, users: Vocabulary, name: str, lookup: IdLookup
) -> Sequences:
    """Return a history for each of `users`, without the items that the model does not know."""
    clicks = interactions.encode(events, users)
    _require_short(clicks.lengths.max(initial=0))
    if (clicks.items < 0).any():
        asked = events["item_id"][users.codes(events["user_id"]) >= 0]
        lookup.codes(interactions.item_codes, asked.unique(), f"items in the {name}")
    return clicks.keep(clicks.items >= 0)


def _require_short(length: int) -> None:
    if length > MAX_HISTORY:
        raise DataError(
            f"a history may have {MAX_HISTORY:,} clicks, not {length:,}: pass the newest"
        )


def _users_of(query: Query, name: str) -> Vocabulary:
    """Return a vocabulary in which each user's code is their row in the query."""
    if query.ids is ANONYMOUS:
        raise DataError(f"a history without a user takes {name} as a list of items, not as a frame")
    if query.visitors is not None and pd.Index(query.ids).has_duplicates:
        raise DataError(f"a frame of {name} can't tell one user's visitors apart: ask them apart")
    if query.ids.dtype.kind == "i":
        return Vocabulary(query.ids)
    return Vocabulary([canonical_text(user) for user in query.ids])
