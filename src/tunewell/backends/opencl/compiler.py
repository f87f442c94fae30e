"""An OpenCL driver as a compiler: what its binaries are keyed on, and how one is asked for."""

from __future__ import annotations

import copy
import json
import os
import threading
from typing import Any

from tunewell.backends.gpu.protocol import Geometry
from tunewell.backends.opencl import builder
from tunewell.backends.opencl.devices import ENVIRONMENT, Position, cl, is_cpu
from tunewell.core.device import cpu_features, host_device
from tunewell.core.device_lock import compiling
from tunewell.core.errors import BuildError, Error, Starved
from tunewell.core.records import canonical, digest
from tunewell.toolchain.commands import Outcome, failure
from tunewell.toolchain.compile_pool import ask
from tunewell.toolchain.gpu.protocol import DeviceCode, GpuCompiler, Unit

_POCL = "Portable Computing Language"
_POCL_SMALL_GRID = 65535
_MOST_BUILDERS = 8  # Each holds a whole driver, and on a GPU a context.
_INVALID_OPTIONS = -43
_UNABLE = (-2, -3, -4, -5, -6)  # The device or its compiler is not available, or there is no room.


class DriverCompiler(GpuCompiler):
    found = True

    def __init__(self, device: Any, place: Position, arch: str) -> None:
        platform = device.platform
        self._place, self._arch = place, arch
        self._is_pocl_cpu = platform.name == _POCL and is_cpu(device)
        self.label = f"{'PoCL' if platform.name == _POCL else platform.name} {device.driver_version}"
        self.fingerprint = "\n".join([platform.name, platform.version, device.version, device.driver_version])
        settings = {name: text for name, text in os.environ.items() if name.startswith(ENVIRONMENT)}
        features = sorted(cpu_features()) if is_cpu(device) else []
        self._identity = digest(
            self.fingerprint, device.name, device.extensions, canonical(settings), *features
        )
        self._setting = json.dumps([self._place, settings])
        self.include_folders = [os.path.join(os.path.dirname(cl.__file__), "cl")]  # PyOpenCL's own headers
        self._launch = ""
        self._builders = threading.Semaphore(min(host_device().units, _MOST_BUILDERS))

    @property
    def identity(self) -> str:
        return digest(self._identity, self._launch) if self._launch else self._identity

    def for_launch(self, geometry: Geometry) -> DriverCompiler | None:
        """PoCL makes machine code for each local size, and for small grids and large.

        In the binary, it is made once and in parallel.
        """
        if not self._is_pocl_cpu:
            return None
        grid, block, _ = geometry
        is_small = all(
            blocks * threads < _POCL_SMALL_GRID for blocks, threads in zip(grid, block, strict=True)
        )
        special = copy.copy(self)
        special._launch = "-".join([*map(str, block), "goffs0", *["smallgrid"] * is_small])
        return special

    def require(self, arch: str) -> None:
        if arch != self._arch:
            raise Error(
                f"OpenCL builds only for a device that is there, which is {self._arch}, not {arch!r}. Leave "
                "`arch` out, and choose the device with $PYOPENCL_CTX."
            )

    def build(self, unit: Unit, seconds: float) -> DeviceCode:
        self.require(unit.arch)
        options = list(unit.flags)
        if "include" in unit.text:
            options = ["-I.", *options, *(f"-I{folder}" for folder in self.include_folders)]
        request = unit.text.encode(errors="surrogateescape"), unit.entry, options, unit.folder, self._launch
        with self._builders, compiling():
            code, log, image = ask(self.label, builder.__name__, self._setting, request, seconds)
        if code == _INVALID_OPTIONS:
            raise Error(f"{self.label} does not take the flags {list(unit.flags)}. Correct `flags`. {log}")
        if code is None or code in _UNABLE:
            raise Starved(f"{self.label} cannot compile here: {log}")
        if code:
            raise failure(Outcome(1, "", log)) if log.strip() else BuildError(f"OpenCL's error was {code}.")
        return DeviceCode(image, unit.entry, {}, "", log)
