"""A space: the parameters of a kernel, their values, and the constraints between them."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunewell.core.errors import Error, did_you_mean
from tunewell.core.expressions import Constraint, Expression
from tunewell.core.hints import Hint
from tunewell.core.values import Config, canonical, plain

Where = str | Callable[[Mapping[str, Any]], object]

MOST_VALUES = 1_000_000


class Parameter:
    """One parameter's values, each of which can be found from its stored form."""

    def __init__(self, name: str, values: Iterable[Any]) -> None:
        if not isinstance(name, str) or not name:
            raise Error(f"A parameter's name must be a string, not {name!r}.")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise Error(f"Parameter {name!r} needs a list of values. For one value, write [{values!r}].")
        self.hint = type(values) if isinstance(values, Hint) else None
        if isinstance(values, set | frozenset):
            values = sorted(values, key=_value_order)  # A set's own order changes between processes.
        found: dict[str, Any] = {}
        for count, value in enumerate(values):
            if count == MOST_VALUES:
                raise Error(f"Parameter {name!r} has over {MOST_VALUES:,} values. Use a coarser step.")
            value = _python_scalar(value)
            earlier = found.setdefault(_text(value), value)
            if earlier is not value and value == value and not _are_alike(earlier, value):
                raise Error(
                    f"Two values of parameter {name!r}, {earlier!r} and {value!r}, would both be stored as "
                    f"{plain(earlier)!r}. Leave one out, or give them different names."
                )
        if not found:
            raise Error(f"Parameter {name!r} has no values, so the space is empty. Give it at least one.")
        self.values = tuple(found.values())
        self.positions = {text: position for position, text in enumerate(found)}

    def position(self, value: Any) -> int | None:
        """Where `value`, live or stored, stands among the values."""
        try:
            return self.positions.get(_text(value))
        except Error:
            return None

    def positions_of(self, values: Sequence[Any]) -> list[int | None]:
        """The `position` of each value, quickly for a long column with few different values."""
        if (distinct := _distinct(values)) is None:
            return list(map(self.position, values))
        return list(map({value: self.position(value) for value in distinct}.__getitem__, values))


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
                name: (float not in map(type, column) and _distinct(column)) or column
                for name, column in columns.items()
            }
        )
        space._outline.listed = [dict(config) for config in listed]
        return space

    def __repr__(self) -> str:
        if self._outline.listed is not None:
            return f"Space.of(<{len(self._outline.listed)} configs>)"
        return f"Space({ {name: list(each.values) for name, each in self._outline.parameters.items()} })"


class Outline:
    """What a `Space` holds. It is apart so that none of it is public."""

    def __init__(
        self,
        parameters: dict[str, Parameter],
        constraints: tuple[Constraint, ...],
        default: Config | None,
        listed: list[Config] | None,
    ) -> None:
        self.parameters = parameters
        self.constraints = constraints
        self.default = default
        self.listed = listed

    def constrained_by(self, arguments: Iterable[str]) -> set[str]:
        """The parameters whose valid values may depend on these arguments."""
        names: set[str] = set()
        for each in self.constraints:
            if not isinstance(each, Expression):
                return set(self.parameters)
            names |= each.names if not each.names.isdisjoint(arguments) else set()
        return names & self.parameters.keys()

    def reading_only(self, arguments: Iterable[str]) -> Outline:
        """Without the constraints that may need other arguments than these."""
        known = {*self.parameters, *arguments, "device"}
        kept = [
            each for each in self.constraints if isinstance(each, Expression) and not each.free_names(known)
        ]
        return Outline(self.parameters, tuple(kept), self.default, self.listed)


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


def _text(value: Any) -> str:
    return str(value) if type(value) is int else canonical(plain(value))


def _are_alike(one: Any, other: Any) -> bool:
    """1 equals 1.0, and 0.0 equals -0.0, but a kernel may not take them alike."""
    return bool(one == other) and (
        not isinstance(one, numbers.Real | tuple | list) or repr(one) == repr(other)
    )


def _distinct(values: Sequence[Any]) -> list[Any] | None:
    """`values` without repeats. None if `==` might join two that are stored apart, as True and 1 are."""
    kinds = set(map(type, values)) - {str, type(None)}
    numeric = all(kind in (int, float) or _is_numpy_integer(kind) for kind in kinds)
    return list(dict.fromkeys(values)) if numeric or kinds == {bool} else None


def _is_numpy_integer(kind: type) -> bool:
    return kind.__module__ == "numpy" and issubclass(kind, numbers.Integral)


def _python_scalar(value: Any) -> Any:
    from_numpy = type(value).__module__ == "numpy" and hasattr(value, "item") and value.shape == ()
    return value.item() if from_numpy else value


def _value_order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (-float("inf"), _text(value))
