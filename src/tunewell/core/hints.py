"""Parameters whose values are hints or flags for the compiler. Each backend spells them its own way."""

from __future__ import annotations

import numbers
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from tunewell.core.errors import Error

_LARGEST_UNROLL = 65534  # gcc's limit


class Hint:
    """The values of a parameter that becomes a mark in the source or a flag, not a number."""

    _values: tuple[Any, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)


class Inline(Hint):
    """A parameter over None, True and False: the compiler decides, always inline, never inline.

    Write its name before a function: `static HELPER float square(float x)`.
    """

    def __init__(self) -> None:
        self._values = (None, True, False)

    def __repr__(self) -> str:
        return "Inline()"


class Unroll(Hint):
    """A parameter over unroll counts, where None lets the compiler decide.

    Write its name on the line before a loop.
    """

    def __init__(self, counts: Iterable[int | None]) -> None:
        if not isinstance(counts, Iterable):
            raise Error(f"tw.Unroll takes a list of counts, such as [None, 2, 8], not {counts!r}.")
        self._values = tuple(None if count is None else _count(count) for count in counts)

    def __repr__(self) -> str:
        return f"Unroll({list(self._values)})"


class Flags(Hint):
    """A parameter over compiler flags, which follow those of the source. It defines no macro.

    Each choice is None, or flags as a shell would split them: `[None, "-O2 -fno-tree-vectorize"]`.
    """

    def __init__(self, choices: Iterable[str | Iterable[str] | None]) -> None:
        if isinstance(choices, str | bytes) or not isinstance(choices, Iterable):
            raise Error(f"tw.Flags takes a list of choices, like [None, '-funroll-loops'], not {choices!r}.")
        ordered = sorted(choices, key=repr) if isinstance(choices, set | frozenset) else choices
        self._values = tuple(None if choice is None else _flag_text(choice) for choice in ordered)

    def __repr__(self) -> str:
        return f"Flags({list(self._values)})"


def _flag_text(choice: Any) -> str:
    try:
        text = shlex.join(choice) if isinstance(choice, list | tuple) else choice
        if not isinstance(text, str) or "\0" in text:
            raise ValueError("it is not text")
        shlex.split(text)
    except (TypeError, ValueError) as error:
        raise Error(
            f"{choice!r} cannot be a choice of tw.Flags ({error}). Use None, or text like '-O2 -ffast-math'."
        ) from None
    return text


def _count(count: object) -> int:
    if (
        isinstance(count, numbers.Integral)
        and not isinstance(count, bool)
        and 1 <= int(count) <= _LARGEST_UNROLL
    ):
        return int(count)
    raise Error(
        f"{count!r} is not an unroll count. Use None (the compiler decides), "
        f"or a whole number from 1 (no unrolling) to {_LARGEST_UNROLL}."
    )
