"""A GPU kernel that has been read: its build, the configs that fit the device, and their variants."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tunewell.backends.c.reading import Reading
from tunewell.backends.c.templates import template_parameters
from tunewell.backends.c.text import SourceText
from tunewell.backends.gpu.arguments import GpuBinder
from tunewell.backends.gpu.arrays import GpuPlace, on_gpu
from tunewell.backends.gpu.building import Building, code_of
from tunewell.backends.gpu.dialects import prelude, spelling_of
from tunewell.backends.gpu.gate import GpuGate
from tunewell.backends.gpu.geometry import Extents, excess
from tunewell.backends.gpu.protocol import Code, Driver, Geometry
from tunewell.backends.gpu.variant import GpuVariant
from tunewell.backends.protocol import (
    ORDINARY_ALIGNMENT,
    CompilerOutput,
    Gate,
    OnMiss,
    Probes,
    Program,
    Recipe,
    Sensitivity,
    Watch,
)
from tunewell.core.call import Call
from tunewell.core.domain import Parameter
from tunewell.core.errors import BuildError, Error
from tunewell.core.records import Build, Config, Problem, canonical, describe, digest, plain
from tunewell.core.state import count, lazy
from tunewell.toolchain.binaries import Shelf

if TYPE_CHECKING:
    from tunewell.backends.gpu.source import GpuSource


class GpuProgram(Program):
    runs_in_worker = has_binaries = has_misfits = True

    def __init__(
        self, source: GpuSource, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]
    ) -> None:
        self._source, self.kernel, self._parameters = source, kernel, parameters
        self.driver, self.machine_code, dialect = source._driver, source._machine_code, source._dialect
        self._text = text = SourceText(source._opened(parameters), folder_is_angled=True)
        self.bare_texts = text.bare_texts
        for flag in text.flags.words:
            if flag.partition("=")[0] in source._arch_flags:
                raise Error(
                    f"The flag {flag} of {kernel} would override the architecture that its binaries are "
                    "known by. Take it out of `flags`. To build for another device, pass `arch=`."
                )
        templated = template_parameters(text.bare_texts)
        self._reading = reading = Reading(
            source, text, kernel, parameters, templated, dialect, prelude(dialect)
        )
        self.binder = GpuBinder(source, kernel, reading, text.bare_texts, key)
        self.names = self.binder.by_position
        # The grid may be worked out from an array's shape.
        self.sensitivity = Sensitivity(ORDINARY_ALIGNMENT, True, reads_problem=source._constants is not None)
        self.extents = Extents(kernel, source._extents)
        self._building = Building(source, text, reading, parameters, list(self.binder.symbols))
        symbols = ", ".join(f"{symbol}={name}" for symbol, name in sorted(source._symbols.items()))
        self._parts = reading.parts | self.extents.digests() | {"dialect": dialect, "symbols": symbols}
        self._source_digest = digest(canonical(self._parts))
        # Variants that differ only in their launch share what is loaded.
        self.loaded: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    @lazy
    def build(self) -> Build:
        return Build(
            self._source_digest, digest(self._source._arch or ""), digest(self._building.compiler.fingerprint)
        )

    @lazy
    def about(self) -> Mapping[str, Any]:
        compiler = self._building.compiler
        tools = {"compiler": compiler.found and compiler.label, "target": self._source._arch}
        return {name: part for name, part in (self._parts | tools).items() if part}

    def place(self) -> GpuPlace:
        return GpuPlace(self.driver())

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self.binder.bind(args, kwargs)

    def geometry(self, config: Config, call: Call, read: set[str]) -> Geometry:
        """`read` gains the names that it depends on."""
        return self.extents.geometry({"device": on_gpu(call).driver.device, **call.named, **config}, read)

    def misfit(self, config: Config, call: Call, read: set[str]) -> str | None:
        return self._fault(self.geometry(config, call, read), on_gpu(call).driver)

    def refusal(self, config: Config, call: Call, geometry: Geometry) -> str | None:
        fault = self._fault(geometry, on_gpu(call).driver)
        return fault and f"{self.kernel} cannot be launched with {describe(config)}: {fault}"

    def _fault(self, geometry: Geometry, driver: Driver) -> str | None:
        if (arch := self._source._arch) and not self._source._runs_on(arch, driver.device.arch):
            if self._building.compiler.found:
                self._building.compiler.require(arch)
            return (
                f"it is built for {arch}, which does not run on {driver.device.arch}. Leave `arch` out, or "
                "check that `arch` suits this GPU."
            )
        return excess(geometry, driver.limits)

    def variant_name(self, config: Config, call: Call) -> Hashable:
        geometry = self.geometry(config, call, set())
        name = self._name(self._defines(config, call.actual), on_gpu(call).driver)
        # One that has been loaded is known to have room for its block, on its device.
        fit = geometry.block, geometry.shared, self.refusal(config, call, geometry), on_gpu(call).driver
        special = self._source._compiler_for(geometry)
        dtypes = (call.arrays[each].dtype for each in call.open)
        return name, canonical(plain(config)), fit, special.identity if special else "", *dtypes

    def variant(self, config: Config, call: Call, shelf: Shelf) -> GpuVariant:
        geometry = self.geometry(config, call, set())
        if refusal := self.refusal(config, call, geometry):
            raise BuildError(refusal)
        defines = self._defines(config, call.actual)
        name = self._name(defines, on_gpu(call).driver)
        codes = self.binder.codes(call, defines, self._parameters.__contains__)
        is_welcome = shelf.shipped_first or not self._building.compiler.found
        if shipped := shelf.shipped(name) if is_welcome else None:
            count("binary_hits")
            binary = shipped
        else:
            about = {"variant": name, "config": plain(config), "build": self.build}
            arch = self._source._arch or on_gpu(call).driver.device.arch
            self._source._require_driver_for(self._building.compiler)
            binary = self._building.binary(defines, about, geometry, arch, shelf)
        return GpuVariant(self, config, name, code_of(binary), codes, call, geometry, shipped is not None)

    def is_at_hand(self, config: Config, call: Call, shelf: Shelf) -> bool:
        if self._building.compiler.found:
            return True
        return shelf.shipped(self._name(self._defines(config, call.actual), self.driver())) is not None

    def _name(self, defines: Sequence[str], driver: Driver) -> str:
        """What a bundle knows a binary by: the same on every machine that can run it."""
        return digest(self._source_digest, self._source._target(driver), *defines)

    def _defines(self, config: Config, problem: Problem) -> list[str]:
        def without(names: Collection[str]) -> list[str]:
            own = {name: value for name, value in config.items() if name not in names}
            return self._reading.defines(own, problem)

        defines = without(unmentioned := self._building.unmentioned)
        if self._source._constants and (ignored := self._building.ignored(defines)) != unmentioned:
            defines = without(ignored)
        return self._with_types(defines, problem)

    def _with_types(self, defines: list[str], problem: Problem) -> list[str]:
        """A template's type that nothing else gives is that of the arrays."""
        known = {each.partition("=")[0] for each in defines}
        for each in self.binder.prototype.arguments:
            if each.is_array and each.alias in self._reading.templated and each.alias not in known:
                given = problem.get(f"{each.name}.dtype", "float32")
                if spelling := spelling_of(given, self._source._dialect):
                    known.add(each.alias)
                    defines.append(f"{each.alias}={spelling}")
        return defines

    def gate(self, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        return self._source._gate(self, watch, miss, shelf) or GpuGate(self, watch, miss)

    def device_probes(self) -> Probes:
        from tunewell.backends.gpu.probes import gpu_probes

        return gpu_probes(self._source)

    def listing(self, config: Config, problem: Problem, shelf: Shelf) -> CompilerOutput:
        defines, arch = self._defines(config, problem), self._source._arch or self.driver().device.arch
        code = self._building.shown(defines, arch, shelf)
        if code.assembly:
            return CompilerOutput(code.assembly, code.entry, code.log)
        function = self.driver().queue([]).load(Code(code.image, code.entry, {}), "")
        return CompilerOutput("", code.entry, code.log, code.image, {"shared_memory": function.static_shared})

    def recipe(self, config: Config, problem: Problem) -> Recipe:
        defines = self._with_types(self._reading.defines(config, problem), problem)
        return Recipe(defines, self._reading.templated, self._text.flags.portable)

    def preamble(self, recipe: Recipe) -> list[str]:
        return self._building.preamble(recipe.macros)
