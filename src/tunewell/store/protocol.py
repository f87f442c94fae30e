"""What every database can do, and what a writable one adds."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tunewell.core.records import Build, Measurement, Problem, StoredDecision, canonical
from tunewell.store.codec import AnyRecord, Keep, Record


def preferred_first(decisions: Iterable[StoredDecision], build: Build) -> list[StoredDecision]:
    return sorted(decisions, key=lambda each: _preference(each, build), reverse=True)


def _preference(decision: StoredDecision, build: Build) -> tuple[bool, str]:
    """Those of `build` rank highest, and then the newest."""
    return decision.build == build, decision.taken


class Listing(NamedTuple):
    """What the search for the nearest decision needs of one kernel: by device, the preferred first.

    A decision takes ten times the memory of its problem, so it is read again only when it is needed.
    """

    problems: dict[str, list[Problem]]
    noted: list[StoredDecision]  # Between them, these hold all notes of rejected configs and of peaks.

    @classmethod
    def of(cls, decisions: Iterable[StoredDecision], build: Build) -> Listing:
        rows = []
        noted: dict[tuple[str, str, str], StoredDecision] = {}
        for each in decisions:
            rows.append((_preference(each, build), each.device, each.problem))
            if any(notes := [each.notes.get("rejected"), each.notes.get("peaks")]):
                remark = each.device, each.build.source, repr(notes)
                noted[remark] = preferred_first([noted.get(remark, each), each], build)[0]
        problems: dict[str, dict[str, Problem]] = {}
        for _, device, problem in sorted(rows, key=lambda row: row[0], reverse=True):
            problems.setdefault(device, {}).setdefault(canonical(problem), problem)
        by_device = {device: list(own.values()) for device, own in problems.items()}
        return cls(by_device, preferred_first(noted.values(), build))


class Database(ABC):
    """Records to read. A new kind of database needs only `path` and `select`.

    Every method is safe in any thread and after a fork, and sees what other processes have finished
    writing. Unreadable content is a `FormatError`; trouble with the file system is an `OSError`.
    """

    path: Path
    is_bundle = False  # A bundle holds binaries and selectors too.

    @abstractmethod
    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        """The records of one kind. A filter of None matches everything, and problems match by `canonical`.

        A look-up with all three filters must not slow down as the database grows.
        """

    def decisions(
        self, kernel: str | None = None, device: str | None = None, problem: Problem | None = None
    ) -> Iterator[StoredDecision]:
        return self.select(StoredDecision, kernel, device, problem)

    def measurements(
        self, kernel: str | None = None, device: str | None = None, problem: Problem | None = None
    ) -> Iterator[Measurement]:
        return self.select(Measurement, kernel, device, problem)

    def lacks(self, problem: Problem) -> bool:
        """Whether one quick look shows that no record is about this problem."""
        return False

    def skim(self, kernels: Sequence[str], build: Build) -> Listing | None:
        """The problems that are decided, if listing them is far quicker than reading the decisions.

        It is not verified, so it may only say which decisions to read, and which configs to avoid.
        """
        return None

    def records(self) -> Iterator[Record]:
        return itertools.chain(self.measurements(), self.decisions())


class Store(Database):
    """A database that many processes may write at once. Nothing is created before the first write."""

    @abstractmethod
    def add(self, measurements: Iterable[Measurement]) -> None:
        """Keep these measurements. One that is here already is not kept twice."""

    @abstractmethod
    def publish(self, decision: StoredDecision, *, supersede: bool = False) -> StoredDecision:
        """Offer a decision, and return the one that stands: the first for its key, unless `supersede`."""

    @abstractmethod
    def retain(self, keep: Keep) -> None:
        """Drop every record that `keep` does not want. Writers may be running."""
