"""The worker's side of a GPU variant. The stage is on the host, and its copies on the device follow it."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunewell.backends.gpu.memory import ALIGNMENT, Span, pieces, symbol_filler
from tunewell.backends.gpu.protocol import (
    Code,
    DeviceError,
    DeviceFault,
    DeviceFull,
    Driver,
    Geometry,
    Memory,
    NoDevice,
    Queue,
    require_room,
)

# Clearing the cache's own size does not evict all of it. A long clear also lets the host queue the launch
# before the device gets there, so that Python's delay is not counted as the kernel's.
_TIMES_THE_CACHE, _MOST_FLUSHED = 4, 512 << 20
_COMPARED_AT_ONCE = 4 << 20

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class _Copy:
    """A span of the stage on the device, between the stage's guard zones."""

    def __init__(self, queue: Queue, span: Span, skew: int, guard: int) -> None:
        self._queue, self.span, self._skew = queue, span, skew
        self._guarded = span.address - guard, span.size + 2 * guard
        self.offset = skew + guard
        self.memory = queue.allocate(skew + span.size + 2 * guard)
        self._start: Memory | None = None
        self.upload()

    def upload(self) -> None:
        self._queue.upload(self.memory, self._skew, *self._guarded)

    def download(self) -> None:
        self._queue.download(self.memory, self._skew, *self._guarded)

    def is_changed(self, room: ctypes.Array[ctypes.c_char]) -> bool:
        """Whether it, or a guard zone, differs from the stage. It comes to the host through `room`."""
        address, size = self._guarded
        for done in range(0, size, len(room)):
            part = min(len(room), size - done)
            self._queue.download(self.memory, self._skew + done, ctypes.addressof(room), part)
            if _memcmp(room, address + done, part):
                return True
        return False

    def restore(self, start: int) -> None:
        """From the caller's data, which the host has at `start`."""
        if self._start is None:
            self._start = self._queue.allocate(self.span.size)
            self._queue.upload(self._start, 0, start, self.span.size)
        self._queue.copy(self.memory, self.offset, self._start, 0, self.span.size)

    def free(self) -> None:
        for memory in self.memory, self._start:
            if memory is not None:
                self._queue.free(memory)


class _Memories:
    """What all the variants of one stage share on one device."""

    def __init__(self, driver: Driver) -> None:
        self.queue = driver.queue([])
        self.copies: dict[tuple[Span, int], _Copy] = {}
        self.room = ctypes.create_string_buffer(_COMPARED_AT_ONCE)
        self._cache_bytes = min(_TIMES_THE_CACHE * driver.cache_bytes, _MOST_FLUSHED)
        self._scratch = self.queue.allocate(self._cache_bytes) if self._cache_bytes else None

    def copy_of(self, span: Span, skew: int, guard: int) -> _Copy:
        if (span, skew) not in self.copies:
            self.copies[span, skew] = _Copy(self.queue, span, skew, guard)
        return self.copies[span, skew]

    def refresh(self) -> None:
        for copy in self.copies.values():
            copy.upload()

    def flush_cache(self) -> None:
        if self._cache_bytes:
            self.queue.clear(self._scratch, self._cache_bytes)

    def close(self) -> None:
        self.queue.finish()
        for copy in self.copies.values():
            copy.free()
        if self._cache_bytes:
            self.queue.free(self._scratch)


class Runner:
    def __init__(self, details: Mapping[str, Any], arguments: Sequence[Any]) -> None:
        module, which = details["driver"]
        try:
            driver: Driver = importlib.import_module(module).open_driver(which)
            if driver not in (kept := details["kept"]):
                kept[driver] = _Memories(driver)
        except (DeviceFull, DeviceFault):
            raise
        except DeviceError as error:  # No config has had a part in this.
            raise NoDevice(f"The worker process cannot open the device. {error}") from None
        self._memories: _Memories = kept[driver]
        self._queue: Queue = self._memories.queue
        self._function = self._queue.load(Code(*details["code"]), details["slots"])
        self._geometry = Geometry(*details["geometry"])
        require_room(self._function, self._geometry, driver.limits)
        self._details, self._arguments = details, arguments
        self._values = list(arguments[: details["own"]])
        self._written: list[_Copy] = []
        self._inputs: dict[_Copy, str] = {}
        self._place_arrays()
        self._fill_symbols()
        self.nanoseconds = 0.0  # of the last `run`, without its copying

    def run(self) -> None:
        for copy in self._written:
            copy.upload()
        self._fill_symbols()
        elapsed = self._launch()
        self._queue.finish()
        self.nanoseconds = elapsed()
        for copy in self._written:
            copy.download()
        # All candidates share the inputs. As in C this is a crash, so the worker goes, and its copies with
        # it. The blame is for a candidate that does it again in a new one.
        for copy, name in self._inputs.items():
            if copy.is_changed(self._memories.room):
                raise DeviceFault(f"it wrote to or beside the input {name}")

    def time(self, calls: int, restores: Sequence[tuple[int, int, int]]) -> float:
        starts = {to: start for to, start, _ in restores}
        launches = []
        for _ in range(calls):
            for copy in self._written:
                if copy.span.address in starts:
                    copy.restore(starts[copy.span.address])
            launches.append(self._launch())
        self._queue.finish()
        return sum(elapsed() for elapsed in launches) / calls

    def _launch(self) -> Callable[[], float]:
        self._memories.flush_cache()
        return self._queue.timed(self._function, self._geometry, self._values)

    def _place_arrays(self) -> None:
        details = self._details
        work, length = details["work"]
        positions = [at for at in details["sizes"] if at < details["own"]]  # A null pointer has no size.
        spans = [
            Span(address := self._arguments[at], details["sizes"][at], work <= address < work + length)
            for at in positions
        ]
        for piece in pieces(spans):
            span, first = piece.span, positions[piece.members[0]]
            # A host array is given memory of its own when it is really run, and a device array is not.
            skew = span.address % ALIGNMENT if first in details["on_device"] else 0
            copy = self._memories.copy_of(span, skew, details["guard"])
            if span.is_written:
                self._written.append(copy)
            else:
                self._inputs[copy] = details["names"][first]
            for member, pointer in piece.pointers(spans, self._queue, copy.memory, copy.offset).items():
                self._values[positions[member]] = pointer

    def _fill_symbols(self) -> None:
        for symbol, at in self._details["symbols"].items():
            code, size = self._details["codes"][at], self._details["sizes"].get(at, 0)
            symbol_filler(self._queue, self._function, symbol, code, size)(self._arguments[at])
