"""Tuned operators, built on tunewell's public names as any library would be.

Each is imported on first use, and only `tunewell.ops.torch` imports PyTorch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunewell.ops.convolution import conv3d, conv3d_backward_data, conv3d_backward_weight
    from tunewell.ops.multiplication import matmul

__all__ = ["conv3d", "conv3d_backward_data", "conv3d_backward_weight", "matmul"]

# For commands that name this package.
_KERNEL_MODULES = ".gemm.kernel", ".conv.solvers", ".conv_gpu.rivals"


def __getattr__(name: str) -> Any:
    if name == "torch":
        return importlib.import_module(".torch", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(".multiplication" if name == "matmul" else ".convolution", __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
