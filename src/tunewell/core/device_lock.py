"""Keeps compiles and other timings off a CPU, or timings off a GPU, while something is timed on it.

The lock is in the machine's temporary folder and not in home, since processes with different homes share
a CPU and machines that share a home do not. It covers the cores that a process may use, so processes that
are pinned apart do not wait for each other. It only steadies timings: when it fails, work goes on.
"""

from __future__ import annotations

import contextlib
import contextvars
import errno
import fcntl
import itertools
import os
import threading
import time
from collections.abc import Iterator

from tunewell.core.claims import Pulse, heartbeat, polls
from tunewell.core.device import usable_cpus
from tunewell.core.records import digest
from tunewell.core.state import in_forked_child

FOLDERS = ("/tmp", "/dev/shm")
_PATIENCE = 300.0
_IDLE_SECONDS = 1.0
_QUEUE = 1 << 20  # Where the bytes start that a waiter holds, so that newcomers cannot starve it.

# A kernel that is being timed may call another that has to be tuned.
_inside = contextvars.ContextVar[tuple[int, str | None]]("tunewell.device_lock", default=(0, None))


class WorkClock:
    """Seconds since it was made, less those in which a thread under it waited for a device."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._zero = self._stopped_at = time.monotonic()
        self._waiters = 0

    def __call__(self) -> float:
        with self._lock:
            return (self._stopped_at if self._waiters else time.monotonic()) - self._zero

    def _add_waiters(self, count: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._zero += now - self._stopped_at if self._waiters else 0
            self._stopped_at, self._waiters = now, self._waiters + count

    @contextlib.contextmanager
    def paused(self, waiters: int = 1) -> Iterator[None]:
        self._add_waiters(waiters)
        try:
            yield
        finally:
            self._add_waiters(-waiters)

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        """For a thread that does the work of one which has paused it."""
        return self.paused(-1)


_clock = contextvars.ContextVar[WorkClock | None]("tunewell.work_clock", default=None)


@contextlib.contextmanager
def work_clock() -> Iterator[WorkClock]:
    """For this thread, and the threads that compile for it."""
    token = _clock.set(clock := WorkClock())
    try:
        yield clock
    finally:
        _clock.reset(token)


def _waiting() -> contextlib.AbstractContextManager[None]:
    return clock.paused() if (clock := _clock.get()) else contextlib.nullcontext()


class _Cores:
    """Threads agree among themselves, and then one byte for each core is locked for the whole process.

    A GPU counts as one core, in a file of its own.
    """

    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._changed = threading.Condition()
        self._queue = threading.Lock()
        self._holders = 0
        self._alone = False
        self._file: int | None = None
        self._holder_is_stopped = False
        self.run: object = None  # of the Python candidate that the holder is in
        self._idle_run: object = None

    @contextlib.contextmanager
    def held(self, alone: bool) -> Iterator[None]:
        deadline = time.monotonic() + _PATIENCE
        with contextlib.ExitStack() as stack:
            with _waiting():
                if self._queue.acquire(timeout=_PATIENCE):
                    try:
                        self._enter(alone, deadline, stack)
                    finally:
                        self._queue.release()
            yield

    def take_if_free(self, stack: contextlib.ExitStack) -> bool:
        """Holds it alone until `stack` closes, unless anybody has it or is waiting for it."""
        with self._changed:
            if self._holders or self._queue.locked():
                return False
            self._open_file()
            if not (self._queue_is_empty() and (self._set(fcntl.LOCK_EX, 0) or self._holder_is_stopped)):
                return False
            self._holders, self._alone = 1, True
            stack.callback(self._leave)
        if self._file is not None:
            stack.enter_context(heartbeat(self._file))
        return True

    def _enter(self, alone: bool, deadline: float, stack: contextlib.ExitStack) -> None:
        with self._changed:
            # A stream of this process's own compiles must not keep another process from its turn.
            joins = not alone and not self._alone and self._queue_is_empty()
            if not joins and not self._wait_for_threads(deadline):
                return
            first = not self._holders
            self._holders, self._alone = self._holders + 1, alone
            stack.callback(self._leave)
        if first:
            self._lock_file(alone, deadline)
        if self._file is not None and not self._holder_is_stopped:
            stack.enter_context(heartbeat(self._file))

    def _wait_for_threads(self, deadline: float) -> bool:
        """False where the holder's candidate sits idle, since it may be waiting for this very thread."""
        while self._holders:
            run, used = self.run, time.process_time()
            if (run is not None and run is self._idle_run) or time.monotonic() > deadline:
                return False
            has_ended = self._changed.wait(_IDLE_SECONDS)
            if not has_ended and run is self.run and time.process_time() - used < _IDLE_SECONDS / 10:
                self._idle_run = run
        return True

    def _leave(self) -> None:
        with self._changed:
            self._holders -= 1
            if not self._holders:
                self._set(fcntl.LOCK_UN, 0)
                self._changed.notify_all()

    def _queue_is_empty(self) -> bool:
        empty = self._holder_is_stopped or self._set(fcntl.LOCK_EX, _QUEUE)
        self._set(fcntl.LOCK_UN, _QUEUE)
        return empty

    def _open_file(self) -> None:
        if self._file is None:
            self._file = _open_lock_file(f"gpu-{digest(self._gpu)}" if self._gpu else "cpu")

    def _lock_file(self, alone: bool, deadline: float) -> None:
        self._open_file()
        try:
            steps = (fcntl.LOCK_EX, _QUEUE), (fcntl.LOCK_EX if alone else fcntl.LOCK_SH, 0)
            if not all(self._wait(mode, base, deadline) for mode, base in steps):
                self._holder_is_stopped = True
            elif alone:
                self._holder_is_stopped = False
        finally:
            self._set(fcntl.LOCK_UN, _QUEUE)

    def _wait(self, mode: int, base: int, deadline: float) -> bool:
        """Locks the bytes from `base` on. False if time runs out, or their holder shows no sign of life."""
        if self._file is None:
            return True
        pulse = Pulse()
        for _ in polls(deadline, 0.0005, 0.02):
            if self._set(mode, base):
                with contextlib.suppress(OSError):
                    os.utime(self._file)  # A hold may be too short for a heartbeat, so it starts with one.
                return True
            if self._holder_is_stopped or pulse.stopped(os.fstat(self._file)):
                break
        return False

    def _set(self, mode: int, base: int) -> bool:
        """False only if another process is in the way."""
        if self._file is None:
            return True
        for _, run in itertools.groupby(
            enumerate([0] if self._gpu else usable_cpus()), lambda pair: pair[1] - pair[0]
        ):
            cpus = [cpu for _, cpu in run]
            try:
                fcntl.lockf(
                    self._file,
                    mode if mode == fcntl.LOCK_UN else mode | fcntl.LOCK_NB,
                    len(cpus),
                    base + cpus[0],
                )
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES) and mode != fcntl.LOCK_UN:
                    self._set(fcntl.LOCK_UN, base)
                    return False
        return True


def _open_lock_file(name: str) -> int | None:
    for folder in FOLDERS:
        with contextlib.suppress(OSError):
            return os.open(
                f"{folder}/tunewell-{os.getuid()}-{name}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600
            )
    return None


_devices: dict[str | None, _Cores] = {}


def _cores_of(gpu: str | None) -> _Cores:
    return _devices.get(gpu) or _devices.setdefault(gpu, _Cores(gpu))


@in_forked_child
def _start_afresh() -> None:
    for gpu, parents in _devices.items():
        _devices[gpu] = _Cores(gpu)
        _devices[gpu]._file = parents._file


@contextlib.contextmanager
def _holding(alone: bool, gpu: str | None = None) -> Iterator[None]:
    if is_held():
        yield
        return
    with _cores_of(gpu).held(alone), _marked_as_held(gpu):
        yield


@contextlib.contextmanager
def _marked_as_held(gpu: str | None) -> Iterator[None]:
    token = _inside.set((os.getpid(), gpu))
    try:
        yield
    finally:
        _inside.reset(token)


def is_held() -> bool:
    """By this thread, which then must not wait for anyone who may be waiting for the CPU."""
    return _inside.get()[0] == os.getpid()


@contextlib.contextmanager
def running_user_code() -> Iterator[None]:
    gpu = _inside.get()[1]
    cores = _cores_of(gpu)
    earlier = cores.run
    cores.run = earlier or object()
    try:
        yield
    finally:
        cores.run = cores.run and earlier


def compiling() -> contextlib.AbstractContextManager[None]:
    """Shares the CPU with other compiles, but with no timing."""
    return _holding(alone=False)


def timing(gpu: str | None = None, alone: bool = True) -> contextlib.AbstractContextManager[None]:
    """Has the CPU to itself, or the GPU that has this name on this machine, such as its UUID."""
    return _holding(alone, gpu)


@contextlib.contextmanager
def timing_if_free(gpu: str | None) -> Iterator[bool]:
    """As `timing`, but it never waits. It gives whether the device was free."""
    with contextlib.ExitStack() as stack:
        if is_free := _cores_of(gpu).take_if_free(stack):
            stack.enter_context(_marked_as_held(gpu))
        yield is_free
