"""The warm path of a C kernel: Python's side of launcher.c."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tunewell.backends.c.arguments import Binder
from tunewell.backends.c.prototype import Argument
from tunewell.backends.c.slots import RESULTS, Entry
from tunewell.backends.protocol import OnMiss, Watch
from tunewell.backends.warm_keys import MOST_ENTRIES, number_reader
from tunewell.core.arrays import is_tensor
from tunewell.core.call import Call
from tunewell.core.options import SCOPE
from tunewell.core.pytorch import untraced
from tunewell.core.state import once

_INTEGER, _REAL, _ARRAY = range(3)
_LARGEST_SLOT = 2**63 - 1
_LENGTH = struct.Struct("q")
_PYTHON = ctypes.py_object


class NativeGate:
    """A key ends with the values that only `sizes` reads. A new one of those needs no new answer."""

    def __init__(self, launcher: ctypes.CDLL, binder: Binder, watch: Watch, miss: OnMiss) -> None:
        self._binder, self._miss, self._launcher = binder, miss, launcher
        self._table: dict[bytes, bytes] = {}
        self._answers: dict[bytes, tuple[int, int]] = {}  # By the first part of a key.
        arguments = binder.prototype.arguments
        self._arrays = [each.name for each in arguments if each.is_array]
        self._entry = struct.Struct(f"P{1 + len(self._arrays)}q")
        names = [sys.intern(each.name) for each in arguments]
        readers = [_reader(each, watch) for each in arguments]
        objects = (self._table, self._slow_call, SCOPE, np.ndarray, np.integer, np.floating, "shape")
        plan = struct.pack(
            "7P3q", *map(id, objects), watch.sensitivity.alignment, watch.kinds is not None, len(arguments)
        )
        for each, name, reader in zip(arguments, names, readers, strict=True):
            # An open type's range depends on the arrays, so Python sees each new value.
            is_exact = name in watch.exact or not (each.is_array or each.type)
            flags = _kind(each), is_exact, name in binder.watched
            plan += struct.pack("5qd2P", *flags, *_bounds(each), id(name), id(reader) if reader else 0)
        make_gate = ctypes.PYFUNCTYPE(_PYTHON, _PYTHON)(("tunewell_gate", launcher))
        self.call: Callable[..., Any] = make_gate((plan, objects, names, readers))
        if "torch" in sys.modules and hasattr(sys.modules["torch"], "nn"):
            _introduce_tensors(launcher)

    def remember(self, key: bytes, variant: Any, call: Call) -> None:
        entry: Entry = variant.entry
        if len(self._answers) >= MOST_ENTRIES:
            self._answers.clear()
        answer = self._answers[_first_part(key)] = entry.address, RESULTS.index(variant.result)
        self._enter(key, answer, call.named)

    def _enter(self, key: bytes, answer: tuple[int, int], named: dict[str, Any]) -> None:
        least = self._binder.least_counts(named)
        if len(self._table) >= MOST_ENTRIES:
            self._table.clear()
        self._table[key] = self._entry.pack(*answer, *[least.get(name, 0) for name in self._arrays])

    @untraced
    def _slow_call(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        kwargs = kwargs or {}
        if key is None:
            if any(map(is_tensor, (*args, *kwargs.values()))):
                _introduce_tensors(self._launcher)
        elif key not in self._table and (answer := self._answers.get(_first_part(key))):
            self._enter(key, answer, dict(zip(self._binder.names, args, strict=False), **kwargs))
            return self.call(*args, **kwargs)
        return self._miss(key, args, kwargs)


def _first_part(key: bytes) -> bytes:
    return key[: _LENGTH.unpack_from(key)[0]]


def _reader(argument: Argument, watch: Watch) -> Callable[[Any], Any] | None:
    """C code cannot see an array's shape, so that counts only for its bucket."""
    if argument.is_array and argument.name not in watch.bucketed:
        return None
    return number_reader(argument.name, _kind(argument) != _REAL, watch)


def _kind(argument: Argument) -> int:
    return _ARRAY if argument.is_array else _INTEGER if argument.type and argument.type.limits else _REAL


def _bounds(argument: Argument) -> tuple[int, int, float]:
    if argument.type is None:
        return 0, 0, 2.0**53 - 1
    least, most = argument.type.limits or (0, 0)
    return least, min(most, _LARGEST_SLOT), argument.type.largest


@once
def _introduce_tensors(launcher: ctypes.CDLL) -> None:
    """Without DLPack's C exchange API, which older releases lack, tensors go the slow way."""
    torch = sys.modules["torch"]
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, _PYTHON, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    introduce = ctypes.PYFUNCTYPE(None, *[_PYTHON] * 5, ctypes.c_void_p)(("tunewell_know_tensors", launcher))
    tensor = torch.Tensor
    exchange = unwrap(capsule, b"dlpack_exchange_api")
    introduce(
        tensor, torch.nn.Parameter, sys.intern("requires_grad"), tensor.is_neg, tensor.is_conj, exchange
    )
