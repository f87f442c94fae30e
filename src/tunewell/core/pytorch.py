"""Working inside a PyTorch program: tensors with no memory, modes, random state and `torch.compile`.

Nothing here imports PyTorch. It is used only if the caller has imported it.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tunewell.core.errors import ArgumentError
from tunewell.core.state import imported, once

_F = TypeVar("_F", bound=Callable[..., Any])

_DYNAMO = "torch._dynamo"
_REASON = "tunewell runs a tuned kernel outside the graph. To keep one graph, wrap it in a custom operator."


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


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides a search or a check from whatever follows the caller's PyTorch operators.

    Trials keep the modes that decide what a function computes: gradients, inference, autocast and the
    default device. They leave those that count, record or transform operators, which must see one run for
    each call.
    """
    with contextlib.ExitStack() as undo:
        if torch := imported("torch"):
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
    devices = imported("torch.utils._device")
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
    torch = imported("torch")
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


def untraced(function: _F) -> _F:
    """Dynamo breaks its graph at a call of `function`, and traces neither that nor anything below it.

    Dynamo, the tracer of `torch.compile`, traces a function from within its caller. Where it cannot, it
    breaks the graph, and then traces each Python frame that starts. `torch.compiler.disable` stops both,
    but needs PyTorch and adds a wrapper to every call. So the function and its code are marked instead,
    which only Dynamo looks at.
    """
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
    _waiting[id(function)] = function
    if _DYNAMO in sys.modules:
        _mark_waiting()
    elif _ImportWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _ImportWatcher)
    return function


_waiting: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()


def _mark_waiting() -> None:
    if (torch := sys.modules.get("torch")) is None:  # A program may block its import so.
        return
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # An older PyTorch must still run without compiling.
        return
    this_and_below = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for reference in _waiting.valuerefs():
        if function := reference():
            frames.set_code_exec_strategy(function.__code__, this_and_below)
            _waiting.pop(id(function), None)


class _ImportWatcher:
    """Dynamo may be imported later, and sees a frame before any code in it can run. This finds no module."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith(_DYNAMO):
            _mark_waiting()
