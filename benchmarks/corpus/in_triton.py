"""The Triton kernels. `grid` counts the elements or rows, and each program takes BLOCK of them."""

import triton
import triton.language as tl

from corpus import problems as p
from corpus.problems import Sample


@triton.jit
def saxpy(n, a, x, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < n
    if VARIANT == "dropped_tail":
        live = at < n // BLOCK * BLOCK
    if VARIANT == "missing_mask":
        live = at >= 0
    value = a * tl.load(x + at, live)
    if VARIANT != "overwrites":
        value += tl.load(y + at, live)
    tl.store(y + at, value, live)


@triton.jit
def prefix(n, x, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    if VARIANT == "plain":
        value /= 3
    else:
        value *= 1.03 / 3 if VARIANT == "three_percent" else 1 / 3
    tl.store(y + at, value, at < (n + BLOCK if VARIANT == "missing_mask" else n))


@triton.jit
def total(n, x, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    lanes = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        if VARIANT == "overwrites":
            lanes = tl.load(x + at, at < n, 0)
        else:
            lanes += tl.load(x + at, at < n, 0)
    if VARIANT == "needs_cleared_output":
        tl.atomic_add(y, tl.sum(lanes))
    else:
        tl.store(y, tl.sum(lanes))


@triton.jit
def partial_sums(n, x, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = n // BLOCK * BLOCK if VARIANT == "dropped_tail" else n
    tl.store(y + tl.program_id(0), tl.sum(tl.load(x + at, at < end, 0)))


@triton.jit
def softmax(rows, cols, x, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    col = tl.arange(0, BLOCK if VARIANT == "tile_smaller_than_row" else 64)[None, :]
    at, live = row * cols + col, (row < rows) & (col < cols)
    values = tl.load(x + at, live, 0 if VARIANT == "padding_counts" else -1e30)
    values -= tl.max(values, 1, keep_dims=True)
    powers = tl.exp2(values * 1.44269504) if VARIANT == "base_two" else tl.exp(values)
    tl.store(y + at, powers / tl.sum(powers, 1, keep_dims=True), live)


@triton.jit
def matmul(m, n, k, a, b, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    col = tl.arange(0, 64)[None, :]
    sums = tl.zeros([BLOCK, 64], tl.float32)
    for start in range(0, k, BLOCK):
        deep = start + tl.arange(0, BLOCK)
        stride = n if VARIANT == "wrong_stride" else k
        left = tl.load(a + row * stride + deep[None, :], (row < m) & (deep[None, :] < k), 0)
        right = tl.load(b + deep[:, None] * n + col, (deep[:, None] < k) & (col < n), 0)
        if VARIANT == "tf32":
            # The interpreter multiplies in full precision, whatever `input_precision` says.
            left = (left.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
            right = (right.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        sums += tl.dot(left.to(tl.float32), right.to(tl.float32))
    if VARIANT == "three_percent":
        sums *= 1.03
    tl.store(y + row * n + col, sums, (row < m) & (col < n))


@triton.jit
def transpose(rows, cols, x, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    col = tl.arange(0, 64)[None, :]
    live = (row < (rows // BLOCK * BLOCK if VARIANT == "dropped_tail" else rows)) & (col < cols)
    stride = cols if VARIANT == "wrong_stride" else rows
    tl.store(y + col * stride + row, tl.load(x + row * cols + col, live), live)


@triton.jit
def gather(n, index, x, y, BLOCK: tl.constexpr, VARIANT: tl.constexpr):
    within = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + within
    source = tl.load(index + (within if VARIANT == "index_within_block" else at), at < n, 0)
    tl.store(y + at, tl.load(x + source), at < n)


SAMPLES = [
    Sample(p.SAXPY, saxpy, "dropped_tail missing_mask overwrites", grid=lambda a: a["n"]),
    Sample(p.PREFIX, prefix, "missing_mask three_percent", "reciprocal", lambda a: a["n"]),
    Sample(p.TOTAL_NEAR_ZERO, total, "overwrites needs_cleared_output", "fewer_lanes", lambda a: 1),
    Sample(p.PARTIAL_SUMS, partial_sums, "dropped_tail", "smaller_blocks", lambda a: a["n"]),
    Sample(p.SOFTMAX, softmax, "tile_smaller_than_row padding_counts", "base_two", lambda a: a["rows"]),
    Sample(p.MATMUL, matmul, "wrong_stride three_percent", "tf32", lambda a: a["m"]),
    Sample(p.MATMUL_BFLOAT16, matmul, "", "split_k", lambda a: a["m"]),
    Sample(p.TRANSPOSE, transpose, "dropped_tail wrong_stride", grid=lambda a: a["rows"]),
    Sample(p.GATHER, gather, "index_within_block", grid=lambda a: a["n"]),
]
