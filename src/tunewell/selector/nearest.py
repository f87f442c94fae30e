"""The `nearest` rule: which known problem, and which known device, is most like this one."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tunewell.core.device import device_of_key, label_names
from tunewell.core.records import Problem
from tunewell.selector.fields import Column, Value, columns_of, flatten, log_scale

# Distances are squared doublings, so another dtype is farther than any two real sizes are.
_OTHER_CATEGORY = 100.0**2
_MISSING = 8.0**2
_FIRST_BATCH = 16
_RENAMED = 2  # The tier of a device that differs in its name alone.

Peaks = Mapping[str, tuple[float, float]]  # Devices' GFLOP/s and GB/s.


class Neighbours:
    """Known problems, to be searched by likeness. Safe in any thread."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._count = len(problems)
        # A field on which all agree cannot change their order.
        self._fields = {
            name: _Field(column) for name, column in columns_of(problems).items() if column.varies
        }

    def closest(self, problem: Problem) -> Iterator[int]:
        """Indices of the known problems, from closest to farthest. Of two as close, the earlier is first."""
        wanted = flatten(problem)
        distances, step = np.zeros(self._count), np.empty(self._count)
        for name, field in self._fields.items():
            distances += field.distances(wanted.get(name)).take(field.codes, out=step, mode="clip")
        # Most callers stop at the first index, so sort no more than is asked for.
        if self._count:
            yield int(distances.argmin())
        given, batch = 1, _FIRST_BATCH
        while given < self._count:
            last = min(given + batch, self._count) - 1
            within = np.flatnonzero(distances <= np.partition(distances, last)[last])
            yield from map(int, within[np.argsort(distances[within], kind="stable")][given:])
            given, batch = len(within), batch * 16


class _Field:
    def __init__(self, column: Column) -> None:
        self.codes = column.codes
        self._scaled = log_scale(column.numbers())
        self._categories = {value: code for code, value in enumerate(column.values) if type(value) is str}
        self._category_codes = np.array(list(self._categories.values()), np.intp)

    def distances(self, wanted: Value | None) -> NDArray[np.float64]:
        """From `wanted` to each of the column's values, of which the first stands for a missing one."""
        if wanted is None:
            distances = np.full(len(self._scaled), _MISSING)
        elif isinstance(wanted, str):
            distances = np.full(len(self._scaled), _OTHER_CATEGORY)
            distances[self._categories.get(wanted, 0)] = 0.0
        else:
            distances = self._scaled - log_scale(np.array(wanted))
            distances *= distances
            distances[self._category_codes] = _OTHER_CATEGORY
        distances[0] = 0.0 if wanted is None else _MISSING
        return distances


def devices_by_closeness(here: str, others: Iterable[str], peaks: Peaks) -> list[str]:
    """`others`, each once, from most to least like `here`."""
    return sorted(set(others), key=lambda other: (_remoteness(here, other, peaks), other))


def is_same_device(one: str, other: str) -> bool:
    """Whether two keys or labels name one part, perhaps under two names."""
    return bool(one) and _remoteness(one, other, {})[0] <= _RENAMED


def _remoteness(here: str, other: str, peaks: Peaks) -> tuple[int, float]:
    """A tier of likeness, and a distance within that tier."""
    if other == here:
        return 0, 0.0
    if label_names(other, here) or label_names(here, other):
        return 1, 0.0
    this, that = device_of_key(here), device_of_key(other)
    if this is None or that is None:
        return (6 if other else 7), 0.0
    if that._replace(name=this.name) == this:
        return _RENAMED, _unlike(this.name, that.name)
    # The distance is in doublings. The size of memory says little about which config is fastest.
    gap = _doublings(this.units, that.units) + _doublings(this.memory, that.memory) / 4
    ours, theirs = peaks.get(here), peaks.get(other)
    if ours and theirs and all(0 < peak < math.inf for peak in (*ours, *theirs)):
        gap = gap / 8 + sum(map(_doublings, ours, theirs)) / 2
    tier = 5 if that.runtime != this.runtime else 4 if that.arch != this.arch else 3
    return tier, gap + 2 * _unlike(this.arch, that.arch) + _unlike(this.name, that.name) / 16


def _doublings(one: float, other: float) -> float:
    return abs(math.log2(one or 1) - math.log2(other or 1))


def _unlike(one: str, other: str) -> float:
    """From 0 for equal names to 1 for names with no common start: `sm_86` is close to `sm_80`."""
    common = sum(itertools.takewhile(bool, map(operator.eq, one, other)))
    return 1 - common / max(len(one), len(other))
