"""Builds OpenCL programs in a process of `compile_pool`, and gets PoCL's binaries at half the usual cost.

PoCL makes machine code for each local size, and runs only that. Yet before it hands out a binary, it also
makes code for any local size, which takes as long again. It skips that step for a kernel that has such a
file in its cache folder. So an earlier program's file stands in while the real code is made, and is gone
when the binary is packed. PoCL can make all that a binary lacks from the bitcode in it.
"""

from __future__ import annotations

import contextlib
import json
import marshal
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tunewell.backends.opencl.devices import ENVIRONMENT, cl, devices
from tunewell.core.errors import Error
from tunewell.core.files import scratch_root
from tunewell.core.state import once

_GENERIC = "0-0-0"  # The folder of the code for any local size.

_stand_ins: dict[str, bytes] = {}  # by the name of their kernel


def answer(
    setting: str, text: bytes, entry: str, flags: list[str], folder: str, launch: str
) -> tuple[int | None, str, bytes]:
    """OpenCL's error code, the log and the binary. With no code, the log says what else went wrong."""

    def built(program: Any = None) -> Any:
        program = program or cl._cl._Program(context, text)
        program._build(options.encode(errors="surrogateescape"), context.devices)
        return program

    try:
        with own_cache() as cache, contextlib.ExitStack() as opened:
            options = " ".join(_without_spaces(flag, opened) for flag in flags)
            context = _context(setting)
            with contextlib.suppress(OSError):
                os.chdir(folder)  # Drivers differ in how a path with a space is quoted.
            program = cl._cl._Program(context, text)
            try:
                cl.Kernel(built(program), entry)
            except cl.Error as error:
                return error.code, f"{_log(program, context)}\n{error}".strip(), b""
            return 0, _log(program, context), binary_of(program, built, cache, launch)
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


@contextlib.contextmanager
def own_cache() -> Iterator[Path]:
    """PoCL packs all that it finds in its cache folder. This one starts empty, and nobody else sees it."""
    (path := _cache_path()).mkdir(0o700)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@once
def _cache_path() -> Path:
    os.rmdir(path := tempfile.mkdtemp(prefix="tunewell-", dir=scratch_root()))
    os.environ.update(POCL_CACHE_DIR=path, POCL_KERNEL_CACHE="1")
    return Path(path)


def binary_of(program: Any, build_again: Callable[[], Any], cache: Path, launch: str) -> bytes:
    """With the code for `launch`, such as `64-1-1-goffs0`, if one is given."""
    folders = [each.parent for each in cache.glob("*/*/program.bc")]
    if not launch or len(folders) != 1:
        return _packed(program)
    # PoCL reads a setting only once in a process, so each launch is named to a copy of this one.
    answer, timer = cache / "answer", signal.getitimer(signal.ITIMER_REAL)
    if not (child := os.fork()):
        try:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            os.environ["POCL_BINARY_SPECIALIZE_WG"] = launch
            answer.write_bytes(marshal.dumps(_packed_quickly(program, build_again, folders[0])))
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:  # The plain way, with no stand-in left behind.
        for each in list(folders[0].glob(f"*/{_GENERIC}")):
            shutil.rmtree(each)
        return _packed(program)
    image, made = marshal.loads(answer.read_bytes())
    _stand_ins.update(made)
    return bytes(image)


def _packed_quickly(
    program: Any, build_again: Callable[[], Any], folder: Path
) -> tuple[bytes, dict[str, bytes]]:
    """The binary, and the files that can stand in next time."""
    for kernel in _stand_ins.keys() & program.get_info(cl.program_info.KERNEL_NAMES).split(";"):
        (folder / kernel / _GENERIC).mkdir(parents=True)
        (folder / kernel / _GENERIC / f"{kernel}.so").write_bytes(_stand_ins[kernel])
    _packed(program)
    made = {}
    for path in list(folder.glob(f"*/{_GENERIC}/*.so")):
        made[path.stem] = path.read_bytes()
        shutil.rmtree(path.parent)
    image = _packed(build_again())  # A program keeps the binary that it first gave.
    if f"/{_GENERIC}/".encode() in image:
        raise Error("PoCL has packed a stand-in.")
    return image, made


def _packed(program: Any) -> bytes:
    return bytes(program.get_info(cl.program_info.BINARIES)[0])
