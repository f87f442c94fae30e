"""`tw.OpenCL`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunewell.backends.gpu.program import GpuSource
from tunewell.core.errors import Error

if TYPE_CHECKING:
    from tunewell.backends.gpu.protocol import Driver, Geometry
    from tunewell.backends.opencl.driver import DriverCompiler, OpenCLDriver


class OpenCL(GpuSource):
    """OpenCL C source, declared as for `tw.C`.

    `grid` (in work-groups), `block` (the local size) and `shared` (the bytes of a `__local` argument) are
    numbers, or functions of one mapping of arguments and config. `symbols={"d_filter": "filter"}` fills the
    `__constant` argument `d_filter` from the keyword `filter`. The device is the one that $PYOPENCL_CTX
    names, or else the first GPU, or else the first of any kind.
    """

    _dialect = "opencl"

    def _validate(self) -> None:
        if self._compiler is not None:
            raise Error("tw.OpenCL is compiled by the device's own driver. Leave `compiler` out.")

    def _driver(self) -> OpenCLDriver:
        from tunewell.backends.opencl.driver import open_driver

        return open_driver()

    def _find_compiler(self) -> DriverCompiler:
        return self._driver().compiler

    def _target(self, driver: Driver) -> str:
        return self._find_compiler().identity  # A program binary is good for one driver alone.

    def _compiler_for(self, geometry: Geometry) -> DriverCompiler | None:
        return self._find_compiler().for_launch(geometry)

    def _machine_code(self, image: bytes) -> bytes:
        # PoCL's bitcode comes first, and names a temporary file.
        return image[max(image.find(b"\x7fELF"), 0) :] if image.startswith(b"poclbin") else image

    def _describe(self) -> str:
        driver = self._driver()
        caveat = " (OpenCL has not yet been run on a GPU by tunewell's authors)" if driver.cache_bytes else ""
        return f"{driver.device.key}, through {driver.compiler.label}{caveat}"
