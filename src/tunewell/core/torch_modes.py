"""Hides a search or a check from whatever follows the caller's PyTorch operators. It never imports PyTorch.

Trials keep the modes that decide what a function computes: gradients, inference, autocast and the default
device. They leave those that count, record or transform operators, which must see one run for each call.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def _torch() -> Any:
    """None unless it has been imported, to the end."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "func") else None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if torch := _torch():
            _leave_function_modes(torch, undo)
            _leave_saved_tensor_hooks(torch, undo)
            if torch._C._len_torch_dispatch_stack():
                undo.enter_context(torch.utils._python_dispatch._disable_current_modes())
            if torch._C._are_functorch_transforms_active():
                undo.enter_context(torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack())
            if trace := torch._C._get_tracing_state():
                torch._C._set_tracing_state(None)
                undo.callback(torch._C._set_tracing_state, trace)
            # Autocast would keep its cast of each trial's copy of a weight until the caller's block ends.
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
        yield


def _leave_function_modes(torch: Any, undo: contextlib.ExitStack) -> None:
    """All but the default device, which PyTorch keeps at the bottom of the stack."""
    devices = sys.modules.get("torch.utils._device")
    while torch._C._len_torch_function_stack():
        mode = torch._C._pop_torch_function_stack()
        if devices and isinstance(mode, devices.DeviceContext):
            torch._C._push_on_torch_function_stack(mode)
            return
        undo.callback(torch._C._push_on_torch_function_stack, mode)


def _leave_saved_tensor_hooks(torch: Any, undo: contextlib.ExitStack) -> None:
    """A checkpoint counts the tensors that are saved, and expects as many when it runs the call again."""
    autograd = torch._C._autograd
    if not hasattr(autograd, "_top_saved_tensors_default_hooks"):  # It came with PyTorch 2.8.
        return
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        autograd._pop_saved_tensors_default_hooks()
        undo.callback(autograd._push_saved_tensors_default_hooks, *hooks)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """What the block draws from PyTorch's default generators is drawn again afterwards."""
    torch = _torch()
    states = [(each, each.get_state()) for each in _default_generators(torch)] if torch else []
    try:
        yield
    finally:
        for generator, state in states:
            if not torch.equal(generator.get_state(), state):  # To set it also resets cuDNN's dropout.
                generator.set_state(state)


def _default_generators(torch: Any) -> Iterator[Any]:
    """A GPU's cannot be read before it is in use, in a forked child, or while a graph is captured."""
    yield torch.default_generator
    cuda = torch.cuda
    if cuda.default_generators and cuda.is_initialized() and not cuda.is_current_stream_capturing():
        yield from cuda.default_generators
    if hasattr(torch, "xpu") and torch.xpu.is_initialized():
        yield from torch.xpu.default_generators
