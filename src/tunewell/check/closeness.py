"""How close some numbers must be to the right ones, and which of them are not."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tunewell.check.standard import Tolerance
from tunewell.check.values import Values, are_equal, copy_of, is_float, on_host, pieces, sample_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SAMPLED, _LEAST_SAMPLED = 2048, 64
_SMALL_SHARE, _OUTLIER = 0.02, 256  # What is so many times the size of an array's small values is a fill.
_MOST_OFFENDERS = 4096
_HALF_RTOL = 1e-2


class Precision(NamedTuple):
    tolerance: Tolerance
    of_python_floats: str = "float64"  # They say nothing about the arithmetic that made them.
    least_rtol: float = 0.0


def precision_of(tolerance: Tolerance, dtypes: Iterable[str], follows_inputs: bool) -> Precision:
    """With `follows_inputs`, a wide output may have been rounded to an input's dtype on the way."""
    coarsest = max(filter(is_float, dtypes), key=_default_rtol, default="float64")
    if narrow_step(coarsest):
        coarsest = "float16"
    return Precision(tolerance, coarsest, _default_rtol(coarsest) if follows_inputs else 0.0)


class Limits(NamedTuple):
    rtol: float
    atol: float
    is_by_step: bool = False  # Narrow floats may be one step apart, as counted from the smaller one.

    def allowed(self, got: Values, want: Values) -> Values:
        size = abs(want)
        if self.is_by_step:
            size = (size + abs(got) - abs(size - abs(got))) / 2
        return self.atol + self.rtol * size


class Numbers:
    """The right values of one array or number. `before` is what an output started as.

    They are copied, unless `is_own` says that nobody else can change them, or `before` has them too.
    """

    def __init__(
        self,
        values: Values,
        dtype: str | None,
        precision: Precision,
        before: Values | None,
        is_own: bool = False,
    ) -> None:
        self._precision = precision
        self.dtype = dtype or (precision.of_python_floats if values.dtype.kind in "fc" else str(values.dtype))
        self.size = math.prod(values.shape)
        self.changed, written = self.size, []
        if before is not None and math.prod(before.shape) == self.size:
            self.changed = 0
            for _, (after, start) in pieces(values, before):
                if count := int((is_new := ~are_equal(after, start)).sum()):
                    share = max(_SAMPLED * len(after) // self.size, _LEAST_SAMPLED)
                    written.append(sample_of(after if count == len(after) else after[is_new], share))
                    self.changed += count
        is_as_before = before is not None and not self.changed and _can_stand_for(before, values)
        self.values: Values = before if is_as_before else values if is_own else copy_of(values)
        # What was left unwritten may be any rubbish, so it has no say in the tolerance.
        self.sample = np.concatenate(written) if written else sample_of(self.values, _SAMPLED)
        self._typical: float | None = None

    def spread_over(self, shape: tuple[int, ...]) -> Numbers:
        """Its one value in every element."""
        return Numbers(np.broadcast_to(on_host(self.values), shape), self.dtype, self._precision, None)

    def limits(self, dtype: str | None) -> Limits:
        """For a result of this dtype."""
        if not is_float(dtype := dtype or self.dtype):
            return Limits(0, 0)
        if self._typical is None:
            self._typical = typical_size(self.sample)
        tolerance, step = self._precision.tolerance, narrow_step(dtype)
        if step and tolerance.rtol is None and tolerance.atol is None:
            return Limits(step * 1.001, _least_narrow(dtype) + _HALF_RTOL * self._typical, is_by_step=True)
        rtol = (
            max(_default_rtol(dtype), self._precision.least_rtol)
            if tolerance.rtol is None
            else tolerance.rtol
        )
        return Limits(rtol, rtol * self._typical if tolerance.atol is None else tolerance.atol)

    def equals(self, other: Numbers) -> bool:
        return all(bool(are_equal(*each).all()) for _, each in pieces(self.values, other.values))

    def first_wrong(self, got: Values, dtype: str | None) -> int | None:
        """Its flat position. `got` has the same shape."""
        return next((int(places[0]) for places, _ in self._offenders(got, dtype)), None)

    def worst(self, got: Values, dtype: str | None) -> NDArray[np.intp] | None:
        """Where `got` is furthest out. None if rounding cannot be the cause, as for an integer or a NaN."""
        places, excess = np.empty(0, np.intp), np.empty(0)
        for more_places, more_excess in self._offenders(got, dtype):
            if not np.isfinite(more_excess).all():
                return None
            places, excess = np.r_[places, more_places], np.r_[excess, more_excess]
            if len(places) > _MOST_OFFENDERS:
                kept = np.argpartition(excess, -_MOST_OFFENDERS)[-_MOST_OFFENDERS:]
                places, excess = places[kept], excess[kept]
        return places

    def _offenders(self, got: Values, dtype: str | None) -> Iterator[tuple[NDArray[np.intp], NDArray[Any]]]:
        """Flat positions that are out of tolerance, and by how much."""
        for start, (have, want) in pieces(got, self.values):
            if (right := have == want).all():
                continue
            if is_float(dtype or self.dtype):
                limits = self.limits(dtype)
                with np.errstate(all="ignore"):
                    if isinstance(have, np.ndarray):
                        have = have.astype(np.result_type(have.dtype, want.dtype, np.float32), copy=False)
                        want = want.astype(have.dtype, copy=False)
                    if (distance := abs(have - want)).max() <= limits.atol:
                        continue
                    excess = distance - limits.allowed(have, want)
                right = are_equal(have, want) | ((excess <= 0) & (distance < math.inf))
            else:
                excess = (~right + 1) * math.inf
            if not right.all():
                yield start + np.flatnonzero(on_host(~right)), on_host(excess[~right])


def _can_stand_for(one: Values, other: Values) -> bool:
    is_contiguous = one.flags.c_contiguous if isinstance(one, np.ndarray) else one.is_contiguous()
    return bool(is_contiguous) and (type(one), one.shape, one.dtype) == (
        type(other),
        other.shape,
        other.dtype,
    )


def typical_size(values: NDArray[Any]) -> float:
    """The root mean square of the finite values, leaving out fills such as -1e9 in masked scores."""
    sizes = np.abs(values[np.isfinite(values)].astype(np.result_type(values.dtype, np.float64)))
    # However much of the array a fill covers, it is one value among the distinct ones.
    ordered = np.sort(sizes[sizes > 0])
    if not len(ordered):
        return 0.0
    distinct = ordered[np.r_[True, ordered[1:] != ordered[:-1]]]
    small = distinct[int(_SMALL_SHARE * len(distinct))]
    return float(small * np.sqrt(np.mean(np.square(sizes[sizes / _OUTLIER <= small] / small))))


def narrow_step(dtype: str) -> float:
    """The largest relative step between neighbouring floats of 8 bits or fewer. 0 for other dtypes."""
    found = re.match(r"float[468]_e\dm(\d)", dtype)
    return 2.0 ** -int(found[1]) if found else 0.0


def _least_narrow(dtype: str) -> float:
    """The step between its smallest values."""
    exponent_bits = int(dtype.partition("_e")[2][0])
    return float(2.0 ** (2 - 2 ** (exponent_bits - 1)) * narrow_step(dtype))


def _default_rtol(dtype: str) -> float:
    if dtype.endswith("16") or dtype == "complex32":
        return _HALF_RTOL
    return narrow_step(dtype) or (1e-4 if dtype in ("float32", "complex64") else 1e-9)
