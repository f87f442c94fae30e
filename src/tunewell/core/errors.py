"""The library's errors and warnings. Each message says what happened and what to do."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Hashable, Iterable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_given: dict[Hashable, object] = {}
# What each extra installs. Errors name these packages, since "tunewell" on PyPI is not this project.
EXTRAS = {
    "cuda": (
        "cuda-bindings",
        "nvidia-cuda-nvrtc>=13",
        "nvidia-cuda-runtime>=13",
        "nvidia-cuda-crt>=13",
        "nvidia-cuda-cccl>=13",
    ),
    "cluster": ("dask[distributed]>=2024.8", "cryptography>=42"),
    "opencl": ("pyopencl>=2024.1",),
    "train": ("torch",),
    "triton": ("torch", "triton"),
}


class Error(Exception):
    """The root of every error that tunewell raises."""


class ArgumentError(Error, TypeError):
    """A call's arguments do not fit the kernel."""


class NotTuned(Error):
    """`strict` mode found no stored decision."""


class TuningError(Error):
    """No candidate worked, or nobody can tell which one is right."""


class BuildError(Error):
    """The compiler rejected one config."""


class Starved(BuildError):
    """The machine ran out of memory or disk, which says nothing about the config."""


class CompileTimeout(BuildError):
    """A compile passed its time limit, as it may on a busy machine and not on the next run."""


class NoCompiler(Error):
    """Something must be built, and there is nothing to build it with."""


class MissingExtra(Error, ImportError):
    """A part of tunewell needs a library that one of its extras installs."""

    def __init__(self, part: str, library: str, extra: str) -> None:
        packages = " ".join(f'"{each}"' if ">" in each else each for each in EXTRAS[extra])
        super().__init__(
            f'{part} needs {library}. Run `pip install {packages}`, or `pip install ".[{extra}]"` '
            "in a checkout of tunewell."
        )

    def __reduce__(self) -> tuple[type[Error], tuple[str]]:
        return Error, (str(self),)


class FormatError(Error):
    """A file cannot be read. The message names the file, the place and the cause."""


class RulesError(FormatError):
    """The rules file is unreadable, or does not fit a kernel."""


class NewerFormat(FormatError):
    """A later release wrote this file, so it is neither read nor replaced."""


def refuse_newer(place: object, what: str, version: object, latest: int) -> None:
    """Raises `NewerFormat` for a `version` above `latest`. One that is no number is left to the caller."""
    if type(version) is int and version > latest:
        raise NewerFormat(
            f"{place}: is version {version} of {what}, and this release reads up to {latest}. "
            "Upgrade tunewell."
        )


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or else lists them."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    if close := difflib.get_close_matches(str(word).casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    return f"Choose from: {', '.join(by_folded.values())}." if by_folded else "There are none to choose from."


class TunewellWarning(UserWarning):
    """Something cost time or accuracy, and the job went on."""


def printable(text: str) -> str:
    """`text` with its control codes spelt out, so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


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
