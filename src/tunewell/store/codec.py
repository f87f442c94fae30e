"""Records as JSON objects and back. Every store reads through here, so all refuse the same mistakes."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from tunewell.core.errors import Error, FormatError, did_you_mean
from tunewell.core.records import NOTHING, STATUSES, Build, Measurement, StoredDecision, is_valid_time, plain

Record = Measurement | StoredDecision
Keep = Callable[[Record], bool]
# Told of a part that cannot be read, where the rest still can. It may raise, to stop the reading.
Report = Callable[[FormatError], None]
AnyRecord = TypeVar("AnyRecord", Measurement, StoredDecision)

MOST_DEPTH = 32
NO_BUILD = Build()

compact = json.JSONEncoder(separators=(",", ":"), default=dict).encode

_FLAT = frozenset({int, str, bool, type(None)})
_TEXT = frozenset({str})
_ALWAYS = frozenset({"kernel", "device", "problem", "config", "status"})
_DECISION_FIELDS = frozenset(StoredDecision._fields)
_MEASUREMENT_FIELDS = frozenset(Measurement._fields)


class Invalid(ValueError):
    """Why a value is not what its place needs. Whoever knows the file and the place adds them."""


class TooDeep(Invalid):
    def __init__(self, levels: int = MOST_DEPTH) -> None:
        super().__init__(f"is nested too deeply: the limit is {levels} levels")


def refuse(fault: FormatError) -> None:
    """The `Report` of a reader that must have everything or nothing."""
    raise fault


def by_kind(records: Iterable[Record]) -> tuple[list[StoredDecision], list[Measurement]]:
    kinds: tuple[list[Any], list[Any]] = [], []
    for each in records:
        kinds[type(each) is Measurement].append(each)
    return kinds


def to_object(record: Record) -> dict[str, Any]:
    """The record's fields, without the empty ones."""
    fields = {
        name: value
        for name, value in zip(record._fields, record, strict=True)
        if value or value == 0 or name in _ALWAYS
    }
    if record.build == NO_BUILD:
        del fields["build"]
    else:
        fields["build"] = _build_object(record.build)
    return fields


@functools.lru_cache(maxsize=256)
def _build_object(build: Build) -> dict[str, str]:
    return build._asdict()


def decision_of(fields: Any) -> StoredDecision:
    _require_names(fields, _DECISION_FIELDS)
    get = fields.get
    return StoredDecision(
        text_of("kernel", get("kernel", "")),
        text_of("device", get("device", "")),
        build_of(get("build")),
        text_of("space", get("space", "")),
        mapping_of("problem", get("problem")),
        mapping_of("config", get("config")),
        time_of(get("time_ms")),
        text_of("run", get("run", "")),
        text_of("taken", get("taken", "")),
        mapping_of("notes", fields["notes"]) if "notes" in fields else NOTHING,
    )


def measurement_of(fields: Any) -> Measurement:
    _require_names(fields, _MEASUREMENT_FIELDS)
    get = fields.get
    return Measurement(
        text_of("kernel", get("kernel", "")),
        text_of("device", get("device", "")),
        build_of(get("build")),
        mapping_of("problem", get("problem")),
        mapping_of("config", get("config")),
        status_of(get("status")),
        time_of(get("time_ms")),
        spread_of(get("spread_ms")),
        mapping_of("arguments", fields["arguments"]) if "arguments" in fields else NOTHING,
        text_of("run", get("run", "")),
        text_of("taken", get("taken", "")),
        mapping_of("notes", fields["notes"]) if "notes" in fields else NOTHING,
    )


def checked(record: AnyRecord) -> AnyRecord:
    """A copy of `record` as it will read back. No store writes what it could not read."""
    try:
        fields = {
            name: each if type(each) is str else _copied(each) for name, each in to_object(record).items()
        }
        return measurement_of(fields) if isinstance(record, Measurement) else decision_of(fields)
    except (Invalid, RecursionError) as cause:
        raise Error(f"A record of kernel {record.kernel!r} cannot be stored: {cause}.") from None


def _copied(value: Any) -> Any:
    """As `plain`, but most parts of a record are flat, and those need no walk."""
    is_flat = type(value) is dict and _FLAT.issuperset(map(type, value.values()))
    return value.copy() if is_flat and _TEXT.issuperset(map(type, value)) else plain(value)


def text_of(name: str, value: Any) -> str:
    if type(value) is not str:
        raise Invalid(f"{name} must be a string, not {shown(value)}")
    if not value.isascii() and any("\ud800" <= letter <= "\udfff" for letter in value):
        raise Invalid(f"{name} must be valid Unicode, not {shown(value)}")
    return value


def status_of(value: Any) -> str:
    if value not in STATUSES:
        raise Invalid(f"status must be one of {', '.join(STATUSES)}, not {shown(value)}")
    return str(value)


def time_of(value: Any) -> float | None:
    if value is None or (type(value) is float and 0 < value < math.inf):
        return value
    if not is_valid_time(value) or value > 1e300:
        raise Invalid(f"time_ms must be a finite number above zero, not {shown(value)}")
    return float(value)


def spread_of(value: Any) -> float | None:
    if value is None:
        return None
    if type(value) not in (int, float) or not 0 <= value < 1e300:
        raise Invalid(f"spread_ms must be a finite number, zero or more, not {shown(value)}")
    return float(value)


def build_of(value: Any) -> Build:
    if value is None:
        return NO_BUILD
    try:
        return _shared_build(**value)
    except TypeError:
        raise Invalid(
            f"build must be an object of three strings: source, target and toolchain, not {shown(value)}"
        ) from None


@functools.lru_cache(maxsize=256)
def _shared_build(**digests: str) -> Build:
    return Build(**{name: text_of(f"build.{name}", digest) for name, digest in digests.items()})


def mapping_of(name: str, value: Any) -> dict[str, Any]:
    if type(value) is not dict:
        raise Invalid(f"{name} must be an object of names and values, not {shown(value)}")
    if not _FLAT.issuperset(map(type, value.values())):
        require_plain(name, value)
    return value


def require_plain(name: str, value: Any, depth: int = 0) -> None:
    """Refuse what Python's parser lets through but nothing could compare or write again."""
    if type(value) is float and not math.isfinite(value):
        raise Invalid(f"{name} holds {value}, which is not a finite number")
    if type(value) is dict or type(value) is list:
        if depth == MOST_DEPTH:
            raise Invalid(f"{name} is nested over {MOST_DEPTH} deep, which is the limit")
        for item in value.values() if type(value) is dict else value:
            if type(item) not in _FLAT:
                require_plain(name, item, depth + 1)


def _require_names(fields: Any, known: frozenset[str]) -> None:
    if type(fields) is not dict:
        raise Invalid(f"a record must be an object, not {shown(fields)}")
    if not known.issuperset(fields):
        stranger = min(fields.keys() - known)
        raise Invalid(f"there is no field {shown(stranger)} ({did_you_mean(stranger[:40], sorted(known))})")


def shown(value: Any) -> str:
    if isinstance(value, list | Mapping):
        return "a list" if isinstance(value, list) else "this object"
    text = "null or missing" if value is None else ascii(value)
    return text if len(text) <= 60 else text[:57] + "..."
