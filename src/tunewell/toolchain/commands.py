"""Runs a tool with a time limit, and leaves none of its processes behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tunewell.core.device import unpin
from tunewell.core.state import in_forked_child, starting_process

TIMED_OUT = 124
_NOT_STARTED = 127

_running: dict[int, int] = {}  # process group -> the thread that waits for it
in_forked_child(_running.clear)


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str


def run_command(command: Sequence[str], seconds: float, scratch: str | None = None) -> Outcome:
    """Run `command` in the C locale, so that its words are the same for everyone."""
    environment = {**os.environ, "LC_ALL": "C"} | ({"TMPDIR": scratch} if scratch else {})
    try:
        with starting_process():
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                process_group=0,
            )
    except (OSError, ValueError) as error:
        return Outcome(_NOT_STARTED, "", str(error))
    unpin(process.pid)
    with process, waiting_for(process.pid):
        try:
            output, errors = process.communicate(timeout=seconds)
        except BaseException as error:
            end_group(process.pid)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return Outcome(TIMED_OUT, "", f"{os.path.basename(command[0])} was stopped after {seconds:g} s")
    return Outcome(process.returncode, output.decode(errors="replace"), errors.decode(errors="replace"))


@contextlib.contextmanager
def waiting_for(group: int) -> Iterator[None]:
    """Lets `end_commands_of` end this process group."""
    _running[group] = threading.get_ident()
    try:
        yield
    finally:
        _running.pop(group, None)


def end_commands_of(threads: Sequence[int | None]) -> None:
    """End what these threads are waiting for, as after Ctrl-C."""
    for group, thread in list(_running.items()):
        if thread in threads:
            end_group(group)


def end_group(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
