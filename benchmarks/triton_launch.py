"""What a warm launch adds, ours beside `triton.autotune`'s, over a kernel whose own `run` does nothing."""

import os
import tempfile
import time

import torch
import triton
import triton.language as tl
from harness import interleaved, report

from tunewell.triton import autotune

LAUNCHES = 2000


def vector(x, y, out, n, BLOCK: tl.constexpr):
    pass


def matrix(a, b, c, M, N, K, am, ak, bk, bn, cm, cn, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    pass


def compare(function, key, args, kwargs, grid=(1,), label="", wrap=lambda kernel: kernel):
    jitted = triton.jit(function)
    jitted.run = lambda *args, **kwargs: None
    configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
    timer = {"do_bench": lambda run, quantiles: [1.0] * 3}

    def launches(kernel, **extra):
        def repeat():
            for _ in range(LAUNCHES):
                kernel[grid](*args, **keywords)

        keywords = kwargs | extra
        repeat()
        return repeat

    times = interleaved(
        51,
        time.thread_time,
        bare=launches(wrap(jitted), **configs[0].all_kwargs()),
        stock=launches(wrap(triton.autotune(configs, key, **timer)(jitted))),
        ours=launches(wrap(autotune(configs, key, **timer)(jitted))),
    )
    ours, stock = ((times[name] - times["bare"]) / LAUNCHES * 1e6 for name in ("ours", "stock"))
    what = f"warm launch, {len(args) + len(kwargs)} arguments{label}: added / stock's"
    report(what, ours / stock, at_most=0.3, detail=f"{ours:.2f} us, {stock:.2f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TUNEWELL_HOME=home, TUNEWELL_PROGRESS="0")
        x = torch.randn(8, 8)
        compare(vector, ["n"], (x, x, x, 64), {})
        compare(vector, ["n"], (x, x, x, 64), {}, lambda meta: (1,), ", a grid function")
        compare(vector, ["n"], (x, x, x, 64), {}, label=", under heuristics", wrap=triton.heuristics({}))
        compare(matrix, ["M", "N", "K"], (x, x, x, 8, 8, 8, *x.stride() * 3), {"ACTIVATION": ""})
