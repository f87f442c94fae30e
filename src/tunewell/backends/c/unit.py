"""What the compiler is given: the config as macros, the source, and an entry point of one fixed form."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping
from typing import Any

from tunewell.backends.c.arguments import Binder
from tunewell.backends.c.prototype import Argument
from tunewell.backends.c.slots import ENTRY_SYMBOL
from tunewell.backends.c.types import DOUBLE, VOID, CType
from tunewell.core.call import Call
from tunewell.core.domain import Parameter
from tunewell.core.errors import Error
from tunewell.core.records import plain
from tunewell.toolchain.hint_marks import Dialect, hint_mark
from tunewell.toolchain.scratch import CALLER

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


def macros(
    values: Mapping[str, Any], parameters: Mapping[str, Parameter], dialect: Dialect = "c"
) -> list[str]:
    """`NAME=text` for each value. A None that is no hint leaves its macro undefined."""
    defined = []
    for name, value in sorted(values.items()):
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise Error(f"{name!r} cannot be the name of a C macro. Use letters, digits and underscores.")
        hint = parameters[name].hint if name in parameters else None
        if (text := hint_mark(hint, value, dialect) if hint else _spelling(value, dialect)) is not None:
            if re.search(r"[\n\r\0]", text):
                raise Error(f"The value of {name} has a line break, which a C macro cannot hold. Remove it.")
            defined.append(f"{name}={text}")
    return defined


def _spelling(value: Any, dialect: Dialect) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        if dialect == "cuda":  # NVRTC lacks the builtins.
            return f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"
        return '__builtin_nan("")' if math.isnan(value) else f"({'-' if value < 0 else ''}__builtin_inf())"
    value = plain(value)
    if isinstance(value, list):
        return ", ".join(str(_spelling(item, dialect)) for item in value)
    return None if value is None else str(int(value) if isinstance(value, bool) else value)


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
