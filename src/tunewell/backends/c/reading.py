"""What every program that is text in the style of C works out from its source, with no compiler."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tunewell.backends.c.prototype import Argument, Prototype, read_prototype, read_signature
from tunewell.backends.c.source import TextSource
from tunewell.backends.c.templates import use_as_macro
from tunewell.backends.c.text import SourceText
from tunewell.backends.c.unit import macros
from tunewell.core.domain import Parameter
from tunewell.core.errors import Error, warn_once
from tunewell.core.hints import Unroll
from tunewell.core.records import Config, Problem, canonical, digest
from tunewell.toolchain.hint_marks import Dialect


class Reading:
    """`templated` are the names that its templates declare. `prelude` defines the dialect's words."""

    def __init__(
        self,
        source: TextSource,
        text: SourceText,
        kernel: str,
        parameters: Mapping[str, Parameter],
        templated: Collection[str],
        dialect: Dialect = "c",
        prelude: str = "",
    ) -> None:
        self._source, self._text, self._kernel, self._parameters = source, text, kernel, parameters
        self._dialect, self.templated = dialect, templated
        self._texts = [*text.bare_texts, prelude]
        self._cleared: set[str] = set()  # Templated names that the source does not need as macros.
        self.entry = source._entry or kernel
        # What decisions know the source by.
        self.parts = text.digests | {"entry": " ".join([self.entry, *(source._signature or "").split()])}
        if source._constants is not None:
            from tunewell.toolchain.python_code import portable_digest

            self.parts["constants"] = portable_digest(source._constants)[:16]

    def prototype(self) -> Prototype:
        """As it is for every config."""
        text, unknown, constants = self._text, set(self._parameters), self._source._constants
        code = "\n".join(text.bare_texts) if "#" in text.bare_texts[0] else ""
        guarded = set(re.findall(r"#\s?if(?:ndef |\s?!\s?defined\s?\(?)(\w+)", code)) if code else set()
        for name in sorted(unknown - guarded) if code else ():
            if re.search(rf"(?m)^#\s?define {re.escape(name)}\b", code):
                warn_once(
                    ("defined", self._kernel, name),
                    f"The source of {self._kernel} defines {name} itself, which overrides the tuned value. "
                    f"Put that line under `#ifndef {name}`.",
                )
        for name in sorted(unknown & unroll_counts(code)):
            if self._parameters[name].hint is Unroll:
                raise Error(
                    f"{name} is a tw.Unroll, which stands for a whole pragma, but {self._kernel} uses it as "
                    f"the count in one. Replace that line with `{name}` alone, or give {name} a plain list "
                    "of integers."
                )
        if constants is not None:
            unknown |= guarded  # It may define them first.
        signature = self._source._signature
        read = read_signature if signature else read_prototype
        prototype = read(signature or self.entry, self._texts, text.flags.values("-D"), unknown)
        shared = {each.alias for each in prototype.arguments if each.is_array}
        for each in (*prototype.arguments, prototype.result):
            is_settled = each.type or each.alias in {*shared, *unknown, *self.templated} or constants
            if not is_settled and not each.alias.startswith("enum "):
                raise Error(
                    f"The type {each.alias} of `{each.name}` in {self._kernel} is not known without "
                    "compiling, so its range cannot be checked. Pass `signature=`, a prototype with plain "
                    "types."
                )
            if each.name in self._parameters:
                raise Error(
                    f"{each.name} is both a parameter and an argument of {self._kernel}. Rename one of them."
                )
        return prototype

    def declared(self, declaration: str, defines: Sequence[str] = ()) -> Argument:
        """What a declaration, such as `real *x`, means in this source under these macros."""
        known = [*self._text.flags.values("-D"), *defines]
        unknown = () if defines else self._parameters
        return read_signature(f"void f({declaration})", self._texts, known, unknown).arguments[0]

    def constants(self, problem: Problem) -> Mapping[str, Any]:
        given = self._source._constants
        try:
            constants = given(dict(problem)) if callable(given) else given or {}
        except Exception as error:
            raise Error(
                f"`constants` of {self._kernel} raised {error!r}. It is given the problem, {problem}."
            ) from error
        if not isinstance(constants, Mapping) or not constants.keys().isdisjoint(self._parameters):
            raise Error(
                f"`constants` of {self._kernel} gave {constants!r}. It must give a dict of macro name to "
                "value, with none of the space's names."
            )
        return constants

    def defines(self, config: Config, problem: Problem) -> list[str]:
        """The macros of one config, as `NAME=text`."""
        values = {**config, **self.constants(problem)}
        for name in values if self.templated else ():
            if name in self.templated and name not in self._cleared:
                self._require_no_clash(name)
        return macros(values, self._parameters, self._dialect)

    def _require_no_clash(self, name: str) -> None:
        if line := use_as_macro(name, self._text.bare_texts):
            raise Error(
                f"A template in {self._kernel} has a parameter called {name}, so {name} is a macro in "
                f"`entry` alone, and this line would not see its value: `{line[:200]}`. Rename the "
                "template's parameter."
            )
        self._cleared.add(name)

    def placed(self, defines: Sequence[str]) -> tuple[list[str], str]:
        """The macros that go before the source, and the source with the rest after it.

        A name that a template declares too is defined after the source, where only the entry sees it.
        """
        late = [each for each in defines if each.partition("=")[0] in self.templated]
        shown = json.dumps(self._text.path or f"<{self._kernel}>", ensure_ascii=False)
        lines = [f"#line 1 {shown}", self._text.text, "", *map(directive, late)]
        return [each for each in defines if each not in late], "\n".join(lines)

    def is_unchanged(self) -> bool:
        if not (unchanged := self._text.is_current()):
            warn_once(
                ("edited", digest(canonical(self.parts))),
                f"A header of {self._kernel} was edited while this process ran, so new binaries are not "
                "cached. Declare the kernel again, or restart, to use the edit everywhere.",
            )
        return unchanged


def unroll_counts(code: str) -> set[str]:
    """The words in pragmas such as `#pragma unroll U`."""
    counts = re.findall(r"(?m)^# ?pragma (?:GCC |clang loop .*?)?unroll(?:_count)?\b(.*)", code)
    return set(re.findall(r"\w+", " ".join(counts)))


def directive(define: str) -> str:
    """`NAME=text` as a line that leaves the next line alone."""
    line = f"#define {define.replace('=', ' ', 1)}".rstrip()
    # A last backslash, or its trigraph, would join the next line on, and an open comment would swallow it.
    return f"{line} /**/" if line.endswith(("\\", "??/")) or "/*" in line else line
