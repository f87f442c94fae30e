"""Whether `torch.compile` is tracing a call."""

from __future__ import annotations

from typing import Any

from tunewell.core.state import imported


def is_compiled(one: Any, other: Any) -> bool:
    """True only for tensors. Dynamo leaves a call on NumPy arrays outside the graph."""
    torch = imported("torch")
    if torch is None or not torch.compiler.is_dynamo_compiling():
        return False
    return isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
