"""What a `Kernel` or an `Op` was declared with, and what follows from that once its sources are read."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunewell.backends.protocol import Program, Reading, Sensitivity, Source, Watch, declaring_module
from tunewell.catalog.layers import Catalog
from tunewell.check.evidence import Ledger
from tunewell.check.kind_numbers import Kinds
from tunewell.check.standard import Standard, Tolerance
from tunewell.core.arrays import SCALARS, is_tensor
from tunewell.core.domain import SOLVER, Outline
from tunewell.core.errors import ArgumentError, Error, did_you_mean
from tunewell.core.expressions import Expression
from tunewell.core.options import current_options, parsed, path_list
from tunewell.core.records import Build, Config, Problem, canonical, digest, plain
from tunewell.core.state import ForkSafeLock, lazy
from tunewell.toolchain.binaries import Shelf

Buckets = Mapping[str, Callable[[Any], Any]]

_LONGEST_IN_WORDS = 100


class Callbacks(NamedTuple):
    reference: Callable[..., Mapping[str, Any]] | None
    check: bool | Tolerance | Callable[..., object]
    inputs: Callable[[Problem], Sequence[Any]] | None
    work: Callable[[Problem], tuple[float, float]] | None
    tune_on_inputs: bool = False


class Keying:
    """The arguments whose values make a problem, and the buckets that let values share a decision."""

    def __init__(self, kernel: str, key: str | Iterable[str], bucket: Buckets | None) -> None:
        self._kernel = kernel
        self.names = tuple(
            dict.fromkeys([key] if isinstance(key, str) or not isinstance(key, Iterable) else key)
        )
        if not all(isinstance(name, str) for name in self.names):
            raise Error(f"`key` of {kernel} must list the names of arguments, such as ['n'], not {key!r}.")
        if not isinstance(bucket or {}, Mapping) or not all(map(callable, (bucket or {}).values())):
            raise Error(
                f"`bucket` of {kernel} must map names to functions, such as {{'n': tw.pow2}}, not {bucket!r}."
            )
        self.buckets = dict(bucket or {})
        for name in self.buckets:
            if name not in self.names:
                raise Error(
                    f"`bucket` of {kernel} names {name!r}, which is not in `key`. "
                    f"{did_you_mean(name, self.names)}"
                )

    def bucketed(self, actual: Problem) -> Problem:
        problem = dict(actual)
        for name, bucket in self.buckets.items():
            try:
                problem[name] = bucket(actual[name])
            except Exception as error:
                raise Error(
                    f"The bucket of {name} raised {error!r} for {actual[name]!r}. "
                    "It is given the argument's value, or an array's shape."
                ) from error
        try:
            return as_stored(problem)
        except Error as error:
            raise ArgumentError(f"A `key` argument of {self._kernel} does not fit: {error}") from None


def as_stored(problem: Problem) -> Problem:
    """The problem as plain data, which a database can hold."""
    return {name: plain(_named(value)) for name, value in problem.items()}


def _named(value: Any) -> Any:
    """An array stands for its shape. A lambda stands for its code, since all lambdas have the same name."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, tuple | list):
        return list(map(_named, value))
    if isinstance(value, dict):
        return {name: _named(item) for name, item in value.items()}
    if (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim:
        return list(value.shape)
    function = getattr(value, "fn", value)  # Triton's decorators keep their function as `fn`.
    name = str(getattr(function, "__qualname__", ""))
    if callable(function) and ("<" in name or isinstance(value, functools.partial)):
        from tunewell.toolchain.python_code import code_digest

        return f"{name or 'partial'} {code_digest(value, with_data=False)[:12]}"
    return value


def with_tuples(problem: Problem) -> Problem:
    """A stored problem as callbacks see it, with each shape as a tuple."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in problem.items()}


class Solver:
    """One source with its space. Nothing is read before the first use."""

    def __init__(self, name: str, source: Source, outline: Outline, keying: Keying) -> None:
        self.name, self.outline, self.keying = name, outline, keying
        self.source = source
        source._paired(outline.parameters)
        self.shelf: Callable[[], Shelf]  # Its declaration sets it.
        self._program: Program | None = None
        self._reading = ForkSafeLock()
        self.variants: dict[object, Any] = {}  # Those that this process has run, by config and problem.

    @property
    def program(self) -> Program:
        if self._program is None:
            with self._reading:
                if self._program is None:
                    reading = Reading(self.name, self.outline.parameters, self.keying.names, self.shelf)
                    self._program = self.source._read(reading)
        return self._program

    @lazy
    def space(self) -> dict[str, str]:
        """The space in short texts, which `explain` compares. The order of values makes no difference."""
        outline = self.outline
        parts = {
            name: ", ".join(sorted(each.positions, key=lambda text: (len(text), text)))
            for name, each in outline.parameters.items()
        }
        if outline.listed is not None:
            parts["(configs)"] = digest(*sorted({canonical(plain(config)) for config in outline.listed}))[:16]
        if outline.constraints:
            parts["(where)"] = "; ".join(sorted(map(_constraint_text, outline.constraints)))
        return {
            name: text if len(text) <= _LONGEST_IN_WORDS else f"{text[:60]}... {digest(text)[:16]}"
            for name, text in parts.items()
        }


def _constraint_text(constraint: object) -> str:
    if isinstance(constraint, Expression):
        return constraint.text
    from tunewell.toolchain.python_code import portable_digest

    return f"function {portable_digest(constraint)[:16]}"


class Declaration:
    """A kernel is a list of solvers. A `Kernel` has one; an `Op` has rivals, and `solver` in its configs.

    `module` is the globals of the code that declares it, by default the caller's. `is_borrowed` is for a
    kernel that was written for a tuner which checks nothing.
    """

    def __init__(
        self,
        name: str,
        solvers: Sequence[Solver],
        has_rivals: bool,
        callbacks: Callbacks,
        options: Mapping[str, Any],
        module: Mapping[str, Any] | None = None,
        is_borrowed: bool = False,
    ) -> None:
        if callbacks.tune_on_inputs and callbacks.inputs is None:
            raise Error(
                f"{name} has tune_on_inputs=True, but no `inputs`. Give inputs=lambda problem: (...)."
            )
        for role in "reference", "check", "inputs", "work":
            callback = getattr(callbacks, role)
            allowed = bool | Tolerance if role == "check" else type(None)
            if not callable(callback) and not isinstance(callback, allowed):
                also = "True, False, a tw.Tolerance or " if role == "check" else ""
                raise Error(f"`{role}` of {name} must be {also}a function, not {callback!r}.")
        self.name, self.solvers, self.has_rivals, self.callbacks = name, solvers, has_rivals, callbacks
        self.keying = solvers[0].keying
        self.standard = Standard(callbacks.reference, callbacks.check, is_borrowed)
        self.ledger = Ledger()
        self.pinned: Config | None = None  # A rule may ask for this config, with no search or check.
        module = module or declaring_module()
        self.module = name_of_module(module)
        own = dict(options)
        self._folder = os.path.dirname(os.path.abspath(module.get("__file__") or "_"))
        self._shipped = {role: path_list(own.pop(role, None) or ()) for role in ("databases", "selectors")}
        parsed(self._shipped)
        self.options = {role: value for role, value in parsed(own).items() if value is not None}
        for solver in self.solvers:
            solver.shelf = lambda: self.catalog().shelf()

    def catalog(self) -> Catalog:
        """The databases that it draws on, under the options that hold now."""
        return Catalog(current_options(self.options), self.shipped["databases"], self._spellings)

    def split(self, config: Mapping[str, Any]) -> tuple[Solver, Config]:
        """Whose config this is, and that solver's own part of it."""
        own = dict(config)
        name = own.pop(SOLVER) if self.has_rivals else self.name
        return next(each for each in self.solvers if each.name == name), own

    def require_in_key(self, names: Iterable[str]) -> None:
        """For the names in a problem that a user wrote. One with a dot gives an array's dtype or order."""
        for name in names:
            if "." not in str(name) and name not in self.keying.names:
                raise Error(
                    f"{name!r} is not in the key of {self.name}. {did_you_mean(name, self.keying.names)}"
                )

    @lazy
    def shipped(self) -> dict[str, list[Path]]:
        """Its own `databases` and `selectors`, whose paths are taken from the declaring file."""
        if not any(self._shipped.values()):
            return self._shipped
        from tunewell.toolchain.inputs import located

        return {
            role: [Path(located(path, self._folder)) for path in paths]
            for role, paths in self._shipped.items()
        }

    @lazy
    def sensitivity(self) -> Sensitivity:
        """What can make a config of any of its solvers go wrong."""
        alignments, extents, specialised, *flags = zip(
            *(each.program.sensitivity for each in self.solvers), strict=True
        )
        return Sensitivity(max(alignments), any(extents), frozenset().union(*specialised), *map(any, flags))

    @lazy
    def _tests(self) -> dict[str, Callable[[Any], Any]]:
        if not any(each.outline.constraints for each in self.solvers):
            return {}
        from tunewell.solvers.constraints import tests_by_argument

        return tests_by_argument(each.outline for each in self.solvers)

    @lazy
    def kinds(self) -> Kinds:
        traits = self.keying.buckets, self._tests
        return Kinds(
            {name: [each[name] for each in traits if name in each] for name in {*traits[0], *traits[1]}}
        )

    def watch(self) -> Watch:
        """What the choice of a config depends on, before any constraint has been read."""
        sensitivity, keying = self.sensitivity, self.keying
        bucketed = (
            frozenset() if sensitivity.reads_problem else keying.buckets.keys() - sensitivity.specialised
        )
        exact = sensitivity.specialised.union(keying.names) - bucketed
        constrained = frozenset(self._tests)
        return Watch(exact, self.kinds.of, constrained.union(bucketed), sensitivity, constrained)

    @lazy
    def _spellings(self) -> tuple[str, ...]:
        return (
            *self.keying.names,
            *dict.fromkeys(name for each in self.solvers for name in each.outline.parameters),
        )

    @lazy
    def build(self) -> Build:
        if not self.has_rivals:
            return self.solvers[0].program.build
        builds = sorted((each.name, each.program.build) for each in self.solvers)
        return Build(
            *(digest(*(name + build[part] for name, build in builds)) for part in range(len(Build._fields)))
        )

    @lazy
    def space(self) -> str:
        return digest(canonical({each.name if self.has_rivals else "": each.space for each in self.solvers}))

    @lazy
    def about(self) -> dict[str, Any]:
        """The build and the space in words."""
        about = {each.name: {**each.program.about, "space": each.space} for each in self.solvers}
        return {"solvers": about} if self.has_rivals else about[self.name]

    @lazy
    def compiled(self) -> bool | dict[str, list[str]]:
        """What `tunewell bundle` needs to find a config's binary."""
        if not self.has_rivals:
            return self.solvers[0].program.has_binaries
        return {each.name: list(each.program.build) for each in self.solvers if each.program.has_binaries}


def require_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise Error(f"A kernel's name must be a line of text, such as 'saxpy', not {name!r}.")
    return name


def name_of_module(module: Mapping[str, Any]) -> str:
    """`module` is its globals. A script has the name that it would be imported by."""
    stem = os.path.splitext(os.path.basename(str(module.get("__file__") or module.get("__name__", ""))))[0]
    return str(getattr(module.get("__spec__"), "name", None) or stem)
