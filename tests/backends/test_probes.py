import ctypes
import json
import math
import os
import subprocess

import numpy as np
import pytest

from tunewell.backends.c import probes
from tunewell.core.errors import Error

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@pytest.fixture(scope="module", params=["gcc", pytest.param("clang", marks=pytest.mark.needs("clang"))])
def library(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("probes") / "probes.so"
    flags = ["-O3", "-march=native", "-shared", "-fPIC", *probes.FLAGS, "-Wall", "-Wextra", "-Werror"]
    subprocess.run([request.param, *flags, probes.SOURCE, "-o", path], check=True)
    return ctypes.CDLL(str(path))


def machine(folder, monkeypatch, cpus, caches):
    """Writes a /sys tree. Each cache is (type, level, size, how many CPUs share one)."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)
    for cpu in cpus:
        for index, (kind, level, size, sharers) in enumerate(caches):
            cache = folder / f"cpu{cpu}/cache/index{index}"
            cache.mkdir(parents=True)
            first = cpu - cpu % sharers
            shared = f"{first}-{first + sharers - 1}"
            for name, text in {"type": kind, "level": level, "size": size, "shared_cpu_list": shared}.items():
                (cache / name).write_text(f"{text}\n")
    return folder


@pytest.mark.parametrize("units", [1, 3])
def test_peaks_are_plain_data_for_every_dtype_and_level(library, units, monkeypatch):
    monkeypatch.setattr(probes, "_SECONDS", 0)  # Until each peak has been measured once.
    peaks = probes.run_probes(library, units)
    assert json.loads(json.dumps(peaks)) == peaks
    assert list(peaks["gflops"]) == ["float32", "float64"]
    *caches, memory = peaks["bandwidth"]
    assert {cache["level"]: cache["bytes"] for cache in caches} == probes.cache_capacities(units)
    assert caches[0]["level"] == "L1"
    assert (memory["level"], memory["bytes"]) == ("memory", None)
    for rate in [*peaks["gflops"].values(), *(level["gb_per_s"] for level in peaks["bandwidth"])]:
        assert math.isfinite(rate)
        assert 0 < rate < 10_000 * units  # No core comes near this, unless a loop was optimised away.


@pytest.mark.parametrize("size", [4 * KIB, 21_845, MIB - 1, 3 * MIB + 77])
def test_patterns_stay_within_their_buffer(library, size):
    library.probe_clock.restype = ctypes.c_double
    memory = np.full(size + 3 * 4096, 7, np.uint8)
    start = 4096 + -memory.ctypes.data % 4096
    for pattern in range(library.probe_patterns()):
        work = np.zeros(3)
        while not work.any():
            span = probes._Span(library.probe_clock(), 0.001, 2, work.ctypes.data)
            cursor = ctypes.pointer(ctypes.c_long())
            library.probe_bandwidth(
                ctypes.byref(span), pattern, memory[start:].ctypes, ctypes.c_long(size), cursor
            )
        assert work[2] == 0
    assert (memory[start : start + size] != 7).any()
    assert (memory[:start] == 7).all()
    assert (memory[start + size :] == 7).all()


def test_no_threads_is_refused(library):
    with pytest.raises(Error, match="at least one"):
        probes.run_probes(library, 0)


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        (1, {"L1": 48 * KIB, "L2": MIB, "L3": 32 * MIB}),
        (3, {"L1": 144 * KIB, "L2": 3 * MIB, "L3": 64 * MIB}),
        (16, {"L1": 384 * KIB, "L2": 8 * MIB, "L3": 64 * MIB}),
    ],
)
def test_a_shared_cache_counts_once(tmp_path, monkeypatch, units, expected):
    caches = [
        ("Data", 1, "48K", 2),
        ("Instruction", 1, "64K", 2),
        ("Unified", 2, "1024K", 2),
        ("Unified", 3, "32768K", 8),
    ]
    assert probes.cache_capacities(units, machine(tmp_path, monkeypatch, range(16), caches)) == expected


def test_a_level_smaller_than_the_one_within_is_left_out(tmp_path, monkeypatch):
    caches = [("Data", 1, "48K", 1), ("Unified", 2, "2048K", 1), ("Unified", 3, "7680K", 4)]
    assert list(probes.cache_capacities(4, machine(tmp_path, monkeypatch, range(4), caches))) == ["L1", "L2"]


@pytest.mark.parametrize(
    "caches", [[], [("Data", 1, "", 1)], [("Data", 1, "0K", 1)], [("Data", "?", "8K", 1)]]
)
def test_unknown_caches_get_common_sizes(tmp_path, monkeypatch, caches):
    found = probes.cache_capacities(2, machine(tmp_path, monkeypatch, range(2), caches))
    assert found == {"L1": 64 * KIB, "L2": MIB, "L3": 16 * MIB}


def test_each_working_set_overflows_the_level_within_and_fits_its_own():
    sizes = probes.working_sets({"L1": 64 * KIB, "L2": 2 * MIB, "L3": 3 * MIB})
    assert 0 < sizes["L1"] < 64 * KIB < sizes["L2"] < 2 * MIB < sizes["L3"] < 3 * MIB < sizes["memory"]


def test_memory_is_bounded_when_a_huge_cache_is_reported():
    sizes = probes.working_sets({"L1": 96 * KIB, "L2": 4 * MIB, "L3": 64 * GIB})
    assert sizes["L3"] <= 8 * MIB
    assert sizes["memory"] <= GIB
