"""A shared library in this process: how it is loaded from bytes, called, and timed in the worker.

Loading from memory means that a cache file can be evicted, damaged or on a `noexec` mount with no harm
to a running process, and that a bundle serves where nothing is writable. The worker must start quickly,
so this module imports little.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tunewell.core.errors import BuildError, Starved
from tunewell.core.files import scratch_root

_loaded: dict[bytes, ctypes.CDLL] = {}
_serial = itertools.count(1)

ENTRY_SYMBOL = "tunewell_entry"
# How to read the result, which is last a complex number. launcher.c numbers them in this order.
RESULTS = ("", "q", "Q", "d", "?", "dd")


def load_library(image: bytes) -> ctypes.CDLL:
    """Libraries stay loaded, since another thread may be running one."""
    if image not in _loaded:
        try:
            with _floating_point_mode_kept():
                _loaded.setdefault(image, _from_memory(image) or _from_file(image))
        except OSError as error:
            from tunewell.toolchain.commands import blames_the_machine

            cause = str(error).partition(": ")[2] if "/tunewell-" in str(error) else error
            if error.errno or blames_the_machine(str(cause)):  # The loader's own complaints have no number.
                raise Starved(f"The binary cannot be loaded just now: {cause}.") from None
            raise BuildError(
                f"The binary cannot be loaded: {cause}. "
                "Define what is missing, or name its library in `flags`."
            ) from None
    return _loaded[image]


def _from_memory(image: bytes) -> ctypes.CDLL | None:
    try:
        descriptor = os.memfd_create("tunewell")
    except (AttributeError, OSError):
        return None
    # The loader takes a path that it has seen for the same library, and descriptors are reused. So each
    # load spells the path in its own way.
    padding = "".join("./" if bit == "1" else ".//" for bit in f"{next(_serial):b}")
    with open(descriptor, "wb") as file, contextlib.suppress(OSError):
        file.write(image)
        file.flush()
        return ctypes.CDLL(f"/proc/self/fd/{padding}{descriptor}")
    return None


def _from_file(image: bytes) -> ctypes.CDLL:
    import tempfile

    with tempfile.NamedTemporaryFile(
        prefix=f"tunewell-{next(_serial)}-", suffix=".so", dir=scratch_root()
    ) as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)


@contextlib.contextmanager
def _floating_point_mode_kept() -> Iterator[None]:
    """A library built with -ffast-math would make the whole program flush small numbers to zero."""
    process, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    known = hasattr(process, "fegetenv") and process.fegetenv(saved) == 0
    try:
        yield
    finally:
        if known:
            process.fesetenv(saved)


def release_openmp_threads() -> None:
    """Run before a fork. A child would wait for ever on the parent's GNU OpenMP threads, which it lacks."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(1)


class Entry:
    """A binary's entry point. Every one takes an array of 8-byte slots, and writes its result to another."""

    def __init__(self, image: bytes, result: str) -> None:
        try:
            self._function = load_library(image)[ENTRY_SYMBOL]
        except AttributeError:
            raise BuildError(
                "The binary has no entry point. Remove the flag that hides its symbols."
            ) from None
        self._function.restype = None
        self._result = result
        self.address: int = ctypes.cast(self._function, ctypes.c_void_p).value or 0

    def __call__(self, slots: bytes) -> Any:
        result = ctypes.create_string_buffer(16)
        self._function(slots, result)
        parts = struct.unpack_from(self._result, result)
        return complex(*parts) if len(parts) == 2 else parts[0] if parts else None


def packed(values: Sequence[int | float]) -> bytes:
    layout = "".join("d" if isinstance(value, float) else "q" if value < 0 else "Q" for value in values)
    return struct.pack(layout, *values)


class Runner:
    """The worker's side of a variant that runs on the CPU."""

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
