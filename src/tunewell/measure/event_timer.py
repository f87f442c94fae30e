"""Times launches on a GPU by PyTorch's events, each with the L2 cache flushed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tunewell.backends.accelerator import Accelerator
from tunewell.measure.race import median

# Clearing this much also keeps the GPU busy while the next launch is queued, so the host's time is not timed.
_FLUSHED_BYTES = 256 << 20
_LEAST_CALLS = 3  # Events are coarse.
_IDLE_SECONDS, _WAKING_SECONDS = 0.25, 0.025


class EventTimer:
    """One that `is_hurried` serves a running program, and takes the GPU's clock as that has left it."""

    def __init__(self, gpu: Accelerator, is_hurried: bool) -> None:
        size = max(_FLUSHED_BYTES, 2 * getattr(gpu.properties, "L2_cache_size", 0))
        self._flushed = torch.empty(
            min(size, gpu.device.memory // 32) // 4, dtype=torch.int32, device=gpu.place
        )
        self._gpu, self._is_hurried, self._timed_at = gpu, is_hurried, -math.inf

    def nanoseconds(self, trials: Iterator[Callable[[], Any]], calls: int, warm_ups: int) -> float:
        """The median time of one of the trials."""
        has_slowed = (now := time.monotonic()) - self._timed_at > _IDLE_SECONDS  # An idle GPU's clock drops.
        if has_slowed and not self._is_hurried:
            while time.monotonic() - now < _WAKING_SECONDS:
                self._flushed.zero_()
                self._gpu.synchronize()
        count = warm_ups + max(calls, _LEAST_CALLS)
        events = [[self._gpu.interface.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for (start, end), trial in zip(events, trials, strict=False):
            self._flushed.zero_()
            start.record()
            trial()
            end.record()
        self._gpu.synchronize()
        self._timed_at = time.monotonic()
        return median([1e6 * start.elapsed_time(end) for start, end in events[warm_ups:]])
