"""Problems and candidates as flat fields, each a number or a category."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.core.records import plain

Value = float | str
Fields = dict[str, Value]

NOT_A_NUMBER = "nan"

# Lists and templates that nest deeper, or are longer, count as one category.
_DEEPEST = 4
_LONGEST = 128
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WORDS = {"true": "True", "false": "False", "none": "None", "null": "None", "nan": NOT_A_NUMBER}
_LARGEST = 2**1000
_MOST_CATEGORIES = 4096


class Column(NamedTuple):
    """One field of many records. Record `i` has `values[codes[i]]`, which is None if it lacks the field."""

    values: list[Value | None]
    codes: NDArray[np.intp]

    @property
    def varies(self) -> bool:
        return bool(self.codes.min() != self.codes.max())

    def used(self) -> list[Value]:
        """The values that some record has."""
        return [value for code in np.unique(self.codes) if (value := self.values[code]) is not None]

    def categories(self) -> list[str]:
        """Those that some record has, or the most common if they are too many."""
        counts = np.bincount(self.codes, minlength=len(self.values)).tolist()
        found = [
            (-n, value) for n, value in zip(counts, self.values, strict=True) if n and isinstance(value, str)
        ]
        return sorted(value for _, value in sorted(found)[:_MOST_CATEGORIES])

    def among(self, rows: NDArray[np.intp]) -> Column:
        return Column(self.values, self.codes[rows])

    def numbers(self) -> NDArray[np.float64]:
        """`values`, with NaN for each that is no number."""
        return np.array([value if type(value) is float else math.nan for value in self.values])


def flatten(record: Mapping[str, Any]) -> Fields:
    """`{"X": [64, 32]}` as `{"x": "[2]", "x[0]": 64.0, "x[1]": 32.0}`. Text reads as what it spells."""
    fields: Fields = {}
    for name, value in zip(_folded(tuple(record)), record.values(), strict=True):
        if type(value) is int and 0 <= value < _LARGEST:  # The usual case, made quick.
            fields[name] = float(value)
        else:
            fields.update(_split(name, value, 0))
    return fields


def columns_of(records: Sequence[Mapping[str, Any]]) -> dict[str, Column]:
    """What `flatten` gives for each record, by field. Each distinct value is split only once."""
    rows_by_names: dict[tuple[str, ...], list[int]] = {}
    for row, record in enumerate(records):
        rows_by_names.setdefault(tuple(record), []).append(row)
    known: dict[str, dict[Value | None, int]] = {}
    codes: dict[str, NDArray[np.intp]] = {}
    for names, rows in rows_by_names.items():
        members, places = [records[row] for row in rows], np.array(rows)
        for name, folded in zip(names, _folded(names), strict=True):
            distinct, which = _distinct([member[name] for member in members])
            for field, values in _split_all(folded, distinct).items():
                if field not in known:
                    known[field], codes[field] = {None: 0}, np.zeros(len(records), np.intp)
                seen = known[field]
                found = [seen.setdefault(value, len(seen)) for value in values]
                codes[field][places] = np.array(found)[which]
    return {field: Column(list(known[field]), codes[field]) for field in sorted(known)}


def is_part(field: str) -> bool:
    """Whether `field` is an item of a list or an argument of a template."""
    return "[" in field or "<" in field


def log_scale(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """One step for each doubling. It is a straight line between -1 and 1, so zero is one step from one."""
    size = np.abs(numbers)
    return np.asarray(np.copysign(np.log2(np.maximum(size, 1.0)) + np.minimum(size, 1.0), numbers))


@functools.lru_cache(maxsize=256)
def _folded(names: tuple[str, ...]) -> list[str]:
    """Names in lower case, unless that would make two of them one, as with `n` and `N`."""
    exact = [str(name).strip() for name in names]
    folded = [name.casefold() for name in exact]
    if len(set(folded)) == len(folded):
        return folded
    return [low if folded.count(low) == 1 else name for name, low in zip(exact, folded, strict=True)]


def _distinct(values: list[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    # True equals 1, and a list has no hash.
    keys = values if set(map(type, values)) <= {int, float, str} else list(map(repr, values))
    examples = dict(zip(keys, values, strict=True))
    places = {key: place for place, key in enumerate(examples)}
    return list(examples.values()), np.fromiter(map(places.__getitem__, keys), np.intp, len(keys))


def _split_all(name: str, values: list[Any]) -> dict[str, list[Value | None]]:
    """For each field that any of `values` has, what each has there."""
    if set(map(type, values)) == {int} and max(map(abs, values)) < _LARGEST:  # The usual case, made quick.
        return {name: list(map(float, values))}
    split = [dict(_split(name, value, 0)) for value in values]
    return {field: [fields.get(field) for fields in split] for field in set().union(*split)}


def _split(name: str, value: Any, depth: int) -> Iterator[tuple[str, Value]]:
    kind = type(value)
    if kind is int:
        yield name, float(max(-_LARGEST, min(value, _LARGEST)))
    elif kind is float:
        yield name, value if math.isfinite(value) else str(value)
    elif kind is str:
        yield from _split_text(name, "".join(value.split()), depth)
    elif value is None or kind is bool:
        yield name, str(value)
    elif kind is not list and kind is not dict:
        yield from _split(name, plain(value), depth)
    elif depth >= _DEEPEST or len(value) > _LONGEST:
        yield name, "".join(str(value).split())
    elif kind is dict:
        for key, item in value.items():
            yield from _split(f"{name}.{key}", item, depth + 1)
    else:
        yield name, f"[{len(value)}]"
        for place, item in enumerate(value):
            yield from _split(f"{name}[{place}]", item, depth + 1)


def _split_text(name: str, text: str, depth: int) -> Iterator[tuple[str, Value]]:
    if not text:  # An empty cell of a table.
        return
    if _NUMBER.fullmatch(text):
        yield from _split(name, float(text), depth)
    elif depth >= _DEEPEST or not (parts := _bracketed(text)):
        yield name, _WORDS.get(text.casefold(), text)
    elif not (head := parts[0]):
        yield from _split(name, parts[1], depth)
    else:
        # The third argument of one template has nothing to do with the third of another.
        _, arguments, tail = parts
        yield name, head
        for place, argument in enumerate(arguments):
            yield from _split(f"{name}.{head}<{place}>", argument, depth + 1)
        yield from _split(f"{name}.{head}<>", tail, depth + 1)


def _bracketed(text: str) -> tuple[str, list[str], str] | None:
    """`Gemm<256,Tile<4,8>>+2` as `Gemm`, `["256", "Tile<4,8>"]` and `+2`. A list has no head or tail."""
    marks = [(mark.start(), mark[0]) for mark in re.finditer(r"[<>\[\](),]", text)]
    if not marks or marks[0][1] not in "<[(":
        return None
    head, start = text[: marks[0][0]], marks[0][0] + 1
    arguments: list[str] = []
    level = 0
    for place, mark in marks:
        level += (mark in "<[(") - (mark in ">])")
        if level == 0 or (level == 1 and mark == ","):
            arguments.append(text[start:place])
            start = place + 1
        if level == 0:
            if not arguments[-1]:  # `()` and `(64,)`
                arguments.pop()
            tail = text[start:]
            return (head, arguments, tail) if len(arguments) <= _LONGEST and (head or not tail) else None
    return None
