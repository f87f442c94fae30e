"""PyTorch modules that run on the tuned operators."""

# Much of PyTorch has no annotations.
# mypy: disable-error-code="no-untyped-call, attr-defined, no-any-return"

from __future__ import annotations

import contextlib
import functools
import importlib.util
import weakref
from typing import Any

import tunewell as tw
from tunewell import ops
from tunewell.core.options import scoped_options

try:
    import torch
except ModuleNotFoundError:
    raise tw.Error("tunewell.ops.torch needs PyTorch. Run `pip install torch`.") from None

__all__ = ["Conv3d"]

# What `with tw.options` had set at each module's last forward pass. It is no part of the module's state.
_last_settings: weakref.WeakKeyDictionary[Conv3d, dict[str, Any]] = weakref.WeakKeyDictionary()


class Conv3d(torch.nn.Conv3d):
    """`torch.nn.Conv3d`, with the same arguments and state dict, tuned on first use of each shape.

    What the tuned operators do not cover goes PyTorch's own way: other dtypes and devices, autocast,
    second derivatives, and whatever traces or transforms the model.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight, self.bias  # A parametrization computes them at each look.
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips a block only under this test alone.
            if _is_covered(input, weight, bias):
                return self._tuned(input, weight, bias)
        return self._conv_forward(input, weight, bias)

    @torch.jit.unused
    def _tuned(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if x.dim() == 4:
            return self._tuned(x.unsqueeze(0), weight, bias).squeeze(0)
        sides = self._reversed_padding_repeated_twice  # before and after, from the width to the depth
        padding = tuple(sides[4::-2])
        if self.padding_mode != "zeros":
            x, padding = torch.nn.functional.pad(x, sides, self.padding_mode), (0, 0, 0)
        elif sides[::2] != sides[1::2]:
            x, padding = torch.nn.functional.pad(x, sides), (0, 0, 0)
        window = {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}
        return _Convolution.apply(x, weight, bias, window, _forward_settings(self))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        window: dict[str, Any],
        settings: dict[str, Any],
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.window, ctx.settings = window, settings
        with _under(settings):
            # Detached, since autograd refuses an in-place activation on a function's output if it is a view.
            y = ops.conv3d(x, weight, **window).detach()
        return y if bias is None else y.add_(bias.view(-1, 1, 1, 1))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with _under(ctx.settings | _backward_settings()):
            x, weight = ctx.saved_tensors
            return *_gradients(x, weight, grad, ctx.window, ctx.needs_input_grad[:3]), None, None


def _gradients(
    x: torch.Tensor,
    weight: torch.Tensor,
    grad: torch.Tensor,
    window: dict[str, Any],
    wanted: tuple[bool, bool, bool],
) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled() or not _is_covered(grad, weight, None):
        stride, padding, dilation, groups = window.values()
        gradients = torch.ops.aten.convolution_backward(
            grad, x, weight, weight.shape[:1], stride, padding, dilation, False, (0, 0, 0), groups, wanted
        )
        return tuple(each if wants else None for each, wants in zip(gradients, wanted, strict=True))
    wants_x, wants_weight, wants_bias = wanted
    return (
        ops.conv3d_backward_data(x.shape, weight, grad, **window) if wants_x else None,
        ops.conv3d_backward_weight(x, weight.shape, grad, **window) if wants_weight else None,
        grad.sum((0, 2, 3, 4)) if wants_bias else None,
    )


def _forward_settings(module: Conv3d) -> dict[str, Any]:
    """A checkpoint runs the forward pass again during the backward one, outside the blocks that it was in."""
    if _is_in_backward():
        return _last_settings.get(module, {}) | _backward_settings()
    _last_settings[module] = settings = dict(scoped_options())
    return settings


def _backward_settings() -> dict[str, Any]:
    """Autograd has a thread of its own for each GPU. Newer PyTorch leaves the caller's context there."""
    callers = torch._C._get_obj_in_tls("context") if torch._C._is_key_in_tls("context") else None
    return {**scoped_options(callers), **scoped_options()}


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _under(settings: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if settings == scoped_options() else tw.options(**settings)


def _is_covered(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    if _is_recorded() or not all(map(_is_plain, (x, weight) if bias is None else (x, weight, bias))):
        return False
    if any(each is not None and (each.dtype, each.device) != (x.dtype, x.device) for each in (weight, bias)):
        return False
    if x.is_cuda:
        is_known = x.dtype in (torch.float32, torch.float16, torch.bfloat16) and _has_triton()
    else:
        is_known = x.is_cpu and x.dtype == torch.float32
    return is_known and x.dim() in (4, 5) and x.numel() > 0 and not torch.is_autocast_enabled(x.device.type)


def _is_recorded() -> bool:
    """Whether something follows PyTorch's operators, and so would miss the work of ours."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    """Dense numbers in memory: no subclass, no batch of gradients, and no tangent."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
        and torch.autograd.forward_ad.unpack_dual(tensor).tangent is None
    )


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
