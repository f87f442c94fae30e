"""How the values of configs and problems are stored, compared and shown."""

from __future__ import annotations

import enum
import hashlib
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

from tunewell.core.errors import Error

Config = dict[str, Any]
Problem = dict[str, Any]

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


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


def printable(text: str) -> str:
    """`text` with its control codes spelt out, so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def describe(values: Mapping[str, Any]) -> str:
    """A config or a problem for people: `BLOCK=64, INNER=None`."""
    return printable(", ".join(f"{name}={plain(value)}" for name, value in values.items())) or "(none)"
