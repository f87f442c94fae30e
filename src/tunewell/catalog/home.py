"""Home: the folder where tunewell writes, and keeping it within its size."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tunewell.core.errors import Error
from tunewell.core.files import PARTIAL_SUFFIX, delete, discard
from tunewell.core.records import Problem, canonical, digest
from tunewell.core.state import ForkSafeLock, in_forked_child
from tunewell.toolchain.binaries import BinaryCache

if TYPE_CHECKING:
    from tunewell.store.eviction import Sweep

_LEFT_OVER_SECONDS = 600
_LOOKS_FOR_EACH_LIMIT = 64
_BLOCK = 4096
_BYTES_FOR_A_STEP = 64  # A sweep passes so many files for each one written that it always keeps up.
_SLICE_SECONDS = 0.002

_sweeps: dict[Path, Sweep] = {}  # Those that are under way, by home.
_turn = ForkSafeLock()
in_forked_child(_sweeps.clear)  # The child shares its parent's place in each open folder.


class Home:
    def __init__(self, path: Path, limit: int | None = None) -> None:
        self.path = path
        # As a method it would close a cycle, and each call would leave its `Home` to the garbage collector.
        self.wrote = functools.partial(_wrote, path, limit)
        self.binaries = BinaryCache(path, self.wrote)
        self.misses = path / "misses"

    def selector_path(self, kernel: str) -> Path:
        readable = re.sub(r"[^A-Za-z0-9_-]+", "_", kernel)[:60]
        return self.path / "selectors" / f"{readable}-{digest(kernel)[:8]}.safetensors"

    def miss_path(self, kernel: str, device: str, problem: Problem) -> Path:
        return self.misses / f"{digest(canonical([kernel, device, problem]))}.json"

    def trim(self, most_bytes: int, refusals: list[OSError] | None = None) -> int:
        """Drop leftovers, the least recently used binaries, misses, measurements and last decisions.

        Returns the bytes left on disk. Peaks and selectors are few and slow to remake, so they stay.
        Why a file could not be deleted is added to `refusals`.
        """
        from tunewell.store.eviction import finished

        return finished(_sweep(self.path, most_bytes, [] if refusals is None else refusals))


def _wrote(home: Path, limit: int | None, size: int) -> None:
    """Now and then, trim. Chance picks the writer that looks, so no count is shared between processes.

    A large home takes seconds to look through, so each write takes the work only a little further.
    """
    if limit is None or not _turn.acquire(timeout=0):
        return
    try:
        size = max(size, _BLOCK)
        chance = size * _LOOKS_FOR_EACH_LIMIT / max(limit, 1)
        if home not in _sweeps and int.from_bytes(os.urandom(4)) < chance * 2**32:
            _sweeps[home] = _sweep(home, limit, [])
        if home in _sweeps:
            _advance(home, size // _BYTES_FOR_A_STEP)
    finally:
        _turn.release()


def _sweep(home: Path, most_bytes: int, refusals: list[OSError]) -> Sweep:
    import heapq

    from tunewell.store.eviction import trim_folder

    fixed = total = stuck = 0
    evictable: list[tuple[int, int, str, int]] = []
    for rank, name in enumerate(("binaries", "misses", "pending", "peaks", "selectors")):
        for path, status in _walk(home / name):
            is_file = not os.path.isdir(path)
            is_passing = is_file and (name == "pending" or path.endswith(PARTIAL_SUFFIX))
            if is_passing and time.time() - status.st_mtime > _LEFT_OVER_SECONDS:
                discard(path)
            elif is_file and not is_passing and name in ("binaries", "misses"):
                heapq.heappush(evictable, (rank, status.st_mtime_ns, path, _on_disk(status)))
                total += _on_disk(status)
            else:
                fixed += _on_disk(status)
            yield
    total += fixed + (yield from trim_folder(home, math.inf, []))
    while evictable:  # To the last, since even freeing them all at once would hold up a call.
        *_, path, size = heapq.heappop(evictable)
        if total > most_bytes:
            try:
                delete(path)
            except OSError as error:
                refusals.append(error)
                stuck += size
            total -= size
        yield
    # Results are never given up to make room for a binary that could not be deleted.
    if total > most_bytes:
        total = fixed + (yield from trim_folder(home, max(most_bytes - fixed, 0), refusals))
    return total + stuck


def _advance(home: Path, least_steps: float) -> None:
    """Take the sweep of `home` on by so many files, or more if those take no time."""
    sweep, deadline = _sweeps.pop(home), time.monotonic() + _SLICE_SECONDS
    with contextlib.suppress(OSError, Error):
        for steps, _ in enumerate(sweep):
            if steps >= least_steps and time.monotonic() > deadline:
                _sweeps[home] = sweep
                return


@atexit.register
def _finish_sweeps() -> None:
    """Processes that each write little would otherwise never get to the deleting."""
    with _turn:
        for home in list(_sweeps):
            _advance(home, math.inf)


def _walk(folder: str | Path) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError):
        yield str(folder), os.lstat(folder)
        with os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        yield from _walk(entry.path)
                    else:
                        yield entry.path, entry.stat(follow_symlinks=False)


def _on_disk(status: os.stat_result) -> int:
    return max(status.st_size, 512 * status.st_blocks)
