"""What runs in a Dask worker: it keeps a tuner for each client, and hands over what that has found.

The tuner is a process of its own, so that a kernel which dies or spoils its process leaves the worker
alone, and so that each run imports the kernel afresh. It writes its findings to a file, which wakes nobody
while something is timed, and which outlasts a client that is killed.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from tunewell.core.children import end_group
from tunewell.core.files import scratch_root
from tunewell.core.options import current_options
from tunewell.core.state import starting_process
from tunewell.fleet.messages import Poll, Reply, whole_frames

OUTBOX, RUNNING = "outbox", "running"

_IDLE_SECONDS = 120.0  # A tuner that nobody polls for so long gives its device back.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from tunewell.fleet.tuner import serve; serve(int(sys.argv[1]), sys.argv[2])"
)

_sessions: dict[tuple[str, str], _Session] = {}


def poll(setup: bytes, fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """The Dask task. Only built-in types go in and out, so that the scheduler needs no tunewell."""
    from distributed import get_worker

    asked, worker = Poll(*fields), get_worker()
    if asked.stops:
        return tuple(Reply(_stop(worker.address, asked.client), False))
    recovered = b"".join(_stop(worker.address, client) for client in asked.dead_clients)
    session = _sessions.setdefault((worker.address, asked.client), _Session(worker))
    return tuple(session.poll(setup, asked)._replace(recovered=recovered))


def _stop(worker: str, client: str) -> bytes:
    session = _sessions.pop((worker, client), None)
    return session.close() if session else b""


class _Session:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._lock = threading.RLock()
        self._tuner: _TunerProcess | None = None
        self._idle_timer: threading.Timer | None = None
        self._unconfirmed = self._unsent = b""

    def poll(self, setup: bytes, asked: Poll) -> Reply:
        with self._lock:
            self._restart_idle_timer()
            if asked.assignments and self._tuner is None:
                self._tuner = _TunerProcess(setup, self._worker, asked.environment)
            reply = self._tuner.poll(asked) if self._tuner else Reply(b"", False)
            self._unconfirmed, self._unsent = self._unsent + reply.output, b""
            if reply.status is not None:
                self._end_tuner()
            return reply._replace(output=self._unconfirmed)

    def close(self) -> bytes:
        """All that the client may not have stored."""
        with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            self._end_tuner()
            return self._unconfirmed + self._unsent

    def _end_tuner(self) -> None:
        if self._tuner:
            self._unsent += self._tuner.end()
            self._tuner = None

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = threading.Timer(_IDLE_SECONDS, self.close)
        self._idle_timer.daemon = True
        self._idle_timer.start()


class _TunerProcess:
    def __init__(self, setup: bytes, worker: Any, environment: Mapping[str, str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="tunewell-", dir=scratch_root([worker.local_directory])))
        (self._folder / RUNNING).touch()
        (self._folder / OUTBOX).touch()
        self._read, self._is_busy = 0, False
        self._pipe, theirs = Pipe()
        places = [os.path.abspath(place) for place in sys.path if isinstance(place, str)]
        with theirs, starting_process():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), str(self._folder), *places],
                env=_environment(worker) | dict(environment),
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        with contextlib.suppress(OSError):  # It has died already, which the poll finds.
            self._pipe.send_bytes(setup)

    def poll(self, asked: Poll) -> Reply:
        try:
            if asked.assignments:
                os.truncate(self._folder / OUTBOX, 0)
                self._read, self._is_busy = 0, True
                self._pipe.send_bytes(asked.assignments)
            if self._is_busy and self._pipe.poll(asked.seconds):
                self._pipe.recv_bytes()
                self._is_busy = False
            if self._process.poll() is None:
                return Reply(self._output(), self._is_busy)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        end_group(self._process.pid)
        status = self._process.wait()
        running = (self._folder / RUNNING).read_text().partition("\n")[0]
        return Reply(self._output(), False, status=status, running=running)

    def end(self) -> bytes:
        if self._process.returncode is None:
            end_group(self._process.pid)
            self._process.wait()
        self._pipe.close()
        output = self._output()
        shutil.rmtree(self._folder, ignore_errors=True)
        return output

    def _output(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(self._folder / OUTBOX, "rb") as file:
            file.seek(self._read)
            output = whole_frames(file.read())
            self._read += len(output)
            return output
        return b""


def _environment(worker: Any) -> dict[str, str]:
    """That of a plain process on this machine, with no option of tunewell's but where it may write."""
    options, added = current_options(), _added_by_nanny() if worker.nanny else set()
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in added and not name.startswith("TUNEWELL_")
    }
    return kept | {"TUNEWELL_HOME": str(options.home), "TUNEWELL_CACHE_LIMIT": str(options.cache_limit)}


def _added_by_nanny() -> set[str]:
    """Dask limits OpenMP and BLAS to one thread, under which another config might win."""
    import dask.config
    import psutil  # type: ignore[import-untyped]

    with contextlib.suppress(psutil.Error):
        given = psutil.Process(os.getppid()).environ()
        return set(dask.config.get("distributed.nanny.pre-spawn-environ")) - set(given)
    return set()
