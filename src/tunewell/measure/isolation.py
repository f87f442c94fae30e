"""The caller's handle on a worker process."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from tunewell.core.device import unpin
from tunewell.core.errors import Error
from tunewell.core.state import in_forked_child, starting_process
from tunewell.measure.channel import receive, send
from tunewell.toolchain.commands import end_group

_START_SECONDS = 120.0
_DEVICE_IDLE_SECONDS = 20.0
_MOST_LOADS = 500  # Libraries are never unloaded, so a worker is replaced before they add up.
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PROGRAM = (
    "import sys; sys.path += sys.argv[3:]; "
    "from tunewell.measure.worker import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class Failed(Exception):
    """A candidate failed. A `status` that is not a measurement's, such as `starved`, is never recorded.

    `reason` is stored, and travels with a database. `detail` may quote the caller's data, so it is not.
    """

    def __init__(self, status: str, reason: str, detail: str = "") -> None:
        super().__init__(status, reason, detail)
        self.status, self.reason, self.detail = status, reason, detail or reason


class Overrun(Failed):
    """It wrote past the end of an array."""


class DeviceSpoilt(Failed):
    """It left the GPU in a state from which this process cannot recover."""


class Worker:
    @starting_process()
    def __init__(self) -> None:
        self.loads = 0
        self.holds_device = False
        self.is_alive = True
        self._is_ready = False
        self._setting = _setting()
        self._channel, theirs = socket.socketpair()
        self._errors, their_errors = os.pipe()
        for end in self._errors, their_errors:
            os.set_blocking(end, False)  # A talkative kernel loses words, and never waits for a reader.
        places = [_ROOT, *(place for place in sys.path if isinstance(place, str))]
        command = [
            sys.executable,
            "-S",
            "-P",
            "-c",
            _PROGRAM,
            str(theirs.fileno()),
            str(os.getpid()),
            *places,
        ]
        _all.add(self)
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=their_errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except (OSError, TypeError) as error:
            self._close()
            raise Error(
                f"The worker process cannot start ({error}). It needs {sys.executable!r} to be Python."
            ) from None
        finally:
            theirs.close()
            os.close(their_errors)
        unpin(self._process.pid)

    def ask(self, message: tuple[Any, ...], seconds: float, files: Sequence[int] = ()) -> Any:
        """The worker's answer. Raises `Failed`, after which the worker may be dead."""
        if not self._is_ready:
            try:
                self._exchange(None, _START_SECONDS, ())
            except Failed as failure:
                raise Error(
                    f"The worker process did not start: {failure.reason}. Run `tunewell doctor`."
                ) from None
            self._is_ready = True
        self._words()
        self.loads += message[0] == "load"
        return self._exchange(message, seconds, files)

    def end(self) -> None:
        if self.is_alive:
            end_group(self._process.pid)
            self._close()
            self._process.wait()

    def _exchange(self, message: tuple[Any, ...] | None, seconds: float, files: Sequence[int]) -> Any:
        try:
            self._channel.settimeout(min(seconds, 1e6))
            if message:
                send(self._channel, message, files)
            (status, answer), _ = receive(self._channel)
        except TimeoutError:
            self.end()
            raise Failed("timeout", f"it did not finish in {seconds:g} s") from None
        except (EOFError, OSError, ValueError):
            raise self._death() from None
        except BaseException:
            self.end()
            raise
        if status == "crash":  # It has lost its device for good.
            self.end()
        if status != "ok":
            raise Failed(status, answer)
        return answer

    def _death(self) -> Failed:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code, words = self._process.returncode, self._words().strip()[-300:]
        self.end()
        if code == -signal.SIGKILL or "bad_alloc" in words:
            return Failed("starved", "the worker was killed, most likely for lack of memory")
        cause = (
            f"it exited with status {code}"
            if code is None or code >= 0
            else signal.strsignal(-code) or f"signal {-code}"
        )
        return Failed("crash", cause, words and f"{cause}: {words}")

    def _words(self) -> str:
        try:
            return os.read(self._errors, 1 << 16).decode(errors="replace")
        except BlockingIOError:
            return ""

    def _close(self) -> None:
        self.is_alive = False
        self._channel.close()
        os.close(self._errors)


_all: weakref.WeakSet[Worker] = weakref.WeakSet()
_idle: list[Worker] = []
_inherited: list[Worker] = []


def _setting() -> object:
    """What a worker takes from its parent when it starts, and a kernel may depend on."""
    with contextlib.suppress(OSError):
        return dict(os.environ), os.getcwd()
    return dict(os.environ)


def hire() -> Worker:
    """The idle worker if it is still fit, else a new one, which starts up while the caller goes on."""
    with contextlib.suppress(IndexError):
        worker = _idle.pop()
        if worker._setting == _setting() and worker._process.poll() is None:
            return worker
        worker.end()
    return Worker()


def release(worker: Worker) -> None:
    """One worker is kept for the next search, without the last one's memory."""
    if worker.is_alive and worker._is_ready and worker.loads < _MOST_LOADS and not _idle:
        with contextlib.suppress(Failed):
            worker.ask(("stage",), 5)
            _idle.append(worker)
            if worker.holds_device:
                _dismiss_later(worker)
            return
    worker.end()


def _dismiss_later(worker: Worker) -> None:
    """A context takes hundreds of megabytes of a GPU's memory, which the application may need."""
    loads = worker.loads

    def dismiss() -> None:
        if worker.loads == loads:
            with contextlib.suppress(ValueError):  # It has been hired again.
                _idle.remove(worker)
                worker.end()

    timer = threading.Timer(_DEVICE_IDLE_SECONDS, dismiss)
    timer.daemon = True
    with contextlib.suppress(RuntimeError):  # No threads are left, or Python is exiting.
        timer.start()


@atexit.register
def _end_all() -> None:
    for worker in _idle:
        worker.end()


@in_forked_child
def _disown() -> None:
    _idle.clear()
    for worker in list(_all):
        if worker.is_alive:
            worker._close()
            _inherited.append(worker)  # Collecting it would warn that its process still runs.
