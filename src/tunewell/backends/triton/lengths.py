"""Guesses the integers of a kernel's later launches, the likeliest first.

Triton compiles apart for an integer that is 1, a multiple of 16, or neither. A kernel with a dozen integers
has far too many such cases to ship, but few are ever met: a length changes, and some strides with it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping

Integers = Mapping[str, int]


def other_lengths(integers: Integers, key: Collection[str]) -> Iterator[Integers]:
    """Each holds only the arguments that change. An argument with `stride` in its name follows a length."""
    lengths = [name for name in integers if "stride" not in name.lower() or name in key]
    lengths.sort(key=lambda name: (name not in key, integers[name] == 1))
    strides = {name: value for name, value in integers.items() if name not in lengths}
    for name in lengths:
        old = integers[name]
        equals = [each for each in lengths if integers[each] == old]
        for new in _one_of_each_kind(old):
            for changed in {name: new}, dict.fromkeys(equals, new):
                yield changed
                yield changed | _following(strides, integers, changed)
    for count in range(2, len(lengths) + 1):
        for names in itertools.combinations(lengths, count):
            choices = (_one_of_another_kind(integers[name]) for name in names)
            for values in itertools.product(*choices):
                changed = dict(zip(names, values, strict=True))
                yield changed | _following(strides, integers, changed)


def relations(integers: Integers) -> list[list[bool]]:
    """Which integers divide which. Launches that agree on this, and on their binary, get the same guesses."""
    return [[one > 1 and other % one == 0 for other in integers.values()] for one in integers.values()]


def _one_of_each_kind(length: int) -> list[int]:
    """They are near it, and one is a power of two, since heuristics often ask whether a tile divides it."""
    power = max(16, 1 << (abs(length) - 1).bit_length())
    return [power - 1, power, 1, max(16, power - 16)]


def _one_of_another_kind(length: int) -> list[int]:
    odd, multiple, one, _ = _one_of_each_kind(length)
    return [odd, multiple] if length == 1 else [multiple, one] if length % 16 else [odd, one]


def _following(strides: Integers, old: Integers, changed: Integers) -> dict[str, int]:
    """A stride that is a multiple of a length is taken to be made from it."""
    scaled = {}
    for stride, value in strides.items():
        rest, factor = value, 1
        for name in sorted(changed, key=lambda name: old[name] != value):
            if old[name] > 1 and rest % old[name] == 0:
                rest, factor = rest // old[name], factor * changed[name]
        scaled[stride] = rest * factor
    return scaled
