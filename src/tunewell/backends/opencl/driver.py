"""One OpenCL device: its driver as a compiler, and the caller's arrays on it."""

from __future__ import annotations

import copy
import json
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tunewell.backends.gpu.protocol import LOCAL, Geometry, Limits, NoDevice
from tunewell.backends.opencl import builder
from tunewell.backends.opencl.devices import (
    ENVIRONMENT,
    Position,
    chosen_place,
    cl,
    devices,
    is_array,
    is_cpu,
    part,
    translated,
)
from tunewell.backends.opencl.queues import CommandQueue, direct_launch, finish_every_queue, key_part, root_of
from tunewell.core.arrays import Array, device_array_of
from tunewell.core.device import cpu_features, host_device
from tunewell.core.device_lock import compiling
from tunewell.core.errors import ArgumentError, BuildError, Error, Starved
from tunewell.core.records import canonical, digest
from tunewell.core.state import lazy, once
from tunewell.toolchain.commands import Outcome, failure
from tunewell.toolchain.compile_pool import ask
from tunewell.toolchain.gpu.protocol import BadFlags, DeviceCode, GpuCompiler, Unit

_POCL = "Portable Computing Language"
_POCL_SMALL_GRID = 65535
_MOST_BUILDERS = 8  # Each holds a whole driver, and on a GPU a context.
_INVALID_OPTIONS = -43
_UNABLE = (-2, -3, -4, -5, -6)  # The device or its compiler is not available, or there is no room.

_LEAST_CACHE = 64 << 20  # Drivers report the cache of one compute unit, not the last level.
_MOST_CONTEXTS = 16
_BUFFER_SHIFT = 48  # Buffers have no addresses, so each is given a range that no other memory has.


class DriverCompiler(GpuCompiler):
    found = True

    def __init__(self, device: Any, place: Position, arch: str) -> None:
        platform = device.platform
        self._place, self._arch = place, arch
        self._is_pocl_cpu = platform.name == _POCL and is_cpu(device)
        self.label = f"{'PoCL' if platform.name == _POCL else platform.name} {device.driver_version}"
        self.fingerprint = "\n".join([platform.name, platform.version, device.version, device.driver_version])
        settings = {name: text for name, text in os.environ.items() if name.startswith(ENVIRONMENT)}
        features = sorted(cpu_features()) if is_cpu(device) else []
        self._identity = digest(
            self.fingerprint, device.name, device.extensions, canonical(settings), *features
        )
        self._setting = json.dumps([self._place, settings])
        self.include_folders = [os.path.join(os.path.dirname(cl.__file__), "cl")]  # PyOpenCL's own headers
        self._launch = ""
        self._builders = threading.Semaphore(min(host_device().units, _MOST_BUILDERS))

    @property
    def identity(self) -> str:
        return digest(self._identity, self._launch) if self._launch else self._identity

    def for_launch(self, geometry: Geometry) -> DriverCompiler | None:
        """PoCL makes machine code for each local size, and for small grids and large.

        In the binary, it is made once and in parallel.
        """
        if not self._is_pocl_cpu:
            return None
        grid, block, _ = geometry
        is_small = all(
            blocks * threads < _POCL_SMALL_GRID for blocks, threads in zip(grid, block, strict=True)
        )
        special = copy.copy(self)
        special._launch = "-".join([*map(str, block), "goffs0", *["smallgrid"] * is_small])
        return special

    def require(self, arch: str) -> None:
        if arch != self._arch:
            raise Error(
                f"OpenCL builds only for a device that is there, which is {self._arch}, not {arch!r}. Leave "
                "`arch` out, and choose the device with $PYOPENCL_CTX."
            )

    def build(self, unit: Unit, seconds: float) -> DeviceCode:
        self.require(unit.arch)
        options = list(unit.flags)
        if "include" in unit.text:
            options = ["-I.", *options, *(f"-I{folder}" for folder in self.include_folders)]
        request = unit.text.encode(errors="surrogateescape"), unit.entry, options, unit.folder, self._launch
        with self._builders, compiling():
            code, log, image = ask(self.label, builder.__name__, self._setting, request, seconds)
        if code == _INVALID_OPTIONS:
            raise BadFlags(f"{self.label} does not take the flags {list(unit.flags)}. Correct `flags`. {log}")
        if code is None or code in _UNABLE:
            raise Starved(f"{self.label} cannot compile here: {log}")
        if code:
            raise failure(Outcome(1, "", log)) if log.strip() else BuildError(f"OpenCL's error was {code}.")
        return DeviceCode(image, unit.entry, {}, "", log)


def open_driver(place: Position | None = None) -> OpenCLDriver:
    driver = _opened(place or chosen_place(os.environ.get("PYOPENCL_CTX")))
    if driver.process != os.getpid():
        raise NoDevice(
            "OpenCL was used before this process was forked, so the device cannot be used after the fork. "
            "Start processes with 'spawn', or fork before the first call."
        )
    return driver


def on_device(host: Any) -> Any:
    """A copy as a PyOpenCL array, for tuning offline."""
    import pyopencl.array

    queue = open_driver().queue([]).queue
    with translated():
        return pyopencl.array.to_device(queue, host)


class OpenCLDriver:
    gpu: str | None = None  # OpenCL has no portable name for a card, so its timings take turns by the cores.
    reader = staticmethod(key_part)

    def __init__(self, place: Position) -> None:
        self.process, self.place, self.address = os.getpid(), place, (__name__, place)
        self.handle = device = devices()[place]
        self.device = part(device)
        x, y, z = device.max_work_item_sizes[:3]
        grid = 2 ** (device.address_bits - 1) - 1
        threads, along = device.max_work_group_size, 2**device.address_bits - 1
        self.limits = Limits(threads, (x, y, z), (grid, grid, grid), device.local_mem_size, along)
        self.cache_bytes = 0 if is_cpu(device) else max(device.global_mem_cache_size, _LEAST_CACHE)
        self._private: dict[Any, CommandQueue] = {}  # by context; None is the driver's own

    @lazy
    def compiler(self) -> DriverCompiler:
        return DriverCompiler(self.handle, self.place, self.device.arch)

    def is_capturing(self) -> bool:
        return False

    def array_of(self, value: Any, name: str) -> Array | None:
        if is_array(value):
            memory, offset = value.base_data, value.offset
            layout = str(value.dtype), value.dtype.itemsize, value.shape, value.strides
        elif isinstance(value, cl.MemoryObjectHolder):
            memory, offset = value, 0
            layout = "", 1, (value.size,), (1,)
        elif (other := device_array_of(value)) is not None:
            raise ArgumentError(
                f"{name} is on {other.place}, which OpenCL cannot reach. Pass a NumPy or PyOpenCL array."
            )
        else:
            return None
        if memory is None:  # It is empty.
            return Array(value, *layout, 0, "opencl")
        if not isinstance(memory, cl.MemoryObjectHolder) or memory.type != cl.mem_object_type.BUFFER:
            raise ArgumentError(f"{name} is an image or shared virtual memory. Pass an array on a buffer.")
        self._require_here(memory.context.devices, name)
        is_writable = not memory.flags & cl.mem_flags.READ_ONLY
        memory, offset = root_of(memory, offset)
        if offset % (alignment := self.handle.mem_base_addr_align // 8):
            raise ArgumentError(
                f"{name} starts {offset} bytes into its buffer, and OpenCL needs a multiple of {alignment}. "
                "Pass `.copy()` of it, or the whole array and an offset."
            )
        return Array(value, *layout, (memory.int_ptr << _BUFFER_SHIFT) + offset, "opencl", is_writable)

    def uploaded(self, like: Array, host: Any) -> Any:
        """A bare buffer has no dtype, so a callback could do nothing with one. It gets a NumPy array."""
        if not is_array(like.given):
            return host.copy()
        queue = like.given.queue or self.queue([like]).queue
        with translated():
            return sys.modules["pyopencl.array"].to_device(queue, host.copy("K"))

    def queue(self, arrays: Sequence[Array], given: Any = None) -> CommandQueue:
        if given is not None and not isinstance(given, cl.CommandQueue):
            raise ArgumentError(f"`queue` must be a pyopencl.CommandQueue, not {type(given).__name__}.")
        values = [each.given for each in arrays]
        own = [each.queue for each in values if getattr(each, "queue", None) is not None]
        queues = list(dict.fromkeys(own if given is None else [given, *own]))
        contexts = {each.context for each in (*values, *queues) if each.context is not None}
        if len(contexts) > 1:
            raise ArgumentError("The arrays belong to different OpenCL contexts. Make them all in one.")
        for queue in queues:
            self._require_here([queue.device], "The queue")
        if len(queues) == 1 and _is_in_order(queues[0]):
            return CommandQueue(queues[0], self.handle, is_private=False)
        # No one queue orders this work, so the launch comes after all of it, and is waited for.
        with translated(has_run=True):
            for queue in queues:
                queue.finish()
        context = next(iter(contexts), None)
        if contexts and not queues:
            finish_every_queue(context)
        return self._private_queue(context)

    def direct(
        self, function: Any, geometry: Geometry, args: Sequence[Any], slow: Callable[..., None]
    ) -> Callable[..., None] | None:
        arrays = [each for each in args if is_array(each)]
        queues = {each.queue for each in arrays} | {
            each for each in args if isinstance(each, cl.CommandQueue)
        }
        lacks_queue = len(args) > sum(code != LOCAL for code in function.slots) and args[-1] is None
        if any(each.offset for each in arrays) or None in queues or lacks_queue:
            return None
        if len(queues) == 1 and _is_in_order(queue := next(iter(queues))):
            return direct_launch(function, geometry, args, slow, queue, waits=False)
        if queues:
            return None
        context = next((each.context for each in args if isinstance(each, cl.MemoryObjectHolder)), None)
        return direct_launch(function, geometry, args, slow, self._private_queue(context).queue, waits=True)

    def _private_queue(self, context: Any) -> CommandQueue:
        if (queue := self._private.get(context)) is None:
            if len(self._private) >= _MOST_CONTEXTS:
                self._private = {None: self._private_queue(None)} if context else {}
            with translated():
                profiling = cl.command_queue_properties.PROFILING_ENABLE
                made = cl.CommandQueue(context or cl.Context([self.handle]), self.handle, profiling)
            queue = self._private.setdefault(context, CommandQueue(made, self.handle, is_private=True))
        return queue

    def _require_here(self, its_devices: Sequence[Any], name: str) -> None:
        if self.handle not in its_devices:
            places = [f"{place[0]}:{place[1]}" for place, each in devices().items() if each in its_devices]
            remedy = f"Set PYOPENCL_CTX={places[0]} to use that device, or" if places else "Instead,"
            raise ArgumentError(
                f"{name} is on {its_devices[0].name}, and the kernel runs on {self.handle.name}. {remedy} "
                "make the arrays on the kernel's."
            )


_opened = once(OpenCLDriver)


def _is_in_order(queue: Any) -> bool:
    return not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
