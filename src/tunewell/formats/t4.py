"""T4, the open format for tuning results: one search, with no kernel or problem named."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

from tunewell.core.errors import refuse_newer
from tunewell.core.records import NOTHING, Measurement
from tunewell.formats.dates import stamp_of, taken_at
from tunewell.formats.documents import Document, dumps
from tunewell.formats.export import POSITION, Export, Files, in_order, note, position
from tunewell.formats.input_file import InputFile
from tunewell.formats.searches import (
    HEADER,
    KERNEL_TUNER,
    T4,
    TIMINGS,
    SearchRecords,
    as_number,
    export_searches,
    mention_other_winner,
    with_decision,
)
from tunewell.formats.t4_results import (
    STATUSES,
    UNIT,
    Result,
    is_unit,
    kept_result,
    outcome,
    rescaled,
    scale_of,
    timing_of,
    unit_of,
)
from tunewell.store.codec import NO_BUILD, Invalid, Record, shown, text_of
from tunewell.store.identity import natural_order, sorted_text

_SIGNS = ("schema_version", "timeunit", "invalidity", "configuration")
_INVALIDITIES = {status: word for word, status in STATUSES.items()} | {"crash": "runtime"}


def detect(source: InputFile) -> bool:
    return source.is_object_with("results") and source.is_object_with(*_SIGNS)


def read(source: InputFile) -> Iterator[Record]:
    header = Document(source).value()
    version = re.match(r"[0-9]{1,9}(?=\.)", str(header.get("schema_version")))
    refuse_newer(f"{source.path}: schema_version", "T4", version and int(version[0]), 1)
    try:
        if type(results := header.pop("results", None)) is not list:
            raise Invalid(f"results must be a list, not {shown(results)}")
        scale_of(file_unit := _metadata(header).get("timeunit"))
        device = text_of("device", name) if type(name := _metadata(header).get("device")) is str else ""
    except Invalid as cause:
        raise source.fault("the top level", f"{cause}. Correct or restore the file") from None
    problem: dict[str, Any] = {}
    measurements, new, is_from_ktt = [], tuple.__new__, _is_from_ktt(header)
    for index, result in enumerate(results):
        try:
            if type(result) is not dict or type(config := result.pop("configuration", None)) is not dict:
                raise Invalid("a result must be an object, with its configuration as another")
            status, time_ms = outcome(result, unit := unit_of(result, file_unit))
        except Invalid as cause:
            source.report(source.fault(f"results[{index}]", f"{cause}. Correct or remove that result"))
            continue
        if is_from_ktt:
            result["configuration"], config = config, _typed(config)
        notes = {T4: result} if scale_of(unit) == 1 else {T4: result, UNIT: unit}
        taken = taken_at(result.get("timestamp"))
        fields = "", device, NO_BUILD, problem, config, status, time_ms, None, NOTHING, "", taken, notes
        measurements.append(new(Measurement, fields))
    # Where the timestamps give the order, a result stays one record in every file that repeats it.
    stamps = [each.taken for each in measurements]
    if not all(map(operator.lt, stamps, stamps[1:])):
        for index, each in enumerate(measurements):
            each.notes[POSITION] = index  # type: ignore[index]
    parameters = list(measurements[0].config) if measurements else []
    return iter(with_decision(source, measurements, {T4 + HEADER: {"top": header, "parameters": parameters}}))


def _metadata(header: dict[str, Any]) -> dict[str, Any]:
    return metadata if type(metadata := header.get("metadata")) is dict else {}


def _is_from_ktt(header: dict[str, Any]) -> bool:
    return _metadata(header).get("autotuner") == "KTT"


def _typed(config: dict[str, Any]) -> dict[str, Any]:
    """KTT writes every value as a string, and reads the numbers among them back as numbers."""
    return {name: as_number(value) for name, value in config.items()}


def export(export: Export) -> Files:
    return export_searches(export, _write)


def _write(export: Export, search: SearchRecords) -> str:
    kept, first = search.header(T4), search.measurements[0]
    top = dict(kept["top"]) if type(kept.get("top")) is dict else None
    if top is None or not is_unit(_metadata(top).get("timeunit") or "ms"):
        top = {"metadata": {"timeunit": "milliseconds"}, "schema_version": "1.0.0"}
    if first.device:
        top["metadata"] = _metadata(top) | {"device": first.device}
    if named := [name for name in ("kernel", "problem") if getattr(first, name)]:
        lists = ", or for tune_params" * bool(search.header(KERNEL_TUNER))
        export.say(f"the t4 format has no place for the {', '.join(named)}{lists}")
    names = kept.get("parameters", search.header(KERNEL_TUNER).get("tune_params_keys"))
    ordered = sorted(
        search.measurements, key=lambda each: (position(each), each.taken, natural_order(each.config))
    )
    results = [
        {"configuration": in_order(_configuration(each, top), names)}
        | _result(export, each, _metadata(top).get("timeunit"))
        for each in ordered
    ]
    mention_other_winner(export, search, ordered)
    top.pop("results", None)
    fields = "".join(f"{dumps(name)}: {dumps(value)},\n" for name, value in top.items())
    return f'{{\n{fields}"results": [\n' + ",\n".join(map(dumps, results)) + "\n]\n}\n"


def _configuration(each: Measurement, top: dict[str, Any]) -> dict[str, Any]:
    if not _is_from_ktt(top):
        return each.config
    if type(spelt := note(each, T4).get("configuration")) is dict and _typed(spelt) == each.config:
        return spelt
    return {name: value if type(value) is str else dumps(value) for name, value in each.config.items()}


def _result(export: Export, each: Measurement, file_unit: Any) -> Result:
    result, unit = kept_result(each)
    if not result:
        if note(each, T4):
            export.say("some results were edited, so only their time and status are kept")
        result = _from_elsewhere(export, each)
    result = {name: value for name, value in result.items() if name != "configuration"}
    if not (unit or file_unit) or scale_of(unit_of(result, file_unit)) == scale_of(unit):
        return result
    # It comes from a file in another unit. The kernel's time names its own, and so stays exact.
    if timing := timing_of(result):
        named = timing | {"unit": timing.get("unit") or unit or "ms"}
        result["measurements"] = [named if item is timing else item for item in result["measurements"]]
    if "times" in result:
        result["times"] = rescaled(result["times"], scale_of(unit) / scale_of(unit_of(result, file_unit)))
    return result


def _from_elsewhere(export: Export, each: Measurement) -> Result:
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
