"""The HTTP routes that list versions, roll back, and decide on set-aside events."""

from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import BaseModel, Field

from mindrec.serving import schemas
from mindrec.serving.gate import json_response
from mindrec.serving.operations import Operations

Count = Annotated[int, Field(ge=0, lt=2**63)]


class RollbackRequest(schemas.Body):
    to: Count | None = Field(None, description="A kept version. The default is the one before.")
    based_on: Count | None = Field(None, description="Refuse unless this version serves.")


class DropRequest(schemas.Body):
    events: Count | None = Field(None, description="Refuse unless so many are set aside.")


class ReleaseRequest(DropRequest):
    without_users: schemas.Clicks = Field([], description="Delete these users' events.")
    without_items: schemas.Clicks = Field([], description="Delete these items' events.")


class RolledBack(BaseModel):
    version: int = Field(description="The one that serves now")
    previous: int
    detail: str = Field(description="Says which files the next update needs again")


class Decided(BaseModel):
    released: int
    deleted: int


def add_routes(app: FastAPI, operations: Operations, errors: dict[int | str, Any]) -> None:
    """Adds the routes, all of which need the admin's key."""
    stale = {"model": schemas.Error, "description": "Things have changed since you looked"}
    errors = errors | {409: stale}

    @app.get("/versions", responses=errors)
    async def versions() -> Response:
        """Lists the kept versions as `mindrec versions` does, but the newest first."""
        return json_response({"versions": await operations.versions()})

    @app.post("/rollback", response_model=RolledBack, responses=errors)
    async def rollback(body: RollbackRequest) -> Response:
        """Serves another kept version, as `mindrec rollback` does."""
        return json_response(await operations.roll_back(body.to, body.based_on))

    @app.get("/set-aside", responses=errors)
    async def set_aside() -> Response:
        """Counts the events that are set aside, and names the users and items with the most."""
        return json_response(await operations.set_aside())

    @app.post("/set-aside/release", response_model=Decided, responses=errors)
    async def release(body: ReleaseRequest) -> Response:
        """Lets the events that are set aside count again."""
        without = body.without_users, body.without_items
        return json_response(await operations.release(*without, body.events))

    @app.post("/set-aside/drop", response_model=Decided, responses=errors)
    async def drop(body: DropRequest) -> Response:
        """Deletes the events that are set aside."""
        return json_response(await operations.drop(body.events))
