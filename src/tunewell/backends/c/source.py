"""`tw.C`, and what it shares with the other sources that are text in the style of C."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tunewell.backends.protocol import Program, Source, declaring_folder
from tunewell.core.domain import Parameter
from tunewell.core.errors import Error
from tunewell.core.expressions import Expression
from tunewell.core.records import Problem
from tunewell.core.state import once

if TYPE_CHECKING:
    from tunewell.backends.c.text import Opened

Constants = Callable[[Problem], Mapping[str, Any]]


class TextSource(Source):
    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        entry: str | None = None,
        flags: str | Iterable[str | os.PathLike[str]] = (),
        compiler: str | os.PathLike[str] | None = None,
        constants: Constants | Mapping[str, Any] | None = None,
        signature: str | None = None,
        sizes: Mapping[str, str | int] | None = None,
    ) -> None:
        try:
            self._source = os.fsdecode(source)
            self._flags = tuple(shlex.split(flags) if isinstance(flags, str) else map(os.fsdecode, flags))
            self._compiler = None if compiler is None else os.fsdecode(compiler)
        except (TypeError, ValueError) as error:
            raise Error(
                f"tw.{type(self).__name__} takes text or a path, a list of strings as `flags`, and a command "
                f"as `compiler` ({error})."
            ) from None
        for name, value, kind, example in (
            ("entry", entry, str, "'saxpy'"),
            ("signature", signature, str, "'void f(long n, float *x)'"),
            ("sizes", sizes, Mapping, "{'x': 'n'}"),
            ("constants", constants, Mapping | Callable, "lambda problem: {'N': problem['n']}"),
        ):
            if value is not None and not isinstance(value, kind):
                raise Error(f"`{name}` cannot be {value!r}. Write it like {name}={example}.")
        self._is_text = isinstance(source, str) and any(mark in source for mark in ("\n", "{", "#include"))
        self._folder = declaring_folder()
        self._entry, self._signature, self._constants = entry, signature, constants
        self._sizes = {name: Expression(str(size), "size") for name, size in (sizes or {}).items()}
        self._declared()

    def _declared(self) -> None:
        """What must be done before any call."""

    def _opened(self, parameters: Mapping[str, Parameter]) -> Opened:
        from tunewell.backends.c.text import Opened, read_source
        from tunewell.toolchain.flags import read_flags

        path, code = (None, self._source) if self._is_text else read_source(self._source, self._folder)
        strings = [value for each in parameters.values() for value in each.values if isinstance(value, str)]
        return Opened(code, path, self._folder, read_flags(self._flags, self._folder), strings)


class C(TextSource):
    """C or C++ source: text if it has a newline, `{` or `#include`, else a path from the declaring file.

    `entry` is the function, by default the kernel's name; it may be a template, `"add<float, BLOCK>"`.
    Parameters become macros, and so does what `constants(problem)` returns. Names and types come from
    the prototype, or from `signature`; a pointer to non-`const` is an output. `sizes={"x": "n"}` checks
    least element counts on every call. `flags` follow `-O3 -march=native`; `compiler` defaults to `$CC`.
    """

    def _declared(self) -> None:
        if any("openmp" in flag for flag in self._flags):
            _guard_forks()

    def _read(self, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]) -> Program:
        from tunewell.backends.c.text import Text
        from tunewell.toolchain.compiler import find_compiler

        text = Text(self._opened(parameters), find_compiler(self._compiler), self._entry or kernel)
        text.ask_compiler_ahead()  # It answers while the rest of the library is imported.
        from tunewell.backends.c.program import CProgram

        return CProgram(self, text, kernel, parameters, key)


@once
def _guard_forks() -> None:
    from tunewell.backends.c.loading import release_openmp_threads

    os.register_at_fork(before=release_openmp_threads)
