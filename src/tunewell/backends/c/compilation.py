"""A source under one set of flags, as a CPU's compiler builds it, and the entry point that is added to it."""

from __future__ import annotations

from collections.abc import Sequence

from tunewell.backends.native.arguments import Binder
from tunewell.backends.native.library import ENTRY_SYMBOL
from tunewell.backends.native.prototype import DOUBLE, VOID, Argument, CType
from tunewell.backends.native.source import SourceText
from tunewell.core.call import Call
from tunewell.core.device import cpu_features
from tunewell.core.records import digest
from tunewell.core.state import lazy
from tunewell.toolchain.compiler import (
    CALLER,
    Compiler,
    Target,
    environment_digest,
    native_flags,
    resolve_target,
)
from tunewell.toolchain.inputs import SystemHeaders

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
    (void)tunewell_slots, (void)tunewell_result;{copies}
#if defined(__cplusplus) || {is_macro}
    {store}{entry}({arguments});
#else
    __typeof__({entry}) *volatile tunewell_kernel = {entry};
    {store}tunewell_kernel({arguments});
#endif
}}
"""
# C++ has no cast to a pointer to rows of unnamed length, but it can work out the conversion itself.
_ROWS = """
struct tunewell_rows {
    void *start;
    template <typename tunewell_row> operator tunewell_row *() const { return (tunewell_row *)start; }
};"""
_COPY = """
    __attribute__((__aligned__(64))) char tunewell_{name}[sizeof({alias})];
    __builtin_memcpy(tunewell_{name}, {slots}, sizeof({alias}));"""


class Compilation:
    """All that the configs with the same flags share. `language` is the one that the target is asked for."""

    def __init__(self, compiler: Compiler, language: str, text: SourceText) -> None:
        self.compiler, self.language, self.text = compiler, language, text

    @lazy
    def flags(self) -> tuple[str, ...]:
        own = [word for word in self.text.flags.words if not word.startswith("-x")]
        return (*native_flags(self.compiler, self.language, own), *own)

    @property
    def flags_without_files(self) -> list[str]:
        return [each for each in self.flags if each not in self.text.flags.values("")]

    @property
    def run_paths(self) -> list[str]:
        return [f"-Wl,-rpath,{folder}" for folder in self.text.flags.shared_library_folders]

    @lazy
    def target(self) -> Target:
        return resolve_target(self.compiler, self.language, self.flags)

    @lazy
    def target_digest(self) -> str:
        return digest(*(self.target.options or [self.target.macros, *sorted(cpu_features())]))

    @lazy
    def system(self) -> SystemHeaders:
        return SystemHeaders(self.text.headers.wanted, self.target.search)

    @property
    def hides_headers(self) -> bool:
        """Whether only the preprocessor can say which headers it reads."""
        return self.text.headers.computed or self.system.computed or not self.target.search

    @lazy
    def digest(self) -> str:
        """All that goes into every config's binary. Lines and paths count only if they can get into it."""
        flags, compiler, target = self.text.flags, self.compiler, self.target
        texts, places = self.text.exact_parts(self.system, self.text.dialect == "fortran")
        run_paths = [flag for flag in flags.words if flag.startswith("-Wl,")]
        return digest(
            digest(*texts, *self.text.headers.names.values()),
            digest(*places, *run_paths, *flags.shared_library_folders),
            digest(*flags.portable, *flags.linked_digests()),
            digest(compiler.fingerprint, compiler.content, target.backend, environment_digest()),
            digest(self.language, self.target_digest, target.macros, self.system.digest),
        )


def result_type(binder: Binder, call: Call) -> CType:
    return binder.type_of(binder.prototype.result, call) or DOUBLE


def entry_point(entry: str, binder: Binder, call: Call, language: str, texts: Sequence[str]) -> str:
    """The function that unpacks the slots and calls `entry`. `texts` define the types of its arguments."""
    arguments, prototype = [], binder.prototype
    used, before, copies = len(prototype.arguments), "", ""
    for position, each in enumerate(prototype.arguments):
        slot, further = f"(tunewell_slots + {position})", f"(tunewell_slots + {used})"
        kind = binder.type_of(each, call)
        if each.is_record:
            copies += _COPY.format(name=each.name, alias=each.alias, slots=further)
            arguments.append(f"*({each.alias} *)tunewell_{each.name}")
        elif each.is_array:
            arguments += [_pointer(each, slot, kind, language), *[further] * bool(each.rank)]
        else:
            arguments.append(_number(each, slot, further, kind, language))
        used += binder.count_further_slots(each, call)
    if any(each.is_record or each.is_opaque for each in prototype.arguments):
        from tunewell.backends.native.layouts import assertions

        before = assertions(prototype.arguments, call, texts, language == "c++") + _ROWS * (language == "c++")
    return before + _ENTRY.format(
        symbol=ENTRY_SYMBOL,
        caller=CALLER,
        copies=copies,
        store=_store(result_type(binder, call), not prototype.result.type, language),
        is_macro=f"defined({entry})" if entry.isidentifier() else 1,
        entry=entry,
        arguments=", ".join(arguments),
    )


def spelling_in(language: str, kind: CType, is_open: bool) -> str:
    """An open type in C++ is taken to be the standard library's complex number, not GNU's."""
    if language == "c++" and is_open and "_Complex" in kind.spelling:
        return f"std::complex<{kind.spelling.split()[0]}>"
    return kind.spelling


def _store(result: CType, is_open: bool, language: str) -> str:
    if result.is_complex:
        is_standard = spelling_in(language, result, is_open).startswith("std::")
        return f"*({'std::complex<double>' if is_standard else 'double _Complex'} *)tunewell_result = "
    if result == VOID:
        return ""
    return "*tunewell_result = (long long)" if result.limits else "*(double *)tunewell_result = (double)"


def _number(argument: Argument, slot: str, further: str, kind: CType | None, language: str) -> str:
    if kind and kind.is_complex:
        if (spelling := spelling_in(language, kind, not argument.type)).startswith("std::"):
            return f"{spelling}(*(const double *){further}, *(const double *)({further} + 1))"
        return f"({spelling})*(const double _Complex *){further}"
    stored = "long long" if argument.type and argument.type.limits else "double"
    cast = f"({kind.spelling})" if kind else f"({argument.alias})" if language == "c++" else ""
    return f"{cast}*(const {stored} *){slot}"


def _pointer(argument: Argument, slot: str, kind: CType | None, language: str) -> str:
    pointer = f"*(void *const *){slot}"
    if language == "c" and (argument.is_opaque or not kind):
        return pointer
    if argument.is_opaque and argument.extents:
        return f"tunewell_rows{{{pointer}}}"
    if kind and not (argument.is_opaque and argument.alias):
        target = spelling_in(language, kind, not argument.type)
    else:
        target = argument.alias or "void"
    return f"({'' if argument.is_output else 'const '}{target} *){pointer}"
