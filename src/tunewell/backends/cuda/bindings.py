"""NVIDIA's driver, through cuda-bindings."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping
from typing import Any

from tunewell.backends.cuda.api import Api
from tunewell.backends.cuda.driver import driver_of, spelt_uuid
from tunewell.backends.gpu.protocol import NoDevice
from tunewell.core.errors import MissingExtra


class Bindings(Api):
    runtime, seen_devices, opts_in = "CUDA", "CUDA_VISIBLE_DEVICES", True
    launch_name, context_name = "cuLaunchKernel", "cuCtxGetCurrent"
    capture_mode_name = "cuThreadExchangeStreamCaptureMode"
    address = (__name__, None)

    def __init__(self, path: None) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise NoDevice(str(MissingExtra("tw.CUDA", "cuda-bindings", "cuda"))) from None
        self._cuda: Any = driver
        self.device_ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        self._first_mask = os.environ.get(self.seen_devices)
        try:
            self.library = ctypes.CDLL("libcuda.so.1")
            self.start()
        except (OSError, RuntimeError) as error:
            raise self.no_device(f"NVIDIA's driver cannot be loaded ({error})") from None

    def attempt(self, name: str, *args: Any) -> tuple[Any, ...]:
        if name == "EventElapsedTime":  # cuda-bindings 13 knows only a form that came with CUDA 12.8.
            time, events = ctypes.c_float(), map(ctypes.c_void_p, args)
            return self.library.cuEventElapsedTime(ctypes.byref(time), *events), time.value
        if name in ("FuncGetAttribute", "FuncSetAttribute"):
            at = name == "FuncSetAttribute"
            args = (*args[:at], self._cuda.CUfunction_attribute(args[at]), *args[at + 1 :])
        return getattr(self._cuda, f"cu{name}")(*args)  # type: ignore[no-any-return]

    def name_of(self, status: int) -> str:
        return str(self._cuda.CUresult(status).name)

    def version(self) -> str:
        major, rest = divmod(self.call("DriverGetVersion"), 1000)
        return f"{major}.{rest // 10}"

    def masks(self) -> Mapping[str, str | None]:
        indices = range(self.call("DeviceGetCount"))
        uuids = [spelt_uuid(self.uuid(index)) for index in indices]
        # For a MIG instance, some releases give the UUID of the whole card.
        if not all(uuids) or any("MIG" in self.name(index) for index in indices):
            return {self.seen_devices: self._first_mask}
        return {self.seen_devices: ",".join(f"GPU-{each}" for each in uuids)}

    def current_context(self) -> int | None:
        status, context = self._cuda.cuCtxGetCurrent()
        return None if status else int(context) or None

    def current_index(self) -> int:
        status, device = self._cuda.cuCtxGetDevice()
        return 0 if status else int(device)

    def primary_context(self, index: int) -> int:
        return int(self.call("DevicePrimaryCtxRetain", index))

    def make_current(self, context: int) -> None:
        self.call("CtxSetCurrent", context)

    def name(self, index: int) -> str:
        return str(self.attempt("DeviceGetName", 256, index)[1].partition(b"\0")[0].decode(errors="replace"))

    def arch(self, index: int) -> str:
        major, minor = (self.attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        return f"sm_{major}{minor}"

    def uuid(self, index: int) -> bytes:
        status, found = self.attempt("DeviceGetUuid", index)
        return b"" if status else bytes(found.bytes)

    def attribute(self, index: int, name: str) -> int:
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("DeviceGetAttribute", attribute, index))


open_driver = functools.partial(driver_of, Bindings)
