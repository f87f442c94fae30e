"""PyTorch's own routine for each direction, on a solver's arguments. PyTorch must be loaded already."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tunewell.core.state import imported
from tunewell.ops.conv.geometry import Shape
from tunewell.ops.conv.problem import Problem
from tunewell.ops.conv.storage import strides_of


def can_run(given: Mapping[str, Any]) -> bool:
    """A program that does without PyTorch is not made to import it."""
    torch = imported("torch")
    return bool(torch and torch.get_num_threads() == given["threads"])


def forward(p: Problem, source: Any, weights: Any, bias: Any, target: Any) -> None:
    x, w = _logical(source, p.x_shape, p.x_last), _logical(weights, p.weight_shape, p.weights_last)
    y = sys.modules["torch"].conv3d(x, w, _tensor(bias), *_window(p), p.groups)
    _logical(target, p.y_shape, p.y_last).copy_(y)


def backward_data(p: Problem, source: Any, weights: Any, bias: Any, target: Any) -> None:
    grad, w = _logical(source, p.y_shape, p.y_last), _logical(weights, p.weight_shape, p.weights_last)
    x = _logical(target, p.x_shape, p.x_last)
    sys.modules["torch"].add(_gradient(p, grad, x, w, 0), _tensor(bias).view(-1, 1, 1, 1), out=x)


def backward_weight(p: Problem, x: Any, grad: Any, gradient: Any) -> None:
    x, grad = _logical(x, p.x_shape, p.x_last), _logical(grad, p.y_shape, p.y_last)
    w = _logical(gradient, p.weight_shape, False)
    w.copy_(_gradient(p, grad, x, w, 1))


def _gradient(p: Problem, grad: Any, x: Any, w: Any, which: int) -> Any:
    """Of x (0) or of w (1), whose own values are not read."""
    backward = sys.modules["torch"].ops.aten.convolution_backward.default
    wanted = which == 0, which == 1, False
    return backward(grad, x, w, None, *_window(p), False, (0, 0, 0), p.groups, wanted)[which]


def _window(p: Problem) -> tuple[Shape, Shape, Shape]:
    return (p.s_d, p.s_h, p.s_w), (p.p_d, p.p_h, p.p_w), (p.l_d, p.l_h, p.l_w)


def _tensor(stored: Any) -> Any:
    if isinstance(stored, np.ndarray):
        return sys.modules["torch"].from_numpy(stored if stored.flags.writeable else stored.copy())
    return stored


def _logical(stored: Any, shape: Shape, is_last: int) -> Any:
    """A tensor of PyTorch's shape over the same memory."""
    return _tensor(stored).as_strided(shape, strides_of(shape, bool(is_last)))
