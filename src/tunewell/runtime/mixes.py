"""Answers a call whose sizes are each of a checked kind, in a mix that the gate has not met.

A gate's key holds the kinds of all sizes at once, and three sizes already have many thousands of mixes.
Evidence counts each size by itself, so this does too.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from tunewell.backends.protocol import Watch
from tunewell.backends.warm_keys import MOST_ENTRIES, UNREADABLE, ReaderFor, WarmKeys
from tunewell.check.kind_numbers import Kinds, Outline

_Answer = TypeVar("_Answer")
_MOST_USES = 64  # A mix that comes so often is worth the full lookup that teaches it to the gate.


class Mixes(Generic[_Answer]):
    """The arguments are those of the gate's `WarmKeys`. `grid` is a Triton launch's, if that is a tuple."""

    def __init__(
        self, kinds: Kinds, names: Sequence[str], watch: Watch, reader_for: ReaderFor | None = None
    ) -> None:
        self._keys = WarmKeys(names, watch._replace(kinds=watch.kinds and kinds.outlines_of), reader_for)
        self._grids = kinds.outlines_of("(grid)")
        self._covered: dict[Hashable, set[Hashable]] = {}  # The kinds that each basis has answered for.
        self._answers: dict[Hashable, tuple[_Answer, set[Hashable]]] = {}
        self._uses: dict[Hashable, int] = {}

    def note(
        self, answer: _Answer, basis: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any = ()
    ) -> None:
        """Calls with one `basis` were given one config on the same evidence."""
        try:
            outline = self._outline(args, kwargs, grid)
            if len(self._answers) >= MOST_ENTRIES:
                self._answers.clear()
            self._answers[outline] = answer, (covered := self._covered.setdefault(basis, set()))
        except UNREADABLE:
            return
        covered.update(_kinds_in(outline))

    def answer(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any = ()
    ) -> _Answer | None:
        """`key` is the gate's."""
        if key is None or not self._answers or (uses := self._uses.get(key, 0)) >= _MOST_USES:
            return None
        try:
            found = self._answers.get(outline := self._outline(args, kwargs, grid))
        except UNREADABLE:
            return None
        if found is None or not found[1].issuperset(_kinds_in(outline)):
            return None
        if len(self._uses) >= MOST_ENTRIES:
            self._uses.clear()
        self._uses[key] = uses + 1
        return found[0]

    def _outline(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> tuple[Any, ...]:
        return *self._keys.read(args, kwargs), type(grid) is tuple and self._grids[grid]  # type: ignore[misc]


def _kinds_in(parts: tuple[Any, ...]) -> Iterator[Hashable]:
    for part in parts:
        if type(part) is Outline:
            yield from part.kinds
        elif type(part) is tuple:
            yield from _kinds_in(part)
