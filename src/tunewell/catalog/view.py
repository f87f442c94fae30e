"""A database as `kernel` and `device` show it: they name what it leaves unsaid, and filter otherwise."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tunewell.core.device import stored_keys
from tunewell.core.records import Measurement, Problem, StoredDecision
from tunewell.store.codec import AnyRecord, Record
from tunewell.store.protocol import Database

ARCHITECTURE = "gfx"


def extends(label: str, name: str) -> bool:
    """Whether `label` spells out the AMD architecture `name`, as `gfx942:sramecc+:xnack-` does `gfx942`."""
    return name.startswith(ARCHITECTURE) and label.startswith(name + ":")


class View(Database):
    def __init__(self, database: Database, kernel: str | None, device: str | None) -> None:
        self.path, self._database, self._kernel, self._device = database.path, database, kernel, device

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[Any]:
        parts = self._parts(kind, kernel, device, problem)
        return itertools.chain.from_iterable(parts) if kind is Measurement else _first_for_each_key(parts)

    def _parts(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[Iterator[Record]]:
        """The records under each name that they may be stored by, those that name the most first."""
        for stored_kernel in _stored_as(self._kernel, kernel):
            read = functools.partial(self._database.select, kind, stored_kernel)
            for stored_device in _stored_as(self._device, device):
                for key in stored_keys(stored_device) if stored_device and not device else [stored_device]:
                    yield named(read(key, problem), self._kernel, self._device)
            if device is None and self._device and self._device.startswith(ARCHITECTURE):
                records = (each for each in read(None, problem) if extends(each.device, self._device))
                yield named(records, self._kernel, None)


def _first_for_each_key(parts: Iterable[Iterator[Any]]) -> Iterator[StoredDecision]:
    """A decision that names its kernel and device outranks one that the view gives them to."""
    earlier: list[StoredDecision] = []
    keys: set[object] = set()
    for decisions in filter(None, map(list, parts)):
        keys.update(each.key for each in earlier)
        earlier = [each for each in decisions if each.key not in keys] if keys else decisions
        yield from earlier


def named(records: Iterable[Record], kernel: str | None, device: str | None) -> Iterator[Record]:
    """`records` with an empty kernel or device filled in."""
    for record in records:
        if (kernel and not record.kernel) or (device and not record.device):
            fields = record.kernel or kernel or "", record.device or device or "", *record[2:]
            record = tuple.__new__(type(record), fields)  # `_replace` takes several times as long.
        yield record


def selected(records: Iterable[Record], kernel: str | None, device: str | None) -> Iterable[Record]:
    """What a `View` would show of a stream of records."""
    if kernel is None and device is None:
        return records
    filled = named(records, kernel, device)
    return (
        each
        for each in filled
        if kernel in (None, each.kernel)
        and (device is None or each.device in stored_keys(device) or extends(each.device, device))
    )


def _stored_as(given: str | None, asked: str | None) -> tuple[str | None, ...]:
    if given is None:
        return (asked,)
    return tuple(dict.fromkeys((given, ""))) if asked in (None, given) else ()
