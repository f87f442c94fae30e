"""A vendor's library, in the words of CUDA's driver API. HIP numbers its errors in the same way."""

from __future__ import annotations

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from tunewell.backends.capture import relaxed
from tunewell.backends.gpu.protocol import DeviceError, DeviceFault, DeviceFull, NoDevice

_OUT_OF_MEMORY, _NOT_INITIALISED, _UNAVAILABLE = 2, 3, 46
_NO_DEVICE = (100, 101)  # ROCm 5 says the second.
# After a bad address, a watchdog, an assertion, a trap and their like, every later call fails too.
_LASTING = frozenset({214, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911})
_UNLOADABLE = frozenset({200, 209, 222})


# How a worker finds the caller's card: the value in `Api.address`, `Api.masks`, its UUID and its index.
Card = tuple[Any, Mapping[str, str | None], bytes, int]


class Api(ABC):
    """A context is a number that stands for the state of one device."""

    runtime: str
    seen_devices: str  # The environment variable that hides devices.
    library: ctypes.CDLL
    # The library's functions that launch, write this thread's context, and exchange its mode of capture.
    launch_name: str
    context_name: str
    capture_mode_name: str
    opts_in: bool  # Whether a kernel must ask for more shared memory than every device has.
    device_ordinal: Any  # The attribute of a pointer that tells its device.
    threads_along: int | None = None  # As in `Limits`.
    hidden_caches: Mapping[
        str, int
    ] = {}  # The bytes of those that no attribute tells of, by an arch's start.
    address: tuple[str, Any]  # The module whose `open_driver` takes this value in a `Card`.

    def start(self) -> None:
        self._process = os.getpid()
        status = self.attempt("Init", 0)[0]
        if status == _NOT_INITIALISED:
            raise self._forked()
        if status in _NO_DEVICE or (not status and not self.call("DeviceGetCount")):
            raise self.no_device("its driver finds no GPU")
        if status:
            raise self.no_device(f"its driver does not start ({self.name_of(status)})")

    def no_device(self, cause: str) -> NoDevice:
        hidden = os.environ.get(self.seen_devices)
        note = "" if hidden is None else f" ({self.seen_devices} is {hidden!r})"
        return NoDevice(
            f"{self.runtime} cannot run here: {cause}{note}. Use a machine with a GPU and an up-to-date "
            "driver. Without one, `arch=` lets you compile and inspect."
        )

    def require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise self._forked()

    def _forked(self) -> NoDevice:
        return NoDevice(
            f"{self.runtime} cannot be used in a process that was forked after it had started. Start such "
            'processes with multiprocessing\'s "spawn" or "forkserver" method.'
        )

    def call(self, name: str, *args: Any) -> Any:
        """Calls the function that CUDA names `cu<name>`. Gives its output as an int, or a tuple of them."""
        status, *outputs = self.attempt(name, *args)
        if status:
            raise self.error(name, status)
        return int(outputs[0]) if len(outputs) == 1 else tuple(map(int, outputs))

    def error(self, name: str, status: int) -> DeviceError | NoDevice:
        said = f"{self.runtime}'s {name} failed with {self.name_of(status)}."
        if status == _OUT_OF_MEMORY:
            return DeviceFull(f"{said} Free some of the GPU's memory.")
        if status == _UNAVAILABLE:
            return NoDevice(
                f"{said} Most likely the GPU's compute mode admits one process, and tuning needs it in two: "
                "yours and a worker. Set `nvidia-smi -c DEFAULT`, run under MPS, or tune on another machine "
                "and use mode='serve' here."
            )
        if status in _LASTING:
            return DeviceFault(
                f"{said} A kernel has faulted, and this process cannot use the GPU again. Check the "
                "kernel's indices against its grid and arrays."
            )
        if status in _UNLOADABLE:
            said += " Check that `arch` suits this GPU, and that the driver is no older than the compiler."
        return DeviceError(said)

    def beside_capture(self) -> AbstractContextManager[None]:
        return relaxed(self.library[self.capture_mode_name])

    def index_of_card(self, uuid: bytes, index: int) -> int:
        """Where this process sees the card that another sees at `index`. A card's partitions share a UUID."""
        indices = [each for each in range(self.call("DeviceGetCount")) if self.uuid(each) == uuid]
        if not indices:
            raise NoDevice(
                f"The worker process cannot see the GPU that the caller uses. Set {self.seen_devices} before "
                f"{self.runtime} starts, and leave it alone afterwards."
            )
        return index if index in indices else indices[0]

    @abstractmethod
    def attempt(self, name: str, *args: Any) -> tuple[Any, ...]:
        """The status, then the outputs."""

    @abstractmethod
    def name_of(self, status: int) -> str: ...

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def masks(self) -> Mapping[str, str | None]:
        """The variables under which a new process sees the cards that this one does.

        The driver read them once, and the environment may have changed since.
        """

    @abstractmethod
    def current_context(self) -> int | None:
        """This thread's, if it has one."""

    @abstractmethod
    def current_index(self) -> int:
        """The device that this thread has chosen, or else the first."""

    @abstractmethod
    def primary_context(self, index: int) -> int:
        """The one that PyTorch and CuPy use."""

    @abstractmethod
    def make_current(self, context: int) -> None: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def arch(self, index: int) -> str: ...

    @abstractmethod
    def uuid(self, index: int) -> bytes: ...

    @abstractmethod
    def attribute(self, index: int, name: str) -> int:
        """`name` is the end of CUDA's, such as `L2_CACHE_SIZE`."""
