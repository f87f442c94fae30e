"""Checks a call against a C prototype, and lays its arguments out in slots."""

from __future__ import annotations

import math
import numbers
import operator
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tunewell.backends.native.prototype import DOUBLE, Argument, CType, Prototype, type_holding
from tunewell.core.arrays import Array, HostArray, array_of, is_tensor
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, Error, did_you_mean
from tunewell.core.expressions import Expression, scope_of
from tunewell.core.pytorch import require_memory

_EXACT_IN_A_DOUBLE = 2**53
MOST_RECORD_BYTES = 2048  # For all the structs of one call. The launcher and a GPU's driver have little room.

# The extents that are declared for each array, the slowest axis first. One that is not known is None.
Shapes = Mapping[str, Sequence[Expression | None]]


class Binder:
    """Turns arguments into a `Call`, or raises `ArgumentError`. `texts` are the source and its headers."""

    _ARRAYS = "a NumPy array or a CPU tensor"
    _ORDER, _IN_ORDER = "C", "a C-contiguous copy of it"
    _AS_INPUT = "make the pointer `const`"
    _OPEN_NUMBER = DOUBLE  # What a number may be whose type is not known until a config is built.

    def __init__(
        self,
        kernel: str,
        prototype: Prototype,
        sizes: Mapping[str, Expression],
        key: Collection[str],
        texts: Iterable[str],
    ) -> None:
        self._key = key
        self._kernel, self.prototype, self._sizes = kernel, prototype, sizes
        self.names = [each.name for each in prototype.arguments]
        arrays = [each for each in prototype.arguments if each.is_array]
        self._outputs = tuple(each.name for each in arrays if each.is_output)
        self._accumulated = self._outputs if any("atomic" in text for text in texts) else ()
        self.open = tuple(
            each.name for each in arrays if each.type is None
        )  # Their dtypes are the caller's choice.
        for name, size in sizes.items():
            if name not in (known := [each.name for each in arrays]):
                raise Error(
                    f"`sizes` names {name!r}, which is no array of {kernel}. {did_you_mean(name, known)}"
                )
            size.require_names(self.names)
        # What `bind` finds depends on the values of these, beyond what the launcher checks by itself.
        self.watched = {name for size in sizes.values() for name in size.names}
        self._in_sizes = [each for each in prototype.arguments if each.name in self.watched]
        self.integers = {each.name for each in prototype.arguments if _is_integer(each)}
        self.watched |= {each.name for each in arrays if len(each.extents) > 1}
        extents = " ".join(text for each in arrays for text in each.extents)
        self.watched |= self.integers.intersection(re.findall(r"\w+", extents) if extents else ())
        self.shapes = self.shapes_of({each.name: each.extents for each in arrays})

    def shapes_of(self, extents: Mapping[str, Sequence[str]], defines: Sequence[str] = ()) -> Shapes:
        """From each array's extents in C, which may use these macros."""
        if not any(extents.values()):
            return {}
        from tunewell.backends.native.layouts import extent_of

        known = self.integers & self.watched
        return {
            name: [extent_of(text, known, defines) for text in texts]
            for name, texts in extents.items()
            if texts
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        named = self._named(args, kwargs)
        arrays = {
            each.name: self._array(each, named[each.name])
            for each in self.prototype.arguments
            if each.is_array and not self._is_null(each, named[each.name])
        }
        roles = [
            tuple(filter(arrays.__contains__, each)) for each in (self._outputs, self._outputs, self.open)
        ]
        # A kernel does other work, or crashes, with a null pointer. So such a call is another problem.
        nulls = {f"{name}.dtype": None for name, value in named.items() if value is None}
        call = Call(
            tuple(named.values()),
            {},
            named,
            arrays,
            outputs=roles[0],
            declared=roles[1],
            open=roles[2],
            is_for_worker=True,
            accumulated=self._accumulated,
            modes=nulls,
        )
        first_of_alias: dict[str, str] = {}
        for each in self.prototype.arguments:
            if each.is_record:
                self._require_record(each, named)
            elif not each.is_array:
                self._require_number(each, self.type_of(each, call), named[each.name])
            elif each.alias and not each.is_opaque and each.name in arrays:
                twin = first_of_alias.setdefault(each.alias, each.name)
                if arrays[twin].dtype != arrays[each.name].dtype or not self.type_of(each, call):
                    raise self._error(
                        each.name,
                        f"is {arrays[each.name].dtype}, which does not fit {each.alias}. "
                        f"Give all arrays of that type one numeric dtype, as {twin} has.",
                    )
        self.require_room(call, self.shapes)
        return call

    def require_room(self, call: Call, shapes: Shapes) -> None:
        """Raises `ArgumentError` if an array is too short for `sizes`, or does not fit `shapes`."""
        for name, text, least in self._needs(call.named, shapes):
            if name not in call.arrays and least:
                raise self._error(
                    name,
                    f"is None, but must be an array of at least {text} = {least:,} elements. To let it be "
                    f"null, write its size as '0 if {name} is None else {text}'.",
                )
            if name in call.arrays and (count := call.arrays[name].size) < least:
                raise self._error(
                    name,
                    f"has {count:,} elements, but needs at least {text} = {least:,}. "
                    "Pass a larger array, or a smaller size.",
                )

    def least_counts(self, named: Mapping[str, Any], shapes: Shapes) -> dict[str, int]:
        """For arguments that `bind` would accept, but for the lengths and shapes of arrays."""
        counts: dict[str, int] = {}
        for name, _, least in self._needs(named, shapes):
            counts[name] = max(least, counts.get(name, 0))
        return counts

    def _needs(self, named: Mapping[str, Any], shapes: Shapes) -> Iterator[tuple[str, str, int]]:
        """An array's name, the text of a size that it must have, and the value of that size."""
        if self._sizes:
            yield from self._needs_of_sizes(named)
        if shapes:
            yield from self._needs_of_shapes(named, shapes)

    def _needs_of_sizes(self, named: Mapping[str, Any]) -> Iterator[tuple[str, str, int]]:
        # Python's integers, since NumPy's would wrap round in `m * n`.
        scope = scope_of({each.name: self._sized(each, named[each.name]) for each in self._in_sizes})
        for name, size in self._sizes.items():
            count: Any = size(scope)
            is_number = type(count) is int or (isinstance(count, numbers.Real) and math.isfinite(count))
            if not is_number:
                raise Error(f"The size {size.text!r} of {name} is {count!r}. It must be a number.")
            yield name, size.text, max(0, math.ceil(count))

    def _needs_of_shapes(self, named: Mapping[str, Any], shapes: Shapes) -> Iterator[tuple[str, str, int]]:
        scope = scope_of({name: int(named[name]) for name in self.integers & self.watched})
        for each in self.prototype.arguments:
            if (declared := shapes.get(each.name)) and named[each.name] is not None:
                lengths = [None if extent is None else max(0, int(extent(scope))) for extent in declared]
                if len(lengths) > 1:
                    self._require_shape(each, self._described(each, named[each.name]), lengths)
                if None not in lengths:
                    text = " * ".join(f"({e.text})" if " " in e.text else e.text for e in declared if e)
                    yield each.name, text, math.prod(length or 0 for length in lengths)

    def _require_shape(self, argument: Argument, array: Array, lengths: Sequence[int | None]) -> None:
        """An array of the declared rank must have the declared rows. Any other counts as flat memory."""
        step = -1 if array.order == "F" or (self._ORDER == "F" and _is_in_order(array, "F")) else 1
        inner = list(zip(array.shape[::step], lengths, strict=False))[1:]
        if len(array.shape) == len(lengths) and array.size and any(b not in (None, a) for a, b in inner):
            wanted = ", ".join("any" if length is None else str(length) for length in lengths[::step])
            raise self._error(
                argument.name,
                f"has the shape {array.shape}, but is declared as ({wanted}). Pass an array of that shape, "
                "or sizes that match it.",
            )

    def _sized(self, argument: Argument, value: Any) -> object:
        """What an expression in `sizes` sees."""
        if type(value) is int or value is None or argument.is_record:
            return value
        if not argument.is_array:
            return python_number(value)
        array = self._described(argument, value)
        return array.view if isinstance(array, HostArray) else array

    def type_of(self, argument: Argument, call: Call) -> CType | None:
        """An open type is that of the arrays which share its name."""
        if argument.type or argument.is_opaque or argument.is_record:
            return argument.type
        twins = (each.name for each in self.prototype.arguments if each.alias == argument.alias)
        return next((type_holding(call.arrays[name].dtype) for name in twins if name in call.arrays), None)

    def values(self, call: Call) -> list[int | float | str]:
        """One slot for each argument, and then the further slots of each.

        An array is given by its name, and an open number travels as a double.
        """
        values: list[int | float | str] = []
        for each, value in zip(self.prototype.arguments, call.args, strict=True):
            if each.is_array or each.is_record:
                values.append(each.name if each.name in call.arrays else 0)
            else:
                values.append(int(value) if _is_integer(each) else float(python_number(value).real))
        return values + [
            slot for each in self.prototype.arguments for slot in self._further_slots(each, call)
        ]

    def count_further_slots(self, argument: Argument, call: Call) -> int:
        """For what does not fit in one slot: an assumed shape, a struct, or a number that may be complex."""
        if argument.is_record:
            return -(-int(call.named[argument.name].nbytes) // 8)
        return (
            argument.rank if argument.is_array else 0 if argument.type and not argument.type.is_complex else 2
        )

    def _further_slots(self, argument: Argument, call: Call) -> Sequence[int | float]:
        if not (count := self.count_further_slots(argument, call)):
            return ()
        value = call.named[argument.name]
        if argument.is_array:
            return [0] * count if value is None else call.arrays[argument.name].shape
        if argument.is_record:
            return struct.unpack(f"{count}Q", value.tobytes().ljust(8 * count, b"\0"))
        number = complex(python_number(value))
        return number.real, number.imag

    def _is_null(self, argument: Argument, value: Any) -> bool:
        if value is None and argument.extents and argument.name not in self._sizes:
            raise self._error(
                argument.name,
                "is None, but is declared with an extent. Pass an array. To let it be null, add "
                f"sizes={{{argument.name!r}: 0}}.",
            )
        return value is None

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.names, args, strict=False))
        usage = f"Call it as {self._kernel}({', '.join(self.names)})."
        for name in kwargs:
            if name in named or name not in self.names:
                fault = "was given twice" if name in named else "is not one of its arguments"
                raise ArgumentError(f"{self._kernel}: {name!r} {fault}. {usage}")
        if len(args) + len(kwargs) != len(self.names):
            raise ArgumentError(
                f"{self._kernel} takes {len(self.names)} arguments, not {len(args) + len(kwargs)}. {usage}"
            )
        named |= kwargs
        return {name: named[name] for name in self.names}

    def _array(self, argument: Argument, value: Any) -> Array:
        name = argument.name
        if is_tensor(value):
            require_memory(value, f"The argument {name} of {self._kernel}")
            if value.requires_grad:
                raise self._error(
                    name, "requires a gradient, which C code does not track. Pass `.detach()` of it."
                )
            if value.is_neg() or value.is_conj():
                raise self._error(
                    name, "is lazily negated or conjugated. Pass `.resolve_neg().resolve_conj()` of it."
                )
        array = self._described(argument, value)
        if not self._holds(argument, array):
            assert argument.type is not None
            wanted = argument.type.dtype
            raise self._error(name, f"must be {wanted}, but is {array.dtype}. Convert it to {wanted}.")
        if isinstance(array, HostArray) and (array.view.dtype.hasobject or not array.view.dtype.isnative):
            raise self._error(
                name, f"has the dtype {array.dtype}, which C cannot read. Convert it to plain numbers."
            )
        if argument.rank and len(array.shape) != argument.rank:
            raise self._error(name, f"has the shape {array.shape}. Pass an array of rank {argument.rank}.")
        if not _is_in_order(array, self._ORDER):
            if not _is_in_order(array, other := "F" if self._ORDER == "C" else "C"):
                raise self._error(name, f"is not contiguous and aligned. Pass {self._IN_ORDER}.")
            if argument.rank or name not in self._key:
                order, also = (
                    "C" if other == "C" else "Fortran",
                    "" if argument.rank else ", or name it in `key`",
                )
                raise self._error(name, f"is in {order} order. Pass {self._IN_ORDER}{also}.")
        if argument.is_output and not array.is_writable:
            raise self._error(
                name, f"is an output, but is read-only. Pass a writable array, or {self._AS_INPUT}."
            )
        return array

    def _described(self, argument: Argument, value: Any) -> Array:
        if (array := array_of(value, argument.name)) is None:
            raise self._error(
                argument.name, f"must be an array, not {type(value).__name__}. Pass {self._ARRAYS}."
            )
        return array

    def _holds(self, argument: Argument, array: Array) -> bool:
        wanted = argument.type
        return (
            not wanted or array.dtype == wanted.dtype or (wanted.spelling, array.dtype) == ("char", "uint8")
        )

    def _require_number(self, argument: Argument, kind: CType | None, value: Any) -> None:
        kind = kind or self._OPEN_NUMBER
        try:
            if isinstance(number := python_number(value), complex) and not kind.is_complex:
                raise TypeError
        except TypeError:
            raise self._error(
                argument.name, f"must be a number, not {type(value).__name__}. Pass an int or a float."
            ) from None
        if argument.type is None and isinstance(number, int) and abs(number) > _EXACT_IN_A_DOUBLE:
            raise self._error(
                argument.name,
                f"is over 2**53, too large for the open type {argument.alias}. Give `signature=`.",
            )
        if kind.limits and not isinstance(number, int):
            raise self._error(argument.name, f"must be a whole number, not {value!r}. Pass an int.")
        least, most = kind.limits or (-kind.largest, kind.largest)
        for part in number.real, number.imag:
            if not least <= part <= most and (isinstance(part, int) or math.isfinite(part)):
                raise self._error(
                    argument.name, f"overflows its type, {kind.dtype}. Pass a value from {least} to {most}."
                )

    def _require_record(self, argument: Argument, named: Mapping[str, Any]) -> None:
        """Its layout is for the compiler to confirm."""
        if not isinstance(value := named[argument.name], np.void) or not value.dtype.names:
            raise self._error(
                argument.name,
                f"is the struct `{argument.alias}`, so it must be a NumPy structured scalar, not "
                f"{type(value).__name__}. Pass np.array((...), dtype)[()], with np.dtype([...], align=True).",
            )
        if sum(each.nbytes for each in named.values() if isinstance(each, np.void)) > MOST_RECORD_BYTES:
            raise self._error(
                argument.name, f"makes the structs over {MOST_RECORD_BYTES:,} bytes in all. Take a pointer."
            )

    def _error(self, name: str, fault: str) -> ArgumentError:
        return ArgumentError(f"The argument {name} of {self._kernel} {fault}")


def _is_in_order(array: Array, order: str) -> bool:
    """Whether it is aligned, has no gaps, and is in the order `C` or `F`. A vector is in both."""
    if isinstance(array, HostArray):
        flags = array.view.flags
        return flags.aligned and (flags.c_contiguous if order == "C" else flags.f_contiguous)
    return array.is_dense and array.order == order


def _is_integer(argument: Argument) -> bool:
    return not argument.is_array and bool(argument.type and argument.type.limits)


def python_number(value: Any) -> int | float | complex:
    """Raises `TypeError` if it is no number."""
    if type(value) is int:
        return value
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, complex | np.complexfloating):
        return complex(value)
    if getattr(value, "shape", None) == () and isinstance(item := value.item(), int | float | complex):
        return item
    if getattr(value, "ndim", 0):
        raise TypeError
    return operator.index(value)
