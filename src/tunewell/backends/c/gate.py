"""The warm path of a C or Fortran kernel: Python's side of launcher.c."""

from __future__ import annotations

import ctypes
import itertools
import struct
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tunewell.backends.native.arguments import Binder, Shapes
from tunewell.backends.native.library import RESULTS, Entry
from tunewell.backends.native.program import (
    number_reader,
)
from tunewell.backends.native.prototype import Argument
from tunewell.backends.protocol import (
    MOST_ENTRIES,
    OnMiss,
    Variant,
    Watch,
    fields_kind,
    real_kind,
)
from tunewell.core.arrays import is_tensor
from tunewell.core.call import Call
from tunewell.core.options import SCOPE
from tunewell.core.pytorch import untraced
from tunewell.core.state import imported, once

_INTEGER, _REAL, _ARRAY, _COMPLEX, _RECORD = range(5)
_LARGEST_SLOT = 2**63 - 1
_RECENT_BYTES = 16 * 64 * 8  # launcher.c keeps 16 recent entries of 64 words.
_LENGTH = struct.Struct("q")
_PYTHON = ctypes.py_object


class _Answer(NamedTuple):
    address: int
    result: int  # Its position in `RESULTS`.
    shapes: Shapes


class CGate:
    """A key ends with the values that only sizes read. Keys that differ only in those share an answer."""

    def __init__(self, launcher: ctypes.CDLL, binder: Binder, watch: Watch, miss: OnMiss) -> None:
        self._binder, self._miss, self._launcher = binder, miss, launcher
        self._table: dict[bytes, bytes] = {}
        self._recents = ctypes.create_string_buffer(_RECENT_BYTES)
        self._answers: dict[bytes, _Answer] = {}  # By the first part of a key.
        # Keys share these, since an object for each size would keep the garbage collector busy.
        self._by_variant: dict[Variant, _Answer] = {}
        arguments = binder.prototype.arguments
        self._arrays = [each.name for each in arguments if each.is_array]
        self._entry = struct.Struct(f"P{1 + len(self._arrays)}q")
        names = [sys.intern(each.name) for each in arguments]
        readers = [_reader(each, watch) for each in arguments]
        types = np.ndarray, np.integer, np.floating, np.complexfloating, np.void
        objects = self._table, self._slow_call, SCOPE, real_kind, *types
        pointers = *map(id, objects), ctypes.addressof(self._recents)
        plan = struct.pack(
            "10P3q", *pointers, watch.sensitivity.alignment, watch.kinds is not None, len(arguments)
        )
        for each, name, reader in zip(arguments, names, readers, strict=True):
            # An open type's range depends on the arrays, so Python sees each new value.
            is_exact = name in watch.exact or not (each.is_array or each.is_record or each.type)
            flags = _kind(each), is_exact, name in binder.watched, each.rank
            plan += struct.pack("6qd2P", *flags, *_bounds(each), id(name), id(reader) if reader else 0)
        make_gate = ctypes.PYFUNCTYPE(_PYTHON, _PYTHON)(("tunewell_gate", launcher))
        self.call: Callable[..., Any] = make_gate((plan, objects, names, readers))
        if imported("torch"):
            _introduce_tensors(launcher)

    def remember(self, key: bytes, variant: Any, call: Call) -> None:
        entry: Entry = variant.entry
        if len(self._answers) >= MOST_ENTRIES:
            self._answers.clear()
            self._by_variant.clear()
        answer = _Answer(entry.address, RESULTS.index(variant.result), variant.shapes)
        answer = self._answers[_first_part(key)] = self._by_variant.setdefault(variant, answer)
        self._enter(key, answer, call.named)

    def _enter(self, key: bytes, answer: _Answer, named: dict[str, Any]) -> None:
        least = self._binder.least_counts(named, answer.shapes)
        if len(self._table) >= MOST_ENTRIES:
            self._table.clear()
        self._table[key] = self._entry.pack(
            answer.address, answer.result, *[least.get(name, 0) for name in self._arrays]
        )
        ctypes.memset(self._recents, 0, _RECENT_BYTES)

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
    if argument.is_record:
        return _RecordNumbers(watch, argument.name).of
    # C code cannot see an array's shape, so that counts only for its bucket.
    if argument.is_array and argument.name not in watch.bucketed and not watch.sensitivity.sees_extents:
        return None
    return number_reader(watch, argument.name, _kind(argument) in (_INTEGER, _ARRAY))


class _RecordNumbers:
    """Gives a struct a small number, which is the same for others of its dtype and kind."""

    def __init__(self, watch: Watch, name: str) -> None:
        self._is_exact = name in watch.exact or name in watch.bucketed
        self._kinds = watch.kinds and watch.kinds(name).__getitem__
        self._numbers: dict[Hashable, int] = {}
        self._serial = itertools.count()

    @untraced
    def of(self, record: np.void) -> int:
        kind = record.dtype, record.tobytes() if self._is_exact else fields_kind(self._kinds, record.item())
        if (number := self._numbers.get(kind)) is None:
            if len(self._numbers) >= MOST_ENTRIES:
                self._numbers.clear()
            number = self._numbers[kind] = next(self._serial)
        return number


def _kind(argument: Argument) -> int:
    if argument.is_array or argument.is_record:
        return _ARRAY if argument.is_array else _RECORD
    if argument.type is None or argument.type.is_complex:
        return _COMPLEX
    return _INTEGER if argument.type.limits else _REAL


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
