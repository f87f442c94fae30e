"""Keeps a folder store within a size, giving up first what is cheapest to make again."""

from __future__ import annotations

import contextlib
import heapq
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from tunewell.core.files import PARTIAL_SUFFIX, delete
from tunewell.store.folder import DECISION, MARKER, MEASURED, RESULTS, SET_ASIDE, FolderStore

_ABANDONED_SECONDS = 600
_ABANDONED, _LEFTOVER, _MEASUREMENTS, _DECISION = range(4)


# Work that pauses after each file, so that whoever drives it can stop at any time and go on later.
# It returns the bytes that are left on disk.
Sweep = Generator[None, None, int]


def finished(sweep: Sweep) -> int:
    while True:
        try:
            next(sweep)
        except StopIteration as end:
            return int(end.value)


def trim_folder(root: Path, most_bytes: float, refusals: list[OSError]) -> Sweep:
    """Delete until the store takes `most_bytes` of disk or less.

    Why a file could not be deleted is added to `refusals`.
    """
    FolderStore(root).is_marked()  # This refuses the store of a later release.
    usage = _Usage()
    yield from usage.survey(root)
    while usage.files:
        rank, _, path = heapq.heappop(usage.files)
        if rank == _ABANDONED or usage.total > most_bytes:
            try:
                usage.delete(path)
            except OSError as error:
                refusals.append(error)
        yield
    return usage.total


class _Usage:
    def __init__(self) -> None:
        self.total = 0
        self.files: list[tuple[int, float, str]] = []  # A heap, since a sort could not pause.
        self._sizes: dict[str, int] = {}
        self._abandoned_before = time.time() - _ABANDONED_SECONDS

    def survey(self, root: Path) -> Iterator[None]:
        with contextlib.suppress(OSError), os.scandir(root) as entries:
            for entry in entries:
                if entry.name in (MARKER, RESULTS) or entry.name.startswith(f".{MARKER}."):
                    yield from self._count(entry)
        self._sizes.pop(f"{root}/{MARKER}", None)

    def delete(self, path: str) -> None:
        if not (is_folder := os.path.isdir(path)):
            delete(path)
        with contextlib.suppress(OSError):  # A writer may have filled the folder again.
            if is_folder:
                os.rmdir(path)
            self.total -= self._sizes.pop(path, 0)
            while (path := os.path.dirname(path)) in self._sizes:
                os.rmdir(path)  # It fails, as it should, while anything is in there.
                self.total -= self._sizes.pop(path)

    def _count(self, entry: os.DirEntry[str]) -> Iterator[None]:
        yield
        with contextlib.suppress(OSError):  # Other processes delete too.
            status = entry.stat(follow_symlinks=False)
            self._sizes[entry.path] = status.st_blocks * 512
            self.total += status.st_blocks * 512
            if entry.is_dir(follow_symlinks=False):
                rank: int | None = _LEFTOVER  # unless something is in it
                with os.scandir(entry) as children:
                    for child in children:
                        rank = None
                        yield from self._count(child)
            else:
                rank = _rank(entry.name)
            if rank == _LEFTOVER and entry.name != SET_ASIDE and status.st_mtime < self._abandoned_before:
                rank = _ABANDONED
            if rank is not None:
                heapq.heappush(self.files, (rank, status.st_mtime, entry.path))


def _rank(name: str) -> int | None:
    """None for a file that is not ours to delete."""
    if name.endswith(PARTIAL_SUFFIX) or name == SET_ASIDE:
        return _LEFTOVER
    if name.startswith(MEASURED):
        return _MEASUREMENTS
    return _DECISION if name.startswith(DECISION) else None
