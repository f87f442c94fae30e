"""A kernel in OpenCL, CUDA or HIP: its declaration, the configs that fit the device, and their binaries."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from tunewell.backends.gpu.arguments import GpuBinder, prelude, spelling_of
from tunewell.backends.gpu.arrays import GpuPlace, on_gpu
from tunewell.backends.gpu.geometry import Extents
from tunewell.backends.gpu.probes import PROBE_VERSION, run_probes
from tunewell.backends.gpu.protocol import Code, Driver, Geometry
from tunewell.backends.gpu.variant import GpuGate, GpuVariant
from tunewell.backends.native.layouts import assertions, blame_layout
from tunewell.backends.native.program import NativeProgram
from tunewell.backends.native.prototype import Prototype
from tunewell.backends.native.source import Constants, SourceText, TextSource
from tunewell.backends.native.templates import template_parameters
from tunewell.backends.protocol import (
    ORDINARY_ALIGNMENT,
    Gate,
    OnMiss,
    Probes,
    Reading,
    Recipe,
    Sensitivity,
    Watch,
)
from tunewell.core.call import Call
from tunewell.core.device import Device
from tunewell.core.errors import BuildError, Error
from tunewell.core.hints import Flags
from tunewell.core.records import Config, Problem, canonical, digest, plain
from tunewell.core.state import lazy
from tunewell.toolchain.assembly.output import Output, code_in
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.commands import ASKING_SECONDS
from tunewell.toolchain.compiler import find_compiler
from tunewell.toolchain.gpu.nvidia import count_constants
from tunewell.toolchain.gpu.protocol import BadFlags, DeviceCode, GpuCompiler, Unit
from tunewell.toolchain.inputs import Dialect, SystemHeaders, directive, unroll_counts

Extent = Callable[[Mapping[str, Any]], Any] | Sequence[int] | int

_LINE_FLAGS = ("-G", "-lineinfo", "--device-debug", "--generate-line-info")
# The headers of C, CUDA and HIP, and how the macros that configure them begin. Any other may read any name.
_STANDARD_HEADER = (
    r"c?(?:assert|float|limits|math|stdbool|stddef|stdint|stdio|stdlib|string)(?:\.h)?|hip/hip_\w+\.h"
    r"|(?:cuda|cuda_(?:runtime|fp\d+|bf16)|cooperative_groups|cuComplex|math_constants|mma)\.h"
    r"|device_launch_parameters\.h"
)
_SETTINGS = ("_", "NDEBUG", "CUDA", "CU_", "CG_", "CCCL_", "LIBCU", "NV_", "HIP", "ROC", "OCML_", "AMD_")


class GpuSource(TextSource):
    """What `tw.OpenCL`, `tw.CUDA` and `tw.HIP` are declared with. Each supplies a driver and a compiler."""

    _dialect: ClassVar[Dialect]
    _arch_flags: ClassVar[tuple[str, ...]] = ()  # Those of its compilers that would override `arch`.

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        grid: Extent | None = None,
        block: Extent | None = None,
        shared: Extent = 0,
        symbols: Mapping[str, str] | None = None,
        arch: str | None = None,
        entry: str | None = None,
        flags: str | Iterable[str | os.PathLike[str]] = (),
        compiler: str | os.PathLike[str] | None = None,
        constants: Constants | Mapping[str, Any] | None = None,
        signature: str | None = None,
        sizes: Mapping[str, str | int] | None = None,
    ) -> None:
        super().__init__(
            source,
            entry=entry,
            flags=flags,
            compiler=compiler,
            constants=constants,
            signature=signature,
            sizes=sizes,
        )
        self._extents = {"grid": grid, "block": block, "shared": 0 if shared is None else shared}
        for role, extent in self._extents.items():
            is_fixed = isinstance(extent, tuple | list) or hasattr(extent, "__index__")
            if not (extent is None or callable(extent) or is_fixed):
                raise Error(
                    f"`{role}` cannot be {extent!r}. Give whole numbers, or a function of one mapping of "
                    f"arguments and config, like {role}=lambda p: p['BLOCK']."
                )
        self._symbols = symbols or {}
        if not isinstance(self._symbols, Mapping) or not all(
            isinstance(name, str) for pair in self._symbols.items() for name in pair
        ):
            raise Error(f"`symbols` cannot be {symbols!r}. Write it like symbols={{'d_filter': 'filter'}}.")
        if arch is not None and not (isinstance(arch, str) and arch):
            raise Error(f"`arch` cannot be {arch!r}. Write it like arch='sm_90' or arch='gfx942'.")
        self._arch = arch
        self._validate()

    def _validate(self) -> None:
        """Raises `Error` for an argument that this runtime cannot use."""

    @abstractmethod
    def _driver(self) -> Driver:
        """The current device's. It is quick, and raises `NoDevice`."""

    @abstractmethod
    def _find_compiler(self) -> GpuCompiler: ...

    @abstractmethod
    def _describe(self) -> str:
        """For `doctor`. Raises `Error`, with the remedy, if kernels cannot be built and run here."""

    def _target(self, driver: Driver) -> str:
        """What a binary runs on. A bundle's binaries serve only the same."""
        return self._arch or driver.device.arch

    def _runs_on(self, arch: str, device: str) -> bool:
        """Whether code for `arch` can run on a device of another architecture."""
        return True

    def _require_driver_for(self, compiler: GpuCompiler) -> None:
        """Raises `Error` if the driver is too old to load what this compiler builds."""

    def _compiler_for(self, geometry: Geometry) -> GpuCompiler | None:
        """Where the machine code depends on the launch, a compiler that makes it for this one."""
        return None

    def _machine_code(self, image: bytes) -> bytes:
        """The part of a binary that is equal for configs which need timing only once."""
        return image

    def _gate(self, binder: GpuBinder, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        return GpuGate(binder, watch, miss)

    def _probes(self) -> Probes:
        return Probes(PROBE_VERSION, lambda shelf: run_probes(self._driver(), self._find_compiler(), shelf))

    def _read(self, reading: Reading) -> GpuProgram:
        return GpuProgram(self, reading)


class GpuProgram(NativeProgram):
    has_misfits = True
    binder: GpuBinder
    _source: GpuSource

    def __init__(self, source: GpuSource, reading: Reading) -> None:
        kernel, dialect = reading.kernel, source._dialect
        text = SourceText(source, reading.parameters, dialect)
        for flag in (word for each in text.choices for word in each.flags.words):
            if flag.partition("=")[0] in source._arch_flags:
                raise Error(
                    f"The flag {flag} of {kernel} would override the architecture that its binaries are "
                    "known by. Take it out of `flags`. To build for another device, pass `arch=`."
                )
        super().__init__(source, text, reading, template_parameters(text.bare_texts), prelude(dialect))
        # The grid may be worked out from an array's shape.
        self.sensitivity = Sensitivity(ORDINARY_ALIGNMENT, True, reads_problem=source._constants is not None)
        self.extents = Extents(kernel, source._extents, self._arch_fault)
        symbols = ", ".join(f"{symbol}={name}" for symbol, name in sorted(source._symbols.items()))
        self._parts |= self.extents.digests() | {"dialect": dialect, "symbols": symbols}
        self._exact_digests: dict[SourceText, str] = {}
        self.binder = GpuBinder(self, reading.key, source._symbols, source._driver)
        self.names = self.binder.by_position

    def _read_prototype(self) -> Prototype:
        return self._read_or_expand(self._ask_preprocessor)

    def _ask_preprocessor(self) -> Prototype | None:
        from tunewell.backends.native.expansion import undecidable_names

        host, first = find_compiler(None), self._first_config()

        def preprocess(defines: list[str], more: str) -> str:
            return self._preprocessed(first, defines, more)

        def read() -> Prototype:
            return self._expanded(preprocess, undecidable_names(self.text))

        return self._kept_prototype((lambda: host.fingerprint) if host.found else None, read)

    def _preprocessed(self, config: Config, defines: Sequence[str], more: str = "") -> str:
        from tunewell.backends.native.expansion import preprocessed_for_gpu

        unit = self._unit_text(defines) + more
        return preprocessed_for_gpu(find_compiler(None), self.text.under(config), unit, ASKING_SECONDS)

    def _chosen_types(self, config: Config, defines: Sequence[str]) -> dict[str, Any]:
        """Where an `#if` may choose an open type, the types of the arguments under these macros."""
        is_open = any(not (each.type or each.is_record) for each in self.binder.prototype.arguments)
        if self._source._signature or not is_open or not re.search(r"(?m)^# ?if", "\n".join(self.bare_texts)):
            return {}
        from tunewell.backends.native.expansion import settled_types

        return settled_types(
            self.entry, self.text, self._prelude, lambda more: self._preprocessed(config, defines, more)
        )

    @lazy
    def compiler(self) -> GpuCompiler:
        return self._source._find_compiler()

    def _target(self) -> tuple[str, str | None]:
        return digest(self._source._arch or ""), self._source._arch

    def place(self) -> GpuPlace:
        return GpuPlace(self._source._driver())

    def misfit(self, config: Config, call: Call, read: set[str]) -> str | None:
        return self.extents.fault(self.extents.geometry(config, call, read), on_gpu(call).driver)

    def _arch_fault(self, device: Device) -> str | None:
        if not (arch := self._source._arch) or self._source._runs_on(arch, device.arch):
            return None
        if self.compiler.found:
            self.compiler.require(arch)
        return (
            f"it is built for {arch}, which does not run on {device.arch}. Leave `arch` out, or "
            "check that `arch` suits this GPU."
        )

    def _name(self, config: Config, call: Call) -> str:
        # A command that only looks up has no arguments, so its call may not be bound to a GPU.
        place = call.place if isinstance(call.place, GpuPlace) else self.place()
        return digest(
            self._parts_digest, self._source._target(place.driver), *self._particulars(config, call)
        )

    def variant_name(self, config: Config, call: Call) -> Hashable:
        geometry, driver = self.extents.geometry(config, call, set()), on_gpu(call).driver
        name = self._name(config, call)
        # One that has been loaded is known to have room for its block, on its device.
        fit = geometry.block, geometry.shared, self.extents.fault(geometry, driver), driver
        special = self._source._compiler_for(geometry)
        dtypes = (call.arrays[each].dtype for each in call.open)
        return name, canonical(plain(config)), fit, special.identity if special else "", *dtypes

    def variant(self, config: Config, call: Call, shelf: Shelf) -> GpuVariant:
        geometry, driver = self.extents.allowed(config, call, set(), BuildError), on_gpu(call).driver
        defines, arch = self.defines(config, call.actual), self._source._arch or driver.device.arch
        name, compiler = self._name(config, call), self._source._compiler_for(geometry) or self.compiler
        records = [each for each in self.binder.prototype.arguments if each.is_record]
        checks = assertions(records, call, self.bare_texts, self.dialect != "opencl")

        def key() -> str:
            self._source._require_driver_for(self.compiler)
            return digest(*self._key_parts(config, compiler, arch, name, defines))

        def build() -> Binary:
            code = self._compiled(config, defines, compiler, arch, shelf, checks)
            names = {"entry": code.entry, "symbols": dict(code.symbols), "ignores": self._ignored(defines)}
            return Binary(code.image, names | {"needs": [], "types": self._chosen_types(config, defines)})

        try:
            (image, about), is_shipped = self._binary(name, config, shelf, key, build)
        except BuildError as error:
            blame_layout(self.kernel, records, call, str(error))
            raise
        code, known = (
            Code(image, about["entry"], about["symbols"]),
            self.text.under(config).flags.values("-D"),
        )
        codes = self.binder.codes(call, [*known, *defines], about.get("types", {}), self._parameters.keys())
        shapes = self._shapes(config, defines)
        variant = GpuVariant(self.binder, self.extents, config, name, code, codes, shapes, call)
        variant.identity = digest(self._source._machine_code(image), code.entry, "".join(codes)), geometry
        variant.is_shipped = is_shipped
        return variant

    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        return self._source._gate(self.binder, watch, miss, shelf)

    def probes(self, call: Call) -> Probes:
        return self._source._probes()

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> Output:
        defines, text = self.defines(config, problem), self.text.under(config)
        arch = self._source._arch or self.place().device.arch

        def make() -> list[str]:
            code = self._compiled(config, defines, self.compiler, arch, shelf)
            return [code.entry, code.assembly, code.log, "" if code.assembly else code.image.hex()]

        # The log has lines and paths, which a binary's key may leave out.
        source = digest(text.path or "", text.text, *text.headers.texts, *text.headers.texts.values())
        asked = digest(arch, self.entry, *self.binder.symbols), digest(*text.flags.words), digest(*defines)
        parts = self._key_parts(config, self.compiler, arch, digest(source, *asked), defines)
        entry, assembly, log, hexadecimal = self._cached_texts(config, parts, shelf, make)
        if assembly:
            return Output(assembly, entry, log)
        function = self.place().queue.load(Code(image := bytes.fromhex(hexadecimal), entry, {}), "")
        return Output(*code_in(image, entry, shelf.seconds), log, function.static_shared)

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        defines = self._with_types(super().defines(config, problem), problem)
        return Recipe(
            defines, self.templated, self.text.under(config).flags.portable, "tuned flags" in self._parts
        )

    def defines(self, config: Config, problem: Problem) -> list[str]:
        """Without the parameters that cannot reach the code, so that their values share one binary."""

        def without(names: Collection[str]) -> list[str]:
            own = {name: value for name, value in config.items() if name not in names}
            return super(GpuProgram, self).defines(own, problem)

        defines = without(unmentioned := self._unmentioned)
        if self._source._constants and (ignored := self._ignored(defines)) != unmentioned:
            defines = without(ignored)
        return self._with_types(defines, problem)

    def _with_types(self, defines: list[str], problem: Problem) -> list[str]:
        return self.with_deduced_types(defines, problem, lambda dtype: spelling_of(dtype, self.dialect))

    @lazy
    def _unmentioned(self) -> list[str]:
        """The parameters that the source cannot read, such as one that only sets the block.

        The names in a bundle depend on the answer, so the compiler's own headers are not consulted.
        """
        text, headers = self.text, self.text.headers
        if any(each.headers.texts.keys() - headers.texts.keys() for each in text.choices):
            return []
        if headers.computed or not all(re.fullmatch(_STANDARD_HEADER, name) for name in headers.wanted):
            return []
        values = [each for parameter in self._parameters.values() for each in parameter.values]
        places = [*text.bare_texts, *text.flags.words, self.entry, *self.binder.symbols]
        macros = [name for name, each in self._parameters.items() if each.hint is not Flags]
        names = [name for name in macros if not name.startswith(_SETTINGS if headers.wanted else "_")]
        return _absent(names, [*places, *(str(each) for each in values if not isinstance(each, int | float))])

    def _ignored(self, defines: Sequence[str]) -> list[str]:
        """The unmentioned parameters that no constant's value mentions either."""
        return _absent(self._unmentioned, (each.partition("=")[2] for each in defines))

    def preamble(self, defines: Sequence[str]) -> list[str]:
        """The lines that must come before the macros."""
        return count_constants(defines, self._counts) if self.dialect == "cuda" else []

    @lazy
    def _counts(self) -> set[str]:
        return unroll_counts("\n".join(self.text.bare_texts)) - {*self.templated}

    def _unit_text(self, defines: Sequence[str]) -> str:
        early, text = self.placed(defines)
        return "\n".join([*self.preamble(defines), *map(directive, early), text, ""])

    def _compiled(
        self,
        config: Config,
        defines: Sequence[str],
        compiler: GpuCompiler,
        arch: str,
        shelf: Shelf,
        checks: str = "",
    ) -> DeviceCode:
        text, symbols = self.text.under(config), list(self.binder.symbols)
        unit = Unit(
            self._unit_text(defines) + checks, self.entry, arch, text.flags.words, symbols, text.folder
        )
        try:
            return compiler.build(unit, shelf.seconds)
        except BadFlags as error:
            if text.chosen:  # Other configs have other flags.
                raise BuildError(str(error)) from None
            raise

    def _key_parts(
        self, config: Config, compiler: GpuCompiler, arch: str, name: str, defines: Sequence[str]
    ) -> list[str]:
        """All that goes into what this compiler makes of one config."""
        if not compiler.found:
            compiler.require(arch)
        if (text := self.text.under(config)) not in self._exact_digests:
            self._exact_digests[text] = self._exact_digest(text)
        return [self._exact_digests[text], compiler.identity, name, *self._named_headers(text, defines)]

    def _exact_digest(self, text: SourceText) -> str:
        system = SystemHeaders(text.headers.wanted, self.compiler.include_folders)
        # `assert` is built in, and holds its file and line.
        tells_all = any(flag in _LINE_FLAGS for flag in text.flags.words) or any(
            re.search(r"\bassert\b", each) for each in text.bare_texts
        )
        texts, places = text.exact_parts(system, tells_all)
        return digest(digest(*texts, *text.headers.names.values()), digest(*places), system.digest)

    def _named_headers(self, text: SourceText, defines: Sequence[str]) -> list[str]:
        """The system's headers that a macro may name, where some `#include` is of a macro."""
        if not text.headers.computed:
            return []
        names = re.findall(r'[<"]([\w./+-]+)[>"]', "\n".join([*defines, *text.bare_texts]))
        return [SystemHeaders(names, self.compiler.include_folders).digest]


def _absent(names: Sequence[str], texts: Iterable[str]) -> list[str]:
    if not names or "##" in (code := "\n".join(texts)):  # Any name can be pasted together.
        return []
    return sorted({*names} - {*re.findall(r"\w+", code)})
