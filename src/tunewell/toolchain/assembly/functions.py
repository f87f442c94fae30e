"""Splits PTX, or the assembly of gcc and clang for any processor, into functions, and names them."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tunewell.core.state import once

INDIRECT = "(through a pointer)"

_SYMBOL = r"[A-Za-z_$][\w$.]*"
_PTX_FUNCTION = rf"(?ms)^[^\n/]*?\.(?:entry|func)\s+(?:\([^)]*\)\s*)?({_SYMBOL})[^;{{]*?^\{{$(.*?)^\}}$"
_PTX_CALL = r"(?:@\S+\s+)?call(?:\.uni)?\s+(?:\([^)]*\)\s*,\s*)?([%\w$.]+)"
_CALL = r"(?:callq?|bl|blr|blra\w*|jal|tail)\s"
_JUMP = r"(?:j[a-z]+|b|b\.\w+)\s"  # A tail call, if it goes to a function.

PARENTHESES = r"\([^()]*\)"


class Routine(NamedTuple):
    instructions: list[str]
    callees: list[str]
    text: str  # With its comments and directives.

    @property
    def mentioned(self) -> list[str]:
        return re.findall(_SYMBOL, "\n".join(self.instructions))


def is_ptx(assembly: str) -> bool:
    return re.search(r"(?m)^\.target sm_", assembly) is not None


def is_amdgpu(assembly: str) -> bool:
    return ".amdgcn_target" in assembly


def functions_in(assembly: str) -> dict[str, Routine]:
    return dict(_of_ptx(assembly) if is_ptx(assembly) else _of_gnu(assembly))


def reached(functions: Mapping[str, Routine], entry: str) -> dict[str, Routine]:
    """`entry`, and all that it calls or takes the address of, however deep. Without one, all."""
    if entry not in functions:
        return dict(functions)
    order, seen = [entry], {entry}
    for symbol in order:
        found = [each for each in dict.fromkeys(functions[symbol].mentioned) if each in functions]
        order += [each for each in found if each not in seen]
        seen.update(found)
    return {symbol: functions[symbol] for symbol in order}


def _of_ptx(assembly: str) -> Iterator[tuple[str, Routine]]:
    for symbol, text in re.findall(_PTX_FUNCTION, assembly):
        statements = re.sub(r"(?m)//.*|^[\w$]+:|^\s*\.loc\b.*|^\s*[{}]", "", text).split(";")
        instructions = [
            " ".join(words) for each in statements if (words := each.split()) and words[0][0] != "."
        ]
        calls = [call[1] for each in instructions if (call := re.match(_PTX_CALL, each))]
        yield symbol, Routine(instructions, [INDIRECT if each[0] == "%" else each for each in calls], text)


def _of_gnu(assembly: str) -> Iterator[tuple[str, Routine]]:
    data = set(re.findall(rf"\.type\s+({_SYMBOL}),\s*[@%](?!function)", assembly))
    # Mach-O has no `.type`, and its local labels begin with L, not with a dot.
    local = "" if ".type" in assembly else "(?![Ll])"
    parts = re.split(rf"(?m)^{local}({_SYMBOL}):", assembly.partition(".amdgpu_metadata")[0])
    texts = {
        symbol: text for symbol, text in zip(parts[1::2], parts[2::2], strict=True) if symbol not in data
    }
    on_gpu = is_amdgpu(assembly)
    for symbol, text in texts.items():
        lines = re.sub(r"(?m)(?:^|\s)(?:#+\s|;|//).*", "", text).splitlines()
        instructions = [" ".join(line.split()) for line in lines if re.match(r"\s+[a-z{]", line)]
        if instructions:
            calls = _amdgpu_calls(instructions, data) if on_gpu else _cpu_calls(instructions)
            yield symbol, Routine(instructions, list(calls), text)
    # gcc folds functions that are the same into one.
    for alias, symbol in re.findall(rf"(?m)^\s+\.set\s+({_SYMBOL}),\s*({_SYMBOL})$", assembly):
        if symbol in texts and not on_gpu:
            yield alias, Routine([f"jmp {symbol}"], [], "")


def _cpu_calls(instructions: list[str]) -> Iterator[str]:
    for each in instructions:
        is_call, target = re.match(_CALL, each), re.search(rf"\s\*?({_SYMBOL})(?:@\w+(?:\(%rip\))?)?$", each)
        if is_call:
            yield target[1] if target and not each.startswith("blr") else INDIRECT
        elif target and re.match(_JUMP, each) and not re.match(r"LBB|L\d", target[1]):
            # The rarely used part of a function has a symbol of its own.
            yield from [] if ".cold" in target[1] else [target[1]]


def _amdgpu_calls(instructions: list[str], data: set[str]) -> Iterator[str]:
    """A callee's address is put in registers, perhaps long before the call."""
    text = "\n".join(instructions)
    addresses = re.findall(rf"(?<![\w.])({_SYMBOL})@(?:gotpc)?rel(?:32@lo|64)", text)
    callees = [each for each in addresses if each not in data]
    yield from callees or [INDIRECT] * ("s_swappc" in text)


def plain_name(symbol: str) -> str:
    """`ns::square` for `_ZN2ns6squareIfEET_S1_`, and `square` for gcc's clone `square.constprop.0`."""
    mangled = re.match(r"_?(_Z\w+)", symbol)
    if not mangled or not (name := _demangled(mangled[1])):
        return symbol.partition(".")[0] if re.match(r"\w", symbol) else symbol
    name = re.sub(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::|\[abi:\w+\]", "", name)
    name, count = re.sub(r"\boperator(?:\(\)|[^\w(]+?(?= ?<\w|\())", "operator", name), 1
    while count:
        name, count = re.subn(rf"{PARENTHESES}|<[^<>]*>", "", name)
    return re.sub(r"( const| volatile| &+)+$", "", name).split()[-1]


def _demangled(symbol: str) -> str:
    library = _cpp_library()
    if not library or not (text := library.__cxa_demangle(symbol.encode(), None, None, None)):
        return ""
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


@once
def _cpp_library() -> ctypes.CDLL | None:
    """NumPy needs one too, so it is there."""
    for name in "libstdc++.so.6", "libc++abi.so.1", "libc++abi.dylib":
        try:
            library = ctypes.CDLL(name)
            library.__cxa_demangle.restype = ctypes.c_void_p
        except (OSError, AttributeError):
            continue
        return library
    return None
