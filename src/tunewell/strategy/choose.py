"""What a strategy does, and which one suits a domain and a budget. A small space needs only this file."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from tunewell.core.domain import Domain, Point
from tunewell.core.errors import Error
from tunewell.core.records import Config, Prior

SMALL_SPACE = 32  # With no budget, a space up to this size is tried in full.
MOST_LISTED = 2_000_000


class Strategy(Protocol):
    """One search, driven by one thread. The same calls in the same order get the same answers."""

    stopped: str | None
    """Why the search ended, in words for people. It is set when `ask` returns nothing."""

    def ask(self, count: int) -> list[Point]:
        """Up to `count` valid points that were never proposed or told. Empty when the search is over.

        Each counts against the budget, whether or not it is ever told.
        """

    def tell(self, point: Point, time_ms: float | None) -> None:
        """Record a trial. None, or a time that is not valid, is a failure.

        The point need not have been proposed: a search resumes by being told its earlier trials.
        """


class Exhaustive:
    """Proposes each of `points` once, in order. `ending` is why it then stops, if they are not all."""

    def __init__(self, points: Sequence[Point], ending: str = "") -> None:
        self.stopped: str | None = None
        self._ending = ending
        self._count = len(points)
        self._told: set[Point] = set()
        self._left = (point for point in points if point not in self._told)

    def ask(self, count: int) -> list[Point]:
        batch = list(itertools.islice(self._left, min(count, self._count)))
        if count and not batch:
            few = {0: "no config meets the constraints", 1: "tried the only config"}
            self.stopped = self._ending or few.get(self._count, f"tried all {self._count:,} configs")
        return batch

    def tell(self, point: Point, time_ms: float | None) -> None:
        self._told.add(point)


def most_tried_in_full(budget: int | Literal["all"] | None) -> int:
    return SMALL_SPACE if budget is None else MOST_LISTED if budget == "all" else min(budget, MOST_LISTED)


def strategy_for(
    domain: Domain,
    *,
    budget: int | Literal["all"] | None,
    seed: int,
    priors: Callable[[], Sequence[Prior]],
    first: Sequence[Point] = (),
    compiled: Callable[[], Sequence[Config]] = list,
) -> Strategy:
    """A search of `domain` that starts with the valid points of `first`.

    Of two configs that promise about as much, it takes one that is `compiled` already.
    That and `priors` are called at most once, and only if the space does not fit the budget.
    """
    first = [point for point in dict.fromkeys(first) if domain.allows(point)]
    if (points := domain.listing(most_tried_in_full(budget))) is not None:
        return Exhaustive(list(dict.fromkeys([*first, *points])))
    if budget == "all":
        raise Error(
            f"budget='all' needs a space that can be listed, with at most {MOST_LISTED:,} configs, and this "
            "one is too large. Give a number of trials as the budget, or narrow the space."
        )
    from tunewell.strategy.bayesian import Bayesian

    cheap = [point for point in map(domain.point, compiled()) if point is not None]
    return Bayesian(domain, budget=budget, seed=seed, priors=priors(), first=first, compiled=cheap)
