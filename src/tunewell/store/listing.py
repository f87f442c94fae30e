"""What the search for a kernel's nearest decision needs to know of one database."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tunewell.core.records import Build, Problem, StoredDecision


def preferred_first(decisions: Iterable[StoredDecision], build: Build) -> list[StoredDecision]:
    """Those of `build`, and then the newest."""
    return sorted(decisions, key=lambda each: (each.build == build, each.taken), reverse=True)


class Listing(NamedTuple):
    """By device, with the preferred decisions first."""

    problems: dict[str, list[Problem]]
    decisions: dict[str, list[StoredDecision]] | None  # One for each problem. None if they were not read.
    noted: list[StoredDecision]  # Between them, these hold all notes of rejected configs and of peaks.

    @classmethod
    def of(cls, decisions: Iterable[StoredDecision], build: Build) -> Listing:
        ordered = preferred_first(decisions, build)
        by_device: dict[str, list[StoredDecision]] = {}
        for each in ordered:
            by_device.setdefault(each.device, []).append(each)
        problems = {device: [each.problem for each in own] for device, own in by_device.items()}
        noted = [each for each in ordered if "rejected" in each.notes or "peaks" in each.notes]
        return cls(problems, by_device, noted)
