"""`tw.HIP`: the declaration of a HIP kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunewell.backends.cuda.source import StreamSource

if TYPE_CHECKING:
    from tunewell.backends.cuda.driver import StreamDriver
    from tunewell.toolchain.gpu.protocol import GpuCompiler


class HIP(StreamSource):
    """As `tw.CUDA`, for AMD's GPUs. hipcc builds it, or else the newest clang. `arch` is like `"gfx942"`."""

    _dialect = "hip"
    _arch_flags = ("--offload-arch", "--amdgpu-target", "--cuda-gpu-arch", "-mcpu")

    def _driver(self) -> StreamDriver:
        from tunewell.backends.hip.runtime import open_driver

        return open_driver()

    def _find_compiler(self) -> GpuCompiler:
        from tunewell.toolchain.gpu.hip import find_hip_compiler

        return find_hip_compiler(self._compiler)

    def _runs_on(self, arch: str, device: str) -> bool:
        """Only the runtime knows which parts a generic target covers."""
        (part, *features), (own_part, *own) = arch.split(":"), device.split(":")
        opposites = {each[:-1] + ("+" if each.endswith("-") else "-") for each in features}
        return (part == own_part or part.endswith("generic")) and opposites.isdisjoint(own)


def describe() -> str:
    """For `doctor`. Raises `Error`, with the remedy, if kernels cannot be built and run here."""
    source = HIP("")
    return source._driver().described_with(source._find_compiler())
