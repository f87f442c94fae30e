"""The configs that a kernel has for one call: which are valid, and how each is built."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunewell.backends.protocol import Variant
from tunewell.catalog.layers import Catalog
from tunewell.check.kinds import ALIGNMENT, Situation, Sizes, situation_of
from tunewell.core.arrays import SCALARS
from tunewell.core.call import Call
from tunewell.core.domain import Domain, Narrowed, Point, Rivals, domain_of
from tunewell.core.errors import TuningError, warn_once
from tunewell.core.records import Config, StoredDecision, canonical, describe, digest, plain
from tunewell.core.state import lazy
from tunewell.solvers.declaration import Declaration, Solver, as_stored
from tunewell.toolchain.binaries import Shelf

_MOST_VARIANTS = _MOST_IN_ORDER = 4096
_LONGEST_RECORDED_TEXT = 200


class Offer(NamedTuple):
    """A config that is proposed for a call. It may yet prove invalid, unbuildable or wrong."""

    config: Config  # in its stored form
    origin: str
    path: Path | None = None
    time_ms: float | None = None
    decision: StoredDecision | None = None
    is_bundled: bool = False

    @property
    def is_guess(self) -> bool:
        """Whether no search of this very problem has found it."""
        return self.origin not in ("stored", "tuned")


class Configs:
    """`calls` has the call as each solver that takes it has read it, and `call` is those as one.

    With `is_reproducible`, a config is right only if it gives the default's bits.
    It knows nothing of databases. As text it names the call, for messages.
    """

    def __init__(
        self,
        declaration: Declaration,
        call: Call,
        calls: Mapping[Solver, Call],
        is_reproducible: bool = False,
    ) -> None:
        self.is_reproducible = is_reproducible
        self.declaration, self.name, self.call, self.calls = declaration, declaration.name, call, calls
        self.device = call.place.device.key
        self.program = next(iter(calls)).program
        self.read: set[str] = set()  # The names that constraints have looked at so far.
        self._read_to_launch: set[str] = set()
        self._situations: dict[Solver, Situation] = {}
        self._misfit = ""  # Why the first config that the device cannot launch was left out.

    def __str__(self) -> str:
        return f"{self.name}({describe(as_stored(self.call.actual)) if self.call.actual else ''})"

    @lazy
    def key(self) -> str:
        """Calls with the same key share one decision."""
        build, space = self.declaration.build, self.declaration.space
        return canonical([self.name, self.device, list(build), space, self.call.problem])

    @lazy
    def context(self) -> dict[str, Any]:
        """What constraints see. NumPy's scalars become Python's, which cannot overflow."""
        named = self.call.named.items()
        return {"device": self.call.place.device} | {
            name: each.item() if isinstance(each, np.number) else each for name, each in named
        }

    @lazy
    def domain(self) -> Domain:
        domains = {each.name: self._domain_of(each) for each in self.calls}
        return Rivals(domains) if self.declaration.has_rivals else domains[self.name]

    def _domain_of(self, solver: Solver) -> Domain:
        call, program = self.calls[solver], solver.program
        whole = domain_of(
            (program.has_outlines and program.outline_for(call)) or solver.outline, self.context, self.read
        )

        def fits(config: Config) -> bool:
            reason = program.misfit(config, call, self._read_to_launch)
            self.read |= self._read_to_launch
            self._misfit = self._misfit or (f"With {describe(config)}: {reason}" if reason else "")
            return not reason

        return Narrowed(whole, fits) if program.has_misfits else whole

    @lazy
    def default(self) -> Point:
        """Raises `TuningError` if no config is valid."""
        if (point := self.domain.default()) is None:
            if self._misfit:
                raise TuningError(f"No config of {self} can be launched on {self.device}. {self._misfit}")
            raise TuningError(
                f"No config of {self} meets the constraints, so its space is empty here. "
                "Loosen `where`, or add values that suit these arguments."
            )
        return point

    @property
    def defaults(self) -> list[Point]:
        """The default of each solver that applies."""
        return self.domain.defaults() if isinstance(self.domain, Rivals) else [self.default]

    def in_order(self) -> Iterator[Point]:
        """The default, then the rest of the space, in case that does not build or is wrong."""
        yield self.default
        import random

        points = self.domain.listing(_MOST_IN_ORDER) or self.domain.sample(_MOST_IN_ORDER, random.Random(0))
        yield from (point for point in dict.fromkeys([*self.defaults, *points]) if point != self.default)

    @property
    def to_equal(self) -> list[Config]:
        """The default if others must give its bits, since its tiles then decide what they must do."""
        return [self.stored(self.default)] if self.is_reproducible else []

    @property
    def depends_on_arguments(self) -> bool:
        """Whether a constraint has read an argument, so that another call may allow other configs."""
        return not self.read.isdisjoint(self.call.named)

    def read_exactly(self, tested: Collection[str]) -> set[str]:
        """The arguments whose exact values the domain depends on. The gate tests constraints on `tested`."""
        named = self.call.named
        covered = {name for name in tested if isinstance(named.get(name), int | float | np.number)}
        return (self.read - covered | self._read_to_launch) & named.keys()

    def stored(self, point: Point) -> Config:
        """The config as a database holds it."""
        config: Config = plain(self.domain.config(point))
        return config

    def solver(self, point: Point) -> Solver:
        return self.declaration.split(self.domain.config(point))[0]

    def variant(self, config: Config, shelf: Shelf) -> Variant:
        """Built, but not loaded into this process: it may not have been checked yet."""
        solver, own = self.declaration.split(config)
        return solver.program.variant(own, self.calls[solver], shelf)

    def is_at_hand(self, config: Config, shelf: Shelf) -> bool:
        """Whether there is a binary for it, or a compiler."""
        solver, own = self.declaration.split(config)
        return solver.program.is_at_hand(own, self.calls[solver], shelf)

    def is_compiled(self, config: Config, shelf: Shelf) -> bool:
        solver, own = self.declaration.split(config)
        return solver.program.is_compiled(own, self.calls[solver], shelf)

    def stock(self, points: Iterable[Point], shelf: Shelf, for_checks: bool = False) -> None:
        """Prepares these configs for a later bundle. Only a backend that needs that reads `points`."""
        if not self.declaration.has_rivals:
            self.program.stock(map(self.domain.config, points), self.call, shelf, for_checks)

    def runnable(self, config: Config, catalog: Catalog, shipped_first: bool = False) -> Variant:
        """Loaded, and kept for later calls. Raises `BuildError` or `NoCompiler`."""
        (solver, own), options = self.declaration.split(config), catalog.options
        name = (
            solver.program.variant_name(own, self.calls[solver]),
            options.home,
            options.databases,
            shipped_first,
        )
        if (variant := solver.variants.get(name)) is None:
            variant = self.variant(config, catalog.shelf(shipped_first))
            variant.launcher()
            if len(solver.variants) >= _MOST_VARIANTS:
                solver.variants.clear()
            solver.variants[name] = variant
        return variant

    def scope(self, solver: Solver, variant: Variant) -> str:
        """Evidence counts only for calls with the same scope."""
        build = solver.program.build
        # A bundled binary is the same on a machine with another compiler, or none.
        code = [build.source, variant.binary[1]] if variant.binary else build
        traits = canonical(self._situation(solver).traits)
        equals = map(canonical, self.to_equal)
        return digest(self.declaration.standard.digest, self.device, *code, traits, *equals)[:16]

    def sizes_to_check(self, solver: Solver) -> Sizes:
        sizes = self._situation(solver).sizes
        if self.declaration.standard.check is False and not self.is_reproducible:
            # The config only has to run, and of the sizes only an alignment can prevent that.
            return {name: values for name, values in sizes.items() if name.endswith(ALIGNMENT)}
        return sizes

    def _situation(self, solver: Solver) -> Situation:
        if solver not in self._situations:
            sensitivity = solver.program.sensitivity
            self._situations[solver] = situation_of(self.calls[solver], self.call.problem, sensitivity)
        return self._situations[solver]

    @lazy
    def recorded_arguments(self) -> dict[str, Any]:
        """The shapes and scalars that a record may hold. A string outside the key could be a secret."""
        named_texts = self.declaration.sensitivity.specialised.union(self.declaration.keying.names)
        recorded: dict[str, Any] = {}
        for name, value in self.call.named.items():
            if array := self.call.arrays.get(name):
                recorded[name] = list(array.shape)
            elif isinstance(value, str):
                if name in named_texts and len(value) <= _LONGEST_RECORDED_TEXT and value.isprintable():
                    recorded[name] = value
            elif value is not None and (type(value) in SCALARS or isinstance(value, numbers.Real)):
                recorded[name] = plain(value)
        return recorded


def warn_that_it_varies(configs: Configs) -> None:
    warn_once(
        ("varies", configs.name),
        f"{configs} gives other bits from one run to the next, as a sum by atomics does, so no choice of "
        "config can make it reproducible. Its default config runs.",
    )
