"""The page that says whether all is well, and that rolls back and decides on set-aside events."""

from collections.abc import Awaitable
from typing import Any

from starlette.responses import Response

from mindrec.console.views import PageView
from mindrec.console.wording import counted
from mindrec.errors import ConfigError, MindrecError, ModelError
from mindrec.serving.scheduling import Unavailable
from mindrec.updates.untrained import is_untrained


async def show(view: PageView, done: str = "", refused: str = "") -> Response:
    """Shows the page, with what an action has `done`, or why it was `refused`."""
    service, operations = view.server.service, view.server.operations
    unread: list[str] = []

    async def read(part: Awaitable[Any]) -> Any:
        # This page has to show the rest while the store or the folder is away.
        try:
            return await part
        except ModelError as error:
            unread.append(str(error))
            return None

    placements = await service.placements.all()  # which first catches up with the store
    status = service.status()
    set_aside = await read(operations.set_aside()) if status["set_aside"] else None
    return await view.render(
        "overview",
        409 if refused else 200,
        done=done,
        refused=refused,
        status=status,
        saved_at=service.live.saved_at,
        check=service.live.engine.notes.check,
        is_untrained=is_untrained(service.live.engine),
        takes_events=service.intake is not None,
        arrivals=await read(operations.arrivals()),
        versions=await read(operations.versions()),
        placements=placements["placements"],
        set_aside=set_aside,
        cards=await view.cards(each["item_id"] for each in set_aside["items"]) if set_aside else {},
        unread=list(dict.fromkeys(unread)),
    )


async def act(view: PageView) -> Response:
    """Does what one of the page's buttons asks, and shows the page again."""
    try:
        done = await _done(view)
    except (MindrecError, Unavailable) as error:
        return await show(view, refused=str(error))
    return await show(view, done=done)


async def _done(view: PageView) -> str:
    operations = view.server.operations
    match view.text("do"):
        case "roll back":
            return (await operations.roll_back(view.whole("to"), view.whole("based_on")))["detail"]
        case "release":
            users, items = (view.fields.getlist(f"without_{side}") for side in ("user", "item"))
            result = await operations.release(users, items, view.whole("events"))
        case "drop":
            result = await operations.drop(view.whole("events"))
        case _:
            raise ConfigError("this page has no such button")
    return f"released {counted(result['released'], 'event')}, and deleted {result['deleted']:,}"
