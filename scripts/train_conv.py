"""Makes the convolutions' shipped selectors and database, on the kind of CPU that they are to serve.

    python scripts/train_conv.py tune WORK     tunes about five hundred shapes; it resumes where it stopped
    python scripts/train_conv.py ship WORK     trains on them, and rewrites src/tunewell/ops/conv/shipped
    python scripts/train_conv.py score WORK    times served configs against fully tuned ones, on other shapes

WORK is a folder for the measurements and binaries.
Keep the machine otherwise idle. With --seconds, `tune` and `score` can run in pieces.
"""

import argparse
import itertools
import json
import logging
import math
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import tunewell as tw
from tunewell.core.device import host_device
from tunewell.ops.conv import solvers
from tunewell.ops.conv.geometry import geometry_of
from tunewell.ops.conv.problem import problem_of

BUDGET, FULL_BUDGET = 8, "all"  # configs for each shape that is trained on, and that is scored
MOST_FLOPS, LEAST_FLOPS, MOST_ELEMENTS = 1.2e9, 8e6, 6e6

CORES = host_device().units
KINDS = {"depthwise": 34, "grouped": 20, "dense": 16, "pointwise": 16, "stem": 9, "odd": 5}  # in percent
WIDTHS = (16, 24, 32, 48, 54, 64, 96, 108, 128, 192, 216, 256, 320, 432, 512, 1024)
SIDES = (4, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 112, 128)
FILTERS = [(3, 3, 3)] * 12 + [(1, 3, 3), (1, 3, 3), (3, 1, 1), (5, 1, 1), (5, 5, 5), (3, 5, 5), (7, 7, 7)]


def draw_layer(rng):
    """Input and output channels, groups and filter, as video and medical models have them."""
    kind = rng.choices(list(KINDS), list(KINDS.values()))[0]
    width, taps = rng.choice(WIDTHS), rng.choice(FILTERS)
    if kind == "depthwise":
        return width, width * rng.choice([1] * 9 + [2]), width, taps
    if kind == "grouped":
        groups, each = rng.choice([2, 4, 8, 16, 32, 32, 64]), rng.choice([2, 2, 4, 4, 8, 8, 16, 16, 32])
        return groups * each, groups * each * rng.choice([1] * 6 + [2]), groups, taps
    if kind == "dense":
        return width, rng.choice([width, width, 2 * width, width // 2]), 1, taps
    if kind == "pointwise":
        return width, rng.choice(WIDTHS), 1, (1, 1, 1)
    if kind == "stem":
        return (
            rng.choice([1, 3, 4]),
            rng.choice([24, 32, 45, 64]),
            1,
            rng.choice([taps, (1, 7, 7), (3, 7, 7)]),
        )
    groups = rng.randint(1, 24)
    return groups * rng.randint(1, 24), groups * rng.randint(1, 24), groups, rng.choice([taps, (2, 2, 2)])


def draw_problem(seed, direction):
    """The same one for the same seed. The layer is drawn first, and then a volume that is quick to time."""
    rng = random.Random(f"{seed} {direction.name}")
    while True:
        inputs, outputs, groups, taps = draw_layer(rng)
        stride = rng.choice([1] * 6 + [(1, 2, 2), 2])
        dilation = rng.choice([1] * 15 + [2])
        padding = [(each - 1) // 2 * dilation * (rng.random() < 0.95) for each in taps]
        x_last = rng.random() < 0.6
        y_last = x_last != (direction is not solvers.FORWARD and rng.random() < 0.1)
        has_two_formats = inputs > groups and max(taps) > 1 and direction is not solvers.BACKWARD_WEIGHT
        weights_last = has_two_formats and x_last and rng.random() < 0.7
        threads = rng.choice([1, *[CORES] * 4])
        for _ in range(30):
            side = rng.choice(SIDES) + (rng.random() < 0.15)
            x = (rng.choice([1, 1, 2, 2, 4, 8]), inputs, rng.choice([2, 4, 8, 13, 16, 32, 64]), side, side)
            try:
                geometry = geometry_of(
                    x, (outputs, inputs // groups, *taps), stride, padding, dilation, groups
                )
            except tw.ArgumentError:
                continue
            if (
                LEAST_FLOPS <= geometry.flops <= MOST_FLOPS
                and sum(map(math.prod, geometry[:3])) <= MOST_ELEMENTS
            ):
                return problem_of(geometry, x_last, y_last, weights_last, threads)


def cases(purpose, count, seconds):
    """Each direction in turn, with arguments, until the count or the time runs out."""
    deadline = time.monotonic() + seconds
    for index, direction in itertools.product(range(count), solvers.DIRECTIONS.values()):
        if time.monotonic() > deadline:
            print(f"Stopped at shape {index} of {count}. Run it again to go on.")
            return
        yield index, direction, draw_problem(f"{purpose} {index}", direction)


def remembered(path, purpose, options, measure):
    """`measure(direction, arguments)` for each case, kept in a file so that none is done twice."""
    results = json.loads(path.read_text()) if path.exists() else {}
    for index, direction, problem in cases(purpose, options.shapes, options.seconds):
        if (name := f"{direction.name} {index}") not in results:
            torch.set_num_threads(problem.threads)  # PyTorch's routine is a rival.
            results[name] = measure(direction, solvers.made_up(direction, problem._asdict()))
            path.write_text(json.dumps(results))
            print(name, tuple(problem), results[name], flush=True)
    return results


def tune(options):
    ops = {name: solvers.declare(direction) for name, direction in solvers.DIRECTIONS.items()}
    tw.configure(store=options.work / "training.db", budget=BUDGET)
    remembered(
        options.work / "tuned.json",
        "train",
        options,
        lambda direction, arguments: ops[direction.name].resolve(*arguments).config,
    )


def ship(options):
    def command(*words):
        subprocess.run([sys.executable, "-m", "tunewell", *map(str, words)], check=True)

    store = options.work / "training.db"
    solvers.SHIPPED.mkdir(exist_ok=True)
    for name in solvers.DIRECTIONS:
        command("train", store, "--kernel", name, "-o", solvers.SHIPPED / f"{name}.safetensors")
    # The notes on how each was found are four fifths of the file.
    decisions, shipped = options.work / "decisions.json", solvers.SHIPPED / "decisions.json"
    for stale in decisions, shipped:
        stale.unlink(missing_ok=True)
    command("merge", store, "--decisions-only", "-o", decisions)
    contents = json.loads(decisions.read_text())
    for each in contents["decisions"]:
        each["notes"] = {"checked": each["notes"]["checked"]}
    decisions.write_text(json.dumps(contents))
    command("merge", decisions, "-o", shipped)


def score(options):
    def measure(direction, arguments):
        op = solvers.OPS[direction.name]
        with tw.options(mode="serve", store=options.work / "empty.db"):
            served = op.resolve(*arguments)
        with tw.options(mode="tune", store=options.work / "unseen.db", budget=FULL_BUDGET):
            tuned = op.resolve(*arguments)
        # Timed afresh and in turns, since the least of many noisy times is too low.
        ratios = []
        for _ in range(15 if served.config != tuned.config else 0):
            ratios.append(seconds_of(op, tuned.config, arguments) / seconds_of(op, served.config, arguments))
        return served.origin, statistics.median(ratios or [1])

    results = remembered(options.work / "scored.json", "unseen", options, measure)
    for name in solvers.DIRECTIONS:
        own = [each for key, each in results.items() if key.split()[0] == name]
        ratios, predicted = [ratio for _, ratio in own], sum(origin == "predicted" for origin, _ in own)
        print(
            f"{name}: served at {statistics.geometric_mean(ratios):.3f} of the tuned speed, at worst "
            f"{min(ratios):.2f}; {predicted} of {len(own)} shapes were predicted"
        )


def seconds_of(op, config, arguments):
    op.run(config, *arguments)
    start = time.perf_counter()
    op.run(config, *arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["tune", "ship", "score"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--shapes", type=int, help="for each direction: 160 to tune, and 12 to score")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no shape after this long")
    options = parser.parse_args()
    if "OMP_PROC_BIND" in os.environ or "OMP_PLACES" in os.environ:
        parser.error("Unset OMP_PROC_BIND and OMP_PLACES. They would pin every trial's threads to one core.")
    options.shapes = options.shapes or (12 if options.step == "score" else 160)
    options.work.mkdir(parents=True, exist_ok=True)
    logging.getLogger("tunewell").setLevel(logging.ERROR)  # The misses are meant.
    tw.configure(home=options.work / "home")
    {"tune": tune, "ship": ship, "score": score}[options.step](options)
