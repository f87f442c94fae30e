"""From `compiler=` to a compiler. Each is examined once in a process, and a missing one is no error yet."""

from __future__ import annotations

import glob
import os
import re
import shutil

from tunewell.core.state import once
from tunewell.toolchain.compiler import Compiler, find_compiler
from tunewell.toolchain.gpu.protocol import GpuCompiler


def find_cuda_compiler(name: str | None) -> GpuCompiler:
    """NVRTC, unless `name` is a command, which is taken for nvcc. It may also be the path of a libnvrtc."""
    if not name or name.lower() == "nvrtc":
        return _nvrtc(None)
    if os.path.basename(name).startswith("libnvrtc"):
        return _nvrtc(os.path.abspath(name))
    if name == "nvcc":
        name = _in_toolkit(name, ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda") or name
    return _nvcc(find_compiler(name))


def find_hip_compiler(name: str | None) -> GpuCompiler:
    """By default hipcc, or else the newest clang."""
    if not name or name == "hipcc":
        name = _in_toolkit("hipcc", ("ROCM_PATH", "HIP_PATH"), "/opt/rocm") or name
    return _hip(find_compiler(name or _newest_clang(os.environ.get("PATH", os.defpath))))


def _in_toolkit(program: str, variables: tuple[str, ...], usual: str) -> str | None:
    roots = filter(None, [*map(os.environ.get, variables), usual])
    return shutil.which(program) or shutil.which(
        program, path=os.pathsep.join(f"{each}/bin" for each in roots)
    )


@once
def _newest_clang(search_path: str) -> str:
    names = [
        name
        for folder in search_path.split(os.pathsep)
        for name in glob.glob("clang-[0-9]*", root_dir=folder)
    ]
    versions = {int(name[6:]): name for name in names if re.fullmatch(r"clang-\d+", name)}
    plain = re.search(r"clang (\d+)", find_compiler("clang").label)
    if plain:
        versions.setdefault(int(plain[1]), "clang")
    return versions[max(versions)] if versions else "hipcc"


@once
def _nvrtc(library: str | None) -> GpuCompiler:
    from tunewell.toolchain.gpu.nvrtc import Nvrtc
    from tunewell.toolchain.gpu.nvrtc_files import find_library

    return Nvrtc(library or find_library())


@once
def _nvcc(driver: Compiler) -> GpuCompiler:
    from tunewell.toolchain.gpu.nvcc import Nvcc

    return Nvcc(driver)


@once
def _hip(driver: Compiler) -> GpuCompiler:
    from tunewell.toolchain.gpu.hip import HipCompiler

    return HipCompiler(driver)
