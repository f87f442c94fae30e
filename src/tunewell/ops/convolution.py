"""The three public functions. Under `torch.compile` each leaves a registered operator in the graph."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

import tunewell as tw
from tunewell.ops import directions
from tunewell.ops.compiling import is_compiled
from tunewell.ops.conv.geometry import Steps, window_of
from tunewell.ops.conv.storage import gives_channels_last, is_channels_last


def conv3d(
    x: Any, w: Any, *, stride: Steps = 1, padding: Steps | str = 0, dilation: Steps = 1, groups: int = 1
) -> Any:
    """As `torch.nn.functional.conv3d`, without bias or autograd. The result has x's kind and memory format.

    x is (batch, channels, depth, height, width), and w is (output channels, channels / groups, *filter).
    """
    is_last = _has_five_axes("x", x) & _has_five_axes("w", w) and gives_channels_last(x, w)
    if is_compiled(x, w):
        window = window_of(w.shape, stride, padding, dilation)
        return _library().forward(x.detach(), w.detach(), None, is_last, *window, groups)
    return directions.forward(x, w, None, is_last, stride, padding, dilation, groups)


def conv3d_backward_data(
    input_shape: Sequence[int],
    w: Any,
    grad: Any,
    *,
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Any:
    """The gradient of `conv3d`'s input, given that of its output. It has grad's kind and memory format."""
    is_last = _has_five_axes("w", w) & _has_five_axes("grad", grad) and is_channels_last(grad)
    if is_compiled(w, grad):
        window = window_of(w.shape, stride, padding, dilation)
        return _library().backward_data(w.detach(), grad.detach(), input_shape, is_last, *window, groups)
    return directions.backward_data(w, grad, input_shape, is_last, stride, padding, dilation, groups)


def conv3d_backward_weight(
    x: Any,
    weight_shape: Sequence[int],
    grad: Any,
    *,
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Any:
    """The gradient of `conv3d`'s weights, given that of its output. It has x's kind, and is contiguous."""
    if _has_five_axes("x", x) & _has_five_axes("grad", grad) and is_compiled(x, grad):
        window = window_of(weight_shape, stride, padding, dilation)
        return _library().backward_weight(x.detach(), grad.detach(), weight_shape, *window, groups)
    return directions.backward_weight(x, grad, weight_shape, stride, padding, dilation, groups)


def _has_five_axes(name: str, given: Any) -> bool:
    """Raises unless it is a NumPy array or a dense tensor. A wrong shape is reported later."""
    if not isinstance(given, np.ndarray):
        torch = sys.modules.get("torch")
        if not (torch and isinstance(given, torch.Tensor)):
            raise tw.ArgumentError(f"{name} must be a NumPy array or a tensor, not a {type(given).__name__}.")
        if given.layout is not torch.strided:
            raise tw.ArgumentError(f"{name} is a {given.layout} tensor. Pass {name}.to_dense().")
    return bool(given.ndim == 5)


def _library() -> ModuleType:
    from tunewell.ops import library

    return library
