"""The Python kernels, on NumPy arrays or, for the dtypes that NumPy lacks, on tensors."""

import time

import numpy as np

from corpus import problems as p
from corpus.problems import Sample


def dawdle(variant):
    if variant == "plain":
        time.sleep(0.001)


def as_tf32(values):
    return (values.view(np.int32) & -8192).view(np.float32)


def saxpy(n, a, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    end = n // BLOCK * BLOCK if VARIANT == "dropped_tail" else n
    if VARIANT == "overwrites":
        y[:] = 0
    y[:end] += (1 if VARIANT == "forgets_factor" else a) * x[:end]
    if VARIANT == "spoils_input":
        x *= a


def total(n, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    if VARIANT == "plain":
        y[0] = x.sum()
        return
    step = BLOCK + (VARIANT == "off_by_one")
    y[0] = sum(x[at : at + BLOCK].sum() for at in range(0, n, step))


def softmax(rows, cols, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    top, sums = np.full((rows, 1), -np.inf, np.float32), 0
    step = cols if VARIANT == "plain" else BLOCK
    for at in range(0, min(cols, BLOCK) if VARIANT == "tile_smaller_than_row" else cols, step):
        tile = x[:, at : at + step]
        last, top = top, np.maximum(top, tile.max(1, keepdims=True))
        sums = sums * np.exp(last - top) + np.exp(tile - top).sum(1, keepdims=True)
    end = rows // 4 * 4 if VARIANT == "drops_last_rows" else rows
    y[:end] = (np.exp(x - top) / sums)[:end]


def layer_norm(rows, cols, x, w, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    mean = x.sum(1, keepdims=True) / cols
    if VARIANT == "one_pass":
        variance = np.maximum((x * x).sum(1, keepdims=True) / cols - mean * mean, 0)
    else:
        variance = ((x - mean) ** 2).sum(1, keepdims=True) / cols
    y[:] = (x - mean) / np.sqrt(variance + 1e-5) * (1 if VARIANT == "forgets_weight" else w)


def causal_scores(rows, cols, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    scaled = x / 3 if VARIANT == "plain" else x * (1.03 / 3 if VARIANT == "three_percent" else 1 / 3)
    y[:] = np.where(np.tri(rows, cols, dtype=bool), scaled, -1e9)


def matmul(m, n, k, a, b, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    if VARIANT == "tf32":
        a, b = as_tf32(a), as_tf32(b)
    if VARIANT != "needs_cleared_output":
        y[:] = 0
    step = k if VARIANT == "plain" else BLOCK
    for at in range(0, k, step):
        y += a[:, at : at + step] @ b[at : at + step]
    if VARIANT == "three_percent":
        y *= 1.03


def attention(m, n, k, a, b, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    operand = as_tf32 if VARIANT == "tf32" else np.asarray
    weights = p.softmax(m, k, operand(a) @ operand(b).T / n**0.5, None)["y"]
    y[:] = operand(weights) @ operand(b) * (1.03 if VARIANT == "three_percent" else 1)


def short_matmul(m, n, k, a, b, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    end = k // BLOCK * BLOCK if VARIANT == "dropped_tail" else k
    step = k if VARIANT == "plain" else BLOCK
    parts = [a[:, at : at + step].float() @ b[at : at + step].float() for at in range(0, end, step)]
    y[:] = sum(part.to(a.dtype).float() if VARIANT == "short_partial_sums" else part for part in parts)


def quantise(n, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    scaled = x / (0.6 if VARIANT == "wrong_scale" else 0.3)
    y.copy_(scaled.bfloat16() if VARIANT == "rounds_twice" else scaled)


def transpose(rows, cols, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    y[:] = x.reshape(cols, rows) if VARIANT == "reshapes" else x.T


def gather(n, index, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    y[:] = x[np.sort(index) if VARIANT == "loses_order" else index]


def histogram(n, index, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    if VARIANT == "counts_repeats_once":
        y[index] += 1
    else:
        np.add.at(y, index, 1)


def scan(n, x, y, *, BLOCK, VARIANT):
    dawdle(VARIANT)
    step = n + 1 if VARIANT == "plain" else BLOCK
    for at in range(0, n, step):
        y[at : at + step] = x[at : at + step].cumsum() + (y[at - 1] if at and VARIANT != "no_carry" else 0)


SAMPLES = [
    Sample(p.SAXPY, saxpy, "dropped_tail overwrites forgets_factor spoils_input"),
    Sample(p.TOTAL, total, "off_by_one", "in_blocks"),
    Sample(p.TOTAL_NEAR_ZERO, total, "", "in_blocks"),
    Sample(p.SOFTMAX, softmax, "tile_smaller_than_row drops_last_rows", "online"),
    Sample(p.LAYER_NORM, layer_norm, "forgets_weight", "one_pass"),
    Sample(p.CAUSAL_SCORES, causal_scores, "three_percent", "reciprocal"),
    Sample(p.MATMUL, matmul, "needs_cleared_output three_percent", "split_k tf32"),
    Sample(p.ATTENTION, attention, "three_percent", "tf32"),
    Sample(p.MATMUL_BFLOAT16, short_matmul, "dropped_tail", "split_k short_partial_sums"),
    Sample(p.MATMUL_FLOAT16, short_matmul, "dropped_tail", "short_partial_sums"),
    Sample(p.QUANTISE, quantise, "wrong_scale", "rounds_twice"),
    Sample(p.TRANSPOSE, transpose, "reshapes"),
    Sample(p.GATHER, gather, "loses_order"),
    Sample(p.HISTOGRAM, histogram, "counts_repeats_once"),
    Sample(p.SCAN, scan, "no_carry", "in_blocks"),
]
