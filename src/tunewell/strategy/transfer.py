"""What related tasks say about each point: one more column of inputs for each task."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tunewell.core.domain import Point
from tunewell.strategy.encoder import Encoder, Floats
from tunewell.strategy.process import Beliefs, Process, telling
from tunewell.strategy.tasks import Task

_MOST_LEARNED = 128  # Trials from which a task's other points are predicted.
_FAVOURITES = 2048  # The tasks' best points that join the candidates.

# A point's merit is the square of its share of the best speed, which spreads the fast ones apart.
_UNTRIED_MERIT = 0.64  # Searches keep to fast configs, so one that none has tried is taken to be slower.
_POOLED_NOISE = 0.4  # The mean merit of a point depends on which tasks happened to try it.
_HEADROOM = (
    0.1  # Guesses are squeezed into this much below the winner's merit, so that they keep their order.
)
_TOP = 3.0  # A task's column is 0 for an average point and this for its best.

_TRUST, _TRUST_VARIANCE = 1.5, 1.0  # The expected slope of the score on the tasks' mean, and its variance.
_TASK_VARIANCE = 1.0  # Shared out among the tasks' own slopes.
_NEARNESS = 0.2  # Points that the tasks rate alike lie closer together.
_UNEXPLAINED = 1.5

_LONGEST_OPENING = 5
_WORTH_OPENING = 0.01  # What a further point must add to the tasks' mean of the squared merit.


class Transfer:
    """A task's merit at a point that it never tried is what all the tasks suggest, bent to its own trials.

    With `favours_first`, the second task counts half as much as the first, the third a third, and so on.
    """

    def __init__(
        self, tasks: Sequence[Task], encoder: Encoder, rng: np.random.Generator, favours_first: bool
    ) -> None:
        self._tasks, self._encoder, self._rng = tasks, encoder, rng
        shares = 1 / np.arange(1, len(tasks) + 1) if favours_first else np.ones(len(tasks))
        self._shares = shares / shares.sum()
        self._cold = Beliefs.about(encoder)
        self._process = Process(self._cold)  # Fitting it to the tasks gains nothing that can be measured.
        self._pooled = self._sample(_pooled(tasks))
        self._samples: dict[int, tuple[Floats, Floats]] = {}
        self._scale: tuple[Floats, Floats] | None = None

    def favourites(self) -> list[Point]:
        """Each task's fastest points."""
        count = _FAVOURITES // len(self._tasks)
        return [point for task in self._tasks for point in itertools.islice(task.speeds, count)]

    def opening(self, points: Sequence[Point]) -> list[Point]:
        """A few of `points`, such that each task has one that is as near its best as can be."""
        merits = np.nan_to_num(self._measured(points)) ** 2
        chosen: list[int] = []
        while len(chosen) < _LONGEST_OPENING:
            if (gains := self._shares @ merits).max() <= (_WORTH_OPENING if chosen else 0):
                break
            chosen.append(row := int(gains.argmax()))
            merits = np.maximum(merits - merits[:, row, None], 0)
        return [points[row] for row in chosen]

    def encode(self, points: Sequence[Point]) -> Floats:
        """The encoder's columns, and then twice one for each task and one for their mean.

        The first call sets the scale.
        """
        inputs = self._encoder(points)
        if not points:
            return np.pad(inputs, ((0, 0), (0, 2 * len(self._tasks) + 2)))
        said = self._merits(points, inputs)
        if self._scale is None:
            self._scale = said.mean(0), _TOP / np.maximum(said.max(0) - said.mean(0), 0.01)
        said = np.clip((said - self._scale[0]) * self._scale[1], -2 * _TOP, 2 * _TOP)
        said = np.column_stack([said, said @ self._shares])
        return np.concatenate([inputs, said, said], axis=1, dtype=np.float32)

    def beliefs(self) -> Beliefs:
        """The scores follow the tasks' mean, and each task's share in that is learned."""
        own, count = self._cold, len(self._tasks) + 1
        nearness = _NEARNESS * np.append(self._shares, 1)
        slope_variances = np.append(_TASK_VARIANCE * self._shares, _TRUST_VARIANCE)
        return Beliefs(
            groups=np.concatenate([own.groups, len(own.weights) + np.arange(2 * count)]),
            weights=np.concatenate(
                [own.weights * np.where(own.is_effect, _UNEXPLAINED, 1), nearness, slope_variances]
            ),
            is_effect=np.concatenate([own.is_effect, np.repeat([False, True], count)]),
            sources=own.sources,
            slopes=np.concatenate([own.slopes, np.zeros(2 * count - 1), [_TRUST]]),
            amplitude=_UNEXPLAINED * own.amplitude,
        )

    def _measured(self, points: Sequence[Point]) -> Floats:
        """Merits, in a row for each task. NaN where it has no trial."""
        return np.array([_looked_up(task.speeds, points) for task in self._tasks]) ** 2

    def _merits(self, points: Sequence[Point], inputs: Floats) -> Floats:
        """Measured or guessed, in a column for each task."""
        merits = self._measured(points)
        if len(gaps := np.flatnonzero(np.isnan(merits).any(0))):
            shared = self._shared(inputs := inputs[gaps])
            for at, own in enumerate(merits):
                if (is_unknown := np.isnan(own[gaps])).any():
                    guessed = shared + self._process.predict(*self._quirks(at), inputs)
                    own[gaps[is_unknown]] = _below_winner(guessed[is_unknown])
        return merits.T

    def _shared(self, inputs: Floats) -> Floats:
        """The merits that all the tasks together suggest."""
        known, merits = self._pooled
        untried = min(float(merits.mean()), _UNTRIED_MERIT)
        return untried + self._process.predict(known, merits - untried, inputs, _POOLED_NOISE)

    def _quirks(self, at: int) -> tuple[Floats, Floats]:
        """The inputs of some trials of one task, and how much better they did than the tasks suggest."""
        if at not in self._samples:
            inputs, merits = self._sample(self._tasks[at].speeds)
            self._samples[at] = inputs, merits - self._shared(inputs)
        return self._samples[at]

    def _sample(self, speeds: dict[Point, float]) -> tuple[Floats, Floats]:
        """The inputs and merits of the points that are worth learning from."""
        points, values = list(speeds), np.fromiter(speeds.values(), float)
        rows = telling(values, _MOST_LEARNED, self._rng)
        return self._encoder([points[row] for row in rows]), values[rows] ** 2


def _below_winner(merits: Floats) -> Floats:
    excess = np.maximum(merits - (1 - _HEADROOM), 0)
    squeezed: Floats = np.maximum(merits - excess, 0) + _HEADROOM * np.tanh(excess / _HEADROOM)
    return squeezed


def _pooled(tasks: Sequence[Task]) -> dict[Point, float]:
    """The mean speed of each point, over the tasks that have tried it."""
    points = list(dict.fromkeys(itertools.chain.from_iterable(task.speeds for task in tasks)))
    means = np.nanmean([_looked_up(task.speeds, points) for task in tasks], axis=0)
    return dict(zip(points, means.tolist(), strict=True))


def _looked_up(speeds: dict[Point, float], points: Sequence[Point]) -> Floats:
    return np.fromiter(map(speeds.get, points, itertools.repeat(math.nan)), float, len(points))
