"""What evidence by kind of size costs: new sizes, and the checks that many sizes need."""

import itertools
import os
import statistics
import tempfile
import time

import numpy as np
import torch
import triton
import triton.language as tl
from harness import report
from kernels import SAXPY

import tunewell as tw
from tunewell.triton import autotune

SIZES = 10_000
# It touches one element, so that the kernel's own time does not grow with the size.
FIRST = "void first(long n, const float *x, float *y) { y[0] = x[0] + n % BLOCK * 0; }"
SHARED = {"space": tw.Space({"BLOCK": [64, 256]}), "key": ["n"], "bucket": {"n": tw.pow2}}


def first(n, x, y, *, BLOCK):
    y[0] = x[0]


def vector(x, y, n, BLOCK: tl.constexpr):
    pass


def new_sizes(label, call):
    """The mean counts the sizes that are of a new kind to the warm path, though not to the evidence."""
    for n in 1 << 16, (1 << 15) + 1:
        call(n)
    checks, seconds = tw.stats()["checks"], []
    for n in range((1 << 15) + 3, (1 << 15) + 2 * SIZES, 2):
        start = time.perf_counter()
        call(n)
        seconds.append(time.perf_counter() - start)
    assert tw.stats()["checks"] == checks
    detail = f"median {statistics.median(seconds) * 1e6:.1f}"
    report(
        f"a new size of a checked kind, {label}: us",
        statistics.mean(seconds) * 1e6,
        at_most=10,
        detail=detail,
    )


def all_new_sizes():
    x, y = np.random.default_rng(0).random((2, 1 << 16), np.float32)
    reference = {"reference": lambda n, x, y: {"y": np.r_[x[:1], y[1:]]}}
    constrained = {"space": tw.Space({"BLOCK": [64, 256]}, where="n >= BLOCK")}
    kernels = {
        "C": tw.Kernel("first", tw.C(FIRST), **SHARED, **reference),
        "C with `sizes`": tw.Kernel(
            "sized", tw.C(FIRST, entry="first", sizes={"x": "n"}), **SHARED, **reference
        ),
        "C with `where`": tw.Kernel("where", tw.C(FIRST, entry="first"), **SHARED | constrained, **reference),
        "Python": tw.Kernel("python", tw.Python(first), **SHARED, **reference),
    }
    kernels["an Op"] = tw.Op("either", [kernels["C"], kernels["Python"]])
    for label, kernel in kernels.items():
        new_sizes(label, lambda n, kernel=kernel: kernel(n, x, y))
    jitted, tensor = triton.jit(vector), torch.from_numpy(x)
    jitted.run = lambda *args, **kwargs: None
    configs = [triton.Config({"BLOCK": size}) for size in (64, 256)]
    tuned = autotune(configs, ["n"], bucket={"n": tw.pow2})(jitted)
    new_sizes("Triton", lambda n: tuned[(1,)](tensor, tensor, n))


def new_mixes():
    """Three sizes at random, as of a matrix product. The first calls check each kind, and are left out."""
    text = "void three(long m, long n, long k, float *y) { y[0] = m + n + k + 0 * BLOCK; }"
    kernel = tw.Kernel(
        "three", tw.C(text), space=SHARED["space"], reference=lambda m, n, k, y: {"y": [m + n + k]}
    )
    y, seconds = np.zeros(1, np.float32), []
    for sizes in np.random.default_rng(0).integers(1, 4096, (2 * SIZES, 3)).tolist():
        start = time.perf_counter()
        kernel(*sizes, y)
        seconds.append(time.perf_counter() - start)
    report("a new mix of three sizes, C: us", statistics.mean(seconds[SIZES:]) * 1e6, at_most=10)


def checks_for_many_sizes():
    x, y = np.random.default_rng(0).random((2, SIZES), np.float32)
    space = tw.Space({"BLOCK": [64, 256], "INNER": [""]})
    for label, keying in ("one problem", {}), ("14 buckets", {"key": ["n"], "bucket": {"n": tw.pow2}}):
        kernel = tw.Kernel(
            label,
            tw.C(SAXPY, entry="saxpy"),
            space=space,
            reference=lambda n, a, x, y: {"y": a * x + y},
            **keying,
        )
        before = tw.stats()["checks"]
        for n in itertools.chain([SIZES], range(1, SIZES)):
            kernel(n, 0.5, x[:n], y[:n])
        report(f"checks for {SIZES:,} sizes, {label}", tw.stats()["checks"] - before, at_most=60)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TUNEWELL_HOME=home, TUNEWELL_PROGRESS="0")
        all_new_sizes()
        new_mixes()
        checks_for_many_sizes()
