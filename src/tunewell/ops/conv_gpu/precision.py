"""Whether PyTorch's convolutions may round float32 products to TF32. It is one setting for the process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


def allows_tf32() -> bool:
    if torch.version.hip:  # Few of AMD's GPUs have it, and Triton refuses it on the rest.
        return False
    owner, name, (_, allowed) = _setting()
    return bool(getattr(owner, name) == allowed)


@contextlib.contextmanager
def in_precision(operand: torch.Tensor, tf32: bool) -> Iterator[None]:
    """An Op has its own precision, whatever the process that tunes it has set.

    A program's own calls go to the Op that matches its setting, so for those nothing is changed.
    """
    if operand.dtype is not torch.float32 or allows_tf32() == tf32:
        yield
        return
    owner, name, values = _setting()
    before = getattr(owner, name)
    setattr(owner, name, values[tf32])
    try:
        yield
    finally:
        setattr(owner, name, before)


def _setting() -> tuple[object, str, tuple[object, object]]:
    """Where it is, and its values without TF32 and with it.

    PyTorch 2.9 added a setting for convolutions alone, and once that is used the older one raises.
    """
    cudnn = torch.backends.cudnn
    if convolutions := getattr(cudnn, "conv", None):
        return convolutions, "fp32_precision", ("ieee", "tf32")
    return cudnn, "allow_tf32", (False, True)
