"""Keeps the processes that run a compiler's library: one for each thread that compiles.

A compile that crashes or hangs then cannot take the caller down, and a library with one lock still
compiles in parallel. A new process takes a while, so they are kept until they have idled for long.
"""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import signal
import subprocess
import sys
import time
from typing import Any

from tunewell.core.errors import BuildError, Overdue, Starved
from tunewell.core.state import in_forked_child, starting_process
from tunewell.toolchain.commands import end_group, waiting_for

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PROGRAM = (
    "import sys; sys.path += sys.argv[3:]; "
    "from tunewell.toolchain.compile_server import serve; serve(*sys.argv[1:3])"
)
_LONGEST_SECONDS = 1e6
# How a compiler's own fault ends a process. LLVM exits with 1.
_CRASHES = (
    1,
    -signal.SIGSEGV,
    -signal.SIGABRT,
    -signal.SIGBUS,
    -signal.SIGILL,
    -signal.SIGFPE,
    -signal.SIGTRAP,
)

_idle: dict[tuple[str, str], list[subprocess.Popen[bytes]]] = {}
_inherited: list[object] = []  # A child must neither use its parent's processes nor complain of them.


@in_forked_child
def _abandon() -> None:
    _inherited.append(_idle.copy())
    _idle.clear()


def ask(label: str, module: str, setting: str, request: tuple[Any, ...], seconds: float) -> Any:
    """What `module.answer(setting, *request)` gives, in a process that has known no other `setting`.

    Raises `BuildError` if it crashes, `Overdue` if it takes too long, and `Starved` if it ends otherwise.
    """
    idle, seconds = _idle.setdefault((module, setting), []), min(seconds, _LONGEST_SECONDS)
    while True:
        try:
            process, is_new = idle.pop(), False
        except IndexError:
            process, is_new = _start(label, module, setting), True
        if not is_new and process.poll() is not None:  # It ended while it was idle.
            _end(process)
            continue
        assert process.stdin and process.stdout
        started = time.monotonic()
        try:
            with waiting_for(process.pid):
                marshal.dump((seconds, request), process.stdin)
                process.stdin.flush()
                answer = marshal.load(process.stdout)
        except BaseException as error:
            status = _end(process)
            if not isinstance(error, EOFError | OSError):
                raise
        else:
            idle.append(process)
            return answer
        if status == -signal.SIGALRM and time.monotonic() - started >= seconds:
            raise Overdue(f"{label} was stopped after {seconds:g} s")
        # One that was used before may have been idle for too long, or spoilt by an earlier compile.
        if is_new or status not in (-signal.SIGALRM, *_CRASHES):
            kind = BuildError if status in _CRASHES else Starved
            raise kind(f"{label} crashed, and its exit status was {status}.")


def _start(label: str, module: str, setting: str) -> subprocess.Popen[bytes]:
    places = [_ROOT, *(os.path.abspath(place) for place in sys.path if isinstance(place, str))]
    try:
        with starting_process():
            return subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _PROGRAM, module, setting, *places],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
    except (OSError, TypeError) as error:
        raise Starved(f"The process for {label} cannot start ({error}).") from None


def _end(process: subprocess.Popen[bytes]) -> int:
    with contextlib.suppress(OSError), process:
        if process.returncode is None:  # Or its id may be another's by now.
            end_group(process.pid)
    return process.wait()


@atexit.register
def _end_all() -> None:
    for idle in list(_idle.values()):
        while idle:
            _end(idle.pop())
