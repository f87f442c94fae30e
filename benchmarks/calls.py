"""The warm call, and a new process's first result."""

import ctypes
import logging
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numba
import numpy as np
import torch
from harness import interleaved, report
from kernels import SAXPY, saxpy

import tunewell as tw

CALLS = 20_000
FIRST_RESULT = """
import numpy as np
from kernels import saxpy
x = np.ones(1000, np.float32)
saxpy(mode="strict")(1000, 2.0, x, x.copy())
"""


def nanoseconds(rounds, scope, **statements):
    timers = {name: timeit.Timer(statement, globals=scope) for name, statement in statements.items()}
    times = interleaved(
        rounds, **{name: lambda timer=timer: timer.timeit(CALLS) for name, timer in timers.items()}
    )
    return {name: seconds / CALLS * 1e9 for name, seconds in times.items()}


def bare_ctypes(folder):
    (source := folder / "saxpy.c").write_text(SAXPY)
    command = [
        "cc",
        "-O3",
        "-march=native",
        "-shared",
        "-fPIC",
        "-DBLOCK=256",
        "-DINNER=",
        source,
        "-o",
        folder / "saxpy.so",
    ]
    subprocess.run(command, check=True)
    function = ctypes.CDLL(folder / "saxpy.so").saxpy
    function.argtypes, function.restype = (
        [ctypes.c_long, ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p],
        None,
    )
    return function


@numba.njit
def jitted(n, a, x, y):
    for i in range(n):
        y[i] += a * x[i]


def empty(a, b, c, d, e, f, g, h, i, j, *, MODE):
    pass


def warm_calls(folder):
    x, y = np.ones(1, np.float32), np.zeros(1, np.float32)
    tuned = saxpy()
    layers = []
    tuned(1, 2.0, x, y)
    for number in range(8):
        subprocess.run(
            [sys.executable, "-m", "tunewell", "convert", folder / "home", folder / f"{number}.json"],
            check=True,
            capture_output=True,
        )
        layers.append(folder / f"{number}.json")
    scope = {
        "x": x,
        "y": y,
        "tx": torch.ones(1),
        "ty": torch.zeros(1),
        "x2": np.ones(2, np.float32),
        "y2": np.zeros(2, np.float32),
        "bare": bare_ctypes(folder),
        "jitted": jitted,
        "tuned": tuned,
        "served": saxpy(mode="serve", databases=layers),
        "empty": empty,
        "python": tw.Kernel("empty", tw.Python(empty), space=tw.Space({"MODE": [0, 1]}), key=["a"]),
        "op": tw.Op(
            "either",
            [
                saxpy(),
                tw.Kernel(
                    "other",
                    tw.C(SAXPY, entry="saxpy"),
                    space=tw.Space({"BLOCK": [64], "INNER": [""]}),
                    key=["n"],
                ),
            ],
        ),
    }
    statements = {
        "ctypes": "bare(1, 2.0, x.ctypes.data, y.ctypes.data)",
        "numba": "jitted(1, 2.0, x, y)",
        "numpy": "tuned(1, 2.0, x, y)",
        "torch": "tuned(1, 2.0, tx, ty)",
        "served": "served(2, 2.0, x2, y2)",
        "op": "op(1, 2.0, x, y)",
        "direct": "empty(1, 2, 3, 4, 5.0, 6.0, x, y, x, y, MODE=0)",
        "python": "python(1, 2, 3, 4, 5.0, 6.0, x, y, x, y)",
    }
    for statement in statements.values():
        exec(statement, scope)
    ns = nanoseconds(31, scope, **statements)
    report(
        "warm call, NumPy / bare ctypes",
        ns["numpy"] / ns["ctypes"],
        at_most=0.2,
        detail=f"{ns['numpy']:.0f} ns, {ns['ctypes']:.0f} ns",
    )
    report(
        "warm call, PyTorch / bare ctypes",
        ns["torch"] / ns["ctypes"],
        at_most=0.33,
        detail=f"{ns['torch']:.0f} ns",
    )
    report("warm call, NumPy / Numba", ns["numpy"] / ns["numba"], detail=f"Numba {ns['numba']:.0f} ns")
    report("warm call, served from 8 layers / stored", ns["served"] / ns["numpy"], at_most=1.1)
    report("warm call of an Op / bare ctypes", ns["op"] / ns["ctypes"], detail=f"{ns['op']:.0f} ns")
    report(
        "warm call, Python kernel of 10 arguments: us added", (ns["python"] - ns["direct"]) / 1e3, at_most=3
    )


def first_result():
    x = np.ones(1000, np.float32)
    saxpy()(1000, 2.0, x, x.copy())

    def process(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parent)

    times = interleaved(31, numpy=process("import numpy"), ours=process(FIRST_RESULT))
    detail = f"{times['ours'] * 1e3:.0f} ms, {times['numpy'] * 1e3:.0f} ms"
    report(
        "new process to first result / import numpy",
        times["ours"] / times["numpy"],
        at_most=1.3,
        detail=detail,
    )


if __name__ == "__main__":
    logging.getLogger("tunewell").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TUNEWELL_HOME=f"{scratch}/home", TUNEWELL_PROGRESS="0")
        warm_calls(Path(scratch))
        first_result()
