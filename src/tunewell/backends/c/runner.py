"""The worker's side of a C variant. It imports little, since the worker must start quickly."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tunewell.backends.c.loading import load_library
from tunewell.backends.c.slots import Entry, packed


class Runner:
    def __init__(self, details: Mapping[str, Any], arguments: Sequence[int | float]) -> None:
        self._entry = Entry(details["image"], details["result"])
        self._slots = packed(arguments)
        self._stopwatch = load_library(details["stopwatch"]).tunewell_time if details["stopwatch"] else None
        self.nanoseconds = 0.0

    def run(self) -> Any:
        start = time.perf_counter_ns()
        result = self._entry(self._slots)
        self.nanoseconds = time.perf_counter_ns() - start
        return result

    def time(self, calls: int, restores: Sequence[tuple[int, int, int]]) -> float:
        """Nanoseconds for one call, over `calls` of them. Each follows the copies (to, from, bytes)."""
        if self._stopwatch is not None:
            self._stopwatch.restype = ctypes.c_double
            copies = packed([number for restore in restores for number in restore])
            entry = ctypes.c_void_p(self._entry.address)
            return float(self._stopwatch(entry, self._slots, calls, copies, len(restores)))
        total = 0
        for _ in range(calls):
            for restore in restores:
                ctypes.memmove(*restore)
            start = time.perf_counter_ns()
            self._entry(self._slots)
            total += time.perf_counter_ns() - start
        return total / calls
