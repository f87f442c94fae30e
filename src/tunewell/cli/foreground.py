"""Runs a command as if it stood in this process's place: with its files, its signals and its status."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from tunewell.core.errors import Error

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_KILLED = 128  # A shell adds it to the number of the signal that ended a command.
_WITNESS_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's exit status, as a shell gives it."""
    with _Relay() as relay:
        try:
            child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_dying_with_us())
        except FileNotFoundError:
            raise Error(f"The command {command[0]!r} is not found. {_remedy(command[0])}") from None
        except OSError as error:
            raise Error(f"{command[0]!r} cannot be run: {error.strerror}. {_remedy(command[0])}") from None
        relay.start(child)
        status = child.wait()
    return status if status >= 0 else _KILLED - status


def _remedy(program: str) -> str:
    if program.endswith(".py") and (" " not in program or os.path.exists(program)):
        return f"For a script, write `tunewell run python {shlex.quote(program)}`."
    return "Check its name and PATH, and give each of its arguments as a word of its own."


def _dying_with_us() -> Callable[[], object] | None:
    """SIGKILL cannot be passed on, so Linux is asked to send it when this process is gone."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Relay(contextlib.ExitStack):
    """Passes on each signal that was sent to this process alone.

    One that was sent to the whole process group, as Ctrl-C is, has reached the command already, and a second
    would cut its clean-up short. An idle process in the group is the witness: it dies of such a signal.
    """

    def __init__(self) -> None:
        super().__init__()
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._witness = self._new_witness()
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under `nohup`. The command inherits that.
                self.callback(signal.signal, number, signal.signal(number, self._relay))

    def start(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        for number in self._early:
            child.send_signal(number)

    def _relay(self, number: int, _: object) -> None:
        if self._child is None:
            self._early.append(number)
            return
        with contextlib.suppress(ProcessLookupError):
            if not self._reached_the_group(number) or os.getpgid(self._child.pid) != os.getpgrp():
                self._child.send_signal(number)

    def _reached_the_group(self, number: int) -> bool:
        if self._witness is None:
            return False
        try:
            status = self._witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self._witness = self._new_witness()
        return status == -number

    def _new_witness(self) -> subprocess.Popen[bytes] | None:
        """It waits on a pipe from this process, and so ends with it."""
        try:
            witness = subprocess.Popen(
                ["cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
            )
        except OSError:
            return None
        return self.enter_context(witness)
