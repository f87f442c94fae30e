"""Tuning one problem for a command: all at once, or in shares that several processes make."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tunewell.backends.protocol import AUTOCAST
from tunewell.catalog.layers import Catalog
from tunewell.check.cases import Untelling
from tunewell.core.errors import Error, TuningError
from tunewell.core.records import Config, Measurement, Problem, describe
from tunewell.lookup.history import History
from tunewell.lookup.preview import foreseen
from tunewell.lookup.resolver import Plan, plan_for
from tunewell.runtime.tunable import Tunable, answer_for
from tunewell.solvers.configs import Configs, Offer
from tunewell.tuning.job import Job
from tunewell.tuning.limit import Limit
from tunewell.tuning.messages import nothing_worked
from tunewell.tuning.trials import Trials

_MOST_LISTED = 4096  # in one round of shares


class Task(NamedTuple):
    kernel: Tunable
    problem: Problem
    layout: Mapping[str, Any] | None = None  # of a miss's arguments
    device: str | None = None  # where it was missed


class Failure(NamedTuple):
    reason: str
    is_wrong_usage: bool = False


Outcome = Offer | Failure


@contextlib.contextmanager
def modes_of(problem: Problem) -> Iterator[None]:
    """Puts PyTorch in the mode that the problem was met in."""
    with contextlib.ExitStack() as stack:
        for place, _, dtype in (each.partition(":") for each in str(problem.get(AUTOCAST, "")).split()):
            torch = importlib.import_module("torch")
            stack.enter_context(torch.autocast(place, getattr(torch, dtype)))
        yield


def decide(configs: Configs, catalog: Catalog) -> Offer:
    """An offer with a decision, whose origin is `stored` or `tuned`.

    A search takes up the trials that the store has, so after all shares only its finals are left.
    """
    Limit(configs, catalog).measure_now()
    offer = answer_for(configs, History(configs.declaration, configs.call, catalog), is_offline=True).offer
    if offer.decision is None or offer.is_guess:
        raise TuningError(
            f"{configs} could not be tuned, since no config could be checked on it. It needs memory for "
            "copies, and arguments that are not empty, on which it changes an output."
        )
    return offer._replace(decision=offer.decision._replace(config=offer.config, time_ms=offer.time_ms))


def propose(
    configs: Configs, catalog: Catalog, count: int, asked: Sequence[Config]
) -> tuple[list[Config], list[Measurement]]:
    """About `count` configs to try next, or more where no result steers the search; and any disagreements.

    Those that were `asked` for before are not proposed again, even if nothing could be recorded of them.
    """
    Limit(configs, catalog).measure_now()
    history = History(configs.declaration, configs.call, catalog)
    if not asked and foreseen(configs, history):  # It is stored already.
        return [], []
    # If no config could fail a check, `decide` meets that again, and says so.
    with contextlib.suppress(Untelling), Trials(configs, catalog) as trials:
        job = Job(trials, plan_for(configs, history))
        needs_default = configs.declaration.standard.against == "default"
        job.pass_over(job.points(asked))
        # All shares must be compared with one baseline, and a search resumes only once something has worked.
        if needs_default and configs.default not in trials.results:
            job.measure([configs.default])
        while not trials.least_ms and (batch := job.ask(1)):
            job.measure(batch)
        if not trials.least_ms:
            raise nothing_worked(trials)
        can_share = not needs_default or configs.default not in trials.failures
        points = job.ask(_MOST_LISTED if job.is_exhaustive else count) if can_share else []
        return list(map(configs.stored, points)), trials.disagreements
    return [], []


def try_share(
    configs: Configs, catalog: Catalog, share: Sequence[Config], trials_before: int
) -> list[Measurement]:
    """Stores what it finds, but returns disagreements with the default, which only `decide` can judge."""
    with Trials(configs, catalog) as trials:
        trials.numbered_from += trials_before
        job = Job(trials, Plan(False, [], [], list))
        job.measure(job.points(share))
        return trials.disagreements


def failure_of(error: Exception, task: Task) -> Failure:
    """Whatever goes wrong with one problem is its outcome, here or on a worker, and the command goes on."""
    if not isinstance(error, Error):
        call = f"{task.kernel.name}({describe(task.problem)})"
        return Failure(f"{call} could not be tuned: {type(error).__name__}: {error}")
    # A log may be older than the kernel, so a miss that no longer fits is no wrong usage.
    return Failure(str(error), task.layout is None and not isinstance(error, TuningError))
