"""Groups the failed trials of some searches by cause."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tunewell.core.records import Measurement
from tunewell.report.brevity import label
from tunewell.report.cells import config_cells
from tunewell.report.results import Search

_MOST_CAUSES = 20


def failures(searches: Iterable[Search], names: Sequence[str]) -> tuple[dict[str, Any], list[int]]:
    """What the page shows, and the numbers of the configs that it gives as examples."""
    statuses: Counter[str] = Counter()
    causes: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], tuple[Measurement, int]] = {}
    for search in searches:
        for trial, number in zip(search.trials, search.configs, strict=True):
            if trial.status != "ok":
                statuses[trial.status] += 1
                # Messages that differ only in a line number, a size or a value have one cause.
                causes[cause := (trial.status, re.sub(r"-?\d[\d.e+-]*", "#", _reason(trial)))] += 1
                examples.setdefault(cause, (trial, number))
    shown = [(count, *examples[cause]) for cause, count in causes.most_common(_MOST_CAUSES)]
    rows = [
        [trial.status, count, label(_reason(trial)), config_cells(trial.config, names)]
        for count, trial, _ in shown
    ]
    found = {"statuses": statuses.most_common(), "kinds": len(causes), "causes": rows}
    return found, [number for _, _, number in shown]


def _reason(trial: Measurement) -> str:
    """A compiler's first error, or else the first line."""
    reason = trial.notes.get("reason")
    lines = reason.strip().splitlines() if isinstance(reason, str) else []
    return next((line for line in lines if "error" in line.lower()), lines[0] if lines else "").strip()
