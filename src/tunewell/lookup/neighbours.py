"""Everything that is decided about a kernel, ordered by likeness to the problem and device at hand."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tunewell.backends.protocol import Sensitivity
from tunewell.catalog.layers import Catalog, Layer
from tunewell.core.device import device_of_key
from tunewell.core.records import (
    Build,
    Config,
    Prior,
    Problem,
    StoredDecision,
    canonical,
    is_valid_time,
    latest,
)
from tunewell.solvers.configs import Configs
from tunewell.store.protocol import Listing, preferred_first

if TYPE_CHECKING:
    from tunewell.selector.nearest import Neighbours

_MOST_INDEXES = 256
_MOST_READ = 2048
_PRIORS_HERE, _PRIORS_ELSEWHERE, _PRIOR_DEVICES = 8, 2, 12


class Neighbour(NamedTuple):
    layer: Layer
    decision: StoredDecision


class _Index:
    """One kernel's problems in all layers. A decision is read when it is met."""

    def __init__(self, layers: Sequence[Layer], listings: list[Listing], kernel: str, build: Build) -> None:
        self.listings, self._kernel, self._build = listings, kernel, build
        self.devices = list(dict.fromkeys(device for listing in listings for device in listing.problems))
        self.rejected: dict[tuple[str, str], set[str]] = {}  # by device and source
        self.peaks: dict[str, tuple[float, float]] = {}
        self._searchers: dict[str, Neighbours] = {}
        self._readers = list(map(self._reader, layers, listings))
        for listing in listings:
            for decision in listing.noted:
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

        if device not in self._searchers:
            problems = (listing.problems.get(device, ()) for listing in self.listings)
            self._searchers[device] = Neighbours(list(itertools.chain.from_iterable(problems)))
        for position in self._searchers[device].closest(problem):
            for listing, read in zip(self.listings, self._readers, strict=True):
                if position < (count := len(listing.problems.get(device, ()))):
                    yield from read(device, position)
                    break
                position -= count

    def renew(self, layers: Sequence[Layer], listings: list[Listing]) -> bool:
        """False if these differ from its own. A layer that was listed again may have other winners."""
        if listings != self.listings:
            return False
        for at, (layer, listing) in enumerate(zip(layers, listings, strict=True)):
            if listing is not self.listings[at]:
                self._readers[at] = self._reader(layer, listing)
        self.listings = listings
        return True

    def _reader(self, layer: Layer, listing: Listing) -> Callable[[str, int], list[Neighbour]]:
        # A method would make a cycle, which keeps an outdated index in memory long after its last use.
        read = functools.partial(_neighbours_at, layer, self._kernel, self._build, listing)
        return functools.lru_cache(_MOST_READ)(read)


def _neighbours_at(
    layer: Layer, kernel: str, build: Build, listing: Listing, device: str, position: int
) -> list[Neighbour]:
    found = layer.decisions(kernel, device, listing.problems[device][position])
    return [Neighbour(layer, each) for each in preferred_first(found, build)]


_indexes: dict[object, _Index] = {}


class Neighbourhood:
    """Of one kernel, seen from one device and build. `peaks` gives what is known here of some devices."""

    def __init__(
        self,
        catalog: Catalog,
        kernel: str,
        device: str,
        build: Build,
        peaks: Callable[[Sequence[str]], Mapping[str, tuple[float, float]]] = lambda devices: {},
    ) -> None:
        self._kernel, self._device, self._build, self._peaks = kernel, device, build, peaks
        name = kernel, build, *(layer.path for layer in catalog.layers)
        listings = [layer.listing(kernel, build) for layer in catalog.layers]
        if (index := _indexes.get(name)) is None or not index.renew(catalog.layers, listings):
            if len(_indexes) >= _MOST_INDEXES:
                _indexes.clear()
            index = _indexes[name] = _Index(catalog.layers, listings, kernel, build)
        self._index = index
        # A config that was wrong for another size is not trusted with a size that nobody has checked.
        self.rejected = index.rejected.get((device, build.source), set())

    @classmethod
    def around(cls, configs: Configs, catalog: Catalog) -> Neighbourhood:
        peaks = functools.partial(_peaks_in_home, configs, catalog)
        return cls(catalog, configs.name, configs.device, configs.declaration.build, peaks)

    def by_device(self, problem: Problem) -> Iterator[Iterator[Neighbour]]:
        """For each device, from this one to the least like it, its decisions from the closest problem on."""
        devices = list(self._index.devices)
        if devices != [self._device] and devices:
            from tunewell.selector.nearest import devices_by_closeness

            peaks = {**self._index.peaks, **self._peaks([self._device, *devices])}
            devices = devices_by_closeness(self._device, devices, peaks)
        return (self._index.closest(device, problem) for device in devices)

    def related(self, problem: Problem) -> Iterator[Neighbour]:
        """The decisions whose searches say most about this one: of other problems, devices and builds."""
        seen = {(self._device, self._build, canonical(problem))}
        for rank, neighbours in enumerate(itertools.islice(self.by_device(problem), _PRIOR_DEVICES)):
            for layer, decision in itertools.islice(neighbours, _PRIORS_ELSEWHERE if rank else _PRIORS_HERE):
                if (task := (decision.device, decision.build, canonical(decision.problem))) not in seen:
                    seen.add(task)
                    yield Neighbour(layer, decision)

    def priors(self, problem: Problem) -> list[Prior]:
        """What those searches measured."""
        priors: list[Prior] = []
        for layer, decision in self.related(problem):
            measured = layer.measurements(self._kernel, decision.device, decision.problem)
            trials = latest(each for each in measured if each.build == decision.build)
            prior = [(each.config, each.time_ms) for each in trials if each.time_ms or each.status != "ok"]
            priors.append(prior or [(decision.config, decision.time_ms or 1.0)])
        return priors

    def compiled(self, problem: Problem, sensitivity: Sensitivity) -> list[Config]:
        """What those searches tried with the code that this problem gets, so that a cache should hold it."""

        def code_of(problem: Problem) -> Problem:
            # Text names a dtype or a layout, which gets code of its own.
            return {
                name: value
                for name, value in problem.items()
                if sensitivity.reads_problem or name in sensitivity.specialised or isinstance(value, str)
            }

        wanted = self._device, self._build, code_of(problem)
        return [
            each.config
            for layer, decision in self.related(problem)
            if (decision.device, decision.build, code_of(decision.problem)) == wanted
            for each in layer.measurements(self._kernel, decision.device, decision.problem)
            if each.build == self._build
        ]


def _peaks_in_home(
    configs: Configs, catalog: Catalog, devices: Sequence[str]
) -> dict[str, tuple[float, float]]:
    from tunewell.measure.peaks import PeakCache, headline

    cache, runtime = (
        PeakCache(catalog.options.home, configs.program.probes(configs.call)),
        configs.call.place.device.runtime,
    )
    alike = [key for key in devices if (device := device_of_key(key)) and device.runtime == runtime]
    return {key: headline(peaks) for key in alike if (peaks := cache.known(key))}
