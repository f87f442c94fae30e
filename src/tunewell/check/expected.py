"""The right result of a run, which may be containers and objects of numbers, and how another differs."""

from __future__ import annotations

import math
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tunewell.check.closeness import Numbers, Precision
from tunewell.check.values import Values, dtype_of, is_float, on_host, values_of
from tunewell.core.arrays import DEEPEST, array_of, fields_of, is_stateless, items_of
from tunewell.core.errors import Error


class Mismatch(Exception):
    """`reason` may be stored and shipped. Only `detail` quotes the caller's data."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Pair(NamedTuple):
    """Some numbers of a result, beside the right ones."""

    label: str
    right: Numbers
    got: Values
    dtype: str | None


class Expected:
    """A private copy of one output's right value. `before` is what the output held before the run."""

    def __init__(
        self,
        value: Any,
        precision: Precision,
        before: Any = None,
        is_own: bool = False,
        depth: int = 0,
        met: set[int] | None = None,
    ) -> None:
        if depth > DEEPEST:
            raise Error(f"A result is nested over {DEEPEST} deep. Compare it with `check=`.")
        self.numbers: Numbers | None = None
        self._parts: dict[Any, Expected] | None = None
        self._other: Any = _ANYTHING
        met = set() if met is None else met
        if (values := values_of(value)) is not None:
            self.numbers = Numbers(values, dtype_of(value), precision, values_of(before), is_own)
        elif (parts := _parts(value)) is None:
            self._other = value.copy() if isinstance(value, np.ndarray | set) else value
        elif id(value) not in met:  # One that holds itself is compared where it was first met.
            earlier = _parts(before) or {}
            met.add(id(value))
            self._kept = value  # Or another object could get its id.
            self._parts = {
                key: Expected(part, precision, earlier.get(key), False, depth + 1, met)
                for key, part in parts.items()
            }

    def leaves(self) -> Iterator[Numbers]:
        yield from [self.numbers] if self.numbers else ()
        for part in (self._parts or {}).values():
            yield from part.leaves()

    def mismatch(self, got: Any, name: str) -> Mismatch | None:
        """What is wrong with `got`, if anything."""
        try:
            for label, right, values, dtype in self.pairs(got, name):
                if (wrong := right.first_wrong(values, dtype)) is not None:
                    return _worded(name, Pair(label, right, values, dtype), wrong)
        except Mismatch as mismatch:
            return Mismatch(f"{name} {mismatch.reason}", mismatch.detail)
        return None

    def pairs(self, got: Any, label: str) -> Iterator[Pair]:
        """Each array and number in `got`. Raises `Mismatch` where anything else about it differs."""
        if self.numbers:
            if (values := values_of(got)) is None:
                raise Mismatch("lacks its numbers", f"{label} is {_short(got)}, where numbers were expected")
            yield Pair(label, *_in_one_shape(self.numbers, values, label), dtype_of(got))
        elif self._parts is not None:
            if (parts := _parts(got)) is None or parts.keys() != self._parts.keys():
                expected = f"where {len(self._parts)} items were expected"
                raise Mismatch("has other items", f"{label} is {_short(got)}, {expected}")
            for key, part in self._parts.items():
                yield from part.pairs(parts[key], f"{label}[{key!r}]")
        elif self._other is not _ANYTHING and not _same(got, self._other):
            raise Mismatch("has another value", f"{label} is {_short(got)}, not {_short(self._other)}")


_ANYTHING = object()


def _in_one_shape(right: Numbers, got: Values, label: str) -> tuple[Numbers, Values]:
    """A reference may give one number for a whole array, or the same elements in a flat one."""
    shape, wanted = tuple(got.shape), tuple(right.values.shape)
    if not wanted and shape:
        return right.spread_over(shape), got
    is_alike = min(len(shape), len(wanted)) <= 1 or _squeezed(shape) == _squeezed(wanted)
    if math.prod(shape) != right.size or not is_alike:
        raise Mismatch("has another shape", f"{label} has the shape {shape}, not {wanted}")
    return right, got


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _worded(name: str, pair: Pair, wrong: int) -> Mismatch:
    label, right, got, dtype = pair
    index = ", ".join(map(str, np.unravel_index(wrong, tuple(got.shape))))
    place = f"{label}[{index}]" if index else label
    have, want = (on_host(each.reshape(-1)[wrong : wrong + 1])[0] for each in (got, right.values))
    limits = right.limits(dtype)
    allowed = f" (rtol={limits.rtol:g}, atol={limits.atol:.3g})" if is_float(dtype or right.dtype) else ""
    # The keys of a dict inside the result may be the caller's data too.
    return Mismatch(
        f"{place if label == name else name} has the wrong value", f"{place} is {have}, not {want}{allowed}"
    )


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if is_stateless(value):
        return None
    if isinstance(value, Mapping):
        return value
    if (items := items_of(value)) is not None:
        return items
    if (array := array_of(value, "a result")) and array.view.dtype.names:
        return {name: array.view[name] for name in array.view.dtype.names}
    if array and array.view.ndim and array.view.dtype.kind in "biufc":
        return dict(enumerate(array.view))
    return None if _has_equality(value) else fields_of(value) or None


def _has_equality(value: Any) -> bool:
    return any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])


def _same(got: Any, want: Any) -> bool:
    is_code = isinstance(want, types.FunctionType | types.MethodType | types.BuiltinFunctionType)
    if is_code or type(want) is object or not (_has_equality(want) or is_stateless(want)):
        return type(got) is type(want)  # There is nothing more to compare.
    try:
        return bool(np.array_equal(got, want) if isinstance(want, np.ndarray) else np.all(got == want))
    except (TypeError, ValueError, RuntimeError):
        return False


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
