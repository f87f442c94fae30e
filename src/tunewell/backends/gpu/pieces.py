"""Host arrays reach a device in pieces: those that overlap an output travel as one, and stay aliased."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tunewell.backends.gpu.protocol import Memory, Queue
from tunewell.core.arrays import overlapping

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
