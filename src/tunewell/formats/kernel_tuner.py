"""Kernel Tuner's cache file: one search, which a running or killed tuner leaves unclosed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from tunewell.core.errors import FormatError
from tunewell.core.records import HARMFUL, NOTHING, Measurement, Problem, StoredDecision
from tunewell.formats.dates import stamp_of, taken_at
from tunewell.formats.documents import Document, dumps
from tunewell.formats.export import Export, Files, note, subject
from tunewell.formats.input_file import InputFile, LeftOut
from tunewell.formats.searches import (
    HEADER,
    KERNEL_TUNER,
    T4,
    TIMINGS,
    SearchRecords,
    export_searches,
    mention_other_winner,
    milliseconds,
    with_decision,
)
from tunewell.formats.t4_results import is_unit, kept_result, rescaled, scale_of, timing_of
from tunewell.store.codec import NO_BUILD, Invalid, Record, shown, text_of
from tunewell.store.identity import natural_order, sorted_text

_CACHE_FIRST = re.compile(r'\s*\{\s*"cache"\s*:\s*\{')  # As when an editor has sorted the names.
_STATUSES = {
    "CompilationFailedConfig": "compile_error",
    "InvalidConfig": "compile_error",  # A restriction ruled it out, so it never ran.
    "RuntimeFailedConfig": "launch_error",
    "ErrorConfig": "launch_error",
}
_KEY = "kernel_tuner_key"  # Only where the values do not spell it, as with a tuple.
_NEEDED_FOR_A_TIME_LIMIT = {"compile_time", "verification_time", "benchmark_time"}


def detect(source: InputFile) -> bool:
    return source.is_object_with("tune_params_keys") or bool(_CACHE_FIRST.match(source.head))


def read(source: InputFile) -> Iterator[Record]:
    header = _closed(source).value(report_repeats=True)
    try:
        cache, names = header.pop("cache", None), header.get("tune_params_keys")
        if type(cache) is not dict:
            raise Invalid(f"cache must be an object of entries, not {shown(cache)}")
        if type(names) is not list or {str} != {str, *map(type, names)} or len(set(names)) < len(names):
            raise Invalid("tune_params_keys must list the names of the parameters, once each")
        kernel, device = (text_of(name, header.pop(name, "")) for name in ("kernel_name", "device_name"))
    except Invalid as cause:
        raise source.fault("the top level", f"{cause}. Correct or restore the file") from None
    problem = {"problem_size": header.pop("problem_size")} if "problem_size" in header else {}
    objective, spelling = _objective(header), ",".join(["%s"] * len(names))
    measurements, new = [], tuple.__new__
    for key, entry in cache.items():
        try:
            try:
                config = {name: entry.pop(name) for name in names}
                time_ms = entry.get("time")
            except KeyError as name:
                raise Invalid(f"it lacks the parameter {name}") from None
            except (AttributeError, TypeError):
                raise Invalid(f"an entry must be an object, not {shown(entry)}") from None
            status = "ok"
            if type(time_ms) is not float or not 0 < time_ms < 1e290 or "__error__" in entry or objective:
                status, time_ms = _outcome(entry, objective)
        except Invalid as cause:
            source.report(source.fault(f"cache[{key[:200]!r}]", f"{cause}. Correct or remove that entry"))
            continue
        if time_ms and type(entry["time"]) is float:
            del entry["time"]
        notes = {KERNEL_TUNER: entry}
        if key != spelling % tuple(config.values()):
            notes[_KEY] = key
        taken = taken_at(entry.get("timestamp"))
        fields = kernel, device, NO_BUILD, problem, config, status, time_ms, None, NOTHING, "", taken, notes
        measurements.append(new(Measurement, fields))
    return iter(with_decision(source, measurements, {KERNEL_TUNER + HEADER: header}))


def _closed(source: InputFile) -> Document:
    document = Document(source)
    if not document.unclosed:
        return document
    text = document.text.rstrip()
    if document.unclosed == 2 and text.endswith((",", "{", "}")):
        source.remark(f"{source.path}: is unclosed, as a running or killed tuner leaves it.")
        return Document(source, text.removesuffix(",") + "}}")
    # The tuner appends a line for each entry, so a kill can tear only the last.
    whole, _, torn = text.rpartition("\n")
    if torn.startswith('"') and whole.rstrip().endswith(("},", "{")):
        mended = Document(source, whole.rstrip().removesuffix(",") + "}}")
        try:
            is_cache = "cache" in mended.value()
        except FormatError:
            is_cache = False
        if is_cache:
            cause = "the file is cut short inside this entry, so it is left out. Remove the line"
            source.report(source.fault(whole.count("\n") + 2, cause, LeftOut))
            return mended
    return document


def _objective(header: dict[str, Any]) -> str:
    """The other field in which a failure may stand, if there is one."""
    return name if type(name := header.get("objective")) is str and name != "time" else ""


def _outcome(entry: dict[str, Any], objective: str) -> tuple[str, float | None]:
    for name in "__error__", "time", objective:
        if type(failure := entry.get(name)) is str and failure in _STATUSES:
            return _STATUSES[failure], None
    return ("launch_error", None) if entry.get("__error__") else ("ok", milliseconds(entry.get("time")))


def export(export: Export) -> Files:
    return export_searches(export, _write)


def _write(export: Export, search: SearchRecords) -> str:
    first, kept = search.measurements[0], search.header(KERNEL_TUNER)
    if missing := [name for name in ("kernel", "device") if not getattr(first, name)]:
        options = " and ".join(f"--{name}" for name in missing)
        raise export.refusal(f"the records name no {' or '.join(missing)}. Give {options}")
    names = _parameters(export, search, kept.get("tune_params_keys", search.header(T4).get("parameters")))
    rivals: dict[str, list[Measurement]] = {}
    for each in sorted(search.measurements, key=lambda each: (each.taken, natural_order(each.config))):
        key = each.notes.get(_KEY)
        key = key if type(key) is str else ",".join(str(each.config[name]) for name in names)
        rivals.setdefault(key, []).append(each)
    chosen = {key: _last_word(group, search.decision) for key, group in rivals.items()}
    written = list(chosen.values())
    export.cannot_hold("a second measurement of a config", len(search.measurements) - len(chosen))
    mention_other_winner(export, search, written)
    entries = {
        key: {name: each.config[name] for name in names} | _entry(export, each, _objective(kept))
        for key, each in chosen.items()
    }
    header: dict[str, Any] = {"device_name": first.device, "kernel_name": first.kernel}
    header |= _problem_size(export, first.problem)
    header |= {"tune_params_keys": names, "tune_params": _values(names, kept.get("tune_params"), written)}
    header |= {name: kept[name] for name in sorted(kept.keys() - header.keys() - {"cache"})}
    if not kept:
        header["objective"] = "time"
        _mention_gaps(export, header["tune_params"], entries)
    lines = ",\n".join(f"{dumps(key)}: {dumps(entry)}" for key, entry in entries.items())
    # To append, Kernel Tuner cuts off exactly these last three characters.
    return f'{dumps(header, indent="")[:-2]},\n"cache": {{\n{lines}' + "}\n}"


def _parameters(export: Export, search: SearchRecords, known: Any) -> list[str]:
    first = search.measurements[0]
    for each in search.measurements:
        if each.config.keys() != first.config.keys():
            odd = min(each.config.keys() ^ first.config.keys())
            raise export.refusal(
                f"every config needs the same parameters, but some of {subject(each)} lack {odd}"
            )
    if type(known) is list and sorted(known, key=str) == sorted(first.config):
        return known
    if len(first.config) > 1:
        export.say(f"Kernel Tuner must be given tune_params in this order: {', '.join(first.config)}")
    return list(first.config)


def _last_word(measurements: list[Measurement], decision: StoredDecision | None) -> Measurement:
    def weight(each: Measurement) -> tuple[Any, ...]:
        is_decided = decision is not None and (each.config, each.time_ms) == decision[5:7]
        is_final = each.notes.get("stage") == "final"
        return is_decided, each.status in HARMFUL, each.taken, is_final, -(each.time_ms or math.inf)

    return max(measurements, key=weight) if len(measurements) > 1 else measurements[0]


def _entry(export: Export, each: Measurement, objective: str) -> dict[str, Any]:
    rest = note(each, KERNEL_TUNER) if KERNEL_TUNER in each.notes else _from_elsewhere(each)
    rest = {name: value for name, value in rest.items() if name not in each.config}
    entry = {"time": each.time_ms} | rest if each.time_ms else rest
    try:
        if _outcome(entry, objective) == (each.status, each.time_ms if each.status == "ok" else None):
            return entry
    except Invalid:
        pass
    # The record came from elsewhere, or has been edited since: its own fields count.
    entry = {name: value for name, value in rest.items() if name not in ("time", "__error__", objective)}
    if each.status == "ok":
        return {"time": each.time_ms} | entry if each.time_ms else entry
    if each.status in HARMFUL:
        export.say(f"Kernel Tuner has no status {each.status}, so it became RuntimeFailedConfig")
    if note(each, T4).get("invalidity") == "constraints":
        return {"time": "InvalidConfig"} | entry
    failure = "CompilationFailedConfig" if each.status == "compile_error" else "RuntimeFailedConfig"
    return {"time": failure} | entry


def _from_elsewhere(each: Measurement) -> dict[str, Any]:
    """Kernel Tuner's times are all in milliseconds."""
    result, unit = kept_result(each)
    times = rescaled(times, scale_of(unit)) if type(times := result.get("times")) is dict else {}
    if "compilation_time" in times:  # The schema's name for it, which few files use.
        times = {"compilation": times["compilation_time"]} | times
    entry = {ours: times[its] for ours, its in TIMINGS.items() if its in times}
    timing = timing_of(result)
    for item in measured if type(measured := result.get("measurements")) is list else ():
        name = item.get("name") if type(item) is dict and item is not timing else None
        if type(name) is str and name not in ("time", "__error__"):
            scale = scale_of(item["unit"]) if is_unit(item.get("unit")) else 1.0
            entry[name] = rescaled(item.get("value"), scale)
    return entry | ({"timestamp": result["timestamp"]} if "timestamp" in result else stamp_of(each.taken))


def _problem_size(export: Export, problem: Problem) -> dict[str, Any]:
    if problem.keys() == {"problem_size"}:
        return problem
    sizes = {
        name: value if type(value) is list else [value]
        for name, value in sorted(problem.items())
        if all(type(size) is int for size in (value if type(value) is list else [value]))
    }
    if not (flat := [size for each in sizes.values() for size in each]):
        export.say("the records give no size, so there is no problem_size, and Kernel Tuner checks none")
        return {}
    rest = ", ".join(sorted(problem.keys() - sizes.keys()))
    export.say(
        f"problem_size holds {', '.join(sizes)}, without names" + f"; it cannot hold {rest}" * bool(rest)
    )
    return {"problem_size": flat if len(flat) > 1 else flat[0]}


def _values(names: list[str], known: Any, measurements: list[Measurement]) -> dict[str, Any]:
    """Each parameter's values: those that the file listed, then any others that were measured."""
    values = {}
    for name in names:
        listed = known.get(name) if type(known) is dict else None
        listed = listed if type(listed) is list else []
        seen = {repr(each.config[name]): each.config[name] for each in measurements}.values()
        spelt = set(map(natural_order, listed))
        others = {sorted_text(value): value for value in seen if natural_order(value) not in spelt}
        values[name] = listed + sorted(others.values(), key=natural_order)
    return values


def _mention_gaps(export: Export, values: dict[str, list[Any]], entries: dict[str, dict[str, Any]]) -> None:
    if (whole := math.prod(map(len, values.values()))) > len(entries):
        export.say(
            f"it has {len(entries):,} of {whole:,} combinations; a simulation must restrict itself to those"
        )
    if any(not entry.keys() >= _NEEDED_FOR_A_TIME_LIMIT for entry in entries.values()):
        export.say(
            "the records have no compile or benchmark times, which a simulation with a time limit needs"
        )
