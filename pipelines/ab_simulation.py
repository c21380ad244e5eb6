"""Check the statistics of `mindrec outcomes` on simulated A/B tests.

With equal arms, about 5% of the runs should claim a difference. A planted gain should be found, and
its interval should hold the true difference in about 95% of the runs.

    python pipelines/ab_simulation.py
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from mindrec.evaluation.outcomes import CHALLENGER, CLICK_RATE, MAIN, VALUE, Outcomes

MEAN_CLICK_RATE = 0.1
START = 1_700_000_000
DAYS = 7


def simulate(
    rng: np.random.Generator, users: int, share: float, gain: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a week's lists and events, as the store does. `gain` is the challenger's, as a share.

    As on a real site, a few users ask for most of the lists, some click far more than others, and
    a few purchases make most of the value.
    """
    is_challenged = rng.random(users) < share
    click_rates = rng.beta(1, 1 / MEAN_CLICK_RATE - 1, users) * (1 + gain * is_challenged)
    owners = np.repeat(np.arange(users), np.ceil(rng.lognormal(1, 1, users)).astype(int))
    challenged = is_challenged[owners]
    lists = pd.DataFrame(
        {
            "list_id": np.arange(len(owners)).astype(str),
            "served": START + rng.uniform(0, DAYS * 86_400, len(owners)),
            "user_id": owners.astype(str),
            "visitor": None,
            "version": "1",
            "arm": np.where(challenged, CHALLENGER, MAIN),
            "share": np.where(challenged, share, 1 - share),
            "challenger": "version 2",
            "seed": 0,
            "item_ids": [["a", "b"]] * len(owners),
        }
    )
    clicked = lists[rng.random(len(lists)) < click_rates[owners]]
    is_purchase = rng.random(len(clicked)) < 0.3
    events = pd.DataFrame(
        {
            "user_id": clicked["user_id"],
            "visitor": None,
            "item_id": "a",
            "kind": np.where(is_purchase, "purchase", "view"),
            "list_id": clicked["list_id"].where(rng.random(len(clicked)) < 0.5),
            "value": np.where(is_purchase, rng.lognormal(3, 1, len(clicked)), np.nan),
            "received": clicked["served"] + 1,
        }
    )
    return lists, events


def measure(users: int, share: float, gain: float, runs: int) -> dict[str, Any]:
    """Return the shares of runs in which each thing happened."""
    rng = np.random.default_rng(0)
    found = []
    for _ in range(runs):
        outcomes = Outcomes.of(*simulate(rng, users, share, gain))
        assert outcomes.test is not None
        rows = pd.DataFrame(outcomes.test.rows).set_index("metric").astype(float)
        differs = (rows["low"] > 0) | (rows["high"] < 0)
        low, high = rows.loc[CLICK_RATE, ["low", "high"]]
        counts = pd.crosstab(outcomes.lists["arm"], outcomes.credits[CLICK_RATE])
        found.append(
            {
                "too little data": np.isnan(low),
                "click rate differs": differs[CLICK_RATE],
                "interval misses": low > gain * MEAN_CLICK_RATE or high < gain * MEAN_CLICK_RATE,
                "value differs": differs[VALUE],
                "sizes mismatch": bool(outcomes.test.mismatch),
                "differs with the list as the unit": stats.chi2_contingency(counts).pvalue < 0.05,
            }
        )
    return pd.DataFrame(found).mean().to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="for each row")
    runs = parser.parse_args().runs
    cases = [(500, 0.5, 0.0), (2000, 0.1, 0.0), (2000, 0.5, 0.0), (2000, 0.5, 0.4)]
    rates = {case: measure(*case, runs) for case in cases}
    print(pd.DataFrame(rates).rename_axis(columns=["users", "share", "gain"]).to_string())


if __name__ == "__main__":
    main()
