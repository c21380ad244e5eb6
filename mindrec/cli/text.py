"""Printing lines and aligned columns for a terminal."""

from collections.abc import Iterable, Sequence

from mindrec.system import printable


def print_lines(lines: Iterable[str]) -> None:
    """Print lines, with any control characters in them escaped."""
    for line in lines:
        print(printable(line).rstrip(), flush=True)


def aligned(rows: Iterable[Sequence[object]]) -> list[str]:
    """Return a line for each row, with its cells in aligned columns."""
    texts = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in texts]
