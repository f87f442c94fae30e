"""A C source as it was when it was first used, with everything that decides what it compiles to."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from tunewell.core.device import cpu_features
from tunewell.core.errors import Error
from tunewell.core.records import digest
from tunewell.core.state import lazy
from tunewell.toolchain.c_text import bare, decode, without_blank_lines
from tunewell.toolchain.compiler import Compiler, Target, environment_digest, resolve_target
from tunewell.toolchain.flags import Flags, located
from tunewell.toolchain.headers import Headers, SystemHeaders

MOST_SOURCE_BYTES = 64 << 20

_CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".hpp", ".hh")
_LOOKS_LIKE_CPP = (
    r"\btemplate\s?<|\bnamespace\s\w*\s?[{;]|\w::\w|\w_cast<|\bconstexpr\b|#\s?include\s?<\w+>"
    r"|\busing \w+ ?=|\bnullptr\b|\bauto\s?[&*]?\s?\w+\s?[=:]"
)
_TELLS_LINES = r"__LINE__|__builtin_LINE|source_location"
_TELLS_PATHS = r"__FILE__|__BASE_FILE__|__builtin_FILE|source_location"
_DEBUG_FLAGS = ("-g", "-fsanitize", "-fprofile", "--coverage")


def native_flags(compiler: Compiler, language: str, flags: Sequence[str]) -> tuple[str, ...]:
    """`-O3` for this CPU, unless `flags` name a CPU or the compiler cannot tell this one."""
    native = ("-O3", "-march=native" if os.uname().machine in ("x86_64", "i686") else "-mcpu=native")
    if any(flag.startswith(("-march=", "-mcpu=")) for flag in flags):
        return ("-O3",)
    if not resolve_target(compiler, language, (*native, *flags)).macros:
        return ("-O3",) if resolve_target(compiler, language, ("-O3", *flags)).macros else native
    return native


def read_source(path: str, folder: str) -> tuple[str, str]:
    """The absolute path, and the text."""
    found = located(path, folder)
    try:
        with open(found, "rb") as file:
            data = file.read(MOST_SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Error(
            f"The source file {found} cannot be read ({getattr(error, 'strerror', error)}). A path is taken "
            "from the file that declares the kernel. Source text needs a newline or a `{` in it."
        ) from None
    if len(data) > MOST_SOURCE_BYTES:
        raise Error(
            f"The source file {found} is over {MOST_SOURCE_BYTES >> 20} MiB. Pass large data as an array."
        )
    return found, decode(data)


class Opened(NamedTuple):
    text: str
    path: str | None  # None for source that was given as text.
    folder: str  # of the declaration
    flags: Flags
    macro_values: Sequence[str]  # They may name headers.


class SourceText:
    """A source and its own headers, in any dialect.

    With `folder_is_angled`, `#include <...>` looks beside the source too, as most GPU compilers are told to.
    """

    def __init__(self, opened: Opened, folder_is_angled: bool = False) -> None:
        self._folder_is_angled = folder_is_angled
        self.text, self.path, self.flags = opened.text, opened.path, opened.flags
        self.folder = os.path.dirname(self.path) if self.path else opened.folder
        self._macro_values = [*self.flags.values("-D"), *opened.macro_values]
        self.headers = self._scan()
        self.bare_texts = [bare(self.text), *self.headers.bare_texts.values()]

    def _scan(self) -> Headers:
        flags = self.flags
        angled = [*flags.values("-I"), *filter(None, os.environ.get("CPATH", "").split(os.pathsep))]
        angled = [self.folder, *angled] if self._folder_is_angled else angled
        quoted = [self.folder, *flags.values("-iquote")]
        return Headers(self.text, self.folder, quoted, angled, flags.sources, self._macro_values)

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
        if not (for_debugging or system.tells_lines or re.search(_TELLS_LINES, code)):
            texts = [without_blank_lines(text) for text in texts]
        places = [self.path or "", *self.headers.texts]
        if not (for_debugging or system.tells_paths or re.search(_TELLS_PATHS, code)):
            places = []
        return texts, places

    def is_current(self) -> bool:
        """Whether the headers on disk are still those that the digests describe."""
        return not (self.headers.texts or self.headers.wanted) or self._scan().texts == self.headers.texts


class Text(SourceText):
    """C or C++, for this CPU."""

    def __init__(self, opened: Opened, compiler: Compiler, entry: str) -> None:
        super().__init__(opened)
        self.compiler = compiler
        self.language = "c++" if self._is_cpp(entry) else "c"

    def _is_cpp(self, entry: str) -> bool:
        if chosen := self.flags.values("-x"):
            return "++" in chosen[-1]
        words = [os.path.basename(word) for word in self.compiler.command]
        words += [flag for flag in self.flags.words if flag.startswith("-std=")]
        if "<" in entry or "::" in entry or any("++" in word for word in words):
            return True
        if self.path and self.path.endswith((".c", *_CPP_SUFFIXES)):
            return self.path.endswith(_CPP_SUFFIXES)
        code = "\n".join(
            [self.bare_texts[0], *(each for each in self.bare_texts[1:] if "__cplusplus" not in each)]
        )
        has_linkage = 'extern "C"' in code and "__cplusplus" not in code
        return (
            has_linkage or re.search(_LOOKS_LIKE_CPP, re.sub(r'"[^"\n]*"|\[\[.*?\]\]', "", code)) is not None
        )

    @lazy
    def compile_flags(self) -> tuple[str, ...]:
        own = [word for word in self.flags.words if not word.startswith("-x")]
        return (*native_flags(self.compiler, self.language, own), *own)

    @lazy
    def target(self) -> Target:
        return resolve_target(self.compiler, self.language, self.compile_flags)

    def ask_compiler_ahead(self) -> None:
        with contextlib.suppress(RuntimeError):  # No threads are left, or Python is exiting.
            threading.Thread(target=lambda: self.target, name="tunewell-target", daemon=True).start()

    @lazy
    def target_digest(self) -> str:
        return digest(*(self.target.options or [self.target.macros, *sorted(cpu_features())]))

    @lazy
    def _system(self) -> SystemHeaders:
        return SystemHeaders(self.headers.wanted, self.target.search)

    @property
    def needs_preprocessor(self) -> bool:
        """Whether only the compiler can say which headers a config reads."""
        return self.headers.computed or self._system.computed or not self.target.search

    @lazy
    def exact_digest(self) -> str:
        """All that goes into every config's binary. Lines and paths count only if they can get into it."""
        texts, places = self.exact_parts(self._system)
        run_paths = [flag for flag in self.flags.words if flag.startswith("-Wl,")]
        return digest(
            digest(*texts, *self.headers.names.values()),
            digest(*places, *run_paths, *self.flags.shared_library_folders),
            digest(*self.flags.portable, *self.flags.linked_digests()),
            digest(
                self.compiler.fingerprint, self.compiler.content, self.target.backend, environment_digest()
            ),
            digest(self.language, self.target_digest, self.target.macros, self._system.digest),
        )
