"""Turns a verb's warnings and errors into plain messages and an exit status."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from tunewell.cli.common import STANDARD_OUTPUT, tell
from tunewell.core.errors import Error, FormatError, TunewellWarning, TuningError
from tunewell.core.files import naming

# Their errors may quote a compiler. In any other, a line break can only have come from a name or a value.
_BUILDING_VERBS = ("demo", "tune", "explain", "inspect", "peaks", "export")
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), " Make room there, or name another place."),
    errno.EFBIG: " Raise the limit on file size (`ulimit -f`), or name another place.",
    errno.EIO: " Check the disk, or name another place.",
    errno.ESTALE: " Run this again.",
    errno.ETIMEDOUT: " Run this again.",
}


@contextlib.contextmanager
def reporting_errors(verb: str | None) -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            _show_warnings_plainly()
            try:
                yield
            finally:
                _flush_output()
    except BrokenPipeError:
        sys.exit(0)
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, " Check the path, and its permissions.")
        tell(f"error: {error.filename}: {error.strerror}.{remedy}" if error.filename else f"error: {error}")
        sys.exit(2)
    except MemoryError:
        tell("error: this process ran out of memory. Allow it more, or give it less to do at once.")
        sys.exit(2)
    except Error as error:
        tell(f"error: {error}", quotes=verb in _BUILDING_VERBS and not isinstance(error, FormatError))
        sys.exit(1 if isinstance(error, TuningError) else 2)


def _flush_output() -> None:
    """A reader that has gone away, as `head` does, leaves the exit status as it is."""
    try:
        with naming(STANDARD_OUTPUT):
            print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python tries again as it exits.
        if not isinstance(error, BrokenPipeError):
            raise


def _show_warnings_plainly() -> None:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
        if issubclass(category, TunewellWarning):
            tell(f"warning: {message}")
        else:
            usual(message, category, *rest, **named)

    warnings.showwarning = show
