"""The public `matmul`. Under `torch.compile` it leaves a registered operator in the graph."""

from __future__ import annotations

from typing import Any

import numpy as np

import tunewell as tw
from tunewell.ops.compiling import is_compiled
from tunewell.ops.gemm import any_product, kernel, threads_for

_FLOAT32 = np.dtype(np.float32)
_ARRAY, _empty, _multiply = np.ndarray, np.empty, kernel.matmul
_SMALL = 1 << 17  # multiply-adds that need only one thread


def matmul(a: Any, b: Any) -> Any:
    """`a @ b` for float32 matrices, NumPy arrays or CPU tensors, without autograd. The result has a's kind.

    The first call on a shape tunes. A transposed view is read in place; other strided views are copied.
    """
    # A small product takes less time than the general way's calls and look-ups, so this way has none.
    if type(a) is _ARRAY is type(b):
        try:
            (m, k), (steps, n) = a.shape, b.shape
            left = a if a.flags.c_contiguous else a.T
            right = b if b.flags.c_contiguous else b.T
            is_dense = (left is a or a.flags.f_contiguous) and (right is b or b.flags.f_contiguous)
            if is_dense and k == steps and (size := m * n * k):
                threads = 1 if size < _SMALL else threads_for(m, n, k)
                c = _empty((m, n), _FLOAT32)
                if not _multiply(m, n, k, left is not a, right is not b, threads, left, right, c):
                    return c
        except (ValueError, tw.ArgumentError):
            pass  # It has another rank, dtype or alignment. The general way mends that, or words the error.
    if is_compiled(a, b):
        from tunewell.ops import library

        return library.matmul(a.detach(), b.detach())
    return any_product(a, b)
