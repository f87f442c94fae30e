"""Two configs that disagree because they write different amounts of an output.

Either one leaves part of the work undone, or they write partial sums, one for each block.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tunewell.check.cases import Case, Cases
from tunewell.check.closeness import Limits
from tunewell.check.values import are_equal, dtype_of, on_host, values_of
from tunewell.core.call import Call

if TYPE_CHECKING:
    from numpy.typing import NDArray

_UNLIKE = 1.2  # Amounts that are closer than this are an element or two dropped, and not another split.
_MOST_SIZES, _MOST_FACTORS = 16, 4


class _Writing(NamedTuple):
    """What one config made of one output."""

    values: NDArray[Any]
    is_written: NDArray[np.bool_]

    @property
    def parts(self) -> NDArray[Any]:
        """Zeros add nothing to a total, and a hook may have cleared the whole output."""
        parts = self.values[self.is_written & (self.values != 0)]
        return parts.astype(np.result_type(parts.dtype, np.float64))  # type: ignore[no-any-return]


class _Difference(NamedTuple):
    trusted: _Writing
    candidate: _Writing
    limits: Limits

    @property
    def agrees_where_both_write(self) -> bool:
        both = np.logical_and.reduce(
            [each.is_written & (each.values != 0) for each in (self.trusted, self.candidate)]
        )
        got, want = (each.values[both].astype(np.complex128) for each in (self.candidate, self.trusted))
        return bool((are_equal(got, want) | (abs(got - want) <= self.limits.allowed(got, want))).all())

    @property
    def slack(self) -> float:
        """How far apart two totals may be."""
        return self.limits.rtol * float(
            max(np.linalg.norm(each.parts) for each in (self.trusted, self.candidate))
        )

    @property
    def is_another_split(self) -> bool:
        theirs, ours = self.trusted.parts, self.candidate.parts
        is_unlike = max(len(theirs), len(ours)) >= _UNLIKE * min(len(theirs), len(ours)) > 0
        return is_unlike and not self.agrees_where_both_write and abs(theirs.sum() - ours.sum()) <= self.slack


class Amounts:
    """Compares a candidate with the trusted config. `run` gives the candidate's results for a case."""

    def __init__(
        self, cases: Cases, call: Call, run: Callable[[Case], AbstractContextManager[Mapping[str, Any]]]
    ) -> None:
        self._cases, self._call, self._run = cases, call, run
        self._case = cases.richest()
        self._differences = self._found_in(self._case)

    def are_partial_sums(self) -> bool:
        if not self._differences or not all(each.is_another_split for each in self._differences.values()):
            return False
        # The rows of a softmax add up to 1 however they are cut short, so the totals must follow the data.
        if (moved := self._cases.nudged(self._case, 0, 0.5)) is None:
            return True
        again = self._found_in(moved)
        return again.keys() == self._differences.keys() and all(
            each.is_another_split
            and abs(each.trusted.parts.sum() - self._differences[name].trusted.parts.sum()) >= each.slack
            for name, each in again.items()
        )

    def candidate_does_more(self, is_lenient: bool, has_more_programs: Callable[[], bool]) -> bool:
        """Whether it writes all that the trusted config does, and work which that has left undone."""
        if not any(
            (each.candidate.is_written > each.trusted.is_written).any() for each in self._differences.values()
        ):
            return False
        # A value may equal what the output started as by chance, but not that and its negative too.
        negated = self._cases.with_outputs_negated(self._case)
        again = self._found_in(negated) if negated else {}
        does_more = False
        for name, difference in self._differences.items():
            other = again.get(name, difference)
            theirs = difference.trusted.is_written | other.trusted.is_written
            ours = difference.candidate.is_written | other.candidate.is_written
            if (theirs & ~ours).any():
                return False
            if (ours & ~theirs).any() and self._is_undone(name, theirs, ours, is_lenient):
                # More values from more programs are partial results, which say nothing against anyone.
                does_more |= difference.agrees_where_both_write or (is_lenient and not has_more_programs())
        return does_more

    def _is_undone(self, name: str, theirs: Any, ours: Any, is_lenient: bool) -> bool:
        """The candidate may instead have lost a mask, or changed values that the other kept on purpose."""
        call = self._call
        if name not in call.declared and not theirs.any():
            return False  # For all that anyone has said, it is an input.
        # Zeros written over zeros do not show, so the trusted config may have written up to `first_added`.
        asked, count, first_added = _asked_for(call), int(theirs.sum()), int((ours & ~theirs).argmax())
        if int(ours.sum()) not in asked and any(count <= each <= max(count, first_added) for each in asked):
            return False
        is_read = call.launching is None or name in call.launching.updated
        if is_lenient and not is_read and self._cases.is_seeded(name, self._case):
            return True
        reached = tuple(slice(int(each.max(initial=-1)) + 1) for each in np.atleast_1d(theirs).nonzero())
        return not np.atleast_1d(ours & ~theirs)[reached].any()  # All that it adds is past the end.

    def _found_in(self, case: Case) -> dict[str, _Difference]:
        """For each output that differs. Empty if one of those is no plain array."""
        found, before = {}, self._cases.before(case)
        with self._run(case) as results:
            for name, expected in case.expected.items():
                if expected.mismatch(results[name], name):
                    right, arrays = (
                        expected.numbers,
                        [values_of(each) for each in (before.get(name), results[name])],
                    )
                    if not right or any(each is None or each.shape != right.values.shape for each in arrays):
                        return {}
                    start, got, want = (np.array(on_host(each)) for each in (*arrays, right.values))
                    theirs, ours = (_Writing(each, ~are_equal(each, start)) for each in (want, got))
                    found[name] = _Difference(theirs, ours, right.limits(dtype_of(results[name])))
        return found


def _asked_for(call: Call) -> set[int]:
    """The numbers of elements that the call's sizes may ask for: the product of a few of them."""
    sizes = [int(each) for each in call.named.values() if isinstance(each, numbers.Integral)]
    chosen = (itertools.combinations(sizes[:_MOST_SIZES], count) for count in range(1, _MOST_FACTORS + 1))
    return set(map(math.prod, itertools.chain.from_iterable(chosen))) - {0}
