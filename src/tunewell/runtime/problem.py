"""From a call's arguments to its problem, and so to the configs that the kernel has for it."""

from __future__ import annotations

import itertools
import math
import numbers
import sys
from collections.abc import Mapping
from typing import Any

from tunewell.catalog.layers import Catalog
from tunewell.core.arrays import arrays_in, full_order_of, is_tensor
from tunewell.core.call import Call, merged
from tunewell.core.errors import ArgumentError, Error, did_you_mean, warn_once
from tunewell.core.pytorch import has_memory, is_transformed, require_memory, untransformed
from tunewell.core.records import Problem, plain
from tunewell.solvers.configs import Configs
from tunewell.solvers.declaration import Declaration, Solver

_MOST_LISTED_DTYPES = 8
_MOST_LAYOUTS = 16


def pow2(value: Any) -> Any:
    """A bucket: rounds a size, or each size of a shape, up to a power of two."""
    # Users' pickles name this function, so it must stay in this module.
    if isinstance(value, tuple | list):
        return tuple(map(pow2, value))
    size = abs(int(value)) if isinstance(value, numbers.Integral) else math.ceil(abs(value))
    return (1 << (size - 1).bit_length()) * (1 if value > 0 else -1) if size else 0


def bind(
    declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any], catalog: Catalog
) -> Configs:
    """Raises `ArgumentError` if no solver takes the arguments."""
    is_python = not any(each.program.runs_in_worker for each in declaration.solvers)
    if is_python and any(map(is_transformed, _without_memory((*args, *kwargs.values())))):
        args, kwargs = _untransformed((args, kwargs))
    calls = _accepted(declaration, args, kwargs)
    call = next(iter(calls.values()))
    if len(declaration.solvers) > 1:
        call = merged({each.name: own for each, own in calls.items()}, len(calls) == len(declaration.solvers))
    actual = _actual_problem(declaration, call)
    if is_python:
        actual = _with_known_layout(declaration, call, actual, catalog)
    posed: dict[str, Any] = {"actual": actual, "problem": declaration.keying.bucketed(actual)}
    calls = {each: own._replace(**posed) for each, own in calls.items()}
    return Configs(declaration, call._replace(**posed), calls, catalog.options.reproducible)


def _accepted(declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Solver, Call]:
    """A rival that does not take these arguments does not apply."""
    calls, refusals = {}, []
    for solver in declaration.solvers:
        try:
            calls[solver] = solver.program.bind(args, kwargs)
        except ArgumentError as refusal:
            refusals.append(refusal)
    if calls:
        return calls
    if len(refusals) == 1:
        raise refusals[0]
    raise ArgumentError(
        "\n  ".join([f"No solver of {declaration.name} takes these arguments:", *map(str, refusals)])
    )


def _actual_problem(declaration: Declaration, call: Call) -> Problem:
    """What callbacks see: the key's own values, with no bucketing."""
    problem: Problem = {}
    for name in declaration.keying.names:
        if name not in call.named:
            raise Error(
                f"`key` of {declaration.name} names {name!r}, which is no argument. "
                f"{did_you_mean(name, call.named)}"
            )
        if array := call.arrays.get(name):
            problem |= {name: array.shape, f"{name}.order": array.order}
        else:
            value = call.named[name]
            problem[name] = (
                plain(value) if isinstance(value, numbers.Real) and math.isfinite(value) else value
            )
    for name in call.open:
        problem[f"{name}.dtype"] = call.arrays[name].dtype
        if (order := call.arrays[name].order) != "C":
            problem[f"{name}.order"] = order
    for name, value in call.named.items():
        if name not in call.arrays and (held := arrays_in(value)):
            dtypes = [str(each.dtype).removeprefix("torch.") for each in held]
            is_listed = len(set(dtypes)) > 1 and len(dtypes) <= _MOST_LISTED_DTYPES
            problem[f"{name}.dtype"] = " ".join(dtypes if is_listed else dict.fromkeys(dtypes))
    return problem | dict(call.modes)


def _with_known_layout(declaration: Declaration, call: Call, actual: Problem, catalog: Catalog) -> Problem:
    """An array with an axis of 1 fits two orders: the one that its strides suggest, and the one in `actual`.

    A problem that has a decision is preferred, and then the suggested orders.
    """
    keying, orders = declaration.keying, {}
    for name in call.open:
        array, is_exact = call.arrays[name], name in keying.names and name not in keying.buckets
        if (
            1 in array.shape
            and not is_exact
            and (likely := full_order_of(array.shape, array.strides)) != array.order
        ):
            orders[name] = likely, array.order
    if not orders:
        return actual
    mixes = itertools.islice(itertools.product(*orders.values()), _MOST_LAYOUTS)
    problems = [_with_orders(actual, dict(zip(orders, each, strict=True))) for each in mixes]
    for problem in *problems, actual:
        subject = declaration.name, call.place.device.key, keying.bucketed(problem)
        if any(layer.decisions(*subject) for layer in catalog.layers):
            return problem
    return problems[0]


def _with_orders(problem: Problem, orders: Mapping[str, str]) -> Problem:
    """C order is left unsaid, unless the array is in the key."""
    changed = problem | {f"{name}.order": order for name, order in orders.items()}
    unsaid = {f"{name}.order" for name, order in orders.items() if order == "C" and name not in problem}
    return {name: value for name, value in changed.items() if name not in unsaid}


def can_be_tried(configs: Configs) -> bool:
    """False if it has tensors without memory, on which nothing can be checked or timed."""
    lacking = _without_memory(tuple(configs.call.named.values()))
    # Fake and meta tensors compute nothing, so no speed is lost on them.
    if real := [each for each in lacking if not each.is_meta and not hasattr(each, "fake_mode")]:
        kind = "tensor under a transform of torch.func" if is_transformed(real[0]) else type(real[0]).__name__
        warn_once(
            ("no memory", configs.name),
            f"{configs.name} was given a {kind}, which cannot be copied for trials, so its default config "
            "runs. To have it tuned, pass plain tensors.",
        )
    return not lacking


def require_memory_in(named: Mapping[str, Any]) -> None:
    for name, value in named.items():
        for tensor in _without_memory((value,)):
            require_memory(tensor, name)


def _without_memory(values: tuple[Any, ...]) -> list[Any]:
    if "torch" not in sys.modules:
        return []
    return [each for value in values for each in arrays_in(value) if is_tensor(each) and not has_memory(each)]


def _untransformed(arguments: Any) -> Any:
    """Python functions can run under `torch.func`, so they are tuned on the tensors inside its wrappers."""
    torch, inner = sys.modules["torch"], dict[int, Any]()  # A tensor that is passed twice stays one.
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda each: inner.setdefault(id(each), untransformed(each)), arguments
    )
