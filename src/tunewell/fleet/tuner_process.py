"""What runs in a Dask worker: the handle of the child process that tunes.

A kernel that kills or spoils that process leaves the worker alone, and each command imports its kernel anew.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from distributed import get_worker

from tunewell.core.children import Child, Died
from tunewell.core.files import scratch_root
from tunewell.core.options import current_options
from tunewell.fleet.messages import Death, packed
from tunewell.measure.crashes import last_running

_CANCEL_SECONDS = 0.25  # How often a task looks whether it is still wanted.


class TunerProcess:
    """Dask holds it as the result of a future, and the process ends when Dask drops it.

    So a client that ends or is killed leaves no tuner behind. A tuner that dies is started anew when needed.
    """

    def __init__(self, setup: bytes, environment: Mapping[str, str]) -> None:
        self._setup, self._environment = setup, environment
        self._child: Child | None = None
        self._end: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask copies results to spill them or to retire a worker. A copy has no process yet."""
        return TunerProcess, (self._setup, self._environment)

    def __call__(self, request: bytes, topic: str, client: str) -> list[bytes]:
        """The Dask task. It returns the tuner's answers, and meanwhile publishes its news for the client."""
        worker = get_worker()
        answers: list[bytes] = []
        try:
            child = self._child if self._child and self._child.is_running() else self._start(worker)
            child.send(request)
            while _is_wanted(worker):
                if not child.wait(_CANCEL_SECONDS):
                    continue
                tag, message = child.receive()
                if tag == "end":
                    return answers
                if tag == "news":
                    worker.log_event(topic, (client, worker.address, message))
                    continue
                answers.append(message)
                if tag == "last answer":  # The process can do no more.
                    break
        except Died as death:
            answers.append(packed(Death(str(death), death.status, last_running(self._folder / "running"))))
        self._end()
        return answers

    def _start(self, worker: Any) -> Child:
        self._end()
        environment = _plain_environment(worker) | dict(self._environment)
        self._folder = Path(tempfile.mkdtemp(prefix="tunewell-", dir=scratch_root([worker.local_directory])))
        self._child = Child("tunewell.fleet.tuner:serve", output="show", bare=False, environment=environment)
        self._end = weakref.finalize(self, _clear_away, self._child, self._folder)
        self._child.send((self._setup, str(self._folder / "files"), str(self._folder / "running")))
        return self._child


def _clear_away(child: Child, folder: Path) -> None:
    child.end()
    shutil.rmtree(folder, ignore_errors=True)


def _is_wanted(worker: Any) -> bool:
    """Dask cannot stop a running task. It only marks it as cancelled, as when its client has gone."""
    task = worker.state.tasks.get(worker.get_current_task())
    return bool(task) and task.state != "cancelled" and worker.status.name not in ("closing", "closed")


def _plain_environment(worker: Any) -> dict[str, str]:
    """That of an ordinary process on this machine. Of tunewell's options, only home and its limit stay."""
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
