"""Decides whether a candidate's results are right. It is the same for a search and for a later check."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from tunewell.check import seeding
from tunewell.check.callbacks import SMALL_INPUT, ask_check, ask_reference, is_fresh
from tunewell.check.cases import RETURN, Case, Cases, Untelling
from tunewell.check.closeness import precision_of
from tunewell.check.conditions import ZEROS, condition
from tunewell.check.expected import Expected, Mismatch
from tunewell.check.extras import extra_cases, with_accumulators_seeded
from tunewell.check.standard import Standard
from tunewell.check.values import dtype_of, is_constant, is_float
from tunewell.core.call import Call
from tunewell.measure.executors import Candidate, Failed, FatalCrash
from tunewell.measure.runner import Runner, memory_errors
from tunewell.measure.sandbox import NO_SHIFTS, Held, Shifts


class Peers(Protocol):
    """Other configs of the call, which are built only if the judge asks for them."""

    def default(self) -> Candidate | None: ...

    def extremes(self) -> Iterable[Candidate]:
        """Those with the smallest and the largest tiles. One of them is likely to do all the work."""


class Judge:
    """Its methods raise `Failed` for a wrong candidate, and `Untelling` if no candidate could be wrong."""

    def __init__(self, standard: Standard, call: Call, runner: Runner, peers: Peers) -> None:
        self._standard, self._call, self._runner, self._peers = standard, call, runner, peers
        dtypes = [str(dtype_of(each.data)) for each in runner.sandbox.arrays]
        self._precision = precision_of(standard.tolerance, dtypes, standard.is_lenient)
        self._compares = standard.against in ("reference", "default")
        self._cases: Cases | None = None
        self._has_asked_peers = False
        self._cleared: list[str] = []
        # With no reference, the first candidate that runs sets the standard, until another does more work.
        self.trusted: Candidate | None = None
        if standard.reference:
            with memory_errors():
                self._learn(self._truth(None))

    @property
    def needs_baseline(self) -> bool:
        return self._standard.against == "default" and self.trusted is None

    @property
    def conditions(self) -> list[str]:
        """What the arrays of a call must be for the last confirmation to hold."""
        unvaried = self._cases.conditions() if self._cases else []
        return sorted([*unvaried, *(condition(name, ZEROS) for name in self._cleared)])

    @property
    def has_finite_inputs(self) -> bool:
        return self._cases is None or all(seeding.is_finite(each.data) for each in self._cases.inputs)

    def look(self, candidate: Candidate) -> None:
        """What every candidate must pass."""
        with memory_errors():
            if self._cases is None:
                self._start_with(candidate)
            else:
                self._examine(candidate, self._cases.for_everyone())

    def confirm(self, candidate: Candidate, again: bool) -> None:
        """What one must pass besides, before it is used. With `again`, it runs at least once more."""
        with memory_errors():
            if self._cases is None:  # Nothing is compared, so it only has to run.
                if again:
                    self._start_with(candidate)
                return
            if self._standard.is_lenient and self._leaves_unwritten():
                self._ask_peers()
            cases, done = self._cases, self._cases.for_everyone()
            more = [each for each in cases.seeded if each not in done]
            if not (candidate is self.trusted and self._standard.is_lenient):
                more += extra_cases(cases, self._call, candidate.remote is not None)
            if again and not more:
                more = done[-1:]
            self._examine(candidate, more)
            self._cleared = self._needing_zeros(candidate) if self._call.accumulated else []
            if self._standard.reference and cases.unnamed:
                self._require_inputs_kept(candidate)

    def _needing_zeros(self, candidate: Candidate) -> list[str]:
        """Outputs that it adds to where the default overwrites them, as a right split sum does."""
        assert self._cases is not None
        case, names = with_accumulators_seeded(self._cases, self._call)
        if case is None or candidate is self.trusted:
            return []
        try:
            self._examine_on(candidate, case)
        except Failed:
            return [] if self._default_fails(candidate, case) else names
        return []

    def _require_inputs_kept(self, candidate: Candidate) -> None:
        """An array that the reference reads is no scratch space, unless the default uses it so too."""
        cases = self._cases
        assert cases is not None

        def changed_by(each: Candidate) -> list[Held]:
            before = cases.before(case)
            with self._results(each, case, asks=False) as results:
                return [
                    array
                    for array in cases.unnamed
                    if Expected(before[array.name], self._precision).mismatch(results[array.name], "")
                ]

        case = cases.richest()
        if (changed := changed_by(candidate)) and (default := self._peers.default()):
            allowed = {each.name for each in changed_by(default)}
            for array in (each for each in changed if each.name not in allowed):
                if is_float(dtype_of(array.data)):
                    other = cases.made(case, {array.key: seeding.nudged("", 0.5)}, "")
                    is_read = other is None or cases.follows_data(other, case, exactly=True)
                else:
                    is_read = not is_constant(array.data)
                if is_read:
                    raise Failed("wrong_result", f"it changes the input {array.name}")

    def passes_shifted(self, candidate: Candidate, shifts: Shifts) -> bool:
        """Whether a compiled candidate is also right with its arrays moved so."""
        case = self._cases.for_everyone()[-1] if self._cases else Case({}, None, {})
        try:
            with self._results(candidate, case, shifts) as results:
                return self._mismatch(case, results) is None
        except Failed:
            return False

    def _start_with(self, candidate: Candidate) -> None:
        with self._results(candidate, Case({}, None, {})) as results:
            if self._standard.check is False:
                return
            expected = self._expected(results, None)
        self.trusted = candidate
        cases = self._learn(expected)
        if not self._compares:
            self._examine(candidate, cases.for_everyone()[1:])

    def _learn(self, expected: dict[str, Expected]) -> Cases:
        own = Case({}, None, expected)
        self._cases = Cases(self._standard, self._call, self._runner.sandbox, self._truth, own)
        try:
            self._cases.require_telling()
        except Untelling:
            # A config whose tile is larger than the work may do nothing, where others do it all.
            trusted = self.trusted
            if self._standard.against == "default" and all(each.size for each in self._call.arrays.values()):
                self._ask_peers()
            if self.trusted is trusted:
                raise
        return self._cases

    def _examine(self, candidate: Candidate, cases: list[Case]) -> None:
        """Drops each optional case that the default fails too."""
        assert self._cases is not None
        if candidate is self.trusted and self._standard.is_lenient:
            # It may differ from itself, as by the order of atomics, and is still the best there is.
            cases = [Case({}, None, {})] if cases else []
        for case in cases:
            try:
                self._examine_on(candidate, case)
            except FatalCrash:
                raise
            except Failed as failure:
                if failure.status != "starved" and case.is_optional and self._default_fails(candidate, case):
                    self._cases.drop(case)
                elif not isinstance(failure.__cause__, Mismatch) or not self._is_excused(candidate):
                    raise
                else:
                    return

    def _examine_on(self, candidate: Candidate, case: Case) -> None:
        with self._results(candidate, case) as results:
            if (mismatch := self._mismatch(case, results)) is None:
                return
            from tunewell.check import rounding  # Most checks never need it.

            errors = rounding.errors_in(case, results) if self._standard.allows_rounding else None
        assert self._cases is not None
        try:
            with np.errstate(all="ignore"):
                if errors and rounding.is_rounding(
                    self._cases, case, errors, lambda each: self._results(candidate, each, asks=False)
                ):
                    return
        except MemoryError:
            raise Failed(
                "starved", "there was no memory to tell whether its error is only rounding"
            ) from None
        raise Failed("wrong_result", mismatch.reason + case.cause, mismatch.detail + case.cause) from mismatch

    def _default_fails(self, candidate: Candidate, case: Case) -> bool:
        """A case that the default passes is binding from then on."""
        if (default := self._peers.default()) is None:
            return False
        if default is not candidate:
            try:
                self._examine_on(default, case)
            except Failed:
                return True
            case.is_optional = False
        return default is candidate

    def _is_excused(self, candidate: Candidate) -> bool:
        """Whether it differs from the trusted config by how much it writes, and is not at fault.

        If it does more of the work, it becomes the trusted one.
        """
        is_lenient = self._standard.is_lenient
        if self._standard.against != "default" or not (is_lenient or self._leaves_unwritten()):
            return False
        from tunewell.check.amounts import Amounts  # Most checks never need it.

        def has_more_programs() -> bool:
            assert self._call.launching is not None and self.trusted is not None
            ours, theirs = (
                self._call.launching.programs(each.variant, self._call) for each in (candidate, self.trusted)
            )
            return ours is None or theirs is None or ours > theirs

        assert self._cases is not None
        with np.errstate(all="ignore"):
            amounts = Amounts(self._cases, self._call, lambda case: self._results(candidate, case))
            if is_lenient and amounts.are_partial_sums():
                return True
            if not amounts.candidate_does_more(is_lenient, has_more_programs):
                return False
        self._start_with(candidate)
        return True

    def _leaves_unwritten(self) -> bool:
        assert self._cases is not None
        expected = self._cases.richest().expected
        return any(each.numbers and each.numbers.changed < each.numbers.size for each in expected.values())

    def _ask_peers(self) -> None:
        """One that does more than the trusted config takes its place."""
        if self._has_asked_peers:
            return
        self._has_asked_peers = True
        for peer in self._peers.extremes():
            try:
                if peer is not self.trusted:
                    self._is_excused(peer)
            except FatalCrash:
                raise
            except Failed:
                continue

    @contextlib.contextmanager
    def _results(
        self, candidate: Candidate, case: Case, shifts: Shifts = NO_SHIFTS, asks: bool = True
    ) -> Iterator[Mapping[str, Any]]:
        sandbox = self._runner.sandbox
        quietly = np.errstate(all="ignore") if case.fills else contextlib.nullcontext()
        with quietly, self._runner.run(candidate, case.contents, shifts) as ran:
            yield {**(ran.arguments or sandbox.arguments()).named, RETURN: ran.result}
            if asks and callable(check := self._standard.check):
                ask_check(check, candidate.config, ran.arguments or sandbox.arguments(SMALL_INPUT))

    def _mismatch(self, case: Case, results: Mapping[str, Any]) -> Mismatch | None:
        for name, expected in case.expected.items() if self._compares else ():
            if mismatch := expected.mismatch(results[name], "the result" if name == RETURN else name):
                return mismatch
        return None

    def _truth(self, contents: Any) -> dict[str, Expected]:
        if reference := self._standard.reference:
            answer = ask_reference(reference, self._runner, contents, list(self._call.named))
            before, fresh = (
                self._runner.sandbox.before(contents),
                {name for name in answer if is_fresh(answer, name)},
            )
            return {
                name: Expected(answer[name], self._precision, before.get(name), name in fresh)
                for name in answer
                if name not in self._standard.scratch
            }
        assert self.trusted is not None
        with self._results(self.trusted, Case({}, contents, {}), asks=False) as results:
            return self._expected(results, contents)

    def _expected(self, results: Mapping[str, Any], contents: Any) -> dict[str, Expected]:
        before, names = self._runner.sandbox.before(contents), (*self._runner.sandbox.outputs, RETURN)
        return {
            name: Expected(results[name], self._precision, before.get(name))
            for name in names
            if name not in self._standard.scratch
        }
