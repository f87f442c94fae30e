"""One config of a GPU kernel, and its launch in the caller: with every check, or on the warm path."""

from __future__ import annotations

import contextlib
import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tunewell.backends.gpu.arguments import GpuBinder
from tunewell.backends.gpu.arrays import DeviceArray, bytes_of, on_gpu, pointers_to
from tunewell.backends.gpu.geometry import Extents
from tunewell.backends.gpu.memory import symbol_filler
from tunewell.backends.gpu.protocol import (
    POINTER,
    QUEUE,
    Code,
    DeviceError,
    DeviceFault,
    Function,
    Geometry,
    Queue,
    require_room,
)
from tunewell.backends.native.arguments import Shapes, python_number
from tunewell.backends.native.program import NativeVariant
from tunewell.backends.protocol import OnMiss, Remote, Watch
from tunewell.backends.warm_keys import PythonGate
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, BuildError, Error, Starved
from tunewell.core.records import Config, digest
from tunewell.toolchain.binaries import Shelf

_REALS = "efd"

# Variants of a kernel that differ only in their launch load one binary.
_functions: weakref.WeakValueDictionary[Hashable, Function] = weakref.WeakValueDictionary()


class Prepared(NamedTuple):
    """All that one call's launch needs, besides its arguments."""

    queue: Queue
    function: Function
    geometry: Geometry
    watched: set[str]  # The arguments on whose values or shapes the geometry and `sizes` depend.


class GpuVariant(NativeVariant):
    """`call` is the one that it was asked for, but it runs other calls too."""

    def __init__(
        self,
        binder: GpuBinder,
        extents: Extents,
        config: Config,
        name: str,
        code: Code,
        codes: Sequence[str],
        shapes: Shapes,
        call: Call,
    ) -> None:
        self._digest = digest(code.image, code.entry, "".join(codes))
        super().__init__(binder.program, name, self._digest, shapes)
        self._binder, self._extents, self._config = binder, extents, config
        self._code, self._codes, self._slots = code, codes, binder.slots(codes)
        self.driver, self._geometry = on_gpu(call).driver, extents.geometry(config, call, set())
        self._unloaded_on: Queue | None = on_gpu(call).queue
        self.is_plain = all(len(each) == 1 for each in codes)  # Whether no argument travels as bytes.
        self._loaded: dict[Hashable, Function] = {}

    def launcher(self) -> Callable[..., Any]:
        if queue := self._unloaded_on:
            try:
                require_room(self._load(queue), self._geometry, self.driver.limits)
            except DeviceFault:
                raise
            except DeviceError as error:
                raise (Starved if isinstance(error, MemoryError) else BuildError)(str(error)) from None
            self._unloaded_on = None
        return self.launch

    def launch(self, *args: Any, **kwargs: Any) -> None:
        call = self._binder.bind(args, kwargs)
        queue, function, geometry, _ = self.prepared(call)
        values = self.values(call)
        own = {name: call.arrays[name] for name in values[: self._binder.own] if isinstance(name, str)}
        with contextlib.ExitStack() as afterwards:
            pointers = pointers_to(queue, own, call.outputs, afterwards)
            with function.lock:
                self._fill_symbols(queue, function, call, values)
                given = [pointers.get(each, each) for each in values[: self._binder.own]]
                queue.launch(function, geometry, given)
        if queue.is_private:
            queue.finish()

    def _takes(self, call: Call) -> bool:
        return on_gpu(call).driver is self.driver and not self._program.misfit(self._config, call, set())

    def prepared(self, call: Call) -> Prepared:
        read: set[str] = set()
        geometry, queue = self._extents.allowed(self._config, call, read, Error), on_gpu(call).queue
        self._binder.require_room(call, self.shapes)
        require_room(function := self._load(queue), geometry, on_gpu(call).driver.limits)
        # Any number packs as a `bool`, so the driver's quick launch would not notice a wrong one.
        flags = {name for name, code in zip(call.named, self._codes, strict=True) if code == "?"}
        watched = (
            read | self._binder.watched | {*self._program.sizes, *self.shapes} | flags
        ) & call.named.keys()
        return Prepared(queue, function, geometry, watched)

    def values(self, call: Call) -> list[Any]:
        """Each number or struct as its slot takes it, each array's name, and None for a null pointer."""
        values: list[Any] = []
        for (name, value), code in zip(call.named.items(), self._codes, strict=True):
            if code == POINTER:
                values.append(None if value is None else name)
                continue
            try:
                if len(code) > 1:
                    values.append(_as_bytes(value, code))
                    continue
                number: Any = python_number(value)
                values.append(float(number) if code in _REALS else int(number))
                struct.pack("=" + code, values[-1] if code in _REALS or values[-1] == value else None)
            except (struct.error, OverflowError, ValueError, TypeError):
                raise ArgumentError(
                    f"The argument {name} of {self._program.kernel} is {value!r}, which its type cannot "
                    "hold. Pass a value in its range."
                ) from None
        return values

    def direct(
        self, prepared: Prepared, args: Sequence[Any], slow: Callable[..., None]
    ) -> Callable[..., None] | None:
        """As `Driver.direct`, with structs and complex numbers turned into bytes on the way."""
        compound = [(at, code) for at, code in enumerate(self._codes) if len(code) > 1]

        def refuse(*values: Any) -> None:
            raise TypeError

        launch = self.driver.direct(prepared.function, prepared.geometry, args, refuse if compound else slow)
        if launch is None or not compound:
            return launch

        def packing(*args: Any, **kwargs: Any) -> None:
            values = list(args)
            with contextlib.suppress(OverflowError, TypeError):
                for at, code in compound:
                    values[at] = _as_bytes(args[at], code)
                return launch(*values, **kwargs)
            return slow(*args, *kwargs.values())

        return packing

    def remote(self, call: Call, shelf: Shelf) -> Remote:
        self._binder.require_room(call, self.shapes)
        arrays = {at: call.arrays[name] for at, name in enumerate(call.named) if name in call.arrays}
        details = {
            "driver": self.driver.address,
            "code": (self._code.image, self._code.entry, dict(self._code.symbols)),
            "geometry": tuple(self._extents.geometry(self._config, call, set())),
            "slots": self._slots,
            "codes": self._codes,
            "names": list(call.named),
            "own": self._binder.own,
            "symbols": {each: self._binder.names.index(name) for each, name in self._binder.symbols.items()},
            "sizes": {at: bytes_of(array) for at, array in arrays.items()},
            "on_device": [at for at, array in arrays.items() if isinstance(array, DeviceArray)],
        }
        return Remote("tunewell.backends.gpu.runner", details, self.values(call), lambda result: None)

    def _load(self, queue: Queue) -> Function:
        # Streams run side by side, so each needs its own copy of the symbols.
        place = self._binder, self._digest, queue.context, queue.handle if self._binder.symbols else None
        if place not in self._loaded:
            known = _functions.get(place)
            self._loaded[place] = known or _functions.setdefault(place, queue.load(self._code, self._slots))
        return self._loaded[place]

    def _fill_symbols(self, queue: Queue, function: Function, call: Call, values: Sequence[Any]) -> None:
        for symbol, name in self._binder.symbols.items():
            at, array = self._binder.names.index(name), call.arrays.get(name)
            size, value = (0, values[at]) if array is None else (bytes_of(array), array.address)
            is_on_device = isinstance(array, DeviceArray)
            symbol_filler(queue, function, symbol, self._codes[at], size, is_on_device)(value)


def _as_bytes(value: Any, code: str) -> bytes:
    """A struct, or a complex number of this size."""
    if isinstance(value, np.void):
        return value.tobytes()
    number = python_number(value)
    return struct.pack("=2f" if code == "8s" else "=2d", number.real, number.imag)


class GpuGate:
    """The warm path, from the arguments' key to the driver's own quick launch.

    A key decides the geometry, so keys widen whenever `grid` or `block` is seen to read another argument.
    """

    def __init__(self, binder: GpuBinder, watch: Watch, miss: OnMiss) -> None:
        self._binder, self._watched = binder, set(watch.exact)

        def missed(key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return miss(key and (key, len(args), *kwargs), args, kwargs)

        self._missed = missed
        self._inner = PythonGate(binder.by_position, watch, missed, binder.driver().reader)
        self.call = self._inner.call

    def remember(self, key: Any, variant: GpuVariant, call: Call) -> None:
        key, by_position, *keywords = key
        prepared, binder = variant.prepared(call), self._binder
        if not prepared.watched <= self._watched:
            self._watched |= prepared.watched
            self._inner.widen(prepared.watched)
            return
        named = call.named | ({QUEUE: on_gpu(call).given} if QUEUE in {*keywords} - {*call.named} else {})
        names = list(named)

        def slow(*values: Any) -> None:
            variant.launch(**dict(zip(names, values, strict=True)))

        def if_still_current(*args: Any, **kwargs: Any) -> Any:
            """The key of a call with host arrays does not tell which device is current."""
            if self._binder.driver() is variant.driver:
                return variant.launch(*args, **kwargs)
            return self._missed(key, args, kwargs)

        launch, on_device = None, [isinstance(each, DeviceArray) for each in call.arrays.values()]
        # The key would not hold the value of a number that comes as an array.
        scalars = [call.named[name] for name in call.named.keys() - call.arrays.keys()]
        is_plain = all(isinstance(each, Number | np.void | None) for each in scalars)
        if on_device and all(on_device) and is_plain and not binder.symbols:
            launch = variant.direct(prepared, [*named.values()], slow)
        if launch and (given := binder.by_position[:by_position]) != names[:by_position]:
            launch = _reordered(launch, given, names)
        elif launch and call.named.keys() & keywords:
            launch = _by_position(launch, names[by_position:])
        self._inner.remember_function(key, launch or if_still_current)


def _reordered(
    launch: Callable[..., None], given: Sequence[str], names: Sequence[str]
) -> Callable[..., None]:
    """Where an argument that `symbols` fills is not the kernel's last."""
    pick = itemgetter(*names)
    return lambda *args, **kwargs: launch(*pick(dict(zip(given, args, strict=True), **kwargs)))


def _by_position(launch: Callable[..., None], keywords: Sequence[str]) -> Callable[..., None]:
    pick = itemgetter(*keywords)
    if len(keywords) == 1:
        return lambda *args, **kwargs: launch(*args, pick(kwargs))
    return lambda *args, **kwargs: launch(*args, *pick(kwargs))
