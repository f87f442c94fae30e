"""The trials of one search: each candidate is examined, then timed, and the outcome is recorded."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Sequence
from typing import Any, Self

from tunewell.catalog.layers import Catalog
from tunewell.check.bits import OtherBits
from tunewell.check.cases import Untelling
from tunewell.check.evidence import Evidence
from tunewell.core.device_lock import work_clock
from tunewell.core.domain import Point
from tunewell.core.records import STATUSES, Measurement, rounded, sizes_in
from tunewell.core.state import counted
from tunewell.measure.executors import Failed, Overrun
from tunewell.measure.runner import Timing
from tunewell.solvers.configs import Configs
from tunewell.solvers.examiner import Examiner

_QUICK_SAVE_SECONDS = 0.005
TIMED_AS = "timed_as"  # A note on a trial whose time was scaled to the sizes that its search began with.


def timed_sizes(measurement: Measurement) -> str:
    return str(measurement.notes.get(TIMED_AS) or sizes_in(measurement.arguments))


class Trials(Examiner):
    needs_device_alone = True
    runs_beside_program = False  # Whether the caller's own work goes on between trials.

    def __init__(self, configs: Configs, catalog: Catalog) -> None:
        super().__init__(configs, catalog)
        self.results: dict[Point, Measurement] = {}  # The last word on each config.
        self.least_ms: dict[Point, float] = {}  # For each distinct binary that works.
        self.twins: dict[Point, Point] = {}  # For a config, the earlier one with the same binary.
        self.sizes = sizes_in(configs.recorded_arguments)  # All its times are for these.
        self.seconds_measuring = 0.0
        self.has_own_timer = bool(configs.call.launching and configs.call.launching.timer)
        self.numbered_from = 1  # Other processes may be making the trials before these.
        # Configs that differ from the baseline are stored only once it is clear that the baseline is right.
        self.disagreements: list[Measurement] = []
        self._first_with: dict[Hashable, Point] = {}
        self._unsaved: list[Measurement] = []
        self._saved_at, self._saving_seconds = time.monotonic(), 0.0
        self.seconds = catalog.options.seconds or math.inf  # The limit of the whole search.

    def __enter__(self) -> Self:
        super().__enter__()
        self.elapsed = self.enter_context(work_clock())
        self.runner.seconds_left = lambda: self.seconds - self.elapsed()
        self.callback(self.save)
        return self

    @property
    def unrecorded(self) -> dict[Point, Failed]:
        """Failures that say nothing about the config, such as a lack of memory, compiler or time."""
        return {point: each for point, each in self.failures.items() if each.status not in STATUSES}

    def adopt(self, point: Point, measurement: Measurement, twin: Point | None) -> None:
        """Takes an earlier process's trial as its own."""
        self.results[point] = measurement
        if not measurement.time_ms:
            self.failures[point] = Failed(measurement.status, str(measurement.notes.get("reason", "")))
        elif twin is not None:
            self.twins[point] = twin
        else:
            self.least_ms[point] = measurement.time_ms

    def attempt(self, point: Point) -> None:
        """Checks and times a candidate that is built. The caller holds the device."""
        self._try(point)
        # A Python candidate can take the whole process down, so what came before it is saved first.
        is_cheap = not self.runs_in_worker and self._saving_seconds < _QUICK_SAVE_SECONDS
        if is_cheap or time.monotonic() - self._saved_at > max(0.1, 20 * self._saving_seconds):
            self.save()

    def _try(self, point: Point) -> None:
        started = time.monotonic()
        if not self._is_twin(point):
            with counted("trials" if point in self.candidates else None, unless=Untelling):
                has_passed = self._examine(point, self.judge.look)
            if has_passed:
                self._time(point)
                self.compare_bits(point, thoroughly=False)
        self.seconds_measuring += time.monotonic() - started

    def _first_look(self, point: Point) -> Timing | None:
        return self.runner.first_look(self.candidates[point])

    def _time(self, point: Point) -> None:
        try:
            measured = self._first_look(point)
        except Failed as failure:
            self.fail(point, failure)
            return
        if measured:
            self.least_ms[point] = measured.least_ms
            self.record(point, measured)
        else:
            self.failures[point] = Failed("invalid_time", "the clock gave no valid time")

    def _is_twin(self, point: Point) -> bool:
        """Whether an earlier candidate with the same binary has settled this one."""
        if point not in self.candidates:
            return False
        identity = self.candidates[point].variant.identity
        twin = self._first_with.setdefault(identity, point)
        if twin == point or twin not in self.results:
            return False
        if callable(self.standard.check):  # It sees the config, so only the time can be shared.
            if twin not in self.least_ms:
                self._first_with[identity] = point
                return False
            if not self._examine(point, self.judge.look):
                return True
        self.twins[point] = twin
        self._copy_to_twin(point)
        return True

    def time_round(self, points: Sequence[Point]) -> dict[Point, float]:
        """One sample of each. One that fails now is out."""
        with self.holding_device():
            return {point: sample for point in points if (sample := self._sample(point))}

    def _sample(self, point: Point) -> float | None:
        candidate = self.candidates[point]
        try:
            return self.runner.sample(candidate) or self.runner.sample(candidate)
        except Failed as failure:
            self.fail(point, failure)
            return None

    def last_check(self, point: Point) -> Evidence | None:
        """For the winner. A race between threads, or state that is kept between calls, may only show now."""
        self.confirm(point, again=True)
        return self.evidence(point) if self.has_passed(point) else None

    def record(self, point: Point, measured: Timing, **notes: Any) -> None:
        spread_ms = measured.spread_ms and rounded(measured.spread_ms)
        self._keep(point, self.measurement(point, "ok", rounded(measured.time_ms), spread_ms, **notes))
        self._copy_to_twins_of(point)

    def _record_failure(self, point: Point, failure: Failed) -> None:
        self.least_ms.pop(point, None)
        # Other bits are no fault, so the time stands for searches that do not ask to be reproducible.
        if failure.status in STATUSES and not isinstance(failure, OtherBits):
            notes = {"reason": failure.reason, **({"overran": True} if isinstance(failure, Overrun) else {})}
            self._keep(point, self.measurement(point, failure.status, None, None, **notes))
            if not callable(self.standard.check):
                self._copy_to_twins_of(point)

    def _copy_to_twins_of(self, original: Point) -> None:
        for point in [each for each, twin in self.twins.items() if twin == original]:
            self._copy_to_twin(point)

    def _copy_to_twin(self, point: Point) -> None:
        original = self.results[self.twins[point]]
        notes = {name: note for name, note in original.notes.items() if name != "trial"}
        notes["same_as"] = original.config
        outcome = original.status, original.time_ms, original.spread_ms
        self._keep(point, self.measurement(point, *outcome, **notes))

    def _keep(self, point: Point, measurement: Measurement) -> None:
        if point not in self.results:
            measurement = measurement._replace(
                notes={**measurement.notes, "trial": self.numbered_from + len(self.results)}
            )
        self.results[point] = measurement
        (self.disagreements if self.disagrees(measurement) else self._unsaved).append(measurement)

    def disagrees(self, measurement: Measurement) -> bool:
        """Whether it was rejected only for differing from the baseline, which may itself be the wrong one."""
        is_wrong = measurement.status == "wrong_result" and "overran" not in measurement.notes
        return is_wrong and self.standard.against == "default"

    def detail(self, point: Point) -> str:
        """Why it failed, in words that may quote the caller's data, and so are never stored."""
        failure = self.failures.get(point)
        return failure.detail if failure else str(self.results[point].notes.get("reason", ""))

    def uphold_disagreements(self) -> None:
        self._unsaved += self.disagreements
        self.disagreements = []

    def save(self) -> None:
        if self._unsaved:
            started = time.monotonic()
            unsaved, self._unsaved = self._unsaved, []
            self.catalog.store.add(unsaved)
            self._saved_at = time.monotonic()
            self._saving_seconds = self._saved_at - started
