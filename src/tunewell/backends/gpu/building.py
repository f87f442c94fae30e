"""The binaries of a GPU kernel: what they are keyed on, and how they are built."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tunewell.backends.c.reading import Reading, directive, unroll_counts
from tunewell.backends.c.text import SourceText
from tunewell.backends.gpu.protocol import Code, Geometry
from tunewell.core.domain import Parameter
from tunewell.core.records import digest
from tunewell.core.state import count, lazy
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.gpu.nvidia import count_constants
from tunewell.toolchain.gpu.protocol import DeviceCode, GpuCompiler, Unit
from tunewell.toolchain.headers import SystemHeaders

if TYPE_CHECKING:
    from tunewell.backends.gpu.source import GpuSource

_LINE_FLAGS = ("-G", "-lineinfo", "--device-debug", "--generate-line-info")
# The headers of C, CUDA and HIP, and how the macros that configure them begin. Any other may read any name.
_STANDARD_HEADER = (
    r"c?(?:assert|float|limits|math|stdbool|stddef|stdint|stdio|stdlib|string)(?:\.h)?|hip/hip_\w+\.h"
    r"|(?:cuda|cuda_(?:runtime|fp\d+|bf16)|cooperative_groups|cuComplex|math_constants|mma)\.h"
    r"|device_launch_parameters\.h"
)
_SETTINGS = ("_", "NDEBUG", "CUDA", "CU_", "CG_", "CCCL_", "LIBCU", "NV_", "HIP", "ROC", "OCML_", "AMD_")


class Building:
    def __init__(
        self,
        source: GpuSource,
        text: SourceText,
        reading: Reading,
        parameters: Mapping[str, Parameter],
        symbols: Sequence[str],
    ) -> None:
        self._source, self._text, self._reading = source, text, reading
        self._parameters, self._symbols = parameters, symbols

    @lazy
    def compiler(self) -> GpuCompiler:
        return self._source._find_compiler()

    @lazy
    def unmentioned(self) -> list[str]:
        """The parameters that the source cannot read, such as one that only sets the block.

        A bundle's names depend on it, so it goes by no file of the compiler's.
        """
        text, headers = self._text, self._text.headers
        if headers.computed or not all(re.fullmatch(_STANDARD_HEADER, name) for name in headers.wanted):
            return []
        values = [each for parameter in self._parameters.values() for each in parameter.values]
        places = [*text.bare_texts, *text.flags.words, self._reading.entry, *self._symbols]
        names = [
            name for name in self._parameters if not name.startswith(_SETTINGS if headers.wanted else "_")
        ]
        return _absent(names, [*places, *(str(each) for each in values if not isinstance(each, int | float))])

    def ignored(self, defines: Sequence[str]) -> list[str]:
        """Those that cannot get into a binary through the value of a constant either."""
        return _absent(self.unmentioned, (each.partition("=")[2] for each in defines))

    def preamble(self, defines: Sequence[str]) -> list[str]:
        """The lines that must come before the macros."""
        return count_constants(defines, self._counts) if self._source._dialect == "cuda" else []

    @lazy
    def _counts(self) -> set[str]:
        return unroll_counts("\n".join(self._text.bare_texts)) - {*self._reading.templated}

    def _compiled(self, defines: Sequence[str], compiler: GpuCompiler, arch: str, shelf: Shelf) -> DeviceCode:
        early, text = self._reading.placed(defines)
        unit = Unit(
            "\n".join([*self.preamble(defines), *map(directive, early), text, ""]),
            self._reading.entry,
            arch,
            self._text.flags.words,
            self._symbols,
            self._text.folder,
        )
        return compiler.build(unit, shelf.seconds)

    def shown(self, defines: Sequence[str], arch: str, shelf: Shelf) -> DeviceCode:
        """For `inspect`. It is cached apart from the binary, which a bundle carries without its assembly."""
        compiler, text = self.compiler, self._text
        if not compiler.found:
            compiler.require(arch)

        def make() -> list[str]:
            code = self._compiled(defines, compiler, arch, shelf)
            return [code.entry, code.assembly, code.log, "" if code.assembly else code.image.hex()]

        # The log has lines and paths, which a binary's key may leave out.
        source = digest(text.path or "", text.text, *text.headers.texts, *text.headers.texts.values())
        asked = digest(arch, self._reading.entry, *self._symbols), digest(*text.flags.words), digest(*defines)
        key = self._key(compiler, digest("listing", __version__, source, *asked), defines)
        entry, assembly, log, image = shelf.cache.texts_once(key, make, self._reading.is_unchanged)
        return DeviceCode(bytes.fromhex(image), entry, {}, assembly, log)

    def binary(
        self, defines: Sequence[str], about: dict[str, Any], geometry: Geometry, arch: str, shelf: Shelf
    ) -> Binary:
        compiler = self._source._compiler_for(geometry) or self.compiler
        if not compiler.found:
            compiler.require(arch)
        key = self._key(compiler, about["variant"], defines)
        if binary := shelf.cache.get(key):
            count("binary_hits")
            return binary

        def build() -> Binary:
            code = self._compiled(defines, compiler, arch, shelf)
            count("compiles")
            names = {"entry": code.entry, "symbols": dict(code.symbols), "ignores": self.ignored(defines)}
            return Binary(code.image, about | names | {"needs": []})

        return shelf.cache.build_once(key, build, self._reading.is_unchanged)

    def _key(self, compiler: GpuCompiler, name: str, defines: Sequence[str]) -> str:
        return digest(self._exact_digest, compiler.identity, name, *self._named_headers(defines))

    @lazy
    def _exact_digest(self) -> str:
        text = self._text
        system = SystemHeaders(text.headers.wanted, self.compiler.include_folders)
        # `assert` is built in, and holds its file and line.
        tells_all = any(flag in _LINE_FLAGS for flag in text.flags.words) or any(
            re.search(r"\bassert\b", each) for each in text.bare_texts
        )
        texts, places = text.exact_parts(system, tells_all)
        return digest(digest(*texts, *text.headers.names.values()), digest(*places), system.digest)

    def _named_headers(self, defines: Sequence[str]) -> list[str]:
        """The system's headers that a macro may name, where some `#include` is of a macro."""
        if not self._text.headers.computed:
            return []
        names = re.findall(r'[<"]([\w./+-]+)[>"]', "\n".join([*defines, *self._text.bare_texts]))
        return [SystemHeaders(names, self.compiler.include_folders).digest]


def _absent(names: Sequence[str], texts: Iterable[str]) -> list[str]:
    if not names or "##" in (code := "\n".join(texts)):  # Any name can be pasted together.
        return []
    return sorted({*names} - {*re.findall(r"\w+", code)})


def code_of(binary: Binary) -> Code:
    return Code(binary.image, binary.about["entry"], binary.about["symbols"])
