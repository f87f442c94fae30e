"""Arguments and results that hold other values: lists, tuples, dicts and objects."""

from __future__ import annotations

import enum
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tunewell.core.arrays import SCALARS, base_tensor, is_tensor

DEEPEST = 32

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_CONSTANTS = (enum.Enum, np.generic, np.dtype, range, slice)
_VISIBLE_DEPTH, _MOST_VISIBLE_ITEMS, _LONGEST_SHAPE = 3, 256, 8


def items_of(value: Any) -> Mapping[Any, Any] | None:
    """What a list, tuple, dict, dataclass or namespace holds, by index, key or field. Otherwise None."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_record = isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__")
    if is_record or base_tensor(value) is not value:
        return fields_of(value)
    return None


def fields_of(value: object) -> dict[str, Any]:
    """An object's attributes, those in slots too."""
    slots = [
        name
        for base in type(value).__mro__
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
        and not name.startswith("__")
        and hasattr(value, name)
    ]
    return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})


def is_stateless(value: object) -> bool:
    """Whether it is code, a constant or a marker, which a kernel cannot change and may know by identity."""
    kind = type(value)
    if kind in SCALARS or kind is object or isinstance(value, _CODE + _CONSTANTS):
        return True
    package = str(kind.__module__).partition(".")[0]
    return package in ("logging", "tunewell") or (package == "triton" and base_tensor(value) is value)


def visible_in(value: Any, depth: int = _VISIBLE_DEPTH) -> Iterator[Any]:
    """The sizes that a function finds inside an argument: its arrays, its lengths and the ints of a shape.

    A warm call reads these, so a very long list counts by its ends, and an object by its own arrays.
    """
    if isinstance(value, np.ndarray) or is_tensor(value):
        yield value
    elif isinstance(value, list | tuple | dict):
        yield len(value)
        items = list(value.values()) if isinstance(value, dict) else value
        is_shape = isinstance(value, tuple) and len(value) <= _LONGEST_SHAPE
        if len(items) > _LONGEST_SHAPE and (len(items) > _MOST_VISIBLE_ITEMS or _ends_are_scalars(items)):
            items = [items[0], items[-1]]
        for item in items:
            if type(item) not in SCALARS:
                yield from visible_in(item, depth - 1) if depth else ()
            elif is_shape and type(item) is int:
                yield item
    elif "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module):
        yield from itertools.islice(value.parameters(), 1)
    elif not is_stateless(value):
        fields = getattr(value, "__dict__", None) or items_of(value) or {}
        yield from (each for each in fields.values() if isinstance(each, np.ndarray) or is_tensor(each))


def arrays_in(value: Any) -> list[Any]:
    """The NumPy arrays and tensors among what is `visible_in` an argument."""
    return [] if type(value) in SCALARS else [each for each in visible_in(value) if type(each) is not int]


def _ends_are_scalars(items: list[Any] | tuple[Any, ...]) -> bool:
    return type(items[0]) in SCALARS and type(items[-1]) in SCALARS
