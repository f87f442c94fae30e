"""Four Triton kernels of the usual kinds, each with its configs, eight sizes and PyTorch's answer."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

HEAD = 64


class Workload(NamedTuple):
    """`call(size, many, device)` gives a grid, the arguments, the output and a function for the right one.

    `many` is the count of rows or heads. Every kernel has its size as the argument `n`.
    """

    function: Callable
    configs: list
    sizes: tuple[int, ...]
    many: int
    call: Callable


def configs_of(**choices):
    """Every combination. Names in capitals are the kernel's, and the others Triton's options."""
    combinations = (dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values()))
    return [
        triton.Config(
            {name: value for name, value in each.items() if name.isupper()},
            **{name: value for name, value in each.items() if not name.isupper()},
        )
        for each in combinations
    ]


def normal(device, *shape):
    return torch.randn(shape, device=device).half()


def matmul(a, b, c, n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    left = a + rows[:, None] * n + tl.arange(0, BK)[None, :]
    right = b + tl.arange(0, BK)[:, None] * n + columns[None, :]
    sums = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, n, BK):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += BK
        right += BK * n
    tl.store(c + rows[:, None] * n + columns[None, :], sums.to(tl.float16))


def call_matmul(n, many, device):
    a, b, c = (normal(device, n, n) for _ in range(3))
    return lambda meta: (n // meta["BM"], n // meta["BN"]), (a, b, c, n), c, lambda: a.float() @ b.float()


def attention(q, k, v, out, n, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Each program takes BM queries of one head, and keeps a running softmax over the keys."""
    head, depth = tl.program_id(1) * n * D, tl.arange(0, D)[None, :]
    own = head + (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D + depth
    queries = tl.load(q + own)
    peak, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    sums = tl.zeros((BM, D), tl.float32)
    for start in range(0, n, BN):
        others = head + (start + tl.arange(0, BN))[:, None] * D + depth
        scores = tl.dot(queries, tl.trans(tl.load(k + others))) * tl.rsqrt(tl.full((1, 1), D, tl.float32))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.float16), tl.load(v + others), sums * fade[:, None])
        peak = higher
    tl.store(out + own, (sums / total[:, None]).to(tl.float16))


def call_attention(n, many, device):
    q, k, v, out = (normal(device, 1, many, n, HEAD) for _ in range(4))

    def expected():
        return torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())

    return lambda meta: (n // meta["BM"], many), (q, k, v, out, n, HEAD), out, expected


def layer_norm(x, weight, bias, out, n, BLOCK: tl.constexpr):
    row = tl.program_id(0) * n
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + at, mask=at < n, other=0.0).to(tl.float32)
        sums += values
        squares += values * values
    mean = tl.sum(sums, 0) / n
    scale = tl.rsqrt(tl.sum(squares, 0) / n - mean * mean + 1e-5)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        normed = (tl.load(x + row + at, mask=at < n).to(tl.float32) - mean) * scale
        result = normed * tl.load(weight + at, mask=at < n) + tl.load(bias + at, mask=at < n)
        tl.store(out + row + at, result.to(tl.float16), mask=at < n)


def call_layer_norm(n, many, device):
    x, out, weight, bias = (normal(device, *shape) for shape in [(many, n), (many, n), (n,), (n,)])

    def expected():
        return torch.layer_norm(x.float(), (n,), weight.float(), bias.float())

    return (many,), (x, weight, bias, out, n), out, expected


def softmax(x, out, n, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """A row is held whole, so each power of two of its length is another binary."""
    columns = tl.arange(0, WIDTH)[None, :]
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * n + columns
    rows = tl.load(x + at, mask=columns < n, other=-float("inf")).to(tl.float32)
    powers = tl.exp(rows - tl.max(rows, 1)[:, None])
    tl.store(out + at, (powers / tl.sum(powers, 1)[:, None]).to(tl.float16), mask=columns < n)


def call_softmax(n, many, device):
    x, out = normal(device, many, n), normal(device, many, n)
    arguments = x, out, n, triton.next_power_of_2(n)
    return lambda meta: (many // meta["ROWS"],), arguments, out, lambda: x.float().softmax(1)


# Multiples of every tile. The counts of configs let both tuners finish all four within five minutes.
SIZES = (512, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
WORKLOADS = {
    "matmul": Workload(
        matmul,
        configs_of(BM=(64, 128), BN=(64, 128, 256), BK=(64,), num_warps=(4, 8), num_stages=(3, 4)),
        SIZES,
        1,
        call_matmul,
    ),
    "attention": Workload(
        attention,
        configs_of(BM=(64, 128), BN=(64, 128), num_warps=(4, 8), num_stages=(2, 3)),
        SIZES,
        16,
        call_attention,
    ),
    "layer_norm": Workload(
        layer_norm,
        configs_of(BLOCK=(512, 1024, 2048, 4096), num_warps=(2, 4, 8)),
        SIZES,
        4096,
        call_layer_norm,
    ),
    "softmax": Workload(softmax, configs_of(ROWS=(1, 2), num_warps=(2, 4, 8, 16)), SIZES, 4096, call_softmax),
}
