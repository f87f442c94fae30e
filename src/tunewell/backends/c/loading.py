"""Loads a shared library from bytes that were already checked.

Loading from memory means that a cache file can be evicted, damaged or on a `noexec` mount with no harm
to a running process, and that a bundle serves where nothing is writable.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator

from tunewell.core.errors import BuildError, Starved
from tunewell.core.files import scratch_root

_loaded: dict[bytes, ctypes.CDLL] = {}
_serial = itertools.count(1)


def load_library(image: bytes) -> ctypes.CDLL:
    """Libraries stay loaded, since another thread may be running one."""
    if image not in _loaded:
        try:
            with _floating_point_mode_kept():
                _loaded.setdefault(image, _from_memory(image) or _from_file(image))
        except OSError as error:
            from tunewell.toolchain.scratch import blames_the_machine

            cause = str(error).partition(": ")[2] if "/tunewell-" in str(error) else error
            if error.errno or blames_the_machine(str(cause)):  # The loader's own complaints have no number.
                raise Starved(f"The binary cannot be loaded just now: {cause}.") from None
            raise BuildError(
                f"The binary cannot be loaded: {cause}. "
                "Define what is missing, or name its library in `flags`."
            ) from None
    return _loaded[image]


def _from_memory(image: bytes) -> ctypes.CDLL | None:
    try:
        descriptor = os.memfd_create("tunewell")
    except (AttributeError, OSError):
        return None
    # The loader takes a path that it has seen for the same library, and descriptors are reused. So each
    # load spells the path in its own way.
    padding = "".join("./" if bit == "1" else ".//" for bit in f"{next(_serial):b}")
    with open(descriptor, "wb") as file, contextlib.suppress(OSError):
        file.write(image)
        file.flush()
        return ctypes.CDLL(f"/proc/self/fd/{padding}{descriptor}")
    return None


def _from_file(image: bytes) -> ctypes.CDLL:
    import tempfile

    with tempfile.NamedTemporaryFile(
        prefix=f"tunewell-{next(_serial)}-", suffix=".so", dir=scratch_root()
    ) as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)


@contextlib.contextmanager
def _floating_point_mode_kept() -> Iterator[None]:
    """A library built with -ffast-math would make the whole program flush small numbers to zero."""
    process, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    known = hasattr(process, "fegetenv") and process.fegetenv(saved) == 0
    try:
        yield
    finally:
        if known:
            process.fesetenv(saved)


def release_openmp_threads() -> None:
    """Run before a fork. A child would wait for ever on the parent's GNU OpenMP threads, which it lacks."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(1)
