"""Tells rounding from a fault, for a config whose result is out of tolerance.

Cancellation, another order of sums, and TF32 or bfloat16 operands all do that to a right config. So it
passes if two things hold:

1. Its error is no more than the right result moves when the inputs move by a rounding step.
2. On inputs that need no rounding, its error is gone, or is noise: it changes whenever the inputs are nudged.
   A missing term or a wrong factor stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tunewell.check.cases import Case, Cases
from tunewell.check.expected import Mismatch, Pair
from tunewell.check.values import Values, on_host

if TYPE_CHECKING:
    from numpy.typing import NDArray

Run = Callable[[Case], AbstractContextManager[Mapping[str, Any]]]  # Gives a candidate's results, by name.

_MOST_NUDGES = 8
_MOST_DRIFT = 0.025
_REACH = 5.0  # Times the furthest that nudges have moved the right result.
_HOPELESS = 20.0  # Times that reach, after two nudges.
_SPREADS = 3.0  # How far from zero the mean of a noisy error may be.
# TF32 cuts bits off, which always errs towards zero. So an error with some noise may have a small bias too.
_BIAS_IN_SPREADS, _BIAS_IN_MOVES = 20.0, 2.0


class Errors(NamedTuple):
    """At the places where one array of a result is furthest out."""

    leaf: int  # its position among the case's leaves
    places: NDArray[np.intp]
    want: NDArray[Any]
    error: NDArray[Any]
    allowed: NDArray[Any]


def errors_in(case: Case, results: Mapping[str, Any]) -> list[Errors] | None:
    """None if rounding cannot be their cause."""
    found = []
    try:
        for leaf, pair in enumerate(_pairs(case, results)):
            if (places := pair.right.worst(pair.got, pair.dtype)) is None:
                return None
            found += [_errors(leaf, pair, places)] if len(places) else []
    except Mismatch:
        return None
    return found


def is_rounding(cases: Cases, case: Case, errors: list[Errors], run: Run) -> bool:
    moves = _moves_that_explain(cases, case, errors)
    # Equal terms all round the same way, however they are nudged. Only other data can tell then.
    may_be_drift = cases.has_equal_terms(case) and all(
        (abs(each.error) <= _MOST_DRIFT * abs(each.want)).all() for each in errors
    )
    if moves is None and not may_be_drift:
        return False
    coarse = cases.coarse(case)
    if coarse is None or coarse.finite_share < case.finite_share:
        return moves is not None and _are_noise(cases, case, errors, moves, run)
    with run(coarse) as results:
        left = errors_in(coarse, results)
    if not left:
        return left is not None
    moves = _moves_that_explain(cases, coarse, left)
    return moves is not None and _are_noise(cases, coarse, left, moves, run)


def _moves_that_explain(cases: Cases, case: Case, errors: list[Errors]) -> list[NDArray[Any]] | None:
    """How far nudges move the right result where the errors are. None if that is far less than they are."""
    moves = [np.zeros(len(each.places)) for each in errors]
    for number in range(_MOST_NUDGES):
        if (nudged := cases.nudged(case, number)) is None:
            return None
        leaves, worst = list(nudged.leaves()), 0.0
        if [each.size for each in leaves] != [each.size for each in case.leaves()]:
            return None
        for each, moved in zip(errors, moves, strict=True):
            np.fmax(moved, abs(_at(leaves[each.leaf].values, each.places) - each.want), out=moved)
            # An element that happens not to have moved yet is as sensitive as the others are.
            reach = each.allowed + _REACH * np.maximum(moved, np.median(moved))
            worst = max(worst, float((abs(each.error) / reach).max()))
        if worst <= 1 or (number and worst > _HOPELESS and all(map(np.any, moves))):
            break
    return [np.maximum(each, np.median(each)) for each in moves] if worst <= 1 else None


def _are_noise(cases: Cases, case: Case, errors: list[Errors], moves: list[NDArray[Any]], run: Run) -> bool:
    histories = [[each.error] for each in errors]
    cleared = [np.zeros(len(each.places), bool) for each in errors]
    for number in range(_MOST_NUDGES):
        if (nudged := cases.nudged(case, number)) is None:
            return False
        with run(nudged) as results:
            try:
                pairs = _pairs(nudged, results)
                again = [_errors(each.leaf, pairs[each.leaf], each.places) for each in errors]
            except (Mismatch, IndexError):
                return False
        for each, history, is_cleared, moved in zip(again, histories, cleared, moves, strict=True):
            history.append(each.error)
            spread = np.std(history, 0)
            bias = np.minimum(_BIAS_IN_SPREADS * spread, _BIAS_IN_MOVES * moved)
            is_cleared |= abs(np.mean(history, 0)) <= each.allowed + _SPREADS * spread + bias
        if all(map(np.all, cleared)):
            return True
    return False


def _pairs(case: Case, results: Mapping[str, Any]) -> list[Pair]:
    return [pair for name, expected in case.expected.items() for pair in expected.pairs(results[name], name)]


def _errors(leaf: int, pair: Pair, places: NDArray[np.intp]) -> Errors:
    got, want = _at(pair.got, places), _at(pair.right.values, places)
    return Errors(leaf, places, want, got - want, pair.right.limits(pair.dtype).allowed(got, want))


def _at(values: Values, places: NDArray[np.intp]) -> NDArray[Any]:
    flat = on_host(values).reshape(-1)
    return flat[places % len(flat)].astype(np.result_type(flat.dtype, np.float64))
