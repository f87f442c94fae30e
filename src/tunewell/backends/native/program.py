"""The parts of a `Program` and a `Variant` that every language compiled from text shares."""

from __future__ import annotations

import ctypes
import json
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunewell.backends.native.arguments import Binder, Shapes
from tunewell.backends.native.library import load_library
from tunewell.backends.native.prototype import (
    Argument,
    Prototype,
    Unreadable,
    has_directive_inside,
    read_prototype,
    read_signature,
)
from tunewell.backends.native.source import SourceText, TextSource
from tunewell.backends.native.templates import use_as_macro
from tunewell.backends.protocol import (
    Program,
    Reading,
    Refused,
    Variant,
    Watch,
    real_kind,
)
from tunewell.core.arrays import layouts_are_known
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, BuildError, Error, warn_once
from tunewell.core.hints import Flags, Unroll
from tunewell.core.records import Build, Config, Problem, canonical, digest, plain
from tunewell.core.state import count, lazy, once
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.compiler import Compiler, environment_digest
from tunewell.toolchain.inputs import (
    directive,
    macros,
    unroll_counts,
)

_SUPPORT_FLAGS = ("-O2", "-fno-plt")
_support_at_hand: dict[tuple[str, Compiler, Path], Binary | None] = {}


class NativeProgram(Program):
    """What is worked out from a source with no compiler, and the way from a config to its binary.

    `templated` are the names that the source's templates declare. `prelude` defines the dialect's own words.
    """

    runs_in_worker = has_binaries = has_replay = True
    binder: Binder

    def __init__(
        self,
        source: TextSource,
        text: SourceText,
        reading: Reading,
        templated: Collection[str],
        prelude: str = "",
    ) -> None:
        self._source, self.text, self._reading, self._prelude = source, text, reading, prelude
        self.kernel, self._parameters = kernel, parameters = reading.kernel, reading.parameters
        self.dialect, self.templated, self.bare_texts = text.dialect, templated, text.bare_texts
        self._deduced = templated  # The names of the types that `with_deduced_types` may define.
        self._cleared: set[str] = set()  # Templated names that the source does not need as macros.
        self.entry, self.sizes = source._entry or kernel, source._sizes
        # What decisions know the source by.
        self._parts = text.digests | {"entry": " ".join([self.entry, *(source._signature or "").split()])}
        if any(each.flags.values("-x") != text.flags.values("-x") for each in text.choices):
            raise Error(f"tw.Flags cannot choose the language of {kernel}. Put `-x` in the source's `flags`.")
        if flags := [name for name, each in parameters.items() if each.hint is Flags]:
            others = {canonical(each.digests["headers"]) for each in text.choices}
            self._parts["tuned flags"] = f"{', '.join(flags)} {digest(*sorted(others))[:16]}"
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
    def _name(self, config: Config, call: Call) -> str:
        """What a bundle knows a binary by: the same on every machine that can run it, compiler or not."""

    @abstractmethod
    def _read_prototype(self) -> Prototype:
        """From the source itself, where no `signature` is given."""

    def _particulars(self, config: Config, call: Call) -> list[str]:
        """What tells one binary of the kernel from another: its macros, its flags and its structs' dtypes."""
        text = self.text.under(config)
        records = [str(each.dtype) for each in call.named.values() if isinstance(each, np.void)]
        return [*self.defines(config, call.actual), *[canonical(text.digests)] * bool(text.chosen), *records]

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

    def record(self, call: Call, configs: Sequence[Config]) -> dict[str, Any]:
        numbers = {
            name: each for name, each in call.named.items() if isinstance(each, complex | np.complex64)
        }
        return {name: {"replay": "complex", "text": str(complex(each))} for name, each in numbers.items()}

    def replay(self, name: str, recorded: Mapping[str, Any]) -> complex:
        return complex(recorded["text"])

    def is_at_hand(self, config: Config, call: Call, shelf: Shelf) -> bool:
        return self.compiler.found or bool(shelf.shipped(self._name(config, call)))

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
        return shelf.cache.build_once(exact, built, lambda: self._is_unchanged(config)), False

    def _cached_texts(
        self, config: Config, parts: Sequence[str], shelf: Shelf, make: Callable[[], Sequence[str]]
    ) -> list[str]:
        """What a compiler says for `inspect`. It is cached with no image, so it never goes into a bundle."""
        key, cache = digest("listing", __version__, *parts), shelf.cache
        kept = cache.get(key) or cache.build_once(
            key, lambda: Binary(b"", {"texts": make()}), lambda: self._is_unchanged(config)
        )
        return list(kept.about["texts"])

    def _kept_prototype(
        self, key: Callable[[], str] | None, read: Callable[[], Prototype]
    ) -> Prototype | None:
        """What `read` has a compiler say. A bundle carries it, so that serving needs no compiler.

        `key` gives a digest of all that it depends on. Without one there is no compiler to ask.
        """
        from tunewell.backends.native import expansion

        shelf, name = self._reading.shelf(), digest(expansion.FORMAT, self._parts_digest)
        about = {"variant": name, "source": self._parts_digest, "needs": []}
        if not (kept := shelf.shipped(name)) and key:
            exact = digest(name, __version__, key(), *self._first_defines())
            kept = shelf.cache.get(exact) or shelf.cache.build_once(
                exact, lambda: Binary(expansion.encoded(read()), about), lambda: self._is_unchanged({})
            )
        return expansion.decoded(kept.image) if kept else None

    def _first_config(self, position: int = 0) -> Config:
        return {name: each.values[position] for name, each in self._parameters.items()}

    def _first_defines(self, position: int = 0) -> list[str]:
        """The macros of one config, as far as they are known without a problem."""
        constants = {} if callable(self._source._constants) else self._constants({})
        return macros({**self._first_config(position), **constants}, self._parameters, self.dialect)

    @lazy
    def _unknown(self) -> set[str]:
        """The macros that have no one value for the whole kernel."""
        text, constants = self.text, self._source._constants
        own = text.flags.values("-D", "-U")
        chosen = [each for choice in text.choices for each in choice.flags.values("-D", "-U")[len(own) :]]
        unknown = {*self._parameters, *(each.partition("=")[0] for each in chosen)}
        return unknown | self._guarded if constants is not None else unknown  # It may define them first.

    @lazy
    def _guarded(self) -> set[str]:
        code = "\n".join(self.bare_texts) if "#" in self.bare_texts[0] else ""
        return set(re.findall(r"#\s*if(?:ndef +|\s?!\s?defined\s?\(?)(\w+)", code)) if code else set()

    def prototype(self) -> Prototype:
        """The entry's prototype. A type that differs between configs is left open."""
        code = "\n".join(self.bare_texts) if "#" in self.bare_texts[0] else ""
        for name in sorted(self._parameters.keys() - self._guarded) if code else ():
            if re.search(rf"(?m)^#\s?define {re.escape(name)}\b", code):
                warn_once(
                    ("defined", self.kernel, name),
                    f"The source of {self.kernel} defines {name} itself, which overrides the tuned value. "
                    f"Put that line under `#ifndef {name}`.",
                )
        for name in sorted(self._parameters.keys() & unroll_counts(code) if code else ()):
            if self._parameters[name].hint is Unroll:
                raise Error(
                    f"{name} is a tw.Unroll, which stands for a whole pragma, but {self.kernel} uses it as "
                    f"the count in one. Replace that line with `{name}` alone, or give {name} a plain list "
                    "of integers."
                )
        if signature := self._source._signature:
            prototype = self._settled(self._read_plainly(signature, read_signature))
        else:
            prototype = self._read_prototype()
        for each in prototype.arguments:
            if each.name in self._parameters:
                raise Error(
                    f"{each.name} is both a parameter and an argument of {self.kernel}. Rename one of them."
                )
        return prototype

    def _read_plainly(self, what: str, read: Callable[..., Prototype] = read_prototype) -> Prototype:
        texts = [] if self.dialect == "fortran" else [*self.bare_texts, self._prelude]
        return read(what, texts, self.text.flags.values("-D"), self._unknown)

    def _settled(self, prototype: Prototype, varying: Collection[str] = ()) -> Prototype:
        """Raises `Unreadable` if nothing will tell the type of one of its numbers."""
        constants = self._source._constants
        told = {
            *self._unknown,
            *self.templated,
            *varying,
            *(constants if isinstance(constants, Mapping) else ()),
        }
        told |= {each.alias for each in prototype.arguments if each.is_array}
        unknown = [
            each
            for each in (*prototype.arguments, prototype.result)
            if not (each.type or each.is_record or each.alias in told or each.alias.startswith("enum "))
        ]
        # With `constants`, C takes such a number as a double, and converts it itself.
        if unknown and not (callable(constants) or (constants and self.dialect == "c")):
            remedy = prototype.with_stand_in(
                unknown, "double" if self.dialect == "c" else "float", self.entry
            )
            raise Unreadable(
                f"The type {unknown[0].alias} of `{unknown[0].name}` in {self.kernel} is not known, so "
                f"its range cannot be checked. {remedy}"
            )
        return prototype

    def _read_or_expand(self, expand: Callable[[], Prototype | None]) -> Prototype:
        """The source's own text tells most prototypes. `expand` asks a preprocessor, if there is one."""
        try:
            plain = self._settled(self._read_plainly(self.entry))
        except Unreadable:
            if (expanded := expand()) is None:
                raise
            return expanded
        words = " ".join(" ".join([*each.extents, each.alias]) for each in plain.arguments if each.extents)
        names = [each.name for each in plain.arguments]
        unresolved = {word for word in words.split() if word.isidentifier()} - {
            *self._unknown,
            *self.templated,
            *names,
        }
        if not unresolved and not has_directive_inside(self.entry, self.bare_texts):
            return plain
        try:
            expanded = expand() or plain
        except Unreadable:
            return plain
        if [each.name for each in expanded.arguments] != names:
            return expanded
        # Only extents are taken, since the types that are left open are part of the keys that users stored.
        pairs = zip(plain.arguments, expanded.arguments, strict=True)
        return plain._replace(arguments=tuple(own._replace(extents=other.extents) for own, other in pairs))

    def _expanded(
        self, preprocess: Callable[[list[str], str], str], undecidable: Collection[str] = ()
    ) -> Prototype:
        """`preprocess` takes macros, and lines to put after the source."""
        from tunewell.backends.native.expansion import read_expanded, varying_names

        constants, first = self._source._constants, self._first_config()
        tuned = self._unknown - self._guarded.difference(self._parameters)
        varying = varying_names(self.bare_texts, tuned, callable(constants))
        open_names = varying | varying_names(self.bare_texts, undecidable, False)
        # A tuned text may be a type, which must stay open. A macro that stands for itself does that.
        names = [each.partition("=")[0] for each in self._first_defines()]
        defines = [
            f"{name}={name}" if isinstance(first.get(name), str) else each
            for name, each in zip(names, self._first_defines(), strict=True)
        ]
        prototype = read_expanded(
            self.entry, self.bare_texts, self._prelude, open_names, lambda more: preprocess(defines, more)
        )
        return self._settled(prototype, varying)

    def with_deduced_types(
        self, defines: list[str], problem: Problem, spelt: Callable[[str], str | None]
    ) -> list[str]:
        """Adds each template type that no macro gives, from the dtype of the arrays that have it."""
        known = {each.partition("=")[0] for each in defines}
        for each in self.binder.prototype.arguments:
            dtype = problem.get(f"{each.name}.dtype", "float32")
            is_open = each.is_array and each.alias in self._deduced and each.alias not in known
            if is_open and dtype and (spelling := spelt(dtype)):
                known.add(each.alias)
                defines.append(f"{each.alias}={spelling}")
        return defines

    def _shapes(self, config: Config, defines: Sequence[str]) -> Shapes:
        extents = {each.name: each.extents for each in self.binder.prototype.arguments}
        return self.binder.shapes_of(extents, [*defines, *self.text.under(config).flags.values("-D")])

    def declared(self, declaration: str, defines: Sequence[str] = ()) -> Argument:
        """What a declaration, such as `real *x`, means in this source under these macros."""
        known, texts = [*self.text.flags.values("-D"), *defines], [*self.bare_texts, self._prelude]
        unknown = () if defines else self._parameters
        return read_signature(f"void f({declaration})", texts, known, unknown).arguments[0]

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

    def _is_unchanged(self, config: Config) -> bool:
        if not (unchanged := self.text.under(config).is_current()):
            warn_once(
                ("edited", self._parts_digest),
                f"A header of {self.kernel} was edited while this process ran, so new binaries are not "
                "cached. Declare the kernel again, or restart, to use the edit everywhere.",
            )
        return unchanged


class NativeVariant(Variant):
    """A `Variant` of a `NativeProgram`. `name` and `code_digest` are the two parts of `Variant.binary`."""

    def __init__(self, program: NativeProgram, name: str, code_digest: str, shapes: Shapes) -> None:
        self._program, self.binary = program, [name, code_digest[:16]]
        self.shapes = shapes  # The declared extents of arrays, with this config's macros in them.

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
