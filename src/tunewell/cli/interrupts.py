"""Ctrl-C ends the command with status 130 and no traceback, whatever it was doing."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

INTERRUPTED = 130
_RETRY_SECONDS = 0.01


def exit_at_once() -> None:
    """For the times before and after a verb, when there is nothing to clean up."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A shell's background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """Within the block Ctrl-C raises as usual, so that partial files and child processes are cleared away."""
    was_pressed = False

    def interrupt(*_: object) -> None:
        nonlocal was_pressed
        was_pressed = True
        threading.excepthook = lambda _: None  # Threads fail as what they use is closed.
        raise KeyboardInterrupt

    def unraisable(details: Any) -> None:
        # Python prints and drops what a finalizer raises, so an interrupt that hit one is sent again.
        if isinstance(details.exc_value, KeyboardInterrupt):
            again = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
            again.daemon = True
            again.start()
        elif not was_pressed:
            sys.__unraisablehook__(details)

    sys.unraisablehook = unraisable
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        exit_at_once()
        if was_pressed:  # A library may have made another error of it, as NumPy's import does.
            sys.exit(INTERRUPTED)
