"""What a trained model is: a description in plain data, and weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunewell.selector.features import Feature, Floats
from tunewell.selector.fields import Value

# The device is one more category of the problem. No field of a real problem is spelt in capitals and `<`.
DEVICE_FIELD = "<DEVICE>"


class Side(NamedTuple):
    """The fields of problems, or of candidates."""

    features: list[Feature]  # in the order of the tower's inputs
    constants: dict[str, Value]  # dropped, since every record had this value
    required: list[str]  # the features that no record lacked
    tiling: list[str]  # the fields that may be sizes, or the tiles that cover them


class Score(NamedTuple):
    """Best time / picked time over held-out problems."""

    mean: float  # geometric
    fifth_percentile: float


class DeviceRecord(NamedTuple):
    """What the model saw of one device, and how it did there. It has no scores if too little was seen."""

    problems: int
    held_out: int
    scores: dict[str, Score]  # of "model", "nearest" and "single_best"
    noise: float  # a model that trails `nearest` by no more than this is level with it
    seen: dict[str, list[Value]]  # each problem field's categories, and its least and greatest number

    @property
    def beats_nearest(self) -> bool:
        return bool(self.scores) and self.scores["model"].mean >= self.scores["nearest"].mean - self.noise


class Description(NamedTuple):
    kernel: str  # "" if the data named none
    problem: Side
    candidate: Side
    parameters: dict[str, list[float]]  # the numbers seen for each field of the candidates
    devices: dict[str, DeviceRecord]


class Layer(NamedTuple):
    """A model is the mean of a few members, which are stacked along the first axis."""

    weight: Floats  # members, inputs, outputs
    bias: Floats  # members, 1, outputs


class Memory(NamedTuple):
    """The problems and configs of a small model's training; see `memory.py`."""

    positions: Floats  # a row for each problem
    blends: Floats  # what each adds to the embedding of a problem that is like it, and then to its quirks
    fingerprints: NDArray[np.int64]  # of the configs, in order
    quirks: Floats  # a row for each config


class Weights(NamedTuple):
    """A tower's first layer is SiLU, its last is linear, and those between are residual SiLU."""

    problem: list[Layer]
    candidate: list[Layer]
    padding: Floats  # what the padding of each size by each tile adds to a score
    memory: Memory | None
