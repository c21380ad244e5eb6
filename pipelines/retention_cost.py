"""What the retention of events and of visitors costs in accuracy, on validation data."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from common import TIME_UNITS, data_path, fitted, gain, load, run_parts

import mindrec
from mindrec import Config
from mindrec.data import retention
from mindrec.data.batch import Batch
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query
from mindrec.data.sequences import Sequences
from mindrec.engine import Engine
from mindrec.expiry import without_old_events
from mindrec.ranking.rules import Options
from mindrec.state import apply

DEPTH = 50
MAX_USERS = 3000
YEARS = 10
YEAR = pd.Timedelta(days=365)
Row = dict[str, Any]


def events_of(name: str) -> pd.DataFrame:
    if name == "ml-latest-small":
        rows = mindrec.read_interactions(data_path(name) / "ratings.csv")
        # Its rows are in the order of the item ids, which equal times would give away.
        return rows[["user_id", "item_id", "timestamp"]].sample(frac=1, random_state=0)
    return load(name).events


class Validation:
    """A model of a log's first 81%, and what its returning users took in the next 9%."""

    def __init__(self, name: str) -> None:
        events, _ = mindrec.split(events_of(name), "time")
        self.train, holdout = mindrec.split(events, "time")
        self.time_unit = TIME_UNITS.get(name)
        self.engine = fitted(Config(), self.train, time_unit=self.time_unit).engine
        self.targets = holdout.sample(MAX_USERS).targets[["user_id", "item_id"]].drop_duplicates()
        seen = self.train[["user_id", "item_id"]].drop_duplicates()
        both = self.targets.merge(seen, how="left", indicator=True)
        self.new_targets = both.loc[both["_merge"] == "left_only", ["user_id", "item_id"]]
        self.whole = self.recalls(self.engine)

    def recalls(self, engine: Engine, forgotten: Any = ()) -> list[pd.Series]:
        """Return the recall of new items, and with repeats. `forgotten` users have no history.

        An item whose event has left the model can be listed as new, and is then a miss.
        """
        log = engine.interactions
        recalls = []
        for targets, exclude_seen in ((self.new_targets, True), (self.targets, False)):
            ids = targets["user_id"].unique()
            codes = np.where(np.isin(ids, forgotten), -1, log.users.codes(ids))
            query = Query(ids, codes, log.histories.take(codes))
            lists = engine.lists(query, Options(DEPTH, when="later", exclude_seen=exclude_seen))
            items = Sequences.from_table(lists.items)
            listed = {"user_id": ids[items.rows()], "item_id": log.items.ids_of(items.items)}
            hits = targets.merge(pd.DataFrame(listed)).groupby("user_id").size()
            sizes = targets.groupby("user_id").size()
            recalls.append(hits.reindex(sizes.index, fill_value=0) / sizes)
        return recalls

    def row(self, engine: Engine, forgotten: Any = ()) -> Row:
        new, repeats = map(gain, self.recalls(engine, forgotten), self.whole)
        return {"new items": new, "with repeats": repeats}

    def due(self, days: float) -> np.ndarray:
        log = self.engine.interactions
        nobody = np.zeros(len(log.users), bool)
        kept = retention.Retention(events=days)
        return retention.old_events(log.histories, nobody, kept, log.day, log.newest)[0]


validation_of = cache(Validation)


def events(name: str) -> list[Row]:
    """Take the old events out of a model that has learned them, as its updates would."""
    validation = validation_of(name)
    engine = validation.engine
    assert engine.ranking is not None
    rows = []
    for days in (90, 180, 400, 730, 1100):
        is_due = validation.due(days)
        if is_due.any():
            log = replace(
                engine.interactions, histories=engine.interactions.histories.keep(~is_due)
            )
            ranking = engine.ranking.with_tables_of(log)
            shorter = replace(engine, ranking=ranking).with_interactions(log)
            rows.append(
                {"days": days, "kept": f"{1 - is_due.mean():.0%}"} | validation.row(shorter)
            )
    return rows


def visitors(name: str) -> list[Row]:
    """Take every user for a visitor, who starts with nothing after a long absence."""
    validation = validation_of(name)
    log = validation.engine.interactions
    absence = (
        log.newest - np.asarray(log.histories.times)[log.histories.offsets[1:] - 1]
    ) / log.day
    return [
        {"days": days} | validation.row(validation.engine, log.users.ids[absence >= days])
        for days in (30, 90, 180, 400, 730, 1100)
    ]


def years(name: str) -> list[Row]:
    """Repeat a year of the log, with new people in place of a third of its users each time.

    The events are retired as by monthly updates, but nothing is trained.
    """
    year = events_of(name)[["user_id", "item_id", "timestamp"]]
    year = year[year["timestamp"] < year["timestamp"].min() + YEAR]
    users = pd.factorize(year["user_id"])[0]
    engine = replace(validation_of(name).engine, ranking=None)
    known = engine.interactions
    engine = engine.with_interactions(Interactions(items=known.items, clock=known.clock))
    archived = 0
    rows = []
    for number in range(YEARS):
        generations = (number + users % 3) // 3
        events = year.assign(
            user_id=users + generations * len(year), timestamp=year["timestamp"] + number * YEAR
        )
        for _, month in events.groupby(events["timestamp"].dt.to_period("M")):
            engine, retired = without_old_events(apply(engine, Batch.of_frames(month)))
            archived += sum(map(len, retired))
        log = engine.interactions
        held = {"events": log.histories.event_count, "users": len(log.users), "archived": archived}
        rows.append({"year": number + 1} | {key: f"{count:,}" for key, count in held.items()})
    return rows


if __name__ == "__main__":
    logs = ["shop", "deskdrop", "beauty-dated", "ml-latest-small"]
    parts: dict[str, Any] = {"events": events, "visitors": visitors, "years": years}
    run_parts(__doc__, parts, {"events": logs, "visitors": logs, "years": ["shop"]})
