"""Runs and times candidates in the caller, on PyTorch tensors: on a GPU by events, with its L2 flushed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tunewell.core.call import Launching, TrialRun
from tunewell.core.errors import BuildError
from tunewell.measure.executors import Candidate, InCaller, Ran, clock, is_out_of_memory
from tunewell.measure.isolation import DeviceSpoilt, Failed
from tunewell.measure.race import median
from tunewell.measure.sandbox import Arguments
from tunewell.measure.stage import Stage
from tunewell.measure.tensor_stage import TensorStage

# Clearing this much also keeps the GPU busy while the next launch is queued, so the host's time is not timed.
_FLUSHED_BYTES = 256 << 20
_LEAST_CALLS = 3  # Events are coarse.
_IDLE_SECONDS, _WAKING_SECONDS = 0.25, 0.025


class OnTensors(InCaller):
    def __init__(self, stage: Stage | TensorStage, launching: Launching) -> None:
        super().__init__(stage)  # type: ignore[arg-type]
        self._tensors, self._launching, self._gpu = stage, launching, launching.accelerator
        self._flushed: torch.Tensor | None = None
        self._timed_at = -math.inf
        self._wait()  # An error of the caller's own earlier work must not count against a candidate.

    def run(self, candidate: Candidate, seconds: float) -> Ran:
        arguments = self._tensors.arguments()
        with self._guarded(seconds):
            trial = self._trial(candidate, arguments)
            self._wait()
            start = clock()
            result = trial.run()
            self._wait()
            return Ran(clock() - start, result, arguments, functools.partial(self._finish, trial, seconds))

    def _finish(self, trial: TrialRun, seconds: float) -> None:
        with self._guarded(seconds):
            trial.finish()

    def time(self, candidate: Candidate, calls: int, warm_ups: int, seconds: float) -> float:
        with self._guarded(seconds):
            if (timer := self._launching.timer) and isinstance(self._tensors, TensorStage):
                trials = self._trials(candidate, self._tensors.fresh_arguments(self._launching.updated))
                return 1e6 * timer(lambda: next(trials)(), candidate.variant)
            trials = self._trials(candidate, self._tensors.fresh_arguments())
            if self._gpu:
                return median(self._by_events(trials, warm_ups + max(calls, _LEAST_CALLS))[warm_ups:])
            return median([_by_clock(each) for each in itertools.islice(trials, warm_ups + calls)][warm_ups:])

    def close(self) -> None:
        super().close()
        self._flushed = None

    def _trial(self, candidate: Candidate, arguments: Arguments) -> TrialRun:
        return self._launching.trial(candidate.variant, arguments.args, arguments.kwargs)

    def _trials(self, candidate: Candidate, fresh: Iterator[Arguments]) -> Iterator[Callable[[], Any]]:
        last = None
        for arguments in fresh:
            if arguments is not last:
                last, trial = arguments, self._trial(candidate, arguments).whole()
            yield trial

    def _by_events(self, trials: Iterator[Callable[[], Any]], calls: int) -> list[float]:
        assert self._gpu is not None
        interface = self._gpu.interface
        if self._flushed is None:
            size = max(_FLUSHED_BYTES, 2 * getattr(self._gpu.properties, "L2_cache_size", 0))
            size = min(size, self._gpu.device.memory // 32)
            self._flushed = torch.empty(size // 4, dtype=torch.int32, device=self._gpu.place)
        if (now := time.monotonic()) - self._timed_at > _IDLE_SECONDS:  # Its clock has dropped meanwhile.
            while time.monotonic() - now < _WAKING_SECONDS:
                self._flushed.zero_()
                self._wait()
        events = [[interface.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for (start, end), trial in zip(events, trials, strict=False):
            self._flushed.zero_()
            start.record()
            trial()
            end.record()
        self._wait()
        self._timed_at = time.monotonic()
        return [1e6 * start.elapsed_time(end) for start, end in events]

    def _wait(self) -> None:
        if self._gpu:
            self._gpu.interface.synchronize(self._gpu.place.index)

    @contextlib.contextmanager
    def _guarded(self, seconds: float) -> Iterator[None]:
        current = self._gpu.interface.device(self._gpu.place.index) if self._gpu else contextlib.nullcontext()
        try:
            with self._contained(seconds), current:
                yield
        except Failed as failure:
            try:
                self._wait()
            except RuntimeError as error:
                raise DeviceSpoilt("crash", str(error).partition("\n")[0]) from error
            if (cause := failure.__cause__) is None or is_out_of_memory(cause):
                raise
            status = self._launching.status_of(cause)
            # A compiler sees only the source, so its words quote none of the caller's data.
            if isinstance(cause, BuildError):
                raise Failed(status, str(cause)) from cause
            reason = failure.detail if status == "compile_error" else failure.reason
            raise Failed(status, reason, failure.detail) from cause


def _by_clock(trial: Callable[[], Any]) -> float:
    start = clock()
    trial()
    return clock() - start
