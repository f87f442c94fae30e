"""The Triton kernels that this process has imported, under the names that rules and databases know."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics

from tunewell.backends.triton.program import constants_of, jitted_in
from tunewell.core.rules import Signature, finders
from tunewell.solvers.declaration import name_of_module
from tunewell.toolchain.triton_code import is_jitted
from tunewell.triton.view import LAUNCH_OPTIONS


def name_of(kernel: Any) -> str:
    function = jitted_in(kernel).fn
    return f"{name_of_module(function.__globals__)}.{function.__name__}"


def signature_of(kernel: Any, name: str) -> Signature:
    """For an `Autotuner`, or a plain jitted function."""
    jitted = jitted_in(kernel)
    is_tuned = isinstance(kernel, Autotuner)
    tuned = [name for each in kernel.configs for name in each.kwargs] if is_tuned else constants_of(jitted)
    return Signature(name, jitted.arg_names, [*tuned, *LAUNCH_OPTIONS], kernel.keys if is_tuned else None)


def loaded_kernels() -> Iterator[Any]:
    """Each `Autotuner` and plain jitted function in a module's globals. No code of a module's is run."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            variables = list(object.__getattribute__(module, "__dict__").values())
            for value in variables:
                while issubclass(type(value), Heuristics):
                    value = value.fn
                is_plain = hasattr(type(value), "__getitem__") and is_jitted(value)
                if is_plain or issubclass(type(value), Autotuner):
                    yield value


def _signatures(is_wanted: Callable[[str], object]) -> Iterator[Signature]:
    for kernel in loaded_kernels():
        launcher = vars(kernel).get("_tunable")
        if is_wanted(name := launcher.name if launcher else name_of(kernel)):
            yield signature_of(kernel, name)


finders.add(_signatures)
