"""Keeps the page small: short numbers, short texts, and as many rows as there is room for."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any, TypeVar

from tunewell.core.errors import printable

_LONGEST_TEXT = 300
_LARGEST_LOGARITHM = 100.0
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

_T = TypeVar("_T")


def embedded(value: Any) -> str:
    """JSON that cannot end the element which holds it. It is ASCII, so its length is its size."""
    return _encode(value).replace("<", "\\u003c")


def within(room: int, items: Iterable[_T], at_least: int = 0) -> list[_T]:
    """The first of `items` that fit in `room` bytes."""
    kept: list[_T] = []
    for each in items:
        room -= len(embedded(each)) + 1
        if room < 0 and len(kept) >= at_least:
            break
        kept.append(each)
    return kept


def label(value: object) -> str:
    """A long text keeps both of its ends, since names of templates tend to differ at the last."""
    text, half = str(value), _LONGEST_TEXT // 2
    return printable(text if len(text) <= _LONGEST_TEXT else f"{text[:half]}…{text[-half:]}")


def brief(number: float | None) -> float | None:
    return float(f"{number:.5g}") if number is not None and abs(number) < 1e300 else None


def ratio(logarithm: float) -> float | None:
    if not math.isfinite(logarithm):
        return None
    return brief(math.exp(max(-_LARGEST_LOGARITHM, min(logarithm, _LARGEST_LOGARITHM))))
