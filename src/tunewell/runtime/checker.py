"""Lets a config run for a call only if there is evidence for it, and makes a check where there is none."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tunewell.backends.protocol import ORDINARY_ALIGNMENT, Variant
from tunewell.check.evidence import Evidence, Finding, Verdict, array_in, evidence_in, verdict
from tunewell.check.kinds import ALIGNMENT, Sizes
from tunewell.core.arrays import HOST, is_tensor
from tunewell.core.call import Call
from tunewell.core.domain import Point
from tunewell.core.errors import Error, TuningError, warn_once
from tunewell.core.records import NO_PROBLEM, Measurement, canonical, describe, latest, plain
from tunewell.core.state import count
from tunewell.runtime import rungs
from tunewell.runtime.doubts import Doubt
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.request import Request
from tunewell.runtime.rungs import Offer

if TYPE_CHECKING:
    from tunewell.check.cases import Untelling
    from tunewell.runtime.trials import Trials

_MOST_FAILED_CHECKS = 16  # For one call. After those, only the default is tried.
_MOST_BASELINES = 8
_CANNOT_RUN = ("launch_error", "crash", "timeout")


class Trust(NamedTuple):
    conditions: frozenset[str] = frozenset()  # It lasts only while the data meets these.
    suits_any_alignment: bool = True  # of those that NumPy gives a new array
    basis: Hashable = None  # Calls with the same one share their evidence. None if another config gave way.


class Checker(contextlib.ExitStack):
    """For one call. Its checks share their copies of the arguments, which closing it frees.

    `will_run` is False for a command that only wants to know whether the problem is tuned.
    """

    def __init__(self, request: Request, will_run: bool = True) -> None:
        super().__init__()
        self._request, self._ledger = request, request.declaration.ledger
        self._will_run = will_run
        self._trials: Trials | None = None
        self._has_read_checks = False
        self._failed_checks = 0
        self._has_refused = False
        self.is_stuck = False  # Whether a check was needed, and none can be made.
        self._stays_stuck = False  # Whether that holds for every call that a gate takes for this one.
        self._stuck_on: frozenset[str] = frozenset()  # The conditions that kept one from telling anything.

    def may_pass(self, offer: Offer, point: Point, lookup: Lookup) -> bool:
        """False where building the config would be wasted, since it has no evidence and can get none."""
        if point == self._request.default or not (
            self.is_stuck or self._failed_checks >= _MOST_FAILED_CHECKS
        ):
            return True
        return any(each.passed for each in self._held(offer, point, lookup))

    def vet(self, offer: Offer, point: Point, variant: Variant, lookup: Lookup) -> Trust | None:
        """None if the config must give way."""
        request, standard = self._request, self._request.declaration.standard
        config = request.domain.config(point)
        member, is_default = request.member(config)[0], point == request.default
        if (is_default and standard.against == "default" and not standard.is_lenient) or (
            standard.check is False and not member.program.runs_in_worker
        ):
            return self.trust(basis=(point, "needs none"))
        scope, sizes = request.scope(member, variant), request.sizes_to_check(member)
        finding = functools.partial(self._finding, offer, point, lookup, scope)
        # No digest sees all that a Python function runs, so its evidence counts once it has passed here.
        is_unseen = (
            self._will_run
            and member.program.sensitivity.is_opaque
            and ((canonical(plain(config)), scope) not in self._ledger.run_here)
        )
        found = finding(sizes)
        if found.verdict is Verdict.CHECK_FIRST or (found.verdict is Verdict.TRUSTED and is_unseen):
            if is_default and offer.origin == "default" and not self._has_refused:
                # Nobody has claimed that it is better than it was declared.
                return self.trust(basis=(point, "declared"))
            self._read_checks(lookup)
            found = finding(sizes)
        if found.verdict is Verdict.CHECK_FIRST or (found.verdict is Verdict.TRUSTED and is_unseen):
            found = self._checked(offer, point, lookup, found) or found
        if found.verdict is Verdict.TRUSTED:
            ordinary = _at_every_ordinary_alignment(sizes, member.program.sensitivity.alignment)
            return self.trust(
                found.conditions, ordinary == sizes or finding(ordinary) == found, (point, scope)
            )
        self._has_refused |= found.verdict is Verdict.WRONG
        return None

    def is_wrong(self, offer: Offer, point: Point, variant: Variant, lookup: Lookup) -> bool:
        """Whether a check has shown it to be, for calls like this one."""
        request = self._request
        member = request.member(request.domain.config(point))[0]
        found = self._finding(
            offer, point, lookup, request.scope(member, variant), request.sizes_to_check(member)
        )
        return found.verdict is Verdict.WRONG

    def has_no_work(self, lookup: Lookup) -> bool:
        """Whether an empty array or a size of 0 leaves nothing for a search to tell configs apart by."""
        request, call = self._request, self._request.call
        if not (_has_empty_array(call) or _has_zero_count(call)) or request.is_capturing():
            return False
        from tunewell.check.cases import Untelling

        try:
            self._prepared(lookup).verify([request.default])
        except Untelling as cause:
            self.give_up(cause)
            return True
        except (MemoryError, Error):
            pass
        return False

    def give_up(self, cause: Untelling | MemoryError | Error | None) -> None:
        """No check can be made on this call."""
        request, self.is_stuck = self._request, True
        self.close()
        if isinstance(cause, MemoryError):
            warn_once(
                ("starved", request.name), f"{no_room(request, cause)} A config that needs no check runs."
            )
        elif isinstance(cause, Error):
            warn_once(
                ("unchecked", request.name),
                f"No config of {request} can be checked, so only one that needs no check runs. "
                f"{getattr(cause, 'summary', cause)}",
            )
        elif cause:
            self._stays_stuck = _is_settled_by_sizes(request)
            self._stuck_on = frozenset() if self._stays_stuck else cause.conditions
            if request.call.declared and not cause.conditions and not _has_empty_array(request.call):
                warn_once(
                    ("vacuous", request.name),
                    f"No config of {request} changes any output ({', '.join(request.call.declared)}), so "
                    "none can be checked, and the default runs. Check its grid, bounds and arguments.",
                )

    def doubt(self, trust: Trust) -> Doubt | None:
        """What could overturn the answer to this call."""
        arrays, conditions = self._request.call.arrays, trust.conditions | self._stuck_on
        expires = self.is_stuck and not self._stays_stuck
        if not conditions and not expires:
            return None
        # Looking at a device's array on every call would stall the device.
        hosted = {name for name, array in arrays.items() if array.place == HOST}
        on_host = frozenset(each for each in conditions if array_in(each) in hosted)
        return Doubt(on_host, expires or on_host != conditions)

    def trust(
        self,
        conditions: frozenset[str] = frozenset(),
        suits_any_alignment: bool = True,
        basis: Hashable = None,
    ) -> Trust:
        if self._has_refused:  # A config that gave way may have done so for this call alone.
            return Trust(conditions, suits_any_alignment=False)
        return Trust(conditions, suits_any_alignment, basis)

    def _finding(self, offer: Offer, point: Point, lookup: Lookup, scope: str, sizes: Sizes) -> Finding:
        self._request.declaration.kinds.learn(self._request.domain.config(point))
        held = (each for each in self._held(offer, point, lookup) if each.scope == scope)
        return verdict(held, sizes, self._holds)

    def _held(self, offer: Offer, point: Point, lookup: Lookup) -> list[Evidence]:
        config = canonical(plain(self._request.domain.config(point)))
        carried = lookup.evidence_of(offer.decision).on(config) if offer.decision else []
        return [*carried, *self._ledger.on(config)]

    def _read_checks(self, lookup: Lookup) -> None:
        """Other processes may have made the check that is needed."""
        if not self._has_read_checks:
            self._has_read_checks = True
            for layer in lookup.catalog.layers:
                for record in layer.measurements(self._request.name, self._request.device, NO_PROBLEM):
                    for evidence in evidence_in(record):
                        self._ledger.add(evidence)

    def _holds(self, condition: str) -> bool:
        from tunewell.check.conditions import holds

        if (array := self._request.call.arrays.get(array_in(condition))) is None:
            return False
        if array.place == HOST:
            return holds(condition, array.given)
        return self._request.is_capturing() or (is_tensor(array.given) and holds(condition, array.given))

    def _checked(self, offer: Offer, point: Point, lookup: Lookup, earlier: Finding) -> Finding | None:
        """None if no check can be made."""
        request = self._request
        self.is_stuck = self.is_stuck or request.is_capturing()
        if self.is_stuck or (self._failed_checks >= _MOST_FAILED_CHECKS and point != request.default):
            return None
        from tunewell.check.cases import Untelling

        try:
            trials = self._prepared(lookup)
            trials.verify([point])
            trials.confirm(point, again=False)
            if self._is_the_calls_fault(trials, point):
                self.give_up(None)  # The default will run, and raise the error that the caller needs to see.
                return None
        except TuningError:
            raise
        except (Untelling, MemoryError, Error) as cause:
            self.give_up(cause)
            return None
        outcome = trials.results.get(point)
        if (failure := trials.unrecorded.get(point)) and failure.status == "slow_compile":
            self.give_up(Error(failure.reason))
            return None
        if not trials.has_passed(point) and (outcome is None or outcome.status == "compile_error"):
            self.give_up(MemoryError() if outcome is None else Error(str(outcome.notes["reason"])))
            return None
        count("checks")
        self._ledger.add(evidence := trials.evidence(point))
        if evidence.passed:
            if earlier.verdict is not Verdict.TRUSTED:
                self._store(evidence, offer, lookup, None)
            return Finding(Verdict.TRUSTED, frozenset(evidence.conditions))
        assert outcome is not None
        self._failed_checks += 1
        self._store(evidence, offer, lookup, outcome)
        warn_once(
            ("failed", request.name),
            f"{describe(evidence.config)} fails its check for {request}: {outcome.notes['reason']}. Another "
            "config runs for such calls. Correct the kernel, or say in `where` what this config needs.",
        )
        return Finding(Verdict.WRONG)

    def _is_the_calls_fault(self, trials: Trials, point: Point) -> bool:
        """Whether the default fails on these arguments too, which then say nothing against this config."""

        def is_defeated(point: Point) -> bool:
            status = trials.results[point].status if point in trials.results else None
            # A kernel and its reference may well treat NaN differently.
            return status in _CANNOT_RUN or (status == "wrong_result" and not trials.judge.has_finite_inputs)

        if not is_defeated(point) or trials.baseline is not None:
            return False
        if (default := self._request.default) not in trials.results:
            trials.verify([default])
        return is_defeated(default)

    def _prepared(self, lookup: Lookup) -> Trials:
        from tunewell.runtime.trials import Trials

        request = self._request
        if self._trials is None:
            request.finish_earlier_work()
            self._trials = self.enter_context(
                Trials(request, shipped_first=bool(lookup.catalog.bundles), is_search=False)
            )
            self.callback(setattr, self, "_trials", None)
        trials = self._trials
        if trials.judge.needs_baseline:
            failed = {canonical(each.config) for each in latest(lookup.here) if each.status != "ok"}
            usable = (each for each in rungs.default(request) if canonical(each.config) not in failed)
            for offer, _ in zip(usable, range(_MOST_BASELINES), strict=False):
                if (point := request.domain.valid_point(offer.config)) is not None:
                    trials.verify([point])
                    if (lack := trials.unrecorded.get(point)) and lack.status == "no_compiler":
                        raise Error(f"The default, to compare with, cannot be built. {lack.reason}")
                    if not trials.judge.needs_baseline:
                        break
        return trials

    def _store(self, evidence: Evidence, offer: Offer, lookup: Lookup, failure: Measurement | None) -> None:
        """Under no problem, so that every problem finds it in one place."""
        request = self._request
        notes = {
            "stage": "check",
            "checked": request.declaration.standard.against,
            "scope": evidence.scope,
            "sizes": evidence.sizes,
            "for": offer.decision.problem if offer.decision else request.problem,
            **({"conditions": evidence.conditions} if evidence.conditions else {}),
            **({"tuned_ms": offer.time_ms} if offer.time_ms else {}),
            **({"reason": failure.notes["reason"]} if failure else {}),
        }
        subject = request.name, request.device, request.declaration.build, NO_PROBLEM
        status = failure.status if failure else "ok"
        lookup.catalog.store.add(
            [Measurement(*subject, evidence.config, status, taken=evidence.taken, notes=notes)]
        )


def no_room(request: Request, cause: MemoryError) -> str:
    quoted = f" ({cause})" if str(cause) else ""
    return (
        f"There is not enough memory to tune or check {request}{quoted}. That needs copies of the arrays "
        "that it writes. Mark inputs as such (`const`, or `outputs=`), or tune a smaller problem."
    )


def _is_settled_by_sizes(request: Request) -> bool:
    """Whether no other data could make such a call do work."""
    call, sensitivity = request.call, request.declaration.sensitivity
    if sensitivity.sees_extents and _has_empty_array(call):
        return True
    is_plain = not (sensitivity.is_opaque or call.launching) and all(
        each.is_float for each in call.arrays.values()
    )
    return is_plain and _has_zero_count(call)


def _has_empty_array(call: Call) -> bool:
    return not all(each.size for each in call.arrays.values())


def _has_zero_count(call: Call) -> bool:
    return any(
        (type(each) is int or isinstance(each, np.integer)) and not each for each in call.named.values()
    )


def _at_every_ordinary_alignment(sizes: Sizes, widest: int) -> Sizes:
    ordinary = [each for each in (16, 32, 64) if each <= widest]
    return {
        name: ordinary if name.endswith(ALIGNMENT) and min(values) >= ORDINARY_ALIGNMENT else values
        for name, values in sizes.items()
    }
