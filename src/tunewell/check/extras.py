"""More cases for a config that is about to be used, where data varies and can still hide a fault."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tunewell.check import seeding
from tunewell.check.cases import Case, Cases
from tunewell.check.values import dtype_of, is_constant, on_host, sample_of
from tunewell.core.call import Call
from tunewell.measure.sandbox import Held

_MOST_SIGNED_BYTES = 4 << 20  # Larger inputs are not copied just to give them both signs.
_SAMPLED, _FEW = 512, 8
_FAINT = 30  # An update of less than so many times the tolerance is hard to tell from a wrong one.


def extra_cases(cases: Cases, call: Call, is_in_worker: bool) -> list[Case]:
    made = (
        _with_both_signs(cases, call, is_in_worker),
        _from_zeros(cases),
        _from_own_result(cases, call, is_in_worker),
    )
    return list(filter(None, made))


def with_accumulators_seeded(cases: Cases, call: Call) -> tuple[Case | None, list[str]]:
    """For outputs that the caller has cleared and some config adds to by atomics. Also their names."""
    base = cases.richest()
    arrays = [each for each in cases.floats if each.name in call.accumulated and each.key not in base.fills]
    arrays = [each for each in arrays if not sample_of(each.data, _SAMPLED).any()]
    return cases.seeded_from(base, arrays, ""), [each.name for each in arrays]


def _with_both_signs(cases: Cases, call: Call, is_in_worker: bool) -> Case | None:
    """Positive data never takes the branch for negative numbers, and makes one term of a sum look small."""
    # A Python function that names its outputs has been promised the other arrays themselves.
    only_outputs = call.declared and not is_in_worker and call.launching is None
    arrays = [
        each
        for each in cases.floats
        if not cases.is_poor(each)
        and (each.name in call.declared or not only_outputs)
        and _has_one_sign(each)
        and not seeding.is_mask(each.data)
    ]
    if not cases.allows_signs or sum(each.data.nbytes for each in arrays) > _MOST_SIGNED_BYTES:
        return None
    fills = {
        each.key: seeding.negated if math.prod(each.data.shape) < _FEW else seeding.centred for each in arrays
    }
    return cases.as_optional(cases.made(cases.richest(), fills, " on seeded inputs")) if fills else None


def _from_zeros(cases: Cases) -> Case | None:
    """A tiny update, as by a small learning rate, is within the tolerance of what it is added to."""
    base = cases.richest()
    fills = {
        each.key: seeding.zeroed
        for each in _outputs(cases, base, cases.floats)
        if _is_faint(cases, base, each)
    }
    return cases.as_optional(cases.made(base, fills, " when the output starts from zeros")) if fills else None


def _from_own_result(cases: Cases, call: Call, is_in_worker: bool) -> Case | None:
    """Integer zeros hide whether an output is added to or overwritten. Its own result invents no integer."""
    base, fills, still_constant = cases.richest(), {}, []
    for each in _outputs(cases, base, cases.integers):
        # A count may be used as an index, and only the worker can contain a write that goes astray.
        if is_constant(each.data) and (is_in_worker or call.launching is None):
            numbers = base.expected[each.name].numbers
            assert numbers is not None
            fills[each.key] = functools.partial(
                seeding.repeat_into, values=on_host(numbers.values).reshape(-1)
            )
            if is_constant(numbers.values) and numbers.size > 1:
                still_constant.append(each)
    case = cases.made(base, fills, " when the output starts from its result") if fills else None
    if case and not all(new.equals(old) for new, old in zip(case.leaves(), base.leaves(), strict=False)):
        cases.unvaried += still_constant  # They are inputs too.
    return cases.as_optional(case)


def _outputs(cases: Cases, case: Case, arrays: list[Held]) -> Iterator[Held]:
    """Those that are whole arguments, and that the right result changes."""
    for each in arrays:
        numbers = case.expected[each.name].numbers if each.name in case.expected else None
        if numbers and numbers.changed and tuple(numbers.values.shape) == tuple(each.data.shape):
            yield each


def _has_one_sign(array: Held) -> bool:
    sample = sample_of(array.data, _SAMPLED)
    return sample.dtype.kind == "f" and bool(sample.min() >= 0 or sample.max() <= 0)


def _is_faint(cases: Cases, case: Case, output: Held) -> bool:
    numbers: Any = case.expected[output.name].numbers
    after, before = (sample_of(each, _SAMPLED) for each in (numbers.values, cases.before(case)[output.name]))
    if after.shape != before.shape or not (is_changed := after != before).any():
        return False
    with np.errstate(all="ignore"):
        allowed = numbers.limits(dtype_of(output.data)).allowed(after, after)
        return bool(np.median((abs(after - before) / allowed)[is_changed]) < _FAINT)
