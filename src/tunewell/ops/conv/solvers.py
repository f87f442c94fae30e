"""The three directions on the CPU, each a `tw.Op` of rival solvers.

The files in shipped/ hold for these sources and spaces. After a change, run scripts/train_conv.py.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tunewell as tw
from tunewell.ops.conv import reference, stock
from tunewell.ops.conv.problem import Problem
from tunewell.ops.conv.spaces import SIZES, spaces

_HERE = Path(__file__).parent
SHIPPED = _HERE / "shipped"
# The loops that matter are unrolled by hand, so -O3 would only slow the compiles. On Arm, GCC's early
# scheduling would push the tiles out of the registers.
_FLAGS = "-O2", "-fno-schedule-insns", "-fopenmp"
_VALUES = np.array([-3, -2, -1, 1, 2, 3], np.float32)
_COMPILED = Problem._fields[1:-2]


class Direction(NamedTuple):
    name: str
    entry: str
    arrays: Mapping[str, str]  # The last arguments, the result last of all, each as a key of `SIZES`.
    reference: Callable[..., Mapping[str, Any]]
    stock: Callable[..., None]
    is_backward: bool = False  # Whether the filter is applied from y to x.


FORWARD = Direction(
    "conv3d",
    "convolve",
    {"source": "x", "weights": "weight", "target": "y"},
    reference.forward,
    stock.forward,
)
BACKWARD_DATA = Direction(
    "conv3d_backward_data",
    "convolve",
    {"source": "y", "weights": "weight", "target": "x"},
    reference.backward_data,
    stock.backward_data,
    is_backward=True,
)
BACKWARD_WEIGHT = Direction(
    "conv3d_backward_weight",
    "correlate",
    {"x": "x", "grad": "y", "gradient": "weight"},
    reference.backward_weight,
    stock.backward_weight,
)
DIRECTIONS = {each.name: each for each in (FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT)}


def declare(direction: Direction, flags: Sequence[str] = (), **options: Any) -> tw.Op:
    solvers = []
    for name, space in spaces(direction.is_backward, direction is BACKWARD_WEIGHT).items():
        switches = {
            "DIRECT": name == "direct",
            "WINOGRAD": name == "winograd",
            "BACKWARD": direction.is_backward,
        }
        source = tw.C(
            _HERE / f"{direction.entry}.c",
            entry=direction.entry,
            flags=[*_FLAGS, *(f"-D{macro}={on:d}" for macro, on in switches.items()), *flags],
            constants=_constants,
            sizes={argument: SIZES[role] for argument, role in direction.arrays.items()},
        )
        solvers.append(tw.Kernel(name, source, space=space, key=Problem._fields, bucket={"n": tw.pow2}))
    return tw.Op(
        direction.name,
        solvers,
        reference=direction.reference,
        inputs=functools.partial(made_up, direction),
        # The caller's data may be all zeros, or NaN, and would then prove nothing.
        tune_on_inputs=True,
        work=functools.partial(_work, direction),
        budget=24,
        seconds=20,
        **options,
    )


def _constants(problem: dict[str, Any]) -> dict[str, int]:
    # Batch sizes share a binary. With no loop, its digest is the same in every version of Python.
    return dict(zip(map(str.upper, _COMPILED), Problem.named(problem).merged()[1:-2], strict=True))


def made_up(direction: Direction, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Small whole numbers. Their sums are exact in any order, so the check sees one missing term."""
    problem = Problem.named(named)
    shapes = {"x": problem.x_shape, "y": problem.y_shape, "weight": problem.weight_shape}
    counts = [math.prod(shapes[role]) for role in direction.arrays.values()]
    random = np.random.default_rng(0)
    # Repeating a prime number of values is quick, and lines up with no axis.
    arrays = [np.resize(random.choice(_VALUES, 10007), count) for count in counts]
    return *problem, *arrays


def _work(direction: Direction, named: Mapping[str, Any]) -> tuple[float, int]:
    """The least that any solver does, or a search would stop at one that only seems to be at the limit."""
    p = Problem.named(named)
    met = math.prod(sum(each.stop - each.start for *_, each in axis.meetings()) for axis in p.axes)
    saves = direction is not BACKWARD_WEIGHT and (p.k_w, p.s_w, p.l_w) == (3, 1, 1) and min(p.x_c, p.y_c) >= 8
    flops = 2 * p.n * p.groups * p.x_c * p.y_c * met * (2 / 3 if saves else 1)  # as Winograd does
    return flops, 4 * sum(map(math.prod, (p.x_shape, p.y_shape, p.weight_shape)))


def _with_shipped(direction: Direction) -> tw.Op:
    return declare(direction, databases=[SHIPPED / "decisions.json"])


forward = _with_shipped(FORWARD)
backward_data = _with_shipped(BACKWARD_DATA)
backward_weight = _with_shipped(BACKWARD_WEIGHT)
