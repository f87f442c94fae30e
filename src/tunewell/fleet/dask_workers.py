"""The client's calls to Dask, as coroutines: list the workers, start a tuner on one, and give it work."""

from __future__ import annotations

import asyncio
import operator
import pickle
import pkgutil
import uuid
from collections.abc import Coroutine, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from tunewell.core.errors import Error
from tunewell.core.version import __version__
from tunewell.fleet.cluster import Cluster
from tunewell.fleet.messages import Assignment, News, packed

_TOPIC = "tunewell"  # One for all commands, since the scheduler keeps each topic's last events for ever.
_MOST_STAND_INS = 1024


class Unfit(Error):
    """A worker has another version of tunewell or none, or cannot start a process."""


class WorkerLost(Exception):
    """A worker has died or left the cluster."""


class RemoteTuner(NamedTuple):
    worker: str
    process: Any  # The future of its `TunerProcess`.


class DaskWorkers:
    """Each task names its worker, since a tuner holds that worker's device and the loaded kernels."""

    def __init__(self, cluster: Cluster, setup: bytes) -> None:
        self._cluster, self._client = cluster, cluster.client
        self.news: asyncio.Queue[tuple[str, News]] = asyncio.Queue()  # With the worker that sent it.
        self._loop = asyncio.get_running_loop()
        self._stand_ins: list[Any] = []
        # Dask's loop would log a traceback for each result that we stop waiting for.
        self._client.loop.asyncio_loop.set_exception_handler(lambda *_: None)
        self._client.subscribe_topic(_TOPIC, self._pass_on)
        # As a task's result it goes to the scheduler once, and is made again if its holders die.
        self._setup = self._client.submit(bytes, setup, pure=False)

    async def addresses(self) -> set[str]:
        if self._client.status != "running":
            raise ConnectionError("the connection was closed")
        return set(await self._in_dasks_loop(self._client.nthreads(asynchronous=True)))

    async def start_tuner(self, worker: str) -> RemoteTuner:
        # Unlike a task, `run` does not wait for a worker that is busy.
        call = pkgutil.resolve_name, "tunewell:__version__"
        asked = self._client.run(*call, workers=[worker], on_error="return", asynchronous=True)
        version = (await self._in_dasks_loop(asked)).get(worker)
        if version is None or isinstance(version, OSError):
            raise WorkerLost
        if version != __version__:
            is_imported = isinstance(version, str)
            has = f"has tunewell {version}" if is_imported else f"cannot import tunewell ({version!r})"
            raise Unfit(
                f"The worker {worker} {has}, and this is version {__version__}. Install the same version on "
                "every worker, and restart it."
            )
        # The class goes by name, since the scheduler unpickles each task and need not have tunewell.
        maker = self._submit(
            "class", worker, pkgutil.resolve_name, "tunewell.fleet.tuner_process:TunerProcess"
        )
        environment = self._cluster.environments.get(worker, {})
        return RemoteTuner(
            worker, self._submit("tuner", worker, operator.call, maker, self._setup, environment)
        )

    async def ask(self, tuner: RemoteTuner, assignments: Sequence[Assignment]) -> list[Any]:
        """An answer for each assignment that was begun. With none, the answer is the worker's kinds."""
        call = operator.call, tuner.process, packed(assignments), _TOPIC, self._client.id
        task = self._submit("job" if assignments else "load", tuner.worker, *call)
        return list(map(pickle.loads, await self._in_dasks_loop(_result_of(task, tuner.worker))))

    def show_waiting(self, count: int) -> None:
        """Tell the scheduler that so many tasks wait for a worker, so that an adaptive cluster grows.

        Dask fixes a task's inputs when it is submitted, and a job's priors are known only when it starts. So
        until then a job has a stand-in, which needs a resource that no worker has. Dask estimates a task's
        time from its name, which they share.
        """
        count = min(count, _MOST_STAND_INS)
        del self._stand_ins[count:]  # Dask drops a task once nobody holds its future.
        if keys := [_key("job") for _ in range(count - len(self._stand_ins))]:
            self._stand_ins += self._client.map(len, keys, key=keys, resources={"tunewell-stand-in": 1})

    def _submit(self, name: str, worker: str, *call: Any) -> Any:
        return self._client.submit(*call, key=_key(name), workers=[worker])

    def _in_dasks_loop(self, call: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        """Dask keeps its own thread, so that a slow store does not hold up its heartbeats."""
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._client.loop.asyncio_loop))

    def _pass_on(self, event: tuple[float, tuple[str, str, bytes]]) -> None:
        _, (client, worker, news) = event
        if client == self._client.id and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.news.put_nowait, (worker, pickle.loads(news)))


def _key(name: str) -> str:
    return f"tunewell-{name}-{uuid.uuid4().hex}"


async def _result_of(task: Any, worker: str) -> Any:
    """Dask may wait for a dead worker to come back, so whoever sees that it has gone must cancel this."""
    from distributed import KilledWorker

    try:
        return await task.client.gather(task, asynchronous=True)
    except (KilledWorker, futures.CancelledError):
        raise WorkerLost from None
    except Exception as error:
        if task.status != "error":
            raise
        raise Unfit(
            f"The worker {worker} cannot start a process to tune in ({error!r}). See its log."
        ) from None
