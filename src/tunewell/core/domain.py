"""A space's parameters, and its domain: the configs that are valid for one call on one device.

Searches work on points, tuples with the position of each parameter's value, so that no space is
ever listed unless it is small.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tunewell.core.errors import Error
from tunewell.core.expressions import Constraint, Expression, scope_of
from tunewell.core.hints import Hint
from tunewell.core.records import Config, canonical, plain

if TYPE_CHECKING:
    from random import Random

Point = tuple[int, ...]
ABSENT = -1  # The position of a parameter that this config does not have.
SOLVER = "solver"
MOST_VALUES = 1_000_000

_WALKED_IN_FULL = 2**21  # No walk gives up on a space with at most this many combinations.
_WALK_STEPS = 200_000  # Values to try before a walk through a large space gives up.
_DIVE_STEPS = 2_000
_DRAWS_FOR_EACH = 30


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
        if (distinct := distinct_values(values)) is None:
            return list(map(self.position, values))
        return list(map({value: self.position(value) for value in distinct}.__getitem__, values))


def _text(value: Any) -> str:
    return str(value) if type(value) is int else canonical(plain(value))


def _are_alike(one: Any, other: Any) -> bool:
    """1 equals 1.0, and 0.0 equals -0.0, but a kernel may not take them alike."""
    return bool(one == other) and (
        not isinstance(one, numbers.Real | tuple | list) or repr(one) == repr(other)
    )


def distinct_values(values: Sequence[Any]) -> list[Any] | None:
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


class Outline(NamedTuple):
    """What a `Space` holds. It is apart so that none of it is public."""

    parameters: dict[str, Parameter]
    constraints: tuple[Constraint, ...]
    default: Config | None
    listed: list[Config] | None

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
        return self._replace(constraints=tuple(kept))


class Domain(ABC):
    parameters: dict[str, Parameter]

    @abstractmethod
    def allows(self, point: Point) -> bool:
        """Whether the point is in the space and meets its constraints."""

    @abstractmethod
    def listing(self, limit: float) -> list[Point] | None:
        """Every valid point, in the space's order. None if they are over `limit`, or slow to find."""

    @abstractmethod
    def sample(self, count: int, rng: Random) -> list[Point]:
        """Up to `count` different valid points, drawn at random."""

    @abstractmethod
    def default(self) -> Point | None:
        """The space's default if it is valid here, else the first valid point, if there is one."""

    def config(self, point: Point) -> Config:
        pairs = zip(self.parameters.items(), point, strict=True)
        return {
            name: parameter.values[position] for (name, parameter), position in pairs if position != ABSENT
        }

    def point(self, config: Mapping[str, Any]) -> Point | None:
        """The point of a live or stored config. None if it has a foreign name or value."""
        if not config.keys() <= self.parameters.keys():
            return None
        point = []
        for name, parameter in self.parameters.items():
            position = parameter.position(config[name]) if name in config else ABSENT
            if position is None:
                return None
            point.append(position)
        return tuple(point)

    def columns(self, configs: Sequence[Mapping[str, Any]]) -> list[list[int | None]]:
        """For each parameter, its position in each config: ABSENT if left out, None for a foreign value."""
        columns = []
        for name, parameter in self.parameters.items():
            try:
                columns.append(parameter.positions_of(list(map(operator.itemgetter(name), configs))))
            except KeyError:
                present = iter(parameter.positions_of([config[name] for config in configs if name in config]))
                columns.append([next(present) if name in config else ABSENT for config in configs])
        return columns

    def valid_point(self, config: Mapping[str, Any]) -> Point | None:
        point = self.point(config)
        return point if point is not None and self.allows(point) else None

    def _one_drawn(self) -> list[Point]:
        """A valid point of a space too large to list, the same each time. Empty if none is found."""
        from random import Random  # A stored call never gets here, and is spared the import.

        return self.sample(1, Random(0))


def domain_of(outline: Outline, context: Mapping[str, Any], read: set[str] | None = None) -> Domain:
    """The domain for `context`: arguments and `device`. `read` gains the names that constraints use."""
    if outline.listed is not None:
        return _Listed(outline.parameters, outline.listed)
    return _Grid(outline, context, set() if read is None else read)


class Narrowed(Domain):
    """The points of another domain whose configs pass a test."""

    def __init__(self, whole: Domain, passes: Callable[[Config], bool]) -> None:
        self.parameters, self._whole = whole.parameters, whole
        self._passes = functools.cache(lambda point: passes(whole.config(point)))

    def allows(self, point: Point) -> bool:
        return self._whole.allows(point) and self._passes(point)

    def listing(self, limit: float) -> list[Point] | None:
        if (points := self._whole.listing(max(limit, _WALK_STEPS // 20))) is None:
            return None
        passing = list(itertools.islice(filter(self._passes, points), int(min(limit, len(points))) + 1))
        return passing if len(passing) <= limit else None

    def sample(self, count: int, rng: Random) -> list[Point]:
        passing: list[Point] = []
        for drawn in 2 * count, max(_DRAWS_FOR_EACH * count, _DIVE_STEPS):
            passing = list(itertools.islice(filter(self._passes, self._whole.sample(drawn, rng)), count))
            if len(passing) == count:
                break
        return passing

    def default(self) -> Point | None:
        if (point := self._whole.default()) is None or self._passes(point):
            return point
        listed = self._whole.listing(_WALK_STEPS // 20)
        return next(filter(self._passes, listed or self._one_drawn()), None)


class _Listed(Domain):
    def __init__(self, parameters: dict[str, Parameter], configs: Sequence[Config]) -> None:
        self.parameters = parameters
        points: Iterable[Any] = zip(*self.columns(configs), strict=True) if parameters else [()]
        self._allowed: dict[Point, None] = dict.fromkeys(points)
        self._points = list(self._allowed)

    def allows(self, point: Point) -> bool:
        return point in self._allowed

    def listing(self, limit: float) -> list[Point] | None:
        return list(self._points) if len(self._points) <= limit else None

    def sample(self, count: int, rng: Random) -> list[Point]:
        return rng.sample(self._points, min(count, len(self._points)))

    def default(self) -> Point | None:
        return self._points[0]


class _Grid(Domain):
    def __init__(self, outline: Outline, context: Mapping[str, Any], read: set[str]) -> None:
        self.parameters = outline.parameters
        self._default = outline.default
        self._names = list(self.parameters)
        self._values = [parameter.values for parameter in self.parameters.values()]
        self._scope = scope_of(context) if outline.constraints else {}
        self._view = _View(self._scope, read)
        # A constraint is tested as soon as its last parameter has a value, which prunes whole branches.
        self._due: list[list[Constraint]] = [[] for _ in range(len(self._names) + 1)]
        for constraint in outline.constraints:
            depth = len(self._names)
            if isinstance(constraint, Expression):
                constraint.require_names([*self._names, *context])
                read |= constraint.names
                depth = max(
                    (at + 1 for at, name in enumerate(self._names) if name in constraint.names), default=0
                )
            self._due[depth].append(constraint)
        self._constraints = list(itertools.chain.from_iterable(self._due))
        self._combinations = math.prod(map(len, self._values))
        self._all: list[Point] | None = None

    def allows(self, point: Point) -> bool:
        if ABSENT in point:
            return False
        for name, values, position in zip(self._names, self._values, point, strict=True):
            self._scope[name] = values[position]
        return self._meets(self._constraints)

    def listing(self, limit: float) -> list[Point] | None:
        if self._all is None:
            if not self._constraints and self._combinations > limit:
                return None
            points: list[Point] = []
            for point in self._walk(self._steps(20 * limit), None):
                if point is None or len(points) >= limit:
                    return None
                points.append(point)
            self._all = points
        return list(self._all) if len(self._all) <= limit else None

    def sample(self, count: int, rng: Random) -> list[Point]:
        found: dict[Point, None] = {}
        sizes = [len(values) for values in self._values]
        for _ in range(_DRAWS_FOR_EACH * count if self._all is None else 0):
            point = tuple([int(rng.random() * size) for size in sizes])
            if point not in found and self.allows(point):
                found[point] = None
                if len(found) == count:
                    return list(found)
        # The constraints are tight, or the space is small.
        if (points := self.listing(_WALK_STEPS // 20) if self._all is None else self._all) is not None:
            return rng.sample(points, min(count, len(points)))
        steps = iter(range(2 * _WALK_STEPS))
        while len(found) < count and next(steps, None) is not None:
            if (dived := next(self._walk(itertools.islice(steps, _DIVE_STEPS), rng), None)) is not None:
                found[dived] = None
        return list(found)

    def default(self) -> Point | None:
        if self._default is not None and (point := self.valid_point(self._default)) is not None:
            return point
        for point in self._walk(self._steps(0), None):
            return point if point is not None else next(iter(self._one_drawn()), None)
        return None

    def _steps(self, at_least: float) -> Iterator[int]:
        if self._combinations <= _WALKED_IN_FULL or at_least == math.inf:
            return itertools.count()
        return iter(range(max(_WALK_STEPS, int(at_least))))

    def _walk(self, steps: Iterator[int], rng: Random | None) -> Iterator[Point | None]:
        """Valid points, depth first, shuffled by `rng`. A last None says that `steps` ran out."""
        if not self._meets(self._due[0]):
            return
        if not self._names:
            yield ()
            return
        point = [0] * len(self._names)
        stack = [self._positions(0, rng)]
        while stack:
            depth = len(stack) - 1
            name, values, due = self._names[depth], self._values[depth], self._due[depth + 1]
            for point[depth] in stack[-1]:
                if next(steps, None) is None:
                    yield None
                    return
                self._scope[name] = values[point[depth]]
                if due and not self._meets(due):
                    continue
                if depth + 1 < len(point):
                    stack.append(self._positions(depth + 1, rng))
                    break
                yield tuple(point)
            else:
                stack.pop()

    def _positions(self, depth: int, rng: Random | None) -> Iterator[int]:
        size = len(self._values[depth])
        if rng is None:
            return iter(range(size))
        # A stride with no factor in common with the size visits each position once, at no cost up front.
        start, stride = rng.randrange(size), rng.randrange(size) + 1
        while math.gcd(stride, size) != 1:
            stride += 1
        return ((start + step * stride) % size for step in range(size))

    def _meets(self, constraints: list[Constraint]) -> bool:
        for constraint in constraints:
            if not (
                constraint(self._scope) if type(constraint) is Expression else self._view.test(constraint)
            ):
                return False
        return True


class _View(Mapping[str, Any]):
    """What a constraint function sees. It notes the names read, since the warm path must watch them."""

    def __init__(self, scope: dict[str, Any], read: set[str]) -> None:
        self._scope, self._read = scope, read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._scope[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._scope if name != "__builtins__")

    def __len__(self) -> int:
        return len(self._scope) - 1

    def test(self, function: Any) -> object:
        try:
            return function(self)
        except Exception as error:
            raise Error(
                f"The constraint {getattr(function, '__qualname__', function)} raised {error!r}. "
                f"It must take one mapping, which holds: {', '.join(self)}."
            ) from error


class Rivals(Domain):
    """Several kernels' domains as one. The parameter `solver` says whose config a point is."""

    def __init__(self, members: Mapping[str, Domain]) -> None:
        self._members = dict(members)
        pooled: dict[str, list[Any]] = {SOLVER: list(members)}
        for domain in members.values():
            for name, parameter in domain.parameters.items():
                pooled.setdefault(name, []).extend(parameter.values)
        self.parameters = {name: Parameter(name, values) for name, values in pooled.items()}

    def allows(self, point: Point) -> bool:
        config = self.config(point)
        return SOLVER in config and self._members[config.pop(SOLVER)].valid_point(config) is not None

    def listing(self, limit: float) -> list[Point] | None:
        points: list[Point] = []
        for solver, domain in self._members.items():
            if (own := domain.listing(limit - len(points))) is None:
                return None
            points += self._pooled(solver, own)
        return points

    def sample(self, count: int, rng: Random) -> list[Point]:
        # Solvers take turns, or one with few configs would hardly ever be drawn.
        drawn = [self._pooled(solver, domain.sample(count, rng)) for solver, domain in self._members.items()]
        rng.shuffle(drawn)
        return [point for turn in itertools.zip_longest(*drawn) for point in turn if point is not None][
            :count
        ]

    def default(self) -> Point | None:
        return next(iter(self.defaults()), None)

    def defaults(self) -> list[Point]:
        """The default of each solver that applies."""
        found = ((solver, domain.default()) for solver, domain in self._members.items())
        return [self._pooled(solver, [point])[0] for solver, point in found if point is not None]

    def _pooled(self, solver: str, points: list[Point]) -> list[Point]:
        pooled = (self.point({SOLVER: solver, **self._members[solver].config(point)}) for point in points)
        return [point for point in pooled if point is not None]
