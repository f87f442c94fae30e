"""Measurements as examples to learn from: for each device and problem, a contest between configs."""

from __future__ import annotations

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.core.errors import Error
from tunewell.core.records import (
    HARMFUL,
    Build,
    Config,
    Measurement,
    Problem,
    canonical,
    describe,
    is_check,
    is_valid_time,
)
from tunewell.selector.fields import NOT_A_NUMBER, Column, columns_of, is_part

Indices = NDArray[np.intp]

FEWEST_PROBLEMS = 5
# Regrets well under this are all but ties, and those well over it are all just bad.
CLOSE = 0.1
REGRET_OF_FAILURE = 20.0

# Where a config was measured more than once, only the most telling of these kinds counts.
_HARMED, _FINAL, _TIMED, _FAILED = range(4)


class Examples(NamedTuple):
    """Contest `i` holds the entries `starts[i]:starts[i + 1]`, which go from fastest to slowest."""

    kernel: str
    devices: list[str]
    problems: list[Problem]
    problem_columns: dict[str, Column]
    configs: list[Config]
    device_of: Indices  # for each contest
    problem_of: Indices
    starts: Indices
    config_of: Indices  # for each entry
    regrets: NDArray[np.float32]  # log(time / the contest's best time), or infinity for a failure

    def entries(self, contest: int) -> slice:
        return slice(self.starts[contest], self.starts[contest + 1])


def collect(measurements: Iterable[Measurement]) -> dict[str, Collector]:
    """Sorts a stream of measurements by kernel, keeping a few bytes of each."""
    collectors: dict[str, Collector] = {}
    for measurement in itertools.filterfalse(is_check, measurements):
        if (collector := collectors.get(measurement.kernel)) is None:
            collector = collectors[measurement.kernel] = Collector(measurement.kernel)
        collector.add(measurement)
    return dict(sorted(collectors.items()))


class _Numbering:
    """Numbers distinct records as they come."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self.texts: dict[str, int] = {}
        self._spellings: dict[str, int] = {}

    def number(self, record: dict[str, Any]) -> int:
        spelling = repr(record)  # Several times as quick as `canonical`.
        if (number := self._spellings.get(spelling)) is None:
            number = self._spellings[spelling] = self.texts.setdefault(canonical(record), len(self.texts))
            if number == len(self.records):
                self.records.append(record)
        return number

    def sorted(self, numbers: Indices) -> tuple[list[dict[str, Any]], Indices]:
        """The records that `numbers` name, in an order that no database's own affects, and new numbers."""
        used = sorted(np.unique(numbers).tolist(), key=list(self.texts).__getitem__)
        renumbered = np.zeros(len(self.records), np.intp)
        renumbered[used] = np.arange(len(used))
        return [self.records[number] for number in used], renumbered[numbers]


class Collector:
    """One kernel's measurements."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._problems, self._configs = _Numbering(), _Numbering()
        # Times can be compared within one device, problem, build and set of actual sizes.
        self._contests: dict[tuple[str, int, Build, str], int] = {}
        self._newest: list[str] = []
        self._last: Measurement | None = None
        self._contest = 0
        self._has_runs = False
        self._entries, self._times = array("q"), array("d")

    def add(self, new: Measurement) -> None:
        if new.status != "ok":
            kind, time = (_HARMED if new.status in HARMFUL else _FAILED), math.inf
        elif is_valid_time(new.time_ms):
            kind, time = (_FINAL if new.notes.get("stage") == "final" else _TIMED), new.time_ms or 0.0
        else:
            return
        last, self._last = self._last, new
        if last is None or new[:4] != last[:4] or new.arguments != last.arguments:
            sizes = canonical(dict(new.arguments)) if new.arguments else ""
            key = new.device, self._problems.number(new.problem), new.build, sizes
            self._contest = self._contests.setdefault(key, len(self._contests))
            if self._contest == len(self._newest):
                self._newest.append("")
            self._has_runs |= bool(new.run)
        if new.taken > self._newest[self._contest]:
            self._newest[self._contest] = new.taken
        self._entries.extend((self._contest, self._configs.number(new.config), kind))
        self._times.append(time)

    def examples(self) -> Examples:
        """An `Error` if there is too little to learn from, or a problem is malformed."""
        contests, configs, times = self._one_time_each()
        best = np.full(len(self._contests), math.inf)
        np.minimum.at(best, contests, times)
        is_telling = np.isfinite(best) & (np.bincount(contests, minlength=len(best)) > 1) & self._is_current()
        keys = [key for key, telling in zip(self._contests, is_telling, strict=True) if telling]
        self._require_enough(Counter(device for device, _ in {key[:2] for key in keys}))
        devices = sorted({key[0] for key in keys})
        device_of = np.array([devices.index(key[0]) for key in keys])
        problems, problem_of = self._problems.sorted(np.array([key[1] for key in keys]))
        columns = columns_of(problems)
        self._require_well_formed(problems, columns)

        order = np.lexsort((best[is_telling], problem_of, device_of))
        renumbered = np.zeros(len(best), np.intp)
        renumbered[np.flatnonzero(is_telling)[order]] = np.arange(len(order))
        kept = is_telling[contests]
        regrets = (np.log(times[kept]) - np.log(best[contests[kept]])).astype(np.float32)
        contests = renumbered[contests[kept]]
        records, configs = self._configs.sorted(configs[kept])
        entries = np.lexsort((configs, regrets, contests))
        starts = np.searchsorted(contests[entries], np.arange(len(order) + 1))
        return Examples(
            *(self._kernel, devices, problems, columns, records),
            *(device_of[order], problem_of[order], starts, configs[entries], regrets[entries]),
        )

    def _one_time_each(self) -> tuple[Indices, Indices, NDArray[np.float64]]:
        """For each contest and config, the median of its most telling kind of measurement."""
        entries, times = np.array(self._entries, np.intp).reshape(-1, 3), np.array(self._times)
        order = np.lexsort((times, *entries.T[::-1]))
        entries, times = entries[order], times[order]
        changes = np.diff(entries, axis=0, prepend=-1) != 0
        firsts = np.flatnonzero(changes[:, :2].any(1))
        kinds = np.append(np.flatnonzero(changes.any(1)), len(times))
        ends = kinds[np.searchsorted(kinds, firsts, side="right")]
        medians = times[(firsts + ends - 1) // 2] / 2 + times[(firsts + ends) // 2] / 2
        return entries[firsts, 0], entries[firsts, 1], medians

    def _is_current(self) -> NDArray[np.bool_]:
        """Whether each contest is of the build that last measured its problem on its device."""
        latest: dict[tuple[str, int], tuple[str, Build]] = {}
        for key, taken in zip(self._contests, self._newest, strict=True):
            latest[key[:2]] = max(latest.get(key[:2], ("", key[2])), (taken, key[2]))
        return np.array([latest[key[:2]][1] == key[2] for key in self._contests], bool)

    def _require_enough(self, problems_by_device: Counter[str]) -> None:
        if (most := max(problems_by_device.values(), default=0)) < FEWEST_PROBLEMS:
            raise TooLittleData(
                f"Too little data to train {self._kernel or 'a selector'}: it takes {FEWEST_PROBLEMS} "
                f"problems on one device, each with two or more configs measured, and there are {most}. "
                "Tune more problems, as with `tunewell tune KERNEL --problems FILE.csv`."
            )

    def _require_well_formed(self, problems: list[Problem], columns: dict[str, Column]) -> None:
        for name, column in columns.items():
            lacking = column.codes == 0
            odd = lacking if lacking.mean() < 0.5 else ~lacking
            if NOT_A_NUMBER in column.values:
                odd, fault = column.codes == column.values.index(NOT_A_NUMBER), f"has NaN for {name}"
            elif not self._has_runs and not is_part(name) and odd.sum() == 1:
                # A key may have optional fields, but in a hand-made table a stray one is a slip.
                fault = f"is the only one {'without' if odd is lacking else 'with'} {name}"
            else:
                continue
            problem = describe(problems[int(odd.argmax())])
            raise Error(f"Cannot train: the problem {problem} {fault}. Correct or remove its rows.")


class TooLittleData(Error):
    """A kernel has too few measured problems to learn from."""
