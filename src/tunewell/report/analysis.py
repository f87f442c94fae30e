"""The figures behind the plots of one search, or of all of a kernel's on a device.

Times count as multiples of their own problem's winner, so that problems of any size can be pooled.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tunewell.report.brevity import brief, label, ratio
from tunewell.report.results import ABSENT, Floats, Integers, ParameterColumn, Results, TrialColumns

_MOST_BINS = 40
_MOST_STEPS = 60
_MOST_VALUES = 24
_CLOSE = math.log(1.1)
_QUARTILES = np.linspace(0, 1, 5)
_NO_TIME = 1e4  # Above any loss.


def analyse(results: Results, at: int | None) -> dict[str, Any]:
    """Of the search at this place, or of all that count. Every search's trials do."""
    first, end = (0, results.counted) if at is None else (at, at + 1)
    rows = slice(results.starts[first], results.starts[end])
    columns, searches = results.columns.rows(rows), results.searches[first:end]
    in_spread = ~np.isnan(columns.loss)
    if at is None:  # With few configs to a problem, most of the spread would be winners against themselves.
        in_spread &= columns.config != results.winners(end)[columns.search]
    every = results.searches if at is None else searches
    effects = (_effect(each, each.codes[rows], columns) for each in results.parameters)
    return {
        "tried": sum(len(each.trials) for each in every),
        "ordered": all(each.trials[0].taken for each in searches if each.trials),
        "progress": _progress(columns),
        "spread": _spread(columns.loss[in_spread]),
        "effects": sorted(filter(None, effects), key=lambda each: -each["share"]),
    }


def best_so_far(columns: TrialColumns) -> Floats:
    """After each trial, the least loss of its search. Infinite until something has worked."""
    # Each search is moved below all earlier ones, so that one running minimum starts afresh with each.
    shift = (columns.search - columns.search[:1]) * 2 * _NO_TIME
    least = np.minimum.accumulate(np.nan_to_num(columns.loss, nan=_NO_TIME) - shift) + shift
    return np.where(least > _NO_TIME / 2, math.inf, least)


def _progress(columns: TrialColumns) -> list[list[float | None]]:
    """Rows of a number of trials, and the best loss by then: its 10th, 50th and 90th percentile."""
    _, starts, lengths = np.unique(columns.search, return_index=True, return_counts=True)
    least = best_so_far(columns)
    usable = (lengths > 1) & np.isfinite(least[starts + lengths - 1])
    starts, lengths = starts[usable], lengths[usable]
    if not len(starts):
        return []
    steps = np.unique(np.geomspace(1, lengths.max(), _MOST_STEPS).round().astype(int))
    if len(starts) == 1:
        alone = least[starts[0] : starts[0] + lengths[0]]
        gains = 2 + np.flatnonzero(alone[1:] < alone[:-1])
        steps = np.unique([1, *gains, len(alone)]) if len(gains) <= _MOST_STEPS else steps
    picks = np.ceil(np.array([0.1, 0.5, 0.9]) * len(starts)).astype(int) - 1
    return [
        [step, *map(ratio, np.sort(least[starts + np.minimum(step, lengths) - 1])[picks].tolist())]
        for step in steps.tolist()
    ]


def _spread(losses: Floats) -> dict[str, Any] | None:
    if len(losses) < 2 or np.ptp(losses) < 1e-9:
        return None
    bins = min(_MOST_BINS, max(5, 2 * math.isqrt(len(losses))))
    counts, edges = np.histogram(losses, bins)
    return {
        "timed": len(losses),
        "counts": counts.tolist(),
        "least": ratio(edges[0]),
        "most": ratio(edges[-1]),
        "median": ratio(float(np.median(losses))),
        "close": int((losses <= _CLOSE).sum()),
    }


def _effect(parameter: ParameterColumn, codes: Integers, columns: TrialColumns) -> dict[str, Any] | None:
    """How much of the spread goes with a parameter, and the losses at each of its values."""
    timed = ~np.isnan(columns.loss)
    usable = timed & (codes != ABSENT)
    present, places, counts = np.unique(codes[usable], return_inverse=True, return_counts=True)
    if len(present) < 2:
        return None
    losses = columns.loss[usable]
    total = float(np.square(_centred(columns.loss[timed], columns.search[timed])).sum())
    if total < 1e-12:
        return None
    ordered, starts = losses[np.lexsort((losses, places))], np.cumsum(counts) - counts
    ranks = starts[:, None] + (counts[:, None] - 1) * _QUARTILES
    quartiles = (ordered[np.floor(ranks).astype(int)] + ordered[np.ceil(ranks).astype(int)]) / 2
    shown = np.arange(len(present))
    if len(shown) > _MOST_VALUES:  # By median, since every value that ever wins has the same least loss.
        shown = np.lexsort((-counts, quartiles[:, 2]))[:_MOST_VALUES]
    failures = np.bincount(codes[columns.failed & (codes != ABSENT)], minlength=len(parameter.values))
    return {
        "name": label(parameter.name),
        "share": brief(_explained(losses, places, columns.search[usable]) / total),
        "count": len(present),
        "values": [
            [label(parameter.values[code]), int(count), int(failures[code]), *map(ratio, five)]
            for code, count, five in zip(
                present[shown], counts[shown], quartiles[shown].tolist(), strict=True
            )
        ],
    }


def _centred(losses: Floats, searches: Integers) -> Floats:
    places = searches - searches[:1]
    means = np.bincount(places, losses) / np.maximum(np.bincount(places), 1)
    centred: Floats = losses - means[places]
    return centred


def _explained(losses: Floats, places: Integers, searches: Integers) -> float:
    """The sum of squares between a parameter's values, less what chance gives to so many values."""
    centred, counts = _centred(losses, searches), np.bincount(places)
    between = float((np.square(np.bincount(places, centred)) / counts).sum())
    freedom = len(losses) - len(counts) - np.count_nonzero(np.diff(searches))
    noise = (float(np.square(centred).sum()) - between) / freedom if freedom > 0 else 0.0
    return max(0.0, between - (len(counts) - 1) * float(noise))
