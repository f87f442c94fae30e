"""`tw.C`: a kernel in C or C++, and its binaries for this CPU."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.backends.c.compilation import Compilation, entry_point, result_type, spelling_in
from tunewell.backends.c.gate import CGate
from tunewell.backends.native.arguments import Binder, Shapes
from tunewell.backends.native.library import Entry, packed, release_openmp_threads
from tunewell.backends.native.program import (
    NativeProgram,
    NativeVariant,
    load_launcher,
    support_binary,
)
from tunewell.backends.native.prototype import BOOL, NotFound, Prototype, type_holding
from tunewell.backends.native.source import SourceText, TextSource
from tunewell.backends.native.templates import template_parameters
from tunewell.backends.protocol import (
    Gate,
    OnMiss,
    Program,
    Reading,
    Recipe,
    Remote,
    Sensitivity,
    Watch,
)
from tunewell.core.call import Call, Host, Place
from tunewell.core.domain import Parameter
from tunewell.core.errors import ArgumentError, BuildError, Error
from tunewell.core.hints import Flags
from tunewell.core.records import Config, Problem, digest
from tunewell.core.state import lazy, once
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.compiler import (
    CALLER,
    SHARED,
    Compiler,
    find_compiler,
    keep_answers,
    recall_answers,
)

if TYPE_CHECKING:
    from tunewell.toolchain.assembly.output import Output

SUPPORT_FILES = _LAUNCHER, _STOPWATCH = [
    str(Path(__file__).with_name(each)) for each in ("launcher.c", "stopwatch.c")
]

_WIDEST_VECTOR = 64  # bytes
READING_SECONDS = 120.0  # For the compiler to help read a prototype.
_CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".hpp", ".hh")
_LOOKS_LIKE_CPP = (
    r"\btemplate\s?<|\bnamespace\s\w*\s?[{;]|\w::\w|\w_cast<|\bconstexpr\b|#\s?include\s?<\w+>"
    r"|\busing \w+ ?=|\bnullptr\b|\bauto\s?[&*]?\s?\w+\s?[=:]"
)
# A benchmark's `main` calls a harness that the kernel does not need, so the linker is told to drop it.
_DROP_UNUSED = (
    ("-Wl,-dead_strip",) if sys.platform == "darwin" else ("-ffunction-sections", "-Wl,--gc-sections")
)
_WRONG_POINTER = "incompatible pointer|cannot convert"


class CpuSource(TextSource):
    def _paired(self, parameters: Mapping[str, Parameter]) -> None:
        choices = (value for each in parameters.values() if each.hint is Flags for value in each.values)
        if any("openmp" in flag for flag in (*self._flags, *filter(None, choices))):
            _guard_forks()


_guard_forks = once(lambda: os.register_at_fork(before=release_openmp_threads))


class C(CpuSource):
    """C or C++ source: text if it has a newline, `{` or `#include`, else a path from the declaring file.

    `entry` is the function, by default the kernel's name; it may be a template, `"add<float, BLOCK>"`.
    Parameters become macros, and so does what `constants(problem)` returns. Names and types come from
    the prototype, or from `signature`; a pointer to non-`const` is an output. `sizes={"x": "n"}` checks
    least element counts on every call. `flags` follow `-O3 -march=native`; `compiler` defaults to `$CC`.
    """

    def _read(self, reading: Reading) -> Program:
        return CProgram(self, reading)


class CpuProgram(NativeProgram):
    """What C and Fortran share. `language` is the one that the entry point is written in."""

    def __init__(
        self,
        source: TextSource,
        text: SourceText,
        reading: Reading,
        compiler: Compiler,
        language: str,
        templated: Collection[str] = (),
    ) -> None:
        super().__init__(source, text, reading, templated)
        self._compiler, self._language = compiler, language
        self._compilations: dict[SourceText, Compilation] = {}

    def _accept(self, binder: Binder) -> None:
        self.binder, self.names = binder, binder.names
        is_told_shapes = any(each.rank for each in binder.prototype.arguments)
        reads_problem = self._source._constants is not None
        self.sensitivity = Sensitivity(_WIDEST_VECTOR, is_told_shapes, reads_problem=reads_problem)

    @property
    def compiler(self) -> Compiler:
        return self._compiler

    @property
    def support_compiler(self) -> Compiler:
        """The one that builds the launcher and the stopwatch."""
        return self._compiler

    def _compilation(self, config: Config) -> Compilation:
        if (text := self.text.under(config)) not in self._compilations:
            self._compilations[text] = Compilation(self.compiler, self._language, text)
        return self._compilations[text]

    def _target(self) -> tuple[str, str | None]:
        plain = self._compilation({})
        return plain.target_digest, plain.target.label if self.compiler.found else None

    def place(self) -> Place:
        return Host()

    def linked_files(self) -> Sequence[str]:
        files: list[str] = []
        for flags in (each.flags for each in self.text.choices):
            files += flags.values("")
            for folder in flags.values("-L"):
                files += [
                    str(each) for name in flags.values("-l") for each in Path(folder).glob(f"lib{name}.*")
                ]
        return files

    def _name(self, config: Config, call: Call) -> str:
        dtypes = [call.arrays[each].dtype for each in call.open]
        # Binaries from before a result could be complex gave only its real part.
        result = ["complex"] * result_type(self.binder, call).is_complex
        nulls = [f"{name}=None" for name in self.binder.open if name not in call.open and call.named]
        return digest(self._parts_digest, *self._particulars(config, call), *dtypes, *nulls, *result)

    def variant_name(self, config: Config, call: Call) -> str:
        return self._name(config, call)

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        flags = self.text.under(config).flags.portable
        native = [] if any(flag.startswith(("-march=", "-mcpu=")) for flag in flags) else ["-march=native"]
        return Recipe(
            self.defines(config, problem),
            self.templated,
            ["-O3", *native, *flags],
            "tuned flags" in self._parts,
        )

    def preparations(self, shelf: Shelf) -> Sequence[Callable[[], object]]:
        return [
            functools.partial(support_binary, path, self.support_compiler, shelf) for path in SUPPORT_FILES
        ]

    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        if launcher := load_launcher(_LAUNCHER, self.support_compiler, shelf):
            return CGate(launcher, self.binder, watch, miss)
        from tunewell.backends.warm_keys import PythonGate

        return PythonGate(self.names, watch, miss)


class CProgram(CpuProgram):
    def __init__(self, source: C, reading: Reading) -> None:
        recall_answers(reading.shelf().cache)
        text, compiler = SourceText(source, reading.parameters), find_compiler(source._compiler)
        is_cpp = _is_cpp(text, compiler, source._entry or reading.kernel)
        templated = template_parameters(text.bare_texts) if is_cpp else ()
        super().__init__(source, text, reading, compiler, "c++" if is_cpp else "c", templated)
        has_main = "main" in text.bare_texts[0] and re.search(r"\bmain\s?\(", text.bare_texts[0])
        self._linking = _DROP_UNUSED if has_main else ()
        # C++ deduces a type that the entry leaves out. One that it names needs a macro.
        self._deduced = {*templated}.intersection(re.findall(r"\w+", self.entry) if templated else ())
        self._accept(Binder(reading.kernel, self.prototype(), source._sizes, reading.key, text.bare_texts))

    def _read_prototype(self) -> Prototype:
        def preprocess(defines: list[str], more: str) -> str:
            flags = self._compilation(self._first_config()).flags_without_files
            return self._preprocessed(defines, more, flags, READING_SECONDS)

        def expand() -> Prototype | None:
            key = (lambda: self._compilation(self._first_config()).digest) if self.compiler.found else None
            return self._kept_prototype(key, lambda: self._expanded(preprocess))

        try:
            return self._read_or_expand(expand)
        except NotFound as error:
            raise Error(f"{error}{self._syntax_error()}") from None

    def _syntax_error(self) -> str:
        """The compiler's complaint about a source in which the entry was not found, if it has one."""
        try:
            self._compiled(
                self._compilation(self._first_config()), self._first_defines(), "", READING_SECONDS
            )
        except Error as error:
            if isinstance(error, BuildError) and not callable(self._source._constants):
                return f" The compiler says:\n{error}"
        return ""

    def defines(self, config: Config, problem: Problem) -> list[str]:
        defines = super().defines(config, problem)
        return self.with_deduced_types(defines, problem, _cpp_type) if self._deduced else defines

    def variant(self, config: Config, call: Call, shelf: Shelf) -> CVariant:
        defines, compilation, name = (
            self.defines(config, call.actual),
            self._compilation(config),
            self._name(config, call),
        )
        entry = entry_point(self.entry, self.binder, call, self._language, self.bare_texts)

        def key() -> str:
            self.compiler.require()
            flags, is_asked = compilation.flags, compilation.hides_headers
            seen = self._preprocessed(defines, entry, flags, shelf.seconds) if is_asked else ""
            return digest(compilation.digest, name, entry, seen, *SHARED, *self._linking)

        def build() -> Binary:
            image = self._compiled(compilation, defines, entry, shelf.seconds)
            return Binary(image, {"needs": compilation.target.needs})

        try:
            binary, is_shipped = self._binary(name, config, shelf, key, build)
        except BuildError as error:
            self._blame_dtypes(call, str(error))
            raise
        if not is_shipped:
            keep_answers(shelf.cache)
        return CVariant(self, name, binary.image, call, self._shapes(config, defines), is_shipped)

    def _unit(self, defines: list[str], entry: str) -> tuple[str, list[str]]:
        """The text to compile, and the flags that go before it."""
        early, text = self.placed(defines)
        # gcc grumbles at `always_inline` without `inline`, which only the source can add.
        before = ["-iquote", self.text.folder, "-Wno-attributes", *(f"-D{each}" for each in early)]
        return f"{text}\n{entry}", before

    def _preprocessed(self, defines: list[str], entry: str, flags: Sequence[str], seconds: float) -> str:
        unit, before = self._unit(defines, entry)
        return self.compiler.preprocessed(self._language, unit, [*before, *flags], seconds)

    def _compiled(self, compilation: Compilation, defines: list[str], entry: str, seconds: float) -> bytes:
        # Each library makes linking slower, so it is named only if it can be needed.
        libraries = ["-lstdc++"] * (self._language == "c++") + ["-lm"] * bool(compilation.text.headers.wanted)
        after = [*compilation.flags, *self._linking, *libraries, *compilation.run_paths]
        return self.compiler.library(self._language, *self._unit(defines, entry), after, seconds)

    def _blame_dtypes(self, call: Call, complaint: str) -> None:
        """Where only the compiler knows a type, it is the one that finds a wrong dtype."""
        from tunewell.backends.native.layouts import blame_layout

        arguments = self.binder.prototype.arguments
        blame_layout(
            self.kernel, [each for each in arguments if each.alias not in self._parameters], call, complaint
        )
        aliases = {each.alias for each in arguments if each.name in call.open}
        first = complaint.partition("\n")[0]
        is_about_pointers = first.startswith(CALLER) and re.search(_WRONG_POINTER, first)
        if aliases and aliases.isdisjoint(self._parameters) and is_about_pointers:
            given = ", ".join(f"{name} is {call.arrays[name].dtype}" for name in call.open)
            raise ArgumentError(
                f"A dtype does not fit {self.kernel}: {given}. Convert it. The compiler says:\n{complaint}"
            ) from None

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> Output:
        from tunewell.backends.c.assembly import entry_for, output_of

        entry, compilation = (
            entry_for(self.entry, self.binder, problem, self._language),
            self._compilation(config),
        )
        unit, before = self._unit(defines := self.defines(config, problem), entry)
        own = compilation.flags_without_files
        self.compiler.require()

        def make() -> Sequence[str]:
            return self.compiler.assembly(self._language, unit, [*before, *own], shelf.seconds)

        try:
            seen = self._preprocessed(defines, entry, own, shelf.seconds) if compilation.hides_headers else ""
            parts = [compilation.digest, unit, seen, *before, *own]
            return output_of(*self._cached_texts(config, parts, shelf, make))
        except BuildError as error:
            if str(error).startswith(CALLER) and self.binder.open:
                remedy = f"Give the dtypes in the problem, such as {self.binder.open[0]}.dtype=float32."
                raise type(error)(f"{error}\n{remedy}") from None
            raise


def _cpp_type(dtype: str) -> str | None:
    kind = type_holding(dtype)
    return kind and ("bool" if kind == BOOL else spelling_in("c++", kind, is_open=True))


def _is_cpp(text: SourceText, compiler: Compiler, entry: str) -> bool:
    if chosen := text.flags.values("-x"):
        return "++" in chosen[-1]
    words = [os.path.basename(word) for word in compiler.command]
    words += [flag for each in text.choices for flag in each.flags.words if flag.startswith("-std=")]
    if "<" in entry or "::" in entry or any("++" in word for word in words):
        return True
    if text.path and text.path.endswith((".c", *_CPP_SUFFIXES)):
        return text.path.endswith(_CPP_SUFFIXES)
    headers = [each for path, each in text.headers.bare_texts.items() if path not in text.headers.in_fortran]
    code = "\n".join([text.bare_texts[0], *(each for each in headers if "__cplusplus" not in each)])
    has_linkage = 'extern "C"' in code and "__cplusplus" not in code
    return has_linkage or bool(re.search(_LOOKS_LIKE_CPP, re.sub(r'"[^"\n]*"|\[\[.*?\]\]', "", code)))


class CVariant(NativeVariant):
    identity: bytes  # The library itself.

    _program: CpuProgram

    def __init__(
        self, program: CpuProgram, name: str, image: bytes, call: Call, shapes: Shapes, is_shipped: bool
    ) -> None:
        super().__init__(program, name, digest(image), shapes)
        self._type = result = result_type(program.binder, call)
        self.identity, self.is_shipped = image, is_shipped
        integer, real = "Q" if result.dtype.startswith("u") else "q", "dd" if result.is_complex else "d"
        self.result = {"void": "", "bool": "?"}.get(result.dtype, integer if result.limits else real)

    @lazy
    def entry(self) -> Entry:
        return Entry(self.identity, self.result)

    def launcher(self) -> Callable[..., Any]:
        _ = self.entry  # A binary that cannot be loaded must fail now.
        return self.launch

    def launch(self, *args: Any, **kwargs: Any) -> Any:
        call = self._program.bind(args, kwargs)
        values = self._values(call)
        return self.entry(
            packed([call.arrays[each].address if isinstance(each, str) else each for each in values])
        )

    def remote(self, call: Call, shelf: Shelf) -> Remote:
        stopwatch = support_binary(_STOPWATCH, self._program.support_compiler, shelf)
        details = {"image": self.identity, "result": self.result, "stopwatch": stopwatch and stopwatch.image}
        return Remote(Entry.__module__, details, self._values(call), self._typed)

    def _values(self, call: Call) -> list[int | float | str]:
        if self.shapes:
            self._program.binder.require_room(call, self.shapes)
        return self._program.binder.values(call)

    def _typed(self, result: Any) -> Any:
        """A `float` is checked to its own precision, not to a double's."""
        dtype = self._type.dtype
        return np.dtype(dtype).type(result) if dtype in ("float16", "float32", "complex64") else result
