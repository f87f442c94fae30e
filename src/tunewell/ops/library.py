"""The operators as `torch.ops.tunewell`, with fake tensors and autograd, for compiled graphs.

The convolutions take the arguments of `directions`. Each is linear in both of its operands, so its gradients
are the other two.
"""

# Much of PyTorch has no annotations.
# mypy: disable-error-code="no-untyped-call, attr-defined, no-any-return"

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tunewell.ops import directions, gemm
from tunewell.ops.conv.storage import is_channels_last, strides_of

_WINDOW = "int[3] stride, int[3] padding, int[3] dilation, int groups"
_library = torch.library.Library("tunewell", "DEF")

Gradients = tuple[Tensor | None, ...]


def _register(
    schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor], gradients: Callable[..., Gradients]
) -> Any:
    """`gradients(grad, wanted, *arguments)` gives those of the leading arguments."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.others = [None if isinstance(each, Tensor) else each for each in inputs[2:]]

    def backward(ctx: Any, grad: Tensor) -> Gradients:
        found = gradients(grad, (*ctx.needs_input_grad, False), *ctx.saved_tensors, *ctx.others)
        return (*found, *[None] * len(ctx.others))[: len(ctx.needs_input_grad)]

    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tunewell::{name}", fake, lib=_library)
    torch.library.register_autograd(f"tunewell::{name}", backward, setup_context=keep, lib=_library)
    return getattr(torch.ops.tunewell, name).default


def _empty(like: Tensor, shape: Sequence[int], is_last: bool) -> Tensor:
    return like.new_empty_strided(shape, strides_of(shape, is_last))


def _in_format(result: Tensor, is_last: bool) -> Tensor:
    """A graph relies on the fake result's strides, and on a GPU the winner chooses its own."""
    if result.is_cpu or result.stride() == strides_of(result.shape, is_last):
        return result
    return _empty(result, result.shape, is_last).copy_(result)


def _hashable(stride: list[int], padding: list[int], dilation: list[int], groups: int) -> tuple[Any, ...]:
    return tuple(stride), tuple(padding), tuple(dilation), groups


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, is_last: bool, *window: Any) -> Tensor:
    return _in_format(directions.forward(x, w, bias, is_last, *_hashable(*window)), is_last)


def _fake_forward(x: Tensor, w: Tensor, bias: Tensor | None, is_last: bool, *window: Any) -> Tensor:
    along = zip(x.shape[2:], w.shape[2:], *window[:3], strict=True)
    sizes = [(size + 2 * pad - (taps - 1) * gap - 1) // step + 1 for size, taps, step, pad, gap in along]
    return _empty(x, [x.shape[0], w.shape[0], *sizes], is_last)


def _forward_gradients(
    grad: Tensor, wanted: Sequence[bool], x: Tensor, w: Tensor, bias: None, is_last: bool, *window: Any
) -> Gradients:
    return (
        backward_data(w, grad, x.shape, is_channels_last(x), *window) if wanted[0] else None,
        backward_weight(x, grad, w.shape, *window) if wanted[1] else None,
        grad.sum((0, 2, 3, 4)) if wanted[2] else None,
    )


def _backward_data(w: Tensor, grad: Tensor, shape: list[int], is_last: bool, *window: Any) -> Tensor:
    return _in_format(directions.backward_data(w, grad, tuple(shape), is_last, *_hashable(*window)), is_last)


def _backward_data_gradients(
    x: Tensor, wanted: Sequence[bool], w: Tensor, grad: Tensor, shape: list[int], is_last: bool, *window: Any
) -> Gradients:
    return (
        backward_weight(x, grad, w.shape, *window) if wanted[0] else None,
        forward(x, w, None, is_channels_last(grad), *window) if wanted[1] else None,
    )


def _backward_weight(x: Tensor, grad: Tensor, shape: list[int], *window: Any) -> Tensor:
    return _in_format(directions.backward_weight(x, grad, tuple(shape), *_hashable(*window)), False)


def _backward_weight_gradients(
    w: Tensor, wanted: Sequence[bool], x: Tensor, grad: Tensor, shape: list[int], *window: Any
) -> Gradients:
    return (
        backward_data(w, grad, x.shape, is_channels_last(x), *window) if wanted[0] else None,
        forward(x, w, None, is_channels_last(grad), *window) if wanted[1] else None,
    )


def _matmul_gradients(grad: Tensor, wanted: Sequence[bool], a: Tensor, b: Tensor) -> Gradients:
    return matmul(grad, b.t()) if wanted[0] else None, matmul(a.t(), grad) if wanted[1] else None


forward = _register(
    f"conv3d(Tensor x, Tensor w, Tensor? bias, bool channels_last, {_WINDOW}) -> Tensor",
    _forward,
    _fake_forward,
    _forward_gradients,
)
backward_data = _register(
    f"conv3d_backward_data(Tensor w, Tensor grad, SymInt[5] shape, bool channels_last, {_WINDOW}) -> Tensor",
    _backward_data,
    lambda w, grad, shape, is_last, *window: _empty(grad, shape, is_last),
    _backward_data_gradients,
)
backward_weight = _register(
    f"conv3d_backward_weight(Tensor x, Tensor grad, SymInt[5] shape, {_WINDOW}) -> Tensor",
    _backward_weight,
    lambda x, grad, shape, *window: x.new_empty(shape),
    _backward_weight_gradients,
)
matmul = _register(
    "matmul(Tensor a, Tensor b) -> Tensor",
    gemm.any_product,
    lambda a, b: a.new_empty(a.shape[0], b.shape[1]),
    _matmul_gradients,
)
