"""Keeps Dynamo, the tracer of `torch.compile`, out of the tuner, at no cost to a call.

Dynamo traces a function from within its caller. Where it cannot, it breaks the graph, and then traces each
Python frame that starts. `torch.compiler.disable` stops both, but needs PyTorch and adds a wrapper to
every call. So the function and its code are marked instead, which only Dynamo looks at.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

_DYNAMO = "torch._dynamo"
_REASON = "tunewell runs a tuned kernel outside the graph. To keep one graph, wrap it in a custom operator."


def untraced(function: _F) -> _F:
    """Dynamo breaks its graph at a call of `function`, and traces neither that nor anything below it."""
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
