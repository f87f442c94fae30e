"""What the databases hold on one problem. It is read once, so that calls in one bucket touch no file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tunewell.catalog.layers import Layer
from tunewell.check.evidence import Ledger, evidence_in
from tunewell.check.harm import Harm
from tunewell.core.device import label_names
from tunewell.core.records import HARMFUL, Build, Measurement, StoredDecision, canonical, is_check
from tunewell.core.state import lazy
from tunewell.runtime.request import Request

if TYPE_CHECKING:
    from tunewell.runtime.rungs import Offer


class Lookup:
    """It keeps nothing of the request's arguments."""

    def __init__(self, request: Request) -> None:
        self._declaration, self.catalog = request.declaration, request.catalog
        self._device, self._problem = request.device, request.problem
        self._read: dict[tuple[Any, ...], Any] = {}
        self.is_starved = False  # Tuning ran out of memory, so it is not tried again on every call.
        self.guess: Offer | None = None  # The first that the fall-back rungs offer, once it has been used.

    def decisions(self, layer: Layer, on_any_device: bool = False) -> list[StoredDecision]:
        if (name := ("decisions", layer, on_any_device)) not in self._read:
            found = layer.decisions(
                self._declaration.name, None if on_any_device else self._device, self._problem
            )
            self._read[name] = sorted(found, key=lambda each: each.taken, reverse=True)
        return self._read[name]  # type: ignore[no-any-return]

    def measurements(self, layer: Layer, device: str | None = None) -> list[Measurement]:
        if (name := ("measurements", layer, device or self._device)) not in self._read:
            found = layer.measurements(self._declaration.name, device or self._device, self._problem)
            self._read[name] = [each for each in found if not is_check(each)]
        return self._read[name]  # type: ignore[no-any-return]

    def is_bundle(self, layer: Layer) -> bool:
        if (name := ("bundle", layer)) not in self._read:
            self._read[name] = layer is not self.catalog.store and layer.bundle is not None
        return self._read[name]  # type: ignore[no-any-return]

    def is_exact(self, layer: Layer, decision: StoredDecision) -> bool:
        is_alike = decision.space == self._declaration.space and decision.device == self._device
        return is_alike and self._is_this_build(layer, decision.build)

    def _is_this_build(self, layer: Layer, build: Build) -> bool:
        """A bundle brings its binaries, so the compiler and the target of this machine do not count."""
        if self.is_bundle(layer) and self._declaration.compiled:
            return build.source == self._declaration.build.source
        return build == self._declaration.build

    @lazy
    def here(self) -> list[Measurement]:
        """What was measured under this build, the oldest first."""
        layers = self.catalog.layers
        found = [
            each
            for layer in layers
            for each in self.measurements(layer)
            if self._is_this_build(layer, each.build)
        ]
        return sorted(found, key=lambda each: (each.taken, each.status != "ok"))

    @lazy
    def harm(self) -> Harm:
        return Harm(self.here)

    def evidence_of(self, decision: StoredDecision) -> Ledger:
        """What it carries."""
        if (name := ("evidence", id(decision))) not in self._read:
            self._read[name] = decision, Ledger()  # The decision is kept, or another could get its id.
            for evidence in evidence_in(decision):
                self._read[name][1].add(evidence)
        return self._read[name][1]  # type: ignore[no-any-return]

    @lazy
    def reported_wrong(self) -> set[str]:
        """What a file that gives no build says is wrong for this problem, on this device or a label of it."""
        name = self._declaration.name
        layers = [layer for layer in self.catalog.layers if not layer.path.is_dir()]
        rows = [each for layer in layers for each in layer.measurements(name, None, self._problem)]
        return {
            canonical(each.config)
            for each in rows
            if each.status in HARMFUL and not any(each.build) and label_names(each.device, self._device)
        }
