"""What a warm launch adds, ours beside `triton.autotune`'s, over a kernel whose own `run` does nothing."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
from harness import interleaved, report
from triton.runtime.autotuner import Autotuner

import tunewell as tw
from tunewell.startup.children import adopting_variables
from tunewell.triton import adopt, autotune

LAUNCHES = 2000
CONFIGS = [triton.Config({"BLOCK": size}) for size in (64, 128)]
TIMER = {"do_bench": lambda run, quantiles: [1.0] * 3}


class Stock(Autotuner):
    """It keeps Triton's own methods, which adoption replaces."""

    run, __getitem__ = Autotuner.run, Autotuner.__getitem__


class Bare(triton.JITFunction):
    __getitem__ = triton.JITFunction.__getitem__


def vector(x, y, out, n, BLOCK: tl.constexpr):
    pass


def matrix(a, b, c, M, N, K, am, ak, bk, bn, cm, cn, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    pass


def ruled(x, y, out, n, BLOCK: tl.constexpr):
    pass


def idle(function, kind=triton.JITFunction):
    jitted = kind(function)
    jitted.run = lambda *args, **kwargs: None
    return jitted


def stock(function, key):
    return Stock(jitted := idle(function), jitted.arg_names, CONFIGS, key, None, None, **TIMER)


def launches(kernel, args, kwargs, grid=(1,)):
    def repeat():
        for _ in range(LAUNCHES):
            kernel[grid](*args, **kwargs)

    repeat()
    return repeat


def report_added(label, bare, stock, **rivals):
    """Each rival is its launches and its target."""
    times = interleaved(
        51, time.thread_time, bare=bare, stock=stock, **{name: each for name, (each, _) in rivals.items()}
    )
    added = {name: (seconds - times["bare"]) / LAUNCHES * 1e6 for name, seconds in times.items()}
    for name, (_, most) in rivals.items():
        detail = f"{added[name]:.2f} us, {added['stock']:.2f} us"
        report(
            f"{name} launch, {label}: added / stock's",
            added[name] / added["stock"],
            at_most=most,
            detail=detail,
        )


def compare(function, key, args, kwargs, grid=(1,), label="", wrap=lambda kernel: kernel):
    def tuned(decorator):
        return launches(wrap(decorator(CONFIGS, key, **TIMER)(idle(function))), args, kwargs, grid)

    report_added(
        f"{len(args) + len(kwargs)} arguments{label}",
        launches(wrap(idle(function)), args, kwargs | CONFIGS[0].all_kwargs(), grid),
        launches(wrap(stock(function, key)), args, kwargs, grid),
        warm=(tuned(autotune), 0.3),
        adopted=(tuned(triton.autotune), 0.35),
    )


def compare_plain(args, rules):
    """A `triton.jit` kernel to which the rules give a space, and one beside it that they do not name."""
    rules.write_text('[kernels."*.ruled"]\nkey = ["n"]\nspace = { BLOCK = [64, 128] }\n')
    tw.configure(rules=rules)
    passed = CONFIGS[0].all_kwargs()
    report_added(
        "plain triton.jit",
        launches(idle(vector, Bare), args, passed),
        launches(stock(vector, ["n"]), args, {}),
        ruled=(launches(idle(ruled), args, passed), None),
        unruled=(launches(idle(vector), args, passed), None),
    )


def compare_start():
    """What `tunewell run` costs a Python that never imports Triton."""

    def start(variables):
        return lambda: subprocess.run([sys.executable, "-c", "pass"], env=os.environ | variables, check=True)

    times = interleaved(31, time.perf_counter, bare=start({}), hooked=start(adopting_variables()))
    added = 1e3 * (times["hooked"] - times["bare"])
    report("a process without Triton, under `run`: ms added", added, at_most=10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TUNEWELL_HOME=home, TUNEWELL_PROGRESS="0")
        compare_start()
        adopt()
        x = torch.randn(8, 8)
        compare(vector, ["n"], (x, x, x, 64), {})
        compare(vector, ["n"], (x, x, x, 64), {}, lambda meta: (1,), ", a grid function")
        compare(vector, ["n"], (x, x, x, 64), {}, label=", under heuristics", wrap=triton.heuristics({}))
        compare(matrix, ["M", "N", "K"], (x, x, x, 8, 8, 8, *x.stride() * 3), {"ACTIVATION": ""})
        compare_plain((x, x, x, 64), Path(home, "rules.toml"))
