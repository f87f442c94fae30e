"""Answers that the warm path may not simply remember, since a later call's data could overturn them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tunewell.backends.warm_keys import MOST_ENTRIES
from tunewell.check.evidence import array_in
from tunewell.core.arrays import base_tensor, is_tensor
from tunewell.core.pytorch import has_memory, unobserved

_Answer = TypeVar("_Answer")


class Doubt(NamedTuple):
    conditions: frozenset[str] = frozenset()  # On host arrays. The answer holds while they do.
    expires: bool = False  # It is looked at again on the next call, and then ever more seldom.


class _Entry(Generic[_Answer]):
    def __init__(self, answer: _Answer, doubt: Doubt, calls: int) -> None:
        self.answer, self.doubt = answer, doubt
        self.calls, self.due = calls, 2 * calls


class Doubts(Generic[_Answer]):
    """By a gate's key. `names` are the arguments that can be passed by position."""

    def __init__(self, names: Sequence[str]) -> None:
        self._positions = {name: at for at, name in enumerate(names)}
        self._entries: dict[Hashable, _Entry[_Answer]] = {}

    def note(self, key: Hashable, answer: _Answer, doubt: Doubt) -> None:
        earlier = self._entries.get(key)
        if len(self._entries) >= MOST_ENTRIES:
            self._entries.clear()
        self._entries[key] = _Entry(answer, doubt, earlier.calls if earlier else 1)

    def answer(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Answer | None:
        """The one that was noted, if it still holds."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.calls += 1
        if entry.doubt.expires and entry.calls >= entry.due:
            return None
        for condition in entry.doubt.conditions:
            name = array_in(condition)
            position = self._positions.get(name, len(args))
            value = args[position] if position < len(args) else kwargs.get(name)
            if value is not None and not _holds(condition, base_tensor(value)):
                return None
        return entry.answer


def _holds(condition: str, array: Any) -> bool:
    from tunewell.check.conditions import holds

    if not is_tensor(array):
        return holds(condition, array)
    with unobserved():
        return has_memory(array) and holds(condition, array)
