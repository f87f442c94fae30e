"""Merging: the union of the measurements, and one decision for each exact key."""

from __future__ import annotations

import enum
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tunewell.core.records import HARMFUL, Measurement, StoredDecision, canonical, describe, is_check
from tunewell.store.codec import NO_BUILD, Record, to_object
from tunewell.store.identity import PerObject, natural_order, quick_canonical, sorted_text
from tunewell.store.memory import MemoryStore

NEAR_TIE = 1.01


class OnConflict(enum.StrEnum):
    fastest = "fastest"
    error = "error"
    first = "first"
    last = "last"


class Contender(NamedTuple):
    origin: str
    decision: StoredDecision


class MergeConflict(NamedTuple):
    """One exact key with different configs. `chosen` is None under the policy `error`."""

    claims: list[Contender]
    chosen: StoredDecision | None

    def __str__(self) -> str:
        first = self.claims[0].decision
        sides = dict.fromkeys(f"{origin} has {describe(each.config)}" for origin, each in self.claims)
        outcome = f"; kept {describe(self.chosen.config)}" if self.chosen else ""
        subject = f"{first.kernel or '(no kernel)'} on {first.device or '(no device)'}"
        return f"{subject} for {describe(first.problem)}: {'; '.join(sides)}{outcome}"


class Merged(NamedTuple):
    measured: MemoryStore
    decisions: list[StoredDecision]
    conflicts: list[MergeConflict]


def merge(inputs: Iterable[tuple[str, Iterable[Record]]], policy: OnConflict = OnConflict.fastest) -> Merged:
    """Merge named streams of records. Only `first` and `last` depend on their order."""
    claims: defaultdict[object, list[Contender]] = defaultdict(list)
    text_of = PerObject(quick_canonical)

    def measurements() -> Iterator[Measurement]:
        for origin, records in inputs:
            for each in records:
                if isinstance(each, Measurement):
                    yield each
                else:
                    claims[*each[:4], text_of(each.problem)].append(Contender(origin, each))

    merged = Merged(MemoryStore("merged", measurements()), [], [])
    for rivals in claims.values():
        chosen: StoredDecision | None = rivals[0].decision
        if len(rivals) > 1:
            by_config: defaultdict[str, list[StoredDecision]] = defaultdict(list)
            for _, each in rivals:
                by_config[text_of(each.config)].append(each)
            if len(by_config) == 1 or policy in ("first", "last"):
                chosen = _latest(by_config[text_of(rivals[-1 if policy == "last" else 0].decision.config)])
            elif policy == "fastest":
                evidence = merged.measured.measurements(*rivals[0].decision[:2], rivals[0].decision.problem)
                chosen = _latest(by_config[_fastest(by_config, evidence, text_of)])
            else:
                chosen = None
            if len(by_config) > 1:
                merged.conflicts.append(MergeConflict(rivals, chosen))
        if chosen:
            merged.decisions.append(chosen)
    return merged


def _latest(alike: list[StoredDecision]) -> StoredDecision:
    """One whole record of several that chose the same config."""
    if len(alike) == 1:
        return alike[0]
    ranks = [(each.taken, -(each.time_ms or math.inf)) for each in alike]
    best = max(ranks)
    leaders = [each for each, rank in zip(alike, ranks, strict=True) if rank == best]
    return leaders[0] if len(leaders) == 1 else min(leaders, key=lambda each: sorted_text(to_object(each)))


def _fastest(
    by_config: dict[str, list[StoredDecision]],
    evidence: Iterable[Measurement],
    text_of: Callable[[object], str],
) -> str:
    decisions = [each for alike in by_config.values() for each in alike]
    build = decisions[0].build
    timed: dict[str, list[Measurement]] = {config: [] for config in by_config}
    wrong = {text_of(config) for each in decisions for config in each.rejected}
    for each in evidence:
        # A plain table's decisions name no build, whatever its rows do.
        if (
            build in (each.build, NO_BUILD)
            and not is_check(each)
            and (config := text_of(each.config)) in timed
        ):
            if each.status in HARMFUL:
                wrong.add(config)
            elif each.status == "ok" and each.time_ms:
                timed[config].append(each)
    times = {config: _Times(timed[config], by_config[config]) for config in by_config}
    rivals = [config for config in times if config not in wrong] or list(times)
    rivals = [config for config in rivals if times[config].overall] or rivals
    # Each is judged by its worst showing, which stays well defined when comparisons go round in a circle.
    worst = {one: max(times[one].over(times[other]) for other in rivals) for one in rivals}
    least = min(worst.values())
    tied = [config for config in rivals if worst[config] <= least * NEAR_TIE]
    return min(tied, key=lambda config: natural_order(by_config[config][0].config))


class _Times:
    """One config's times, grouped by what makes them comparable with another's."""

    def __init__(self, measurements: list[Measurement], decisions: list[StoredDecision]) -> None:
        runs: defaultdict[object, list[float]] = defaultdict(list)
        finals: defaultdict[object, list[float]] = defaultdict(list)
        sizes: defaultdict[object, list[float]] = defaultdict(list)
        for each in measurements:
            assert each.time_ms
            size = canonical(dict(each.arguments)) if each.arguments else ""
            sizes[size].append(each.time_ms)
            if each.run:
                (finals if each.notes.get("stage") == "final" else runs)[each.run, size].append(each.time_ms)
        self._first, self._final, self._sizes = (
            {key: statistics.median(times) for key, times in groups.items()}
            for groups in (runs, finals, sizes)
        )
        known = [each.time_ms for each in measurements or decisions if each.time_ms]
        known = known or [each.time_ms for each in decisions if each.time_ms]
        self.overall = statistics.median(known) if known else None

    def over(self, other: _Times) -> float:
        """How many times as long this config takes as `other`. 1 if there is no telling."""
        # Within a run, like is set against like where both have it, and final timings come first.
        in_runs = _ratios(self._first | self._final, other._first | other._final)
        in_runs |= _ratios(self._first, other._first) | _ratios(self._final, other._final)
        if ratios := in_runs or _ratios(self._sizes, other._sizes):
            return math.exp(statistics.median(ratios.values()))
        if (self._sizes and other._sizes) or not (self.overall and other.overall):
            return 1.0
        return self.overall / other.overall


def _ratios(ours: dict[object, float], theirs: dict[object, float]) -> dict[object, float]:
    """As logarithms, so that swapping the two configs only changes the sign."""
    return {
        key: max(-600, min(600, math.log(ours[key]) - math.log(theirs[key]))) for key in ours.keys() & theirs
    }
