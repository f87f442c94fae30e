"""Small numbers that stand for kinds of size in the warm path's keys."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tunewell.backends.protocol import MOST_ENTRIES
from tunewell.check.kinds import LARGEST_DIVISOR, SMALL, VECTOR, all_tiles, own_tiles
from tunewell.core.pytorch import untraced
from tunewell.core.records import Config


class Outline(int):
    """A number for only that about a size or shape which counts together with other sizes."""

    kinds: list[Hashable]  # The rest, for each of its axes.


class Kinds:
    """Numbers the kinds of size for the warm path, finely enough for every config that it has `learned`.

    `traits` give what else the answer depends on for an argument, such as its bucket. When a config brings
    new tiles, all kinds get new numbers, so the keys that gates hold stop matching.
    """

    def __init__(self, traits: Mapping[str, Sequence[Callable[[Any], Any]]]) -> None:
        self._serial = itertools.count(1)
        self._tiles: frozenset[int] = frozenset()
        self._own: frozenset[int] = frozenset()
        self._numbering = _Numbering(self._tiles, self._own, self._serial)
        self._plain = _Memo(self, ())
        self._named = {name: _Memo(self, each) for name, each in traits.items()}
        self._traits = traits
        self._outlines: dict[str, _Memo] = {}

    def of(self, name: str) -> Mapping[Any, int]:
        """From this argument's value, or its shape, to a number for its kind and its traits."""
        return self._named.get(name, self._plain)

    def outlines_of(self, name: str) -> Mapping[Any, int]:
        """As `of`, with an `Outline` for each number."""
        return self._outlines.setdefault(name, _Outlines(self, self._traits.get(name, ()), name))

    def learn(self, *configs: Config) -> None:
        tiles = all_tiles(own := own_tiles(*configs))
        if not (tiles <= self._tiles and self._own.issuperset(own)):
            self._tiles, self._own = self._tiles | tiles, self._own.union(own)
            self._numbering = _Numbering(self._tiles, self._own, self._serial)
            for memo in self._plain, *self._named.values(), *list(self._outlines.values()):
                memo.clear()


class _Numbering(dict[Hashable, int]):
    def __init__(self, tiles: Collection[int], own: Collection[int], serial: Iterator[int]) -> None:
        self._modulus = math.lcm(LARGEST_DIVISOR, *tiles)
        self._edges = sorted(
            {0, 1, SMALL, *tiles, *(tile + 1 for tile in tiles), *(2 * tile + 1 for tile in own)}
        )
        self._serial, self._cornered = serial, (VECTOR, *own)

    def kind(self, value: Any) -> Hashable:
        if type(value) is int:
            return math.gcd(value, self._modulus), bisect.bisect(self._edges, value)
        if isinstance(value, tuple):
            return *map(self.kind, value), *map(value.index, value)
        if isinstance(value, int | float | np.number | np.bool_):
            return self.kind(int(value)) if float(value).is_integer() else None
        return value  # type: ignore[no-any-return]

    def outline(self, value: Any) -> Hashable:
        if type(value) is int:
            return not value, *[value % tile == 0 for tile in self._cornered]
        if isinstance(value, tuple):
            return *map(self.outline, value), *map(value.index, value)
        return self.outline(int(value)) if isinstance(value, np.integer) else self.kind(value)

    def __missing__(self, kind: Hashable) -> int:
        if len(self) >= MOST_ENTRIES:
            self.clear()
        return self.setdefault(kind, next(self._serial))


class _Memo(dict[Any, int]):
    """A value that it has met costs no Python call."""

    def __init__(self, kinds: Kinds, traits: Sequence[Callable[[Any], Any]]) -> None:
        self._kinds, self._traits = kinds, traits

    @untraced  # A launcher in C calls it.
    def __missing__(self, value: Any) -> int:
        numbering, is_shape = self._kinds._numbering, isinstance(value, tuple)
        try:
            traits = [trait(tuple(value) if is_shape else value) for trait in self._traits]
        except Exception:
            raise TypeError from None  # The slow path meets it again, and words the error.
        sign = -1 if is_shape and len(value) > 1 and 1 in value else 1
        hashable = [tuple(each) if type(each) is list else each for each in traits]
        number = self._number(numbering, value, hashable, sign)
        if len(self) >= MOST_ENTRIES:
            self.clear()
        self[value] = number
        if numbering is not self._kinds._numbering:  # Another thread has learned a config meanwhile.
            self.pop(value, None)
        return number

    def _number(self, numbering: _Numbering, value: Any, traits: list[Any], sign: int) -> int:
        return sign * numbering[numbering.kind(value), *traits]


class _Outlines(_Memo):
    def __init__(self, kinds: Kinds, traits: Sequence[Callable[[Any], Any]], name: str) -> None:
        super().__init__(kinds, traits)
        self._name = name

    def _number(self, numbering: _Numbering, value: Any, traits: list[Any], sign: int) -> int:
        outline = Outline(sign * numbering["outline", numbering.outline(value), *traits])
        axes = enumerate(value) if isinstance(value, tuple) else [(-1, value)]
        outline.kinds = [numbering[self._name, axis, numbering.kind(size)] for axis, size in axes]
        return outline
