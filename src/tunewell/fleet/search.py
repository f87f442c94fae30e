"""The client's side of tuning a kernel on one kind of worker. It knows nothing of Dask."""

from __future__ import annotations

import asyncio
import math
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from tunewell.core.records import Config, Measurement, Problem, canonical, describe
from tunewell.fleet.client_databases import ClientDatabases
from tunewell.fleet.messages import Assignment, Death, Done, Kind, Step, packed
from tunewell.fleet.pool import Pool
from tunewell.runtime.offline import Failure, Outcome, Task
from tunewell.solvers.declaration import with_tuples
from tunewell.strategy.choose import SMALL_SPACE, most_tried_in_full
from tunewell.toolchain.commands import TIMED_OUT

_MOST_ACCIDENTS = 3  # Deaths that no config can be blamed for.
_MOST_BLAMED = 64
_LEAST_ROUND = 8
_LARGEST_SHARE = 64
_SHARES_FOR_EACH = 4  # A long list of configs is cut finer, so that the workers finish together.


class Campaign:
    """All the searches of one kernel on one kind of worker. Each task comes with its rank in the command."""

    def __init__(
        self,
        kernel: int,
        kind: Kind,
        tasks: Sequence[tuple[int, Task]],
        databases: ClientDatabases,
        pool: Pool,
    ) -> None:
        self.kernel, self.kind, self.databases, self.pool = kernel, kind, databases, pool
        declaration = tasks[0][1].kernel._declaration
        self.unfinished: dict[str, list[Search]] = {}  # By bucket.
        for rank, task in tasks:
            problem = declaration.keying.bucketed(with_tuples(task.problem))
            self.unfinished.setdefault(canonical(problem), []).append(Search(self, rank, task, problem))
        self._is_alone = len(self.unfinished) == 1
        size = sum(
            len(each.listed) if each.listed else math.prod(len(p.values) for p in each.parameters.values())
            for each in (solver.outline for solver in declaration.solvers)
        )
        self.is_guided = size > most_tried_in_full(databases.catalog.options.budget)
        self._may_spread = size > SMALL_SPACE and databases.catalog.options.seconds is None

    @property
    def spreads(self) -> bool:
        """Whether a search that starts now is spread by configs, as workers would otherwise be idle."""
        return self._may_spread and (self._is_alone or len(self.unfinished) < self.pool.workers)

    def coroutines(self, finished: Callable[[int, Outcome], None]) -> list[Coroutine[Any, Any, None]]:
        """Problems that share a bucket wait for the first of them, and then mostly find its decision."""

        async def tune(bucket: str) -> None:
            for search in self.unfinished[bucket]:
                finished(search.rank, await search.run())
            del self.unfinished[bucket]

        return list(map(tune, self.unfinished))


class Search:
    """The search for one bucketed problem, as a series of assignments."""

    def __init__(self, campaign: Campaign, rank: int, task: Task, problem: Problem) -> None:
        self._campaign, self.rank, self._task, self._problem = campaign, rank, task, problem
        self._proposed: list[Config] = []
        self._disagreements: list[Measurement] = []
        self._blamed: dict[str, tuple[str, str]] = {}
        self._killed_in: set[str] = set()
        self._accidents = 0

    async def run(self) -> Outcome:
        done = await self._step(None)
        while done.proposed:
            await self._share_out(done.proposed)
            done = await self._step("propose")
        if not (done.decided or done.failure):
            done = await self._step("decide")
        if done.decided and done.decided.origin == "tuned" and not done.is_new:
            done = await self._step("decide")  # A config lacked memory, and gets one more chance.
        if done.failure:
            return done.failure
        self._campaign.databases.add(self._disagreements)  # The winner shows that these were the wrong ones.
        return self._campaign.databases.publish(done)

    @property
    def _round_size(self) -> int:
        return max(_LEAST_ROUND, self._campaign.pool.workers)

    async def _share_out(self, configs: Sequence[Config]) -> None:
        """A share that fails is not reported here: the last step tries what it left undone."""
        shares = max(self._campaign.pool.workers, 1)
        shares *= _SHARES_FOR_EACH if len(configs) > self._round_size else 1
        size, first = min(math.ceil(len(configs) / shares), _LARGEST_SHARE), len(self._proposed)
        self._proposed += configs
        await asyncio.gather(
            *(
                # The default config was the search's first trial.
                self._step("try", self._proposed[start : start + size], trials_before=1 + start)
                for start in range(first, len(self._proposed), size)
            )
        )

    async def _step(self, step: Step | None, configs: Sequence[Config] = (), trials_before: int = 0) -> Done:
        """Run one assignment, again after each death. With no `step` it is the first, of either sort."""
        death = None
        while True:
            answer = await self._campaign.pool.run(
                self.rank, lambda: self._assignment(step, configs, trials_before, is_retry=death is not None)
            )
            if isinstance(answer, Done):
                self._campaign.databases.add(answer.measurements)
                self._disagreements += answer.disagreements
                return answer
            if not self._survives(death := answer):
                reason = (
                    f"{self._task.kernel.name}({describe(self._task.problem)}) keeps ending the process that "
                    f"tunes it ({_cause(death)}), so it is given up. Tune it without a cluster to see why."
                )
                return Done(Failure(reason))

    def _assignment(
        self, step: Step | None, configs: Sequence[Config], trials_before: int, is_retry: bool
    ) -> Assignment:
        campaign, databases, device = self._campaign, self._campaign.databases, self._campaign.kind.device
        step = step or ("propose" if campaign.spreads else "decide")
        records = databases.records(device, self._problem) if step != "try" or is_retry else []
        if step == "try":
            tried = {canonical(each.config) for each in records if each.build == campaign.kind.build}
            configs, known = [each for each in configs if canonical(each) not in tried], []
        else:
            configs = self._proposed if step == "propose" else ()
            priors = databases.priors(campaign.kind, self._problem, campaign.is_guided)
            known = [packed([*records, *self._disagreements]), *priors]
        return Assignment(
            campaign.kernel,
            self._task.problem,
            self._task.layout,
            step,
            known,
            self._blamed,
            configs,
            self._round_size,
            trials_before,
        )

    def _survives(self, death: Death) -> bool:
        """Blame the config that was running, if any, and say whether the search is worth going on with."""
        _, status, config = death
        if config and status == -signal.SIGKILL and config not in self._killed_in:
            self._killed_in.add(config)  # Anyone may send SIGKILL, so only a second one counts.
        elif config and config not in self._blamed:
            recorded_as = {-signal.SIGKILL: "starved", TIMED_OUT: "timeout"}.get(status or 0, "crash")
            self._blamed[config] = recorded_as, _cause(death)
        elif config or status in (None, -signal.SIGKILL, -signal.SIGTERM):
            self._accidents += 1
        else:
            return False  # The kernel's own callbacks ended the process, and would end the next one too.
        return self._accidents < _MOST_ACCIDENTS and len(self._blamed) <= _MOST_BLAMED


def _cause(death: Death) -> str:
    is_stuck = death.status == TIMED_OUT
    return "it did not finish in time, and could not be interrupted" if is_stuck else death.cause
