"""The values of `when`. Each is a row of `WHENS`, with its targets, candidates and weights.

To add one, add its row. `fit` and `update` then find its weights, and every question takes it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from mindrec.data.holdouts import follows_history
from mindrec.data.splits import Holdout
from mindrec.ranking import targets
from mindrec.ranking.targets import Examples, FittingPeriod

# The weights under which a ranking scores as the vectors alone do.
BY_VECTORS = {"interest.best": 1.0}
_UNCLICKED = {"trend.unclicked": -2.0}
_PASSED = {"shown.passes": -1.0}
_LATELY = {"trend.2": 0.5, "trend.3": 0.5}


@dataclass(frozen=True, eq=False, kw_only=True)
class When:
    """What a list is asked to predict.

    Attributes:
        name: The value of the option, and the key of its weights in a model folder.
        help: What it predicts, as the option's help says it after the name.
        baseline: Whose tuned settings a baseline answers it with: "now" or "later".
        targets: Draws the examples that its weights are fitted on. Without, it has no weights,
            and ranks by the network's vectors alone.
        needs_times: Whether only a model that was fitted with times has weights for it.
        min_days: An update refits its weights only if the new events span this many days.
        has_new_items: Whether its lists may hold items that are new since the last update.
        needs_candidates: Whether it only orders given items, and can't search the catalogue.
        retrieved: In the fit, the list length for which an example's candidates are retrieved.
        nearest: How many of the items nearest to the user's interests are added to those.
        rising: How many of the items that are rising fastest are added to those.
        reads_impressions: Whether it uses what everyone was shown, and what they clicked of it.
        follows_visit: Whether it uses the clicks just made: their links, vectors and repeats.
        has_just_clicked: Whether a history's newest click counts as just made, whatever its time.
            Otherwise a user who has paused for long has made none.
        improves_vectors: Whether the vectors alone answer it while it has no weights, and wherever
            its fit does not beat them.
        contenders: If not 0, its weights are fitted a second time, on only so many of each
            example's best items. They then order the top of a list, and not the catalogue.
        is_long_term: Whether it leaves out the columns that features declare `short_term`.
        is_bounded: Whether its weights keep to the features' `bounds`.
        first_prior: What is added to the features' `prior` when its weights are first fitted.
        fallback: Its weights for users until they are fitted. Without, it can't be asked till then.
        guest_fallback: The same for guests. Their fit starts from these.
        if_unfitted: The error for a model that has a ranking, but no weights for this.
    """

    name: str
    help: str
    baseline: str = "later"

    # Targets.
    targets: Callable[[FittingPeriod], Examples | None] | None = None
    needs_times: bool = True
    min_days: float = 0.0

    # Candidates.
    has_new_items: bool = False
    needs_candidates: bool = False
    retrieved: int = 10
    nearest: int = 0
    rising: int = 0

    # Weights.
    reads_impressions: bool = False
    follows_visit: bool = False
    has_just_clicked: bool = False
    improves_vectors: bool = False
    contenders: int = 0
    is_long_term: bool = False
    is_bounded: bool = True
    first_prior: dict[str, float] = field(default_factory=dict)
    fallback: dict[str, float] | None = None
    guest_fallback: dict[str, float] = field(default_factory=dict)
    if_unfitted: str = (
        'this model was saved by an older release and has no weights for when="{name}": '
        "its next update fits them"
    )

    @property
    def is_ranked(self) -> bool:
        """Whether the ranking scores its items."""
        return self.targets is not None


NOW = When(
    name="now",
    help="predicts the next click, given the clicks just made",
    baseline="now",
    targets=targets.next_clicks,
    needs_times=False,
    has_new_items=True,
    retrieved=20,
    rising=50,
    follows_visit=True,
    has_just_clicked=True,
    improves_vectors=True,
    contenders=50,
    first_prior=BY_VECTORS,
    guest_fallback=_LATELY | _UNCLICKED,
)

LIVE = When(
    name="live",
    help="predicts the rest of this visit",
    targets=targets.visits,
    has_new_items=True,
    # Today's items may have no vectors, so a search can miss a feed's real rivals.
    rising=50,
    follows_visit=True,
    first_prior=_LATELY,
    fallback={"interest.best": 0.5} | _LATELY | _UNCLICKED | _PASSED,
    guest_fallback=_LATELY | _UNCLICKED,
)

LATER = When(
    name="later",
    help="predicts the coming days",
    targets=targets.coming_days,
    # A few hours would teach it the next minutes instead of the coming days.
    min_days=0.5,
    retrieved=30,
    nearest=30,
    # The last hour, the time of day and single events say little about the coming days, and a few
    # moments are too few to learn even that from.
    is_long_term=True,
    first_prior=_LATELY,
    fallback={"interest.best": 1.0} | _PASSED,
    guest_fallback={"trend.4": 0.5, "trend.6": 0.5} | _UNCLICKED,
)

SHOWN = When(
    name="shown",
    help="orders `candidates` by their chance of a click once shown, and needs impressions",
    targets=targets.shown_lists,
    has_new_items=True,
    needs_candidates=True,
    reads_impressions=True,
    # Among items that were all chosen to be shown, more users need not mean more clicks.
    is_bounded=False,
    if_unfitted=(
        'when="{name}" needs a model that has learned from impressions: give fit or update '
        "at least 20 recent lists of which a returning user clicked some items"
    ),
)

VECTORS = When(
    name="vectors", help="ranks by the network's vectors alone, as an export does", baseline="now"
)

WHENS = {when.name: when for when in (NOW, LIVE, LATER, SHOWN, VECTORS)}


def question_of(test: Holdout) -> str:
    """Return the `when` that a holdout tests."""
    return LATER.name if follows_history(test) else NOW.name
