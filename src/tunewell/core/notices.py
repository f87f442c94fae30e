"""Warnings about trouble that costs time but must not stop the job."""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable

from tunewell.core.values import printable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_given: dict[Hashable, object] = {}


class TunewellWarning(UserWarning):
    """Something cost time or accuracy, and the job went on."""


def warn_once(topic: Hashable, message: str) -> None:
    """Warn the first time that this process meets `topic`, in one line. Never raises."""
    ticket = object()
    if _given.setdefault(topic, ticket) is not ticket:
        return
    message = printable(message)
    try:
        warnings.warn(message, TunewellWarning, stacklevel=_callers_depth())
    except TunewellWarning:
        # Under `-W error` a broken cache must still not fail the call.
        import logging

        logging.getLogger("tunewell").warning("%s", message)


def _callers_depth() -> int:
    import sys

    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return depth


def warn_unwritable(path: object, option: str, error: Exception) -> None:
    """One warning for a folder or database, whichever part of the library meets the trouble first."""
    cause = (
        f"Cannot use {path} ({error.strerror})." if isinstance(error, OSError) and error.strerror else error
    )
    warn_once(
        ("unusable", str(path)),
        f"{cause} What this process learns is lost when it ends, unless the `{option}` option "
        f"(TUNEWELL_{option.upper()}) names a place that can be written.",
    )
