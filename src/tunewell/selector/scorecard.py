"""Held-out scores: best time / picked time, where the pick is among the configs that ran on that problem."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from tunewell.selector.examples import FEWEST_PROBLEMS, REGRET_OF_FAILURE, Examples, Indices
from tunewell.selector.features import Floats, Raw
from tunewell.selector.fields import Value
from tunewell.selector.model_file import DeviceRecord, Score
from tunewell.selector.nearest import Neighbours

# A rule gives a merit to each of a contest's configs.
Rule = Callable[[int, Indices], Floats]

_MOST_NEIGHBOURS = 256
_MOST_NOISE = 0.01


def record_of(
    examples: Examples, contests: Indices, fold_of: Indices, judges: list[Rule], seen: dict[str, list[Value]]
) -> DeviceRecord:
    """How the model and two simple rules do on one device's contests. Judge `i` never saw fold `i`."""
    problems = len(np.unique(examples.problem_of[contests]))
    regrets: dict[str, list[float]] = {"model": [], "nearest": [], "single_best": []}
    held_out: set[int] = set()
    for fold, judge in enumerate(judges if problems >= FEWEST_PROBLEMS else []):
        held, known = contests[fold_of[contests] == fold], contests[fold_of[contests] != fold]
        if len(held) and len(known):
            single_best = _single_best(examples, known)
            rules = judge, _nearest(examples, known, single_best), single_best
            for found, rule in zip(regrets.values(), rules, strict=True):
                found += (_regret(rule, examples, contest) for contest in held.tolist())
            held_out.update(examples.problem_of[held].tolist())
    scores = {name: _score(np.array(found)) for name, found in regrets.items() if found}
    # The noise is the standard error of the model's lead, but never so much that it hides a real loss.
    gaps = np.subtract(regrets["model"], regrets["nearest"])
    noise = min(float(gaps.std(ddof=1)) / len(gaps) ** 0.5, _MOST_NOISE) if len(gaps) > 1 else 0.0
    return DeviceRecord(problems, len(held_out), scores, round(noise, 6), seen)


def _regret(rule: Rule, examples: Examples, contest: int) -> float:
    entries = examples.entries(contest)
    regrets, configs = examples.regrets[entries], examples.config_of[entries]
    # By config, since a tie must not go to the entry that is listed first for being fastest.
    order = np.argsort(configs[np.isfinite(regrets)])
    return float(regrets[order[rule(contest, configs[order]).argmax()]])


def _score(regrets: Raw) -> Score:
    mean, fifth_percentile = np.exp(-regrets.mean()), np.percentile(np.exp(-regrets), 5)
    return Score(round(float(mean), 6), round(float(fifth_percentile), 6))


def _single_best(examples: Examples, known: Indices) -> Rule:
    """The config with the least mean regret in the `known` contests."""
    is_known = np.zeros(len(examples.device_of), bool)
    is_known[known] = True
    entries = np.repeat(is_known, np.diff(examples.starts))
    configs, regrets = examples.config_of[entries], np.minimum(examples.regrets[entries], REGRET_OF_FAILURE)
    # One average result is added to each, so that a config tried once does not win by luck.
    totals = np.bincount(configs, regrets, len(examples.configs)) + regrets.mean()
    merits = (-totals / (np.bincount(configs, minlength=len(totals)) + 1)).astype(np.float32)
    return lambda contest, candidates: merits[candidates]


def _nearest(examples: Examples, known: Indices, otherwise: Rule) -> Rule:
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
