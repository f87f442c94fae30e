"""What the databases hold on one problem. It is read once, so that calls in one bucket touch no file."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tunewell.catalog.layers import Catalog, Layer
from tunewell.check.harm import Harm
from tunewell.core.call import Call
from tunewell.core.device import label_names
from tunewell.core.domain import Point
from tunewell.core.records import (
    HARMFUL,
    Build,
    Config,
    Measurement,
    StoredDecision,
    canonical,
    digest,
    is_check,
    sizes_in,
)
from tunewell.solvers.configs import Configs, Offer
from tunewell.solvers.declaration import Declaration

_T = TypeVar("_T")

CONFIGS_NOTE = "configs"
_MOST_NOTED_CONFIGS = 2048


class History:
    """It keeps none of the call's arguments, so a kernel may keep it for later calls."""

    def __init__(self, declaration: Declaration, call: Call, catalog: Catalog) -> None:
        self.declaration, self.catalog = declaration, catalog
        self.device, self.problem = call.place.device.key, call.problem
        self.has_had_search = False  # Whether the problem's search in the background is over.
        self.forget()

    def forget(self) -> None:
        """The databases may have changed."""
        self._known: dict[object, Any] = {}
        self.is_starved = False  # Tuning ran out of memory, so it is not tried again on every call.
        self.guess: Offer | None = None  # What the lower rungs gave last time, if it suits the whole bucket.

    def decisions(self, layer: Layer, on_any_device: bool = False) -> list[StoredDecision]:
        """The newest first."""

        def read() -> list[StoredDecision]:
            found = layer.decisions(
                self.declaration.name, None if on_any_device else self.device, self.problem
            )
            return sorted(found, key=lambda each: each.taken, reverse=True)

        return [] if self._is_absent_from(layer) else self._once(("decisions", layer, on_any_device), read)

    def trials(self, layer: Layer, device: str | None = None) -> list[Measurement]:
        """The measurements of searches, under any build."""
        if self._is_absent_from(layer):
            return []
        name = self.declaration.name, device or self.device, self.problem
        return self._once(
            ("trials", layer, name[1]),
            lambda: [each for each in layer.measurements(*name) if not is_check(each)],
        )

    def trials_of(self, build: Build) -> list[Measurement]:
        return [each for layer in self.catalog.layers for each in self.trials(layer) if each.build == build]

    def current_trials(self) -> list[Measurement]:
        """Those of today's build, the oldest first."""
        found = (
            each
            for layer in self.catalog.layers
            for each in self.trials(layer)
            if self._is_this_build(layer, each.build)
        )
        return sorted(found, key=lambda each: (each.taken, each.status != "ok"))

    def rules_out(self, config: Config, configs: Configs) -> bool:
        """Whether a search has found this stored config to be wrong, to crash or to hang on such a call."""
        harm = self._once("harm", lambda: Harm(self.current_trials()))
        return harm.rules_out(canonical(config), lambda: sizes_in(configs.recorded_arguments))

    def reported_wrong(self) -> set[str]:
        """What a file that gives no build says is wrong for this problem, on this device or a label of it."""

        def read() -> set[str]:
            layers = [layer for layer in self.catalog.layers if not layer.path.is_dir()]
            return {
                canonical(each.config)
                for layer in layers
                if not self._is_absent_from(layer)
                for each in layer.measurements(self.declaration.name, None, self.problem)
                if each.status in HARMFUL and not any(each.build) and label_names(each.device, self.device)
            }

        return self._once("reported wrong", read)

    def added(self, configs: Configs) -> list[Point]:
        """The configs that a finished search lacked: one anywhere in the list, or any number at its end."""
        build, space = self.declaration.build, self.declaration.space
        decisions = self.decisions(self.catalog.store)
        notes = [
            each.note(CONFIGS_NOTE, str) for each in decisions if each.build == build and each.space != space
        ]
        marks = _marks(configs) if any(notes) else {}
        whole = rest = _joined(marks.values())
        for point, mark in marks.items():
            if _note(len(marks) - 1, whole ^ mark) in notes:
                return [point]
        for count, mark in reversed(list(enumerate(marks.values()))):
            if _note(count, rest := rest ^ mark) in notes:
                return list(marks)[count:]
        return []

    def is_bundle(self, layer: Layer) -> bool:
        return self._once(
            ("bundle", layer), lambda: layer is not self.catalog.store and layer.bundle is not None
        )

    def is_exact(self, layer: Layer, decision: StoredDecision) -> bool:
        is_alike = decision.space == self.declaration.space and decision.device == self.device
        return is_alike and self._is_this_build(layer, decision.build)

    def _is_absent_from(self, layer: Layer) -> bool:
        """A miss asks for its problem in many ways, and this answers them all."""
        return self._once(("absent", layer), lambda: layer.lacks(self.problem))

    def _is_this_build(self, layer: Layer, build: Build) -> bool:
        """A bundle brings its binaries, so the compiler and the target of this machine do not count."""
        if self.is_bundle(layer) and self.declaration.compiled:
            return build.source == self.declaration.build.source
        return build == self.declaration.build

    def _once(self, name: object, read: Callable[[], _T]) -> _T:
        known: dict[object, _T] = self._known  # Another thread may replace it meanwhile.
        if name not in known:
            known[name] = read()
        return known[name]


def configs_note(configs: Configs) -> str | None:
    """How many configs there are, and the exclusive or of their digests. None if they are too many.

    The space's own digest shows that a list has changed. This lets a later search work out what it gained.
    """
    marks = _marks(configs)
    return _note(len(marks), _joined(marks.values())) if marks else None


def _marks(configs: Configs) -> dict[Point, int]:
    points = configs.domain.listing(_MOST_NOTED_CONFIGS) or ()
    return {point: int(digest(canonical(configs.stored(point)))[:16], 16) for point in points}


def _joined(marks: Iterable[int]) -> int:
    return functools.reduce(operator.xor, marks, 0)


def _note(count: int, joined: int) -> str:
    return f"{count}:{joined:016x}"
