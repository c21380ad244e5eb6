"""An event from a device with a fast clock counts like any other, by whichever route it comes."""

import copy
import time

import pandas as pd
import pytest

from mindrec import Recommender
from mindrec.data.clock import DAY

pytestmark = pytest.mark.filterwarnings("ignore:1 event is dated")

HOUR = 3600
STRAY = {"user": 900, "item": 7}


@pytest.fixture(scope="module", params=["old", "current"])
def feed(request, fit_small, small):
    """A model of a busy day, in which trends matter, and that day's end in Unix seconds."""
    end = 1_700_000_000 if request.param == "old" else int(time.time())
    places = small.events["timestamp"].rank(method="first", pct=True)
    events = small.events.assign(timestamp=(end - (1 - places) * DAY).astype(int))
    return fit_small(events, epochs=1), end


def trends(model):
    pairs = pd.DataFrame({"user_id": 1, "item_id": range(1, 30)})
    return model.score(pairs, when="live")["trend"].to_numpy()


@pytest.mark.parametrize("hours", [1, 9, 23])
@pytest.mark.parametrize("route", ["remember", "update", "server"])
def test_it_ages_no_trend_and_inflates_none(feed, route, hours, open_server, tmp_path, monkeypatch):
    model, end = feed
    if model.engine.interactions.clock.is_current(end):
        monkeypatch.setattr(time, "time", lambda: float(end))
        monkeypatch.setattr(time, "time_ns", lambda: end * 10**9)

    def told(at):
        event = pd.DataFrame(
            [{"user_id": STRAY["user"], "item_id": STRAY["item"], "timestamp": at}]
        )
        if route == "remember":
            return copy.copy(model).remember(event)
        if route == "update":
            return copy.copy(model).update(event, epochs=1, on_worse="ignore")
        folder = tmp_path / str(at)
        copy.copy(model).save(folder)
        open_server(folder, "--events").ask("/events", events=[STRAY | {"timestamp": at}])
        return Recommender.load(folder, device="cpu")

    fast = told(end + hours * HOUR)
    assert fast.engine.interactions.newest == end
    assert trends(fast) == pytest.approx(trends(told(end)), abs=1e-3)
    assert trends(fast)[6] != pytest.approx(trends(model)[6], abs=1e-3)
