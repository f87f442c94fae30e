"""The warm launch of a kernel that has `symbols` to fill first."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tunewell.backends.cuda.libraries import NUMPY, Library, getter
from tunewell.backends.gpu.arrays import DeviceArray
from tunewell.backends.gpu.functions import symbol_filler
from tunewell.backends.gpu.protocol import POINTER
from tunewell.core.call import Call
from tunewell.core.pytorch import untraced

if TYPE_CHECKING:
    from tunewell.backends.gpu.arguments import GpuBinder

_UNFIT = object()


def filling_launch(binder: GpuBinder, variant: Any, library: Library) -> Callable[..., None]:
    """For the calls of one key. Each stream has its own symbols, and so its own launch."""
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
        size, is_on_device = array.size * array.itemsize, isinstance(array, DeviceArray)
        address = getter((library if is_on_device else NUMPY).address)
        fill = symbol_filler(queue, function, symbol, POINTER, size, is_on_device)
        fills.append((binder.names.index(name), address, fill))
    direct = variant.driver.direct(function, prepared.geometry, [*call.named.values()], lambda *_: _UNFIT)

    def launch(*args: Any) -> object:
        with prepared.lock:
            for at, address, fill in fills:
                fill(address(args[at]))
            return direct(*args[:own])

    return launch if direct else variant.launch
