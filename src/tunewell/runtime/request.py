"""One call that needs a config: its arguments, its problem, and the configs that are valid for it."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.backends.protocol import Probes, Variant
from tunewell.check.kinds import ALIGNMENT, Situation, Sizes, situation_of
from tunewell.core.call import Call, merged
from tunewell.core.domain import SOLVER, Domain, Narrowed, Point, Rivals, domain_of
from tunewell.core.errors import ArgumentError, Error, TuningError, did_you_mean
from tunewell.core.options import current_options
from tunewell.core.records import Config, Problem, canonical, describe, digest, sizes_in
from tunewell.core.state import lazy
from tunewell.runtime.declaration import Declaration, Member
from tunewell.runtime.problem import sizes_of, stored, with_orders

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from tunewell.catalog.layers import Catalog

_MOST_VARIANTS = 4096
_MOST_LAYOUTS = 16


class Request:
    is_from_inputs = False  # Whether the kernel's own `inputs` made the arguments.

    def __init__(self, declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.declaration, self.name = declaration, declaration.name
        self.options = current_options(declaration.options)
        self.calls = _accepted(declaration, args, kwargs)
        self.call = next(iter(self.calls.values()))
        if len(declaration.members) > 1:
            by_name = {member.name: call for member, call in self.calls.items()}
            self.call = merged(by_name, len(self.calls) == len(declaration.members))
        self.actual = declaration.keying.actual(self.call)
        self._settle()
        self._take_a_known_layout()

    def _settle(self) -> None:
        self.problem = self.declaration.keying.bucketed(self.actual)
        self.program = next(iter(self.calls)).program
        self.part = self.call.place.device
        self.device = self.part.key
        self.read: set[str] = set()  # The names that constraints have looked at.
        self._read_to_launch: set[str] = set()
        self._situations: dict[Member, Situation] = {}
        self._misfit = ""  # Why the first config that the device cannot launch was left out.

    def read_exactly(self, tested: Collection[str]) -> set[str]:
        """The arguments whose very values the domain depends on, where a gate has `tested` some."""
        named = self.call.named
        numbers = {name for name in tested if isinstance(named.get(name), int | float | np.number)}
        return (self.read - numbers | self._read_to_launch) & named.keys()

    def _take_a_known_layout(self) -> None:
        """An array with an axis of 1 fits the order that its strides suggest, and the one without it."""
        layouts = self.declaration.keying.layouts(self.call)
        if not layouts or any(member.program.has_binaries for member in self.declaration.members):
            return
        choices = (dict(zip(layouts, each, strict=True)) for each in itertools.product(*layouts.values()))
        actuals = [with_orders(self.actual, each) for each in itertools.islice(choices, _MOST_LAYOUTS)]
        bucketed, layers = self.declaration.keying.bucketed, self.catalog.layers
        known = (
            each
            for each in [*actuals, self.actual]
            if any(layer.decisions(self.name, self.device, bucketed(each)) for layer in layers)
        )
        self.actual = next(known, actuals[0])
        self.problem = bucketed(self.actual)

    def is_capturing(self) -> bool:
        return self.call.place.is_capturing()

    def finish_earlier_work(self) -> None:
        """It may be waiting for another rank, which in turn must not wait for a claim of this one's."""
        self.call.place.synchronize()

    def timing(self, alone: bool = True) -> AbstractContextManager[None]:
        """Holds the device that this call runs on. A check that times nothing can share it with others."""
        from tunewell.core.device_lock import timing

        return timing(self.call.place.lock_name, alone)

    def probes(self) -> Probes:
        return self.program.probes(self.call)

    @lazy
    def catalog(self) -> Catalog:
        from tunewell.catalog.layers import Catalog

        return Catalog(self.options, self.declaration.shipped["databases"], self.declaration.spellings)

    @lazy
    def context(self) -> dict[str, Any]:
        """What constraints see. NumPy's scalars become Python's, which cannot overflow."""
        named = self.call.named.items()
        return {"device": self.part} | {
            name: each.item() if isinstance(each, np.number) else each for name, each in named
        }

    @property
    def stored_actual(self) -> Problem:
        """`actual` as plain data."""
        return stored(self.actual)

    def sizes(self) -> str:
        return sizes_in(sizes_of(self.call, self.recordable))

    @lazy
    def recordable(self) -> frozenset[str]:
        """The arguments whose text may be written down. Any other string could be a prompt or a token."""
        return self.declaration.sensitivity.specialised.union(self.declaration.keying.names)

    def scope(self, member: Member, variant: Variant) -> str:
        """Evidence counts only where this is the same."""
        build = member.program.build
        # A bundled binary is the same on a machine with another compiler, or none.
        code = [build.source, variant.binary[1]] if variant.binary else build
        traits = canonical(self._situation(member).traits)
        return digest(self.declaration.standard.digest, self.device, *code, traits)[:16]

    def sizes_to_check(self, member: Member) -> Sizes:
        sizes = self._situation(member).sizes
        if (
            self.declaration.standard.check is False
        ):  # It need only run, which a stricter alignment can prevent.
            return {name: values for name, values in sizes.items() if name.endswith(ALIGNMENT)}
        return sizes

    def _situation(self, member: Member) -> Situation:
        if member not in self._situations:
            self._situations[member] = situation_of(
                self.calls[member], self.problem, member.program.sensitivity
            )
        return self._situations[member]

    @lazy
    def domain(self) -> Domain:
        domains = {each.name: self._domain(each) for each in self.calls}
        return Rivals(domains) if self.declaration.has_rivals else domains[self.name]

    def _domain(self, member: Member) -> Domain:
        call = self.calls[member]
        whole = domain_of(member.program.outline_for(call) or member.outline, self.context, self.read)
        if not member.program.has_misfits:
            return whole

        def fits(config: Config) -> bool:
            reason = member.program.misfit(config, call, self._read_to_launch)
            self.read |= self._read_to_launch
            self._misfit = self._misfit or (f"With {describe(config)}: {reason}" if reason else "")
            return not reason

        return Narrowed(whole, fits)

    @lazy
    def default(self) -> Point:
        if (point := self.domain.default()) is None:
            if self._misfit:
                raise TuningError(f"No config of {self} can be launched on {self.device}. {self._misfit}")
            raise TuningError(
                f"No config of {self} meets the constraints, so its space is empty here. "
                "Loosen `where`, or add values that suit these arguments."
            )
        return point

    @lazy
    def key(self) -> str:
        """Of the exact decision."""
        declaration = self.declaration
        return canonical([self.name, self.device, list(declaration.build), declaration.space, self.problem])

    def __str__(self) -> str:
        return f"{self.name}({describe(self.stored_actual) if self.actual else ''})"

    def member(self, config: Config) -> tuple[Member, Config]:
        """Whose config this is, and that member's own part of it."""
        if not self.declaration.has_rivals:
            return self.declaration.members[0], config
        member = next(each for each in self.calls if each.name == config[SOLVER])
        return member, {name: value for name, value in config.items() if name != SOLVER}

    def variant(self, config: Config, shipped_first: bool = False) -> Variant:
        """Built, but not loaded into this process: it may not have been checked yet."""
        member, own = self.member(config)
        return member.program.variant(
            own, self.calls[member]._replace(actual=self.actual), self.catalog.shelf(shipped_first)
        )

    def is_at_hand(self, config: Config) -> bool:
        member, own = self.member(config)
        return member.program.is_at_hand(
            own, self.calls[member]._replace(actual=self.actual), self.catalog.shelf()
        )

    def runnable(self, config: Config, shipped_first: bool = False) -> Variant:
        """Loaded, and kept for later calls. Raises `BuildError` or `NoCompiler`."""
        member, own = self.member(config)
        name = (
            member.program.variant_name(own, self.calls[member]._replace(actual=self.actual)),
            self.options.home,
            self.options.databases,
            shipped_first,
        )
        if (variant := member.variants.get(name)) is None:
            variant = self.variant(config, shipped_first)
            variant.launcher()
            if len(member.variants) >= _MOST_VARIANTS:
                member.variants.clear()
            member.variants[name] = variant
        return variant


class ProblemOnly(Request):
    """A problem with no arguments behind it, for commands that only look up. Nothing can be built from it.

    Constraints that need more than the key's scalars are taken to hold.
    """

    def __init__(self, declaration: Declaration, problem: Problem) -> None:
        names = declaration.keying.names
        for name in (*problem, *names):
            if name.partition(".")[0] not in names and "." not in name:
                raise Error(f"{name!r} is not in the key of {declaration.name}. {did_you_mean(name, names)}")
            if name not in problem:
                raise Error(f"The problem lacks {name}. Give each name in the key of {declaration.name}.")
        self.declaration, self.name = declaration, declaration.name
        self.options = current_options(declaration.options)
        scalars = {name: problem[name] for name in names if not isinstance(problem[name], list)}
        self.call = Call((), {}, scalars, {})
        self.calls = dict.fromkeys(declaration.members, self.call)
        self.actual = {
            name: tuple(value) if isinstance(value, list) else value for name, value in problem.items()
        }
        self._settle()

    def _settle(self) -> None:
        self.call = self.call._replace(place=self.declaration.members[0].program.place())
        super()._settle()

    def _domain(self, member: Member) -> Domain:
        return domain_of(member.outline.reading_only(self.call.named), self.context, self.read)


def _accepted(declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Member, Call]:
    """A rival that does not take these arguments does not apply."""
    calls, refusals = {}, []
    for member in declaration.members:
        try:
            calls[member] = member.program.bind(args, kwargs)
        except ArgumentError as refusal:
            refusals.append(refusal)
    if not calls:
        raise (
            refusals[0]
            if len(refusals) == 1
            else ArgumentError(
                "\n  ".join([f"No solver of {declaration.name} takes these arguments:", *map(str, refusals)])
            )
        )
    return calls
