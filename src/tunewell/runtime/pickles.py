"""Kernels are pickled as functions are: by their place in a module."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

_MOST_WRAPPERS = 8


def place_of(wanted: object, modules: Iterable[str]) -> tuple[str, str] | None:
    """A module, of these or the main one, and the dotted name that leads to `wanted` from there."""
    for module in filter(None, map(sys.modules.get, (*modules, "__main__"))):
        for path, value in _contents(module):
            for _ in range(_MOST_WRAPPERS):
                if value is wanted:
                    return module.__name__, path
                # Each of Triton's decorators keeps what it wraps as `fn`.
                if not hasattr(type(value), "run") or (value := getattr(value, "fn", None)) is None:
                    break
                path += ".fn"
    return None


def _contents(module: Any) -> Iterator[tuple[str, Any]]:
    """Its variables, and then those of its own classes."""
    yield from (variables := list(vars(module).items()))
    for name, value in variables:
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            yield from ((f"{name}.{inner}", each) for inner, each in vars(value).items())
