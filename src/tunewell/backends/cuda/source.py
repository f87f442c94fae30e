"""`tw.CUDA` and `tw.HIP`: the declarations of kernels for NVIDIA's and AMD's GPUs."""

from __future__ import annotations

import re
from abc import abstractmethod

from tunewell.backends.cuda import bindings, hip_runtime
from tunewell.backends.cuda.driver import StreamDriver
from tunewell.backends.cuda.gate import native_gate
from tunewell.backends.gpu.arguments import GpuBinder
from tunewell.backends.gpu.program import GpuSource
from tunewell.backends.protocol import Gate, OnMiss, Watch
from tunewell.core.errors import Error
from tunewell.toolchain.binaries import Shelf
from tunewell.toolchain.gpu.hip import find_hip_compiler
from tunewell.toolchain.gpu.nvcc import find_cuda_compiler
from tunewell.toolchain.gpu.protocol import GpuCompiler


class StreamSource(GpuSource):
    """What `tw.CUDA` and `tw.HIP` share."""

    @abstractmethod
    def _driver(self) -> StreamDriver: ...

    def _gate(self, binder: GpuBinder, watch: Watch, miss: OnMiss, shelf: Shelf) -> Gate:
        return native_gate(binder, watch, miss, shelf) or super()._gate(binder, watch, miss, shelf)

    def _describe(self) -> str:
        driver, compiler = self._driver(), self._find_compiler()
        self._require_driver_for(compiler)
        compiler.require(driver.device.arch)
        return (
            f"{driver.device.key}, driver {driver.api.version()}, {compiler.label}. Launches have been "
            "tested on a fake driver only, not yet on real hardware"
        )


class CUDA(StreamSource):
    """A `__global__` function, declared as for `tw.C`. NVRTC builds it, unless `compiler` names nvcc.

    `grid` (in blocks), `block` and `shared` (bytes) are numbers, or functions of one mapping of arguments
    and config. `symbols={"d_filter": "filter"}` fills constant memory from a keyword argument.
    `arch="sm_90"` builds for a device that is not there. PyTorch and CuPy arrays are used in place, on
    their current stream. NumPy arrays are copied to the device and back.
    """

    _dialect = "cuda"
    _arch_flags = ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code")

    def _driver(self) -> StreamDriver:
        return bindings.open_driver()

    def _find_compiler(self) -> GpuCompiler:
        return find_cuda_compiler(self._compiler)

    def _runs_on(self, arch: str, device: str) -> bool:
        """A cubin runs on the later parts of its major version, unless its arch ends in `a`."""
        if not (built := re.fullmatch(r"sm_([0-9]+)([af]?)", arch)):
            return False
        number, here = int(built[1]), int(device.removeprefix("sm_"))
        return number == here or (built[2] != "a" and number // 10 == here // 10 and number < here)

    def _require_driver_for(self, compiler: GpuCompiler) -> None:
        needed, version = re.search(r" (\d+)\.", compiler.label), self._driver().api.version()
        if needed and int(needed[1]) > int(major := version.partition(".")[0]):
            raise Error(
                f"NVIDIA's driver is for CUDA {version}, and cannot load what {compiler.label} builds. "
                f"Update the driver, install nvidia-cuda-nvrtc-cu{major}, or name a CUDA {major} toolkit's "
                "nvcc or libnvrtc with `compiler=`."
            )


class HIP(StreamSource):
    """As `tw.CUDA`, for AMD's GPUs. hipcc builds it, or else the newest clang. `arch` is like `"gfx942"`."""

    _dialect = "hip"
    _arch_flags = ("--offload-arch", "--amdgpu-target", "--cuda-gpu-arch", "-mcpu")

    def _driver(self) -> StreamDriver:
        return hip_runtime.open_driver()

    def _find_compiler(self) -> GpuCompiler:
        return find_hip_compiler(self._compiler)

    def _runs_on(self, arch: str, device: str) -> bool:
        """Only the runtime knows which parts a generic target covers."""
        (part, *features), (own_part, *own) = arch.split(":"), device.split(":")
        opposites = {each[:-1] + ("+" if each.endswith("-") else "-") for each in features}
        return (part == own_part or part.endswith("generic")) and opposites.isdisjoint(own)
