"""T4, the open format for tuning results: one search, with no kernel, device or problem named."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

from tunewell.core.errors import NewerFormat
from tunewell.core.records import NOTHING, Measurement
from tunewell.formats.dates import stamp_of, taken_at
from tunewell.formats.documents import Document, dumps
from tunewell.formats.exporting import POSITION, Export, Files, in_order, note, position
from tunewell.formats.searches import (
    HEADER,
    KERNEL_TUNER,
    T4,
    T4_UNIT,
    TIMINGS,
    Search,
    export_searches,
    mention_other_winner,
    milliseconds,
    with_decision,
)
from tunewell.formats.source import Source
from tunewell.store.codec import NO_BUILD, Invalid, Record, shown
from tunewell.store.identity import natural_order, sorted_text

_SIGNS = ("schema_version", "timeunit", "invalidity", "configuration")
_STATUSES = {
    "correct": "ok",
    "constraints": "compile_error",  # A restriction ruled it out, so it never ran.
    "compile": "compile_error",
    "runtime": "launch_error",
    "correctness": "wrong_result",
    "timeout": "timeout",
}
_INVALIDITIES = {status: word for word, status in _STATUSES.items()} | {"crash": "runtime"}
_SCALES = {
    word + plural: scale
    for scale, words in (
        (1e3, "s sec second"),
        (1.0, "ms msec millisecond milisecond"),
        (1e-3, "us usec microsecond \u00b5s \u03bcs"),
        (1e-6, "ns nsec nanosecond"),
    )
    for word in words.split()
    for plural in (("", "s") if len(word) > 2 else ("",))
}


def detect(source: Source) -> bool:
    return source.is_object_with("results") and source.is_object_with(*_SIGNS)


def read(source: Source) -> Iterator[Record]:
    header = Document(source).parse()
    version = re.match(r"[0-9]{1,9}(?=\.)", str(header.get("schema_version")))
    if version and int(version[0]) > 1:
        cause = f"is version {version[0]} of T4, and this release reads version 1. Upgrade tunewell"
        raise source.fault("schema_version", cause, NewerFormat)
    try:
        if type(results := header.pop("results", None)) is not list:
            raise Invalid(f"results must be a list, not {shown(results)}")
        scale = _scale(unit := _unit(header))
    except Invalid as cause:
        raise source.fault("the top level", f"{cause}. Correct or restore the file") from None
    problem: dict[str, Any] = {}
    measurements, new = [], tuple.__new__
    for index, result in enumerate(results):
        try:
            if type(result) is not dict or type(config := result.pop("configuration", None)) is not dict:
                raise Invalid("a result must be an object, with its configuration as another")
            status, time_ms = _outcome(result, scale)
        except Invalid as cause:
            source.report(source.fault(f"results[{index}]", f"{cause}. Correct or remove that result"))
            continue
        notes = {T4: result} if scale == 1 else {T4: result, T4_UNIT: unit}
        taken = taken_at(result.get("timestamp"))
        fields = "", "", NO_BUILD, problem, config, status, time_ms, None, NOTHING, "", taken, notes
        measurements.append(new(Measurement, fields))
    # Where the timestamps give the order, a result stays one record in every file that repeats it.
    stamps = [each.taken for each in measurements]
    if not all(map(operator.lt, stamps, stamps[1:])):
        for index, each in enumerate(measurements):
            each.notes[POSITION] = index  # type: ignore[index]
    parameters = list(measurements[0].config) if measurements else []
    return iter(with_decision(source, measurements, {T4 + HEADER: {"top": header, "parameters": parameters}}))


def _unit(header: dict[str, Any]) -> Any:
    return metadata.get("timeunit") if type(metadata := header.get("metadata")) is dict else None


def _scale(unit: Any) -> float:
    if not unit:
        return 1.0
    if (scale := _SCALES.get(str(unit).strip().lower())) is None:
        raise Invalid(
            f"the unit of time must be seconds, or milli-, micro- or nanoseconds, not {shown(unit)}"
        )
    return scale


def _outcome(result: dict[str, Any], scale: float) -> tuple[str, float | None]:
    if type(word := result.get("invalidity")) is not str or word not in _STATUSES:
        raise Invalid(f"invalidity must be one of {', '.join(_STATUSES)}, not {shown(word)}")
    if word != "correct":
        return _STATUSES[word], None
    if type(measured := result.get("measurements", [])) is not list:
        raise Invalid(f"measurements must be a list, not {shown(measured)}")
    for item in measured:
        if type(item) is not dict:
            raise Invalid(f"a measurement must be an object, not {shown(item)}")
        if (name := item.get("name")) == "time" or str(name).strip().lower() == "time":
            return "ok", milliseconds(
                item.get("value"), _scale(unit) if (unit := item.get("unit")) else scale
            )
    return "ok", None


def export(export: Export) -> Files:
    return export_searches(export, _write)


def _write(export: Export, search: Search) -> str:
    kept = search.header(T4)
    top = dict(kept["top"]) if type(kept.get("top")) is dict else None
    unit = None if top is None else _unit(top)
    scale = _SCALES.get(str(unit or "ms").strip().lower())
    units = {_SCALES.get(str(each.notes.get(T4_UNIT, "ms")).strip().lower()) for each in search.measurements}
    if top is None or not scale or units != {scale}:
        top, scale = {"metadata": {"timeunit": "milliseconds"}, "schema_version": "1.0.0"}, 1.0
    first = search.measurements[0]
    if named := [name for name in ("kernel", "device", "problem") if getattr(first, name)]:
        lists = ", or for tune_params" * bool(search.header(KERNEL_TUNER))
        export.say(f"the t4 format has no place for the {', '.join(named)}{lists}")
    names = kept.get("parameters", search.header(KERNEL_TUNER).get("tune_params_keys"))
    ordered = sorted(
        search.measurements, key=lambda each: (position(each), each.taken, natural_order(each.config))
    )
    results = [
        {"configuration": in_order(each.config, names)} | _result(export, each, scale) for each in ordered
    ]
    mention_other_winner(export, search, ordered)
    top.pop("results", None)
    fields = "".join(f"{dumps(name)}: {dumps(value)},\n" for name, value in top.items())
    return f'{{\n{fields}"results": [\n' + ",\n".join(map(dumps, results)) + "\n]\n}\n"


def _result(export: Export, each: Measurement, scale: float) -> dict[str, Any]:
    result = {name: value for name, value in note(each, T4).items() if name != "configuration"}
    try:
        if _scale(each.notes.get(T4_UNIT)) == scale and _outcome(result, scale) == (
            each.status,
            each.time_ms,
        ):
            return result
    except Invalid:
        pass
    if result:
        export.say("some results were edited or are in another unit, so only their time and status are kept")
    if each.status == "crash":
        export.say("T4 has no status crash, so it became runtime")
    entry = note(each, KERNEL_TUNER)
    measured = [{"name": "time", "value": each.time_ms, "unit": "ms"}] if each.time_ms else []
    measured += [
        {
            "name": name,
            "value": value if type(value) in (int, float, str, list) else sorted_text(value),
            "unit": "",
        }
        for name, value in entry.items()
        if name not in (*TIMINGS, "time", "timestamp")
    ]
    is_ruled_out = each.status == "compile_error" and "InvalidConfig" in entry.values()
    stamp = entry.get("timestamp")
    return ({"timestamp": stamp} if type(stamp) is str else stamp_of(each.taken)) | {
        "times": {
            ours: entry[its]
            for its, ours in TIMINGS.items()
            if type(entry.get(its)) in ((list,) if its == "times" else (int, float))
        },
        "invalidity": "constraints" if is_ruled_out else _INVALIDITIES[each.status],
        "correctness": int(each.status == "ok"),
        "measurements": measured,
        "objectives": ["time"],
    }
