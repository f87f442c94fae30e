"""How to read the arrays of PyTorch and CuPy, and find their current streams. It imports neither."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from tunewell.core.arrays import Array, device_array_of, is_tensor
from tunewell.core.state import imported

ALIGNMENT = 16  # of the widest vector that a kernel can load
_LEGACY_STREAM = 1  # Another name for the default stream.


class Library(NamedTuple):
    """What to read of an array: attributes, like `data.ptr`, or a method, like `data_ptr()`."""

    address: str
    traits: tuple[str, ...]  # All that decides whether an array in C's order is fit.
    layout: tuple[str, ...]  # Its shape, and its order if that is another.
    stream: Callable[[int], Any]  # From a device's index to its current stream: a number, or it has a `ptr`.

    def reader(self, whole: bool) -> Callable[[Any], Hashable]:
        address, *getters = map(getter, (self.address, *self.traits, *self.layout * whole))
        return lambda x: (address(x) % ALIGNMENT, *[get(x) for get in getters])

    def current_stream(self, index: int) -> int:
        found = self.stream(index)
        return int(found if isinstance(found, int) else found.ptr)


# A host array is read so only where it fills a symbol. It has no stream.
NUMPY = Library("ctypes.data", ("dtype", "flags.num"), ("shape",), lambda index: 0)


def getter(path: str) -> Callable[[Any], Any]:
    return methodcaller(path[:-2]) if path.endswith("()") else attrgetter(path)


def library_of(value: object) -> Library | None:
    if is_tensor(value):
        traits = ("dtype", "get_device()", "is_contiguous()", "requires_grad", "is_neg()", "is_conj()")
        return Library("data_ptr()", traits, ("shape", "stride()"), _torch_stream())
    if _is_cupy(value):
        stream = sys.modules["cupy"].cuda.get_current_stream
        return Library(
            "data.ptr", ("dtype", "data.device_id", "_c_contiguous"), ("shape", "_f_contiguous"), stream
        )
    return None


def common_library(arrays: Iterable[object]) -> Library | None:
    libraries = set(map(library_of, arrays))
    return libraries.pop() if len(libraries) == 1 else None


def _is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _torch_stream() -> Callable[[int], int]:
    return getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", _public_torch_stream)


def _public_torch_stream(index: int) -> int:
    """For a PyTorch without the private function, which is some microseconds quicker."""
    return int(sys.modules["torch"].cuda.current_stream(index).cuda_stream)


def described(value: Any) -> Array | None:
    """None unless it is in a GPU's memory."""
    if _is_cupy(value):  # On ROCm it has no `__cuda_array_interface__`.
        data, dtype = value.data, value.dtype
        place = f"cuda:{data.device_id}"
        return Array(value, str(dtype), dtype.itemsize, value.shape, value.strides, data.ptr, place)
    return device_array_of(value)


def reader(value: Any, whole: bool) -> Callable[[Any], Hashable] | None:
    if library := library_of(value):
        return library.reader(whole)
    return _read_interface if hasattr(type(value), "__cuda_array_interface__") else None


def _read_interface(value: Any) -> Hashable:
    array = device_array_of(value)
    assert array is not None
    return array.dtype, array.place, array.shape, array.strides, array.is_writable, array.address % ALIGNMENT


def stream_of(value: Any, index: int) -> int | None:
    """The stream that work on a device array belongs on. None if any will do."""
    library = library_of(value)
    handle = library.current_stream(index) if library else value.__cuda_array_interface__.get("stream")
    return 0 if handle == _LEGACY_STREAM else handle


def current_streams(index: int) -> Iterator[int]:
    """The current stream of each library that is in use."""
    if (torch := imported("torch")) and torch.cuda.is_initialized():
        yield _torch_stream()(index)
    if cupy := imported("cupy"):
        yield cupy.cuda.get_current_stream(index).ptr


def uploaded(like: Array, host: Any) -> Any:
    """A CuPy array for a CuPy array. Other libraries' arrays cannot be made, so a callback gets NumPy's."""
    return sys.modules["cupy"].asarray(host) if _is_cupy(like.given) else host
