"""The three directions on the CPU, each a `tw.Op` of rival solvers.

The files in shipped/ hold for these sources and spaces. After a change, run scripts/train_conv.py.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tunewell as tw
from tunewell.core.state import imported
from tunewell.ops.allocation import empty_array
from tunewell.ops.conv import reference, stock
from tunewell.ops.conv.problem import Problem
from tunewell.ops.conv.spaces import SIZES, spaces

_HERE = Path(__file__).parent
SHIPPED = _HERE / "shipped"
# The loops that matter are unrolled by hand, so -O3 would only slow the compiles. On Arm, GCC's early
# scheduling would push the tiles out of the registers.
_FLAGS = "-O2", "-fno-schedule-insns", "-fopenmp"
_VALUES = np.array([-3, -2, -1, 1, 2, 3], np.float32)
# A model has dozens of problems, and its first step waits for them all. So each tries only a few configs.
BUDGET = 4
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
    {"source": "x", "weights": "weight", "bias": "y_bias", "target": "y"},
    reference.forward,
    stock.forward,
)
BACKWARD_DATA = Direction(
    "conv3d_backward_data",
    "convolve",
    {"source": "y", "weights": "weight", "bias": "x_bias", "target": "x"},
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
    def solver(name: str, source: tw.C | tw.Python, space: tw.Space) -> tw.Kernel:
        return tw.Kernel(name, source, space=space, key=Problem._fields, bucket={"n": tw.pow2})

    ours = spaces(direction.is_backward, direction is BACKWARD_WEIGHT)
    return tw.Op(
        direction.name,
        [
            *(solver(name, _source(direction, name, flags), space) for name, space in ours.items()),
            solver("pytorch", _pytorchs(direction), tw.Space({}, where=[stock.can_run])),
        ],
        reference=direction.reference,
        inputs=functools.partial(made_up, direction),
        # The caller's data may be all zeros, or NaN, and would then prove nothing.
        tune_on_inputs=True,
        work=functools.partial(_work, direction),
        budget=BUDGET,
        seconds=20,
        **options,
    )


def _source(direction: Direction, solver: str, flags: Sequence[str]) -> tw.C:
    own_files = {
        "pointwise": "pointwise_weights" if direction is BACKWARD_WEIGHT else "pointwise",
        "depthwise": "depthwise",
    }
    switches = {
        "DIRECT": solver in ("direct", "depthwise"),
        "WINOGRAD": solver == "winograd",
        "BACKWARD": direction.is_backward,
    }
    return tw.C(
        _HERE / f"{own_files.get(solver, direction.entry)}.c",
        entry=direction.entry,
        flags=[*_FLAGS, *(f"-D{macro}={on:d}" for macro, on in switches.items()), *flags],
        constants=None if solver == "pointwise" else _constants,
        sizes={argument: SIZES[role] for argument, role in direction.arrays.items()},
    )


def _pytorchs(direction: Direction) -> tw.Python:
    routine, count = direction.stock, len(Problem._fields)

    def solve(*arguments: Any) -> int:
        routine(Problem(*arguments[:count]), *arguments[count:])
        return 0

    # Rivals must name their arguments alike.
    names = *Problem._fields, *direction.arrays
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(solve)["__signature__"] = inspect.Signature(parameters)
    return tw.Python(solve, outputs=names[-1:])


def _constants(problem: dict[str, Any]) -> dict[str, int]:
    # Batch sizes share a binary. With no loop, its digest is the same in every version of Python.
    return dict(zip(map(str.upper, _COMPILED), Problem.named(problem).merged()[1:-2], strict=True))


def made_up(direction: Direction, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Small whole numbers. Their sums are exact in any order, so the check sees one missing term."""
    problem = Problem.named(named)
    shapes = {
        "x": problem.x_shape,
        "y": problem.y_shape,
        "weight": problem.weight_shape,
        "x_bias": problem.x_shape[1:2],
        "y_bias": problem.y_shape[1:2],
    }
    random, arrays = np.random.default_rng(0), []
    for role in direction.arrays.values():
        # Aligned as PyTorch's tensors are, so that the search's check holds for those.
        arrays.append(array := empty_array([math.prod(shapes[role])]))
        # Repeating a prime number of values is quick, and lines up with no axis.
        array[:] = np.resize(random.choice(_VALUES, 10007), array.size)
    torch = imported("torch")
    return *problem, *(map(torch.from_numpy, arrays) if torch else arrays)


def _work(direction: Direction, named: Mapping[str, Any]) -> tuple[float, int]:
    """The least that any solver does, or a search would stop at one that only seems to be at the limit."""
    p = Problem.named(named)
    met = math.prod(sum(each.stop - each.start for *_, each in axis.meetings()) for axis in p.axes)
    saves = direction is not BACKWARD_WEIGHT and (p.k_w, p.s_w, p.l_w) == (3, 1, 1) and min(p.x_c, p.y_c) >= 8
    flops = 2 * p.n * p.groups * p.x_c * p.y_c * met * (2 / 3 if saves else 1)  # as Winograd does
    return flops, 4 * sum(map(math.prod, (p.x_shape, p.y_shape, p.weight_shape)))


def _with_shipped(direction: Direction) -> tw.Op:
    selector = SHIPPED / f"{direction.name}.safetensors"
    return declare(direction, databases=[SHIPPED / "decisions.json"], selectors=[selector])


forward = _with_shipped(FORWARD)
backward_data = _with_shipped(BACKWARD_DATA)
backward_weight = _with_shipped(BACKWARD_WEIGHT)
OPS = {each.name: each for each in (forward, backward_data, backward_weight)}
