"""The caller's handle on a worker process."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any

from tunewell.core.children import Child, Died
from tunewell.core.errors import Error
from tunewell.core.state import in_forked_child

_START_SECONDS = 120.0
_DEVICE_IDLE_SECONDS = 20.0
_MOST_LOADS = 500  # Libraries are never unloaded, so a worker is replaced before they add up.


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


class Worker(Child):
    def __init__(self) -> None:
        try:
            super().__init__("tunewell.measure.worker:serve", output="keep")
        except OSError as error:
            raise Error(
                f"The worker process cannot start ({error}). It needs {sys.executable!r} to be Python."
            ) from None
        self.loads = 0
        self.holds_device = False
        self._is_ready = False
        self._setting = _setting()

    def request(self, message: tuple[Any, ...], seconds: float, files: Sequence[int] = ()) -> Any:
        """The worker's answer. Raises `Failed`, after which the worker may be dead."""
        if not self._is_ready:
            try:
                self._request(("start",), _START_SECONDS, ())
            except Failed as failure:
                raise Error(
                    f"The worker process did not start: {failure.reason}. Run `tunewell doctor`."
                ) from None
            self._is_ready = True
        self.loads += message[0] == "load"
        return self._request(message, seconds, files)

    def _request(self, message: tuple[Any, ...], seconds: float, files: Sequence[int]) -> Any:
        try:
            status, answer = self.ask(message, seconds, files)
        except TimeoutError:
            raise Failed("timeout", f"it did not finish in {seconds:g} s") from None
        except Died as died:
            if died.status == -signal.SIGKILL or "bad_alloc" in died.last_words:
                raise Failed("starved", "the worker was killed, most likely for lack of memory") from None
            raise Failed("crash", str(died), died.last_words and f"{died}: {died.last_words}") from None
        if status == "crash":  # It has lost its device for good.
            self.end()
        if status != "ok":
            raise Failed(status, answer)
        return answer


_idle: list[Worker] = []
in_forked_child(_idle.clear)


def _setting() -> object:
    """What a worker takes from its parent when it starts, and a kernel may depend on."""
    with contextlib.suppress(OSError):
        return dict(os.environ), os.getcwd()
    return dict(os.environ)


def hire() -> Worker:
    """The idle worker if it is still fit, else a new one, which starts up while the caller goes on."""
    with contextlib.suppress(IndexError):
        worker = _idle.pop()
        if worker._setting == _setting() and worker.is_running():
            return worker
        worker.end()
    return Worker()


def release(worker: Worker) -> None:
    """One worker is kept for the next search, without the last one's memory."""
    if worker.is_alive and worker._is_ready and worker.loads < _MOST_LOADS and not _idle:
        with contextlib.suppress(Failed):
            worker.request(("stage",), 5)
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
