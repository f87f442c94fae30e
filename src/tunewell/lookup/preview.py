"""What a call would be given, and how each stored decision near it differs. Nothing is built or run."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.catalog.layers import Layer
from tunewell.core.domain import Point
from tunewell.core.errors import BuildError, Error, NoCompiler, NotTuned
from tunewell.core.records import StoredDecision, canonical, describe
from tunewell.lookup import rungs
from tunewell.lookup.failed_checks import FailedChecks
from tunewell.lookup.history import History
from tunewell.lookup.misses import nothing_runs, with_bundles_in_mind
from tunewell.lookup.neighbours import Neighbourhood
from tunewell.solvers.configs import Configs, Offer

_MOST_DEVICES, _MOST_ON_A_DEVICE = 8, 5
_PART_OF = {"compiler": "toolchain", "target": "target", "space": "space"}


class NearMiss(NamedTuple):
    path: Path
    decision: StoredDecision
    differences: list[str]


def foreseen(configs: Configs, history: History) -> Offer | None:
    """The offer that a call would take if it passed its check. None if the call would tune or raise."""
    if offer := _first_at_hand(rungs.decided(configs, history), configs, history):
        return offer
    if offer := _first_at_hand(rungs.stand_in(configs, history), configs, history):
        return offer
    is_served = history.catalog.options.mode in ("serve", "background")
    return foreseen_guess(configs, history) if is_served else None


def foreseen_guess(configs: Configs, history: History) -> Offer:
    """What `serve` would run if nothing were stored. It raises as the call would, if that is nothing."""
    offer = _first_at_hand(
        rungs.guesses(configs, history), configs, history, rungs.distrusted(configs, history)
    )
    if offer := offer or _first_at_hand(rungs.default(configs), configs, history):
        return offer
    is_any_valid = any(_not_wrong(rungs.default(configs), configs, history))
    raise nothing_runs(
        configs, history.catalog, [NoCompiler("There is no compiler.")] if is_any_valid else []
    )


def _first_at_hand(
    offers: Iterable[Offer], configs: Configs, history: History, distrusted: Collection[str] = ()
) -> Offer | None:
    shelf, valid = history.catalog.shelf(), _not_wrong(offers, configs, history, distrusted)
    return next(
        (offer for offer, point in valid if configs.is_at_hand(configs.domain.config(point), shelf)), None
    )


def _not_wrong(
    offers: Iterable[Offer], configs: Configs, history: History, distrusted: Collection[str] = ()
) -> Iterator[tuple[Offer, Point]]:
    """The valid ones that neither a search nor a later check has found wrong for such a call."""
    failed = None
    for offer, point in rungs.valid(offers, configs, history, distrusted):
        failed = failed or FailedChecks(configs, history)  # They are read only if there is an offer.
        if not failed.on_this_call(offer.config):
            yield offer, point


def near_misses(configs: Configs, history: History) -> Iterator[NearMiss]:
    """Decisions for the same problem, then for the closest ones, each with what keeps it from being exact."""
    same = [
        (layer, each)
        for layer in history.catalog.layers
        for each in history.decisions(layer, on_any_device=True)
    ]
    same.sort(key=lambda pair: pair[1].device != configs.device)
    close = (
        (layer, decision)
        for neighbours in itertools.islice(
            Neighbourhood.around(configs, history.catalog).by_device(history.problem), _MOST_DEVICES
        )
        for layer, decision in itertools.islice(neighbours, _MOST_ON_A_DEVICE)
        if canonical(decision.problem) != canonical(configs.call.problem)
    )
    failed = FailedChecks(configs, history)
    for layer, decision in itertools.chain(same, close):
        differences = list(_differences(configs, history, layer, decision))
        if failure := failed.on_this_call(decision.config):
            differences.append(f"config: {failure}")
        if differences:
            yield NearMiss(layer.path, decision, differences)


def _differences(configs: Configs, history: History, layer: Layer, decision: StoredDecision) -> Iterator[str]:
    declaration = configs.declaration
    if decision.device != configs.device:
        yield f"device: {decision.device or 'none named'}, now {configs.device}"
    if changed := [
        name
        for name in configs.call.problem | decision.problem
        if _differ(name, decision.problem, configs.call.problem)
    ]:
        then, now = (
            {name: problem[name] for name in changed if name in problem}
            for problem in (decision.problem, configs.call.problem)
        )
        yield f"problem: {describe(then)}, now {describe(now)}"
    parts = [
        part
        for part in decision.build._fields
        if getattr(decision.build, part) != getattr(declaration.build, part)
    ]
    if history.is_bundle(layer) and declaration.compiled:
        parts = [part for part in parts if part == "source"]
    if not any(decision.build):
        yield "build: not recorded"
    else:
        for part in [*parts, *(["space"] if decision.space != declaration.space else [])]:
            words = list(dict.fromkeys(_in_words(part, decision.note("about", dict), declaration.about, "")))
            yield from words or [f"{'compiler' if part == 'toolchain' else part}: {_WITHOUT_DETAIL[part]}"]
    if (point := configs.domain.point(decision.config)) is None:
        yield "config: not in today's space"
    elif not configs.domain.allows(point):
        yield "config: breaks a constraint for these arguments"
    elif history.rules_out(decision.config, configs):
        yield "config: known to be wrong here"


_WITHOUT_DETAIL = {
    "source": "it has changed",
    "target": "the CPU's features differ",
    "toolchain": "its version text differs",
    "space": "it has changed",
}


def _in_words(part: str, then: Mapping[str, Any], now: Mapping[str, Any], whose: str) -> Iterator[str]:
    if "solvers" in now:
        old = _mapping(then.get("solvers"))
        if old and old.keys() != now["solvers"].keys() and part == "space":
            yield f"solvers: {', '.join(old)}, now {', '.join(now['solvers'])}"
        for name in (name for name in now["solvers"] if name in old):
            yield from _in_words(part, _mapping(old[name]), now["solvers"][name], f" of {name}")
        return
    for name in {**now, **then} if then else ():
        if _PART_OF.get(name, "source") != part or not _differ(name, then, now):
            continue
        if name in ("headers", "space"):
            before, after = _mapping(then.get(name)), _mapping(now.get(name))
            for item in (item for item in {**after, **before} if _differ(item, before, after)):
                if name == "space":
                    was, is_now = before.get(item, "absent"), after.get(item, "absent")
                    yield f"space{whose}: {item.strip('()')} was {was}, now {is_now}"
                else:
                    fate = (
                        "is new" if item not in before else "is gone" if item not in after else "has changed"
                    )
                    yield f"source{whose}: the header {item} {fate}"
        elif name in ("text", "constants"):
            yield f"source{whose}: {'its text' if name == 'text' else 'the `constants` function'} has changed"
        else:
            yield f"{name}: {then.get(name) or 'none'}, now {now.get(name) or 'none'}"


def _differ(name: str, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return (name in one, canonical(one.get(name))) != (name in other, canonical(other.get(name)))


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def not_tuned(configs: Configs, history: History, failures: Sequence[Error]) -> NotTuned:
    """The error of mode `strict`, which names the closest entry."""
    message = f"Nothing usable is stored for {configs} on {configs.device}, and the mode is `strict`."
    for failure in failures[:1]:
        is_own = isinstance(failure, BuildError)
        message += f" {failure if is_own else with_bundles_in_mind(configs, history.catalog, failure)}"
    for miss in itertools.islice(near_misses(configs, history), 1):
        message += f" The closest entry, in {miss.path}, differs in {'; '.join(miss.differences)}."
    return NotTuned(
        f"{message} Tune it with `tunewell tune`, or by making this call in mode `tune`. Mode `serve` would "
        "run a likely config."
    )
