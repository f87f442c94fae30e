"""One result of a T4 file: its outcome, and the units of its times."""

from __future__ import annotations

from typing import Any

from tunewell.core.records import Measurement
from tunewell.formats.export import note
from tunewell.formats.searches import T4, milliseconds
from tunewell.store.codec import Invalid, shown

Result = dict[str, Any]

# The note that gives the unit of a result's `times`, where it is not the millisecond.
UNIT = "t4_unit"
STATUSES = {
    "correct": "ok",
    "constraints": "compile_error",  # A restriction ruled it out, so it never ran.
    "compile": "compile_error",
    "runtime": "launch_error",
    "correctness": "wrong_result",
    "timeout": "timeout",
}

# KTT's converter says `TotalDuration`, and every other known writer `time`.
_NAMES_OF_THE_TIME = ("time", "totalduration")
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


def is_unit(unit: Any) -> bool:
    return str(unit).strip().lower() in _SCALES


def scale_of(unit: Any) -> float:
    """Milliseconds in one `unit`."""
    if not unit:
        return 1.0
    if (scale := _SCALES.get(str(unit).strip().lower())) is None:
        raise Invalid(
            f"the unit of time must be seconds, or milli-, micro- or nanoseconds, not {shown(unit)}"
        )
    return scale


def timing_of(result: Result) -> dict[str, Any]:
    """The measurement that is the kernel's time, or else an objective that is measured in a unit of time."""
    items = measured if type(measured := result.get("measurements")) is list else []
    for item in items:
        if type(item) is dict and str(item.get("name")).strip().lower() in _NAMES_OF_THE_TIME:
            return item
    objectives = names if type(names := result.get("objectives")) is list else []
    for item in items:
        if type(item) is dict and item.get("name") in objectives[:1] and is_unit(item.get("unit")):
            return item
    return {}


def unit_of(result: Result, file_unit: Any) -> Any:
    """The unit of `times`. KTT's converter names it only beside the kernel's time."""
    return file_unit or (unit if is_unit(unit := timing_of(result).get("unit")) else None)


def outcome(result: Result, unit: Any) -> tuple[str, float | None]:
    if type(word := result.get("invalidity")) is not str or word not in STATUSES:
        raise Invalid(f"invalidity must be one of {', '.join(STATUSES)}, not {shown(word)}")
    if word != "correct":
        return STATUSES[word], None
    if type(measured := result.get("measurements", [])) is not list:
        raise Invalid(f"measurements must be a list, not {shown(measured)}")
    if timing := timing_of(result):
        return "ok", milliseconds(timing.get("value"), scale_of(timing.get("unit") or unit))
    for item in measured:
        if type(item) is not dict:
            raise Invalid(f"a measurement must be an object, not {shown(item)}")
    runs = times.get("runtimes") if type(times := result.get("times")) is dict else None
    runs_ms = [milliseconds(run, scale_of(unit)) or 0.0 for run in runs] if type(runs) is list else []
    return "ok", sum(runs_ms) / len(runs_ms) if runs_ms and all(runs_ms) else None


def kept_result(each: Measurement) -> tuple[Result, Any]:
    """The result that a record was read from, and its unit. It is empty if the record now says otherwise."""
    result, unit = note(each, T4), each.notes.get(UNIT)
    # The first release found a time only under the name `time`, and stored the other results without one.
    was_unread = each.time_ms is None and timing_of(result).get("name") != "time"
    try:
        scale_of(unit := unit_of(result, unit) if was_unread else unit)
        status, time_ms = outcome(result, unit)
    except Invalid:
        return {}, None
    return (result, unit) if status == each.status and (was_unread or time_ms == each.time_ms) else ({}, None)


def rescaled(value: Any, factor: float) -> Any:
    """A time, or lists and objects of times, in another unit."""
    if factor == 1:
        return value
    if type(value) is dict:
        return {name: rescaled(item, factor) for name, item in value.items()}
    if type(value) is list:
        return [rescaled(item, factor) for item in value]
    is_time = type(value) in (int, float) and abs(value) < 1e290
    return value * factor if is_time else value
