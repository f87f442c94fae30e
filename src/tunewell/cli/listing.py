"""Lists decisions or misses by kernel and device, and says once what their rows have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tunewell.cli.layout import GAP, fitted, natural_widths, terminal_width, total_width
from tunewell.core.errors import printable
from tunewell.core.records import describe

_NARROWEST_WRAPPED = 20  # A table whose problems and configs would get less room becomes a list.


class Entry(NamedTuple):
    """One row. An empty text is a fact that it lacks."""

    kernel: str
    device: str
    values: Mapping[str, Mapping[str, Any]]  # Its problem and its config, under those headings.
    figures: Mapping[str, str]  # Each row has its own, such as its time.
    remarks: Mapping[str, str]  # Rows often share these, such as what they were checked against.


class _Shared(NamedTuple):
    """What has been said for a whole group: headings of remarks, and values by heading and name."""

    remarks: set[str]
    values: set[tuple[str, str]]


def listing(entries: Iterable[Entry]) -> Iterator[str]:
    """Lines that fit the terminal. Rows keep their order within a kernel and device."""
    width = terminal_width() - len(GAP)
    for at, (kernel, own) in enumerate(_grouped(entries, lambda each: each.kernel).items()):
        yield from [""] if at else []
        yield from fitted([[printable(kernel) or "(unnamed kernel)"]], width)
        devices = _grouped(own, lambda each: each.device)
        facts, shared = _common(own)
        if len(devices) == 1 and own[0].device:
            facts.insert(0, ["device", printable(own[0].device)])
        if len(own) == 1:
            facts += [[name, text] for name, text in own[0].figures.items() if text]
        lines = list(fitted(facts, width))
        for device, rows in devices.items() if len(own) > 1 else ():
            heading = f"on {printable(device) or 'an unnamed device'}"
            lines += ["", *(fitted([[heading]], width) if len(devices) > 1 else ())]
            lines += _table(rows, shared, width)
        yield from (line and GAP + line for line in lines)


def _grouped(entries: Iterable[Entry], key: Callable[[Entry], str]) -> dict[str, list[Entry]]:
    groups = defaultdict(list)
    for each in entries:
        groups[key(each)].append(each)
    return groups


def _common(entries: Sequence[Entry]) -> tuple[list[list[str]], _Shared]:
    """Rows of a heading and what all entries have under it."""
    first, facts, shared = entries[0], [], _Shared(set(), set())
    for heading, values in first.values.items():
        # As text, so that 1 and True stay apart.
        same = {
            name: value
            for name, value in values.items()
            if all(repr(each.values[heading].get(name, ...)) == repr(value) for each in entries)
        }
        shared.values.update((heading, name) for name in same)
        if same:
            is_all = all(len(each.values[heading]) == len(same) for each in entries)
            facts.append([heading if is_all else f"every {heading}", _pairs(same)])
    for heading, text in first.remarks.items():
        if all(each.remarks[heading] == text for each in entries):
            shared.remarks.add(heading)
            facts += [[heading, printable(text)]] if text else []
    return facts, shared


def _table(entries: Sequence[Entry], shared: _Shared, width: int) -> Iterator[str]:
    """The first form that fits: `name=value` on one line, a column for each name, wrapped cells, a list."""
    own = {
        heading: [
            {
                name: value
                for name, value in each.values[heading].items()
                if (heading, name) not in shared.values
            }
            for each in entries
        ]
        for heading in entries[0].values
    }
    paired = _filled([heading, *map(_pairs, values)] for heading, values in own.items())
    named = [
        [printable(name), *(printable(str(each.get(name, "-"))) for each in values)]
        for values in own.values()
        for name in dict.fromkeys(name for each in values for name in each)
    ]
    texts = [{**each.figures, **each.remarks} for each in entries]
    rest = _filled(
        [name, *(printable(each[name]) for each in texts)] for name in texts[0] if name not in shared.remarks
    )
    if not paired and not rest:
        return
    for columns in [*paired, *rest], [*named, *rest]:
        if total_width(natural_widths(rows := list(zip(*columns, strict=True)))) <= width:
            yield from fitted(rows, width)
            return
    rows = list(zip(*paired, *rest, strict=True))
    widths = natural_widths(rows)
    # A cell should wrap between its values, and not within one.
    words = (len(word) for column in paired for cell in column for word in cell.split())
    least = max(_NARROWEST_WRAPPED, max(words, default=0))
    if total_width([min(each, least) for each in widths]) <= width:
        yield from fitted(rows, width)
        return
    for at, row in enumerate(rows[1:]):
        yield from [""] if at else []
        yield from fitted([pair for pair in zip(rows[0], row, strict=True) if pair[1]], width)


def _filled(columns: Iterable[list[str]]) -> list[list[str]]:
    """Those that hold something under their heading."""
    return [column for column in columns if any(column[1:])]


def _pairs(values: Mapping[str, Any]) -> str:
    return describe(values) if values else ""
