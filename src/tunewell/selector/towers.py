"""Scoring with NumPy: a candidate's score is its embedding times the problem's. Higher is faster."""

from __future__ import annotations

import hashlib
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.selector.features import Encoding, Floats, Raw, waste
from tunewell.selector.model_file import Layer, Memory, Side, Weights

# In doublings. Along one size, this gives nearly a straight line between remembered problems.
_REACH = 8.0
_LARGEST_TILE = 2.0**60


class Embedded(NamedTuple):
    """Candidates, with all the work done that does not depend on the problem."""

    vectors: Floats  # a row for each candidate
    tiles: Raw  # the distinct values of each field that may be a tile, end to end
    padding: Floats  # for each size, the weight of its padding by each of `tiles`
    tile_of: NDArray[np.intp]  # for each such field and each candidate, a place in `tiles`


class Towers:
    def __init__(self, problem: Side, candidate: Side, weights: Weights) -> None:
        """Raises ValueError if the weights do not fit the features."""
        self.problem, self.candidate = Encoding(problem.features), Encoding(candidate.features)
        self._sizes = self.problem.places(problem.tiling)
        self._tiles = self.candidate.places(candidate.tiling)
        self.weights = weights
        shape = _shape(weights.problem, self.problem.width)
        are_alike = shape == _shape(weights.candidate, self.candidate.width)
        if not are_alike or weights.padding.shape != (len(self._sizes), len(self._tiles)):
            raise ValueError("the two towers do not fit each other")
        if weights.memory and not _fits(weights.memory, self.problem.dimensions, math.prod(shape)):
            raise ValueError("its memory does not fit the towers")

    def candidate_rows(self, candidates: Raw) -> Floats:
        """For each candidate, the fields that may be tiles and then its embedding."""
        members = len(self.weights.candidate[0].bias)
        vectors = forward(self.weights.candidate, self.candidate.inputs(candidates)) / np.float32(members)
        if memory := self.weights.memory:
            wanted = fingerprints(candidates)
            places = np.searchsorted(memory.fingerprints[:-1], wanted)
            vectors = np.hstack(
                [vectors, memory.quirks[places] * (memory.fingerprints[places] == wanted)[:, None]]
            )
        return np.hstack(
            [np.fmin(np.fmax(candidates[:, self._tiles], 1.0), _LARGEST_TILE), vectors], dtype=np.float32
        )

    def embed(self, rows: Floats) -> Embedded:
        """Lays out rows from `candidate_rows` so that `scores` can score them all in one batch."""
        values, vectors = np.hsplit(rows, [len(self._tiles)])
        tiles, fields, tile_of = distinct_tiles(values.astype(np.float64))
        return Embedded(np.ascontiguousarray(vectors), tiles, self.weights.padding[:, fields], tile_of)

    def scores(self, problem: Raw, candidates: Embedded) -> Floats:
        """Each candidate's score for one problem, which is a raw array of one row."""
        inputs = self.problem.inputs(problem)
        vector = forward(self.weights.problem, inputs)[0]
        if memory := self.weights.memory:
            own, vector = vector, likeness(memory.positions, self.problem.positions(inputs)) @ memory.blends
            vector[: len(own)] += own
        scores: Floats = candidates.vectors @ vector
        if candidates.padding.size:
            wasted = waste(problem.take(self._sizes)[:, None], candidates.tiles)
            scores += (wasted * candidates.padding).sum(0).take(candidates.tile_of).sum(0)
        return scores


def likeness(positions: Floats, position: Floats) -> Floats:
    gaps = positions - position
    alike: Floats = np.exp(np.sqrt((gaps * gaps).sum(1)) / -_REACH) + 1
    return alike


def fingerprints(candidates: Raw) -> NDArray[np.int64]:
    rows = (np.where(np.isnan(candidates), np.inf, candidates) + 0.0).astype("<f8")
    return np.frombuffer(b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in rows), "<i8")


def distinct_tiles(values: Raw) -> tuple[Raw, NDArray[np.intp], NDArray[np.intp]]:
    """The distinct values of each column, the column of each, and each cell's place among them."""
    tiles: list[float] = []
    fields: list[int] = []
    places = np.empty(values.shape[::-1], np.intp)
    for field, column in enumerate(np.fmax(values, 1.0).T):
        distinct, which = np.unique(column, return_inverse=True)
        places[field] = which + len(tiles)
        tiles += distinct.tolist()
        fields += [field] * len(distinct)
    return np.array(tiles), np.array(fields, np.intp), places


def forward(layers: list[Layer], inputs: Floats) -> Floats:
    """A row for each row of `inputs`, with the members' embeddings side by side."""
    hidden = _silu(inputs @ layers[0].weight + layers[0].bias)
    for weight, bias in layers[1:-1]:
        hidden += _silu(hidden @ weight + bias)
    outputs = hidden @ layers[-1].weight + layers[-1].bias
    members, count, width = outputs.shape
    return outputs.swapaxes(0, 1).reshape(count, members * width)


def _silu(values: Floats) -> Floats:
    values *= np.float32(0.5)  # This form cannot overflow.
    values += values * np.tanh(values)
    return values


def _fits(memory: Memory, dimensions: int, width: int) -> bool:
    (problems, _), (configs, quirks) = memory.positions.shape, memory.quirks.shape
    shapes = (problems, dimensions), (problems, width + quirks), (configs,), (configs, quirks)
    return configs > 0 and shapes == tuple(part.shape for part in memory)


def _shape(layers: list[Layer], width: int) -> tuple[int, int]:
    """A tower's members, and the width of their embeddings."""
    members = layers[0].weight.shape[:1]
    for depth, (weight, bias) in enumerate(layers):
        outputs = (width,) if 0 < depth < len(layers) - 1 else weight.shape[-1:]
        if (weight.shape, bias.shape) != ((*members, width, *outputs), (*members, 1, *outputs)):
            raise ValueError(f"layer {depth} of a tower does not fit its inputs")
        (width,) = outputs
    return members[0], width
