"""A store that lasts as long as the process. It also indexes any file that is read whole."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from tunewell.core.records import Measurement, Problem, StoredDecision, canonical
from tunewell.core.state import ForkSafeLock
from tunewell.store.codec import AnyRecord, Keep, Record, checked
from tunewell.store.identity import PerObject, distinct, quick_canonical
from tunewell.store.protocol import Database, Store

# By kernel and device, then by problem. A list is replaced and never changed, so readers need no lock.
_Index = dict[tuple[str, str], dict[str, list[Any]]]

_writing = ForkSafeLock()


class MemoryStore(Store):
    """`records` come from a reader, which has checked them. Of two decisions for a key the first stands."""

    def __init__(self, path: str | os.PathLike[str], records: Iterable[Record] = ()) -> None:
        self.path = Path(path)
        with without_collection():
            self._decisions, self._measurements = _indexed(records)

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        return _select(
            self._measurements if kind is Measurement else self._decisions, kernel, device, problem
        )

    def add(self, measurements: Iterable[Measurement]) -> None:
        _, fresh = _indexed(map(checked, measurements))
        with _writing:
            for owner, problems in fresh.items():
                held = self._measurements.setdefault(owner, {})
                for text, group in problems.items():
                    held[text] = distinct(held.get(text, []) + group)

    def publish(self, decision: StoredDecision, *, supersede: bool = False) -> StoredDecision:
        offered, text = checked(decision), canonical(decision.problem)
        with _writing:
            held = self._decisions.setdefault((offered.kernel, offered.device), {})
            standing = {(each.build, each.space): each for each in held.get(text, [])}
            if not supersede and (earlier := standing.get((offered.build, offered.space))):
                return earlier  # type: ignore[no-any-return]
            held[text] = list((standing | {(offered.build, offered.space): offered}).values())
        return decision

    def retain(self, keep: Keep) -> None:
        with _writing:
            self._decisions, self._measurements = _indexed(filter(keep, self.records()))

    def copy(self) -> MemoryStore:
        twin = MemoryStore(self.path)
        twin._decisions = {owner: dict(problems) for owner, problems in self._decisions.items()}
        twin._measurements = {owner: dict(problems) for owner, problems in self._measurements.items()}
        return twin


class RecordList(Database):
    """Another tool's records, in its file's order. They are indexed only when a problem is looked up."""

    def __init__(self, path: Path, records: Iterable[Record]) -> None:
        self.path = path
        with without_collection():
            self._records = list(records)
        self._indexes: dict[type, _Index] = {}

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[Any]:
        records = (each for each in self._records if type(each) is kind)
        if problem is None:
            if kernel is None and device is None:
                return records
            return (each for each in records if kernel in (None, each[0]) and device in (None, each[1]))
        if kind not in self._indexes:
            with without_collection():
                self._indexes[kind] = _indexed(records)[kind is Measurement]
        return _select(self._indexes[kind], kernel, device, problem)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Records form no cycles, and searching millions of them for some would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _indexed(records: Iterable[Record]) -> tuple[_Index, _Index]:
    decisions: _Index = {}
    measurements: _Index = {}
    text_of = PerObject(quick_canonical)
    kind = kernel = device = problem = None
    group: list[Any] = []
    for record in records:
        # Neighbours mostly belong together, which saves the look-up.
        if (
            record.problem is not problem
            or record.device != device
            or record.kernel != kernel
            or type(record) is not kind
        ):
            kind, kernel, device, problem = type(record), record.kernel, record.device, record.problem
            index = measurements if kind is Measurement else decisions
            group = index.setdefault((kernel, device), {}).setdefault(text_of(problem), [])
        group.append(record)
    for index, once_each in (decisions, _first_for_each_key), (measurements, distinct):
        for problems in index.values():
            for group in problems.values():
                if len(group) > 1:
                    group[:] = once_each(group)
    return decisions, measurements


def _first_for_each_key(decisions: list[Any]) -> list[Any]:
    first: dict[object, StoredDecision] = {}
    for each in decisions:
        first.setdefault((each.build, each.space), each)
    return list(first.values())


def _select(index: _Index, kernel: str | None, device: str | None, problem: Problem | None) -> Iterator[Any]:
    if kernel is not None and device is not None:
        owned = [index.get((kernel, device), {})]
    else:
        owned = [
            each
            for (name, part), each in index.copy().items()
            if kernel in (None, name) and device in (None, part)
        ]
    if problem is None:
        return chain.from_iterable([group for problems in owned for group in list(problems.values())])
    text = canonical(problem)
    return chain.from_iterable([problems.get(text, ()) for problems in owned])
