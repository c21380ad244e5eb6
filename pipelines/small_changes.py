"""How the cost of a small change grows with the model: a merge of events, and item attributes.

    python -m pipelines.small_changes

Times are CPU time. The merges' mean includes the occasional ones that rebuild a larger layer.
"""

import time

import numpy as np
import pandas as pd

from mindrec.data.batch import Events
from mindrec.data.cells import attributes_of, checked_cells, with_cells
from mindrec.data.interactions import Interactions
from mindrec.data.queries import Query

LOG_SIZES = (100_000, 1_000_000, 10_000_000)
EVENTS_PER_USER = 20
MERGES = 1000
EVENTS_PER_MERGE = 5
NEW_SHARE = 0.1  # of the merged events' users, and of their items
ITEMS = 1_000_000
CHANGES = 1000
START = 1_500_000_000


def random_events(rng: np.random.Generator, count: int, ids: int, first_time: int) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "user_id": rng.integers(ids, size=count),
            "item_id": rng.integers(ids, size=count),
            "timestamp": first_time + np.arange(count),
        }
    )


def seconds_per_merge(size: int) -> float:
    """Times merging a few events into a log of `size` events, and then reading their users."""
    rng = np.random.default_rng(0)
    users = size // EVENTS_PER_USER
    log = Interactions.of(random_events(rng, size, users, START))
    later = random_events(
        rng, MERGES * EVENTS_PER_MERGE, int(users / (1 - NEW_SHARE)), START + size
    )
    batches = [
        later[row : row + EVENTS_PER_MERGE] for row in range(0, len(later), EVENTS_PER_MERGE)
    ]
    started = time.process_time()
    for batch in batches:
        merged = log.merge(Events.of_frame(batch))
        log = merged.interactions
        Query.of_users(log, merged.users)
    return (time.process_time() - started) / MERGES


def seconds_to_change_attributes() -> float:
    """Times changing the stock and price of a few items, some of them new, among many."""
    numbers = np.arange(ITEMS + CHANGES // 10)
    ids = "sku-" + pd.Series(numbers).astype(str)
    items = pd.DataFrame({"item_id": ids, "title": "Item " + ids, "stock": 5, "price": 9.5})
    attributes = attributes_of(items[:ITEMS])
    changes = items[-CHANGES:].drop(columns="title").assign(stock=0, price=8.0)
    started = time.process_time()
    with_cells(attributes, checked_cells([changes], attributes.types))
    return time.process_time() - started


def main() -> None:
    for size in LOG_SIZES:
        milliseconds = 1000 * seconds_per_merge(size)
        print(f"{EVENTS_PER_MERGE} events merged into {size:,}: {milliseconds:.2f} ms")
    milliseconds = 1000 * seconds_to_change_attributes()
    print(f"{CHANGES:,} of {ITEMS:,} items changed: {milliseconds:.0f} ms")


if __name__ == "__main__":
    main()
