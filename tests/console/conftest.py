import copy
from html.parser import HTMLParser

import pandas as pd
import pytest

from mindrec.data.batch import Events
from mindrec.storage import facts
from tests.serving.conftest import open_server, server_process  # noqa: F401

ODD_ID = "a/b?c=\"d\"&e#f 'g'"
ODD_TITLE = '"><script>window.ran = 1</script> {{ 7 * 7 }} mug'


@pytest.fixture(scope="session")
def console_shop(grocer_model):
    """Shared between tests: don't change it. One item has markup in its id and its title."""
    items = pd.DataFrame({"item_id": range(1, 141)})
    items["stock"] = items["item_id"] % 10
    items["price"] = items["item_id"] + 0.5
    odd = {
        "item_id": [ODD_ID],
        "title": ODD_TITLE,
        "image": "javascript:window.ran = 1",
        "stock": 1,
    }
    return copy.copy(grocer_model).set_items(items).set_items(pd.DataFrame(odd))


@pytest.fixture
def folder(console_shop, tmp_path):
    copy.copy(console_shop).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def console(folder, open_server):  # noqa: F811
    return open_server(folder, "--console", "--events", "--record-lists")


def set_aside(folder, model, *users):
    """Stores three events of each user, and sets them aside."""
    ids = [user for user in users for _ in range(3)]
    events = Events.of_live(
        ids, ["1", "2", "3"] * len(users), [None] * len(ids), [False] * len(ids)
    )
    with facts.open_store(folder, write=True) as store:
        store.import_events(events, [f"{user} {n}" for n, user in enumerate(ids)])
    facts.set_users_aside(folder, model.engine, list(users))


class Page(HTMLParser):
    """A response's `text`, its `tags`, and the `fields` that a browser would post of its editor."""

    def __init__(self, response, status=200):
        super().__init__()
        assert response.status_code == status, response.text
        self.text = ""
        self.tags = []
        self.fields = {}
        self._in_editor = False
        self._name = None
        self._waits_for_text = False
        self.feed(response.text)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self.tags.append((tag, given))
        self.text += " " * (tag in ("li", "span", "small"))
        if tag == "form":
            self._in_editor = given.get("class") == "editor"
        if not self._in_editor:
            return
        if tag == "input" and (
            given.get("type") not in ("radio", "checkbox") or "checked" in given
        ):
            self.fields.setdefault(given["name"], []).append(given.get("value", "on"))
        if tag in ("select", "textarea"):
            self._name = given["name"]
            self.fields[self._name] = [""]
            self._waits_for_text = tag == "textarea"
        if tag == "option" and "selected" in given:
            self.fields[self._name] = [given.get("value")]
            self._waits_for_text = "value" not in given

    def handle_endtag(self, tag):
        self._waits_for_text = False

    def handle_data(self, data):
        self.text += data
        if self._waits_for_text:
            self.fields[self._name] = [data]
