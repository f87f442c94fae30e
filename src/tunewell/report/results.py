"""Sorts records by kernel, device and problem, and keeps the last word on each config."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.core.records import Config, Measurement, Problem, StoredDecision, is_check, latest
from tunewell.store.codec import NO_BUILD, Record, by_kind
from tunewell.store.identity import PerObject, natural_order, quick_canonical

NO_WINNER = -1
MOST_PARAMETERS = 64
ABSENT = -1

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class Numbering:
    """One number for all equal problems, or configs."""

    def __init__(self) -> None:
        self.values: list[dict[str, Any]] = []
        self.texts: list[str] = []
        self._numbers: dict[str, int] = {}
        self.of = PerObject(self._number)

    def _number(self, value: dict[str, Any]) -> int:
        number = self._numbers.setdefault(text := quick_canonical(value), len(self.values))
        if number == len(self.values):
            self.values.append(value)
            self.texts.append(text)
        return number


class Search(NamedTuple):
    """One problem on one device. With no decision, the winner is the fastest config so far."""

    problem: int
    decision: StoredDecision | None
    trials: list[Measurement]  # One for each config, in the order in which they were tried.
    configs: list[int]
    winner: int
    time_ms: float | None

    @property
    def gain(self) -> float | None:
        default = self.decision.default if self.decision and self.decision.notes else None
        return default[1] / self.time_ms if default and self.time_ms and default[1] < 1e300 else None


class TrialColumns(NamedTuple):
    """Every trial of some searches, one search after another."""

    search: Integers
    config: Integers
    loss: Floats  # The logarithm of the time over the winner's, or NaN where there is no time.
    failed: NDArray[np.bool_]

    def rows(self, rows: slice) -> TrialColumns:
        return TrialColumns(self.search[rows], self.config[rows], self.loss[rows], self.failed[rows])


class ParameterColumn(NamedTuple):
    name: str
    values: list[str]
    codes: Integers  # Each trial's place in `values`, or ABSENT.


class Results:
    """All that is known of one kernel on one device. The finished searches come first."""

    def __init__(self, kernel: str, device: str, searches: list[Search], survey: Survey) -> None:
        self.kernel, self.device, self._survey = kernel, device, survey
        self.searches = sorted(searches, key=lambda each: each.decision is None)
        self.finished = sum(each.decision is not None for each in searches)
        # The fastest config of an unfinished search passes for a winner only where there is no real one.
        self.counted = self.finished or len(searches)
        self.tried = sum(len(each.trials) for each in searches)

    def problem(self, search: Search) -> Problem:
        return self._survey.problems.values[search.problem]

    def config(self, number: int) -> Config:
        return self._survey.configs.values[number]

    def number_of(self, config: Config) -> int:
        return self._survey.configs.of(config)

    @functools.cached_property
    def wins(self) -> Counter[int]:
        """How many of the searches that count each config has won."""
        return Counter(each.winner for each in self.searches[: self.counted] if each.winner != NO_WINNER)

    @property
    def most_frequent_winner(self) -> int:
        return self.wins.most_common(1)[0][0] if self.wins else NO_WINNER

    def winners(self, count: int) -> Integers:
        """Of the first searches."""
        return np.array([each.winner for each in self.searches[:count]], np.int64)

    @functools.cached_property
    def starts(self) -> Integers:
        """Where each search's trials start in `columns`, and where the last one's end."""
        return np.cumsum([0, *(len(each.trials) for each in self.searches)], dtype=np.int64)

    @functools.cached_property
    def columns(self) -> TrialColumns:
        trials = [trial for each in self.searches for trial in each.trials]
        search = np.repeat(np.arange(len(self.searches), dtype=np.int64), np.diff(self.starts))
        config = np.array([number for each in self.searches for number in each.configs], np.int64)
        failed = np.array([each.status != "ok" for each in trials], bool)
        times = np.array([each.time_ms for each in trials], np.float64)
        times[failed] = math.nan
        winning = np.array([each.time_ms or _fastest(each.trials, each.configs)[1] for each in self.searches])
        return TrialColumns(
            search, config, np.log(times) - np.log(winning.astype(np.float64))[search], failed
        )

    @functools.cached_property
    def names(self) -> list[str]:
        """Of every parameter, the winners' first."""
        winners = dict.fromkeys(each.winner for each in self.searches if each.winner != NO_WINNER)
        numbers = [*winners, *np.unique(self.columns.config).tolist()]
        return list(dict.fromkeys(itertools.chain.from_iterable(map(self.config, numbers))))

    @functools.cached_property
    def parameters(self) -> list[ParameterColumn]:
        numbers, places = np.unique(self.columns.config, return_inverse=True)
        configs, found = list(map(self.config, numbers.tolist())), []
        for name in self.names[:MOST_PARAMETERS]:
            texts = [str(each[name]) if name in each else None for each in configs]
            holders = {text: at for at, text in enumerate(texts) if text is not None}
            values = sorted(holders, key=lambda text: natural_order(configs[holders[text]][name]))
            code_of = {None: ABSENT} | {text: code for code, text in enumerate(values)}
            found.append(
                ParameterColumn(name, values, np.array([code_of[each] for each in texts], np.int64)[places])
            )
        return found


class Survey:
    """A whole database. `measurements` and `decisions` count what was read, superseded or not."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.problems, self.configs = Numbering(), Numbering()
        self.measurements = self.decisions = 0
        self.results = [
            Results(kernel, device, [self._search(*each) for each in problems.items()], self)
            for (kernel, device), problems in sorted(self._sorted(records).items())
        ]

    def _sorted(self, records: Iterable[Record]) -> dict[tuple[str, str], dict[int, list[Record]]]:
        owned: dict[tuple[str, str], dict[int, list[Record]]] = defaultdict(lambda: defaultdict(list))
        kernel = device = problem = None
        group: list[Record] = []
        for each in itertools.filterfalse(is_check, records):
            # Neighbours mostly belong together, which saves the look-up.
            if each.problem is not problem or each.device != device or each.kernel != kernel:
                kernel, device, problem = each.kernel, each.device, each.problem
                group = owned[kernel, device][self.problems.of(problem)]
            group.append(each)
        return owned

    def _search(self, problem: int, records: list[Record]) -> Search:
        decisions, trials = by_kind(records)
        self.measurements += len(trials)
        self.decisions += len(decisions)
        decision = max(decisions, key=_taken) if decisions else None
        if any(each.taken or each.notes or each.build != NO_BUILD for each in records):
            trials = _current(trials, decision)
        configs = [self.configs.of(each.config) for each in trials]
        if len(set(configs)) < len(configs):
            trials = _last_words(trials) if any(map(_taken, trials)) else _best_of_each(trials, configs)
            configs = [self.configs.of(each.config) for each in trials]
        if decision is None:
            return Search(problem, None, trials, configs, *_fastest(trials, configs))
        winner, time_ms = self.configs.of(decision.config), decision.time_ms
        if time_ms is None and winner in configs:
            time_ms = trials[configs.index(winner)].time_ms
        return Search(problem, decision, trials, configs, winner, time_ms)


def _taken(record: Record) -> str:
    return record.taken


def _current(trials: list[Measurement], decision: StoredDecision | None) -> list[Measurement]:
    """Those that can be compared with the winner, in order. A plain table's decisions name no build."""
    if decision is None or any(decision.build):
        build = (decision or max(trials, key=_taken)).build
        trials = [each for each in trials if each.build == build]
    if decision and decision.run:
        own = [each for each in trials if each.run == decision.run]
        # A search that started afresh replaces earlier ones; one that resumed goes on from them.
        trials = own if any(each.notes.get("trial") == 1 for each in own) else trials
    return sorted(trials, key=lambda each: (each.taken, _number_of(each)))


def _number_of(trial: Measurement) -> float:
    return number if type(number := trial.notes.get("trial")) is int else math.inf


def _last_words(trials: list[Measurement]) -> list[Measurement]:
    """A check that passed does not replace a time."""
    return latest([each for each in trials if each.time_ms or each.status != "ok"] or trials)


def _best_of_each(trials: list[Measurement], configs: list[int]) -> list[Measurement]:
    """Repeats with no dates count by their fastest, as they do for a table's decision."""
    best: dict[int, Measurement] = {}
    for number, each in zip(configs, trials, strict=True):
        if _time_of(each) < _time_of(best.setdefault(number, each)):
            best[number] = each
    return list(best.values())


def _time_of(trial: Measurement) -> float:
    return trial.time_ms if trial.time_ms and trial.status == "ok" else math.inf


def _fastest(trials: list[Measurement], configs: list[int]) -> tuple[int, float | None]:
    times = list(map(_time_of, trials))
    least = min(times, default=math.inf)
    return (configs[times.index(least)], least) if least < math.inf else (NO_WINNER, None)
