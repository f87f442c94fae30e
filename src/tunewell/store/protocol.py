"""What every database can do, and what a writable one adds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from tunewell.core.records import Measurement, Problem, StoredDecision


class Database(Protocol):
    """Records to read. A filter of None matches everything, and problems match by `canonical`.

    Every method is safe in any thread and after a fork, and sees what other processes have finished
    writing. A look-up with all three filters must not slow down as the database grows. Unreadable
    content is a `FormatError`; trouble with the file system is an `OSError`.
    """

    @property
    def path(self) -> Path: ...

    def decisions(
        self, kernel: str | None = None, device: str | None = None, problem: Problem | None = None
    ) -> Iterator[StoredDecision]: ...

    def measurements(
        self, kernel: str | None = None, device: str | None = None, problem: Problem | None = None
    ) -> Iterator[Measurement]: ...


class Store(Database, Protocol):
    """A database that many processes may write at once. Nothing is created before the first write."""

    def add(self, measurements: Iterable[Measurement]) -> None:
        """Keep these measurements. One that is here already is not kept twice."""

    def publish(self, decision: StoredDecision, *, supersede: bool = False) -> StoredDecision:
        """Offer a decision, and return the one that stands: the first for its key, unless `supersede`."""
