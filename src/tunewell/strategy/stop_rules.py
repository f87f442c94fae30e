"""When a search with no budget ends."""

from __future__ import annotations

import math
from collections.abc import Sequence

MOST_TRIALS = 200
UNLIKELY_TO_PAY = "more trials were unlikely to gain 1%"

_WORTHWHILE = 1.01
_LEAST_TRIALS = 24
_LEAST_PATIENCE = 12
_MOST_PATIENCE = 44


def _stall(times: Sequence[float]) -> int:
    """How many trials have followed the first that came within 1% of the best. Failures are infinite."""
    enough = min(times, default=math.inf) * _WORTHWHILE
    return next((len(times) - count for count, time in enumerate(times, 1) if time <= enough), 0)


def has_levelled_off(times: Sequence[float]) -> bool:
    """Whether the search has gone long enough without a gain.

    Where configs differ much, an untried one may be much faster, so each percent between the best
    and the slowest quarter earns one more trial. The model's own expected improvement is no guide:
    it is as low beside a local optimum as beside the best.
    """
    ran = sorted(filter(math.isfinite, times))
    if len(times) < _LEAST_TRIALS or len(ran) < _LEAST_PATIENCE:
        return False
    percent = 100 * (math.log(ran[len(ran) * 3 // 4]) - math.log(ran[0]))
    return _stall(times) >= min(_LEAST_PATIENCE + percent, _MOST_PATIENCE)
