"""Tuning one problem for a command, whose whole point is the decision."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tunewell.backends.protocol import AUTOCAST
from tunewell.core.errors import Error, TuningError, warn_once
from tunewell.core.records import Problem, StoredDecision, describe
from tunewell.measure.peaks import PeakCache
from tunewell.runtime.request import Request
from tunewell.runtime.resolving import Resolution
from tunewell.runtime.tunable import Tunable


class Task(NamedTuple):
    kernel: Tunable
    problem: Problem
    layout: Mapping[str, Any] | None = None  # of a miss's arguments
    device: str | None = None  # where it was missed


class Decided(NamedTuple):
    decision: StoredDecision
    origin: str  # `stored` or `tuned`


class Failure(NamedTuple):
    reason: str
    is_wrong_usage: bool = False


Outcome = Decided | Failure


@contextlib.contextmanager
def modes_of(problem: Problem) -> Iterator[None]:
    """Puts PyTorch in the mode that the problem was met in."""
    with contextlib.ExitStack() as stack:
        for place, _, dtype in (each.partition(":") for each in str(problem.get(AUTOCAST, "")).split()):
            torch = importlib.import_module("torch")
            stack.enter_context(torch.autocast(place, getattr(torch, dtype)))
        yield


def decide(request: Request) -> Decided:
    measure_peaks(request)
    offer = Resolution(request, will_run=False).choose().offer
    if offer.decision is None or offer.origin not in ("stored", "tuned"):
        raise TuningError(
            f"{request} could not be tuned, since no config could be checked on it. It needs memory for "
            "copies, and arguments that are not empty, on which it changes an output."
        )
    return Decided(offer.decision._replace(config=offer.config, time_ms=offer.time_ms), offer.origin)


def failure_of(error: Exception, task: Task) -> Failure:
    """Whatever goes wrong with one problem is its outcome, here or on a worker, and the command goes on."""
    if not isinstance(error, Error):
        call = f"{task.kernel.name}({describe(task.problem)})"
        return Failure(f"{call} could not be tuned: {type(error).__name__}: {error}")
    # A log may be older than the kernel, so a miss that no longer fits is no wrong usage.
    return Failure(str(error), task.layout is None and not isinstance(error, TuningError))


def measure_peaks(request: Request) -> None:
    """For the roofline. A call would not spend the seconds, but a command may."""
    if request.declaration.callbacks.work:
        try:
            cache = PeakCache(request.options.home, request.probes())
            cache.measured(request.device, request.catalog.shelf())
        except Error as error:
            warn_once(("roofline", request.device), f"The roofline is not shown. {error}")
