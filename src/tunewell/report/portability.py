"""What each device loses when it runs another's winners."""

from __future__ import annotations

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


def portability(devices: Sequence[Results]) -> dict[str, Any]:
    """For one kernel: a row for each device that runs, and a column for each whose winners it is given."""
    shown = sorted(devices, key=lambda each: -each.tried)[:_MOST_DEVICES] if len(devices) > 1 else []
    shown.sort(key=lambda each: each.device)
    has_finished = any(each.finished for each in shown)
    known = [_Device(each, each.finished if has_finished else each.counted) for each in shown]
    return {
        "count": len(devices),
        "devices": [label(each.device) for each in shown],
        "cells": [[runner.running(owner) for owner in known] for runner in known],
    }
