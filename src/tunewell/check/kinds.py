"""Kinds of size. A config that passed on one size is trusted on others of the same kind.

A size's kind is what divides it, and how it stands to each tile: under it, equal to it, a multiple of it,
or with a remainder. Each size counts by itself, so a kernel with three sizes needs the sum of their kinds
checked, and not their product.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tunewell.backends.protocol import AUTOCAST, ORDINARY_ALIGNMENT, Sensitivity, real_kind
from tunewell.core.arrays import SCALARS, Array, alignment_of, array_of, is_tensor, tensor_array, visible_in
from tunewell.core.call import Call
from tunewell.core.records import Config, Problem

# By name, such as `n`, `x.shape[0]` or `x.alignment`. A name has several values in a list of arrays, and
# where one check covered several alignments.
Sizes = dict[str, list[int]]
Fact = Hashable

ALIGNMENT = ".alignment"
_APART, _MOST_PAIRED = " - ", 6
_HIDDEN_TILES = (2, 4, 8, 16, 32, 64, 128, 256)  # A source may have tiles that are no parameters.
LARGEST_DIVISOR = 1024
SMALL = 1 << 14  # In a larger sum, a few missing terms can be within the tolerance.
VECTOR = 8  # Stands for the tile of a config that has none.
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

    def note_fields(name: str, value: Any) -> None:
        """Of a struct that a compiled kernel takes, or of a complex number."""
        for field, number in _fields_in(name, value):
            if isinstance(number, int):
                note_size(field, number)
            elif (trait := [field, real_kind(number)]) not in traits:
                traits.append(trait)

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
        elif call.is_for_worker and isinstance(value, np.void | numbers.Complex):
            note_fields(name, value.item() if isinstance(value, np.generic) else value)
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
    if sensitivity.alignment > 1:
        addresses = {name: array.address for name, array in call.arrays.items() if array.size}
        sizes |= alignments_of(addresses, sensitivity.alignment)
    for axis, extent in enumerate(call.grid):
        note_size(f"(grid)[{axis}]", extent)
    return Situation([*traits, problem.get(AUTOCAST)], sizes)


def _fields_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """As a closure that calls itself, this would leave garbage for the collector after every call."""
    if isinstance(value, tuple | list | np.ndarray):
        for position, each in enumerate(value.tolist() if isinstance(value, np.ndarray) else value):
            yield from _fields_in(f"{name}[{position}]" if isinstance(value, tuple) else name, each)
    else:
        yield name, value


def alignments_of(addresses: Mapping[str, int], widest: int) -> Sizes:
    """Of each array, and of the distance between two: a kernel may align one and assume that of another."""
    pairs = itertools.combinations(list(addresses)[:_MOST_PAIRED], 2) if widest > ORDINARY_ALIGNMENT else ()
    distances = {f"{one}{_APART}{other}": addresses[one] - addresses[other] for one, other in pairs}
    return {
        name + ALIGNMENT: [alignment_of(each, widest)] for name, each in {**addresses, **distances}.items()
    }


def ordinary_placements(names: Sequence[str], widest: int) -> Iterator[dict[str, int]]:
    """A few sets of addresses which between them show every alignment that NumPy gives new arrays."""
    if widest > ORDINARY_ALIGNMENT:
        yield from (dict.fromkeys(names, each) for each in (0, 32, 16) if each < widest)
        for bit in range((min(len(names), _MOST_PAIRED) - 1).bit_length()):
            yield {name: ORDINARY_ALIGNMENT * (at >> bit & 1) for at, name in enumerate(names)}


def merged(one: Sizes, other: Sizes) -> Sizes:
    return one | {name: sorted({*one.get(name, ()), *values}) for name, values in other.items()}


def own_tiles(*configs: Config) -> tuple[int, ...]:
    """The whole numbers in some configs, any of which may be the size of a tile."""
    found = {
        each
        for config in configs
        for name, value in config.items()
        for each in (value if isinstance(value, list | tuple) else [value])
        if type(each) is int and each > 1 and name not in _NO_TILES
    }
    return tuple(sorted(found)[-_MOST_TILES:])


@functools.lru_cache(1024)
def all_tiles(own: tuple[int, ...]) -> frozenset[int]:
    """A product counts too, as of a block and its unrolling."""
    return frozenset([*_HIDDEN_TILES, *own, *(one * other for one, other in itertools.combinations(own, 2))])


def facts_of(sizes: Sizes, own: tuple[int, ...]) -> frozenset[Fact]:
    """What passing on these sizes shows, for a config with these `own_tiles`."""
    return _known_facts(tuple((name, *values) for name, values in sizes.items()), own)


@functools.lru_cache(
    256
)  # Each holds dozens of tuples, which the garbage collector walks while a call waits.
def _known_facts(rows: tuple[tuple[Any, ...], ...], own: tuple[int, ...]) -> frozenset[Fact]:
    return frozenset(_facts({name: values for name, *values in rows}, own))


def _facts(sizes: Sizes, own: tuple[int, ...]) -> Iterator[Fact]:
    tiles, counts = all_tiles(own), sorted(name for name in sizes if not name.endswith(ALIGNMENT))
    for name in sizes.keys() - counts:
        if _APART in name:  # Arrays that lie further out of step are the harder case.
            yield from ((name, 1 << bits) for bits in range(7) if 1 << bits >= min(sizes[name], default=128))
        else:
            yield from ((name, value) for value in sizes[name])
    for name in counts:
        for value in sizes[name]:
            yield name, "divisor", math.gcd(value, LARGEST_DIVISOR), value < 0, value < max(own, default=0)
            yield from [(name, "small")] if value < SMALL else ()
            yield from ((name, "over two of", tile) for tile in own if value > 2 * tile)
            for tile in tiles:
                yield name, tile, value < tile, value == tile, value % tile == 0
    # Equal sizes hide the use of one for the other. They may be two integers, or two axes of one array.
    for one, other in itertools.combinations(counts, 2):
        if one.rpartition("[")[0] == other.rpartition("[")[0] and sizes[one] != sizes[other]:
            yield "unequal", one, other
    # The corner where two remainders meet often has code of its own.
    for tile in own or [VECTOR]:
        ragged = [name for name in counts if any(value % tile for value in sizes[name])]
        yield from ((tile, *pair) for pair in itertools.combinations(ragged, 2))
