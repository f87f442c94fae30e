"""The public `matmul`. Under `torch.compile` it leaves a registered operator in the graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from tunewell.ops.compiling import is_compiled
from tunewell.ops.gemm import any_product, kernel

_FLOAT32 = np.dtype(np.float32)
_ARRAY, _empty, _multiply = np.ndarray, np.empty, kernel.matmul
_SMALL = 1 << 17  # multiply-adds that need only one thread


def matmul(a: Any, b: Any) -> Any:
    """`a @ b` for float32 matrices, NumPy arrays or CPU tensors, without autograd. The result has a's kind.

    The first call on a shape tunes. A transposed view is read in place; other strided views are copied.
    """
    # A small product takes less time than the general way's calls and look-ups, so the usual one has none.
    if type(a) is _ARRAY is type(b) and a.dtype is _FLOAT32 is b.dtype and a.ndim == 2 == b.ndim:
        m, k = a.shape
        steps, n = b.shape
        if k == steps and 0 < m * n * k < _SMALL and a.flags.carray:
            right = b if b.flags.carray else b.T
            if right is b or right.flags.carray:
                c = _empty((m, n), _FLOAT32)
                if not _multiply(m, n, k, False, right is not b, 1, a, right, c):
                    return c
    if is_compiled(a, b):
        from tunewell.ops import library

        return library.matmul(a.detach(), b.detach())
    return any_product(a, b)
