"""The matmul kernel, declared as any user's would be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import tunewell as tw
from tunewell.ops.gemm.space import SPACE

KEY = ("m", "n", "k", "transposed_a", "transposed_b", "threads")


def inputs(problem: Mapping[str, Any]) -> tuple[Any, ...]:
    """Small whole numbers. Their sums are exact in any order, so no check fails by rounding."""
    m, n, k, transposed_a, transposed_b, threads = (problem[name] for name in KEY)
    random = np.random.default_rng(0)
    a = random.integers(-8, 9, (k, m) if transposed_a else (m, k), np.int8).astype(np.float32)
    b = random.integers(-8, 9, (n, k) if transposed_b else (k, n), np.int8).astype(np.float32)
    return m, n, k, bool(transposed_a), bool(transposed_b), threads, a, b, np.zeros((m, n), np.float32)


def _reference(
    m: int, n: int, k: int, transposed_a: bool, transposed_b: bool, threads: int, a: Any, b: Any, c: Any
) -> dict[str, Any]:
    return {"c": (a.T if transposed_a else a) @ (b.T if transposed_b else b), "return": 0}


def _constants(problem: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "M": f"{problem['m']}L",
        "N": f"{problem['n']}L",
        "K": f"{problem['k']}L",
        "TRANSPOSED_A": problem["transposed_a"],
        "TRANSPOSED_B": problem["transposed_b"],
    }


def _work(problem: Mapping[str, Any]) -> tuple[int, int]:
    m, n, k = problem["m"], problem["n"], problem["k"]
    return 2 * m * n * k, 4 * (m * k + k * n + m * n)


def _rows_bucket(m: int) -> int:
    """Past a few tiles, the number of rows hardly matters; and it is the size that varies, as a batch."""
    return m if m <= 64 else tw.pow2(m)


# `a` and `b` are passed as they lie in memory, so a transposed one has its sides exchanged.
matmul = tw.Kernel(
    "matmul",
    tw.C(
        "matmul.c",
        # The tiles are unrolled by hand. On Arm, GCC's first scheduling pass makes them spill.
        flags=["-O2", "-fopenmp", "-fno-schedule-insns"],
        constants=_constants,
        sizes={"a": "m * k", "b": "k * n", "c": "m * n"},
    ),
    space=SPACE,
    key=KEY,
    bucket={"m": _rows_bucket},
    reference=_reference,
    inputs=inputs,
    tune_on_inputs=True,
    work=_work,
    budget="all",
    seconds=15,
)
