"""The server's Prometheus metrics, which add up over all of its workers."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from mindrec.data.interactions import Interactions

# If this variable names a folder when prometheus_client is imported, each process keeps its counts
# in files there, where any other can read them.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
BUCKETS_MS = (0.25, 0.5, 1, 2, 3, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000)
COVERAGE_SECONDS = 3600
# Coverage is measured on the first so many items. Only the pages that are written take up memory.
MAX_COVERED_ITEMS = 2**24


class Coverage:
    """Knows when each item was last listed, by any worker.

    Items are known by their codes, which an update keeps. So it goes on across versions, and is
    approximate only in the first hour after a training from scratch.
    """

    def __init__(self, arm: str) -> None:
        self._unpublished: set[Any] = set()
        self._listed_at: np.ndarray
        if SHARED_FOLDER in os.environ:
            path = Path(os.environ[SHARED_FOLDER]) / f"coverage-{arm}"
            with path.open("ab") as file:
                file.truncate(MAX_COVERED_ITEMS * np.uint32().itemsize)
            self._listed_at = np.asarray(np.memmap(path, np.uint32, "r+"))
        else:
            self._listed_at = np.zeros(MAX_COVERED_ITEMS, np.uint32)

    def mark(self, ids: list[Any]) -> None:
        """Notes that these items were listed. Looking up their codes is left to `publish`."""
        self._unpublished.update(ids)

    def publish(self, interactions: Interactions) -> None:
        """Writes the marks where all workers see them."""
        ids = list(self._unpublished)
        self._unpublished.difference_update(ids)
        codes = interactions.item_codes(ids)
        self._listed_at[codes[(codes >= 0) & (codes < MAX_COVERED_ITEMS)]] = int(time.time())

    def share(self, interactions: Interactions) -> float:
        """Returns the share of the catalogue that was listed in the last hour."""
        self.publish(interactions)
        listed_at = self._listed_at[: interactions.catalogue_size]
        return float((listed_at > time.time() - COVERAGE_SECONDS).mean())


class ArmMetrics(NamedTuple):
    """The metrics that are kept for each arm."""

    lists: Counter
    fallback: Counter
    short: Counter
    clicks: Counter
    coverage: Coverage


class PlacementMetrics(NamedTuple):
    """The metrics that are kept for each arm of each placement."""

    lists: Counter
    fallback: Counter
    short: Counter
    clicks: Counter


class Metrics(Collector):
    """The counters of one worker.

    `gauges` is called for each scrape. Gauges describe the model and the store, which all workers
    follow alike, so they come from whichever worker answers.
    """

    def __init__(self, arms: Iterable[str], gauges: Callable[[], Iterable[Metric]]) -> None:
        self._gauges = gauges
        self._own = CollectorRegistry()
        counter = self._counter
        self.requests = counter("requests", "Requests answered", "route", "status")
        self.request_seconds = Histogram(
            "mindrec_request_seconds",
            "Time to answer",
            ["route"],
            registry=self._own,
            buckets=[bound / 1000 for bound in BUCKETS_MS],
        )
        self.reloads = counter("reloads", "Attempts to load a newly saved model", "result")
        self.events = counter("events", "Live events acknowledged")
        self.new_kind_events = counter("new_kind_events", "Those of a kind that is not learned yet")
        self.impressions = counter("impressions", "Impressions acknowledged")
        self.item_ids = counter("item_ids", "Clicked items that callers named", "source")
        self.unknown_item_ids = counter(
            "unknown_item_ids", "Those of them that are not in the catalogue", "source"
        )
        for source in ("events", "questions"):  # a share needs both of its series from the start
            self.item_ids.labels(source)
            self.unknown_item_ids.labels(source)
        self.unrecorded_lists = counter("unrecorded_lists", "Lists that could not be recorded")
        of_lists = {
            "lists": "Lists served",
            "fallback_lists": "Lists of popular items only",
            "short_lists": "Lists with fewer items than were asked for",
            "list_clicks": "Live events that named a list_id",
        }
        by_arm = [counter(name, meaning, "arm") for name, meaning in of_lists.items()]
        self._by_placement = [
            counter(f"placement_{name}", meaning, "placement", "arm")
            for name, meaning in of_lists.items()
        ]
        self._placements: dict[tuple[str, str], PlacementMetrics] = {}
        self._arms = {
            arm: ArmMetrics._make([*(each.labels(arm) for each in by_arm), Coverage(arm)])
            for arm in arms
        }

    def of_arm(self, arm: str) -> ArmMetrics:
        """Returns the metrics of the arm with this name."""
        return self._arms[arm]

    def of_placement(self, name: str, arm: str) -> PlacementMetrics:
        """Returns the metrics of a placement's main settings, or of its challenger's."""
        if (name, arm) not in self._placements:
            counters = (each.labels(name, arm) for each in self._by_placement)
            self._placements[name, arm] = PlacementMetrics._make(counters)
        return self._placements[name, arm]

    def count_item_ids(self, source: str, named: int, unknown: int) -> None:
        """Counts the clicked items that came in "events" or "questions", and the unknown ones."""
        self.item_ids.labels(source).inc(named)
        self.unknown_item_ids.labels(source).inc(unknown)

    def collect(self) -> Iterable[Metric]:
        """Yields the counters of all workers, and then the gauges."""
        counters = MultiProcessCollector(None) if SHARED_FOLDER in os.environ else self._own
        yield from counters.collect()
        yield from self._gauges()

    def text(self) -> bytes:
        """Returns all metrics in Prometheus' text format."""
        return generate_latest(self)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"mindrec_{name}", meaning, labels, registry=self._own)
