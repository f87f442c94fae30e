"""What a driver of OpenCL, CUDA or HIP must do. All the rest of running a kernel is shared.

A `Driver` is one device, a `Queue` is a stream on it, and a `Function` is a kernel that has been loaded.
Any method may raise `DeviceError`, and may be called in any thread. The worker imports a driver's module,
so that module should import little.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tunewell.core.errors import Error

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tunewell.core.arrays import Array
    from tunewell.core.device import Device

Triple = tuple[int, ...]  # For the axes x, y and z.
Memory = Any  # The driver's handle on device memory: an address, or an OpenCL buffer.
POINTER, LOCAL = "P", "L"
QUEUE = "queue"  # The keyword by which a call names an OpenCL queue.


class NoDevice(Error):
    """The extra, the driver or the device is missing, or was opened before a fork."""


class DeviceError(Error):
    """The driver refused something, and can still be used."""


class DeviceFault(DeviceError):
    """A kernel has faulted, and this process cannot use the device again."""


class DeviceFull(DeviceError, MemoryError):
    """The device has no room, which says nothing about the config."""


class Geometry(NamedTuple):
    grid: Triple  # in blocks
    block: Triple
    shared: int  # bytes of dynamic shared memory


class Limits(NamedTuple):
    threads: int  # in one block
    block: Triple
    grid: Triple
    shared: int  # The most for one block, with opting in.
    threads_along: int | None = None  # The most of grid times block on one axis, where that has a limit.


class Code(NamedTuple):
    """A binary, with the names that the driver knows its kernel and the source's `symbols` by."""

    image: bytes
    entry: str
    symbols: Mapping[str, str]


class Function(Protocol):
    """It is unloaded when it is collected, or never."""

    most_threads: int  # In one block, given the registers that it needs.
    static_shared: int  # The bytes of shared memory that it declares itself.
    lock: Any  # Re-entrant. Held from setting its arguments or symbols until the launch is made.

    def symbol(self, name: str) -> tuple[Memory, int]:
        """Where one of `Code.symbols`, by the source's name for it, lies, and its bytes."""


class Queue(Protocol):
    """Work runs in order, and a method returns before its work is done unless it says otherwise."""

    context: Any  # Equal for the queues that can share a `Function`.
    handle: int  # Equal for the same queue.
    is_private: bool  # Whether the caller cannot wait for it, so that a call must.

    def load(self, code: Code, slots: Sequence[str]) -> Function:
        """`slots` has a code for each of the kernel's arguments: `POINTER`, or `struct`'s, like `f` or `16s`.

        `LOCAL` is OpenCL's `__local` pointer, which gets the geometry's `shared` bytes and takes no value.
        """

    def allocate(self, size: int) -> Memory:
        """At least one byte, aligned to 256."""

    def free(self, memory: Memory) -> None:
        """Only after `finish`."""

    def locate(self, array: Array) -> tuple[Memory, int]:
        """The memory and offset of the first element of one of the caller's device arrays."""

    def pointer(self, memory: Memory, offset: int, size: int) -> Any:
        """What `launch` takes for these bytes."""

    def upload(self, memory: Memory, offset: int, address: int, size: int) -> None:
        """From a host address, which may be reused as soon as this returns."""

    def download(self, memory: Memory, offset: int, address: int, size: int) -> None:
        """To a host address. It waits."""

    def copy(self, to: Memory, to_offset: int, source: Memory, source_offset: int, size: int) -> None: ...

    def clear(self, memory: Memory, size: int) -> None:
        """Write zeros. Clearing enough scratch memory is what flushes the cache."""

    def launch(self, function: Function, geometry: Geometry, values: Sequence[Any]) -> None:
        """`values` are pointers, None, numbers and bytes. It opts in to large shared memory where it must."""

    def timed(self, function: Function, geometry: Geometry, values: Sequence[Any]) -> Callable[[], float]:
        """`launch` between two events. The answer is called once, after `finish`, for the nanoseconds."""

    def finish(self) -> None:
        """Wait for all of its work."""

    def finish_earlier_work(self) -> None:
        """Wait for all that this process has queued on the device, as far as the driver can tell."""


class Driver(Protocol):
    """One device. There is one object for each, in a process."""

    device: Device  # Its `arch` is what is compiled for, unless the source names another.
    limits: Limits
    cache_bytes: int  # Of the last-level cache. 0 for a CPU, which is timed with warm caches as C is.
    gpu: str | None  # The card's UUID (8-4-4-4-12 hex digits), which timing locks. With None, the cores are.

    @property
    def address(self) -> tuple[str, Any]:
        """A module and a plain value, with which the worker calls that module's `open_driver(value)`."""

    def is_capturing(self) -> bool: ...

    def array_of(self, value: Any, name: str) -> Array | None:
        """None unless it is a device array. Raises `ArgumentError` for one on another device."""

    def reader(self, value: Any, whole: bool) -> Callable[[Any], Hashable] | str | None:
        """For the warm path's key. None unless `value` is of a kind that may be a device array.

        It serves every later value of this type, so it must tell apart all that could make one unfit or
        change its `direct` launch: dtype, device, contiguity. With `whole`, the shape and strides as well.
        It is a function, or expressions of `{0}`.
        """

    def uploaded(self, like: Array, host: NDArray[Any]) -> Any:
        """A copy of `host` for a callback, of the kind of `like.given`, which is no tensor."""

    def queue(self, arrays: Sequence[Array], given: Any = None) -> Queue:
        """The current stream of these device arrays' library, or with none, a default one. It is quick.

        `given` is OpenCL's keyword argument `queue`.
        """

    def direct(
        self, function: Function, geometry: Geometry, args: Sequence[Any], slow: Callable[..., None]
    ) -> Callable[..., None] | None:
        """A quick launch on the current stream for arguments like `args`, or None if there is none.

        `args` are the kernel's own, in order, and each array among them is on the device. Later ones have
        the same types and the same answers from `reader`. Their numbers have not been checked: where one
        does not fit its slot, the arguments must go to `slow`, which words the error. OpenCL's `queue`, if
        it was given, is the last of `args`, and may come by that keyword.
        """


def require_room(function: Function, geometry: Geometry, limits: Limits) -> None:
    """The limits that only the compiled kernel can tell."""
    if (threads := math.prod(geometry.block)) > function.most_threads:
        raise DeviceError(
            f"Its block has {threads} threads, and the compiled kernel allows {function.most_threads}. "
            "Use fewer threads or registers."
        )
    if (shared := function.static_shared + geometry.shared) > limits.shared:
        raise DeviceError(
            f"It needs {shared} bytes of shared memory, and the device has {limits.shared}. Use less."
        )
