"""One config of a GPU kernel, and its launch in the caller with every check."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tunewell.backends.gpu.arrays import DeviceArray, on_gpu
from tunewell.backends.gpu.functions import require_room, symbol_filler
from tunewell.backends.gpu.protocol import (
    POINTER,
    Code,
    DeviceError,
    DeviceLost,
    Function,
    Geometry,
    Queue,
)
from tunewell.backends.gpu.transfers import bytes_of, pointers_to
from tunewell.backends.protocol import Refused, Remote, Watch
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, BuildError, Error, Starved
from tunewell.core.records import Config, digest
from tunewell.core.state import ForkSafeLock
from tunewell.toolchain.binaries import Shelf

if TYPE_CHECKING:
    from tunewell.backends.gpu.program import GpuProgram

_REALS = "efd"


class Prepared(NamedTuple):
    """All that one call's launch needs, besides its arguments."""

    queue: Queue
    function: Function
    geometry: Geometry
    slots: str
    watched: set[str]  # The arguments on whose values or shapes the geometry and `sizes` depend.
    lock: ForkSafeLock  # To hold from filling the symbols until the launch is made.


class _Loaded:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.lock = ForkSafeLock()


class GpuVariant:
    """`call` and `geometry` are those that it was asked for. It runs others too."""

    def __init__(
        self,
        program: GpuProgram,
        config: Config,
        name: str,
        code: Code,
        codes: str,
        call: Call,
        geometry: Geometry,
        is_shipped: bool,
    ) -> None:
        self._program, self._binder, self._config = program, program.binder, config
        self._code, self._codes, self._slots = code, codes, program.binder.slots(codes)
        self.driver = on_gpu(call).driver
        self._unloaded_on: Queue | None = on_gpu(call).queue
        self._geometry = geometry
        self._loaded: dict[Hashable, _Loaded] = {}
        self._digest = digest(code.image, code.entry, codes)
        self.identity = digest(program.machine_code(code.image), code.entry, codes), geometry
        self.is_shipped = is_shipped
        self.binary = [name, self._digest[:16]]

    def launcher(self) -> Callable[..., Any]:
        if queue := self._unloaded_on:
            try:
                require_room(self._load(queue).function, self._geometry, self.driver.limits)
            except DeviceLost:
                raise
            except DeviceError as error:
                raise (Starved if isinstance(error, MemoryError) else BuildError)(str(error)) from None
            self._unloaded_on = None
        return self.launch

    def launch(self, *args: Any, **kwargs: Any) -> None:
        call = self._binder.bind(args, kwargs)
        queue, function, geometry, _, _, lock = self.prepared(call)
        values = self.values(call)
        own = {name: call.arrays[name] for name in values[: self._binder.own] if isinstance(name, str)}
        with contextlib.ExitStack() as afterwards:
            pointers = pointers_to(queue, own, call.outputs, afterwards)
            with lock:
                self._fill_symbols(queue, function, call, values)
                given = [pointers.get(each, each) for each in values[: self._binder.own]]
                queue.launch(function, geometry, given)
        if queue.is_private:
            queue.finish()

    def quick_launcher(self, shelf: Shelf, refused: Refused) -> Callable[..., Any]:
        def miss(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                call = self._binder.bind(args, kwargs)
            except ArgumentError:
                return refused(args, kwargs)
            if on_gpu(call).driver is not self.driver or self._program.misfit(self._config, call, set()):
                return refused(args, kwargs)
            if key is not None:
                gate.remember(key, self, call)
            return self.launch(*args, **kwargs)

        gate = self._program.gate(Watch(), miss, shelf)
        return gate.call

    def prepared(self, call: Call) -> Prepared:
        read: set[str] = set()
        geometry = self._program.geometry(self._config, call, read)
        if refusal := self._program.refusal(self._config, call, geometry):
            raise Error(refusal)
        queue = on_gpu(call).queue
        loaded = self._load(queue)
        require_room(loaded.function, geometry, on_gpu(call).driver.limits)
        # Any number packs as a `bool`, so the driver's quick launch would not notice a wrong one.
        flags = {name for name, code in zip(call.named, self._codes, strict=True) if code == "?"}
        watched = (read | self._binder.watched | self._binder.sized | flags) & call.named.keys()
        return Prepared(queue, loaded.function, geometry, self._slots, watched, loaded.lock)

    def values(self, call: Call) -> list[Any]:
        """Each number as its slot takes it, and each array's name."""
        values: list[Any] = []
        for (name, value), code in zip(call.named.items(), self._codes, strict=True):
            if code == POINTER:
                values.append(name)
                continue
            try:
                values.append(float(value) if code in _REALS else int(value))
                struct.pack("=" + code, values[-1] if code in _REALS or values[-1] == value else None)
            except (struct.error, OverflowError, ValueError):
                raise ArgumentError(
                    f"The argument {name} of {self._program.kernel} is {value!r}, which its type cannot "
                    "hold. Pass a value in its range."
                ) from None
        return values

    def remote(self, call: Call, shelf: Shelf) -> Remote:
        arrays = {at: call.arrays[name] for at, name in enumerate(call.named) if name in call.arrays}
        details = {
            "driver": self.driver.address,
            "code": (self._code.image, self._code.entry, dict(self._code.symbols)),
            "geometry": tuple(self._geometry),
            "slots": self._slots,
            "codes": self._codes,
            "names": list(call.named),
            "own": self._binder.own,
            "symbols": {each: self._binder.names.index(name) for each, name in self._binder.symbols.items()},
            "sizes": {at: bytes_of(array) for at, array in arrays.items()},
            "on_device": [at for at, array in arrays.items() if isinstance(array, DeviceArray)],
        }
        return Remote("tunewell.backends.gpu.runner", details, self.values(call), lambda result: None)

    def _load(self, queue: Queue) -> _Loaded:
        # Streams run side by side, so each needs its own copy of the symbols.
        place = queue.context, queue.handle if self._binder.symbols else None
        if (loaded := self._loaded.get(place)) is None:
            name, shared = (self._digest, place), self._program.loaded
            loaded = shared.get(name) or shared.setdefault(name, _Loaded(queue.load(self._code, self._slots)))
            self._loaded[place] = loaded
        return loaded

    def _fill_symbols(self, queue: Queue, function: Function, call: Call, values: Sequence[Any]) -> None:
        for symbol, name in self._binder.symbols.items():
            at, array = self._binder.names.index(name), call.arrays.get(name)
            size, value = (0, values[at]) if array is None else (bytes_of(array), array.address)
            symbol_filler(queue, function, symbol, self._codes[at], size, isinstance(array, DeviceArray))(
                value
            )
