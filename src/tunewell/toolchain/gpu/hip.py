"""The compilers of HIP: ROCm's hipcc, or a plain clang with the headers of `hip_include`."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Sequence

from tunewell.core.errors import BuildError, Error, NoCompiler, did_you_mean
from tunewell.core.records import digest
from tunewell.core.state import lazy, once
from tunewell.toolchain.commands import compiling_file, product, run_command
from tunewell.toolchain.compiler import Compiler, find_compiler, program_digest, searched_folders
from tunewell.toolchain.gpu.protocol import (
    CommandCompiler,
    DeviceCode,
    GpuCompiler,
    Unit,
    device_code,
    in_toolkit,
    pointed_at,
    with_pointers,
)
from tunewell.toolchain.inputs import SystemHeaders

_OWN_HEADERS = os.path.join(os.path.dirname(__file__), "hip_include")
_RUNTIME_HEADER = "hip/hip_runtime.h"
_TARGET = "--target=amdgcn-amd-amdhsa"
_DEVICE_CODE = (
    *("-x", "hip", "--cuda-device-only", "-O3", "-std=c++17", "-include", _RUNTIME_HEADER),
    "-fuse-cuid=none",  # Or a digest of the temporary file's path would make equal code differ.
    "-Wno-unused-command-line-argument",
)
# Every runtime since ROCm 5.3 loads version 5, and a new clang's default only the newest do.
_WITHOUT_ROCM = ("-nogpulib", "-nogpuinc", "-isystem", _OWN_HEADERS, "-mcode-object-version=5")
_REMARKS = ("-Rpass-missed=inline", "-Rpass=loop-unroll")


class HipCompiler(CommandCompiler):
    _environment = (
        *("HIPCC_COMPILE_FLAGS_APPEND", "HIP_CLANG_PATH", "HIP_DEVICE_LIB_PATH", "DEVICE_LIB_PATH"),
        *("HIP_PATH", "HIP_PLATFORM", "ROCM_PATH"),
    )

    def __init__(self, driver: Compiler) -> None:
        super().__init__(driver)
        version = re.search(r"HIP version: (\d+\.\d+)", driver.fingerprint)
        self._has_rocm = bool(version) or bool(re.search("hipcc|amdclang", " ".join(driver.command)))
        self.label = f"hipcc {version[1]}" if version else driver.label
        self._command = [*driver.command, *_DEVICE_CODE, *(() if self._has_rocm else _WITHOUT_ROCM)]

    @lazy
    def _steps(self) -> str:
        """What it says as it preprocesses nothing. Every clang that knows HIP knows this arch."""
        return self._said(*self._command, "--offload-arch=gfx906", "-v", "-E", os.devnull, "-o", os.devnull)

    @lazy
    def _clang(self) -> str:
        """The program that does the work, and assembles too."""
        program = re.search(r'(?m)^ "([^"]+)" -cc1 ', self._steps)
        return program[1] if program else self._driver.command[0]

    @lazy
    def _linker(self) -> str | None:
        return shutil.which(self._said(self._clang, "-print-prog-name=ld.lld").partition("\n")[0])

    @lazy
    def _programs_digest(self) -> str:
        beside = os.path.join(os.path.dirname(os.path.realpath(self._clang)), "..", "lib")
        names = sorted(os.listdir(beside)) if os.path.isdir(beside) else []
        shared = [
            os.path.join(beside, each) for each in names if re.match(r"lib(LLVM|clang-cpp)[-.\d]*so", each)
        ]
        device_libraries = re.findall(r"-mlink-builtin-bitcode (\S+)", self._steps)
        programs = dict.fromkeys(
            map(os.path.realpath, [self._clang, self._linker or "", *shared, *device_libraries])
        )
        headers = SystemHeaders([_RUNTIME_HEADER], self.include_folders).digest
        return digest(self._driver.content, headers, *map(program_digest, programs))

    @lazy
    def include_folders(self) -> Sequence[str]:
        return tuple(dict.fromkeys(searched_folders(self._steps)))

    @lazy
    def _archs(self) -> list[str]:
        listed = self._said(self._clang, _TARGET, "-nogpulib", "--print-supported-cpus")
        return re.findall(r"(?m)^\s+(gfx[\w-]+)", listed)

    def require(self, arch: str) -> None:
        remedy = "Install ROCm, or clang-22 and lld-22, or name a compiler with `compiler=`."
        if not self.found:
            raise NoCompiler(f"The HIP compiler {' '.join(self._driver.command)!r} was not found. {remedy}")
        if not self._archs:
            raise NoCompiler(f"{self.label} cannot compile for AMD GPUs. {remedy}")
        if not self._linker:
            raise NoCompiler(f"{self.label} lacks its linker, ld.lld. {remedy}")
        name = re.fullmatch(r"([\w-]+)(?::(?:sramecc|xnack)[+-])*", arch)
        if not name or name[1] not in self._archs:
            raise Error(
                f"{self.label} cannot build for the arch {arch!r}. {did_you_mean(arch, self._archs)} "
                "A newer part needs a newer compiler."
            )

    def build(self, unit: Unit, seconds: float) -> DeviceCode:
        self.require(unit.arch)
        folders = ["-iquote", unit.folder] if unit.folder else []
        command = [*self._command, f"--offload-arch={unit.arch}", *_REMARKS, *folders, *unit.flags]
        with compiling_file(with_pointers(unit), "hip") as (scratch, source):
            listing, linked = (os.path.join(scratch, f"kernel.{suffix}") for suffix in ("s", "hsaco"))
            compiled = run_command([*command, "-S", source, "-o", listing], seconds, scratch)
            try:
                assembly = product(compiled, listing, scratch).decode(errors="replace").replace(scratch, "")
                versions = [each for each in command if each.startswith("-mcode-object-version=")]
                assemble = [self._clang, _TARGET, f"-mcpu={unit.arch}", "-nogpulib", *versions, listing]
                image = product(run_command([*assemble, "-o", linked], seconds, scratch), linked, scratch)
            except BuildError as error:
                raise type(error)(f"{error}{self._advice(str(error))}") from None
        log = compiled.errors.replace(scratch, "")
        return device_code(unit, image, pointed_at(unit, assembly), assembly, log)

    def _advice(self, complaint: str) -> str:
        if self._has_rocm or not re.search(
            "undeclared|unknown type|file not found|__host__ function|undefined", complaint
        ):
            return ""
        return "\nWithout ROCm only the common part of HIP is there. For the rest, pass compiler='hipcc'."


_hip = once(HipCompiler)  # Each compiler is examined once in a process.


def find_hip_compiler(name: str | None) -> GpuCompiler:
    """By default hipcc, or else the newest clang."""
    if not name or name == "hipcc":
        name = in_toolkit("hipcc", ("ROCM_PATH", "HIP_PATH"), "/opt/rocm") or name
    return _hip(find_compiler(name or _newest_clang(os.environ.get("PATH", os.defpath))))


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
