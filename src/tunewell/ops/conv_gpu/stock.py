"""PyTorch's own routine for each direction: the rival, and the reference."""

from __future__ import annotations

import torch

from tunewell.ops.conv.geometry import Geometry, Shape
from tunewell.ops.conv_gpu.precision import in_precision


def forward(geometry: Geometry, x: torch.Tensor, w: torch.Tensor, tf32: bool) -> torch.Tensor:
    with in_precision(x, tf32):
        return torch.conv3d(x, w, None, geometry.stride, geometry.padding, geometry.dilation, geometry.groups)


def backward_data(geometry: Geometry, w: torch.Tensor, grad: torch.Tensor, tf32: bool) -> torch.Tensor:
    return _gradient(geometry, empty_beside(geometry.input_shape, grad, w), w, grad, 0, tf32)


def backward_weight(geometry: Geometry, x: torch.Tensor, grad: torch.Tensor, tf32: bool) -> torch.Tensor:
    return _gradient(geometry, x, empty_beside(geometry.weight_shape, x, grad), grad, 1, tf32)


def _gradient(
    geometry: Geometry, x: torch.Tensor, w: torch.Tensor, grad: torch.Tensor, which: int, tf32: bool
) -> torch.Tensor:
    """Of x (0) or of w (1), whose own values are not read."""
    window = geometry.stride, geometry.padding, geometry.dilation
    wanted = which == 0, which == 1, False
    with in_precision(grad, tf32):
        gradient: torch.Tensor = torch.ops.aten.convolution_backward.default(
            grad, x, w, None, *window, False, (0, 0, 0), geometry.groups, wanted
        )[which]
    return gradient


def empty_beside(shape: Shape, *operands: torch.Tensor) -> torch.Tensor:
    """Channels-last if an operand is, which is PyTorch's rule."""
    is_last = any(each.stride(1) == 1 and not each.is_contiguous() for each in operands)
    layout = torch.channels_last_3d if is_last else torch.contiguous_format
    return torch.empty(shape, dtype=operands[0].dtype, device=operands[0].device, memory_format=layout)
