"""AMD's HIP runtime, through ctypes. It relies on no layout and no number that differs from ROCm 5 to 7."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Mapping
from ctypes import c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from typing import Any

from tunewell.backends.capture import loaded_hip_runtime
from tunewell.backends.cuda.api import Api
from tunewell.backends.cuda.driver import driver_of

_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5")
_MASKS = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_COPY = (c_void_p, c_void_p, c_size_t, c_void_p)
# By CUDA's name: HIP's own if it differs, and the parameters. One in a list is an output.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "Init": (c_uint,),
    "RuntimeGetVersion": ([c_int],),
    "DeviceGetCount": ("GetDeviceCount", [c_int]),
    "GetDevice": ([c_int],),
    "SetDevice": (c_int,),
    "DeviceGetName": (c_void_p, c_int, c_int),
    "DeviceGetUuid": (c_void_p, c_int),
    "DeviceTotalMem": ([c_size_t], c_int),
    "DeviceGetAttribute": ([c_int], c_int, c_int),
    "CtxSynchronize": ("DeviceSynchronize",),
    "PointerGetAttribute": ([c_int], c_int, c_void_p),
    "MemAlloc": ("Malloc", [c_void_p], c_size_t),
    "MemFree": ("Free", c_void_p),
    "MemcpyHtoDAsync": _COPY,
    "MemcpyDtoHAsync": _COPY,
    "MemcpyDtoDAsync": _COPY,
    "MemsetD8Async": (c_void_p, c_ubyte, c_size_t, c_void_p),
    "StreamSynchronize": (c_void_p,),
    "StreamIsCapturing": (c_void_p, [c_int]),
    "EventCreate": ("EventCreateWithFlags", [c_void_p], c_uint),
    "EventRecord": (c_void_p, c_void_p),
    "EventElapsedTime": ([c_float], c_void_p, c_void_p),
    "EventDestroy": (c_void_p,),
    "ModuleLoadData": ([c_void_p], c_char_p),
    "ModuleGetFunction": ([c_void_p], c_void_p, c_char_p),
    "ModuleGetGlobal": ([c_void_p], [c_size_t], c_void_p, c_char_p),
    "FuncGetAttribute": ([c_int], c_int, c_void_p),
    "LaunchKernel": ("ModuleLaunchKernel", c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}
# hipDeviceAttribute_t, by CUDA's names.
_ATTRIBUTES = {
    "L2_CACHE_SIZE": 19,
    **{f"MAX_BLOCK_DIM_{axis}": number for number, axis in enumerate("XYZ", 26)},
    **{f"MAX_GRID_DIM_{axis}": number for number, axis in enumerate("XYZ", 29)},
    "MAX_THREADS_PER_BLOCK": 56,
    "MULTIPROCESSOR_COUNT": 63,
    "MAX_SHARED_MEMORY_PER_BLOCK": 74,
}
# The Infinity Cache lies behind the L2. These are the MiB of the largest in each family.
_INFINITY_CACHES = {"gfx94": 256, "gfx95": 256, "gfx103": 128, "gfx11": 96, "gfx12": 64}


class Runtime(Api):
    """A context is a device's index."""

    runtime, seen_devices, opts_in = "HIP", "HIP_VISIBLE_DEVICES", False
    launch_name, context_name = "hipModuleLaunchKernel", "hipGetDevice"
    capture_mode_name = "hipThreadExchangeStreamCaptureMode"
    device_ordinal = 9
    threads_along = 2**32 - 1  # A launch states its size in threads, in 32 bits for each axis.
    hidden_caches = {family: size << 20 for family, size in _INFINITY_CACHES.items()}  # noqa: RUF012

    def __init__(self, path: str | None) -> None:
        rocm = os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")
        for each in (
            [path] if path else [*loaded_hip_runtime(), *_NAMES, *(f"{rocm}/{name}" for name in _NAMES)]
        ):
            with contextlib.suppress(OSError):
                self.library, self.address = ctypes.CDLL(each), (__name__, each)
                break
        else:
            raise self.no_device(f"{_NAMES[0]} is not found. Install ROCm, or set ROCM_PATH to its folder")
        self._masks = {name: os.environ.get(name) for name in _MASKS}
        self.library.hipGetErrorName.restype = c_char_p
        try:
            self._functions = {name: self._declared(name, *rest) for name, rest in _FUNCTIONS.items()}
        except AttributeError as error:
            raise self.no_device(f"its runtime is too old ({error})") from None
        self.start()

    def _declared(self, name: str, *parameters: Any) -> tuple[Any, list[tuple[int, Any]]]:
        if isinstance(parameters[0], str):
            name, parameters = parameters[0], parameters[1:]
        function = self.library[f"hip{name}"]
        function.argtypes = [ctypes.POINTER(each[0]) if type(each) is list else each for each in parameters]
        return function, [(at, each[0]) for at, each in enumerate(parameters) if type(each) is list]

    def attempt(self, name: str, *args: Any) -> tuple[Any, ...]:
        function, places = self._functions[name]
        given, outputs = list(args), []
        for at, kind in places:
            outputs.append(kind())
            given.insert(at, outputs[-1])
        if status := function(*given):
            self.library.hipGetLastError()  # Or PyTorch would take it for a failure of its own.
        return status, *[each.value or 0 for each in outputs]

    def name_of(self, status: int) -> str:
        return str(self.library.hipGetErrorName(status).decode())

    def version(self) -> str:
        major, rest = divmod(self.call("RuntimeGetVersion"), 10_000_000)
        return f"{major}.{rest // 100_000}"

    def masks(self) -> Mapping[str, str | None]:
        """The variables as they were at the start, since many of AMD's cards cannot be named by a UUID."""
        return self._masks

    def current_context(self) -> int:
        return self.current_index()

    def current_index(self) -> int:
        return int(self.call("GetDevice"))

    def primary_context(self, index: int) -> int:
        return index

    def make_current(self, context: int) -> None:
        self.call("SetDevice", context)

    def name(self, index: int) -> str:
        self.call("DeviceGetName", name := ctypes.create_string_buffer(256), len(name), index)
        return name.value.decode(errors="replace")

    def arch(self, index: int) -> str:
        """Only the device's properties have it. Their layout varies, so it is found by its spelling."""
        properties = ctypes.create_string_buffer(1 << 14)
        read = (
            getattr(self.library, "hipGetDevicePropertiesR0600", None) or self.library.hipGetDeviceProperties
        )
        if status := read(properties, index):
            raise self.error("GetDeviceProperties", status)
        if not (found := re.findall(rb"(gfx[0-9a-f]{3,4}(?::[a-z]+[+-])*)\0", properties.raw)):
            raise self.no_device("its runtime does not name the GPU's architecture")
        return str(found[-1].decode())

    def uuid(self, index: int) -> bytes:
        found = ctypes.create_string_buffer(16)
        return b"" if self.attempt("DeviceGetUuid", found, index)[0] else found.raw

    def attribute(self, index: int, name: str) -> int:
        # For a grid, some releases give 2**32 - 1, which an int cannot hold.
        return int(self.call("DeviceGetAttribute", _ATTRIBUTES[name], index)) % 2**32


open_driver = functools.partial(driver_of, Runtime)
