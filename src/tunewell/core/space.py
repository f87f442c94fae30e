"""`tw.Space`: how users declare a kernel's parameters, their values, and the constraints between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tunewell.core.domain import Outline, Parameter, distinct_values
from tunewell.core.errors import Error, did_you_mean
from tunewell.core.expressions import Constraint, Expression
from tunewell.core.records import Config

Where = str | Callable[[Mapping[str, Any]], object]


class Space:
    """The configs of a kernel: every combination of `params` that meets `where`.

    `where` holds Python expressions over parameters, arguments and `device`, or functions of one
    such mapping. `default` is the config to use when nothing better is known; a parameter that it
    leaves out takes its first value.
    """

    def __init__(
        self,
        params: Mapping[str, Iterable[Any]],
        *,
        where: Where | Iterable[Where] = (),
        default: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(params, Mapping):
            raise Error(
                "tw.Space takes a dict of parameter name to values, such as {'BLOCK': [64, 128]}. "
                "For a list of configs, use tw.Space.of."
            )
        parameters = {name: Parameter(name, values) for name, values in params.items()}
        self._outline = Outline(parameters, _constraints(where), _default(parameters, default), None)

    @classmethod
    def of(cls, configs: Iterable[Mapping[str, Any]]) -> Space:
        """The space of exactly these configs. The first is the default."""
        listed = list(configs) if isinstance(configs, Iterable) else [configs]
        if not listed:
            raise Error("tw.Space.of got no configs, so the space is empty. Give it at least one.")
        if not all(isinstance(config, Mapping) for config in listed):
            raise Error("tw.Space.of takes a list of dicts, such as [{'BLOCK': 64}, {'BLOCK': 128}].")
        names = dict.fromkeys(itertools.chain.from_iterable(listed))
        columns = {name: [config[name] for config in listed if name in config] for name in names}
        space = cls(
            {
                name: (float not in map(type, column) and distinct_values(column)) or column
                for name, column in columns.items()
            }
        )
        space._outline = space._outline._replace(listed=[dict(config) for config in listed])
        return space

    def __repr__(self) -> str:
        if self._outline.listed is not None:
            return f"Space.of(<{len(self._outline.listed)} configs>)"
        return f"Space({ {name: list(each.values) for name, each in self._outline.parameters.items()} })"


def outline_of(space: Space) -> Outline:
    if not isinstance(space, Space):
        raise Error(
            f"Expected a tw.Space, not a {type(space).__name__}. Write tw.Space({{'BLOCK': [64, 128]}})."
        )
    return space._outline


def _constraints(where: Where | Iterable[Where]) -> tuple[Constraint, ...]:
    several = isinstance(where, Iterable) and not isinstance(where, str)
    constraints: list[Constraint] = []
    for each in where if several else [where]:  # type: ignore[union-attr]
        if isinstance(each, str):
            constraints.append(Expression(each, "constraint"))
        elif callable(each):
            constraints.append(each)
        else:
            raise Error(f"`where` takes expressions, such as 'BM * BN <= 4096', or functions, not {each!r}.")
    return tuple(constraints)


def _default(parameters: dict[str, Parameter], given: Mapping[str, Any] | None) -> Config | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise Error(f"`default` must be a dict of parameter name to value, not {given!r}.")
    default = {name: parameter.values[0] for name, parameter in parameters.items()}
    for name, value in given.items():
        if name not in parameters:
            raise Error(f"`default` names {name!r}, which is no parameter. {did_you_mean(name, parameters)}")
        if (position := parameters[name].position(value)) is None:
            raise Error(f"The default {name}={value!r} is not among that parameter's values. Add it to them.")
        default[name] = parameters[name].values[position]
    return default
