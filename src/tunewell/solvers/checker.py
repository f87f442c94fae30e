"""Lets a config run for a call only if there is evidence for it, and makes a check where there is none."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tunewell.backends.protocol import ORDINARY_ALIGNMENT, Variant
from tunewell.catalog.layers import Catalog
from tunewell.check.evidence import Evidence, Finding, Verdict, array_in, evidence_in, verdict
from tunewell.check.kinds import ALIGNMENT, Sizes
from tunewell.core.arrays import HOST, is_tensor
from tunewell.core.call import Call
from tunewell.core.domain import Point
from tunewell.core.errors import Error, TuningError, warn_once
from tunewell.core.records import NO_PROBLEM, STATUSES, Measurement, canonical, describe
from tunewell.core.state import count
from tunewell.solvers.configs import Configs, Offer, warn_that_it_varies

if TYPE_CHECKING:
    from tunewell.check.cases import Untelling
    from tunewell.measure.executors import Failed
    from tunewell.solvers.examiner import Examiner

_MOST_FAILED_CHECKS, _MOST_WITH_OTHER_BITS = 16, 64  # For one call. After those, only the default is tried.
_MOST_BASELINES = 8
_CANNOT_RUN = ("launch_error", "crash", "timeout")


class Answer(NamedTuple):
    """The config that a call runs, and how far the warm path may reuse that."""

    offer: Offer
    variant: Variant
    is_lasting: bool = True  # False if it must not be remembered at all.
    conditions: frozenset[str] = frozenset()  # It holds only while the data meets these.
    expires: bool = False  # Whether a later call might allow the check that this one did not.
    suits_any_alignment: bool = True  # of those that NumPy gives a new array
    basis: Hashable = None  # Calls with the same one share their evidence. None if another config gave way.
    measured: Sequence[Measurement] | None = None  # The trials, if a search has just found it.

    @property
    def is_doubtful(self) -> bool:
        """Whether a later call's data could overturn it."""
        return bool(self.conditions) or self.expires


class Checker(contextlib.ExitStack):
    """For one call. Its checks share their copies of the arguments, which closing it frees.

    `baselines` gives the configs that others may be compared with, the default first. `will_run` is False
    for a command that only wants to know whether the problem is tuned.
    """

    def __init__(
        self,
        configs: Configs,
        catalog: Catalog,
        baselines: Callable[[], Iterable[Point]],
        will_run: bool = True,
    ) -> None:
        super().__init__()
        self._configs, self._catalog, self._baselines, self._will_run = configs, catalog, baselines, will_run
        self._ledger, self._standard = configs.declaration.ledger, configs.declaration.standard
        self._examiner: Examiner | None = None
        self._has_read_checks = False
        self._failed_checks = self._other_bits = 0
        self._has_refused = False  # Whether a config has been found wrong for this call.
        # Set once a check was needed and none can be made: the fields that every answer then has.
        self._stuck: _Stuck | None = None

    @property
    def is_stuck(self) -> bool:
        return self._stuck is not None

    def may_pass(self, offer: Offer, point: Point) -> bool:
        """False where building the config would be wasted, since it has no evidence and can get none."""
        is_default = point == self._configs.default
        return is_default or self._may_check(point) or any(each.passed for each in self._held(offer, point))

    def vet(self, offer: Offer, point: Point, variant: Variant) -> Answer | None:
        """None if the config must give way."""
        configs, standard = self._configs, self._standard
        solver, is_default = configs.solver(point), point == configs.default
        note = offer.decision.note("reproducible", dict) if offer.decision and configs.is_reproducible else {}
        if note.get("repeats") is False:
            warn_that_it_varies(configs)
        is_unchecked = standard.check is False and not solver.program.runs_in_worker
        if (is_default and standard.against == "default" and not standard.is_lenient) or (
            is_unchecked and (is_default or not configs.is_reproducible)
        ):
            return self._unproven(offer, point, variant, (point, "needs none"))
        scope, sizes = configs.scope(solver, variant), configs.sizes_to_check(solver)
        # No digest sees all that a Python function runs, so its evidence counts once it has passed here.
        is_unseen = (
            self._will_run
            and solver.program.sensitivity.is_opaque
            and (canonical(configs.stored(point)), scope) not in self._ledger.run_here
        )
        needs_check = {Verdict.CHECK_FIRST, Verdict.TRUSTED} if is_unseen else {Verdict.CHECK_FIRST}
        found = self._finding(offer, point, scope, sizes)
        if found.verdict in needs_check:
            if is_default and offer.origin == "default" and not self._has_refused:
                # It runs as it would with no tuner, so it need not earn its place.
                return self._unproven(offer, point, variant, (point, "declared"))
            self._read_checks()
            found = self._finding(offer, point, scope, sizes)
        if found.verdict in needs_check:
            found = self._checked(offer, point, found) or found
        if found.verdict is not Verdict.TRUSTED:
            self._has_refused |= found.verdict is Verdict.WRONG
            return None
        ordinary = _at_every_ordinary_alignment(sizes, solver.program.sensitivity.alignment)
        suits_any = ordinary == sizes or self._finding(offer, point, scope, ordinary) == found
        return self._answer(offer, variant, (point, scope), found.conditions, suits_any)

    def unchecked(self, offer: Offer, point: Point, variant: Variant) -> Answer | None:
        """For a call that allows no check. None if an earlier check has shown the config to be wrong."""
        configs, solver = self._configs, self._configs.solver(point)
        found = self._finding(offer, point, configs.scope(solver, variant), configs.sizes_to_check(solver))
        return None if found.verdict is Verdict.WRONG else self._unproven(offer, point, variant, None)

    def has_no_work(self) -> bool:
        """Whether an empty array or a size of 0 leaves nothing for a search to tell configs apart by."""
        call = self._configs.call
        if not (_has_empty_array(call) or _has_zero_count(call)) or call.place.is_capturing():
            return False
        from tunewell.check.cases import Untelling

        try:
            self._prepared().verify([self._configs.default])
        except Untelling as cause:
            self.give_up(cause)
            return True
        except (MemoryError, Error):
            pass
        return False

    def give_up(self, cause: Untelling | MemoryError | Error | None) -> None:
        """No check can be made on this call."""
        configs, call = self._configs, self._configs.call
        self._stuck = self._stuck or _Stuck(expires=True)
        self.close()
        if isinstance(cause, MemoryError):
            warn_once(
                ("starved", configs.name), f"{no_room(configs, cause)} A config that needs no check runs."
            )
        elif isinstance(cause, Error):
            warn_once(
                ("unchecked", configs.name),
                f"No config of {configs} can be checked, so only one that needs no check runs. "
                f"{getattr(cause, 'summary', cause)}",
            )
        elif cause and call.launching and call.launching.is_irreversible:
            self._stuck = _Stuck(False)
            warn_once(
                ("irreversible", configs.name),
                f"{configs.name} reads and writes through addresses that it loads, so a trial could spoil "
                "your data, and its first config runs untuned. To have it tuned, pass those tensors too and "
                "name them in `restore_value`, or restore them in a `pre_hook`.",
            )
        elif cause:
            self._stuck = _Stuck(False) if _is_settled_by_sizes(configs) else _Stuck(True, cause.conditions)
            if call.declared and not cause.conditions and not _has_empty_array(call):
                warn_once(
                    ("vacuous", configs.name),
                    f"No config of {configs} changes any output ({', '.join(call.declared)}), so "
                    "none can be checked, and the default runs. Check its grid, bounds and arguments.",
                )

    def _unproven(self, offer: Offer, point: Point, variant: Variant, basis: Hashable) -> Answer:
        """The answer for a config that runs without evidence."""
        call = self._configs.calls[self._configs.solver(point)]
        nulls = [name for name, value in call.named.items() if value is None and call.is_for_worker]
        if nulls and offer.origin not in ("stored", "tuned"):  # A search has run those with the same nulls.
            from tunewell.solvers.nulls import require_survival

            require_survival(self._configs, self._catalog, point, variant, nulls)
        return self._answer(offer, variant, basis)

    def _answer(
        self,
        offer: Offer,
        variant: Variant,
        basis: Hashable,
        conditions: frozenset[str] = frozenset(),
        suits_any_alignment: bool = True,
    ) -> Answer:
        if self._has_refused:  # The config that gave way may have done so for this call alone.
            basis, suits_any_alignment = None, False
        call, stuck = self._configs.call, self._stuck or _Stuck(expires=False)
        conditions |= stuck.conditions
        # Testing a device's array on every call would stall the device, so such an answer expires instead.
        hosted = {name for name, array in call.arrays.items() if array.place == HOST} if conditions else ()
        on_host = frozenset(each for each in conditions if array_in(each) in hosted)
        is_lasting = not (self.is_stuck and call.place.is_capturing())
        expires = stuck.expires or on_host != conditions
        return Answer(offer, variant, is_lasting, on_host, expires, suits_any_alignment, basis)

    def _finding(self, offer: Offer, point: Point, scope: str, sizes: Sizes) -> Finding:
        configs, held = self._configs, self._held(offer, point)
        configs.declaration.kinds.learn(configs.domain.config(point), *configs.to_equal)
        return verdict((each for each in held if each.scope == scope), sizes, self._holds, *configs.to_equal)

    def _held(self, offer: Offer, point: Point) -> list[Evidence]:
        """What the offer's decision carries on the config, and what this process knows."""
        config = canonical(self._configs.stored(point))
        carried = evidence_in(offer.decision) if offer.decision else ()
        return [*(each for each in carried if canonical(each.config) == config), *self._ledger.on(config)]

    def _read_checks(self) -> None:
        """Other processes may have made the check that is needed."""
        if not self._has_read_checks:
            self._has_read_checks = True
            for layer in self._catalog.layers:
                for record in layer.measurements(self._configs.name, self._configs.device, NO_PROBLEM):
                    for evidence in evidence_in(record):
                        self._ledger.add(evidence)

    def _holds(self, condition: str) -> bool:
        from tunewell.check.conditions import holds

        if (array := self._configs.call.arrays.get(array_in(condition))) is None:
            return False
        if array.place == HOST:
            return holds(condition, array.given)
        is_capturing = self._configs.call.place.is_capturing()
        return is_capturing or (is_tensor(array.given) and holds(condition, array.given))

    def _may_check(self, point: Point) -> bool:
        is_tired = self._failed_checks >= _MOST_FAILED_CHECKS or self._other_bits >= _MOST_WITH_OTHER_BITS
        return not self.is_stuck and (not is_tired or point == self._configs.default)

    def _checked(self, offer: Offer, point: Point, earlier: Finding) -> Finding | None:
        """Makes a check and stores it. None if none can be made."""
        if self._configs.call.place.is_capturing():
            self.give_up(None)
        if not self._may_check(point) or (examiner := self._examined(point)) is None:
            return None
        count("checks")
        evidence = examiner.evidence(point)
        if point in examiner.with_other_bits and not any(
            each.passed and each.scope == evidence.scope for each in self._held(offer, point)
        ):
            # It has never given the default's bits, so it is not worth a check on each new kind of size.
            evidence = evidence._replace(sizes={})
        self._ledger.add(evidence)
        if evidence.passed:
            if earlier.verdict is not Verdict.TRUSTED:
                self._store(evidence, offer, None)
            return Finding(Verdict.TRUSTED, frozenset(evidence.conditions))
        self._store(evidence, offer, failure := examiner.failures[point])
        if point in examiner.with_other_bits:
            self._other_bits += 1 if examiner.repeats else _MOST_WITH_OTHER_BITS
            return Finding(Verdict.WRONG)
        self._failed_checks += 1
        warn_once(
            ("failed", self._configs.name),
            f"{describe(evidence.config)} fails its check for {self._configs}: {failure.reason}. Another "
            "config runs for such calls. Correct the kernel, or say in `where` what this config needs.",
        )
        return Finding(Verdict.WRONG)

    def _examined(self, point: Point) -> Examiner | None:
        """Gives up, and returns None, if the outcome says nothing about the config."""
        from tunewell.check.cases import Untelling

        cause: Untelling | MemoryError | Error | None
        try:
            examiner = self._prepared()
            examiner.verify([point])
            examiner.confirm(point, again=False)
            if self._is_the_calls_fault(examiner, point):
                cause = None  # The default will run, and raise the error that the caller needs to see.
            elif (status := examiner.status(point)) in ("slow_compile", "compile_error"):
                cause = Error(examiner.failures[point].reason)
            elif status and status not in STATUSES:
                cause = MemoryError()
            else:
                return examiner
        except TuningError:
            raise
        except (Untelling, MemoryError, Error) as error:
            self.give_up(error)
            return None
        self.give_up(cause)
        return None

    def _is_the_calls_fault(self, examiner: Examiner, point: Point) -> bool:
        """Whether the default fails on these arguments too, which then say nothing against this config."""

        def is_defeated(point: Point) -> bool:
            status = examiner.status(point)
            # A kernel and its reference may well treat NaN differently.
            return status in _CANNOT_RUN or (
                status == "wrong_result" and not examiner.judge.has_finite_inputs
            )

        if not is_defeated(point) or examiner.baseline is not None:
            return False
        if examiner.status(default := self._configs.default) not in STATUSES:
            examiner.verify([default])
        return is_defeated(default)

    def _prepared(self) -> Examiner:
        """With its copies made, and a baseline if it needs one."""
        from tunewell.solvers.examiner import Examiner

        if (examiner := self._examiner) is None:
            self._configs.call.place.synchronize()
            examiner = Examiner(self._configs, self._catalog, shipped_first=bool(self._catalog.bundles))
            self._examiner = self.enter_context(examiner)
            self.callback(setattr, self, "_examiner", None)
        for point in (
            itertools.islice(self._baselines(), _MOST_BASELINES) if examiner.judge.needs_baseline else ()
        ):
            examiner.verify([point])
            if examiner.status(point) == "no_compiler":
                raise Error(
                    f"The default, to compare with, cannot be built. {examiner.failures[point].reason}"
                )
            if not examiner.judge.needs_baseline:
                break
        return examiner

    def _store(self, evidence: Evidence, offer: Offer, failure: Failed | None) -> None:
        """A check is stored under no problem, so that every problem finds it in one place."""
        configs = self._configs
        notes = {
            "stage": "check",
            "checked": self._standard.against,
            "standard": self._standard.digest,
            "scope": evidence.scope,
            "sizes": evidence.sizes,
            "for": offer.decision.problem if offer.decision else configs.call.problem,
            **({"conditions": evidence.conditions} if evidence.conditions else {}),
            **({"tuned_ms": offer.time_ms} if offer.time_ms else {}),
            **({"reason": failure.reason} if failure else {}),
            **({"reproducible": True} if configs.is_reproducible else {}),
        }
        subject = configs.name, configs.device, configs.declaration.build, NO_PROBLEM
        status = failure.status if failure else "ok"
        self._catalog.store.add(
            [Measurement(*subject, evidence.config, status, taken=evidence.taken, notes=notes)]
        )


class _Stuck(NamedTuple):
    expires: bool  # False if no call that the warm path takes for this one could be checked either.
    conditions: frozenset[str] = frozenset()  # What about the data kept a check from telling anything.


def no_room(configs: Configs, cause: MemoryError) -> str:
    quoted = f" ({cause})" if str(cause) else ""
    return (
        f"There is not enough memory to tune or check {configs}{quoted}. That needs copies of the arrays "
        "that it writes. Mark inputs as such (`const`, or `outputs=`), or tune a smaller problem."
    )


def _is_settled_by_sizes(configs: Configs) -> bool:
    """Whether no other data could make such a call do work."""
    call, sensitivity = configs.call, configs.declaration.sensitivity
    if sensitivity.sees_extents and _has_empty_array(call):
        return True
    is_plain = not (sensitivity.is_opaque or call.launching)
    return is_plain and all(each.is_float for each in call.arrays.values()) and _has_zero_count(call)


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
