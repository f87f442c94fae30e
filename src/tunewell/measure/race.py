"""The finals: the leading candidates are timed again in turns, and the field narrows as the rounds add up.

A candidate is only ever compared with others in the same round, so a slow spell of the machine cancels out.
"""

from __future__ import annotations

import heapq
import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

_Runner = TypeVar("_Runner", bound=Hashable)

CLEAR_LOSER = 1.6  # Times the best. A noisy machine's slow spells stay under it.
_HOPELESS = 4.0
NEAR_TIE, WIDEST_TIE = 0.01, 0.03
_MOST_FINALISTS = 128
# After so many rounds: how far behind the leader a candidate may be, and how many go on.
_CUTS = {1: (0.15, 24), 3: (0.08, 12), 6: (0.03, 6), 12: (0.015, 4), 24: (0.01, 3)}
_MOST_ROUNDS = 48
# A first look is corrected where so many finalists' around it show that the machine ran at another speed.
_WITNESSES, _LEAST_DRIFT = 3, 0.1


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def spread_of(samples: Sequence[float], time: float) -> float | None:
    """The median distance of samples from their median, had that been `time`."""
    if len(samples) < 2:
        return None
    middle = median(samples)
    return time * median([abs(each / middle - 1) for each in samples])


class Race(Generic[_Runner]):
    """`first_times` are in order of preference: of candidates that tie, the earliest wins.

    One first look can be unlucky, so the best of the clear losers run too, while they add up to `spare` time.
    """

    def __init__(self, first_times: Mapping[_Runner, float], spare: float = 0.0) -> None:
        self._first = dict(first_times)
        self.samples: dict[_Runner, list[float]] = {}
        self._rounds: list[dict[_Runner, float]] = []
        best, reach = min(self._first.values()), CLEAR_LOSER
        for time in sorted(time for time in self._first.values() if CLEAR_LOSER < time / best <= _HOPELESS):
            if (spare := spare - time) >= 0:
                reach = time / best * 1.0001
        self.field = self._cut(self._first, reach - 1, _MOST_FINALISTS)

    def run(
        self, time_round: Callable[[list[_Runner]], Mapping[_Runner, float]], go_on: Callable[[int], bool]
    ) -> None:
        """`time_round` leaves out a candidate that failed. `go_on` is told how many rounds are done."""
        shuffler = random.Random(0)
        while len(self.field) > 1 and len(self._rounds) < _MOST_ROUNDS and go_on(len(self._rounds)):
            times = dict(time_round(shuffler.sample(self.field, len(self.field))))
            self.add_round(times)
            self.field = [runner for runner in self.field if runner in times]
            if self.field and (cut := _CUTS.get(len(self._rounds))):
                self.field = self._cut(self._scores(), cut[0] + self._doubt(), cut[1])
                if len(self._rounds) >= 6 and self._doubt() < NEAR_TIE / 2:
                    return

    def add_round(self, times: Mapping[_Runner, float]) -> None:
        self._rounds.append(dict(times))
        for runner, time in times.items():
            self.samples.setdefault(runner, []).append(time)

    def comparable_times(self, winner: _Runner, first_times: Mapping[_Runner, float]) -> dict[_Runner, float]:
        """What should stand in place of some `first_times`, which are in the order in which they were taken.

        The finals give ratios to the winner, within rounds, and one that tied with it gets its time. The
        first looks give the scale, so that a candidate which was not in the finals can be compared too.
        """
        relative = {winner: 1.0}
        for runner, first in first_times.items():
            ratios = [each[runner] / each[winner] for each in self._rounds if {runner, winner} <= each.keys()]
            if ratios or (runner in self.field and first < first_times[winner]):
                relative[runner] = max(median(ratios or [1.0]), 1.0)
        # Each finalist's first look shows what the winner would have taken at that moment.
        paces = {
            at: first_times[each] / relative[each] for at, each in enumerate(first_times) if each in relative
        }
        scale = median(list(paces.values()))
        if any(time < scale for runner, time in first_times.items() if runner not in relative):
            scale = min(self._first.values())
        times = {runner: scale * ratio for runner, ratio in relative.items()}
        for at, (runner, first) in enumerate(first_times.items() if len(paces) >= _WITNESSES else ()):
            if runner not in relative:
                closest = heapq.nsmallest(_WITNESSES, paces, key=lambda other, at=at: abs(other - at))  # type: ignore[misc]
                if abs(math.log(drift := median([paces[each] for each in closest]) / scale)) > _LEAST_DRIFT:
                    times[runner] = max(first / drift, scale * (1 + WIDEST_TIE))
        return times

    def winner(self) -> _Runner | None:
        if not self.field:
            return None
        scores = self._scores()
        limit = min(scores.values()) * (1 + min(max(NEAR_TIE, self._doubt()), WIDEST_TIE))
        return next(runner for runner in self.field if scores[runner] <= limit)

    def _relative(self) -> dict[_Runner, list[float]]:
        """Each time over the middle one of its round."""
        middles = [median([times[runner] for runner in self.field]) for times in self._rounds]
        rounds = list(zip(self._rounds, middles, strict=True))
        return {runner: [times[runner] / middle for times, middle in rounds] for runner in self.field}

    def _scores(self) -> dict[_Runner, float]:
        if len(self._rounds) >= 3:
            return {runner: median(times) for runner, times in self._relative().items()}
        # So early, one bad moment must not decide: each is judged by the round that it did best in.
        rounds = [
            (times, min(times[runner] for runner in self.field)) for times in (self._first, *self._rounds)
        ]
        return {runner: min(times[runner] / best for times, best in rounds) for runner in self.field}

    def _doubt(self) -> float:
        """How far apart two equal candidates' scores could be through noise alone."""
        if len(self._rounds) < 3 or len(self.field) < 2:
            return 0.0
        ratios = [
            [math.log(times[one] / times[other]) for times in self._rounds]
            for one, other in zip(self.field, self.field[1:], strict=False)
        ]
        noise = 1.48 * median([abs(ratio - median(each)) for each in ratios for ratio in each])
        return 2.5 * 1.25 * noise / math.sqrt(len(self._rounds))

    @staticmethod
    def _cut(scores: Mapping[_Runner, float], margin: float, most: int) -> list[_Runner]:
        limit = min(scores.values()) * (1 + margin)
        close = [runner for runner, score in scores.items() if score <= limit]
        # The earliest stays whatever its rank, since it would win a tie.
        kept = {close[0], *sorted(close, key=scores.__getitem__)[: most - 1]}
        return [runner for runner in close if runner in kept]
