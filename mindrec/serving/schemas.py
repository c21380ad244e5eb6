"""The bodies of requests and responses.

A question's options are not spelled out here. Its fields are derived from the options of the
`Recommender` method that it stands for, with the server's limits, which are below the library's.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import zip_longest
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from mindrec.data.column_types import CONTENTS
from mindrec.models.options import ItemIds, Text
from mindrec.models.recommender import Recommender
from mindrec.models.request import OPTIONS, options_of

MAX_BODY_BYTES = 2**20
MAX_HISTORY = 10_000
MAX_ITEM_LIST = 100_000
MAX_BATCH = 1000  # users, events or items in one request
MAX_IMPRESSIONS = 10_000
MAX_COLUMNS = 100

Id = int | Text
Visitor = int | Annotated[Text, Field(min_length=1)]
Whole = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Value = bool | Whole | float | Text | list[Text] | None
Clicks = Annotated[list[Id], Field(max_length=MAX_HISTORY)]
Items = Annotated[list[Id], Field(max_length=MAX_ITEM_LIST)]

ITEM_LISTS = [name for name, option in OPTIONS.items() if isinstance(option.kind, ItemIds)]
# In Python these options say whom a question is about. `OneUser` has the server's form of them.
_ABOUT_THE_USER = ("users", "visitors", "history", "user_features")


class Body(BaseModel):
    """A request's body. A value of the wrong type is refused, and so is an unknown field."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Question(Body):
    """The body of any question."""

    string_ids: bool = Field(
        False,
        description="Give all ids as strings. JavaScript rounds numbers of more than 15 digits.",
    )


class Someone(Question):
    """A question that may name a user, a visitor or both, or else a history."""

    user: Id | None = None
    visitor: Visitor | None = Field(None, description="The id of a cookie or a device.")
    history: Clicks | None = Field(None, description="Item ids, oldest first.")


class OneUser(Someone):
    """A question that must do so."""

    user_features: dict[Text, Value | list[float]] | None = Field(
        None, max_length=MAX_COLUMNS, description="A profile that replaces the stored one."
    )

    @model_validator(mode="after")
    def _require_user_or_history(self) -> Self:
        if (self.user is None and self.visitor is None) == (self.history is None):
            raise ValueError("pass either user or history; visitor may replace or join user")
        return self


def options_body(
    question: Callable[..., Any], *, without: Collection[str] = (), per_user: bool = False
) -> Any:
    """Returns a body with a field for each option of a method of `Recommender`.

    With `per_user`, a list of items may also be an object that has a list for each user.
    """
    fields: dict[str, Any] = {}
    for name, option in options_of(question).items():
        if name in _ABOUT_THE_USER or name in without:
            continue
        json_type = option.kind.served
        if name in ITEM_LISTS:
            json_type = Clicks if name == "context" else Items
            if per_user:
                json_type |= dict[Text, json_type]  # type: ignore[valid-type]
        if option.default is None:
            json_type |= None
        fields[name] = (json_type, Field(option.default, description=option.help))
    return create_model(question.__name__, __base__=Question, **fields)


def describe_faults(errors: Iterable[Any], skipped: int = 0) -> str:
    """Puts pydantic's first few errors in a line, without the input, which may be huge.

    `skipped` is how many leading parts of each error's location are left out.
    """
    faults = []
    for error in list(errors)[:3]:
        field = ".".join(map(str, error["loc"][skipped : skipped + 3]))[:80]
        faults.append(f"{field or 'body'}: {error['msg']}")
    return "; ".join(faults)


def _example(**fields: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [fields]})


class RecommendRequest(options_body(Recommender.recommend), OneUser):  # type: ignore[misc]
    model_config = _example(history=[50, 181], k=10)


class BatchRequest(options_body(Recommender.recommend, per_user=True)):  # type: ignore[misc]
    """A field that takes a list of items also takes an object with a list for each user."""

    model_config = _example(users=[1, 2], exclude={"1": [50]})

    users: list[Id | None] | None = Field(None, min_length=1, max_length=MAX_BATCH)
    visitors: list[Visitor | None] | None = Field(
        None, min_length=1, max_length=MAX_BATCH, description="Beside users, taken in pairs."
    )

    @model_validator(mode="after")
    def _require_an_id_in_each_pair(self) -> Self:
        if self.users is None and self.visitors is None:
            raise ValueError("pass users, visitors or both")
        if self.users and self.visitors and len(self.users) != len(self.visitors):
            raise ValueError("users and visitors are taken in pairs, so they need one length")
        if (None, None) in self.pairs():
            raise ValueError("each pair needs a user or a visitor, and null is neither")
        return self

    def pairs(self) -> list[tuple[Any, Any]]:
        """Returns each list's user and visitor, of which one may be None."""
        return list(zip_longest(self.users or (), self.visitors or ()))


def lists_all_candidates(body: Body) -> bool:
    """Tells whether a request gives candidates, and no user has more of them than a list holds."""
    fields = vars(body)
    given = fields.get("candidates")
    if given is None:
        return False
    lists = given.values() if isinstance(given, dict) else [given]
    return all(len(set(map(str, items))) <= fields["k"] for items in lists)


def people_of(body: Body) -> list[tuple[Any, Any]]:
    """Returns the user and the visitor of each list that a question asks for, if it names any."""
    if isinstance(body, BatchRequest):
        return body.pairs()
    pair = vars(body).get("user"), vars(body).get("visitor")
    return [] if pair == (None, None) else [pair]


class ExplainRequest(options_body(Recommender.explain), OneUser):  # type: ignore[misc]
    model_config = _example(user=196, reasons=True)


class ShelvesRequest(options_body(Recommender.shelves), OneUser):  # type: ignore[misc]
    model_config = _example(user=196)


class SimilarRequest(options_body(Recommender.similar_items, without=["on_unknown"]), Someone):  # type: ignore[misc]
    """What the user, the visitor or the history has seen is left out, if any is named."""

    model_config = _example(item=50, k=10)

    item: Id

    @model_validator(mode="after")
    def _refuse_user_with_history(self) -> Self:
        if self.history is not None and (self.user is not None or self.visitor is not None):
            raise ValueError("history stands in place of user and visitor")
        return self


class PageRequest(options_body(Recommender.page), OneUser):  # type: ignore[misc]
    model_config = _example(user=196, placements=["home", "sale"])

    placements: list[Text] = Field(description="An item goes to the first that lists it.")


class ScoreRequest(options_body(Recommender.score), OneUser):  # type: ignore[misc]
    items: Clicks


class AudienceRequest(options_body(Recommender.audience, without=["on_unknown"])):  # type: ignore[misc]
    item: Id


class ItemVectorsRequest(options_body(Recommender.item_vectors)):  # type: ignore[misc]
    items: list[Id] = Field(max_length=MAX_BATCH)


class UserVectorsRequest(options_body(Recommender.user_vectors), OneUser):  # type: ignore[misc]
    model_config = _example(user=196)


class DefaultOptions(options_body(Recommender.recommend, without=["context", "placement"])):  # type: ignore[misc]
    """The options that a server can give every request."""


class Reported(Body):
    """What an event and an impression have in common."""

    user: Id | None = None
    visitor: Visitor | None = Field(
        None,
        description="The id of a cookie or a device. An event with a user too gives that user the "
        "visitor's anonymous events so far.",
    )
    timestamp: Whole | float | Text | None = Field(
        None, description="As in the log: a number, or a date, best in ISO 8601."
    )
    list_id: Annotated[str, Field(min_length=1, max_length=100)] | None = Field(
        None, description="That of the list in which the user saw it."
    )
    event_id: int | Annotated[Text, Field(min_length=1)] | None = Field(
        None,
        description="Its own id, as in the log. With one, it counts once however often it comes.",
    )

    @model_validator(mode="after")
    def _require_user_or_visitor(self) -> Self:
        if self.user is None and self.visitor is None:
            raise ValueError("pass user, visitor or both")
        return self


class Event(Reported):
    item: Id
    event: Text | None = Field(
        None, description="Its kind, such as purchase. A new one counts as a click until an update."
    )
    value: Annotated[float, Field(gt=-1e15, lt=1e15)] | None = Field(
        None, description="What the event was worth, such as its revenue."
    )


class Impressions(Reported):
    """Items that a user really saw, whether or not they then clicked them."""

    items: list[Id] = Field(max_length=MAX_BATCH)


class EventsRequest(Body):
    model_config = _example(events=[{"user": 196, "item": 50}])

    events: list[Event] = Field(default_factory=list, max_length=MAX_BATCH)
    impressions: list[Impressions] = Field(default_factory=list, max_length=MAX_BATCH)

    @model_validator(mode="after")
    def _require_something_and_not_too_much(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("pass events or impressions")
        if sum(len(shown.items) for shown in self.impressions) > MAX_IMPRESSIONS:
            raise ValueError(f"the impressions may have {MAX_IMPRESSIONS:,} items in all")
        return self


class Item(Body):
    """An item's id, with any attributes."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[Text, Value] = Field(init=False)

    item_id: Id

    @model_validator(mode="after")
    def _require_few_attributes(self) -> Self:
        if len(self.model_extra or ()) > MAX_COLUMNS:
            raise ValueError(f"an item may have {MAX_COLUMNS} attributes")
        return self


class SetItemsRequest(Body):
    model_config = _example(items=[{"item_id": 50, "stock": 0}])

    items: list[Item] = Field(default_factory=list, max_length=MAX_HISTORY)
    types: dict[Text, Text] = Field(
        default_factory=dict,
        max_length=MAX_COLUMNS,
        description=f"New types for attributes: {', '.join(CONTENTS)}. Their stored cells are "
        "converted, and items must replace any that can't be.",
    )

    @model_validator(mode="after")
    def _require_something(self) -> Self:
        if not self.items and not self.types:
            raise ValueError("pass items, types or both")
        return self


class Error(BaseModel):
    detail: str


class UnmatchedValue(BaseModel):
    rule: str
    value: str
    nearest: str | None = Field(description="The most similar value that an item has, if any")


class Ruled(BaseModel):
    """The answer to a question that takes conditions."""

    unmatched: list[UnmatchedValue] = Field(
        [], description="Values in where and boost that no item has; absent if there are none"
    )


class Answer(BaseModel):
    unknown: list[Id] = Field(
        [], description="Ids that the model does not know; absent if there are none"
    )


class FaultOfField(BaseModel):
    field: str = Field(description='Such as "rules.0.rank", for the first rule')
    message: str


class Served(BaseModel):
    """What identifies a list."""

    list_id: str = Field(description="Send it back with the list's events and impressions")
    version: int = Field(description="The model's version, as `mindrec versions` lists it")
    arm: Literal["main", "challenger"]
    placement: str | None = Field(None, description="Present if the request named one")
    placement_revision: int | None = None
    placement_arm: Literal["main", "challenger"] | None = Field(
        None, description="Present if the placement runs an A/B test"
    )
    faults: list[FaultOfField] = Field(
        [], description="Parts of the placement that could not be applied; absent if there are none"
    )


class Scored(BaseModel):
    """A listed item. It also has any attributes that were asked for."""

    model_config = ConfigDict(extra="allow")

    item_id: Id
    score: float
    rank: int
    pinned: bool = Field(False, description="Present if the request named a placement")


class Recommended(Scored):
    interest: int | None = Field(
        description="Null for a popular item, given where no click is known"
    )
    explored: bool = Field(False, description="Present if exploration was asked for")


class Recommendations(Answer, Ruled, Served):
    items: list[Recommended]


class PlacedList(Served):
    items: list[Recommended]


class Page(Answer, Ruled):
    placements: list[PlacedList]


class UserList(Served):
    user_id: Id | None
    visitor_id: Id | None = Field(None, description="Present if the request named visitors")
    items: list[Recommended]


class UserLists(Answer, Ruled):
    lists: list[UserList]


class Click(BaseModel):
    item_id: Id
    age: int
    weight: float


class Explained(Recommended):
    clicks: list[Click]
    reason: str = Field("", description="Present if reasons were asked for")


class Explanations(Answer, Ruled, Served):
    items: list[Explained]


class LabelledShelf(BaseModel):
    label: str
    label_item_id: Id | None
    category: str | None
    items: list[Recommended]


class Shelves(Answer, Ruled, Served):
    shelves: list[LabelledShelf]


class Similar(Answer, Ruled, Served):
    items: list[Scored]


class Terms(BaseModel):
    """The score and the terms that sum to it, all null for an unknown item."""

    item_id: Id
    score: float | None
    interest: float | None
    trend: float | None
    repeat: float | None
    together: float | None
    boost: float | None
    value: float | None = Field(None, description="Present if it was asked for")


class ScoredItems(Answer, Ruled):
    items: list[Terms]


class Member(BaseModel):
    user_id: Id
    score: float
    rank: int


class Audience(BaseModel):
    users: list[Member]
    withdrawn: bool = Field(False, description="Present if the item is, or is not published yet")


class ItemVector(BaseModel):
    item_id: Id
    vector: list[float]


class ItemVectorList(Answer):
    items: list[ItemVector]


class InterestVector(BaseModel):
    interest: int
    vector: list[float]


class UserVectors(Answer):
    interests: list[InterestVector]


class EventsAccepted(BaseModel):
    accepted: int = Field(description="How many events the request had")
    impressions: int = Field(0, description="How many items its impressions had, if any")
    unknown: list[Id] = Field([], description="Items of events that are new to the model")
    new_kinds: list[str] = Field(
        [], description="Kinds that the model has not learned, which count as clicks until then"
    )


class ItemsSet(BaseModel):
    items: int


class ExportUserRequest(Body):
    model_config = _example(user=196)

    user: Id | None = None
    visitor: Visitor | None = Field(None, description="The id of a cookie, in place of a user.")


class Ready(BaseModel):
    ready: Literal[True]


class Health(BaseModel):
    status: Literal["ok", "degraded"] = Field(
        description="Degraded if the store failed, the model is behind, events are set aside, or "
        "an update failed. Lists are still served"
    )
    model: str = Field(description="Changes with every save, rollback and erasure")
    version: int = Field(description="The model's version, as `mindrec versions` lists it")
    library_version: str = Field(description="The version of mindrec")
    reload_failed: bool = Field(description="A new model, or the store's facts, can't be loaded")
    store_failed: bool = Field(description="The store could not be read at the last attempt")
    write_failed: bool = Field(description="The store could not be written at the last attempt")
    behind: bool = Field(
        description="The store has not been read for ten seconds, or has pruned events that this "
        "copy of the model lacks"
    )
    set_aside: int = Field(
        description="Events that an update's check has set aside, until `mindrec store` releases "
        "or drops them"
    )
    update_failed: bool = Field(
        description="The last scheduled update or retraining failed or was refused, none is "
        "running on time, or a watched file is left out"
    )
    updates: dict[str, Any] | None = Field(description="With --update-every, the last and the next")
    replaced: int = Field(description="Processes that died or hung since the server started")
    details: dict[str, Any] | None = Field(
        None, description="Counts of events, and messages, for callers who have the key"
    )
