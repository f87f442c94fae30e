"""`ops.matmul`, the demo and the peaks, against NumPy's OpenBLAS with its best kernel for this CPU.

python benchmarks/matmul.py [small] [skinny] [large] [demo]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from harness import report

# These two would hold OpenBLAS to an older CPU's kernel. It reads them as NumPy is imported.
for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)

import numpy as np  # noqa: E402
import threadpoolctl  # noqa: E402

import tunewell as tw  # noqa: E402
from tunewell import ops  # noqa: E402

# m, n, k, and which operands are transposed views. A linear layer's weight is one.
SHAPES = {
    "small": [
        *((side, side, side, "") for side in (4, 8, 16, 64, 128, 256)),
        (32, 32, 32, "b"),
        (23, 100, 57, "a"),
        (48, 10, 784, ""),
        (1, 256, 256, ""),
    ],
    "skinny": [
        (1, 4096, 1024, ""),
        (1, 3072, 768, "b"),
        (2048, 1, 2048, ""),
        (2, 1000, 2048, "b"),
        (4, 1024, 1024, ""),
        (8, 512, 512, ""),
        (16, 768, 3072, "b"),
        (64, 1024, 1024, ""),
        (4096, 48, 48, ""),
        (1024, 1024, 16, ""),
    ],
    "large": [
        (512, 512, 512, ""),
        (1024, 1024, 1024, "a"),
        (1500, 1500, 1500, "b"),
        (2048, 2048, 2048, ""),
        (4096, 4096, 4096, ""),
    ],
}
SETTLING_SECONDS = 0.15  # Each side's idle threads spin for a while, and would slow the other down.


def seconds_per_call(function, a, b, calls, pause):
    time.sleep(pause)
    samples = []
    while len(samples) < 2 or (len(samples) < 6 and calls * sum(samples) < 0.5):
        start = time.perf_counter()
        for _ in range(calls):
            function(a, b)
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples[1:])


def compare(m, n, k, transposed):
    """Our speed over OpenBLAS's, with the call and its result's allocation, and the first call's seconds."""
    random = np.random.default_rng(0)
    a, b = (
        random.standard_normal(shape, np.float32).copy("F" if name in transposed else "C")
        for name, shape in (("a", (m, k)), ("b", (k, n)))
    )
    start = time.perf_counter()
    product = ops.matmul(a, b)
    first = time.perf_counter() - start
    np.testing.assert_allclose(product, a @ b, atol=1e-4 * k**0.5)
    calls = max(1, min(2000, 2 * 10**8 // (max(m, 8) * n * k)))
    # Neither side starts threads for a small product, so short turns can cancel the machine's drift.
    turns, pause = (31, 0) if m * n * k <= 2**18 else (7 if m * n * k < 2**30 else 3, SETTLING_SECONDS)
    sides = ops.matmul, np.matmul
    rounds = [[seconds_per_call(each, a, b, calls, pause) for each in sides] for _ in range(turns)]
    ours, theirs = sorted(rounds, key=lambda each: each[1] / each[0])[turns // 2]
    flops = 2e-9 * m * n * k
    report(
        f"  {m} x {n} x {k}" + "".join(f", {name} transposed" for name in transposed),
        theirs / ours,
        detail=f"{flops / ours:.1f}, {flops / theirs:.1f} GFLOP/s; {ours * 1e6:.1f} us; first {first:.1f} s",
    )
    return theirs / ours, first


def shapes(listed):
    ratios, firsts = zip(*(compare(*each) for each in listed), strict=True)
    core = threadpoolctl.ThreadpoolController().select(user_api="blas").info()[0].get("architecture", "")
    report("matmul / OpenBLAS, the least", min(ratios), at_least=0.95, detail=f"its {core} kernel")
    report("matmul / OpenBLAS, the geometric mean", statistics.geometric_mean(ratios), at_least=1.2)
    report("matmul: seconds of the slowest first call", max(firsts), at_most=30)


def tunewell(home, *words):
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-m", "tunewell", *words, "--json"],
        env=os.environ | {"TUNEWELL_HOME": home},
        stderr=subprocess.DEVNULL,
    )
    return time.perf_counter() - start, json.loads(output)


def demo(home):
    seconds, results = zip(*(tunewell(f"{home}/demo", "demo") for _ in range(3)), strict=True)
    speeds = [each["gflops"] for each in results]
    rates = sorted(speeds, key=lambda each: each["tuned"] / each["NumPy's BLAS"])[1]
    blas = rates["NumPy's BLAS"]
    detail = f"{rates['tuned']:.0f}, {blas:.0f} GFLOP/s; default {rates['default']:.0f}"
    report("demo: tuned matmul / OpenBLAS", rates["tuned"] / blas, at_least=0.9, detail=detail)
    report("demo: seconds, cold", seconds[0], at_most=60)
    report("demo: compiles and trials, run again", results[1]["compiles"] + results[1]["trials"], at_most=0)
    (cold, peaks), (warm, _) = (tunewell(f"{home}/peaks", "peaks") for _ in range(2))
    peak, best = peaks["gflops"]["float32"], max(each["NumPy's BLAS"] for each in speeds)
    report("peaks: seconds, cold", cold, at_most=20, detail=f"again: {warm:.2f} s")
    report("peaks: float32 / OpenBLAS", peak / best, at_least=1, detail=f"{peak:.0f} GFLOP/s")


if __name__ == "__main__":
    parts = sys.argv[1:] or [*SHAPES, "demo"]
    with tempfile.TemporaryDirectory() as home, tw.options(home=os.environ.get("TUNEWELL_HOME", home)):
        if listed := [shape for part in parts for shape in SHAPES.get(part, [])]:
            shapes(listed)
        if "demo" in parts:
            demo(home)
