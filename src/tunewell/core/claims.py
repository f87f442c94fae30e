"""Claims on work in progress, so that others wait for its result and do not repeat it.

A claim only saves work: nothing is wrong if two processes hold one. A holder shows that it lives by
touching a file, since a pid or a host name proves nothing and file locks fail on some mounts.

The `filelock` package has such a lease too. But from Python 3.12 its audit hook slows the whole process,
and makes `os.fork` raise when two threads fork at once.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from tunewell.core.files import discard, make_folder
from tunewell.core.state import ForkSafeLock, in_forked_child

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 5.0  # A holder that is silent for so long is dead or stopped.

_lock = ForkSafeLock()
_beating: list[str | Path | int] = []
_heart: threading.Thread | None = None
_within_process: weakref.WeakValueDictionary[Path, ForkSafeLock] = weakref.WeakValueDictionary()


@in_forked_child
def _forget() -> None:
    global _heart
    _heart = None
    _beating.clear()


@contextlib.contextmanager
def heartbeat(file: str | Path | int) -> Iterator[None]:
    """Keep touching `file` for as long as the block runs."""
    global _heart
    with _lock:
        _beating.append(file)
        if _heart is None:
            with contextlib.suppress(RuntimeError):  # No threads are left, or Python is exiting.
                heart = threading.Thread(target=_beat, name="tunewell-heartbeat", daemon=True)
                heart.start()
                _heart = heart
    try:
        yield
    finally:
        with _lock, contextlib.suppress(ValueError):
            _beating.remove(file)


def _beat() -> None:
    global _heart
    while True:
        time.sleep(BEAT_SECONDS)
        with _lock:
            if not (files := list(_beating)):
                _heart = None
                return
        for file in files:
            with contextlib.suppress(OSError):
                os.utime(file)


class Pulse:
    """Watches another process's heartbeat by this process's clock, which may not agree with its clock."""

    def __init__(self) -> None:
        self._seen = -1
        self._since = time.monotonic()

    def stopped(self, status: os.stat_result) -> bool:
        if status.st_mtime_ns != self._seen:
            self._seen, self._since = status.st_mtime_ns, time.monotonic()
        return time.monotonic() - self._since > SILENCE_SECONDS


def polls(deadline: float, pause: float, longest_pause: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until `deadline`, a time of `time.monotonic`."""
    yield
    while time.monotonic() <= deadline:
        time.sleep(pause * (0.5 + os.urandom(1)[0] / 255))  # The jitter keeps waiters out of step.
        pause = min(1.5 * pause, longest_pause)
        yield


@contextlib.contextmanager
def claim(path: Path, patience: float) -> Iterator[None]:
    """Hold the claim at `path`, after waiting up to `patience` seconds for a living holder."""
    deadline = time.monotonic() + patience
    with _lock:
        among_threads = _within_process.setdefault(path, ForkSafeLock())
    with contextlib.ExitStack() as held:
        if among_threads.acquire(timeout=patience):
            held.callback(among_threads.release)
            if path not in _beating and _take(path, deadline):
                held.callback(_give_up, path, os.getpid())
                held.enter_context(heartbeat(path))
        yield


def _take(path: Path, deadline: float) -> bool:
    """Whether the claim's file was made. That of a silent holder is deleted first."""
    pulse = Pulse()
    with contextlib.suppress(OSError):
        for _ in polls(deadline, 0.002, 0.1):
            make_folder(path.parent)
            with contextlib.suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
                return True
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                if pulse.stopped(status) or time.time() - status.st_mtime > SILENCE_SECONDS:
                    os.unlink(path)
    return False


def _give_up(path: Path, holder: int) -> None:
    if os.getpid() == holder:
        with contextlib.suppress(OSError):
            os.utime(path, (0, 0))  # If it cannot be deleted, it is at least plainly stale.
        discard(path)
