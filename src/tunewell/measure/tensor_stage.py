"""The copies that trials run on where the arguments are PyTorch tensors, in whatever memory those are.

Only memory that a kernel writes is copied. A kernel may reach past a view that it is given, so the copy is
of the view's whole storage, between guard zones. Where that is far too large, or the kernel writes through
addresses that it loads, trials run on the caller's own tensors, which are put back afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tunewell.core.arrays import base_tensor, like_tensor
from tunewell.core.call import Call
from tunewell.measure.sandbox import GUARD, NO_SHIFTS, PAGE, Arguments, Copier, Held, Shifts

_WIDEST_ELEMENT = 16
_SMALL_STORAGE, _TIMES_THE_VIEWS = 256 << 20, 4
_GUARD_BYTE = 0x3D  # An ordinary number in every dtype, so that adding to it or scaling it shows.


class _Region:
    """The written part of one storage: `work` is what trials change, and `start` the caller's data."""

    def __init__(self, name: str, written: list[torch.Tensor], may_move: bool) -> None:
        self.name, self._written = name, written
        first = written[0]
        whole = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
        low, high = _span_of(written)
        self.guards: list[torch.Tensor] = []
        self.is_dirty = False
        self._spills: bool | None = None
        if may_move and _is_worth_copying(written):
            is_pinned = first.is_cpu and torch.cuda.is_initialized() and first.is_pinned()  # type: ignore[no-untyped-call]
            room = torch.empty(
                len(whole) + 2 * GUARD + PAGE, dtype=torch.uint8, device=first.device, pin_memory=is_pinned
            )
            shift = GUARD + (whole.data_ptr() - room.data_ptr() - GUARD) % PAGE
            self.start, self.work = whole, room[shift : shift + len(whole)]
            self.guards = [room[:shift], room[shift + len(whole) :]]
        else:
            self.work = whole[low:high]
            self.start = self.work.clone()
        self._views = slice(low, high) if self.guards else slice(None)
        self._origin = 0 if self.guards else low
        self._is_covered = any(each.numel() * each.element_size() == len(self.work) for each in written)

    def holds(self, tensor: torch.Tensor) -> bool:
        """An input in the same storage may lie outside the part that is saved."""
        low, high = _span(tensor)
        return self._origin <= low and high <= self._origin + len(self.work)

    def over(self, memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as it lies in `memory`, which is `work`, `start` or a copy of that."""
        if memory is self.work and not self.guards:
            return tensor.data  # With `detach()`, autograd would count trials' writes as the caller's.
        offset = tensor.storage_offset() + (memory.storage_offset() - self._origin) // tensor.element_size()
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        twin = twin.set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())
        return twin.conj() if tensor.is_conj() else twin

    def reset(self, start: torch.Tensor) -> None:
        self.work.copy_(start)
        for guard in self.guards:
            guard.fill_(_GUARD_BYTE)

    def restore(self) -> None:
        """Only what a candidate that passed may have changed."""
        part = slice(None) if self._spills else self._views
        self.work[part].copy_(self.start[part])

    def is_overrun(self, start: torch.Tensor) -> bool:
        """The first candidate shows whether this kernel means to write beside its views."""
        if any(bool((guard != _GUARD_BYTE).any()) for guard in self.guards):
            return True
        if self._is_covered or self._spills:
            return False
        changed = self.work != start
        for each in self._written:
            size = each.element_size()
            strides = [*(stride * size for stride in each.stride()), 1]
            changed.as_strided(
                [*each.shape, size], strides, each.storage_offset() * size - self._origin
            ).fill_(False)
        has_spilt = bool(changed.any())
        if self._spills is None:
            self._spills = has_spilt
        return has_spilt and not self._spills


class _Contents(NamedTuple):
    starts: dict[object, torch.Tensor]  # For written regions that differ from the caller's, by storage.
    inputs: dict[object, _Region]


class TensorStage:
    """A `Sandbox`."""

    def __init__(self, call: Call) -> None:
        self._copier = Copier(call, lambda value, name: isinstance(value, torch.Tensor))
        self._needs_rebuilding = self._copier.has_state
        self._contents: _Contents | None = None
        self._tensors: dict[object, list[torch.Tensor]] = {}  # by storage
        self._names: dict[object, list[str]] = {}  # of the outputs in each storage
        written: dict[object, list[torch.Tensor]] = {}
        outputs = set(self._copier.changeable)
        for name, tensor in self._copier.arrays:
            self._tensors.setdefault(_storage(tensor), []).append(tensor)
            if name in call.outputs:
                outputs.add(name)
                self._needs_rebuilding |= tensor.requires_grad
                if tensor.numel():
                    written.setdefault(_storage(tensor), []).append(tensor)
                    self._names.setdefault(_storage(tensor), []).append(name)
        self.outputs = [name for name in call.named if name in outputs]
        may_move = not (call.launching and call.launching.is_indirect)
        self._regions = {key: _Region(self._names[key][0], each, may_move) for key, each in written.items()}
        self.arrays = [
            Held(id(tensor), name, self._as_started(tensor, None)) for name, tensor in self._copier.arrays
        ]

    def close(self) -> None:
        regions, self._regions, self._contents, self.arrays = self._regions, {}, None, []
        for region in regions.values():
            if not region.guards:
                region.work.copy_(region.start)

    def arguments(self, copied_up_to: float = -1) -> Arguments:
        """`named` has descriptors' own tensors."""

        def stand_in(tensor: torch.Tensor) -> Any:
            if region := tensor.numel() and self._regions.get(_storage(tensor)):
                return like_tensor(tensor, region.over(region.work, tensor))
            twin = self._as_started(tensor, self._contents)
            is_copied = tensor.numel() * tensor.element_size() <= copied_up_to
            return like_tensor(tensor, twin.clone() if is_copied else twin)

        return _with_bases(self._copier.copy(stand_in))

    def before(self, contents: _Contents | None = None) -> dict[str, Any]:
        return _with_bases(self._copier.copy(lambda tensor: self._as_started(tensor, contents))).named

    def altered(self, fills: Mapping[int, Callable[[Any], None]]) -> _Contents:
        contents = _Contents({}, {})
        for tensor in {id(each): each for _, each in self._copier.arrays if id(each) in fills}.values():
            key = _storage(tensor)
            if region := self._regions.get(key):
                if not region.holds(tensor):
                    continue
                if key not in contents.starts:
                    contents.starts[key] = region.start.clone()
            elif key not in contents.inputs:
                if not _is_worth_copying(self._tensors[key]):
                    continue
                contents.inputs[key] = region = _Region("", self._tensors[key], may_move=True)
                region.reset(region.start)
            fills[id(tensor)](self._as_started(tensor, contents))
        return contents

    def reset(self, contents: _Contents | None = None, shifts: Shifts = NO_SHIFTS) -> None:
        self._contents = contents
        for key, region in self._regions.items():
            region.reset(self._start_of(key, contents))

    def overrun(self) -> str | None:
        spoilt = (
            each
            for key, each in self._regions.items()
            if each.is_overrun(self._start_of(key, self._contents))
        )
        return next((region.name for region in spoilt), None)

    def note_writes(self) -> None:
        for region in self._regions.values():
            region.is_dirty = region.is_dirty or not torch.equal(region.work, region.start)

    def dirty_spans(self) -> list[tuple[int, int]]:
        return [(0, len(region.work)) for region in self._regions.values() if region.is_dirty]

    def fresh_arguments(self, only: Collection[str] | None = None) -> Iterator[Arguments]:
        """For one timed call after another. What has changed is restored for each, or `only` of that."""
        restored = [
            region
            for key, region in self._regions.items()
            if region.is_dirty and (only is None or any(name in only for name in self._names[key]))
        ]
        arguments = self.arguments()
        while True:
            for region in restored:
                region.restore()
            yield self.arguments() if self._needs_rebuilding else arguments

    def _start_of(self, key: object, contents: _Contents | None) -> torch.Tensor:
        start = self._regions[key].start
        return contents.starts.get(key, start) if contents else start

    def _as_started(self, tensor: torch.Tensor, contents: _Contents | None) -> torch.Tensor:
        key = _storage(tensor) if tensor.numel() else None
        if (region := self._regions.get(key)) and region.holds(tensor):
            return region.over(self._start_of(key, contents), tensor)
        if region := contents and contents.inputs.get(key):
            return region.over(region.work, tensor)
        return tensor.detach()


def _with_bases(arguments: Arguments) -> Arguments:
    return arguments._replace(named={name: base_tensor(each) for name, each in arguments.named.items()})


def _is_worth_copying(tensors: list[torch.Tensor]) -> bool:
    """Whether their whole storage is small, or not much larger than they are."""
    low, high = _span_of(tensors)
    return tensors[0].untyped_storage().nbytes() <= max(_SMALL_STORAGE, _TIMES_THE_VIEWS * (high - low))


def _span_of(tensors: list[torch.Tensor]) -> tuple[int, int]:
    """The bytes of their storage that they lie in, from a boundary that suits any dtype."""
    spans = list(map(_span, tensors))
    low = min(each[0] for each in spans)
    return low - low % _WIDEST_ELEMENT, max(each[1] for each in spans)


def _storage(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Its bytes within its storage."""
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = int(tensor.storage_offset())
    return offset * tensor.element_size(), (offset + reach + 1) * tensor.element_size()
