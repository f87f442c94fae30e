"""Configs and problems as the page holds them: a short text for each name, and what copying one needs."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from tunewell.core.errors import Error
from tunewell.core.records import Config
from tunewell.report.brevity import embedded, label
from tunewell.toolchain.inputs import macros

_LARGEST_COPY = 20_000


def cells(values: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    return [label(values[name]) if name in values else None for name in names]


def config_cells(config: Config, names: Sequence[str]) -> list[Any]:
    """Its cells, and then its spellings if the cells cannot be pasted into code as they are.

    A cell may be clipped, and does not tell the string "1" from the number. A config that is too large to
    hold has only its number of parameters in place of its spellings.
    """
    row = cells(config, names)
    if len(row) - row.count(None) == len(config) and all(map(_reads_as_code, config.items())):
        return row
    spellings = [
        [name, _literal(value, list), _literal(value, tuple), _flags(name, value)]
        for name, value in config.items()
    ]
    return [*row, spellings if len(embedded(spellings)) <= _LARGEST_COPY else len(config)]


def _reads_as_code(parameter: tuple[str, Any]) -> bool:
    name, value = parameter
    is_scalar = value is None or isinstance(value, int | float)
    return (
        is_scalar
        and name.isidentifier()
        and name.isascii()
        and label(name) == name
        and label(value) == str(value)
    )


def _literal(value: Any, sequence: type) -> str:
    """As Python source. A database stores a tuple as a list, and Triton needs the tuple back."""
    if isinstance(value, list):
        items = ", ".join(_literal(each, sequence) for each in value)
        return f"[{items}]" if sequence is list else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        pairs = (f"{_literal(name, sequence)}: {_literal(each, sequence)}" for name, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, str) and value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    return repr(value)


def _flags(name: str, value: Any) -> str | None:
    """As words for a shell, or None if no macro can hold it."""
    try:
        # A database does not say which parameters are `tw.Flags`, so those are known by their values.
        if isinstance(value, str) and re.match(r"--?[A-Za-z]", value):
            return shlex.join(shlex.split(value))
        return shlex.join(f"-D{each}" for each in macros({name: value}, {}))
    except (Error, ValueError):
        return None
