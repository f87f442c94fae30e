"""Whether `torch.compile` is tracing a call."""

from __future__ import annotations

import sys
from typing import Any


def is_compiled(one: Any, other: Any) -> bool:
    """True only for tensors. Dynamo leaves a call on NumPy arrays outside the graph."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_dynamo_compiling():
        return False
    return isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
