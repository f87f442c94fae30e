"""The client's databases: what an assignment takes along from them, and where its results go."""

from __future__ import annotations

import functools
import itertools
import re
import time
from collections.abc import Iterable, Sequence

from tunewell.catalog.layers import Layer
from tunewell.catalog.open import open_store
from tunewell.core.records import Measurement, Problem, StoredDecision, canonical, latest
from tunewell.fleet.messages import Done, Kind, packed
from tunewell.lookup.neighbours import Neighbourhood
from tunewell.solvers.configs import Offer
from tunewell.solvers.declaration import Declaration
from tunewell.store.codec import Record

_MOST_PRIORS_KEPT = 512
_MOST_SCANNED = 20_000
_MOST_FORMS = 32
_NEIGHBOURHOOD_LIFE = (
    40  # It is used for this many times what it cost to make, so that making it costs little.
)


class ClientDatabases:
    """For one kernel. With `again`, only what this command has measured counts as done."""

    def __init__(self, declaration: Declaration, again: bool) -> None:
        self._name, self._again = declaration.name, again
        self.catalog = declaration.catalog()
        self.catalog.store.require_sound()
        self._runs: set[str] = set()  # Those of this command.
        self._forms: dict[str, dict[str, Problem]] = {}  # By device, the dtypes and orders that are known.
        self._neighbourhoods: dict[Kind, tuple[Neighbourhood, float]] = {}  # With the time that each expires.
        self._priors: dict[str, bytes] = {}

    def records(self, device: str, problem: Problem) -> list[Record]:
        """Those of this bucketed problem, with the decisions first and in order of priority."""
        layers, spelt = self.catalog.layers, self._spellings(device, problem)
        found: list[Record] = []
        for read in Layer.decisions, Layer.measurements:
            for layer, each in itertools.product(layers, spelt):
                found += read(layer, self._name, device, each)
        return [each for each in found if each.run in self._runs] if self._again else found

    def priors(self, kind: Kind, problem: Problem, is_guided: bool) -> list[bytes]:
        """What was found for the closest problems. A space that is tried in full needs only one winner."""
        own = set(map(canonical, self._spellings(kind.device, problem)))
        related = (
            (layer, decision)
            for layer, decision in self._neighbourhood(kind).related(problem)
            if decision.device != kind.device or canonical(decision.problem) not in own
        )
        if is_guided:
            return list(itertools.starmap(self._prior, related))
        return [packed([decision._replace(notes={})]) for _, decision in itertools.islice(related, 1)]

    def add(self, measurements: Sequence[Measurement]) -> None:
        if measurements:
            self._note_forms(measurements[:1])  # They are all of one problem.
            self._runs.update(each.run for each in measurements)
            self.catalog.store.add(measurements)
            self.catalog.store.require_sound()

    def publish(self, done: Done) -> Offer:
        """Binaries go first, so that no decision is stored without them."""
        assert done.decided and done.decided.decision
        decision, store, home = done.decided.decision, self.catalog.store, self.catalog.home
        for key, binary in done.binaries.items():
            if re.fullmatch(r"\w+", key):
                home.binaries.build_once(key, functools.partial(binary._replace), lambda: True)
        if done.is_new:
            self._runs.add(decision.run)
            decision = store.publish(decision, supersede=done.supersedes or self._again)
            store.require_sound()
        return done.decided._replace(decision=decision)

    def _neighbourhood(self, kind: Kind) -> Neighbourhood:
        started = time.monotonic()
        if kind not in self._neighbourhoods or started > self._neighbourhoods[kind][1]:
            made = Neighbourhood(self.catalog, self._name, kind.device, kind.build)
            self._neighbourhoods[kind] = made, started + _NEIGHBOURHOOD_LIFE * (time.monotonic() - started)
        return self._neighbourhoods[kind][0]

    def _prior(self, layer: Layer, decision: StoredDecision) -> bytes:
        """A decision and its search's trials, without their notes."""
        name = canonical([decision.device, list(decision.build), decision.problem, decision.run])
        if name not in self._priors:
            if len(self._priors) >= _MOST_PRIORS_KEPT:
                self._priors.clear()
            measured = layer.measurements(self._name, decision.device, decision.problem)
            trials = latest(each for each in measured if each.build == decision.build)
            brief = [Measurement(*decision[:3], decision.problem, *each[4:7]) for each in trials]
            self._priors[name] = packed([decision, *brief])
        return self._priors[name]

    def _spellings(self, device: str, problem: Problem) -> list[Problem]:
        """Only a worker has the arguments that settle a problem's dtypes, so each known form is tried."""
        if device not in self._forms:
            self._forms[device] = {}
            for layer in self.catalog.layers:
                self._note_forms(layer.decisions(self._name))
            if (path := self.catalog.store.path).exists():
                self._note_forms(
                    itertools.islice(open_store(path).measurements(self._name, device), _MOST_SCANNED)
                )
        spelt = [problem, *(form | problem for form in self._forms[device].values())]
        return list({canonical(each): each for each in spelt}.values())

    def _note_forms(self, records: Iterable[Record]) -> None:
        for record in records:
            if (forms := self._forms.get(record.device)) is not None and len(forms) < _MOST_FORMS:
                form = {
                    name: each for name, each in record.problem.items() if name.endswith((".dtype", ".order"))
                }
                forms.setdefault(canonical(form), form)
