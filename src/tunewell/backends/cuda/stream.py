"""A stream, and the kernels that run on it."""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tunewell.backends.cuda.api import Api
from tunewell.backends.gpu.protocol import POINTER, Code, Geometry
from tunewell.core.errors import ArgumentError
from tunewell.core.state import ForkSafeLock

if TYPE_CHECKING:
    from tunewell.core.arrays import Array

_MOST_THREADS, _STATIC_SHARED, _MOST_DYNAMIC_SHARED = 0, 1, 8  # of a function's attributes
_PLAIN_SHARED = 48 << 10
_SLOT = 8
_SMALL = 64 << 10  # All of constant memory. To copy so little on the host is quicker than to wait.


class Slots(threading.local):
    """A launch's arguments, and the pointers to them that the driver takes. Each thread has its own."""

    def __init__(self, count: int) -> None:
        self.values = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self.values)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + count * _SLOT, _SLOT))
        self.address = ctypes.addressof(self._pointers) if count else 0


class Function:
    """It is never unloaded: that waits for the whole device, and a captured graph may still run it."""

    def __init__(self, stream: Stream, code: Code, slots: str) -> None:
        self._home, self._names, self._image = stream, code.symbols, code.image  # HIP reads it later.
        self.context = stream.context
        self._module = stream.call("ModuleLoadData", code.image)
        self.handle: int = stream.call("ModuleGetFunction", self._module, code.entry.encode())
        self.most_threads: int = stream.call("FuncGetAttribute", _MOST_THREADS, self.handle)
        self.static_shared: int = stream.call("FuncGetAttribute", _STATIC_SHARED, self.handle)
        self._most_shared, self._lock = _PLAIN_SHARED - self.static_shared, ForkSafeLock()
        self.pointers = [at for at, each in enumerate(slots) if each == POINTER]
        padded = [f"{each}{_SLOT - struct.calcsize('=' + each)}x" for each in slots.replace(POINTER, "Q")]
        self.layout, self.slots = struct.Struct("=" + "".join(padded)), Slots(len(slots))

    def symbol(self, name: str) -> tuple[int, int]:
        with self._home.api.beside_capture():  # The driver may load a module's data only now.
            address, size = self._home.call("ModuleGetGlobal", self._module, self._names[name].encode())
        return address, size

    def allow(self, shared: int) -> None:
        """Let launches have this much dynamic shared memory. The allowance never shrinks."""
        if shared > self._most_shared and self._home.api.opts_in:
            with self._lock, self._home.api.beside_capture():
                most = max(shared, self._most_shared)
                self._home.call("FuncSetAttribute", self.handle, _MOST_DYNAMIC_SHARED, most)
                self._most_shared = most


class Stream:
    """`handle` 0 is the default stream. Memory is an address."""

    def __init__(
        self, api: Api, context: int, handle: int, is_private: bool, is_capturing: Callable[[], bool]
    ) -> None:
        self.api, self.context, self.is_private = api, context, is_private
        self.handle, self._is_capturing = handle, is_capturing

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """A thread with no context keeps this one, as it would after any call of CUDA's runtime."""
        before = self.api.current_context()
        if before != self.context:
            self.api.make_current(self.context)
        try:
            yield
        finally:
            if before is not None and before != self.context:
                self.api.make_current(before)

    def call(self, name: str, *args: Any) -> Any:
        with self.entered():
            return self.api.call(name, *args)

    def _refuse_in_capture(self) -> None:
        # Said before the driver can spoil the capture, or record an address that will not last.
        if self._is_capturing():
            raise ArgumentError(
                "An array in the host's memory cannot be used while a graph is being captured. "
                "Copy it to the GPU before the capture begins."
            )

    def load(self, code: Code, slots: str) -> Function:
        with self.api.beside_capture():
            return Function(self, code, slots)

    def allocate(self, size: int) -> int:
        self._refuse_in_capture()
        return int(self.call("MemAlloc", max(size, 1)))

    def free(self, memory: int) -> None:
        self.call("MemFree", memory)

    def locate(self, array: Array) -> tuple[int, int]:
        return array.address, 0

    def pointer(self, memory: int, offset: int, size: int) -> int:
        return memory + offset

    def upload(self, memory: int, offset: int, address: int, size: int) -> None:
        if size:
            self._refuse_in_capture()
            # Pinned memory would be read only when the copy runs. Any other is read before the call returns.
            own = ctypes.string_at(address, size) if size <= _SMALL else None
            self.call("MemcpyHtoDAsync", memory + offset, own or address, size, self.handle)
            if own is None:
                self.finish()

    def download(self, memory: int, offset: int, address: int, size: int) -> None:
        if size:
            self.call("MemcpyDtoHAsync", address, memory + offset, size, self.handle)
        self.finish()

    def copy(self, to: int, to_offset: int, source: int, source_offset: int, size: int) -> None:
        if size:
            self.call("MemcpyDtoDAsync", to + to_offset, source + source_offset, size, self.handle)

    def clear(self, memory: int, size: int) -> None:
        if size:
            self.call("MemsetD8Async", memory, 0, size, self.handle)

    def launch(self, function: Any, geometry: Geometry, values: Sequence[Any]) -> None:
        self.call("LaunchKernel", *self._launch_arguments(function, geometry, values))

    def timed(self, function: Any, geometry: Geometry, values: Sequence[Any]) -> Callable[[], float]:
        arguments, call = self._launch_arguments(function, geometry, values), self.api.call
        with self.entered():
            start, end = call("EventCreate", 0), call("EventCreate", 0)
            # Nothing else comes between these, since an idle GPU would count the delay as the kernel's.
            call("EventRecord", start, self.handle)
            call("LaunchKernel", *arguments)
            call("EventRecord", end, self.handle)

        def nanoseconds() -> float:
            with self.entered():
                status, milliseconds = self.api.attempt("EventElapsedTime", start, end)
                if status:
                    raise self.api.error("EventElapsedTime", status)
                call("EventDestroy", start)
                call("EventDestroy", end)
            return float(milliseconds) * 1e6

        return nanoseconds

    def _launch_arguments(self, function: Function, geometry: Geometry, values: Sequence[Any]) -> list[int]:
        function.allow(geometry.shared)
        function.layout.pack_into(function.slots.values, 0, *values)
        sizes = [*geometry.grid, *geometry.block, geometry.shared]
        return [function.handle, *sizes, self.handle, function.slots.address, 0]

    def finish(self) -> None:
        self.call("StreamSynchronize", self.handle)

    def finish_earlier_work(self) -> None:
        self.call("CtxSynchronize")
