"""From examples to a model file, with an honest score for it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tunewell.core.errors import MissingExtra
from tunewell.selector import model_file, scorecard
from tunewell.selector.examples import CLOSE, REGRET_OF_FAILURE, Examples, Indices
from tunewell.selector.features import Detail, Encoding, Floats, Raw, feature_of
from tunewell.selector.fields import Column, Value, columns_of
from tunewell.selector.model_file import DEVICE_FIELD, Description, DeviceRecord, Layer, Memory, Side, Weights
from tunewell.selector.plan import CANDIDATE_DETAIL, Counts, plan_for, problem_detail
from tunewell.selector.towers import Towers, fingerprints, forward, likeness

_MOST_HELD_OUT = 2000  # for each device
_MOST_TILING_FIELDS = 24
_MOST_TILES = 32
_MOST_LISTED_NUMBERS = 256
_ROWS_AT_ONCE = 4096
_NOISE = 0.01
_MOST_QUIRKS = 64
_MOST_CONFIGS = 30_000


class Trained(NamedTuple):
    data: bytes  # the model file
    devices: dict[str, DeviceRecord]


def require_torch() -> None:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise MissingExtra("Training", f"PyTorch ({error})", "train") from None


def train(
    examples: Examples, seed: int = 0, progress: Callable[[int, int], None] = lambda *_: None, cores: int = 1
) -> Trained:
    """A model of all the examples. Its scores are those of smaller twins that never saw the problems scored.

    `progress` is told the steps done and the steps in all.
    """
    require_torch()
    from tunewell.selector.network import Inputs, fit

    count = len(examples.device_of)
    columns = {name: column.among(examples.problem_of) for name, column in examples.problem_columns.items()}
    with_device = {**columns, DEVICE_FIELD: Column([None, *examples.devices], examples.device_of + 1)}
    parameters = columns_of(examples.configs)
    problem = _side(with_device, problem_detail(len(examples.problems)), most_values=count)
    candidate = _side(parameters, CANDIDATE_DETAIL, _MOST_TILES)
    problems, sizes, problem_inputs = _encoded(problem, with_device, count)
    configs, tiles, candidate_inputs = _encoded(candidate, parameters, len(examples.configs))

    longest = int(np.diff(examples.starts).max())
    widths = problem_inputs.shape[1], candidate_inputs.shape[1]
    # A problem's categories are listed again for each device.
    texts = [len(json.dumps([each.categories for each in side.features])) for side in (candidate, problem)]
    text = texts[0] + texts[1] * (1 + len(examples.devices))
    plan = plan_for(Counts(count, longest, len(configs), *widths, text))
    fold_of = _folds(examples, plan.folds, np.random.default_rng(seed))
    left_out = np.append(np.repeat(np.arange(plan.folds), plan.judges), [plan.folds + 1] * plan.members)
    inputs = Inputs(problem_inputs, sizes, candidate_inputs, tiles)
    sees = left_out[:, None] != fold_of
    fitted = fit(examples, inputs, plan._replace(threads=min(plan.threads, cores)), sees, seed, progress)

    def weights(first: int, members: int) -> Weights:
        towers = Towers(problem, candidate, fitted(slice(first, first + members)))
        return _with_memory(towers, examples, np.flatnonzero(sees[first]), problems, configs, plan.memory)

    judges = [
        _rule(Towers(problem, candidate, weights(fold * plan.judges, plan.judges)), problems, configs)
        for fold in range(plan.folds)
    ]
    devices = {}
    for place, device in enumerate(examples.devices):
        contests = np.flatnonzero(examples.device_of == place)
        here = {name: column.among(contests) for name, column in columns.items()}
        seen: dict[str, list[Value]] = {
            name: [*_numbers(each, 2), *each.categories()] for name, each in here.items()
        }
        devices[device] = scorecard.record_of(examples, contests, fold_of, judges, seen)
    values = {name: _numbers(column, _MOST_LISTED_NUMBERS) for name, column in parameters.items()}
    description = Description(examples.kernel, problem, candidate, values, devices)
    return Trained(model_file.to_bytes(description, weights(plan.folds * plan.judges, plan.members)), devices)


def _side(columns: Mapping[str, Column], detail: Detail, most_values: int) -> Side:
    features = [feature_of(name, column, detail) for name, column in columns.items() if column.varies]
    constants = {name: column.used()[0] for name, column in columns.items() if not column.varies}
    required = [feature.name for feature in features if columns[feature.name].codes.all()]
    numbers = {feature.name: _numbers(columns[feature.name]) for feature in features}
    sizes = [name for name, own in numbers.items() if all(each >= 1 and each.is_integer() for each in own)]
    tiling = [name for name in sizes if 1 < len(numbers[name]) <= most_values]
    tiling.sort(key=lambda name: -len(numbers[name]))
    return Side(features, constants, required, tiling[:_MOST_TILING_FIELDS])


def _encoded(side: Side, columns: Mapping[str, Column], count: int) -> tuple[Raw, Raw, Floats]:
    """The records raw, their tiling fields, and as a tower's inputs."""
    encoding = Encoding(side.features)
    raw = encoding.raw_of_columns(columns, count)
    inputs = np.empty((count, encoding.width), np.float32)
    for first in range(0, count, _ROWS_AT_ONCE):
        inputs[first : first + _ROWS_AT_ONCE] = encoding.inputs(raw[first : first + _ROWS_AT_ONCE])
    return raw, raw[:, encoding.places(side.tiling)], inputs


def _folds(examples: Examples, folds: int, random: np.random.Generator) -> Indices:
    """Each contest's fold, or `folds` if it is never held out. A problem has one fold on all devices."""
    fold_of = np.full(len(examples.problems), -1)
    # Devices with few problems go first, so that theirs are spread evenly.
    for device in np.argsort(np.bincount(examples.device_of), kind="stable"):
        problems = np.unique(examples.problem_of[examples.device_of == device])
        fresh = random.permutation(problems[fold_of[problems] < 0])
        one_in = max(5, len(problems) // _MOST_HELD_OUT)
        fold_of[fresh] = np.minimum(np.arange(len(fresh)) % one_in, folds)
    return np.asarray(fold_of[examples.problem_of])


def _with_memory(
    towers: Towers, examples: Examples, known: Indices, problems: Raw, configs: Raw, room: int
) -> Weights:
    """The towers' weights with a memory of the `known` contests, if one fits in `room` bytes.

    With few problems, towers alone guess badly between them. So half of each score comes from the results
    of nearby problems, blended by a Gaussian process. That is still one dot product: the blend is part of
    the problem's embedding, and how a candidate differed from the towers' guess is part of the candidate's.
    """
    if not room:
        return towers.weights
    weights, inputs = towers.weights, towers.problem.inputs(problems[known])
    positions, vectors = towers.problem.positions(inputs), forward(weights.problem, inputs)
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


def _rule(towers: Towers, problems: Raw, configs: Raw) -> scorecard.Rule:
    embedded = towers.embed(towers.candidate_rows(configs))

    def merits(contest: int, candidates: Indices) -> Floats:
        offered = embedded._replace(
            vectors=embedded.vectors[candidates], tile_of=embedded.tile_of[:, candidates]
        )
        return towers.scores(problems[contest : contest + 1], offered)

    return merits


def _numbers(column: Column, most: float = math.inf) -> list[float]:
    """The column's distinct numbers in order, or only the least and greatest if there are over `most`."""
    numbers = sorted(value for value in column.used() if isinstance(value, float))
    return numbers if len(numbers) <= most else [numbers[0], numbers[-1]]
