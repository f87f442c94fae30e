"""The points among which the next trial is chosen."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from tunewell.core.domain import ABSENT, Domain, Point
from tunewell.strategy.encoder import Floats

MOST_SCORED = 16_384  # A space up to this size is scored in full for each trial.
_SAMPLED = 4096
_NEAR_VALUES = 40  # A parameter with more values is varied by steps of 1, 2, 4 and so on.
_DOUBLE_MOVES = 100


class Candidates:
    """The whole space if it is small. Otherwise a random sample, and the points near promising ones."""

    points: list[Point]
    rows: dict[Point, int]
    inputs: Floats
    _base: dict[Point, int]

    def __init__(
        self,
        domain: Domain,
        favourites: Callable[[], list[Point]],
        encode: Callable[[Sequence[Point]], Floats],
        rng: random.Random,
    ) -> None:
        self._domain, self._encode, self._rng = domain, encode, rng
        self._sizes = [len(parameter.values) for parameter in domain.parameters.values()]
        listed = domain.listing(MOST_SCORED)
        self.complete = listed is not None
        self._settle(
            [*filter(domain.allows, favourites()), *domain.sample(_SAMPLED, rng)]
            if listed is None
            else listed
        )

    def renew(self, seen: Collection[Point], centres: Sequence[Point]) -> None:
        """Hold every point of `seen`, and those around `centres` in place of the last such."""
        near: list[Point] = []
        if not self.complete:
            if all(point in seen for point in self._base):
                self._settle(self._domain.sample(_SAMPLED, self._rng))
            moves = dict.fromkeys([*centres, *(to for at in centres for to in self._moves(at))])
            near = [point for point in moves if point not in self._base and self._domain.allows(point)]
        extra = [point for point in dict.fromkeys([*seen, *near]) if point not in self._base]
        if extra or len(self.points) > len(self._base):
            self.points = [*self._base, *extra]
            self.rows = self._base | {point: row for row, point in enumerate(extra, len(self._base))}
            self.inputs = np.concatenate([self.inputs[: len(self._base)], self._encode(extra)])

    def _settle(self, points: list[Point]) -> None:
        self.points = list(dict.fromkeys(points))
        self.rows = self._base = {point: row for row, point in enumerate(self.points)}
        self.inputs = self._encode(self.points)

    def _moves(self, centre: Point) -> Iterator[Point]:
        """Each change of one parameter, and some changes of two, which a constraint may tie together."""
        changes = [(at, to) for at, position in enumerate(centre) for to in self._others(at, position)]
        for at, to in changes:
            yield (*centre[:at], to, *centre[at + 1 :])
        for _ in range(_DOUBLE_MOVES if changes else 0):
            point = list(centre)
            for at, to in self._rng.choices(changes, k=2):
                point[at] = to
            yield tuple(point)

    def _others(self, at: int, position: int) -> list[int]:
        if position == ABSENT:
            return []
        size = self._sizes[at]
        if size <= _NEAR_VALUES:
            return [other for other in range(size) if other != position]
        steps = [1 << power for power in range(size.bit_length())] + self._rng.sample(range(1, size), 4)
        return [other for step in steps for other in (position - step, position + step) if 0 <= other < size]
