"""What the formats share whose file is one search: every config tried on one kernel, device and problem."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tunewell.core.records import NOTHING, Measurement, StoredDecision, digest
from tunewell.formats.documents import is_not_finite
from tunewell.formats.export import Export, Files, note, subject
from tunewell.formats.input_file import InputFile
from tunewell.store.codec import Invalid, Record, shown
from tunewell.store.identity import PerObject, natural_order, quick_canonical

# The notes that keep a file's entry, and the rest of the file.
KERNEL_TUNER, T4 = "kernel_tuner", "t4"
HEADER = "_header"
_OWN_NOTES = frozenset({KERNEL_TUNER, T4, KERNEL_TUNER + HEADER, T4 + HEADER})
# Kernel Tuner's name and T4's for the same part of an entry.
TIMINGS = {
    "compile_time": "compilation",
    "benchmark_time": "benchmark",
    "framework_time": "framework",
    "strategy_time": "search_algorithm",
    "verification_time": "validation",
    "times": "runtimes",
}
_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]{0,30}))|-?[0-9]{1,30}\.[0-9]{1,30}")


class SearchRecords(NamedTuple):
    measurements: list[Measurement]
    decision: StoredDecision | None

    def header(self, own: str) -> dict[str, Any]:
        records: list[Record] = [*filter(None, [self.decision]), *self.measurements]
        return next(filter(None, (note(each, own + HEADER) for each in records)), {})


def with_decision(
    source: InputFile, measurements: list[Measurement], notes: Mapping[str, Any] = NOTHING
) -> list[Record]:
    """One search's measurements, and its fastest as the decision. `notes` go with that, if there is one."""
    times = [each[6] or math.inf for each in measurements]
    if math.inf in times and (untimed := sum(each[5:7] == ("ok", None) for each in measurements)):
        source.remark(f"{source.path}: {untimed:,} ran but have no time above zero, so they cannot win.")
    if (least := min(times, default=math.inf)) == math.inf:
        return [each._replace(notes={**each.notes, **notes}) for each in measurements]
    best = measurements[times.index(least)]
    if times.count(least) > 1:
        tied = (each for each in measurements if each.time_ms == least)
        best = min(tied, key=lambda each: natural_order(each.config))
    return [*measurements, StoredDecision(*best[:3], "", *best[3:5], least, "", best.taken, notes)]


def milliseconds(value: Any, scale: float = 1.0) -> float | None:
    """A time as a file gives it. None if it is missing, or is one that may not win."""
    if type(value) is float or type(value) is int:
        return time_ms if 0 < value < 1e290 and (time_ms := value * scale) else None
    if value is None or is_not_finite(value):
        return None
    raise Invalid(f"the time must be a number, not {shown(value)}")


def as_number(value: Any) -> Any:
    """The number that a tool wrote as a string, such as `"64"`. Any other value stays as it is."""
    if type(value) is not str or not (number := _NUMBER.fullmatch(value)):
        return value
    return int(value) if number[1] else float(value)


def export_searches(export: Export, write: Callable[[Export, SearchRecords], str]) -> Files:
    """A file for each search. A decision that was never measured here counts as its measurement."""
    text_of = PerObject(quick_canonical)
    measured: dict[tuple[Any, ...], list[Measurement]] = {}
    for each in export.measurements:
        measured.setdefault((*each[:3], text_of(each.problem)), []).append(each)
    builds: dict[tuple[Any, ...], list[Any]] = {}
    for kernel, device, build, problem in measured:
        builds.setdefault((kernel, device, problem), []).append(build)
    decided: dict[tuple[Any, ...], StoredDecision] = {}
    for decision in sorted(export.decisions, key=lambda each: (each.taken, each.space)):
        kernel, device, build, problem = *decision[:3], text_of(decision.problem)
        # A plain table's decisions name no build, whatever its rows do.
        for each_build in [build] if any(build) else builds.get((kernel, device, problem), [build]):
            group = measured.setdefault(key := (kernel, device, each_build, problem), [])
            decided[key], chosen = decision, text_of(decision.config)
            if each_build == build and all(text_of(each.config) != chosen for each in group):
                group.append(
                    Measurement(*key[:3], *decision[4:6], "ok", decision.time_ms, taken=decision.taken)
                )
    _require_room(export, [group[0] for group in measured.values()])
    export.lose_provenance(
        [*export.measurements, *export.decisions],
        lambda each: not _OWN_NOTES.isdisjoint(each.notes),
        but="taken",
    )
    return {
        _file_name(group[0], key): write(export, SearchRecords(group, decided.get(key))).encode()
        for key, group in measured.items()
    }


def mention_other_winner(export: Export, search: SearchRecords, written: list[Measurement]) -> None:
    """These formats mark no winner, so a reader takes the fastest."""
    if (decision := search.decision) and any(each.time_ms for each in written):
        least = min(each.time_ms for each in written if each.time_ms)
        if all(each.config != decision.config for each in written if each.time_ms == least):
            export.say(f"the {export.name} format marks no winner, and its fastest is not the decision")


def _require_room(export: Export, firsts: list[Measurement]) -> None:
    if not firsts:
        raise export.refusal("there is no record to write")
    if len(firsts) > 1 and not export.is_folder:
        raise export.refusal(
            f"a file holds one kernel, device, build and problem, and there are {len(firsts):,}, such as "
            f"{subject(firsts[0])}, and {subject(firsts[1])}. Choose one with --kernel and --device, "
            "or name a folder, which gets a file for each"
        )


def _file_name(first: Measurement, key: tuple[Any, ...]) -> str:
    def parts() -> Iterator[str]:
        yield from (first.kernel, first.device)
        yield from (f"{name}={first.problem[name]}" for name in sorted(first.problem))

    readable = re.sub(r"[^A-Za-z0-9=-]+", "_", "-".join(filter(None, parts())))[:150].strip("-_=")
    return f"{readable or 'results'}-{digest(repr(key))[:8]}.json"
