"""Finds the JSON objects of misses in a log, however logging tools have wrapped or rewritten them."""

from __future__ import annotations

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tunewell.core.errors import FormatError
from tunewell.core.text import encoding_of
from tunewell.formats.compression import joined, pieces_of
from tunewell.store.codec import Report, TooDeep

MARK = "tunewell_miss"
LONGEST_LINE = 1 << 20

_FIELD = MARK + r'\\*"+\s*:'
_MOST_FALSE_STARTS = 200
_DEEPEST_QUOTING = 3
_DEEPEST_WRAPPING = 4  # How many objects that are too long to hold may stand round an indented miss.

_Line = tuple[int, str]


def entries_of(path: Path, report: Report) -> Iterator[_Line]:
    """Each entry of a log, with the number of its first line. `report` hears of lines that are too long."""
    return _entries(_lines(path, report))


def marked_objects(entry: str) -> tuple[int, Iterable[dict[str, Any]]]:
    """How many objects with the mark an entry seems to hold, and those that are whole.

    The objects may end in `TooDeep`.
    """
    expected = len(re.findall(_FIELD, entry)) if MARK in entry else 0
    return expected, _objects(entry, 0) if expected else ()


def _entries(lines: Iterable[_Line], depth: int = 0) -> Iterator[_Line]:
    """The lines, except that an indented object, as `jq` prints one, is kept whole."""
    held: list[_Line] = []
    closing, size = "", 0
    for number, line in lines:
        if not held and (line.strip() != "{" or depth == _DEEPEST_WRAPPING):
            yield number, line
            continue
        if not held:
            closing, size = line.partition("{")[0] + "}", 0
        held.append((number, line))
        if (size := size + len(line)) > LONGEST_LINE:  # Its parts may be objects of their own.
            yield from _entries(held[1:], depth + 1)
            held = []
        elif line.startswith(closing):
            yield held[0][0], "".join(part for _, part in held)
            held = []
    yield from held


def _lines(path: Path, report: Report) -> Iterator[_Line]:
    with open(path, "rb") as file:
        pieces = pieces_of(file, path)
        head = next(pieces, b"")
        text = io.TextIOWrapper(joined(itertools.chain([head], pieces)), encoding_of(head), "replace")
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) <= LONGEST_LINE or line.endswith("\n"):
                yield number, line
                continue
            cause = f"is over the limit of {LONGEST_LINE >> 20} MiB for a line"
            report(FormatError(f"{path}: line {number}: {cause} (give each miss a line of its own)."))
            while line and not line.endswith("\n"):
                line = text.readline(LONGEST_LINE)


def _objects(text: str, depth: int) -> Iterator[dict[str, Any]]:
    """A structured log holds the miss as an object, or as a string in JSON, logfmt or CSV of its own."""
    if f'""{MARK}""' in text:
        text = text.replace('""', '"')
    decode, failures = json.JSONDecoder(parse_constant=str).raw_decode, 0
    opening = re.compile(r'\{\s*"' if f'"{MARK}"' in text else r'\{\s*"|"')
    position = 0
    while failures < _MOST_FALSE_STARTS and (found := opening.search(text, position)):
        try:
            value, position = decode(text, found.start())
            yield from _within(value, depth)
        except (RecursionError, TooDeep):
            raise TooDeep from None
        except ValueError:
            position, failures = max(position, found.start() + 1), failures + 1


def _within(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and MARK in value:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each, depth)
    elif isinstance(value, str) and MARK in value and depth < _DEEPEST_QUOTING:
        yield from _objects(value, depth + 1)
