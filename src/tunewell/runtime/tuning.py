"""One search, from the first trial to the published decision."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

from tunewell.check.cases import Untelling
from tunewell.check.evidence import Evidence
from tunewell.core.device_lock import work_clock
from tunewell.core.domain import SOLVER, Point, Rivals
from tunewell.core.records import Measurement, StoredDecision, canonical, latest, plain, sizes_in, timestamp
from tunewell.core.state import counted
from tunewell.core.version import __version__
from tunewell.measure.bench import Timing
from tunewell.measure.race import Race, spread_of
from tunewell.runtime import verdicts
from tunewell.runtime.choosing import Chooser
from tunewell.runtime.idle_hints import warn_of_idle_hints
from tunewell.runtime.limit import Limit
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.neighbourhood import Neighbourhood
from tunewell.runtime.progress import Progress
from tunewell.runtime.request import Request
from tunewell.runtime.trials import Trials
from tunewell.strategy.choose import strategy_for
from tunewell.strategy.exhaustive import Exhaustive

_SHARE_BEFORE_FINALS = 0.85  # of `seconds`
_BATCHES_AT_ONCE = 8  # Where no result steers the next trial, long batches keep every core compiling.
_SPARE_SECONDS = 0.02  # So much more timing is never worth saving.
_MOST_REJECTED = 256
_MOST_RUNNERS_UP = 32
_SUGGESTED = {"predicted": 3}


class Outcome(NamedTuple):
    decision: StoredDecision  # this search's
    standing: StoredDecision  # the one that the store now has
    measurements: list[Measurement]  # the last word on each config
    details: dict[str, str]


def search(request: Request, lookup: Lookup, afresh: bool) -> Outcome:
    """Unless `afresh`, earlier measurements count as done, and a decision that was published first stays.

    Raises `Untelling` if no config could fail a check on this call. That counts as no search.
    """
    request.default  # noqa: B018 - an empty space is reported before any work
    with counted("searches", unless=Untelling), Trials(request) as trials, Progress(request) as progress:
        run = _Search(request, lookup, trials, progress, afresh)
        run.explore()
        verdicts.require_agreement(request, trials)
        decision = run.decide(*run.finals())
        verdicts.warn_of_left_out(request, trials)
        warn_of_idle_hints(request, trials)
        trials.save()
        store = request.catalog.store
        # A config that lacked memory gets one more chance, in the next process.
        is_cut_short = any(each.status == "starved" for each in trials.unrecorded.values())
        standing = (
            store.hold(decision)
            if is_cut_short and not (run.has_resumed or afresh)
            else store.publish(decision, supersede=afresh)
        )
        progress.finish(decision)
    return Outcome(decision, standing, list(trials.results.values()), trials.details)


def _set_baseline(request: Request, trials: Trials) -> None:
    if trials.judge.needs_baseline:
        trials.verify([request.default])


class _Search:
    def __init__(
        self, request: Request, lookup: Lookup, trials: Trials, progress: Progress, afresh: bool
    ) -> None:
        self._request, self._trials, self._progress = request, trials, progress
        self._elapsed, options = trials.enter_context(work_clock()), request.options
        self._seconds = options.seconds or math.inf
        trials.bench.seconds_left = lambda: self._seconds - self._elapsed()
        self._limit = Limit(request)
        self._stopped = ""
        self._strategy = strategy_for(
            request.domain,
            budget=options.budget,
            seed=options.seed,
            priors=lambda: Neighbourhood(request).priors(),
            first=self._first(lookup),
        )
        if not afresh:
            self._resume(lookup)
        self.has_resumed = bool(trials.results)

    def _first(self, lookup: Lookup) -> list[Point]:
        """What the lower rungs suggest, and the default: the baseline, and the measure of the gain."""
        request, chooser = self._request, Chooser(self._request, lookup)
        suggested = []
        for rung in chooser.fallbacks()[:-1]:
            offers = list(
                itertools.islice(chooser.valid(itertools.islice(rung(), 1000)), max(_SUGGESTED.values()))
            )
            suggested += [
                point for rank, (offer, point) in enumerate(offers) if rank < _SUGGESTED.get(offer.origin, 1)
            ]
        domain = request.domain
        defaults = domain.defaults() if isinstance(domain, Rivals) else [request.default]
        return [*suggested[:1], *defaults, *suggested[1:]]

    def _resume(self, lookup: Lookup) -> None:
        request, trials = self._request, self._trials
        earlier = {}
        for each in latest(
            each
            for each in lookup.measurements(lookup.catalog.store)
            if each.build == request.declaration.build
        ):
            is_alike = each.notes.get("standard") == request.declaration.standard.digest and sizes_in(
                each.arguments
            ) == sizes_in(trials.sizes)
            if (
                is_alike
                and (each.time_ms or each.status != "ok")
                and (point := request.domain.valid_point(each.config)) is not None
            ):
                earlier[point] = each
        # If nothing worked then, the check or the machine may have been mended since. But a crash on a GPU
        # ends the search of a kernel that runs in the caller, which must get past it.
        on_gpu_here = request.call.launching and request.call.launching.accelerator
        if any(each.time_ms or (on_gpu_here and each.status == "crash") for each in earlier.values()):
            for point, each in earlier.items():
                trials.results[point] = each
                self._strategy.tell(point, each.time_ms)
                if (
                    each.time_ms
                    and (twin := request.domain.point(each.notes.get("same_as") or {"": ""})) in earlier
                ):
                    trials.twins[point] = twin
                elif each.time_ms:
                    trials.least_ms[point] = each.time_ms

    def explore(self) -> None:
        trials, strategy = self._trials, self._strategy
        is_blind = isinstance(strategy, Exhaustive) and self._seconds == math.inf and trials.has_builds
        while not self._stopped and (
            batch := strategy.ask(trials.at_once * (_BATCHES_AT_ONCE if is_blind else 1))
        ):
            self._progress.update("compiling" if trials.has_builds else "timing", trials)
            trials.build(batch)
            if batch[0] != self._request.default and self._request.default not in trials.unrecorded:
                self._lead_with_default(batch)
            with self._request.timing():
                for point in batch:
                    trials.attempt(point)
                    if result := trials.results.get(point):
                        strategy.tell(point, result.time_ms)
                    verdicts.require_progress(self._request, trials)
                    self._progress.update("timing", trials)
                    if stopped := self._reason_to_stop():
                        self._stopped = stopped
                        break
            if trials.is_compiled:
                trials.save()
            if not isinstance(strategy, Exhaustive):
                self._limit.measure_if_worthwhile(self._elapsed())
        self._stopped = self._stopped or strategy.stopped or ""

    def _lead_with_default(self, batch: list[Point]) -> None:
        """With no reference, the others are compared with the default, so it must run first."""
        default, trials = self._request.default, self._trials
        if trials.judge.needs_baseline and default in batch:
            batch.insert(0, batch.pop(batch.index(default)))
        elif default not in trials.results or trials.results[default].status == "ok":
            _set_baseline(self._request, trials)

    def _reason_to_stop(self) -> str | None:
        if not self._trials.least_ms:
            return None
        if self._elapsed() > _SHARE_BEFORE_FINALS * self._seconds:
            return f"reached the limit of {self._seconds:g} s"
        if self._request.options.budget != "all" and self._limit.is_reached(
            min(self._trials.least_ms.values())
        ):
            return "came within noise of the device's limit"
        return None

    def finals(self) -> tuple[Point, Evidence]:
        trials, default = self._trials, self._request.default
        self._progress.update("finals", trials)
        if default not in trials.unrecorded:
            self._lead_with_default([])
        while self._has_entrants():
            # Of the configs that share a binary, the one that is preferred speaks for all.
            rank = {point: (point != default, point) for point in trials.least_ms}
            for point, twin in trials.twins.items():
                if twin in rank:
                    rank[twin] = min(rank[twin], (point != default, point))
            if (winner := self._race(sorted(rank, key=rank.__getitem__))) is not None:
                # A race between threads, or state that is kept between calls, may only show now.
                trials.confirm(winner, again=True)
                if trials.has_passed(winner):
                    trials.uphold_disagreements()
                    return rank[winner][1], trials.evidence(winner)
        verdicts.require_agreement(self._request, trials)  # Its results may differ from one run to the next.
        raise verdicts.nothing_worked(self._request, trials)

    def _has_entrants(self) -> bool:
        """The config that the others are compared with may be one that the search itself never tried."""
        trials = self._trials
        if trials.baseline is not None and trials.baseline not in {*trials.results, *trials.unrecorded}:
            with self._request.timing():
                trials.attempt(trials.baseline)
        return bool(trials.least_ms)

    def _race(self, points: list[Point]) -> Point | None:
        """None if a failure has changed the field."""
        trials = self._trials
        spare_ms = 1e3 * max(_SPARE_SECONDS, trials.seconds_measuring / 8)
        race = Race({point: trials.least_ms[point] for point in points}, spare_ms)
        trials.verify(entrants := race.field)
        if not all(map(trials.has_passed, entrants)):
            return None
        race.run(trials.time_round, functools.partial(self._has_time, self._elapsed()))
        if (winner := race.winner()) is None:
            if not all(map(trials.has_passed, entrants)):
                return None
            winner = min(
                entrants, key=trials.least_ms.__getitem__
            )  # The clock failed, so the first looks must do.
        self._compare_with_default(race, winner)
        self._record_finals(race, winner)
        return winner if trials.has_passed(winner) else None

    def _compare_with_default(self, race: Race[Point], winner: Point) -> None:
        """The gain is their ratio, which must not come from two moments at which the machine differed."""
        trials = self._trials
        default = trials.twins.get(self._request.default, self._request.default)
        is_left_out = default != winner and default in trials.least_ms and default not in race.samples
        if is_left_out and trials.has_passed(default) and not trials.bench.has_own_timer:
            seconds = (trials.least_ms[default] + trials.least_ms[winner]) / 1e3
            if (
                seconds <= max(_SPARE_SECONDS, trials.seconds_measuring / 16)
                and self._elapsed() + seconds < self._seconds
            ):
                race.add_round(trials.time_round([default, winner]))

    def _record_finals(self, race: Race[Point], winner: Point) -> None:
        trials = self._trials
        first = {point: trials.results[point].time_ms or least for point, least in trials.least_ms.items()}
        for point, time_ms in race.comparable_times(winner, first).items() if winner in first else ():
            samples = race.samples.get(point, [])
            if samples or time_ms != first[point]:
                measured = Timing(time_ms, spread_of(samples, time_ms), trials.least_ms[point])
                trials.record(point, measured, stage="final" if samples else "corrected")
            for twin in [each for each, original in trials.twins.items() if original == point]:
                trials.copy_twin(twin)

    def _has_time(self, started: float, rounds: int) -> bool:
        """The finals take about as long as the search's own timing, with more for the first rounds."""
        seconds, share = (30.0, 2.0) if rounds < 3 else (2.0, 1.0) if rounds < 6 else (0.25, 0.5)
        if self._trials.bench.has_own_timer:  # It repeats the kernel as its user sees fit.
            return False
        now, allowed = self._elapsed(), max(seconds, share * self._trials.seconds_measuring)
        return now - started < allowed and now < self._seconds

    def decide(self, winner: Point, evidence: Evidence) -> StoredDecision:
        request, trials = self._request, self._trials
        trials.build([winner])  # A twin from an earlier process may not be yet.
        declaration, time_ms = request.declaration, trials.results[winner].time_ms
        notes: dict[str, Any] = {
            "about": declaration.about,
            "checked": declaration.standard.against,
            "stopped": self._stopped,
            "tried": len(trials.results),
            "tunewell": __version__,
            **self._limit.notes(),
        }
        if (actual := request.stored_actual) != request.problem:
            notes["actual"] = {name: actual[name] for name in declaration.keying.buckets}
        if runners_up := self._runners_up(winner):
            notes["runners_up"] = runners_up
        if binary := trials.binary_of(winner):
            notes["binary"] = binary
        if declaration.compiled:
            notes["compiled"] = declaration.compiled
        if (default := trials.results.get(request.default)) and default.time_ms:
            notes["default"] = {"config": default.config, "time_ms": default.time_ms}
        if rejected := [
            each.config
            for _, each in sorted(trials.results.items())
            if each.status in ("wrong_result", "crash")
        ]:
            notes["rejected"] = rejected[:_MOST_REJECTED]
        config = plain(request.domain.config(winner))
        # The config that was checked may be a twin, which has the same binary.
        notes["evidence"] = [evidence._replace(config=config).as_note(config)]
        return StoredDecision(
            request.name,
            request.device,
            declaration.build,
            declaration.space,
            request.problem,
            config,
            time_ms,
            trials.run,
            timestamp(),
            notes,
        )

    def _runners_up(self, winner: Point) -> list[dict[str, Any]]:
        """Where constraints read the arguments: the fastest config for each choice of what they constrain."""
        request, results = self._request, self._trials.results
        if request.read.isdisjoint(request.call.named):
            return []
        fastest: dict[str, Measurement] = {}
        for point in sorted(results, key=lambda point: (point != winner, results[point].time_ms or math.inf)):
            if (each := results[point]).time_ms:
                outline = request.member(each.config)[0].outline
                constrained = {SOLVER, *outline.constrained_by(request.call.named)}
                fastest.setdefault(canonical({name: each.config.get(name) for name in constrained}), each)
        others = list(fastest.values())[1 : 1 + _MOST_RUNNERS_UP]
        return [{"config": each.config, "time_ms": each.time_ms} for each in others]
