"""Builds OpenCL programs, in a process of `compile_pool`."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from tunewell.backends.opencl import pocl
from tunewell.backends.opencl.devices import ENVIRONMENT, cl, devices
from tunewell.core.errors import Error
from tunewell.core.state import once


def answer(
    setting: str, text: bytes, entry: str, flags: list[str], folder: str, launch: str
) -> tuple[int | None, str, bytes]:
    """OpenCL's error code, the log and the binary. With no code, the log says what else went wrong."""

    def built(program: Any = None) -> Any:
        program = program or cl._cl._Program(context, text)
        program._build(options.encode(errors="surrogateescape"), context.devices)
        return program

    try:
        with pocl.own_cache() as cache, contextlib.ExitStack() as opened:
            options = " ".join(_without_spaces(flag, opened) for flag in flags)
            context = _context(setting)
            with contextlib.suppress(OSError):
                os.chdir(folder)  # Drivers differ in how a path with a space is quoted.
            program = cl._cl._Program(context, text)
            try:
                cl.Kernel(built(program), entry)
            except cl.Error as error:
                return error.code, f"{_log(program, context)}\n{error}".strip(), b""
            return 0, _log(program, context), pocl.binary_of(program, built, cache, launch)
    except (OSError, Error, cl.Error) as error:
        return None, str(error), b""


def _without_spaces(flag: str, opened: contextlib.ExitStack) -> str:
    """Some drivers split options at every space, quoted or not, so such a folder gets another name."""
    if not flag.startswith("-I") or " " not in flag:
        return flag
    if not os.path.isdir("/proc/self/fd") or not os.path.isdir(flag[2:]):
        return f'-I "{flag[2:]}"'
    opened.callback(os.close, descriptor := os.open(flag[2:], os.O_RDONLY))
    return f"-I/proc/{os.getpid()}/fd/{descriptor}"


def _log(program: Any, context: Any) -> str:
    try:
        return str(program.get_build_info(context.devices[0], cl.program_build_info.LOG))
    except (cl.Error, UnicodeError):
        return ""


@once
def _context(setting: str) -> Any:
    (platform, index), settings = json.loads(setting)
    # Binaries are keyed on what these were when the caller first looked, whatever they are now.
    for name in [name for name in os.environ if name.startswith(ENVIRONMENT)]:
        del os.environ[name]
    os.environ.update(settings)
    return cl.Context([devices()[platform, index]])
