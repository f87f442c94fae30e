"""What each kernel must compute, whatever it is written in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

SPARE = 64  # Elements of a buffer that lie beyond its live part.


class Size(NamedTuple):
    """A kernel over vectors reads `n`. The others read the rest."""

    n: int
    rows: int
    cols: int
    depth: int


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    parameters: str  # As in C.
    make: Callable  # From a `Size` and a `Data` to the arguments.
    reference: Callable  # The one output is `y`, the last argument.
    key: str
    typical: float = 1.0  # Errors in smaller values are measured against this.
    allowed: float = 1e-3  # A larger relative error is a wrong answer.
    dtypes: dict = field(default_factory=dict)  # Those that only PyTorch has, by argument.

    @property
    def names(self):
        return [each.split()[-1].lstrip("*") for each in self.parameters.split(",")]


class Sample(NamedTuple):
    """A problem's code in one backend. Its parameter VARIANT is "plain", a bug, or a rounding."""

    problem: Problem
    code: object
    bugs: str = ""
    roundings: str = ""
    grid: Callable | None = None


def softmax(rows, cols, x, y):
    powers = np.exp(x - x.max(1, keepdims=True))
    return {"y": powers / powers.sum(1, keepdims=True)}


def attention(m, n, k, a, b, y):
    """The rows of `b` are both the keys and the values."""
    scores = a @ b.T / n**0.5
    return {"y": softmax(m, k, scores, None)["y"] @ b}


def layer_norm(rows, cols, x, w, y):
    return {"y": (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * w}


def stencil(n, x, y):
    padded = np.pad(x, 1)
    return {"y": 0.25 * padded[:-2] + 0.5 * x + 0.25 * padded[2:]}


def vectors(size, data):
    return size.n, data.input(size.n), data.output(size.n)


def matrices(size, data):
    return size.rows, size.cols, data.input(size.rows, size.cols), data.output(size.rows, size.cols)


def strided_rows(size, data):
    stride = max(size.cols, size.depth)
    return size.rows, size.cols, stride, data.input(size.rows, stride), data.output(size.rows)


def operands(size, data):
    _, m, n, k = size
    return m, n, k, data.input(m, k), data.weight(k, n), data.output(m, n)


def centred(size, data):
    x = data.input(size.n)
    x -= x.sum() / max(size.n, 1)
    return size.n, x, data.output(1)


VECTORS = "int n, const float *x, float *y"
MATRICES = "int rows, int cols, const float *x, float *y"

SAXPY = Problem(
    "saxpy",
    "int n, float a, const float *x, float *y",
    lambda size, data: (size.n, data.factor(), data.input(size.n), data.output(size.n)),
    lambda n, a, x, y: {"y": a * x + y},
    "n",
)
LEAKY_RELU = Problem("leaky_relu", VECTORS, vectors, lambda n, x, y: {"y": np.where(x > 0, x, x / 10)}, "n")
PREFIX = Problem(
    "prefix",
    VECTORS,
    lambda size, data: (size.n, data.input(size.n + SPARE), data.rubbish(size.n + SPARE)),
    lambda n, x, y: {"y": np.concatenate([x[:n] / 3, y[n:]])},
    "n",
)
TOTAL = Problem(
    "total",
    VECTORS,
    lambda size, data: (size.n, data.input(size.n), data.output(1)),
    lambda n, x, y: {"y": x.sum(keepdims=True)},
    "n",
)
TOTAL_NEAR_ZERO = replace(TOTAL, name="total_near_zero", make=centred)
# Each block leaves its own sum, and the caller adds them up. So no reference can say what `y` holds.
PARTIAL_SUMS = replace(
    TOTAL, name="partial_sums", make=lambda size, data: (size.n, data.input(size.n), data.cleared(SPARE))
)
ROW_SUMS = Problem(
    "row_sums",
    "int rows, int cols, int stride, const float *x, float *y",
    strided_rows,
    lambda rows, cols, stride, x, y: {"y": x[:, :cols].sum(1)},
    "cols",
)
SOFTMAX = Problem("softmax", MATRICES, matrices, softmax, "cols", typical=0.01)
LAYER_NORM = Problem(
    "layer_norm",
    "int rows, int cols, const float *x, const float *w, float *y",
    lambda size, data: (*matrices(size, data)[:3], data.weight(size.cols), data.output(size.rows, size.cols)),
    layer_norm,
    "cols",
)
CAUSAL_SCORES = Problem(
    "causal_scores",
    MATRICES,
    matrices,
    lambda rows, cols, x, y: {"y": np.where(np.tri(rows, cols, dtype=bool), x / 3, -1e9)},
    "cols",
)
MATMUL = Problem(
    "matmul",
    "int m, int n, int k, const float *a, const float *b, float *y",
    operands,
    lambda m, n, k, a, b, y: {"y": a @ b},
    "n",
    typical=8,
)
MATMUL_BFLOAT16 = replace(
    MATMUL, name="matmul_bfloat16", dtypes={"a": "bfloat16", "b": "bfloat16"}, allowed=0.02
)
MATMUL_FLOAT16 = replace(MATMUL, name="matmul_float16", dtypes=dict.fromkeys("aby", "float16"), allowed=0.02)
ATTENTION = replace(
    MATMUL,
    name="attention",
    make=lambda size, data: (
        *size[1:],
        data.input(size.rows, size.cols),
        data.weight(size.depth, size.cols),
        data.output(size.rows, size.cols),
    ),
    reference=attention,
    typical=1,
)
QUANTISE = Problem(
    "quantise",
    VECTORS,
    vectors,
    lambda n, x, y: {"y": x / 0.3},
    "n",
    allowed=0.13,
    dtypes={"y": "float8_e4m3fn"},
)
STENCIL = Problem("stencil", VECTORS, vectors, stencil, "n")
TRANSPOSE = Problem(
    "transpose",
    MATRICES,
    lambda size, data: (*matrices(size, data)[:3], data.output(size.cols, size.rows)),
    lambda rows, cols, x, y: {"y": x.T},
    "cols",
)
GATHER = Problem(
    "gather",
    "int n, const int *index, const float *x, float *y",
    lambda size, data: (size.n, data.indices(size.n, 50), data.input(50), data.output(size.n)),
    lambda n, index, x, y: {"y": x[index]},
    "n",
)
HISTOGRAM = Problem(
    "histogram",
    "int n, const int *index, int *y",
    lambda size, data: (size.n, data.indices(size.n, 16), data.counts(16)),
    lambda n, index, y: {"y": y + np.bincount(index, minlength=16).astype(y.dtype)},
    "n",
)
SCAN = Problem("scan", VECTORS, vectors, lambda n, x, y: {"y": x.cumsum()}, "n")
