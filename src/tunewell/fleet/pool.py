"""The workers of one kind, as the searches see them: something to wait for, in order of rank."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from tunewell.fleet.messages import BATCH_SECONDS, Assignment, Death, Done

_LARGEST_BATCH = 512


class _Turn(NamedTuple):
    rank: int
    arrival: int
    make: Callable[[], Assignment]
    answer: asyncio.Future[Done | Death]


class Pool:
    """`has_work` is set whenever an assignment begins to wait."""

    def __init__(self, has_work: asyncio.Event) -> None:
        self.workers = 0
        self._has_work, self._arrivals = has_work, itertools.count()
        self._waiting: list[_Turn] = []  # A heap.
        self._batch_size = 1

    @property
    def next_rank(self) -> float:
        return self._waiting[0].rank if self._waiting else math.inf

    @property
    def batches_waiting(self) -> int:
        return math.ceil(len(self._waiting) / self._batch_size)

    async def run(self, rank: int, make: Callable[[], Assignment]) -> Done | Death:
        """The assignment is made only once a worker is free, so that it has the latest results."""
        turn = _Turn(rank, next(self._arrivals), make, asyncio.get_running_loop().create_future())
        self._queue(turn)
        return await turn.answer

    async def serve(self, ask: Callable[[Sequence[Assignment]], Awaitable[list[Done | Death]]]) -> None:
        """Give the next batch to the worker that `ask` reaches."""
        # Batches shrink towards the end, so that the workers finish together.
        count = max(1, min(self._batch_size, len(self._waiting) // (2 * self.workers)))
        turns = [heapq.heappop(self._waiting) for _ in range(count)]
        answers: list[Done | Death] = [Death("its worker was lost")]
        try:
            answers = await ask([each.make() for each in turns])
        finally:
            for turn, answer in zip(turns, answers, strict=False):
                if not turn.answer.cancelled():
                    turn.answer.set_result(answer)
            for turn in turns[len(answers) :]:  # A batch that is slow or dies leaves the rest undone.
                self._queue(turn)
        if seconds := [each.seconds for each in answers if isinstance(each, Done)]:
            fitting = int(BATCH_SECONDS * len(seconds) / (sum(seconds) or 1))
            self._batch_size = max(1, min(fitting, 4 * count, _LARGEST_BATCH))

    def _queue(self, turn: _Turn) -> None:
        heapq.heappush(self._waiting, turn)
        self._has_work.set()
