"""One description of every kind of array, and the way to find arrays inside other arguments.

The kinds are NumPy, PyTorch, CuPy, the buffer protocol and DLPack.
"""

from __future__ import annotations

import ctypes
import enum
import itertools
import math
import struct
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.core.errors import ArgumentError
from tunewell.core.pytorch import as_non_leaf, has_memory, require_memory
from tunewell.core.state import imported, once

if TYPE_CHECKING:
    from numpy.typing import NDArray

SCALARS = frozenset({int, float, bool, complex, str, type(None)})
HOST = "cpu"
# DLPack's kinds for CUDA and ROCm. For pinned and managed memory, its index is always 0.
_ON_ONE_GPU = (2, 10)

DEEPEST = 32

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_CONSTANTS = (enum.Enum, np.generic, np.dtype, range, slice)
_VISIBLE_DEPTH, _MOST_VISIBLE_ITEMS, _LONGEST_SHAPE = 3, 256, 8


class Array:
    """Where an array lies, in any memory. `place` is like `cpu` or `cuda:0`. `strides` are in bytes."""

    def __init__(
        self,
        given: Any,
        dtype: str,
        itemsize: int,
        shape: Sequence[int],
        strides: Sequence[int],
        address: int,
        place: str,
        is_writable: bool = True,
    ) -> None:
        self.given, self.dtype, self.itemsize = given, dtype, itemsize
        self.shape, self.strides = tuple(shape), tuple(strides)
        self.address, self.place, self.is_writable = address, place, is_writable

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def order(self) -> str:
        return order_of(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        return not self.size or packed_step(self.shape, self.strides) in (self.itemsize, None)

    @property
    def extent(self) -> tuple[int, int]:
        """The address of its lowest byte, and the one after its highest."""
        if not self.size:
            return self.address, self.address
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
        return self.address + below, self.address + above + self.itemsize


class HostArray(Array):
    """`view` is the same memory. A dtype that NumPy lacks shows in it as integers of its size."""

    def __init__(self, given: Any, view: NDArray[Any], dtype: str) -> None:
        address, is_read_only = view.__array_interface__["data"]
        super().__init__(
            given, dtype, view.itemsize, view.shape, view.strides, address, HOST, not is_read_only
        )
        self.view = view

    def over(self, view: NDArray[Any]) -> Any:
        """An array of the caller's own kind, on other memory."""
        if is_tensor(self.given):
            torch = sys.modules["torch"]
            if not view.size:
                return self.given.detach().clone()
            return like_tensor(self.given, torch.from_numpy(view).view(self.given.dtype))
        if (masked := imported("numpy.ma")) and isinstance(self.given, masked.MaskedArray):
            return masked.MaskedArray(view, self.given.mask.copy(), fill_value=self.given.fill_value)
        if isinstance(self.given, np.ndarray) and not isinstance(self.given, np.memmap):
            twin = view.view(type(self.given))
            getattr(twin, "__dict__", {}).update(getattr(self.given, "__dict__", {}))
            return twin
        return view

    def numbers(self) -> NDArray[Any]:
        """Its values, in a dtype that NumPy can compute with."""
        if is_tensor(self.given) and self.view.dtype.name != self.dtype:
            return np.asarray(self.given.detach().float())
        return self.view.astype(np.float32) if self.is_float and self.view.dtype.kind == "V" else self.view


def order_of(shape: Sequence[int], strides: Sequence[int]) -> str:
    """`C`, `F`, or the axes from the longest stride to the shortest, such as `0-2-3-1`."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    ranked = sorted(axes, key=lambda axis: -abs(strides[axis]))
    if ranked == axes or 0 in shape:
        return "C"
    return "F" if ranked == axes[::-1] else "-".join(map(str, ranked))


def full_order_of(shape: Sequence[int], strides: Sequence[int]) -> str:
    """As `order_of`, but an axis of 1 has the place that its stride gives it, as a larger batch would."""
    if 0 in shape or math.prod(shape) == 1 or any(not stride for stride in strides):
        return order_of(shape, strides)
    axes = list(range(len(shape)))
    # An axis of 1 has the stride of the one outside it.
    ranked = sorted(axes, key=lambda axis: (-abs(strides[axis]), shape[axis] == 1))
    return "C" if ranked == axes else "F" if ranked == axes[::-1] else "-".join(map(str, ranked))


def packed_step(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The distance between elements if it is the same throughout, else 0. None for a single element."""
    axes = sorted((stride, length) for length, stride in zip(shape, strides, strict=True) if length > 1)
    is_even = all(outer[0] == inner[0] * inner[1] for inner, outer in itertools.pairwise(axes))
    return None if not axes else axes[0][0] if is_even else 0


def alignment_of(address: int, widest: int) -> int:
    """The largest power of two up to `widest` that divides the address."""
    return math.gcd(address, widest)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def like_tensor(given: Any, twin: Any) -> Any:
    """`twin` as a stand-in for `given`: a parameter if that is one, and with a copy of its gradient."""
    if isinstance(given, (parameter := sys.modules["torch"].nn.Parameter)):
        twin = parameter(twin, requires_grad=False)
    if given.requires_grad and given.is_leaf:
        twin.requires_grad_().grad = None if given.grad is None else given.grad.clone()
    elif given.requires_grad and sys.modules["torch"].is_grad_enabled():
        twin = as_non_leaf(twin)
    return twin


def base_tensor(value: Any) -> Any:
    """The tensor behind one of Triton's descriptors or reinterpreted tensors, or else the value itself."""
    is_wrapper = type(value).__module__.startswith("triton.") and is_tensor(getattr(value, "base", None))
    return value.base if is_wrapper else value


def tensor_array(tensor: Any) -> Array:
    dtype, itemsize = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
    strides = [stride * itemsize for stride in tensor.stride()]
    address = tensor.data_ptr() if has_memory(tensor) else 0
    return Array(tensor, dtype, itemsize, tensor.shape, strides, address, str(tensor.device))


def device_array_of(value: Any) -> Array | None:
    """None unless it is an array in a GPU's memory. Its place is a bare `cuda` if it does not say which."""
    if is_tensor(value):
        return None if value.is_cpu or value.layout != sys.modules["torch"].strided else tensor_array(value)
    if type(value) in SCALARS or not hasattr(type(value), "__cuda_array_interface__"):
        return None
    described = value.__cuda_array_interface__
    kind, shape = np.dtype(described["typestr"]), described["shape"]
    strides = described.get("strides") or [
        kind.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))
    ]
    memory, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, None)
    place = f"cuda:{index}" if memory in _ON_ONE_GPU else "cuda"
    address, is_read_only = described["data"]
    return Array(value, str(kind), kind.itemsize, shape, strides, address, place, not is_read_only)


def array_of(value: Any, name: str) -> HostArray | None:
    """`value` as an array in host memory, or None if it is not one. Nothing is copied."""
    if type(value) in SCALARS or isinstance(value, np.generic | type):
        return None
    if isinstance(value, np.ndarray):
        view = np.asarray(value)
    elif is_tensor(value):
        require_memory(value, name)
        modes = sys.modules["torch"]._C
        with modes._DisableTorchDispatch(), modes._DisableFuncTorch():  # They could make its view a fake.
            return _tensor(value, name)
    elif hasattr(value, "__dlpack__"):
        try:
            view = np.from_dlpack(value)
        except (RuntimeError, BufferError, TypeError, ValueError) as error:
            raise ArgumentError(
                f"{name} cannot be read as a host array ({error}). Copy it to the CPU."
            ) from None
    else:
        try:
            view = np.asarray(memoryview(value))
        except (TypeError, ValueError):
            return None
    return HostArray(value, view, _dtype_name(view.dtype))


_dtype_names: dict[np.dtype[Any], str] = {}


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return _dtype_names.get(dtype) or _dtype_names.setdefault(dtype, str(dtype))  # `str` takes microseconds.


def _tensor(tensor: Any, name: str) -> HostArray:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided:
        raise ArgumentError(
            f"{name} is a {tensor.layout} tensor on {tensor.device}, and only dense CPU tensors can be used. "
            "Pass `.cpu()` or `.to_dense()` of it."
        )
    values = tensor.detach().resolve_conj().resolve_neg()
    try:
        view = np.from_dlpack(values)  # `.numpy()` would stop the tensor from ever being resized.
    except (RuntimeError, BufferError, TypeError):
        view = None
    if view is None or not view.flags.writeable:
        if view is None:
            values = values.view(getattr(torch, f"int{8 * values.element_size()}"))
        view = np.asarray(_Memory(values, np.from_dlpack(values)))
    return HostArray(tensor, view, str(tensor.dtype).removeprefix("torch."))


class _Memory:
    """A tensor's memory, writable. NumPy before 2.2 makes all that comes through DLPack read-only."""

    def __init__(self, tensor: Any, view: NDArray[Any]) -> None:
        self._owner = view
        self.__array_interface__ = {**view.__array_interface__, "data": (tensor.data_ptr() or 16, False)}


def items_of(value: Any) -> Mapping[Any, Any] | None:
    """What a list, tuple, dict, dataclass or namespace holds, by index, key or field. Otherwise None."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_record = isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__")
    if is_record or base_tensor(value) is not value:
        return fields_of(value)
    return None


def fields_of(value: object) -> dict[str, Any]:
    """An object's attributes, those in slots too."""
    slots = [
        name
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
        and not name.startswith("__")
        and hasattr(value, name)
    ]
    return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})


def is_stateless(value: object) -> bool:
    """Whether it is code, a constant or a marker, which a kernel cannot change and may know by identity."""
    kind = type(value)
    if kind in SCALARS or kind is object or isinstance(value, _CODE + _CONSTANTS):
        return True
    package = str(kind.__module__).partition(".")[0]
    return package in ("logging", "tunewell") or (package == "triton" and base_tensor(value) is value)


def visible_in(value: Any, depth: int = _VISIBLE_DEPTH) -> Iterator[Any]:
    """The sizes that a function finds inside an argument: its arrays, its lengths and the ints of a shape.

    A warm call reads these, so a very long list counts by its ends, and an object by its own arrays.
    """
    if isinstance(value, np.ndarray) or is_tensor(value):
        yield value
    elif isinstance(value, list | tuple | dict):
        yield len(value)
        items = list(value.values()) if isinstance(value, dict) else value
        is_shape = isinstance(value, tuple) and len(value) <= _LONGEST_SHAPE
        if len(items) > _LONGEST_SHAPE and (len(items) > _MOST_VISIBLE_ITEMS or _ends_are_scalars(items)):
            items = [items[0], items[-1]]
        for item in items:
            if type(item) not in SCALARS:
                yield from visible_in(item, depth - 1) if depth else ()
            elif is_shape and type(item) is int:
                yield item
    elif (torch := imported("torch")) and isinstance(value, torch.nn.Module):
        yield from itertools.islice(value.parameters(), 1)
    elif not is_stateless(value):
        fields = getattr(value, "__dict__", None) or items_of(value) or {}
        yield from (each for each in fields.values() if isinstance(each, np.ndarray) or is_tensor(each))


def arrays_in(value: Any) -> list[Any]:
    """The NumPy arrays and tensors among what is `visible_in` an argument."""
    return [] if type(value) in SCALARS else [each for each in visible_in(value) if type(each) is not int]


def _ends_are_scalars(items: list[Any] | tuple[Any, ...]) -> bool:
    return type(items[0]) in SCALARS and type(items[-1]) in SCALARS


@once
def layouts_are_known() -> bool:
    """Whether objects and arrays lie in memory as the launchers take them to."""
    if sys.implementation.name != "cpython" or struct.calcsize("P") != 8 or object.__basicsize__ != 16:
        return False
    array = np.zeros((2, 3), np.float32)
    _, kind, data, rank, _, _, _, dtype, flags = struct.unpack("nPPiPPPPi", ctypes.string_at(id(array), 68))
    found = kind, data, rank, dtype, flags & 0x503
    expected = id(np.ndarray), array.__array_interface__["data"][0], 2, id(array.dtype), 0x501
    return found == expected and ctypes.string_at(dtype + 24, 3) == b"ff="
