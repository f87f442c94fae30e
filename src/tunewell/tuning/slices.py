"""Trials that are made a slice at a time, by the calls of a program that must not wait for a search.

The job runs in a thread of its own, and builds there. It hands each step that needs the device to the next
call, which runs it on copies of its own arguments. Between calls only the builds and the results are kept.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from tunewell.backends.protocol import Variant
from tunewell.catalog.layers import Catalog
from tunewell.check.cases import ReferenceFailed, Untelling
from tunewell.check.evidence import Evidence
from tunewell.core.device_lock import timing_if_free, work_clock
from tunewell.core.domain import Point
from tunewell.core.errors import Error
from tunewell.core.records import Measurement, sizes_in
from tunewell.core.state import ForkSafeLock
from tunewell.measure.executors import Candidate, Failed, FatalCrash, has_idle_worker, start_worker
from tunewell.measure.runner import Timing
from tunewell.solvers.builds import Spare
from tunewell.solvers.configs import Configs
from tunewell.tuning.trials import TIMED_AS, Trials, timed_sizes

_T = TypeVar("_T")

_SLICE_SECONDS = 0.012  # After so long, a slice starts no further step.
_NEXT_STEP_SECONDS = 0.003  # A job that takes longer to name its next step is compiling or thinking.
_FIRST_WAIT_SECONDS = 1.0
_TIMES_THE_SLOWEST = 8  # A run in the worker that takes so much longer than any before it is cut off.

# One job compiles, or one slice runs, at a time. So no slice is timed beside this process's compiles.
_turn = ForkSafeLock()


class Stopped(BaseException):
    """Ends the job's thread. It is no `Exception`, so that nothing takes it for a config's failure."""


class Unsuitable(Exception):
    """This call can tell the job nothing, though another might. `is_costly` if finding that out took runs."""

    def __init__(self, is_costly: bool) -> None:
        self.is_costly = is_costly


class _Unbuilt(BaseException):
    """A step needs these configs, and a slice never compiles."""

    def __init__(self, points: list[Point]) -> None:
        self.points = points


class _Step:
    def __init__(self, work: Callable[[], Any], point: Point) -> None:
        self.work, self.is_done, self.needs_worker = work, False, False
        self.result: Any = None
        self.point, self.unbuilt = point, [point]  # While `unbuilt` is not empty, the job must prepare it.
        self.error = ""  # Only the words are kept, since a traceback would hold the caller's arrays.


class SlicedTrials(Trials):
    """`configs` must be hollow. `between_steps` is called in the job's thread, and may raise `Stopped`."""

    runs_beside_program = True

    def __init__(self, configs: Configs, catalog: Catalog, between_steps: Callable[[], None]) -> None:
        super().__init__(configs, catalog)
        self.at_once = max(1, self.at_once - 1)  # One core is left to the program.
        self._shelf = self._shelf._replace(is_background=True)
        self.compiling: set[int] = set()  # The threads that are building a config right now.
        self._hollow, self._between_steps = configs, between_steps
        self._changed = threading.Condition()
        self._step: _Step | None = None
        self._is_stopped = False
        self._slice: _Slice | None = None  # Set only while a caller runs a step, and the job's thread waits.

    # The job's side.

    def __enter__(self) -> Self:
        self.elapsed = self.enter_context(work_clock())
        self.callback(self.save)
        self.callback(self.stop)
        return self

    def take_sizes_of(self, earlier: Iterable[Measurement]) -> None:
        """A search that is resumed goes on with the sizes that it began with."""
        timed = [each for each in earlier if each.time_ms]
        self.sizes = timed_sizes(max(timed, key=lambda each: each.taken)) if timed else self.sizes

    @property
    def needs_baseline(self) -> bool:
        return self.standard.against == "default" and self.baseline is None

    def holding_device(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # Each slice holds it.

    def build(self, points: Iterable[Point], spare: Spare | None = None) -> None:
        if self._slice:
            self._bring(list(points))
        elif unbuilt := self.unbuilt(points):
            with self._own_turn():
                super().build(unbuilt, spare)
            self._require_running()  # The compilers of a job that is stopped are killed.

    def require_buildable(self, point: Point) -> None:
        self.build([point])
        if failure := self._unbuildable.get(point):
            raise Error(f"Its configs cannot be built without the arrays' data. {failure.reason}")

    @contextlib.contextmanager
    def _own_turn(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            with self.elapsed.paused():
                held.enter_context(_turn)
            yield

    def _variant(self, point: Point) -> Variant | Failed:
        self.compiling.add(threading.get_ident())
        try:
            self._require_running()
            return super()._variant(point)
        finally:
            self.compiling.discard(threading.get_ident())

    def _in_a_slice(self, point: Point, work: Callable[[], _T]) -> _T:
        """Has a later call do `work`, and waits for that."""
        if self._slice:
            self._bring([point])
            return work()
        step = _Step(functools.partial(self._in_a_slice, point, work), point)
        while step.unbuilt:
            self.build(step.unbuilt)
            self._between_steps()
            if (candidate := self.candidates.get(point)) and candidate.remote:
                with self._own_turn():
                    start_worker(candidate.remote)
            step.needs_worker = bool(candidate and candidate.remote)
            step.unbuilt, step.is_done = [], False
            self._wait_for(step)
            if step.error:
                raise Error(step.error)
            self._require_running()
        result: _T = step.result
        return result

    def _wait_for(self, step: _Step) -> None:
        """Once another process has decided, no call brings a slice. So it looks up, ever more seldom."""
        seconds = _FIRST_WAIT_SECONDS
        with self.elapsed.paused():
            with self._changed:
                self._step = step
                self._changed.notify_all()
            while True:
                with self._changed:
                    if self._changed.wait_for(lambda: step.is_done or self._is_stopped, seconds):
                        return
                with _turn:  # No slice is running now, so the job may end.
                    self._between_steps()
                seconds *= 2

    def _require_running(self) -> None:
        if self._is_stopped:
            raise Stopped

    # The steps.

    def _try(self, point: Point) -> None:
        self._in_a_slice(point, functools.partial(super()._try, point))

    def verify(self, points: Iterable[Point]) -> None:
        self.build(points := [each for each in points if not self.has_passed(each)])
        for point in points:
            self._in_a_slice(point, functools.partial(super().verify, [point]))

    def compare_bits(self, point: Point, thoroughly: bool) -> None:
        if self.configs.is_reproducible and self.has_passed(point):
            self._in_a_slice(point, functools.partial(super().compare_bits, point, thoroughly))

    def last_check(self, point: Point) -> Evidence | None:
        """Evidence is for one call's sizes, so the winner gets all of its checks again on that call."""
        check = super().last_check
        return self._in_a_slice(
            point, lambda: check(point) if self._examine(point, self.judge.look) else None
        )

    def _sample(self, point: Point) -> float | None:
        def sample() -> float | None:
            try:
                with self._unless_the_call_is_at_fault(point):
                    self._warm_up(point)
            except Failed as failure:
                self.fail(point, failure)
                return None
            time_ms = Trials._sample(self, point)
            return time_ms and time_ms * self._scale()

        return self._in_a_slice(point, sample)

    # What a step does differently, since each slice has other data and perhaps other sizes.

    def _bring(self, points: list[Point]) -> None:
        """Makes these configs ready to run on this call's arguments."""
        assert self._slice is not None
        if not all(map(self.configs.domain.allows, points)):
            raise Unsuitable(is_costly=False)
        if unbuilt := self.unbuilt(points):
            raise _Unbuilt(unbuilt)
        for point in (self.candidates.keys() & points) - self._slice.brought:
            self.candidates[point] = self.candidate(point, self.candidates[point].variant)
            self._slice.brought.add(point)

    def _examine(self, point: Point, examine: Callable[[Candidate], None]) -> bool:
        if self.baseline is not None and self.judge.trusted is None:
            self._require_passing(self.baseline)  # This slice's judge learns from it what to expect.

        def examined(candidate: Candidate) -> None:
            with self._unless_the_call_is_at_fault(point):
                examine(candidate)

        return super()._examine(point, examined)

    @contextlib.contextmanager
    def _unless_the_call_is_at_fault(self, point: Point) -> Iterator[None]:
        """A failure counts against a config only if one that is known to work passes on the same call."""
        try:
            yield
        except Failed as failure:
            known = self.least_ms if self.baseline is None else [self.baseline]
            witness = next((each for each in known if each != point), None)
            if witness is not None and not isinstance(failure, FatalCrash):
                self._require_passing(witness)
            raise

    def _require_passing(self, point: Point) -> None:
        self._bring([point])
        try:
            if self.judge.trusted is not self.candidates[point]:
                self.judge.look(self.candidates[point])
        except Failed:
            raise Unsuitable(is_costly=True) from None

    def _warm_up(self, point: Point) -> None:
        """A runner times only what it has run."""
        self._bring([point])
        if not self.runner.has_run(self.candidates[point]):
            with self.runner.run(self.candidates[point]):
                pass

    def _first_look(self, point: Point) -> Timing | None:
        if (timing := super()._first_look(point)) is None:
            return None
        scale = self._scale()
        return Timing(
            scale * timing.time_ms, timing.spread_ms and scale * timing.spread_ms, scale * timing.least_ms
        )

    def _scale(self) -> float:
        """What makes this call's times comparable with those on the search's own sizes."""
        assert self._slice is not None
        sizes = sizes_in(self.configs.recorded_arguments)
        if not self.least_ms:
            self.sizes = sizes
        if sizes == self.sizes:
            return 1.0
        if self._slice.scale is None:
            if (anchor := next(filter(self.configs.domain.allows, self.least_ms), None)) is None:
                raise Unsuitable(is_costly=False)
            try:
                self._warm_up(anchor)
                now = super()._first_look(anchor)
            except Failed:
                now = None
            if now is None or (then_ms := self.results[anchor].time_ms) is None:
                raise Unsuitable(is_costly=True)
            self._slice.scale = then_ms / now.time_ms
        return self._slice.scale

    def measurement(self, point: Point, status: str, *times: float | None, **notes: Any) -> Measurement:
        made = super().measurement(point, status, *times, **notes)
        # The finals only time it again, so it keeps the arguments that it was checked on.
        if status == "ok" and (earlier := self.results.get(self.twins.get(point, point))):
            made = made._replace(arguments=earlier.arguments)
        if sizes_in(made.arguments) != self.sizes:
            made = made._replace(notes={**made.notes, TIMED_AS: self.sizes})
        return made

    # The callers' side.

    @property
    def has_step(self) -> bool:
        return self._step is not None

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def give_slice(self, configs: Configs) -> None:
        """Runs some steps on copies of this call's arguments, unless that would mean waiting for another."""
        deadline = time.monotonic() + _SLICE_SECONDS
        with contextlib.ExitStack() as held:
            if not _turn.acquire(timeout=0):
                return
            held.callback(_turn.release)
            if not held.enter_context(timing_if_free(configs.call.place.lock_name)):
                return
            configs.call.place.synchronize()  # The program's queued work must not run beside a timing.
            opened = held.enter_context(_Slice(configs))
            while (step := self._step) and not self._is_stopped:
                self._run(step, opened)
                with self._changed:
                    self._step, step.is_done = None, True
                    self._changed.notify_all()
                    if time.monotonic() > deadline or step.unbuilt or step.error:
                        break
                    self._changed.wait_for(lambda: self._step, _NEXT_STEP_SECONDS)

    def _run(self, step: _Step, opened: _Slice) -> None:
        """Raises `Unsuitable`, and the step is then left for another call."""
        self._slice, self.configs = opened, opened.configs
        try:
            with self.elapsed.resumed():
                if not opened.has_runner:
                    if step.needs_worker and not has_idle_worker():
                        raise _Unbuilt([step.point])
                    self._open(opened)
                step.result = step.work()
        except _Unbuilt as needed:
            step.unbuilt = needed.points
        except Untelling:
            raise Unsuitable(is_costly=True) from None
        except MemoryError:
            step.error = "There is not enough memory for copies of the arrays that it writes."
        except Error as error:
            step.error = error.summary if isinstance(error, ReferenceFailed) else str(error)
        finally:
            self._slice, self.configs = None, self._hollow

    def _open(self, opened: _Slice) -> None:
        opened.callback(self._drop_arguments)
        self.runner, opened.has_runner = opened.enter_context(self._new_runner()), True
        if self.runs_in_worker and self.least_ms:
            times = self.least_ms.values()
            self.runner.hurry(min(times), _TIMES_THE_SLOWEST * max(times) / 1e3)
        else:
            self.runner.hurry()


class _Slice(contextlib.ExitStack):
    """What lasts for one call."""

    def __init__(self, configs: Configs) -> None:
        super().__init__()
        self.configs, self.has_runner = configs, False
        self.brought: set[Point] = set()
        self.scale: float | None = None
