"""Finds NVRTC and CUDA's headers among the wheels and toolkits that are installed."""

from __future__ import annotations

import ctypes
import glob
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator

# CUDA 13's wheels share one folder, and each of CUDA 12's has its own.
_LIBRARIES_IN_WHEELS = ("nvidia/cu[0-9]*/lib/libnvrtc.so.*", "nvidia/cuda_nvrtc/lib/libnvrtc.so.*")
_CUDA_12_WHEELS = ("cuda_runtime", "cuda_nvcc", "cuda_cccl")
_HEADERS_IN_WHEELS = ("nvidia/cu[0-9]*/include", *(f"nvidia/{each}/include" for each in _CUDA_12_WHEELS))
_HEADERS_BESIDE = ("../include", *(f"../../{each}/include" for each in _CUDA_12_WHEELS))
# One header from each of the packages that NVIDIA splits them among. PyTorch installs only the first.
_LANDMARKS = ("cuda_fp16.h", "crt/mma.h", "nv/target", "cuda/std/cstdint")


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
