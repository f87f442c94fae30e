"""The shapes of one convolution, checked. The three directions, on every device, share it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import tunewell as tw

Shape = tuple[int, ...]
Steps = int | Sequence[int]

_AXES = ("depth", "height", "width")


class Geometry(NamedTuple):
    """PyTorch's logical shapes. `stride`, `padding` and `dilation` are for depth, height and width."""

    input_shape: Shape  # batch, channels, depth, height, width
    weight_shape: Shape  # output channels, input channels of a group, depth, height, width
    output_shape: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output_shape) * math.prod(self.weight_shape[1:])


def geometry_of(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: Steps = 1,
    padding: Steps | str = 0,
    dilation: Steps = 1,
    groups: int = 1,
    grad_shape: Sequence[int] | None = None,
) -> Geometry:
    """Raises `tw.ArgumentError` unless these make a convolution, whose output is shaped like `grad_shape`."""
    given: tuple[Any, ...] = input_shape, weight_shape, stride, padding, dilation, groups, grad_shape
    try:
        return _remembered(*given)
    except TypeError:  # A list cannot be looked up. A mistake is found again below.
        pass
    return _checked(*given)


def _checked(
    input_shape: Any,
    weight_shape: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    grad_shape: Any,
) -> Geometry:
    x = _shape("input", input_shape, "batch, channels")
    w = _shape("weight", weight_shape, "output channels, input channels of a group")
    if 0 in x[1:] or 0 in w:
        raise tw.ArgumentError(f"The input is {x} and the weight is {w}, but only the batch may be empty.")
    groups = _groups(groups, x, w)
    stride, padding, dilation = window_of(w, stride, padding, dilation)
    reaches = _reaches(w, dilation)
    y = [x[0], w[0]]
    for axis, size, reach, step, pad in zip(_AXES, x[2:], reaches, stride, padding, strict=True):
        if reach > size + 2 * pad:
            raise tw.ArgumentError(
                f"The filter spans {reach} in {axis}, but the padded input has only {size + 2 * pad}. "
                "Use more padding, or a smaller filter or dilation."
            )
        y.append((size + 2 * pad - reach) // step + 1)
    if grad_shape is not None and tuple(grad_shape) != tuple(y):
        raise tw.ArgumentError(
            f"grad is {tuple(grad_shape)}, but this convolution of {x} with {w} gives {tuple(y)}. "
            "Pass the stride, padding, dilation and groups of the forward call."
        )
    return Geometry(x, w, tuple(y), stride, padding, dilation, groups)


_remembered = functools.lru_cache(4096, typed=True)(_checked)


def window_of(
    weight_shape: Sequence[int], stride: Steps, padding: Steps | str, dilation: Steps
) -> tuple[Shape, Shape, Shape]:
    """The stride, padding and dilation, each as three integers."""
    stride, dilation = _triple("stride", stride, 1), _triple("dilation", dilation, 1)
    if isinstance(padding, str):
        return stride, _named(padding, _reaches(weight_shape, dilation), stride), dilation
    return stride, _triple("padding", padding, 0), dilation


def _reaches(weight_shape: Sequence[int], dilation: Shape) -> list[int]:
    return [(taps - 1) * step + 1 for taps, step in zip(weight_shape[2:], dilation, strict=True)]


def _integers(values: Any) -> Shape | None:
    try:
        return None if any(type(each) is bool for each in values) else tuple(map(operator.index, values))
    except TypeError:
        return None


def _shape(name: str, given: Any, leading: str) -> Shape:
    shape = _integers(given)
    if shape is None or len(shape) != 5 or min(shape) < 0:
        shown = f"a {type(given).__name__}" if hasattr(given, "shape") else repr(shape or given)
        raise tw.ArgumentError(
            f"The {name}'s shape must be five sizes ({leading}, depth, height, width), not {shown}."
        )
    return shape


def _triple(name: str, given: Any, least: int) -> Shape:
    values = _integers(given) if isinstance(given, tuple | list) else _integers([given]) or _integers(given)
    if values is None or len(values) not in (1, 3) or min(values) < least:
        raise tw.ArgumentError(
            f"{name} must be an integer of {least} or more, or three of them (depth, height, width), "
            f"not {given!r}."
        )
    return values * (3 // len(values))


def _named(padding: str, reaches: list[int], stride: Shape) -> Shape:
    if padding == "valid":
        return 0, 0, 0
    if padding != "same":
        raise tw.ArgumentError(f"padding must be integers, 'valid' or 'same', not {padding!r}.")
    if stride != (1, 1, 1):
        raise tw.ArgumentError(f"padding='same' needs a stride of 1, not {stride}. Give it as integers.")
    if not all(reach % 2 for reach in reaches):
        raise tw.ArgumentError(
            f"padding='same' would be uneven, since the filter spans {tuple(reaches)}. Pad the input first."
        )
    return tuple(reach // 2 for reach in reaches)


def _groups(given: Any, x: Shape, w: Shape) -> int:
    (groups,) = _integers([given]) or (0,)
    if groups < 1:
        raise tw.ArgumentError(f"groups must be an integer of 1 or more, not {given!r}.")
    for channels, side in ((x[1], "input"), (w[0], "output")):
        if channels % groups:
            raise tw.ArgumentError(f"groups={groups} must divide the {channels} {side} channels.")
    if w[1] * groups != x[1]:
        raise tw.ArgumentError(
            f"The weight {w} with groups={groups} takes {w[1] * groups} channels, but the input {x} has "
            f"{x[1]}. The weight's second size must be channels / groups, here {x[1] // groups}."
        )
    return groups
