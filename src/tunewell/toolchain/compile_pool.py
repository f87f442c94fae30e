"""Keeps the processes that run a compiler's library: one for each thread that compiles.

A compile that crashes or hangs then cannot take the caller down, and a library with one lock still
compiles in parallel. A new process takes a while, so they are kept until they have idled for long.
"""

from __future__ import annotations

import importlib
import os
import signal
from typing import Any

from tunewell.core.children import Channel, Child, Died
from tunewell.core.errors import BuildError, CompileTimeout, Starved
from tunewell.core.state import in_forked_child

_IDLE_SECONDS = 20.0
# How a compiler's own fault ends a process. LLVM exits with 1.
_CRASHES = (
    1,
    -signal.SIGSEGV,
    -signal.SIGABRT,
    -signal.SIGBUS,
    -signal.SIGILL,
    -signal.SIGFPE,
    -signal.SIGTRAP,
)

_idle: dict[tuple[str, str], list[Child]] = {}
in_forked_child(_idle.clear)


def ask(label: str, module: str, setting: str, request: tuple[Any, ...], seconds: float) -> Any:
    """What `module.answer(setting, *request)` gives, in a process that has known no other `setting`.

    Raises `BuildError` if it crashes, `CompileTimeout` if it is too slow, and `Starved` if it ends otherwise.
    """
    idle = _idle.setdefault((module, setting), [])
    while True:
        try:
            child, is_new = idle.pop(), False
        except IndexError:
            child, is_new = _start(label), True
        if not is_new and not child.is_running():  # It ended while it was idle.
            child.end()
            continue
        try:
            answer = child.ask((module, setting, request), seconds)
        except TimeoutError:
            raise CompileTimeout(f"{label} was stopped after {seconds:g} s") from None
        except Died as died:
            # One that was used before may have just left for idleness, or been spoilt by an earlier compile.
            if is_new or died.status not in (os.EX_OK, *_CRASHES):
                kind = BuildError if died.status in _CRASHES else Starved
                raise kind(f"{label} crashed, and its exit status was {died.status}.") from None
        else:
            idle.append(child)
            return answer


def _start(label: str) -> Child:
    try:
        return Child(f"{__name__}:serve")
    except OSError as error:
        raise Starved(f"The process for {label} cannot start ({error}).") from None


def serve(channel: Channel) -> None:
    """The main loop of a process of the pool."""
    try:
        while True:
            (module, setting, request), _ = channel.receive()
            channel.send(importlib.import_module(module).answer(setting, *request))
            if not channel.wait(_IDLE_SECONDS):
                os._exit(os.EX_OK)
    except BaseException:  # Python would exit with 1, which passes for a fault of the compiler.
        os._exit(os.EX_TEMPFAIL)
