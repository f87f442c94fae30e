"""Our tuner beside `triton.autotune`, each from empty caches: `gpu_triton.py [WORKLOAD...]`."""

import functools
import math
import os
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from gpu_harness import cold_home, keep, pytorch_s_gpu
from gpu_workloads import WORKLOADS
from harness import report

from tunewell.triton import autotune

ROUNDS = 7
NOISE = 1.01  # Two configs that are as fast as each other are seldom timed closer than this.
MOST_ERROR = 1e-2  # of the largest value, in float16


class Outcome(NamedTuple):
    """Of one size."""

    seconds: dict  # of each tuner's first call
    slowdown: float  # our winner's time over Triton's winner's
    faults: int  # wrong results, and configs that only we could not run


class Gpu(NamedTuple):
    key: str
    place: str = "cuda"

    def wait(self):
        torch.cuda.synchronize()

    def time(self, launch):
        return triton.testing.do_bench(launch, warmup=2, rep=10, return_mode="median")

    def tuner(self, decorator, configs):
        return decorator(configs, ["n"])


def start_triton(gpu):
    """Neither tuner pays for what Triton and PyTorch do once in a process."""

    @triton.jit
    def first(x):
        tl.store(x, 1.0)

    x = torch.zeros(1, device=gpu.place)
    gpu.time(lambda: first[(1,)](x))


def outcomes(name, workload, gpu, caches):
    """The tuners take turns, size by size, so that a run which is cut short still compares like with like."""
    decorators = {"ours": functools.partial(autotune, name=name), "stock": triton.autotune}
    kernels = {
        who: gpu.tuner(decorator, workload.configs)(triton.jit(workload.function))
        for who, decorator in decorators.items()
    }
    ours, stock = kernels.values()
    for turn, size in enumerate(workload.sizes):
        grid, arguments, out, expected = workload.call(size, workload.many, gpu.place)
        want, seconds, faults = expected(), {}, 0
        for who in sorted(kernels, reverse=turn % 2 == 1):
            os.environ["TRITON_CACHE_DIR"] = os.path.join(caches, who)
            out.fill_(math.nan)
            gpu.wait()
            start = time.perf_counter()
            kernels[who][grid](*arguments)
            gpu.wait()
            seconds[who] = time.perf_counter() - start
            faults += not (out - want).abs().max() <= MOST_ERROR * want.abs().max()
        theirs = {config: times[0] for config, times in stock.configs_timings.items()}
        faults += sum(times[0] == math.inf > theirs[config] for config, times in ours.configs_timings.items())
        launches = {
            each.best_config: functools.partial(stock.fn[grid], *arguments, **each.best_config.all_kwargs())
            for each in (ours, stock)
        }
        rounds = [{config: gpu.time(launch) for config, launch in launches.items()} for _ in range(ROUNDS)]
        again = {config: statistics.median(each[config] for each in rounds) for config in launches}
        for kind, timings in ("by_triton", theirs), ("winners", again):
            keep(f"{name}_{kind}", gpu.key, {"n": size}, [(c.all_kwargs(), ms) for c, ms in timings.items()])
        for who, kernel in kernels.items():
            winner = f"{again[kernel.best_config]:.4f} ms with {kernel.best_config}"
            print(f"{name}, n={size}, {who}: tuned in {seconds[who]:.2f} s to {winner}", file=sys.stderr)
        yield Outcome(seconds, again[ours.best_config] / again[stock.best_config], faults)


def summarise(name, done, sizes):
    if len(done) < sizes:
        report(f"{name}: sizes that were finished", len(done), at_least=sizes)
    if not done:
        return
    ours, stock = (sum(each.seconds[who] for each in done) for who in ("ours", "stock"))
    slowdowns = [each.slowdown for each in done]
    report(
        f"{name}: seconds to tune / Triton's",
        ours / stock,
        at_most=0.25,
        detail=f"{ours:.1f} s, {stock:.1f} s",
    )
    report(
        f"{name}: winners' time / Triton's winners'",
        statistics.geometric_mean(slowdowns),
        at_most=NOISE,
        detail=f"from {min(slowdowns):.3f} to {max(slowdowns):.3f}",
    )
    report(f"{name}: wrong results, and configs that we lost", sum(each.faults for each in done), at_most=0)


def compare(name, workload, gpu):
    done = []
    with tempfile.TemporaryDirectory() as caches, cold_home():
        os.environ["TRITON_CACHE_DIR"] = caches
        start_triton(gpu)
        try:
            done.extend(outcomes(name, workload, gpu, caches))
        finally:
            summarise(name, done, len(workload.sizes))


if __name__ == "__main__":
    for each in sys.argv[1:] or WORKLOADS:
        compare(each, WORKLOADS[each], Gpu(pytorch_s_gpu()))
