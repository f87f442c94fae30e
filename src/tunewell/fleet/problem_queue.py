"""The problems of one kernel, queued for one kind of worker. It knows nothing of Dask."""

from __future__ import annotations

import itertools
import math
import signal
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tunewell.core.records import Config, Measurement, Problem, canonical, describe
from tunewell.fleet.client_databases import ClientDatabases
from tunewell.fleet.messages import Assignment, Done, Kind, Step, packed
from tunewell.runtime.offline import Failure, Outcome, Task
from tunewell.solvers.declaration import with_tuples
from tunewell.store.codec import Record
from tunewell.strategy.choose import SMALL_SPACE, most_tried_in_full
from tunewell.toolchain.commands import TIMED_OUT

_MOST_ACCIDENTS = 3  # Deaths that no config can be blamed for.
_MOST_FATAL = 64
_LEAST_ROUND = 8
_LARGEST_SHARE = 64
_SHARES_FOR_EACH = 4  # Of a long list, so that workers finish together.
_STATUSES: dict[int | None, str] = {-signal.SIGKILL: "starved", TIMED_OUT: "timeout"}

_numbers = itertools.count()


@dataclass
class Job:
    rank: int  # Its place among all the tasks.
    task: Task
    problem: Problem  # bucketed
    fatal: dict[str, tuple[str, str]] = field(default_factory=dict)
    killed_in: set[str] = field(default_factory=set)
    accidents: int = 0
    is_over: bool = False
    has_starved: bool = False
    # Where it is spread by configs:
    asked: list[Config] = field(default_factory=list)
    disagreements: list[Measurement] = field(default_factory=list)
    shares_out: int = 0


class Piece(NamedTuple):
    job: Job
    step: Step
    configs: Sequence[Config] = ()
    trials_before: int = 0
    has_moved: bool = False  # From a process that died, so it may be partly done.


class ProblemQueue:
    """`finish` is told each task's rank, and its decision or why there is none."""

    def __init__(
        self,
        kernel: int,
        kind: Kind,
        tasks: Sequence[tuple[int, Task]],
        databases: ClientDatabases,
        finish: Callable[[int, Outcome], None],
    ) -> None:
        self.kind, self.databases, self.workers = kind, databases, 0
        self._kernel, self._finish = kernel, finish
        self._declaration = declaration = tasks[0][1].kernel._declaration
        # Problems that share a bucket wait for the first of them, and then mostly find its decision.
        self._buckets: dict[str, deque[Job]] = {}
        for rank, task in tasks:
            problem = declaration.keying.bucketed(with_tuples(task.problem))
            self._buckets.setdefault(canonical(problem), deque()).append(Job(rank, task, problem))
        self._new = deque(jobs[0] for jobs in self._buckets.values())
        self._begun: deque[Piece] = deque()
        self._is_alone = len(self._new) == 1
        outlines = [member.outline for member in declaration.solvers]
        size = sum(
            len(each.listed) if each.listed else math.prod(len(p.values) for p in each.parameters.values())
            for each in outlines
        )
        self._needs_priors = size > most_tried_in_full(databases.options.budget)
        self._may_spread = size > SMALL_SPACE and databases.options.seconds is None

    def __len__(self) -> int:
        """How many buckets are unfinished."""
        return len(self._buckets)

    @property
    def next_rank(self) -> float:
        return self._begun[0].job.rank if self._begun else self._new[0].rank if self._new else math.inf

    def take(self) -> tuple[Piece, Assignment] | None:
        """The next piece, unless its problem has failed meanwhile."""
        if self._begun:
            piece = self._begun.popleft()
            if piece.job.is_over:
                return None
            is_blind = piece.step == "try" and not piece.has_moved
            records = [] if is_blind else self.databases.records(self.kind.device, piece.job.problem)
            return piece, self._assignment(piece, records)
        job = self._new.popleft()
        spreads = self._may_spread and (self._is_alone or len(self) < self.workers)
        piece = Piece(job, "propose" if spreads else "decide")
        return piece, self._assignment(piece, self.databases.records(self.kind.device, job.problem))

    def _assignment(self, piece: Piece, records: list[Record]) -> Assignment:
        job, step, configs, trials_before, _ = piece
        if step == "try":
            done = {canonical(each.config) for each in records if each.build == self.kind.build}
            configs, known = [each for each in configs if canonical(each) not in done], []
        else:
            priors = self.databases.priors(self.kind.device, job.problem, self._needs_priors)
            configs = job.asked if step == "propose" else ()
            known = [packed(records), *priors]
        details = job.task.problem, job.task.layout, step, known, job.fatal, configs, self._round
        return Assignment(
            next(_numbers), self._kernel, *details, trials_before, () if step == "try" else job.disagreements
        )

    @property
    def _round(self) -> int:
        return max(_LEAST_ROUND, self.workers)

    def done(self, piece: Piece, done: Done) -> None:
        job = piece.job
        if job.is_over:
            return
        if piece.step != "decide":
            job.disagreements += done.disagreements
        if done.failure and piece.step != "try":  # What a share leaves undone falls to the last search.
            self._end(job, done.failure)
        elif piece.step == "propose":
            self._share_out(job, done.proposed)
        elif piece.step == "try":
            job.shares_out -= 1
            if not job.shares_out:
                self._begun.append(Piece(job, "propose"))
        elif done.decided and done.decided.origin == "tuned" and not done.is_new and not job.has_starved:
            job.has_starved = True  # A config lacked memory, and gets one more chance.
            self._begun.append(piece)
        else:
            self.databases.add(done.disagreements)
            self._end(job, self.databases.publish(done))

    def _share_out(self, job: Job, configs: Sequence[Config]) -> None:
        if not configs:
            self._begun.append(Piece(job, "decide"))
        shares = max(self.workers, 1) * (_SHARES_FOR_EACH if len(configs) > self._round else 1)
        size = min(math.ceil(len(configs) / shares) or 1, _LARGEST_SHARE)
        for start in range(0, len(configs), size):
            self._begun.append(Piece(job, "try", configs[start : start + size], 1 + len(job.asked) + start))
            job.shares_out += 1
        job.asked += configs

    def put_back(self, piece: Piece) -> None:
        self._begun.appendleft(piece)

    def died(self, piece: Piece, status: int | None, running: str = "") -> None:
        """The tuner ended with this status while it worked on the piece; or with None, its worker went."""
        job, cause = piece.job, _cause(status)
        # Anyone may send SIGKILL, so a config is blamed for that only the second time.
        if running and status == -signal.SIGKILL and running not in job.killed_in:
            job.killed_in.add(running)
        elif running and running not in job.fatal:
            job.fatal[running] = _STATUSES.get(status, "crash"), cause
        else:
            job.accidents += 1
        # Where the kernel's own callbacks end the process, they would end the next one too.
        is_hopeless = not running and status not in (None, -signal.SIGKILL, -signal.SIGTERM)
        if is_hopeless or job.accidents >= _MOST_ACCIDENTS or len(job.fatal) > _MOST_FATAL:
            self._end(
                job,
                Failure(
                    f"{self._declaration.name}({describe(job.task.problem)}) keeps ending the process that "
                    f"tunes it ({cause}), so it is given up. Tune it without a cluster to see why."
                ),
            )
        else:
            self.put_back(piece._replace(has_moved=True))

    def give_up(self, reason: str) -> None:
        for jobs in list(self._buckets.values()):
            while jobs:
                self._end(jobs[0], Failure(reason))
        self._new.clear()
        self._begun.clear()

    def _end(self, job: Job, outcome: Outcome) -> None:
        if job.is_over:
            return
        job.is_over, job.asked, job.disagreements = True, [], []
        jobs = self._buckets[name := canonical(job.problem)]
        jobs.popleft()
        if jobs:
            self._new.appendleft(jobs[0])
        else:
            del self._buckets[name]
        self._finish(job.rank, outcome)


def _cause(status: int | None) -> str:
    if status is None:
        return "its worker was lost"
    if status == TIMED_OUT:
        return "it did not finish in time, and could not be interrupted"
    return (
        f"it exited with status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"
    )
