"""A placement as lists use it: the options and rules that suit a model, and which of them apply."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.errors import FieldFault
from mindrec.ranking.rules import Among, Rule, Rules

PIN = "pin"
HIDE = "hide"
BOOST = "boost"
# What a placement's `where` and `candidates` become.
REQUIRE = "require"

# A condition as it was written, or some items by their ids.
Selection = str | Among


class PlacementRule(NamedTuple):
    """One rule of a placement.

    Attributes:
        field: Where it stands in the settings, such as "rules.2".
        action: `PIN`, `HIDE`, `BOOST` or `REQUIRE`.
        items: The items that it acts on.
        number: A pin's rank, or a boost's factor.
        start: The Unix time from which it applies.
        end: The Unix time from which it no longer does.
        only_if: It applies only if one of the items that the list is about is among these.
        unless_seen: For a pin, whether it obeys `exclude_seen`.
    """

    field: str
    action: str
    items: Selection
    number: float = 0
    start: float = -math.inf
    end: float = math.inf
    only_if: Selection | None = None
    unless_seen: bool = False

    def item_code(self, rules: Rules) -> int:
        """Return the code of a pin's item, or -1 if this catalogue lacks it."""
        assert isinstance(self.items, Among)
        codes = rules.codes(self.items)
        return int(codes[0]) if len(codes) else -1


class PlacementTest(NamedTuple):
    """The A/B test that a placement runs: its name in the outcomes, and how it splits users."""

    name: str
    share: float
    seed: int


@dataclass(frozen=True, eq=False)
class Plan:
    """One arm of a placement, without the parts that a model can't apply.

    Attributes:
        name: The placement's.
        revision: The placement's.
        arm: "main", or "challenger" for the other settings of its test.
        test: The placement's A/B test, if it runs one.
        options: The options that it gives a request which leaves them out.
        max_per: Its caps, which hold beside any of the request's.
        rules: Its rules, which do so too.
        faults: The parts that were left out, and why.
    """

    name: str
    revision: int
    arm: str
    test: PlacementTest | None
    options: dict[str, Any]
    max_per: tuple[tuple[str, int], ...]
    rules: tuple[PlacementRule, ...]
    faults: tuple[FieldFault, ...]

    def __repr__(self) -> str:
        # The server groups requests by the text of their options, so it is short and unique.
        return f"<plan of {self.name} at {id(self):#x}>"

    def applying(
        self, now: float, subjects: Sequences, rules: Rules, read: Callable[[Selection], Rule]
    ) -> np.ndarray:
        """Return `[lists, rules]`: which rules apply to each list at this Unix time.

        Args:
            subjects: For each list, the items that it is about, such as a cart's.
            rules: The catalogue's.
            read: Turns a selection into a condition.
        """
        applies = np.zeros((len(subjects), len(self.rules)), bool)
        applies[:] = [rule.start <= now < rule.end and rule.only_if is None for rule in self.rules]
        if not subjects.event_count:
            return applies
        rows = subjects.rows()
        for number, rule in enumerate(self.rules):
            if rule.only_if is not None and rule.start <= now < rule.end:
                is_met = rules.holds(read(rule.only_if))[subjects.items]
                applies[rows[is_met], number] = True
            if rule.action == PIN:
                # A product's own page must not offer that product.
                applies[rows[subjects.items == rule.item_code(rules)], number] = False
        return applies
