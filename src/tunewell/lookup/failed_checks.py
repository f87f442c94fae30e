"""The checks that a kernel's configs have failed, for commands that build and run nothing.

A call weighs only the evidence in its own scope, which takes a binary to work out. Here every scope of
today's source and standard counts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tunewell.check.evidence import Evidence, Verdict, evidence_in, verdict
from tunewell.check.kinds import ALIGNMENT, Sizes
from tunewell.core.records import NO_PROBLEM, Config, Measurement, Problem, canonical, describe
from tunewell.lookup.history import History
from tunewell.solvers.configs import Configs


class FailedCheck(NamedTuple):
    """A failure that no later pass has overruled. As text it says where, and why."""

    evidence: Evidence
    problem: Problem  # The problem that the config was offered for, which gives the dtypes.
    reason: str

    @property
    def sizes(self) -> Problem:
        return {
            name: values[0] if len(values) == 1 else values
            for name, values in self.evidence.sizes.items()
            if not name.endswith(ALIGNMENT)
        }

    def __str__(self) -> str:
        where = f" for {describe(self.sizes)}" if self.sizes else ""
        return f"failed its check{where} ({self.reason})"


class FailedChecks:
    """Those of one kernel on one device."""

    def __init__(self, configs: Configs, history: History) -> None:
        self._configs = configs
        self._held: dict[tuple[str, str], list[Evidence]] = defaultdict(list)  # By config and scope.
        self._failures: dict[str, list[FailedCheck]] = defaultdict(list)  # By config.
        for layer in history.catalog.layers:
            for record in filter(self._counts, layer.measurements(configs.name, configs.device, NO_PROBLEM)):
                self._add(record)
        # What the searches passed tells which part of a failure's sizes is to blame.
        for layer in history.catalog.layers if self._failures else ():
            for decision in layer.decisions(configs.name, configs.device):
                for evidence in evidence_in(decision):
                    self._held[canonical(evidence.config), evidence.scope].append(evidence)

    def of(self, config: Config) -> list[FailedCheck]:
        """The failures of this stored config, on sizes of any kind."""
        failures = self._failures.get(canonical(config), ())
        return [each for each in failures if self._is_wrong(each, each.evidence.sizes)]

    def on_this_call(self, config: Config) -> FailedCheck | None:
        """A failure that would keep this call from running the config."""
        return next((each for each in self.of(config) if self._bears_on_call(each)), None)

    def _counts(self, record: Measurement) -> bool:
        declaration, notes = self._configs.declaration, record.notes
        # Under `reproducible`, a config is refused for other bits than the default's, which is no fault.
        is_about_bits = "reproducible" in notes and record.status in ("ok", "wrong_result")
        return (
            record.build.source == declaration.build.source
            and notes.get("standard", declaration.standard.digest) == declaration.standard.digest
            and (self._configs.is_reproducible or not is_about_bits)
        )

    def _add(self, record: Measurement) -> None:
        problem, reason = record.notes.get("for"), record.notes.get("reason")
        lines = reason.strip().splitlines() if isinstance(reason, str) else []
        for evidence in evidence_in(record):
            self._held[canonical(record.config), evidence.scope].append(evidence)
            if not evidence.passed:
                self._failures[canonical(record.config)].append(
                    FailedCheck(
                        evidence,
                        problem if isinstance(problem, dict) else {},
                        lines[0] if lines else record.status,
                    )
                )

    def _is_wrong(self, failure: FailedCheck, sizes: Sizes) -> bool:
        held = self._held[canonical(failure.evidence.config), failure.evidence.scope]
        return verdict(held, sizes, lambda _: True, *self._configs.to_equal).verdict is Verdict.WRONG

    def _bears_on_call(self, failure: FailedCheck) -> bool:
        configs = self._configs
        dtypes = {name: each for name, each in configs.call.problem.items() if name.endswith(".dtype")}
        point = configs.domain.point(failure.evidence.config)
        if point is None or any(failure.problem.get(name, each) != each for name, each in dtypes.items()):
            return False
        known = dict(self._shapes_in_key()) | configs.sizes_to_check(configs.solver(point))
        then = failure.evidence.sizes
        # Without arguments only the key is known. A size that equalled one of its sizes then does now.
        following = {
            name: known[other]
            for name in then
            for other in known
            if then[name] == then.get(other) and not name.endswith(ALIGNMENT)
        }
        return self._is_wrong(failure, following | known)

    def _shapes_in_key(self) -> Iterator[tuple[str, list[int]]]:
        call = self._configs.call
        for name, shape in call.actual.items():
            if name not in call.named and isinstance(shape, tuple):
                yield from (
                    (f"{name}.shape[{axis}]", [each]) for axis, each in enumerate(shape) if type(each) is int
                )
