"""Answers each question: from a request's body to the content of its response.

Nothing here waits or changes shared state, so any thread may run it. Each content names the ids
that the model does not know under "unknown"; the service then treats them as `on_unknown` says.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mindrec.data.ids import visitor_token
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.models import answers, pages
from mindrec.models.lookup import IdLookup
from mindrec.models.request import OPTIONS, EncodedRequest, Request, following_the_visit
from mindrec.questions.terms import terms_of
from mindrec.retrieval.index import Lists
from mindrec.serving import schemas
from mindrec.serving.intake import Snapshot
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


def recommend_stored(
    snapshot: Snapshot, bodies: list[schemas.RecommendRequest], max_clicks: int
) -> list[Content | None]:
    """Answers several requests to /recommend that differ only in their `user`.

    Encoding them as one request saves about as much time as ranking them as one. It gives None for
    a user who needs more: one who is unknown, has unmerged events, or has over `max_clicks` clicks.
    """
    engine = snapshot.engine
    users = [body.user for body in bodies]
    codes = engine.interactions.users.codes(users).tolist()
    plain_users = [
        user
        for user, code in zip(users, codes, strict=True)
        if code >= 0 and not snapshot.has_unmerged(user)
    ]
    if not plain_users:
        return [None] * len(bodies)
    request = _request(snapshot, bodies[0], users=plain_users).encode(engine)
    is_short = request.query.histories.lengths <= max_clicks
    if not is_short.all():
        request = request._replace(query=request.query.take(np.flatnonzero(is_short)))
    by_code = dict(zip(request.query.users.tolist(), _items_by_user(engine, request), strict=True))
    return [{"items": by_code[code]} if code in by_code else None for code in codes]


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
    pairs = schemas.people_of(body)
    users, visitors = (
        None if all(each is None for each in ids) else list(ids)
        for ids in ([user for user, _ in pairs], [visitor for _, visitor in pairs])
    )
    # The engine would report a user as unknown whose only events are not merged yet.
    unmerged = {user for user in users or () if user is not None and snapshot.has_unmerged(user)}
    # A warning would go to the server's log. The response names the unknown ids instead.
    on_unknown = "raise" if body.on_unknown == "raise" and not unmerged else "ignore"
    asked = _request(snapshot, body, users=users, visitors=visitors, on_unknown=on_unknown)
    request = asked.encode(snapshot.engine)
    if not unmerged and visitors is None:
        return request
    request = request._replace(
        query=snapshot.with_unmerged(request.query, users, visitors),
        unknown=tuple(each for each in request.unknown if each not in unmerged),
    )
    is_default = vars(body).get("when") is None
    return following_the_visit(request, snapshot.engine, snapshot.now) if is_default else request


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
