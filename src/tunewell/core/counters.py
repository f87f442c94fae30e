"""What this process has done. Users and tests read the same counters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Literal, get_args

from tunewell.core.forks import ForkSafeLock

Counter = Literal["compiles", "binary_hits", "searches", "trials", "checks", "misses"]

_counts: dict[str, int] = dict.fromkeys(get_args(Counter), 0)
_lock = ForkSafeLock()


def count(counter: Counter) -> None:
    with _lock:
        _counts[counter] += 1


@contextlib.contextmanager
def counted(counter: Counter | None, unless: type[Exception]) -> Iterator[None]:
    """Counts the block however it ends, but for that one error."""
    try:
        yield
    except unless:
        counter = None
        raise
    finally:
        if counter:
            count(counter)


def stats() -> dict[str, int]:
    """This process's counters.

    `compiles` are candidate binaries built and `binary_hits` those found in home or a bundle.
    `searches` are searches begun and `trials` the candidates that they tried. `checks` were made
    outside a search. `misses` are problems that had no stored decision.
    """
    return dict(_counts)
