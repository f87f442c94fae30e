"""Keeps several threads compiling. One that would wait for a slow compile takes another config instead."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from tunewell.core.domain import Point
from tunewell.measure.race import median
from tunewell.toolchain.commands import in_parallel

_T = TypeVar("_T")

Spare = Callable[[], Sequence[Point]]  # Gives a further config that is worth building, if there is one.

_OVERDUE = 1.5  # times the median compile
_LEAST_OVERDUE_SECONDS = 0.1  # A shorter wait is not worth a trial that no result has steered.


class Builds:
    """For one search, so that it learns how long a compile takes. `preparations` run beside the first."""

    def __init__(self, preparations: Sequence[Callable[[], object]]) -> None:
        self._preparations = preparations
        self._changed = threading.Condition()
        self._seconds: list[float] = []
        self._waiting: deque[Point] = deque()
        self._running: dict[Point, float] = {}  # When each began. Spare ones are not listed.
        self._spare: Spare | None = None

    def run(
        self, build: Callable[[Point], _T], points: Sequence[Point], at_once: int, spare: Spare | None = None
    ) -> dict[Point, _T]:
        """What came of each of `points`, and of any spare ones."""
        built: dict[Point, _T] = {}

        def work() -> None:
            try:
                while (point := self._next()) is not None:
                    built[point] = self._timed(build, point)
            except BaseException:
                self._give_up()
                raise

        self._waiting, self._running, self._spare = deque(points), {}, spare
        jobs = [*self._preparations, *[work] * (at_once if spare else min(at_once, len(points)))]
        self._preparations = []
        try:
            in_parallel(jobs, at_once)
        finally:
            self._give_up()
        return built

    def _timed(self, build: Callable[[Point], _T], point: Point) -> _T:
        started = time.monotonic()
        result = build(point)
        with self._changed:
            self._seconds.append(time.monotonic() - started)
            self._running.pop(point, None)
            self._changed.notify_all()
        return result

    def _next(self) -> Point | None:
        with self._changed:
            if self._waiting:
                self._running[point := self._waiting.popleft()] = time.monotonic()
                return point
            while self._running and self._spare:
                if not self._seconds:
                    self._changed.wait()
                    continue
                patience = max(_OVERDUE * median(self._seconds), _LEAST_OVERDUE_SECONDS)
                if (left := min(self._running.values()) + patience - time.monotonic()) > 0:
                    self._changed.wait(left)
                elif more := self._spare():
                    return more[0]
                else:
                    self._spare = None
            return None

    def _give_up(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._spare = None
            self._changed.notify_all()
