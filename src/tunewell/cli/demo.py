"""`tunewell demo`."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Annotated

import numpy as np
import typer

import tunewell as tw
from tunewell.check.closeness import Precision
from tunewell.check.expected import Expected
from tunewell.cli.common import JsonOption, print_json, print_table, say, tell
from tunewell.cli.peaks import cpu_peaks
from tunewell.core.device import host_device
from tunewell.core.device_lock import timing
from tunewell.core.records import describe
from tunewell.measure.peaks import roofline
from tunewell.ops.gemm.kernel import matmul
from tunewell.ops.threads import thread_count
from tunewell.runtime.arguments import configs_for

_ROUNDS, _CALLS = 5, 5
_SETTLING_SECONDS = 0.15  # BLAS's and OpenMP's idle threads spin for a while, and would slow each other down.


def demo(
    size: Annotated[int, typer.Option(min=16, max=8192, help="The side of the square matrices.")] = 1024,
    as_json: JsonOption = False,
) -> None:
    """Tune the bundled float32 matrix multiplication, and show the gain.

    \b
    Example:
      tunewell demo
    """
    device = host_device()
    os.environ.setdefault("OMP_NUM_THREADS", str(device.units))  # OpenMP does not heed a container's quota.
    problem = {"m": size, "n": size, "k": size, "transposed_a": False, "transposed_b": False}
    offered = configs_for(matmul, problem | {"threads": thread_count()})
    args = *_, a, b, c = offered.call.args
    tell(f"float32 matmul, {size} x {size} x {size}, on {device.key}")
    peaks, started = cpu_peaks(), time.monotonic()
    decision = matmul.resolve(*args)
    seconds, counts = time.monotonic() - started, tw.stats()
    default = offered.domain.config(offered.default)

    matmul(*args)
    if fault := Expected(a @ b, Precision(tw.Tolerance())).mismatch(c, "c"):
        raise tw.TuningError(f"The tuned matmul disagrees with NumPy: {fault.detail}. Please report this.")
    configs = {"default": describe(default), "tuned": describe(decision.config), "NumPy's BLAS": ""}
    times = _seconds(
        {
            "default": lambda: matmul.run(default, *args),
            "tuned": lambda: matmul(*args),
            "NumPy's BLAS": lambda: np.matmul(a, b, out=c),
        }
    )
    gflops = {name: 2 * size**3 / each / 1e9 for name, each in times.items()}
    least_ms, bound = roofline(peaks, 2 * size**3, 12 * size**2, "float32", 12 * size**2)
    shares = {name: least_ms / 1e3 / each for name, each in times.items()}
    if as_json:
        print_json(
            {
                "device": device.key,
                "config": decision.config,
                "origin": decision.origin,
                "gflops": gflops,
                "roofline": shares,
                **counts,
            }
        )
        return
    rows = [
        (
            name,
            f"{gflops[name]:.1f}",
            f"{gflops[name] / gflops['default']:.2f}x",
            f"{shares[name]:.0%}",
            configs[name],
        )
        for name in times
    ]
    print_table(["", "GFLOP/s", "gain", "of roofline", "config"], rows)
    say(f"It is {bound}-bound, and the result matches NumPy's.")
    outcome = (
        "Run it again: nothing is compiled or tried twice."
        if decision.origin == "tuned"
        else f"The winner is {decision.origin}."
    )
    say(f"{counts['compiles']} compiles and {counts['trials']} trials, in {seconds:.1f} s. {outcome}")


def _seconds(rivals: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(_ROUNDS):
        for name, function in rivals.items():
            with timing():
                time.sleep(_SETTLING_SECONDS)
                function()
                for _ in range(_CALLS):
                    start = time.perf_counter()
                    function()
                    samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in samples.items()}
