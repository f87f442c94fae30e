"""Looks at what the compiler made of a config."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tunewell.core.errors import BuildError, Error, Starved
from tunewell.core.records import Problem, describe
from tunewell.runtime.exact import config_of
from tunewell.solvers.declaration import Declaration, with_tuples

if TYPE_CHECKING:
    from tunewell.toolchain.assembly.output import Output


@dataclass(frozen=True)
class Inspection:
    """What the compiler made of one config."""

    assembly: str = field(repr=False)  # PTX for CUDA. Empty if the driver shows none.
    resources: dict[str, Any]  # `registers`, `spills`, `shared_memory` and `calls`. None where unknown.
    hints: dict[str, bool]  # Whether each took effect. One that nobody can judge is left out.
    reasons: dict[str, str]  # For each hint: what was seen, and the compiler's words.


def inspect(
    declaration: Declaration, config: Mapping[str, Any], problem: Mapping[str, Any] | None
) -> Inspection:
    from tunewell.toolchain.assembly.hints import judge

    solver, own = config_of(declaration, config)
    actual = _actual(declaration, problem)
    if not (program := solver.program).has_binaries:
        raise Error(
            f"{solver.name} is not compiled by tunewell, so it has no assembly to inspect. Only C, Fortran, "
            "CUDA, HIP and OpenCL sources have."
        )
    shelf = declaration.catalog().shelf()
    try:
        output = program.listing(own, actual, shelf)
    except BuildError as error:
        raise type(error)(
            f"The config {describe(config)} of {declaration.name} does not build:\n{error}"
        ) from None
    except Error as error:
        if isinstance(error.__cause__, KeyError) and not actual:
            raise Error(f"{error} Give `problem`, with {', '.join(declaration.keying.names)}.") from None
        raise

    def otherwise(name: str, value: Any) -> Output | None:
        try:
            return program.listing({**own, name: value}, actual, shelf)
        except Starved:
            raise
        except BuildError:
            return None

    verdicts = {
        name: judge(name, hint, value, output, functools.partial(otherwise, name), program.bare_texts)
        for name, value in own.items()
        if (hint := solver.outline.parameters[name].hint)
    }
    return Inspection(
        output.assembly,
        output.resources(),
        {name: each.took_effect for name, each in verdicts.items() if each.took_effect is not None},
        {name: each.reason for name, each in verdicts.items()},
    )


def _actual(declaration: Declaration, problem: Mapping[str, Any] | None) -> Problem:
    if not isinstance(problem, Mapping | None):
        raise Error(f"A problem is a dict such as {{'n': 1024}}, not {type(problem).__name__}.")
    declaration.require_in_key(problem or ())
    return with_tuples(dict(problem or {}))
