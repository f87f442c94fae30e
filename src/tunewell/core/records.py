"""What a database holds: immutable records, and the plain JSON values in them.

A live config or problem becomes storable through `plain`, comparable through `canonical`, and a key
through `digest`.
"""

from __future__ import annotations

import enum
import hashlib
import json
import math
import numbers
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from tunewell.core.errors import Error, printable

Config = dict[str, Any]
Problem = dict[str, Any]
Prior = Sequence[tuple[Mapping[str, Any], float | None]]  # A related task's configs and times. None failed.

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode

STATUSES = ("ok", "compile_error", "launch_error", "wrong_result", "crash", "timeout")
# A config with one of these ran and did harm, so no rung may hand it out.
HARMFUL = ("wrong_result", "crash", "timeout")

NOTHING: Mapping[str, Any] = MappingProxyType({})
NO_PROBLEM: Problem = {}  # What checks outside a search are filed under.

_T = TypeVar("_T")


def plain(value: Any) -> Any:
    """`value` as strict JSON data. Functions, dtypes and enum members become their names."""
    kind = type(value)
    if value is None or kind is int or kind is str or kind is bool:
        return value
    if kind is float and math.isfinite(value):  # The common kinds first, since `isinstance` is slow.
        return value
    if kind is dict:
        return {str(name): plain(item) for name, item in value.items()}
    if kind is list or kind is tuple:
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str):
        return str(value)
    if isinstance(value, tuple | list | range):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(item) for item in value), key=_encode)
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(getattr(value, "__qualname__", None), str):
        return value.__qualname__
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return plain(value.item())
    if " at 0x" in (text := str(value)):
        if isinstance(name := getattr(getattr(value, "fn", None), "__qualname__", None), str):
            return name  # a function under Triton's interpreter
        raise Error(
            f"{text} has no name that another process would know it by, so it cannot be stored. "
            "Use a number, string, tuple, enum member or named function, or give its class a __repr__."
        )
    return text


def canonical(value: Any) -> str:
    """One text for all equal plain values: order of names and `2.0` for `2` make no difference."""
    return _encode(_whole_numbers(value))


def _whole_numbers(value: Any) -> Any:
    kind = type(value)
    if kind is float:
        return int(value) if value.is_integer() else value
    if kind is dict:
        return {name: _whole_numbers(item) for name, item in value.items()}
    if kind is list or kind is tuple:
        return [_whole_numbers(item) for item in value]
    return value


def digest(*parts: str | bytes) -> str:
    """32 hex digits for `parts`. Each is delimited, so no two sequences share their bytes."""
    state = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogateescape") if isinstance(part, str) else part
        state.update(b"%d:" % len(data))
        state.update(data)
    return state.hexdigest()[:32]


def describe(values: Mapping[str, Any]) -> str:
    """A config or a problem for people: `BLOCK=64, INNER=None`."""
    return printable(", ".join(f"{name}={plain(value)}" for name, value in values.items())) or "(none)"


class Build(NamedTuple):
    """Three digests. They are empty in records from a file that does not give them."""

    source: str = ""
    target: str = ""
    toolchain: str = ""


class Measurement(NamedTuple):
    """One config, tried once on one problem."""

    kernel: str
    device: str  # a device key, another tool's label, or "" in a legacy entry
    build: Build
    problem: Problem
    config: Config
    status: str
    time_ms: float | None = None
    spread_ms: float | None = None
    arguments: Mapping[str, Any] = NOTHING  # the actual sizes and scalars
    run: str = ""  # times of one run can be compared with each other
    taken: str = ""  # UTC, as `timestamp` writes it
    notes: Mapping[str, Any] = NOTHING  # provenance; names that a release does not know are kept


class StoredDecision(NamedTuple):
    """The config that a finished search chose."""

    kernel: str
    device: str
    build: Build
    space: str  # the space's digest, or "" where the file does not give it
    problem: Problem
    config: Config
    time_ms: float | None = None
    run: str = ""
    taken: str = ""
    notes: Mapping[str, Any] = NOTHING

    @property
    def key(self) -> tuple[str, str, Build, str, str]:
        """The exact key: a database holds at most one decision for each."""
        return self.kernel, self.device, self.build, self.space, canonical(self.problem)

    def note(self, name: str, kind: type[_T]) -> _T:
        """A note of this type, or an empty one: a file's notes may be anything."""
        return value if isinstance(value := self.notes.get(name), kind) else kind()

    @property
    def rejected(self) -> list[Config]:
        """Configs that its search found to be wrong, or to crash."""
        return [each for each in self.note("rejected", list) if isinstance(each, dict)]

    @property
    def default(self) -> tuple[Config, float] | None:
        """The default config and its time, if its search found that it works."""
        return next(_timed([self.notes.get("default")]), None)

    @property
    def alternatives(self) -> list[tuple[Config, float]]:
        """Configs that work, with their times, for arguments that the winner does not suit."""
        return list(_timed([*self.note("runners_up", list), self.notes.get("default")]))


def _timed(notes: list[Any]) -> Iterator[tuple[Config, float]]:
    for each in notes:
        if (
            isinstance(each, dict)
            and isinstance(each.get("config"), dict)
            and is_valid_time(each.get("time_ms"))
        ):
            yield each["config"], each["time_ms"]


class Trial(NamedTuple):
    """A measurement as users see it. `reason` says why it failed."""

    config: Config
    status: str
    time_ms: float | None
    reason: str | None = None


def is_check(record: Measurement | StoredDecision) -> bool:
    """Whether it is the outcome of a check outside a search. Such a record has no time."""
    return type(record) is Measurement and record.notes.get("stage") == "check"


def latest(measurements: Iterable[Measurement]) -> list[Measurement]:
    """The last word on each config, in the order in which they were first tried."""
    trials = (each for each in measurements if not is_check(each))
    ordered = sorted(trials, key=lambda each: (each.taken, "stage" in each.notes, _trial_number(each)))
    return list({canonical(each.config): each for each in ordered}.values())


def sizes_in(arguments: Mapping[str, Any]) -> str:
    """Equal for the same sizes. Floats are left out: a scale or a rate seldom changes how a kernel runs."""
    return canonical({name: value for name, value in arguments.items() if not isinstance(value, float)})


def rounded(time_ms: float) -> float:
    return float(f"{time_ms:.6g}")


def _trial_number(measurement: Measurement) -> int:
    return number if type(number := measurement.notes.get("trial")) is int else 0


def is_valid_time(time_ms: object) -> bool:
    """Only a finite time above zero may win, be stored or be learned from."""
    return isinstance(time_ms, int | float) and not isinstance(time_ms, bool) and 0 < time_ms < math.inf


def timestamp() -> str:
    """Now, in a form that sorts as text: `2026-01-31T09:30:00.250Z`."""
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{milliseconds:03d}Z"


def duration(time_ms: float) -> str:
    for unit, scale in ("s", 1e3), ("ms", 1.0), ("us", 1e-3):
        if time_ms >= 0.9995 * scale:
            return (
                f"{time_ms / scale:.3g} {unit}" if time_ms < 999 * scale else f"{time_ms / scale:.0f} {unit}"
            )
    return f"{time_ms * 1e6:.3g} ns"


def overlapping(extents: Sequence[tuple[int, int]]) -> list[list[int]]:
    """The positions of these (low, high), in groups that overlap, each from the lowest."""
    groups: list[list[int]] = []
    end = 0
    for position in sorted(range(len(extents)), key=extents.__getitem__):
        low, high = extents[position]
        if not groups or low >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, high)
    return groups
