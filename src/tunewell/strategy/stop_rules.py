"""When a search with no budget ends: once it has levelled off, or sooner if a related task agrees with it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tunewell.core.domain import Domain, Point
from tunewell.strategy.tasks import Task

MOST_TRIALS = 200
UNLIKELY_TO_PAY = "more trials were unlikely to gain 1%"
AGREED = "agreed with a related search"

_WORTHWHILE = 1.01
_LEAST_TRIALS = 24
_LEAST_PATIENCE = 12
_MOST_PATIENCE = 44

_AGREED_PATIENCE = 3
_GAP_PATIENCE = 500  # A gap of 10% earns 5 more trials, and one of 20% earns 20.
_MOST_AGREED_PATIENCE = 24
_UNRELATED_GAP = 0.6
_LEAST_EXPLORED = 20  # Configs that a search has not tried itself, but the tasks that agree with it have.
_NO_CREDIT_GAP = 0.25  # A task's configs count for less as its gap nears this.
_NEAR_WINNER = 0.95
_LEAST_BARE_GAP = 0.1  # A winner alone cannot show how much the other configs have moved.


class Agreement:
    """How far the related tasks bear a search out.

    A task's gap is the most by which any config's share of the best speed differs between it and this
    search. A small gap means that the task's trials are nearly as good as this search's own.
    """

    def __init__(self, tasks: Sequence[Task], domain: Domain) -> None:
        found = ((task, next(filter(domain.allows, task.speeds), None)) for task in tasks)
        self._tasks = [(task, winner) for task, winner in found if winner is not None and task.speeds[winner]]
        self.winners = [winner for _, winner in self._tasks]  # The fastest valid point of each.

    def trials_left(self, times: Mapping[Point, float]) -> float:
        """How many more trials may fail to gain before the search ends. Infinite if no task agrees."""
        if (best := min(times.values(), default=math.inf)) == math.inf:
            return _AGREED_PATIENCE + 1  # Nothing can be compared yet, so a long batch might be wasted.
        speeds = {point: best / time for point, time in times.items()}
        patience = min(self._patience_by_trials(speeds), self._patience_by_winners(speeds))
        return patience - _stall(list(times.values()))

    def _patience_by_trials(self, speeds: Mapping[Point, float]) -> float:
        """Short searches must not vouch for each other for ever, so between them they must have explored."""
        gaps = [(_gap(speeds, task, winner), task) for task, winner in self._tasks]
        gaps.sort(key=lambda pair: pair[0])
        known, explored = set(speeds), 0.0
        for gap, task in gaps:
            if gap < _NO_CREDIT_GAP and explored < _LEAST_EXPLORED:
                explored += len(task.speeds.keys() - known) * (1 - gap / _NO_CREDIT_GAP)
                known.update(task.speeds)
        return max(_patience(gaps[0][0]), _LEAST_EXPLORED - explored) if gaps else math.inf

    def _patience_by_winners(self, speeds: Mapping[Point, float]) -> float:
        """One winner may be a poor one, so it takes two tasks that hold nothing else."""
        gaps = sorted(1 - speeds.get(winner, -math.inf) for task, winner in self._tasks if task.is_bare)
        return _patience(max(gaps[1], _LEAST_BARE_GAP)) if len(gaps) > 1 else math.inf


def _gap(speeds: Mapping[Point, float], task: Task, winner: Point) -> float:
    """Infinite unless both have tried two configs, of which one was among the task's best."""
    theirs = {point: task.speeds[point] / task.speeds[winner] for point in speeds if point in task.speeds}
    if len(theirs) < 2 or max(theirs.values()) < _NEAR_WINNER:
        return math.inf
    return max(abs(speeds[point] - speed) for point, speed in theirs.items())


def _patience(gap: float) -> float:
    if gap >= _UNRELATED_GAP:
        return math.inf
    return min(_AGREED_PATIENCE + _GAP_PATIENCE * gap**2, _MOST_AGREED_PATIENCE)


def _stall(times: Sequence[float]) -> int:
    """How many trials have followed the first that came within 1% of the best. Failures are infinite."""
    enough = min(times, default=math.inf) * _WORTHWHILE
    return next((len(times) - count for count, time in enumerate(times, 1) if time <= enough), 0)


def has_levelled_off(times: Sequence[float]) -> bool:
    """Whether the search has gone long enough without a gain.

    Where configs differ much, an untried one may be much faster, so each percent between the best
    and the median earns one more trial. The model's own expected improvement is no guide:
    it is as low beside a local optimum as beside the best.
    """
    ran = sorted(filter(math.isfinite, times))
    if len(times) < _LEAST_TRIALS or len(ran) < _LEAST_PATIENCE:
        return False
    percent = 100 * (math.log(ran[len(ran) // 2]) - math.log(ran[0]))
    return _stall(times) >= min(_LEAST_PATIENCE + percent, _MOST_PATIENCE)
