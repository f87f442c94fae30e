"""What a process of `compile_pool` does with NVRTC. It starts quickly, so it needs nothing but ctypes."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
from typing import Any

_OUT_OF_MEMORY = 1


@functools.cache
def _loaded(library: str) -> ctypes.CDLL:
    """NVRTC opens its builtins by name, and 13.0 does not look in its own folder. So they are loaded now."""
    nvrtc, folder = ctypes.CDLL(library), os.path.dirname(os.path.realpath(library))
    for builtins in glob.glob("libnvrtc-builtins.so.*", root_dir=folder):
        ctypes.CDLL(os.path.join(folder, builtins))
    return nvrtc


def _about(nvrtc: ctypes.CDLL) -> tuple[str, list[int]]:
    major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    nvrtc.nvrtcGetSupportedArchs(archs := (ctypes.c_int * count.value)())
    return f"{major.value}.{minor.value}", list(archs)


def _compile(
    nvrtc: ctypes.CDLL, path: bytes, text: bytes, names: list[bytes], options: list[bytes]
) -> tuple[Any, ...]:
    """The status, the log, the PTX, the cubin and the real names."""
    program = ctypes.c_void_p()

    def result(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        if buffer := ctypes.create_string_buffer(size.value):
            getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    def lowered(name: bytes) -> bytes:
        nvrtc.nvrtcGetLoweredName(program, name, ctypes.byref(symbol := ctypes.c_char_p()))
        return symbol.value or b""

    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, path, 0, None, None)
    for name in names:
        status = status or nvrtc.nvrtcAddNameExpression(program, name)
    listed = (ctypes.c_char_p * len(options))(*options)
    status = status or nvrtc.nvrtcCompileProgram(program, len(options), listed)
    log = b"NVRTC is out of memory." if status == _OUT_OF_MEMORY else result("ProgramLog")
    made = status, log, result("PTX"), result("CUBIN"), [lowered(name) for name in names]
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return made


def answer(library: str, *request: Any) -> object:
    """With no request, the version and the archs. Text says why the library cannot be used."""
    try:
        return _compile(_loaded(library), *request) if request else _about(_loaded(library))
    except (OSError, AttributeError) as error:
        return str(error)
