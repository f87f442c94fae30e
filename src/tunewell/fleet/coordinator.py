"""One command on a cluster: gives each worker the next problems for its device, and stores the results."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tunewell.core.errors import Error, warn_once
from tunewell.core.records import Measurement, digest
from tunewell.fleet.client_databases import ClientDatabases
from tunewell.fleet.cluster import Cluster
from tunewell.fleet.dask_workers import DaskWorkers, Unfit
from tunewell.fleet.kernel_files import Traced
from tunewell.fleet.messages import (
    BATCH_SECONDS,
    Assignment,
    Done,
    KernelSpec,
    Kind,
    Measured,
    Ready,
    Reply,
    Setup,
    Unable,
    Warned,
    packed,
    unpacked,
)
from tunewell.fleet.problem_queue import Piece, ProblemQueue
from tunewell.runtime.offline import Failure, Outcome, Task
from tunewell.runtime.tunable import Tunable

_SEARCH_OPTIONS = ("budget", "seconds", "timeout", "seed")
_LARGEST_BATCH = 512
_STARTUP_SECONDS = 10.0  # At the start, for every worker to load the kernel and return what it still holds.
_LATECOMER_SECONDS = 60.0  # For a worker that is still loading, or one to replace the last of its kind.
_EMPTY_SECONDS = 3600.0  # For any worker at all: they may be in a batch system's queue.


class Listener(Protocol):
    def finished(self, rank: int, outcome: Outcome) -> None:
        """The task at this place has a decision on one kind of device, or a reason for having none."""

    def expect(self, count: int) -> None:
        """So many more will finish."""

    def note(self, text: str) -> None: ...


@dataclass
class _WorkerState:
    """A worker that has loaded the kernels."""

    queues: list[ProblemQueue]
    pieces: dict[int, tuple[ProblemQueue, Piece]] = field(default_factory=dict)  # In the order given.
    is_busy: bool = True
    batch: int = 1

    def take_back(self, has_died: bool, status: int | None = None, running: str = "") -> None:
        """Assignments run in order, so only the first that is not done can have begun."""
        while self.pieces:
            _, (queue, piece) = self.pieces.popitem()
            if has_died and not self.pieces:
                queue.died(piece, status, running)
            else:
                queue.put_back(piece)


class Coordinator:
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
        files = traced.files(selectors) if traced else None
        self._setup = packed(Setup(named, modules, files, specs, again))
        self._queues: dict[tuple[int, Kind], ProblemQueue | None] = {}
        self._ready: dict[str, _WorkerState] = {}
        self._unfit: set[str] = set()
        self._unable: dict[int, dict[str, str]] = {}  # By group and device, a worker that cannot tune it.
        self._has_begun = False

    def _spec(self, task: Task) -> KernelSpec:
        kernel, databases = task.kernel, self._databases[task.kernel.name]
        in_home = filter(os.path.exists, map(databases.catalog.home.selector_path, (kernel.name, "")))
        options = {name: getattr(databases.options, name) for name in _SEARCH_OPTIONS}
        options["selectors"] = list(map(str, [*databases.options.selectors, *in_home]))
        return KernelSpec(kernel.name, kernel._declaration.module, options, task.problem, task.layout)

    def run(self, cluster: Cluster) -> None:
        places = sorted(f"{name} {each.catalog.store.path}" for name, each in self._databases.items())
        self._workers = DaskWorkers(cluster, self._setup, digest(os.uname().nodename, *places))
        try:
            self._work()
        except BaseException:
            for output in self._workers.stop():
                self._recover(output)
            raise
        self._workers.stop()
        self._report_the_rest()

    def _work(self) -> None:
        workers, busy_at, starts_by = self._workers, time.monotonic(), math.inf
        while True:
            for worker, event in workers.events():
                if isinstance(event, Reply):
                    self._handle_reply(worker, event)
                else:
                    self._lose(worker, event)
            now, is_loading = time.monotonic(), bool(workers.present - self._ready.keys() - self._unfit)
            starts_by = min(starts_by, now + _STARTUP_SECONDS) if workers.present else math.inf
            self._has_begun |= bool(self._ready) and (not is_loading or now > starts_by)
            for worker, state in self._ready.items():
                if self._has_begun and not state.is_busy:
                    self._dispatch(worker, state)
            if any(state.is_busy for state in self._ready.values()):
                busy_at = now
            elif now - busy_at >= self._idle_limit(is_loading):
                return

    def _idle_limit(self, is_loading: bool) -> float:
        """How long to wait while no worker has anything to do."""
        is_unfinished = any(self._queues.values())
        if not self._has_begun or (is_unfinished and not self._workers.present):
            if not self._workers.present:
                self._listener.note("The cluster has no workers. Waiting for one to join.")
            return _EMPTY_SECONDS
        return _LATECOMER_SECONDS if is_loading or is_unfinished else 0.0

    def _dispatch(self, worker: str, state: _WorkerState) -> None:
        assignments: list[Assignment] = []
        while state.queues and len(assignments) < state.batch:
            queue = min(state.queues, key=lambda each: each.next_rank)
            if queue.next_rank == math.inf:
                break
            if taken := queue.take():
                piece, assignment = taken
                state.pieces[assignment.number] = queue, piece
                assignments.append(assignment)
                if piece.step != "decide" or len(assignments) >= len(queue) // (2 * queue.workers):
                    break  # What is left must go round.
        if assignments:
            state.is_busy = True
            self._workers.poll(worker, packed(assignments))

    def _handle_reply(self, worker: str, reply: Reply) -> None:
        self._recover(reply.recovered)
        done, seconds = 0, 0.0
        for message in self._stored(reply.output, is_recovered=False):
            if isinstance(message, Ready) and worker not in self._ready:
                self._register(worker, message.kinds)
            elif isinstance(message, Warned):
                warn_once(message.text, f"On {worker}: {message.text}")
            elif isinstance(message, Done) and worker in self._ready:
                queue, piece = self._ready[worker].pieces.pop(message.number)
                queue.done(piece, message)
                done, seconds = done + 1, seconds + message.seconds
        for databases in self._databases.values() if reply.output else ():
            databases.catalog.store.require_sound()
        if reply.is_busy:
            self._workers.poll(worker)
            return
        if worker not in self._ready:
            self._register(
                worker,
                [Unable(f"Loading it ended the process, with status {reply.status}.")] * len(self._groups),
            )
        state = self._ready[worker]
        state.is_busy = False
        state.batch = max(1, min(int(BATCH_SECONDS * done / (seconds or 1)), 4 * state.batch, _LARGEST_BATCH))
        state.take_back(reply.status is not None, reply.status, reply.running)

    def _stored(self, output: bytes, is_recovered: bool) -> list[object]:
        """Stores the measurements, in one write for each problem, and returns the other messages."""
        measured: dict[str, list[Measurement]] = {}
        others = []
        for message in unpacked(output):
            if isinstance(message, Measured):
                measured.setdefault(message.measurements[0].kernel, []).extend(message.measurements)
            else:
                others.append(message)
        for name, measurements in measured.items():
            self._databases[name].add(measurements, is_recovered)
        return others

    def _recover(self, output: bytes) -> None:
        """Results that no assignment of this command is waiting for."""
        for message in self._stored(output, is_recovered=True):
            if isinstance(message, Done) and message.decided:
                self._databases[message.decided.decision.kernel].publish(message, is_recovered=True)

    def _register(self, worker: str, kinds: Sequence[Kind | Unable]) -> None:
        self._ready[worker] = state = _WorkerState([])
        for at, kind in enumerate(kinds):
            kernel = self._groups[at][0][1].kernel
            if isinstance(kind, Unable):
                warn_once(
                    (kernel.name, kind), f"The worker {worker} cannot tune {kernel.name}. {kind.reason}"
                )
                self._unable.setdefault(at, {}).setdefault(kind.device, worker)
                continue
            if (at, kind) not in self._queues:
                self._queues[at, kind] = self._queue(at, kind)
                if self._travels:
                    _warn_if_changed(kernel, kind, worker)
            if (queue := self._queues[at, kind]) is not None:
                queue.workers += 1
                state.queues.append(queue)

    def _queue(self, at: int, kind: Kind) -> ProblemQueue | None:
        tasks, first = self._groups[at], self._groups[at][0][1]
        if first.device not in (None, kind.device):
            return None
        self._listener.expect(len(tasks))
        return ProblemQueue(at, kind, tasks, self._databases[first.kernel.name], self._listener.finished)

    def _lose(self, worker: str, why: Unfit | None) -> None:
        if why and not self._has_begun:
            raise why
        if why:
            self._unfit.add(worker)
            warn_once(("unfit", worker), f"{why} It is left out.")
        else:
            self._unfit.discard(worker)
        if state := self._ready.pop(worker, None):
            for queue in state.queues:
                queue.workers -= 1
            state.take_back(has_died=True)

    def _report_the_rest(self) -> None:
        if not self._queues:
            raise Error(
                "No worker can tune this; see the warning above."
                if self._has_begun
                else "No worker has been free for an hour. Start one with `dask worker`."
            )
        for (_, kind), queue in self._queues.items():
            if queue:
                queue.give_up(f"The last worker with {kind.device} has gone. Add one, and run this again.")
        for at, group in enumerate(self._groups):
            if reason := self._left_out(at):
                self._listener.finished(group[0][0], Failure(reason))

    def _left_out(self, at: int) -> str | None:
        """Why this group of tasks lacks decisions on some device, if it may."""
        kernel, _, _, missed_on = self._groups[at][0][1]
        devices = sorted({kind.device for place, kind in self._queues if place == at})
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
        if not (idle := idle + sorted(self._workers.present - self._ready.keys())):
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
