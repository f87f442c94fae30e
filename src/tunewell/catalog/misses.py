"""Misses: problems that a server met with no decision. Each is a line of JSON, in home and in the log."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.catalog.home import Home
from tunewell.catalog.logs import MARK, entries_of, marked_objects
from tunewell.catalog.open import is_folder_database
from tunewell.core.device import current_key
from tunewell.core.errors import FormatError, NewerFormat, printable, refuse_newer, warn_once
from tunewell.core.files import write_whole
from tunewell.core.options import current_options
from tunewell.core.records import Problem, canonical, describe
from tunewell.store.codec import Report, TooDeep, refuse, require_plain

VERSION = 1

_DIGITS = 12  # Of a file's name, in a notice.
_NOTICE = re.compile(rf"tunewell miss ([0-9a-f]{{{_DIGITS}}}):")
_LONGEST_CALL = 72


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
    """Gives the miss to home and to the logger.

    With no handler, logging falls back on stderr, where a person reads it. A short notice is enough
    there, unless home could not take the miss and the log is its only record.
    """
    import logging

    logger, path = logging.getLogger("tunewell"), home.miss_path(miss.kernel, miss.device, miss.problem)
    is_kept = _keep(miss, path, home)
    logger.warning("%s", _notice(miss, path) if is_kept and not logger.hasHandlers() else miss.line)


def _keep(miss: Miss, path: Path, home: Home) -> bool:
    """A home that cannot be written gives no warning here, since the log then has the whole miss."""
    times = 1
    try:
        times += sum(earlier.times for earlier in _in_file(path, refuse))
    except NewerFormat:
        return False
    except (OSError, FormatError):
        pass
    try:
        write_whole(path, miss._replace(times=times).line.encode() + b"\n")
        home.wrote(len(miss.line))
    except OSError:
        return False
    return True


def _notice(miss: Miss, path: Path) -> str:
    """It starts with the name of the miss's file in home, so that `--misses` can follow it."""
    sizes = {name: value for name, value in miss.actual.items() if not name.endswith(".dtype")}
    call = printable(f"{miss.kernel}({describe(sizes) if sizes else ''})")
    if len(call) > _LONGEST_CALL:
        call = f"{call[: _LONGEST_CALL - 4]}...)"
    outcome = f"; served: {miss.served}" if miss.served else ""
    return f"tunewell miss {path.stem[:_DIGITS]}: {call} is not tuned{outcome}. See `tunewell show --misses`."


def read_misses(path: Path) -> list[Miss]:
    """The misses in a home or a log file, each once, the most frequent first."""

    def skip(fault: FormatError) -> None:
        warn_once(("miss", str(fault)), f"{fault} It is passed over.")

    if not path.exists():
        raise FormatError(f"{path}: there is no such file or folder. Name a home or a log file.")
    if path.is_dir() and not is_folder_database(path):
        raise FormatError(f"{path}: this folder is not a home. Name a home, or a log file in it.")
    found: dict[str, Miss] = {}
    read = _in_file if path.is_dir() else _in_log
    for file in sorted(Home(path).misses.glob("*.json")) if path.is_dir() else [path]:
        for miss in read(file, skip):
            earlier = found.get(miss.key)
            found[miss.key] = earlier._replace(times=earlier.times + miss.times) if earlier else miss
    return sorted(found.values(), key=lambda miss: (-miss.times, miss.key))


class _Notices:
    """Finds the misses that the short notices of one log stand for, in this process's home."""

    def __init__(self) -> None:
        self.home = Home(current_options().home)
        self.lost: set[str] = set()
        self._found: dict[str, list[Miss]] = {}

    @functools.cached_property
    def _files(self) -> dict[str, Path]:
        return {path.stem[:_DIGITS]: path for path in self.home.misses.glob("*.json")}

    def misses_in(self, entry: str, report: Report) -> Iterator[Miss]:
        for name in _NOTICE.findall(entry):
            if name not in self._found:
                self._found[name] = list(_in_file(self._files[name], report)) if name in self._files else []
            if not self._found[name]:
                self.lost.add(name)
            yield from (miss._replace(times=1) for miss in self._found[name])


def _in_log(path: Path, report: Report) -> Iterator[Miss]:
    notices = _Notices()
    for number, entry in entries_of(path, report):
        yield from _in_entry(entry, f"{path}: line {number}", report)
        yield from notices.misses_in(entry, report)
    if notices.lost:
        warn_once(
            ("notices", str(path)),
            f"{path} has only a short notice for {len(notices.lost)} of its misses, and {notices.home.path} "
            "does not hold them. Either they have been tuned since, or the program had another home: name "
            "that home in place of the log. For a log that holds whole misses, have the program call "
            "`logging.basicConfig()`.",
        )


def _in_file(path: Path, report: Report) -> Iterator[Miss]:
    """The misses in one of home's files."""
    for number, entry in entries_of(path, report):
        yield from _in_entry(entry, f"{path}: line {number}", report)


def _in_entry(entry: str, place: str, report: Report) -> Iterator[Miss]:
    (expected, objects), cause = marked_objects(entry), "it is not JSON"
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
