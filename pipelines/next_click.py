"""What each term of the ranking adds to "now", on clicks that the model has not seen."""

from typing import Any

import numpy as np
from common import fitted, run_parts
from live import ablated, cut
from published import read_parts

import mindrec
from mindrec.data.batch import Events
from mindrec.data.sequences import LEARNED
from mindrec.ranking.targets import next_clicks
from mindrec.ranking.whens import NOW
from mindrec.training.ranking_examples import fitting_data
from mindrec.training.ranking_fit import RankingSplit

SESSIONS = ("diginetica", "yoochoose-64")
ALL_KINDS = np.zeros(0)
# The columns that each row leaves out.
ABLATIONS = {
    "nothing": "",
    "`interest`": "interest",
    "`trend`": "trend",
    "`together`": "together",
    "the links alone": "together.visit",
    "`repeat`": r"repeat\.",
    "all but the best interest": r"^(?!interest\.best)",
}


def terms(name: str) -> list[dict[str, Any]]:
    """Recall@10 without each term, on a sample of the test sessions' or the newest clicks."""
    if name in SESSIONS:
        parts = read_parts(f"sessions-{name}")
        train = parts["train"]
        model = fitted(mindrec.Config(), train)
        later = parts["test"].assign(user_id=parts["test"]["user_id"] + train["user_id"].max() + 1)
    else:
        model, _, later = cut(name)
    log = model.engine.interactions.merge(Events.of_frame(later)).interactions
    is_learned = log.histories.marked(LEARNED)
    if log.has_times:
        split = RankingSplit.after(log, is_learned, ALL_KINDS)
    else:
        split = RankingSplit.without(log, ~is_learned, ALL_KINDS)
    engine = model.engine.with_interactions(split.past)
    period = split.period(engine, seed=0)
    return ablated(NOW, fitting_data(engine, period, NOW, next_clicks(period)), ABLATIONS)


if __name__ == "__main__":
    run_parts(__doc__, {"terms": terms}, {"terms": ["diginetica", "deskdrop"]})
