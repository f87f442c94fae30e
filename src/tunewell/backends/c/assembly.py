"""The assembly of a C kernel, as a person wants to read it."""

from __future__ import annotations

import re

import numpy as np

from tunewell.backends.c.compilation import entry_point
from tunewell.backends.native.arguments import Binder
from tunewell.backends.native.library import ENTRY_SYMBOL
from tunewell.core.arrays import Array, array_of
from tunewell.core.call import Call
from tunewell.core.errors import Error
from tunewell.core.records import Problem
from tunewell.toolchain.assembly.output import Output, functions_in
from tunewell.toolchain.compiler import CALLER

_GCC_COMMENT = r"(?m)^(?:#| *//)(?!APP|NO_APP).*\n|(?<=\S)\t(?:#|//).*"
_GCC_SPILL = r"(?m)^\t(?:(\S+)\t%(\w+), \S+\t#|(st[rp])\t(\w+), .*\t//).*%sfp.*"
# By how a register's name begins.
_BYTES = {"zmm": 64, "ymm": 32, "xmm": 16, "e": 4, "q": 16, "w": 4, "s": 4}


def entry_for(entry: str, binder: Binder, problem: Problem, language: str) -> str:
    """The entry point of a real call. If `problem` lacks a dtype, one that only names the kernel."""
    names = binder.open
    has_struct = any(each.is_record for each in binder.prototype.arguments)
    if has_struct or any(problem.get(f"{name}.dtype") is None for name in names):
        linkage = 'extern "C" ' * (language == "c++")
        return f'\n#line 1 "{CALLER}"\n{linkage}void *{ENTRY_SYMBOL}(void) {{ return (void *){entry}; }}\n'
    try:
        arrays = {name: array_of(np.empty(1, problem[f"{name}.dtype"]), name) for name in names}
    except (TypeError, ValueError) as error:
        raise Error(f"A dtype of the problem cannot be read ({error}). Write it as 'float32'.") from None
    described: dict[str, Array] = {name: array for name, array in arrays.items() if array is not None}
    return entry_point(entry, binder, Call((), {}, {}, described, open=names), language, ())


def output_of(assembly: str, log: str) -> Output:
    """The assembly without the entry point, which is not the user's code."""
    if "# GNU C" in assembly or "// GNU C" in assembly:
        assembly = without_comments(assembly)
    functions = functions_in(assembly)
    wrapper = next((symbol for symbol in functions if symbol.endswith(ENTRY_SYMBOL)), "")
    kernels = [each for each in functions[wrapper].mentioned if each in functions] if wrapper else []
    if not kernels:
        return Output(assembly, wrapper, log)
    ending = rf"(?:^\s*(?:\.size\s+{wrapper}\b|\.cfi_endproc|\.LFE\d+:|\W+-- End function)[^\n]*\n)+"
    own = rf"(?ms)^{wrapper}:.*?{ending}|^[^\n]*\b{wrapper}\b[^\n]*\n"
    return Output(re.sub(own, "", assembly), kernels[-1], log)


def without_comments(assembly: str) -> str:
    """Only those that mark a spill stay."""
    return re.sub(_GCC_COMMENT, "", re.sub(_GCC_SPILL, _as_clang_says_it, assembly))


def _as_clang_says_it(spill: re.Match[str]) -> str:
    """gcc calls the stack slot of a spilled register `%sfp`."""
    operation, register = spill[1] or spill[3], spill[2] or spill[4]
    size = next((size for start, size in _BYTES.items() if register.startswith(start)), 8)
    if re.search(r"mov(?:ss|l|d)$", operation):
        size = 4
    elif re.search(r"mov(?:sd|q)$", operation):
        size = 8
    instruction = re.sub(_GCC_COMMENT, "", spill[0])
    return f"{instruction}  {'#' if spill[1] else '//'} {size * (2 if operation == 'stp' else 1)}-byte Spill"
