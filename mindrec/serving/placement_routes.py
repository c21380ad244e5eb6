"""The HTTP routes that fill a page, and that read, change and preview placements."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from mindrec.errors import PlacementConflictError, PlacementError, UnknownPlacementError
from mindrec.serving import schemas
from mindrec.serving.gate import error_response, json_response
from mindrec.serving.placements import Content, as_json
from mindrec.serving.service import PAGE, Route, Service

PATHS = (PAGE, "/placements", "/preview")
_BASED_ON = "The revision that this change starts from. It is refused if that is not the newest."
Revision = Annotated[int, Field(ge=0, lt=2**31)]


class SetPlacementRequest(schemas.Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"settings": {"k": 12, "rules": [{"pin": 50, "rank": 1}]}}]}
    )

    settings: dict[str, Any]
    based_on: Revision = Field(0, description=f"{_BASED_ON} 0 is for a new placement.")


class UndoRequest(schemas.Body):
    based_on: Revision = Field(description=_BASED_ON)
    to: Revision | None = Field(None, description="Bring back this revision's settings instead.")


class PreviewRequest(schemas.Body):
    request: schemas.ExplainRequest = Field(description="A body for /explain")
    settings: dict[str, Any] | None = Field(
        None, description="Unsaved settings, in place of the placement that the request names"
    )
    placement_arm: Literal["main", "challenger"] | None = Field(
        None, description="Whose settings to use. The default is the user's own arm"
    )


class PlacementRevision(BaseModel):
    name: str
    revision: int
    time: str = Field(description="Of the change, in ISO 8601")
    settings: dict[str, Any] | None = Field(description="Null if this revision deleted it")
    can_undo: bool
    undo_to: int | None = Field(description="The revision that an undo brings back; 0 deletes")


class DescribedPlacement(PlacementRevision):
    test: str | None = Field(description="The name of its A/B test in the outcomes, if it has one")
    faults: list[schemas.FaultOfField] = Field(description="What the model can't apply now")
    notes: list[schemas.FaultOfField] = Field(description="What may be a slip")


class AllPlacements(BaseModel):
    placements: list[DescribedPlacement]
    deleted: list[PlacementRevision]


class PlacementHistory(BaseModel):
    revisions: list[PlacementRevision] = Field(description="The newest first")


def add_routes(
    app: FastAPI,
    service: Service,
    questions: dict[str, Route],
    errors: dict[int | str, Any],
    *,
    writes: bool,
) -> None:
    """Adds the routes. Those that change a placement answer 404 unless `writes` is set."""

    @app.post(PAGE, response_model=schemas.Page, responses=errors)
    async def page(body: schemas.PageRequest) -> Response:
        """Gives the lists of several placements, with no item repeated between them."""
        answer = await service.answer_page(questions["/recommend"], body)
        return Response(answer, media_type="application/json")

    placements = service.placements
    meanings = {404: "There is no such placement", 409: "It has been changed since based_on"}
    errors = errors | {
        status: {"model": schemas.Error, "description": text} for status, text in meanings.items()
    }
    reading: dict[str, Any] = {"responses": errors}
    changing: dict[str, Any] = {"response_model": DescribedPlacement, "include_in_schema": writes}
    changing |= reading

    async def change(work: Callable[[], Awaitable[Content]]) -> Response:
        if not writes:
            detail = "changing placements is off: start the server with --set-placements"
            return error_response(detail, 404)
        return await _respond(work())

    @app.get("/placements", response_model=AllPlacements, **reading)
    async def list_placements() -> Response:
        """Lists the placements, with anything that is wrong with each."""
        return await _respond(placements.all())

    @app.get("/placements/{name}", response_model=DescribedPlacement, **reading)
    async def get_placement(name: str) -> Response:
        """Gives one placement's settings and revision."""
        return await _respond(placements.get(name))

    @app.get("/placements/{name}/history", response_model=PlacementHistory, **reading)
    async def placement_history(name: str) -> Response:
        """Lists every change of a placement."""

        async def revisions() -> Content:
            return {"revisions": await placements.history(name)}

        return await _respond(revisions())

    @app.put("/placements/{name}", **changing)
    async def set_placement(name: str, body: SetPlacementRequest) -> Response:
        """Checks and stores a placement, which all workers follow within about a second."""
        return await change(lambda: placements.set(name, body.settings, body.based_on))

    @app.delete("/placements/{name}", **changing)
    async def delete_placement(
        name: str, based_on: Annotated[int, Query(ge=0, lt=2**31, description=_BASED_ON)]
    ) -> Response:
        """Deletes a placement. Its history stays, so an undo brings it back."""
        return await change(lambda: placements.delete(name, based_on))

    @app.post("/placements/{name}/undo", **changing)
    async def undo_placement(name: str, body: UndoRequest) -> Response:
        """Undoes the last change, as a new revision. Each further undo goes further back."""
        return await change(lambda: placements.undo(name, body.based_on, body.to))

    @app.post("/preview", **reading)
    async def preview(body: PreviewRequest) -> Response:
        """Answers as /explain does, for stored or unsaved settings, and records nothing."""
        options: dict[str, Any] = {"settings": body.settings, "placement_arm": body.placement_arm}
        return await _respond(service.preview(questions["/explain"], body.request, **options))


async def _respond(work: Awaitable[Content]) -> Response:
    try:
        return json_response(await work)
    except PlacementError as error:
        return json_response({"detail": str(error), "faults": as_json(error.faults)}, 422)
    except PlacementConflictError as error:
        return json_response({"detail": str(error), "revision": error.revision}, 409)
    except UnknownPlacementError as error:
        return error_response(error, 404)
