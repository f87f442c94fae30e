"""Running one given config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tunewell.backends.protocol import Watch
from tunewell.core.domain import SOLVER, Outline, Parameter, domain_of
from tunewell.core.errors import BuildError, Error, did_you_mean
from tunewell.core.hints import Unroll
from tunewell.core.records import Config, describe
from tunewell.runtime.declaration import Declaration, Member
from tunewell.runtime.request import Request
from tunewell.runtime.warm import Answer, WarmPath


def exact_path(declaration: Declaration, given: Mapping[str, Any]) -> WarmPath:
    """A value may be from outside the space, but the constraints hold: they may keep it in bounds."""
    member, own = config_of(declaration, given)
    config = {SOLVER: member.name, **own} if declaration.has_rivals else own
    alone = Outline(
        {name: Parameter(name, [value]) for name, value in own.items()},
        member.outline.constraints,
        None,
        None,
    )

    def answer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        request = Request(declaration, args, kwargs)
        if member not in request.calls:
            member.program.bind(args, kwargs)  # Says why it does not take them.
        if domain_of(alone, request.context, request.read).default() is None:
            raise Error(
                f"The config {describe(config)} breaks a constraint of {request}. Choose another, or loosen "
                "`where`."
            )
        try:
            return Answer(request, request.runnable(config))
        except BuildError as error:
            raise BuildError(
                f"The config {describe(config)} of {declaration.name} does not build:\n{error}"
            ) from None

    # The problem may choose the binary, through `constants`.
    return WarmPath(answer, lambda: Watch(frozenset(declaration.keying.names)))


def config_of(declaration: Declaration, given: Mapping[str, Any]) -> tuple[Member, Config]:
    """Whose config `given` is, and that member's own part, with stored values turned back into live ones."""
    if not isinstance(given, Mapping):
        raise Error(
            f"A config is a dict of parameter name to value, not {type(given).__name__}. It comes before "
            "the arguments."
        )
    config, members = dict(given), {member.name: member for member in declaration.members}
    solver = config.pop(SOLVER, None) if declaration.has_rivals else declaration.name
    if not isinstance(solver, str) or solver not in members:
        raise Error(
            f"A config of {declaration.name} needs a `solver`, and {solver!r} is none. "
            f"{did_you_mean(str(solver), members)}"
        )
    outline = members[solver].outline
    for name, value in config.items():
        if name not in outline.parameters:
            raise Error(f"{name!r} is no parameter of {solver}. {did_you_mean(name, outline.parameters)}")
        parameter = outline.parameters[name]
        if (position := parameter.position(value)) is not None:
            config[name] = parameter.values[position]
        elif parameter.hint and not (parameter.hint is Unroll and (value is None or type(value) is int)):
            raise Error(f"{value!r} is no value of the hint {name}. Choose from {list(parameter.values)}.")
    needed = [name for name in outline.parameters if all(name in each for each in outline.listed or ())]
    if missing := [name for name in needed if name not in config]:
        raise Error(f"The config lacks {', '.join(missing)}. Give a value for each parameter of {solver}.")
    return members[solver], config
