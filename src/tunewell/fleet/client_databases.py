"""The client's databases: what an assignment takes along from them, and where its results go."""

from __future__ import annotations

import functools
import itertools
import re
import time
from collections.abc import Iterator, Sequence

from tunewell.catalog.layers import Layer
from tunewell.catalog.open import open_store
from tunewell.core.records import Measurement, Problem, StoredDecision, canonical, latest
from tunewell.fleet.messages import Done, packed
from tunewell.runtime.offline import Decided
from tunewell.selector.nearest import Neighbours, devices_by_closeness
from tunewell.solvers.declaration import Declaration
from tunewell.store.codec import Record

_PRIORS_HERE, _PRIORS_ELSEWHERE, _PRIOR_DEVICES = 8, 2, 12
_MOST_PRIORS_KEPT = 512
_MOST_SCANNED = 20_000
_MOST_FORMS = 32
_INDEX_LIFE = 20  # An index may lag for this many times what it cost to make.


class ClientDatabases:
    """For one kernel."""

    def __init__(self, declaration: Declaration, again: bool) -> None:
        self._name, self._key, self._again = declaration.name, declaration.keying.names, again
        self.catalog = declaration.catalog()
        self.options = self.catalog.options
        self.catalog.store.require_sound()
        self._runs: set[str] = set()  # Those of this command.
        self._decided: dict[str, _DeviceDecisions] = {}  # by device
        self._forms: dict[str, dict[str, Problem]] = {}  # by device
        self._prior = functools.lru_cache(_MOST_PRIORS_KEPT)(self._read_prior)
        self._closest_devices = functools.lru_cache(None)(self._rank_devices)
        for layer in self.catalog.layers:
            for decision in layer.decisions(self._name):
                self._decided.setdefault(decision.device, _DeviceDecisions()).entries.append(
                    (layer, decision)
                )

    def records(self, device: str, problem: Problem) -> list[Record]:
        """Of this bucketed problem, the decisions first and in order of priority."""
        layers, spelt = self.catalog.layers, self._spellings(device, problem)
        found: list[Record] = []
        for read in Layer.decisions, Layer.measurements:
            for layer, each in itertools.product(layers, spelt):
                found += read(layer, self._name, device, each)
        return [each for each in found if each.run in self._runs] if self._again else found

    def priors(self, device: str, problem: Problem, is_large: bool) -> list[bytes]:
        """What was found for the closest problems. A space that is tried in full needs only one winner."""
        own, priors = set(map(canonical, self._spellings(device, problem))), []
        for rank, other in enumerate(self._closest_devices(device, len(self._decided))):
            decided = self._decided[other]
            others = (
                at
                for at in decided.closest(problem)
                if other != device or canonical(decided.entries[at][1].problem) not in own
            )
            for at in itertools.islice(others, _PRIORS_ELSEWHERE if rank else _PRIORS_HERE):
                if not is_large:
                    return [packed([decided.entries[at][1]._replace(notes={})])]
                priors.append(self._prior(other, at))
        return priors

    def add(self, measurements: Sequence[Measurement], is_recovered: bool = False) -> None:
        for each in {id(each.problem): each for each in measurements}.values():
            self._note_form(each)
        self._runs.update(() if is_recovered else (each.run for each in measurements))
        self.catalog.store.add(measurements)

    def publish(self, done: Done, is_recovered: bool = False) -> Decided:
        """Binaries go first, so that no decision is stored without them."""
        assert done.decided is not None
        (decision, origin), store, home = done.decided, self.catalog.store, self.catalog.home
        for key, binary in done.binaries.items():
            if re.fullmatch(r"\w+", key):
                home.binaries.build_once(key, functools.partial(binary._replace), lambda: True)
        if done.is_new:
            self._runs.update(() if is_recovered else [decision.run])
            decision = store.publish(decision, supersede=done.supersedes)
            self._decided.setdefault(decision.device, _DeviceDecisions()).entries.append((store, decision))
        return Decided(decision, origin)

    def _spellings(self, device: str, problem: Problem) -> list[Problem]:
        """Only a worker has the arguments that settle a problem's dtypes, so each known form is tried."""
        if device not in self._forms:
            self._forms[device] = {}
            decided = self._decided.get(device, _DeviceDecisions()).entries
            for _, decision in decided:
                self._note_form(decision)
            for measurement in itertools.islice(self._measured(device), _MOST_SCANNED):
                self._note_form(measurement)
        spelt = [problem, *(form | problem for form in self._forms[device].values())]
        return list({canonical(each): each for each in spelt}.values())

    def _measured(self, device: str) -> Iterator[Measurement]:
        if self.catalog.store.path.exists():
            yield from open_store(self.catalog.store.path).measurements(self._name, device)

    def _note_form(self, record: Record) -> None:
        if (forms := self._forms.get(record.device)) is not None and len(forms) < _MOST_FORMS:
            form = {
                name: value for name, value in record.problem.items() if name.endswith((".dtype", ".order"))
            }
            forms.setdefault(canonical(form), form)

    def _rank_devices(self, device: str, count: int) -> list[str]:
        return devices_by_closeness(device, self._decided, {})[:_PRIOR_DEVICES]

    def _read_prior(self, device: str, at: int) -> bytes:
        layer, decision = self._decided[device].entries[at]
        measured = layer.measurements(self._name, device, decision.problem)
        trials = latest(each for each in measured if each.build == decision.build)
        brief = [Measurement(*decision[:3], decision.problem, *each[4:7]) for each in trials]
        return packed([decision, *brief])


class _DeviceDecisions:
    def __init__(self) -> None:
        self.entries: list[tuple[Layer, StoredDecision]] = []
        self._index, self._indexed, self._expires = Neighbours([]), 0, 0.0

    def closest(self, problem: Problem) -> Iterator[int]:
        if self._indexed < len(self.entries) and (started := time.monotonic()) > self._expires:
            self._index = Neighbours([each.problem for _, each in self.entries])
            self._indexed, self._expires = (
                len(self.entries),
                started + _INDEX_LIFE * (time.monotonic() - started),
            )
        return self._index.closest(problem)
