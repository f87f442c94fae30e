"""What a call is resolved on when its tensors have no memory: under `torch.func`, or fake or meta ones."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from tunewell.core.arrays import arrays_in, is_tensor
from tunewell.core.errors import warn_once
from tunewell.core.pytorch import has_memory, is_transformed, require_memory, untransformed
from tunewell.runtime.declaration import Declaration
from tunewell.runtime.request import Request


def request_for(declaration: Declaration, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    """Python functions can run under a transform, so they are tuned on the tensors inside its wrappers."""
    if any(map(is_transformed, _without_memory((*args, *kwargs.values())))) and not any(
        member.program.runs_in_worker for member in declaration.members
    ):
        torch, plain = sys.modules["torch"], dict[int, Any]()  # A tensor that is passed twice stays one.
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: plain.setdefault(id(each), untransformed(each)), (args, kwargs)
        )
    return Request(declaration, args, kwargs)


def can_be_tried(request: Request) -> bool:
    """False if it has tensors without memory, on which nothing can be checked or timed."""
    lacking = _without_memory(tuple(request.call.named.values()))
    # Fake and meta tensors compute nothing, so no speed is lost on them.
    if real := [each for each in lacking if not each.is_meta and not hasattr(each, "fake_mode")]:
        kind = "tensor under a transform of torch.func" if is_transformed(real[0]) else type(real[0]).__name__
        warn_once(
            ("no memory", request.name),
            f"{request.name} was given a {kind}, which cannot be copied for trials, so its default config "
            "runs. To have it tuned, pass plain tensors.",
        )
    return not lacking


def require_memory_in(named: Mapping[str, Any]) -> None:
    for name, value in named.items():
        for tensor in _without_memory((value,)):
            require_memory(tensor, name)


def _without_memory(values: tuple[Any, ...]) -> list[Any]:
    if "torch" not in sys.modules:
        return []
    return [each for value in values for each in arrays_in(value) if is_tensor(each) and not has_memory(each)]
