"""The three directions on GPU tensors. The caller has checked the shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import tunewell as tw
from tunewell.core.errors import MissingExtra
from tunewell.ops.conv.geometry import Geometry, Shape
from tunewell.ops.conv_gpu.precision import allows_tf32

try:
    from tunewell.ops.conv_gpu import rivals
except ModuleNotFoundError as error:
    if error.name != "triton":
        raise
    raise MissingExtra("A convolution on a GPU", "Triton", "triton") from None

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def forward(geometry: Geometry, x: Any, w: Any) -> torch.Tensor:
    return _run(rivals.forward, rivals.forward_tf32, geometry, geometry.output_shape, x=x, w=w)


def backward_data(geometry: Geometry, w: Any, grad: Any) -> torch.Tensor:
    ops = rivals.backward_data, rivals.backward_data_tf32
    return _run(*ops, geometry, geometry.input_shape, w=w, grad=grad)


def backward_weight(geometry: Geometry, x: Any, grad: Any) -> torch.Tensor:
    ops = rivals.backward_weight, rivals.backward_weight_tf32
    return _run(*ops, geometry, geometry.weight_shape, x=x, grad=grad)


def _run(exact: tw.Op, with_tf32: tw.Op, geometry: Geometry, shape: Shape, **operands: Any) -> torch.Tensor:
    left, right = operands.values()
    if not (_is_on_a_gpu(left) and _is_on_a_gpu(right)) or left.device != right.device:
        places = (f"{name} is on {getattr(each, 'device', 'cpu')}" for name, each in operands.items())
        raise tw.ArgumentError(
            f"{' and '.join(places)}. Move both to one CUDA or ROCm device, or to the CPU."
        )
    if left.dtype is not right.dtype or left.dtype not in _DTYPES:
        dtypes = " and ".join(f"{name} is {each.dtype}" for name, each in operands.items())
        raise tw.ArgumentError(f"{dtypes}. Convert both to one of float32, float16 and bfloat16.")
    if not geometry.input_shape[0]:
        return torch.zeros(shape, dtype=left.dtype, device=left.device)
    op: Callable[..., torch.Tensor] = with_tf32 if left.dtype is torch.float32 and allows_tf32() else exact
    arguments = _values(left), _values(right), *geometry
    # Triton launches on the current device, and autocast would change the dtype for only one of the rivals.
    # Entering these contexts costs as much as a small convolution, so it is done only where it matters.
    is_elsewhere = left.is_cuda and left.get_device() != torch.cuda.current_device()
    if is_elsewhere or torch.is_autocast_enabled("cuda" if left.is_cuda else "cpu"):
        with torch.cuda.device(left.get_device()), torch.autocast(left.device.type, enabled=False):
            return op(*arguments)
    return op(*arguments)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_neg() if tensor.requires_grad or tensor.is_neg() else tensor


def _is_on_a_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda
