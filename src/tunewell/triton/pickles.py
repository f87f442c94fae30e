"""Pickles Triton's wrappers, which hold locks and lambdas, by their place in a module."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tunewell.backends.triton.program import jitted_in
from tunewell.runtime.pickles import place_of
from tunewell.runtime.tunable import _imported


def by_place(kernel: Any, modules: Iterable[str]) -> tuple[Any, ...] | None:
    """What `__reduce__` gives, if the kernel is in its function's module or in one of these."""
    place = place_of(kernel, [jitted_in(kernel).fn.__module__, *modules])
    return place and (_imported, place)


class Reduced:
    """Stands in a pickle for what `reduction` makes."""

    def __init__(self, reduction: tuple[Any, ...]) -> None:
        self._reduction = reduction

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction
