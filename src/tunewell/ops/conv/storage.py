"""Callers' arrays as the solvers take them: C-contiguous float32, with the channels second or last."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import tunewell as tw
from tunewell.ops.allocation import empty_array, empty_tensor
from tunewell.ops.conv.geometry import Shape

_FLOAT32 = np.dtype(np.float32)


def is_channels_last(given: Any) -> bool:
    """Whether its strides are nearer to that format. They say so even where both have the same memory."""
    _, channels, depth, height, width = given.shape
    strides = given.strides if isinstance(given, np.ndarray) else given.stride()
    if channels == 1:
        return abs(strides[1]) < abs(strides[0]) and strides[1] == strides[4]
    innermost = 3 if width == 1 and height > 1 else 2 if width == 1 and depth > 1 else 4
    return bool(abs(strides[1]) < abs(strides[innermost]))


def gives_channels_last(x: Any, w: Any) -> bool:
    """The output has the input's format. An input with one channel fits both, so the weights may decide."""
    return is_channels_last(x) or (x.shape[1] == 1 and is_channels_last(w))


def stored(name: str, given: Any, is_last: bool) -> Any:
    """Its memory in that format. It is copied only if it does not lie so already."""
    if isinstance(given, np.ndarray):
        if given.dtype != _FLOAT32:
            raise _wrong_dtype(name, given, ".astype(np.float32)")
        return np.require(given.transpose(0, 2, 3, 4, 1) if is_last else given, requirements=["C", "A"])
    if given.dtype is not sys.modules["torch"].float32:
        raise _wrong_dtype(name, given, ".float()")
    tensor = given.detach() if given.requires_grad else given
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    return (tensor.permute(0, 2, 3, 4, 1) if is_last else tensor).contiguous()


def strides_of(shape: Sequence[int], is_last: bool) -> Shape:
    _, c, d, h, w = shape
    return (c * d * h * w, 1, h * w * c, w * c, c) if is_last else (c * d * h * w, d * h * w, h * w, w, 1)


def fresh(like: Any, shape: Shape, is_last: bool) -> tuple[Any, Any]:
    """A result of the same kind as `like`, and its memory."""
    if isinstance(like, np.ndarray):
        memory = empty_array((shape[0], *shape[2:], shape[1]) if is_last else shape)
        return memory.transpose(0, 4, 1, 2, 3) if is_last else memory, memory
    tensor = empty_tensor(shape, strides_of(shape, is_last))
    return tensor, tensor.permute(0, 2, 3, 4, 1) if is_last else tensor


def _wrong_dtype(name: str, given: Any, remedy: str) -> tw.ArgumentError:
    return tw.ArgumentError(
        f"{name} is {given.dtype}, but the CPU convolves only float32. Pass {name}{remedy}."
    )
