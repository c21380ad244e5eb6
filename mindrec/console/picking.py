"""Choosing products by title, and a person by id, in any page's form."""

import re
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from mindrec.console.views import FormFields, PageView
from mindrec.errors import ConfigError
from mindrec.serving.gate import json_response
from mindrec.serving.inquiries import Finder, KnownPerson

OFFERS = 8
_SMALL_WHOLE = re.compile(r"0|[1-9][0-9]{0,14}")


@dataclass
class Picker:
    """The products that are ticked, and the `text` that was typed to find one more.

    The script turns a choice among its suggestions into a tick. Without it, or if nothing was
    chosen, the server looks the text up, and has `offers` where several products match.
    """

    ids: list[str] = field(default_factory=list)
    text: str = ""
    offers: list[str] = field(default_factory=list)
    fault: str = ""

    @classmethod
    def read(cls, fields: FormFields, name: str) -> "Picker":
        """Returns the picker of this name in a form."""
        ticked, taken = (fields.getlist(each) for each in (name, f"{name}.offer"))
        # A browser sends each line break of a value as two characters.
        ids = [each.replace("\r\n", "\n") for each in [*ticked, *taken] if each]
        text = "" if taken else fields.get(f"{name}.text", "").strip()
        return cls(list(dict.fromkeys(ids)), text)

    @classmethod
    def of(cls, ids: list[Any]) -> "Picker":
        """Returns a picker with these items ticked."""
        return cls(list(dict.fromkeys(map(str, ids))))

    async def look_up(self, finder: Finder) -> None:
        """Ticks the product that the text names. If it names none or several, notes the `fault`."""
        if not self.text:
            return
        try:
            found = await finder.find(self.text, OFFERS)
        except ConfigError as error:
            self.fault = str(error)
            return
        ids = [str(each["item_id"]) for each in found]
        text = self.text.casefold()
        titled = [n for n, each in zip(ids, found, strict=True) if each["title"].casefold() == text]
        meant = [self.text] if self.text in ids else titled or ids
        if len(meant) == 1:
            self.ids = list(dict.fromkeys([*self.ids, *meant]))
            self.text = ""
        elif found:
            self.offers = ids
            self.fault = f"several products match “{self.text}”: choose among them, or type more"
        else:
            self.fault = f"no product has “{self.text}” in its title or as its id"

    def setting(self) -> list[int | str]:
        """Returns the ids as a placement holds them. To a model, 50 and "50" are one item."""
        return [int(each) if _SMALL_WHOLE.fullmatch(each) else each for each in self.ids]

    @property
    def shown_ids(self) -> list[str]:
        """The items whose cards the picker needs."""
        return [*self.ids, *self.offers]


async def suggestions(view: PageView) -> Response:
    """Gives the script the products that match what has been typed so far."""
    found = await view.server.finder.find(view.text("text"), OFFERS)
    cards = await view.cards(each["item_id"] for each in found)
    items = [{"id": item, "title": card.title} for item, card in cards.items()]
    return json_response({"items": items})


async def person_named(view: PageView, name: str) -> KnownPerson | None:
    """Returns the user or the visitor whose id is in a field, or None if that is empty."""
    text = view.text(name)
    person = await view.server.finder.person(text) if text else None
    if text and person is None:
        raise ConfigError(f"no user or visitor has the id “{text:.80}”")
    return person


def whom(person: KnownPerson | None, clicks: list[str]) -> dict[str, Any]:
    """Returns the fields of a question about a person, or else a guest, after some clicks."""
    if person is None:
        return {"history": clicks}
    return {person.kind: person.id} | ({"context": clicks} if clicks else {})
