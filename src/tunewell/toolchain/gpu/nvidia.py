"""What NVRTC and nvcc have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence

from tunewell.core.errors import BuildError, Error
from tunewell.toolchain.gpu.protocol import DeviceCode, Unit
from tunewell.toolchain.inputs import ALWAYS, INLINE_ALWAYS, with_macros_of

_DECLARATION_BREAK = re.compile(r"((?m:^[ \t]*#(?:.*\\\n)*.*)|//.*|/\*[\s\S]*?\*/|[;{}])")
_INLINE_WORDS = ("inline", "__inline__", "__inline", "__forceinline__")
_INLINE_WORD = rf"\b(?:{'|'.join(_INLINE_WORDS)})\b"


def require_arch(arch: str, known: Collection[int], label: str) -> None:
    number = re.fullmatch(r"sm_([0-9]{2,3})([af]?)", arch)
    has_suffix = number and int(number[1]) >= {"": 0, "a": 90, "f": 100}[number[2]]
    if not number or not has_suffix or int(number[1]) not in known:
        raise Error(
            f"{label} cannot build for the arch {arch!r}. Choose from "
            f"{', '.join(f'sm_{each}' for each in sorted(known))}, or name another "
            "toolkit with `compiler=`."
        )


def own_flags(flags: Sequence[str]) -> list[str]:
    """The user's, with a standard. There is only one kind of folder for headers."""
    standard = [] if any(flag.startswith(("-std", "--std")) for flag in flags) else ["--std=c++17"]
    return [*standard, *(re.sub(r"^-(?:isystem|iquote|idirafter)(?=/)", "-I", flag) for flag in flags)]


def count_constants(defines: Sequence[str], counts: Collection[str]) -> list[str]:
    """nvcc expands no macro in `#pragma unroll U`, but finds a constant that is declared before the macro."""
    pairs = [each.partition("=")[::2] for each in defines]
    lines = [f"constexpr int {name} = {text};" for name, text in pairs if name in counts and text.isdecimal()]
    return ["#if defined(__NVCC__) && !defined(__CUDACC_RTC__)", *lines, "#endif"] if lines else []


def already_inline(name: str, code: str) -> set[bool]:
    """For the functions of some bare code that the hint `name` marks: whether they say `inline` too."""
    marks, inlines = with_macros_of([name], code), with_macros_of(_INLINE_WORDS, code)
    declarations = [{*re.findall(r"\w+", each)} for each in _DECLARATION_BREAK.split(code)[::2]]
    return {bool(words & inlines) for words in declarations if words & marks}


def with_one_inline(unit: Unit, build: Callable[[Unit], DeviceCode]) -> DeviceCode:
    """The mark of `tw.Inline` brings an `inline`, and it is an error if the function has one already."""
    names = re.findall(rf"(?m)^#define (\w+) {re.escape(INLINE_ALWAYS)}$", unit.text)
    if not names:
        return build(unit)
    mark = rf"\b(?:{'|'.join(names)})\b"
    parts = _DECLARATION_BREAK.split(unit.text)
    parts[::2] = [
        re.sub(mark, ALWAYS, part) if re.search(_INLINE_WORD, part) else part for part in parts[::2]
    ]
    try:
        return build(unit._replace(text="".join(parts)))
    except BuildError as error:
        if "duplicate specifier" not in str(error):
            raise
    # The function's own `inline` is in a header or a macro.
    return build(unit._replace(text=unit.text.replace(INLINE_ALWAYS, ALWAYS)))
