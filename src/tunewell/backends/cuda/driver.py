"""One GPU of either vendor, its streams, and the kernels that run on them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tunewell.backends.cuda import libraries
from tunewell.backends.cuda.api import Api, Card
from tunewell.backends.gpu.protocol import POINTER, Code, Geometry, Limits
from tunewell.core.arrays import Array
from tunewell.core.device import Device
from tunewell.core.errors import ArgumentError
from tunewell.core.state import ForkSafeLock, lazy, once

_MOST_THREADS, _STATIC_SHARED, _MOST_DYNAMIC_SHARED = 0, 1, 8  # of a function's attributes
_PLAIN_SHARED = 48 << 10
_SLOT = 8
_SMALL = 64 << 10  # All of constant memory. To copy so little on the host is quicker than to wait.


class StreamDriver:
    reader, uploaded = staticmethod(libraries.reader), staticmethod(libraries.uploaded)

    def __init__(self, api: Api, index: int) -> None:
        self.api, self.index = api, index
        read, arch = functools.partial(api.attribute, index), api.arch(index)
        memory, units = api.call("DeviceTotalMem", index), read("MULTIPROCESSOR_COUNT")
        self.device = Device(api.runtime.lower(), api.name(index), arch, memory, units)
        block, grid = (tuple(read(f"MAX_{each}_DIM_{axis}") for axis in "XYZ") for each in ("BLOCK", "GRID"))
        shared = max(read(f"MAX_SHARED_MEMORY_PER_BLOCK{end}") for end in ("", "_OPTIN" * api.opts_in))
        self.limits = Limits(read("MAX_THREADS_PER_BLOCK"), block, grid, shared, api.threads_along)
        hidden = [size for family, size in api.hidden_caches.items() if arch.startswith(family)]
        self.cache_bytes = max([read("L2_CACHE_SIZE"), *hidden])
        # As PyTorch spells it, so that its kernels and these are never timed on one card at once.
        self.gpu = spelt_uuid(api.uuid(index)) or None

    @lazy
    def address(self) -> tuple[str, Card]:
        api, (module, library) = self.api, self.api.address
        return module, (library, api.masks(), api.uuid(self.index), self.index)

    @lazy
    def _primary_context(self) -> int:
        return self.api.primary_context(self.index)

    def context(self) -> int:
        """The thread's own if it is on this device, since the caller's arrays and streams belong to that."""
        current = self.api.current_context()
        if current is None or self.api.current_index() != self.index:
            return self._primary_context
        return current

    def is_capturing(self) -> bool:
        # The default stream is never captured, and to ask about it is an error while another is.
        streams = filter(None, libraries.current_streams(self.index))
        return any(Stream(self, each).call("StreamIsCapturing", each) for each in streams)

    def array_of(self, value: Any, name: str) -> Array | None:
        array = libraries.described(value)
        if array is not None and ":" not in array.place:
            array.place = f"cuda:{self._index_of(array, name)}"
        if array is not None and array.place != (here := f"cuda:{self.index}"):
            raise ArgumentError(
                f"{name} is on {array.place}, but the current device is {here}. Move it there, or call the "
                "kernel under `with torch.cuda.device(...)` or `with cupy.cuda.Device(...)`."
            )
        return array

    def _index_of(self, array: Array, name: str) -> int:
        """Of the device that has an array which does not say so itself. An empty one is on any."""
        if not array.size:
            return self.index
        with Stream(self, 0).entered():
            status, index = self.api.attempt("PointerGetAttribute", self.api.device_ordinal, array.address)
        if status:
            raise ArgumentError(
                f"{name} says that it is on a GPU, but {self.api.runtime} knows no memory at its address. "
                "Pass an array that has not been freed, and that this runtime allocated."
            )
        return int(index)

    def queue(self, arrays: Sequence[Array], given: Any = None) -> Stream:
        streams = {libraries.stream_of(each.given, self.index) for each in arrays} - {None}
        if len(streams) > 1:
            raise ArgumentError(
                "The arrays are on different streams, so a kernel cannot be ordered with the work on all of "
                "them. Make one stream current in each of their libraries, or pass arrays of one library."
            )
        return Stream(self, next(iter(streams), 0) or 0, is_private=not arrays)

    def direct(
        self, function: Any, geometry: Geometry, args: Sequence[Any], slow: Callable[..., None]
    ) -> Callable[..., None] | None:
        arrays = [at for at in function.pointers if args[at] is not None]
        nulls = [at for at in function.pointers if args[at] is None]
        if (library := libraries.common_library(args[at] for at in arrays)) is None:
            return None
        function.allow(geometry.shared)
        address, stream, index = libraries.getter(library.address), library.current_stream, self.index
        api, slots, pack_into = self.api, function.slots, function.layout.pack_into
        fixed = (function.handle, *geometry.grid, *geometry.block, geometry.shared)

        def launch(*args: Any) -> None:
            values = list(args)
            for at in arrays:
                values[at] = address(args[at])
            for at in nulls:
                values[at] = 0
            try:
                pack_into(slots.values, 0, *values)
            except (struct.error, OverflowError):
                return slow(*args)
            if api.current_context() != function.context:
                return slow(*args)
            if status := api.attempt("LaunchKernel", *fixed, stream(index), slots.address, 0)[0]:
                raise api.error("LaunchKernel", status)
            return None

        return launch


_api, _driver = once(lambda kind, path: kind(path)), once(StreamDriver)


def driver_of(kind: type[Api], card: Card | None = None) -> StreamDriver:
    """The current device. In a worker, `card` is the one that the caller's driver gave as its `address`."""
    for name, value in card[1].items() if card else ():  # The driver reads them once, as it starts.
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    api = _api(kind, card and card[0])
    api.require_own_process()
    return _driver(api, api.index_of_card(*card[2:]) if card else api.current_index())


def spelt_uuid(uuid: bytes) -> str:
    return re.sub(r"(.{8})(.{4})(.{4})(.{4})(.{12})", r"\1-\2-\3-\4-\5", uuid.hex())


class Slots(threading.local):
    """A launch's arguments, and the pointers to them that the driver takes. Each thread has its own."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.values = (ctypes.c_uint64 * (sum(sizes) // _SLOT))()
        *starts, _ = itertools.accumulate(sizes, initial=ctypes.addressof(self.values))
        self._pointers = (ctypes.c_void_p * len(sizes))(*starts)
        self.address = ctypes.addressof(self._pointers) if sizes else 0


class ModuleFunction:
    """It is never unloaded: that waits for the whole device, and a captured graph may still run it."""

    def __init__(self, stream: Stream, code: Code, slots: Sequence[str]) -> None:
        self._home, self._names, self._image = stream, code.symbols, code.image  # HIP reads it later.
        self.context = stream.context
        self._module = stream.call("ModuleLoadData", code.image)
        self.handle: int = stream.call("ModuleGetFunction", self._module, code.entry.encode())
        self.most_threads: int = stream.call("FuncGetAttribute", _MOST_THREADS, self.handle)
        self.static_shared: int = stream.call("FuncGetAttribute", _STATIC_SHARED, self.handle)
        self._most_shared, self.lock = _PLAIN_SHARED - self.static_shared, ForkSafeLock()
        self.pointers = [at for at, each in enumerate(slots) if each == POINTER]
        codes = ["Q" if each == POINTER else each for each in slots]
        padded = [f"{each}{-struct.calcsize('=' + each) % _SLOT}x" for each in codes]
        self.layout = struct.Struct("=" + "".join(padded))
        self.slots = Slots([struct.calcsize("=" + each) for each in padded])

    def symbol(self, name: str) -> tuple[int, int]:
        with self._home.api.beside_capture():  # The driver may load a module's data only now.
            address, size = self._home.call("ModuleGetGlobal", self._module, self._names[name].encode())
        return address, size

    def allow(self, shared: int) -> None:
        """Let launches have this much dynamic shared memory. The allowance never shrinks."""
        if shared > self._most_shared and self._home.api.opts_in:
            with self.lock, self._home.api.beside_capture():
                most = max(shared, self._most_shared)
                self._home.call("FuncSetAttribute", self.handle, _MOST_DYNAMIC_SHARED, most)
                self._most_shared = most


class Stream:
    """`handle` 0 is the default stream. Memory is an address."""

    def __init__(self, driver: StreamDriver, handle: int, is_private: bool = False) -> None:
        self._driver, self.api, self.context = driver, driver.api, driver.context()
        self.handle, self.is_private = handle, is_private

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
        if self._driver.is_capturing():
            raise ArgumentError(
                "An array in the host's memory cannot be used while a graph is being captured. "
                "Copy it to the GPU before the capture begins."
            )

    def load(self, code: Code, slots: Sequence[str]) -> ModuleFunction:
        with self.api.beside_capture():
            return ModuleFunction(self, code, slots)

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

    def _launch_arguments(
        self, function: ModuleFunction, geometry: Geometry, values: Sequence[Any]
    ) -> list[int]:
        function.allow(geometry.shared)
        function.layout.pack_into(function.slots.values, 0, *[0 if each is None else each for each in values])
        sizes = [*geometry.grid, *geometry.block, geometry.shared]
        return [function.handle, *sizes, self.handle, function.slots.address, 0]

    def finish(self) -> None:
        self.call("StreamSynchronize", self.handle)

    def finish_earlier_work(self) -> None:
        self.call("CtxSynchronize")
