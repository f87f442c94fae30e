"""Lets a binary be loaded while a graph is being captured."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Callable, Iterator

_RELAXED = 2  # among the modes of capture, in CUDA and in HIP


@contextlib.contextmanager
def relaxed(exchange: Callable[[object], object]) -> Iterator[None]:
    """For calls that have no part in a graph, and would spoil its capture unless the thread says so.

    `exchange` is the driver's function that swaps this thread's mode of capture.
    """
    mode = ctypes.byref(ctypes.c_int(_RELAXED))
    exchange(mode)
    try:
        yield
    finally:
        exchange(mode)


def beside_capture(runtime: str) -> contextlib.AbstractContextManager[None]:
    """`relaxed`, through the driver that PyTorch has loaded for a device of this runtime."""
    if runtime == "cuda":
        names, function = ["libcuda.so.1"], "cuThreadExchangeStreamCaptureMode"
    else:
        names, function = loaded_hip_runtime(), "hipThreadExchangeStreamCaptureMode"
    for name in names:
        with contextlib.suppress(OSError, AttributeError):
            return relaxed(ctypes.CDLL(name, os.RTLD_NOLOAD)[function])
    return contextlib.nullcontext()


def loaded_hip_runtime() -> list[str]:
    """PyTorch brings its own copy of the runtime, and only that one knows its streams and memory."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            return re.findall(r"(?m)(/.*/libamdhip64[^/\n]*)$", maps.read())[:1]
    except OSError:
        return []
