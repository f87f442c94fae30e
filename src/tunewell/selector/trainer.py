"""From examples to a model file, with an honest score for it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tunewell.core.errors import MissingExtra
from tunewell.selector import model_file, scorecard
from tunewell.selector.contents import DEVICE_FIELD, Description, DeviceRecord, Side, Weights
from tunewell.selector.examples import FEWEST_PROBLEMS, Examples, Indices
from tunewell.selector.features import Detail, Encoding, Floats, Raw, choose_features
from tunewell.selector.fields import Column, Value, columns_of
from tunewell.selector.memory import with_memory
from tunewell.selector.plan import CANDIDATE_DETAIL, Counts, plan_for, problem_detail
from tunewell.selector.towers import Towers

_MOST_HELD_OUT = 2000  # for each device
_MOST_TILING_FIELDS = 24
_MOST_TILES = 32
_MOST_LISTED_NUMBERS = 256
_ROWS_AT_ONCE = 4096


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
    text = _text(candidate) + _text(problem) * (1 + len(examples.devices))
    plan = plan_for(Counts(count, longest, len(configs), *widths, text))
    fold_of = _folds(examples, plan.folds, np.random.default_rng(seed))
    left_out = np.append(np.repeat(np.arange(plan.folds), plan.judges), [plan.folds + 1] * plan.members)
    inputs = Inputs(problem_inputs, sizes, candidate_inputs, tiles)
    sees = left_out[:, None] != fold_of
    fitted = fit(examples, inputs, plan._replace(threads=min(plan.threads, cores)), sees, seed, progress)

    def weights(first: int, members: int) -> Weights:
        towers = Towers(problem, candidate, fitted(slice(first, first + members)))
        known = np.flatnonzero(sees[first])
        return (
            with_memory(towers, examples, known, problems, configs, plan.memory)
            if plan.memory
            else towers.weights
        )

    judges = [
        _rule(Towers(problem, candidate, weights(fold * plan.judges, plan.judges)), problems, configs)
        for fold in range(plan.folds)
    ]
    devices = {
        device: _record(examples, np.flatnonzero(examples.device_of == place), columns, fold_of, judges)
        for place, device in enumerate(examples.devices)
    }
    values = {name: _numbers(column, _MOST_LISTED_NUMBERS) for name, column in parameters.items()}
    description = Description(examples.kernel, problem, candidate, values, devices)
    return Trained(model_file.to_bytes(description, weights(plan.folds * plan.judges, plan.members)), devices)


def _side(columns: Mapping[str, Column], detail: Detail, most_values: int) -> Side:
    features = choose_features(columns, detail)
    constants = {name: column.used()[0] for name, column in columns.items() if not column.varies}
    required = [feature.name for feature in features if columns[feature.name].codes.all()]
    counts = {feature.name: _count_of_sizes(columns[feature.name]) for feature in features}
    tiling = sorted((name for name in counts if 1 < counts[name] <= most_values), key=lambda n: -counts[n])
    return Side(features, constants, required, tiling[:_MOST_TILING_FIELDS])


def _text(side: Side) -> int:
    return len(json.dumps([feature.categories for feature in side.features]))


def _count_of_sizes(column: Column) -> int:
    """How many numbers it has, or 0 unless all are whole and above zero."""
    numbers = [value for value in column.used() if isinstance(value, float)]
    return len(numbers) if all(number >= 1 and number.is_integer() for number in numbers) else 0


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


def _rule(towers: Towers, problems: Raw, configs: Raw) -> scorecard.Rule:
    embedded = towers.embed(towers.candidate_rows(configs))

    def merits(contest: int, candidates: Indices) -> Floats:
        offered = embedded._replace(
            vectors=embedded.vectors[candidates], tile_of=embedded.tile_of[:, candidates]
        )
        return towers.scores(problems[contest : contest + 1], offered)

    return merits


def _record(
    examples: Examples,
    contests: Indices,
    columns: Mapping[str, Column],
    fold_of: Indices,
    judges: list[scorecard.Rule],
) -> DeviceRecord:
    problems = len(np.unique(examples.problem_of[contests]))
    regrets: dict[str, list[float]] = {"model": [], "nearest": [], "single_best": []}
    held_out: set[int] = set()
    for fold, judge in enumerate(judges if problems >= FEWEST_PROBLEMS else []):
        held, known = contests[fold_of[contests] == fold], contests[fold_of[contests] != fold]
        if len(held) and len(known):
            single_best = scorecard.single_best(examples, known)
            rules = judge, scorecard.nearest(examples, known, single_best), single_best
            for found, rule in zip(regrets.values(), rules, strict=True):
                found += scorecard.regrets_of(rule, examples, held)
            held_out.update(examples.problem_of[held].tolist())
    scores = {name: scorecard.score_of(found) for name, found in regrets.items() if found}
    here = {name: column.among(contests) for name, column in columns.items()}
    seen: dict[str, list[Value]] = {
        name: [*_numbers(each, 2), *each.categories()] for name, each in here.items()
    }
    noise = scorecard.noise_between(regrets["model"], regrets["nearest"])
    return DeviceRecord(problems, len(held_out), scores, noise, seen)


def _numbers(column: Column, most: int) -> list[float]:
    """Its numbers, or their least and greatest if they are too many."""
    numbers = sorted(value for value in column.used() if isinstance(value, float))
    return numbers if len(numbers) <= most else [numbers[0], numbers[-1]]
