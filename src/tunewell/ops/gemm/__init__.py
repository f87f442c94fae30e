"""`matmul`: from the caller's arrays to the kernel's arguments."""

from __future__ import annotations

from typing import Any

import numpy as np

import tunewell as tw
from tunewell.core.pytorch import untraced
from tunewell.core.state import imported
from tunewell.ops.allocation import empty_tensor
from tunewell.ops.gemm import kernel
from tunewell.ops.gemm.space import repays_threads
from tunewell.ops.threads import thread_count

_FLOAT32 = np.dtype(np.float32)
_LARGE = 1 << 20  # elements of a result whose first touch costs more than asking for huge pages


@untraced
def any_product(a: Any, b: Any) -> Any:
    left, transposed_a = _stored("a", a)
    right, transposed_b = _stored("b", b)
    (m, k), (steps, n) = a.shape, b.shape
    if k != steps:
        raise tw.ArgumentError(
            f"a is {m} x {k} and b is {steps} x {n}, but a needs a column for each row of b. "
            "Check their order, and whether one should be transposed."
        )
    c: Any
    if isinstance(a, np.ndarray):
        c = np.empty((m, n), _FLOAT32)
    else:
        c = left.new_empty(m, n) if m * n < _LARGE else empty_tensor((m, n), (n, 1))
    if not (m and n and k):
        c[...] = 0
        return c
    if kernel.matmul(m, n, k, transposed_a, transposed_b, threads_for(m, n, k), left, right, c):
        raise MemoryError("matmul found no memory for its buffers.")
    return c


def threads_for(m: int, n: int, k: int) -> int:
    """Small products share one decision, whatever the number of threads."""
    return thread_count() if repays_threads(m, n, k) else 1


def _stored(name: str, given: Any) -> tuple[Any, bool]:
    """A C-contiguous matrix, and whether it is the transpose of the one given."""
    if isinstance(given, np.ndarray):
        if given.dtype != _FLOAT32 or given.ndim != 2:
            raise _unfit(name, given, ".astype(np.float32)")
        flags = given.flags
        if flags.c_contiguous and flags.aligned:
            return given, False
        return (given.T, True) if flags.f_contiguous and flags.aligned else _stored(name, given.copy("K"))
    torch = imported("torch")
    if not (torch and isinstance(given, torch.Tensor)):
        raise tw.ArgumentError(f"{name} must be a NumPy array or a tensor, not a {type(given).__name__}.")
    if not given.is_cpu or given.layout is not torch.strided:
        raise tw.ArgumentError(
            f"{name} is a {given.layout} tensor on {given.device}, but matmul takes dense CPU tensors. "
            f"Use torch.matmul, or pass {name}.cpu().to_dense()."
        )
    if given.dtype is not torch.float32 or given.ndim != 2:
        raise _unfit(name, given, ".float()")
    if given.requires_grad or given.is_neg():
        given = given.detach().resolve_neg()
    if given.is_contiguous():
        return given, False
    down, across = given.stride()
    return (given.t().contiguous(), True) if down < across else (given.contiguous(), False)


def _unfit(name: str, given: Any, conversion: str) -> tw.ArgumentError:
    if given.ndim != 2:
        return tw.ArgumentError(
            f"{name} has the shape {tuple(given.shape)}, but matmul takes matrices. Reshape it to two sizes."
        )
    return tw.ArgumentError(f"{name} is {given.dtype}, but matmul takes float32. Pass {name}{conversion}.")
