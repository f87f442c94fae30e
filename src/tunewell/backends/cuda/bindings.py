"""NVIDIA's driver, through cuda-bindings."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from typing import Any

from tunewell.backends.cuda.api import Api, Card, set_masks
from tunewell.backends.cuda.driver import StreamDriver, driver_of, spelt_uuid
from tunewell.backends.gpu.protocol import Limits, NoDevice
from tunewell.core.device import Device
from tunewell.core.errors import MissingExtra
from tunewell.core.state import once


class Bindings(Api):
    runtime, seen_devices, opts_in = "CUDA", "CUDA_VISIBLE_DEVICES", True
    launch_name, context_name = "cuLaunchKernel", "cuCtxGetCurrent"
    capture_mode_name = "cuThreadExchangeStreamCaptureMode"
    address = (__name__, None)

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise NoDevice(str(MissingExtra("tw.CUDA", "cuda-bindings", "cuda"))) from None
        self._cuda: Any = driver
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
        if not all(uuids) or any("MIG" in self._name(index) for index in indices):
            return {self.seen_devices: self._first_mask}
        return {self.seen_devices: ",".join(f"GPU-{each}" for each in uuids)}

    def index_of_memory(self, address: int) -> int | None:
        ordinal = self._cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, index = self.attempt("PointerGetAttribute", ordinal, address)
        return None if status else int(index)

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

    def device(self, index: int) -> Device:
        name = self._name(index)
        major, minor = (self._attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        units = self._attribute(index, "MULTIPROCESSOR_COUNT")
        return Device("cuda", name, f"sm_{major}{minor}", self.call("DeviceTotalMem", index), units)

    def uuid(self, index: int) -> bytes:
        status, found = self.attempt("DeviceGetUuid", index)
        return b"" if status else bytes(found.bytes)

    def limits(self, index: int) -> Limits:
        def triple(name: str) -> tuple[int, int, int]:
            x, y, z = (self._attribute(index, f"MAX_{name}_DIM_{axis}") for axis in "XYZ")
            return x, y, z

        shared = (self._attribute(index, f"MAX_SHARED_MEMORY_PER_BLOCK{end}") for end in ("", "_OPTIN"))
        threads = self._attribute(index, "MAX_THREADS_PER_BLOCK")
        return Limits(threads, triple("BLOCK"), triple("GRID"), max(shared))

    def cache_bytes(self, index: int) -> int:
        return self._attribute(index, "L2_CACHE_SIZE")

    def _name(self, index: int) -> str:
        return str(self.attempt("DeviceGetName", 256, index)[1].partition(b"\0")[0].decode(errors="replace"))

    def _attribute(self, index: int, name: str) -> int:
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("DeviceGetAttribute", attribute, index))


_bindings = once(Bindings)


def open_driver(card: Card | None = None) -> StreamDriver:
    """The current device, unless `card` is the one that a driver's `address` gave."""
    if card:
        set_masks(card[1])
    return driver_of(_bindings(), card)
