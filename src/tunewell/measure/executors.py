"""The two places where a candidate can run: the worker, or the caller itself."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tunewell.backends.gpu.protocol import NoDevice
from tunewell.backends.protocol import Remote, Variant
from tunewell.core.device_lock import running_user_code
from tunewell.core.pytorch import random_state_kept
from tunewell.measure import isolation
from tunewell.measure.isolation import Failed
from tunewell.measure.sandbox import GUARD, Arguments
from tunewell.measure.stage import Stage
from tunewell.measure.watchdog import TimeIsUp, Watchdog

_STAGING_SECONDS = 120.0
_LEAST_LOADING_SECONDS = 10.0
_SAMPLE_SECONDS = 0.02  # Copying an object for each call may take far longer than the call.

clock = time.perf_counter_ns


class Candidate(NamedTuple):
    config: dict[str, Any]  # as a `check` function sees it
    variant: Variant
    remote: Remote | None
    text: str  # the config's canonical text


class Ran(NamedTuple):
    nanoseconds: float
    result: Any
    arguments: Arguments | None  # None if they are the stage's own.
    finish: Callable[[], object] | None = None  # To call once the outputs have been read.


class Executor(Protocol):
    """Both methods raise `Failed`."""

    def run(self, candidate: Candidate, seconds: float) -> Ran:
        """Once, on the stage as it stands."""

    def time(self, candidate: Candidate, calls: int, warm_ups: int, seconds: float) -> float:
        """Nanoseconds for one call. Each starts from the caller's data."""

    def close(self) -> None: ...


class InWorker:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._worker = isolation.hire()
        self._numbers: dict[Any, int] | None = None  # of the variants that this worker has loaded
        self._contents: object = None  # of the stage, when the worker last ran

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
        return float(
            self._worker.request(("time", number, calls, warm_ups, self._stage.dirty_spans()), seconds)
        )

    def distrust(self) -> None:
        """After a candidate wrote where it should not, the worker's own memory may be spoilt."""
        self._worker.end()

    def close(self) -> None:
        isolation.release(self._worker)

    def _loaded(self, candidate: Candidate, seconds: float) -> int:
        remote, identity = candidate.remote, (candidate.variant.identity, *self._stage.moved.items())
        assert remote is not None
        if not self._worker.is_alive:
            self._worker, self._numbers = isolation.Worker(), None
        if self._numbers is None:
            self._worker.request(("stage",), _STAGING_SECONDS, self._stage.files)
            self._numbers, self._contents = {}, self._stage.contents
        if self._contents is not self._stage.contents and self._worker.holds_device:
            self._worker.request(("refresh",), _STAGING_SECONDS)
        self._contents = self._stage.contents
        if identity not in self._numbers:
            arguments = [
                self._stage.place(each) if isinstance(each, str) else each for each in remote.arguments
            ]
            details = {**remote.details, "guard": GUARD}
            self._worker.holds_device |= "driver" in details
            message = "load", len(self._numbers), remote.runner, details, arguments
            try:
                # To open a busy GPU can take long, which must not be stored as the config's time-out.
                least = _STAGING_SECONDS if "driver" in details else _LEAST_LOADING_SECONDS
                self._worker.request(message, max(seconds, least))
            except Failed as failure:
                if failure.status == "no_device":  # No other config would fare better.
                    raise NoDevice(failure.reason) from None
                raise
            self._numbers[identity] = len(self._numbers)
        return self._numbers[identity]


class InCaller:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._watchdog = Watchdog()

    def run(self, candidate: Candidate, seconds: float) -> Ran:
        function, arguments = candidate.variant.launcher(), self._stage.arguments()
        with self._contained(seconds):
            start = clock()
            result = function(*arguments.args, **arguments.kwargs)
            self._stage.wait()
            return Ran(clock() - start, result, arguments)

    def time(self, candidate: Candidate, calls: int, warm_ups: int, seconds: float) -> float:
        function, wait, times = candidate.variant.launcher(), self._stage.wait, []
        with self._contained(seconds):
            deadline = time.monotonic() + _SAMPLE_SECONDS
            for args, kwargs, _ in itertools.islice(self._stage.fresh_arguments(), warm_ups + calls):
                start = clock()
                function(*args, **kwargs)
                wait()
                times.append(clock() - start)
                if len(times) > warm_ups and time.monotonic() > deadline:
                    break
        return sum(times[warm_ups:]) / (len(times) - warm_ups)

    def close(self) -> None:
        self._watchdog.close()

    @contextlib.contextmanager
    def _contained(self, seconds: float) -> Iterator[None]:
        try:
            with random_state_kept(), running_user_code(), self._watchdog.limit(seconds):
                yield
        except TimeIsUp:
            raise Failed("timeout", f"it did not finish in {seconds:g} s") from None
        except (Exception, SystemExit) as error:
            status = "starved" if is_out_of_memory(error) else "launch_error"
            kind = type(error).__name__
            raise Failed(status, f"it raised {kind}", f"{kind}: {error}"[:500]) from error


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(
        words in text for words in ("out of memory", "t allocate memory")
    )
