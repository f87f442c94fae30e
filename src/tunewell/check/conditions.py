"""What a pass may rest on where an array could not be varied. One is written as `lengths is zeros`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tunewell.check.seeding import is_poor
from tunewell.check.values import is_constant, sample_of, values_of
from tunewell.core.arrays import is_tensor

ZEROS, _ONES, _CONSTANT, _POOR = "zeros", "ones", "constant", "poor"
_MOST_COMPARED = 1 << 20  # A warm call may ask, so a larger array is only sampled.


def condition(name: str, state: str) -> str:
    return f"{name} is {state}"


def state_of(array: Any) -> str:
    """Of an array that is constant or poor. Zeros and ones each hide more than another constant does."""
    if not is_constant(array):
        return _POOR
    first = sample_of(array, 1)[0]
    return ZEROS if first == 0 else _ONES if first == 1 else _CONSTANT


def holds(condition: str, array: Any) -> bool:
    state = condition.rpartition(" ")[2]
    if not isinstance(array, np.ndarray) and not is_tensor(array):
        array = values_of(array)
    if array is None or not (size := math.prod(array.shape)):
        return True
    if state == _POOR:
        return is_poor(array)
    sample = sample_of(array, size if size <= _MOST_COMPARED else _MOST_COMPARED >> 8)
    first = sample[:1].tobytes()
    is_expected = state == _CONSTANT or sample[0] == {ZEROS: 0, _ONES: 1}.get(state)
    return bool(is_expected) and sample.tobytes() == first * len(sample)
