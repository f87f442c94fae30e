"""The parts of a `Source`, `Program` and `Variant` that every language compiled from text shares."""

from __future__ import annotations

import ctypes
import json
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunewell.backends.native.arguments import Binder
from tunewell.backends.native.library import load_library
from tunewell.backends.native.prototype import Argument, Prototype, read_prototype, read_signature
from tunewell.backends.native.templates import use_as_macro
from tunewell.backends.protocol import Program, Refused, Source, Variant, Watch, declaring_module, real_kind
from tunewell.core.arrays import layouts_are_known
from tunewell.core.call import Call
from tunewell.core.domain import Parameter
from tunewell.core.errors import ArgumentError, BuildError, Error, warn_once
from tunewell.core.expressions import Expression
from tunewell.core.hints import Unroll
from tunewell.core.records import Build, Config, Problem, canonical, digest, plain
from tunewell.core.state import count, lazy, once
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.compiler import Compiler, environment_digest
from tunewell.toolchain.inputs import (
    Dialect,
    Headers,
    SystemHeaders,
    bare,
    directive,
    macros,
    read_flags,
    read_source,
    unroll_counts,
    without_blank_lines,
)

Constants = Callable[[Problem], Mapping[str, Any]]

_TELLS_LINES = ("__LINE__", "__builtin_LINE", "source_location")
_TELLS_PATHS = ("__FILE__", "__BASE_FILE__", "__builtin_FILE", "source_location")
_DEBUG_FLAGS = ("-g", "-fsanitize", "-fprofile", "--coverage")

_SUPPORT_FLAGS = ("-O2",)
_support_at_hand: dict[tuple[str, Compiler, Path], Binary | None] = {}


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
        self._declared()

    def _declared(self) -> None:
        """What must be done before any call."""


class SourceText:
    """A source and its own headers, in any dialect, as they were when the kernel was first used.

    With `folder_is_angled`, `#include <...>` looks beside the source too, as most GPU compilers are told to.
    """

    def __init__(
        self, source: TextSource, parameters: Mapping[str, Parameter], folder_is_angled: bool = False
    ) -> None:
        self._folder_is_angled = folder_is_angled
        given, folder = source._source, source._folder
        self.path: str | None
        self.path, self.text = (None, given) if source._is_text else read_source(given, folder)
        self.flags = read_flags(source._flags, folder)
        self.folder = os.path.dirname(self.path) if self.path else folder
        # The values of macros may name headers.
        strings = [value for each in parameters.values() for value in each.values if isinstance(value, str)]
        self._macro_values = [*self.flags.values("-D"), *strings]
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
        if not (for_debugging or system.tells_lines or any(word in code for word in _TELLS_LINES)):
            texts = [without_blank_lines(text) for text in texts]
        places = [self.path or "", *self.headers.texts]
        if not (for_debugging or system.tells_paths or any(word in code for word in _TELLS_PATHS)):
            places = []
        return texts, places

    def is_current(self) -> bool:
        """Whether the headers on disk are still those that the digests describe."""
        return not (self.headers.texts or self.headers.wanted) or self._scan().texts == self.headers.texts


class NativeProgram(Program):
    """What is worked out from a source with no compiler, and the way from a config to its binary.

    `templated` are the names that the source's templates declare. `prelude` defines the dialect's own words.
    """

    runs_in_worker = has_binaries = True
    binder: Binder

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
        self._source, self.text, self.kernel, self._parameters = source, text, kernel, parameters
        self.dialect, self.templated, self.bare_texts = dialect, templated, text.bare_texts
        self._texts = [*text.bare_texts, prelude]
        self._cleared: set[str] = set()  # Templated names that the source does not need as macros.
        self.entry, self.sizes = source._entry or kernel, source._sizes
        # What decisions know the source by.
        self._parts = text.digests | {"entry": " ".join([self.entry, *(source._signature or "").split()])}
        if source._constants is not None:
            from tunewell.toolchain.python_code import portable_digest

            self._parts["constants"] = portable_digest(source._constants)[:16]

    @property
    @abstractmethod
    def compiler(self) -> Any:
        """It has `found`, `label` and `fingerprint`."""

    @abstractmethod
    def _target(self) -> tuple[str, str | None]:
        """The processor that it is built for: a digest, and a few words."""

    @abstractmethod
    def _name(self, defines: Sequence[str], call: Call) -> str:
        """What a bundle knows a binary by: the same on every machine that can run it, compiler or not."""

    @lazy
    def _parts_digest(self) -> str:
        return digest(canonical(self._parts))

    @lazy
    def build(self) -> Build:
        return Build(self._parts_digest, self._target()[0], digest(self.compiler.fingerprint))

    @lazy
    def about(self) -> Mapping[str, Any]:
        tools = {"compiler": self.compiler.found and self.compiler.label, "target": self._target()[1]}
        return {name: part for name, part in (self._parts | tools).items() if part}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self.binder.bind(args, kwargs)

    def is_at_hand(self, config: Config, call: Call, shelf: Shelf) -> bool:
        return self.compiler.found or bool(shelf.shipped(self._name(self.defines(config, call.actual), call)))

    def _binary(
        self, name: str, config: Config, shelf: Shelf, key: Callable[[], str], build: Callable[[], Binary]
    ) -> tuple[Binary, bool]:
        """A config's binary from a bundle, the cache or `build`, and whether it came from a bundle.

        `key` gives a digest of all that goes into it. It needs a compiler, so bundles are asked first.
        """

        def built() -> Binary:
            image, about = build()
            count("compiles")
            return Binary(image, {"variant": name, "config": plain(config), "build": self.build, **about})

        shipped = shelf.shipped(name) if shelf.shipped_first or not self.compiler.found else None
        if binary := shipped or shelf.cache.get(exact := key()):
            count("binary_hits")
            return binary, shipped is not None
        return shelf.cache.build_once(exact, built, self._is_unchanged), False

    def _cached_texts(
        self, parts: Sequence[str], shelf: Shelf, make: Callable[[], Sequence[str]]
    ) -> list[str]:
        """What a compiler says for `inspect`. It is cached with no image, so it never goes into a bundle."""
        key, cache = digest("listing", __version__, *parts), shelf.cache
        kept = cache.get(key) or cache.build_once(
            key, lambda: Binary(b"", {"texts": make()}), self._is_unchanged
        )
        return list(kept.about["texts"])

    def prototype(self) -> Prototype:
        """The entry's prototype. A type that differs between configs is left open."""
        text, unknown, constants = self.text, set(self._parameters), self._source._constants
        code = "\n".join(text.bare_texts) if "#" in text.bare_texts[0] else ""
        guarded = set(re.findall(r"#\s?if(?:ndef |\s?!\s?defined\s?\(?)(\w+)", code)) if code else set()
        for name in sorted(unknown - guarded) if code else ():
            if re.search(rf"(?m)^#\s?define {re.escape(name)}\b", code):
                warn_once(
                    ("defined", self.kernel, name),
                    f"The source of {self.kernel} defines {name} itself, which overrides the tuned value. "
                    f"Put that line under `#ifndef {name}`.",
                )
        for name in sorted(unknown & unroll_counts(code) if code else ()):
            if self._parameters[name].hint is Unroll:
                raise Error(
                    f"{name} is a tw.Unroll, which stands for a whole pragma, but {self.kernel} uses it as "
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
                    f"The type {each.alias} of `{each.name}` in {self.kernel} is not known without "
                    "compiling, so its range cannot be checked. Pass `signature=`, a prototype with plain "
                    "types."
                )
            if each.name in self._parameters:
                raise Error(
                    f"{each.name} is both a parameter and an argument of {self.kernel}. Rename one of them."
                )
        return prototype

    def declared(self, declaration: str, defines: Sequence[str] = ()) -> Argument:
        """What a declaration, such as `real *x`, means in this source under these macros."""
        known = [*self.text.flags.values("-D"), *defines]
        unknown = () if defines else self._parameters
        return read_signature(f"void f({declaration})", self._texts, known, unknown).arguments[0]

    def _constants(self, problem: Problem) -> Mapping[str, Any]:
        given = self._source._constants
        try:
            constants = given(dict(problem)) if callable(given) else given or {}
        except Exception as error:
            raise Error(
                f"`constants` of {self.kernel} raised {error!r}. It is given the problem, {problem}."
            ) from error
        if not isinstance(constants, Mapping) or not constants.keys().isdisjoint(self._parameters):
            raise Error(
                f"`constants` of {self.kernel} gave {constants!r}. It must give a dict of macro name to "
                "value, with none of the space's names."
            )
        return constants

    def defines(self, config: Config, problem: Problem) -> list[str]:
        """The macros of one config, as `NAME=text`."""
        values = {**config, **self._constants(problem)}
        for name in values if self.templated else ():
            if name in self.templated and name not in self._cleared:
                self._require_no_clash(name)
        return macros(values, self._parameters, self.dialect)

    def _require_no_clash(self, name: str) -> None:
        if line := use_as_macro(name, self.text.bare_texts):
            raise Error(
                f"A template in {self.kernel} has a parameter called {name}, so {name} is a macro in "
                f"`entry` alone, and this line would not see its value: `{line[:200]}`. Rename the "
                "template's parameter."
            )
        self._cleared.add(name)

    def placed(self, defines: Sequence[str]) -> tuple[list[str], str]:
        """The macros that go before the source, and the source with the rest after it.

        A name that a template declares too is defined after the source, where only the entry sees it.
        """
        late = [each for each in defines if each.partition("=")[0] in self.templated]
        shown = json.dumps(self.text.path or f"<{self.kernel}>", ensure_ascii=False)
        lines = [f"#line 1 {shown}", self.text.text, "", *map(directive, late)]
        return [each for each in defines if each not in late], "\n".join(lines)

    def _is_unchanged(self) -> bool:
        if not (unchanged := self.text.is_current()):
            warn_once(
                ("edited", self._parts_digest),
                f"A header of {self.kernel} was edited while this process ran, so new binaries are not "
                "cached. Declare the kernel again, or restart, to use the edit everywhere.",
            )
        return unchanged


class NativeVariant(Variant):
    """A `Variant` of a `NativeProgram`. `name` and `code_digest` are the two parts of `Variant.binary`."""

    def __init__(self, program: NativeProgram, name: str, code_digest: str) -> None:
        self._program, self.binary = program, [name, code_digest[:16]]

    @abstractmethod
    def launch(self, *args: Any, **kwargs: Any) -> Any:
        """Runs it in this process, with every check."""

    def _takes(self, call: Call) -> bool:
        """Whether it can run a call that its program accepts."""
        return True

    def quick_launcher(self, shelf: Shelf, refused: Refused) -> Callable[..., Any]:
        def miss(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            try:
                call = self._program.bind(args, kwargs)
            except ArgumentError:
                return refused(args, kwargs)
            if not self._takes(call):
                return refused(args, kwargs)
            if key is not None:
                gate.remember(key, self, call)
            return self.launch(*args, **kwargs)

        gate = self._program.gate(Watch(), miss, shelf)
        return gate.call


def support_binary(path: str, compiler: Compiler, shelf: Shelf) -> Binary | None:
    """One of tunewell's own C files, built on the user's machine or carried in a bundle.

    None if it cannot be had, in which case a slower way in Python serves.
    """
    text = _support_text(path)
    variant = digest(text, os.uname().machine)
    if shipped := shelf.shipped(variant):
        return shipped
    key = digest(variant, compiler.fingerprint, compiler.content, environment_digest(), *_SUPPORT_FLAGS)

    def build() -> Binary:
        image = compiler.library("c", text, _SUPPORT_FLAGS, (), shelf.seconds)
        return Binary(image, {"variant": variant, "needs": [os.uname().machine]})

    if (place := (path, compiler, shelf.cache.folder)) not in _support_at_hand:
        try:
            _support_at_hand[place] = shelf.cache.get(key) or shelf.cache.build_once(key, build, lambda: True)
        except Error:
            _support_at_hand[place] = None
    return _support_at_hand[place]


_support_text = once(lambda path: Path(path).read_text())


def load_launcher(path: str, compiler: Compiler, shelf: Shelf) -> ctypes.CDLL | None:
    """The library of a warm path that is written in C. None where it cannot be had."""
    try:
        binary = support_binary(path, compiler, shelf) if layouts_are_known() else None
        return load_library(binary.image) if binary else None
    except BuildError:  # This Python does not export its functions.
        return None


def number_reader(watch: Watch, name: str, is_integer: bool) -> Callable[[Any], Hashable] | None:
    """For such a launcher: from a number that is not `exact` to the small int that stands for it in a key."""
    if watch.kinds is None:
        return None
    return watch.kinds(name).__getitem__ if is_integer or name in watch.bucketed else real_kind
