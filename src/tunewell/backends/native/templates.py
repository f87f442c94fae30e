"""The names that C++ templates declare. A macro of such a name would spoil the declaration."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tunewell.toolchain.inputs import with_macros_of

_HEAD = r"\btemplate\s?<([^;{}()]*)>"
_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""


def template_parameters(texts: Sequence[str]) -> set[str]:
    lists = [found for text in texts if "template" in text for found in re.findall(_HEAD, text)]
    return {name for found in lists for name in re.findall(r"[\w.*]\s(\w+)\s?(?:[,=>]|$)", found)}


def use_as_macro(name: str, texts: Sequence[str]) -> str | None:
    """A line that reads `name` in an `#if`, or outside the templates that declare it."""
    code = re.sub(_LITERAL, '""', "\n".join(texts))
    definitions = [_outside(name, line) for line in re.findall(r"(?m)^# ?define .*", code)]
    names = "|".join(with_macros_of({name}, "\n".join(definitions)))
    use = rf"(?<![\w.])(?<!->)(?<!::)(?:{names})\b"
    conditions = re.findall(r"(?m)^# ?(?:if|elif).*", code)
    lines = [*conditions, *_outside(name, re.sub(r"(?m)^#.*", "", code)).split("\n")]
    return next((line.strip() for line in lines if re.search(use, line)), None)


def _outside(name: str, code: str) -> str:
    kept, at = [], 0
    for head in re.finditer(_HEAD, code):
        if head.start() >= at and name in template_parameters([head[0]]):
            kept.append(code[at : head.start()])
            at = _end_of_declaration(code, head.end())
    return "\n".join([*kept, code[at:]])


def _end_of_declaration(code: str, start: int) -> int:
    depth = 0
    # A brace that an operator or another brace follows belongs to an initialiser.
    for mark in re.compile(r"[;(){]|\}(?P<goes_on>(?=\s*[-+*/,.?>{]))?").finditer(code, start):
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if depth <= 0 and mark[0] in ";}" and mark["goes_on"] is None:
            return mark.end()
    return len(code)
