"""With few problems, towers alone guess badly between them, so a small model also remembers its problems.

Half of each score then comes from the towers, and half from the results of nearby problems, blended by a
Gaussian process. That is still one dot product: the blend is part of the problem's embedding, and how a
measured candidate differs from the towers' opinion of it is part of the candidate's.
"""

from __future__ import annotations

import numpy as np

from tunewell.selector.contents import Layer, Memory, Weights
from tunewell.selector.examples import CLOSE, REGRET_OF_FAILURE, Examples, Indices
from tunewell.selector.features import Floats, Raw
from tunewell.selector.towers import Towers, fingerprints, likeness

_NOISE = 0.01
_MOST_QUIRKS = 64
_MOST_CONFIGS = 30_000


def with_memory(
    towers: Towers, examples: Examples, known: Indices, problems: Raw, configs: Raw, room: int
) -> Weights:
    """The towers' weights with a memory of the `known` contests, if one fits in `room` bytes."""
    weights, inputs = towers.weights, towers.problem.inputs(problems[known])
    positions, vectors = towers.problem.positions(inputs), towers.problem_vectors(inputs)
    room -= positions.nbytes + vectors.nbytes + 8 * len(configs)
    quirks = min(len(known), len(configs), _MOST_QUIRKS, room // (4 * len(known) + 2 * len(configs)))
    if quirks < 1 or len(configs) > _MOST_CONFIGS:
        return weights

    surprises = _surprises(towers, examples, known, problems, configs)
    patterns = np.linalg.eigh((surprises @ surprises.T).astype(np.float64))[1][:, -quirks:]
    kernel = np.array([likeness(positions, position) for position in positions]) + _NOISE * np.eye(len(known))
    blends = np.linalg.solve(kernel, np.hstack([vectors, patterns])) / 2
    prints, first = np.unique(fingerprints(configs), return_index=True)
    memory = Memory(
        positions, blends.astype(np.float32), prints, (surprises.T @ patterns)[first].astype(np.float32)
    )
    *earlier, last = weights.problem
    halved = Layer(*(part * np.float32(0.5) for part in last))
    return weights._replace(problem=[*earlier, halved], memory=memory)


def _surprises(towers: Towers, examples: Examples, known: Indices, problems: Raw, configs: Raw) -> Floats:
    """For each contest and config, what its measurement adds to the towers' score."""
    embedded = towers.embed(towers.candidate_rows(configs))
    guesses = np.array([towers.scores(problems[contest : contest + 1], embedded) for contest in known])
    merits = np.full_like(guesses, np.nan)
    for row, entries in enumerate(map(examples.entries, known)):
        measured = examples.config_of[entries]
        merits[row, measured] = -np.log1p(np.minimum(examples.regrets[entries], REGRET_OF_FAILURE) / CLOSE)
        guesses[row] -= guesses[row, measured].max()
    is_measured = ~np.isnan(merits)
    # Training makes the towers' scores more decisive than merits are.
    guessed = guesses[is_measured]
    scale = np.clip(guessed @ merits[is_measured] / (guessed @ guessed + 1e-9), 0.1, 1.0)
    # A config that was not tried is not believed to beat all that were.
    return np.asarray(np.where(is_measured, merits / scale, np.minimum(guesses, 0)) - guesses, np.float32)
