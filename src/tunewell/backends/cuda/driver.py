"""One GPU, of either vendor."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from tunewell.backends.cuda.api import Api, Place
from tunewell.backends.cuda.stream import Stream
from tunewell.backends.gpu.protocol import Geometry
from tunewell.core.errors import ArgumentError
from tunewell.core.state import lazy, once

if TYPE_CHECKING:
    from types import ModuleType

    from numpy.typing import NDArray

    from tunewell.core.arrays import Array
    from tunewell.toolchain.gpu.protocol import GpuCompiler


@once
def _libraries() -> ModuleType:
    """It imports NumPy, which a worker has no use for."""
    from tunewell.backends.cuda import libraries

    return libraries


class Driver:
    def __init__(self, api: Api, index: int) -> None:
        self.api, self.index = api, index
        self.device, self.limits = api.device(index), api.limits(index)
        self.cache_bytes = api.cache_bytes(index)
        # As PyTorch spells it, so that its kernels and these are never timed on one card at once.
        self.gpu = spelt_uuid(api.uuid(index)) or None

    @lazy
    def address(self) -> tuple[str, Place]:
        api, (module, library) = self.api, self.api.address
        return module, (library, api.masks(), api.uuid(self.index), self.index)

    @lazy
    def _primary_context(self) -> int:
        return self.api.primary_context(self.index)

    def _context(self) -> int:
        """The thread's own if it is on this device, since the caller's arrays and streams belong to that."""
        current = self.api.current_context()
        if current is None or self.api.current_index() != self.index:
            return self._primary_context
        return current

    def described_with(self, compiler: GpuCompiler) -> str:
        compiler.require(self.device.arch)
        return (
            f"{self.device.key}, driver {self.api.version()}, {compiler.label}. Launches have been "
            "tested on a fake driver only, not yet on real hardware"
        )

    def is_capturing(self) -> bool:
        # The default stream is never captured, and to ask about it is an error while another is.
        streams = filter(None, _libraries().current_streams(self.index))
        return any(self._stream(each, False).call("StreamIsCapturing", each) for each in streams)

    def array_of(self, value: Any, name: str) -> Array | None:
        array: Array | None = _libraries().described(value)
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
        with self._stream(0, False).entered():
            index = self.api.index_of_memory(array.address) if array.size else self.index
        if index is None:
            raise ArgumentError(
                f"{name} says that it is on a GPU, but {self.api.runtime} knows no memory at its address. "
                "Pass an array that has not been freed, and that this runtime allocated."
            )
        return index

    def reader(self, value: Any, whole: bool) -> Callable[[Any], Hashable] | None:
        return _libraries().reader(value, whole)  # type: ignore[no-any-return]

    def uploaded(self, like: Array, host: NDArray[Any]) -> Any:
        return _libraries().uploaded(like.given, host)

    def queue(self, arrays: Sequence[Array], given: Any = None) -> Stream:
        streams = {_libraries().stream_of(each.given, self.index) for each in arrays} - {None}
        if len(streams) > 1:
            raise ArgumentError(
                "The arrays are on different streams, so a kernel cannot be ordered with the work on all of "
                "them. Make one stream current in each of their libraries, or pass arrays of one library."
            )
        return self._stream(streams.pop() if streams else 0, is_private=not arrays)

    def _stream(self, handle: int, is_private: bool) -> Stream:
        return Stream(self.api, self._context(), handle, is_private, self.is_capturing)

    def direct(
        self, function: Any, geometry: Geometry, args: Sequence[Any], slow: Callable[..., None]
    ) -> Callable[..., None] | None:
        arrays = function.pointers
        if (library := _libraries().common_library(args[at] for at in arrays)) is None:
            return None
        function.allow(geometry.shared)
        address, stream, index = _libraries().getter(library.address), library.current_stream, self.index
        api, slots, pack_into = self.api, function.slots, function.layout.pack_into
        fixed = (function.handle, *geometry.grid, *geometry.block, geometry.shared)

        def launch(*args: Any) -> None:
            values = list(args)
            for at in arrays:
                values[at] = address(args[at])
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


_driver = once(Driver)


def driver_of(api: Api, place: Place | None) -> Driver:
    api.require_own_process()
    return _driver(api, api.index_of_card(*place[2:]) if place else api.current_index())


def spelt_uuid(uuid: bytes) -> str:
    return re.sub(r"(.{8})(.{4})(.{4})(.{4})(.{12})", r"\1-\2-\3-\4-\5", uuid.hex())
