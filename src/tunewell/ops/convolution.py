"""The three public functions: they check their arguments, and hand them to the device's solvers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

import tunewell as tw
from tunewell.core.pytorch import untraced
from tunewell.ops.conv import solvers
from tunewell.ops.conv.geometry import Steps, geometry_of
from tunewell.ops.conv.problem import Problem, problem_of
from tunewell.ops.conv.storage import fresh, stored
from tunewell.ops.threads import thread_count

_NO_MEMORY = 1  # as in shape.h


@untraced
def conv3d(
    x: Any, w: Any, *, stride: Steps = 1, padding: Steps | str = 0, dilation: Steps = 1, groups: int = 1
) -> Any:
    """As `torch.nn.functional.conv3d`, without bias or autograd. The result has x's kind and memory format.

    x is (batch, channels, depth, height, width), and w is (output channels, channels / groups, *filter).
    """
    is_on_cpu = _are_on_cpu("x", x, "w", w)
    geometry = geometry_of(x.shape, w.shape, stride, padding, dilation, groups)
    if not is_on_cpu:
        return _gpu().forward(geometry, x, w)
    (source, is_last), (weights, weights_last) = stored("x", x), stored("w", w)
    problem = problem_of(geometry, is_last, is_last, weights_last, thread_count())
    y, target = fresh(x, geometry.output_shape, is_last)
    _run(solvers.forward, solvers.FORWARD, problem, source, weights, target)
    return y


@untraced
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
    is_on_cpu = _are_on_cpu("w", w, "grad", grad)
    geometry = geometry_of(input_shape, w.shape, stride, padding, dilation, groups, grad.shape)
    if not is_on_cpu:
        return _gpu().backward_data(geometry, w, grad)
    (source, is_last), (weights, weights_last) = stored("grad", grad), stored("w", w)
    problem = problem_of(geometry, is_last, is_last, weights_last, thread_count())
    gradient, target = fresh(grad, geometry.input_shape, is_last)
    _run(solvers.backward_data, solvers.BACKWARD_DATA, problem, source, weights, target)
    return gradient


@untraced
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
    is_on_cpu = _are_on_cpu("x", x, "grad", grad)
    geometry = geometry_of(x.shape, weight_shape, stride, padding, dilation, groups, grad.shape)
    if not is_on_cpu:
        return _gpu().backward_weight(geometry, x, grad)
    (source, x_last), (factors, y_last) = stored("x", x), stored("grad", grad)
    problem = problem_of(geometry, x_last, y_last, False, thread_count())
    gradient, target = fresh(x, geometry.weight_shape, False)
    _run(solvers.backward_weight, solvers.BACKWARD_WEIGHT, problem, source, factors, target)
    return gradient


def _are_on_cpu(name: str, one: Any, other_name: str, other: Any) -> bool:
    """Raises unless each is a NumPy array or a dense tensor, and all that is not on the CPU is a tensor."""
    places = _is_on_cpu(name, one), _is_on_cpu(other_name, other)
    if places[0] != places[1]:
        shown = [getattr(each, "device", "cpu") for each in (one, other)]
        raise tw.ArgumentError(
            f"{name} is on {shown[0]}, but {other_name} is on {shown[1]}. Move them to one device."
        )
    return places[0]


def _is_on_cpu(name: str, given: Any) -> bool:
    if isinstance(given, np.ndarray):
        return True
    torch = sys.modules.get("torch")
    if not (torch and isinstance(given, torch.Tensor)):
        raise tw.ArgumentError(f"{name} must be a NumPy array or a tensor, not a {type(given).__name__}.")
    if given.layout is not torch.strided:
        raise tw.ArgumentError(f"{name} is a {given.layout} tensor. Pass {name}.to_dense().")
    return bool(given.is_cpu)


def _gpu() -> ModuleType:
    from tunewell.ops import conv_gpu

    return conv_gpu


def _run(op: tw.Op, direction: solvers.Direction, problem: Problem, *arrays: Any) -> None:
    if not problem.n:
        arrays[-1][...] = 0
    elif outcome := op(*problem, *arrays):
        if outcome & _NO_MEMORY:
            raise MemoryError(f"{op.name} found no memory for its buffers.")
        # An infinity may have become NaN, so PyTorch has the last word, or else the plain definition.
        if torch := sys.modules.get("torch"):
            with torch.autocast("cpu", enabled=False):
                direction.stock(problem, *arrays)
        else:
            with np.errstate(all="ignore"):
                arrays[-1][...] = direction.reference(*problem, *arrays)[[*direction.arrays][-1]]
