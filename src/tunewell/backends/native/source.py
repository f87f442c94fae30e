"""The declaration of a source that is compiled from text, and that text with its headers and flags."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunewell.backends.protocol import (
    Source,
    declaring_module,
)
from tunewell.core.domain import Parameter
from tunewell.core.errors import Error
from tunewell.core.expressions import Expression
from tunewell.core.hints import Flags
from tunewell.core.records import Problem, digest
from tunewell.core.state import lazy
from tunewell.toolchain.inputs import (
    Dialect,
    Headers,
    SystemHeaders,
    bare,
    bare_fortran,
    read_flags,
    read_source,
    without_blank_lines,
)

Constants = Callable[[Problem], Mapping[str, Any]]

_TELLS_LINES = ("__LINE__", "__builtin_LINE", "source_location")
_TELLS_PATHS = ("__FILE__", "__BASE_FILE__", "__builtin_FILE", "source_location")
_DEBUG_FLAGS = ("-g", "-fsanitize", "-fprofile", "--coverage")


class TextSource(Source):
    """The declaration of a source that is compiled from text. `tw.C` describes the arguments."""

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
        self._folder = os.path.dirname(os.path.abspath(declaring_module().get("__file__") or "_"))
        self._entry, self._signature, self._constants = entry, signature, constants
        self._sizes = {name: Expression(str(size), "size") for name, size in (sizes or {}).items()}


class SourceText:
    """A source and its own headers, in any dialect, as they were when the kernel was first used.

    Except in C, `#include <...>` looks beside the source too. `chosen` are further flags for an `original`.
    """

    def __init__(
        self,
        source: TextSource,
        parameters: Mapping[str, Parameter],
        dialect: Dialect = "c",
        chosen: Sequence[str] = (),
        original: SourceText | None = None,
    ) -> None:
        self._source, self._parameters, self.dialect, self.chosen = source, parameters, dialect, chosen
        given, folder = source._source, source._folder
        self.path: str | None
        self.text: str
        if original:
            self.path, self.text = original.path, original.text
        else:
            self.path, self.text = (None, given) if source._is_text else read_source(given, folder)
        self.flags = read_flags([*source._flags, *chosen], folder)
        self.folder = os.path.dirname(self.path) if self.path else folder
        # The values of macros may name headers.
        strings = [value for each in parameters.values() for value in each.values if isinstance(value, str)]
        self._macro_values = [*self.flags.values("-D"), *strings]
        is_alike = original and original.flags.pairs == self.flags.pairs
        self.headers: Headers = original.headers if original and is_alike else self._scan()
        own = bare_fortran(self.text) if dialect == "fortran" else bare(self.text)
        self.bare_texts = [own, *self.headers.bare_texts.values()]
        self._under: dict[tuple[str, ...], SourceText] = {(): self}

    def under(self, config: Mapping[str, Any]) -> SourceText:
        """The same source with this config's `tw.Flags` too, which may lead to other headers."""
        texts = [config.get(name) for name, each in self._parameters.items() if each.hint is Flags]
        chosen = tuple(word for text in texts if text for word in shlex.split(text))
        if chosen not in self._under:
            self._under.setdefault(
                chosen, SourceText(self._source, self._parameters, self.dialect, chosen, self)
            )
        return self._under[chosen]

    @lazy
    def choices(self) -> list[SourceText]:
        """Itself, and then the source under each single choice of flags."""
        tuned = {name: each.values for name, each in self._parameters.items() if each.hint is Flags}
        return [
            self,
            *(self.under({name: value}) for name, values in tuned.items() for value in values if value),
        ]

    def _scan(self) -> Headers:
        flags = self.flags
        angled = [*flags.values("-I", "-J"), *filter(None, os.environ.get("CPATH", "").split(os.pathsep))]
        angled = angled if self.dialect == "c" else [self.folder, *angled]
        quoted, is_fortran = [self.folder, *flags.values("-iquote")], self.dialect == "fortran"
        return Headers(self.text, self.folder, quoted, angled, flags.sources, self._macro_values, is_fortran)

    @lazy
    def digests(self) -> dict[str, Any]:
        """The parts of the source, for decisions: with no comments, blank lines or paths."""
        names = self.headers.names
        headers: dict[str, str] = {}
        for path, text in self.headers.bare_texts.items():
            headers[names[path]] = digest(headers.get(names[path], ""), text)[:16]
        return {
            "text": digest(self.bare_texts[0])[:16],
            "headers": headers,
            "flags": " ".join(self.flags.portable),
        }

    def exact_parts(self, system: SystemHeaders, tells_all: bool = False) -> tuple[list[str], list[str]]:
        """The texts and the paths, as far as they can get into a binary."""
        texts = [self.text, *self.headers.texts.values()]
        for_debugging = tells_all or any(flag.startswith(_DEBUG_FLAGS) for flag in self.flags.words)
        code = "\n".join([*self.bare_texts, *self._macro_values])
        if not (for_debugging or system.tells_lines or any(word in code for word in _TELLS_LINES)):
            texts = [without_blank_lines(text) for text in texts]
        places = [self.path or "", *self.headers.texts]
        if not (for_debugging or system.tells_paths or any(word in code for word in _TELLS_PATHS)):
            places = []
        return texts, places

    def is_current(self) -> bool:
        """Whether the headers on disk are still those that the digests describe."""
        return not (self.headers.texts or self.headers.wanted) or self._scan().texts == self.headers.texts
