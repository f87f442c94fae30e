"""A GPU as PyTorch shows it, for kernels that run in the caller."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tunewell.backends.capture import beside_capture
from tunewell.core.call import Host
from tunewell.core.device import Device
from tunewell.core.state import imported, lazy, once


class Accelerator:
    """A `Place`. `interface` is a module such as `torch.cuda`, and `place` is a `torch.device`."""

    def __init__(self, interface: Any, place: Any) -> None:
        self.interface, self.place = interface, place

    @lazy
    def properties(self) -> Any:
        return self.interface.get_device_properties(self.place.index or 0)

    @lazy
    def device(self) -> Device:
        return _part(self.place.type, self.properties)

    @lazy
    def lock_name(self) -> str:
        """Tells this card from the machine's others, whatever index a process sees it under."""
        return str(getattr(self.properties, "uuid", self.place))

    def synchronize(self) -> None:
        self.interface.synchronize(self.place.index)

    def is_capturing(self) -> bool:
        return bool(getattr(self.interface, "is_current_stream_capturing", bool)())

    def loading(self) -> AbstractContextManager[None]:
        """Inside it, to load a binary spoils no graph that is being captured."""
        return beside_capture(self.device.runtime) if self.is_capturing() else nullcontext()

    @lazy
    def is_among_others(self) -> bool:
        """Whether this process sees more than one model of GPU."""
        each = map(self.interface.get_device_properties, range(self.interface.device_count()))
        return len({_part(self.place.type, properties).key for properties in each}) > 1


@once
def accelerator_at(interface: Any, place: Any) -> Accelerator:
    return Accelerator(interface, place)


def accelerator_of(tensor: Any) -> Accelerator | None:
    """None for a tensor on the CPU, or on a kind of device that cannot be timed by events."""
    interface = None if tensor.is_cpu else getattr(sys.modules["torch"], tensor.device.type, None)
    return accelerator_at(interface, tensor.device) if hasattr(interface, "get_device_properties") else None


class HostWithTorch(Host):
    """The place of Python code with no tensor on a GPU. It may still launch on one, into a graph."""

    def is_capturing(self) -> bool:
        # This starts no GPU that is not in use already.
        cuda = getattr(imported("torch"), "cuda", None)
        return cuda is not None and cuda.is_initialized() and bool(cuda.is_current_stream_capturing())


def _part(runtime: str, properties: Any) -> Device:
    # PyTorch calls AMD's GPUs `cuda` too, and on NVIDIA's it gives the model's name as `gcnArchName`.
    if (arch := getattr(properties, "gcnArchName", "")).startswith("gfx"):
        runtime = "hip"
    elif hasattr(properties, "major"):
        runtime, arch = "cuda", f"sm_{properties.major}{properties.minor}"
    units = getattr(properties, "multi_processor_count", None) or getattr(properties, "max_compute_units", 1)
    return Device(runtime, properties.name, arch or runtime, properties.total_memory, units)
