"""Sizes past which input is refused, and the checks that refuse it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from mindrec.errors import ConfigError, MindrecError
from mindrec.kinds import Choice, Number


def usable_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the machine's memory in bytes, or the container's quota if that is less."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, then v1
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int((cgroup / name).read_text()))
    return min(limits)


MACHINE_MEMORY = usable_memory()
MAX_K = 100_000
MAX_HISTORY = 1_000_000
MAX_RULES = 64
# A catalogue that shares less of its items with a folder's may be another shop's.
MIN_ITEM_OVERLAP = 0.2
# The least time for which a store keeps live events and impressions.
EVENT_DAYS = 7
MAX_LINE_BYTES = 16 * 2**20
MAX_UNPACKED_BYTES = 32 * 2**30
MAX_COMPRESSION_RATIO = 200
MAX_COLUMNS = 4096
MAX_VALUES_PER_CELL = 256


def require_number(
    name: str, value: object, low: float, high: float, *, whole: bool = False
) -> None:
    """Raises a `ConfigError` unless the option `name` is a number from `low` to `high`."""
    Number(low if whole else float(low), high).check(name, value)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises a `ConfigError` unless the option `name` is one of `choices`."""
    Choice(choices).check(name, value)


def require_memory(
    needed: float,
    what: str,
    advice: str,
    kind: type[MindrecError] = ConfigError,
    total: int | None = None,
) -> None:
    """Refuses work that clearly can't fit in `total` bytes, by default the machine's memory."""
    total = total or MACHINE_MEMORY
    if needed > total:
        raise kind(
            f"{what} needs about {needed / 2**30:,.1f} GiB "
            f"of the {total / 2**30:,.1f} GiB here: {advice}"
        )
