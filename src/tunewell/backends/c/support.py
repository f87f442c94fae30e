"""tunewell's own C files, which are built on the user's machine, cached, and carried in bundles."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tunewell.backends.c.compile import compile_library
from tunewell.backends.protocol import Probes
from tunewell.core.errors import Error
from tunewell.core.records import digest
from tunewell.core.state import once
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.compiler import Compiler, environment_digest, find_compiler

SUPPORT_FILES = ("launcher.c", "stopwatch.c")
_FLAGS = ("-O2",)

_at_hand: dict[tuple[str, Compiler, Path], Binary | None] = {}


def support_binary(name: str, compiler: Compiler, shelf: Shelf) -> Binary | None:
    """None if it cannot be had, in which case a slower way in Python serves."""
    text = _text(name)
    variant = digest(text, os.uname().machine)
    if shipped := shelf.shipped(variant):
        return shipped
    key = digest(variant, compiler.fingerprint, compiler.content, environment_digest(), *_FLAGS)

    def build() -> Binary:
        image = compile_library(compiler, "c", text, _FLAGS, (), shelf.seconds)
        return Binary(image, {"variant": variant, "needs": [os.uname().machine]})

    if (place := (name, compiler, shelf.cache.folder)) not in _at_hand:
        try:
            _at_hand[place] = shelf.cache.get(key) or shelf.cache.build_once(key, build, lambda: True)
        except Error:
            _at_hand[place] = None
    return _at_hand[place]


@once
def _text(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


def _run_cpu_probes(shelf: Shelf) -> dict[str, Any]:
    from tunewell.backends.c import probes
    from tunewell.backends.c.loading import load_library
    from tunewell.backends.c.text import native_flags
    from tunewell.core.device import host_device
    from tunewell.core.device_lock import timing

    compiler = find_compiler(None)
    flags = (*native_flags(compiler, "c", ()), *probes.FLAGS, "-fvisibility=default")
    image = compile_library(compiler, "c", probes.SOURCE.read_text(), flags, (), shelf.seconds)
    with timing():
        return probes.run_probes(load_library(image), host_device().units)


def cpu_probes() -> Probes:
    from tunewell.backends.c.probes import PROBE_VERSION

    return Probes(PROBE_VERSION, _run_cpu_probes)
