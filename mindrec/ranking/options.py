"""What a request asks of every user's list."""

from dataclasses import dataclass

from mindrec.ranking.rules import Boost
from mindrec.retrieval.index import Eligible

WHENS = ("now", "later")


@dataclass(frozen=True)
class Options:
    """Checked, and in item codes. Requests with equal options can be answered together."""

    k: int
    exclude_seen: bool = True
    when: str = "now"
    eligible: Eligible | None = None
    boost: Boost | None = None
    diversity: float = 0.0
    diversify_by: str = "interest"

    def levels(self) -> list[Eligible | None]:
        """Sets of items, each of which an index can search in score order."""
        return [self.eligible] if self.boost is None else [*self.boost.levels(self.eligible)]
