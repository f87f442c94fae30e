"""Priors in the terms of today's space."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tunewell.core.domain import ABSENT, Domain, Parameter, Point
from tunewell.core.records import Prior
from tunewell.strategy.encoder import number

MOST_TASKS = 32


class Task(NamedTuple):
    """What a related search measured, at the closest points of today's space, which need not be valid."""

    speeds: dict[Point, float]  # The fastest first, which has 1. A failure has 0.

    @property
    def is_bare(self) -> bool:
        """Whether it was cut down to its winner."""
        return len(self.speeds) == 1


def tasks_of(priors: Iterable[Prior], domain: Domain) -> list[Task]:
    """The first `MOST_TASKS` priors that hold a time."""
    tasks = (_task(prior, domain) for prior in priors)
    return list(itertools.islice(filter(None, tasks), MOST_TASKS))


def _task(prior: Prior, domain: Domain) -> Task | None:
    """Other parameters are ignored, and the fastest trial speaks for a point that has several."""
    configs = [config for config, _ in prior]
    columns = domain.columns(configs)
    is_moved = np.zeros(len(configs), bool)
    for (name, parameter), column in zip(domain.parameters.items(), columns, strict=True):
        if None in column:
            foreign = [row for row, position in enumerate(column) if position is None]
            closest = _closest(parameter, [configs[row][name] for row in foreign])
            for row, position in zip(foreign, closest, strict=True):
                column[row] = position
            is_moved[foreign] = True
    times = np.array([time_ms for _, time_ms in prior], float)
    times[~(times > 0)] = math.inf
    points: list[Any] = list(zip(*columns, strict=True))
    # The last to be written stays: an exact trial rather than a moved one, and then the fastest.
    order = np.lexsort((-times, ~is_moved)).tolist() if points else []
    row_of = dict(zip(map(points.__getitem__, order), order, strict=True))
    row_of.pop((ABSENT,) * len(columns), None)
    rows = np.sort(np.fromiter(row_of.values(), np.intp))
    rows = rows[np.argsort(times[rows], kind="stable")]
    if not len(rows) or times[rows[0]] == math.inf:
        return None
    speeds = dict(
        zip(map(points.__getitem__, rows.tolist()), (times[rows[0]] / times[rows]).tolist(), strict=True)
    )
    return Task(speeds)


def _closest(parameter: Parameter, values: list[Any]) -> list[int]:
    """The position of the size that is closest to each value. ABSENT for what is no size."""
    sizes = sorted((size, at) for at, size in enumerate(map(number, parameter.values)) if size is not None)
    borders = [(low + high) / 2 for (low, _), (high, _) in itertools.pairwise(sizes)]
    return [
        ABSENT if size is None or not sizes else sizes[bisect.bisect(borders, size)][1]
        for size in map(number, values)
    ]
