"""The three directions on the CPU. The caller has checked the shapes, and chosen the result's format."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tunewell.core.state import imported
from tunewell.ops.allocation import empty_array
from tunewell.ops.conv import solvers
from tunewell.ops.conv.geometry import Geometry
from tunewell.ops.conv.problem import Problem, problem_of
from tunewell.ops.conv.storage import fresh, is_channels_last, stored
from tunewell.ops.threads import thread_count

_NO_MEMORY = 1  # as in team.h


def forward(geometry: Geometry, x: Any, w: Any, bias: Any, is_last: bool) -> Any:
    x_last = is_last if geometry.input_shape[1] == 1 else is_channels_last(x)
    weights_last = _has_channels_last(geometry, w)
    problem = problem_of(geometry, x_last, is_last, weights_last, thread_count())
    source, weights = stored("x", x, x_last), stored("w", w, weights_last)
    y, target = fresh(x, geometry.output_shape, is_last)
    start = _no_bias(geometry.output_shape[1]) if bias is None else stored("bias", bias, False)
    _run(solvers.FORWARD, problem, source, weights, start, target)
    return y


def backward_data(geometry: Geometry, w: Any, grad: Any, is_last: bool) -> Any:
    y_last, weights_last = is_channels_last(grad), _has_channels_last(geometry, w)
    problem = problem_of(geometry, is_last, y_last, weights_last, thread_count())
    source, weights = stored("grad", grad, y_last), stored("w", w, weights_last)
    gradient, target = fresh(grad, geometry.input_shape, is_last)
    start = _no_bias(geometry.input_shape[1])
    _run(solvers.BACKWARD_DATA, problem, source, weights, start, target)
    return gradient


def backward_weight(geometry: Geometry, x: Any, grad: Any) -> Any:
    x_last, y_last = is_channels_last(x), is_channels_last(grad)
    problem = problem_of(geometry, x_last, y_last, False, thread_count())
    source, factors = stored("x", x, x_last), stored("grad", grad, y_last)
    gradient, target = fresh(x, geometry.weight_shape, False)
    _run(solvers.BACKWARD_WEIGHT, problem, source, factors, target)
    return gradient


def _has_channels_last(geometry: Geometry, w: Any) -> bool:
    """False for weights whose memory is the same in both formats, so that those share a problem."""
    _, channels, depth, height, width = geometry.weight_shape
    return channels > 1 and depth * height * width > 1 and is_channels_last(w)


@functools.lru_cache(256)
def _no_bias(channels: int) -> Any:
    zeros = empty_array([channels])
    zeros[...] = 0
    return zeros


def _run(direction: solvers.Direction, problem: Problem, *arrays: Any) -> None:
    torch = imported("torch")
    if not problem.n:
        arrays[-1][...] = 0
    elif torch and torch.is_autocast_enabled("cpu"):  # It would lower the precision of PyTorch's routine.
        with torch.autocast("cpu", enabled=False):
            _run(direction, problem, *arrays)
    elif outcome := solvers.OPS[direction.name](*problem, *arrays):
        if outcome & _NO_MEMORY:
            raise MemoryError(f"{direction.name} found no memory for its buffers.")
        # An infinity may have become NaN, so PyTorch has the last word, or else the plain definition.
        if torch:
            direction.stock(problem, *arrays)
        else:
            with np.errstate(all="ignore"):
                arrays[-1][...] = direction.reference(*problem, *arrays)[[*direction.arrays][-1]]
