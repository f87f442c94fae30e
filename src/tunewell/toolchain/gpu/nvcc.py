"""nvcc, the CUDA compiler of a toolkit, and the choice between it and NVRTC."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from tunewell.core.errors import NoCompiler
from tunewell.core.records import digest
from tunewell.core.state import lazy, once
from tunewell.toolchain.commands import compiling_file, product, run_command, write_text
from tunewell.toolchain.compiler import Compiler, find_compiler, program_digest, resolve_target
from tunewell.toolchain.gpu.nvidia import own_flags, require_arch, with_one_inline
from tunewell.toolchain.gpu.nvrtc import Nvrtc, find_library
from tunewell.toolchain.gpu.protocol import (
    NAME_POINTER,
    CommandCompiler,
    DeviceCode,
    GpuCompiler,
    Unit,
    device_code,
    in_toolkit,
    pointed_at,
    with_pointers,
)

# Private names carry a digest of the temporary file's path, which would make equal code differ.
_PATH_DIGEST = r"(_INTERNAL_|_GLOBAL__N__)[0-9a-f]{8}(?=_\d+_tunewell_unit_cu_)"


class _Toolkit(NamedTuple):
    programs: Sequence[str]
    folders: Sequence[str]
    host: Compiler  # It preprocesses.


class Nvcc(CommandCompiler):
    _environment = (
        *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
        *("INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "PTXAS_FLAGS"),
    )

    @lazy
    def label(self) -> str:
        return " ".join(["nvcc", *re.findall(r"\bV(\d+\.[\d.]+)", self.fingerprint)[:1]])

    @lazy
    def _toolkit(self) -> _Toolkit:
        """What stands behind the command, which may be a script that starts any toolkit."""
        steps = self._said(*self._driver.command, "--dryrun", "-cubin", "-x", "cu", os.devnull)
        settings = dict(re.findall(r"(?m)^#\$ (\w+)=(.*)$", steps))
        programs = [shutil.which(name, path=settings.get("PATH")) for name in ("nvcc", "cicc", "ptxas")]
        device_library = os.path.join(settings.get("NVVMIR_LIBRARY_DIR", ""), "libdevice.10.bc")
        words = shlex.split(" ".join(settings.get(name, "") for name in ("INCLUDES", "SYSTEM_INCLUDES")))
        folders = [os.path.normpath(word.removeprefix("-I")) for word in words if word != "-isystem"]
        host = re.search(r"(?m)^#\$ (.+?) -\S.* -E ", steps)
        return _Toolkit(
            [*filter(None, programs), device_library], folders, find_compiler(host[1] if host else "gcc")
        )

    @lazy
    def _programs_digest(self) -> str:
        programs, _, host = self._toolkit
        return digest(self._driver.content, host.fingerprint, host.content, *map(program_digest, programs))

    @lazy
    def include_folders(self) -> Sequence[str]:
        return (*self._toolkit.folders, *resolve_target(self._toolkit.host, "c++", ()).search)

    @lazy
    def _archs(self) -> set[int]:
        return set(
            map(int, re.findall(r"(?m)^sm_(\d+)$", self._said(*self._driver.command, "--list-gpu-code")))
        )

    def require(self, arch: str) -> None:
        if not self.found:
            raise NoCompiler(
                f"The CUDA compiler {' '.join(self._driver.command)!r} was not found. Put the toolkit's nvcc "
                "on PATH, give its path as `compiler=`, or leave that out to use NVRTC."
            )
        if not self._archs:
            raise NoCompiler(f"{self._driver.command[0]} is not nvcc 11.2 or later. Correct `compiler=`.")
        require_arch(arch, self._archs, self.label)

    def build(self, unit: Unit, seconds: float) -> DeviceCode:
        self.require(unit.arch)
        return with_one_inline(unit, lambda each: self._build(each, seconds))

    def _build(self, unit: Unit, seconds: float) -> DeviceCode:
        command = [*self._driver.command, f"-arch={unit.arch}", *own_flags(unit.flags)]
        with compiling_file(with_pointers(unit), "cu") as (scratch, source):
            ptx, cubin = (os.path.join(scratch, f"kernel.{suffix}") for suffix in ("ptx", "cubin"))
            # With `-I`, `#include <...>` would find headers that no digest covers. The link's name is one
            # that survives nvcc's splitting at commas, and its shell.
            os.symlink(unit.folder or os.path.dirname(source), beside := os.path.join(scratch, "beside"))
            first = run_command(
                [*command, f"-Xcompiler=-iquote,{beside}", "-ptx", source, "-o", ptx], seconds, scratch
            )
            assembly = product(first, ptx, scratch).decode(errors="replace").replace(scratch, "")
            assembly = re.sub(_PATH_DIGEST, r"\g<1>00000000", assembly)
            names = pointed_at(unit, assembly)
            write_text(ptx, assembly := re.sub(rf"(?m)^.*\b{NAME_POINTER}\d.*\n", "", assembly))
            second = run_command([*command, "-cubin", "-Xptxas=-v", ptx, "-o", cubin], seconds, scratch)
            image, log = product(second, cubin, scratch), (first.errors + second.errors).replace(scratch, "")
        return device_code(unit, image, names, assembly, log)


# Each compiler is examined once in a process.
_nvcc = once(Nvcc)
_nvrtc = once(lambda library: Nvrtc(library or find_library()))


def find_cuda_compiler(name: str | None) -> GpuCompiler:
    """NVRTC, unless `name` is a command, which is taken for nvcc. It may also be the path of a libnvrtc."""
    if not name or name.lower() == "nvrtc":
        return _nvrtc(None)
    if os.path.basename(name).startswith("libnvrtc"):
        return _nvrtc(os.path.abspath(name))
    if name == "nvcc":
        name = in_toolkit(name, ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda") or name
    return _nvcc(find_compiler(name))
