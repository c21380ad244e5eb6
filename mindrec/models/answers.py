"""Answers to encoded requests, as frames of raw ids, for Python, the commands and the server."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from mindrec.data.events import as_frame, as_pairs, is_frame, tokens_of
from mindrec.data.ids import Vocabulary
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.data.visitors import is_token
from mindrec.engine import Engine
from mindrec.errors import ConfigError, DataError, quote_values, warn
from mindrec.limits import require_memory
from mindrec.models.lookup import IdLookup
from mindrec.models.request import AUDIENCE_SIZE, OPTIONS, EncodedRequest, Request, Texts
from mindrec.questions.audience import audience_of
from mindrec.questions.explanations import named_clicks
from mindrec.questions.finding import matching_items
from mindrec.questions.interests import click_weights
from mindrec.questions.shelves import Shelf, shelves_of
from mindrec.questions.terms import reasons_for, terms_of
from mindrec.ranking.exploration import EXPLORED
from mindrec.ranking.listing import BYTES_PER_RESULT, Ranker, blocks, make_lists
from mindrec.ranking.pins import PINNED
from mindrec.ranking.rules import Options
from mindrec.ranking.scorers import VectorScorer
from mindrec.ranking.whens import VECTORS
from mindrec.retrieval.index import Lists

COLUMNS = pd.Index(["user_id", "item_id", "score", "rank", "interest"])
MIN_LIVE_EFFECT = 0.1  # in units of the score
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


def recommend(ranker: Ranker, asked: EncodedRequest) -> pd.DataFrame:
    """Answer `Recommender.recommend`."""
    ranker = ranker.view(asked.options.when, asked.options.for_accounts)
    return frame_of(ranker, asked, asked.lists(ranker.lists))


def frame_of(ranker: Ranker, asked: EncodedRequest, lists: Lists) -> pd.DataFrame:
    """Return a request's lists as `recommend` gives them."""
    ranker = ranker.view(asked.options.when, asked.options.for_accounts)
    return with_attributes(_list_frame(ranker, asked, lists), ranker, asked.attributes)


def explain(
    engine: Engine, asked: EncodedRequest, clicks: int | None, reasons: bool
) -> pd.DataFrame:
    """Answer `Recommender.explain`."""
    if asked.options_by_row:
        return _row_by_row(lambda one: explain(engine, one, clicks, reasons), asked)
    engine = engine.view(asked.options.when, asked.options.for_accounts)
    lists = engine.lists(asked.query, asked.options)
    listed = _list_frame(engine, asked, lists)
    columns = [*listed, "clicked_item_id", "age", "weight"]
    listed["row"] = np.nonzero(lists.items >= 0)[0]
    named = named_clicks(engine, asked.query, lists, asked.options.when, clicks)
    if reasons:
        listed["reason"] = _reasons(engine, asked, lists, named)
        columns.append("reason")
    named["rank"] += asked.options.offset
    items = engine.interactions.items
    named["clicked_item_id"] = items.ids_of(named["item"].to_numpy())
    # A popular item has no click. Without nullable types, that gap would turn the ids into floats.
    named["age"] = named["age"].astype("Int64")
    if items.is_integer:
        named["clicked_item_id"] = named["clicked_item_id"].astype("Int64")
    rows = listed.merge(named, how="left", on=["row", "rank"])
    return with_attributes(rows[columns], engine, _fitting_attributes(asked, columns))


def _row_by_row(
    answer: Callable[[EncodedRequest], pd.DataFrame], asked: EncodedRequest
) -> pd.DataFrame:
    """Answer each user apart, since a placement's rules differ between them."""
    rows = np.arange(len(asked.query))[:, None]
    return pd.concat([answer(asked.take(row)) for row in rows], ignore_index=True)


def _reasons(engine: Engine, asked: EncodedRequest, lists: Lists, named: pd.DataFrame) -> list[str]:
    """Return each listed item's reason in words, which ends with the click that did most for it."""
    # A live score is often all trend, and then no click deserves to be called its reason.
    least_effect = MIN_LIVE_EFFECT if engine.is_live else 0
    on_offer = engine.rules.on_offer(named["item"].to_numpy(), asked.options.embargo)
    strongest = named[on_offer & (named["effect"] > least_effect)].drop_duplicates(["row", "rank"])
    places = zip(strongest["row"], strongest["rank"], strict=True)
    click_titles = dict(zip(places, engine.rules.titles(strongest["item"].to_numpy()), strict=True))
    rows, columns = np.nonzero(lists.items >= 0)
    titles = engine.rules.titles(lists.items[rows, columns])
    reasons = reasons_for(engine, asked.query, Sequences.from_table(lists.items), asked.options)
    for phrases, row, column, title in zip(reasons, rows, columns, titles, strict=True):
        if lists.interests[row, column] == EXPLORED:
            phrases.insert(0, "few have seen it yet")
        if lists.interests[row, column] == PINNED:
            phrases[:] = ["pinned"]
        click_title = click_titles.get((row, column + 1), title)
        is_named = any(phrase.endswith(f" {click_title}") for phrase in phrases)
        if click_title != title and not is_named:
            phrases.append(f"goes with {click_title}")
    return ["; ".join(phrases) for phrases in reasons]


def interests(engine: Engine, query: Query, clicks: int | None) -> pd.DataFrame:
    """Answer `Recommender.interests`."""
    query = engine.for_network(query)
    weights = click_weights(engine, query, clicks)
    whose = query.id_columns(weights.pop("row").to_numpy())
    weights["item"] = engine.interactions.items.ids_of(weights["item"].to_numpy())
    return pd.DataFrame(whose, weights.index).join(weights.rename(columns={"item": "item_id"}))


def shelves(engine: Engine, asked: EncodedRequest) -> pd.DataFrame:
    """Answer `Recommender.shelves`."""
    if asked.options_by_row:
        return _row_by_row(lambda one: shelves(engine, one), asked)
    engine = engine.view(asked.options.when, asked.options.for_accounts)
    found = shelves_of(engine, asked.query, asked.options)
    lists = Lists.empty(len(found), asked.options.k)
    for number, shelf in enumerate(found):
        interest = np.where(shelf.is_pinned, PINNED, shelf.interest)
        lists.put(number, Lists(shelf.items, shelf.scores, interest))
    rows = np.array([shelf.row for shelf in found], np.int64)
    centres = np.array([shelf.centre for shelf in found], np.int64)
    titles = engine.rules.titles(centres)
    is_personalised = engine.is_personalised(asked.query)[rows]
    items = engine.interactions.items
    centre_ids = pd.Series(items.ids[centres], dtype="Int64" if items.is_integer else object)
    headings = pd.DataFrame(
        {
            "shelf": np.arange(len(rows)) - np.searchsorted(rows, rows) + 1,
            "label": list(map(_label, found, titles, is_personalised)),
            "label_item_id": centre_ids.mask(centres < 0),
            "category": pd.Series([shelf.category for shelf in found], dtype=object),
        }
    )
    listed = _list_frame(engine, asked._replace(query=asked.query.take(rows)), lists)
    shelf_of_row = np.nonzero(lists.items >= 0)[0]
    listed = listed.join(headings.take(shelf_of_row).reset_index(drop=True))
    return with_attributes(listed, engine, _fitting_attributes(asked, listed))


def _label(shelf: Shelf, centre_title: str, is_personalised: bool) -> str:
    if shelf.centre < 0:
        return "Picked for you" if is_personalised else "Popular"
    return f"{centre_title} · {shelf.category}" if shelf.category else centre_title


def score(engine: Engine, pairs: Any, request: Request) -> pd.DataFrame:
    """Answer `Recommender.score`."""
    frame = as_frame(pairs, "pairs")
    checked = as_pairs(frame, "pairs")
    if "visitor_id" in frame:
        user_rows, request = _asking_visitors(checked, request)
        frame = frame.assign(item_id=checked["item_id"])
    else:
        user_rows, users = pd.factorize(checked["user_id"])
        request = replace(request, users=users)
        frame = checked
    asked = request.encode(engine)
    engine = engine.view(asked.options.when, asked.options.for_accounts)
    items = engine.interactions.item_codes(frame["item_id"])
    IdLookup(request.on_unknown).report(frame["item_id"][items < 0].unique().tolist(), "items")
    known = np.flatnonzero(items >= 0)
    # Grouped by user, these are the rows of the frame that can be scored.
    frame_rows = Sequences.from_pairs(user_rows[known], known, len(asked.query))
    known_pairs = Sequences(items[frame_rows.items], frame_rows.offsets)
    terms = {}
    for name, values in terms_of(engine, asked.query, known_pairs, asked.options).items():
        terms[name] = np.full(len(frame), np.nan, np.float32)
        terms[name][frame_rows.items] = values
    return frame.assign(score=np.sum(list(terms.values()), axis=0), **terms)


def _asking_visitors(frame: pd.DataFrame, request: Request) -> tuple[np.ndarray, Request]:
    """Return the request for a frame's distinct users and visitors, and each row's place in it."""
    places, tokens = tokens_of(frame["visitor_id"])
    visitors = np.append(tokens, "")[places]
    rows, pairs = pd.factorize(pd.Series(zip(frame["user_id"], visitors, strict=True)))
    users = [None if is_token(user) else user for user, _ in pairs]
    has_users = any(user is not None for user in users)
    asked = [visitor for _, visitor in pairs]
    return rows, replace(request, users=users if has_users else None, visitors=asked)


@torch.inference_mode()
def similar_items(
    engine: Engine, items: Any, request: Request, viewer: Query | None = None
) -> pd.DataFrame:
    """Answer `Recommender.similar_items`. `viewer` replaces the person whom the request names."""
    if is_frame(request.candidates) or is_frame(request.exclude):
        raise DataError(
            "similar_items takes candidates and exclude as lists of items, not as frames"
        )
    engine = engine.widest_view()
    request = replace(request, when=VECTORS.name)
    vectors, index = engine.placed_items
    lookup = IdLookup(request.on_unknown)
    attributes = request.shown(engine)
    codes = _known_items(engine, items, lookup)
    itself = Sequences.from_table(codes[:, None])
    by_row = request.options_by_row(engine, lookup, itself)
    needed = len(codes) * by_row[0].k * BYTES_PER_RESULT
    require_memory(needed, "this many similar items", "ask for fewer at a time")
    viewer = _viewer_of(engine, request) if viewer is None else viewer
    # Each item stands in for a user whose only interest it is, and who has the viewer's history.
    query = replace(viewer.take(np.zeros(len(codes), np.int64)), ids=codes).excluding(itself)

    def nearest(query: Query, excluded: Sequences, options: Options) -> Lists:
        scorer = VectorScorer(vectors, index, vectors.take(query.ids)[:, None])
        return engine.rank_by(scorer, query, excluded, options)

    asked = EncodedRequest(query, by_row[0], options_by_row=by_row if len(by_row) > 1 else ())
    lists = asked.lists(lambda query, options: make_lists(engine, query, options, nearest))
    vocabulary = engine.interactions.items
    frame = _per_item_frame(engine, codes, lists, vocabulary, ("query_item_id", "item_id"))
    if request.placement is not None:
        frame["pinned"] = lists.interests[lists.items >= 0] == PINNED
    return with_attributes(frame, engine, attributes)


def _viewer_of(engine: Engine, request: Request) -> Query:
    """Return the one person whose items `similar_items` leaves out, who may be nobody."""
    people = {name: getattr(request, name) for name in ("users", "visitors", "history")}
    if all(each is None for each in people.values()):
        return Query(np.array([-1]), np.array([-1]), Sequences.empty(1))
    viewer = Request(**people, on_unknown=request.on_unknown).for_network(engine)
    if len(viewer) != 1:
        raise DataError(
            f"similar_items leaves out what one person has seen, and got {len(viewer):,}: "
            "ask for each apart"
        )
    return viewer


def audience(engine: Engine, items: Any, request: Request) -> pd.DataFrame:
    """Answer `Recommender.audience`."""
    request = replace(request, users=[]).with_default_when(engine)
    engine = engine.view(request.when, for_accounts=True)
    lookup = IdLookup(request.on_unknown)
    # Here k counts users, so the limit on a list of items does not apply to it.
    AUDIENCE_SIZE.kind.check("k", request.k)
    options = replace(request, k=1).options(engine, lookup)
    codes = _known_items(engine, items, lookup)
    codes = _without_withdrawn(engine, codes, options)
    users = engine.interactions.users
    k = min(request.k, len(users))
    needed = len(codes) * k * BYTES_PER_RESULT
    require_memory(needed, "audiences of this size", "ask for fewer items at a time")
    lists = Lists.empty(0, k)
    if len(codes):
        lists = audience_of(engine, codes, k, options.exclude_seen, options.when)
    return _per_item_frame(engine, codes, lists, users, ("item_id", "user_id"))


def _without_withdrawn(engine: Engine, items: np.ndarray, options: Options) -> np.ndarray:
    """Return the items that are available, and warn about the others."""
    if options.eligible is None:
        return items
    is_available = options.eligible.mask[items]
    if not is_available.all():
        withdrawn = engine.interactions.items.ids[items[~is_available]].tolist()
        warn(f"no audience for items that are unpublished or withdrawn: {quote_values(withdrawn)}")
    return items[is_available]


def find_items(engine: Engine, text: str, k: int, attributes: Texts | None) -> pd.DataFrame:
    """Answer `Recommender.find_items`."""
    OPTIONS["k"].kind.check("k", k)
    view = engine.widest_view()
    codes = matching_items(engine, text, k)
    titles = pd.Series(view.rules.titles(codes), dtype=object)
    found = pd.DataFrame({"item_id": view.interactions.items.ids_of(codes), "title": titles})
    names = Request(attributes=attributes).shown(view)
    return with_attributes(found, view, tuple(name for name in names if name != "title"))


def item_vectors(engine: Engine, items: Any, on_unknown: str) -> pd.DataFrame:
    """Answer `Recommender.item_vectors`."""
    if items is None:
        codes = np.arange(engine.interactions.catalogue_size)
    else:
        codes = _known_items(engine, items, IdLookup(on_unknown))
    ids = engine.interactions.items.ids_of(codes)
    vectors = pd.Series(list(engine.table[codes].cpu().numpy()), dtype=object)
    return pd.DataFrame({"item_id": ids, "vector": vectors})


def user_vectors(engine: Engine, query: Query) -> pd.DataFrame:
    """Answer `Recommender.user_vectors`."""
    query = query.take(np.flatnonzero(engine.is_personalised(query)))

    def frame(rows: np.ndarray, interests: np.ndarray, vectors: list[np.ndarray]) -> pd.DataFrame:
        column = pd.Series(vectors, dtype=object)
        return pd.DataFrame(query.id_columns(rows) | {"interest": interests, "vector": column})

    nothing = np.zeros(0, np.int64)
    frames = [frame(nothing, nothing, [])]
    for rows in blocks(len(query), 1):
        vectors, active, _ = (part.cpu().numpy() for part in engine.interests(query.take(rows)))
        users, numbers = np.nonzero(active)
        frames.append(frame(rows[users], numbers, list(vectors[active])))
    return pd.concat(frames, ignore_index=True)


def list_columns(
    ranker: Ranker, lists: Lists, options: Options
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return each listed item's row in the query, and its columns. A missing interest is negative.

    The server builds its responses from these, since a frame would cost more than the list.
    """
    ranker = ranker.view(options.when)
    rows, places = np.nonzero(lists.items >= 0)
    columns = {
        "item_id": ranker.interactions.items.ids_of(lists.items[rows, places]),
        "score": lists.scores[rows, places],
        "rank": options.offset + places + 1,
        "interest": lists.interests[rows, places],
    }
    if options.exploration is not None:
        columns["explored"] = columns["interest"] == EXPLORED
    if options.pins is not None:
        columns["pinned"] = columns["interest"] == PINNED
    return rows, columns


def attribute_columns(
    ranker: Ranker, item_ids: Any, names: tuple[str, ...], taken: Container[str]
) -> dict[str, pa.Array]:
    """Return these attributes of these items. `taken` holds the names that the answer uses."""
    for name in names:
        if name in taken:
            raise ConfigError(
                f"the attribute {name!r} has the name of a column of the answer: "
                "store it under another"
            )
    codes = ranker.interactions.item_codes(item_ids)
    return {name: ranker.rules.values(name, codes) for name in names}


def with_attributes(frame: pd.DataFrame, ranker: Ranker, names: tuple[str, ...]) -> pd.DataFrame:
    """Return the frame with these attributes of its `item_id`."""
    if not names:
        return frame
    frame = frame.copy(deep=False)
    for name, values in attribute_columns(ranker, frame["item_id"], names, frame).items():
        frame[name] = values.to_pandas(types_mapper=_NULLABLE.get).array
    return frame


def _fitting_attributes(asked: EncodedRequest, taken: Container[str]) -> tuple[str, ...]:
    """Return the attributes to add. With a placement, one whose name is `taken` is left out.

    A placement is stored without knowing its question, and "category" suits all but `shelves`.
    """
    if asked.options.pins is None:
        return asked.attributes
    if clashing := [name for name in asked.attributes if name in taken]:
        warn(f"the answer has its own {quote_values(clashing)}, so that attribute is left out")
    return tuple(name for name in asked.attributes if name not in taken)


def _known_items(engine: Engine, items: Any, lookup: IdLookup) -> np.ndarray:
    """Return the distinct codes of the items that the model knows."""
    codes = lookup.codes(engine.interactions.item_codes, items, "items")
    return pd.unique(codes[codes >= 0])


def _list_frame(ranker: Ranker, asked: EncodedRequest, lists: Lists) -> pd.DataFrame:
    """Return the lists as the frame of `recommend`."""
    rows, columns = list_columns(ranker, lists, asked.options)
    interests = pd.arrays.IntegerArray(columns["interest"], columns["interest"] < 0)
    whose = asked.query.id_columns(rows)
    values = [*whose.values(), *(columns | {"interest": interests}).values()]
    # Building an index of the columns' names would be half of the cost of a short frame.
    frame = pd.DataFrame(dict(enumerate(values)), copy=False)
    frame.columns = COLUMNS.view() if len(values) == len(COLUMNS) else [*whose, *columns]
    return frame


def _per_item_frame(
    engine: Engine, items: np.ndarray, lists: Lists, listed: Vocabulary, names: tuple[str, str]
) -> pd.DataFrame:
    """Return a list for each of `items`, whose entries are codes of the vocabulary `listed`.

    `names` are those of the two id columns: for the item that was asked about, and for the entry.
    """
    rows, places = np.nonzero(lists.items >= 0)
    asked_name, entry_name = names
    return pd.DataFrame(
        {
            asked_name: engine.interactions.items.ids_of(items[rows]),
            entry_name: listed.ids_of(lists.items[rows, places]),
            "score": lists.scores[rows, places],
            "rank": places + 1,
        }
    )
