"""Runs tools with a time limit, alone or side by side, and leaves none of their processes behind.

A stored call imports this module, so what starts a process is imported only when it is needed.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

TIMED_OUT = 124
_NOT_STARTED = 127

_T = TypeVar("_T")


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str


def run_command(command: Sequence[str], seconds: float, scratch: str | None = None) -> Outcome:
    """Run `command` in the C locale, so that its words are the same for everyone."""
    from subprocess import PIPE, TimeoutExpired

    from tunewell.core.children import Supervisor, start_supervised, unsupervise

    environment = {**os.environ, "LC_ALL": "C"} | ({"TMPDIR": scratch} if scratch else {})
    with contextlib.ExitStack() as cleanup, Supervisor():
        try:
            process = _uninterrupted(
                lambda: start_supervised(command, stdout=PIPE, stderr=PIPE, env=environment)
            )
        except (OSError, ValueError) as error:
            return Outcome(_NOT_STARTED, "", str(error))
        cleanup.callback(unsupervise, process.pid)
        try:
            output, errors = cleanup.enter_context(process).communicate(timeout=seconds)
        except TimeoutExpired:
            return Outcome(TIMED_OUT, "", f"{os.path.basename(command[0])} was stopped after {seconds:g} s")
        unsupervise(process.pid)
    return Outcome(process.returncode, output.decode(errors="replace"), errors.decode(errors="replace"))


def _uninterrupted(start: Callable[[], _T]) -> _T:
    """Call `start` off the main thread. There, Ctrl-C could land before a new process's id is known."""
    if threading.current_thread() is not threading.main_thread():
        return start()
    jobs = _Jobs([start])
    thread = jobs.start_thread()
    thread.join() if thread else jobs.work()
    return jobs.results()[0]


def in_parallel(jobs: Sequence[Callable[[], _T]], at_once: int) -> list[_T]:
    """The jobs' results, in order. The calling thread is one of the `at_once`. Ctrl-C stops them all."""
    from tunewell.core.children import Supervisor

    shared = _Jobs(jobs)
    threads: list[threading.Thread] = []
    try:
        with Supervisor():
            while len(threads) + 1 < min(at_once, len(jobs)) and (thread := shared.start_thread()):
                threads.append(thread)
            shared.work()
            for thread in threads if not shared.errors else ():
                thread.join()
            return shared.results()
    finally:
        shared.waiting.clear()
        for thread in threads:
            thread.join(0.5)


class _Jobs(Generic[_T]):
    """Jobs that any number of threads take in turn, until one fails."""

    def __init__(self, jobs: Sequence[Callable[[], _T]]) -> None:
        self.waiting = deque(enumerate(jobs))
        self.errors: list[BaseException] = []
        self._results: dict[int, _T] = {}

    def work(self) -> None:
        while not self.errors:
            try:
                position, job = self.waiting.popleft()
            except IndexError:
                return
            try:
                self._results[position] = job()
            except BaseException as error:
                self.errors.append(error)

    def start_thread(self) -> threading.Thread | None:
        """None if no threads are left, or Python is exiting."""
        thread = threading.Thread(target=contextvars.copy_context().run, args=(self.work,), daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return None
        return thread

    def results(self) -> list[_T]:
        if self.errors:
            raise self.errors[0]
        return [self._results[position] for position in sorted(self._results)]
