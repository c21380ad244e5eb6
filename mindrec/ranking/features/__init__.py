"""The features of the ranking. To add one, write a `Feature` and put it in `FEATURES`."""

from mindrec.ranking.features.age import Age
from mindrec.ranking.features.base import Basis, Feature
from mindrec.ranking.features.impressions import ClickRate, Passes
from mindrec.ranking.features.interest import Interest
from mindrec.ranking.features.likeness import Likeness
from mindrec.ranking.features.links import Links
from mindrec.ranking.features.repeat import Repeat
from mindrec.ranking.features.similar_users import SimilarUsers
from mindrec.ranking.features.together import Together
from mindrec.ranking.features.trend import Trend
from mindrec.ranking.features.user_tastes import UserTastes

__all__ = ["FEATURES", "Basis", "Feature", "term_names"]

# An item's reasons are given in this order.
FEATURES: list[type[Feature]] = [
    Repeat,
    Age,
    Trend,
    Interest,
    Likeness,
    UserTastes,
    Links,
    Together,
    SimilarUsers,
    ClickRate,
    Passes,
]
_FIRST_TERMS = ("interest", "trend", "repeat", "together")


def term_names() -> list[str]:
    """Return the terms of a score, in the order in which results show them."""
    return list(dict.fromkeys([*_FIRST_TERMS, *(kind.term for kind in FEATURES)]))
