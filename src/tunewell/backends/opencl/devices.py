"""Finds PyOpenCL and a device, and says what part that is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tunewell.backends.gpu.protocol import DeviceError, DeviceFault, DeviceFull, NoDevice
from tunewell.core.device import Device, host_device
from tunewell.core.errors import MissingExtra
from tunewell.core.files import has_cache_folder
from tunewell.core.state import imported, once

cl: Any
try:
    import pyopencl as cl
except ImportError:
    cl = None
if cl and not has_cache_folder():
    cl._PYOPENCL_NO_CACHE = True  # Or it fails to make any kernel.

Position = tuple[int, int]  # of a platform, and of a device on it

# Variables that change what some driver compiles, by how their names start.
ENVIRONMENT = (
    "AMD_OCL_BUILD_OPTIONS",
    "AMD_OCL_LINK_OPTIONS",
    "CL_CONFIG_",
    "IGC_",
    "POCL_EXTRA_BUILD_FLAGS",
    "POCL_FORCE_PARALLEL_OUTER_LOOP",
    "POCL_FULL_REPLICATION_THRESHOLD",
    "POCL_KERNELLIB_NAME",
    "POCL_LLVM_CPU_NAME",
    "POCL_WILOOPS_",
    "POCL_WORK_GROUP_",
)
_DRIVERS = "Install your GPU vendor's OpenCL driver, or PoCL for the CPU (Debian's pocl-opencl-icd)."
# What a driver answers once a kernel has faulted. NVIDIA's has a code of its own.
_FAULTS = (-5, -14, -36, -9999)
_NO_ROOM = (-4, -6, -61)


def devices() -> dict[Position, Any]:
    if cl is None:
        raise NoDevice(str(MissingExtra("tw.OpenCL", "PyOpenCL", "opencl")))
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise NoDevice(f"No OpenCL driver was found ({error}). {_DRIVERS}") from None
    found: dict[Position, Any] = {}
    for position, platform in enumerate(platforms):
        with contextlib.suppress(cl.Error):
            found |= {(position, index): each for index, each in enumerate(platform.get_devices())}
    if not found:
        names = ", ".join(platform.name for platform in platforms) or "none"
        raise NoDevice(f"No OpenCL device was found (the drivers are: {names}). {_DRIVERS}")
    return found


@once
def chosen_place(choice: str | None) -> Position:
    """The device that `choice`, the value of $PYOPENCL_CTX, names. Without one, the first GPU."""
    found = devices()
    if not choice:
        return min(found, key=lambda place: (not found[place].type & cl.device_type.GPU, place))
    try:
        device = cl.create_some_context(interactive=False, answers=choice.split(":")).devices[0]
    except (cl.Error, RuntimeError, ValueError, IndexError):
        listed = ", ".join(f"{platform}:{index} ({each.name})" for (platform, index), each in found.items())
        raise NoDevice(
            f"$PYOPENCL_CTX is {choice!r}, which names no device. Choose from: {listed}."
        ) from None
    return next(place for place, each in found.items() if each == device)


def is_array(value: object) -> bool:
    module = imported("pyopencl.array")
    return module is not None and isinstance(value, module.Array)


def is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def part(device: Any) -> Device:
    if is_cpu(device):  # Drivers decorate a CPU's name, and report a share of its memory.
        host = host_device()
        return host._replace(runtime="opencl", units=min(host.units, device.max_compute_units))
    name, arch = device.name, device.vendor
    if "cl_nv_device_attribute_query" in device.extensions:
        arch = f"sm_{device.compute_capability_major_nv}{device.compute_capability_minor_nv}"
    elif name.startswith("gfx"):
        arch = name
        with contextlib.suppress(cl.Error, AttributeError):
            name = device.board_name_amd or name
    return Device("opencl", name, arch, device.global_mem_size, device.max_compute_units)


@contextlib.contextmanager
def translated(has_run: bool = False) -> Iterator[None]:
    """PyOpenCL's errors as the library's. A fault shows only to one who waits for a kernel that `has_run`."""
    try:
        yield
    except cl.Error as error:
        if (code := getattr(error, "code", None)) in _NO_ROOM:  # Errors of PyOpenCL's own have no code.
            raise DeviceFull(
                f"The OpenCL device is out of memory ({error}). Free some, or use smaller arrays."
            ) from None
        if has_run and code in _FAULTS:
            raise DeviceFault(
                f"A kernel has faulted ({error}). Check its bounds against the arrays."
            ) from None
        raise DeviceError(
            f"OpenCL refused: {error}. Check `grid`, `block` and the arguments against the kernel."
        ) from None
