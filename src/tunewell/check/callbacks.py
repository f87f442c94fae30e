"""Calls the user's `reference` and `check`, on copies."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tunewell.check.cases import RETURN, ReferenceFailed
from tunewell.check.standard import Reference
from tunewell.core.errors import Error, did_you_mean
from tunewell.core.pytorch import random_state_kept
from tunewell.measure.executors import Failed, is_out_of_memory
from tunewell.measure.runner import Runner
from tunewell.measure.sandbox import Arguments

SMALL_INPUT = 16 << 20


@random_state_kept()
def ask_reference(reference: Reference, runner: Runner, contents: Any, names: list[str]) -> Mapping[str, Any]:
    """The right outputs for these contents of the sandbox. `names` are the kernel's arguments."""
    try:
        with runner.running_reference(is_seeded=contents is not None):
            answer = _call_on_copies(reference, runner, contents)
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        failure = ReferenceFailed(
            f"The reference raised {type(error).__name__}: {error}. "
            f"It is called with the kernel's arguments: {', '.join(names)}."
        )
        failure.summary = f"The reference raised {type(error).__name__}. Call `.tune()` to see where."
        raise failure from error
    known = [*runner.sandbox.outputs, RETURN]
    if not isinstance(answer, Mapping) or not answer:
        what = "an empty dict" if isinstance(answer, Mapping) else f"a value of type {type(answer).__name__}"
        raise Error(
            f"The reference returned {what}. It must return a dict of output name to expected value, "
            f"such as {{{known[0]!r}: ...}}."
        )
    for name in answer:
        if name not in known:
            raise Error(
                f"The reference returned {name!r}, which is not an output. {did_you_mean(name, known)}"
            )
    return dict(answer)  # If the reference keeps its own dict, its arrays then count as shared.


def is_fresh(answer: Mapping[str, Any], name: str) -> bool:
    """Whether only the answer holds this array, which then needs no copy. A reference may reuse a buffer."""
    control = {name: object()}
    is_unshared = sys.getrefcount(answer[name]) == sys.getrefcount(control[name])
    return (
        is_unshared
        and type(answer[name]) is np.ndarray
        and answer[name].flags.owndata
        and answer[name].flags.c_contiguous
    )


@random_state_kept()
def ask_check(check: Callable[..., object], config: Mapping[str, Any], arguments: Arguments) -> None:
    """Raises `Failed` unless it accepts the arguments as the config's run has left them."""
    try:
        ask = _bound(check, (dict(config),), arguments)
    except TypeError as error:
        raise Error(f"`check` must take (config, {', '.join(arguments.named)}), but: {error}.") from None
    try:
        answer = ask()
        passed = bool(answer)
    except Exception as error:
        status = "starved" if is_out_of_memory(error) else "wrong_result"
        reason = f"`check` raised {type(error).__name__}"
        raise Failed(status, reason, f"{reason}: {error}"[:500]) from error
    if not passed:
        raise Failed("wrong_result", "`check` refused it", f"`check` returned {answer!r}")


def _call_on_copies(reference: Reference, runner: Runner, contents: Any) -> Any:
    """Large inputs are copied only for a reference that turns out to write to them."""
    try:
        runner.reset(contents)
        return _bound(reference, (), runner.sandbox.arguments(SMALL_INPUT))()
    except (ValueError, TypeError, BufferError) as error:
        if "read-only" not in str(error) and "readonly" not in str(error):  # NumPy's word, and Numba's.
            raise
    runner.reset(contents)
    return _bound(reference, (), runner.sandbox.arguments(math.inf))()


def _bound(function: Callable[..., Any], first: tuple[Any, ...], arguments: Arguments) -> Callable[[], Any]:
    """Arguments that the call left to their defaults are passed too, if `function` needs them."""
    args, kwargs = (*first, *arguments.args), arguments.kwargs
    try:
        signature = inspect.signature(function)
    except ValueError:
        return functools.partial(function, *args, **kwargs)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        positions = sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in signature.parameters.values())
        values = list(arguments.named.items())
        split = max(positions - len(first), 0)
        args, kwargs = (*first, *(value for _, value in values[:split])), dict(values[split:])
        signature.bind(*args, **kwargs)
    return functools.partial(function, *args, **kwargs)
