"""What the solvers must give, from NumPy alone: one product of matrices for each tap of the filter.

Each function takes a solver's arguments.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from tunewell.core.state import ForkSafeLock, once
from tunewell.ops.conv.geometry import Shape
from tunewell.ops.conv.problem import Axis, Problem

Floats = NDArray[np.float32]
Index = tuple[EllipsisType | int | slice, ...]

_blas = once(ThreadpoolController)
_limiting = ForkSafeLock()


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """BLAS's other threads would spin on afterwards, and each search would have to wait until they stop."""
    with _limiting, _blas().limit(limits=1, user_api="blas"):
        yield


@_on_one_thread()
def forward(*arguments: Any) -> dict[str, Any]:
    problem, (source, weights, bias, target) = _split(arguments)
    x = _grouped(source, problem.x_shape, problem.x_last, problem.groups)
    w = _filters(weights, problem)
    y = _filled(bias, problem.y_shape, problem.groups)
    for tap, in_x, in_y in _taps(problem):
        y[in_y] += _mixed(w[tap], x[in_x])
    return {"target": _stored(y, problem.y_last).reshape(target.shape), "return": 0}


@_on_one_thread()
def backward_data(*arguments: Any) -> dict[str, Any]:
    problem, (source, weights, bias, target) = _split(arguments)
    y = _grouped(source, problem.y_shape, problem.y_last, problem.groups)
    w = _filters(weights, problem).swapaxes(1, 2)
    x = _filled(bias, problem.x_shape, problem.groups)
    for tap, in_x, in_y in _taps(problem):
        x[in_x] += _mixed(w[tap], y[in_y])
    return {"target": _stored(x, problem.x_last).reshape(target.shape), "return": 0}


@_on_one_thread()
def backward_weight(*arguments: Any) -> dict[str, Any]:
    problem, (source, grad, gradient) = _split(arguments)
    x = _grouped(source, problem.x_shape, problem.x_last, problem.groups)
    y = _grouped(grad, problem.y_shape, problem.y_last, problem.groups)
    w = np.zeros((problem.groups, problem.y_c, *problem.weight_shape[1:]), np.float32)
    for tap, in_x, in_y in _taps(problem):
        w[tap] = (_matrices(y[in_y]) @ _matrices(x[in_x]).swapaxes(2, 3)).sum(axis=0)
    return {"gradient": w.reshape(gradient.shape), "return": 0}


def _split(arguments: tuple[Any, ...]) -> tuple[Problem, tuple[Any, ...]]:
    count = len(Problem._fields)
    return Problem(*arguments[:count]), arguments[count:]


def _logical(stored: Any, shape: Shape, is_last: int) -> Floats:
    if is_last:
        return np.moveaxis(np.asarray(stored).reshape(shape[0], *shape[2:], shape[1]), 4, 1)
    return np.asarray(stored).reshape(shape)


def _grouped(stored: Any, shape: Shape, is_last: int, groups: int) -> Floats:
    """As (batch, group, channel, depth, height, width)."""
    plain = np.ascontiguousarray(_logical(stored, shape, is_last))
    return plain.reshape(shape[0], groups, shape[1] // groups, *shape[2:])


def _filled(bias: Any, shape: Shape, groups: int) -> Floats:
    """Shaped as `_grouped` gives, with each channel's bias at every position."""
    grouped = shape[0], groups, shape[1] // groups, *shape[2:]
    return np.full(grouped, np.asarray(bias).reshape(groups, -1, 1, 1, 1), np.float32)


def _filters(stored: Any, problem: Problem) -> Floats:
    """As (group, output channel, input channel, depth, height, width)."""
    shape = problem.weight_shape
    return _logical(stored, shape, problem.weights_last).reshape(problem.groups, problem.y_c, *shape[1:])


def _stored(grouped: Floats, is_last: int) -> Floats:
    return np.moveaxis(grouped, (1, 2), (4, 5)) if is_last else grouped


def _matrices(grouped: Floats) -> Floats:
    return np.ascontiguousarray(grouped).reshape(*grouped.shape[:3], -1)


def _mixed(weights: Floats, grouped: Floats) -> Floats:
    """Each group's matrix times its channels, at every position."""
    if weights.shape[2] == 1:  # NumPy's matmul is slow for these.
        return weights[..., None, None] * grouped
    product = np.ascontiguousarray(weights) @ _matrices(grouped)
    return product.reshape(*product.shape[:3], *grouped.shape[3:])


def _taps(problem: Problem) -> Iterator[tuple[Index, Index, Index]]:
    """Each tap, with the parts of x and y that it joins."""
    for along in itertools.product(*map(Axis.meetings, problem.axes)):
        tap, in_x, in_y = ((..., *each) for each in zip(*along, strict=True))
        yield tap, in_x, in_y
