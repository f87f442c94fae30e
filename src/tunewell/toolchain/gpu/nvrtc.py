"""NVRTC, the CUDA compiler that comes as a library: how it and its headers are found, and how it builds."""

from __future__ import annotations

import ctypes
import glob
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tunewell.core.device_lock import compiling
from tunewell.core.errors import BuildError, MissingExtra, NoCompiler
from tunewell.core.records import digest
from tunewell.core.state import lazy
from tunewell.toolchain.commands import ASKING_SECONDS, Outcome, failure
from tunewell.toolchain.compile_pool import ask
from tunewell.toolchain.compiler import CALLER, program_digest
from tunewell.toolchain.gpu.nvidia import own_flags, require_arch, with_one_inline
from tunewell.toolchain.gpu.protocol import BadFlags, DeviceCode, GpuCompiler, Unit, addresses, device_code

_STAND_INS = os.path.join(os.path.dirname(__file__), "nvrtc_include")  # It has no C library of its own.
_NEWER_OPTIONS = {
    "--no-cache": (12, 9),  # An answer from the driver's cache has no log.
    "--frandom-seed=1": (13, 0),  # Or private names hold a process id, and equal code differs.
}
_TAKE_A_VALUE = ("-Xptxas", "--ptxas-options", "-include", "-maxrregcount", "--maxrregcount", "-std", "--std")
_INVALID_OPTION, _NO_BUILTINS = 5, 7
_ON_THE_DEVICE = "--device-as-default-execution-space"
_EXTRA = str(MissingExtra("tw.CUDA", "NVRTC and its headers", "cuda"))

# CUDA 13's wheels share one folder, and each of CUDA 12's has its own.
_LIBRARIES_IN_WHEELS = ("nvidia/cu[0-9]*/lib/libnvrtc.so.*", "nvidia/cuda_nvrtc/lib/libnvrtc.so.*")
_CUDA_12_WHEELS = ("cuda_runtime", "cuda_nvcc", "cuda_cccl")
_HEADERS_IN_WHEELS = ("nvidia/cu[0-9]*/include", *(f"nvidia/{each}/include" for each in _CUDA_12_WHEELS))
_HEADERS_BESIDE = ("../include", *(f"../../{each}/include" for each in _CUDA_12_WHEELS))
# One header from each of the packages that NVIDIA splits them among. PyTorch installs only the first.
_LANDMARKS = ("cuda_fp16.h", "crt/mma.h", "nv/target", "cuda/std/cstdint")


class Nvrtc(GpuCompiler):
    def __init__(self, library: str | None) -> None:
        self._library = library or ""
        self.found = os.path.isfile(self._library)

    def _ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        answer = ask("NVRTC", "tunewell.toolchain.gpu.nvrtc_process", self._library, request, seconds)
        if isinstance(answer, str):
            raise NoCompiler(f"NVRTC cannot be loaded ({answer}). {_EXTRA}")
        return answer

    @lazy
    def _about(self) -> tuple[str, Sequence[int]]:
        try:
            version, archs = self._ask((), ASKING_SECONDS) if self.found else ("", ())
        except BuildError as error:
            raise NoCompiler(f"{self._library} does not work: {error} {_EXTRA}") from None
        return version, archs

    @lazy
    def _builtins(self) -> list[str]:
        folder = glob.escape(os.path.dirname(self._library))
        return sorted(glob.glob(os.path.join(folder, "libnvrtc-builtins.so*"))) if self.found else []

    @lazy
    def label(self) -> str:
        """Where the name of its companion tells the version, a look-up starts no process."""
        versions = re.findall(r"(?m)\.so\.(\d+\.\d+)$", "\n".join(self._builtins))
        return f"NVRTC {versions[0] if len(versions) == 1 else self._about[0]}".strip()

    @lazy
    def fingerprint(self) -> str:
        return self.label

    @lazy
    def identity(self) -> str:
        own = [os.path.join(_STAND_INS, name) for name in sorted(os.listdir(_STAND_INS))]
        return digest(self.fingerprint, *map(program_digest, [self._library, *self._builtins, *own]))

    @lazy
    def include_folders(self) -> Sequence[str]:
        return (*header_folders(self._library), _STAND_INS)

    def require(self, arch: str) -> None:
        if not self.found:
            cause = f"{self._library} was not found. Correct `compiler`." if self._library else _EXTRA
            raise NoCompiler(f"{cause} With a CUDA toolkit, compiler='nvcc' will do too.")
        require_arch(arch, self._about[1], self.label)

    def build(self, unit: Unit, seconds: float) -> DeviceCode:
        self.require(unit.arch)
        return with_one_inline(unit, lambda each: self._build(each, seconds))

    def _build(self, unit: Unit, seconds: float, *more: str) -> DeviceCode:
        options = [
            *more,
            f"--gpu-architecture={unit.arch}",
            "--ptxas-options=-v",
            *_as_options(own_flags(unit.flags)),
            *(f"-I{folder}" for folder in self.include_folders),
        ]
        version = tuple(map(int, self._about[0].split(".")))
        options += [option for option, since in _NEWER_OPTIONS.items() if version >= since]
        text = f'{unit.text}\n\n#line 1 "{CALLER}"\n'.encode(errors="surrogateescape")
        # Quoted headers are looked for beside it, though it is not there.
        path = os.fsencode(os.path.join(unit.folder or _STAND_INS, "tunewell-unit.cu"))
        request = path, text, list(map(os.fsencode, addresses(unit))), list(map(os.fsencode, options))
        with compiling():
            status, log, assembly, image, names = self._ask(request, seconds)
        log, assembly, *names = (
            each.rstrip(b"\0").decode(errors="replace") for each in (log, assembly, *names)
        )
        if status == _INVALID_OPTION:
            raise BadFlags(f"{log.strip()}\nCorrect `flags`, or pass compiler='nvcc' if they are nvcc's.")
        if status == _NO_BUILTINS:
            raise NoCompiler(f"{self._library} does not work: {log.strip()} {_EXTRA}")
        if status != 0 and not more and self._has_met_host_functions(log):
            return self._build(unit, seconds, _ON_THE_DEVICE)
        if status != 0 or not image:
            raise failure(Outcome(status, "", log + self._advice(log)))
        return device_code(unit, image, names, assembly, log)

    def _has_met_host_functions(self, log: str) -> bool:
        """Headers such as cuda.h declare some beside their types, and NVRTC refuses even a declaration."""
        places = re.findall(r"(?m)^(.+)\(\d+\): error: .*-default-device", log)
        return any(place.startswith(tuple(self.include_folders)) for place in places)

    def _advice(self, log: str) -> str:
        if "cannot open source file" not in log:
            return ""
        if lacking_in(self.include_folders):
            return f"\n{_EXTRA}"
        return "\nNVRTC has few of the host's headers. Include <cuda/std/...>, or pass compiler='nvcc'."


def _as_options(flags: Sequence[str]) -> Iterator[str]:
    """From flags as people write them for nvcc. NVRTC always optimises, and wants values attached."""
    words = iter(flags)
    for word in words:
        if word in _TAKE_A_VALUE:
            yield f"{word}={next(words, '')}"
        elif word not in ("-O1", "-O2", "-O3"):
            yield word


def find_library() -> str | None:
    """A wheel's, whatever else this process has loaded, so that the order of imports changes no build."""
    if wheels := list(_in_wheels(_LIBRARIES_IN_WHEELS)):
        # Beside a PyTorch for CUDA 12, the extra adds CUDA 13, whose code the driver may be too old for.
        newest = _newest_for_driver() if len(set(map(_major_of, wheels))) > 1 else math.inf
        return next((each for each in wheels if _major_of(each) <= newest), wheels[0])
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError):
        return None


def header_folders(library: str) -> list[str]:
    """Those that came with `library`. What they lack comes from another wheel, or else from a toolkit."""
    beside = os.path.dirname(os.path.realpath(library))
    folders = _with_cccl(os.path.normpath(os.path.join(beside, each)) for each in _HEADERS_BESIDE)
    for other in _with_cccl([*_in_wheels(_HEADERS_IN_WHEELS), *_toolkits()]):
        if lacking_in([*folders, other]) != lacking_in(folders):
            folders.append(other)
    return folders


def lacking_in(folders: Iterable[str]) -> set[str]:
    """The landmarks that none of these folders has."""
    found = {name for each in folders for name in _LANDMARKS if os.path.isfile(os.path.join(each, name))}
    return {*_LANDMARKS} - found


def _with_cccl(folders: Iterable[str]) -> list[str]:
    """Since CUDA 13, its C++ library lies in a folder of its own."""
    both = (each for folder in folders for each in (folder, os.path.join(folder, "cccl")))
    return list(dict.fromkeys(filter(os.path.isdir, both)))


def _toolkits() -> list[str]:
    nvcc = shutil.which("nvcc")
    of_nvcc = nvcc and os.path.dirname(os.path.dirname(os.path.realpath(nvcc)))
    roots = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", of_nvcc
    return [os.path.join(root, "include") for root in roots if root]


def _in_wheels(patterns: Iterable[str]) -> Iterator[str]:
    for folder in sys.path:
        for pattern in patterns:
            found = glob.glob(os.path.join(glob.escape(os.path.abspath(folder)), pattern))
            yield from sorted(found, reverse=True)


def _major_of(library: str) -> int:
    number = re.match(r"libnvrtc\.so\.(\d+)", os.path.basename(library))
    return int(number[1]) if number else 0


def _newest_for_driver() -> float:
    """The newest major version of CUDA that runs here. To ask does not start the driver."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except OSError:
        return math.inf
    return math.inf if status else version.value // 1000
