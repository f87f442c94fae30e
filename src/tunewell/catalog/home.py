"""Home: the folder where tunewell writes, and keeping it within its size."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from tunewell.core.errors import Error
from tunewell.core.files import PARTIAL_SUFFIX, delete, discard
from tunewell.core.records import Problem, canonical, digest
from tunewell.toolchain.binaries import BinaryCache

_LEFT_OVER_SECONDS = 600
_LOOKS_FOR_EACH_LIMIT = 64
_BLOCK = 4096


class Home:
    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path, self._limit = path, limit
        self.binaries = BinaryCache(path, self.wrote)
        self.misses = path / "misses"

    def selector_path(self, kernel: str) -> Path:
        readable = re.sub(r"[^A-Za-z0-9_-]+", "_", kernel)[:60]
        return self.path / "selectors" / f"{readable}-{digest(kernel)[:8]}.safetensors"

    def miss_path(self, kernel: str, device: str, problem: Problem) -> Path:
        return self.misses / f"{digest(canonical([kernel, device, problem]))}.json"

    def wrote(self, size: int) -> None:
        """Now and then, trim. Chance picks the writer that looks, so no count is shared between processes."""
        if self._limit is not None:
            chance = max(size, _BLOCK) * _LOOKS_FOR_EACH_LIMIT / max(self._limit, 1)
            if int.from_bytes(os.urandom(4)) < chance * 2**32:
                with contextlib.suppress(OSError, Error):
                    self.trim(self._limit)

    def trim(self, most_bytes: int, refusals: list[OSError] | None = None) -> int:
        """Drop leftovers, the least recently used binaries, misses, measurements and last decisions.

        Returns the bytes left on disk. Peaks and selectors are few and slow to remake, so they stay.
        Why a file could not be deleted is added to `refusals`.
        """
        from tunewell.store.eviction import trim_folder

        refusals = [] if refusals is None else refusals
        fixed, evictable = 0, []
        for rank, name in enumerate(("binaries", "misses", "pending", "peaks", "selectors")):
            for path, status in _walk(self.path / name):
                is_file = not os.path.isdir(path)
                is_passing = is_file and (name == "pending" or path.endswith(PARTIAL_SUFFIX))
                if is_passing and time.time() - status.st_mtime > _LEFT_OVER_SECONDS:
                    discard(path)
                elif is_file and not is_passing and name in ("binaries", "misses"):
                    evictable.append((rank, status.st_mtime_ns, path, _on_disk(status)))
                else:
                    fixed += _on_disk(status)
        results = trim_folder(self.path, 1 << 62, [])
        total = fixed + results + sum(size for *_, size in evictable)
        stuck = 0
        for *_, path, size in sorted(evictable):
            if total <= most_bytes:
                break
            try:
                delete(path)
            except OSError as error:
                refusals.append(error)
                stuck += size
            total -= size
        # Results are never given up to make room for a binary that could not be deleted.
        if total > most_bytes:
            total = fixed + trim_folder(self.path, max(most_bytes - fixed, 0), refusals)
        return total + stuck


def _walk(folder: str | Path) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError):
        yield str(folder), os.lstat(folder)
        for entry in list(os.scandir(folder)):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    yield from _walk(entry.path)
                else:
                    yield entry.path, entry.stat(follow_symlinks=False)


def _on_disk(status: os.stat_result) -> int:
    return max(status.st_size, 512 * status.st_blocks)
