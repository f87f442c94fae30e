"""Fits tables and lists to the width of a terminal."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells

GAP = "  "

_USUAL_WIDTH = 100  # For a pipe, unless COLUMNS is set.
_LEAST_WIDTH = 30


def terminal_width() -> int:
    return max(_LEAST_WIDTH, shutil.get_terminal_size((_USUAL_WIDTH, 24)).columns)


def natural_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """The width of each column, if nothing wraps."""
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def total_width(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def fitted(rows: Sequence[Sequence[str]], width: int) -> Iterator[str]:
    """The lines of a table. Its widest columns give way, and their cells wrap."""
    widths = natural_widths(rows)
    most = min(width, max(widths, default=0))
    while most > 2 and total_width([min(each, most) for each in widths]) > width:
        most -= 1
    widths = [min(each, most) for each in widths]
    for row in rows:
        for line in itertools.zip_longest(*map(wrapped, row, widths), fillvalue=""):
            padded = (cell + " " * (room - cell_len(cell)) for cell, room in zip(line, widths, strict=True))
            yield GAP.join(padded).rstrip()


def wrapped(text: str, width: int) -> list[str]:
    """It breaks at spaces, and within a word only if that is wider than a line."""
    if cell_len(text) <= width:
        return [text]
    lines: list[str] = []
    for word in text.split():
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width)
    return lines
