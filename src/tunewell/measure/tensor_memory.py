"""A sandbox's memory in PyTorch's storages, on whichever device the tensors are.

Only memory that a kernel writes is copied. A kernel may reach past a view that it is given, so the copy is
of the view's whole storage, between guard zones. Where that is far too large, or the kernel writes through
addresses that it loads, trials run on the caller's own tensors, which are put back afterwards.
"""

from __future__ import annotations

from typing import Any

import torch

from tunewell.core.arrays import like_tensor
from tunewell.measure.sandbox import GUARD, PAGE, Region

_WIDEST_ELEMENT = 16
_SMALL_STORAGE, _TIMES_THE_VIEWS = 256 << 20, 4
_GUARD_BYTE = 0x3D  # An ordinary number in every dtype, so that adding to it or scaling it shows.


class TensorMemory:
    """A `Memory`. Unless it `may_move` the outputs, trials write to the caller's own tensors."""

    def __init__(self, may_move: bool) -> None:
        self._may_move, self.has_state = may_move, False
        self._regions: list[_Region] = []

    def takes(self, value: Any, name: str) -> bool:
        return isinstance(value, torch.Tensor)

    def is_writable(self, array: Any) -> bool:
        return True

    def lay_out(self, arrays: list[Any], outputs: list[tuple[str, Any]]) -> dict[int, Region]:
        self.has_state = any(each.requires_grad for _, each in outputs)
        by_storage: dict[object, list[torch.Tensor]] = {}
        for tensor in arrays:
            by_storage.setdefault(_storage(tensor), []).append(tensor)
        region_of: dict[int, Region] = {}
        for storage, tensors in by_storage.items():
            written = [(name, each) for name, each in outputs if each.numel() and _storage(each) == storage]
            names, covered = [name for name, _ in written], [each for _, each in written] or tensors
            self._regions.append(_Region(names, covered, self._may_move))
            region_of |= dict.fromkeys(map(id, tensors), self._regions[-1])
        return region_of

    def wait(self) -> None:
        """The call's accelerator is waited for instead."""

    def close(self) -> None:
        while self._regions:
            self._regions.pop().close()


class _Region:
    """One storage. `tensors` are those in it that are written, or all of them if it is only read."""

    def __init__(self, outputs: list[str], tensors: list[torch.Tensor], may_move: bool) -> None:
        self.outputs, self._tensors, self.size, self.is_dirty = outputs, tensors, 0, False
        self._is_in_place = bool(outputs) and not (may_move and _is_worth_copying(tensors))
        self._start: torch.Tensor | None = None
        self._origin = 0  # Where `_work` and its copies begin in the caller's storage.
        self._guards: list[torch.Tensor] = []
        self._spills: bool | None = None  # Whether the kernel means to write beside its views.
        if not outputs:
            return
        whole, (low, high) = _whole_storage(tensors[0]), _span_of(tensors)
        if self._is_in_place:
            self._work, self._origin = whole[low:high], low
            self._saved = self._work.clone()
        else:
            self._saved, (self._work, self._guards) = whole, _guarded_room(whole)
        self._views = slice(low - self._origin, high - self._origin)
        self.size = len(self._work)

    def can_alter(self, tensor: torch.Tensor) -> bool:
        return self._holds(tensor) if self.outputs else _is_worth_copying(self._tensors)

    def copy(self) -> torch.Tensor:
        if self.outputs:
            return self._saved.clone()
        whole = _whole_storage(self._tensors[0])
        return _guarded_room(whole)[0].copy_(whole)

    def plain(self, tensor: torch.Tensor, start: torch.Tensor | None) -> torch.Tensor:
        if self.outputs:
            return self._over(self._or_saved(start), tensor) if self._holds(tensor) else tensor.detach()
        return tensor.detach() if start is None else self._over(start, tensor)

    before = plain

    def reset(self, start: torch.Tensor | None, shift: int) -> None:
        self._start = start
        if self.outputs:
            self._work.copy_(self._or_saved(start))
        for guard in self._guards:
            guard.fill_(_GUARD_BYTE)

    def stand_in(self, tensor: torch.Tensor, copied_up_to: float) -> Any:
        if self.outputs:
            # With `detach()` in place of `data`, autograd would count trials' writes as the caller's.
            return like_tensor(tensor, tensor.data if self._is_in_place else self._over(self._work, tensor))
        twin = self.plain(tensor, self._start)
        return like_tensor(tensor, twin.clone() if _bytes(tensor) <= copied_up_to else twin)

    def is_overrun(self) -> bool:
        """The first candidate shows whether this kernel means to write beside its views."""
        if any(bool((guard != _GUARD_BYTE).any()) for guard in self._guards):
            return True
        if self._spills or any(_bytes(each) == self.size for each in self._tensors):
            return False
        changed = self._work != self._or_saved(self._start)
        for each in self._tensors:
            size = each.element_size()
            strides = [*(stride * size for stride in each.stride()), 1]
            offset = each.storage_offset() * size - self._origin
            changed.as_strided([*each.shape, size], strides, offset).fill_(False)
        has_spilt = bool(changed.any())
        if self._spills is None:
            self._spills = has_spilt
        return has_spilt and not self._spills

    def has_changed(self) -> bool:
        return not torch.equal(self._work, self._saved)

    def restore(self) -> None:
        """Only what a candidate that passed may have changed."""
        part = slice(None) if self._spills else self._views
        self._work[part].copy_(self._saved[part])

    def close(self) -> None:
        if self._is_in_place:
            self.reset(None, 0)
        vars(self).clear()  # Contents may outlive the sandbox, and must not keep its memory.

    def _or_saved(self, start: torch.Tensor | None) -> torch.Tensor:
        return self._saved if start is None else start

    def _holds(self, tensor: torch.Tensor) -> bool:
        """An input in the same storage may lie outside the part that is saved."""
        low, high = _span(tensor)
        return self._origin <= low and high <= self._origin + self.size

    def _over(self, copy: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as it lies in a copy of the region."""
        offset = tensor.storage_offset() + (copy.storage_offset() - self._origin) // tensor.element_size()
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        twin = twin.set_(copy.untyped_storage(), offset, tensor.shape, tensor.stride())
        return twin.conj() if tensor.is_conj() else twin


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _guarded_room(whole: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Room for a copy of these bytes, aligned as they are within a page, and the guard zones around it."""
    is_pinned = whole.is_cpu and torch.cuda.is_initialized() and whole.is_pinned()  # type: ignore[no-untyped-call]
    size = len(whole)
    room = torch.empty(size + 2 * GUARD + PAGE, dtype=torch.uint8, device=whole.device, pin_memory=is_pinned)
    low = GUARD + (whole.data_ptr() - room.data_ptr() - GUARD) % PAGE
    guards = [room[:low].fill_(_GUARD_BYTE), room[low + size :].fill_(_GUARD_BYTE)]
    return room[low : low + size], guards


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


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
    """A tensor with no elements shares memory with none."""
    return (tensor.device, tensor.untyped_storage().data_ptr()) if tensor.numel() else id(tensor)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Its bytes within its storage."""
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = int(tensor.storage_offset())
    return offset * tensor.element_size(), (offset + reach + 1) * tensor.element_size()
