"""What the caller and the worker both do before a launch: lay arrays out on the device, and fill symbols.

Host arrays travel in pieces. Those that overlap an output travel as one piece, and so stay aliased.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tunewell.backends.gpu.protocol import POINTER, DeviceError, Function, Memory, Queue
from tunewell.core.records import overlapping

ALIGNMENT = 256


class Span(NamedTuple):
    address: int
    size: int
    is_written: bool


class Piece(NamedTuple):
    span: Span
    members: list[int]  # Their positions among the spans.

    def pointers(self, spans: Sequence[Span], queue: Queue, memory: Memory, start: int = 0) -> dict[int, Any]:
        """What a launch takes for each member, once the piece lies at `start` in `memory`."""
        pointers = {}
        for member in self.members:
            address, size, _ = spans[member]
            pointers[member] = queue.pointer(
                memory, start + (address - self.span.address if size else 0), size
            )
        return pointers


def pieces(spans: Sequence[Span]) -> Iterator[Piece]:
    for group in overlapping([(each.address, each.address + each.size) for each in spans]):
        if any(spans[position].is_written for position in group):
            low = spans[group[0]].address
            high = max(spans[position].address + spans[position].size for position in group)
            yield Piece(Span(low, high - low, True), group)
        else:
            yield from (Piece(spans[position], [position]) for position in group)


def symbol_filler(
    queue: Queue, function: Function, symbol: str, code: str, size: int = 0, is_on_device: bool = False
) -> Callable[[Any], None]:
    """It takes a number of this `code`, or for a `POINTER`, the address of an array of `size` bytes."""
    size = size if code == POINTER else struct.calcsize(code)
    memory, room = function.symbol(symbol)
    if size > room:
        raise DeviceError(
            f"The symbol {symbol} holds {room} bytes, and its argument has {size}. Pass less, or declare it "
            "larger."
        )

    def from_number(number: float | bytes) -> None:
        packed = ctypes.create_string_buffer(struct.pack(code, number), size)
        queue.upload(memory, 0, ctypes.addressof(packed), size)

    if code != POINTER:
        return from_number
    if is_on_device:
        return lambda address: queue.copy(memory, 0, address, 0, size)
    return lambda address: queue.upload(memory, 0, address, size)
