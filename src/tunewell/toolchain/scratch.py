"""The temporary folder of one compile, and the error for one that failed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from tunewell.core.device_lock import compiling
from tunewell.core.errors import BuildError, CompileTimeout, Starved
from tunewell.core.files import scratch_root
from tunewell.toolchain.binaries import Rejected
from tunewell.toolchain.commands import TIMED_OUT, Outcome

CALLER = "<the call from Python>"  # Where the compiler says that the lines after the source are.

_IN_THE_SOURCE = r":\d+(?::\d+)?: error: |\(\d+\): error|ptxas error"
# The last is of a tool that could not be started, for any reason but the length of its flags.
_OF_THE_MACHINE = (
    r"(?i)No space left|quota exceeded|out of memory|memory exhausted|Cannot allocate|Killed signal"
    r"|File size limit|File too large|Resource temporarily unavailable|Too many open files|signal (?:9|15)\b"
    r"|Terminated signal|command: (?:Killed|Terminated)|of 'std::bad_alloc|Input/output error"
    r"|Stale file handle|failed to map segment|^\[Errno (?!7\])"
)
_LONGEST_QUOTE = 1500


@contextmanager
def compiling_file(text: str, suffix: str) -> Iterator[tuple[str, str]]:
    """A temporary folder, and a file in it that holds `text`. Nothing is timed meanwhile."""
    import tempfile

    try:
        with tempfile.TemporaryDirectory(
            prefix="tunewell-", dir=scratch_root(), ignore_cleanup_errors=True
        ) as scratch:
            # Nested, so that `#include "../x.h"` cannot find a stranger's file in the temporary folder.
            os.makedirs(folder := os.path.join(scratch, "a", "b"))
            write_text(source := os.path.join(folder, f"tunewell-unit.{suffix}"), text)
            with compiling():
                yield scratch, source
    except OSError as error:
        raise Starved(
            f"Nothing can be compiled in the temporary folder ({error}). "
            "Set $TMPDIR to one of your own with room."
        ) from None


def write_text(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def product(outcome: Outcome, path: str, scratch: str) -> bytes:
    """The file that a compiler was to write. Raises `BuildError` if it failed."""
    if outcome.status != 0 or not os.path.isfile(path):
        raise failure(outcome, scratch)
    with open(path, "rb") as file:
        return file.read()


def blames_the_machine(complaint: str) -> bool:
    """Whether a tool says that it lacked room, lost its disk or was ended from outside."""
    return bool(re.search(_OF_THE_MACHINE, complaint))


def failure(outcome: Outcome, scratch: str = "") -> BuildError:
    lines = (outcome.errors or outcome.output).replace(scratch, "").strip().splitlines()
    first = next((at for at, line in enumerate(lines) if "error" in line), 0)
    quote = (
        "\n".join(lines[first:])[:_LONGEST_QUOTE]
        or f"The compiler said nothing, and its exit status was {outcome.status}."
    )
    if outcome.status == TIMED_OUT:
        return CompileTimeout(quote)
    if outcome.status < 0 or blames_the_machine(outcome.errors):
        return Starved(quote)
    is_lasting = re.search(_IN_THE_SOURCE, quote) and not re.search(
        "(?i)internal compiler|fatal error", outcome.errors
    )
    return Rejected(quote) if is_lasting else BuildError(quote)
