"""A time limit for a candidate that runs in the caller.

In the main thread a signal interrupts it, even while it sleeps or waits. In another thread only Python
code can be interrupted. Nothing stops a C extension that never returns.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, which cost ten times the call.
import contextlib
import ctypes
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

_SIGNAL = signal.SIGURG  # Ignored by default, so one that comes late does no harm.
_LOOK_SECONDS = 0.1
_STUCK_SECONDS = 10.0

# Called in the watchdog's thread once signals have failed for so long. Only a process that may end has any.
when_stuck: list[Callable[[], None]] = []


class TimeIsUp(BaseException):
    """Not an `Exception`, so that the candidate's own handlers let it through."""


class Watchdog:
    """Watches the thread that makes it, until it is closed."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._by_signal = (
            threading.current_thread() is threading.main_thread() and signal.getsignal(_SIGNAL) is not None
        )
        self._deadline = math.inf
        self._closed = threading.Event()
        self._barking = threading.Lock()
        with contextlib.suppress(RuntimeError):  # No threads are left, or Python is exiting.
            threading.Thread(target=self._watch, name="tunewell-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        usual = _signal.signal(_SIGNAL, self._interrupt) if self._by_signal else None
        try:
            self._deadline = time.monotonic() + seconds
            yield
        finally:
            try:
                self._deadline = math.inf
                with (
                    self._barking
                ):  # An interruption that is on its way lands here, not in the caller's code.
                    pass
            finally:
                if usual is not None:
                    _signal.signal(_SIGNAL, usual)

    def _interrupt(self, *_: object) -> None:
        if time.monotonic() > self._deadline:
            self._deadline = time.monotonic() + 1
            raise TimeIsUp

    def _watch(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            with self._barking:
                if time.monotonic() <= self._deadline:
                    continue
                if self._by_signal:
                    for callback in when_stuck if time.monotonic() > self._deadline + _STUCK_SECONDS else ():
                        callback()
                    signal.pthread_kill(self._thread, _SIGNAL)
                else:
                    self._deadline = math.inf
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(self._thread), ctypes.py_object(TimeIsUp)
                    )
