"""Tunes a row of 18 sizes through the Triton decorator, with default options and an H100's recorded times.

Usage: python benchmarks/sizes.py [SEEDS]
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

os.environ.update(TRITON_INTERPRET="1", TUNEWELL_PROGRESS="0")

import numpy as np
import recordings
import torch
import triton
import triton.language as tl
from harness import report

import tunewell as tw
from tunewell.triton import autotune


def fused_moe(
    out,
    M,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    tl.store(out, 1.0)


def row(recording, sizes, **options):
    """Means over `sizes`: the trials, the configs never tried before, and best time / winner's."""
    running, tried, scores = {}, set(), []

    def config(values):
        own = dict(recording.configs[values])
        launch = {name: own.pop(name) for name in ("num_warps", "num_stages")}
        return triton.Config(own, **launch, pre_hook=lambda _: running.update(values=values))

    def do_bench(run, quantiles):
        run()
        tried.add(running["values"])
        return [times[running["values"]]] * 3

    configs = list(map(config, recording.configs))
    with tempfile.TemporaryDirectory() as home, tw.options(home=home, **options):
        kernel = autotune(configs, ["M"], do_bench=do_bench)(triton.jit(fused_moe))
        before = tw.stats()["trials"]
        for size in sizes:
            times = recording.tasks[size]
            kernel[(1,)](torch.zeros(1), int(size))
            scores.append(min(times.values()) / times[running["values"]])
    return (tw.stats()["trials"] - before) / len(sizes), len(tried) / len(sizes), np.mean(scores)


def table_of_winners(recording, sizes, folder):
    """As vLLM ships them."""
    winners = {size: min(recording.tasks[size], key=recording.tasks[size].get) for size in sizes}
    path = Path(folder) / "E=72,N=768,device_name=NVIDIA_H100_80GB_HBM3.json"
    path.write_text(json.dumps({size: recording.configs[values] for size, values in winners.items()}))
    return path


def main(seeds):
    recording = recordings.load(*recordings.MOE)
    rising = sorted(recording.tasks, key=int)

    def measure(name, order, has_target=True, **options):
        rows = np.array([row(recording, order(seed), seed=seed, **options) for seed in range(seeds)])
        (trials, new, score), (first_trials, _, first_score) = rows.mean(0), rows[0]
        most, least = (13, 0.99) if has_target else (None, None)
        detail = f"{new:.1f} of them new; seed 0: {first_trials:.1f}"
        report(f"{name}: trials a size", trials, at_most=most, detail=detail)
        detail = f"seed 0: {first_score:.4f}; the worst seed: {rows[:, 2].min():.4f}"
        report(f"{name}: best time / winner's", score, at_least=least, detail=detail)

    measure("as recorded", lambda _: list(recording.tasks))
    measure("rising", lambda _: rising)
    measure("falling", lambda _: rising[::-1])
    measure("shuffled", lambda seed: random.Random(seed).sample(rising, len(rising)))
    measure("every other size", lambda _: rising[1::2], False)
    with tempfile.TemporaryDirectory() as folder:
        table = table_of_winners(recording, rising[::2], folder)
        measure("  with a table of the others' winners", lambda _: rising[1::2], False, databases=[table])


if __name__ == "__main__":
    if recordings.ARE_PRESENT:
        main(int(sys.argv[1]) if sys.argv[1:] else 10)
    else:
        print(recordings.SKIPPED)
