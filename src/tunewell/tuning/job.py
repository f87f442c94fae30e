"""One search. A call runs it at once; a cluster makes it again from its trials for each share of the work."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tunewell.catalog.layers import Catalog
from tunewell.check.cases import Untelling
from tunewell.check.evidence import Evidence
from tunewell.core.domain import SOLVER, Point
from tunewell.core.records import Config, Measurement, StoredDecision, canonical, latest, sizes_in, timestamp
from tunewell.core.state import counted, tally
from tunewell.core.version import __version__
from tunewell.lookup.history import CONFIGS_NOTE, configs_note
from tunewell.lookup.resolver import Plan
from tunewell.measure.race import Race, spread_of
from tunewell.measure.runner import Timing
from tunewell.solvers.configs import Configs
from tunewell.solvers.declaration import as_stored
from tunewell.strategy.choose import SMALL_SPACE, Exhaustive, strategy_for
from tunewell.tuning import messages
from tunewell.tuning.limit import Limit
from tunewell.tuning.trials import Trials, timed_sizes

_SHARE_BEFORE_FINALS = 0.85  # of `seconds`
_BATCHES_AT_ONCE = 8  # Where no result steers the next trial, long batches keep every core compiling.
_MOST_REJECTED = 256
_MOST_RUNNERS_UP = 32
_SPARE_SECONDS = 0.02  # So much more timing is never worth saving.


class Outcome(NamedTuple):
    standing: StoredDecision  # What the store now has. Another process may have published it first.
    decision: StoredDecision  # The search's own.
    measured: list[Measurement]  # The last word on each config. A reason here may quote the caller's data.


class Job:
    """`ask` for configs, `measure` them or `tell` what was measured elsewhere, and `finish`."""

    def __init__(self, trials: Trials, plan: Plan) -> None:
        configs, options = trials.configs, trials.catalog.options
        self.trials, self._configs, self._options, self._replaces = trials, configs, options, plan.replaces
        self._stopped = ""
        self._limit, self._progress = Limit(configs, trials.catalog), messages.Progress(configs, options)
        suggested = self.points(plan.suggested)
        # The default comes early, since it is the baseline and the measure of the gain.
        first = [*suggested[:1], *configs.defaults, *suggested[1:]]
        self._strategy = strategy_for(
            configs.domain,
            budget=options.budget,
            seed=options.seed,
            priors=plan.priors,
            first=first,
            compiled=plan.compiled if trials.has_builds else list,
        )
        self.tell(plan.earlier)
        self._has_resumed = bool(trials.results)
        if self._has_resumed and not self.is_exhaustive and 0 < len(plan.added) <= SMALL_SPACE:
            untried = [
                each for each in dict.fromkeys([*first[:1], *plan.added]) if each not in trials.results
            ]
            self._strategy = Exhaustive(untried, "tried the configs that were added")

    def run(self) -> Outcome:
        """The whole search, here and now."""
        trials = self.trials
        is_blind = self.is_exhaustive and trials.seconds == math.inf and trials.has_builds
        with self._progress:
            while batch := self.ask(trials.at_once * (_BATCHES_AT_ONCE if is_blind else 1)):
                self.measure(batch, may_add=True)
            return self.finish()

    @property
    def is_exhaustive(self) -> bool:
        """Whether no result changes what is tried next."""
        return isinstance(self._strategy, Exhaustive)

    def points(self, configs: Sequence[Config]) -> list[Point]:
        """Those of some stored configs that are valid for this call."""
        return [point for each in configs if (point := self._configs.domain.valid_point(each)) is not None]

    def ask(self, count: int) -> list[Point]:
        """Up to `count` configs to try next, and none once the search is ready to `finish`."""
        if self._should_stop():
            return []
        if not (batch := self._strategy.ask(count)):
            self._stopped = self._strategy.stopped or ""
        return batch

    def tell(self, measurements: Sequence[Measurement]) -> None:
        """Takes in the trials of other processes, where they had the same arguments and the same check."""
        domain, sizes = self._configs.domain, self.trials.sizes
        usable = {
            point: each
            for each in latest(measurements)
            if (each.notes.get("standard"), timed_sizes(each)) == (self.trials.standard.digest, sizes)
            and (each.time_ms or each.status != "ok")
            and (point := domain.valid_point(each.config)) is not None
        }
        # If nothing worked then, the check or the machine may have been mended since. But a crash on a GPU
        # ends the search of a kernel that runs in the caller, which must get past it.
        is_fragile = not self.trials.runs_in_worker and self._configs.call.place.device.runtime != "cpu"
        if self.trials.least_ms or any(
            each.time_ms or (is_fragile and each.status == "crash") for each in usable.values()
        ):
            for point, each in usable.items():
                twin = domain.point(each.notes["same_as"]) if each.notes.get("same_as") else None
                self.trials.adopt(point, each, twin if twin in usable else None)
                self._strategy.tell(point, each.time_ms)

    def pass_over(self, points: Sequence[Point]) -> None:
        """Those of them with no result are not proposed again."""
        for point in set(points) - self.trials.results.keys():
            self._strategy.tell(point, None)

    def measure(self, batch: Sequence[Point], may_add: bool = False) -> None:
        """Builds these configs, then checks and times each, until the search has a reason to stop.

        With `may_add`, the next configs join them while one is slow to compile.
        """
        trials, default = self.trials, self._configs.default
        self._progress.update("compiling" if trials.has_builds else "timing", trials)
        batch = list(batch)

        def spare() -> list[Point]:
            batch.extend(more := self._strategy.ask(1))
            return more

        trials.build(batch, spare if may_add else None)
        if trials.needs_baseline and default in batch:
            batch.sort(key=lambda point: point != default)
        else:
            trials.set_baseline()
        with trials.holding_device():
            for point in batch:
                trials.attempt(point)
                if result := trials.results.get(point):
                    is_out = trials.twins.get(point, point) in trials.failures
                    self._strategy.tell(point, None if is_out else result.time_ms)
                messages.require_progress(trials)
                self._progress.update("timing", trials)
                if self._should_stop():
                    break
        if trials.runs_in_worker:
            trials.save()
        if not self.is_exhaustive and not trials.runs_beside_program:
            self._limit.measure_if_worthwhile(trials.elapsed())

    def finish(self) -> Outcome:
        """Runs the finals, and publishes the winner."""
        trials, store = self.trials, self.trials.catalog.store
        trials.set_baseline()
        messages.require_agreement(trials)
        self._progress.update("finals", trials)
        if (won := Finals(trials).winner()) is None:
            messages.require_agreement(trials)  # Its results may differ from one run to the next.
            raise messages.nothing_worked(trials)
        trials.uphold_disagreements()
        decision = self._decision(*won)
        messages.warn_of_left_out(trials)
        messages.warn_of_idle_hints(trials)
        trials.save()
        # A config that lacked memory gets one more chance, in the next process.
        is_cut_short = any(each.status == "starved" for each in trials.failures.values())
        if is_cut_short and not (self._has_resumed or self._replaces):
            standing = store.hold(decision)
        else:
            standing = store.publish(decision, supersede=self._replaces)
        self._progress.finish(decision)
        measured = [
            each
            if each.status == "ok"
            else each._replace(notes={**each.notes, "reason": trials.detail(point)})
            for point, each in trials.results.items()
        ]
        tally(
            "searched",
            self._configs.name,
            problem=self._configs.key,
            seconds=trials.elapsed(),
            time_ms=decision.time_ms,
            default_ms=decision.default and decision.default[1],
            rejected=[each.status for each in measured if each.status != "ok"],
        )
        return Outcome(standing, decision, measured)

    def _should_stop(self) -> bool:
        if not self._stopped and self.trials.least_ms:
            if not self.trials.repeats:
                self._stopped = "found that the kernel does not repeat itself"
            elif self.trials.elapsed() > _SHARE_BEFORE_FINALS * self.trials.seconds:
                self._stopped = f"reached the limit of {self.trials.seconds:g} s"
            elif self._options.budget != "all" and self._is_at_limit():
                self._stopped = "came within noise of the device's limit"
        return bool(self._stopped)

    @property
    def _has_times_for_call(self) -> bool:
        """Whether the trials had the sizes of the job's own call, from which its limit is worked out."""
        return self.trials.sizes == sizes_in(self._configs.recorded_arguments)

    def _is_at_limit(self) -> bool:
        return self._has_times_for_call and self._limit.is_reached(self.trials.least_ms.values())

    def _decision(self, winner: Point, evidence: Evidence) -> StoredDecision:
        configs, trials, declaration = self._configs, self.trials, self._configs.declaration
        trials.build([winner])  # A twin from an earlier process may not be built yet.
        config, actual, default = (
            configs.stored(winner),
            as_stored(configs.call.actual),
            trials.results.get(configs.default),
        )
        rejected = [
            each.config
            for _, each in sorted(trials.results.items())
            if each.status in ("wrong_result", "crash")
        ]
        optional = {
            "actual": actual != configs.call.problem
            and {name: actual[name] for name in declaration.keying.buckets},
            "runners_up": self._runners_up(winner),
            "binary": winner in trials.candidates and trials.candidates[winner].variant.binary,
            "compiled": declaration.compiled,
            "default": default and default.time_ms and {"config": default.config, "time_ms": default.time_ms},
            "rejected": rejected[:_MOST_REJECTED],
            CONFIGS_NOTE: configs_note(configs),
            "reproducible": configs.is_reproducible and self._cost_of_same_bits(winner),
        }
        notes = {
            "about": declaration.about,
            "checked": declaration.standard.against,
            "stopped": self._stopped,
            "tried": len(trials.results),
            "tunewell": __version__,
            **(self._limit.notes() if self._has_times_for_call else {}),
            **{name: note for name, note in optional.items() if note},
            # The config that was checked may be a twin, which has the same binary.
            "evidence": [evidence._replace(config=config).as_note(config)],
        }
        subject = configs.name, configs.device, declaration.build, declaration.space, configs.call.problem
        return StoredDecision(
            *subject, config, trials.results[winner].time_ms, trials.run, timestamp(), notes
        )

    def _cost_of_same_bits(self, winner: Point) -> dict[str, Any]:
        trials, left_out = self.trials, self.trials.with_other_bits
        times = [
            trials.results[point].time_ms or math.inf
            for point in (winner, *left_out)
            if point in trials.results
        ]
        return {"fastest_ms": min(times), "left_out": len(left_out), "repeats": trials.repeats}

    def _runners_up(self, winner: Point) -> list[dict[str, Any]]:
        """Where constraints read the arguments: the fastest config for each choice of what they constrain."""
        configs, results = self._configs, self.trials.results
        if not configs.depends_on_arguments:
            return []
        fastest: dict[str, Measurement] = {}
        for point in sorted(results, key=lambda point: (point != winner, results[point].time_ms or math.inf)):
            if (each := results[point]).time_ms and point not in self.trials.failures:
                constrained = {SOLVER, *configs.solver(point).outline.constrained_by(configs.call.named)}
                fastest.setdefault(canonical({name: each.config.get(name) for name in constrained}), each)
        others = list(fastest.values())[1 : 1 + _MOST_RUNNERS_UP]
        return [{"config": each.config, "time_ms": each.time_ms} for each in others]


class Finals:
    """The end of a search: the leading candidates race, and the winner gets its last checks."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials

    def winner(self) -> tuple[Point, Evidence] | None:
        """None if every candidate has failed."""
        trials, default = self._trials, self._trials.configs.default
        while self._has_entrants():
            # Of the configs that share a binary, the default or else the earliest speaks for all.
            rank = {point: (point != default, point) for point in trials.least_ms}
            for point, twin in trials.twins.items():
                if twin in rank:
                    rank[twin] = min(rank[twin], (point != default, point))
            winner = self._race(sorted(rank, key=rank.__getitem__))
            if winner is not None and (evidence := trials.last_check(winner)):
                return rank[winner][1], evidence
        return None

    def _has_entrants(self) -> bool:
        """The config that the others are compared with may be one that the search itself never tried."""
        trials = self._trials
        if trials.baseline is not None and trials.baseline not in {*trials.results, *trials.failures}:
            with trials.holding_device():
                trials.attempt(trials.baseline)
        if not trials.least_ms and trials.with_other_bits and (anchor := trials.anchor()) is not None:
            with trials.holding_device():
                trials.attempt(anchor)
        return bool(trials.least_ms)

    def _race(self, points: list[Point]) -> Point | None:
        """None if a failure has changed the field."""
        trials = self._trials
        spare_ms = 1e3 * max(_SPARE_SECONDS, trials.seconds_measuring / 8)
        race = Race({point: trials.least_ms[point] for point in points}, spare_ms)
        trials.verify(entrants := race.field)
        for point in entrants:  # An earlier process may have timed it without comparing its bits.
            trials.compare_bits(point, thoroughly=False)
        if not all(map(trials.has_passed, entrants)):
            return None
        race.run(trials.time_round, functools.partial(self._has_time, trials.elapsed()))
        if (winner := race.winner()) is None:
            if not all(map(trials.has_passed, entrants)):
                return None
            # The clock has failed, so the first looks must do.
            winner = min(entrants, key=trials.least_ms.__getitem__)
        self._compare_with_default(race, winner)
        self._record(race, winner)
        return winner if trials.has_passed(winner) else None

    def _has_time(self, started: float, rounds: int) -> bool:
        """The finals take about as long as the search's own timing, with more for the first rounds."""
        if self._trials.has_own_timer:  # It repeats the kernel as its user sees fit.
            return False
        seconds, share = (30.0, 2.0) if rounds < 3 else (2.0, 1.0) if rounds < 6 else (0.25, 0.5)
        now, allowed = self._trials.elapsed(), max(seconds, share * self._trials.seconds_measuring)
        return now - started < allowed and now < self._trials.seconds

    def _compare_with_default(self, race: Race[Point], winner: Point) -> None:
        """The gain is their ratio, which must not come from two moments at which the machine differed."""
        trials = self._trials
        default = trials.twins.get(trials.configs.default, trials.configs.default)
        is_left_out = default != winner and default in trials.least_ms and default not in race.samples
        if is_left_out and trials.has_passed(default) and not trials.has_own_timer:
            seconds = (trials.least_ms[default] + trials.least_ms[winner]) / 1e3
            is_cheap = seconds <= max(_SPARE_SECONDS, trials.seconds_measuring / 16)
            if is_cheap and trials.elapsed() + seconds < trials.seconds:
                race.add_round(trials.time_round([default, winner]))

    def _record(self, race: Race[Point], winner: Point) -> None:
        trials = self._trials
        first = {point: trials.results[point].time_ms or least for point, least in trials.least_ms.items()}
        for point, time_ms in race.comparable_times(winner, first).items() if winner in first else ():
            samples = race.samples.get(point, [])
            if samples or time_ms != first[point]:
                measured = Timing(time_ms, spread_of(samples, time_ms), trials.least_ms[point])
                trials.record(point, measured, stage="final" if samples else "corrected")


def search(configs: Configs, plan: Plan, catalog: Catalog) -> Outcome:
    """A call on which no config could fail a check counts as no search."""
    with counted("searches", unless=Untelling), Trials(configs, catalog) as trials:
        return Job(trials, plan).run()
