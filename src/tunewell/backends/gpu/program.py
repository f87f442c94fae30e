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
from tunewell.backends.native.program import Constants, NativeProgram, SourceText, TextSource
from tunewell.backends.native.templates import template_parameters
from tunewell.backends.protocol import ORDINARY_ALIGNMENT, Gate, OnMiss, Probes, Recipe, Sensitivity, Watch
from tunewell.core.call import Call
from tunewell.core.device import Device
from tunewell.core.domain import Parameter
from tunewell.core.errors import BuildError, Error
from tunewell.core.records import Config, Problem, canonical, digest, plain
from tunewell.core.state import lazy
from tunewell.toolchain.assembly.output import Output, code_in
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.gpu.nvidia import count_constants
from tunewell.toolchain.gpu.protocol import DeviceCode, GpuCompiler, Unit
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

    def _read(self, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]) -> GpuProgram:
        return GpuProgram(self, kernel, parameters, key)


class GpuProgram(NativeProgram):
    has_misfits = True
    binder: GpuBinder
    _source: GpuSource

    def __init__(
        self, source: GpuSource, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]
    ) -> None:
        text, dialect = SourceText(source, parameters, folder_is_angled=True), source._dialect
        for flag in text.flags.words:
            if flag.partition("=")[0] in source._arch_flags:
                raise Error(
                    f"The flag {flag} of {kernel} would override the architecture that its binaries are "
                    "known by. Take it out of `flags`. To build for another device, pass `arch=`."
                )
        super().__init__(
            source, text, kernel, parameters, template_parameters(text.bare_texts), dialect, prelude(dialect)
        )
        self.binder = GpuBinder(self, key, source._symbols, source._driver)
        self.names = self.binder.by_position
        # The grid may be worked out from an array's shape.
        self.sensitivity = Sensitivity(ORDINARY_ALIGNMENT, True, reads_problem=source._constants is not None)
        self.extents = Extents(kernel, source._extents, self._arch_fault)
        symbols = ", ".join(f"{symbol}={name}" for symbol, name in sorted(source._symbols.items()))
        self._parts |= self.extents.digests() | {"dialect": dialect, "symbols": symbols}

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

    def _name(self, defines: Sequence[str], call: Call) -> str:
        # A command that only looks up has no arguments, so its call may not be bound to a GPU.
        place = call.place if isinstance(call.place, GpuPlace) else self.place()
        return digest(self._parts_digest, self._source._target(place.driver), *defines)

    def variant_name(self, config: Config, call: Call) -> Hashable:
        geometry, driver = self.extents.geometry(config, call, set()), on_gpu(call).driver
        name = self._name(self.defines(config, call.actual), call)
        # One that has been loaded is known to have room for its block, on its device.
        fit = geometry.block, geometry.shared, self.extents.fault(geometry, driver), driver
        special = self._source._compiler_for(geometry)
        dtypes = (call.arrays[each].dtype for each in call.open)
        return name, canonical(plain(config)), fit, special.identity if special else "", *dtypes

    def variant(self, config: Config, call: Call, shelf: Shelf) -> GpuVariant:
        geometry, driver = self.extents.allowed(config, call, set(), BuildError), on_gpu(call).driver
        defines, arch = self.defines(config, call.actual), self._source._arch or driver.device.arch
        name, compiler = self._name(defines, call), self._source._compiler_for(geometry) or self.compiler
        codes = self.binder.codes(call, defines, self._parameters.__contains__)

        def key() -> str:
            self._source._require_driver_for(self.compiler)
            return digest(*self._key_parts(compiler, arch, name, defines))

        def build() -> Binary:
            code = self._compiled(defines, compiler, arch, shelf)
            names = {"entry": code.entry, "symbols": dict(code.symbols), "ignores": self._ignored(defines)}
            return Binary(code.image, names | {"needs": []})

        (image, about), is_shipped = self._binary(name, config, shelf, key, build)
        code = Code(image, about["entry"], about["symbols"])
        variant = GpuVariant(self.binder, self.extents, config, name, code, codes, call)
        variant.identity = digest(self._source._machine_code(image), code.entry, codes), geometry
        variant.is_shipped = is_shipped
        return variant

    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        return self._source._gate(self.binder, watch, miss, shelf)

    def probes(self, call: Call) -> Probes:
        return self._source._probes()

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> Output:
        defines, text = self.defines(config, problem), self.text
        arch = self._source._arch or self.place().device.arch

        def make() -> list[str]:
            code = self._compiled(defines, self.compiler, arch, shelf)
            return [code.entry, code.assembly, code.log, "" if code.assembly else code.image.hex()]

        # The log has lines and paths, which a binary's key may leave out.
        source = digest(text.path or "", text.text, *text.headers.texts, *text.headers.texts.values())
        asked = digest(arch, self.entry, *self.binder.symbols), digest(*text.flags.words), digest(*defines)
        parts = self._key_parts(self.compiler, arch, digest(source, *asked), defines)
        entry, assembly, log, hexadecimal = self._cached_texts(parts, shelf, make)
        if assembly:
            return Output(assembly, entry, log)
        function = self.place().queue.load(Code(image := bytes.fromhex(hexadecimal), entry, {}), "")
        return Output(*code_in(image, entry, shelf.seconds), log, function.static_shared)

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        defines = self._with_types(super().defines(config, problem), problem)
        return Recipe(defines, self.templated, self.text.flags.portable)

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
        """Adds each template type that no macro gives, from the dtype of the arrays that have it."""
        known = {each.partition("=")[0] for each in defines}
        for each in self.binder.prototype.arguments:
            if each.is_array and each.alias in self.templated and each.alias not in known:
                given = problem.get(f"{each.name}.dtype", "float32")
                if spelling := spelling_of(given, self.dialect):
                    known.add(each.alias)
                    defines.append(f"{each.alias}={spelling}")
        return defines

    @lazy
    def _unmentioned(self) -> list[str]:
        """The parameters that the source cannot read, such as one that only sets the block.

        The names in a bundle depend on the answer, so the compiler's own headers are not consulted.
        """
        text, headers = self.text, self.text.headers
        if headers.computed or not all(re.fullmatch(_STANDARD_HEADER, name) for name in headers.wanted):
            return []
        values = [each for parameter in self._parameters.values() for each in parameter.values]
        places = [*text.bare_texts, *text.flags.words, self.entry, *self.binder.symbols]
        names = [
            name for name in self._parameters if not name.startswith(_SETTINGS if headers.wanted else "_")
        ]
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

    def _compiled(self, defines: Sequence[str], compiler: GpuCompiler, arch: str, shelf: Shelf) -> DeviceCode:
        early, text = self.placed(defines)
        text = "\n".join([*self.preamble(defines), *map(directive, early), text, ""])
        unit = Unit(
            text, self.entry, arch, self.text.flags.words, list(self.binder.symbols), self.text.folder
        )
        return compiler.build(unit, shelf.seconds)

    def _key_parts(self, compiler: GpuCompiler, arch: str, name: str, defines: Sequence[str]) -> list[str]:
        """All that goes into what this compiler makes of one config."""
        if not compiler.found:
            compiler.require(arch)
        return [self._exact_digest, compiler.identity, name, *self._named_headers(defines)]

    @lazy
    def _exact_digest(self) -> str:
        text = self.text
        system = SystemHeaders(text.headers.wanted, self.compiler.include_folders)
        # `assert` is built in, and holds its file and line.
        tells_all = any(flag in _LINE_FLAGS for flag in text.flags.words) or any(
            re.search(r"\bassert\b", each) for each in text.bare_texts
        )
        texts, places = text.exact_parts(system, tells_all)
        return digest(digest(*texts, *text.headers.names.values()), digest(*places), system.digest)

    def _named_headers(self, defines: Sequence[str]) -> list[str]:
        """The system's headers that a macro may name, where some `#include` is of a macro."""
        if not self.text.headers.computed:
            return []
        names = re.findall(r'[<"]([\w./+-]+)[>"]', "\n".join([*defines, *self.text.bare_texts]))
        return [SystemHeaders(names, self.compiler.include_folders).digest]


def _absent(names: Sequence[str], texts: Iterable[str]) -> list[str]:
    if not names or "##" in (code := "\n".join(texts)):  # Any name can be pasted together.
        return []
    return sorted({*names} - {*re.findall(r"\w+", code)})
