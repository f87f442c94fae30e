"""The two places where a candidate can run, the caller itself and the worker, and how it can fail there."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tunewell.backends.gpu.protocol import NoDevice
from tunewell.backends.protocol import Remote, Variant
from tunewell.core.call import Launching
from tunewell.core.children import Child, Died
from tunewell.core.device_lock import running_user_code
from tunewell.core.errors import BuildError, Error
from tunewell.core.pytorch import random_state_kept
from tunewell.core.state import in_forked_child
from tunewell.measure.crashes import CrashLog
from tunewell.measure.host_memory import HostMemory
from tunewell.measure.sandbox import GUARD, Arguments, Sandbox
from tunewell.measure.watchdog import TimeIsUp, Watchdog

if TYPE_CHECKING:
    from tunewell.measure.event_timer import EventTimer

_START_SECONDS = 120.0
_DEVICE_IDLE_SECONDS = 20.0
_MOST_LOADS = 500  # Libraries are never unloaded, so a worker is replaced before they add up.
_SETUP_SECONDS = 120.0
_LEAST_LOADING_SECONDS = 10.0
_SAMPLE_SECONDS = 0.02  # Copying an object for each call may take far longer than the call.

clock = time.perf_counter_ns  # All timing in the caller goes through this name, so that tests can replace it.


class Candidate(NamedTuple):
    config: dict[str, Any]  # as a `check` function sees it
    variant: Variant
    remote: Remote | None
    text: str  # the config's canonical text


class Ran(NamedTuple):
    nanoseconds: float
    result: Any
    arguments: Arguments | None  # None if they are the sandbox's own.
    finish: Callable[[], object] | None = None  # To call once the outputs have been read.


class Failed(Exception):
    """A candidate failed. A `status` that is not a measurement's, such as `starved`, is never recorded.

    `reason` is stored, and travels with a database. `detail` may quote the caller's data, so it is not.
    """

    def __init__(self, status: str, reason: str, detail: str = "") -> None:
        super().__init__(status, reason, detail)
        self.status, self.reason, self.detail = status, reason, detail or reason


class Overrun(Failed):
    """It wrote past the end of an array."""


class FatalCrash(Failed):
    """It left the GPU in a state from which this process cannot recover."""


def _timeout(seconds: float) -> Failed:
    return Failed("timeout", f"it did not finish in {seconds:g} s")


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(
        words in text for words in ("out of memory", "t allocate memory")
    )


class InCaller:
    """Runs Python functions and Triton kernels in this process. `run` and `time` raise `Failed`."""

    def __init__(
        self, sandbox: Sandbox, launching: Launching, watchdog: Watchdog, crashes: CrashLog, is_hurried: bool
    ) -> None:
        self._sandbox, self._launching, self._watchdog, self._crashes = sandbox, launching, watchdog, crashes
        self._gpu, self._is_hurried = launching.accelerator, is_hurried
        self._events: EventTimer | None = None
        self._wait = self._gpu.synchronize if self._gpu else sandbox.memory.wait
        self._wait()  # An error of the caller's own earlier work must not count against a candidate.

    def run(self, candidate: Candidate, seconds: float) -> Ran:
        """Run it once, on the sandbox as it stands."""
        arguments = self._sandbox.arguments()
        with self._contained(candidate, seconds):
            trial = self._launching.trial(candidate.variant, arguments.args, arguments.kwargs)
            self._wait()
            nanoseconds, result = self._timed(trial.run)

        def finish() -> None:
            with self._contained(candidate, seconds):
                trial.finish()

        return Ran(nanoseconds, result, arguments, finish if trial.finish is not tuple else None)

    def time(self, candidate: Candidate, calls: int, warm_ups: int, seconds: float) -> float:
        """Nanoseconds for one call. Each starts from the caller's data."""
        with self._contained(candidate, seconds):
            if timer := self._launching.timer:
                trials = self._trials(candidate, self._launching.updated)
                return 1e6 * timer(lambda: next(trials)(), candidate.variant)
            if self._gpu:
                from tunewell.measure.event_timer import EventTimer  # It imports PyTorch.

                self._events = self._events or EventTimer(self._gpu, self._is_hurried)
                return self._events.nanoseconds(self._trials(candidate), calls, warm_ups)
            deadline, times = time.monotonic() + _SAMPLE_SECONDS, []
            for trial in itertools.islice(self._trials(candidate), warm_ups + calls):
                times.append(self._timed(trial)[0])
                if len(times) > warm_ups and time.monotonic() > deadline:
                    break
            return sum(times[warm_ups:]) / (len(times) - warm_ups)

    def close(self) -> None:
        self._events = None  # It holds much of the GPU's memory.

    def _timed(self, trial: Callable[[], Any]) -> tuple[float, Any]:
        start = clock()
        result = trial()
        self._wait()
        return clock() - start, result

    def _trials(
        self, candidate: Candidate, only: Collection[str] | None = None
    ) -> Iterator[Callable[[], Any]]:
        last = None
        for arguments in self._sandbox.fresh_arguments(only):
            if arguments is not last:
                last = arguments
                trial = self._launching.trial(candidate.variant, arguments.args, arguments.kwargs).whole()
            yield trial

    @contextlib.contextmanager
    def _contained(self, candidate: Candidate, seconds: float) -> Iterator[None]:
        """Whatever goes wrong inside comes out as `Failed`."""
        if blame := self._crashes.blame(candidate.text):
            raise Failed(*blame)
        current = self._gpu.interface.device(self._gpu.place.index) if self._gpu else contextlib.nullcontext()
        with self._crashes.running(candidate.text):
            try:
                with random_state_kept(), running_user_code(), self._watchdog.limit(seconds), current:
                    yield
            except TimeIsUp:
                self._require_working_gpu()
                raise _timeout(seconds) from None
            except (Exception, SystemExit) as error:
                self._require_working_gpu()
                raise self._failure(error) from error

    def _require_working_gpu(self) -> None:
        try:
            if self._gpu:
                self._gpu.synchronize()
        except RuntimeError as error:
            raise FatalCrash("crash", str(error).partition("\n")[0]) from error

    def _failure(self, error: BaseException) -> Failed:
        reason, detail = f"it raised {type(error).__name__}", f"{type(error).__name__}: {error}"[:500]
        if is_out_of_memory(error):
            return Failed("starved", reason, detail)
        status = self._launching.status_of(error)
        # A compiler sees only the source, so its words quote none of the caller's data.
        if isinstance(error, BuildError):
            return Failed(status, str(error))
        return Failed(status, detail if status == "compile_error" else reason, detail)


class InWorker:
    """Runs compiled candidates in the worker process. `run` and `time` are as for `InCaller`."""

    def __init__(self, sandbox: Sandbox, memory: HostMemory) -> None:
        self._sandbox, self._memory, self._worker = sandbox, memory, _hire()
        self._numbers: dict[Any, int] | None = None  # of the variants that this worker has loaded
        self._contents: object = None  # of the sandbox, when the worker last ran

    @property
    def has_run_others(self) -> bool:
        return self._worker.loads > 1

    def run(self, candidate: Candidate, seconds: float) -> Ran:
        assert candidate.remote is not None
        number = self._loaded(candidate, seconds)
        nanoseconds, result = self._worker.request(("run", number), seconds)
        return Ran(nanoseconds, candidate.remote.returned(result), None)

    def time(self, candidate: Candidate, calls: int, warm_ups: int, seconds: float) -> float:
        number = self._loaded(candidate, seconds)
        message = "time", number, calls, warm_ups, self._memory.dirty_spans()
        return float(self._worker.request(message, seconds))

    def distrust(self) -> None:
        """After a candidate wrote where it should not, the worker's own memory may be spoilt."""
        self._worker.end()

    def close(self) -> None:
        _release(self._worker)

    def _loaded(self, candidate: Candidate, seconds: float) -> int:
        """The number under which the worker knows the candidate. A worker that has died is replaced."""
        remote, identity = candidate.remote, (candidate.variant.identity, *self._sandbox.shifts.items())
        assert remote is not None
        if not self._worker.is_alive:
            self._worker, self._numbers = Worker(), None
        if self._numbers is None:
            self._worker.request(("map",), _SETUP_SECONDS, self._memory.files)
            self._numbers, self._contents = {}, self._sandbox.contents
        if self._contents is not self._sandbox.contents and self._worker.holds_device:
            self._worker.request(("refresh",), _SETUP_SECONDS)
        self._contents = self._sandbox.contents
        if identity not in self._numbers:
            arguments = [
                self._memory.place(each) if isinstance(each, str) else each for each in remote.arguments
            ]
            details = {**remote.details, "guard": GUARD}
            self._worker.holds_device |= "driver" in details
            message = "load", len(self._numbers), remote.runner, details, arguments
            try:
                # To open a busy GPU can take long, which must not be stored as the config's time-out.
                least = _SETUP_SECONDS if "driver" in details else _LEAST_LOADING_SECONDS
                self._worker.request(message, max(seconds, least))
            except Failed as failure:
                if failure.status == "no_device":  # No other config would fare better.
                    raise NoDevice(failure.reason) from None
                raise
            self._numbers[identity] = len(self._numbers)
        return self._numbers[identity]


class Worker(Child):
    """The caller's handle on a process that runs `measure.worker`."""

    def __init__(self) -> None:
        try:
            super().__init__("tunewell.measure.worker:serve", output="keep")
        except OSError as error:
            raise Error(
                f"The worker process cannot start ({error}). It needs {sys.executable!r} to be Python."
            ) from None
        self.loads = 0
        self.holds_device = False
        self._is_ready = False
        self._setting = _setting()

    def request(self, message: tuple[Any, ...], seconds: float, files: Sequence[int] = ()) -> Any:
        """The worker's answer. Raises `Failed`, after which the worker may be dead."""
        if not self._is_ready:
            try:
                self._request(("start",), _START_SECONDS, ())
            except Failed as failure:
                raise Error(
                    f"The worker process did not start: {failure.reason}. Run `tunewell doctor`."
                ) from None
            self._is_ready = True
        self.loads += message[0] == "load"
        return self._request(message, seconds, files)

    def _request(self, message: tuple[Any, ...], seconds: float, files: Sequence[int]) -> Any:
        try:
            status, answer = self.ask(message, seconds, files)
        except TimeoutError:
            raise _timeout(seconds) from None
        except Died as died:
            if died.status == -signal.SIGKILL or "bad_alloc" in died.last_words:
                raise Failed("starved", "the worker was killed, most likely for lack of memory") from None
            raise Failed("crash", str(died), died.last_words and f"{died}: {died.last_words}") from None
        if status == "crash":  # It has lost its device for good.
            self.end()
        if status != "ok":
            raise Failed(status, answer)
        return answer


_idle: list[Worker] = []
in_forked_child(_idle.clear)


def _setting() -> object:
    """What a worker takes from its parent when it starts, and a kernel may depend on."""
    with contextlib.suppress(OSError):
        return dict(os.environ), os.getcwd()
    return dict(os.environ)


def _hire() -> Worker:
    """The idle worker if it is still fit, else a new one, which starts up while the caller goes on."""
    with contextlib.suppress(IndexError):
        worker = _idle.pop()
        if worker._setting == _setting() and worker.is_running():
            return worker
        worker.end()
    return Worker()


def start_worker(remote: Remote) -> None:
    """Leaves a worker idle that can run this at once, with its device open."""
    worker = _hire()
    with contextlib.suppress(Failed):  # The trial meets the same failure, and reports it.
        worker.request(("open", remote.runner, remote.details.get("driver")), _SETUP_SECONDS)
        worker.holds_device |= "driver" in remote.details
    _release(worker)


def has_idle_worker() -> bool:
    return any(each._setting == _setting() and each.is_running() for each in _idle[:])


def _release(worker: Worker) -> None:
    """One worker is kept for the next search, without the last one's memory."""
    if worker.is_alive and worker._is_ready and worker.loads < _MOST_LOADS and not _idle:
        with contextlib.suppress(Failed):
            worker.request(("map",), 5)
            _idle.append(worker)
            if worker.holds_device:
                _dismiss_later(worker)
            return
    worker.end()


def _dismiss_later(worker: Worker) -> None:
    """A context takes hundreds of megabytes of a GPU's memory, which the application may need."""
    loads = worker.loads

    def dismiss() -> None:
        if worker.loads == loads:
            with contextlib.suppress(ValueError):  # It has been hired again.
                _idle.remove(worker)
                worker.end()

    timer = threading.Timer(_DEVICE_IDLE_SECONDS, dismiss)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # No threads are left, or Python is exiting.
        timer.start()
