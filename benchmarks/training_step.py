"""Whole networks after `convert`, with default options, against PyTorch. Each side has its faster format.

    python benchmarks/training_step.py [NETWORK...] [eager] [compiled] [searched]

It tunes in an empty home for each network and format, unless TUNEWELL_HOME names one for all.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import torch
from harness import report
from networks import NETWORKS, build

import tunewell as tw
from tunewell.ops import directions
from tunewell.ops.torch import convert

FORMATS = {"plain": torch.contiguous_format, "channels-last": torch.channels_last_3d}
PARTS = "eager", "compiled", "searched"
ROUNDS, STEPS = 7, 3


class Model:
    """One side's network in one format. Ours has `options`."""

    def __init__(self, name, memory_format, options=None, is_compiled=False):
        self.network, self.clip = build(name, memory_format)
        self.options = options or {}
        if options:
            convert(self.network)
        self.call = torch.compile(self.network, fullgraph=True) if is_compiled else self.network
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=1e-3, momentum=0.9)

    def train(self):
        with self._as(training=True):
            self.optimizer.zero_grad()
            loss = self.call(self.clip).square().mean()
            loss.backward()
            self.optimizer.step()
        return loss.detach()

    def infer(self):
        with self._as(training=False), torch.no_grad():
            return self.call(self.clip)

    def _as(self, training):
        if self.network.training != training:
            self.network.train(training)
        return tw.options(**self.options)


def seconds_of(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def fastest(task, *sides):
    """For each side, its median seconds in its faster format, and that format. They take turns."""
    samples = {(at, name): [] for at, side in enumerate(sides) for name in side}
    for _ in range(ROUNDS):
        for (at, name), times in samples.items():
            # The first step of a turn finds the caches and the allocator as another model left them.
            times += [seconds_of(getattr(sides[at][name], task)) for _ in range(1 + STEPS)][1:]
    return [
        min((statistics.median(samples[at, name]), name) for name in side) for at, side in enumerate(sides)
    ]


def share_outside_convolutions(step):
    inside = []

    def timed(function):
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            inside.append(time.perf_counter() - start)
            return result

        return call

    with contextlib.ExitStack() as undo:
        for name in "forward", "backward_data", "backward_weight":
            undo.enter_context(mock.patch.object(directions, name, timed(getattr(directions, name))))
        whole = sum(seconds_of(step) for _ in range(ROUNDS))
    return 1 - sum(inside) / whole


def compare(what, task, ours, stock, target):
    (our_time, our_format), (their_time, their_format) = fastest(task, ours, stock)
    rest = share_outside_convolutions(getattr(ours[our_format], task))
    detail = (
        f"{our_time * 1e3:.1f} ms {our_format}, {their_time * 1e3:.1f} {their_format}; "
        f"{rest:.0%} is not convolution, so at most {their_time / (rest * our_time):.1f}"
    )
    report(f"{what} / PyTorch", their_time / our_time, at_least=target, detail=detail)


def measure(name, parts, folder):
    homes = {each: os.environ.get("TUNEWELL_HOME", f"{folder}/{each}") for each in FORMATS}

    def models(options=None, is_compiled=False):
        return {
            each: Model(name, memory_format, options and options(each), is_compiled)
            for each, memory_format in FORMATS.items()
        }

    def default(each):
        return {"home": homes[each]}

    ours, stock = models(default), models()
    for each in FORMATS:
        compiles, seconds = tw.stats()["compiles"], seconds_of(ours[each].train)
        detail = f"{tw.stats()['compiles'] - compiles} compiles"
        report(f"{name}: seconds of the first training step, {each}", seconds, at_most=30, detail=detail)
        stock[each].train()
        torch.testing.assert_close(ours[each].train(), stock[each].train(), rtol=1e-3, atol=0)
    if "eager" in parts:
        compare(f"{name}: training step", "train", ours, stock, 3)
        compare(f"{name}: inference", "infer", ours, stock, 1.5)
    if "compiled" in parts:
        torch.compiler.reset()
        compare(f"{name}: compiled inference", "infer", models(default, True), models(None, True), 1)
    if "searched" in parts:
        searched = models(lambda each: default(each) | {"store": f"{homes[each]}/all.db", "budget": "all"})
        (short, _), (full, _) = fastest("train", ours, searched)
        report(f"{name}: training step's time / that after full searches", short / full, at_most=1.05)


if __name__ == "__main__":
    words = sys.argv[1:]
    for name in [each for each in NETWORKS if each in words] or NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, [each for each in PARTS if each in words] or PARTS, folder)
