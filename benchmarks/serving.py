"""Serving from large databases."""

import itertools
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import interleaved, report
from kernels import saxpy

import tunewell as tw
from tunewell.catalog.open import open_database
from tunewell.catalog.output import OutputDatabase

FIRST_RESULT = """
import numpy as np
from kernels import saxpy
x = np.ones(64, np.float32)
saxpy(mode="strict")(64, 2.0, x, x.copy())
"""


def grown(home, problems, each):
    """The real search in `home`, as if it had been made for many sizes, with `each` measurements."""
    database = open_database(home)
    [decision], measured = database.decisions(), list(database.measurements())
    for n in range(64, 64 + problems):
        problem = {"n": n}
        for number, one in enumerate(itertools.islice(itertools.cycle(measured), each)):
            yield one._replace(problem=problem, run=f"{n}-{number // len(measured)}")
        yield decision._replace(problem=problem)


def first_result(folder, suffix):
    def process(problems):
        OutputDatabase(path := folder / f"{problems}{suffix}").write(grown(folder / "home", problems, 200))
        settings = os.environ | {"TUNEWELL_DATABASES": str(path), "TUNEWELL_STORE": str(folder / "empty")}
        command = [sys.executable, "-c", FIRST_RESULT]
        return lambda: subprocess.run(command, check=True, cwd=Path(__file__).parent, env=settings)

    times = interleaved(11, thousand=process(5), million=process(5000))
    what = f"first result, a million / a thousand measurements ({suffix or 'folder'})"
    report(what, times["million"] / times["thousand"], at_most=2, detail=f"{times['million'] * 1e3:.0f} ms")


def nearest(folder):
    OutputDatabase(path := folder / "decisions.db").write(grown(folder / "home", 100_000, 0))
    kernel, (x, y), seconds = saxpy(), np.ones((2, 900_000), np.float32), []
    with tw.options(mode="serve", databases=[path]):
        for n in random.Random(0).sample(range(200_000, 900_000), 101):
            start = time.perf_counter()
            assert kernel.resolve(n, 2.0, x[:n], y[:n]).origin == "nearest"
            seconds.append(time.perf_counter() - start)
    later = statistics.median(seconds[1:]) * 1e3
    report("`nearest` among 100,000 decisions, the first answer: s", seconds[0], at_most=0.5)
    report("`nearest` among 100,000 decisions, later ones: ms", later, at_most=1)


def new_sizes():
    """Each is a miss, and so a file in home, which is looked through about six times on the way."""
    kernel, (x, y), seconds = saxpy(), np.ones((2, 60_000), np.float32), np.empty(50_000)
    with tw.options(mode="serve"):
        kernel(99, 2.0, x[:99], y[:99])
        for n in range(100, 100 + len(seconds)):
            start = time.perf_counter()
            kernel(n, 2.0, x[:n], y[:n])
            seconds[n - 100] = time.perf_counter() - start
    detail = f"median {np.median(seconds) * 1e3:.2f} ms"
    report("the slowest call among 50,000 new sizes: ms", seconds.max() * 1e3, at_most=20, detail=detail)


if __name__ == "__main__":
    logging.getLogger("tunewell").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TUNEWELL_HOME=f"{scratch}/home", TUNEWELL_PROGRESS="0")
        saxpy()(64, 2.0, *np.ones((2, 64), np.float32))
        for suffix in ".db", "":
            first_result(Path(scratch), suffix)
        nearest(Path(scratch))
        new_sizes()
