"""Held-out scores: best time / picked time, where the pick is among the configs that ran on that problem."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from tunewell.selector.contents import Score
from tunewell.selector.examples import REGRET_OF_FAILURE, Examples, Indices
from tunewell.selector.features import Floats
from tunewell.selector.nearest import Neighbours

# A rule gives a merit to each of a contest's configs.
Rule = Callable[[int, Indices], Floats]

_MOST_NEIGHBOURS = 256
_MOST_NOISE = 0.01


def regrets_of(rule: Rule, examples: Examples, contests: Indices) -> list[float]:
    found = []
    for contest in contests.tolist():
        entries = examples.entries(contest)
        regrets = examples.regrets[entries]
        # By config, since a tie must not go to the entry that is listed first for being fastest.
        order = np.argsort(examples.config_of[entries][np.isfinite(regrets)])
        found.append(float(regrets[order[rule(contest, examples.config_of[entries][order]).argmax()]]))
    return found


def score_of(regrets: list[float]) -> Score:
    ratios = np.exp(-np.array(regrets))
    return Score(round(float(np.exp(-np.mean(regrets))), 6), round(float(np.percentile(ratios, 5)), 6))


def noise_between(ours: list[float], theirs: list[float]) -> float:
    """The standard error of the gap between two scores, but never so much that it hides a real loss."""
    if len(ours) < 2:
        return 0.0
    return round(min(float(np.std(np.subtract(ours, theirs), ddof=1)) / len(ours) ** 0.5, _MOST_NOISE), 6)


def single_best(examples: Examples, known: Indices) -> Rule:
    """The config with the least mean regret in the `known` contests."""
    is_known = np.zeros(len(examples.device_of), bool)
    is_known[known] = True
    entries = np.repeat(is_known, np.diff(examples.starts))
    configs, regrets = examples.config_of[entries], np.minimum(examples.regrets[entries], REGRET_OF_FAILURE)
    # One average result is added to each, so that a config tried once does not win by luck.
    totals = np.bincount(configs, regrets, len(examples.configs)) + regrets.mean()
    merits = (-totals / (np.bincount(configs, minlength=len(totals)) + 1)).astype(np.float32)
    return lambda contest, candidates: merits[candidates]


def nearest(examples: Examples, known: Indices, otherwise: Rule) -> Rule:
    """As the `nearest` rung: the winner of the closest `known` problem whose winner is a candidate."""
    neighbours = Neighbours([examples.problems[problem] for problem in examples.problem_of[known]])
    winners = examples.config_of[examples.starts[known]]

    def merits(contest: int, candidates: Indices) -> Floats:
        closest = neighbours.closest(examples.problems[examples.problem_of[contest]])
        offered = set(candidates.tolist())
        for place in itertools.islice(closest, _MOST_NEIGHBOURS):
            if winners[place] in offered:
                return np.asarray(candidates == winners[place], np.float32)
        return otherwise(contest, candidates)

    return merits
