"""A made-up operator with two solvers, whose best configs are known. Run it to write a model of it."""

import itertools
import math
import random
import sys
from pathlib import Path

from tunewell.core.device import Device
from tunewell.core.records import Build, Measurement

BIG = Device("cuda", "NVIDIA A100", "sm_80", 80 << 30, 108)
SMALL = Device("cuda", "NVIDIA T4", "sm_75", 16 << 30, 40)

SPLITS = [1, 2, 4, 8, 16, 32, 64, 128]
TILED = [
    {"solver": "tiled", "split_k": split, "layout": layout, "UNROLL": unroll}
    for split, layout, unroll in itertools.product(SPLITS, ["row major", "column major"], [None, 4])
]
CONFIGS = [*TILED, {"solver": "direct", "TILE": [4, 4]}, {"solver": "direct", "TILE": [8, 4]}]


def problem(k, dtype="float32"):
    return {"k": k, "x": [3, 64], "x.dtype": dtype}


def time_of(problem, config, device=BIG.key):
    """None for a crash. The best `split_k` is k / 256 on the big device, and k / 1024 on the small one."""
    if config["solver"] == "direct":
        return problem["k"] / 200 * (1 + config["TILE"][0] / 40)
    if config["UNROLL"] and problem["x.dtype"] == "float64":
        return None
    off = math.log2(config["split_k"] * (256 if device == BIG.key else 1024) / problem["k"])
    return (
        (1 + off**2 / 8)
        * (1.0 if config["layout"] == "row major" else 1.3)
        * (0.8 if config["UNROLL"] else 1)
    )


def measurements(problems=60, budget=14, devices=(BIG.key, SMALL.key)):
    """As budgeted searches leave them: a few configs of each problem."""
    draw = random.Random(0)
    for device, _ in itertools.product(devices, range(problems)):
        asked = problem(round(2 ** draw.uniform(5, 15)), draw.choice(["float32", "float64"]))
        for config in [*draw.sample(TILED, budget), *CONFIGS[-2:]]:
            time_ms = time_of(asked, config, device)
            yield Measurement("op", device, Build(), asked, config, "ok" if time_ms else "crash", time_ms)


if __name__ == "__main__":
    from tunewell.selector.examples import collect
    from tunewell.selector.trainer import train

    Path(sys.argv[1]).write_bytes(train(collect(measurements())["op"].examples()).data)
