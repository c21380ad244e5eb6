"""A comparison as text for a terminal."""

from mindrec.cli.printing import print_lines, print_table
from mindrec.evaluation.comparison import Comparison


def print_comparison(comparison: Comparison, split: str) -> None:
    counts = comparison.counts
    print_lines(["", f"split by {split}: {counts['targets']:,} targets of {counts['users']:,} users, 95% intervals"])
    print_table(comparison.table().reset_index(names=""))
    print_lines(comparison.notes())
