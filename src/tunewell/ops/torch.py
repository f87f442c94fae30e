"""PyTorch modules that run on the tuned operators."""

# Much of PyTorch has no annotations.
# mypy: disable-error-code="no-untyped-call, attr-defined, no-any-return"

from __future__ import annotations

import contextlib
import functools
import importlib.util
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import tunewell as tw
from tunewell.core.errors import warn_once
from tunewell.core.options import current_options, scoped_options
from tunewell.toolchain.compiler import find_compiler

try:
    import torch
except ModuleNotFoundError:
    raise tw.Error("tunewell.ops.torch needs PyTorch. Run `pip install torch`.") from None

from torch.ao.quantization.fuser_method_mappings import _DEFAULT_OP_LIST_TO_FUSER_METHOD as _FUSERS
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from tunewell.ops import directions, library
from tunewell.ops.conv.storage import gives_channels_last, is_channels_last

__all__ = ["Conv3d", "convert"]

_Model = TypeVar("_Model", bound=torch.nn.Module)
_PLAIN = torch.Tensor, torch.nn.Parameter

# What `with tw.options` had set at each module's last forward pass. It is no part of the module's state.
_last_settings: weakref.WeakKeyDictionary[Conv3d, dict[str, Any]] = weakref.WeakKeyDictionary()


class Conv3d(torch.nn.Conv3d):
    """`torch.nn.Conv3d`, with the same arguments and state dict, tuned on first use of each shape.

    What the tuned operators do not cover goes PyTorch's own way: other dtypes and devices, autocast,
    second derivatives, and whatever traces or transforms the model, but for `torch.compile`.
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
        is_last = gives_channels_last(x, weight)
        sides = self._reversed_padding_repeated_twice  # before and after, from the width to the depth
        padding = sides[4], sides[2], sides[0]
        if self.padding_mode != "zeros":
            x, padding = torch.nn.functional.pad(x, sides, self.padding_mode), (0, 0, 0)
        elif padding != (sides[5], sides[3], sides[1]):
            # Only the excess is written out, as in PyTorch: a zero there makes NaN of an infinite weight.
            x = torch.nn.functional.pad(x, [side - sides[at & ~1] for at, side in enumerate(sides)])
        window = self.stride, padding, self.dilation, self.groups
        if torch.compiler.is_dynamo_compiling():
            return library.forward(x, weight, bias, is_last, *window)
        settings = _forward_settings(self)  # A reentrant checkpoint's first pass has no gradients.
        if torch.is_grad_enabled() or _is_in_backward():
            return _Convolution.apply(x, weight, bias, is_last, window, settings)
        return directions.forward(x, weight, bias, is_last, *window)


def convert(model: _Model) -> _Model:
    """Makes each `torch.nn.Conv3d` of the model a tuned one, in place, and returns the model.

    Only their class changes, so parameters, hooks and optimizers stay. A subclass is left as it is.
    """
    if not isinstance(model, torch.nn.Module):
        raise tw.ArgumentError(f"convert takes a torch.nn.Module, not a {type(model).__name__}.")
    for module in model.modules():
        if type_before_parametrizations(module) is torch.nn.Conv3d:
            _change_class(module, Conv3d)
        elif type(module) is torch.nn.LazyConv3d:
            module.cls_to_become = Conv3d
    return model


def _change_class(module: torch.nn.Module, kind: type[torch.nn.Conv3d]) -> None:
    """A parametrized module has a class of its own, whose base is its kind. Its copies share that class."""
    own = type(module)
    module.__class__ = type(own.__name__, (kind,), dict(vars(own))) if is_parametrized(module) else kind


def _fused(fuse: Callable[..., _Model], is_qat: bool, convolution: Conv3d, *others: Any) -> _Model:
    _change_class(convolution, torch.nn.Conv3d)
    try:
        return convert(fuse(is_qat, convolution, *others))
    finally:
        convert(convolution)


# `fuse_modules` and its methods know modules by their exact class.
_FUSERS.update(
    {
        (Conv3d, *kinds[1:]): functools.partial(_fused, fuse)
        for kinds, fuse in _FUSERS.items()
        if kinds[0] is torch.nn.Conv3d
    }
)


class _Convolution(torch.autograd.Function):
    """Outside a compiled graph. It is quicker to call than the registered operator, and keeps the options."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        is_last: bool,
        window: tuple[Any, ...],
        settings: dict[str, Any],
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.window, ctx.settings = window, settings
        with _under(settings):
            return directions.forward(x, weight, bias, is_last, *window)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with _under(ctx.settings | _backward_settings()):
            x, weight = ctx.saved_tensors
            return *_gradients(x, weight, grad, ctx.window, ctx.needs_input_grad[:3]), None, None, None


def _gradients(
    x: torch.Tensor,
    weight: torch.Tensor,
    grad: torch.Tensor,
    window: tuple[Any, ...],
    wanted: tuple[bool, bool, bool],
) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled() or not _is_covered(grad, weight, None):
        stride, padding, dilation, groups = window
        gradients = torch.ops.aten.convolution_backward(
            grad, x, weight, weight.shape[:1], stride, padding, dilation, False, (0, 0, 0), groups, wanted
        )
        return tuple(each if wants else None for each, wants in zip(gradients, wanted, strict=True))
    wants_x, wants_weight, wants_bias = wanted
    # The input's gradient is computed last, since the next step reads it, and so finds it in the cache.
    of_bias = grad.sum((0, 2, 3, 4)) if wants_bias else None
    of_weight = directions.backward_weight(x, grad, weight.shape, *window) if wants_weight else None
    of_x = directions.backward_data(weight, grad, x.shape, is_channels_last(x), *window) if wants_x else None
    return of_x, of_weight, of_bias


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
    if _is_recorded() or not _is_plain(x) or x.dim() not in (4, 5) or not x.numel():
        return False
    dtype, device = x.dtype, x.device
    for each in (weight,) if bias is None else (weight, bias):
        if not _is_plain(each) or each.dtype is not dtype or each.device != device:
            return False
    if x.is_cuda:
        is_known = dtype in (torch.float32, torch.float16, torch.bfloat16)
        return is_known and not torch.is_autocast_enabled("cuda") and _has_triton()
    return x.is_cpu and dtype is torch.float32 and not torch.is_autocast_enabled("cpu") and _has_binaries()


def _is_recorded() -> bool:
    """Whether something follows PyTorch's operators, and would miss ours or could not run them."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    return bool(torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Dense numbers in memory: no subclass, and no batch of gradients."""
    is_dense = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and (torch.compiler.is_dynamo_compiling() or torch._C._has_storage(tensor))


def _once_for_dynamo(function: Callable[[], bool]) -> Callable[[], bool]:
    """As `torch.compiler.assume_constant_result`, which would spend a second on importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_once_for_dynamo
def _has_triton() -> bool:
    return _is_installed("triton")


@_once_for_dynamo
def _has_binaries() -> bool:
    """Whether there is a compiler, or databases, among which may be a bundle."""
    if _has_compiler() or current_options().databases:
        return True
    warn_once(
        "no compiler for Conv3d",
        "No C compiler was found, so tunewell.ops.torch.Conv3d runs PyTorch's own code. Install gcc, name a "
        "compiler in $CC, or give a bundle in `databases`.",
    )
    return False


_is_installed = functools.cache(lambda name: importlib.util.find_spec(name) is not None)
_has_compiler = functools.cache(lambda: find_compiler(None).found)
