"""A database in a file that is read whole, and read again only when it has changed."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from tunewell.core.errors import FormatError
from tunewell.core.files import attempts
from tunewell.core.records import Problem
from tunewell.store.codec import AnyRecord
from tunewell.store.limits import in_pieces, screen_if_large
from tunewell.store.protocol import Database

MOST_BYTES = 1 << 30
_MOST_PIPED_BYTES = 256 << 20  # A pipe does not say how long it is, so all up to its limit must be held.
# A file's times are coarse, so one that was written this recently can change again and look the same.
_UNSETTLED_SECONDS = 2.0

Content = TypeVar("Content", bound=Database)


class _Reading(NamedTuple):
    signature: tuple[int, ...] | None
    checksum: bytes
    outcome: Any  # The content, or the `FormatError` that parsing raised.


class WholeFile(Database, Generic[Content]):
    def __init__(self, path: str | os.PathLike[str], parse: Callable[[bytes], Content]) -> None:
        self.path = Path(path)
        self._parse = parse
        self._last: _Reading | None = None

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        return self._content().select(kind, kernel, device, problem)

    def _content(self) -> Content:
        for is_last in attempts():
            try:
                last = self._last = self._current(self._last)
                break
            except OSError as error:
                # On a network mount, ESTALE means that the file was replaced in mid-read.
                if is_last or error.errno != errno.ESTALE:
                    raise
        if isinstance(last.outcome, FormatError):
            raise type(last.outcome)(*last.outcome.args)
        return last.outcome  # type: ignore[no-any-return]

    def _current(self, last: _Reading | None) -> _Reading:
        if self.path.is_file():
            # Opening, unlike `stat`, makes a network mount ask its server.
            with open(self.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
        else:
            status = self.path.stat()
        is_pipe = not stat.S_ISREG(status.st_mode)  # It can be read only once.
        if last and (is_pipe or last.signature == signature_of(status)):
            return last
        settled = abs(time.time() - status.st_ctime) > _UNSETTLED_SECONDS
        with within_memory(self.path):
            data = read_limited(self.path)
        checksum = hashlib.sha256(data).digest()
        try:
            with within_memory(self.path):
                outcome = last.outcome if last and last.checksum == checksum else self._parse(data)
        except FormatError as fault:
            outcome = type(fault)(*fault.args)  # Without the traceback, which would keep the data alive.
        return _Reading(signature_of(status) if settled else None, checksum, outcome)

    def _remember(self, data: bytes, content: Content) -> None:
        self._last = _Reading(None, hashlib.sha256(data).digest(), content)


def signature_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_limited(path: Path) -> bytes:
    status = path.stat()
    if status.st_size > MOST_BYTES:
        raise FormatError(too_large(path))
    held = io.BytesIO()
    with open(path, "rb", buffering=0) as file:
        if stat.S_ISREG(status.st_mode):
            screen_if_large(file, status.st_size, path)
            return file.read()
        for piece in in_pieces(file):
            held.write(piece)
            if held.tell() > _MOST_PIPED_BYTES:
                raise FormatError(
                    f"{path}: is over the limit of {_MOST_PIPED_BYTES >> 20} MiB for a pipe. Save it first."
                )
    screen_if_large(held, held.tell(), path)
    return held.getvalue()


@contextlib.contextmanager
def within_memory(place: object) -> Iterator[None]:
    """A file that is within every limit can still be too much for a process with little memory."""
    try:
        yield
    except MemoryError:
        raise FormatError(
            f"{place}: does not fit within this process's limit on memory. Make it smaller, or allow more."
        ) from None


def too_large(place: object) -> str:
    return (
        f"{place}: is over the limit of {MOST_BYTES >> 30} GiB for this format. Split it, or use a .db file."
    )
