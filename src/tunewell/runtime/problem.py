"""From a call's arguments to its problem."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tunewell.core.arrays import SCALARS, arrays_in, full_order_of, is_tensor
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, Error, did_you_mean
from tunewell.core.records import Problem, plain

Buckets = Mapping[str, Callable[[Any], Any]]

_MOST_LISTED_DTYPES = 8


def pow2(value: Any) -> Any:
    """A bucket: rounds a size, or each size of a shape, up to a power of two."""
    if isinstance(value, tuple | list):
        return tuple(map(pow2, value))
    size = abs(int(value)) if isinstance(value, numbers.Integral) else math.ceil(abs(value))
    return (1 << (size - 1).bit_length()) * (1 if value > 0 else -1) if size else 0


class Keying:
    def __init__(self, kernel: str, key: str | Iterable[str], bucket: Buckets | None) -> None:
        self._kernel = kernel
        self.names = tuple(
            dict.fromkeys([key] if isinstance(key, str) or not isinstance(key, Iterable) else key)
        )
        if not all(isinstance(name, str) for name in self.names):
            raise Error(f"`key` of {kernel} must list the names of arguments, such as ['n'], not {key!r}.")
        if not isinstance(bucket or {}, Mapping) or not all(map(callable, (bucket or {}).values())):
            raise Error(
                f"`bucket` of {kernel} must map names to functions, such as {{'n': tw.pow2}}, not {bucket!r}."
            )
        self.buckets = dict(bucket or {})
        for name in self.buckets:
            if name not in self.names:
                raise Error(
                    f"`bucket` of {kernel} names {name!r}, which is not in `key`. "
                    f"{did_you_mean(name, self.names)}"
                )

    def actual(self, call: Call) -> Problem:
        """What callbacks see: the key's own values, with no bucketing."""
        problem: Problem = {}
        for name in self.names:
            if name not in call.named:
                raise Error(
                    f"`key` of {self._kernel} names {name!r}, which is no argument. "
                    f"{did_you_mean(name, call.named)}"
                )
            if array := call.arrays.get(name):
                problem |= {name: array.shape, f"{name}.order": array.order}
            else:
                value = call.named[name]
                problem[name] = (
                    plain(value) if isinstance(value, numbers.Real) and math.isfinite(value) else value
                )
        for name in call.open:
            problem[f"{name}.dtype"] = call.arrays[name].dtype
            if (order := call.arrays[name].order) != "C":
                problem[f"{name}.order"] = order
        for name, value in call.named.items():
            if name not in call.arrays and (held := arrays_in(value)):
                dtypes = [str(each.dtype).removeprefix("torch.") for each in held]
                is_listed = len(set(dtypes)) > 1 and len(dtypes) <= _MOST_LISTED_DTYPES
                problem[f"{name}.dtype"] = " ".join(dtypes if is_listed else dict.fromkeys(dtypes))
        return problem | dict(call.modes)

    def layouts(self, call: Call) -> dict[str, tuple[str, str]]:
        """For each array whose axes of 1 leave its order open: the likely one, and the one in `actual`."""
        arrays = {
            name: call.arrays[name] for name in call.open if name not in self.names or name in self.buckets
        }
        likely = {
            name: full_order_of(each.shape, each.strides) for name, each in arrays.items() if 1 in each.shape
        }
        return {
            name: (order, arrays[name].order) for name, order in likely.items() if order != arrays[name].order
        }

    def bucketed(self, actual: Problem) -> Problem:
        problem = dict(actual)
        for name, bucket in self.buckets.items():
            try:
                problem[name] = bucket(actual[name])
            except Exception as error:
                raise Error(
                    f"The bucket of {name} raised {error!r} for {actual[name]!r}. "
                    "It is given the argument's value, or an array's shape."
                ) from error
        try:
            return stored(problem)
        except Error as error:
            raise ArgumentError(f"A `key` argument of {self._kernel} does not fit: {error}") from None


def with_orders(problem: Problem, orders: Mapping[str, str]) -> Problem:
    """As `Keying.actual` writes them: C order is left unsaid, unless the array is in the key."""
    changed = problem | {f"{name}.order": order for name, order in orders.items()}
    unsaid = {f"{name}.order" for name, order in orders.items() if order == "C" and name not in problem}
    return {name: value for name, value in changed.items() if name not in unsaid}


def stored(problem: Problem) -> Problem:
    return {name: plain(_named(value)) for name, value in problem.items()}


def _named(value: Any) -> Any:
    """What stands for a key's value. Every lambda has the same name, and an array's text is its data."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, tuple | list):
        return list(map(_named, value))
    if isinstance(value, dict):
        return {name: _named(item) for name, item in value.items()}
    if (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim:
        return list(value.shape)
    function = getattr(value, "fn", value)  # Triton keeps a function so.
    name = str(getattr(function, "__qualname__", ""))
    if callable(function) and ("<" in name or isinstance(value, functools.partial)):
        from tunewell.toolchain.python_code import code_digest

        return f"{name or 'partial'} {code_digest(value, with_data=False)[:12]}"
    return value


def sizes_of(call: Call, recordable: Collection[str]) -> dict[str, Any]:
    """The actual sizes and numbers, which a measurement records, and the strings that are `recordable`."""
    shapes = {name: list(array.shape) for name, array in call.arrays.items()}
    found = {name: shapes.get(name, _scalar(value, name in recordable)) for name, value in call.named.items()}
    return {name: value for name, value in found.items() if value is not None}


def layout_of(call: Call, recordable: Collection[str]) -> dict[str, Any]:
    """Enough to make arguments like these again. Never an array's contents."""
    layout: dict[str, Any] = {}
    for name, value in call.named.items():
        if array := call.arrays.get(name):
            strides = [stride // max(array.itemsize, 1) for stride in array.strides]
            library = type(value).__module__.partition(".")[0]
            layout[name] = {
                "shape": list(array.shape),
                "strides": strides,
                "dtype": array.dtype,
                "library": library,
            }
        else:
            scalar = _scalar(value, name in recordable)
            layout[name] = scalar if value is None or scalar is not None else {"type": type(value).__name__}
    return layout


def _scalar(value: Any, may_be_text: bool) -> Any:
    if isinstance(value, str):
        return value if may_be_text and len(value) <= 200 and value.isprintable() else None
    return plain(value) if type(value) in SCALARS or isinstance(value, numbers.Real) else None
