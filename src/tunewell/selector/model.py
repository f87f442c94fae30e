"""A trained selector: `Selector` for users, and `Model` for the `predicted` rung. Both are thread-safe."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tunewell.core.device import Device
from tunewell.core.errors import Error
from tunewell.core.records import describe
from tunewell.selector import model_file
from tunewell.selector.contents import DEVICE_FIELD, Description, Weights
from tunewell.selector.coverage import Names, Seen, is_same_device, not_a_number
from tunewell.selector.features import Floats
from tunewell.selector.fields import NOT_A_NUMBER, Fields, Value, flatten, is_part
from tunewell.selector.nearest import devices_by_closeness
from tunewell.selector.towers import Towers

Candidate = Mapping[str, Any] | str
AnyCandidate = TypeVar("AnyCandidate", bound=Candidate)

_MOST_LISTS = 8
_MOST_ROWS = 20_000
_MOST_DEVICES = 256
# Scores span about 10 from the best candidate to one that fails.
_NEW_CATEGORY = 100.0
_EACH_DOUBLING_OUTSIDE = 1.0


class Selector:
    """Ranks a kernel's configs for a problem, without timing any. `tunewell train` makes one."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._recent: tuple[tuple[list[Any], Candidates], ...] = ()
        self._known_rows: dict[str, Floats] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Selector:
        """The selector in a file that `tunewell train` wrote."""
        return cls(Model.load(path))

    def rank(
        self,
        problem: Mapping[str, Any],
        candidates: Iterable[AnyCandidate],
        device: str | Device | None = None,
    ) -> list[AnyCandidate]:
        """`candidates`, best first. Each is a config, or a template string such as `"Gemm<256, 128>"`.

        `device` is a key, a label or a `Device`; None means the model's only device, or else this one.
        It ranks for any device and size, however unlike those that it learned from.
        """
        if isinstance(candidates, str | Mapping) or not isinstance(candidates, Iterable):
            raise Error(f"`rank` takes a list of candidates, not {candidates!r}.")
        listed = list(candidates)
        scores = self._prepared(listed).scores(problem, self._device(device))
        return [listed[place] for place in np.argsort(-scores, kind="stable").tolist()]

    def _device(self, device: str | Device | None) -> str:
        if isinstance(device, str | Device):
            return device if isinstance(device, str) else device.key
        if device is not None:
            raise Error(f"`device` is a device's key, its label or a tw.Device, not {device!r}.")
        if len(self._model.devices) == 1:
            return next(iter(self._model.devices))
        from tunewell.core.device import host_device

        return host_device().key

    def _prepared(self, candidates: list[Any]) -> Candidates:
        # By value, since the caller may change a list or a config between calls.
        for known, prepared in (recent := self._recent):
            if known == candidates:
                return prepared
        snapshots = list(map(_snapshot, candidates))
        prepared = Candidates(self._model, self._rows(snapshots))
        self._recent = ((snapshots, prepared), *recent[: _MOST_LISTS - 1])
        return prepared

    def _rows(self, candidates: list[Candidate]) -> Floats:
        """Lists differ from problem to problem, but mostly hold candidates that were embedded before."""
        known, texts = self._known_rows, list(map(repr, candidates))
        if new := {text: each for text, each in zip(texts, candidates, strict=True) if text not in known}:
            known.update(zip(new, self._model.rows(list(new.values())), strict=True))
        if len(known) > _MOST_ROWS:
            self._known_rows = {}  # Not cleared, since other threads may be reading it.
        return np.array([known[text] for text in texts]) if texts else self._model.rows([])


class Model:
    """`kernel` is the name that it was trained for, or "". `devices` holds its record on each."""

    def __init__(self, description: Description, weights: Weights, place: str) -> None:
        self.place, self.kernel, self.devices = place, description.kernel, description.devices
        try:
            self.towers = Towers(description.problem, description.candidate, weights)
        except (ValueError, ArithmeticError) as error:
            raise model_file.damaged(place, f"does not match its description: {error}") from None
        if not self.devices or any(
            record.scores and not {"model", "nearest"} <= record.scores.keys()
            for record in self.devices.values()
        ):
            raise model_file.damaged(place, "lacks the record of its devices")
        self._problem_names, self._candidate_names = Names(description.problem), Names(description.candidate)
        self._parameters = Seen(_values_seen(description))
        self._parameter_names = [name for name in description.parameters if not is_part(name)]
        self._seen = {device: Seen(record.seen) for device, record in self.devices.items()}
        self._matches: dict[str, tuple[str, bool]] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        """Any trouble with the file is a `FormatError`."""
        return cls.from_bytes(model_file.read(path), str(path))

    @classmethod
    def from_bytes(cls, data: bytes, place: str) -> Model:
        """`place` names the file in errors."""
        return cls(*model_file.from_bytes(data, place), place)

    def abstains(self, problem: Mapping[str, Any], device: str) -> str | None:
        """Why its choice should not be trusted here, or None. A malformed problem is an `Error`."""
        known, is_same = self.closest_device(device)
        if not is_same:
            names = ", ".join(name or "an unnamed device" for name in self.devices)
            return f"it was trained on {names}, not on {device}"
        record = self.devices[known]
        if not record.scores:
            return f"it saw too few problems on {known} to be judged"
        if not record.beats_nearest:
            ours, theirs = record.scores["model"].mean, record.scores["nearest"].mean
            return f"it lost to `nearest` on held-out problems ({ours:.3f} against {theirs:.3f})"
        return self._seen[known].why_far(self.problem_fields(problem))

    def prepare(self, candidates: Sequence[Candidate]) -> Candidates:
        """Does all the work that is for each candidate. One with a missing or extra field is an `Error`."""
        return Candidates(self, self.rows(candidates))

    def rows(self, candidates: Sequence[Candidate]) -> Floats:
        """For each candidate, the doubt about it and then its row of the tower's."""
        records = [self._candidate_fields(candidate) for candidate in candidates]
        embedded = self.towers.candidate_rows(self.towers.candidate.raw(records))
        return np.insert(embedded, 0, list(map(self._doubt, records)), axis=1)

    def closest_device(self, device: str) -> tuple[str, bool]:
        """The most alike device that it was trained on, and whether that is `device` itself."""
        if (match := self._matches.get(device)) is None:
            closest = devices_by_closeness(device, self.devices, {})[0]
            match = closest, is_same_device(closest, device)
            if len(self._matches) < _MOST_DEVICES:
                self._matches[device] = match
        return match

    def problem_fields(self, problem: Mapping[str, Any]) -> Fields:
        if not isinstance(problem, Mapping):
            raise Error(f"A problem is a dict of the key's values, such as {{'n': 1024}}, not {problem!r}.")
        fields = flatten(problem)
        if fault := self._problem_names.fault(fields) or not_a_number(fields):
            raise self._misfit(f"the problem {describe(problem)} {fault}")
        return fields

    def _candidate_fields(self, candidate: Candidate) -> Fields:
        if isinstance(candidate, str):
            return self._named(candidate)
        if not isinstance(candidate, Mapping):
            raise Error(f"A candidate is a config (a dict) or a template string, not {candidate!r}.")
        # Tables give None or NaN for a parameter that only other solvers have.
        fields = {
            name: value
            for name, value in flatten(candidate).items()
            if value not in ("None", NOT_A_NUMBER) or self._parameters.excess(name, value) == 1
        }
        # A solver that it never saw may have any parameters.
        is_new = any(
            type(value := fields.get(name)) is str and self._parameters.excess(name, value) > 1
            for name in self._parameter_names
        )
        if not is_new and (fault := self._candidate_names.fault(fields)):
            raise self._misfit(f"the config {describe(candidate)} {fault}")
        return fields

    def _named(self, text: str) -> Fields:
        """`text` as the value of the parameter that it fits best."""
        readings = [flatten({name: text}) for name in self._parameter_names]
        if fitting := [fields for fields in readings if not self._candidate_names.fault(fields)]:
            return min(fitting, key=self._doubt)
        names = ", ".join(self._parameter_names)
        raise self._misfit(f"the candidate {text!r} is one value, but its configs are dicts of {names}")

    def _doubt(self, fields: Fields) -> float:
        """What a candidate loses for values unlike any measured, of which the towers know nothing."""
        excesses = [self._parameters.excess(name, value) for name, value in fields.items()]
        return sum(min(_EACH_DOUBLING_OUTSIDE * math.log2(excess), _NEW_CATEGORY) for excess in excesses)

    def _misfit(self, fault: str) -> Error:
        return Error(
            f"The selector {self.place} cannot be used: {fault}. "
            "If the kernel's key or space has changed, run `tunewell train` again."
        )


class Candidates:
    """A list of candidates, ready to be scored for any problem in one batch."""

    def __init__(self, model: Model, rows: Floats) -> None:
        self._model, self._doubts, self._embedded = model, rows[:, 0].copy(), model.towers.embed(rows[:, 1:])

    def scores(self, problem: Mapping[str, Any], device: str) -> Floats:
        """One for each candidate; higher is better. An unknown device counts as the closest known one."""
        model = self._model
        fields = model.problem_fields(problem)
        fields[DEVICE_FIELD] = model.closest_device(device)[0]
        return model.towers.scores(model.towers.problem.raw([fields]), self._embedded) - self._doubts

    def best_first(self, problem: Mapping[str, Any], device: str) -> Iterator[int]:
        """Places in the list. The rest are sorted only if the first is not enough."""
        scores = self.scores(problem, device)
        if len(scores):
            yield int(scores.argmax())
            yield from np.argsort(-scores, kind="stable")[1:].tolist()


def _values_seen(description: Description) -> dict[str, list[Value]]:
    seen: dict[str, list[Value]] = {name: [value] for name, value in description.candidate.constants.items()}
    for feature in description.candidate.features:
        seen[feature.name] = [*description.parameters.get(feature.name, ()), *feature.categories]
    return seen


def _snapshot(candidate: Candidate) -> Candidate:
    if not isinstance(candidate, Mapping):
        return candidate
    return {name: copy.deepcopy(v) if type(v) in (list, dict) else v for name, v in candidate.items()}
