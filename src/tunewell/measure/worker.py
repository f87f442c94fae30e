"""The worker process, in which a crash or a hang of a compiled candidate harms nobody.

It must start quickly, so it does not import NumPy.
"""

from __future__ import annotations

import ctypes
import importlib
import mmap
import os
import resource
from collections.abc import Mapping, Sequence
from typing import Any

from tunewell.backends.gpu.protocol import DeviceError, DeviceFault, NoDevice
from tunewell.core.children import Channel
from tunewell.core.errors import BuildError, Starved

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_LIBC.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class _Jobs:
    def __init__(self) -> None:
        self._mapped: dict[str, tuple[int, int]] = {}
        self._runners: dict[int, Any] = {}
        # What the runners of one sandbox share. Each can `refresh` and `close`.
        self._kept: dict[Any, Any] = {}

    def start(self) -> None:
        """The answer tells the caller that the worker is up."""

    def open(self, runner: str, driver: tuple[str, Any] | None) -> None:
        """Does the slow part of a first `load` ahead of it."""
        importlib.import_module(runner)
        if driver:
            importlib.import_module(driver[0]).open_driver(driver[1]).queue([])

    def map(self, files: Sequence[int]) -> None:
        """Map a sandbox's files in place of the last. Inputs are read-only, so writing one is a crash."""
        while self._kept:
            self._kept.popitem()[1].close()
        for address, size in self._mapped.values():
            _LIBC.munmap(address, size)
        self._mapped.clear()
        self._runners.clear()
        for name, file in zip(("work", "start", "inputs"), files, strict=False):
            size = os.fstat(file).st_size
            access = mmap.PROT_READ | (mmap.PROT_WRITE if name == "work" else 0)
            address = _LIBC.mmap(
                None, size, access, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0), file, 0
            )
            os.close(file)
            if address == -1:
                raise MemoryError
            self._mapped[name] = address, size

    def load(self, number: int, runner: str, details: Mapping[str, Any], arguments: Sequence[Any]) -> None:
        values = [
            self._mapped[each[0]][0] + each[1] if isinstance(each, tuple) else each for each in arguments
        ]
        details = {**details, "work": self._mapped["work"], "kept": self._kept}
        self._runners[number] = importlib.import_module(runner).Runner(details, values)

    def refresh(self) -> None:
        """The sandbox holds other contents now, so copies of it on a device are out of date."""
        for each in self._kept.values():
            each.refresh()

    def run(self, number: int) -> tuple[float, Any]:
        runner = self._runners[number]
        result = runner.run()
        return runner.nanoseconds, result

    def time(self, number: int, calls: int, warm_ups: int, spans: Sequence[tuple[int, int]]) -> float:
        work, start = self._mapped["work"][0], self._mapped["start"][0]
        restores = [(work + offset, start + offset, size) for offset, size in spans]
        if warm_ups:
            self._runners[number].time(warm_ups, restores)
        return float(self._runners[number].time(calls, restores))


def serve(channel: Channel) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Until glibc has freed a large block, it returns smaller ones to the system, and a kernel with scratch
    # memory would be timed with page faults that it does not have in a real program.
    bytes(16 << 20)
    jobs = _Jobs()
    while True:
        (verb, *arguments), files = channel.receive()
        try:
            answer = "ok", getattr(jobs, verb)(*([files] if verb == "map" else arguments))
        except BuildError as error:
            answer = "starved" if isinstance(error, Starved) else "compile_error", str(error)
        except MemoryError:
            answer = "starved", "the worker ran out of memory"
        except OSError as error:
            answer = "starved", str(error)
        except DeviceFault as error:
            answer = "crash", str(error)
        except DeviceError as error:
            answer = "launch_error", str(error)
        except NoDevice as error:
            answer = "no_device", str(error)
        channel.send(answer)
