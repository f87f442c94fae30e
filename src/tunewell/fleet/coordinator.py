"""One command on a cluster: follows the workers as they come and go, and keeps each of them busy."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from tunewell.core.errors import Error, warn_once
from tunewell.core.options import current_options
from tunewell.fleet.client_databases import ClientDatabases
from tunewell.fleet.cluster import Cluster
from tunewell.fleet.dask_workers import DaskWorkers, RemoteTuner, Unfit, WorkerLost
from tunewell.fleet.kernel_files import Traced
from tunewell.fleet.messages import Death, KernelSpec, Kind, Setup, Unable, packed
from tunewell.fleet.pool import Pool
from tunewell.fleet.search import Campaign
from tunewell.runtime.offline import Failure, Outcome, Task
from tunewell.runtime.tunable import Tunable

_SEARCH_OPTIONS = ("budget", "seconds", "timeout", "seed", "reproducible")
_LISTING_SECONDS = 1.0  # How often the scheduler is asked who its workers are.
_STARTUP_SECONDS = 10.0  # At the start, the longest wait for every worker to load the kernels.
_LATECOMER_SECONDS = 60.0  # The wait for a worker that is still loading, or to replace the last of a kind.
_EMPTY_SECONDS = 3600.0  # The wait for any worker at all: they may be in a batch system's queue.


class Listener(Protocol):
    def finished(self, rank: int, outcome: Outcome) -> None:
        """The task at this place has a decision on one kind of device, or a reason for having none."""

    def expect(self, count: int) -> None:
        """So many more tasks will finish."""

    def note(self, text: str) -> None: ...


class Coordinator:
    """With `traced`, the kernels' files travel to the workers."""

    def __init__(
        self,
        named: str | None,
        modules: Sequence[str],
        traced: Traced | None,
        tasks: Sequence[Task],
        again: bool,
        listener: Listener,
    ) -> None:
        self._listener, self._travels = listener, traced is not None
        groups: dict[tuple[Tunable, str | None], list[tuple[int, Task]]] = {}
        for rank, task in enumerate(tasks):
            groups.setdefault((task.kernel, task.device), []).append((rank, task))
        self._groups, kernels = list(groups.values()), dict.fromkeys(kernel for kernel, _ in groups)
        self._databases = {each.name: ClientDatabases(each._declaration, again) for each in kernels}
        specs = [self._spec(group[0][1]) for group in self._groups]
        selectors = [Path(path) for each in specs for path in each.options["selectors"]]
        selectors += [path for each in kernels for path in each._declaration.shipped["selectors"]]
        rules = current_options().rules
        files = traced.files([*selectors, *filter(None, [rules])]) if traced else None
        self._setup = packed(Setup(named, modules, files, specs, str(rules) if rules else None))
        # By group and kind of worker. It is None where the group was missed on another device.
        self._campaigns: dict[tuple[int, Kind], Campaign | None] = {}
        self._unable: dict[int, dict[str, str]] = {}  # By group and device, a worker that cannot tune it.
        self._present: dict[str, asyncio.Task[None]] = {}  # The coroutine that uses each worker.
        self._loaded: set[str] = set()
        self._unfit: set[str] = set()
        self._has_begun, self._has_work, self._has_changed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def _spec(self, task: Task) -> KernelSpec:
        kernel, catalog = task.kernel, self._databases[task.kernel.name].catalog
        in_home = filter(os.path.exists, map(catalog.home.selector_path, (kernel.name, "")))
        options = {name: getattr(catalog.options, name) for name in _SEARCH_OPTIONS}
        options["selectors"] = list(map(str, [*catalog.options.selectors, *in_home]))
        return KernelSpec(kernel.name, kernel._declaration.module, options, task.problem, task.layout)

    def run(self, cluster: Cluster) -> None:
        try:
            asyncio.run(self._run(cluster))
        except Exception as raised:
            error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
            if isinstance(error, OSError) or cluster.client.status != "running":
                error = Error(
                    f"The scheduler at {cluster.address} was lost ({error}). What has arrived is stored: "
                    "run the command again to go on."
                )
            raise error from None

    async def _run(self, cluster: Cluster) -> None:
        self._workers = DaskWorkers(cluster, self._setup)
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self._take_news())
            await self._follow_workers()
            self._report_the_rest()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    async def _follow_workers(self) -> None:
        """Return once all is tuned, or nothing more can be."""
        busy_at, begins_by = time.monotonic(), math.inf
        while True:
            self._welcome(await self._workers.addresses())
            now, is_loading = time.monotonic(), bool(self._present.keys() - self._loaded - self._unfit)
            begins_by = min(begins_by, now + _STARTUP_SECONDS) if self._present else math.inf
            if self._loaded and (not is_loading or now > begins_by):
                self._has_begun.set()
            pools = [each.pool for each in self._campaigns.values() if each and each.unfinished]
            if any(pool.workers for pool in pools):
                busy_at = now
            elif now - busy_at >= self._patience(bool(pools), is_loading):
                return
            waiting = [pool.batches_waiting for pool in pools] if self._campaigns else map(len, self._groups)
            self._workers.show_waiting(sum(waiting))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_changed.wait(), _LISTING_SECONDS)
            self._has_changed.clear()

    def _welcome(self, addresses: set[str]) -> None:
        """Start to use each new worker, and stop using those that have gone."""
        for worker, task in list(self._present.items()):
            if worker not in addresses or (task.done() and worker not in self._unfit):
                self._present.pop(worker).cancel()
                self._loaded.discard(worker)
                self._unfit.discard(worker)
        for worker in sorted(addresses - self._present.keys()):
            self._present[worker] = self._tasks.create_task(self._use(worker))

    def _patience(self, is_unfinished: bool, is_loading: bool) -> float:
        """How many seconds to wait while no worker has anything to do."""
        if not self._has_begun.is_set() or (is_unfinished and not self._present):
            if not self._present:
                self._listener.note("The cluster has no workers. Waiting for one to join.")
            return _EMPTY_SECONDS
        return _LATECOMER_SECONDS if is_loading or is_unfinished else 0.0

    async def _use(self, worker: str) -> None:
        pools: list[Pool] = []
        try:
            tuner = await self._workers.start_tuner(worker)
            [kinds] = await self._workers.ask(tuner, [])
            if isinstance(kinds, Death):
                kinds = [Unable(f"Loading it ended the process ({kinds.cause}).")] * len(self._groups)
            pools = [each.pool for at, kind in enumerate(kinds) if (each := self._join(worker, at, kind))]
            self._loaded.add(worker)
            self._has_changed.set()
            await self._has_begun.wait()
            await self._keep_busy(tuner, pools)
        except WorkerLost:
            pass
        except Unfit as error:
            if not self._has_begun.is_set():
                raise
            self._unfit.add(worker)
            self._loaded.discard(worker)
            warn_once(("unfit", worker), f"{error} It is left out.")
        finally:
            for pool in pools:
                pool.workers -= 1

    async def _keep_busy(self, tuner: RemoteTuner, pools: Sequence[Pool]) -> None:
        while True:
            if waiting := [pool for pool in pools if pool.batches_waiting]:
                first = min(waiting, key=lambda pool: pool.next_rank)
                await first.serve(functools.partial(self._workers.ask, tuner))
                await asyncio.sleep(0)  # The searches store their results, which are the next ones' priors.
            else:
                self._has_work.clear()
                await self._has_work.wait()

    def _join(self, worker: str, at: int, kind: Kind | Unable) -> Campaign | None:
        """Add a worker to the campaign for this group and kind. The first of its kind starts that."""
        tasks, (kernel, _, _, missed_on) = self._groups[at], self._groups[at][0][1]
        if isinstance(kind, Unable):
            warn_once((kernel.name, kind), f"The worker {worker} cannot tune {kernel.name}. {kind.reason}")
            self._unable.setdefault(at, {}).setdefault(kind.device, worker)
            return None
        if (at, kind) not in self._campaigns:
            self._campaigns[at, kind] = None
            if self._travels:
                _warn_if_changed(kernel, kind, worker)
            if missed_on in (None, kind.device):
                started = Campaign(at, kind, tasks, self._databases[kernel.name], Pool(self._has_work))
                self._campaigns[at, kind] = started
                self._listener.expect(len(tasks))
                each = [self._tasks.create_task(tune) for tune in started.coroutines(self._listener.finished)]
                self._tasks.create_task(asyncio.wait(each)).add_done_callback(
                    lambda _: self._has_changed.set()
                )
        if campaign := self._campaigns[at, kind]:
            campaign.pool.workers += 1
        return campaign

    async def _take_news(self) -> None:
        while True:
            worker, (measurements, warning) = await self._workers.news.get()
            if warning:
                warn_once(warning, f"On {worker}: {warning}")
            if measurements:
                self._databases[measurements[0].kernel].add(measurements)

    def _report_the_rest(self) -> None:
        if not self._campaigns:
            raise Error(
                "No worker can tune this; see the warning above."
                if self._has_begun.is_set()
                else "No worker has been free for an hour. Start one with `dask worker`."
            )
        reasons = [
            f"The last worker with {kind.device} has gone. Add one, and run this again."
            for (_, kind), campaign in self._campaigns.items()
            if campaign and campaign.unfinished
        ]
        for reason in filter(None, [*reasons, *map(self._left_out, range(len(self._groups)))]):
            self._listener.finished(0, Failure(reason))

    def _left_out(self, at: int) -> str | None:
        """Why this group of tasks may lack decisions on some device. None if it has them all."""
        kernel, _, _, missed_on = self._groups[at][0][1]
        devices = sorted({kind.device for group, kind in self._campaigns if group == at})
        if not devices:
            return f"No worker can tune {kernel.name}; see the warning above."
        if missed_on in devices:
            return None
        if missed_on:
            return (
                f"{kernel.name} was missed on {missed_on}, and the workers have {', '.join(devices)}. "
                "Add a worker with such a device."
            )
        idle = [worker for device, worker in self._unable.get(at, {}).items() if device not in devices]
        if not (idle := idle + sorted(self._present.keys() - self._loaded)):
            return None
        return (
            f"{kernel.name} was tuned only on {', '.join(devices)}. The worker {idle[0]} took no part, and "
            "may have another device. Mend, free or remove it, and run this again."
        )


def _warn_if_changed(kernel: Tunable, kind: Kind, worker: str) -> None:
    try:
        source = kernel._declaration.build.source
    except Error:  # The client need not be able to build.
        return
    if source != kind.build.source:
        warn_once(
            ("source", kernel.name),
            f"On {worker} the source of {kernel.name} is not what it is here, so its decisions may not be "
            "found. Use the same Python there, name files by relative paths, and keep paths out of the "
            "strings that a Python kernel reads.",
        )
