"""How a call finds its config in each mode."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

from tunewell.catalog.layers import Layer
from tunewell.core.errors import BuildError, Error, warn_once
from tunewell.core.pytorch import random_state_kept
from tunewell.core.records import Measurement, Trial, canonical, describe, latest
from tunewell.runtime import rungs
from tunewell.runtime.checker import Checker, no_room
from tunewell.runtime.choosing import Choice, Chooser
from tunewell.runtime.decision import Decision
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.request import Request
from tunewell.runtime.rungs import Offer

_PATIENCE = 600.0  # Seconds to wait for another's search, beyond `seconds`.

_retuned: set[tuple[str, object]] = set()


class Resolution:
    """`lookup` is what is known of the problem. It is replaced whenever the databases may have changed."""

    def __init__(self, request: Request, lookup: Lookup | None = None, will_run: bool = True) -> None:
        self.request, self.lookup = request, lookup or Lookup(request)
        self.searched = False
        self._measured: Sequence[Measurement] | None = None
        self._details: Mapping[str, str] = {}  # Of this search's failures, by config.
        self._failures: list[Error] = []
        self._checker = Checker(request, will_run)

    def choose(self) -> Choice:
        with self._checker as checker:
            choice = self._known() or self._unknown()
        doubt = checker.doubt(choice.trust)
        is_passing = checker.is_stuck and self.request.is_capturing()
        return choice._replace(doubt=doubt, is_lasting=choice.is_lasting and not is_passing)

    def _unknown(self) -> Choice:
        request, mode = self.request, self.request.options.mode
        if mode == "strict":
            if self._checker.has_no_work(self.lookup) and (choice := self._chooser().unchecked()):
                return choice
            from tunewell.runtime.missing import not_tuned

            raise not_tuned(request, self.lookup, self._failures)
        is_capturing = request.is_capturing()
        if mode != "serve" and not is_capturing:
            try:
                if self.lookup.is_starved:
                    raise MemoryError
                return self._inherit() or self._tune_once()
            except MemoryError as error:
                self.lookup.is_starved = True
                self._checker.give_up(error)
        from tunewell.runtime.missing import report_miss

        try:
            choice = self._chooser().guess()
        except Error:
            report_miss(request, "")  # Nothing can run, so this is the miss that most needs tuning.
            raise
        report_miss(request, choice.offer.origin)
        return choice._replace(is_lasting=not is_capturing)

    def tune(self) -> Choice:
        """Measure afresh, whatever the mode."""
        if self.request.is_capturing():
            raise Error(
                f"{self.request} cannot be tuned while a graph is being captured. Tune it beforehand."
            )
        try:
            with self._checker, self._pending():
                return self._search(afresh=True)
        except MemoryError as error:
            raise Error(no_room(self.request, error)) from error

    def foresee(self) -> Offer | None:
        """What `choose` would answer, short of building, checking or noting anything, if it would."""
        if choice := self._known(dry=True):
            return choice.offer
        chooser = Chooser(self.request, self.lookup)
        if self.request.options.mode == "serve":
            return chooser.guess().offer
        return next(self._inheritable(chooser), None)

    def decision(self, choice: Choice) -> Decision:
        offer, domain, lookup = choice.offer, self.request.domain, self.lookup
        record = offer.decision if offer.origin in ("stored", "tuned") else None
        measured = self._measured
        if measured is None and record:
            held = [each for layer in lookup.catalog.layers for each in lookup.measurements(layer)]
            measured = latest(each for each in held if each.build == record.build)
        trials = []
        for each in measured or ():
            config = (
                dict(each.config) if (point := domain.point(each.config)) is None else domain.config(point)
            )
            trials.append(
                Trial(
                    config,
                    each.status,
                    each.time_ms,
                    self._details.get(canonical(each.config)) or each.notes.get("reason"),
                )
            )
        stopped = record.note("stopped", str) or None if record else None
        default_ms = record.default[1] if record and record.default else None
        return Decision(
            domain.config(choice.point), offer.origin, offer.time_ms, offer.path, trials, stopped, default_ms
        )

    def _known(self, dry: bool = False) -> Choice | None:
        """The `stored` rung, or in `retune` what this process has found."""
        request, lookup = self.request, self.lookup
        mode, layers = request.options.mode, lookup.catalog.layers
        if mode == "retune":
            layers = [lookup.catalog.store] if self._retune_mark in _retuned else []
        chooser = Chooser(request, lookup) if dry else self._chooser()
        self._failures = chooser.failures
        # The compiler has changed under a decision whose config no longer builds, so a new search is due.
        offers = itertools.takewhile(
            lambda _: mode != "tune" or not any(isinstance(each, BuildError) for each in chooser.failures),
            filter(self._stands, rungs.stored(lookup, layers)),
        )
        choice = chooser.first(offers)
        if choice and mode == "retune" and choice.offer.origin == "stored":
            return choice._replace(offer=choice.offer._replace(origin="tuned"))
        return choice

    def _chooser(self) -> Chooser:
        return Chooser(self.request, self.lookup, self._checker)

    def _stands(self, offer: Offer) -> bool:
        """Where tuning is allowed, a decision whose winner has since failed a search is not kept."""
        assert offer.decision is not None
        is_harmful = self.lookup.harm.rules_out(canonical(offer.decision.config), self.request.sizes)
        return self.request.options.mode != "tune" or not is_harmful

    def _inheritable(self, chooser: Chooser) -> Iterator[Offer]:
        options = self.request.options
        if options.inherit and options.mode == "tune":
            yield from (
                offer
                for offer, _ in itertools.islice(chooser.valid(rungs.inherited(self.request, self.lookup)), 1)
            )

    def _inherit(self) -> Choice | None:
        chooser = self._chooser()
        return chooser.first(self._inheritable(chooser))

    def _tune_once(self) -> Choice:
        with self._pending():
            self.lookup = Lookup(self.request)
            if choice := self._known():  # Another thread or process has done it meanwhile.
                return choice
            store = self.lookup.catalog.store
            in_the_way = next(rungs.stored(self.lookup, [store]), None)
            # A winner that merely does not suit these arguments stays, for the rest of its bucket.
            is_spoilt = in_the_way is not None and (
                not self._stands(in_the_way) or self.request.domain.valid_point(in_the_way.config) is not None
            )
            return self._search(afresh=is_spoilt or self.request.options.mode == "retune")

    def _pending(self) -> AbstractContextManager[None]:
        self.request.finish_earlier_work()
        return self.request.catalog.store.pending(
            self.request.key, _PATIENCE + (self.request.options.seconds or 0)
        )

    def _search(self, afresh: bool) -> Choice:
        from tunewell.check.cases import Untelling
        from tunewell.runtime.tuning import search

        request, store = self.request, self.request.catalog.store
        self._checker.close()
        try:
            own, standing, self._measured, self._details = search(self._for_trials(), self.lookup, afresh)
        except Untelling as untelling:
            self._checker.give_up(untelling)
            if choice := (chooser := self._chooser()).unchecked():
                return choice
            raise chooser.nothing_runs() from None
        self.lookup, self.searched = Lookup(request), True
        if request.options.mode == "retune":
            _retuned.add(self._retune_mark)
        if afresh:
            self._warn_if_shadowed(request.catalog.application, own.config)
        chooser = self._chooser()
        # When processes race, all adopt the first decision. A bucket's may not suit these arguments.
        offers = [Offer(each.config, "tuned", store.path, each.time_ms, each) for each in (standing, own)]
        # A search on what `inputs` made has not seen these arguments, so its winner may fail on them.
        others = itertools.chain(rungs.stored(self.lookup, [store]), rungs.default(request))
        if choice := chooser.first(itertools.chain(offers, others)):
            return choice
        raise chooser.nothing_runs()

    def _for_trials(self) -> Request:
        """The call that a search runs on: this one, or with `tune_on_inputs` one that `inputs` makes."""
        request = self.request
        callbacks = request.declaration.callbacks
        if not callbacks.tune_on_inputs or callbacks.inputs is None or request.is_from_inputs:
            return request
        with random_state_kept():
            made = Request(request.declaration, tuple(callbacks.inputs(dict(request.actual))), {})
        if made.key != request.key:
            raise Error(
                f"For {request} on {request.device}, `inputs` made {made} on {made.device}. Correct it."
            )
        return made

    @property
    def _retune_mark(self) -> tuple[str, object]:
        return self.request.key, self.request.catalog.store.path

    def _warn_if_shadowed(self, layers: Sequence[Layer], config: dict[str, object]) -> None:
        if (
            offer := next(rungs.stored(self.lookup, layers), None)
        ) and offer.path != self.request.catalog.store.path:
            warn_once(
                ("shadowed", self.request.key, offer.path),
                f"{self.request} was tuned to {describe(config)}, but {offer.path} comes first in "
                f"`databases` and shadows that with {describe(offer.config)}. Merge the new result into it, "
                "or stop using it.",
            )
