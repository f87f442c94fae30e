"""Problems and configs as people give them to the command line: in a table, or as `m=64,n=64`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunewell.core.errors import Error, FormatError, did_you_mean
from tunewell.core.records import Problem, canonical
from tunewell.formats.cells import read_value
from tunewell.formats.input_file import InputFile
from tunewell.formats.sheet import Sheet, find_header, require_distinct
from tunewell.store.codec import Invalid
from tunewell.store.whole_file import read_limited

_SHAPE = re.compile(r"[1-9][0-9]{0,17}(?: *[xX\u00d7] *[0-9]{1,18})+")
_PREFIX = re.compile(r"problem *\. *", re.IGNORECASE)
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|.', re.DOTALL)


def read_problems(path: str | os.PathLike[str], names: Sequence[str]) -> list[Problem]:
    """The different problems of a table, in its order. It needs a column for each of the key's `names`.

    Other columns are passed over, unless they start with `problem.` or extend a name, as `x.dtype` does.
    """
    path = Path(path)
    if not path.exists() or path.is_dir():
        raise FormatError(
            f"{path}: there is no such file. Give a CSV file with the columns {', '.join(names)}."
        )
    source = InputFile(path, read_limited(path))
    found = find_header(source, lambda cells: sum(_name_of(cell, names) is not None for cell in cells))
    if found is None:
        raise source.fault(
            1, f"no header names the kernel's key. Start the file with the line {','.join(names)}"
        )
    sheet = Sheet(source, *found)
    columns = {at: name for at, cell in enumerate(sheet.header) if (name := _name_of(cell, names))}
    sheet.value_columns, sheet.needed = list(columns), max(columns, default=0) + 1
    problems: dict[str, Problem] = {}
    try:
        require_distinct(list(columns.values()), "the key")
        for name in names:
            if name not in columns.values():
                raise Invalid(f"no column gives the key {name!r}. {did_you_mean(name, sheet.header)[:-1]}")
        for row in sheet.rows():
            problem = {
                name: _shaped(sheet.value(row[at], at), row[at])
                for at, name in columns.items()
                if row[at].strip() not in ("", "-")
            }
            if missing := [name for name in names if name not in problem]:
                raise Invalid(f"the cell for {missing[0]!r} is empty. Fill it in, or remove the row")
            problems.setdefault(canonical(problem), problem)
    except Invalid as cause:
        raise sheet.fault(cause) from None
    if not problems:
        raise sheet.fault("there is a header but no problem. Add a row for each")
    return list(problems.values())


def parse_assignments(text: str) -> dict[str, Any]:
    """`m=64,x=[3,4],mode=fast` as a dict. Values are spelt as in a table, and `3x4` is `[3, 4]`."""
    values: dict[str, Any] = {}
    for part in _split(text):
        name, equals, value = (each.strip() for each in part.partition("="))
        if not (name and equals and value):
            raise Error(
                f"In {text!r:.200}, {part!r:.60} is not NAME=VALUE. Write, for example, m=64,n=64,x=[3,4]."
            )
        if name in values:
            raise Error(f"{text!r:.200} gives {name} twice. Keep one.")
        try:
            values[name] = _shaped(read_value(value, lambda _: "."), value)
        except Invalid as cause:
            raise Error(f"The value of {name} cannot be read: {cause}.") from None
    return values


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "(", "{")) - (token in ("]", ")", "}"))
        if depth < 0:
            break
        if token == "," and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    if depth:
        raise Error(f"The brackets in {text!r:.200} do not match. Write a shape as x=[3,4] or x=3x4.")
    return [part for tokens in parts if (part := "".join(tokens).strip())]


def _name_of(column: str, names: Sequence[str]) -> str | None:
    prefix = _PREFIX.match(column)
    bare = column[prefix.end() :] if prefix else column
    if bare in names:
        return bare
    stem, dot, rest = bare.partition(".")
    for name in names:
        if name.casefold() == bare.casefold():
            return name
        if dot and name.casefold() == stem.casefold():
            return f"{name}.{rest.lower()}"
    return bare if prefix and bare else None


def _shaped(value: Any, cell: str) -> Any:
    if isinstance(value, str) and _SHAPE.fullmatch(cell.strip()):
        return [int(size) for size in re.findall(r"[0-9]+", value)]
    return int(value) if type(value) is float and value.is_integer() else value
