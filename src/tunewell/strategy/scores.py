"""Times as the model sees them."""

from __future__ import annotations

import numpy as np

from tunewell.strategy.encoder import Floats


def scores_of(times: Floats) -> Floats:
    """Standard scores, higher for faster, from the order of the times alone. A failure's time is infinite.

    Slow configs can be a hundred times slower than fast ones, and on any scale of time they would
    drown the few percent that separate the best.
    """
    ordered = np.sort(times)
    share = (np.searchsorted(ordered, times, "left") + np.searchsorted(ordered, times, "right")) / (
        2 * len(times)
    )
    return standard((1 - share) ** 0.14 - share**0.14)  # Tukey's lambda form of the normal quantile


def standard(values: Floats) -> Floats:
    centred: Floats = (values - values.mean()) / max(float(values.std()), 1e-9)
    return centred


def telling(scores: Floats, most: int, rng: np.random.Generator) -> list[int]:
    """Which trials to learn from when there are over `most`: the best, and a sample of the rest."""
    if len(scores) <= most:
        return list(range(len(scores)))
    order = np.argsort(-scores, kind="stable")
    return [*order[: most // 2].tolist(), *rng.choice(order[most // 2 :], most // 2, replace=False).tolist()]
