"""Running one given config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tunewell.backends.protocol import Watch
from tunewell.catalog.layers import Catalog
from tunewell.core.domain import SOLVER, Outline, Parameter, domain_of
from tunewell.core.errors import BuildError, Error, did_you_mean
from tunewell.core.hints import Flags, Unroll
from tunewell.core.records import Config, describe
from tunewell.runtime.warm import WarmPath
from tunewell.solvers.checker import Answer
from tunewell.solvers.configs import Configs, Offer
from tunewell.solvers.declaration import Declaration, Solver


def exact_path(declaration: Declaration, given: Mapping[str, Any]) -> WarmPath:
    # The problem may choose the binary, through `constants`.
    watch = Watch(frozenset(declaration.keying.names))
    return WarmPath(declaration, exact_answer(declaration, given), lambda: watch)


def exact_answer(declaration: Declaration, given: Mapping[str, Any]) -> Callable[[Configs, Catalog], Answer]:
    """A value may be from outside the space, but the constraints hold: they may keep it in bounds."""
    solver, own = config_of(declaration, given)
    config = {SOLVER: solver.name, **own} if declaration.has_rivals else own
    alone = Outline(
        {name: Parameter(name, [value]) for name, value in own.items()},
        solver.outline.constraints,
        None,
        None,
    )

    def answer(configs: Configs, catalog: Catalog) -> Answer:
        if solver not in configs.calls:
            solver.program.bind(configs.call.args, configs.call.kwargs)  # It says why it does not take them.
        if domain_of(alone, configs.context, configs.read).default() is None:
            raise Error(
                f"The config {describe(config)} breaks a constraint of {configs}. Choose another, or loosen "
                "`where`."
            )
        try:
            return Answer(Offer(config, "given"), configs.runnable(config, catalog))
        except BuildError as error:
            raise BuildError(
                f"The config {describe(config)} of {declaration.name} does not build:\n{error}"
            ) from None

    return answer


def config_of(declaration: Declaration, given: Mapping[str, Any]) -> tuple[Solver, Config]:
    """Whose config `given` is, and that solver's own part, with stored values turned back into live ones."""
    if not isinstance(given, Mapping):
        raise Error(
            f"A config is a dict of parameter name to value, not {type(given).__name__}. It comes before "
            "the arguments."
        )
    config, solvers = dict(given), {each.name: each for each in declaration.solvers}
    solver = config.pop(SOLVER, None) if declaration.has_rivals else declaration.name
    if not isinstance(solver, str) or solver not in solvers:
        raise Error(
            f"A config of {declaration.name} needs a `solver`, and {solver!r} is none. "
            f"{did_you_mean(str(solver), solvers)}"
        )
    outline = solvers[solver].outline
    for name, value in config.items():
        if name not in outline.parameters:
            raise Error(f"{name!r} is no parameter of {solver}. {did_you_mean(name, outline.parameters)}")
        parameter = outline.parameters[name]
        if (position := parameter.position(value)) is not None:
            config[name] = parameter.values[position]
        elif parameter.hint and not (parameter.hint is Unroll and (value is None or type(value) is int)):
            kind = "flags" if parameter.hint is Flags else "hint"
            raise Error(f"{value!r} is no value of the {kind} {name}. Choose from {list(parameter.values)}.")
    needed = [name for name in outline.parameters if all(name in each for each in outline.listed or ())]
    if missing := [name for name in needed if name not in config]:
        raise Error(f"The config lacks {', '.join(missing)}. Give a value for each parameter of {solver}.")
    return solvers[solver], config
