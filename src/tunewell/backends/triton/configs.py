"""From live `triton.Config` objects to a space, and from stored configs back to those objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import triton.language as tl

from tunewell.core.errors import Error
from tunewell.core.records import Config, canonical, plain
from tunewell.core.space import Space, outline_of

_ALTERNATIVE = "alternative"  # Tells apart configs that would be stored alike, such as two with other hooks.


class Configs:
    """Some `triton.Config` objects, each with the plain form in which a database holds it.

    If `live` is what pruning left of a longer list, `known` is that list. A config then keeps its form.
    """

    def __init__(self, live: Iterable[Any], known: Configs | None = None) -> None:
        self._by_text: dict[str, Any] = {}
        self._stored: dict[int, Config] = {}
        listed = []
        for each in live:
            stored = {name: _storable(value) for name, value in each.all_kwargs().items()}
            if known and _ALTERNATIVE in (earlier := known._stored.get(id(each), stored)):
                stored = earlier
            while (holder := self._by_text.setdefault(_text(stored), each)) is not each and not _are_alike(
                holder, each
            ):
                stored = {**stored, _ALTERNATIVE: stored.get(_ALTERNATIVE, 0) + 1}
            if holder is each and id(each) not in self._stored:
                self._stored[id(each)] = stored
                listed.append(stored)
        self.all = list(self._by_text.values())
        self.outline = outline_of(Space.of(listed))

    def live(self, config: Config) -> Any:
        """The `triton.Config` that is stored as `config`, or None if there is no such one here."""
        return self._by_text.get(_text(config))


def _text(config: Config) -> str:
    return canonical(plain(config))


def _are_alike(one: Any, other: Any) -> bool:
    """Types are compared too, since 1 and 1.0 are equal in Python but give different kernels."""
    types = [{name: type(unwrapped(value)) for name, value in each.kwargs.items()} for each in (one, other)]
    return types[0] == types[1] and bool(one == other)


def unwrapped(value: Any) -> Any:
    """The value inside a `tl.constexpr`. Any other value is returned as it is."""
    return value.value if isinstance(value, tl.constexpr) else value


def _storable(value: Any) -> Any:
    if isinstance(value := unwrapped(value), tuple):
        return tuple(map(_storable, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)  # A database stores 1.0 as 1, and a space refuses to hold both.
    try:
        return plain(value)
    except Error:
        return type(value).__name__
