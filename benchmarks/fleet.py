"""`tunewell tune --scheduler` on a real scheduler and workers, each worker pinned to a core.

    python benchmarks/fleet.py [scaling] [overhead] [configs] [--problems N]

`scaling` and `configs` compare two workers with one, on many problems and on one large space. `overhead`
replays recorded times in place of running anything, so all that is left is tunewell's and Dask's own cost.
Every figure is a whole command's, with its start-up.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import report

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "clock"))
from clusters import Cluster

KERNELS = '''
import numpy as np, tunewell as tw
SOURCE = """
void matmul(long n, const float *a, const float *b, float *c) {
    for (long i = 0; i < n * n; i++) c[i] = 0;
    for (long kk = 0; kk < n; kk += BK)
        for (long jj = 0; jj < n; jj += BJ)
            for (long i = 0; i < n; i++)
                for (long k = kk; k < n && k < kk + BK; k++) {
                    long end = jj + BJ < n ? jj + BJ : n;
                    for (long j = jj; j < end; j++) c[i * n + j] += a[i * n + k] * b[k * n + j];
                }
}"""
def inputs(problem):
    n, rng = problem["n"], np.random.default_rng(0)
    return n, rng.random((n, n), np.float32), rng.random((n, n), np.float32), np.zeros((n, n), np.float32)
def matmul(bk, bj):
    return tw.Kernel("matmul", tw.C(SOURCE), space=tw.Space({"BK": bk, "BJ": bj}), key=["n"], budget="all",
                     reference=lambda n, a, b, c: {"c": a @ b}, inputs=inputs)
small = matmul([16, 64, 256], [32, 128, 512])
large = matmul(range(16, 144, 16), range(32, 224, 32))
'''
REPLAY = """
import os, random, tunewell as tw
from tunewell.core import device_lock
from tunewell.measure import executors
device_lock.FOLDERS = (os.getcwd(),)  # Nothing real is timed, so other programs' timings are not waited for.
rng = random.Random(0)
RECORDED_NS = [[int(3e5 * rng.uniform(1, 8)) for _ in range(8)] for _ in range(997)]
class Clock:
    now = 0
executors.clock = lambda: Clock.now
def replay(n, *, V):
    Clock.now += RECORDED_NS[n % 997][V]
replayed = tw.Kernel("replayed", tw.Python(replay), space=tw.Space({"V": range(8)}), key=["n"],
                     inputs=lambda problem: (problem["n"],))
"""
_runs = itertools.count()


def cluster_of(stack, folder, count):
    (place := folder / f"cluster{next(_runs)}").mkdir()
    cluster, names = stack.enter_context(Cluster(place)), [f"worker{at}" for at in range(count)]
    cores = sorted(os.sched_getaffinity(0))
    cluster.workers = [cluster.add_worker(name, core=core) for name, core in zip(names, cores, strict=False)]
    cluster.wait_for(*names)
    return cluster


def tune(folder, cluster, kernel, sizes):
    """The command's seconds, and the processor seconds of the client, the scheduler and the workers."""
    (folder / "sizes.csv").write_text("\n".join(["n", *map(str, sizes)]))
    for home in cluster.folder.glob("worker*/binaries"):
        shutil.rmtree(home)
    words = ["tune", kernel, "--problems", "sizes.csv", "--scheduler", cluster.address, "--json"]
    environment = os.environ | {"TUNEWELL_HOME": str(folder / f"home{next(_runs)}")}
    scheduler, *workers = (psutil.Process(each.pid) for each in (cluster.scheduler, *cluster.workers))

    def clocks():
        used = [os.times()[2:4], scheduler.cpu_times()[:2]]
        used += [
            [time for each in workers for time in each.cpu_times()[part]] for part in (slice(2), slice(2, 4))
        ]
        return [time.perf_counter(), *map(sum, used)]

    before = clocks()
    out = subprocess.check_output([sys.executable, "-m", "tunewell", *words], cwd=folder, env=environment)
    spent = [after - earlier for after, earlier in zip(clocks(), before, strict=True)]
    assert [each["origin"] for each in json.loads(out)] == ["tuned"] * len(sizes)
    return spent


def speed_up(folder, what, kernel, sizes, rounds, **target):
    seconds = {1: [], 2: []}
    for count in [1, 2] * rounds:
        with contextlib.ExitStack() as stack:
            seconds[count].append(tune(folder, cluster_of(stack, folder, count), kernel, sizes)[0])
    one, two = map(statistics.median, seconds.values())
    report(f"2 workers over 1, {what}", one / two, detail=f"{one:.1f} s and {two:.1f} s", **target)


def overhead(folder, problems):
    with contextlib.ExitStack() as stack:
        spent = tune(folder, cluster_of(stack, folder, 2), "replay.py:replayed", range(1, problems + 1))
    wall, *used = (1e3 * each / problems for each in spent)
    report(f"ms for each of {problems:,} replayed problems, 8 configs each", wall, at_most=5)
    report("  without the searches, which cost the same with no cluster", wall - used[-1] / 2)
    for whose, time_ms in zip(("client", "scheduler", "Dask workers", "searches"), used, strict=True):
        report(f"  processor time of the {whose}", time_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["scaling", "configs", "overhead"])
    parser.add_argument("--problems", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        return print("This needs 2 cores.")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"Load before: {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernels.py").write_text(KERNELS)
        (folder / "replay.py").write_text(REPLAY)
        if "scaling" in given.parts:
            speed_up(folder, "60 problems", "kernels.py:small", range(400, 460), given.rounds, at_least=1.7)
        if "overhead" in given.parts:
            overhead(folder, given.problems)
        if "configs" in given.parts:
            speed_up(folder, "one problem with 48 configs", "kernels.py:large", [400], given.rounds)
    return None


if __name__ == "__main__":
    main()
