"""Prints tables on stdout."""

from collections.abc import Sequence


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Columns of numbers are aligned to the right, and the others to the left."""
    aligned_columns = []
    for heading, *cells in zip(header, *rows, strict=True):
        width = max(len(cell) for cell in (heading, *cells))
        is_numeric = all(cell[0].isdigit() for cell in cells if cell)
        align = str.rjust if is_numeric else str.ljust
        aligned_columns.append([align(cell, width) for cell in (heading, *cells)])

    print(f"\n{title}")
    for line in zip(*aligned_columns, strict=True):
        print("  " + "  ".join(line).rstrip())
