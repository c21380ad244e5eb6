"""What a model knew at an earlier time, so that it can be tested on what came after."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mindrec.data.clock import LONG_AGO
from mindrec.data.interactions import Interactions
from mindrec.data.links import NOBODY
from mindrec.data.sequences import LEARNED
from mindrec.engine import Engine
from mindrec.models.base import Model
from mindrec.models.recommender import Recommender
from mindrec.ranking.listing import Ranker


def newest_trained(model: Model) -> float:
    """Return the time of the newest event that can't be taken out of a model again."""
    interactions = model.engine.interactions
    histories = interactions.histories
    times = np.asarray(histories.times)
    if isinstance(model, Recommender):
        times = times[histories.marked(LEARNED)]
    return times.max().item() if len(times) else interactions.newest


def just_before(times: np.ndarray) -> float:
    """Return the latest moment that is earlier than all of these times."""
    first = times.min().item()
    return first - 1 if isinstance(first, int) else float(np.nextafter(first, -np.inf))


def without_later_links(ranker: Ranker, time: float) -> Ranker:
    """Drop the logins after `time`, which would claim a visitor's events before they happened."""
    links = ranker.interactions.links
    if links is None or not isinstance(ranker, Engine):
        return ranker
    # The links of forgotten users keep their events out.
    links = links.keep((np.asarray(links.times) <= time) | (links.items == NOBODY))
    return replace(ranker, interactions=replace(ranker.interactions, links=links))


def events_until(interactions: Interactions, time: float) -> pd.DataFrame:
    """Return a timed model's events up to `time` as a frame, which baselines can be fitted on."""
    histories = interactions.histories
    histories = histories.keep(np.asarray(histories.times) <= time)
    times = np.asarray(histories.times)
    is_dated = times > LONG_AGO
    if is_dated.any():
        # Events from before the log had times get its first time, which a frame can hold.
        times = np.maximum(times, times[is_dated].min())
    clock = interactions.clock
    events = pd.DataFrame(
        {
            "user_id": interactions.users.ids_of(histories.rows()),
            "item_id": interactions.items.ids_of(histories.items),
            "timestamp": times.astype(f"M8[{clock.unit}]") if clock.kind == "dates" else times,
        }
    )
    if histories.kinds is not None:
        events["event"] = np.array([None, *interactions.kinds], object)[histories.kinds]
    return events
