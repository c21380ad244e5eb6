"""The pages that list placements, and that edit one with a preview and its history."""

from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from mindrec.console import wording
from mindrec.console.forms import PlacementForm, share_in
from mindrec.console.picking import Picker, person_named, whom
from mindrec.console.times import TimeFields, moment_of
from mindrec.console.views import PageView, redirect
from mindrec.console.wording import Narrator, named_ids
from mindrec.data.placements import CHALLENGER, MAIN
from mindrec.errors import (
    FieldFault,
    MindrecError,
    ModelError,
    PlacementConflictError,
    PlacementError,
)
from mindrec.models.drafts import as_of, ending_test, starting_test
from mindrec.models.placement_settings import Faults, Fields, require_name
from mindrec.serving.app import QUESTIONS
from mindrec.serving.scheduling import Unavailable

SHOWN_REVISIONS = 30
NEW_SETTINGS = {"k": 12}
MAX_PREVIEW_CLICKS = 50


async def show_all(view: PageView) -> Response:
    """Lists the placements, each in sentences."""
    every = await view.server.service.placements.all()
    cards = await view.cards(n for each in every["placements"] for n in named_ids(each["settings"]))
    return await view.render("placements", **every, narrator=Narrator(cards, view.zone))


@dataclass
class Editor:
    """One showing of a placement's form.

    Attributes:
        history: The stored revisions, the newest first. A new placement has none.
        based_on: The revision that the form started from.
        draft: The form's settings once they have passed the check, without any A/B test.
        focus: The row or the section that the keyboard goes on from.
        refusal: Why a change was not stored, where that is no field's fault.
    """

    view: PageView
    name: str
    history: list[dict[str, Any]]
    based_on: int
    form: PlacementForm
    faults: Faults = field(default_factory=Faults)
    draft: Fields | None = None
    notes: list[dict[str, str]] = field(default_factory=list)
    focus: str = ""
    refusal: str = ""

    @property
    def saved(self) -> Fields | None:
        """The newest stored settings."""
        return self.history[0]["settings"] if self.history else None

    def settings_at(self, revision: int) -> Fields | None:
        """Returns a revision's settings, or None if the placement did not exist then."""
        return next(
            (each["settings"] for each in self.history if each["revision"] == revision), None
        )

    async def check(self) -> None:
        """Reads the form and has the server check it, so that all faults are named at once."""
        for picker in self.form.pickers(only_in_use=True):
            await picker.look_up(self.view.server.finder)
        settings = self.form.settings(self.faults)
        unreadable = {_place_of(fault.field) for fault in self.faults}
        try:
            checked = await self.view.server.service.placements.check(settings)
        except PlacementError as error:
            # A row that could not be read is missing or incomplete there, and has its fault.
            self.faults += [
                each for each in error.faults if _place_of(each.field) not in unreadable
            ]
            return
        if not self.faults:
            self.draft, self.notes = checked["settings"], checked["notes"]

    def to_store(self) -> Fields | None:
        """Returns the draft with the A/B test as the form wants it, or None if there are faults."""
        if self.draft is None:
            return None
        base = self.settings_at(self.based_on) or {}
        kept = self.draft | {name: base[name] for name in base.keys() & {CHALLENGER}}
        with self.faults.of(CHALLENGER):
            match self.view.text("test"):
                case "start":
                    return starting_test(base, self.draft, share_in(self.view.text("share")))
                case "main" | "challenger" as winner:
                    return ending_test(kept, winner)
            return kept
        return None

    async def save(self) -> Response | None:
        """Stores the form. Returns None if that was refused, and notes why."""
        try:
            require_name(self.name)
        except PlacementError as error:
            self.faults[:0] = error.faults
        settings = self.to_store()
        if settings is None or self.faults:
            return None
        placements = self.view.server.service.placements
        try:
            await placements.set(self.name, settings, self.based_on)
        except PlacementError as error:
            self.faults += error.faults
        except PlacementConflictError:
            if self.history:
                self.history = await placements.history(self.name)
            else:
                message = f"there is a placement “{self.name}” already: choose another name"
                self.faults.append(FieldFault("name", message))
        except (MindrecError, Unavailable) as error:
            self.refusal = str(error)
        else:
            return redirect(f"/placements/{self.name}", done="saved")
        return None

    async def render(self, *, is_refused: bool = False) -> Response:
        """Shows the form. Its faults are marked only after a save or a preview was asked for."""
        view = self.view
        clicks = Picker.read(view.fields, "preview")
        await clicks.look_up(view.server.finder)
        preview_faults = [clicks.fault] if clicks.fault else []
        lists = None
        if not self.faults:
            settings = self.to_store()
            try:
                if settings is not None:
                    lists = await self._before_and_after(clicks, settings)
            except (MindrecError, Unavailable) as error:
                preview_faults.append(str(error))
        revisions = self.history[: SHOWN_REVISIONS + 1]
        base = self.settings_at(self.based_on)
        described = [base, self.draft, *(each["settings"] for each in revisions)]
        ids = [item for settings in described for item in named_ids(settings)]
        ids += [item for picker in [clicks, *self.form.pickers()] for item in picker.shown_ids]
        if lists is not None:
            ids += [item["item_id"] for item in [*lists["before"], *lists["after"]]]
        is_stale = bool(self.history) and self.history[0]["revision"] != self.based_on
        cards = await view.cards(ids)
        return await view.render(
            "placement",
            (409 if is_stale else 422) if is_refused else 200,
            editor=self,
            form=self.form,
            zone=self.form.zone,
            typed=view.text,
            base=base,
            is_stale=is_stale,
            # Only someone who has been shown the other change may go on to replace it.
            is_conflict=is_stale and view.text("do") == "save",
            marked=self._marked_faults(),
            place_of=_place_of,
            clicks=clicks,
            lists=lists,
            preview_faults=preview_faults,
            revisions=revisions[:SHOWN_REVISIONS],
            attributes=list(view.server.service.live.engine.rules.attributes.columns),
            cards=cards,
            narrator=Narrator(cards, self.form.zone),
            words=wording,
        )

    def _marked_faults(self) -> list[FieldFault]:
        return [] if self.focus else list(dict.fromkeys(self.faults))

    async def _before_and_after(self, clicks: Picker, settings: Fields) -> dict[str, Any]:
        person = await person_named(self.view, "who")
        route = QUESTIONS["/recommend"]
        body = route.body(**whom(person, clicks.ids[-MAX_PREVIEW_CLICKS:]))
        moment = TimeFields(self.view.text("day"), "12:00" if self.view.text("day") else "")
        day = moment.setting(self.form.zone)
        preview = self.view.server.service.preview

        async def listed(settings: Fields, arm: str) -> list[dict[str, Any]]:
            timed = settings if day is None else as_of(settings, moment_of(day).timestamp())
            return (await preview(route, body, settings=timed, placement_arm=arm))["items"]

        after = await listed(settings, CHALLENGER if self.view.text("test") == "start" else MAIN)
        try:
            before = await listed(self.saved or {"k": settings.get("k")}, MAIN)
        except PlacementError:  # stored settings may no longer suit the model, and still serve
            stored = body.model_copy(update={"placement": self.name})
            before = (await preview(route, stored, placement_arm=MAIN))["items"]
        return {"before": before, "after": after, "settings": settings}


async def _editor_of(view: PageView, *, is_posted: bool) -> Editor:
    """Returns the editor with the form that was posted, or else with the stored settings."""
    name = view.request.path_params.get("name")
    placements = view.server.service.placements
    try:
        history = await placements.history(name) if name else []
    except ModelError:  # the store is away, and that must not cost anyone what they have typed
        history = [await placements.get(name or "")]
    if is_posted:
        based_on = view.whole("based_on") if history else 0
        form = PlacementForm.read(view.fields)
    else:
        based_on = history[0]["revision"] if history else 0
        settings = (history[0]["settings"] or {}) if history else NEW_SETTINGS
        form = PlacementForm.of(settings, view.zone)
    return Editor(view, name or view.text("name"), history, based_on, form)


async def show(view: PageView, refusal: str = "") -> Response:
    """Shows the form of a stored placement, or of a new one."""
    editor = await _editor_of(view, is_posted=False)
    editor.refusal = refusal
    await editor.check()
    return await editor.render(is_refused=bool(refusal))


async def act(view: PageView) -> Response:
    """Does what one of the buttons asks. All but a stored change show the form again as typed."""
    action, _, subject = view.text("do").partition(" ")
    if action in ("undo", "restore", "delete"):
        return await _change_history(view, action)
    editor = await _editor_of(view, is_posted=True)
    if action == "add":
        editor.focus = editor.form.add_row(subject)
    elif action == "remove":
        editor.focus = editor.form.remove_row(subject)
    await editor.check()
    saved = await editor.save() if action == "save" else None
    return saved or await editor.render(is_refused=action == "save")


async def _change_history(view: PageView, action: str) -> Response:
    placements = view.server.service.placements
    name = view.request.path_params.get("name", "")
    based_on = view.whole("based_on")
    try:
        if action == "delete":
            await placements.delete(name, based_on)
        else:
            await placements.undo(name, based_on, view.whole("to") if action == "restore" else None)
    except PlacementConflictError:
        return await show(view, "someone has changed it meanwhile: look at its history again")
    return redirect(f"/placements/{name}", done=action)


def _place_of(field: str) -> str:
    """Returns the row or the field of the form in which a fault is, such as "rules.0"."""
    name, *rest = field.split(".")
    if rest and rest[0].isdecimal():
        return f"{name}.{rest[0]}"
    return name if name in wording.LABELS else "others"
