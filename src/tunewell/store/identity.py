"""When two records are the same one, worked out quickly enough for millions."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from tunewell.core.records import Measurement, canonical
from tunewell.store.codec import Record

Result = TypeVar("Result")

MOST_MEMO_KEYS = 100_000
_MOST_REMEMBERED = 250_000

# Unlike `canonical` it keeps 2.0 apart from 2, since other tools' opaque values must keep their types.
sorted_text = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=dict).encode


class Memo(dict[Any, Result]):
    """`function` of each key, worked out once. A hit costs no Python call.

    One that is `bounded` starts afresh when it is large, for keys that may all be different.
    """

    def __init__(self, function: Callable[[Any], Result], *, bounded: bool = False) -> None:
        self._function, self._bounded = function, bounded

    def __missing__(self, key: Any) -> Result:
        if self._bounded and len(self) > MOST_MEMO_KEYS:
            self.clear()
        result = self[key] = self._function(key)
        return result


class PerObject(Generic[Result]):
    """`function`, run once for each object: a reader's records share their problems and configs."""

    def __init__(self, function: Callable[[Any], Result]) -> None:
        self._function = function
        self._results: dict[int, Result] = {}
        self._alive: list[Any] = []  # Or a new object could get a dead one's id.

    def __call__(self, value: Any) -> Result:
        result = self._results.get(id(value))
        if result is None:
            if len(self._alive) == _MOST_REMEMBERED:
                self._results.clear()
                self._alive.clear()
            result = self._results[id(value)] = self._function(value)
            self._alive.append(value)
        return result


def quick_canonical(value: Any) -> str:
    """`canonical`, several times as fast for a value with no whole number written as a float."""
    text = sorted_text(value)
    return canonical(value) if ".0" in text or "e+" in text else text


def identity(record: Record) -> str:
    """A text that only identical records share."""
    return sorted_text(record._replace(problem=canonical(record.problem)))  # type: ignore[arg-type]


def distinct(measurements: Sequence[Measurement]) -> list[Measurement]:
    """The first of each set of identical measurements, in their order."""
    if len({each.time_ms for each in measurements}) == len(measurements):
        return list(measurements)
    # Spelling out a whole record is slow, so only those that agree in the cheap fields are.
    first_alike: dict[tuple[object, ...], Measurement] = {}
    spelt: dict[tuple[object, ...], set[str]] = {}
    kept = []
    for each in measurements:
        likeness = each.time_ms, each.run, each.taken
        if likeness not in first_alike:
            first_alike[likeness] = each
        else:
            if likeness not in spelt:
                spelt[likeness] = {identity(first_alike[likeness])}
            if (text := identity(each)) in spelt[likeness]:
                continue
            spelt[likeness].add(text)
        kept.append(each)
    return kept


def natural_order(value: Any) -> tuple[Any, ...]:
    """A sort key for any plain value, by which 64 comes before 128. Values that are `canonical` alike tie."""
    if isinstance(value, dict):
        return 5, tuple([(name, natural_order(value[name])) for name in sorted(value)])
    if isinstance(value, list):
        return 4, tuple(map(natural_order, value))
    if value is None:
        return (0,)
    return 1 if isinstance(value, bool) else 3 if isinstance(value, str) else 2, value


def record_order() -> Callable[[Record], tuple[Any, ...]]:
    """A sort key for records of one kind: by kernel, device, problem and build."""
    keys: dict[object, tuple[Any, ...]] = {}  # Tuples compare at once where they hold the same object.
    order = PerObject(lambda value: keys.setdefault(found := natural_order(value), found))

    def key(record: Record) -> tuple[Any, ...]:
        within = order(record.config) if isinstance(record, Measurement) else record.space
        return record.kernel, record.device, order(record.problem), record.build, within, record.taken

    return key
