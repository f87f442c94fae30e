"""The strategy for a space that is larger than the budget: Bayesian optimisation."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import random
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped, unused-ignore]

from tunewell.core.domain import Domain, Point
from tunewell.core.records import Prior, is_valid_time
from tunewell.strategy.candidates import Candidates
from tunewell.strategy.encoder import Encoder, Floats
from tunewell.strategy.process import Beliefs, Posterior, Process, scores_of, telling
from tunewell.strategy.stop_rules import AGREED, MOST_TRIALS, UNLIKELY_TO_PAY, Agreement, has_levelled_off
from tunewell.strategy.tasks import tasks_of
from tunewell.strategy.transfer import Transfer

_RANDOM_STARTS = 4
_ROUND_START = 2.5  # The log odds that each power of two adds to a random start.
_COMPILE_COST = 2.0  # A trial that must compile counts as so many that need not.

_LARGEST_BATCH = 64
_MOST_MODELLED = 256
_MOST_FITTED = 128
_FIT_STEPS = 7
_FIRST_FIT = 5
_FIRST_DOUBT = 12  # From this many trials on, priors are used only while they explain the trials.
_REFIT_GROWTH = 0.2
_LONGEST_UNFITTED = 48
_CENTRES = 4
_MARGIN = 0.15
_AGREED_MARGIN = 0.7  # A search that may soon end should not spend its few trials on its leader's twins.
_TIE = 1.002
_MOST_MARGIN = 1.5

# The thread count is the process's, so two searches that overlapped would restore each other's limit.
_turn = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)
_thread_pools = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def _quiet_algebra() -> Iterator[None]:
    """One BLAS thread, and no complaint about underflow whatever the application asked of NumPy.

    On matrices this small, threads cost more than they save, and then spin while the next trial is timed.
    """
    with _turn, _thread_pools().select(user_api="blas").limit(limits=1), np.errstate(under="ignore"):
        yield


class Bayesian:
    """Proposes the points whose expected improvement is highest under a model of the trials so far."""

    def __init__(
        self,
        domain: Domain,
        *,
        budget: int | None,
        seed: int,
        priors: Sequence[Prior],
        first: Sequence[Point],
        compiled: Sequence[Point],
    ) -> None:
        self.stopped: str | None = None
        self._budget = budget
        rng = random.Random(seed)
        self._rng = np.random.default_rng(rng.getrandbits(64))
        encoder, tasks = Encoder(domain.parameters.values()), tasks_of(priors, domain)
        self._agreement = Agreement(tasks, domain) if tasks and budget is None else None
        self._compiled = compiled
        self._processes = [Process(Beliefs.about(encoder))]
        with _quiet_algebra():
            if tasks:
                transfer = Transfer(tasks, encoder, self._rng, favours_first=budget is None)
                self._candidates = Candidates(domain, transfer.favourites, transfer.encode, rng)
                self._processes.insert(0, Process(transfer.beliefs()))
                agreement, points = self._agreement, self._candidates.points
                self._first = [*first, *(agreement.winners[:1] if agreement else transfer.opening(points))]
                self._starts = []
            else:
                self._candidates = Candidates(domain, list, encoder, rng)
                self._first = list(first)
                appeal = self._candidates.inputs @ encoder.powers_of_two * _ROUND_START
                order = np.argsort(-appeal - self._rng.gumbel(size=len(appeal)), kind="stable")
                self._starts = [self._candidates.points[row] for row in order[:_LARGEST_BATCH]]
        self._process = self._processes[0]

        self._seen: dict[Point, None] = {}
        self._times: dict[Point, float] = {}  # in the order told; infinite for a failure
        self._posterior: Posterior | None = None
        self._free = np.empty(0, bool)
        self._gains: Floats = np.empty(0)
        self._next_fit = _FIRST_FIT
        self._next_renewal = 0

    def ask(self, count: int) -> list[Point]:
        if count < 1:
            return []
        limit = MOST_TRIALS if self._budget is None else self._budget
        if (count := min(count, limit - len(self._seen), _LARGEST_BATCH)) < 1:
            self.stopped = f"reached the {'limit' if self._budget is None else 'budget'} of {limit:,}"
            return []
        if self._budget is None and has_levelled_off(list(self._times.values())):
            self.stopped = UNLIKELY_TO_PAY
            return []
        if self._agreement:
            if (left := self._agreement.trials_left(self._times)) <= 0:
                self.stopped = AGREED
                return []
            count = math.ceil(min(count, left))
        opening = self._first + (self._starts if len(self._times) < _RANDOM_STARTS else [])
        batch = [point for point in dict.fromkeys(opening) if point not in self._seen][:count]
        self._mark_seen(batch)
        if len(batch) < count:
            with _quiet_algebra():
                batch += self._promising(count - len(batch))
        return batch

    def tell(self, point: Point, time_ms: float | None) -> None:
        value = float(time_ms) if time_ms is not None and is_valid_time(time_ms) else math.inf
        if not self._candidates.complete and value < min(self._times.values(), default=math.inf):
            self._posterior = None  # The new leader's neighbours must join the candidates.
        self._mark_seen([point])
        self._times[point] = value

    def _mark_seen(self, points: list[Point]) -> None:
        """The posterior lacks the points that it did not choose itself, so it must be made again."""
        for point in points:
            if point not in self._seen:
                self._seen[point] = None
                self._posterior = None

    def _promising(self, count: int) -> list[Point]:
        if len(self._seen) >= self._next_renewal or not self._free.any():
            self._posterior = None  # It is large, so it goes before the next is made.
        posterior = self._posterior = self._posterior or self._rebuilt()
        if not self._free.any():
            self.stopped = "found no other config that meets the constraints"
            if self._candidates.complete:
                self.stopped = f"tried all {len(self._seen):,} configs"
            return []
        points, rows = self._candidates.points, self._candidates.rows
        scores = self._scores([points[row] for row in posterior.rows])
        means = posterior.means(scores)
        best = float(scores.max() if self._times else means.max())
        margin = self._margin() + (_AGREED_MARGIN if self._agreement else 0)
        costs = np.full(len(points), _COMPILE_COST, np.float32)
        costs[[rows[point] for point in self._compiled if point in rows]] = 1
        batch: list[Point] = []
        while len(batch) < count and self._free.any():
            self._gains = np.where(self._free, posterior.improvements(means, best + margin), -1)
            row = int((self._gains / costs).argmax())
            # The rest of the batch assumes that this trial goes as expected, and so looks elsewhere.
            posterior.add(row)
            best = max(best, float(means[row]))
            self._free[row] = False
            self._seen[points[row]] = None
            batch.append(points[row])
        return batch

    def _margin(self) -> float:
        """The gain to aim for. It grows with ties for the lead, or idle parameters would eat the budget."""
        tie = min(self._times.values(), default=math.inf) * _TIE
        return min(_MARGIN * max(sum(time < tie for time in self._times.values()) - 2, 0), _MOST_MARGIN)

    def _scores(self, points: Sequence[Point]) -> Floats:
        """A point that is not told yet counts as an average one."""
        times = np.array([self._times.get(point, math.nan) for point in points])
        scores = np.zeros(len(points))
        if (told := ~np.isnan(times)).any():
            scores[told] = scores_of(times[told])
        return scores

    def _rebuilt(self) -> Posterior:
        candidates, seen = self._candidates, list(self._seen)
        hopes = [candidates.points[row] for row in np.argsort(-self._gains, kind="stable")[:_CENTRES]]
        leaders = sorted(self._times, key=self._times.__getitem__)[:_CENTRES]
        candidates.renew(self._seen, leaders + hopes)
        rows = np.array([candidates.rows[point] for point in seen], np.intp)
        self._gains = np.empty(0)
        self._free = np.ones(len(candidates.points), bool)
        self._free[rows] = False
        interval = min(math.ceil(_REFIT_GROWTH * len(seen)), _LONGEST_UNFITTED)
        self._next_renewal = len(seen) + interval
        if len(self._times) >= self._next_fit:
            self._next_fit = len(self._times) + interval
            self._fit()
        modelled = rows[telling(self._scores(seen), _MOST_MODELLED, self._rng)]
        return Posterior(self._process, candidates.inputs, modelled.tolist())

    def _fit(self) -> None:
        told = list(self._times)
        told = [told[at] for at in telling(self._scores(told), _MOST_FITTED, self._rng)]
        inputs = self._candidates.inputs[[self._candidates.rows[point] for point in told]]
        scores = self._scores(told)
        if len(self._processes) == 1 or len(told) >= _FIRST_DOUBT:
            self._process = max(self._processes, key=lambda process: process.fit(inputs, scores, _FIT_STEPS))
            self._process.waver(self._rng)
