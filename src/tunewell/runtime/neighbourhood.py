"""Everything that is decided about a kernel, ordered by likeness to the problem and device at hand."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tunewell.catalog.layers import Layer
from tunewell.core.records import Problem, StoredDecision, canonical, is_valid_time, latest
from tunewell.runtime.request import Request

if TYPE_CHECKING:
    from tunewell.selector.nearest import Neighbours
    from tunewell.strategy.protocol import Prior

_MOST_INDEXES = 256
_PRIORS_HERE, _PRIORS_ELSEWHERE, _PRIOR_DEVICES = 8, 2, 12


class Neighbour(NamedTuple):
    layer: Layer
    decision: StoredDecision


class _Index:
    def __init__(self, request: Request, held: list[list[StoredDecision]]) -> None:
        self.held = held
        self.by_device: dict[str, list[Neighbour]] = {}
        self.rejected: dict[tuple[str, str], set[str]] = {}  # by device and source
        self.peaks: dict[str, tuple[float, float]] = {}
        self._searchers: dict[str, Neighbours] = {}
        build = request.declaration.build
        for layer, all_of_them in zip(request.catalog.layers, held, strict=True):
            decisions = sorted(all_of_them, key=lambda each: each.taken, reverse=True)
            for decision in sorted(decisions, key=lambda each: each.build != build):
                self.by_device.setdefault(decision.device, []).append(Neighbour(layer, decision))
                if decision.notes:
                    self._take_notes(decision)

    def _take_notes(self, decision: StoredDecision) -> None:
        if rejected := decision.rejected:
            self.rejected.setdefault((decision.device, decision.build.source), set()).update(
                map(canonical, rejected)
            )
        if len(peaks := decision.note("peaks", list)) == 2 and all(map(is_valid_time, peaks)):
            self.peaks.setdefault(decision.device, (peaks[0], peaks[1]))

    def closest(self, device: str, problem: Problem) -> Iterator[Neighbour]:
        from tunewell.selector.nearest import Neighbours

        neighbours = self.by_device[device]
        if device not in self._searchers:
            self._searchers[device] = Neighbours([each.decision.problem for each in neighbours])
        return (neighbours[position] for position in self._searchers[device].closest(problem))


_indexes: dict[object, _Index] = {}


class Neighbourhood:
    def __init__(self, request: Request) -> None:
        self._request = request
        layers = request.catalog.layers
        name = request.name, request.declaration.build, *(layer.path for layer in layers)
        held = [layer.all_decisions(request.name) for layer in layers]
        if (index := _indexes.get(name)) is None or not all(map(operator.is_, held, index.held)):
            if len(_indexes) >= _MOST_INDEXES:
                _indexes.clear()
            index = _indexes[name] = _Index(request, held)
        self._index = index
        # A config that was wrong for another size is not trusted with a size that nobody has checked.
        self.rejected = index.rejected.get((request.device, request.declaration.build.source), set())

    def by_device(self) -> Iterator[Iterator[Neighbour]]:
        """For each device, from this one to the least like it, its decisions from the closest problem on."""
        request, index = self._request, self._index
        devices = list(index.by_device)
        if devices != [request.device] and devices:
            from tunewell.selector.nearest import devices_by_closeness

            devices = devices_by_closeness(request.device, devices, self._peaks())
        return (index.closest(device, request.problem) for device in devices)

    def priors(self) -> list[Prior]:
        """What searches on other problems, devices and builds measured."""
        request, priors = self._request, []
        own = request.device, request.declaration.build, canonical(request.problem)
        seen = {own}
        for rank, neighbours in enumerate(itertools.islice(self.by_device(), _PRIOR_DEVICES)):
            for layer, decision in itertools.islice(neighbours, _PRIORS_ELSEWHERE if rank else _PRIORS_HERE):
                if (task := (decision.device, decision.build, canonical(decision.problem))) not in seen:
                    seen.add(task)
                    measured = layer.measurements(request.name, decision.device, decision.problem)
                    trials = latest(each for each in measured if each.build == decision.build)
                    prior = [
                        (each.config, each.time_ms) for each in trials if each.time_ms or each.status != "ok"
                    ]
                    priors.append(prior or [(decision.config, decision.time_ms or 1.0)])
        return list(priors)

    def _peaks(self) -> dict[str, tuple[float, float]]:
        from tunewell.core.device import device_of_key
        from tunewell.measure.peaks import PeakCache, headline

        request = self._request
        cache = PeakCache(request.options.home, request.probes())
        keys = [
            key
            for key in (request.device, *self._index.by_device)
            if (part := device_of_key(key)) and part.runtime == request.part.runtime
        ]
        return self._index.peaks | {key: headline(peaks) for key in keys if (peaks := cache.known(key))}
