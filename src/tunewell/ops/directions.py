"""The three directions of a convolution as plain calls: checked, and handed to the device's solvers.

A `window` is the stride, padding, dilation and groups. `is_last` is the result's format on the CPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

import tunewell as tw
from tunewell.core.arrays import is_tensor
from tunewell.core.pytorch import require_memory, untraced
from tunewell.core.state import imported
from tunewell.ops.conv import cpu
from tunewell.ops.conv.geometry import geometry_of


@untraced
def forward(x: Any, w: Any, bias: Any, is_last: bool, *window: Any) -> Any:
    geometry = geometry_of(x.shape, w.shape, *window)
    if bias is not None and bias.shape != geometry.weight_shape[:1]:
        raise tw.ArgumentError(
            f"The bias is {tuple(bias.shape)}, but there are {w.shape[0]} output channels."
        )
    if _are_on_cpu("x", x, "w", w):
        return cpu.forward(geometry, x, w, bias, is_last)
    # Detached, since autograd refuses an in-place activation on a function's output if it is a view.
    y = _gpu().forward(geometry, x, w).detach()
    return y if bias is None else y.add_(bias.detach().view(-1, 1, 1, 1))


@untraced
def backward_data(w: Any, grad: Any, input_shape: Sequence[int], is_last: bool, *window: Any) -> Any:
    stride, padding, dilation, groups = window
    geometry = geometry_of(input_shape, w.shape, stride, padding, dilation, groups, grad.shape)
    if _are_on_cpu("w", w, "grad", grad):
        return cpu.backward_data(geometry, w, grad, is_last)
    return _gpu().backward_data(geometry, w, grad)


@untraced
def backward_weight(x: Any, grad: Any, weight_shape: Sequence[int], *window: Any) -> Any:
    stride, padding, dilation, groups = window
    geometry = geometry_of(x.shape, weight_shape, stride, padding, dilation, groups, grad.shape)
    return (cpu if _are_on_cpu("x", x, "grad", grad) else _gpu()).backward_weight(geometry, x, grad)


def _are_on_cpu(name: str, one: Any, other_name: str, other: Any) -> bool:
    torch = imported("torch")
    if torch and torch._C._are_functorch_transforms_active():
        for each_name, each in (name, one), (other_name, other):
            if is_tensor(each):
                require_memory(each, each_name)
    is_on_cpu = isinstance(one, np.ndarray) or one.is_cpu
    if is_on_cpu != (isinstance(other, np.ndarray) or other.is_cpu):
        shown = [getattr(each, "device", "cpu") for each in (one, other)]
        raise tw.ArgumentError(
            f"{name} is on {shown[0]}, but {other_name} is on {shown[1]}. Move them to one device."
        )
    return bool(is_on_cpu)


def _gpu() -> ModuleType:
    from tunewell.ops import conv_gpu

    return conv_gpu
