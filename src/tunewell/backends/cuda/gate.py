"""The warm path of a CUDA or HIP kernel: Python's side of launcher.c, which stands before the shared gate."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tunewell.backends.cuda.libraries import NUMPY, Library, common_library, getter
from tunewell.backends.gpu.arguments import GpuBinder
from tunewell.backends.gpu.arrays import DeviceArray, bytes_of
from tunewell.backends.gpu.memory import symbol_filler
from tunewell.backends.gpu.protocol import POINTER, Geometry
from tunewell.backends.gpu.variant import GpuGate
from tunewell.backends.native.program import load_launcher, number_reader
from tunewell.backends.native.prototype import MOST_ARGUMENTS
from tunewell.backends.protocol import MOST_ENTRIES, Gate, OnMiss, Watch
from tunewell.core.call import Call
from tunewell.core.options import SCOPE
from tunewell.core.pytorch import untraced
from tunewell.toolchain.binaries import Shelf
from tunewell.toolchain.compiler import find_compiler

_LAUNCHER = os.path.join(os.path.dirname(__file__), "launcher.c")
_PYTHON = ctypes.py_object

_UNFIT = object()


def native_gate(binder: GpuBinder, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate | None:
    """None where the launcher cannot be had."""
    launcher = load_launcher(_LAUNCHER, find_compiler(None), shelf)
    fits = len(binder.by_position) <= MOST_ARGUMENTS
    return StreamGate(launcher, binder, watch, miss) if launcher and fits else None


class StreamGate:
    def __init__(self, launcher: ctypes.CDLL, binder: GpuBinder, watch: Watch, miss: OnMiss) -> None:
        self._binder, self._slower = binder, GpuGate(binder, watch, miss)
        self._names, self._fillers = tuple(binder.by_position), set(binder.symbols.values())
        arguments = {each.name: each for each in binder.prototype.arguments}
        whole = (
            watch.exact
            | self._fillers
            | {name for name in watch.bucketed if name in arguments and arguments[name].is_array}
        )
        # A number whose type only the compiler knows is read as an integer is, which tells more apart.
        readers = tuple(
            number_reader(watch, name, not (kind := arguments[name].type) or bool(kind.limits))
            for name in self._names
        )
        # Which arguments are watched, and the table of the keys that were read so. They change together.
        flags = bytes(name in whole for name in self._names)
        self._state: list[tuple[bytes, dict[Hashable, Any]]] = [(flags, {})]
        self._kinds: dict[type, Any] = {}  # How to read each type of array. None for a type of number.
        gate = (self._state, self._kinds, self._names, SCOPE, self._slower.call, readers)
        function = ctypes.PYFUNCTYPE(_PYTHON, _PYTHON, ctypes.c_int)(("tunewell_gate_function", launcher))
        self.call, self._key = function(gate, 0), function(gate, 1)

    def remember(self, key: Any, variant: Any, call: Call) -> None:
        self._slower.remember(key, variant, call)
        library = common_library(each.given for each in call.arrays.values() if isinstance(each, DeviceArray))
        if (
            library is None
            or not variant.is_plain
            or not all(self._learn(name, call, library) for name in self._names)
        ):
            return
        prepared, state = variant.prepared(call), self._state[0]
        flags = bytes(
            old or name in prepared.watched for old, name in zip(state[0], self._names, strict=True)
        )
        if flags != state[0]:
            self._state[0] = state = flags, {}
        if len(table := state[1]) >= MOST_ENTRIES:
            table.clear()
        if own_key := self._key(state, *call.named.values()):
            table[own_key] = (
                filling_launch(self._binder, variant, library)
                if self._fillers
                else _entry(variant.driver, prepared.function, prepared.geometry, library)
            )

    def _learn(self, name: str, call: Call, library: Library) -> bool:
        """Teach the launcher to read this argument, if it can launch with it."""
        value, array = call.named[name], call.arrays.get(name)
        if isinstance(array, DeviceArray):
            self._kinds[type(value)] = _kind(value, library)
        elif type(value) is np.ndarray and name in self._names[self._binder.own :] and array:
            self._kinds[np.ndarray] = _kind(value, NUMPY)
        elif isinstance(value, int | float | np.number) and name not in self._fillers:
            self._kinds[type(value)] = None
        else:
            return False
        return True


def _entry(driver: Any, function: Any, geometry: Geometry, library: Library) -> tuple[Any, ...]:
    """In the order that launcher.c reads. The function comes last, only to be kept alive."""
    api, index = driver.api, driver.index
    grid, block, shared = geometry
    function.allow(shared)
    calls = [
        ctypes.cast(api.library[name], ctypes.c_void_p).value for name in (api.launch_name, api.context_name)
    ]
    launch = struct.pack("4Q7I", *calls, function.handle, function.context, *grid, *block, shared)
    path = () if isinstance(library.stream(index), int) else ("ptr",)
    return launch, function.layout.pack, library.stream, index, path, function


def _kind(array: object, library: Library) -> tuple[Any, ...]:
    def steps(path: str) -> tuple[Any, ...]:
        if path.endswith("()"):
            return (getattr(type(array), path[:-2]),)
        return tuple(map(sys.intern, path.split(".")))

    traits, layout = (tuple(map(steps, paths)) for paths in (library.traits, library.layout))
    return steps(library.address), traits, traits + layout


def filling_launch(binder: GpuBinder, variant: Any, library: Library) -> Callable[..., None]:
    """The launch for one key of a kernel with `symbols` to fill first. Each stream has its own symbols."""
    by_stream: dict[int, Callable[..., object]] = {}
    index = variant.driver.index

    @untraced
    def launch(*args: Any) -> None:
        stream = library.current_stream(index)
        if stream not in by_stream:
            variant.launch(*args)
            by_stream[stream] = _on_one_stream(binder, variant, binder.bind(args, {}), library)
        elif by_stream[stream](*args) is _UNFIT:
            variant.launch(*args)

    return launch


def _on_one_stream(binder: GpuBinder, variant: Any, call: Call, library: Library) -> Callable[..., object]:
    prepared, own, fills = variant.prepared(call), binder.own, []
    queue, function = prepared.queue, prepared.function
    for symbol, name in binder.symbols.items():
        array = call.arrays[name]
        size, is_on_device = bytes_of(array), isinstance(array, DeviceArray)
        address = getter((library if is_on_device else NUMPY).address)
        fill = symbol_filler(queue, function, symbol, POINTER, size, is_on_device)
        fills.append((binder.names.index(name), address, fill))
    direct = variant.driver.direct(function, prepared.geometry, [*call.named.values()], lambda *_: _UNFIT)

    def launch(*args: Any) -> object:
        with function.lock:
            for at, address, fill in fills:
                fill(address(args[at]))
            return direct(*args[:own])

    return launch if direct else variant.launch
