"""The questions of someone who looks after the lists: where an item is, and why not in a list."""

from typing import Any, NamedTuple

import numpy as np
from fastapi import FastAPI, Response
from pydantic import BaseModel, Field

from mindrec.data.ids import visitor_token
from mindrec.data.visitors import is_token
from mindrec.models import answers
from mindrec.models.absences import MAX_ASKED_ITEMS
from mindrec.models.options import Text
from mindrec.models.recommender import Recommender
from mindrec.questions.finding import ItemCard, cards_of
from mindrec.serving import answering, schemas
from mindrec.serving.gate import json_response
from mindrec.serving.records import records
from mindrec.serving.scheduling import WorkQueue
from mindrec.serving.service import Route, Service

MAX_WAITING = 32
RECENT_ITEMS = 6
EXAMPLE_USERS = 4


class WhyNotRequest(schemas.options_body(Recommender.why_not), schemas.OneUser):  # type: ignore[misc]
    items: list[schemas.Id] = Field(max_length=MAX_ASKED_ITEMS)


class FindItemsRequest(schemas.options_body(Recommender.find_items)):  # type: ignore[misc]
    text: Text = Field(description="Words that the title must all hold, or an id.")


class Absence(schemas.Terms):
    """One cause of an item's absence. An item may have several."""

    cause: str
    reason: str
    setting: str | None
    rank: int | None


class Absences(schemas.Answer, schemas.Ruled):
    items: list[Absence]


class FoundItem(BaseModel, extra="allow"):
    item_id: schemas.Id
    title: str


class FoundItems(BaseModel):
    items: list[FoundItem]


WHY_NOT = Route("/why-not", WhyNotRequest, Absences, answering.why_not)
FIND_ITEMS = "/find-items"
PATHS = (WHY_NOT.path, FIND_ITEMS)


class KnownPerson(NamedTuple):
    """A "user" or a "visitor" whom the model knows, and their last items, the newest first."""

    kind: str
    id: str
    events: int
    recent: list[Any]


class Finder:
    """Looks items and people up in a thread, since a large catalogue would hold up the lists."""

    def __init__(self, service: Service) -> None:
        self._live = service.live
        self._queue = WorkQueue("search", MAX_WAITING)

    async def find(self, text: str, k: int, attributes: Any = None) -> list[dict[str, Any]]:
        """Returns the rows of `Recommender.find_items`."""
        engine = self._live.engine
        return await self._queue.run(
            lambda: records(answers.find_items(engine, text, k, attributes))
        )

    async def cards(self, ids: list[Any]) -> list[ItemCard]:
        """Returns what a page shows of each item."""
        return await self._queue.run(lambda: cards_of(self._live.engine, ids))

    async def person(self, text: str) -> KnownPerson | None:
        """Returns the user with this id, or else the visitor, or None if there is neither."""

        def look_up() -> KnownPerson | None:
            log = self._live.engine.interactions
            user, visitor = log.users.codes([text, visitor_token(text)]).tolist()
            if max(user, visitor) < 0:
                return None
            is_user = user >= 0 and not is_token(text)
            items = log.histories.take(np.array([user if is_user else visitor]))[0]
            recent = np.array(list(dict.fromkeys(items[::-1].tolist()))[:RECENT_ITEMS], np.int64)
            ids = log.items.ids_of(recent).tolist()
            return KnownPerson("user" if is_user else "visitor", text, len(items), ids)

        return await self._queue.run(look_up)

    async def example_users(self) -> list[Any]:
        """Returns the ids of a few users, spread over all of them."""

        def choose() -> list[Any]:
            users = self._live.engine.interactions.users
            accounts = users.accounts()
            chosen = accounts[:: max(1, len(accounts) // EXAMPLE_USERS)][:EXAMPLE_USERS]
            return users.ids_of(chosen).tolist() if len(chosen) else []

        return await self._queue.run(choose)


def add_routes(
    app: FastAPI, service: Service, finder: Finder, errors: dict[int | str, Any]
) -> None:
    """Adds the two routes, neither of which records or counts a list."""

    @app.post(WHY_NOT.path, response_model=Absences, responses=errors)
    async def why_not(body: WhyNotRequest) -> Response:
        """Says why some items are not in the list that /recommend gives for the other fields."""
        return json_response(await service.preview(WHY_NOT, body))

    @app.post(FIND_ITEMS, response_model=FoundItems, responses=errors)
    async def find_items(body: FindItemsRequest) -> Response:
        """Finds items by the words of their titles, or by id."""
        items = await finder.find(body.text, body.k, body.attributes)
        if body.string_ids:
            items = [item | {"item_id": str(item["item_id"])} for item in items]
        return json_response({"items": items})
