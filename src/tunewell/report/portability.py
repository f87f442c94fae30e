"""What each device loses when it runs another's winners."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunewell.report.brevity import label, ratio
from tunewell.report.results import NO_WINNER, Results

_MOST_DEVICES = 16


class _Device:
    """Trials and winners, each as one number for a problem and a config."""

    def __init__(self, results: Results, count: int) -> None:
        columns, winners = results.columns.rows(slice(results.starts[count])), results.winners(count)
        self.problems = np.array([each.problem for each in results.searches[:count]], np.int64)
        self.winners = (self.problems << 32 | winners)[winners != NO_WINNER]
        keys = self.problems[columns.search] << 32 | columns.config
        # A winner loses nothing to itself, even in a file that holds only decisions.
        self.keys, first = np.unique(np.concatenate([self.winners, keys]), return_index=True)
        self.loss = np.concatenate([np.zeros(len(self.winners)), columns.loss])[first]
        self.failed = np.concatenate([np.zeros(len(self.winners), bool), columns.failed])[first]

    def running(self, other: _Device) -> dict[str, Any]:
        wanted = other.winners[np.isin(other.winners >> 32, self.problems)]
        found = np.flatnonzero(np.isin(self.keys, wanted))
        losses = self.loss[found][~np.isnan(self.loss[found])]
        same = int(np.isin(wanted, self.winners).sum())
        # If only the shared winners have a time here, their mean would pass for no loss at all.
        is_known = len(losses) > same or 0 < same == len(wanted)
        return {
            "shared": len(wanted),
            "same": same,
            "timed": len(losses),
            "failed": int(self.failed[found].sum()),
            "mean": ratio(float(losses.mean())) if is_known else None,
            "worst": ratio(float(losses.max())) if is_known else None,
        }

    def on_one_problem(self, key: int) -> float | str | None:
        """The time of this problem's config over the winner's, or why there is none."""
        at = int(np.searchsorted(self.keys, key))
        if at == len(self.keys) or self.keys[at] != key:
            return "untimed"
        return "failed" if self.failed[at] else ratio(float(self.loss[at])) or "untimed"


class Devices:
    """All the results of one kernel."""

    def __init__(self, devices: Sequence[Results]) -> None:
        self._count = len(devices)
        by_size = sorted(devices, key=lambda each: -each.tried) if len(devices) > 1 else []
        shown = sorted(by_size[:_MOST_DEVICES], key=lambda each: each.device)
        has_finished = any(each.finished for each in shown)
        self._names = [label(each.device) for each in shown]
        self._known = [_Device(each, each.finished if has_finished else each.counted) for each in shown]
        # Both give the devices that each winning config has: on a problem, and as their most frequent.
        self.winners: dict[int, dict[int, list[str]]] = defaultdict(dict)
        self.frequent_winners: dict[int, list[str]] = {}
        for results in by_size:
            if results.wins:
                self.frequent_winners.setdefault(results.most_frequent_winner, []).append(results.device)
            for search in results.searches[: results.counted]:
                if search.winner != NO_WINNER:
                    self.winners[search.problem].setdefault(search.winner, []).append(results.device)

    @functools.cached_property
    def ever_winning(self) -> list[int]:
        return list({number for winners in self.winners.values() for number in winners})

    def matrix(self) -> dict[str, Any]:
        """A row for each device that runs, and a column for each whose winners it is given."""
        cells = [[runner.running(owner) for owner in self._known] for runner in self._known]
        return {"count": self._count, "devices": self._names, "cells": cells}

    def matrix_of(self, problem: int) -> dict[str, Any] | None:
        """The same for one problem, among the devices that have a winner for it. They go by their places."""
        won = {
            at: int(keys[0])
            for at, each in enumerate(self._known)
            if len(keys := each.winners[each.winners >> 32 == problem])
        }
        cells = [[self._known[at].on_one_problem(key) for key in won.values()] for at in won]
        return {"devices": list(won), "cells": cells} if len(won) > 1 else None
