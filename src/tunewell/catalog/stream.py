"""Reads a whole database once, as a stream, for the commands that copy, check or compare one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from tunewell.catalog.open import is_folder_database, kind_of, open_database
from tunewell.core.errors import FormatError
from tunewell.formats import table
from tunewell.formats.folders import members, read_members, require_members
from tunewell.formats.input_file import InputFile, Remark, ignore
from tunewell.formats.registry import Format, format_of, read_source
from tunewell.store.codec import Record, Report
from tunewell.store.whole_file import read_limited


def read_all(
    path: Path, report: Report, names: Sequence[str] = (), remark: Remark = ignore
) -> Iterator[Record]:
    """Every record. Unlike `open_database`, it keeps none, and a text file's repeats are not removed."""
    if kind_of(path) == "text":
        return read_source(InputFile(path, read_limited(path), names, report, remark))
    if is_foreign_folder(path):
        return read_members(require_members(path, remark), names, report, remark)
    return open_database(path, report=report).records()


def is_foreign_folder(path: Path) -> bool:
    return path.is_dir() and not is_folder_database(path)


def foreign_format(path: Path) -> Format | None:
    """The format of another tool's file or folder. None for anything else, and for a pipe."""
    if is_foreign_folder(path):
        found = {each.format for each in members(path)}
        return found.pop() if len(found) == 1 else None
    detected = _detected(path)
    return detected[0] if detected and detected[0].is_foreign else None


def _detected(path: Path) -> tuple[Format, InputFile] | None:
    """What is wrong with a file is left for its reader to say."""
    if path.is_file() and kind_of(path) == "text":
        with contextlib.suppress(FormatError):
            return format_of(source := InputFile(path, read_limited(path))), source
    return None


def _is_recased_table(path: Path) -> bool:
    detected = _detected(path)
    return detected is not None and detected[0].name == "table" and table.has_lost_case(detected[1])


def spellings(paths: Sequence[Path]) -> dict[Path, list[str]]:
    """For each table whose header has lost its case, the names as the other databases spell them."""
    recased = [path for path in paths if _is_recased_table(path)]
    names: set[str] = set()
    for path in paths if recased else ():
        if path not in recased and (path.is_file() or path.is_dir()):
            for each in read_all(path, ignore):
                names.update(each.problem, each.config)
    return dict.fromkeys(recased, sorted(names))
