"""Tells what is wrong with a config from what merely went wrong while Triton compiled or loaded it."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import jit
from triton.runtime.errors import OutOfResources, PTXASError

from tunewell.core.errors import BuildError, Starved
from tunewell.core.state import once
from tunewell.toolchain.commands import blames_the_machine
from tunewell.toolchain.triton_code import PARSING

_T = TypeVar("_T")

# The last two come from a half-written file in Triton's cache.
_PASSING = (Starved, MemoryError, OSError, SystemError, json.JSONDecodeError, ImportError)
_VERDICTS = (BuildError, CompileTimeAssertionFailure, OutOfResources, PTXASError)
_ENDED_FROM_OUTSIDE = r"failed with error code -(?:1|2|9|15)\b|died with <Signals\.SIG(?:HUP|INT|KILL|TERM)"
_MOST_PARSES = 5
_LONGEST_REASON = 2000


def with_one_retry(build: Callable[[], _T]) -> _T:
    """Calls `build`, and calls it once more if it fails in a way that does not clearly blame the config.

    Threads share much of Triton's state, so a compile can fail by chance.
    """
    _parse_in_turns()
    try:
        return build()
    except Exception as error:
        if any(isinstance(each, _VERDICTS) for each in _causes(error)) and not is_passing(error):
            raise
    return build()


def is_passing(error: BaseException) -> bool:
    """Whether the machine or this process is to blame, so that the same config may well build next time."""
    for each in _causes(error):
        if isinstance(each, CompileTimeAssertionFailure):  # Its words are the user's.
            return False
        # Triton's own errors quote the kernel's source, which may say anything.
        said = str(getattr(each, "error_message", each))
        if isinstance(each, _PASSING) or blames_the_machine(said) or re.search(_ENDED_FROM_OUTSIDE, said):
            return True
    return False


def reason_of(error: BaseException) -> str:
    """Triton wraps a callee's error in its caller's, and the innermost one says what is wrong."""
    while isinstance(error, CompilationError) and isinstance(error.__cause__, CompilationError):
        error = error.__cause__
    return f"{type(error).__name__}: {str(error)[-_LONGEST_REASON:]}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it, including any that Triton hid with `raise ... from None`."""
    while error is not None:
        yield error
        is_wrapper = type(error).__module__.startswith("triton.") and error.__suppress_context__
        error = error.__cause__ or (error.__context__ if is_wrapper else None)


@once
def _parse_in_turns() -> None:
    """In Python 3.11, `ast.parse` raises `SystemError` if another thread calls it meanwhile.

    To compile again would not be enough: Triton would keep the placeholder that it had put for the
    function's hash, and from then on take any edit of the function for the same code.
    """
    if sys.version_info >= (3, 12):
        return
    owner = getattr(jit, "JITCallable", jit.JITFunction)
    parse = owner.parse

    @functools.wraps(parse)
    def parse_in_turn(function: Any) -> Any:
        with PARSING:
            for _ in range(_MOST_PARSES - 1):
                with contextlib.suppress(SystemError):  # The application's own threads take no turns.
                    return parse(function)
            return parse(function)

    owner.parse = parse_in_turn
