"""Goes down the rungs until one offers a config that can be used."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from tunewell.backends.protocol import Variant
from tunewell.core.domain import Point
from tunewell.core.errors import BuildError, Error, NoCompiler, TuningError, warn_once
from tunewell.core.records import canonical, describe
from tunewell.runtime import rungs
from tunewell.runtime.checker import Checker, Trust
from tunewell.runtime.doubts import Doubt
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.request import Request
from tunewell.runtime.rungs import Offer

_MOST_FAILED_BUILDS = 64
_MOST_PASSED_OVER = 64  # Where no check can be made, so many offers are searched for one with evidence.


class Choice(NamedTuple):
    offer: Offer
    point: Point
    variant: Variant
    trust: Trust = Trust()
    is_lasting: bool = True  # Whether the warm path may remember it.
    doubt: Doubt | None = None


class Chooser:
    """With no `checker`, nothing is built, loaded or checked, and a choice has no variant."""

    def __init__(self, request: Request, lookup: Lookup, checker: Checker | None = None) -> None:
        self._request, self._lookup, self._checker = request, lookup, checker
        self.failures: list[Error] = []

    def valid(
        self, offers: Iterable[Offer], distrusted: Collection[str] = ()
    ) -> Iterator[tuple[Offer, Point]]:
        """Those in today's space that meet its constraints here, and that no search found to be wrong."""
        seen = set()
        for offer in offers:
            if (point := self._request.domain.valid_point(offer.config)) is not None and point not in seen:
                seen.add(point)
                text = canonical(offer.config)
                if text not in distrusted and not self._lookup.harm.rules_out(text, self._request.sizes):
                    yield offer, point

    def first(self, offers: Iterable[Offer], distrusted: Collection[str] = ()) -> Choice | None:
        """The first valid one that builds and has evidence. If none can get any, the default."""
        checker, unproven = self._checker, []
        for offer, point in self.valid(offers, distrusted):
            if checker is None or checker.may_pass(offer, point, self._lookup):
                choice = self._built(offer, point)
                if choice and (
                    trust := checker.vet(offer, point, choice.variant, self._lookup) if checker else Trust()
                ):
                    return choice._replace(trust=trust)
            if checker and checker.is_stuck:
                unproven.append(offer)
            failed_builds = sum(isinstance(each, BuildError) for each in self.failures)
            if failed_builds >= _MOST_FAILED_BUILDS or len(unproven) >= _MOST_PASSED_OVER:
                break
        return self.unchecked(unproven) if unproven else None

    def unchecked(self, others: Iterable[Offer] = ()) -> Choice | None:
        """For a call that allows no check: the default, unless that does not build or is wrong."""
        assert self._checker is not None
        in_order = rungs.default(self._request)
        offers = itertools.chain([next(in_order)], others, in_order)
        for offer, point in itertools.islice(self.valid(offers), _MOST_FAILED_BUILDS):
            choice = self._built(offer, point)
            if choice and not self._checker.is_wrong(offer, point, choice.variant, self._lookup):
                return choice._replace(trust=self._checker.trust())
        return None

    def _built(self, offer: Offer, point: Point) -> Choice | None:
        request = self._request
        config = request.domain.config(point)
        if self._checker is None:
            if request.is_at_hand(config):
                return Choice(offer, point, None)  # type: ignore[arg-type]
            self.failures.append(NoCompiler("There is no compiler."))
            return None
        try:
            # A guess takes a bundled binary wherever there is one, which saves a server the compile.
            is_guess = offer.origin not in ("stored", "tuned")
            variant = request.runnable(config, offer.is_bundled or is_guess)
        except NoCompiler as error:
            self.failures.append(error)
            return None
        except BuildError as error:
            self.failures.append(error)
            if offer.origin == "stored":
                warn_once(
                    ("unbuildable", request.name),
                    f"The stored config {describe(config)} of {request} no longer builds, so another is "
                    f"used. {str(error).splitlines()[0] if str(error) else ''}",
                )
            return None
        # A bundle's decision holds under another build only together with its binary.
        is_foreign = (
            offer.origin == "stored" and offer.decision and offer.decision.build != request.declaration.build
        )
        return (
            None
            if is_foreign and variant.binary and not variant.is_shipped
            else Choice(offer, point, variant)
        )

    def guess(self) -> Choice:
        """What `serve` runs when nothing is stored."""
        request, lookup = self._request, self._lookup
        # Other sizes of one bucket mostly take the same config, which then needs no file.
        if (offer := lookup.guess) and (choice := self.first([offer])):
            return choice
        distrusted = self.distrusted()
        offers = itertools.chain.from_iterable(rung() for rung in self.fallbacks())
        best = next(offers)
        choice = self.first(itertools.chain([best], offers), distrusted)
        if choice is None and distrusted:
            choice = self.first(rungs.default(request))
        if choice is None:
            raise self.nothing_runs()
        # The first valid default depends on the arguments, so it is no answer for the whole bucket.
        if choice.offer is best and (best.origin != "default" or request.read.isdisjoint(request.call.named)):
            lookup.guess = best
        return choice

    def fallbacks(self) -> list[Callable[[], Iterable[Offer]]]:
        request, lookup = self._request, self._lookup
        return [
            lambda: rungs.inherited(request, lookup),
            lambda: rungs.predicted(request),
            lambda: rungs.nearest(request),
            lambda: rungs.default(request),
        ]

    def distrusted(self) -> set[str]:
        from tunewell.runtime.neighbourhood import Neighbourhood

        return Neighbourhood(self._request).rejected | self._lookup.reported_wrong

    def nothing_runs(self) -> Error:
        request = self._request
        if not self.failures:
            return TuningError(
                f"Every valid config of {request} is known to be wrong here. Correct the kernel, or if the "
                "check was at fault, correct that and call `.tune()`."
            )
        if broken := [each for each in self.failures if isinstance(each, BuildError)]:
            return TuningError(
                f"No config of {request} builds. Correct the source or its flags. The compiler "
                f"said:\n{broken[0]}"
            )
        return with_bundles_in_mind(request, self.failures[0])


def with_bundles_in_mind(request: Request, missing: Error) -> NoCompiler:
    advice = ""
    for bundle in request.catalog.bundles:
        lacking = ", ".join(bundle.lacking_features())
        build = request.declaration.build
        if lacking:
            cause = f"its binaries need {lacking}, which this CPU lacks"
        elif any(each.build.source == build.source for each in bundle.decisions(request.name)):
            cause = "it has none for these constants and a valid config. Tune this problem, and bundle again"
        else:
            cause = "make it again from today's source"
        advice += f" The bundle {bundle.path} has no usable binary for it: {cause}."
    return NoCompiler(f"{request} cannot be built. {missing}{advice}")
