"""A Gaussian process over encoded points, small enough to refit during a search."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.strategy.encoder import Encoder, Floats

# Most of a kernel's speed is explained by its sizes one or two at a time, which few trials can learn.
_OWN_EFFECTS, _INTERPLAY = 0.7, 0.3
_ROUND_SLOPE = 0.3  # Powers of two fit hardware more often than their neighbours do, and add this score.
_NOISE = 0.004
_LEAST_NOISE = 1e-3  # Keeps single precision safe when two points nearly coincide.
_DOUBT = 0.8  # The standard deviation of each log hyperparameter about its belief.
_SHARED_DOUBT = 1.0  # and of a part that all the weights of one parameter share.
_WAVER = 0.4
_FIRST_STEP = 0.25

# Expected improvement of a unit normal, tabulated since NumPy has no error function.
_REACH, _TICKS = 8, 200
_GAIN = np.array(
    [
        z * math.erfc(-z / math.sqrt(2)) / 2 + math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        for z in np.linspace(-_REACH, _REACH, 2 * _REACH * _TICKS + 1).tolist()
    ],
    np.float32,
)


def scores_of(times: Floats) -> Floats:
    """Standard scores, higher for faster, from the order of the times alone. A failure's time is infinite.

    Slow configs can be a hundred times slower than fast ones, and on any scale of time they would
    drown the few percent that separate the best.
    """
    ordered = np.sort(times)
    share = (np.searchsorted(ordered, times, "left") + np.searchsorted(ordered, times, "right")) / (
        2 * len(times)
    )
    return standard((1 - share) ** 0.14 - share**0.14)  # Tukey's lambda form of the normal quantile


def standard(values: Floats) -> Floats:
    centred: Floats = (values - values.mean()) / max(float(values.std()), 1e-9)
    return centred


def telling(scores: Floats, most: int, rng: np.random.Generator) -> list[int]:
    """Which trials to learn from when there are over `most`: the best, and a sample of the rest."""
    if len(scores) <= most:
        return list(range(len(scores)))
    order = np.argsort(-scores, kind="stable")
    return [*order[: most // 2].tolist(), *rng.choice(order[most // 2 :], most // 2, replace=False).tolist()]


class Beliefs(NamedTuple):
    """What is assumed before any trial. It covers the first `len(groups)` columns of the inputs."""

    groups: NDArray[np.integer[Any]]  # for each column, which weight it takes
    weights: Floats  # for each group, how much it matters
    is_effect: NDArray[np.bool_]  # for each group, whether it adds to the score, or places a point
    sources: Floats  # for each of the first groups, the share that each parameter has in it
    slopes: Floats  # the expected effect of each column on the score
    amplitude: float  # the variance that the effects do not explain

    @classmethod
    def about(cls, encoder: Encoder) -> Beliefs:
        """Of a kernel of which nothing is known but its parameters."""
        weights = encoder.weights
        return cls(
            encoder.groups,
            np.concatenate([weights, _OWN_EFFECTS * weights / weights.sum()]),
            np.repeat([False, True], len(weights)),
            np.concatenate([encoder.sources, encoder.sources]),
            _ROUND_SLOPE * encoder.powers_of_two,
            _INTERPLAY,
        )


class Process:
    """A sum of linear effects, plus a Matérn-5/2 process over places for all that is left."""

    def __init__(self, beliefs: Beliefs) -> None:
        self._beliefs = beliefs
        self._width = len(beliefs.groups)
        is_effect = beliefs.is_effect[beliefs.groups]
        self._places, self._effects = np.flatnonzero(~is_effect), np.flatnonzero(is_effect)
        self._believed = np.log([*beliefs.weights, beliefs.amplitude, _NOISE])
        self._logs = self._believed
        # An idle parameter is idle in all of its groups, and that is learned far sooner for them together.
        shared = (
            np.pad(beliefs.sources, ((0, len(self._logs) - len(beliefs.sources)), (0, 0))) * _SHARED_DOUBT
        )
        self._firmness = np.linalg.inv(shared @ shared.T + _DOUBT**2 * np.eye(len(self._logs)))

    @property
    def noise(self) -> float:
        return math.exp(self._logs[-1]) + _LEAST_NOISE

    def trend(self, inputs: Floats) -> Floats:
        return inputs[:, : self._width] @ self._beliefs.slopes.astype(inputs.dtype)

    def scaled(self, inputs: Floats) -> Scaled:
        scales = np.exp(self._logs / 2).astype(inputs.dtype)[self._beliefs.groups]
        places, effects = inputs.take(self._places, 1), inputs.take(self._effects, 1)
        places *= scales[self._places]
        effects *= scales[self._effects]
        return Scaled(places, effects, math.exp(self._logs[-2]))

    def fit(self, inputs: Floats, scores: Floats, steps: int) -> float:
        """Move the hyperparameters towards the likeliest, and return the log evidence for the model.

        Rprop needs no line search, so a few steps from the last fit cost little and always end.
        """
        inputs = inputs.astype(np.float64)
        residuals = scores - self.trend(inputs)
        residuals -= residuals.mean()
        step = np.full(len(self._logs), _FIRST_STEP)
        evidence, slope = self._evidence(inputs, residuals)
        best = evidence, self._logs
        for _ in range(steps):
            self._logs = self._logs + np.sign(slope) * step
            last = slope
            evidence, slope = self._evidence(inputs, residuals)
            step *= np.where(slope * last > 0, 1.2, 0.5)
            if evidence > best[0]:
                best = evidence, self._logs
        evidence, self._logs = best
        return evidence

    def waver(self, rng: np.random.Generator) -> None:
        """Stray a little from the fit, which few trials leave unsure, so that its blind spots do not last."""
        self._logs = self._logs + rng.normal(0, _WAVER, len(self._logs))

    def predict(self, known: Floats, scores: Floats, inputs: Floats, noise: float = 0) -> Floats:
        """The expected score at `inputs`, given `scores` at `known`. Far from those it falls towards 0.

        `noise` is their variance beyond the process's own.
        """
        rows, noise = list(range(len(known))), self.noise + noise
        among = self.scaled(known.astype(np.float64)).covariances(rows) + noise * np.eye(len(rows))
        weights = np.linalg.solve(among, scores).astype(np.float32)
        means: Floats = (
            weights @ self.scaled(np.concatenate([known, inputs])).covariances(rows)[:, len(rows) :]
        )
        return means

    def _evidence(self, inputs: Floats, residuals: Floats) -> tuple[float, Floats]:
        """The log posterior of the hyperparameters, and its gradient."""
        scaled = self.scaled(inputs)
        places, effects = scaled.places, scaled.effects
        distances = scaled.distances(slice(None))
        decay = scaled.amplitude * np.exp(-distances)
        smooth = (1 + distances + distances**2 / 3) * decay
        covariance = smooth + effects @ effects.T + 1 + self.noise * np.eye(len(inputs))
        inverse = np.linalg.inv(covariance)
        solved = inverse @ residuals
        pull = (np.outer(solved, solved) - inverse) / 2
        by_distance = pull * (1 + distances) * decay * (-5 / 6)
        by_column = np.empty(self._width)
        by_column[self._places] = 2 * (
            by_distance.sum(1) @ places**2 - (by_distance @ places * places).sum(0)
        )
        by_column[self._effects] = (pull @ effects * effects).sum(0)
        gradient = np.concatenate(
            [
                np.bincount(self._beliefs.groups, by_column),
                [(pull * smooth).sum(), (self.noise - _LEAST_NOISE) * np.trace(pull)],
            ]
        )
        strayed = self._logs - self._believed
        restraint = self._firmness @ strayed
        half_log_determinant = np.log(np.linalg.cholesky(covariance).diagonal()).sum()
        evidence = -(residuals @ solved + strayed @ restraint) / 2 - half_log_determinant
        return float(evidence), gradient - restraint


class Scaled:
    """Some points under fixed hyperparameters."""

    def __init__(self, places: Floats, effects: Floats, amplitude: float) -> None:
        self.places, self.effects, self.amplitude = places, effects, amplitude
        self._squares = np.einsum("ij,ij->i", places, places)

    def distances(self, rows: list[int] | slice) -> Floats:
        """From each of `rows` to every point, times the root of 5 as Matérn-5/2 has it."""
        squares: Floats = (-10 * self.places[rows]) @ self.places.T
        squares += 5 * self._squares
        squares += 5 * self._squares[rows, None]
        return np.sqrt(np.abs(squares, out=squares), out=squares)

    def covariances(self, rows: list[int]) -> Floats:
        distances = self.distances(rows)
        result = distances * (self.amplitude / 3)
        result += self.amplitude
        result *= distances
        result += self.amplitude
        result *= np.exp(np.negative(distances, out=distances), out=distances)
        result += 1  # The level of the scores is unknown.
        result += self.effects[rows] @ self.effects.T
        return result


class Posterior:
    """What the process expects of every point of `inputs`, given trials at some `rows`.

    One more trial costs one pass over the points. Scores come last, since each trial changes them all.
    """

    def __init__(self, process: Process, inputs: Floats, rows: list[int]) -> None:
        self.rows = list(rows)
        self._scaled, self._noise = process.scaled(inputs), process.noise
        self._trend = process.trend(inputs)
        # Single precision is enough for every point, but not for the matrix that is factored.
        among = process.scaled(inputs[rows].astype(np.float64)).covariances(list(range(len(rows))))
        self._whitener = np.linalg.inv(np.linalg.cholesky(among + self._noise * np.eye(len(rows))))
        self._whitened = self._whitener.astype(np.float32) @ self._scaled.covariances(rows)
        effects, amplitude = self._scaled.effects, self._scaled.amplitude
        self._variances = np.einsum("ij,ij->i", effects, effects) + (amplitude + 1)
        self._variances -= np.einsum("ij,ij->j", self._whitened, self._whitened)

    def add(self, row: int) -> None:
        count = len(self.rows)
        if count == len(self._whitened):
            self._whitened = np.pad(self._whitened, ((0, 16), (0, 0)))
            self._whitener = np.pad(self._whitener, (0, 16))
        shared = self._whitened[:count, row].copy()
        own = math.sqrt(max(float(self._variances[row]), 0) + self._noise)
        self._whitened[count] = (self._scaled.covariances([row])[0] - shared @ self._whitened[:count]) / own
        self._variances -= self._whitened[count] ** 2
        self._whitener[count, :count] = -(shared @ self._whitener[:count, :count]) / own
        self._whitener[count, count] = 1 / own
        self.rows.append(row)

    def means(self, scores: Floats) -> Floats:
        """The expected score of every point, given one score for each of `rows`."""
        if not (count := len(self.rows)):
            return self._trend
        residuals = scores - self._trend[self.rows]
        level = float(residuals.mean())
        weights = (self._whitener[:count, :count] @ (residuals - level)).astype(np.float32)
        means: Floats = weights @ self._whitened[:count] + self._trend + level
        return means

    def improvements(self, means: Floats, best: float) -> Floats:
        """By how much each point is expected to beat the score `best`."""
        spreads = np.sqrt(np.maximum(self._variances, 1e-6))
        lead = means - best
        ticks = (np.clip(lead / spreads, -_REACH, _REACH) + _REACH) * _TICKS
        gains: Floats = np.maximum(spreads * _GAIN[ticks.astype(np.intp)], lead)
        return gains
