"""A call without its data, which a job can keep for as long as it likes.

Constraints, grids and compilers still see each array's shape and dtype.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from typing import Any

import numpy as np

from tunewell.backends.protocol import ORDINARY_ALIGNMENT
from tunewell.core.arrays import Array, fields_of, is_stateless, is_tensor
from tunewell.core.call import Call
from tunewell.solvers.configs import Configs

_DEEPEST = 4


def hollowed(configs: Configs) -> Configs:
    calls = {solver: _hollow_call(call) for solver, call in configs.calls.items()}
    return Configs(configs.declaration, _hollow_call(configs.call), calls, configs.is_reproducible)


def _hollow_call(call: Call) -> Call:
    arrays = {name: _hollow_array(array) for name, array in call.arrays.items()}
    stand_ins = {id(call.arrays[name].given): array.given for name, array in arrays.items()}

    def hollow(value: Any, depth: int = _DEEPEST) -> Any:
        """None stands for whatever is too deep or too strange to be sure that it holds no array."""
        if id(value) in stand_ins or is_stateless(value):
            return stand_ins.get(id(value), value)
        if is_tensor(value):
            return _meta_tensor(value)
        if isinstance(value, np.ndarray):
            return np.broadcast_to(np.zeros((), value.dtype), value.shape)
        if not depth:
            return None
        if isinstance(value, dict):
            return {name: hollow(item, depth - 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            items = [hollow(item, depth - 1) for item in value]
            return (
                value._make(items)
                if hasattr(value, "_make")
                else tuple(items)
                if type(value) is tuple
                else items
            )
        if type(value).__module__ == "torch":  # A dtype or a device.
            return value
        with contextlib.suppress(Exception):
            if fields := fields_of(value):
                twin = object.__new__(type(value))
                for name, field in fields.items():
                    object.__setattr__(twin, name, hollow(field, depth - 1))
                return twin
        return None

    fields = {
        name: hollow(getattr(call, name), _DEEPEST + 1) for name in ("args", "kwargs", "named", "actual")
    }
    return call._replace(arrays=arrays, launching=call.launching and call.launching.hollow(), **fields)


def _hollow_array(array: Array) -> Array:
    twin = copy.copy(array)
    vars(twin).pop("view", None)
    if is_tensor(array.given):
        twin.given = _meta_tensor(array.given)
    else:
        dtype = (
            own if isinstance(own := getattr(array.given, "dtype", None), np.dtype) else f"V{array.itemsize}"
        )
        twin.given = np.broadcast_to(np.zeros((), dtype), array.shape)
    return twin


def _meta_tensor(tensor: Any) -> Any:
    """It has the same alignment too, which Triton compiles for."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        return None
    offset = tensor.data_ptr() % ORDINARY_ALIGNMENT // tensor.element_size()
    count = offset + tensor.untyped_storage().nbytes() // tensor.element_size()
    return torch.empty(count, dtype=tensor.dtype, device="meta").as_strided(
        tensor.shape, tensor.stride(), offset
    )
