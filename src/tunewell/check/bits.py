"""Compares a config's outputs with the default's bit for bit, for the option `reproducible`."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tunewell.check import seeding
from tunewell.check.cases import RETURN
from tunewell.check.closeness import Precision
from tunewell.check.expected import Expected
from tunewell.check.standard import Standard
from tunewell.check.values import dtype_of, is_constant, is_float, on_host, pieces
from tunewell.core.call import Call
from tunewell.measure.executors import Candidate, Failed, FatalCrash
from tunewell.measure.runner import Runner, memory_errors
from tunewell.measure.sandbox import NO_SHIFTS, Contents, Shifts

_WIDE = ("float32", "float64", "float128", "complex64", "complex128")
# Two orders often give one sum by chance, and rounding it to 16 bits hides nearly every change. So small
# outputs get more cases, until so many of their values have been compared.
_ENOUGH_WIDE_VALUES, _ENOUGH_NARROW_VALUES, _MOST_EXTRA_CASES = 256, 1 << 19, 16
_MOST_CANCELLED = 1 << 23  # Elements. Making larger arrays cancel would take longer than the search.
_ABOUT_THE_MACHINE = ("starved", "cut_off")

Fills = Mapping[int, seeding.Fill]


class OtherBits(Failed):
    """The config may well be right, but its outputs are not exactly the default's."""

    def __init__(self, reason: str) -> None:
        super().__init__("wrong_result", reason)


class _Outputs(NamedTuple):
    digest: bytes
    cases_needed: int  # to compare enough values of the smallest one


class Bits:
    """`anchor` is the config that the others must equal. Only digests of its outputs are kept."""

    def __init__(self, standard: Standard, call: Call, runner: Runner, anchor: Candidate) -> None:
        self._standard, self._runner, self.anchor = standard, runner, anchor
        self.repeats = True  # False once the anchor has given two results for the same data.
        self._wanted: dict[int, _Outputs | None] = {}  # By case. None where the anchor refuses the data.
        self._repeated: set[int] = set()  # The cases that the anchor has run twice.
        # Right configs may agree only on a mask's own values, or on a cleared accumulator.
        self._floats = [
            each
            for each in runner.sandbox.arrays
            if math.prod(each.data.shape)
            and is_float(dtype_of(each.data))
            and each.name not in {*call.indices, *call.accumulated}
            and (is_constant(each.data) or not seeding.is_mask(each.data))
        ]
        self._written = call.declared
        self._cases: list[Fills] = [{}, self._spread("")] if self._floats else [{}]
        self._first_cases = len(self._cases)

    def require_same(self, candidate: Candidate, thoroughly: bool) -> None:
        """Raises `OtherBits`. A config must pass `thoroughly` before it is used."""
        # The anchor always passes. It is compared only to learn whether it repeats itself.
        is_anchor = candidate.variant.identity == self.anchor.variant.identity
        excused = [OtherBits] if is_anchor else []
        with memory_errors(), np.errstate(all="ignore"), contextlib.suppress(*excused):
            for number in range(0 if is_anchor and self._wanted else self._first_cases):
                self._compare(candidate, number)
            if thoroughly and self._floats and not is_anchor:
                self._cases[self._first_cases :] = self._further_cases()
                for number in range(self._first_cases, len(self._cases)):
                    self._compare(candidate, number)

    def is_same_shifted(self, candidate: Candidate, shifts: Shifts) -> bool:
        """Whether a compiled candidate also equals the anchor with the arrays moved so."""
        if candidate.variant.identity == self.anchor.variant.identity:
            return True
        contents = self._contents(self._first_cases - 1)
        outputs = self._outputs(candidate, contents, shifts)
        return outputs is not None and outputs == self._outputs(self.anchor, contents, shifts)

    def _compare(self, candidate: Candidate, number: int) -> None:
        if self.repeats:
            contents = self._contents(number)
            if number not in self._wanted:
                self._wanted[number] = self._outputs(self.anchor, contents)
            if (wanted := self._wanted[number]) is None and number:
                return
            # The anchor runs a second time on the first cases, and wherever it may be the one that varies.
            is_same = wanted is not None and self._outputs(candidate, contents) == wanted
            if number not in self._repeated and (number < self._first_cases or not is_same):
                self._repeated.add(number)
                self.repeats = self._outputs(self.anchor, contents) == wanted
            if is_same and self.repeats:
                return
        if not self.repeats:
            raise OtherBits("the default gives other bits from one run to the next")
        raise OtherBits("its bits are not the default's" + (" on seeded inputs" if number else ""))

    def _spread(self, seed: str) -> Fills:
        return {each.key: seeding.spread(f"{at} {seed}") for at, each in enumerate(self._floats)}

    def _further_cases(self) -> list[Fills]:
        """Positive values, since signs may have given only NaN; and more where an output is small."""
        cases: list[Fills] = [
            {each.key: seeding.seeded(f"{at}", False, False, 1) for at, each in enumerate(self._floats)}
        ]
        if (own := self._wanted[0]) and (count := min(own.cases_needed, _MOST_EXTRA_CASES)):
            cases += [self._spread(str(seed)) for seed in range(count)]
            sizes = {each.key: math.prod(each.data.shape) for each in self._floats}
            inputs = [each.key for each in self._floats if each.name not in self._written]
            if inputs and max(sizes.values()) <= _MOST_CANCELLED:
                largest = max(inputs, key=sizes.__getitem__)
                cases += [
                    {key: seeding.paired(f"{at} {seed}", key == largest) for at, key in enumerate(sizes)}
                    for seed in range(2)
                ]
        return cases

    def _contents(self, number: int) -> Contents:
        return self._runner.sandbox.altered(fills) if (fills := self._cases[number]) else None

    def _outputs(
        self, candidate: Candidate, contents: Contents, shifts: Shifts = NO_SHIFTS
    ) -> _Outputs | None:
        """None if it fails on this data."""
        sandbox, digest, cases_needed = self._runner.sandbox, hashlib.sha256(), 0
        precision = Precision(self._standard.tolerance)
        try:
            with self._runner.run(candidate, contents, shifts) as ran:
                results = {**(ran.arguments or sandbox.arguments()).named, RETURN: ran.result}
                for name in (
                    each for each in (*sandbox.outputs, RETURN) if each not in self._standard.scratch
                ):
                    for leaf in Expected(results[name], precision, is_own=True).leaves():
                        digest.update(f"{name} {leaf.dtype} {tuple(leaf.values.shape)}".encode())
                        if leaf.size and is_float(leaf.dtype):
                            enough = _ENOUGH_WIDE_VALUES if leaf.dtype in _WIDE else _ENOUGH_NARROW_VALUES
                            cases_needed = max(cases_needed, enough // leaf.size)
                        for _, (piece,) in pieces(leaf.values):
                            digest.update(on_host(piece).tobytes())
        except Failed as failure:
            if isinstance(failure, FatalCrash) or failure.status in _ABOUT_THE_MACHINE:
                raise
            return None
        return _Outputs(digest.digest(), cases_needed)
