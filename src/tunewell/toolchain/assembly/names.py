"""The names of functions: as the source declares them, and as symbols spell them."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence

from tunewell.core.state import once

_NOT_DECLARED = {"__attribute__", "__declspec", "__launch_bounds__", "__align__", "alignas", "decltype"}
_PARENTHESES = r"\([^()]*\)"


def plain_name(symbol: str) -> str:
    """`ns::square` for `_ZN2ns6squareIfEET_S1_`, and `square` for gcc's clone `square.constprop.0`."""
    mangled = re.match(r"_?(_Z\w+)", symbol)
    if not mangled or not (name := _demangled(mangled[1])):
        return symbol.partition(".")[0] if re.match(r"\w", symbol) else symbol
    name = re.sub(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::|\[abi:\w+\]", "", name)
    name, count = re.sub(r"\boperator(?:\(\)|[^\w(]+?(?= ?<\w|\())", "operator", name), 1
    while count:
        name, count = re.subn(rf"{_PARENTHESES}|<[^<>]*>", "", name)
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


def marked_functions(macro: str, bare_texts: Sequence[str]) -> set[str]:
    """The functions that `macro` stands before, itself or inside another macro, without their scopes."""
    text = "\n".join(bare_texts)
    definitions = re.findall(r"(?m)^#\s?define (\w+) (.*)", text)
    macros = [macro]
    for each in macros:
        macros += [
            name for name, body in definitions if name not in macros and re.search(rf"\b{each}\b", body)
        ]
    code, names = re.sub(r"(?m)^#.*", "", text), set()
    for declaration in re.findall(rf"\b(?:{'|'.join(macros)})\b([^;{{}}]*)", code):
        called = re.findall(r"\b(operator)\b|\b([A-Za-z_]\w*)\s?\(", _outermost(declaration))
        names |= set([name for pair in called if (name := "".join(pair)) not in _NOT_DECLARED][:1])
    return names


def _outermost(declaration: str) -> str:
    """With nothing between its parentheses."""
    count = 1
    while count:
        declaration, count = re.subn(_PARENTHESES, "\0", declaration)
    return declaration.replace("\0", "()")
