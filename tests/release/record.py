"""Record what a release promises: `python -m tests.release.record WHAT DESTINATION`.

WHAT is routes, examples, folders, shop, versions, visitors or catalogue. Run it on the commit that
is being released, and never over an earlier record. A release's `names.json` is written from its
user docs.
"""

import json
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pandas as pd
from fastapi.testclient import TestClient

import mindrec
from mindrec.cli import main as mindrec_main
from mindrec.serving.app import create_app
from mindrec.serving.live_model import LiveModel
from tests.release.pages import DOCS, RUNNABLE, examples_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
USERS = [1, 2, 3]
HISTORY = [5, 17, 6]
VARIANTS = {
    "default": {},
    "encoder": {"encoder_layers": 1},
    "features": {},
    "ivf": {},
    "no-routing": {"extractor": "none", "encoder_layers": 1},
    **{preset: {"preset": preset} for preset in ("large", "paper", "comirec-dr", "comirec-sa")},
}


def serving(folder):
    """Return a client of a server in this process, with the routes that write turned on."""
    live = LiveModel(folder, partial(mindrec.Recommender.load, device="cpu"))
    return TestClient(create_app(live, None, events=True, set_items=True))


def route_calls():
    """Return (route, body) pairs: each route with its defaults, and with every field it takes."""
    boost = {"boost": {"stock=2": 1.5}}
    lenient = {"on_unknown": "warn"}
    rules = {"k": 2, "where": ["stock>0"], "attributes": ["title"], **boost}
    choice = {"candidates": [*range(10, 60), "unheard of"], "exclude": [57]}
    options = {"when": "later", "exclude_seen": False, "diversity": 0.5, "diversify_by": "interest"}
    options |= {"max_shown": 2, "value": "stock"} | rules | lenient
    live = {"when": "live", "exclude_seen": "14d", "where": "stock>0", "string_ids": True}
    page = {"k": 3, "offset": 2, "max_per": {"topic": 2}, "explore": 0.4, "seed": 1}
    subject = {"history": [15, "17"], "context": [83], "user_features": None, **lenient}
    event = {"user": 500, "item": 17, "timestamp": "2024-02-13T10:00:00", "event": "view"}
    outcome = {"list_id": "a list", "value": 9.5}
    shown = {"user": 2, "items": [17, 18], "timestamp": "2024-02-13T09:59:00", "list_id": "a list"}
    return [
        ("/recommend", {"user": 1}),
        ("/recommend", {"user": "nobody", "k": 2, "where": "stock>0"}),
        ("/recommend", subject | options | choice),
        ("/recommend", {"user": 1} | live | page),
        ("/recommend", {"user": "nobody", "on_unknown": "raise"}),
        ("/recommend/batch", {"users": [1, 2], "k": 2, "exclude": {"1": [57]}}),
        ("/recommend/batch", {"users": [1, "nobody"], "context": [83]} | options | choice),
        ("/recommend/batch", {"users": [1, 2]} | live | page),
        ("/explain", {"user": 1, "k": 1}),
        ("/explain", {"user": 1, "clicks": 1} | live | page),
        ("/explain", subject | options | choice | {"clicks": 2, "reasons": True}),
        ("/shelves", {"user": 1, "k": 2}),
        ("/shelves", subject | options | choice),
        ("/shelves", {"user": 1, "k": 2} | live),
        ("/similar", {"item": 17}),
        ("/similar", {"item": 17, "candidates": [*range(10, 60)], "exclude": [36]} | rules),
        ("/score", {"user": 1, "items": [17, "unheard of"]}),
        ("/score", subject | boost | {"items": [18], "when": "now"}),
        ("/score", {"user": 1, "items": [17], "when": "shown", "value": "stock"}),
        ("/audience", {"item": 17, "k": 2}),
        ("/audience", {"item": 19, "when": "live"}),
        ("/audience", {"item": 17, "k": 2, "when": "now", "exclude_seen": False}),
        ("/vectors/items", {"items": [17, "unheard of"]} | lenient),
        ("/vectors/user", {"user": 1}),
        ("/vectors/user", subject),
        ("/events", {"events": [event, event | {"item": 9001}]}),
        ("/events", {"events": [event | outcome | {"user": 2}], "impressions": [shown]}),
        ("/recommend", {"user": 500, "k": 2, "when": "now"}),
        ("/items", {"items": [{"item_id": 18, "stock": 70}]}),
        ("/recommend", {"user": 1, "when": "now", "where": "stock>9", "attributes": ["stock"]}),
    ]


def write_routes(folder):
    """Record each call in order, with what a server of the stored shop answers."""
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        model = shutil.copytree(FIXTURES / "format-3-shop/model", Path(scratch, "model"))
        with serving(model) as client:
            for route, body in route_calls():
                response = client.post(route, json=body)
                call = {"route": route, "body": body, "status": response.status_code}
                lines.append(json.dumps(call | {"answer": response.json()}))
    (folder / "routes.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


def write_examples(folder):
    """Record the pages that run as they stand. The others' examples need a page made by hand."""
    for name in RUNNABLE:
        (folder / f"{name}.md").write_text(examples_of(DOCS, name))


def write_folders(folder):
    data = mindrec.demo_data(users=40, items_per_topic=8)
    lists = []
    items = data.items.assign(price=data.items["item_id"] / 7)
    users = pd.DataFrame({"user_id": range(1, 41), "plan": ["free", "paid"] * 20})
    for name, settings in VARIANTS.items():
        settings = {
            "preset": "default",
            "dim": 4,
            "window": 6,
            "epochs": 3,
            "batch_size": 64,
            **settings,
        }
        config = mindrec.Config.preset(settings.pop("preset"), **settings)
        model = mindrec.Recommender(config, device="cpu", index="ivf" if name == "ivf" else "auto")
        model.fit(data.events, None, *((items, users) if name == "features" else ()))
        model.remember(pd.DataFrame({"user_id": [2, 2], "item_id": [9, 999]})).save(folder / name)
        lists += [model.recommend(USERS, k=5).assign(model=name)]
        lists += [model.recommend(history=HISTORY, k=5).assign(model=name)]
    pd.concat(lists).to_csv(folder / "lists.csv", index=False, float_format="%.4f")


def shop_lists(model):
    asked = {"k": 5, "exclude_seen": False, "where": "stock>0", "attributes": ["title", "stock"]}
    return pd.concat(
        [model.recommend([*USERS, 77], when=when, **asked) for when in ("now", "later")]
    )


def write_shop(folder):
    """Record dates, kinds, how the log was read, attributes and a live event.

    Only the commands and the server store all of these.
    """
    data = mindrec.demo_data(users=80, items_per_topic=8)
    model = folder / "model"
    log = data.events.merge(data.items[["item_id", "title"]]).query("user_id != 77")
    log["timestamp"] = pd.to_datetime(log["timestamp"], unit="s")
    log["event"] = (
        log["item_id"].add(log["user_id"]).mod(3).map({0: "view", 1: "purchase", 2: "purchase"})
    )
    log["quantity"] = (log.index % 50 > 0).astype(int)
    with tempfile.TemporaryDirectory() as scratch:
        log.to_csv(f"{scratch}/log.csv", index=False)
        reading = [
            "--data",
            f"{scratch}/log.csv",
            "--where",
            "quantity>0",
            "--target-events",
            "purchase",
        ]
        mindrec_main(
            [
                "train",
                *reading,
                "--dim",
                "4",
                "--epochs",
                "3",
                "--split",
                "none",
                "--out",
                str(model),
            ]
        )
    (model / "report.html").unlink(missing_ok=True)
    stock = data.items[["item_id"]].assign(
        stock=data.items["item_id"] % 4, available=data.items["item_id"] > 8
    )
    mindrec.Recommender.load(model).set_items(stock).save(model)
    event = {"user": 77, "item": 17, "timestamp": "2024-02-13T09:00:00", "event": "purchase"}
    with serving(model) as client:
        client.post("/events", json={"events": [event]}).raise_for_status()
    shop_lists(mindrec.Recommender.load(model)).to_csv(
        folder / "lists.csv", index=False, float_format="%.4f"
    )


def kept_lists(folder):
    """Return the lists that the folder of `write_versions` gives, from each of its versions."""
    asked = {"k": 5, "max_shown": 2, "where": "stock>0", "attributes": ["title", "stock"]}
    lists = []
    for version in mindrec.versions(folder)["version"]:
        model = mindrec.Recommender.load(folder, device="cpu", version=version)
        for when in ("now", "live", "later"):
            listed = model.recommend([*USERS, 77], when=when, **asked)
            lists.append(listed.assign(version=version, when=when))
    return pd.concat(lists, ignore_index=True)


def write_versions(folder):
    """Record two versions, and a store with each kind of fact. User 5 is forgotten."""
    data = mindrec.demo_data(users=80, items_per_topic=8)
    path = folder / "model"
    log = data.events.query("user_id != 77").sort_values("timestamp")
    log = log.assign(
        timestamp=pd.to_datetime(log["timestamp"], unit="s"),
        event=["dislike" if row % 40 == 0 else "view" for row in range(len(log))],
    )
    # Each event follows a list of its own item and another.
    shown = pd.concat([log, log.assign(item_id=log["item_id"] % 96 + 1)]).drop(columns="event")
    shown["timestamp"] -= pd.Timedelta(seconds=5)
    shown = shown.sort_values("timestamp", kind="stable")
    model = mindrec.Recommender(mindrec.Config(dim=4, epochs=3), device="cpu")
    model.fit(log[:-100], None, data.items, impressions=shown[:-200], negative_events="dislike")
    stock = data.items[["item_id"]].assign(stock=data.items["item_id"] % 4)
    model.set_items(stock).save(path)
    mindrec.Recommender.load(path).update(log[-100:], impressions=shown[-200:]).save(path)
    mindrec.Recommender.load(path).forget([5]).save(path)
    moment = {"timestamp": "2024-02-13T09:00:00"}
    events = [{"user": 77, "item": item, "event": "view"} | moment for item in (17, 9001)]
    impressions = [{"user": 1, "items": [18]} | moment]
    items = [{"item_id": 9001, "stock": 3}, {"item_id": 19, "available": False}]
    with serving(path) as client:
        client.post(
            "/events", json={"events": events, "impressions": impressions}
        ).raise_for_status()
        client.post("/items", json={"items": items}).raise_for_status()
    kept_lists(path).to_csv(folder / "lists.csv", index=False, float_format="%.4f")


def visitor_lists(folder):
    """Return the lists that the folder of `write_visitors` gives."""
    model = mindrec.Recommender.load(folder, device="cpu")
    people = {"users": [1, "ann", None, None], "visitors": [None, "shared", "shared", "c-70"]}
    lists = [
        model.recommend(**people, k=5, when=when).assign(when=when)
        for when in ("now", "live", "later", "vectors")
    ]
    lists.append(model.recommend(**people, placement="home").assign(when="home"))
    return pd.concat(lists, ignore_index=True)[["when", "item_id", "score"]]


def write_visitors(folder):
    """Record visitors, links, expired visitors, a text id and placements. User 5 is forgotten."""
    path = folder / "model"
    log = mindrec.demo_data(users=80, items_per_topic=8).events.sort_values("timestamp")
    log["visitor_id"] = "c-" + log["user_id"].astype(str)
    is_logged_in = (log["user_id"] < 60) & (log.groupby("user_id").cumcount() % 3 == 2)
    log["user_id"] = log["user_id"].where(is_logged_in)
    singles = log[:5].assign(user_id=None, visitor_id=[f"once-{n}" for n in range(5)])
    model = mindrec.Recommender(mindrec.Config(dim=4, epochs=3), device="cpu")
    model.fit(pd.concat([singles, log[:-100]])).set_retention(visitors="30d")
    model.update(log[-100:], on_worse="ignore")
    rules = [{"pin": 30, "rank": 2, "from": "2020-01-01"}, {"boost": [31], "by": 9.0}]
    model.set_placement("home", {"k": 2}).set_placement("home", {"k": 4, "rules": rules})
    model.set_placement("cart", {}).forget([5]).save(path)
    mindrec.undo_placement(path, "cart")  # which only the store knows of
    events = [
        {"visitor": "shared", "item": 17, "event_id": "first"},
        {"visitor": "shared", "user": "ann", "item": 18},
        {"visitor": "shared", "item": 40},
    ]
    with serving(path) as client:
        client.post("/events", json={"events": events}).raise_for_status()
    visitor_lists(path).to_csv(folder / "lists.csv", index=False, float_format="%.4f")


def catalogue_lists(folder):
    """Return the lists that the folder of `write_catalogue` gives, with its launched products."""
    model = mindrec.Recommender.load(folder, device="cpu")
    lists = [
        model.recommend(USERS, candidates=[9001, 9002, 17], when="live"),
        model.recommend(history=[9002], k=5),
    ]
    return pd.concat(lists, ignore_index=True)[["item_id", "score"]]


def write_catalogue(folder):
    """Record a column that an update learned, a launch before that update, and one after it."""
    path = folder / "model"
    data = mindrec.demo_data(users=80, items_per_topic=8)
    model = mindrec.Recommender(mindrec.Config(dim=4, epochs=3), device="cpu")
    model.fit(data.events, None, data.items)
    model.set_items(data.items[["item_id"]].assign(size=["small", "large"] * 48))
    model.set_items(data.items[:1].assign(item_id=9001)).update().save(path)
    mindrec.Recommender.load(path).set_items(data.items[-1:].assign(item_id=9002)).save(path)
    catalogue_lists(path).to_csv(folder / "lists.csv", index=False, float_format="%.4f")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    destination = Path(sys.argv[2])
    destination.mkdir(parents=True, exist_ok=True)
    writers = {
        "routes": write_routes,
        "examples": write_examples,
        "folders": write_folders,
        "shop": write_shop,
        "versions": write_versions,
        "visitors": write_visitors,
        "catalogue": write_catalogue,
    }
    writers[sys.argv[1]](destination)
