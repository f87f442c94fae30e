"""Whether a hint took effect, going by the code that came out and not by what was asked for."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tunewell.core.hints import Flags, Inline
from tunewell.toolchain.assembly.output import PARENTHESES, Output, plain_name

_NOT_DECLARED = {"__attribute__", "__declspec", "__launch_bounds__", "__align__", "alignas", "decltype"}
_NOT_UNROLLED = r"(?i)(loop (?:was )?not unrolled.*?)(?: \[-W.*)?$"
_NOT_INLINED = (
    r"remark: '?(?P<callee>[^' ]+)'? (?:is )?not inlined into \S+ (?P<why>.*?)(?: \[-R.*)?$",  # clang
    r"missed: +(?:not inlinable|will not early inline): .*-> ?(?P<callee>.+?)/\d+, (?P<why>.*)",  # gcc
    r"missed: +Not inlining (?P<why>recursive call) to (?P<callee>.+?)/\d+",
)
_MARK_IGNORED = (
    r"(?i)warning[^:\n]*: ((?=.*(?:always_inline|noinline|inline qualifier)).*ignor.*?)(?: \[-W.*)?$"
)

# The output for the same config, but with another value of the hint. None if that does not build.
Otherwise = Callable[[Any], Output | None]


class HintEffect(NamedTuple):
    took_effect: bool | None  # None if nobody can tell.
    reason: str


def judge(
    name: str, hint: type, value: Any, output: Output, otherwise: Otherwise, bare_texts: Sequence[str]
) -> HintEffect:
    if hint is Flags:
        return _flagging(value, output, otherwise)
    if value is None:
        why = _why_called(output, marked_functions(name, bare_texts)) if hint is Inline else ""
        return HintEffect(True, f"The compiler decides.{why and ' '}{why}")
    code = re.sub(rf"(?m)^#\s?(?:if.*|define {name}\b.*)", "", "\n".join(bare_texts))
    if not re.search(rf"\b{name}\b", code):
        return HintEffect(False, f"The source never uses {name}.")
    if not output.operations:
        return HintEffect(None, "The driver shows no code, so nobody can tell.")
    if hint is not Inline:
        return _unrolling(value, output, otherwise)
    if marked := marked_functions(name, bare_texts):
        return _inlining(value, marked, output, code)
    if (other := otherwise(not value)) is not None and other.calls == output.calls:
        return HintEffect(
            False, f"The calls are the same under True and False.{_quote(_MARK_IGNORED, output)}"
        )
    return HintEffect(True, f"The calls differ from those under {not value}.")


def _flagging(flags: str | None, output: Output, otherwise: Otherwise) -> HintEffect:
    if not flags:
        return HintEffect(True, "No flags are added.")
    if not output.operations:
        return HintEffect(None, "The driver shows no code, so nobody can tell.")
    plain = otherwise(None)
    if plain and (plain.instructions, plain.resources()) == (output.instructions, output.resources()):
        return HintEffect(False, f"The code is the same as without {flags}.")
    return HintEffect(True, f"The code differs from that without {flags}.")


def _inlining(always: bool, marked: Collection[str], output: Output, code: str) -> HintEffect:
    names = ", ".join(sorted(marked))
    if why := _why_called(output, marked):
        return (
            HintEffect(False, why + _quote(_MARK_IGNORED, output))
            if always
            else HintEffect(True, _still(output, marked))
        )
    if all(each != "operator" and len(re.findall(rf"\b{each}\b", code)) == 1 for each in marked):
        return HintEffect(False, f"Nothing calls {names}.")
    if always:
        return HintEffect(True, f"No call to {names} is left.")
    return HintEffect(
        False, f"No call to {names} is left: it was inlined or removed.{_quote(_MARK_IGNORED, output)}"
    )


def _still(output: Output, marked: Collection[str]) -> str:
    called = [each for each in output.calls if each.rpartition("::")[2] in marked]
    return f"{', '.join(called)} {'is' if len(called) == 1 else 'are'} called out of line." if called else ""


def _why_called(output: Output, marked: Collection[str]) -> str:
    """Empty if none of `marked` is."""
    if not (still := _still(output, marked)):
        return ""
    for pattern in _NOT_INLINED:
        for remark in re.finditer(pattern, output.log, re.MULTILINE):
            if not set(re.findall(r"\w+", plain_name(remark["callee"]).partition("(")[0])).isdisjoint(marked):
                return f"{still} The compiler says: {remark['why']}"
    return still


def _unrolling(count: int, output: Output, otherwise: Otherwise) -> HintEffect:
    # Another loop may be the one that is complained of.
    if complaints := _complaints(output):
        unmarked = otherwise(None)
        if unmarked is None or complaints > _complaints(unmarked):
            return HintEffect(False, f"The loop was not unrolled.{_quote(_NOT_UNROLLED, output)}")

    def differs(other: int | None) -> bool:
        return (compared := otherwise(other)) is None or compared.operations != output.operations

    if count > 1 and not differs(1):
        return HintEffect(False, "The code is the same as with no unrolling.")
    if differs(None):
        return HintEffect(True, "The code differs from that with no hint.")
    # The compiler may have chosen this very count, or it may heed none.
    if differs(other := 4 if count == 2 else 2):
        return HintEffect(
            True, f"The compiler would choose the same. For a count of {other} the code differs."
        )
    return HintEffect(False, f"The code is the same as with no hint, and as for a count of {other}.")


def _complaints(output: Output) -> int:
    return len(re.findall(_NOT_UNROLLED, output.log, re.MULTILINE))


def _quote(pattern: str, output: Output) -> str:
    said = re.search(pattern, output.log, re.MULTILINE)
    return f" The compiler says: {said[1]}" if said else ""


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
        declaration, count = re.subn(PARENTHESES, "\0", declaration)
    return declaration.replace("\0", "()")
