"""A made-up shop for `mindrec demo`: a model, placements, and two weeks of simulated traffic."""

import logging
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from mindrec.config import Config
from mindrec.data.batch import Events
from mindrec.data.clock import DAY
from mindrec.data.placements import CHALLENGER, MAIN
from mindrec.io.demo import TOPICS, demo_data
from mindrec.models.drafts import ending_test
from mindrec.models.placements import ab_test_of
from mindrec.models.recommender import Recommender
from mindrec.storage import facts
from mindrec.storage.records import ServedList
from mindrec.storage.store import Store

log = logging.getLogger(__name__)

NOTICE = "This is a demo. Its products are made up, and its traffic is simulated."
DAYS = 14
VISITS_PER_USER = 5
# The chance of a click on the first item of a list, which falls with the rank.
IN_OWN_TOPIC = 0.06
IN_OTHER_TOPIC = 0.005
PURCHASE_SHARE = 0.3
CRAWLER = "simulated-crawler"
PLACEMENTS: dict[str, dict[str, Any]] = {
    "home": {
        "k": 12,
        "where": ["stock>0"],
        "max_per": {"topic": 4},
        "rules": [{"pin": 241, "rank": 2}, {"boost": "price<15", "by": 1.5}],
        CHALLENGER: {"share": 0.5, "settings": {"max_per": {"topic": 1}}},
    },
    "cart": {"k": 4, "where": ["stock>0", "price<40"]},
    "newsletter": {"k": 6, "when": "later", "rules": [{"hide": "brand=Thrift"}]},
}


def build(folder: Path, users: int = 1000) -> None:
    """Writes the shop's model folder, with two versions and some events that are set aside."""
    rng = np.random.default_rng(0)
    now = time.time()
    data = demo_data(users=users)
    assert data.items is not None
    events = data.events
    events["timestamp"] += int(now - DAYS * DAY) - events["timestamp"].max()
    events["timestamp"] = pd.to_datetime(events["timestamp"], unit="s")
    log.info("training on the demo data")
    config = Config(dim=32, epochs=4, encoder_layers=0)
    model = Recommender(config, device="cpu").fit(events.assign(event="view"), None, data.items)
    catalogue = _catalogue(data.items, rng)
    model.set_items(catalogue)
    for name, settings in PLACEMENTS.items():
        model.set_placement(name, settings)
    model.save(folder)

    log.info("simulating %d days of traffic", DAYS)
    own_topics = events.merge(catalogue).groupby("user_id")["topic"].agg(set)
    with facts.open_store(folder, write=True) as store:
        lists = [each for name in PLACEMENTS for each in _lists(model, name, now, rng)]
        store.add_lists(lists)
        _store_clicks(store, _clicks(lists, catalogue, own_topics, rng))
    model = Recommender.load(folder, device="cpu").update(epochs=1, on_worse="warn")
    model.save(folder)

    crawl = [(CRAWLER, str(item), now - 3600 + item, None, "view", None) for item in range(1, 301)]
    with facts.open_store(folder, write=True) as store:
        _store_clicks(store, crawl)
    facts.set_users_aside(folder, model.engine, [CRAWLER])


def _catalogue(items: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    return items.assign(
        brand=rng.choice(["Alder", "Birch", "Cedar", "Thrift"], len(items)),
        price=rng.lognormal(3, 0.6, len(items)).round() - 0.01,
        stock=rng.integers(12, size=len(items)),
        image=[_picture(TOPICS.index(topic), rng) for topic in items["topic"]],
    )


def _picture(topic: int, rng: np.random.Generator) -> str:
    """Returns the data address of a few circles in the topic's colour."""
    hue = topic * 150 % 360
    circles = "".join(
        f"<circle cx='{x}' cy='{y}' r='{radius}' fill='hsl({hue + shift} 60% 55%/.55)'/>"
        for x, y, radius, shift in rng.integers([14, 12, 6, -25], [46, 28, 15, 25], (3, 4))
    )
    drawing = (
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 60 40'>"
        f"<path d='M0 0h60v40H0z' fill='hsl({hue} 60% 93%)'/>{circles}</svg>"
    )
    return f"data:image/svg+xml,{quote(drawing)}"


def _lists(model: Recommender, name: str, now: float, rng: np.random.Generator) -> list[ServedList]:
    """Returns the records of one placement's lists, for visits at random times."""
    placement = model.engine.placements[name]
    test = ab_test_of(placement)
    users = rng.permutation(model.engine.interactions.users.ids)
    arms = [MAIN] if test is None else [MAIN, CHALLENGER]
    lists = []
    for arm, own in zip(arms, np.array_split(users, len(arms)), strict=True):
        settings = ending_test(model.placements[name], arm)
        listed = model.recommend(own, placement=settings).groupby("user_id")["item_id"].agg(list)
        in_test: dict[str, Any] = {}
        if test is not None:
            in_test = {"placement_test": test.name, "placement_arm": arm, "placement_share": 0.5}
        for user, items in listed.items():
            for served in now - 60 - rng.uniform(0, DAYS * DAY, rng.poisson(VISITS_PER_USER)):
                list_id = f"{rng.bytes(12).hex()}.{name}"
                fields = list_id, served, str(user), "1", MAIN, 1.0, "/recommend"
                lists.append(ServedList(*fields, list(map(str, items)), placement=name, **in_test))
    return lists


def _clicks(
    lists: list[ServedList], items: pd.DataFrame, own_topics: pd.Series, rng: np.random.Generator
) -> list[tuple]:
    """Returns the user, item, Unix time, list, kind and value of each click on the lists."""
    by_id = {str(row["item_id"]): row for row in items.to_dict("records")}
    clicks = []
    for served in lists:
        topics = own_topics[int(served.user or 0)]
        for rank, item in enumerate(served.items, 1):
            chance = IN_OWN_TOPIC if by_id[item]["topic"] in topics else IN_OTHER_TOPIC
            if rng.random() < chance / rank**0.5:
                is_bought = rng.random() < PURCHASE_SHARE
                outcome = ("purchase", by_id[item]["price"]) if is_bought else ("view", None)
                clicks.append((served.user, item, served.served + rank, served.list_id, *outcome))
    return sorted(clicks, key=lambda click: click[2])


def _store_clicks(store: Store, clicks: list[tuple]) -> None:
    users, items, moments, list_ids, kinds, values = zip(*clicks, strict=True)
    times = [pd.Timestamp(int(moment), unit="s").isoformat() for moment in moments]
    events = Events.of_live(users, items, times, [True] * len(users), list_ids, kinds, values)
    store.import_events(events, [f"demo {click}" for click in clicks], received=moments)
