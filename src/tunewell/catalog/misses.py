"""Misses: problems that a server met with no decision. Each is a line of JSON, in home and in the log."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.catalog.home import Home
from tunewell.catalog.logs import MARK, marked_entries
from tunewell.catalog.open import is_folder_database
from tunewell.core.device import current_key
from tunewell.core.errors import FormatError, NewerFormat, refuse_newer, warn_once
from tunewell.core.files import write_whole
from tunewell.core.records import Problem, canonical
from tunewell.store.codec import Report, TooDeep, refuse, require_plain

VERSION = 1


class Miss(NamedTuple):
    kernel: str
    device: str
    problem: Problem
    actual: Problem  # The key's values before bucketing.
    served: str  # The rung that answered, or "" in `strict`.
    module: str  # Where the kernel is declared.
    arguments: Mapping[str, Any]  # Scalars, and arrays' shapes, strides and dtypes; never their contents.
    times: int = 1  # How many processes met it.

    @property
    def key(self) -> str:
        return canonical([self.kernel, self.device, self.problem])

    @property
    def line(self) -> str:
        return json.dumps({MARK: VERSION, **self._asdict()})


def note_miss(miss: Miss, home: Home) -> None:
    """The log is the record that counts, so a home that cannot be written gives no warning here."""
    import logging

    logging.getLogger("tunewell").warning("%s", miss.line)
    path, times = home.miss_path(miss.kernel, miss.device, miss.problem), 1
    with contextlib.suppress(OSError, NewerFormat):
        try:
            times += sum(earlier.times for earlier in _in_file(path, refuse))
        except NewerFormat:
            raise
        except (OSError, FormatError):
            pass
        write_whole(path, miss._replace(times=times).line.encode() + b"\n")
        home.wrote(len(miss.line))


def read_misses(path: Path) -> list[Miss]:
    """The misses in a home or a log file, each once, the most frequent first."""

    def skip(fault: FormatError) -> None:
        warn_once(("miss", str(fault)), f"{fault} It is passed over.")

    if not path.exists():
        raise FormatError(f"{path}: there is no such file or folder. Name a home or a log file.")
    if path.is_dir() and not is_folder_database(path):
        raise FormatError(f"{path}: this folder is not a home. Name a home, or a log file in it.")
    found: dict[str, Miss] = {}
    for file in sorted(Home(path).misses.glob("*.json")) if path.is_dir() else [path]:
        for miss in _in_file(file, skip):
            earlier = found.get(miss.key)
            found[miss.key] = earlier._replace(times=earlier.times + miss.times) if earlier else miss
    return sorted(found.values(), key=lambda miss: (-miss.times, miss.key))


def _in_file(path: Path, report: Report) -> Iterator[Miss]:
    for number, expected, objects in marked_entries(path, report):
        place, cause = f"{path}: line {number}", "it is not JSON"
        try:
            for fields in objects:
                try:
                    miss = _miss(fields, place)
                except ValueError as error:
                    cause = str(error)
                else:
                    expected -= 1
                    yield miss
        except TooDeep as error:
            cause = f"it {error}"
        if expected > 0:
            report(FormatError(f"{place}: the miss is cut short or damaged ({cause})."))


def _miss(fields: dict[str, Any], place: str) -> Miss:
    # Some log pipelines keep every number as a float.
    fields |= {name: int(each) for name, each in fields.items() if type(each) is float and each.is_integer()}
    refuse_newer(place, "the format for misses", fields[MARK], VERSION)
    kinds = Miss(str, str, dict, dict, str, str, dict, int)  # type: ignore[arg-type]
    for name, kind in kinds._asdict().items():
        if type(fields.get(name)) is not kind:
            raise ValueError(f"`{name}` is missing, or is not a {kind.__name__}")
        require_plain(f"`{name}`", fields[name])
    return Miss(*(fields[name] for name in Miss._fields))._replace(device=current_key(fields["device"]))
