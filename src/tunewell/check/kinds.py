"""Kinds of size. A config that passed on one size is trusted on others of the same kind.

A size's kind is what divides it, and how it stands to each tile: under it, equal to it, a multiple of it,
or with a remainder. Each size counts by itself, so a kernel with three sizes needs the sum of their kinds
checked, and not their product.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tunewell.backends.protocol import AUTOCAST, Call, Sensitivity
from tunewell.backends.warm_keys import MOST_ENTRIES, real_kind
from tunewell.core.arrays import SCALARS, Array, alignment_of, array_of, is_tensor, tensor_array
from tunewell.core.dynamo import untraced
from tunewell.core.nesting import visible_in
from tunewell.core.values import Config, Problem

# By name, such as `n`, `x.shape[0]` or `x.alignment`. A name has several values in a list of arrays, and
# where one check covered several alignments.
Sizes = dict[str, list[int]]
Fact = Hashable

ALIGNMENT = ".alignment"
_HIDDEN_TILES = (2, 4, 8, 16, 32, 64, 128, 256)  # A source may have tiles that are no parameters.
_LARGEST_DIVISOR = 1024
_SMALL = 1 << 14  # In a larger sum, a few missing terms can be within the tolerance.
_VECTOR = 8  # Stands for the tile of a config that has none.
_NO_TILES = ("num_warps", "num_stages", "num_ctas", "maxnreg", "alternative")
_MOST_TILES = 12


class Situation(NamedTuple):
    """What a check of one call covers. Evidence counts only for calls with the same `traits`."""

    traits: list[Any]  # Dtypes, layouts, which numbers are zero, and the values that are no sizes.
    sizes: Sizes


def situation_of(call: Call, problem: Problem, sensitivity: Sensitivity) -> Situation:
    traits: list[Any] = []
    sizes: Sizes = {}

    def note_size(name: str, value: int) -> None:
        if value not in sizes.setdefault(name, []):
            sizes[name].append(value)
        if not value and name not in traits:
            traits.append(name)

    def note_array(name: str, array: Array) -> None:
        if (trait := [name, array.dtype, array.order, array.is_dense]) not in traits:
            traits.append(trait)
        for axis, extent in enumerate(array.shape if sensitivity.sees_extents else ()):
            note_size(f"{name}.shape[{axis}]", extent)
        if sensitivity.alignment > 1 and array.size:
            note_size(name + ALIGNMENT, alignment_of(array.address, sensitivity.alignment))

    for name, value in call.named.items():
        if array := call.arrays.get(name):
            note_array(name, array)
        elif name in sensitivity.specialised:
            text = value if type(value) in SCALARS else problem.get(name) or getattr(value, "__name__", value)
            traits.append([name, str(text)])
        elif isinstance(value, numbers.Integral | np.bool_):
            note_size(name, int(value))
        elif isinstance(value, numbers.Real):
            traits.append([name, real_kind(value)])
        else:
            found = list(visible_in(value))
            traits.append([name, type(value).__name__, None if found else problem.get(name)])
            for each in found:
                if type(each) is int:
                    note_size(name, each)
                elif array := tensor_array(each) if is_tensor(each) else array_of(each, name):
                    note_array(name, array)
    first_at: dict[int, str] = {}
    for name, array in call.arrays.items():
        if array.size and (first := first_at.setdefault(array.address, name)) != name:
            traits.append([name, "is", first])
    for axis, extent in enumerate(call.grid):
        note_size(f"(grid)[{axis}]", extent)
    return Situation([*traits, problem.get(AUTOCAST)], sizes)


def shifted(sizes: Sizes, call: Call, shift: int, widest: int) -> Sizes:
    """`sizes`, with the alignments that the arrays have when each is moved by `shift` bytes."""
    more = dict(sizes)
    for name, array in call.arrays.items():
        if known := sizes.get(name + ALIGNMENT):
            more[name + ALIGNMENT] = sorted({*known, alignment_of(array.address + shift, widest)})
    return more


def own_tiles(config: Config) -> tuple[int, ...]:
    """The whole numbers in a config, any of which may be the size of a tile."""
    found = {
        each
        for name, value in config.items()
        for each in (value if isinstance(value, list | tuple) else [value])
        if type(each) is int and each > 1 and name not in _NO_TILES
    }
    return tuple(sorted(found)[-_MOST_TILES:])


@functools.lru_cache(1024)
def _all_tiles(own: tuple[int, ...]) -> frozenset[int]:
    """A product counts too, as of a block and its unrolling."""
    return frozenset([*_HIDDEN_TILES, *own, *(one * other for one, other in itertools.combinations(own, 2))])


def facts_of(sizes: Sizes, own: tuple[int, ...]) -> frozenset[Fact]:
    """What passing on these sizes shows, for a config with these `own_tiles`."""
    return frozenset(_facts(sizes, own))


def _facts(sizes: Sizes, own: tuple[int, ...]) -> Iterator[Fact]:
    tiles, counts = _all_tiles(own), sorted(name for name in sizes if not name.endswith(ALIGNMENT))
    for name in sizes.keys() - counts:
        yield from ((name, value) for value in sizes[name])
    for name in counts:
        for value in sizes[name]:
            yield name, "divisor", math.gcd(value, _LARGEST_DIVISOR), value < 0, value < max(own, default=0)
            yield from [(name, "small")] if value < _SMALL else ()
            yield from ((name, "over two of", tile) for tile in own if value > 2 * tile)
            for tile in tiles:
                yield name, tile, value < tile, value == tile, value % tile == 0
    # Equal sizes hide the use of one for the other. They may be two integers, or two axes of one array.
    for one, other in itertools.combinations(counts, 2):
        if one.rpartition("[")[0] == other.rpartition("[")[0] and sizes[one] != sizes[other]:
            yield "unequal", one, other
    # The corner where two remainders meet often has code of its own.
    for tile in own or [_VECTOR]:
        ragged = [name for name in counts if any(value % tile for value in sizes[name])]
        yield from ((tile, *pair) for pair in itertools.combinations(ragged, 2))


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

    def of(self, name: str) -> Mapping[Any, int]:
        """From this argument's value, or its shape, to a number for its kind and its traits."""
        return self._named.get(name, self._plain)

    def learn(self, config: Config) -> None:
        tiles = _all_tiles(own := own_tiles(config))
        if not (tiles <= self._tiles and self._own.issuperset(own)):
            self._tiles, self._own = self._tiles | tiles, self._own.union(own)
            self._numbering = _Numbering(self._tiles, self._own, self._serial)
            for memo in self._plain, *self._named.values():
                memo.clear()


class _Numbering(dict[Hashable, int]):
    def __init__(self, tiles: Collection[int], own: Collection[int], serial: Iterator[int]) -> None:
        self._modulus = math.lcm(_LARGEST_DIVISOR, *tiles)
        self._edges = sorted(
            {0, 1, _SMALL, *tiles, *(tile + 1 for tile in tiles), *(2 * tile + 1 for tile in own)}
        )
        self._serial = serial

    def kind(self, value: Any) -> Hashable:
        if type(value) is int:
            return math.gcd(value, self._modulus), bisect.bisect(self._edges, value)
        if isinstance(value, tuple):
            return *map(self.kind, value), *map(value.index, value)
        if isinstance(value, int | float | np.number | np.bool_):
            return self.kind(int(value)) if float(value).is_integer() else None
        return value  # type: ignore[no-any-return]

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
        number = numbering[
            numbering.kind(value), *[tuple(each) if type(each) is list else each for each in traits]
        ]
        if is_shape and len(value) > 1 and 1 in value:
            number = -number
        if len(self) >= MOST_ENTRIES:
            self.clear()
        self[value] = number
        if numbering is not self._kinds._numbering:  # Another thread has learned a config meanwhile.
            self.pop(value, None)
        return number
