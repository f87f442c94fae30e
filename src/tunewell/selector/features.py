"""Flat fields as the inputs of a tower.

A number goes in as its logarithm, so one layer can form any product or ratio of sizes. Where the data
can pay for them it also gets ramps between knots, flags for common values, and how it fits tiles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.selector.fields import Column, Fields, Value, log_scale

Floats = NDArray[np.float32]
Raw = NDArray[np.float64]

_TILES = (2, 4, 8, 16, 32, 64, 128, 256)
# A field that is nearly always one value must not shout when it is not.
_WIDEST_RANGE = 6.0
_CATEGORY_STEP = 2.0


class Feature(NamedTuple):
    """How one field goes in. It is plain data, and is stored in the model's metadata."""

    name: str
    categories: list[str]  # a category's code is its place here
    optional: bool  # whether it is a number in some records only
    low: float  # on the log scale; a number outside `low` to `high` reads as the nearer one
    high: float
    spread: float  # 0 if it has under two numbers
    knots: list[float]
    common: list[float]
    tiles: list[int]


class Detail(NamedTuple):
    """How finely to describe each number."""

    knots: int
    common: int  # the most values that get a flag of their own
    support: int  # the fewest records that a flag must be set in, and clear in


class Encoding:
    """Turns records into rows of inputs, with a fixed handful of array operations."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = list(features)
        count = len(features)
        self._names = [feature.name for feature in features]
        self._codes: list[dict[Value | None, int]] = [
            {text: code for code, text in enumerate(feature.categories)} for feature in features
        ]
        ramps, equals, tiles = [], [], []
        for place, feature in enumerate(features):
            if feature.spread:
                half = (feature.high - feature.low) / 2
                ramps.append(
                    (place, feature.low + half, 1 / feature.spread, half / feature.spread, feature.spread)
                )
            for low, high in itertools.pairwise(feature.knots):
                ramps.append((place, (low + high) / 2, 1 / (high - low), 0.5, 0.0))
            equals += [(place, value, 0.0) for value in feature.common]
            equals += [
                (count + place, float(code), _CATEGORY_STEP) for code in range(len(feature.categories))
            ]
            tiles += [(place, tile) for tile in feature.tiles]
        self._ramp_of, self._middles, self._slopes, self._limits, ramp_steps = _by_column(ramps, 5)
        self._equal_of, self._values, equal_steps = _by_column(equals, 3)
        self._tile_of, self._tiles = _by_column(tiles, 2)
        self._optional = np.flatnonzero([feature.optional for feature in features])
        # For each input, the doublings of distance between problems that a difference of one in it makes.
        steps = np.concatenate(
            [ramp_steps, equal_steps, [0] * 2 * len(tiles), [_CATEGORY_STEP] * len(self._optional)]
        )
        self._axes, self._steps = np.flatnonzero(steps), steps[steps != 0].astype(np.float32)
        self.width, self.dimensions = len(steps), len(self._axes)

    def raw(self, records: Sequence[Fields]) -> Raw:
        """A row for each record: its numbers, then its category codes, with NaN for what it lacks."""
        rows = []
        for record in records:
            values = list(map(record.get, self._names))
            numbers = [value if type(value) is float else math.nan for value in values]
            codes = [known.get(value, math.nan) for known, value in zip(self._codes, values, strict=True)]
            rows.append(numbers + codes)
        return np.array(rows, np.float64).reshape(len(records), 2 * len(self.features))

    def raw_of_columns(self, columns: Mapping[str, Column], count: int) -> Raw:
        """The same as `raw`, for many records."""
        raw = np.empty((count, 2, len(self.features)))
        for place, (feature, known) in enumerate(zip(self.features, self._codes, strict=True)):
            column = columns[feature.name]
            codes = np.array([known.get(value, math.nan) for value in column.values])
            raw[:, 0, place], raw[:, 1, place] = column.numbers()[column.codes], codes[column.codes]
        return raw.reshape(count, 2 * len(self.features))

    def places(self, names: Sequence[str]) -> NDArray[np.intp]:
        """Where the numbers of these fields are in a raw row."""
        return np.array([self._names.index(name) for name in names], np.intp)

    def inputs(self, raw: Raw) -> Floats:
        """A tower's inputs. Whatever a record lacks is zero."""
        ramps = (log_scale(raw).take(self._ramp_of, 1) - self._middles) * self._slopes
        parts = [np.minimum(np.maximum(ramps, -self._limits), self._limits)]
        if len(self._values):
            parts.append(raw.take(self._equal_of, 1) == self._values)
        if len(self._tiles):
            wasted = waste(raw.take(self._tile_of, 1), self._tiles)
            parts += [wasted, wasted == 0]
        if len(self._optional):
            parts.append(np.isfinite(raw.take(self._optional, 1)))
        inputs = np.concatenate(parts, axis=1, dtype=np.float32)
        inputs[np.isnan(inputs)] = 0
        return inputs

    def positions(self, inputs: Floats) -> Floats:
        """Points that are as far apart as the records are unlike."""
        points: Floats = np.multiply(inputs.take(self._axes, 1), self._steps, dtype=np.float32)
        return points


def waste(sizes: Raw, tiles: Raw) -> Raw:
    """The share of the work that is padding when whole tiles cover a size. Tiles are 1 or more."""
    sizes = np.fmax(sizes, 1.0)
    return np.asarray(1 - sizes / (np.ceil(sizes / tiles) * tiles))


def feature_of(name: str, column: Column, detail: Detail) -> Feature:
    """How a field that varies is best described, given its values."""
    counts, numbers = np.bincount(column.codes, minlength=len(column.values)), column.numbers()
    categories = column.categories()
    used = np.flatnonzero(np.isfinite(numbers) & (counts > 0))
    used = used[np.argsort(numbers[used])]
    numbers, counts = numbers[used], counts[used]
    optional = bool(0 < counts.sum() < len(column.codes))
    scaled = log_scale(numbers)
    if len(numbers) < 2 or scaled[-1] - scaled[0] < 1e-9:
        return Feature(name, categories, optional, 0.0, 0.0, 0.0, [], [], [])
    mean = np.average(scaled, weights=counts)
    deviation = math.sqrt(np.average((scaled - mean) ** 2, weights=counts))
    return Feature(
        name,
        categories,
        optional,
        float(scaled[0]),
        float(scaled[-1]),
        max(deviation, float(np.ptp(scaled)) / _WIDEST_RANGE),
        _knots(scaled, counts, detail.knots),
        _common(numbers, counts, detail),
        _tiles(numbers, counts, detail),
    )


def _knots(scaled: Raw, counts: NDArray[np.intp], most: int) -> list[float]:
    if len(scaled) > most:
        # The root keeps a few very common values from taking every knot.
        shares = np.cumsum(np.sqrt(counts))
        scaled = scaled[np.searchsorted(shares, np.linspace(0, shares[-1], most))]
    knots: list[float] = np.unique(scaled.round(6)).tolist()
    return knots if len(knots) > 2 else []


def _common(numbers: Raw, counts: NDArray[np.intp], detail: Detail) -> list[float]:
    if len(numbers) <= detail.knots:  # The ramps tell them all apart.
        return []
    most = np.argsort(-counts, kind="stable")[: detail.common]
    return sorted(numbers[most[counts[most] >= detail.support]].tolist())


def _tiles(numbers: Raw, counts: NDArray[np.intp], detail: Detail) -> list[int]:
    """The tiles that divide some of the larger values and not others: powers of two alone teach nothing."""
    if len(numbers) <= detail.knots or numbers[0] < 0 or (numbers % 1).any():
        return []
    return [
        tile
        for tile in _TILES
        if min(counts[(numbers > tile) & (numbers % tile > 0)].sum(), counts[numbers % tile == 0].sum())
        >= detail.support
    ]


def _by_column(rows: Sequence[tuple[float, ...]], width: int) -> list[NDArray[Any]]:
    places, *others = np.array(rows, np.float64).reshape(len(rows), width).T.copy()
    return [places.astype(np.intp), *others]
