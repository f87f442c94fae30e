"""The numbers in a result, whether NumPy holds them or a GPU does. Those on a GPU are compared there."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.core.arrays import array_of, is_tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

Values = Any  # A NumPy array in a dtype that NumPy can compute with, or a tensor on a GPU.

# Elements at a time, so that comparing needs no large temporary.
_PIECE_ON_HOST, _PIECE_ON_DEVICE = 1 << 16, 1 << 24
_SAMPLED = 1024
_FOUR_BIT_FLOATS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def values_of(value: Any) -> Values | None:
    """None unless it is a number, an array of numbers, or a list of them."""
    if is_tensor(value) and is_packed(dtype_of(value)):
        import torch

        packed = value.detach().view(torch.uint8).cpu().numpy()
        return _FOUR_BIT_FLOATS[np.stack([packed & 15, packed >> 4], -1)]
    if is_on_device(value):
        return value.detach()
    if array := array_of(value := _fetched(value), "a result"):
        # What is masked does not count.
        values = value.filled(0) if hasattr(value, "filled") else array.numbers()
    elif hasattr(value, "toarray") and not isinstance(value, type):  # a sparse matrix
        values = np.asarray(value.toarray())
    elif isinstance(value, numbers.Number | np.generic) or (
        isinstance(value, list | tuple) and value and all(isinstance(item, numbers.Number) for item in value)
    ):
        values = np.asarray(value)
    else:
        return None
    return values if values.dtype.kind in "biufc" else None


def dtype_of(value: Any) -> str | None:
    """None for Python's own numbers."""
    first = value[0] if isinstance(value, list | tuple) else value
    if hasattr(first, "dtype"):
        return str(first.dtype).removeprefix("torch.")
    return array.dtype if (array := array_of(first, "a result")) else None


def is_float(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("float", "bfloat", "complex"))


def is_packed(dtype: str | None) -> bool:
    """Whether each byte holds two 4-bit floats."""
    return dtype == "float4_e2m1fn_x2"


def is_on_device(value: Any) -> bool:
    return is_tensor(value) and not value.is_cpu


def on_host(values: Values) -> NDArray[Any]:
    return np.asarray(_computable(values).resolve_conj().cpu()) if is_tensor(values) else values


def copy_of(values: Values) -> Values:
    return values.contiguous().clone() if is_tensor(values) else np.array(values, order="C")


def pieces(*arrays: Values) -> Iterator[tuple[int, list[Values]]]:
    """Matching flat pieces of arrays of one shape, each with the position at which it starts."""
    if len({getattr(each, "device", "cpu") for each in arrays}) > 1:
        arrays = tuple(map(on_host, arrays))
    flat = [each.reshape(-1) for each in arrays]
    step = _PIECE_ON_DEVICE if is_tensor(flat[0]) else _PIECE_ON_HOST
    for start in range(0, len(flat[0]), step):
        yield start, [_computable(each[start : start + step]) for each in flat]


def are_equal(one: Values, other: Values) -> Values:
    """For each element. NaN equals NaN."""
    equal = one == other
    return equal if equal.all() else equal | ((one != one) & (other != other))


def sample_of(values: Values, most: int) -> NDArray[Any]:
    """Up to about `most` elements from all over an array, which is not copied to find them."""
    is_large = math.prod(values.shape) >= 2 * most
    for axis in sorted(range(values.ndim), key=lambda axis: -values.shape[axis]) if is_large else ():
        if (surplus := math.prod(values.shape) // most) > 1:
            values = values[(slice(None),) * axis + (slice(None, None, surplus | 1),)]
    is_plain = type(values) is np.ndarray and values.dtype.kind in "biufc"
    return (values if is_plain else on_host(values_of(values))).reshape(-1)


def is_constant(array: Any) -> bool:
    """Whether it holds one value throughout, as far as a sample shows."""
    sample = sample_of(array, _SAMPLED)
    return sample.tobytes() == sample[:1].tobytes() * len(sample)


def _computable(values: Values) -> Values:
    """PyTorch's narrow floats lack some operations, and NumPy lacks those floats."""
    if is_tensor(values) and values.is_floating_point() and values.element_size() < 4:
        return values.float()
    return values


def _fetched(value: Any) -> Any:
    """A copy of an array of CuPy or PyOpenCL, or else the value itself."""
    kind = type(value)
    is_remote = hasattr(kind, "__cuda_array_interface__") or kind.__module__ == "pyopencl.array"
    return value.get() if is_remote and hasattr(value, "get") else value
