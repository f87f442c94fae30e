"""Why a stored decision is not the one for this call, in words."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunewell.catalog.layers import Layer
from tunewell.core.records import StoredDecision, canonical, describe
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.neighbourhood import Neighbourhood
from tunewell.runtime.request import Request

_MOST_DEVICES, _MOST_ON_A_DEVICE = 8, 5
_PART_OF = {"compiler": "toolchain", "target": "target", "space": "space"}


class NearMiss(NamedTuple):
    path: Path
    decision: StoredDecision
    differences: list[str]


def near_misses(request: Request, lookup: Lookup) -> Iterator[NearMiss]:
    """Decisions for the same problem, then for the closest ones, each with what keeps it from being exact."""
    same = [
        (layer, each)
        for layer in lookup.catalog.layers
        for each in lookup.decisions(layer, on_any_device=True)
    ]
    same.sort(key=lambda pair: pair[1].device != request.device)
    close = (
        (layer, decision)
        for neighbours in itertools.islice(Neighbourhood(request).by_device(), _MOST_DEVICES)
        for layer, decision in itertools.islice(neighbours, _MOST_ON_A_DEVICE)
        if canonical(decision.problem) != canonical(request.problem)
    )
    for layer, decision in itertools.chain(same, close):
        if differences := list(_differences(request, lookup, layer, decision)):
            yield NearMiss(layer.path, decision, differences)


def _differences(request: Request, lookup: Lookup, layer: Layer, decision: StoredDecision) -> Iterator[str]:
    declaration = request.declaration
    if decision.device != request.device:
        yield f"device: {decision.device or 'none named'}, now {request.device}"
    if changed := [
        name
        for name in request.problem | decision.problem
        if _differ(name, decision.problem, request.problem)
    ]:
        then, now = (
            {name: problem[name] for name in changed if name in problem}
            for problem in (decision.problem, request.problem)
        )
        yield f"problem: {describe(then)}, now {describe(now)}"
    parts = [
        part
        for part in decision.build._fields
        if getattr(decision.build, part) != getattr(declaration.build, part)
    ]
    if lookup.is_bundle(layer) and declaration.compiled:
        parts = [part for part in parts if part == "source"]
    if not any(decision.build):
        yield "build: not recorded"
    else:
        for part in [*parts, *(["space"] if decision.space != declaration.space else [])]:
            words = list(dict.fromkeys(_in_words(part, decision.note("about", dict), declaration.about, "")))
            yield from words or [f"{'compiler' if part == 'toolchain' else part}: {_WITHOUT_DETAIL[part]}"]
    if (point := request.domain.point(decision.config)) is None:
        yield "config: not in today's space"
    elif not request.domain.allows(point):
        yield "config: breaks a constraint for these arguments"
    elif lookup.harm.rules_out(canonical(decision.config), request.sizes):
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
