"""A convolution as the CPU's solvers see it: plain numbers, which are their key and their first arguments."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tunewell as tw
from tunewell.ops.conv.geometry import Geometry, Shape

# Within these, what the C code holds in an `int` fits one.
_MOST_STEP, _MOST_CHANNELS, _MOST_VOLUME = 2**14, 2**24, 2**30


class Axis(NamedTuple):
    size: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def outputs(self) -> int:
        return (self.size + 2 * self.padding - (self.taps - 1) * self.dilation - 1) // self.stride + 1

    @property
    def is_pointwise(self) -> bool:
        return self == Axis(self.size)

    def meetings(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that meets more than padding, with the inputs and the outputs that it joins."""
        for tap in range(self.taps):
            shift = tap * self.dilation - self.padding
            first = max(0, -(shift // self.stride))
            end = min(self.outputs, (self.size - 1 - shift) // self.stride + 1)
            if first < end:
                yield (
                    tap,
                    slice(first * self.stride + shift, (end - 1) * self.stride + shift + 1, self.stride),
                    slice(first, end),
                )


class Problem(NamedTuple):
    """x is the input and y the output, or their gradients. d, h and w are depth, height and width."""

    n: int
    groups: int
    x_c: int  # channels of a group
    y_c: int
    x_d: int
    x_h: int
    x_w: int
    k_d: int  # the filter
    k_h: int
    k_w: int
    s_d: int  # stride
    s_h: int
    s_w: int
    p_d: int  # padding
    p_h: int
    p_w: int
    l_d: int  # dilation
    l_h: int
    l_w: int
    x_last: int  # 1 for channels-last
    y_last: int
    weights_last: int
    threads: int

    @classmethod
    def named(cls, fields: Mapping[str, Any]) -> Problem:
        return cls(*map(fields.__getitem__, cls._fields))

    @property
    def axes(self) -> list[Axis]:
        return [Axis(*self[first:19:3]) for first in (4, 5, 6)]

    @property
    def x_shape(self) -> Shape:
        return self.n, self.groups * self.x_c, self.x_d, self.x_h, self.x_w

    @property
    def y_shape(self) -> Shape:
        return self.n, self.groups * self.y_c, *(axis.outputs for axis in self.axes)

    @property
    def weight_shape(self) -> Shape:
        return self.groups * self.y_c, self.x_c, self.k_d, self.k_h, self.k_w

    def merged(self) -> Problem:
        """Axes along which nothing is mixed become one, whose long rows fill the tiles."""
        depth, height, width = self.axes
        if height.is_pointwise and width.is_pointwise:
            height, width = Axis(1), Axis(height.size * width.size)
            if depth.is_pointwise:
                depth, width = Axis(1), Axis(depth.size * width.size)
        along = itertools.chain.from_iterable(zip(depth, height, width, strict=True))
        return Problem._make([*self[:4], *along, *self[19:]])


@functools.lru_cache(4096)
def problem_of(geometry: Geometry, x_last: bool, y_last: bool, weights_last: bool, threads: int) -> Problem:
    _require_limits(geometry)
    x, w, _, stride, padding, dilation, groups = geometry
    # A filter of one tap has no dilation.
    dilation = tuple(step if taps > 1 else 1 for taps, step in zip(w[2:], dilation, strict=True))
    along = *x[2:], *w[2:], *stride, *padding, *dilation
    formats = map(int, (x_last, y_last, weights_last))
    return Problem._make([x[0], groups, w[1], w[0] // groups, *along, *formats, threads])


def _require_limits(geometry: Geometry) -> None:
    x, w, y, stride, padding, dilation, _ = geometry
    for what, value, most in (
        ("a filter size, stride, padding or dilation", max(*w[2:], *stride, *padding, *dilation), _MOST_STEP),
        ("a number of channels", max(x[1], y[1]), _MOST_CHANNELS),
        ("a volume, or a filter's size,", max(map(math.prod, (x[2:], y[2:], w[1:]))), _MOST_VOLUME),
    ):
        if value > most:
            raise tw.ArgumentError(
                f"On the CPU, {what} may be up to {most:,}, not {value:,}. Convolve smaller pieces."
            )
