"""Runs and times candidates on copies of one call's data. The caller holds the device while it times."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from tunewell.core.call import Call, Launching
from tunewell.core.records import is_valid_time
from tunewell.core.state import imported, lazy
from tunewell.measure.crashes import CrashLog
from tunewell.measure.executors import Candidate, Failed, InCaller, InWorker, Overrun, Ran, is_out_of_memory
from tunewell.measure.host_memory import HostMemory
from tunewell.measure.race import CLEAR_LOSER, median, spread_of
from tunewell.measure.sandbox import NO_SHIFTS, Contents, Memory, Sandbox, Shifts
from tunewell.measure.watchdog import TimeIsUp, Watchdog

SAMPLE_MS = 0.2  # A sample has enough calls to last this long, which is far above the clock's step.
_LONG_PYTHON_MS = 2000.0
_MOST_CALLS = 1000
_MOST_RESTORED_BYTES = 8 << 20  # in one sample

_SETTLING_SECONDS = 0.2
_WAKING_MS = 5.0  # In a shorter call, the time that it takes to wake threads shows.
_TICK_SECONDS = 0.005  # Linux may count another thread's time no more often than this.

# Without `timeout`. A Python candidate may compile something on its first call, so it gets longer.
_FIRST_SECONDS, _LEAST_SECONDS, _TIMES_THE_BEST = 60.0, 5.0, 100
_PYTHON_SECONDS = 120.0
_GRACE_SECONDS = 0.5
_LEAST_SEEDED_SECONDS = 2.0  # A loop may never end on data that the kernel is not meant for.

_T = TypeVar("_T")


class Timing(NamedTuple):
    time_ms: float
    spread_ms: float | None
    least_ms: float  # Noise only ever adds time, so this is what decides who gets another look.


def _let_threads_settle() -> None:
    """After a reference has used BLAS or OpenMP, their idle threads spin for a while and take the cores."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(_TICK_SECONDS)
        if time.process_time() - used < _TICK_SECONDS / 5:
            return


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    """PyTorch runs out of memory with an error of its own."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError(str(error)) from None


class Runner(contextlib.ExitStack):
    """Raises `MemoryError` if the copies do not fit. Its methods raise `Failed` for a bad candidate.

    `compiled` says that some candidates run in the worker. `crashes` is the folder of the `CrashLog`.
    """

    def __init__(self, call: Call, timeout: float | None, compiled: bool, crashes: Path) -> None:
        super().__init__()
        self._timeout, self._crashes = timeout, crashes
        self._best_ms = math.inf
        self._slowest_ms = 0.0  # of the runs for a check
        self.seconds_left: Callable[[], float] = lambda: math.inf  # of the whole search
        self._pace: dict[Hashable, float] = {}  # Milliseconds for a call, as far as is known.
        self._last: Candidate | str | None = None  # What last ran from the caller's data, or "timing".
        self._may_have_idle_threads = self._is_hurried = False
        self._was_remote: bool | None = None
        self._launching = call.launching
        self._has_own_timer = bool(call.launching and call.launching.timer)
        self._in_worker: InWorker | None = None
        with contextlib.ExitStack() as undo, memory_errors():
            memory: Memory
            if call.launching and not compiled:
                from tunewell.measure.tensor_memory import TensorMemory  # It imports PyTorch.

                memory = TensorMemory(may_move=not call.launching.is_indirect)
            else:
                memory = self._host_memory = HostMemory(call, is_shared=compiled)
            undo.callback(memory.close)
            self.sandbox = undo.enter_context(contextlib.closing(Sandbox(call, memory)))
            if compiled:
                self._in_worker = undo.enter_context(
                    contextlib.closing(InWorker(self.sandbox, self._host_memory))
                )
            self.push(undo.pop_all())
        self.nbytes = sum(each.data.nbytes for each in self.sandbox.arrays)  # of all the call's arrays

    def hurry(self, best_ms: float = math.inf, seconds: float = math.inf) -> None:
        """For a caller who is waiting: nothing sleeps, and a run of well over `seconds` is cut off."""
        self._is_hurried, self._best_ms, self.seconds_left = True, best_ms, lambda: seconds

    def has_run(self, candidate: Candidate) -> bool:
        return candidate.variant.identity in self._pace

    def offsets(self, shifts: Shifts) -> dict[str, int]:
        """Where the worker finds each of these arrays after the shifts, counted from the start of a page."""
        self.reset(None, shifts)
        return {name: self._host_memory.place(name)[1] for name in shifts}

    def reset(self, contents: Contents = None, shifts: Shifts = NO_SHIFTS) -> None:
        self._last = None
        self.sandbox.reset(contents, shifts)

    @contextlib.contextmanager
    def run(
        self, candidate: Candidate, contents: Contents = None, shifts: Shifts = NO_SHIFTS
    ) -> Iterator[Ran]:
        """Run it once for a check, and note roughly how long it takes. Read its outputs inside the block."""
        ran = self._ran(candidate, contents, shifts)
        time_ms = ran.nanoseconds / 1e6 if is_valid_time(ran.nanoseconds) else None
        self._slowest_ms = max(self._slowest_ms, time_ms or 0)
        try:
            if name := self.sandbox.overrun():
                if candidate.remote and self._in_worker:
                    self._in_worker.distrust()
                raise Overrun("wrong_result", f"it wrote outside {name}")
            if is_plain := contents is None and not shifts:
                self.sandbox.note_writes()
                self._pace[candidate.variant.identity] = time_ms or math.inf
            yield ran
        finally:
            if ran.finish:
                ran.finish()
        self._last = candidate if is_plain else None

    def _ran(self, candidate: Candidate, contents: Contents, shifts: Shifts) -> Ran:
        executor = self._executor(candidate)
        self.reset(contents, shifts)
        try:
            return self._limited(candidate, functools.partial(executor.run, candidate), contents is not None)
        except Failed as failure:
            # An earlier candidate may have spoilt the worker, so only a crash in a new one counts.
            if failure.status != "crash" or not isinstance(executor, InWorker) or not executor.has_run_others:
                raise
        return self._ran(candidate, contents, shifts)

    def _seeded_seconds(self) -> float:
        """How long a run on seeded data may take."""
        return self._timeout or max(_LEAST_SEEDED_SECONDS, _TIMES_THE_BEST * self._slowest_ms / 1e3)

    @contextlib.contextmanager
    def running_reference(self, is_seeded: bool) -> Iterator[None]:
        """On the caller's data it has no time limit. Its time there sets its limit on seeded data."""
        self._keep_numpys_generator()
        started = time.monotonic()
        seconds = self._seeded_seconds()
        try:
            with self._watchdog.limit(seconds) if is_seeded else contextlib.nullcontext():
                yield
        except TimeIsUp:
            raise TimeoutError(f"it did not finish in {seconds:g} s") from None
        self._slowest_ms = max(self._slowest_ms, 1e3 * (time.monotonic() - started))
        self._may_have_idle_threads = not self._is_hurried

    def pace_of(self, candidate: Candidate) -> float:
        """Milliseconds for a call, as far as is known."""
        return self._pace[candidate.variant.identity]

    def first_look(self, candidate: Candidate) -> Timing | None:
        """Times it briefly, after its check has warmed it up. None if the clock gave no valid time."""
        first_ms = self._pace[candidate.variant.identity]
        samples: list[float] = []
        for _ in range(1 if self._has_own_timer else 3):
            if (sample := self.sample(candidate, warm=True)) is not None:
                samples.append(sample)
                # The finalists are timed again, so one is enough for a long kernel. Python code may take more
                # than one call to warm up.
                is_enough = sample >= (SAMPLE_MS if candidate.remote or len(samples) > 1 else _LONG_PYTHON_MS)
                if is_enough or (len(samples) > 1 and min(samples) > CLEAR_LOSER * self._best_ms):
                    break
        if not samples:
            return None
        # The first run was timed by the host's clock, with warm caches.
        least_ms = min(math.inf if self._launching else first_ms, *samples)
        timing = Timing(median(samples), spread_of(samples, median(samples)), least_ms)
        self._best_ms = min(self._best_ms, timing.least_ms)
        return timing

    def sample(self, candidate: Candidate, warm: bool = False) -> float | None:
        """Milliseconds for one call of a checked candidate, or None if the clock's answer is not valid."""
        has_moved = self._follow(candidate)
        if self._may_have_idle_threads:
            self._may_have_idle_threads = False
            _let_threads_settle()
        if self._last is not candidate and self._last != "timing":
            self.reset()
        pace = self._pace[candidate.variant.identity]
        restored = self.sandbox.dirty_bytes
        calls = max(1, min(math.ceil(SAMPLE_MS / pace), _MOST_CALLS, _MOST_RESTORED_BYTES // (restored + 1)))
        # After another candidate, a short one finds the caches and the branch predictor set against it.
        is_cold = has_moved and pace < _WAKING_MS
        warm_ups = 1 if is_cold or (not warm and pace <= SAMPLE_MS) else 0
        self._last = None
        timed = functools.partial(self._executor(candidate).time, candidate, calls, warm_ups)
        time_ms = self._limited(candidate, timed) / 1e6
        self._last = "timing"
        if not is_valid_time(time_ms):
            return None
        self._pace[candidate.variant.identity] = min(pace, time_ms)
        return time_ms

    def _follow(self, candidate: Candidate) -> bool:
        """Whether the last sample was taken in the other process, whose idle threads must stop spinning."""
        is_remote = candidate.remote is not None
        has_moved, self._was_remote = self._was_remote not in (None, is_remote), is_remote
        if has_moved and not self._is_hurried:
            time.sleep(_TICK_SECONDS)  # The worker's time cannot be seen from here.
            self._may_have_idle_threads = True
        return has_moved

    def _keep_numpys_generator(self) -> None:
        """Put NumPy's global generator back at the end, so that tuning changes none of the caller's draws."""
        if generator := imported("numpy.random"):
            self.callback(generator.set_state, generator.get_state(legacy=False))

    def _executor(self, candidate: Candidate) -> InCaller | InWorker:
        return self._in_worker if candidate.remote and self._in_worker else self._in_caller

    @lazy
    def _in_caller(self) -> InCaller:
        self._keep_numpys_generator()
        crashes = self.enter_context(CrashLog(self._crashes))
        executor = InCaller(
            self.sandbox, self._launching or Launching(None), self._watchdog, crashes, self._is_hurried
        )
        return self.enter_context(contextlib.closing(executor))

    @lazy
    def _watchdog(self) -> Watchdog:
        return self.enter_context(contextlib.closing(Watchdog()))

    def _limited(self, candidate: Candidate, run: Callable[[float], _T], is_seeded: bool = False) -> _T:
        """Call `run` with its time limit. Once some candidate works, no run outlasts the search by much."""
        seconds = self._seconds(candidate)
        seconds = min(seconds, self._seeded_seconds()) if is_seeded else seconds
        left = max(self.seconds_left(), 0) + _GRACE_SECONDS + 2 * self._best_ms / 1e3
        try:
            return run(min(seconds, left))
        except Failed as failure:
            if failure.status == "timeout" and left < seconds:
                raise Failed("cut_off", "the search ran out of time") from None
            raise

    def _seconds(self, candidate: Candidate) -> float:
        if self._timeout or not candidate.remote:
            return self._timeout or _PYTHON_SECONDS
        if self._best_ms == math.inf:
            return _FIRST_SECONDS
        return max(_LEAST_SECONDS, _TIMES_THE_BEST * self._best_ms / 1e3)
