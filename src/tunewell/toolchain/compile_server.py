"""The main loop of a process of `compile_pool`. Requests and answers go through `marshal`."""

from __future__ import annotations

import importlib
import marshal
import os
import signal
import sys

_IDLE_SECONDS = 20.0


def serve(module: str, setting: str) -> None:
    """The alarm ends it after its time limit, or a while of idling, whatever became of the caller."""
    for number in signal.SIGINT, signal.SIGALRM:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        while True:
            seconds, request = marshal.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            marshal.dump(importlib.import_module(module).answer(setting, *request), answers)
            answers.flush()
            signal.setitimer(signal.ITIMER_REAL, _IDLE_SECONDS)
    except BaseException as error:
        os._exit(0 if isinstance(error, EOFError) else os.EX_TEMPFAIL)
