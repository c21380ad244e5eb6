"""What is needed to run the examples of a page, be it today's or a release's."""

import re
from pathlib import Path

import pandas as pd

import mindrec
from mindrec.models.baselines import live

DOCS = Path(__file__).parents[2] / "docs"
# The releases that recorded the examples of each page in RUNNABLE, under the page's name.
RECORDS = [Path(__file__).parent / "third"]
SHARING_A_MODEL = ["asking", "serving", "updating", "exporting", "ab-tests", "model-folder"]
RUNNABLE = [*SHARING_A_MODEL, "events", "evaluating", "running-a-shop", "running-a-feed", "runbook"]
# Those that are a section of another page in today's docs: the page, and the section's title.
SECTIONS = {
    "exporting": ("serving", "Exporting to ONNX"),
    "ab-tests": ("serving", "A/B tests and outcomes"),
    "model-folder": ("updating", "Versions"),
    "running-a-shop": ("examples", "A shop"),
    "running-a-feed": ("examples", "A feed"),
}
# The changelog's upgrade steps, as they apply to the recorded pages.
UPGRADES = {
    '(history=history)["item_id"]': '(history=history, when="vectors")["item_id"]',
    "(history=history, exclude=[51])": '(history=history, exclude=[51], when="vectors")',
}


def upgraded(text):
    """Return a page as its reader would have changed it, after the changelog."""
    for old, new in UPGRADES.items():
        text = text.replace(old, new)
    return text


def blocks_of(text):
    """Return the shell and Python blocks in Markdown text, with their fences."""
    return re.findall(r"```(?:sh|python)\n.*?```\n", text, re.S)


def examples_of(folder, name):
    """Return the blocks of one name in RUNNABLE as Markdown, with their sections' headings."""
    owners = {place: owner for owner, place in SECTIONS.items()} if folder == DOCS else {}
    page = next((page for (page, _), owner in owners.items() if owner == name), name)
    parts = []
    for section in re.split(r"^(?=## )", (folder / f"{page}.md").read_text(), flags=re.M):
        title = section.partition("\n")[0].removeprefix("## ")
        if owners.get((page, title), page) == name and (blocks := blocks_of(upgraded(section))):
            parts += re.findall(r"\A## .*\n", section) + blocks
    return "\n".join(parts)


def folders_to_run(*names):
    """Return today's docs, and each release in which these pages had other examples."""
    distinct = {}
    for folder in [DOCS, *RECORDS]:
        examples = tuple(tuple(blocks_of(examples_of(folder, name))) for name in names)
        distinct.setdefault(examples, folder)
    return list(distinct.values())


def shorten_training(monkeypatch):
    """Shrink the demo log, the tuning, and the sizes that an example leaves to the defaults."""
    check = mindrec.Config.__post_init__

    def shrink_and_check(config):
        for name, value in {"epochs": 1, "dim": 8, "window": 12, "batch_size": 512}.items():
            if getattr(config, name) is None:
                object.__setattr__(config, name, value)
        check(config)

    monkeypatch.setattr(mindrec.Config, "__post_init__", shrink_and_check)
    monkeypatch.setattr(live, "TUNING_VISITS", 2 * live.MIN_TUNING_VISITS)
    monkeypatch.setitem(mindrec.demo_data.__kwdefaults__, "users", 200)


def write_shop_files(grocer, folder):
    """Write the orders, current lists and stock that the shop's page names; return the stock."""
    sales = grocer.events.query("event == 'purchase' and user_id <= 60").merge(grocer.items)
    codes = {item: f"{item}A" for item in grocer.items["item_id"]} | {130: "85123A", 131: "71053"}
    # The best seller stands for the postage, which is in stock but must not be listed.
    codes[sales.query("item_id % 2 == 0 and item_id < 120")["item_id"].mode()[0]] = "POST"
    shift = pd.Timestamp("2011-11-10 18:00") - sales["timestamp"].max()
    orders = pd.DataFrame(
        {
            "CustomerID": sales["user_id"] + 17_800,
            "StockCode": sales["item_id"].map(codes),
            "InvoiceDate": sales["timestamp"] + shift,
            "Quantity": 1,
            "Description": sales["title"],
        }
    )
    is_today = orders["InvoiceDate"] >= "2011-11-10"
    (folder / "orders").mkdir()
    orders[~is_today].to_csv(folder / "orders/all.csv", index=False)
    orders[is_today].to_csv(folder / "today.csv", index=False)
    current = {"user_id": orders["CustomerID"].unique(), "item_id": "85123A", "rank": 1}
    pd.DataFrame(current).to_csv(folder / "current-lists.csv", index=False)
    stock = pd.DataFrame(
        {"StockCode": codes.values(), "stock": [0, 9] * 70, "price": range(140), "available": True}
    )
    stock.to_csv(folder / "stock.csv", index=False)
    return stock
