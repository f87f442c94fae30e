"""The end of a search: the leading candidates race, and the winner gets its last checks."""

from __future__ import annotations

import functools

from tunewell.check.evidence import Evidence
from tunewell.core.domain import Point
from tunewell.measure.race import Race, spread_of
from tunewell.measure.runner import Timing
from tunewell.tuning.trials import Trials

_SPARE_SECONDS = 0.02  # So much more timing is never worth saving.


class Finals:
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
            if (winner := self._race(sorted(rank, key=rank.__getitem__))) is not None:
                # A race between threads, or state that is kept between calls, may only show now.
                trials.confirm(winner, again=True)
                if trials.has_passed(winner):
                    return rank[winner][1], trials.evidence(winner)
        return None

    def _has_entrants(self) -> bool:
        """The config that the others are compared with may be one that the search itself never tried."""
        trials = self._trials
        if trials.baseline is not None and trials.baseline not in {*trials.results, *trials.failures}:
            with trials.holding_device():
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
        if self._trials.runner.has_own_timer:  # It repeats the kernel as its user sees fit.
            return False
        seconds, share = (30.0, 2.0) if rounds < 3 else (2.0, 1.0) if rounds < 6 else (0.25, 0.5)
        now, allowed = self._trials.elapsed(), max(seconds, share * self._trials.seconds_measuring)
        return now - started < allowed and now < self._trials.seconds

    def _compare_with_default(self, race: Race[Point], winner: Point) -> None:
        """The gain is their ratio, which must not come from two moments at which the machine differed."""
        trials = self._trials
        default = trials.twins.get(trials.configs.default, trials.configs.default)
        is_left_out = default != winner and default in trials.least_ms and default not in race.samples
        if is_left_out and trials.has_passed(default) and not trials.runner.has_own_timer:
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
