"""Aligns a command's output in columns. Nothing is wrapped or cut, so that ids can be copied."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from proxy.errors import printable

_WIDEST_PADDING = 60  # Arbitrary. One very long value should not widen its column for every row.


def table(rows: Sequence[Sequence[str]], indent: str = "") -> Iterator[str]:
    """Every cell is escaped here: keys, paths and reasons come from outsiders."""
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = zip(*cells, strict=True)
    widths = [min(_WIDEST_PADDING, max(map(cell_len, column))) for column in columns]
    for row in cells:
        padded = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        yield indent + "  ".join(padded).rstrip()
