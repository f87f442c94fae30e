"""PyTorch tensors that are more than memory, or less: in a graph, under a transform, fake or meta."""

from __future__ import annotations

import sys
from typing import Any

from tunewell.core.errors import ArgumentError
from tunewell.core.forks import once


def has_memory(tensor: Any) -> bool:
    """False if its values lie at no address. A sparse tensor counts as having memory."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided:
        return True
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and bool(storage.data_ptr() or not tensor.numel())
    except RuntimeError:
        return False


def is_transformed(tensor: Any) -> bool:
    """Whether it is what `vmap`, `grad` or another of `torch.func` hands to a function."""
    return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor))


def require_memory(tensor: Any, name: str) -> None:
    if has_memory(tensor):
        return
    if is_transformed(tensor):
        raise ArgumentError(
            f"{name} is a tensor inside `vmap`, `grad` or another transform of torch.func, so it has no "
            "memory that a kernel can use. Call the kernel outside the transform, or wrap it in a "
            "torch.library.custom_op with a rule for that transform."
        )
    raise ArgumentError(
        f"{name} is a {type(tensor).__name__} on {tensor.device} with no memory of its own, so a kernel "
        "cannot use it. Pass a plain tensor. For fake and meta tensors, wrap the kernel in a "
        "torch.library.custom_op with `register_fake`."
    )


def untransformed(tensor: Any) -> Any:
    """A plain tensor of the same shape and values: under `vmap`, the first of the batch, if it has one.

    No transform may be active.
    """
    functorch = sys.modules["torch"]._C._functorch
    if not is_transformed(tensor):
        return tensor
    plain = untransformed(functorch.get_unwrapped(tensor))
    if functorch.is_batchedtensor(tensor):
        axis = functorch.maybe_get_bdim(tensor)
        if is_transformed(plain) or not plain.shape[axis]:
            return tensor
        plain = plain.select(axis, 0)
    if plain.requires_grad or not tensor.requires_grad:
        return plain
    return plain.detach().requires_grad_() if tensor.is_leaf else as_non_leaf(plain)


def as_non_leaf(tensor: Any) -> Any:
    """The same memory as the result of an operator: it can be differentiated by, and changed in place."""
    return _source().apply(sys.modules["torch"].empty(0, device="cpu", requires_grad=True), [tensor])


@once
def _source() -> Any:
    class Source(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, leaf: Any, held: list[Any]) -> Any:
            return held[0].data  # In a list, autograd does not take it for an input.

        @staticmethod
        def backward(context: Any, gradient: Any) -> tuple[None, None]:
            return None, None

    return Source
