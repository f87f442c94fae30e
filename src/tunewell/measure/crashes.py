"""Remembers which candidate was running when a process died, so that later starts do not die of it too.

A candidate that runs in the caller is named in a locked file for as long as it runs. A file that names one
and is not locked was left by a dead process.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import faulthandler
import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tunewell.core.files import discard, make_folder
from tunewell.core.records import digest
from tunewell.core.state import ForkSafeLock

_NAME_LENGTH = 32
_FATAL = b"Fatal Python error"
# A process may also be killed from outside, so with no fatal signal it takes two deaths in a day.
_DEATHS_TO_BLAME, _DOUBT_SECONDS = 2, 86_400
_KILLER = "it killed the process that ran it. To try it again, delete `crashes/` in home and retune"

Blamed = Mapping[str, tuple[str, str]]  # By the `name_of` a config, the status and reason of its failure.

_handler_lock = ForkSafeLock()
_supervision = contextvars.ContextVar[tuple[int, Blamed] | None]("supervision", default=None)


def name_of(config: str) -> str:
    """How the files name the config with this canonical text."""
    return digest(config)


@contextlib.contextmanager
def supervised(note: Path, blamed: Blamed) -> Iterator[None]:
    """For a process whose parent sees how it ends, and so can blame a config after a single death.

    Inside the block the running config is also named in the file `note`, and those `blamed` fail unrun.
    """
    with open(note, "w+b") as file:
        token = _supervision.set((file.fileno(), blamed))
        try:
            yield
        finally:
            _supervision.reset(token)


def last_running(note: Path) -> str:
    """The name of the config that a supervised process died in, or "" if it was running none."""
    return note.read_text().strip() if note.exists() else ""


class CrashLog(contextlib.ExitStack):
    """For one build of a kernel on one device. If `folder` cannot be used, nothing is remembered."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files: list[int] = []  # Those that name the running config.
        self._blamed: Blamed = {}
        # A note that names a config belongs to an outer search, whose candidate has called this kernel.
        if (supervision := _supervision.get()) and not os.pread(supervision[0], 1, 0).strip():
            note, self._blamed = supervision
            self._files.append(note)
        self._deaths: dict[bytes, list[tuple[Path, bool]]] = collections.defaultdict(list)
        with contextlib.suppress(OSError):
            self._open()

    def blame(self, config: str) -> tuple[str, str] | None:
        """The status and reason to fail with, if the config with this canonical text has ended a process."""
        deaths = self._deaths.get((name := name_of(config)).encode(), [])
        has_killed = len(deaths) >= _DEATHS_TO_BLAME or any(is_proven for _, is_proven in deaths)
        return self._blamed.get(name, ("crash", _KILLER) if has_killed else None)

    @contextlib.contextmanager
    def running(self, config: str) -> Iterator[None]:
        self._write(name := name_of(config).encode())
        try:
            yield
        finally:
            self._write(b" " * _NAME_LENGTH)
        for path, _ in self._deaths.pop(name, ()):
            discard(path)

    def _write(self, name: bytes) -> None:
        for file in self._files:
            try:  # noqa: SIM105 - this is done for every run, where a context manager's cost shows
                os.pwrite(file, name, 0)
            except OSError:
                pass

    def _open(self) -> None:
        make_folder(self._folder)
        others = os.listdir(self._folder)
        path = self._folder / os.urandom(8).hex()
        self.callback(os.close, file := os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o664))
        self.callback(_discard_own, path, os.getpid())
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.write(file, b" " * _NAME_LENGTH)
        self._files.append(file)
        # Python reports a fatal signal after the name. An application's own handler is left in place.
        with _handler_lock:
            if not faulthandler.is_enabled():
                faulthandler.enable(file, all_threads=False)
                self.callback(faulthandler.disable)
        if others and _left_in(path) is None:  # Otherwise locks do nothing here, and the living look dead.
            for other in others:
                self._read(self._folder / other)

    def _read(self, path: Path) -> None:
        if (left := _left_in(path)) is None:
            return
        content, age = left
        name, is_proven = content[:_NAME_LENGTH].strip(), _FATAL in content
        if name and (is_proven or age < _DOUBT_SECONDS):
            self._deaths[name].append((path, is_proven))
        elif content:  # An empty one may be about to be locked.
            discard(path)


def _discard_own(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves it to its parent.
        discard(path)


def _left_in(path: Path) -> tuple[bytes, float] | None:
    """What a dead process wrote, and how many seconds ago. None if its process lives."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return file.read(256), time.time() - os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
