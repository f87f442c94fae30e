"""Real Triton kernels, undecorated by any autotuner, and a timer whose answers the test decides."""

import functools
import os

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu"


def blocks(*sizes, **keywords):
    return [triton.Config({"BLOCK": size}, **keywords) for size in sizes or (16, 64, 32)]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


class Clock:
    """A `do_bench` for kernels launched on its `grid`. BLOCK=64 is the fastest, unless `times` differ."""

    def __init__(self, times=None):
        self.times, self.timed, self.launched = times or {}, [], []

    def grid(self, meta):
        self.launched.append(int(meta["BLOCK"]))
        return (triton.cdiv(self.n, meta["BLOCK"]),)

    def over(self, n):
        self.n = n
        return self.grid

    def __call__(self, run, quantiles):
        assert quantiles == (0.5, 0.2, 0.8)
        run()
        run()
        self.timed.append(block := self.launched[-1])
        median = self.times.get(block, 1.0 + abs(block - 64))
        return [median, median * 0.9, median * 1.1]


def use_driver(monkeypatch, driver):
    drivers = triton.runtime.driver  # Triton 3.4 keeps it under the public name.
    monkeypatch.setattr(drivers, "_active" if "_active" in vars(drivers) else "active", driver)


_interpreted = functools.cache(InterpretedFunction)


def interpret(function, args, grid):
    """Runs a kernel on the CPU. Triton 3.4 would leave its language patched, and unfit for the compiler."""
    patched = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base, triton.JITFunction
    saved = [dict(vars(each)) for each in patched]
    try:
        triton.JITFunction.__call__ = lambda callee, *args, **kwargs: _interpreted(callee.fn)(*args, **kwargs)
        _interpreted(function).run(*args, grid=grid, warmup=False)
    finally:
        for owner, before in zip(patched, saved, strict=True):
            for name, value in list(vars(owner).items()):
                if name not in before:
                    delattr(owner, name)
                elif value is not before[name]:
                    setattr(owner, name, before[name])


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, mask=at < n, other=0.0)))


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    """It is wrong where BLOCK is less than `columns`."""
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * columns + at, mask=at < columns, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * columns + at, powers / tl.sum(powers, 0), mask=at < columns)


@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr = 1):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    sums = tl.zeros((BM, BN), tl.float32)
    start = tl.program_id(2) * BK
    while start < K:
        inner = start + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + inner, mask=(rows[:, None] < M) & (inner < K), other=0.0)
        right = tl.load(
            b + inner[:, None] * N + columns, mask=(inner[:, None] < K) & (columns < N), other=0.0
        )
        sums += tl.dot(left, right, input_precision="ieee")
        start += BK * SPLIT
    place, inside = c + rows[:, None] * N + columns, (rows[:, None] < M) & (columns < N)
    if SPLIT == 1:
        tl.store(place, sums.to(c.dtype.element_ty), mask=inside)
    else:
        tl.atomic_add(place, sums, mask=inside)


def tiles(m, n):
    return lambda meta: (triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"]), meta["SPLIT"])


@triton.jit
def _normalised(x, at, columns):
    row = tl.load(x + at, mask=at < columns, other=0.0)
    centred = tl.where(at < columns, row - tl.sum(row) / columns, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred) / columns + 1e-5)
    return centred * scale, scale


@triton.jit
def layer_norm(x, weight, out, columns, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    row, _ = _normalised(x + start, at, columns)
    tl.store(out + start + at, row * tl.load(weight + at, mask=at < columns), mask=at < columns)


@triton.jit
def layer_norm_backward(x, weight, grad, x_grad, weight_grad, columns, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    row, scale = _normalised(x + start, at, columns)
    given = tl.load(grad + start + at, mask=at < columns, other=0.0)
    weighted = given * tl.load(weight + at, mask=at < columns, other=0.0)
    shift = (row * tl.sum(row * weighted) + tl.sum(weighted)) / columns
    tl.store(x_grad + start + at, (weighted - shift) * scale, mask=at < columns)
    tl.atomic_add(weight_grad + at, given * row, mask=at < columns)


@triton.jit
def partial_sums(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at, mask=at < n, other=0.0)))
