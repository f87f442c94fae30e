"""Checks a call against a C prototype, and writes the entry point that hands its arguments to the kernel."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tunewell.backends.native.library import ENTRY_SYMBOL
from tunewell.backends.native.prototype import DOUBLE, VOID, Argument, CType, Prototype, type_holding
from tunewell.core.arrays import Array, HostArray, array_of, is_tensor
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, Error, did_you_mean
from tunewell.core.expressions import Expression, scope_of
from tunewell.core.pytorch import require_memory
from tunewell.toolchain.compiler import CALLER

_EXACT_IN_A_DOUBLE = 2**53

# Unoptimised, so that the kernel is compiled once and as its own function, not again inside this one.
# In C it calls through a pointer, since gcc drops a direct call that it can prove will only crash.
# A pointer of the wrong type is an error, so the compiler confirms what was read from the prototype.
_ENTRY = """
#line 1 "{caller}"
#ifdef __cplusplus
#define TUNEWELL_BOOL bool
extern "C"
#else
#define TUNEWELL_BOOL _Bool
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
#pragma GCC diagnostic error "-Wint-conversion"
#endif
#ifdef __clang__
__attribute__((__optnone__, __noinline__))
#else
__attribute__((__optimize__("O0")))
#endif
__attribute__((__visibility__("default")))
void {symbol}(const long long *tunewell_slots, long long *tunewell_result) {{
    (void)tunewell_slots, (void)tunewell_result;
#if defined(__cplusplus) || {is_macro}
    {store}{entry}({arguments});
#else
    __typeof__({entry}) *volatile tunewell_kernel = {entry};
    {store}tunewell_kernel({arguments});
#endif
}}
"""


class Binder:
    """Turns arguments into a `Call`, or raises `ArgumentError`. `texts` are the source and its headers."""

    _ARRAYS = "a NumPy array or a CPU tensor"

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

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        named = self._named(args, kwargs)
        arrays = {
            each.name: self._array(each, named[each.name])
            for each in self.prototype.arguments
            if each.is_array
        }
        roles = self._outputs, self._outputs, self.open
        call = Call(
            tuple(named.values()),
            {},
            named,
            arrays,
            *roles,
            is_for_worker=True,
            accumulated=self._accumulated,
        )
        first_of_alias: dict[str, str] = {}
        for each in self.prototype.arguments:
            if not each.is_array:
                self._require_number(each, self.type_of(each, call), named[each.name])
            elif each.alias and not each.is_opaque:
                twin = first_of_alias.setdefault(each.alias, each.name)
                if arrays[twin].dtype != arrays[each.name].dtype or not self.type_of(each, call):
                    raise self._error(
                        each.name,
                        f"is {arrays[each.name].dtype}, which does not fit {each.alias}. "
                        f"Give all arrays of that type one numeric dtype, as {twin} has.",
                    )
        for name, least in self.least_counts(named).items():
            if (count := arrays[name].size) < least:
                raise self._error(
                    name,
                    f"has {count:,} elements, but needs at least {self._sizes[name].text} = {least:,}. "
                    "Pass a larger array, or a smaller size.",
                )
        return call

    def least_counts(self, named: Mapping[str, Any]) -> dict[str, int]:
        """For arguments that `bind` would accept, but for the lengths of arrays."""
        if not self._sizes:
            return {}
        # Python's integers, since NumPy's would wrap round in `m * n`.
        scope = scope_of(
            {
                each.name: _sized(self._described(each, named[each.name]))
                if each.is_array
                else _python_number(named[each.name])
                for each in self._in_sizes
            }
        )
        counts = {name: size(scope) for name, size in self._sizes.items()}
        for name, count in counts.items():
            if type(count) is not int and not (isinstance(count, numbers.Real) and math.isfinite(count)):
                raise Error(
                    f"The size {self._sizes[name].text!r} of {name} is {count!r}. It must be a number."
                )
        return {name: max(0, math.ceil(count)) for name, count in counts.items()}

    def type_of(self, argument: Argument, call: Call) -> CType | None:
        """An open type is that of the arrays which share its name."""
        if argument.type or argument.is_opaque:
            return argument.type
        twins = (each for each in self.prototype.arguments if each.is_array and each.alias == argument.alias)
        return next((type_holding(call.arrays[each.name].dtype) for each in twins), None)

    def values(self, call: Call) -> list[int | float | str]:
        """What goes in each slot. An array is given by its name, and an open number travels as a double."""
        return [
            each.name if each.is_array else int(value) if each.type and each.type.limits else float(value)
            for each, value in zip(self.prototype.arguments, call.args, strict=True)
        ]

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
        if not (order := _dense_order(array)):
            raise self._error(name, "is not contiguous and aligned. Pass a C-contiguous copy of it.")
        if order != "C" and name not in self._key:
            raise self._error(
                name, "is in Fortran order. Pass a C-contiguous copy of it, or name it in `key`."
            )
        if argument.is_output and not array.is_writable:
            raise self._error(
                name, "is an output, but is read-only. Pass a writable array, or make the pointer `const`."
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
        limits = kind.limits if kind else None
        try:
            number = _python_number(value)
        except TypeError:
            raise self._error(
                argument.name, f"must be a number, not {type(value).__name__}. Pass an int or a float."
            ) from None
        if argument.type is None and isinstance(number, int) and abs(number) > _EXACT_IN_A_DOUBLE:
            raise self._error(
                argument.name,
                f"is over 2**53, too large for the open type {argument.alias}. Give `signature=`.",
            )
        if limits and not isinstance(number, int):
            raise self._error(argument.name, f"must be a whole number, not {value!r}. Pass an int.")
        least, most = limits or (-(kind or DOUBLE).largest, (kind or DOUBLE).largest)
        if not least <= number <= most and (isinstance(number, int) or math.isfinite(number)):
            raise self._error(
                argument.name,
                f"overflows its type, {(kind or DOUBLE).dtype}. Pass a value from {least} to {most}.",
            )

    def _error(self, name: str, fault: str) -> ArgumentError:
        return ArgumentError(f"The argument {name} of {self._kernel} {fault}")


def _dense_order(array: Array) -> str:
    """`C` or `F`. Empty if it has gaps, or is not aligned."""
    if isinstance(array, HostArray):
        flags = array.view.flags
        return "" if not flags.aligned else "C" if flags.c_contiguous else "F" if flags.f_contiguous else ""
    return array.order if array.is_dense and array.order in ("C", "F") else ""


def _sized(array: Array) -> object:
    return array.view if isinstance(array, HostArray) else array


def _python_number(value: Any) -> int | float:
    if type(value) is int:
        return value
    if isinstance(value, float | np.floating):
        return float(value)
    if getattr(value, "shape", None) == () and isinstance(item := value.item(), int | float):
        return item
    if getattr(value, "ndim", 0):
        raise TypeError
    return operator.index(value)


def result_type(binder: Binder, call: Call) -> CType:
    return binder.type_of(binder.prototype.result, call) or DOUBLE


def entry_point(entry: str, binder: Binder, call: Call, language: str) -> str:
    """The function that unpacks the slots and calls `entry`."""
    result = result_type(binder, call)
    store = (
        ""
        if result == VOID
        else "*tunewell_result = (long long)"
        if result.limits
        else "*(double *)tunewell_result = (double)"
    )
    arguments = [
        _unpacked(each, f"(tunewell_slots + {position})", binder.type_of(each, call), language)
        for position, each in enumerate(binder.prototype.arguments)
    ]
    return _ENTRY.format(
        symbol=ENTRY_SYMBOL,
        caller=CALLER,
        store=store,
        is_macro=f"defined({entry})" if entry.isidentifier() else 1,
        entry=entry,
        arguments=", ".join(arguments),
    )


def _unpacked(argument: Argument, slot: str, kind: CType | None, language: str) -> str:
    if not argument.is_array:
        stored = "long long" if argument.type and argument.type.limits else "double"
        cast = f"({kind.spelling})" if kind else f"({argument.alias})" if language == "c++" else ""
        return f"{cast}*(const {stored} *){slot}"
    pointer = f"*(void *const *){slot}"
    if argument.is_opaque and language == "c":
        return pointer
    target = (
        kind.spelling if kind and not (argument.is_opaque and argument.alias) else argument.alias or "void"
    )
    if language == "c++" and not argument.type and "_Complex" in target:
        target = f"std::complex<{target.split()[0]}>"
    return f"({'' if argument.is_output else 'const '}{target} *){pointer}"
