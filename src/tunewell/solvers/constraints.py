"""Lets the warm path tell by itself which configs a new size allows, where `where` is simple enough."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from tunewell.core.domain import Outline
from tunewell.core.expressions import Expression, scope_of

_MOST_TESTS = 24  # for one argument

Test = Callable[[Any], Hashable]


def tests_by_argument(outlines: Iterable[Outline]) -> dict[str, Test]:
    """For each argument that constraints read only beside parameters: what they all give for its value.

    Two values with one answer allow the same configs.
    """
    cases: dict[str, list[tuple[Expression, dict[str, Any]]]] = {}
    entangled: set[str] = set()
    for outline in outlines:
        for constraint in outline.constraints:
            if not isinstance(constraint, Expression):
                return {}  # A function may read anything.
            parameters = sorted(constraint.names & outline.parameters.keys())
            values = [outline.parameters[name].values for name in parameters]
            arguments = constraint.free_names(parameters)
            if len(arguments) != 1 or math.prod(map(len, values)) > _MOST_TESTS:
                entangled |= constraint.names
                continue
            cases.setdefault(arguments[0], []).extend(
                (constraint, scope_of(dict(zip(parameters, each, strict=True))))
                for each in itertools.product(*values)
            )
    return {
        name: _test(name, each)
        for name, each in cases.items()
        if name not in entangled and len(each) <= _MOST_TESTS
    }


def _test(name: str, cases: list[tuple[Expression, dict[str, Any]]]) -> Test:
    def test(value: Any) -> Hashable:
        number = value if type(value) is int or not hasattr(value, "item") else value.item()
        return tuple([bool(constraint({**scope, name: number})) for constraint, scope in cases])

    return test
