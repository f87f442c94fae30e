"""Points as rows of numbers, so that configs which should run alike lie close together."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.core.domain import Parameter, Point

Floats = NDArray[np.floating[Any]]

# How much each kind of difference is expected to matter, until trials say otherwise.
_SIZE = 0.7
_CATEGORY = 0.35
_EXACT_VALUE = 0.06
_POWER_OF_TWO = 0.2
_ALIGNMENT = 0.15
_PRODUCTS = 1.2

_LOG_SHARE = 0.7  # A size is placed mostly by its logarithm, and partly by its rank.
_WIDEST_GAP = 4  # times the median gap between neighbours
_MOST_CODES = 48  # Columns for telling one parameter's values apart.
_MOST_FACTORS = 10
_LONGEST_SHAPE = 8

# A size's own effect may be any smooth curve, which is drawn as a sum of bumps along its range.
_BUMPS = np.linspace(-0.05, 1.05, 5, dtype=np.float32)
_BUMP_SHARPNESS = 12


class _Trait(NamedTuple):
    """Columns that share one weight. `table` has a row for each value, and a last one for ABSENT."""

    parameter: int
    table: Floats
    weight: float
    is_scale: bool = False  # Whether its first column runs from 0 to 1, and is no mere mark.
    marks_power_of_two: bool = False


class Encoder:
    """Each trait of a config is given twice: as a place, to be compared with others, and as an effect.

    Each column belongs to one of `groups`. The groups of places come first, and have `weights`; the groups
    of effects follow in the same order.
    """

    def __init__(self, parameters: Collection[Parameter]) -> None:
        self._traits: list[_Trait] = []
        factors: list[tuple[int, Floats]] = []
        for at, parameter in enumerate(parameters):
            if len(parameter.values) == 1:
                self._traits.append(_Trait(at, _codes(1), _CATEGORY))  # It may still be ABSENT.
                continue
            sizes = [part for part in _parts(parameter.values) if len(set(part) - {None}) > 1]
            for part in sizes:
                self._traits += _size_traits(at, part)
                if (logs := _logs(part)) is not None:
                    factors.append((at, logs))
            if not sizes or sizes[0].count(None) > 1:
                self._traits.append(_Trait(at, _codes(len(parameter.values)), _CATEGORY))
            elif 2 < len(parameter.values) <= _MOST_CODES:
                self._traits.append(_Trait(at, _codes(len(parameter.values)), _EXACT_VALUE))
        # Speed often follows a product of two sizes: the threads of a block, the area of a tile.
        factors = sorted(factors, key=lambda factor: -np.ptp(factor[1]))[:_MOST_FACTORS]
        self._products = list(itertools.combinations(factors, 2))

        widths = [trait.table.shape[1] for trait in self._traits] + [1] * len(self._products)
        self._is_scale = [trait.is_scale for trait in self._traits] + [True] * len(self._products)
        widths += [len(_BUMPS) if each else width for each, width in zip(self._is_scale, widths, strict=True)]
        self.groups = np.repeat(np.arange(len(widths)), widths)
        self.weights = np.array(
            [trait.weight for trait in self._traits] + [_PRODUCTS / len(factors) for _ in self._products]
        )
        own = np.eye(len(parameters))
        self.sources = np.array(
            [own[trait.parameter] for trait in self._traits]
            + [(own[one] + own[other]) / 2 for (one, _), (other, _) in self._products]
        )
        marks = [trait.marks_power_of_two for trait in self._traits]
        marks += [False] * (len(widths) - len(marks))
        self.powers_of_two: Floats = np.array(marks, np.float32)[self.groups]

    def __call__(self, points: Sequence[Point]) -> Floats:
        if not points:
            return np.empty((0, len(self.groups)), np.float32)
        positions = np.array(points).T
        columns = [trait.table[positions[trait.parameter]] for trait in self._traits]
        for (one, logs), (other, other_logs) in self._products:
            product = logs[positions[one]] + other_logs[positions[other]]
            columns.append(product[:, None] / (np.ptp(logs) + np.ptp(other_logs)))
        effects = [
            _bumps(place[:, :1]) if is_scale else place * math.sqrt(2)
            for place, is_scale in zip(columns, self._is_scale, strict=True)
        ]
        return np.concatenate([*columns, *effects], axis=1, dtype=np.float32)


def number(value: object) -> float | None:
    """`value` if it is a size that can be ordered, else None."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) < 1e300 else None


def _parts(values: Sequence[Any]) -> list[list[float | None]]:
    """The values as one list of numbers, or as one for each side if they are shapes like (64, 32)."""
    lengths = {len(value) if isinstance(value, tuple | list) else 0 for value in values}
    if len(lengths) == 1 and 0 < min(lengths) <= _LONGEST_SHAPE:
        return [list(map(number, side)) for side in zip(*values, strict=True)]
    return [list(map(number, values))]


def _size_traits(at: int, values: list[float | None]) -> list[_Trait]:
    known = np.array([value is not None for value in [*values, None]])
    sizes = [value for value in values if value is not None]
    rank = np.unique(np.array(sizes, float), return_inverse=True)[1]
    place = np.full(len(known), 0.5)
    place[known] = rank / max(rank.max(), 1)
    if (logs := _logs(values)) is not None:
        place += _LOG_SHARE * (logs / np.ptp(logs) - place)
    weight = _SIZE if rank.max() > 1 else _CATEGORY
    traits = [_Trait(at, np.column_stack([place, 0.5 * ~known]), weight, is_scale=True)]
    if rank.max() > 1 and all(size >= 0 and size == int(size) for size in sizes):
        whole = [int(value or 1) for value in [*values, None]]
        is_power = np.array([size & (size - 1) == 0 for size in whole], float)
        twos = np.array([(size & -size).bit_length() for size in whole], float)
        if not is_power.all():
            traits.append(_Trait(at, is_power[:, None], _POWER_OF_TWO, marks_power_of_two=True))
            if len(sizes) > 4 and (span := np.ptp(twos[known])):
                traits.append(_Trait(at, twos[:, None] / span, _ALIGNMENT, is_scale=True))
    return traits


def _logs(values: list[float | None]) -> Floats | None:
    """Logarithms from 0 up, with the middle for what is no number. None unless the sizes are positive."""
    if any(value is not None and value <= 0 for value in values):
        return None
    known = np.array([value is not None for value in [*values, None]])
    distinct, rank = np.unique(
        [math.log(value) for value in values if value is not None], return_inverse=True
    )
    if not len(gaps := np.diff(distinct)):
        return None
    # In a long even range, 1 and 2 would otherwise lie as far apart as 50 and 100.
    steps = np.cumsum([0, *np.minimum(gaps, _WIDEST_GAP * np.median(gaps))])
    logs = np.full(len(known), steps[-1] / 2)
    logs[known] = steps[rank]
    return logs


def _bumps(places: Floats) -> Floats:
    """Rows of length 1, which are the more alike the closer their places are."""
    heights = np.exp(-_BUMP_SHARPNESS * (places.astype(np.float32) - _BUMPS) ** 2)
    rows: Floats = heights / np.sqrt(np.einsum("ij,ij->i", heights, heights))[:, None]
    return rows


def _codes(count: int) -> Floats:
    """Rows that are all about 1 apart: exactly so for a few values, and nearly for many."""
    if count <= _MOST_CODES:
        return np.eye(count + 1, count, dtype=np.float32) * np.float32(math.sqrt(0.5))
    bits = np.random.default_rng(0).integers(2, size=(count + 1, _MOST_CODES), dtype=np.int8)
    return bits * np.float32(math.sqrt(2 / _MOST_CODES))
