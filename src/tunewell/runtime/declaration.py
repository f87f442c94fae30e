"""What a `Kernel` or an `Op` was declared with, and what follows from that once its sources are read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.backends.protocol import Program, Sensitivity, Source, Watch, declaring_module
from tunewell.check.evidence import Ledger
from tunewell.check.kind_numbers import Kinds
from tunewell.check.standard import Standard, Tolerance
from tunewell.core.domain import Outline
from tunewell.core.errors import Error
from tunewell.core.expressions import Expression
from tunewell.core.options import parsed, path_list
from tunewell.core.records import Build, Problem, canonical, digest, plain
from tunewell.core.state import ForkSafeLock, lazy
from tunewell.runtime.problem import Keying

_LONGEST_IN_WORDS = 100


class Callbacks(NamedTuple):
    reference: Callable[..., Mapping[str, Any]] | None
    check: bool | Tolerance | Callable[..., object]
    inputs: Callable[[Problem], Sequence[Any]] | None
    work: Callable[[Problem], tuple[float, float]] | None
    tune_on_inputs: bool = False


class Member:
    """One source with its space. Nothing is read before the first use."""

    def __init__(self, name: str, source: Source, outline: Outline, keying: Keying) -> None:
        self.name, self.outline, self.keying = name, outline, keying
        self._source = source
        self._program: Program | None = None
        self._reading = ForkSafeLock()
        self.variants: dict[object, Any] = {}  # Those that this process has run, by config and problem.

    @property
    def program(self) -> Program:
        if self._program is None:
            with self._reading:
                if self._program is None:
                    self._program = self._source._read(self.name, self.outline.parameters, self.keying.names)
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
    """A `Kernel` has one member. An `Op` has rivals, and `solver` in its configs.

    `module` is the globals of the code that declares it, by default the caller's.
    """

    def __init__(
        self,
        name: str,
        members: Sequence[Member],
        has_rivals: bool,
        callbacks: Callbacks,
        options: Mapping[str, Any],
        module: Mapping[str, Any] | None = None,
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
        self.name, self.members, self.has_rivals, self.callbacks = name, members, has_rivals, callbacks
        self.keying = members[0].keying
        self.standard = Standard(callbacks.reference, callbacks.check)
        self.ledger = Ledger()
        module = module or declaring_module()
        self.module = name_of_module(module)
        own = dict(options)
        self._folder = os.path.dirname(os.path.abspath(module.get("__file__") or "_"))
        self._shipped = {role: path_list(own.pop(role, None) or ()) for role in ("databases", "selectors")}
        parsed(self._shipped)
        self.options = {role: value for role, value in parsed(own).items() if value is not None}

    @lazy
    def shipped(self) -> dict[str, list[Path]]:
        """Its own `databases` and `selectors`, whose paths are taken from the declaring file."""
        if not any(self._shipped.values()):
            return self._shipped
        from tunewell.toolchain.flags import located

        return {
            role: [Path(located(path, self._folder)) for path in paths]
            for role, paths in self._shipped.items()
        }

    @lazy
    def sensitivity(self) -> Sensitivity:
        """Of all its members together."""
        alignments, extents, specialised, *flags = zip(
            *(each.program.sensitivity for each in self.members), strict=True
        )
        return Sensitivity(max(alignments), any(extents), frozenset().union(*specialised), *map(any, flags))

    @lazy
    def _tests(self) -> dict[str, Callable[[Any], Any]]:
        if not any(each.outline.constraints for each in self.members):
            return {}
        from tunewell.runtime.constraints import tests_by_argument

        return tests_by_argument(each.outline for each in self.members)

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
    def spellings(self) -> tuple[str, ...]:
        return (
            *self.keying.names,
            *dict.fromkeys(name for each in self.members for name in each.outline.parameters),
        )

    @lazy
    def build(self) -> Build:
        if not self.has_rivals:
            return self.members[0].program.build
        builds = sorted((each.name, each.program.build) for each in self.members)
        return Build(
            *(digest(*(name + build[part] for name, build in builds)) for part in range(len(Build._fields)))
        )

    @lazy
    def space(self) -> str:
        return digest(canonical({each.name if self.has_rivals else "": each.space for each in self.members}))

    @lazy
    def about(self) -> dict[str, Any]:
        """The build and the space in words."""
        about = {each.name: {**each.program.about, "space": each.space} for each in self.members}
        return {"solvers": about} if self.has_rivals else about[self.name]

    @lazy
    def compiled(self) -> bool | dict[str, list[str]]:
        """What `tunewell bundle` needs to find a config's binary."""
        if not self.has_rivals:
            return self.members[0].program.has_binaries
        return {each.name: list(each.program.build) for each in self.members if each.program.has_binaries}


def require_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise Error(f"A kernel's name must be a line of text, such as 'saxpy', not {name!r}.")
    return name


def name_of_module(module: Mapping[str, Any]) -> str:
    """From its globals. A script has the name that it would be imported by."""
    stem = os.path.splitext(os.path.basename(str(module.get("__file__") or module.get("__name__", ""))))[0]
    return str(getattr(module.get("__spec__"), "name", None) or stem)
