"""Wall time to tune a matmul of 36 configs at eight sizes, beside `triton.autotune`, each from empty caches.

The compiler is Triton's real one, for sm_90. The driver is the tests' stub, so no kernel runs and no result
is compared. A launch takes the time that a simple model gives it, and whoever waits for the GPU sleeps.
"""

import functools
import logging
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
from gpu_harness import cold_home
from gpu_workloads import configs_of, matmul
from harness import report

import tunewell as tw
from tunewell.triton import autotune

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from stub_driver import TARGETS, Driver
from stub_gpu import H100

CONFIGS = configs_of(BM=(64, 128, 256), BN=(64, 128, 256), BK=(64, 128), num_warps=(8,), num_stages=(3, 4))
SIZES = range(512, 4097, 512)
SHARED_MEMORY = 227 << 10


def milliseconds(named):
    """Tiles run in waves over the GPU's units, and a larger one loads less for each product."""
    n, rows, columns = named["n"], named["BM"], named["BN"]
    waves = math.ceil(n * n / (rows * columns) / H100.multi_processor_count)
    return 0.005 + waves * n * (rows * columns + 64 * (rows + columns)) * (1 + 8 / named["BK"]) * 3e-10


class TakingTime(Driver):
    def __init__(self):
        super().__init__(TARGETS["sm_90"], H100)
        self.is_run, self.shared_memory, self.cost = False, SHARED_MEMORY, milliseconds
        self.slept, synchronize = 0.0, self.gpu.synchronize

        def wait(index=None):
            before = self.gpu.now
            synchronize()
            self.launches.clear()
            time.sleep(seconds := (self.gpu.now - before) / 1e3)
            self.slept += seconds

        self.gpu.synchronize = wait

    def clear_cache(self, cache):
        self.gpu.enqueue(0.1)  # Triton's timer clears 256 MB before each run.


def compare(driver, caches):
    decorators = {"ours": functools.partial(autotune, check=False), "stock": triton.autotune}
    kernels = {who: decorate(CONFIGS, ["n"])(triton.jit(matmul)) for who, decorate in decorators.items()}
    seconds, slowdowns, tile = {who: [] for who in kernels}, [], torch.zeros(16, 16, dtype=torch.float16)
    slept = dict.fromkeys(kernels, 0.0)
    for turn, n in enumerate(SIZES):
        for who in sorted(kernels, reverse=turn % 2 == 1):
            os.environ["TRITON_CACHE_DIR"] = os.path.join(caches, who)
            start, driver.slept = time.perf_counter(), 0.0
            kernels[who][(1,)](tile, tile, tile.clone(), n)
            seconds[who].append(time.perf_counter() - start)
            slept[who] += driver.slept
        ours, stock = (milliseconds(each.best_config.kwargs | {"n": n}) for each in kernels.values())
        slowdowns.append(ours / stock)
    for what, count, most in ("eight sizes", len(SIZES), 0.333), ("the first size alone", 1, None):
        ours, stock = (sum(each[:count]) for each in seconds.values())
        report(
            f"{what}: seconds / Triton's", ours / stock, at_most=most, detail=f"{ours:.1f} s, {stock:.1f} s"
        )
    ours, stock = (sum(seconds[who]) - slept[who] for who in kernels)
    report("eight sizes, less the waits for the GPU", ours / stock, detail=f"{ours:.1f} s, {stock:.1f} s")
    too_large = sum(times[0] == math.inf for times in kernels["stock"].configs_timings.values())
    detail = (
        f"{tw.stats()['trials']} trials, {tw.stats()['compiles']} compiles; {too_large} configs do not fit"
    )
    report("winners' time / Triton's winners'", statistics.geometric_mean(slowdowns), detail=detail)


def in_the_background(driver, caches):
    """With a kernel of 1 ms, whose caller waits for each launch."""
    os.environ["TRITON_CACHE_DIR"] = os.path.join(caches, "background")
    logging.getLogger("tunewell").disabled = True  # It would report the miss.
    driver.cost = lambda named: milliseconds(named | {"n": 4096})
    kernel = autotune(CONFIGS, ["n"], check=False, mode="background")(triton.jit(matmul))
    tile, seconds, searches = torch.zeros(16, 16, dtype=torch.float16), [], tw.stats()["searches"]
    while tw.stats()["searches"] == searches:
        start = time.perf_counter()
        kernel[(1,)](tile, tile, tile.clone(), 4096)
        driver.gpu.synchronize()
        seconds.append(time.perf_counter() - start)
    detail = f"median {1e3 * statistics.median(seconds):.1f} ms, over {sum(seconds):.0f} s"
    report(
        "background: the slowest call after the first, ms", 1e3 * max(seconds[1:]), at_most=50, detail=detail
    )


if __name__ == "__main__":
    torch.set_num_threads(1)  # The stub's GPU memory is the CPU's, where clearing it would wake OpenMP.
    triton.runtime.driver.set_active(driver := TakingTime())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        # Neither tuner pays for what Triton does once in a process.
        triton.jit(matmul).warmup(*[torch.float16] * 3, 16, 16, 16, 16, grid=(1,))
        for measure in compare, in_the_background:
            with cold_home():
                measure(driver, folder)
