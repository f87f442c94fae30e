"""Any Python callable as a kernel. Its config arrives as keyword arguments."""

from __future__ import annotations

import functools
import inspect
import sys
from array import array as ArrayType
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tunewell.backends.accelerator import HostWithTorch, accelerator_of
from tunewell.backends.protocol import (
    AUTOCAST,
    Gate,
    OnMiss,
    Program,
    Reading,
    Sensitivity,
    Source,
    Variant,
    Watch,
)
from tunewell.backends.warm_keys import PythonGate, autocast_dtypes
from tunewell.core.arrays import Array, HostArray, array_of, arrays_in, is_tensor, tensor_array
from tunewell.core.call import Call, Launching, Place
from tunewell.core.errors import ArgumentError, Error, did_you_mean
from tunewell.core.pytorch import has_memory
from tunewell.core.records import Build, Config, digest
from tunewell.core.state import lazy
from tunewell.toolchain.binaries import Shelf
from tunewell.toolchain.python_code import digest_and_jit

_Kind = inspect.Parameter
_PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


class Python(Source):
    """A Python function, which takes its config as keyword arguments.

    It may change any of its arguments, unless `outputs` names those that it does. Naming them saves
    copying the others for every trial.
    """

    def __init__(self, function: Callable[..., Any], *, outputs: Iterable[str] | None = None) -> None:
        if not callable(function):
            raise Error(f"tw.Python takes a function, not {function!r}. For C source, use tw.C.")
        self._function = function
        self._outputs = (
            None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
        )

    def _read(self, reading: Reading) -> Program:
        return _Function(reading.kernel, self._function, self._outputs, reading.parameters)


class CallerProgram(Program):
    """A program whose variants are Python callables, which run in the caller's process."""

    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        return PythonGate(self.names, watch, miss)


class _Function(CallerProgram):
    sensitivity = Sensitivity(sees_extents=True, is_opaque=True, heeds_autocast=True)

    def __init__(
        self,
        kernel: str,
        function: Callable[..., Any],
        outputs: tuple[str, ...] | None,
        tuned: Collection[str],
    ) -> None:
        self._kernel, self._function, self._outputs, self._tuned = kernel, function, outputs, tuned
        self._signature = _without(tuned, function, kernel)
        kinds = {name: each.kind for name, each in self._signature.parameters.items()}
        self.names = [name for name, kind in kinds.items() if kind < _Kind.KEYWORD_ONLY]
        self._spare = next((name for name, kind in kinds.items() if kind == _Kind.VAR_KEYWORD), None)
        self._source_digest, self._calls_jit = digest_and_jit(function)

    @lazy
    def build(self) -> Build:
        return Build(self._source_digest, digest("python"), digest(_PYTHON))

    @property
    def about(self) -> Mapping[str, Any]:
        return {"compiler": _PYTHON}

    def place(self) -> Place:
        return HostWithTorch()

    @property
    def arguments(self) -> Sequence[str]:
        return list(self._signature.parameters)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if given := [name for name in kwargs if name in self._tuned]:
            raise ArgumentError(
                f"{given[0]} is a parameter that {self._kernel} tunes, so a call cannot pass it. "
                "To choose the config yourself, use `.run(config, ...)`."
            )
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"{self._kernel}: {error}. Call it as {self._kernel}{self._signature}."
            ) from None
        args, kwargs = bound.args, bound.kwargs
        bound.apply_defaults()
        named = dict(bound.arguments)
        named |= named.pop(self._spare) if self._spare else {}
        tensors = [each for value in named.values() for each in arrays_in(value) if is_tensor(each)]
        accelerator = next(filter(None, map(accelerator_of, filter(has_memory, tensors))), None)
        arrays = {
            name: array
            for name, value in named.items()
            if (array := _array_of(value, name, accelerator is not None))
        }
        for name in self._outputs or ():
            if name not in named:
                raise Error(
                    f"`outputs` of {self._kernel} names {name!r}, which is no argument. "
                    f"{did_you_mean(name, named)}"
                )
            if name in arrays and not arrays[name].is_writable:
                raise ArgumentError(
                    f"{name} is an output of {self._kernel}, but is read-only. Pass a writable array."
                )
        outputs = self._outputs
        if outputs is None:
            outputs = tuple(name for name in named if name not in arrays or arrays[name].is_writable)
        elif self._calls_jit:  # A read-only view is of another type to it, so it gets copies.
            writable = [
                name for name, array in arrays.items() if array.is_writable and not is_tensor(array.given)
            ]
            outputs = tuple(name for name in named if name in (*outputs, *writable))
        launching = Launching(accelerator) if accelerator else None
        casts = autocast_dtypes() if tensors else ()
        modes = {AUTOCAST: " ".join(map(":".join, casts))} if casts else {}
        return Call(
            args,
            kwargs,
            named,
            arrays,
            outputs,
            self._outputs or (),
            tuple(arrays),
            accelerator or self.place(),
            launching=launching,
            modes=modes,
        )

    def variant_name(self, config: Config, call: Call) -> Hashable:
        return tuple((name, id(value)) for name, value in config.items())  # The variant keeps them alive.

    def variant(self, config: Config, call: Call, shelf: Shelf) -> _Configured:
        return _Configured(functools.partial(self._function, **config))


class _Configured(Variant):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.identity = self._function = function

    def launcher(self) -> Callable[..., Any]:
        return self._function


def _array_of(value: Any, name: str, is_on_gpu: bool) -> Array | None:
    if is_tensor(value) and (is_on_gpu or not has_memory(value)):
        return tensor_array(value)
    array = array_of(value, name)
    if array and isinstance(value, bytearray | ArrayType):  # While it is viewed, it cannot be resized.
        return HostArray(value, np.empty_like(array.view), array.dtype)
    return array


def _without(tuned: Collection[str], function: Callable[..., Any], kernel: str) -> inspect.Signature:
    """The signature that callers see."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)
    by_keyword = [
        name
        for name, each in parameters.items()
        if each.kind in (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)
    ]
    if not any(each.kind == _Kind.VAR_KEYWORD for each in parameters.values()):
        for name in tuned:
            if name not in by_keyword:
                raise Error(
                    f"The function of {kernel} does not take the parameter {name!r} as a keyword argument. "
                    "Add it to the function, or take it out of the space."
                )
    kept, after_tuned = [], False
    for name, each in parameters.items():
        after_tuned = after_tuned or name in tuned
        if name not in tuned and not (after_tuned and each.kind == _Kind.VAR_POSITIONAL):
            kind = max(each.kind, _Kind.KEYWORD_ONLY) if after_tuned else each.kind
            kept.append(each.replace(kind=kind, annotation=_Kind.empty))
    return inspect.Signature(kept)
