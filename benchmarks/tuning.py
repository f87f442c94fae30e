"""How fast tuning is beside Kernel Tuner, and how good its winner is."""

import contextlib
import logging
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from harness import report
from kernels import BLOCKED_ARGUMENTS, BLOCKED_BODY, BLOCKED_SPACE, blocked, matrices

import tunewell as tw

# Kernel Tuner's C kernels time themselves, and return milliseconds.
SELF_TIMED = f"""
#include <time.h>
extern "C" float blocked{BLOCKED_ARGUMENTS} {{
    struct timespec t0, t1;
    clock_gettime(CLOCK_MONOTONIC, &t0);
    {BLOCKED_BODY}
    clock_gettime(CLOCK_MONOTONIC, &t1);
    return (t1.tv_sec - t0.tv_sec) * 1e3f + (t1.tv_nsec - t0.tv_nsec) / 1e6f;
}}
"""
SIZES = 160, 192
BACKGROUND_SIZE = 240  # A call takes about a millisecond.
# In a process of its own, so that starting the worker and asking the compiler are counted.
OURS = """
import sys, time
from kernels import blocked, matrices
for n in map(int, sys.argv[2:]):
    arguments, start = matrices(n), time.perf_counter()
    blocked(sys.argv[1]).resolve(*arguments)
    print(time.perf_counter() - start)
import tunewell
print(tunewell.stats()["compiles"])
"""


def theirs(prelude, n):
    """Seconds, and the winner."""
    import kernel_tuner

    _, a, b, c = matrices(n)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        start = time.perf_counter()
        results, _ = kernel_tuner.tune_kernel(
            "blocked",
            prelude + SELF_TIMED,
            n,
            [np.int32(n), a, b, c],
            BLOCKED_SPACE,
            lang="C",
            compiler_options=["-O3", "-march=native"],
            answer=[None, None, None, a @ b],
            atol=1e-2,
            block_size_names=["BI"],
            quiet=True,
        )
        seconds = time.perf_counter() - start
    best = min(results, key=lambda result: result["time"])
    return seconds, {name: best[name] for name in BLOCKED_SPACE}


def ours(prelude):
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-c", OURS, prelude, *map(str, SIZES)]
        environment = os.environ | {"TUNEWELL_HOME": home}
        lines = subprocess.run(
            command,
            env=environment,
            cwd=os.path.dirname(__file__),
            check=True,
            capture_output=True,
            text=True,
        ).stdout
    cold, second, compiles = map(float, lines.split())
    assert compiles == 64, "the second shape compiled something"
    return cold, second


def rates(label, prelude, rounds):
    runs = [(*ours(prelude), *theirs(prelude, SIZES[1])) for _ in range(rounds)]
    cold, second, peer = (statistics.median(run[at] for run in runs) / 64 * 1e3 for at in range(3))
    report(
        f"cold tuning{label}: configs a second / Kernel Tuner",
        peer / cold,
        at_least=3,
        detail=f"{cold:.1f} ms a config, {peer:.1f} ms",
    )
    report(
        f"second shape{label}: configs a second / Kernel Tuner",
        peer / second,
        at_least=10,
        detail=f"{second:.1f} ms a config",
    )
    return [run[3] for run in runs]


def relative_times(kernel, arguments, configs, rounds):
    """Each config's median time, as a share of the middle one in each shuffled round."""
    shares, shuffler = [[] for _ in configs], random.Random(0)
    for _ in range(rounds):
        times = {}
        for at in shuffler.sample(range(len(configs)), len(configs)):
            kernel.run(configs[at], *arguments)
            start = time.perf_counter()
            kernel.run(configs[at], *arguments)
            times[at] = time.perf_counter() - start
        middle = statistics.median(times.values())
        for at, seconds in times.items():
            shares[at].append(seconds / middle)
    return [statistics.median(each) for each in shares]


def winners(their_winners):
    kernel, arguments = blocked(), matrices(SIZES[1])
    decisions = [kernel.tune(*arguments) for _ in range(10)]
    found = [each.config for each in decisions] + their_winners
    every = [each.config for each in decisions[0].measurements]
    rough = relative_times(kernel, arguments, every, 20)
    configs = [
        each for each, time in zip(every, rough, strict=True) if time < 1.3 * min(rough) or each in found
    ]
    careful = relative_times(kernel, arguments, configs, 500)

    def loss(found):
        return statistics.median(
            100 * (careful[configs.index(config)] / min(careful) - 1) for config in found
        )

    report(
        "winner: % behind the best of a long re-timing",
        loss([each.config for each in decisions]),
        at_most=2,
        detail=f"Kernel Tuner {loss(their_winners):.1f}%",
    )


def in_the_background():
    """A program that does a millisecond of its own work between calls. Each round has an empty home."""
    arguments, slowest, calls, found = matrices(BACKGROUND_SIZE), [], [], {"background": [], "tune": []}
    for _ in range(3):
        for mode, configs in found.items():
            with tempfile.TemporaryDirectory() as home, tw.options(home=home, mode=mode):
                kernel, searches, seconds = blocked(), tw.stats()["searches"], []
                kernel(*arguments)
                ends_at = math.inf
                while mode == "background" and len(seconds) < ends_at:
                    start = time.perf_counter()
                    kernel(*arguments)
                    seconds.append(time.perf_counter() - start)
                    time.sleep(0.001)
                    if tw.stats()["searches"] > searches:  # The calls in which the winner takes over count.
                        ends_at = min(ends_at, len(seconds) + 20)
                slowest += [1e3 * max(seconds)] if seconds else []
                calls += [len(seconds)] if seconds else []
                configs.append(kernel.resolve(*arguments).config)
    times = relative_times(kernel, arguments, [*found["background"], *found["tune"]], 300)
    detail = f"{statistics.median(calls)} calls until the winner took over"
    report("background: ms for the slowest call after the first", max(slowest), at_most=50, detail=detail)
    behind = 100 * (statistics.median(times[:3]) / statistics.median(times[3:]) - 1)
    report("background: % that its winner is behind mode tune's", behind, at_most=2)


if __name__ == "__main__":
    found = rates("", "", 3)
    if os.uname().machine == "x86_64":
        rates(", with immintrin.h", "#include <immintrin.h>\n", 1)
    with tempfile.TemporaryDirectory() as scratch, tw.options(home=scratch, progress=False):
        winners(found)
    logging.getLogger("tunewell").disabled = True  # Each round starts with a miss.
    in_the_background()
