"""The page that shows anyone's lists. Its address holds the person and the clicks."""

from typing import Any

from starlette.responses import Response

from mindrec.console.picking import Picker, person_named, whom
from mindrec.console.views import PageView
from mindrec.errors import MindrecError
from mindrec.questions.finding import picture_column
from mindrec.serving.app import QUESTIONS
from mindrec.serving.inquiries import WHY_NOT
from mindrec.serving.service import Route
from mindrec.updates.untrained import is_untrained

MAX_CLICKS = 50
LIST_LENGTH = 12  # without a placement
ROW_LENGTH = 6
FOUND = 24


async def show(view: PageView) -> Response:
    """Shows the list, the shelves, the look-alikes of the last click, and why an item is absent."""
    service, finder = view.server.service, view.server.finder
    clicks = Picker.read(view.fields, "click")
    why = Picker.read(view.fields, "why")
    await why.look_up(finder)
    why.ids = why.ids[-1:]
    placement = view.text("placement")
    page: dict[str, Any] = dict.fromkeys(["person", "fault", "listed", "found"])
    page |= {"shelves": [], "similar": [], "causes": []}

    async def ask(route: Route, **fields: Any) -> dict[str, Any]:
        return await service.preview(route, route.body(**fields))

    try:
        if clicks.text:
            page["found"] = await finder.find(clicks.text, FOUND)
        clicks.ids = clicks.ids[-MAX_CLICKS:]
        page["person"] = await person_named(view, "who")
        placed = {"placement": placement} if placement else {}
        about = whom(page["person"], clicks.ids) | placed
        options = about if placement else about | {"k": LIST_LENGTH}
        page["listed"] = await ask(QUESTIONS["/explain"], **options, reasons=True)
        if why.ids:
            page["causes"] = (await ask(WHY_NOT, **options, items=why.ids))["items"]
        if page["person"] or clicks.ids:
            page["shelves"] = (await ask(QUESTIONS["/shelves"], **about, k=ROW_LENGTH))["shelves"]
        if clicks.ids and clicks.ids[-1] not in map(str, page["listed"].get("unknown", ())):
            similar = await ask(QUESTIONS["/similar"], **placed, item=clicks.ids[-1], k=ROW_LENGTH)
            page["similar"] = similar["items"]
    except MindrecError as error:
        page["fault"] = str(error)

    lists = [page["listed"] or {"items": []}, *page["shelves"]]
    rows = [page["found"] or [], page["similar"], *(each["items"] for each in lists)]
    ids = [item["item_id"] for each in rows for item in each]
    ids += [*clicks.ids, *why.shown_ids, *(page["person"].recent if page["person"] else ())]
    engine = service.live.engine
    return await view.render(
        "trying",
        422 if page["fault"] else 200,
        **page,
        who=view.text("who"),
        clicks=clicks,
        why=why,
        placement=placement,
        placements=[each["name"] for each in (await service.placements.all())["placements"]],
        examples=[] if page["person"] else await finder.example_users(),
        cards=await view.cards(ids),
        is_untrained=is_untrained(engine),
        has_titles=engine.rules.attributes.title is not None,
        has_pictures=picture_column(engine.rules.attributes) is not None,
    )
