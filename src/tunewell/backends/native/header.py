"""The winners of a compiled kernel as a header or as arguments for a compiler, to build without Python."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tunewell.backends.protocol import Recipe
from tunewell.core.records import Problem, describe, digest
from tunewell.toolchain.inputs import directive


class Winner(NamedTuple):
    problem: Problem
    recipe: Recipe
    solver: str | None = None
    preamble: Sequence[str] = ()  # Lines that go before its macros.


def header(kernel: str, device: str, winners: Sequence[Winner]) -> str:
    """With one winner, including it is enough. With several, a macro chooses; the last is the default."""
    prefix = _identifier(kernel)
    flags = [shlex.join(each.recipe.flags) for each in winners]
    common = flags[0] or "no flags" if len({*flags}) == 1 else f"the problem's {prefix}_FLAGS"
    names = [f"{prefix}_{_label(each.problem)}" for each in winners]
    names = [
        name if names.count(name) == 1 else f"{name}_{digest(repr(each.problem))[:6].upper()}"
        for name, each in zip(names, winners, strict=True)
    ]
    lines = [
        f"/* Written by `tunewell export`: the fastest configs of {remark(kernel)} on {remark(device)}.",
        f" * Include it before the kernel's source, and build with: {remark(common)}",
        f" * To choose a problem, define {prefix}_PROBLEM as one of the names below. */",
        f"#ifndef TUNEWELL_{prefix}_H",
        f"#define TUNEWELL_{prefix}_H",
        "",
        *(
            f"#define {name} {number} /* {remark(describe(each.problem))} */"
            for number, (name, each) in enumerate(zip(names, winners, strict=True), 1)
        ),
        "",
        f"#ifndef {prefix}_PROBLEM",
        f"#define {prefix}_PROBLEM {names[-1]}",
        "#endif",
        "",
    ]
    for position, (name, winner) in enumerate(zip(names, winners, strict=True)):
        lines.append(f"#{'elif' if position else 'if'} {prefix}_PROBLEM == {name}")
        lines += winner.preamble
        if winner.recipe.has_tuned_flags or len({*flags}) > 1:
            lines.append(f"#define {prefix}_FLAGS {json.dumps(flags[position], ensure_ascii=False)}")
        lines += map(directive, _macros(prefix, winner))
        lines += _launch(f"{prefix}_LAUNCH", winner.recipe.launch)
    lines += [
        "#else",
        f'#error "{prefix}_PROBLEM names no problem that was tuned"',
        "#endif",
        "",
        "#endif",
        "",
    ]
    return "\n".join(lines)


def response_file(kernel: str, winner: Winner) -> str:
    """Its flags and macros, one a line, as gcc, clang and gfortran read them from `@file`."""
    words = [*winner.recipe.flags, *(f"-D{each}" for each in _macros(_identifier(kernel), winner))]
    return "".join(re.sub(r"""[\s'"\\]""", r"\\\g<0>", word) + "\n" for word in words)


def _macros(prefix: str, winner: Winner) -> Iterator[str]:
    if winner.solver is not None:
        yield f"{prefix}_SOLVER_{_identifier(winner.solver)}=1"
    for define in winner.recipe.macros:
        # A macro with the name of a template's parameter would spoil the source.
        is_templated = define.partition("=")[0] in winner.recipe.templated
        yield f"{prefix}_" * is_templated + define


def _launch(prefix: str, launch: Mapping[str, Sequence[int] | int]) -> Iterator[str]:
    for name, size in launch.items():
        if isinstance(size, Sequence):
            for axis, length in zip("XYZ", (*size, 1, 1), strict=False):
                yield f"#define {prefix}_{name.upper()}_{axis} {length}"
        else:
            yield f"#define {prefix}_{name.upper()}_BYTES {size}"


def _identifier(text: str) -> str:
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text)).upper()
    return name if name[:1].isalpha() else f"K{name}"


def _label(problem: Problem) -> str:
    return _identifier(describe(problem).replace("-", " minus ")) if problem else "ANY"


def remark(text: str) -> str:
    """Names are text, and must not end the comment that they stand in."""
    return re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", text)
