"""What a GPU's compiler must do, and the steps that all of them share."""

from __future__ import annotations

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tunewell.core.errors import BuildError, Error
from tunewell.core.records import digest
from tunewell.toolchain.commands import run_command
from tunewell.toolchain.compiler import CALLER, Compiler, environment_digest

NAME_POINTER = "tunewell_name_"


class BadFlags(Error):
    """The compiler does not take one of the flags, whatever the source."""


class Unit(NamedTuple):
    """One config of one kernel."""

    text: str  # The source, with the config's macros defined in it.
    entry: str  # As C++ would name it at the end of `text`: `scale`, or `ns::add<float, BLOCK>`.
    arch: str  # such as `sm_90` or `gfx942`
    flags: Sequence[str] = ()  # The user's, with absolute paths.
    symbols: Sequence[str] = ()  # The `__constant__` or `__device__` variables that the caller will fill.
    folder: str = ""  # Where `#include "..."` looks first.


class DeviceCode(NamedTuple):
    image: bytes  # A cubin, or an AMD code object. Configs that compile to the same code give the same bytes.
    entry: str  # What the driver knows the kernel by.
    symbols: Mapping[str, str]  # The same for each of the unit's `symbols`.
    assembly: str  # PTX, or AMDGPU assembly.
    log: str  # The compiler's warnings, its remarks on hints, and its count of registers.


class GpuCompiler(ABC):
    """Its methods are safe in any thread. One that is not `found` answers all but `require` and `build`."""

    found: bool
    label: str  # A few words for people, such as `NVRTC 13.0`.
    fingerprint: str  # What decisions know it by: its version text, with no path.
    include_folders: Sequence[str]  # Where it finds the headers that are not the source's own.

    @property
    @abstractmethod
    def identity(self) -> str:
        """What binaries know it by as well: a digest of its programs, own headers and environment."""

    @abstractmethod
    def require(self, arch: str) -> None:
        """Raises `NoCompiler` if it is not `found`, and `Error` if it cannot build for `arch`."""

    @abstractmethod
    def build(self, unit: Unit, seconds: float) -> DeviceCode:
        """Raises as `require` does, or `BuildError`, which is a `Rejected` if it would be said again."""


class CommandCompiler(GpuCompiler):
    """One that is run as a command, as nvcc and hipcc are."""

    _environment: Sequence[str]  # The variables that change what it makes.
    _programs_digest: str  # Of all that the command starts.

    def __init__(self, driver: Compiler) -> None:
        self._driver, self.found, self.fingerprint = driver, driver.found, driver.fingerprint

    @property
    def identity(self) -> str:
        return digest(self.fingerprint, self._programs_digest, environment_digest(*self._environment))

    def _said(self, *command: str) -> str:
        return "".join(run_command(command)[1:]) if self.found else ""


def addresses(unit: Unit) -> list[str]:
    """C++ for the kernel, and then for each of the symbols."""
    return [unit.entry, *(f"&{name}" for name in unit.symbols)]


def with_pointers(unit: Unit) -> str:
    """The unit's text, made to store the address of the kernel and each symbol, which reveals their names.

    clang shows a `static` variable to the driver only if the host uses it, so each gets such a use.
    """
    lines = [
        f'extern "C" {{ __device__ const void *{NAME_POINTER}{number} = (const void *){address}; }}'
        f" const void *tunewell_use_{number}() {{ return (const void *){address}; }}"
        for number, address in enumerate(addresses(unit))
    ]
    return "\n".join([unit.text, "", f'#line 1 "{CALLER}"', *lines, ""])


def pointed_at(unit: Unit, assembly: str) -> list[str]:
    """The symbol behind each of `addresses`, from PTX or AMDGPU assembly."""
    found = dict(re.findall(rf"{NAME_POINTER}(\d+)(?: = (?:generic\()?|:\s+\.quad\s+)([\w$.]+)", assembly))
    for number, address in enumerate(addresses(unit)):
        if str(number) not in found:
            raise BuildError(
                f"{address.lstrip('&')} is not on the device. Mark it `__constant__` or `__global__`."
            )
    return [found[str(number)] for number in range(len(found))]


def device_code(unit: Unit, image: bytes, names: Sequence[str], assembly: str, log: str) -> DeviceCode:
    """`names` are the symbols behind the unit's `addresses`. The first must be a kernel."""
    if not re.search(rf"\.(?:entry|amdhsa_kernel)\s+{re.escape(names[0])}[\s(]", assembly):
        raise BuildError(f"{unit.entry} is not a kernel. Mark it `__global__`, or name one with `entry=`.")
    return DeviceCode(image, names[0], dict(zip(unit.symbols, names[1:], strict=True)), assembly, log)


def in_toolkit(program: str, variables: tuple[str, ...], usual: str) -> str | None:
    """The program on PATH, or else in the toolkit that one of `variables` names, or in the `usual` one."""
    roots = filter(None, [*map(os.environ.get, variables), usual])
    return shutil.which(program) or shutil.which(
        program, path=os.pathsep.join(f"{each}/bin" for each in roots)
    )
