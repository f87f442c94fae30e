"""The copies of a call's arguments that trials run on, so that the caller's data is left alone.

Arrays that overlap in memory are copied as one region, which keeps their strides, aliasing and alignment
within a page. A region that a candidate may write lies between guard zones. Other arrays are not copied,
except once, into a file in memory, to reach the worker. A device's arrays are staged from host mirrors.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import sys
from array import array as ArrayType
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.backends.gpu.arrays import Mirror, mirrors
from tunewell.core.arrays import HostArray, array_of, is_tensor
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError
from tunewell.core.records import overlapping
from tunewell.measure.sandbox import GUARD, NO_SHIFTS, PAGE, Arguments, Copier, Held, Shifts

MOST_SHIFT = 64
# Ordinary numbers of both signs in every dtype, so that adding to them, scaling or clamping them shows.
_GUARD_BYTES = np.resize(np.array([0x3D, 0xC1, 0x41, 0xBD, 0x3F, 0xBF, 0x3C], np.uint8), GUARD)
# NaN in every float dtype, so that reading past an input spoils the result.
_INPUT_GUARD = b"\xff" * GUARD

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


class _Region(NamedTuple):
    name: str  # of its first output, or empty if it has none
    origin: int  # the caller's address
    offset: int
    size: int


class _Contents(NamedTuple):
    start: NDArray[np.uint8]  # of all that is written
    inputs: dict[_Region, NDArray[np.uint8]]  # Those that differ from the caller's.


class Stage:
    """A `Sandbox`. With `shared`, its memory is in files that a worker can map: `work`, `start`, `inputs`."""

    def __init__(self, call: Call, shared: bool) -> None:
        self._call, self._shared = call, shared
        self._arrays: dict[int, HostArray] = mirrors(call.arrays.values())
        self._mirrors = [each for each in self._arrays.values() if isinstance(each, Mirror)]
        # Where a Python function is among the rivals, it must run on the device too.
        self._always_uploads = bool(self._mirrors) and not call.is_for_worker
        self._files = contextlib.ExitStack()
        self.files: list[int] = []
        self._needs_rebuilding = self._always_uploads
        self._written: list[_Region] = []
        self._read: list[_Region] = []
        self._regions: dict[int, _Region] = {}  # by the id of each array in it
        self._dirty: list[_Region] = []
        self.contents: _Contents | None = None
        self.moved: dict[_Region, int] = {}  # by so many bytes
        self._copier = Copier(call, self._stages)
        self._needs_rebuilding |= self._copier.has_state
        self.outputs = self._lay_out()
        self.arrays = [
            Held(id(value), name, _plain(self._arrays[id(value)], self._arrays[id(value)].view))
            for name, value in self._copier.arrays
        ]
        try:
            size = _total(self._written)
            self._work, self._start = (self._allocate(size) for _ in range(2))
            for region in self._written:
                ctypes.memmove(self._start.ctypes.data + region.offset, region.origin, region.size)
            if shared:
                self._new_file(_total(self._read))
                for region in self._read:
                    self._share(region)
        except OSError as error:
            self.close()
            if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG, errno.EMFILE):
                raise MemoryError(error.strerror) from None
            raise

    def close(self) -> None:
        """An error's traceback may keep the stage alive, but must not keep its memory."""
        self._files.close()
        self._work = self._start = np.empty(0, np.uint8)
        self._arrays.clear()
        self._mirrors.clear()
        self.contents, self.arrays = None, []

    def wait(self) -> None:
        """For the work that Python code has queued on a device."""
        if self._mirrors:
            self._mirrors[0].queue.finish()

    def place(self, name: str) -> tuple[str, int]:
        """The file and offset at which a worker finds this array."""
        array = self._arrays[id(self._call.named[name])]
        region = self._regions[id(array.given)]
        return "work" if region.name else "inputs", self._offset(array) + self.moved.get(region, 0)

    def arguments(self, copied_up_to: float = -1) -> Arguments:
        """Without a number of bytes, as for comparing, a device's arrays come as their mirrors."""
        copied_up_to = max(copied_up_to, 0) if self._always_uploads else copied_up_to
        return self._copier.copy(lambda value: self._stand_in(self._arrays[id(value)], copied_up_to))

    def before(self, contents: _Contents | None = None) -> dict[str, Any]:
        def stand_in(value: Any) -> Any:
            array = self._arrays[id(value)]
            return array.over(self._view(array, contents.start if contents else self._start, contents))

        return self._copier.copy(stand_in).named

    def altered(self, fills: Mapping[int, Callable[[Any], None]]) -> _Contents:
        is_written = any(self._regions[key].name for key in fills)
        contents = _Contents(self._start.copy() if is_written else self._start, {})
        for key, fill in fills.items():
            array, region = self._arrays[key], self._regions[key]
            if not region.name and region not in contents.inputs:
                room = np.empty(region.size + PAGE, np.uint8)
                contents.inputs[region] = room[(region.origin - room.ctypes.data) % PAGE :][: region.size]
                ctypes.memmove(contents.inputs[region].ctypes.data, region.origin, region.size)
            fill(_plain(array, self._view(array, contents.start, contents)))
        return contents

    def reset(self, contents: _Contents | None = None, shifts: Shifts = NO_SHIFTS) -> None:
        moved = {self._regions[id(self._call.named[name])]: shift for name, shift in shifts.items()}
        stale = {region for each in (self.contents, contents) if each for region in each.inputs}
        stale = set(self._read) if moved != self.moved else stale if contents is not self.contents else set()
        self.contents, self.moved = contents, moved
        for region in stale if self._shared else ():
            self._share(region)
        source = contents.start if contents else self._start
        for region in self._written:
            before, inside, after = _zones(region, moved.get(region, 0))
            self._work[before] = self._work[after] = _GUARD_BYTES
            self._work[inside] = source[_zones(region)[1]]

    def overrun(self) -> str | None:
        for region in self._written:
            for zone in _zones(region, self.moved.get(region, 0))[::2]:
                if _memcmp(self._work.ctypes.data + zone.start, _GUARD_BYTES.ctypes.data, GUARD):
                    return region.name
        return None

    def note_writes(self) -> None:
        work, start = self._work.ctypes.data, self._start.ctypes.data
        for region in self._written:
            if region not in self._dirty and _memcmp(
                work + region.offset, start + region.offset, region.size
            ):
                self._dirty.append(region)

    def dirty_spans(self) -> list[tuple[int, int]]:
        return [(region.offset, region.size) for region in self._dirty]

    def fresh_arguments(self) -> Iterator[Arguments]:
        """For one timed call after another, each from the caller's data."""
        copies = [(self._work[_zones(region)[1]], self._start[_zones(region)[1]]) for region in self._dirty]
        arguments = self.arguments()
        while True:
            for work, start in copies:
                work[:] = start
            yield self.arguments() if self._needs_rebuilding else arguments

    def _lay_out(self) -> list[str]:
        """Returns the outputs."""
        spans: dict[int, tuple[int, int, str, int]] = {}
        writable, outputs = set(), set(self._copier.changeable)
        for name, value in self._copier.arrays:
            array = self._arrays[id(value)]
            spans.setdefault(id(value), (*array.extent, name, id(value)))
            if name in self._call.outputs and array.view.flags.writeable:
                writable.add(id(value))
                outputs.add(name)
        listed = sorted(spans.values())
        for positions in overlapping([span[:2] for span in listed]):
            group = [listed[position] for position in positions]
            names = [name for _, _, name, key in group if key in writable]
            regions = self._written if names else self._read
            low, high = group[0][0], max(span[1] for span in group)
            regions.append(
                _Region(names[0] if names else "", low, _total(regions) + GUARD + low % PAGE, high - low)
            )
            self._regions |= {key: regions[-1] for *_, key in group}
        return [name for name in self._call.named if name in outputs]

    def _stages(self, value: Any, name: str) -> bool:
        if id(value) not in self._arrays and name in self._call.outputs and _is_device_memory(value):
            raise ArgumentError(
                f"{name} holds a device's memory ({type(value).__module__}.{type(value).__name__}), which "
                "cannot be copied for a Python function's trials, so tuning would change it. Pass a NumPy "
                "array or a PyTorch tensor, or if it is only read, leave it out of tw.Python's `outputs=`."
            )
        if (array := self._arrays.get(id(value)) or array_of(value, name)) is None:
            return False
        # Python code may use a bytearray's or an array's own methods, so no NumPy array can stand in for one.
        if array.view.dtype.hasobject or (not self._shared and isinstance(value, bytearray | ArrayType)):
            return False
        # A gradient or a mask is state beside the memory.
        self._needs_rebuilding |= getattr(value, "requires_grad", False) or hasattr(value, "mask")
        self._arrays[id(value)] = array
        return True

    def _offset(self, array: HostArray) -> int:
        region = self._regions[id(array.given)]
        return region.offset + array.address - region.origin

    def _view(self, array: HostArray, written: NDArray[np.uint8], contents: _Contents | None) -> NDArray[Any]:
        """The array within `written` if it is an output, else within the inputs of `contents`."""
        region, view = self._regions[id(array.given)], array.view
        if region.name:
            return np.ndarray(view.shape, view.dtype, written.data, self._offset(array), view.strides)
        if contents and (memory := contents.inputs.get(region)) is not None:
            return np.ndarray(
                view.shape, view.dtype, memory.data, array.address - region.origin, view.strides
            )
        return view

    def _stand_in(self, array: HostArray, copied_up_to: float) -> Any:
        region = self._regions[id(array.given)]
        is_written, shift = bool(region.name), self.moved.get(region, 0)
        if (view := self._view(array, self._work[shift:], self.contents)) is not array.view:
            view.flags.writeable = array.view.flags.writeable
        if isinstance(array, Mirror) and copied_up_to >= 0:
            return array.uploaded(view)
        if is_written or isinstance(array, Mirror):
            return array.over(view)
        if view.flags.writeable and view.nbytes <= copied_up_to:
            return array.over(view.copy("K"))
        if is_tensor(array.given):
            # A tensor cannot be made read-only, so a callback gets memory that is copied where it is written.
            return array.over(view if copied_up_to < 0 else self._private(view, self._offset(array) + shift))
        if view is array.view and not isinstance(array.given, np.ndarray):
            return array.given
        guarded = (array.given if view is array.view else array.over(view)).view()
        guarded.flags.writeable = False
        return guarded

    def _private(self, view: NDArray[Any], offset: int) -> NDArray[Any]:
        if not self._shared:
            return view.copy("K")
        try:
            memory = mmap.mmap(self.files[-1], _total(self._read), mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from None
        return np.ndarray(view.shape, view.dtype, memory, offset, view.strides)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        memory = (
            mmap.mmap(self._new_file(size), size) if self._shared else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        )
        return np.frombuffer(memory, np.uint8)

    def _new_file(self, size: int) -> int:
        try:
            descriptor = os.memfd_create("tunewell-arguments")
            self._files.callback(os.close, descriptor)
        except (AttributeError, OSError):
            import tempfile

            descriptor = self._files.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        os.ftruncate(descriptor, size)
        self.files.append(descriptor)
        return descriptor

    def _share(self, region: _Region) -> None:
        # It is written, not mapped, so that this process needs no room for a second copy.
        file, offset = self.files[-1], region.offset + self.moved.get(region, 0)
        altered = self.contents.inputs.get(region) if self.contents else None
        origin = region.origin if altered is None else altered.ctypes.data
        os.pwrite(file, _INPUT_GUARD, offset - GUARD)
        os.pwrite(file, _INPUT_GUARD, offset + region.size)
        data, done = memoryview((ctypes.c_char * region.size).from_address(origin)), 0
        while done < region.size:
            done += os.pwrite(file, data[done:], offset + done)


def _plain(array: HostArray, view: NDArray[Any]) -> Any:
    """`view`, or a tensor on it where NumPy lacks the dtype."""
    return view if str(view.dtype) == array.dtype or not is_tensor(array.given) else array.over(view).detach()


def _zones(region: _Region, shift: int = 0) -> tuple[slice, slice, slice]:
    start, end = region.offset + shift, region.offset + shift + region.size
    return slice(start - GUARD, start), slice(start, end), slice(end, end + GUARD)


def _total(regions: list[_Region]) -> int:
    end = regions[-1].offset + regions[-1].size + MOST_SHIFT + GUARD if regions else PAGE
    return -(-end // PAGE) * PAGE


def _is_device_memory(value: object) -> bool:
    """Of the kinds that `array_of` does not refuse by itself."""
    if opencl := sys.modules.get("pyopencl"):
        array = getattr(sys.modules.get("pyopencl.array"), "Array", ())
        if isinstance(value, (array, opencl.MemoryObjectHolder, getattr(opencl, "SVMPointer", ()))):
            return True
    return not hasattr(value, "__dlpack__") and hasattr(value, "__cuda_array_interface__")
