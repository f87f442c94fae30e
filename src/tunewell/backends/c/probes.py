"""Measures a CPU's peaks: arithmetic for each dtype, and bandwidth for each level of memory.

A peak is an upper limit, so each is the best of many short slots, spread over the whole run so that a
spell of noise cannot hide it.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunewell.backends.native.library import load_library
from tunewell.backends.protocol import Probes
from tunewell.core.device import host_device
from tunewell.core.device_lock import timing
from tunewell.core.errors import Error
from tunewell.toolchain.binaries import Shelf
from tunewell.toolchain.compiler import find_compiler, native_flags

SOURCE = Path(__file__).with_suffix(".c")
FLAGS: tuple[str, ...] = ("-ffp-contract=fast",)  # Clang before 14 would not fuse multiply and add.
PROBE_VERSION = 1

_KIB, _MIB, _GIB = 1 << 10, 1 << 20, 1 << 30
_DTYPES = ("float32", "float64")
_CPUS = Path("/sys/devices/system/cpu")
_SECONDS = 4.0
_SLOT_SECONDS = 0.002
_SLOTS = 6  # in one burst of one probe
_PAGE = 4 * _KIB


class _Span(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_double),
        ("slot_seconds", ctypes.c_double),
        ("slots", ctypes.c_long),
        ("work", ctypes.c_void_p),
    )


# One probe's turn: the peak that it measures, and a function of a thread's number and its span.
_Burst = tuple[str, Callable[[int, Any], object]]


def _build_and_run(shelf: Shelf) -> dict[str, Any]:
    compiler = find_compiler(None)
    flags = (*native_flags(compiler, "c", ()), *FLAGS, "-fvisibility=default")
    image = compiler.library("c", SOURCE.read_text(), flags, (), shelf.seconds)
    with timing():
        return run_probes(load_library(image), host_device().units)


CPU_PROBES = Probes(PROBE_VERSION, _build_and_run)


def run_probes(library: ctypes.CDLL, units: int) -> dict[str, Any]:
    """The peaks of `units` threads, as JSON data. `library` is `SOURCE`, built with `FLAGS`.

    Bandwidth counts bytes read plus bytes written. A level's `bytes` is its capacity over those threads.
    """
    if units < 1:
        raise Error(f"Peaks cannot be measured on {units} threads. Ask for at least one.")
    library.probe_clock.restype = ctypes.c_double
    capacities = cache_capacities(units)

    def multiply(dtype: str, thread: int, span: Any) -> None:
        library[f"probe_{dtype}"](span)

    def sweep(pattern: int, buffers: list[tuple[Any, ...]], thread: int, span: Any) -> None:
        library.probe_bandwidth(span, pattern, *buffers[thread])

    with ThreadPoolExecutor(units, "tunewell-probe") as pool:
        bursts: list[_Burst] = []
        for level, size in working_sets(capacities).items():
            # Arithmetic takes a turn before every level: matrix multiplication comes very close to it.
            bursts += [(dtype, functools.partial(multiply, dtype)) for dtype in _DTYPES]
            buffers, patterns = list(pool.map(_buffer, [size // units] * units)), library.probe_patterns()
            bursts += [(level, functools.partial(sweep, each, buffers)) for each in range(patterns)]
        peaks = _best_rates(library, pool, units, bursts)
    return {
        "gflops": {dtype: peaks[dtype] for dtype in _DTYPES},
        "bandwidth": [
            {"level": level, "bytes": capacities.get(level), "gb_per_s": peaks[level]}
            for level in [*capacities, "memory"]
        ],
    }


def cache_capacities(units: int, cpus: Path = _CPUS) -> dict[str, int]:
    """The bytes that `units` threads can hold in each level of data cache, innermost first."""
    instances = _cache_instances(cpus) or {1: [32 * _KIB] * units, 2: [512 * _KIB] * units, 3: [16 * _MIB]}
    capacities: dict[str, int] = {}
    for level, sizes in sorted(instances.items()):
        total = sum(sorted(sizes, reverse=True)[:units])
        # What fits in a level that is no larger than those within it is served by them.
        if total > max(capacities.values(), default=0):
            capacities[f"L{level}"] = total
    return capacities


def working_sets(capacities: dict[str, int]) -> dict[str, int]:
    """The bytes to sweep, over all threads, to measure each level and main memory."""
    most = min(_GIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
    sizes, inner = {}, 0
    for level, capacity in capacities.items():
        # Stay near the level within: a virtual machine gets only a part of the cache that it reports.
        sizes[level] = min(2 * inner, (inner + capacity) // 2, most // 4) if inner else capacity * 2 // 3
        inner = capacity
    return {**sizes, "memory": min(max(8 * inner, 128 * _MIB), most)}


def _cache_instances(cpus: Path) -> dict[int, list[int]]:
    """For each level, the size of every data cache that this process can reach; empty if unknown."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    found: dict[int, dict[str, int]] = {}
    for cpu in allowed:
        for cache in cpus.glob(f"cpu{cpu}/cache/index*"):
            try:
                kind, level, sharers, size = (
                    (cache / name).read_text().strip()
                    for name in ("type", "level", "shared_cpu_list", "size")
                )
                if kind != "Instruction" and (kib := int(size.removesuffix("K"))) > 0:
                    found.setdefault(int(level), {})[sharers] = kib * _KIB
            except (OSError, ValueError):
                continue
    return {level: list(sizes.values()) for level, sizes in found.items()}


def _buffer(size: int) -> tuple[Any, ...]:
    """One thread's memory, its size, and a cursor that keeps its place between turns.

    It is aligned to a page, and written, since untouched pages all map to one page of zeros.
    """
    size = max(size, _PAGE)
    try:
        memory = np.ones(size + _PAGE, np.uint8)
    except MemoryError:
        raise Error(
            f"Measuring bandwidth needs {size // _MIB + 1} MiB for each thread, which is not available. "
            "Free some memory, or raise this process's limit."
        ) from None
    return memory[-memory.ctypes.data % _PAGE :].ctypes, ctypes.c_long(size), ctypes.pointer(ctypes.c_long())


def _best_rates(
    library: ctypes.CDLL, pool: ThreadPoolExecutor, units: int, bursts: list[_Burst]
) -> dict[str, float]:
    """Runs rounds of all `bursts`, and gives each peak's best slot in billions a second."""

    def follow_timetable(thread: int, start: float) -> NDArray[np.float64]:
        work = np.zeros((len(bursts), _SLOTS))
        for turn, (_, run) in enumerate(bursts):
            span = _Span(start + turn * _SLOTS * _SLOT_SECONDS, _SLOT_SECONDS, _SLOTS, work[turn].ctypes.data)
            run(thread, ctypes.byref(span))
        return work

    best = {peak: 0.0 for peak, _ in bursts}
    end = library.probe_clock() + _SECONDS
    # A process that was suspended has missed its turns, and goes on until every peak has had one.
    while (start := library.probe_clock()) < end or not all(best.values()):
        work = np.sum(list(pool.map(follow_timetable, range(units), [start] * units)), axis=0)
        for (peak, _), slots in zip(bursts, work, strict=True):
            best[peak] = max(best[peak], float(slots.max()) / _SLOT_SECONDS / 1e9)
    return best
