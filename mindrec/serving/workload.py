"""Estimates a request's work before any of it is done, to choose its queue or to refuse it.

Work is counted in search results: a list of `k` items for one user is about `k + SEARCH_OVERHEAD`.
"""

from enum import IntEnum, auto
from typing import Any

from mindrec.data.ids import visitor_token
from mindrec.engine import Engine
from mindrec.errors import ConfigError
from mindrec.limits import MAX_RULES
from mindrec.models.request import MAX_OWN_ITEMS
from mindrec.ranking.plans import BOOST
from mindrec.ranking.shortlists import HOT_ITEMS
from mindrec.serving import schemas

SEARCH_OVERHEAD = 20  # what a search costs however few results it returns
IDS_PER_RESULT = 10  # so many clicks or candidates cost as much as one result
ATTRIBUTES_PER_RESULT = 4
CLICKS_PER_EXPLANATION = 100  # so many clicks of a history add one result to each explained item
SEARCHES_FOR_VALUE = 12
SEARCHES_FOR_MAX_PER = 4
RESULTS_FOR_EXPLORE = 100
MAX_WORK = 250_000
MAX_ORDINARY_WORK = 1000
# A request joins a batch if it is ordinary, and has at most this much work for a single search.
MAX_BATCHED_WORK = 300
# A condition that is not cached is checked against every item of the catalogue.
MAX_ORDINARY_CHECKS = 4_000_000
MAX_BATCHED_CHECKS = 50_000
MAX_AUDIENCE_USERS = 50_000
_NOT_SHARED_AS_TEXT = {"user", "visitor", *schemas.ITEM_LISTS}


class Workload(IntEnum):
    """Where a request runs: in a batch on the event loop, or in one of the two queues."""

    BATCHED = auto()
    ORDINARY = auto()
    HEAVY = auto()


def workload_of(body: schemas.Body, engine: Engine, cached_conditions: int) -> Workload:
    """Classifies a request, and raises `ConfigError` if it is too much for a server.

    `cached_conditions` is how many of its conditions come with every request, as defaults.
    """
    if isinstance(body, schemas.AudienceRequest):
        if len(engine.interactions.users.accounts()) > MAX_AUDIENCE_USERS:
            raise ConfigError(
                "an audience goes through all users, and a server does that for up to "
                f"{MAX_AUDIENCE_USERS:,}: run `mindrec audience`"
            )
        return Workload.HEAVY

    fields = vars(body)
    pairs = schemas.people_of(body)
    work, further_searches = _requested_work(body, max(1, len(pairs)), engine)
    # For one user without these multipliers, the limits of the single fields are enough. What a
    # placement asks for has limits of its own, and is never refused.
    placed = {} if fields.get("placement") is None else fields["placement"].options
    multipliers = ("boost", "value", "max_per", "offset")
    is_multiplied = any(fields.get(name) and name not in placed for name in multipliers)
    if work > MAX_WORK and (len(pairs) > 1 or is_multiplied):
        raise ConfigError(
            f"this is {work / MAX_WORK:.1f} times the work allowed in one request: "
            "ask for fewer users, a smaller k or offset, or fewer boosts"
        )

    stored_clicks = _stored_clicks(engine, pairs)
    work += stored_clicks / IDS_PER_RESULT
    if isinstance(body, schemas.ExplainRequest):
        clicks = stored_clicks + _count(fields["history"]) + _count(fields["context"])
        work += fields["k"] * (fields["clicks"] + clicks / CLICKS_PER_EXPLANATION)

    checks = _checks(body, engine, cached_conditions)
    if work > MAX_ORDINARY_WORK or checks > MAX_ORDINARY_CHECKS:
        return Workload.HEAVY
    is_light = work - further_searches <= MAX_BATCHED_WORK and checks <= MAX_BATCHED_CHECKS
    if is_light and _can_share_a_batch(body):
        return Workload.BATCHED
    return Workload.ORDINARY


def shared_options(body: schemas.Body, defaults: dict[str, Any]) -> str | None:
    """Returns the options of a plain request for a user or a visitor as text, or else None.

    A request with a list of items that is not one of the server's `defaults` is not plain.
    """
    fields = vars(body)
    if not _can_share_a_batch(body) or fields["history"] is not None:
        return None
    if any(fields[name] is not defaults.get(name) for name in schemas.ITEM_LISTS):
        return None
    options = [(name, fields[name]) for name in body.model_fields_set - _NOT_SHARED_AS_TEXT]
    return repr([fields["user"] is None, fields["visitor"] is None, *options])


def max_batched_clicks(body: schemas.Body, engine: Engine, cached_conditions: int) -> int:
    """Returns the longest stored history with which a request is light enough for a batch."""
    if _checks(body, engine, cached_conditions) > MAX_BATCHED_CHECKS:
        return -1
    work, further_searches = _requested_work(body, 1, engine)
    room = min(MAX_BATCHED_WORK + further_searches, MAX_ORDINARY_WORK) - work
    return int(room * IDS_PER_RESULT)


def _checks(body: schemas.Body, engine: Engine, cached_conditions: int) -> int:
    """Returns how many items a request must look at one by one."""
    fields = vars(body)
    conditions = len(fields.get("boost") or ()) + _count(fields.get("where"))
    passes = max(0, conditions - cached_conditions)
    if fields.get("explore"):  # it looks for the least exposed items
        passes += 1
    passes += sum(_count(fields.get(name)) > MAX_OWN_ITEMS for name in ("candidates", "exclude"))
    return passes * engine.interactions.catalogue_size


def _requested_work(body: schemas.Body, users: int, engine: Engine) -> tuple[float, float]:
    """Returns the work that follows from the body alone, without the users' stored histories.

    The second number is the part of it that comes from searching more than once for each user.
    """
    fields = vars(body)
    k = fields.get("k", 0)
    # Items whose boosts are equal are searched together.
    plan = fields.get("placement")
    boosts = len(fields.get("boost") or ())
    boosts += 0 if plan is None else sum(rule.action == BOOST for rule in plan.rules)
    boost_levels = min(2**boosts, MAX_RULES + 1)
    if plan is not None and _is_searched_at_once(engine):
        boost_levels = min(2 ** len(fields.get("boost") or ()), boost_levels)
    searches = users * boost_levels * (1 + fields.get("offset", 0) / max(k, 1))
    if fields.get("value"):
        searches *= SEARCHES_FOR_VALUE
    if fields.get("max_per") or (plan is not None and plan.max_per):
        searches *= SEARCHES_FOR_MAX_PER
    if fields.get("diversity") or isinstance(body, schemas.ShelvesRequest):
        searches *= engine.trained.network.architecture.interests

    context = _count(fields.get("context"))
    if isinstance(fields.get("context"), list):  # one list, which is added to every user's history
        context *= users
    ids = context + sum(_count(fields.get(name)) for name in ("history", "candidates", "exclude"))
    attributes = users * k * _count(fields.get("attributes"))
    work = (
        searches * (k + SEARCH_OVERHEAD)
        + (users * RESULTS_FOR_EXPLORE if fields.get("explore") else 0)
        + attributes / ATTRIBUTES_PER_RESULT
        + ids / IDS_PER_RESULT
        + _count(fields.get("items"))
    )
    return work, (searches - users) * (k + SEARCH_OVERHEAD)


def _is_searched_at_once(engine: Engine) -> bool:
    """Tells whether one search covers all items with their bonuses, however many those are."""
    return engine.is_ranked(engine.question.name) and len(engine.table) <= HOT_ITEMS


def _can_share_a_batch(body: schemas.Body) -> bool:
    return type(body) is schemas.RecommendRequest and body.user_features is None


def _count(value: str | list | dict | None) -> int:
    """Returns how many entries a field has, whether it is one text, a list or a list by user."""
    if isinstance(value, str):
        return 1
    if isinstance(value, dict):
        return sum(map(len, value.values()))
    return len(value or ())


def _stored_clicks(engine: Engine, pairs: list[tuple[Any, Any]]) -> int:
    if not pairs:
        return 0
    users = [user for user, _ in pairs if user is not None]
    tokens = [visitor_token(visitor) for _, visitor in pairs if visitor is not None]
    codes = engine.interactions.users.codes(users + tokens)
    return engine.interactions.histories.take(codes).event_count
