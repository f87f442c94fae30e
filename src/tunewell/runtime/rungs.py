"""The rungs: each offers configs for a call, best first. Whether one can be used is decided elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tunewell.catalog.layers import Layer
from tunewell.core.device import label_names
from tunewell.core.domain import Rivals
from tunewell.core.records import Config, Measurement, StoredDecision, canonical, latest, plain
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.request import Request

_MOST_NEIGHBOURS = 1000  # on one device
_NEIGHBOURS_WITH_RUNNERS_UP = 3
_MOST_IN_ORDER = 4096


class Offer(NamedTuple):
    config: Config  # in its stored form
    origin: str
    path: Path | None = None
    time_ms: float | None = None
    decision: StoredDecision | None = None
    is_bundled: bool = False


def stored(lookup: Lookup, layers: Sequence[Layer]) -> Iterator[Offer]:
    """Each exact decision, and after it the other configs that its search found to work."""
    for layer in layers:
        for decision in lookup.decisions(layer):
            if lookup.is_exact(layer, decision):
                offer = Offer(
                    decision.config, "stored", layer.path, decision.time_ms, decision, lookup.is_bundle(layer)
                )
                yield offer
                measured = [each for other in lookup.catalog.layers for each in lookup.measurements(other)]
                for config, time_ms in _runners_up(decision, measured):
                    yield offer._replace(config=config, time_ms=time_ms)


def inherited(request: Request, lookup: Lookup) -> Iterator[Offer]:
    """The same problem on this device, under another build or space, or under a label that fits it."""
    found = [
        (layer, decision)
        for layer in lookup.catalog.layers
        for decision in lookup.decisions(layer, on_any_device=True)
        if label_names(decision.device, request.device) and not lookup.is_exact(layer, decision)
    ]
    for layer, decision in found:
        yield Offer(decision.config, "inherited", layer.path, decision=decision)
    for layer, decision in found:
        for config, _ in _runners_up(decision, lookup.measurements(layer, decision.device)):
            yield Offer(config, "inherited", layer.path, decision=decision)


def predicted(request: Request) -> Iterator[Offer]:
    from tunewell.runtime.predicting import abstention, models_for, ranking

    for path, model in models_for(request):
        if abstention(request, model) is None:
            return (Offer(config, "predicted", path) for config in ranking(request, model))
    return iter(())


def nearest(request: Request) -> Iterator[Offer]:
    from tunewell.runtime.neighbourhood import Neighbourhood

    for neighbours in Neighbourhood(request).by_device():
        for rank, (layer, decision) in enumerate(itertools.islice(neighbours, _MOST_NEIGHBOURS)):
            yield Offer(decision.config, "nearest", layer.path, decision=decision)
            if rank < _NEIGHBOURS_WITH_RUNNERS_UP:
                measured = layer.measurements(request.name, decision.device, decision.problem)
                for config, _ in _runners_up(decision, measured):
                    yield Offer(config, "nearest", layer.path, decision=decision)


def default(request: Request) -> Iterator[Offer]:
    """The default, then the rest of the space, in case that does not build or is known to be wrong."""
    import random

    domain = request.domain
    yield Offer(plain(domain.config(request.default)), "default")
    points = domain.listing(_MOST_IN_ORDER) or domain.sample(_MOST_IN_ORDER, random.Random(0))
    for point in [*(domain.defaults() if isinstance(domain, Rivals) else ()), *points]:
        yield Offer(plain(domain.config(point)), "default")


def _runners_up(decision: StoredDecision, measured: Sequence[Measurement]) -> Iterator[tuple[Config, float]]:
    tried = latest(each for each in measured if each.build == decision.build)
    timed = [(each.config, each.time_ms) for each in tried if each.status == "ok" and each.time_ms]
    # A file of decisions alone still names some that work.
    known = {canonical(each.config) for each in tried}
    timed += [pair for pair in decision.alternatives if canonical(pair[0]) not in known]
    winner = canonical(decision.config)
    return (
        pair
        for pair in sorted(timed, key=lambda pair: (pair[1], canonical(pair[0])))
        if canonical(pair[0]) != winner
    )
