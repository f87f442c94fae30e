"""3D convolutions against PyTorch at the same threads, with allocation and weight packing counted.

    python benchmarks/conv.py [WORD...]    the layers whose name or class has one of the words

It tunes in an empty home, unless TUNEWELL_HOME names one. With TUNEWELL_MODE=serve, the selectors choose.
"""

import logging
import os
import sys
import tempfile
import time
from collections import defaultdict
from statistics import geometric_mean

import torch
from harness import interleaved, report

import tunewell as tw
from tunewell import ops

DIRECTIONS = ("forward", "data", "weight")
FORMATS = {"plain": torch.contiguous_format, "last": torch.channels_last_3d}
TARGETS = {
    "depthwise": (1.1, 8, 8),
    "2 a group": (5, 5, 5),
    "4 to 16 a group": (1, 1, 1),
    "dense": (0.9,) * 3,
}

# Name, input, output channels, groups, filter and stride. Padding keeps the size.
LAYERS = [
    ("64 channels, depthwise", (2, 64, 16, 28, 28), 64, 64, 3, 1),
    ("X3D-M res2", (1, 54, 16, 56, 56), 54, 54, 3, 1),
    ("X3D-M res3, strided", (1, 108, 16, 56, 56), 108, 108, 3, (1, 2, 2)),
    ("X3D-M res5", (2, 432, 16, 7, 7), 432, 432, 3, 1),
    ("ir-CSN res4", (2, 256, 8, 14, 14), 256, 256, 3, 1),
    ("MedNeXt, 5x5x5", (1, 64, 32, 32, 32), 64, 64, 5, 1),
    ("64 channels, 32 groups", (2, 64, 16, 28, 28), 64, 32, 3, 1),
    ("CSN res3, 64 groups", (2, 128, 8, 28, 28), 128, 64, 3, 1),
    ("ResNeXt3D conv2", (2, 128, 8, 28, 28), 128, 32, 3, 1),
    ("ResNeXt3D conv3, strided", (2, 256, 8, 28, 28), 256, 32, 3, 2),
    ("ResNeXt3D conv4", (2, 512, 2, 7, 7), 512, 32, 3, 1),
    ("64 channels, 4 groups", (2, 64, 16, 28, 28), 64, 4, 3, 1),
    ("64 channels, dense", (2, 64, 16, 28, 28), 64, 1, 3, 1),
    ("3D U-Net top", (2, 32, 16, 48, 48), 32, 1, 3, 1),
    ("3D U-Net down, strided", (2, 64, 16, 32, 32), 128, 1, 3, 2),
    ("3D U-Net bottom", (2, 256, 8, 8, 8), 256, 1, 3, 1),
]


def class_of(channels, groups):
    each = channels // groups
    return "dense" if groups == 1 else {1: "depthwise", 2: "2 a group"}.get(each, "4 to 16 a group")


def rivals(x, w, grad, **window):
    """For each direction, our call and PyTorch's."""
    stride, padding, groups = window.values()

    def backward(*wanted):
        return lambda: torch.ops.aten.convolution_backward(
            grad, x, w, None, stride, padding, (1, 1, 1), False, (0, 0, 0), groups, (*wanted, False)
        )[wanted.index(True)]

    return {
        "forward": (lambda: ops.conv3d(x, w, **window), lambda: torch.conv3d(x, w, **window)),
        "data": (lambda: ops.conv3d_backward_data(x.shape, w, grad, **window), backward(True, False)),
        "weight": (lambda: ops.conv3d_backward_weight(x, w.shape, grad, **window), backward(False, True)),
    }


def measure(shape, outputs, groups, taps, stride):
    """For each direction: the operations, each side's seconds in each format, and the longest first call."""
    stride = (stride,) * 3 if isinstance(stride, int) else stride
    window = {"stride": stride, "padding": (taps // 2,) * 3, "groups": groups}
    x, w = torch.randn(shape), torch.randn(outputs, shape[1] // groups, taps, taps, taps)
    grad = torch.randn_like(torch.conv3d(x, w, **window))
    calls = {
        name: rivals(*(each.contiguous(memory_format=memory_format) for each in (x, w, grad)), **window)
        for name, memory_format in FORMATS.items()
    }
    for direction in DIRECTIONS:
        timed, first = {}, 0
        for name in FORMATS:
            ours, theirs = calls[name][direction]
            start = time.perf_counter()
            got = ours()
            first, want = max(first, time.perf_counter() - start), theirs()
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3 * float(want.std()))
            timed |= {f"ours_{name}": ours, f"theirs_{name}": theirs}
        rounds = min(max(round(0.8 / sum(interleaved(1, **timed).values())), 5), 31)
        # A rival that frees much memory leaves page faults to the next call, whoever makes it.
        yield direction, 2 * grad.numel() * w[0].numel(), interleaved(rounds, warm_ups=1, **timed), first


def main(words):
    gains, plain, firsts = defaultdict(list), [], []
    print(f"GFLOP/s at {torch.get_num_threads()} threads, plain / channels-last")
    for name, shape, outputs, groups, *window in LAYERS:
        kind = class_of(shape[1], groups)
        if words and not any(word in f"{name} {kind}" for word in words):
            continue
        for direction, flops, seconds, first in measure(shape, outputs, groups, *window):
            ours, theirs = (
                [flops / seconds[f"{side}_{each}"] / 1e9 for each in FORMATS] for side in ("ours", "theirs")
            )
            gains[kind, direction].append(max(ours) / max(theirs))
            plain.append(ours[0] / theirs[0])
            firsts.append(first)
            detail = "{:.0f} / {:.0f} against {:.1f} / {:.1f}".format(*ours, *theirs)
            report(f"  {name}, {direction}", max(ours) / max(theirs), detail=detail)
    for (kind, direction), each in gains.items():
        target = TARGETS[kind][DIRECTIONS.index(direction)]
        report(f"conv3d, {kind}, {direction}: times PyTorch", geometric_mean(each), at_least=target)
    report(
        "conv3d on plain inputs: times PyTorch",
        geometric_mean(plain),
        at_least=1,
        detail=f"least {min(plain):.2f}",
    )
    report("conv3d, the longest first call: seconds", max(firsts), at_most=30)


if __name__ == "__main__":
    logging.getLogger("tunewell").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as home:
        tw.configure(home=os.environ.get("TUNEWELL_HOME", home))
        main(sys.argv[1:])
