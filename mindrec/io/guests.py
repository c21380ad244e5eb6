"""Telling an id that stands for all guests, such as 0 or "anonymous", from a person's."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mindrec.errors import warn
from mindrec.io import cells

# No account has such an id.
_NOBODY = (
    r"(guest|anonymous|unknown|walk[- ]?in|no)[-_ ]?(user|customer)|guest|anonymous|unknown"
    r"|walk[- ]?in|gast|laufkund(e|schaft)|ゲスト|非会員|undefined|null|none|n/a|<na>"
    r"|-|0{8}(-0{4}){3}-0{12}"
)
# An account may have such an id, so the log has to show that it is none.
_MAYBE_NOBODY = r"0+|-1|9{4,}|\pL{1,2}0{6,}|anon|na|nan"
_NUMBER = r"^-?\d+(\.0+)?$"
# A placeholder stands for all guests if it has so many times the rows of the busiest person.
GUEST_RATIO = 3
# From here on, a placeholder that is taken for a person gets a warning.
DOUBT_RATIO = 1.25
# An id of any other spelling gets a warning from here on.
CROWD_RATIO = 10
MIN_PEOPLE = 3  # that a placeholder is compared with
MIN_PEOPLE_FOR_A_PATTERN = 10  # of their ids, or of their rows
_SAMPLE = 20_000


class _People(NamedTuple):
    """The ids that look like people's, as text, and how many rows each has."""

    ids: pa.Array
    rows: np.ndarray


def spelling(value: object) -> str:
    """Write an id so that 0, "0.0", "Guest" and "guest " each have one form."""
    return re.sub(r"(?<=\d)\.0+$", "", str(value).strip().lower())


def judge_placeholders(ids: pa.ChunkedArray, known: Mapping[str, bool]) -> dict[str, bool]:
    """Return, for each id that looks like a placeholder, whether it stands for all guests.

    Args:
        ids: A log's column of users or of visitors.
        known: What was decided for an earlier log, which holds for this one too.
    """
    if not _is_comparable(ids) or ids.null_count == len(ids):
        return dict(known)
    names, rows = _some_counts(ids)
    is_nobody, may_be = (
        cells.to_mask(pc.match_substring_regex(names, rf"(?i)^({pattern})(\.0+)?$"))
        for pattern in (_NOBODY, _MAYBE_NOBODY)
    )
    is_person = ~is_nobody & ~may_be
    people = _People(names.filter(is_person), rows[is_person])
    decided = {spelling(name): True for name in names.filter(is_nobody).to_pylist()}
    counts = Counter[str]()
    for name, count in zip(names.filter(may_be).to_pylist(), rows[may_be], strict=True):
        counts[spelling(name)] += count
    for name in sorted(counts.keys() - known.keys()):
        is_guest = _is_unlike_people(name, counts[name], people)
        if is_guest or name == "0":  # many logs have an ordinary user 9999
            decided[name] = is_guest
    if len(people.rows) > MIN_PEOPLE_FOR_A_PATTERN:
        second, first = np.partition(people.rows, -2)[-2:]
        if first >= CROWD_RATIO * second:
            _warn_of_crowd(people.ids[people.rows.argmax()].as_py(), first / rows.sum())
    return decided | dict(known)


def are_among(ids: pa.ChunkedArray, names: Iterable[str]) -> np.ndarray:
    """Return which cells have one of these spellings."""
    if not _is_comparable(ids):
        return np.zeros(len(ids), bool)
    pattern = "|".join(rf"\Q{name}\E" for name in names)
    return cells.to_mask(
        pc.match_substring_regex(ids.cast(pa.string()), rf"(?i)^({pattern})(\.0+)?$")
    )


def _is_comparable(ids: pa.ChunkedArray) -> bool:
    return cells.is_text(ids) or pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type)


def _some_counts(ids: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct ids of an even sample of the rows, as text, and their counts."""
    step = 1 + len(ids) // _SAMPLE
    some = [chunk.take(np.arange(0, len(chunk), step)) for chunk in ids.chunks]
    # A real user 0 must be noted even if the sample misses them, for the sake of later logs.
    zero = pa.array([0]).cast(ids.type)
    if step > 1 and pc.any(pc.equal(ids, zero[0])).as_py():
        some.append(zero)
    values, counts = pc.value_counts(pa.chunked_array(some, ids.type).drop_null()).flatten()
    return values.cast(pa.string()), counts.to_numpy()


def _is_unlike_people(name: str, count: int, people: _People) -> bool:
    """Return whether an id has far more rows than the people, or is outside their numbering."""
    if not len(people.rows):
        return False
    if name == "-1" and not cells.matching(people.ids, "^-"):
        return True
    if len(people.rows) >= MIN_PEOPLE and count >= GUEST_RATIO * people.rows.max():
        return True
    if count > np.median(people.rows) and _is_outside(name, people.ids):
        return True
    # A few wholesalers or robots may be as busy as all guests together.
    usual_top = min(DOUBT_RATIO * people.rows.max(), GUEST_RATIO * np.quantile(people.rows, 0.99))
    if count > max(usual_top, MIN_PEOPLE):
        _warn_of_crowd(name, count / (count + people.rows.sum()))
    return False


def _is_outside(name: str, others: pa.Array) -> bool:
    """Return whether an id is of another form than all others, or far outside their range."""
    if re.fullmatch(r"\D*0{4,}", name) and not cells.matching(others, f"(?i)^{name[:2]}"):
        return True
    numbers = cells.matching(others, _NUMBER)
    is_number = re.match(_NUMBER, name) is not None
    if len(numbers) == (0 if is_number else len(others)):
        return len(others) >= MIN_PEOPLE
    if not is_number or len(numbers) < max(len(others), MIN_PEOPLE_FOR_A_PATTERN):
        return False
    low, high = (each.as_py() for each in pc.min_max(numbers.cast(pa.float64())).values())
    return max(low - float(name), float(name) - high) > high - low


def _warn_of_crowd(name: str, share: float) -> None:
    warn(
        f"the id {name!r:.60} has {share:.0%} of the rows, and is taken as one person. If it "
        f"stands for all guests, pass guests=[{name!r:.60}] (--guests {name:.60})"
    )
