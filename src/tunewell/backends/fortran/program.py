"""`tw.Fortran`: a subroutine or function that gfortran builds. It is called and timed as a C kernel is."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tunewell.backends.c.compilation import Compilation, entry_point
from tunewell.backends.c.program import READING_SECONDS, CpuProgram, CpuSource, CVariant
from tunewell.backends.fortran.adapter import ADAPTER, adapter
from tunewell.backends.fortran.lines import is_in_fixed_form, require_columns, with_harmless_comments
from tunewell.backends.fortran.procedure import DUMP, Dummy, Procedure, is_never_set, read_procedure
from tunewell.backends.native.arguments import Binder
from tunewell.backends.native.layouts import blame_layout
from tunewell.backends.native.prototype import Argument, CType, NotFound, Prototype
from tunewell.backends.native.source import SourceText
from tunewell.backends.protocol import Program, Reading, Recipe
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, BuildError, Error, NoCompiler
from tunewell.core.hints import Inline
from tunewell.core.records import Config, Problem, digest
from tunewell.core.state import lazy
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.commands import Outcome, compiling_file, failure, product, run_command, write_text
from tunewell.toolchain.compiler import (
    CODE_FLAGS,
    GCC_REMARKS,
    SHARED,
    Compiler,
    find_compiler,
    keep_answers,
    recall_answers,
    resolve_target,
)
from tunewell.toolchain.inputs import is_fortran

if TYPE_CHECKING:
    from tunewell.toolchain.assembly.output import Output

# A binary then needs libgfortran only if it calls it, and the linker names whatever is missing.
_LINKING = ["-Wl,--as-needed,--no-undefined"] * (sys.platform != "darwin")
_ADVICE = {
    "Cannot open module file": "In `flags`, name the module's source before any file that uses it, or name "
    "its object file and -I its folder.",
    "undefined reference to .__\\w+_MOD_": "Make the procedure public, or name its module's file in `flags`.",
}


class Fortran(CpuSource):
    """Fortran in free or fixed form, declared as for `tw.C`. It is preprocessed, so parameters are macros.

    `entry` is a subroutine or function, in a module or not, with or without `bind(c)`. Its arrays are in
    Fortran order, and those that are not `intent(in)` are outputs. `compiler` defaults to `$FC`.
    """

    def _read(self, reading: Reading) -> Program:
        return FortranProgram(self, reading)


class _FortranBinder(Binder):
    _ORDER, _IN_ORDER, _AS_INPUT = "F", "np.asfortranarray of it", "declare it `intent(in)`"

    def _is_null(self, argument: Argument, value: Any) -> bool:
        if value is None and argument.is_required:
            raise self._error(argument.name, "is None, but is not `optional`. Pass an array.")
        return value is None

    def _described(self, argument: Argument, value: Any) -> Any:
        if argument.extents == ("1",) and isinstance(value, int | float | complex):
            raise self._error(
                argument.name, "is an output. Pass an array of one element, which will hold it."
            )
        return super()._described(argument, value)

    def _require_number(self, argument: Argument, kind: CType | None, value: Any) -> None:
        if isinstance(value, np.ndarray):  # Even one with no axes would never get what is assigned.
            raise self._error(
                argument.name,
                "is read as an input, so pass a number. If it is an output, declare it `intent(out)`.",
            )
        super()._require_number(argument, kind, value)


class FortranProgram(CpuProgram):
    def __init__(self, source: Fortran, reading: Reading) -> None:
        for name, each in reading.parameters.items():
            if each.hint is Inline:
                raise Error(
                    f"{name} is a tw.Inline, for which gfortran has no mark. Try tw.Flags(['-fno-inline'])."
                )
        recall_answers(reading.shelf().cache)
        compiler = find_compiler(source._compiler or os.environ.get("FC", "").strip() or "gfortran")
        super().__init__(source, SourceText(source, reading.parameters, "fortran"), reading, compiler, "c")
        self._is_fixed = is_in_fixed_form(self.text)
        self._parts["dialect"] = f"Fortran in {'fixed' if self._is_fixed else 'free'} form"
        binder = _FortranBinder(reading.kernel, self.prototype(), source._sizes, reading.key, self.bare_texts)
        # In these two cases, only a variant's own build tells the extents.
        if callable(source._constants):
            binder.shapes = {}
        if source._signature:
            binder.watched |= set(binder.names)
        self._accept(binder)

    @lazy
    def support_compiler(self) -> Compiler:
        return find_compiler(None)

    def _require_compiler(self) -> None:
        if not self.compiler.found or not self.compiler.label.startswith("gfortran"):
            raise NoCompiler(
                f"The Fortran compiler {' '.join(self.compiler.command)!r} "
                f"{'is not gfortran' if self.compiler.found else 'was not found'}. Install gfortran, "
                "name it with $FC or `compiler=`, or serve from a bundle, which needs none."
            )

    def _digest(self, config: Config) -> str:
        """All that goes into this config's binary, but for its macros."""
        self._require_compiler()
        compilation = self._compilation(config)
        backend = resolve_target(self.compiler, "f95-cpp-input", ()).backend
        return digest(compilation.digest, backend, self._parts["dialect"], __version__)

    def _read_prototype(self) -> Prototype:
        key = (lambda: self._digest(self._first_config())) if self.compiler.found else None
        if (prototype := self._kept_prototype(key, self._ask_for_prototype)) is None:
            self._require_compiler()
        assert prototype is not None
        return prototype

    def _ask_for_prototype(self) -> Prototype:
        """Under the parameters' first values, or else their last. Both lack what `constants` gives."""
        lacks_macros, failures = callable(self._source._constants), []
        for position in 0, -1:
            compilation, defines = (
                self._compilation(self._first_config(position)),
                self._first_defines(position),
            )
            with self._compiling(compilation, defines, ["-fsyntax-only"], READING_SECONDS) as (
                scratch,
                outcome,
            ):
                if not outcome.status:
                    return self._procedure(outcome, compilation).prototype
                with contextlib.suppress(NotFound):
                    if lacks_macros:
                        return self._procedure(outcome, compilation).prototype
                failures.append(self._failure(outcome, scratch))
        remedy = (
            "If it needs macros from `constants`, pass a prototype in C, such as "
            f'signature="void {self.entry}(int n, const T *x, T *y)", where T is left open.'
            if lacks_macros
            else "Correct the source or its flags."
        )
        raise Error(
            f"The source of {self.kernel} does not compile. {remedy} The compiler says:\n{failures[0]}"
        )

    def _procedure(self, outcome: Outcome, compilation: Compilation) -> Procedure:
        return read_procedure(
            outcome.output, self.entry, "" if "-fno-underscoring" in compilation.flags else "_"
        )

    @contextlib.contextmanager
    def _compiling(
        self, compilation: Compilation, defines: Sequence[str], mode: Sequence[str], seconds: float
    ) -> Iterator[tuple[str, Outcome]]:
        """Compiles the Fortran files of `flags` and then the source, to `0.o`, `1.o` and so on.

        It runs in the temporary folder, since gfortran reads and writes modules in the current one.
        """
        text = with_harmless_comments(self.placed(defines)[1], self._is_fixed)
        with compiling_file(text, "F" if self._is_fixed else "F90") as (scratch, unit):
            flags = [each for each in compilation.flags_without_files if not each.startswith("-J")]
            folders = self.text.folder, *compilation.text.flags.values("-J")
            command = [*self.compiler.command, *CODE_FLAGS, "-ffree-line-length-none", DUMP, *mode]
            command += [*(f"-I{each}" for each in folders), *(f"-D{each}" for each in defines), *flags]
            dump = ""
            for number, path in enumerate([*filter(is_fortran, compilation.text.flags.values("")), unit]):
                outcome = run_command([*command, path, "-o", f"{number}.o"], seconds, scratch, cwd=scratch)
                dump += outcome.output
                if outcome.status:
                    break
            yield scratch, outcome._replace(output=dump)

    def _failure(self, outcome: Outcome, scratch: str) -> BuildError:
        error = failure(outcome._replace(output=""), scratch)
        advice = [remedy for pattern, remedy in _ADVICE.items() if re.search(pattern, str(error))]
        return type(error)("\n".join([str(error), *advice]))

    def variant(self, config: Config, call: Call, shelf: Shelf) -> CVariant:
        defines, name = self.defines(config, call.actual), self._name(config, call)

        def build() -> Binary:
            return self._built(self._compilation(config), defines, call, shelf.seconds)

        try:
            binary, is_shipped = self._binary(
                name, config, shelf, lambda: digest(self._digest(config), name), build
            )
        except BuildError as error:
            blame_layout(self.kernel, self.binder.prototype.arguments, call, str(error))
            raise
        if not is_shipped:
            keep_answers(shelf.cache)
        return CVariant(
            self, name, binary.image, call, self.binder.shapes_of(binary.about["extents"]), is_shipped
        )

    def _built(self, compilation: Compilation, defines: Sequence[str], call: Call, seconds: float) -> Binary:
        if self._is_fixed:
            require_columns(compilation.text, defines)
        with self._compiling(compilation, defines, ["-c"], seconds) as (scratch, outcome):
            if outcome.status:
                raise self._failure(outcome, scratch)
            procedure = self._procedure(outcome, compilation)
            self._require_agreement(procedure, call)
            self._require_replaced(defines, outcome.output)
            text = adapter(procedure, self.binder.prototype.arguments)
            write_text(f"{scratch}/entry.c", text + entry_point(ADAPTER, self.binder, call, "c", [text]))
            files = compilation.text.flags.values("")
            objects = [f"{number}.o" for number in range(1 + sum(map(is_fortran, files)))]
            flags = [each for each in compilation.flags if not (each in files and is_fortran(each))]
            command = [*self.compiler.command, *SHARED, "-w", *_LINKING, "entry.c", *objects, *flags]
            linked = run_command(
                [*command, *compilation.run_paths, "-o", "kernel.so"], seconds, scratch, cwd=scratch
            )
            if linked.status:
                raise self._failure(linked, scratch)
            image = product(linked, f"{scratch}/kernel.so", scratch)
        # With `signature`, the caller's names for the arguments need not be the procedure's.
        names = dict(zip((each.argument.name for each in procedure.dummies), self.names, strict=True))
        extents = {
            names[each.name]: [
                re.sub(r"[a-z]\w*", lambda word: names.get(word[0], word[0]), e) for e in each.extents
            ]
            for each in procedure.prototype.arguments
        }
        return Binary(image, {"needs": compilation.target.needs, "extents": extents})

    def _require_replaced(self, defines: Sequence[str], dump: str) -> None:
        """Without `implicit none`, a macro that the preprocessor missed is a variable with no value."""
        for name in (each.partition("=")[0] for each in defines):
            if f"'{name.lower()}'" in dump and is_never_set(dump, name.lower()):
                raise BuildError(
                    f"{self.kernel} uses {name} where it is no macro, so it has no value there. Write it "
                    "in exactly that case, and read any file that uses it with `#include`, not `include`."
                )

    def _require_agreement(self, procedure: Procedure, call: Call) -> None:
        """No compiler compares a call from C with the procedure, which macros or flags may have changed."""
        expected, real = self.binder.prototype, procedure.prototype
        remedy = f"Under these macros and flags, it is {real.signature(self.entry)}."
        if len(expected.arguments) != len(real.arguments):
            raise BuildError(f"{self.entry} does not take {len(expected.arguments)} arguments. {remedy}")
        dummies = Dummy(real.result, True, ""), *procedure.dummies
        for given, dummy in zip((expected.result, *expected.arguments), dummies, strict=True):
            if not _can_stand_for(given, dummy):
                raise BuildError(f"`{given.name}` does not fit {self.entry}. {remedy}")
            array, kind = call.arrays.get(given.name), self.binder.type_of(given, call)
            dtype, wanted = kind.dtype if kind else array and array.dtype, dummy.argument.type
            if dtype and wanted and dtype != wanted.dtype:
                is_callers_choice = not given.type and given.alias not in self._parameters
                raise (ArgumentError if is_callers_choice else BuildError)(
                    f"`{given.name}` is {dtype}, which does not fit {self.entry}. {remedy}"
                )

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> Output:
        from tunewell.backends.c.assembly import without_comments
        from tunewell.toolchain.assembly.output import Output

        defines, compilation = self.defines(config, problem), self._compilation(config)

        def make() -> list[str]:
            with self._compiling(compilation, defines, ["-S", *GCC_REMARKS], shelf.seconds) as (
                scratch,
                outcome,
            ):
                if outcome.status:
                    raise self._failure(outcome, scratch)
                paths = sorted(each for each in os.listdir(scratch) if each.endswith(".o"))
                assembly = b"".join(product(outcome, f"{scratch}/{each}", scratch) for each in paths)
            code = without_comments(assembly.decode(errors="replace").replace(scratch, ""))
            return [code, self._procedure(outcome, compilation).symbol, outcome.errors]

        assembly, symbol, log = self._cached_texts(
            config, [self._digest(config), self.entry, *defines], shelf, make
        )
        return Output(assembly, symbol, log)

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        recipe = super().recipe(config, problem)
        form = "-ffixed-form" if self._is_fixed else "-ffree-line-length-none"
        return recipe._replace(flags=["-cpp", form, *recipe.flags])


def _can_stand_for(given: Argument, dummy: Dummy) -> bool:
    """A number that is passed by reference may be given as a number, or as an array of one."""
    real = dummy.argument
    if (given.rank, given.is_record) != (real.rank, real.is_record):
        return False
    if not given.is_array:
        return not real.is_array or real.extents == ("1",)
    return (real.is_array or not dummy.is_by_value) and (given.is_output or not real.is_output)
