"""Floats to check on where the caller's would hide a fault: zeros, ones, NaN. Integers are never made up.

Each function gives a `Fill`, which changes a copy of one array in place.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.check.closeness import narrow_step
from tunewell.check.values import dtype_of, is_packed, on_host, pieces, sample_of, values_of
from tunewell.core.arrays import is_tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

Fill = Callable[[Any], None]

_PERIOD = 10007  # Repeating a prime number of values is quick, and lines up with no axis.
_SAMPLED = 512
_MOSTLY = 0.9
_LEAST_PADDING = 8  # So many equal values at the end are padding, which hides a dropped tail.
_OCTAVES = 18  # So a float32 sum cannot hold all the bits of its terms, even if each has only 8.
_BFLOAT16_STEPS = 128  # Between 1 and 2.


def is_poor(array: Any) -> bool:
    """Whether a float array is not finite, or too nearly constant for a wrong index to show."""
    ordered = np.sort(sample := sample_of(array, _SAMPLED))
    if len(ordered) <= 2:
        return any(value in (0, 1) or not np.isfinite(value) for value in ordered)
    distinct = 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
    commonest = np.count_nonzero(ordered == ordered[len(ordered) // 2])
    is_padded = len(sample) > _LEAST_PADDING and (sample[-_LEAST_PADDING:] == sample[-1]).all()
    has_few = distinct <= 2 and not is_mask(sample)
    return bool(is_padded or has_few or commonest >= _MOSTLY * len(ordered) or not np.isfinite(ordered).all())


def is_mask(array: Any) -> bool:
    """Right configs may agree only on zeros and ones, as where one multiplies and another selects."""
    sample = sample_of(array, _SAMPLED)
    return bool(((sample == 0) | (sample == 1)).all())


def is_finite(array: Any) -> bool:
    return all(bool((abs(piece) < math.inf).all()) for _, (piece,) in pieces(values_of(array)))


def seeded(seed: str, is_signed: bool, is_coarse: bool, scale: int) -> Fill:
    """From 0.5 to 1.5 times `scale`, so no term of a sum is too small to miss. Coarse ones fit bfloat16."""

    def fill(target: Any) -> None:
        count, dtype = min(math.prod(target.shape), _PERIOD), str(dtype_of(target))
        values = scale * _drawn(seed, count, is_signed, is_coarse)
        if dtype.startswith("complex"):
            values = values + 1j * scale * _drawn(seed + "j", count, is_signed, is_coarse)
        elif is_packed(dtype):
            import torch

            target, values = target.view(torch.uint8), (_uniform(seed, count) * 256).astype(np.uint8)
        repeat_into(target, abs(values) if "e8m0" in dtype else values)

    return fill


def spread(seed: str) -> Fill:
    """Both signs and many magnitudes, so that even a sum of narrow floats rounds, and its order shows."""

    def fill(target: Any) -> None:
        _fill_signed(target, _spread(seed, min(math.prod(target.shape), _PERIOD)))

    return fill


def paired(seed: str, cancels: bool) -> Fill:
    """As `spread`, with each value twice along every axis. With `cancels`, the second has the other sign.

    A sum along an axis then leaves only its rounding errors, which an output of any precision shows.
    """

    def fill(target: Any) -> None:
        values = np.resize(_spread(seed, _PERIOD), [(length + 1) // 2 for length in target.shape])
        for axis, length in enumerate(target.shape):
            order = np.argsort(_uniform(f"pairs of {length}", length))
            values = values.take(order // 2, axis)
            if cancels and length > 1:
                signs = np.where(order % 2, -1, order < length - 1)  # One without a partner is zero.
                values *= signs.reshape(-1, *[1] * (values.ndim - axis - 1))
        _fill_signed(target, values.reshape(-1))

    return fill


def _spread(seed: str, count: int) -> NDArray[np.float64]:
    return _drawn(seed, count, True, False) * 2.0 ** (2 - _OCTAVES * _uniform(seed + "e", count))


def _fill_signed(target: Any, values: NDArray[np.float64]) -> None:
    dtype = str(dtype_of(target))
    if is_packed(dtype) or "e8m0" in dtype or dtype.startswith("complex"):
        seeded(str(values[0]), True, False, 1)(target)
    else:
        repeat_into(target, values)


def nudged(seed: str, share: float | None = None) -> Fill:
    """Half of the values, at random, shrink by `share`: by default, by what rounding them could cost.

    None grows, so each stays within whatever range the kernel needs.
    """

    def fill(target: Any) -> None:
        if not is_packed(dtype := str(dtype_of(target))):
            values, step = on_host(values_of(target)), share or _rounding_step(dtype)
            factors = np.where(_uniform(seed, min(values.size, _PERIOD)) < 0.5, 1, 1 - step)
            wide = np.result_type(values.dtype, np.float32)
            repeat_into(target, values.reshape(-1) * np.resize(factors.astype(wide), values.size))

    return fill


def zeroed(target: Any) -> None:
    if not is_packed(dtype_of(target)):
        repeat_into(target, np.zeros(min(math.prod(target.shape), _PERIOD)))


def truncated(target: Any) -> None:
    """To what bfloat16 holds, where it is a float32."""
    if dtype_of(target) == "float32":
        bits = np.ascontiguousarray(on_host(values_of(target))).reshape(-1).view(np.int32)
        repeat_into(target, (bits & -(1 << 16)).view(np.float32))


def centred(target: Any) -> None:
    """Gives it both signs, and keeps its order, ties and symmetry, on which a kernel may rely."""
    if not is_packed(dtype_of(target)):
        values = on_host(values_of(target)).reshape(-1)
        sample = np.sort(sample_of(values, _SAMPLED))
        repeat_into(target, values - sample[len(sample) // 2 - 1 :][:2].mean())


def negated(target: Any) -> None:
    if not is_packed(dtype_of(target)):
        repeat_into(target, -on_host(values_of(target)).reshape(-1))


def _rounding_step(dtype: str) -> float:
    """Tensor cores round float32 operands to TF32 or bfloat16, but nothing may round a float64 so."""
    if dtype in ("float64", "complex128", "float128"):
        return 2.0**-40
    return min(narrow_step(dtype), 0.5) or (2.0**-7 if dtype == "bfloat16" else 2.0**-8)


def _drawn(seed: str, count: int, is_signed: bool, is_coarse: bool) -> NDArray[np.float64]:
    values = _uniform(seed, count) + 0.5
    if is_coarse:
        values = np.round(values * _BFLOAT16_STEPS) / _BFLOAT16_STEPS
    return np.where(_uniform(seed + "-", count) < 0.5, -values, values) if is_signed else values


def _uniform(seed: str, count: int) -> NDArray[np.float64]:
    """From 0 to 1. Importing `numpy.random` would take longer than a small check does."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(4 * count), "<u4").astype(np.float64) / 2**32


def repeat_into(target: Any, values: NDArray[Any]) -> None:
    if not (count := math.prod(target.shape)):
        return
    if is_tensor(target):
        import torch

        period = torch.from_numpy(values).to(target.dtype).to(target.device)
        whole = period.repeat(-(-count // len(values)))[:count].view(target.shape)
        distinct = tuple(slice(None if step else 1) for step in target.stride())  # It may be expanded.
        target[distinct].copy_(whole[distinct])
    elif target.flags.c_contiguous:  # A large temporary would cost more than the filling does.
        flat, cast, end = target.reshape(-1), values.astype(target.dtype), count - count % len(values)
        flat[:end].reshape(-1, len(values))[...] = cast
        flat[end:] = cast[: count - end]
    else:
        target[...] = np.resize(values.astype(target.dtype), target.shape)
