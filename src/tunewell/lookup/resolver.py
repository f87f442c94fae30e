"""Goes down the rungs, as far as the mode allows, until one offers a config that may run."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tunewell.backends.protocol import Variant
from tunewell.core.domain import Point
from tunewell.core.errors import BuildError, Error, NoCompiler, warn_once
from tunewell.core.records import Config, Measurement, Prior, StoredDecision, describe
from tunewell.lookup import rungs
from tunewell.lookup.history import History
from tunewell.solvers.checker import Answer, Checker
from tunewell.solvers.configs import Configs, Offer

if TYPE_CHECKING:
    from tunewell.check.cases import Untelling

_PATIENCE = 600.0  # Seconds to wait for another's search, beyond `seconds`.
_MOST_FAILED_BUILDS = 64
_MOST_PASSED_OVER = 64  # Where no check can be made, so many offers are searched for one with evidence.
_MOST_SUGGESTIONS_READ = 1000
# How many configs a rung suggests to a search, if more than one.
_SUGGESTED = {rungs.predicted: 3, rungs.predicted_elsewhere: 3}


class Plan(NamedTuple):
    """What the databases can tell a search before it starts."""

    replaces: bool  # Whether its decision takes the place of one that is stored.
    earlier: Sequence[Measurement]  # Trials of this problem and build that need not be made again.
    suggested: Sequence[Config]  # The guesses of the lower rungs, which are tried first.
    priors: Callable[[], Sequence[Prior]]  # What searches of related problems measured.
    compiled: Callable[[], Sequence[Config]] = list  # The configs whose binaries those searches have left.
    added: Sequence[Point] = ()  # What the space has gained since a search of this problem finished.


def plan_for(configs: Configs, history: History, afresh: bool = False) -> Plan:
    from tunewell.lookup.neighbours import Neighbourhood

    catalog, build = history.catalog, configs.declaration.build
    sensitivity = configs.declaration.sensitivity
    configs.default  # noqa: B018 - an empty space is reported before any work
    suggested = []
    for rung in *rungs.GUESSING, rungs.predicted_elsewhere:
        offers = rungs.valid(
            itertools.islice(rung(configs, history), _MOST_SUGGESTIONS_READ), configs, history
        )
        suggested += [offer.config for offer, _ in itertools.islice(offers, _SUGGESTED.get(rung, 1))]
    earlier = [] if afresh else [each for each in history.trials(catalog.store) if each.build == build]
    return Plan(
        afresh,
        earlier,
        suggested,
        lambda: Neighbourhood.around(configs, catalog).priors(history.problem),
        lambda: Neighbourhood.around(configs, catalog).compiled(history.problem, sensitivity),
        history.added(configs) if earlier else (),
    )


def plan_after_miss(configs: Configs, history: History) -> Plan:
    """For a call that no stored decision has answered, though one may be in the way."""
    is_retuning = history.catalog.options.mode == "retune"
    if not (offer := next(rungs.stored(history, [history.catalog.store]), None)):
        return plan_for(configs, history, afresh=is_retuning)
    if offer.decision and rungs.is_too_narrow(offer.decision, configs):
        return plan_for(configs, history, afresh=is_retuning)._replace(replaces=True)
    # A winner that merely does not suit these arguments stays, for the rest of its bucket.
    is_spoilt = (
        not rungs.stands(offer, configs, history) or configs.domain.valid_point(offer.config) is not None
    )
    return plan_for(configs, history, afresh=is_spoilt or is_retuning)


class Resolver(contextlib.ExitStack):
    """For one call. Once it has given a `Plan`, it holds the problem's claim until it is closed."""

    def __init__(self, configs: Configs, history: History, will_run: bool = True) -> None:
        super().__init__()
        self._configs, self._history, self._catalog = configs, history, history.catalog
        self._mode = history.catalog.options.mode
        baselines = functools.partial(rungs.baselines, configs, history)
        self.checker = self.enter_context(Checker(configs, history.catalog, baselines, will_run))
        self._failures: list[Error] = []  # Why offers did not build.
        self.wants_search = False  # Whether its answer is only a guess until a search in the background ends.

    def resolve(self) -> Answer | Plan:
        """A config to run, or the plan of the search that is needed. Raises `NotTuned` in mode `strict`."""
        configs, history = self._configs, self._history
        if answer := self._decided():
            return answer
        if self._mode == "strict":
            if self.checker.has_no_work() and (answer := self._unchecked()):
                return answer
            from tunewell.lookup.misses import report_miss
            from tunewell.lookup.preview import not_tuned

            report_miss(configs, self._catalog, "")
            raise not_tuned(configs, history, self._failures)
        if self._mode == "serve" or configs.call.place.is_capturing():
            return self._missed()
        if history.is_starved:
            return self.without_search(MemoryError())
        if answer := self._first(rungs.stand_in(configs, history)):
            return answer
        if self._mode == "background":
            self.wants_search = True
            return self._missed()
        self._claim()
        if answer := self._decided():  # Another thread or process has done it meanwhile.
            return answer
        self.checker.close()  # The search needs the room that its copies take.
        return plan_after_miss(configs, history)

    def plan_afresh(self) -> Plan:
        """For a search that replaces whatever is stored, in any mode."""
        if self._configs.call.place.is_capturing():
            raise Error(
                f"{self._configs} cannot be tuned while a graph is being captured. Tune it beforehand."
            )
        self._claim()
        return plan_for(self._configs, self._history, afresh=True)

    def after_search(self, plan: Plan, decisions: Sequence[StoredDecision]) -> Answer:
        """`decisions` are the one that the store now has, and the search's own."""
        configs, history, store = self._configs, self._history, self._catalog.store
        history.forget()
        if self._mode == "retune":
            rungs.retuned.add((configs.key, store.path))
        if plan.replaces:
            self._warn_if_shadowed(decisions[-1].config)
        # When processes race, all adopt the first decision. A bucket's may not suit these arguments.
        offers = [Offer(each.config, "tuned", store.path, each.time_ms, each) for each in decisions]
        # A search on what `inputs` made has not seen these arguments, so its winner may fail on them.
        others = itertools.chain(rungs.stored(history, [store]), rungs.default(configs))
        return self._first(itertools.chain(offers, others)) or self._refuse()

    def without_search(self, cause: Untelling | MemoryError) -> Answer:
        """The search could not be made: nothing tells the configs apart, or its copies do not fit."""
        self.checker.give_up(cause)
        if isinstance(cause, MemoryError):
            self._history.is_starved = True
            return self._missed()
        self._failures = []
        return self._unchecked() or self._refuse()

    def _claim(self) -> None:
        # Earlier work may be waiting for another rank, which in turn must not wait for this claim.
        self._configs.call.place.synchronize()
        patience = _PATIENCE + (self._catalog.options.seconds or 0)
        self.enter_context(self._catalog.store.pending(self._configs.key, patience))
        self._history.forget()

    def _decided(self) -> Answer | None:
        offers = rungs.decided(self._configs, self._history)
        if self._mode in rungs.TUNING_MODES:
            # If a stored winner no longer builds, the compiler has changed and a new search is due.
            offers = itertools.takewhile(lambda _: not self._failed_builds(), offers)
        return self._first(offers)

    def _missed(self) -> Answer:
        from tunewell.lookup.misses import report_miss

        configs, served = self._configs, ""
        try:
            answer = self._guess()
            served = answer.offer.origin
        except Error:
            report_miss(configs, self._catalog, served)  # Nothing can run, so this miss most needs tuning.
            raise
        report_miss(configs, self._catalog, served)
        return answer._replace(is_lasting=not configs.call.place.is_capturing())

    def _guess(self) -> Answer:
        configs, history = self._configs, self._history
        # Other sizes of one bucket mostly take the same config, which then needs no file.
        if history.guess and (answer := self._first([history.guess])):
            return answer
        distrusted, offers = rungs.distrusted(configs, history), rungs.guesses(configs, history)
        best = next(offers)
        answer = self._first(itertools.chain([best], offers), distrusted)
        if answer is None and distrusted:
            answer = self._first(rungs.default(configs))
        answer = answer or self._refuse()
        # The first valid default may depend on the arguments, and is then no answer for the whole bucket.
        if answer.offer is best and not (best.origin == "default" and configs.depends_on_arguments):
            history.guess = best
        return answer

    def _first(self, offers: Iterable[Offer], distrusted: Collection[str] = ()) -> Answer | None:
        """The first valid one that builds and has evidence. If none can get any, the default."""
        checker, unproven, self._failures = self.checker, [], []
        for offer, point in rungs.valid(offers, self._configs, self._history, distrusted):
            variant = self._built(offer, point) if checker.may_pass(offer, point) else None
            if variant and (answer := checker.vet(offer, point, variant)):
                self._stock(offer, point)
                return answer
            if checker.is_stuck:
                unproven.append(offer)
            if self._failed_builds() >= _MOST_FAILED_BUILDS or len(unproven) >= _MOST_PASSED_OVER:
                break
        return self._unchecked(unproven) if unproven else None

    def _stock(self, offer: Offer, point: Point) -> None:
        """A bundle of a decision needs its configs, and those that a server checks them against."""
        if offer.is_guess or offer.decision is None:
            return
        configs, shelf, decision = self._configs, self._catalog.shelf(), offer.decision

        def others() -> Iterator[Point]:
            points = (configs.domain.valid_point(config) for config, _ in decision.alternatives)
            yield from (each for each in points if each is not None and each != configs.default)

        def baselines() -> Iterator[Point]:
            yield configs.default
            yield from itertools.islice(rungs.baselines(configs, self._history), 1)

        configs.stock(baselines(), shelf, for_checks=True)
        configs.stock(itertools.chain([point] if point != configs.default else [], others()), shelf)

    def _unchecked(self, others: Iterable[Offer] = ()) -> Answer | None:
        """For a call that allows no check: the default, unless that does not build or is wrong."""
        in_order = rungs.default(self._configs)
        others = () if self._configs.is_reproducible else others
        offers = rungs.valid(
            itertools.chain([next(in_order)], others, in_order), self._configs, self._history
        )
        for offer, point in itertools.islice(offers, _MOST_FAILED_BUILDS):
            if (variant := self._built(offer, point)) and (
                answer := self.checker.unchecked(offer, point, variant)
            ):
                return answer
        return None

    def _built(self, offer: Offer, point: Point) -> Variant | None:
        configs, config = self._configs, self._configs.domain.config(point)
        try:
            # A guess takes a bundled binary wherever there is one, which saves a server the compile.
            variant = configs.runnable(config, self._catalog, offer.is_bundled or offer.is_guess)
        except (NoCompiler, BuildError) as error:
            self._failures.append(error)
            if isinstance(error, BuildError) and offer.origin == "stored":
                warn_once(
                    ("unbuildable", configs.name),
                    f"The stored config {describe(config)} of {configs} no longer builds, so another is "
                    f"used. {str(error).splitlines()[0] if str(error) else ''}",
                )
            return None
        # A bundle's decision holds under another build only together with its binary.
        is_foreign = (
            offer.origin == "stored" and offer.decision and offer.decision.build != configs.declaration.build
        )
        return None if is_foreign and variant.binary and not variant.is_shipped else variant

    def _failed_builds(self) -> int:
        return sum(isinstance(each, BuildError) for each in self._failures)

    def _refuse(self) -> Answer:
        from tunewell.lookup.misses import nothing_runs

        raise nothing_runs(self._configs, self._catalog, self._failures)

    def _warn_if_shadowed(self, config: Config) -> None:
        offer = next(rungs.stored(self._history, self._catalog.application), None)
        if offer and offer.path != self._catalog.store.path:
            warn_once(
                ("shadowed", self._configs.key, offer.path),
                f"{self._configs} was tuned to {describe(config)}, but {offer.path} comes first in "
                f"`databases` and shadows that with {describe(offer.config)}. Merge the new result into it, "
                "or stop using it.",
            )
