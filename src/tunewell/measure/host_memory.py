"""A sandbox's memory on the host, which a worker can share.

Arrays that overlap are copied as one region, which keeps their strides, aliasing and alignment within a
page. A region that a candidate may write lies between guard zones. Other arrays are not copied, except once,
into a file in memory, to reach the worker. A device's arrays are taken from their mirrors on the host.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import sys
from array import array as ArrayType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunewell.backends.gpu.arrays import DeviceArray, Mirror, mirrors
from tunewell.core.arrays import HostArray, array_of, is_tensor
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError
from tunewell.core.records import overlapping
from tunewell.core.state import imported
from tunewell.measure.sandbox import GUARD, PAGE, Region

_MOST_SHIFT = 64
# Ordinary numbers of both signs in every dtype, so that adding to them, scaling or clamping them shows.
_GUARD_BYTES = np.resize(np.array([0x3D, 0xC1, 0x41, 0xBD, 0x3F, 0xBF, 0x3C], np.uint8), GUARD)
# NaN in every float dtype, so that reading past an input spoils the result.
_INPUT_GUARD = b"\xff" * GUARD

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class HostMemory:
    """A `Memory`. If `is_shared`, it lies in three `files` that a worker can map: work, start and inputs.

    Runs write to `work`. `start` has the same layout, and holds what the caller's outputs held.
    """

    def __init__(self, call: Call, is_shared: bool) -> None:
        self._call, self.is_shared = call, is_shared
        on_device = [each for each in call.arrays.values() if isinstance(each, DeviceArray)]
        self.arrays = mirrors(on_device) if on_device else {}  # By the id of what the caller gave.
        self._queue = next((each.queue for each in self.arrays.values() if isinstance(each, Mirror)), None)
        # Where a Python function is among the rivals, it must run on the device too.
        self.always_uploads = self.has_state = bool(self.arrays) and not call.is_for_worker
        self.files: list[int] = []
        self._closing = contextlib.ExitStack()
        self._region_of: dict[int, _Region] = {}
        self._written: list[_Region] = []

    def takes(self, value: Any, name: str) -> bool:
        if id(value) not in self.arrays and name in self._call.outputs and _is_device_memory(value):
            raise ArgumentError(
                f"{name} holds a device's memory ({type(value).__module__}.{type(value).__name__}), which "
                "cannot be copied for a Python function's trials, so tuning would change it. Pass a NumPy "
                "array or a PyTorch tensor, or if it is only read, leave it out of tw.Python's `outputs=`."
            )
        if (array := self.arrays.get(id(value)) or array_of(value, name)) is None:
            return False
        # Python code may use a bytearray's or an array's own methods, so no NumPy array can stand in for one.
        if array.view.dtype.hasobject or (not self.is_shared and isinstance(value, bytearray | ArrayType)):
            return False
        # A gradient or a mask is state beside the memory.
        self.has_state |= getattr(value, "requires_grad", False) or hasattr(value, "mask")
        self.arrays[id(value)] = array
        return True

    def is_writable(self, array: Any) -> bool:
        return bool(self.arrays[id(array)].view.flags.writeable)

    def lay_out(self, arrays: list[Any], outputs: list[tuple[str, Any]]) -> dict[int, Region]:
        extents = [self.arrays[id(each)].extent for each in arrays]
        read: list[_Region] = []
        for group in overlapping(extents):
            keys = [id(arrays[position]) for position in group]
            names = [name for key in keys for name, each in outputs if id(each) == key]
            regions = self._written if names else read
            low, high = extents[group[0]][0], max(extents[position][1] for position in group)
            regions.append(_Region(self, names, low, _total(regions) + GUARD + low % PAGE, high - low))
            self._region_of |= dict.fromkeys(keys, regions[-1])
        try:
            self.work, self.start = (self._allocate(_total(self._written)) for _ in range(2))
            for region in self._written:
                ctypes.memmove(self.start.ctypes.data + region.offset, region.origin, region.size)
            if self.is_shared:
                self._new_file(_total(read))
                for region in read:
                    region.share()
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG, errno.EMFILE):
                raise MemoryError(error.strerror) from None
            raise
        return dict(self._region_of)

    def wait(self) -> None:
        if self._queue:
            self._queue.finish()

    def close(self) -> None:
        self._closing.close()
        self.work = self.start = np.empty(0, np.uint8)
        self.arrays, self._region_of, self._written = {}, {}, []

    def place(self, name: str) -> tuple[str, int]:
        """The file and offset at which a worker finds this argument."""
        region = self._region_of[key := id(self._call.named[name])]
        return "work" if region.outputs else "inputs", region.offset_of(self.arrays[key])

    def dirty_spans(self) -> list[tuple[int, int]]:
        """The offsets and sizes that a worker must restore before each timed run."""
        return [(each.offset, each.size) for each in self._written if each.is_dirty]

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        file, flags = (self._new_file(size), mmap.MAP_SHARED) if self.is_shared else (-1, mmap.MAP_PRIVATE)
        return np.frombuffer(mmap.mmap(file, size, flags), np.uint8)

    def _new_file(self, size: int) -> int:
        try:
            descriptor = os.memfd_create("tunewell-arguments")
            self._closing.callback(os.close, descriptor)
        except (AttributeError, OSError):
            import tempfile

            descriptor = self._closing.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        os.ftruncate(descriptor, size)
        self.files.append(descriptor)
        return descriptor


class _Region:
    """The `size` bytes at the caller's address `origin`. In the memory's files they lie at `offset`."""

    def __init__(self, memory: HostMemory, outputs: list[str], origin: int, offset: int, size: int) -> None:
        self._memory, self.outputs, self.origin, self.offset, self.size = (
            memory,
            outputs,
            origin,
            offset,
            size,
        )
        self.is_dirty = False
        self._start: NDArray[np.uint8] | None = None
        self._shift = 0

    def can_alter(self, array: Any) -> bool:
        return True

    def copy(self) -> NDArray[np.uint8]:
        room = np.empty(self.size + PAGE, np.uint8)
        copy = room[(self.origin - room.ctypes.data) % PAGE :][: self.size]
        ctypes.memmove(copy.ctypes.data, self._saved.ctypes.data if self.outputs else self.origin, self.size)
        return copy

    def plain(self, given: Any, start: NDArray[np.uint8] | None) -> Any:
        """It is a tensor only where NumPy lacks the dtype."""
        view = self._view(array := self._memory.arrays[id(given)], start)
        return view if str(view.dtype) == array.dtype or not is_tensor(given) else array.over(view).detach()

    def before(self, given: Any, start: NDArray[np.uint8] | None) -> Any:
        array = self._memory.arrays[id(given)]
        return array.over(self._view(array, self._saved if start is None and self.outputs else start))

    def reset(self, start: NDArray[np.uint8] | None, shift: int) -> None:
        is_stale = start is not self._start or shift != self._shift
        self._start, self._shift = start, shift
        if self.outputs:
            self._work[:] = self._saved if start is None else start
            for guard in self._guards:
                guard[:] = _GUARD_BYTES
        elif is_stale and self._memory.is_shared:
            self.share()

    def stand_in(self, given: Any, copied_up_to: float) -> Any:
        """Without a number of bytes, as for comparing, a device's array comes as its mirror."""
        array = self._memory.arrays[id(given)]
        copied_up_to = max(copied_up_to, 0) if self._memory.always_uploads else copied_up_to
        if (view := self._view(array, self._work if self.outputs else self._start)) is not array.view:
            view.flags.writeable = array.view.flags.writeable
        if isinstance(array, Mirror) and copied_up_to >= 0:
            return array.uploaded(view)
        if self.outputs or isinstance(array, Mirror):
            return array.over(view)
        if view.flags.writeable and view.nbytes <= copied_up_to:
            return array.over(view.copy("K"))
        if is_tensor(given):
            # A tensor cannot be made read-only, so a callback gets memory that is copied where it is written.
            return array.over(view if copied_up_to < 0 else self._private(array, view))
        if view is array.view and not isinstance(given, np.ndarray):
            return given
        guarded = (given if view is array.view else array.over(view)).view()
        guarded.flags.writeable = False
        return guarded

    def is_overrun(self) -> bool:
        return any(_differ(guard, _GUARD_BYTES) for guard in self._guards)

    def has_changed(self) -> bool:
        return _differ(self._work, self._saved)

    def restore(self) -> None:
        self._work[:] = self._saved

    def offset_of(self, array: HostArray) -> int:
        return self.offset + self._shift + array.address - self.origin

    def share(self) -> None:
        """Put an input in the worker's file. It is written, not mapped, to need no room in this process."""
        file, offset = self._memory.files[-1], self.offset + self._shift
        origin = self.origin if self._start is None else self._start.ctypes.data
        os.pwrite(file, _INPUT_GUARD, offset - GUARD)
        os.pwrite(file, _INPUT_GUARD, offset + self.size)
        data, done = memoryview((ctypes.c_char * self.size).from_address(origin)), 0
        while done < self.size:
            done += os.pwrite(file, data[done:], offset + done)

    @property
    def _work(self) -> NDArray[np.uint8]:
        return self._memory.work[self.offset + self._shift :][: self.size]

    @property
    def _saved(self) -> NDArray[np.uint8]:
        return self._memory.start[self.offset : self.offset + self.size]

    @property
    def _guards(self) -> list[NDArray[np.uint8]]:
        low = self.offset + self._shift
        return [self._memory.work[each : each + GUARD] for each in (low - GUARD, low + self.size)]

    def _view(self, array: HostArray, copy: NDArray[np.uint8] | None) -> NDArray[Any]:
        """The array within a copy of the region, or else where the caller has it."""
        view = array.view
        if copy is None:
            return view
        return np.ndarray(view.shape, view.dtype, copy.data, array.address - self.origin, view.strides)

    def _private(self, array: HostArray, view: NDArray[Any]) -> NDArray[Any]:
        if not self._memory.is_shared:
            return view.copy("K")
        try:
            inputs = mmap.mmap(self._memory.files[-1], 0, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from None
        return np.ndarray(view.shape, view.dtype, inputs, self.offset_of(array), view.strides)


def _differ(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> bool:
    return bool(_memcmp(one.ctypes.data, other.ctypes.data, len(one)))


def _total(regions: list[_Region]) -> int:
    """The bytes of a file that holds these regions and their guard zones."""
    end = regions[-1].offset + regions[-1].size + _MOST_SHIFT + GUARD if regions else PAGE
    return -(-end // PAGE) * PAGE


def _is_device_memory(value: object) -> bool:
    """Of the kinds that `array_of` does not refuse by itself."""
    if opencl := imported("pyopencl"):
        array = getattr(sys.modules.get("pyopencl.array"), "Array", ())
        if isinstance(value, (array, opencl.MemoryObjectHolder, getattr(opencl, "SVMPointer", ()))):
            return True
    return not hasattr(value, "__dlpack__") and hasattr(value, "__cuda_array_interface__")
