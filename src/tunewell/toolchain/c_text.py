"""The text of C and C++ files, with and without what cannot change their meaning."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tunewell.core.text import decoded

_TOKEN = re.compile(
    r"""(?P<literal>
          R"(?P<fence>[^\s()\\]{0,16})\(.*?\)(?P=fence)"
        | "(?:\\.|[^"\\\n])*"
        | '(?<![0-9A-Fa-f]')(?:\\.|[^'\\\n])+'
        | '(?<=[0-9A-Fa-f]')(?:\\.|[^'\\\n])'
      )
      | (?P<gap>(?:[ \t\f\v\n]|//[^\n]*|/\*.*?\*/)+)""",
    re.DOTALL | re.VERBOSE,
)
_COMMENT = r"(?s)//[^\n]*|/\*.*?\*/"
_PUNCTUATION = frozenset(",;[]{})")


def decode(data: bytes) -> str:
    """A file's text, however an editor saved it. Bytes that are not UTF-8 reach the compiler unchanged."""
    return decoded(data, verbatim=True).replace("\r\n", "\n").replace("\r", "\n")


def bare(text: str) -> str:
    """`text` without comments, blank lines, indentation or line splices."""

    def shortened(match: re.Match[str]) -> str:
        if (gap := match["gap"]) is None:
            return match[0]
        if "\n" in (re.sub(_COMMENT, "", gap) if "/" in gap else gap):
            return "\n"
        before, after = match.string[match.start() - 1], match.string[match.end() : match.end() + 1]
        return "" if before in _PUNCTUATION or after in _PUNCTUATION else " "

    return _TOKEN.sub(shortened, text.replace("\\\n", "")).strip()


def with_macros_of(words: Iterable[str], code: str) -> set[str]:
    """The words, and the macros of some bare code that expand to one of them."""
    bodies = [
        (macro, {*re.findall(r"\w+", body)} - {*re.findall(r"\w+", own)})
        for macro, own, body in re.findall(r"(?m)^# ?define (\w+)(?:\(([^)]*)\))?(.*)", code)
    ]
    found = set(words)
    while more := {macro for macro, body in bodies if body & found} - found:
        found |= more
    return found


def without_blank_lines(text: str) -> str:
    """`text` itself where a blank line could matter: in a raw string, or after a splice."""
    if 'R"' in text or re.search(r"\\\n[ \t]*\n", text):
        return text
    return "\n".join(line for line in text.split("\n") if line.strip())
