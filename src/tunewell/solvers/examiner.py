"""Builds a call's configs in parallel, and has the judge examine each on copies of the arguments."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from tunewell.backends.protocol import ORDINARY_ALIGNMENT, Variant
from tunewell.catalog.layers import Catalog
from tunewell.check.bits import Bits, OtherBits
from tunewell.check.cases import Untelling
from tunewell.check.evidence import Evidence
from tunewell.check.judge import Judge
from tunewell.check.kinds import Sizes, alignments_of, facts_of, merged, ordinary_placements, own_tiles
from tunewell.core.device import host_device
from tunewell.core.device_lock import timing
from tunewell.core.domain import Point
from tunewell.core.errors import BuildError, CompileTimeout, NoCompiler, Starved, TuningError
from tunewell.core.records import STATUSES, Measurement, canonical, describe, digest, plain, timestamp
from tunewell.core.state import lazy
from tunewell.core.version import __version__
from tunewell.measure.executors import Candidate, Failed, FatalCrash
from tunewell.measure.runner import Runner
from tunewell.solvers.builds import Builds, Spare
from tunewell.solvers.configs import Configs, warn_that_it_varies

_MOST_COMPILERS = 32
_MOST_PEERS = 1024  # The configs among which those with the smallest and largest tiles are sought.
_MOST_ANCHORS = 64
_MOST_SHIFTED_BYTES, _MOST_SHIFTED_MS = 1 << 20, 1.0


class Examiner(contextlib.ExitStack):
    """Entering it makes the copies, and leaving it frees them.

    It raises `MemoryError` if there is no room for those, and `Untelling` if no check could fail.
    """

    needs_device_alone = False  # A check times nothing, so others may use the device meanwhile.

    def __init__(self, configs: Configs, catalog: Catalog, shipped_first: bool = False) -> None:
        super().__init__()
        self.configs, self.catalog, self.standard = configs, catalog, configs.declaration.standard
        self.run = os.urandom(8).hex()  # It marks the records that were made together.
        self.runs_in_worker = any(each.program.runs_in_worker for each in configs.calls)
        self.has_builds = any(each.program.builds_ahead for each in configs.calls)
        self.at_once = min(host_device().units, _MOST_COMPILERS) if self.has_builds else 1
        self.failures: dict[Point, Failed] = {}
        self.baseline: Point | None = None  # With no reference, the config that the others must match.
        self.candidates: dict[Point, Candidate] = {}
        self._unbuildable: dict[Point, Failed] = {}
        self._passed: set[Point] = set()
        self._bits: Bits | None = None
        self.repeats = True  # False once the anchor has been seen to differ from itself.
        self._shelf = catalog.shelf(shipped_first)
        preparations = [job for each in configs.calls for job in each.program.preparations(catalog.shelf())]
        self._builds = Builds(preparations)

    def __enter__(self) -> Self:
        # An error that is on its way out needs the failures' tracebacks.
        self.push(lambda raised, *_: None if raised else self._drop_arguments())
        self.runner = self.enter_context(self._new_runner())
        return self

    def _drop_arguments(self) -> None:
        """Nothing may keep arrays or their copies alive, not even until Python next looks for cycles."""
        for name in "judge", "runner", "_bits":
            if holder := vars(self).pop(name, None):
                vars(holder).clear()
        self._bits = None
        for failure in self.failures.values():
            failure.__traceback__ = failure.__cause__ = failure.__context__ = None

    def _new_runner(self) -> Runner:
        configs, options = self.configs, self.catalog.options
        if configs.call.launching and configs.call.launching.is_irreversible:
            raise Untelling(())
        crashes = options.home / "crashes" / digest(configs.name, configs.device, *configs.declaration.build)
        return Runner(configs.call, options.timeout, self.runs_in_worker, crashes)

    @property
    def needs_baseline(self) -> bool:
        return self.judge.needs_baseline

    @lazy
    def judge(self) -> Judge:
        return Judge(self.standard, self.configs.call, self.runner, self)

    def holding_device(self) -> contextlib.AbstractContextManager[None]:
        return timing(self.configs.call.place.lock_name, self.needs_device_alone)

    def unbuilt(self, points: Iterable[Point]) -> list[Point]:
        return [each for each in points if each not in self.candidates and each not in self._unbuildable]

    def build(self, points: Iterable[Point], spare: Spare | None = None) -> None:
        """While one of these is slow to compile, idle cores build what `spare` gives."""
        if not (points := self.unbuilt(points)):
            return
        for point, variant in self._builds.run(self._variant, points, self.at_once, spare).items():
            if isinstance(variant, Failed):
                self._unbuildable[point] = variant
            else:
                self.candidates[point] = self.candidate(point, variant)

    def candidate(self, point: Point, variant: Variant) -> Candidate:
        config = self.configs.domain.config(point)
        remote = variant.remote(self.configs.calls[self.configs.solver(point)], self.catalog.shelf())
        return Candidate(config, variant, remote, canonical(plain(config)))

    def _variant(self, point: Point) -> Variant | Failed:
        try:
            return self.configs.variant(self.configs.domain.config(point), self._shelf)
        except NoCompiler as error:
            return Failed("no_compiler", str(error))
        except CompileTimeout as error:
            return Failed("slow_compile", str(error))
        except BuildError as error:
            return Failed("starved" if isinstance(error, Starved) else "compile_error", str(error))

    def verify(self, points: Sequence[Point]) -> None:
        """Gives each the check that every candidate gets, unless it has passed that already."""
        self.build(points := [point for point in points if point not in self._passed])
        for point in points:
            with self.holding_device():
                self._examine(point, self.judge.look)

    def set_baseline(self) -> None:
        """With no reference, the others are compared with the default, so it must run first."""
        if self.needs_baseline and self.configs.default not in self.failures:
            self.verify([self.configs.default])

    def confirm(self, point: Point, again: bool) -> None:
        """Gives one that has passed the further checks that a config gets before it is used."""
        if self.has_passed(point):
            with self.holding_device():
                self._examine(point, lambda candidate: self.judge.confirm(candidate, again))
        self.compare_bits(point, thoroughly=True)

    def compare_bits(self, point: Point, thoroughly: bool) -> None:
        """Under `reproducible`, fails a config that has passed unless it gives the anchor's bits."""
        if not self.has_passed(point) or (anchor := self.anchor()) is None or not self.has_passed(point):
            return
        self.build([anchor])
        if self._bits is None or self._bits.anchor is not self.candidates[anchor]:
            self._bits = Bits(self.standard, self.configs.call, self.runner, self.candidates[anchor])
            self._bits.repeats = self.repeats
        with self.holding_device():
            self._examine(point, functools.partial(self._bits.require_same, thoroughly=thoroughly))
        if not self._bits.repeats:
            self.repeats = False
            warn_that_it_varies(self.configs)

    def anchor(self) -> Point | None:
        """Under `reproducible`, whose bits the others must give: the default, or the first that works."""
        if not self.configs.is_reproducible:
            return None
        for point in itertools.islice(self.configs.in_order(), _MOST_ANCHORS):
            if point not in self.failures or point in self.with_other_bits:
                self.verify([point])
            if self.has_passed(point):
                return point
        raise TuningError(
            f"None of the first {_MOST_ANCHORS} configs of {self.configs} works, so there are no bits for "
            "`reproducible` to keep. Give the space a default that works."
        )

    @property
    def with_other_bits(self) -> list[Point]:
        return [point for point, each in self.failures.items() if isinstance(each, OtherBits)]

    def has_passed(self, point: Point) -> bool:
        return point in self._passed

    def status(self, point: Point) -> str | None:
        """How it failed, if it has."""
        return self.failures[point].status if point in self.failures else None

    def _examine(self, point: Point, examine: Callable[[Candidate], None]) -> bool:
        """Whether it passes."""
        try:
            if point in self._unbuildable:
                raise self._unbuildable[point]
            examine(self.candidates[point])
            self._passed.add(point)
            self.failures.pop(point, None)
        except Failed as failure:
            self.fail(point, failure)
        self._follow_baseline()
        return self.has_passed(point)

    def _follow_baseline(self) -> None:
        """When a config does more of the work than the baseline, all that matched the baseline are out."""
        trusted, earlier = self.judge.trusted, self.baseline
        if trusted is None or (earlier is not None and self.candidates[earlier] is trusted):
            return
        self.baseline = next(point for point, each in self.candidates.items() if each is trusted)
        if earlier is not None:
            reason = f"it leaves unwritten what {describe(trusted.config)} writes"
            for point in sorted({earlier, *self._passed} - {self.baseline}):
                self.fail(point, Failed("wrong_result", reason))

    def fail(self, point: Point, failure: Failed) -> None:
        failure.reason = failure.reason.encode("utf-8", "replace").decode()  # A store takes only valid text.
        self._passed.discard(point)
        self.failures[point] = failure
        self._record_failure(point, failure)
        if isinstance(failure, FatalCrash):
            raise TuningError(
                f"With {describe(self.configs.domain.config(point))}, {self.configs} left the GPU unusable "
                f"in this process: {failure.reason}. Check its bounds. That config is recorded as a crash, "
                "and a new process goes on without it."
            ) from failure

    def _record_failure(self, point: Point, failure: Failed) -> None:
        """A check is stored by whoever asked for it, unless it ends in an error."""
        if isinstance(failure, FatalCrash):
            self.catalog.store.add([self.measurement(point, failure.status, reason=failure.reason)])

    def measurement(
        self,
        point: Point,
        status: str,
        time_ms: float | None = None,
        spread_ms: float | None = None,
        **notes: Any,
    ) -> Measurement:
        configs, standard = self.configs, self.standard
        notes = {"checked": standard.against, "standard": standard.digest, "tunewell": __version__, **notes}
        subject = configs.name, configs.device, configs.declaration.build, configs.call.problem
        outcome = configs.stored(point), status, time_ms, spread_ms
        return Measurement(*subject, *outcome, configs.recorded_arguments, self.run, timestamp(), notes)

    def evidence(self, point: Point) -> Evidence:
        """What a config that has been confirmed, or has failed, showed."""
        configs, candidate, solver = self.configs, self.candidates[point], self.configs.solver(point)
        scope, sizes = configs.scope(solver, candidate.variant), configs.sizes_to_check(solver)
        if not self.has_passed(point):
            return Evidence(configs.stored(point), scope, sizes, False, timestamp(), [])
        configs.declaration.ledger.run_here.add((candidate.text, scope))
        # NumPy aligns arrays by chance. Where it is cheap, all those chances are covered at once.
        is_small = self.runner.nbytes <= _MOST_SHIFTED_BYTES
        if candidate.remote and is_small and self.runner.pace_of(candidate) <= _MOST_SHIFTED_MS:
            sizes = self._at_other_alignments(candidate, sizes, solver.program.sensitivity.alignment)
        return Evidence(configs.stored(point), scope, sizes, True, timestamp(), self.judge.conditions)

    def _at_other_alignments(self, candidate: Candidate, sizes: Sizes, widest: int) -> Sizes:
        """`sizes`, with each ordinary alignment at which the candidate passes too."""
        tiles = own_tiles(candidate.config, *self.configs.to_equal)
        addresses = {name: array.address for name, array in self.configs.call.arrays.items() if array.size}
        for wanted in ordinary_placements(list(addresses), widest):
            # An array that is less aligned than NumPy's keeps its odd offset.
            shifts = {
                name: (wanted[name] - at + at % ORDINARY_ALIGNMENT) % widest for name, at in addresses.items()
            }
            more = alignments_of(self.runner.offsets(shifts), widest)
            known = {name: sizes.get(name, []) for name in more}
            if not facts_of(more, tiles) <= facts_of(known, tiles):
                with self.holding_device():
                    if self.judge.passes_shifted(candidate, shifts) and (
                        self._bits is None or self._bits.is_same_shifted(candidate, shifts)
                    ):
                        sizes = merged(sizes, more)
        return sizes

    # The judge's `Peers`.

    def default(self) -> Candidate | None:
        return next(self._built([self.configs.default]), None)

    def extremes(self) -> Iterator[Candidate]:
        domain = self.configs.domain
        points = domain.listing(_MOST_PEERS) or domain.sample(_MOST_PEERS, random.Random(0))
        points = sorted(points, key=lambda point: math.prod(own_tiles(domain.config(point))))
        self.configs.stock([points[0], points[-1]], self._shelf, for_checks=True)  # A server asks these two.
        usable = [each for each in points if self.status(each) not in STATUSES]
        return self._built(list(dict.fromkeys(usable[:1] + usable[-1:])))

    def _built(self, points: Sequence[Point]) -> Iterator[Candidate]:
        self.build(points)
        return (self.candidates[each] for each in points if each in self.candidates)
