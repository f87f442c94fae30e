"""The strategy for a domain and a budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from tunewell.core.domain import Domain, Point
from tunewell.core.errors import Error
from tunewell.strategy.exhaustive import Exhaustive
from tunewell.strategy.protocol import Prior, Strategy

SMALL_SPACE = 32  # With no budget, a space up to this size is tried in full.
MOST_LISTED = 2_000_000


def most_tried_in_full(budget: int | Literal["all"] | None) -> int:
    return SMALL_SPACE if budget is None else MOST_LISTED if budget == "all" else min(budget, MOST_LISTED)


def strategy_for(
    domain: Domain,
    *,
    budget: int | Literal["all"] | None,
    seed: int,
    priors: Callable[[], Sequence[Prior]],
    first: Sequence[Point] = (),
) -> Strategy:
    """A search of `domain` that starts with the valid points of `first`.

    `priors` is called at most once, and only if the space does not fit the budget.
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

    return Bayesian(domain, budget=budget, seed=seed, priors=priors(), first=first)
