"""Arguments for a problem that nobody is calling with: from `inputs`, or made up to what a miss recorded."""

from __future__ import annotations

import contextlib
import importlib
import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tunewell.catalog.layers import Catalog
from tunewell.core.arrays import HOST
from tunewell.core.call import Call, Place
from tunewell.core.domain import Domain, domain_of
from tunewell.core.errors import Error, did_you_mean
from tunewell.core.options import current_options
from tunewell.core.records import Problem, canonical, describe
from tunewell.runtime.problem import bind
from tunewell.runtime.tunable import Tunable
from tunewell.solvers.configs import Configs
from tunewell.solvers.declaration import Declaration, Solver, with_tuples

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class NeedsInputs(Error):
    """Arguments cannot be made up for this kernel."""


def problem_names(kernel: Tunable) -> list[str]:
    """What a problem may give: the key, and the dtypes and orders of arrays."""
    declaration = kernel._declaration
    arguments = dict.fromkeys([*declaration.keying.names, *declaration.solvers[0].program.names])
    return [
        *declaration.keying.names,
        *(f"{name}.{part}" for name in arguments for part in ("dtype", "order")),
    ]


def require_tunable(kernel: Tunable, problem: Problem, layout: Mapping[str, Any] | None = None) -> None:
    """What can be told before any argument is made."""
    declaration = kernel._declaration
    for name in problem if layout is None else ():
        if name not in declaration.keying.names and name not in (known := problem_names(kernel)):
            raise Error(
                f"{name!r} is not in the key of {kernel.name}. "
                f"{did_you_mean(name, declaration.keying.names or known)}"
            )
    if missing := [name for name in declaration.keying.names if name not in problem]:
        raise Error(
            f"The problem {describe(problem)} lacks {', '.join(missing)}. Give each name in the key of "
            f"{kernel.name}."
        )
    declaration.keying.bucketed(with_tuples(problem))
    if declaration.callbacks.inputs is None and layout is None:
        raise NeedsInputs(
            f"{kernel.name} has no `inputs`, so its arguments cannot be made from a problem. "
            "Declare it with inputs=lambda problem: (...), a tuple of arguments."
        )


def arguments_for(kernel: Tunable, problem: Problem, layout: Mapping[str, Any] | None = None) -> Arguments:
    """From `inputs`, or else made up to a miss's `layout`."""
    require_tunable(kernel, problem, layout)
    declaration, layout = kernel._declaration, layout or {}
    names = declaration.solvers[0].program.names
    if (inputs := declaration.callbacks.inputs) is None:
        made = {name: _made_up(kernel, name, layout) for name in layout}
        return tuple([made.pop(name) for name in names if name in made]), made
    try:
        arguments = inputs(with_tuples(problem))
    except Exception as error:
        raise Error(
            f"`inputs` of {kernel.name} raised {error!r} for the problem {describe(problem)}. Correct one "
            "of them."
        ) from error
    if not isinstance(arguments, tuple | list):
        raise Error(
            f"`inputs` of {kernel.name} must return a tuple of arguments, not {type(arguments).__name__}."
        )
    # A tuple has no place for keywords, so those come from the miss.
    keywords = {
        name: _made_up(kernel, name, layout)
        for name, each in layout.items()
        if name not in names[: len(arguments)] and (not isinstance(each, dict) or "replay" in each)
    }
    return tuple(arguments), keywords


def configs_for(
    kernel: Tunable, problem: Problem, layout: Mapping[str, Any] | None = None, catalog: Catalog | None = None
) -> Configs:
    """For a call that has this problem."""
    declaration = kernel._declaration
    configs = bind(declaration, *arguments_for(kernel, problem, layout), catalog or declaration.catalog())
    asked = declaration.keying.bucketed(configs.call.actual | with_tuples(problem))
    if wrong := [
        name
        for name in configs.call.problem
        if canonical(asked[name]) != canonical(configs.call.problem[name])
    ]:
        made = describe({name: configs.call.actual[name] for name in wrong})
        raise NeedsInputs(
            f"For the problem {describe(problem)}, `inputs` of {kernel.name} made arguments with {made}. "
            "Make it follow the problem that it is given."
        )
    return configs


def configs_without_arguments(
    declaration: Declaration, problem: Problem, place: Place | None = None
) -> Configs:
    """For a command that only looks up. `place` need not be on this machine."""
    names = declaration.keying.names
    declaration.require_in_key(problem)
    for name in names:
        if name not in problem:
            raise Error(f"The problem lacks {name}. Give each name in the key of {declaration.name}.")
    scalars = {name: problem[name] for name in names if not isinstance(problem[name], list | tuple)}
    actual, place = with_tuples(problem), place or declaration.solvers[0].program.place()
    call = Call((), {}, scalars, {}, place=place, actual=actual, problem=declaration.keying.bucketed(actual))
    return _KeyOnly(declaration, call, dict.fromkeys(declaration.solvers, call))


class _KeyOnly(Configs):
    """Constraints that need more than the key's scalars are taken to hold. Nothing can be built from it."""

    def _domain_of(self, solver: Solver) -> Domain:
        return domain_of(solver.outline.reading_only(self.call.named), self.context, self.read)


def device_for(kernel: Tunable, problem: Problem, layout: Mapping[str, Any] | None = None) -> str:
    """Where this process would tune the problem. A Python kernel's device is where its arguments are."""
    programs = [solver.program for solver in kernel._declaration.solvers]
    if layout is None:
        may_use_gpu = "torch" in sys.modules or "cupy" in sys.modules
    else:
        may_use_gpu = any(
            isinstance(each, dict) and each.get("place", HOST) != HOST for each in layout.values()
        )
    if may_use_gpu and not all(program.runs_in_worker for program in programs):
        with contextlib.suppress(Error):
            return configs_for(kernel, problem, layout).device
    return programs[0].place().device.key


def _made_up(kernel: Tunable, name: str, layouts: Mapping[str, Any]) -> Any:
    if not isinstance(layout := layouts[name], dict):
        return float(layout) if layout in ("inf", "-inf", "nan") else layout
    program, dtype = kernel._declaration.solvers[0].program, str(layout.get("dtype"))
    kind = f"an array of {dtype}, which may be indices" if "dtype" in layout else f"a {layout.get('type')}"
    cause = f"is {kind}, and cannot be made up"
    try:
        if "replay" in layout and program.has_replay:
            return program.replay(name, layout)
        if "float" in dtype or "complex" in dtype:
            return _float_array(layout)
    except Exception as error:  # The log may say anything, and each array library has errors of its own.
        cause = f"cannot be made up ({error!r})"
    raise NeedsInputs(
        f"{kernel.name} needs `inputs=`, or its real arguments: its argument {name} {cause}. To tune it in "
        f"the program that met it: `{_command_that_tunes(layouts)}`."
    )


def _command_that_tunes(layouts: Mapping[str, Any]) -> str:
    """A Triton launch's record names the script, but never its arguments, which may be secret."""
    grid, rules = layouts.get("grid"), current_options().rules
    script = grid.get("script") if isinstance(grid, dict) else None
    words = ["tunewell", "run", "--mode", "tune", *(["--rules", rules] if rules else []), "python"]
    return f"{shlex.join(map(str, words + (script if isinstance(script, list) else ['PROGRAM.py'])))} ..."


def _float_array(layout: Mapping[str, Any]) -> Any:
    shape, strides = list(map(int, layout["shape"])), list(map(int, layout["strides"]))
    reaches = [max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True)]
    count, place = sum(map(abs, reaches)) + 1, layout.get("place", HOST)
    if place != "cuda" and 4 * count > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError(f"{count:,} elements are more than this machine holds")
    if layout.get("library") == "torch":
        torch = importlib.import_module("torch")
        values = torch.rand(count, device=place, generator=torch.Generator(place).manual_seed(0))
        return values.to(getattr(torch, layout["dtype"])).as_strided(shape, strides)
    if (dtype := np.dtype(layout["dtype"])).kind not in "fc":
        raise TypeError(f"{dtype} is no floating-point type")
    start, steps = -sum(min(reach, 0) for reach in reaches), [each * dtype.itemsize for each in strides]
    if place in (HOST, "opencl"):
        values = np.random.default_rng(0).random(count, np.float32).astype(dtype, copy=False)
        array = np.ndarray(shape, dtype, values.data, start * dtype.itemsize, steps)
        if place == HOST:
            return array
        from tunewell.backends.opencl.driver import on_device

        return on_device(array)
    cupy = importlib.import_module("cupy")
    values = cupy.random.default_rng(0).random(count, np.float32).astype(dtype, copy=False)
    return cupy.ndarray(shape, dtype, values[start:].data, tuple(steps))
