"""The folder store: a folder for each kernel, device and problem, and in it sealed files that never change.

Nothing here takes a lock. A decision is published by a hard link, which only one writer can make. A file
of measurements is deleted only once another holds all that it did, and a reader who misses it looks again.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tunewell.core.errors import FormatError, NewerFormat, warn_once
from tunewell.core.files import attempts, delete, discard, seal, unseal, write_whole
from tunewell.core.records import Measurement, Problem, StoredDecision, canonical, digest
from tunewell.store.codec import (
    AnyRecord,
    Keep,
    Record,
    Report,
    TooDeep,
    checked,
    compact,
    decision_of,
    measurement_of,
    to_object,
)
from tunewell.store.identity import distinct
from tunewell.store.protocol import Store

VERSION = 1
MARKER = "tunewell-folder"
RESULTS = "results"
DECISION = "decision-"
MEASURED = "measured-"
SET_ASIDE = "damaged"
SUFFIX = ".jsonl"

_MARKER_BYTES = seal(MARKER, VERSION, b"")
_FORMATS = {DECISION: "tunewell-decision", MEASURED: "tunewell-measurements"}
# What a network mount, or another process's clean-up, can cause for a moment.
_PASSING = (errno.ENOENT, errno.ESTALE, errno.EBUSY)
_FULL_BYTES = 1 << 16  # A file this large is not rewritten to take more, or a long search would be quadratic.
_MOST_BYTES = 1 << 30


class FolderStore(Store):
    """With `report`, reading changes nothing: a damaged file is reported, and not set aside."""

    def __init__(self, path: str | os.PathLike[str], report: Report | None = None) -> None:
        self.path = Path(path)
        self._report = report

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        for folder in self._folders(kernel, device, problem):
            files = self._files(folder, MEASURED if kind is Measurement else DECISION)
            records = [each for held in files.values() for each in held]
            # Two files may hold the same measurement, until the writer that joined them deletes one.
            yield from distinct(records) if kind is Measurement else records  # type: ignore[misc]

    def add(self, measurements: Iterable[Measurement]) -> None:
        groups: dict[str, list[Measurement]] = {}
        for each in map(checked, measurements):
            groups.setdefault(folder_of(self.path, each), []).append(each)
        if groups:
            self._mark()
        for folder, fresh in groups.items():
            small = self._files(folder, MEASURED, _FULL_BYTES)
            held = distinct([each for records in small.values() for each in records])
            # Only a strictly larger file replaces others, so two writers never delete each other's last copy.
            if len(both := distinct(held + fresh)) > len(held):
                written = _write_measurements(folder, both)
                for name in small.keys() - {written}:
                    discard(f"{folder}/{name}")

    def publish(self, decision: StoredDecision, *, supersede: bool = False) -> StoredDecision:
        offered = checked(decision)
        name, data = file_of([offered])
        path = f"{folder_of(self.path, offered)}/{name}"
        self._mark()
        for _ in attempts():
            if _write(path, data, replace=False):
                break
            try:
                standing = self._load(path, DECISION)
            except OSError as error:
                if error.errno not in _PASSING:
                    raise
                continue
            if standing and supersede:
                _write(path, data, replace=True)
                break
            if standing:
                return standing[0]  # type: ignore[no-any-return]
        return decision

    def retain(self, keep: Keep) -> None:
        """Where a file cannot be changed, it goes on with the others and raises at the end."""
        refusals: list[OSError] = []
        for folder in self._folders(None, None, None):
            for prefix in _FORMATS:
                for name, records in self._files(folder, prefix).items():
                    if len(kept := list(filter(keep, records))) < len(records):
                        try:
                            if kept:
                                # Under a name of its own: a writer may be about to delete the usual one.
                                _write_measurements(folder, kept, os.urandom(4).hex())
                            delete(f"{folder}/{name}")
                        except OSError as error:
                            refusals.append(error)
            with contextlib.suppress(OSError):
                for empty in Path(folder), *Path(folder).parents[:2]:
                    empty.rmdir()
        if refusals:
            raise refusals[0]

    def _folders(self, kernel: str | None, device: str | None, problem: Problem | None) -> list[str]:
        self.is_marked()
        folders = [f"{self.path}/{RESULTS}"]
        named = [None if name is None else _segment(name) for name in (kernel, device)]
        for segment in *named, None if problem is None else _problem_segment(problem):
            if segment is None:
                folders = [f"{folder}/{name}" for folder in folders for name in _names(folder)]
            else:
                folders = [f"{folder}/{segment}" for folder in folders]
        return folders

    def _files(self, folder: str, prefix: str, most_bytes: int = _MOST_BYTES) -> dict[str, list[Any]]:
        """The records of each sound file."""
        found: dict[str, list[Any] | None] = {}
        for _ in attempts():
            missed = False
            for name in _names(folder):
                if name.startswith(prefix) and name.endswith(SUFFIX) and name not in found:
                    try:
                        path = f"{folder}/{name}"
                        wanted = most_bytes == _MOST_BYTES or os.stat(path).st_size < most_bytes
                        found[name] = self._load(path, prefix) if wanted else None
                    except OSError as error:
                        if error.errno not in _PASSING:
                            raise
                        missed = True
            if not missed:
                break
        return {name: records for name, records in found.items() if records}

    def _load(self, path: str, prefix: str) -> list[Any] | None:
        data = _read(path)
        try:
            return _records(data, prefix, path)
        except FormatError as fault:
            if self._report:
                self._report(fault)
            elif isinstance(fault, NewerFormat):
                warn_once(("newer", self.path), f"{fault} Until then its results count as missing.")
            else:
                self._warn_of_damage(path)
                _set_aside(path, data)
        return None

    def is_marked(self) -> bool:
        """Whether the marker file is there and sound. Raises `NewerFormat` for a later release's store."""
        path = f"{self.path}/{MARKER}"
        try:
            if (data := _read(path)) != _MARKER_BYTES:
                unseal(MARKER, VERSION, data, path)
        except NewerFormat:
            raise
        except FormatError as fault:
            if self._report:
                self._report(fault)
            else:
                self._warn_of_damage(path)
                with contextlib.suppress(OSError):
                    write_marker(self.path)
        except OSError as error:
            if error.errno not in (*_PASSING, errno.ENOTDIR):
                raise
        else:
            return True
        return False

    def _mark(self) -> None:
        if not self.is_marked():
            write_marker(self.path)

    def _warn_of_damage(self, path: str) -> None:
        warn_once(
            ("damaged", path), f"{path} is damaged, so it was set aside. What it held will be made again."
        )


def write_marker(root: Path) -> None:
    _write(f"{root}/{MARKER}", _MARKER_BYTES, replace=True)


def folder_of(root: Path, record: Record) -> str:
    segments = _segment(record.kernel), _segment(record.device), _problem_segment(record.problem)
    return "/".join((str(root), RESULTS, *segments))


def file_of(records: Sequence[Record], salt: str = "") -> tuple[str, bytes]:
    """The name and content of the file for one decision, or for measurements of one problem."""
    body = compact([to_object(each) for each in records]).encode() + b"\n"
    if isinstance(first := records[0], StoredDecision):
        prefix, unique = DECISION, digest(*first.build, first.space)
    else:
        prefix, unique = MEASURED, digest(body, salt)
    return f"{prefix}{unique[:24]}{SUFFIX}", seal(_FORMATS[prefix], VERSION, body)


@functools.lru_cache(maxsize=1024)
def _segment(name: str) -> str:
    """Readable, and different for each name even on a disk that ignores case."""
    readable = re.sub(r"[^a-z0-9_-]+", "_", name[:64].lower()).lstrip("-")
    return f"{readable or '_'}-{digest(ascii(name))[:16]}"


def _problem_segment(problem: Problem) -> str:
    return digest(canonical(problem))


def _records(data: bytes, prefix: str, path: str) -> list[Any]:
    body = unseal(_FORMATS[prefix], VERSION, data, path)
    try:
        objects = json.loads(body.decode())
        if type(objects) is not list or not objects:
            raise ValueError("it is not a list of records")
        return list(map(decision_of if prefix == DECISION else measurement_of, objects))
    except (ValueError, RecursionError) as error:
        cause = TooDeep() if isinstance(error, RecursionError) else error
        raise FormatError(f"{path}: line 2: {cause}. Delete or restore the file.") from None


def _names(folder: str) -> list[str]:
    for _ in attempts():
        try:
            return sorted([name for name in os.listdir(folder) if name[0] != "."])
        except (FileNotFoundError, NotADirectoryError):
            break
        except OSError as error:
            if error.errno not in _PASSING:
                raise
    return []


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        data = os.read(descriptor, 4096)
        if len(data) < 4096:
            return data
        # A file past the limit comes back cut short, and so counts as damaged.
        with open(descriptor, "rb", closefd=False) as file:
            return data + file.read() if os.fstat(descriptor).st_size <= _MOST_BYTES else data
    finally:
        os.close(descriptor)


def _write(path: str, data: bytes, *, replace: bool) -> bool:
    for is_last in attempts():
        try:
            written = write_whole(Path(path), data, replace=replace)
            break
        except OSError as error:
            # EEXIST: a trim removed the folder between `mkdir` and its check that the folder is one.
            if is_last or error.errno not in (*_PASSING, errno.EEXIST):
                raise
    return written


def _write_measurements(folder: str, measurements: Sequence[Record], salt: str = "") -> str:
    name, data = file_of(measurements, salt)
    if not _write(f"{folder}/{name}", data, replace=False):
        # The file of that name may be damaged, or a later release's, so its word is not taken.
        with contextlib.suppress(OSError):
            if _read(f"{folder}/{name}") == data:
                return name
        return _write_measurements(folder, measurements, os.urandom(4).hex())
    return name


def _set_aside(path: str, damaged: bytes) -> None:
    """One name for each folder bounds what is kept."""
    aside = f"{os.path.dirname(path)}/{SET_ASIDE}"
    with contextlib.suppress(OSError):
        if _read(path) == damaged:
            os.replace(path, aside)
            if _read(aside) != damaged:  # Another process had just repaired it.
                os.link(aside, path)
                discard(aside)
