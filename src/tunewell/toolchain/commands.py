"""Runs tools with a time limit, leaves none of their processes behind, and words their failures.

A stored call imports this module, so what starts a process is imported only when it is needed.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from tunewell.core.device_lock import compiling
from tunewell.core.errors import BuildError, CompileTimeout, Starved
from tunewell.core.files import scratch_root
from tunewell.toolchain.binaries import Rejected

ASKING_SECONDS = 30.0  # For a question, such as a tool's version.
TIMED_OUT, NOT_STARTED = 124, 127

_IN_THE_SOURCE = r":\d+(?::\d+)?: error: |\(\d+\): error|ptxas error|(?m:^Error: )"
# A linker gives the cause on lines without the word "error", and gfortran gives the place before that word.
_FIRST_TO_QUOTE = (
    r"(?m)^.*(?:error|Error: |\bld(?:\.\w+)?: (?!warning)|undefined reference|multiple definition)"
    r"|^.*:\d+:[\d-]+:\n\n(?:.+\n)*?(?:Fatal )?Error: "
)
# The last is of a tool that could not be started, for any reason but the length of its flags.
_OF_THE_MACHINE = (
    r"(?i)No space left|quota exceeded|out of memory|memory exhausted|Cannot allocate|Killed signal"
    r"|File size limit|File too large|Resource temporarily unavailable|Too many open files|signal (?:9|15)\b"
    r"|Terminated signal|command: (?:Killed|Terminated)|of 'std::bad_alloc|Input/output error"
    r"|Stale file handle|failed to map segment|^\[Errno (?!7\])"
)
_LONGEST_QUOTE = 1500

_T = TypeVar("_T")


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str


def run_command(
    command: Sequence[str],
    seconds: float = ASKING_SECONDS,
    scratch: str | None = None,
    cwd: str | None = None,
) -> Outcome:
    """Run `command` in the C locale, so that its words are the same for everyone."""
    from subprocess import PIPE, TimeoutExpired

    from tunewell.core.children import Supervisor, start_supervised, unsupervise

    environment = {**os.environ, "LC_ALL": "C"} | ({"TMPDIR": scratch} if scratch else {})
    with contextlib.ExitStack() as cleanup, Supervisor():
        try:
            process = _uninterrupted(
                lambda: start_supervised(command, stdout=PIPE, stderr=PIPE, env=environment, cwd=cwd)
            )
        except (OSError, ValueError) as error:
            return Outcome(NOT_STARTED, "", str(error))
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


@contextlib.contextmanager
def compiling_file(text: str, suffix: str) -> Iterator[tuple[str, str]]:
    """A temporary folder, and a file in it that holds `text`. Nothing is timed meanwhile."""
    import tempfile

    try:
        with tempfile.TemporaryDirectory(
            prefix="tunewell-", dir=scratch_root(), ignore_cleanup_errors=True
        ) as scratch:
            # Nested, so that `#include "../x.h"` cannot find a stranger's file in the temporary folder.
            os.makedirs(folder := os.path.join(scratch, "a", "b"))
            write_text(source := os.path.join(folder, f"tunewell-unit.{suffix}"), text)
            with compiling():
                yield scratch, source
    except OSError as error:
        raise Starved(
            f"Nothing can be compiled in the temporary folder ({error}). "
            "Set $TMPDIR to one of your own with room."
        ) from None


def write_text(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def product(outcome: Outcome, path: str, scratch: str) -> bytes:
    """The file that a compiler was to write. Raises `BuildError` if it failed."""
    if outcome.status != 0 or not os.path.isfile(path):
        raise failure(outcome, scratch)
    with open(path, "rb") as file:
        return file.read()


def blames_the_machine(complaint: str) -> bool:
    """Whether a tool says that it lacked room, lost its disk or was ended from outside."""
    return bool(re.search(_OF_THE_MACHINE, complaint))


def failure(outcome: Outcome, scratch: str = "") -> BuildError:
    said = (outcome.errors or outcome.output).replace(scratch, "").strip()
    first = re.search(_FIRST_TO_QUOTE, said)
    quote = (
        said[first.start() if first else 0 :][:_LONGEST_QUOTE]
        or f"The compiler said nothing, and its exit status was {outcome.status}."
    )
    if outcome.status == TIMED_OUT:
        return CompileTimeout(quote)
    if outcome.status < 0 or blames_the_machine(outcome.errors):
        return Starved(quote)
    is_lasting = re.search(_IN_THE_SOURCE, quote) and not re.search(
        "(?i)internal compiler|fatal error", outcome.errors
    )
    return Rejected(quote) if is_lasting else BuildError(quote)
