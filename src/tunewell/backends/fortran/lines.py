"""Fortran's two forms of line, and the harm that C's preprocessor would silently do to them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tunewell.backends.native.source import SourceText
from tunewell.core.errors import BuildError
from tunewell.toolchain.inputs import FIXED_FORM_SUFFIXES, is_fortran

_COLUMNS = 72
_FIXED_COMMENT = r"[cC*!](?!\w*\$)"  # With a `$`, it is a directive.
_BEFORE_A_COMMENT = r"""(?!\s*#)(?:[^!'"]|'[^']*'|"[^"]*")*!"""


def is_in_fixed_form(text: SourceText) -> bool:
    """By its flags, else by its suffix, else by whether it keeps to the columns and has a mark in them."""
    if forms := [flag for flag in text.flags.words if flag in ("-ffixed-form", "-ffree-form")]:
        return forms[-1] == "-ffixed-form"
    if text.path and is_fortran(text.path):
        return text.path.lower().endswith(FIXED_FORM_SUFFIXES)
    lines = [line for line in text.bare_texts[0].split("\n") if not line.startswith(("#", "!"))]
    code = [line for line in lines if not line.startswith(("c", "C", "*"))]
    keeps_columns = all(re.match(r"[ \d]{5}|[ \d]*\t", line) and not line.endswith("&") for line in code)
    has_marks = len(code) < len(lines) or any(re.match(r" {5}[^ 0]|\t[1-9]| *\d", line) for line in code)
    return keeps_columns and has_marks


def with_harmless_comments(source: str, is_fixed: bool) -> str:
    """The preprocessor would drop the code after a comment that holds `/*`, or that ends with a backslash."""

    def harmless(line: str) -> str:
        code = (is_fixed and re.match(_FIXED_COMMENT, line)) or re.match(_BEFORE_A_COMMENT, line)
        if not code or (is_fixed and code[0] == "     !"):  # That mark continues a line.
            return line
        return code[0] + line[code.end() :].replace("/*", "/ ").rstrip("\\ \t\r")

    lines, is_in_directive = [], False
    for line in source.split("\n"):
        lines.append(line if is_in_directive else harmless(line))
        is_in_directive = lines[-1].rstrip().endswith("\\")
    return "\n".join(lines)


def require_columns(text: SourceText, defines: Sequence[str]) -> None:
    """Raises `BuildError` if a macro's value moves part of a fixed-form line across the last column."""
    lengths = re.findall(r"-ffixed-line-length-(\w+)", " ".join(text.flags.words)) or [str(_COLUMNS)]
    if not lengths[-1].isdecimal() or not (last := int(lengths[-1])):
        return
    values = dict(each.partition("=")[::2] for each in (*defines, *text.flags.values("-D")))

    def expanded(line: str) -> str:
        return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), line)

    def code_in(line: str) -> str:
        found = re.match(_BEFORE_A_COMMENT, line[6:])
        return (found[0] if found else line[6:]).rstrip("! ")

    for line in "\n".join(text.bare_texts).split("\n"):
        if re.match(f"#|{_FIXED_COMMENT}", line):
            continue
        # A tab leads to column 7, or to column 6 if a digit follows.
        line = re.sub(r"^[ \d]{0,5}\t(?![1-9])", " " * 6, line)
        line = re.sub(r"^[ \d]{0,5}\t", " " * 5, line)
        if code_in(expanded(line)[:last]) != code_in(expanded(line[:last])):
            raise BuildError(
                f"With its macros put in, this line no longer ends where it did, and fixed form stops at "
                f"column {last}: `{expanded(line).strip()}`. Continue it on the next line, and remove any "
                "sequence number."
            )
