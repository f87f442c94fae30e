"""The Triton solvers: their spaces, and how each direction launches its kernel."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

import tunewell as tw
from tunewell.backends.capture import beside_capture
from tunewell.ops.conv.geometry import Geometry, Shape
from tunewell.ops.conv_gpu import kernels, stock

# Half of what 32 bits hold, which leaves room for padding and for tiles that overhang.
_MOST_NARROW_OFFSET = 2**30
_MOST_PARTIAL_SUMS = 2**26

_PIXELS = "(output_shape[0] * math.prod(output_shape[2:]))"
_OUTPUTS, _INPUTS, _TAPS = "(weight_shape[0] // groups)", "weight_shape[1]", "math.prod(weight_shape[2:])"


def _space(sides: dict[str, list[int]], channels: str, terms: str, *rules: str) -> tw.Space:
    """A tile is less than twice what it covers, and its warps have registers for it."""
    return tw.Space(
        {"CHANNELS": [64, 32, 16, 128], **sides, "num_warps": [4, 8], "num_stages": [2, 3]},
        where=[
            f"CHANNELS == 16 or CHANNELS < 2 * {channels}",
            f"TERMS == 16 or TERMS < 2 * {terms}",
            # Without matrix cores a step is unrolled, and a larger one takes ten seconds to compile.
            "'float32' not in str(left.dtype) or PIXELS * CHANNELS * TERMS <= 65536 * num_warps",
            *rules,
        ],
    )


_SIDES = {"PIXELS": [128, 64, 256], "TERMS": [32, 16, 64]}
_FITS = "PIXELS * max(CHANNELS, TERMS) <= 2048 * num_warps"
FORWARD_SPACE = _space(_SIDES, _OUTPUTS, f"{_INPUTS} * {_TAPS}", _FITS)
BACKWARD_DATA_SPACE = _space(_SIDES, _INPUTS, f"{_OUTPUTS} * {_TAPS}", _FITS)
BACKWARD_WEIGHT_SPACE = _space(
    {"PIXELS": [32, 64], "TERMS": [64, 32, 16, 128], "split_k": [16, 8, 4, 2, 1, 32, 64, 128]},
    _OUTPUTS,
    f"{_INPUTS} * {_TAPS}",
    "CHANNELS * TERMS <= 2048 * num_warps",
    f"split_k == 1 or split_k * PIXELS <= {_PIXELS}",
    f"split_k == 1 or split_k * math.prod(weight_shape) <= {_MOST_PARTIAL_SUMS}",
)


def forward(geometry: Geometry, x: torch.Tensor, w: torch.Tensor, tf32: bool, **tile: int) -> torch.Tensor:
    return _convolve(geometry, x, w, geometry.output_shape, tf32, BACKWARD=False, **tile)


def backward_data(
    geometry: Geometry, w: torch.Tensor, grad: torch.Tensor, tf32: bool, **tile: int
) -> torch.Tensor:
    return _convolve(geometry, grad, w, geometry.input_shape, tf32, BACKWARD=True, **tile)


def backward_weight(
    geometry: Geometry, x: torch.Tensor, grad: torch.Tensor, tf32: bool, *, split_k: int, **tile: int
) -> torch.Tensor:
    shape, groups = geometry.weight_shape, geometry.groups
    partials = x.new_empty((split_k, *shape), dtype=torch.float32)
    tiles = _count(shape[0] // groups, tile["CHANNELS"]) * _count(math.prod(shape[1:]), tile["TERMS"])
    steps = _count(grad.numel() // shape[0], split_k * tile["PIXELS"])
    _launch(
        kernels.correlate[groups * tiles, split_k],
        *(x, grad, partials, steps),
        *(geometry.input_shape, shape, geometry.output_shape),
        *(x.stride(), grad.stride()),
        **_settings(geometry, tf32, x, grad, partials),
        **tile,
    )
    return partials.sum(0).to(x.dtype)  # PyTorch sums in a fixed order, so the result repeats.


def _convolve(
    geometry: Geometry, source: torch.Tensor, w: torch.Tensor, shape: Shape, tf32: bool, **tile: int
) -> torch.Tensor:
    result, groups = stock.empty_beside(shape, source, w), geometry.groups
    tiles = _count(result.numel() // shape[1], tile["PIXELS"]) * _count(shape[1] // groups, tile["CHANNELS"])
    _launch(
        kernels.convolve[(groups * tiles,)],
        *(source, w, result),
        *(tuple(source.shape), geometry.weight_shape, shape),
        *(source.stride(), w.stride(), result.stride()),
        **_settings(geometry, tf32, source, w, result),
        **tile,
    )
    return result


def _launch(kernel: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Triton loads a binary at its first launch, which may come during a graph's capture."""
    is_capturing = args[0].is_cuda and torch.cuda.is_current_stream_capturing()
    with beside_capture("hip" if torch.version.hip else "cuda") if is_capturing else contextlib.nullcontext():
        kernel(*args, **kwargs)


def _settings(geometry: Geometry, tf32: bool, *tensors: torch.Tensor) -> dict[str, Any]:
    largest = max(map(_span, tensors))
    return {
        "WINDOW": (*geometry.stride, *geometry.padding, *geometry.dilation),
        "GROUPS": geometry.groups,
        "INDEX": tl.int32 if largest <= _MOST_NARROW_OFFSET else tl.int64,
        "PRECISION": "tf32" if tf32 else "ieee",
    }


def _span(tensor: torch.Tensor) -> int:
    """A view may reach further than it has elements, and an expanded one less far."""
    if tensor.is_contiguous():
        return tensor.numel()
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(reach, tensor.numel())


def _count(total: int, each: int) -> int:
    return -(-total // each)
