"""Tries candidates for one call: builds them in parallel, checks and times each alone, and records it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import random
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from tunewell.backends.protocol import ORDINARY_ALIGNMENT
from tunewell.check.cases import Untelling
from tunewell.check.evidence import Evidence
from tunewell.check.expected import Mismatch
from tunewell.check.judge import Judge
from tunewell.check.kinds import Sizes, alignments_of, facts_of, merged, ordinary_placements, own_tiles
from tunewell.core.device import host_device
from tunewell.core.domain import Point
from tunewell.core.errors import BuildError, CompileTimeout, NoCompiler, Starved, TuningError
from tunewell.core.records import (
    STATUSES,
    Measurement,
    canonical,
    describe,
    digest,
    plain,
    rounded,
    timestamp,
)
from tunewell.core.state import counted
from tunewell.core.version import __version__
from tunewell.measure.bench import Bench, Timing
from tunewell.measure.executors import Candidate
from tunewell.measure.isolation import DeviceSpoilt, Failed, Overrun
from tunewell.measure.stage import Stage
from tunewell.runtime.problem import sizes_of
from tunewell.runtime.request import Request
from tunewell.toolchain.commands import in_parallel

_MOST_COMPILERS = 32
_QUICK_SAVE_SECONDS = 0.005
_MOST_PEERS = 1024  # The configs among which those with the smallest and largest tiles are sought.
_MOST_SHIFTED_BYTES, _MOST_SHIFTED_MS = 1 << 20, 1.0


class Trials(contextlib.ExitStack):
    """Raises `MemoryError` if there is no room for the copies, and `Untelling` if no check could fail.

    Unless `is_search`, its results are not stored.
    """

    def __init__(self, request: Request, shipped_first: bool = False, is_search: bool = True) -> None:
        super().__init__()
        self._request, self._shipped_first, self._is_search = request, shipped_first, is_search
        self._stores_results = is_search
        self._standard = request.declaration.standard
        self.is_compiled = any(member.program.runs_in_worker for member in request.calls)
        self.has_builds = any(member.program.builds_ahead for member in request.calls)
        self.at_once = min(host_device().units, _MOST_COMPILERS) if self.has_builds else 1
        self.run = os.urandom(8).hex()
        self.sizes = sizes_of(request.call, request.recordable)
        self.results: dict[Point, Measurement] = {}
        self.least_ms: dict[Point, float] = {}  # Of each distinct candidate that works.
        self.twins: dict[Point, Point] = {}  # The earlier candidate with the same binary.
        # What says nothing about the config: no memory, compiler or time.
        self.unrecorded: dict[Point, Failed] = {}
        self.details: dict[str, str] = {}  # Why configs failed, in words that may quote the caller's data.
        self.first_cause: BaseException | None = None  # What the user's code raised, with its traceback.
        self.baseline: Point | None = None
        self.seconds_measuring = 0.0
        self._candidates: dict[Point, Candidate | Failed] = {}
        self._checked: set[Point] = set()
        self._first_with: dict[Hashable, Point] = {}
        self._unsaved: list[Measurement] = []
        self._disagreements: list[Measurement] = []
        self._saved_at, self._saving_seconds = time.monotonic(), 0.0
        shelf = request.catalog.shelf()
        self._preparations = [job for member in request.calls for job in member.program.preparations(shelf)]
        subject = digest(request.name, request.device, *request.declaration.build)
        with contextlib.ExitStack() as undo:
            self.bench = undo.enter_context(
                Bench(
                    request.call,
                    request.options.timeout,
                    self.is_compiled,
                    request.options.home / "crashes" / subject,
                )
            )
            self.judge = Judge(self._standard, request.call, self.bench, self)
            self.push(undo.pop_all())
        self.callback(self.save)

    def build(self, points: Iterable[Point]) -> None:
        if not (points := [point for point in points if point not in self._candidates]):
            return
        request, shelf = self._request, self._request.catalog.shelf()
        configs = [request.domain.config(point) for point in points]
        jobs: list[Callable[[], Any]] = [functools.partial(self._variant, config) for config in configs]
        variants = in_parallel([*self._preparations, *jobs], self.at_once)[len(self._preparations) :]
        self._preparations = []
        for point, config, variant in zip(points, configs, variants, strict=True):
            call = request.calls[request.member(config)[0]]
            built: Any = variant
            self._candidates[point] = (
                built
                if isinstance(built, Failed)
                else Candidate(config, built, built.remote(call, shelf), canonical(plain(config)))
            )

    def attempt(self, point: Point) -> None:
        """Check and time a candidate that is built. The caller holds the device."""
        started = time.monotonic()
        if not self._is_twin(point):
            with counted(
                "trials" if isinstance(self._candidates[point], Candidate) else None, unless=Untelling
            ):
                has_passed = self._examine(point, self.judge.look)
            measured = self._first_look(point) if has_passed else None
            if measured:
                self.least_ms[point] = measured.least_ms
                self.record(point, measured)
            elif self.has_passed(point):
                self.unrecorded[point] = Failed("invalid_time", "the clock gave no valid time")
        self.seconds_measuring += time.monotonic() - started
        # A Python candidate can take the whole process down, so what came before it is saved first.
        is_cheap = not self.is_compiled and self._saving_seconds < _QUICK_SAVE_SECONDS
        if is_cheap or time.monotonic() - self._saved_at > max(0.1, 20 * self._saving_seconds):
            self.save()

    def verify(self, points: Sequence[Point]) -> None:
        """Check those that this process has not run yet, without timing them."""
        self.build(points := [point for point in points if point not in self._checked])
        for point in points:
            with self._request.timing(alone=self._is_search):
                self._examine(point, self.judge.look)

    def confirm(self, point: Point, again: bool) -> None:
        """Give one that has passed the checks that only a config which is about to be used gets."""
        if self.has_passed(point):
            with self._request.timing(alone=self._is_search):
                self._examine(point, lambda candidate: self.judge.confirm(candidate, again))

    def evidence(self, point: Point) -> Evidence:
        """What a config that has been confirmed, or has failed, showed."""
        request, candidate = self._request, self._candidates[point]
        assert isinstance(candidate, Candidate)
        member, has_passed = request.member(candidate.config)[0], self.has_passed(point)
        scope, sizes = request.scope(member, candidate.variant), request.sizes_to_check(member)
        if has_passed:
            request.declaration.ledger.run_here.add((candidate.text, scope))
        # NumPy aligns arrays by chance. Where it is cheap, all those chances are covered at once.
        is_cheap = (
            has_passed
            and self.bench.pace_of(candidate) <= _MOST_SHIFTED_MS
            and (sum(each.data.nbytes for each in self.bench.stage.arrays) <= _MOST_SHIFTED_BYTES)
        )
        if is_cheap and candidate.remote:
            sizes = self._at_other_alignments(candidate, sizes, member.program.sensitivity.alignment)
        conditions = self.judge.conditions if has_passed else []
        return Evidence(plain(candidate.config), scope, sizes, has_passed, timestamp(), conditions)

    def _at_other_alignments(self, candidate: Candidate, sizes: Sizes, widest: int) -> Sizes:
        """`sizes`, with each ordinary alignment at which the candidate passes too."""
        stage, tiles = self.bench.stage, own_tiles(candidate.config)
        assert isinstance(stage, Stage)
        addresses = {name: array.address for name, array in self._request.call.arrays.items() if array.size}
        for wanted in ordinary_placements(list(addresses), widest):
            # An array that starts between two ordinary places still does.
            shifts = {
                name: (wanted[name] - at + at % ORDINARY_ALIGNMENT) % widest for name, at in addresses.items()
            }
            self.bench.reset(None, shifts)
            more = alignments_of({name: stage.place(name)[1] for name in addresses}, widest)
            known = {name: sizes.get(name, []) for name in more}
            if not facts_of(more, tiles) <= facts_of(known, tiles):
                with self._request.timing(alone=self._is_search):
                    sizes = merged(sizes, more) if self.judge.passes_shifted(candidate, shifts) else sizes
        return sizes

    def default(self) -> Candidate | None:
        return next(self._built([self._request.default]), None)

    def extremes(self) -> Iterator[Candidate]:
        domain = self._request.domain
        points = domain.listing(_MOST_PEERS) or domain.sample(_MOST_PEERS, random.Random(0))
        usable = [each for each in points if each not in self.results or self.results[each].status == "ok"]
        usable.sort(key=lambda point: math.prod(own_tiles(domain.config(point))))
        return self._built(list(dict.fromkeys(usable[:1] + usable[-1:])))

    def _built(self, points: Sequence[Point]) -> Iterator[Candidate]:
        self.build(points)
        return (each for each in map(self._candidates.get, points) if isinstance(each, Candidate))

    def detail(self, failure: Measurement) -> str:
        return self.details.get(canonical(failure.config)) or str(failure.notes.get("reason", ""))

    def binary_of(self, point: Point) -> list[str]:
        candidate = self._candidates[point]
        return candidate.variant.binary if isinstance(candidate, Candidate) else []

    def _examine(self, point: Point, examine: Callable[[Candidate], None]) -> bool:
        """Whether it passes."""
        try:
            if isinstance(candidate := self._candidates[point], Failed):
                raise candidate
            examine(candidate)
            self._checked.add(point)
        except Failed as failure:
            self.fail(point, failure)
        self._follow_trusted()
        return self.has_passed(point)

    def _follow_trusted(self) -> None:
        """When a config does more of the work than the baseline, all that matched the baseline are out."""
        trusted = self.judge.trusted
        if trusted is None or (self.baseline is not None and self._candidates[self.baseline] is trusted):
            return
        earlier, self.baseline = (
            self.baseline,
            next(point for point, each in self._candidates.items() if each is trusted),
        )
        if earlier is not None:
            reason = f"it leaves unwritten what {describe(trusted.config)} writes"
            matched = {earlier, *self._checked} - {self.baseline}
            for point in sorted(matched | {each for each, twin in self.twins.items() if twin in matched}):
                self.fail(point, Failed("wrong_result", reason))

    def _first_look(self, point: Point) -> Timing | None:
        candidate = self._candidates[point]
        assert isinstance(candidate, Candidate)
        try:
            return self.bench.first_look(candidate)
        except Failed as failure:
            self.fail(point, failure)
            return None

    def _is_twin(self, point: Point) -> bool:
        """Whether an earlier candidate with the same binary has settled this one."""
        if isinstance(candidate := self._candidates[point], Failed):
            return False
        twin = self._first_with.setdefault(candidate.variant.identity, point)
        if twin == point or twin not in self.results:
            return False
        if callable(self._standard.check):  # It sees the config, so only the time can be shared.
            if twin not in self.least_ms:
                self._first_with[candidate.variant.identity] = point
                return False
            if not self._examine(point, self.judge.look):
                return True
        self.twins[point] = twin
        self.copy_twin(point)
        return True

    def has_passed(self, point: Point) -> bool:
        return point in self._checked

    def time_round(self, points: Sequence[Point]) -> dict[Point, float]:
        """One sample of each. One that fails now is out."""
        times: dict[Point, float] = {}
        with self._request.timing():
            for point in points:
                candidate = self._candidates[point]
                assert isinstance(candidate, Candidate)
                try:
                    sample = self.bench.sample(candidate) or self.bench.sample(candidate)
                except Failed as failure:
                    self.fail(point, failure)
                else:
                    times |= {point: sample} if sample else {}
        return times

    def record(self, point: Point, measured: Timing | None, **notes: Any) -> None:
        time_ms, spread_ms = (measured.time_ms, measured.spread_ms) if measured else (None, None)
        self._keep(point, "ok", notes, time_ms and rounded(time_ms), spread_ms and rounded(spread_ms))

    def copy_twin(self, point: Point) -> None:
        """The same binary has the same result."""
        twin = self.results[self.twins[point]]
        notes = {name: note for name, note in twin.notes.items() if name != "trial"}
        self._keep(point, twin.status, notes | {"same_as": twin.config}, twin.time_ms, twin.spread_ms)

    def fail(self, point: Point, failure: Failed) -> None:
        self.least_ms.pop(point, None)
        self._checked.discard(point)
        if isinstance(cause := failure.__cause__, Exception) and not isinstance(cause, Mismatch):
            self.first_cause = self.first_cause or cause
        if failure.status not in STATUSES:
            self.unrecorded[point] = failure
            return
        notes: dict[str, Any] = {"reason": failure.reason.encode("utf-8", "replace").decode()}
        self._keep(point, failure.status, notes | ({"overran": True} if isinstance(failure, Overrun) else {}))
        self.details[canonical(self.results[point].config)] = failure.detail
        if isinstance(failure, DeviceSpoilt):
            self._stores_results = True  # The crash must be stored, whatever this was for.
            raise TuningError(
                f"With {describe(self._request.domain.config(point))}, {self._request} left the GPU unusable "
                f"in this process: {failure.reason}. Check its bounds. That config is recorded as a crash, "
                "and a new process goes on without it."
            ) from failure

    def uphold_disagreements(self) -> None:
        """Call once it is clear that the baseline is not the odd one out."""
        self._unsaved += self._disagreements
        self._disagreements = []

    def save(self) -> None:
        if self._unsaved and self._stores_results:
            started = time.monotonic()
            unsaved, self._unsaved = self._unsaved, []
            self._request.catalog.store.add(unsaved)
            self._saved_at = time.monotonic()
            self._saving_seconds = self._saved_at - started

    def _variant(self, config: dict[str, Any]) -> Any:
        try:
            return self._request.variant(config, self._shipped_first)
        except NoCompiler as error:
            return Failed("no_compiler", str(error))
        except CompileTimeout as error:
            return Failed("slow_compile", str(error))
        except BuildError as error:
            return Failed("starved" if isinstance(error, Starved) else "compile_error", str(error))

    def _keep(
        self,
        point: Point,
        status: str,
        notes: dict[str, Any],
        time_ms: float | None = None,
        spread_ms: float | None = None,
    ) -> None:
        request = self._request
        notes = {
            "checked": self._standard.against,
            "standard": self._standard.digest,
            "tunewell": __version__,
            **notes,
        }
        if point not in self.results:
            notes["trial"] = len(self.results) + 1
        subject = request.name, request.device, request.declaration.build, request.problem
        outcome = plain(request.domain.config(point)), status, time_ms, spread_ms
        self.results[point] = kept = Measurement(*subject, *outcome, self.sizes, self.run, timestamp(), notes)
        (self._disagreements if self.disagrees(kept) else self._unsaved).append(kept)

    def disagrees(self, measurement: Measurement) -> bool:
        """Whether it was rejected only for differing from the baseline, which may itself be the wrong one."""
        is_wrong = measurement.status == "wrong_result" and "overran" not in measurement.notes
        return is_wrong and self._standard.against == "default"
