"""Has another process put a binary into Triton's cache, for a compile that must not hold this one up.

A thread that is inside Triton's compiler cannot be stopped, and Python crashes if it exits meanwhile. A
process can be killed at any moment. Only the front end runs here, since it needs the user's Python.
"""

from __future__ import annotations

import os

from triton.runtime.errors import OutOfResources

from tunewell.core.errors import BuildError, Starved
from tunewell.core.records import digest
from tunewell.core.state import count
from tunewell.toolchain.compile_pool import ask
from tunewell.toolchain.triton_binaries import Request
from tunewell.toolchain.triton_drafts import Draft, draft_of
from tunewell.toolchain.triton_faults import is_passing, reason_of
from tunewell.toolchain.triton_memory import limited_to


def compile_apart(request: Request, shared_memory: int, seconds: float) -> None:
    """Raises `OutOfResources` or `BuildError`.

    It compiles nothing if the front end fails, or a new process would have other settings than this one.
    """
    draft, variants = draft_of([request])
    if not variants:
        return
    environment = digest(repr(sorted(os.environ.items())))  # It holds Triton's settings and its cache's path.
    task = draft, request.variant, request.source.hash(), shared_memory
    match ask("Triton's compiler", __name__, environment, task, seconds):
        case ["compiled"]:
            count("compiles")
        case ["too large", size]:
            raise OutOfResources(size, shared_memory, "shared memory")
        case ["failed", reason, may_pass_later]:
            raise (Starved if may_pass_later else BuildError)(reason)


def answer(environment: str, image: bytes, variant: str, source_hash: str, limit: int) -> list[object]:
    """What the other process does."""
    if not (draft := Draft(image)).suits_this_triton():
        return ["unsuited"]
    try:
        with limited_to(limit, draft.target):
            draft.compile(variant, source_hash)
    except Exception as error:
        if isinstance(error, OutOfResources) and error.name == "shared memory":
            return ["too large", error.required]
        return ["failed", reason_of(error), is_passing(error)]
    return ["compiled"]
