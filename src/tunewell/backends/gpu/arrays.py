"""A GPU call's arrays: where it runs, their mirrors on the host for trials, and their way to a launch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunewell.backends.gpu.memory import ALIGNMENT, Span, pieces
from tunewell.backends.gpu.protocol import Driver, Queue
from tunewell.core.arrays import Array, HostArray, is_tensor
from tunewell.core.call import Call
from tunewell.core.device import Device
from tunewell.core.records import overlapping

_ADDED_TO_NUMPY = 2


class GpuPlace:
    """A `Place`. A driver's current device and stream belong to a thread, so `bind` notes the caller's."""

    def __init__(self, driver: Driver, queue: Queue | None = None, given: Any = None) -> None:
        self.driver, self._queue = driver, queue
        self.given = given  # OpenCL's keyword argument `queue`.

    @property
    def queue(self) -> Queue:
        return self._queue or self.driver.queue([])

    @property
    def device(self) -> Device:
        return self.driver.device

    @property
    def lock_name(self) -> str | None:
        return self.driver.gpu

    def synchronize(self) -> None:
        self.queue.finish_earlier_work()

    def is_capturing(self) -> bool:
        return self.driver.is_capturing()


def on_gpu(call: Call) -> GpuPlace:
    assert isinstance(call.place, GpuPlace)
    return call.place


class DeviceArray(Array):
    queue: Queue  # of the call that it is an argument of

    def __init__(self, array: Array, driver: Driver) -> None:
        vars(self).update(vars(array))
        self.driver = driver


class Mirror(HostArray):
    """What a device array held when the search began."""

    def __init__(self, array: DeviceArray, view: NDArray[Any]) -> None:
        super().__init__(array.given, view, array.dtype)
        self._array, self.queue = array, array.queue

    def uploaded(self, view: NDArray[Any]) -> Any:
        """A copy on the device, of the caller's own kind."""
        if is_tensor(self.given):
            return self.over(view).to(self.given.device)
        return self._array.driver.uploaded(self._array, view)


def mirrors(on_device: Sequence[DeviceArray]) -> dict[int, HostArray]:
    """Copies on the host, by the `id` of what the caller gave. Aliasing and alignment stay."""
    made: dict[int, HostArray] = {}
    for group in overlapping([each.extent for each in on_device]):
        members = [on_device[position] for position in group]
        low, high = members[0].address, max(each.extent[1] for each in members)
        memory = np.empty(high - low + ALIGNMENT, np.uint8)
        skew = (low - memory.ctypes.data) % ALIGNMENT
        for array in members:
            view = np.ndarray(
                array.shape, _dtype(array), memory.data, skew + array.address - low, array.strides
            )
            if view.size:
                array.queue.download(*array.queue.locate(array), view.ctypes.data, view.nbytes)
            view.flags.writeable = array.is_writable
            made[id(array.given)] = Mirror(array, view)
    return made


def _dtype(array: Array) -> np.dtype[Any]:
    if isinstance(own := getattr(array.given, "dtype", None), np.dtype):
        return own
    with contextlib.suppress(TypeError):
        # PyTorch takes none of the dtypes that a package such as ml_dtypes adds to NumPy.
        if (named := np.dtype(array.dtype)).isbuiltin != _ADDED_TO_NUMPY:
            return named
    return np.dtype(f"int{8 * array.itemsize}")


def pointers_to(
    queue: Queue, arrays: dict[str, Array], outputs: Sequence[str], afterwards: contextlib.ExitStack
) -> dict[str, Any]:
    """Host arrays are copied to the device now, and the outputs among them back, if the launch is made."""
    pointers = {
        name: queue.pointer(*queue.locate(array), bytes_of(array))
        for name, array in arrays.items()
        if isinstance(array, DeviceArray)
    }
    names = [name for name in arrays if name not in pointers]
    spans = [Span(arrays[name].address, bytes_of(arrays[name]), name in outputs) for name in names]
    downloads = []
    for piece in pieces(spans):
        whole = piece.span
        afterwards.callback(queue.free, memory := queue.allocate(max(whole.size, 1)))
        if whole.size:
            queue.upload(memory, 0, whole.address, whole.size)
        for member, pointer in piece.pointers(spans, queue, memory).items():
            pointers[names[member]] = pointer
            address, size, is_written = spans[member]
            downloads += [(memory, address - whole.address, address, size)] if is_written and size else []

    def collect(failure: object, *_: object) -> None:
        for download in () if failure else downloads:
            queue.download(*download)
        queue.finish()

    if names:
        afterwards.push(collect)
    return pointers


def bytes_of(array: Array) -> int:
    return array.size * array.itemsize
