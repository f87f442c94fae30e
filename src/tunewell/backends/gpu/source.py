"""What `tw.OpenCL`, `tw.CUDA` and `tw.HIP` are declared with."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tunewell.backends.c.source import Constants, TextSource
from tunewell.backends.protocol import Gate, OnMiss, Program, Watch
from tunewell.core.domain import Parameter
from tunewell.core.errors import Error

if TYPE_CHECKING:
    from tunewell.backends.gpu.program import GpuProgram
    from tunewell.backends.gpu.protocol import Driver, Geometry
    from tunewell.toolchain.binaries import Shelf
    from tunewell.toolchain.gpu.protocol import GpuCompiler
    from tunewell.toolchain.hint_marks import Dialect

Extent = Callable[[Mapping[str, Any]], Any] | Sequence[int] | int


class GpuSource(TextSource):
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

    def _gate(self, program: GpuProgram, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate | None:
        """A warm path that is quicker than the shared one."""
        return None

    def _read(self, kernel: str, parameters: Mapping[str, Parameter], key: Collection[str]) -> Program:
        from tunewell.backends.gpu.program import GpuProgram

        return GpuProgram(self, kernel, parameters, key)
