"""A C kernel that has been read: its build, its binaries, and how they are called."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.backends.c.arguments import Binder
from tunewell.backends.c.compile import SHARED, compile_assembly, compile_library, preprocess, require
from tunewell.backends.c.loading import load_library
from tunewell.backends.c.native_gate import NativeGate
from tunewell.backends.c.prototype import NotFound
from tunewell.backends.c.reading import Reading
from tunewell.backends.c.slots import Entry, packed
from tunewell.backends.c.support import SUPPORT_FILES, cpu_probes, support_binary
from tunewell.backends.c.templates import template_parameters
from tunewell.backends.c.text import Text
from tunewell.backends.c.types import CType
from tunewell.backends.c.unit import entry_point, macros, result_type
from tunewell.backends.protocol import (
    CompilerOutput,
    Gate,
    OnMiss,
    Probes,
    Program,
    Recipe,
    Refused,
    Remote,
    Sensitivity,
    Watch,
)
from tunewell.backends.python_gate import PythonGate
from tunewell.backends.warm_keys import layouts_are_known
from tunewell.core.call import Call, Host, Place
from tunewell.core.domain import Parameter
from tunewell.core.errors import ArgumentError, BuildError, Error
from tunewell.core.records import Build, Config, Problem, canonical, digest, plain
from tunewell.core.state import count, lazy
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.scratch import CALLER

if TYPE_CHECKING:
    from tunewell.backends.c.source import C

_WIDEST_VECTOR = 64  # bytes


class CProgram(Program):
    runs_in_worker = has_binaries = True

    def __init__(
        self, source: C, text: Text, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]
    ) -> None:
        self._kernel, self._parameters, self._constants = kernel, parameters, source._constants
        self.text, self.bare_texts = text, text.bare_texts
        templated = template_parameters(text.bare_texts) if text.language == "c++" else set()
        self._reading = Reading(source, text, kernel, parameters, templated)
        try:
            prototype = self._reading.prototype()
        except NotFound as error:
            raise Error(f"{error}{self._syntax_error()}") from None
        self.binder = Binder(kernel, prototype, source._sizes, key, text.bare_texts)
        self.sensitivity = Sensitivity(_WIDEST_VECTOR, reads_problem=source._constants is not None)
        self.names = self.binder.names
        self._source_digest = digest(canonical(self._reading.parts))

    def _syntax_error(self) -> str:
        """The compiler's word on a source in which the entry was not found."""
        text = self.text
        try:
            defines = macros(
                {name: each.values[0] for name, each in self._parameters.items()}, self._parameters
            )
            compile_library(text.compiler, text.language, *self._unit(defines, ""), text.compile_flags, 60)
        except Error as error:
            return (
                f" The compiler says:\n{error}"
                if isinstance(error, BuildError) and not self._constants
                else ""
            )
        return ""

    @lazy
    def build(self) -> Build:
        return Build(self._source_digest, self.text.target_digest, digest(self.text.compiler.fingerprint))

    @lazy
    def about(self) -> Mapping[str, Any]:
        compiler = self.text.compiler
        tools = {"compiler": compiler.label, "target": self.text.target.label} if compiler.found else {}
        return {name: part for name, part in self._reading.parts.items() if part} | tools

    def place(self) -> Place:
        return Host()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self.binder.bind(args, kwargs)

    def linked_files(self) -> Sequence[str]:
        flags = self.text.flags
        patterns = [
            (Path(folder), f"lib{name}.*") for folder in flags.values("-L") for name in flags.values("-l")
        ]
        return [
            *flags.values(""),
            *(str(each) for folder, pattern in patterns for each in folder.glob(pattern)),
        ]

    def variant_name(self, config: Config, call: Call) -> str:
        return self._name(self._reading.defines(config, call.actual), call)

    def _name(self, defines: list[str], call: Call) -> str:
        """What a bundle knows a binary by: the same on every machine, with or without a compiler."""
        return digest(self._source_digest, *defines, *(call.arrays[each].dtype for each in call.open))

    def variant(self, config: Config, call: Call, shelf: Shelf) -> CVariant:
        defines = self._reading.defines(config, call.actual)
        name, entry = (
            self._name(defines, call),
            entry_point(self._reading.entry, self.binder, call, self.text.language),
        )
        result = result_type(self.binder, call)
        if (shelf.shipped_first or not self.text.compiler.found) and (binary := shelf.shipped(name)):
            count("binary_hits")
            return CVariant(self, name, binary.image, result, is_shipped=True)
        try:
            binary = self._built(defines, entry, {"variant": name, "config": plain(config)}, shelf)
        except BuildError as error:
            self._blame_dtypes(call, str(error))
            raise
        return CVariant(self, name, binary.image, result, is_shipped=False)

    def is_at_hand(self, config: Config, call: Call, shelf: Shelf) -> bool:
        return self.text.compiler.found or shelf.shipped(self.variant_name(config, call)) is not None

    def _blame_dtypes(self, call: Call, complaint: str) -> None:
        """Where only the compiler knows a pointer's type, it is the one that finds a wrong dtype."""
        aliases = {each.alias for each in self.binder.prototype.arguments if each.name in call.open}
        first = complaint.partition("\n")[0]
        is_about_pointers = first.startswith(CALLER) and re.search(
            "incompatible pointer|cannot convert", first
        )
        if aliases and aliases.isdisjoint(self._parameters) and is_about_pointers:
            given = ", ".join(f"{name} is {call.arrays[name].dtype}" for name in call.open)
            raise ArgumentError(
                f"A dtype does not fit {self._kernel}: {given}. Convert it. The compiler says:\n{complaint}"
            ) from None

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> CompilerOutput:
        from tunewell.backends.c.listing import entry_for, left_open, listing_of

        text = self.text
        entry = entry_for(self._reading.entry, self.binder, problem, text.language)
        unit, before = self._unit(self._reading.defines(config, problem), entry)
        flags = [*before, *(each for each in text.compile_flags if each not in text.flags.values(""))]
        require(text.compiler)
        job = text.compiler, text.language, unit, flags, shelf.seconds
        try:
            seen = preprocess(*job) if text.needs_preprocessor else ""
            key = digest("listing", __version__, text.exact_digest, unit, seen, *flags)
            made = shelf.cache.texts_once(key, lambda: compile_assembly(*job), self._reading.is_unchanged)
            return listing_of(*made)
        except BuildError as error:
            if str(error).startswith(CALLER) and (names := left_open(self.binder)):
                remedy = f"Give the dtypes in the problem, such as {names[0]}.dtype=float32."
                raise type(error)(f"{error}\n{remedy}") from None
            raise

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        flags = ["-O3", "-march=native", *self.text.flags.portable]
        return Recipe(self._reading.defines(config, problem), self._reading.templated, flags)

    def _unit(self, defines: list[str], entry: str) -> tuple[str, list[str]]:
        """The text to compile, and the flags that go before it."""
        early, text = self._reading.placed(defines)
        # gcc grumbles at `always_inline` without `inline`, which only the source can add.
        before = ["-iquote", self.text.folder, "-Wno-attributes", *(f"-D{each}" for each in early)]
        return f"{text}\n{entry}", before

    def _built(self, defines: list[str], entry: str, about: dict[str, Any], shelf: Shelf) -> Binary:
        text = self.text
        require(text.compiler)
        unit, before = self._unit(defines, entry)
        seen = ""
        if text.needs_preprocessor:
            seen = preprocess(
                text.compiler, text.language, unit, [*before, *text.compile_flags], shelf.seconds
            )
        key = digest(text.exact_digest, about["variant"], entry, seen, *SHARED)
        if binary := shelf.cache.get(key):
            count("binary_hits")
            return binary

        def build() -> Binary:
            from tunewell.toolchain.features import features_needed

            after = [*text.compile_flags, *self._libraries()]
            image = compile_library(text.compiler, text.language, unit, before, after, shelf.seconds)
            count("compiles")
            return Binary(image, about | {"build": self.build, "needs": features_needed(text.target.macros)})

        return shelf.cache.build_once(key, build, self._reading.is_unchanged)

    def _libraries(self) -> list[str]:
        # Each makes linking slower, so it is named only if it can be needed.
        is_cpp = self.text.language == "c++"
        libraries = [*(["-lstdc++"] if is_cpp else []), *(["-lm"] if self.text.headers.wanted else [])]
        return [*libraries, *(f"-Wl,-rpath,{folder}" for folder in self.text.flags.shared_library_folders)]

    def preparations(self, shelf: Shelf) -> Sequence[Callable[[], object]]:
        return [functools.partial(support_binary, name, self.text.compiler, shelf) for name in SUPPORT_FILES]

    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        if layouts_are_known() and (launcher := support_binary("launcher.c", self.text.compiler, shelf)):
            try:
                return NativeGate(load_library(launcher.image), self.binder, watch, miss)
            except BuildError:  # This Python does not export its functions.
                pass
        return PythonGate(self.names, watch, miss)

    def device_probes(self) -> Probes:
        return cpu_probes()


class CVariant:
    def __init__(self, program: CProgram, name: str, image: bytes, result: CType, is_shipped: bool) -> None:
        self._program, self._name, self._type = program, name, result
        self.identity, self.is_shipped = image, is_shipped
        integer = "Q" if result.dtype.startswith("u") else "q"
        self.result = {"void": "", "bool": "?"}.get(result.dtype, integer if result.limits else "d")

    @lazy
    def binary(self) -> list[str]:
        return [self._name, digest(self.identity)[:16]]

    @lazy
    def entry(self) -> Entry:
        return Entry(self.identity, self.result)

    def launcher(self) -> Callable[..., Any]:
        entry, binder = self.entry, self._program.binder

        def launch(*args: Any, **kwargs: Any) -> Any:
            call = binder.bind(args, kwargs)
            values = binder.values(call)
            return entry(
                packed([call.arrays[each].address if isinstance(each, str) else each for each in values])
            )

        return launch

    def quick_launcher(self, shelf: Shelf, refused: Refused) -> Callable[..., Any]:
        def miss(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                call = self._program.bind(args, kwargs)
            except ArgumentError:
                return refused(args, kwargs)
            if key is not None:
                gate.remember(key, self, call)
            return self.launcher()(*args, **kwargs)

        gate = self._program.gate(Watch(), miss, shelf)
        return gate.call

    def remote(self, call: Call, shelf: Shelf) -> Remote:
        stopwatch = support_binary("stopwatch.c", self._program.text.compiler, shelf)
        details = {"image": self.identity, "result": self.result, "stopwatch": stopwatch and stopwatch.image}
        return Remote("tunewell.backends.c.runner", details, self._program.binder.values(call), self._typed)

    def _typed(self, result: Any) -> Any:
        """A `float` is checked to its own precision, not to a double's."""
        return (
            np.dtype(self._type.dtype).type(result) if self._type.dtype in ("float16", "float32") else result
        )
