"""What related tasks say about each point: one more column of inputs for each task."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tunewell.core.domain import ABSENT, Domain, Parameter, Point
from tunewell.core.records import Prior
from tunewell.strategy.encoder import Encoder, Floats, number
from tunewell.strategy.process import Beliefs, Process, scores_of, standard, telling

MOST_TASKS = 32
_MOST_LEARNED = 128  # Trials of one task from which its other points are predicted.
_FAVOURITES = 2048  # The tasks' best points that join the candidates.
_FIT_STEPS = 10
_TOP = 3.0  # A task's column is 0 for an average point and this for its best.

_TRUST = 2.0  # The expected slope of the score on the tasks' mean.
_TRUST_VARIANCE = 0.3
_TASK_VARIANCE = 2.0  # Shared out among the tasks' own slopes.
_NEARNESS = 0.2  # Points that the tasks rate alike lie closer together.
_UNEXPLAINED = 1.5


class Transfer:
    """The first `MOST_TASKS` priors that hold a time."""

    def __init__(
        self,
        priors: Iterable[Prior],
        domain: Domain,
        encoder: Encoder,
        cold: Beliefs,
        rng: np.random.Generator,
    ) -> None:
        self._domain, self._encoder, self._cold = domain, encoder, cold
        usable = (
            times for prior in priors if any(map(math.isfinite, (times := _times(prior, domain)).values()))
        )
        self._tasks = [_Task(times, encoder, cold, rng) for times in itertools.islice(usable, MOST_TASKS)]
        self._scale: tuple[Floats, Floats] | None = None

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def favourites(self) -> list[Point]:
        """The valid points among each task's fastest."""
        fastest = (point for task in self._tasks for point in task.fastest(_FAVOURITES // len(self._tasks)))
        return list(filter(self._domain.allows, dict.fromkeys(fastest)))

    def encode(self, points: Sequence[Point]) -> Floats:
        """The encoder's columns, then one for each task and for their mean. The first call sets the scale."""
        inputs = self._encoder(points)
        if not self._tasks or not points:
            return np.pad(inputs, ((0, 0), (0, len(self._tasks) + bool(self._tasks))))
        said = np.column_stack([task.scores(points, inputs) for task in self._tasks])
        if self._scale is None:
            self._scale = said.mean(0), _TOP / np.maximum(said.max(0) - said.mean(0), 0.05)
        said = np.clip((said - self._scale[0]) * self._scale[1], -2 * _TOP, 2 * _TOP)
        return np.column_stack([inputs, said, said.mean(1)]).astype(np.float32)

    def beliefs(self) -> Beliefs:
        """The scores follow the tasks' mean, and each task's share in that is learned."""
        cold, count = self._cold, len(self._tasks)
        shares = np.array([1 / count] * count + [1.0])
        return Beliefs(
            groups=np.concatenate([cold.groups, len(cold.weights) + np.arange(count + 1)]),
            weights=np.concatenate([cold.weights, _NEARNESS * shares]),
            sources=cold.sources,
            slopes=np.concatenate([np.zeros(len(cold.groups) + count), [_TRUST]]),
            slope_variances=np.array([_TASK_VARIANCE / count] * count + [_TRUST_VARIANCE]),
            amplitude=_UNEXPLAINED,
        )


class _Task:
    """A related task's score at any point: measured where it has a trial, and predicted elsewhere."""

    def __init__(
        self, times: dict[Point, float], encoder: Encoder, cold: Beliefs, rng: np.random.Generator
    ) -> None:
        self._points = list(times)
        values = np.array(list(times.values()))
        # Order separates the best few; speed says how far ahead they are.
        self._scores = standard(scores_of(values) + standard(values.min() / values))
        # A task with only a few trials was cut down to its winners, so unknown points count as worse.
        self._scores += 1 / len(values)
        self._measured = dict(zip(times, self._scores.tolist(), strict=True))
        self._learned = telling(self._scores, _MOST_LEARNED, rng)
        self._inputs = encoder([self._points[at] for at in self._learned])
        self._cold = cold
        self._process: Process | None = None

    def fastest(self, count: int) -> list[Point]:
        return [self._points[at] for at in np.argsort(-self._scores, kind="stable")[:count]]

    def scores(self, points: Sequence[Point], inputs: Floats) -> Floats:
        scores = np.array(list(map(self._measured.get, points, itertools.repeat(math.nan))))
        if (unknown := np.isnan(scores)).any():
            known = self._scores[self._learned]
            if self._process is None:
                self._process = Process(self._cold)
                self._process.fit(self._inputs, known, _FIT_STEPS)
            guesses = self._process.predict(self._inputs, known, inputs[unknown])
            scores[unknown] = guesses.clip(max=0.98 * float(known.max()))  # No guess outranks the winner.
        return scores


def _times(prior: Prior, domain: Domain) -> dict[Point, float]:
    """A task's trials at the closest points of today's space, which need not be valid.

    Other parameters are ignored, and the fastest trial speaks for a point that has several.
    """
    configs = [config for config, _ in prior]
    columns = domain.columns(configs)
    moved = np.zeros(len(configs), bool)
    for (name, parameter), column in zip(domain.parameters.items(), columns, strict=True):
        if None in column:
            foreign = [row for row, position in enumerate(column) if position is None]
            closest = _closest(parameter, [configs[row][name] for row in foreign])
            for row, position in zip(foreign, closest, strict=True):
                column[row] = position
            moved[foreign] = True
    values = np.array([time_ms for _, time_ms in prior], float)
    values[~(values > 0)] = math.inf
    points: list[Any] = list(zip(*columns, strict=True))
    times = dict(zip(points, values.tolist(), strict=False))
    if len(times) < len(points):
        # The last to be written stays: an exact trial rather than a moved one, and then the fastest.
        times.update((points[row], float(values[row])) for row in np.lexsort((-values, ~moved)).tolist())
    times.pop((ABSENT,) * len(columns), None)
    return times


def _closest(parameter: Parameter, values: list[Any]) -> list[int]:
    """The position of the size that is closest to each value. ABSENT for what is no size."""
    sizes = sorted((size, at) for at, size in enumerate(map(number, parameter.values)) if size is not None)
    borders = [(low + high) / 2 for (low, _), (high, _) in itertools.pairwise(sizes)]
    return [
        ABSENT if size is None or not sizes else sizes[bisect.bisect(borders, size)][1]
        for size in map(number, values)
    ]
