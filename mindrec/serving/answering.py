"""Answers each question: from a request's body to the content of its response.

Nothing here waits or changes shared state, so any thread may run it. Each content names the ids
that the model does not know under "unknown"; the service then treats them as `on_unknown` says.
"""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.ids import visitor_token
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.models import absences, answers, pages
from mindrec.models.lookup import IdLookup
from mindrec.models.request import (
    OPTIONS,
    EncodedRequest,
    Request,
    following_each_visit,
    following_the_visit,
)
from mindrec.questions.terms import terms_of
from mindrec.retrieval.index import Lists
from mindrec.serving import schemas
from mindrec.serving.intake import Pairs, Snapshot
from mindrec.serving.records import plain, records

Content = dict[str, Any]
_CLICK_COLUMNS = {"clicked_item_id": "item_id", "age": "age", "weight": "weight"}
_SHELF_COLUMNS = ["label", "label_item_id", "category"]


def recommend(snapshot: Snapshot, body: schemas.RecommendRequest) -> Content:
    """Lists the best items for a stored user or for a history."""
    return recommend_encoded(snapshot.engine, [encode(snapshot, body)])[0]


def recommend_encoded(engine: Engine, requests: list[EncodedRequest]) -> list[Content]:
    """Answers several requests to /recommend that differ only in their one user's own data."""
    together = requests[0]
    if len(requests) > 1:
        together = together._replace(query=Query.stack([each.query for each in requests]))
    by_request = zip(requests, _items_by_user(engine, together), strict=True)
    return [{"items": items, "unknown": request.unknown} for request, items in by_request]


def recommend_people(
    snapshot: Snapshot, bodies: list[schemas.RecommendRequest], max_clicks: int
) -> list[Content | None]:
    """Answers several requests to /recommend that differ only in their user's or visitor's id.

    Encoding them as one request, with one merge of their newest events, saves more time than
    ranking them as one. It gives None for an unknown user, and for over `max_clicks` clicks.
    """
    keys = _keys_for_a_batch(snapshot, bodies, max_clicks)
    people = {key: (body.user, body.visitor) for key, body in zip(keys, bodies, strict=True) if key}
    if not people:
        return [None] * len(bodies)
    request = _encode_people(snapshot, bodies[0], list(people.values()))
    if bodies[0].when is None:
        request = following_each_visit(request, snapshot.engine, snapshot.now)
    items = dict(zip(people, _items_by_user(snapshot.engine, request), strict=True))
    # One caller must not learn another's id.
    users = {user for user, _ in people.values()}
    unknown = tuple(each for each in request.unknown if each not in users)
    return [{"items": items[key], "unknown": unknown} if key else None for key in keys]


def _keys_for_a_batch(
    snapshot: Snapshot, bodies: list[schemas.RecommendRequest], max_clicks: int
) -> list[Hashable]:
    """Returns a key that is equal for the same people, or None where a batch can't take them."""
    log = snapshot.engine.interactions
    users = [body.user for body in bodies]
    tokens = [None if body.visitor is None else visitor_token(body.visitor) for body in bodies]
    user_codes, user_clicks = _stored(log, users, max_clicks)
    _, visitor_clicks = _stored(log, tokens, max_clicks)

    def key(user: Any, code: int, token: str | None, clicks: int) -> Hashable:
        if clicks > max_clicks:
            return None
        if user is None or code >= 0:
            return code, token
        return (log.users.spelling(user), token) if snapshot.has_unmerged(user) else None

    return list(map(key, users, user_codes, tokens, (user_clicks + visitor_clicks).tolist()))


def _stored(log: Interactions, ids: list[Any], max_clicks: int) -> tuple[list[int], np.ndarray]:
    """Returns each id's code, and its clicks up to one too many. All ids are None, or none is."""
    if ids[0] is None:
        return [-1] * len(ids), np.zeros(len(ids), np.int64)
    codes = log.users.codes(ids)
    return codes.tolist(), log.histories.take(codes, last=max(0, max_clicks + 1)).lengths


def batch(snapshot: Snapshot, body: schemas.BatchRequest) -> Content:
    """Lists the best items for each of many users."""
    request = encode(snapshot, body)
    whose = request.query.id_columns(np.arange(len(request.query)))
    lists = [
        {name: plain(ids[row]) for name, ids in whose.items()} | {"items": items}
        for row, items in enumerate(_items_by_user(snapshot.engine, request))
    ]
    return {"lists": lists, "unknown": request.unknown}


def page(engine: Engine, parts: list[tuple[Snapshot, schemas.RecommendRequest]]) -> list[Content]:
    """Answers a request to /recommend for each placement of a page, with no item repeated."""
    asked = [encode(snapshot, body) for snapshot, body in parts]
    return [
        {"items": _items_by_user(snapshot.engine, request, lists)[0], "unknown": request.unknown}
        for (snapshot, _), request, lists in zip(
            parts, asked, pages.page_lists(engine, asked), strict=True
        )
    ]


def explain(snapshot: Snapshot, body: schemas.ExplainRequest) -> Content:
    """Gives the list of /recommend, with the past clicks that raised each item's score."""
    request = encode(snapshot, body)
    rows = answers.explain(snapshot.engine, request, body.clicks, body.reasons)
    items = records(_without_ids(rows).drop_duplicates("rank").drop(columns=list(_CLICK_COLUMNS)))
    for item in items:
        item["clicks"] = []
    with_clicks = rows[rows["age"].notna()]
    clicks = records(with_clicks[list(_CLICK_COLUMNS)].rename(columns=_CLICK_COLUMNS))
    by_rank = {item["rank"]: item for item in items}
    for rank, click in zip(with_clicks["rank"].tolist(), clicks, strict=True):
        by_rank[rank]["clicks"].append(click)
    return {"items": items, "unknown": request.unknown}


def why_not(snapshot: Snapshot, body: Any) -> Content:
    """Gives each cause that keeps some items out of the list of /recommend."""
    asked = encode(snapshot, body)
    users, visitors = (None if each is None else [each] for each in (body.user, body.visitor))
    request = _request(snapshot, body, users=users, visitors=visitors)
    rows = absences.why_not(snapshot.engine, body.items, request, asked)
    return {"items": records(rows), "unknown": asked.unknown}


def shelves(snapshot: Snapshot, body: schemas.ShelvesRequest) -> Content:
    """Gives a row of items for each of a user's topics, the strongest topic first."""
    request = encode(snapshot, body)
    rows = answers.shelves(snapshot.engine, request)
    items = records(_without_ids(rows).drop(columns=["shelf", *_SHELF_COLUMNS]))
    headings = records(rows[_SHELF_COLUMNS])
    by_number: dict[int, Content] = {}
    for number, heading, item in zip(rows["shelf"].tolist(), headings, items, strict=True):
        by_number.setdefault(number, heading | {"items": []})["items"].append(item)
    return {"shelves": list(by_number.values()), "unknown": request.unknown}


def similar(snapshot: Snapshot, body: schemas.SimilarRequest) -> Content:
    """Lists the items that are nearest to one item."""
    request = _request(snapshot, body, on_unknown="raise")
    viewer = None
    people = {name: vars(body)[name] for name in ("user", "visitor", "history")}
    if any(each is not None for each in people.values()):
        widest = snapshot._replace(engine=snapshot.engine.widest_view())
        viewer = encode(widest, schemas.UserVectorsRequest(**people))
    query = None if viewer is None else viewer.query
    rows = answers.similar_items(snapshot.engine, [body.item], request, query)
    items = records(rows.drop(columns="query_item_id"))
    return {"items": items, "unknown": () if viewer is None else viewer.unknown}


def score(snapshot: Snapshot, body: schemas.ScoreRequest) -> Content:
    """Scores the given items for one user, term by term, in the order given."""
    request = encode(snapshot, body)
    engine = snapshot.engine.view(request.options.when, request.options.for_accounts)
    codes = engine.interactions.item_codes(body.items)
    pairs = Sequences.from_table(codes[None])
    terms = pd.DataFrame(terms_of(engine, request.query, pairs, request.options))
    terms.insert(0, "score", terms.sum(axis=1))
    # Only the known items were scored. The others get a row of nulls.
    rows = records(terms.set_axis(np.flatnonzero(codes >= 0)).reindex(range(len(codes))))
    return {
        "items": [{"item_id": item} | row for item, row in zip(body.items, rows, strict=True)],
        "unknown": request.unknown + unknown_items(engine.interactions, body.items),
    }


def audience(snapshot: Snapshot, body: schemas.AudienceRequest) -> Content:
    """Lists the users most likely to click an item. It goes through all users, so it is slow."""
    request = _request(snapshot, body, on_unknown="raise")
    (code,) = snapshot.engine.interactions.item_codes([body.item])
    plain_request = Request(when=request.when, now=request.now)
    on_offer = plain_request.options(snapshot.engine, IdLookup("raise")).eligible
    # The library would only warn of this, in the server's log.
    if code >= 0 and on_offer is not None and not on_offer.mask[code]:
        return {"users": [], "withdrawn": True}
    rows = answers.audience(snapshot.engine, [body.item], request)
    return {"users": records(rows.drop(columns="item_id"))}


def item_vectors(snapshot: Snapshot, body: schemas.ItemVectorsRequest) -> Content:
    """Gives the items' vectors."""
    rows = answers.item_vectors(snapshot.engine, body.items, "ignore")
    unknown = unknown_items(snapshot.engine.interactions, body.items)
    return {"items": records(rows), "unknown": unknown}


def user_vectors(snapshot: Snapshot, body: schemas.UserVectorsRequest) -> Content:
    """Gives a vector for each of a user's interests."""
    request = encode(snapshot, body)
    rows = _without_ids(answers.user_vectors(snapshot.engine, request.query))
    return {"interests": records(rows), "unknown": request.unknown}


def encode(snapshot: Snapshot, body: Any) -> EncodedRequest:
    """Translates a question about users into codes, with the events that are not merged yet."""
    request = _encode_people(snapshot, body, schemas.people_of(body))
    is_default = vars(body).get("when") is None
    return following_the_visit(request, snapshot.engine, snapshot.now) if is_default else request


def _encode_people(snapshot: Snapshot, body: Any, people: Pairs) -> EncodedRequest:
    users, visitors = (
        None if all(each is None for each in ids) else ids
        for ids in ([user for user, _ in people], [visitor for _, visitor in people])
    )
    # A warning would go to the server's log. The response names the unknown ids instead.
    on_unknown = "raise" if body.on_unknown == "raise" else "ignore"
    asked = _request(snapshot, body, users=users, visitors=visitors, on_unknown=on_unknown)
    return snapshot.encode(asked, people)


def _without_ids(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.drop(columns=["user_id", "visitor_id"], errors="ignore")


def unknown_items(interactions: Interactions, items: list[Any]) -> tuple[Any, ...]:
    """Returns those of the ids that are not in the catalogue."""
    places = np.flatnonzero(interactions.item_codes(items) < 0)
    return tuple(items[place] for place in places)


def _request(snapshot: Snapshot, body: schemas.Body, **overrides: Any) -> Request:
    """Returns the body's options in the form in which Python takes them."""
    options = {name: value for name, value in vars(body).items() if name in OPTIONS} | overrides
    for name in schemas.ITEM_LISTS:
        if isinstance(options.get(name), dict):
            pairs = [(user, item) for user, items in options[name].items() for item in items]
            options[name] = pd.DataFrame(pairs, columns=["user_id", "item_id"], dtype=object)
    if options.get("user_features") is not None:
        # The profile of a history without a user needs some id, which is not looked up.
        user = visitor_token(options["visitors"][0]) if options["visitors"] else 0
        user = options["users"][0] if options["users"] else user
        options["user_features"] = pd.DataFrame([options["user_features"] | {"user_id": user}])
    options["when"] = snapshot.when
    return Request(**options, now=snapshot.now, warns_of_rules=False)


def _items_by_user(
    engine: Engine, request: EncodedRequest, lists: Lists | None = None
) -> list[list[Content]]:
    """Returns each user's items as `answers.recommend` has them, without the cost of a frame."""
    lists = request.lists(engine.lists) if lists is None else lists
    rows, arrays = answers.list_columns(engine, lists, request.options)
    columns = {name: values.tolist() for name, values in arrays.items()}
    columns["interest"] = [None if number < 0 else number for number in columns["interest"]]
    if request.attributes:
        ids = arrays["item_id"]
        attributes = answers.attribute_columns(engine, ids, request.attributes, columns)
        for name, values in attributes.items():
            columns[name] = [plain(value) for value in values.to_pylist()]
    names = list(columns)
    items = [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    bounds = np.searchsorted(rows, np.arange(len(request.query) + 1)).tolist()
    return [items[start:end] for start, end in pairwise(bounds)]
