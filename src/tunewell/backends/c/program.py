"""`tw.C`: a kernel in C or C++, its binaries for this CPU, and its warm path."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import struct
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.backends.native.arguments import Binder, entry_point, result_type
from tunewell.backends.native.library import RESULTS, Entry, packed, release_openmp_threads
from tunewell.backends.native.program import (
    NativeProgram,
    NativeVariant,
    SourceText,
    TextSource,
    load_launcher,
    number_reader,
    support_binary,
)
from tunewell.backends.native.prototype import Argument, CType, NotFound
from tunewell.backends.native.templates import template_parameters
from tunewell.backends.protocol import MOST_ENTRIES, Gate, OnMiss, Program, Recipe, Remote, Sensitivity, Watch
from tunewell.core.arrays import is_tensor
from tunewell.core.call import Call, Host, Place
from tunewell.core.device import cpu_features
from tunewell.core.domain import Parameter
from tunewell.core.errors import ArgumentError, BuildError, Error
from tunewell.core.options import SCOPE, current_options
from tunewell.core.pytorch import untraced
from tunewell.core.records import Config, Problem, digest
from tunewell.core.state import lazy, once
from tunewell.toolchain.binaries import Binary, BinaryCache, Shelf
from tunewell.toolchain.compiler import (
    CALLER,
    SHARED,
    Compiler,
    Target,
    environment_digest,
    find_compiler,
    keep_answers,
    native_flags,
    recall_answers,
    resolve_target,
)
from tunewell.toolchain.inputs import SystemHeaders, macros

if TYPE_CHECKING:
    from tunewell.toolchain.assembly.output import Output

SUPPORT_FILES = _LAUNCHER, _STOPWATCH = [
    str(Path(__file__).with_name(each)) for each in ("launcher.c", "stopwatch.c")
]

_WIDEST_VECTOR = 64  # bytes
_CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".hpp", ".hh")
_LOOKS_LIKE_CPP = (
    r"\btemplate\s?<|\bnamespace\s\w*\s?[{;]|\w::\w|\w_cast<|\bconstexpr\b|#\s?include\s?<\w+>"
    r"|\busing \w+ ?=|\bnullptr\b|\bauto\s?[&*]?\s?\w+\s?[=:]"
)
_WRONG_POINTER = "incompatible pointer|cannot convert"

_INTEGER, _REAL, _ARRAY = range(3)
_LARGEST_SLOT = 2**63 - 1
_LENGTH = struct.Struct("q")
_PYTHON = ctypes.py_object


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

    def _recall(self, options: Mapping[str, Any]) -> None:
        recall_answers(BinaryCache(current_options(options).home))

    def _read(self, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]) -> Program:
        return CProgram(self, kernel, parameters, key)


_guard_forks = once(lambda: os.register_at_fork(before=release_openmp_threads))


class CProgram(NativeProgram):
    def __init__(
        self, source: C, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]
    ) -> None:
        text, self._compiler = SourceText(source, parameters), find_compiler(source._compiler)
        is_cpp = _is_cpp(text, self._compiler, source._entry or kernel)
        self._language = "c++" if is_cpp else "c"
        super().__init__(
            source, text, kernel, parameters, template_parameters(text.bare_texts) if is_cpp else ()
        )
        try:
            prototype = self.prototype()
        except NotFound as error:
            raise Error(f"{error}{self._syntax_error()}") from None
        self.binder = Binder(kernel, prototype, source._sizes, key, text.bare_texts)
        self.names = self.binder.names
        self.sensitivity = Sensitivity(_WIDEST_VECTOR, reads_problem=source._constants is not None)

    def _syntax_error(self) -> str:
        """The compiler's complaint about a source in which the entry was not found, if it has one."""
        first = {name: each.values[0] for name, each in self._parameters.items()}
        try:
            self._compiled(macros(first, self._parameters), "", 60)
        except Error as error:
            if isinstance(error, BuildError) and not self._source._constants:
                return f" The compiler says:\n{error}"
        return ""

    @property
    def compiler(self) -> Compiler:
        return self._compiler

    @lazy
    def _flags(self) -> tuple[str, ...]:
        own = [word for word in self.text.flags.words if not word.startswith("-x")]
        return (*native_flags(self.compiler, self._language, own), *own)

    @lazy
    def _resolved(self) -> Target:
        return resolve_target(self.compiler, self._language, self._flags)

    def _target(self) -> tuple[str, str | None]:
        target = self._resolved
        parts = target.options or [target.macros, *sorted(cpu_features())]
        return digest(*parts), target.label if self.compiler.found else None

    @lazy
    def _system(self) -> SystemHeaders:
        return SystemHeaders(self.text.headers.wanted, self._resolved.search)

    @lazy
    def _exact_digest(self) -> str:
        """All that goes into every config's binary. Lines and paths count only if they can get into it."""
        flags, compiler, target = self.text.flags, self.compiler, self._resolved
        texts, places = self.text.exact_parts(self._system)
        run_paths = [flag for flag in flags.words if flag.startswith("-Wl,")]
        return digest(
            digest(*texts, *self.text.headers.names.values()),
            digest(*places, *run_paths, *flags.shared_library_folders),
            digest(*flags.portable, *flags.linked_digests()),
            digest(compiler.fingerprint, compiler.content, target.backend, environment_digest()),
            digest(self._language, self._target()[0], target.macros, self._system.digest),
        )

    def place(self) -> Place:
        return Host()

    def linked_files(self) -> Sequence[str]:
        flags = self.text.flags
        patterns = [
            (Path(folder), f"lib{name}.*") for folder in flags.values("-L") for name in flags.values("-l")
        ]
        return [
            *flags.values(""),
            *(str(each) for folder, pattern in patterns for each in folder.glob(pattern)),
        ]

    def _name(self, defines: Sequence[str], call: Call) -> str:
        return digest(self._parts_digest, *defines, *(call.arrays[each].dtype for each in call.open))

    def variant_name(self, config: Config, call: Call) -> str:
        return self._name(self.defines(config, call.actual), call)

    def variant(self, config: Config, call: Call, shelf: Shelf) -> CVariant:
        defines = self.defines(config, call.actual)
        name, entry = self._name(defines, call), entry_point(self.entry, self.binder, call, self._language)

        def key() -> str:
            self.compiler.require()
            seen = self._preprocessed(defines, entry, self._flags, shelf)
            return digest(self._exact_digest, name, entry, seen, *SHARED)

        def build() -> Binary:
            return Binary(self._compiled(defines, entry, shelf.seconds), {"needs": self._resolved.needs})

        try:
            binary, is_shipped = self._binary(name, config, shelf, key, build)
        except BuildError as error:
            self._blame_dtypes(call, str(error))
            raise
        if not is_shipped:
            keep_answers(shelf.cache)
        return CVariant(self, name, binary.image, result_type(self.binder, call), is_shipped)

    def _unit(self, defines: list[str], entry: str) -> tuple[str, list[str]]:
        """The text to compile, and the flags that go before it."""
        early, text = self.placed(defines)
        # gcc grumbles at `always_inline` without `inline`, which only the source can add.
        before = ["-iquote", self.text.folder, "-Wno-attributes", *(f"-D{each}" for each in early)]
        return f"{text}\n{entry}", before

    def _preprocessed(self, defines: list[str], entry: str, flags: Sequence[str], shelf: Shelf) -> str:
        """The unit with its headers in it, if only the compiler can say which it reads. Else empty."""
        if not (self.text.headers.computed or self._system.computed or not self._resolved.search):
            return ""
        unit, before = self._unit(defines, entry)
        return self.compiler.preprocessed(self._language, unit, [*before, *flags], shelf.seconds)

    def _compiled(self, defines: list[str], entry: str, seconds: float) -> bytes:
        # Each library makes linking slower, so it is named only if it can be needed.
        libraries = ["-lstdc++"] * (self._language == "c++") + ["-lm"] * bool(self.text.headers.wanted)
        run_paths = (f"-Wl,-rpath,{folder}" for folder in self.text.flags.shared_library_folders)
        after = [*self._flags, *libraries, *run_paths]
        return self.compiler.library(self._language, *self._unit(defines, entry), after, seconds)

    def _blame_dtypes(self, call: Call, complaint: str) -> None:
        """Where only the compiler knows a pointer's type, it is the one that finds a wrong dtype."""
        aliases = {each.alias for each in self.binder.prototype.arguments if each.name in call.open}
        first = complaint.partition("\n")[0]
        is_about_pointers = first.startswith(CALLER) and re.search(_WRONG_POINTER, first)
        if aliases and aliases.isdisjoint(self._parameters) and is_about_pointers:
            given = ", ".join(f"{name} is {call.arrays[name].dtype}" for name in call.open)
            raise ArgumentError(
                f"A dtype does not fit {self.kernel}: {given}. Convert it. The compiler says:\n{complaint}"
            ) from None

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> Output:
        from tunewell.backends.c.assembly import entry_for, output_of

        entry = entry_for(self.entry, self.binder, problem, self._language)
        unit, before = self._unit(defines := self.defines(config, problem), entry)
        own = [each for each in self._flags if each not in self.text.flags.values("")]
        self.compiler.require()

        def make() -> Sequence[str]:
            return self.compiler.assembly(self._language, unit, [*before, *own], shelf.seconds)

        try:
            seen = self._preprocessed(defines, entry, own, shelf)
            return output_of(
                *self._cached_texts([self._exact_digest, unit, seen, *before, *own], shelf, make)
            )
        except BuildError as error:
            if str(error).startswith(CALLER) and self.binder.open:
                remedy = f"Give the dtypes in the problem, such as {self.binder.open[0]}.dtype=float32."
                raise type(error)(f"{error}\n{remedy}") from None
            raise

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        flags = ["-O3", "-march=native", *self.text.flags.portable]
        return Recipe(self.defines(config, problem), self.templated, flags)

    def preparations(self, shelf: Shelf) -> Sequence[Callable[[], object]]:
        return [functools.partial(support_binary, path, self.compiler, shelf) for path in SUPPORT_FILES]

    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        if launcher := load_launcher(_LAUNCHER, self.compiler, shelf):
            return CGate(launcher, self.binder, watch, miss)
        from tunewell.backends.warm_keys import PythonGate

        return PythonGate(self.names, watch, miss)


def _is_cpp(text: SourceText, compiler: Compiler, entry: str) -> bool:
    if chosen := text.flags.values("-x"):
        return "++" in chosen[-1]
    words = [os.path.basename(word) for word in compiler.command]
    words += [flag for flag in text.flags.words if flag.startswith("-std=")]
    if "<" in entry or "::" in entry or any("++" in word for word in words):
        return True
    if text.path and text.path.endswith((".c", *_CPP_SUFFIXES)):
        return text.path.endswith(_CPP_SUFFIXES)
    code = "\n".join(
        [text.bare_texts[0], *(each for each in text.bare_texts[1:] if "__cplusplus" not in each)]
    )
    has_linkage = 'extern "C"' in code and "__cplusplus" not in code
    return has_linkage or bool(re.search(_LOOKS_LIKE_CPP, re.sub(r'"[^"\n]*"|\[\[.*?\]\]', "", code)))


class CVariant(NativeVariant):
    identity: bytes  # The library itself.

    def __init__(self, program: CProgram, name: str, image: bytes, result: CType, is_shipped: bool) -> None:
        super().__init__(program, name, digest(image))
        self.identity, self._type, self.is_shipped = image, result, is_shipped
        integer = "Q" if result.dtype.startswith("u") else "q"
        self.result = {"void": "", "bool": "?"}.get(result.dtype, integer if result.limits else "d")

    @lazy
    def entry(self) -> Entry:
        return Entry(self.identity, self.result)

    def launcher(self) -> Callable[..., Any]:
        _ = self.entry  # A binary that cannot be loaded must fail now.
        return self.launch

    def launch(self, *args: Any, **kwargs: Any) -> Any:
        call = self._program.bind(args, kwargs)
        values = self._program.binder.values(call)
        return self.entry(
            packed([call.arrays[each].address if isinstance(each, str) else each for each in values])
        )

    def remote(self, call: Call, shelf: Shelf) -> Remote:
        stopwatch = support_binary(_STOPWATCH, self._program.compiler, shelf)
        details = {"image": self.identity, "result": self.result, "stopwatch": stopwatch and stopwatch.image}
        return Remote(Entry.__module__, details, self._program.binder.values(call), self._typed)

    def _typed(self, result: Any) -> Any:
        """A `float` is checked to its own precision, not to a double's."""
        dtype = self._type.dtype
        return np.dtype(dtype).type(result) if dtype in ("float16", "float32") else result


class CGate:
    """The `Gate` of a C kernel: Python's side of launcher.c.

    A key ends with the values that only `sizes` reads. Keys that differ only in those share an answer.
    """

    def __init__(self, launcher: ctypes.CDLL, binder: Binder, watch: Watch, miss: OnMiss) -> None:
        self._binder, self._miss, self._launcher = binder, miss, launcher
        self._table: dict[bytes, bytes] = {}
        self._answers: dict[bytes, tuple[int, int]] = {}  # By the first part of a key.
        arguments = binder.prototype.arguments
        self._arrays = [each.name for each in arguments if each.is_array]
        self._entry = struct.Struct(f"P{1 + len(self._arrays)}q")
        names = [sys.intern(each.name) for each in arguments]
        readers = [_reader(each, watch) for each in arguments]
        objects = (self._table, self._slow_call, SCOPE, np.ndarray, np.integer, np.floating, "shape")
        plan = struct.pack(
            "7P3q", *map(id, objects), watch.sensitivity.alignment, watch.kinds is not None, len(arguments)
        )
        for each, name, reader in zip(arguments, names, readers, strict=True):
            # An open type's range depends on the arrays, so Python sees each new value.
            is_exact = name in watch.exact or not (each.is_array or each.type)
            flags = _kind(each), is_exact, name in binder.watched
            plan += struct.pack("5qd2P", *flags, *_bounds(each), id(name), id(reader) if reader else 0)
        make_gate = ctypes.PYFUNCTYPE(_PYTHON, _PYTHON)(("tunewell_gate", launcher))
        self.call: Callable[..., Any] = make_gate((plan, objects, names, readers))
        if "torch" in sys.modules and hasattr(sys.modules["torch"], "nn"):
            _introduce_tensors(launcher)

    def remember(self, key: bytes, variant: Any, call: Call) -> None:
        entry: Entry = variant.entry
        if len(self._answers) >= MOST_ENTRIES:
            self._answers.clear()
        answer = self._answers[_first_part(key)] = entry.address, RESULTS.index(variant.result)
        self._enter(key, answer, call.named)

    def _enter(self, key: bytes, answer: tuple[int, int], named: dict[str, Any]) -> None:
        least = self._binder.least_counts(named)
        if len(self._table) >= MOST_ENTRIES:
            self._table.clear()
        self._table[key] = self._entry.pack(*answer, *[least.get(name, 0) for name in self._arrays])

    @untraced
    def _slow_call(self, key: bytes | None, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        kwargs = kwargs or {}
        if key is None:
            if any(map(is_tensor, (*args, *kwargs.values()))):
                _introduce_tensors(self._launcher)
        elif key not in self._table and (answer := self._answers.get(_first_part(key))):
            self._enter(key, answer, dict(zip(self._binder.names, args, strict=False), **kwargs))
            return self.call(*args, **kwargs)
        return self._miss(key, args, kwargs)


def _first_part(key: bytes) -> bytes:
    return key[: _LENGTH.unpack_from(key)[0]]


def _reader(argument: Argument, watch: Watch) -> Callable[[Any], Any] | None:
    """C code cannot see an array's shape, so that counts only for its bucket."""
    if argument.is_array and argument.name not in watch.bucketed:
        return None
    return number_reader(watch, argument.name, _kind(argument) != _REAL)


def _kind(argument: Argument) -> int:
    return _ARRAY if argument.is_array else _INTEGER if argument.type and argument.type.limits else _REAL


def _bounds(argument: Argument) -> tuple[int, int, float]:
    if argument.type is None:
        return 0, 0, 2.0**53 - 1
    least, most = argument.type.limits or (0, 0)
    return least, min(most, _LARGEST_SLOT), argument.type.largest


@once
def _introduce_tensors(launcher: ctypes.CDLL) -> None:
    """Without DLPack's C exchange API, which older releases lack, tensors go the slow way."""
    torch = sys.modules["torch"]
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, _PYTHON, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    introduce = ctypes.PYFUNCTYPE(None, *[_PYTHON] * 5, ctypes.c_void_p)(("tunewell_know_tensors", launcher))
    tensor = torch.Tensor
    exchange = unwrap(capsule, b"dlpack_exchange_api")
    introduce(
        tensor, torch.nn.Parameter, sys.intern("requires_grad"), tensor.is_neg, tensor.is_conj, exchange
    )
