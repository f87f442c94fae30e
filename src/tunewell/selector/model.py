"""A trained selector: `Selector` for users, and `Model` for the `predicted` rung. Both are thread-safe."""

from __future__ import annotations

import copy
import functools
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tunewell.core.device import Device
from tunewell.core.errors import Error
from tunewell.core.records import describe
from tunewell.selector import model_file
from tunewell.selector.features import Floats
from tunewell.selector.fields import NOT_A_NUMBER, Fields, Value, flatten, is_part
from tunewell.selector.model_file import DEVICE_FIELD, Description, Side, Weights
from tunewell.selector.nearest import devices_by_closeness, is_same_device
from tunewell.selector.towers import Towers
from tunewell.store.whole_file import within_memory

Candidate = Mapping[str, Any] | str
AnyCandidate = TypeVar("AnyCandidate", bound=Candidate)

_MOST_LISTS = 8
_MOST_ROWS = 20_000
# Scores span about 10 from the best candidate to one that fails.
_NEW_CATEGORY = 100.0
_EACH_DOUBLING_OUTSIDE = 1.0
_FAR = 4  # A size is far once it is this many times above the greatest seen, or below the least.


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
        seen = {name: [value] for name, value in description.candidate.constants.items()}
        for feature in description.candidate.features:
            seen[feature.name] = [*description.parameters.get(feature.name, ()), *feature.categories]
        self._parameters = Seen(seen)
        self._parameter_names = [name for name in description.parameters if not is_part(name)]
        self._seen = {device: Seen(record.seen) for device, record in self.devices.items()}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Model:
        """Any trouble with the file is a `FormatError`."""
        return cls.from_bytes(model_file.read(path), str(path))

    @classmethod
    def from_bytes(cls, data: bytes, place: str) -> Model:
        """`place` names the file in errors."""
        with within_memory(place):
            return cls(*model_file.from_bytes(data, place), place)

    def knows(self, device: str) -> bool:
        return _closest_device(device, *self.devices)[1]

    def abstains(self, problem: Mapping[str, Any], device: str) -> str | None:
        """Why its choice should not be trusted here, or None. A malformed problem is an `Error`."""
        known, is_same = _closest_device(device, *self.devices)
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
        """A row for each candidate: its `_doubt`, and then what `Towers.candidate_rows` gives."""
        records = [self._candidate_fields(candidate) for candidate in candidates]
        embedded = self.towers.candidate_rows(self.towers.candidate.raw(records))
        return np.insert(embedded, 0, list(map(self._doubt, records)), axis=1)

    def problem_fields(self, problem: Mapping[str, Any]) -> Fields:
        if not isinstance(problem, Mapping):
            raise Error(f"A problem is a dict of the key's values, such as {{'n': 1024}}, not {problem!r}.")
        fields = flatten(problem)
        if fault := self._problem_names.fault(fields):
            raise self._misfit(f"the problem {describe(problem)} {fault}")
        if NOT_A_NUMBER in fields.values():
            names = _listed([name for name, value in fields.items() if value == NOT_A_NUMBER])
            raise self._misfit(f"the problem {describe(problem)} has NaN for {names}")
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
        """The score that a candidate loses for values unlike any measured, which the towers cannot judge."""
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
        fields[DEVICE_FIELD] = _closest_device(device, *model.devices)[0]
        return model.towers.scores(model.towers.problem.raw([fields]), self._embedded) - self._doubts

    def best_first(self, problem: Mapping[str, Any], device: str) -> Iterator[int]:
        """Places in the list. The rest are sorted only if the first is not enough."""
        scores = self.scores(problem, device)
        if len(scores):
            yield int(scores.argmax())
            yield from np.argsort(-scores, kind="stable")[1:].tolist()


class Names:
    """The fields that records must and may have."""

    def __init__(self, side: Side) -> None:
        self._required = {name for name in side.required if not is_part(name)}
        self._known = {*side.constants, *(feature.name for feature in side.features)} - {DEVICE_FIELD}

    def fault(self, fields: Fields) -> str | None:
        """Why the model cannot score this record: a missing or unknown field. None if it can."""
        if missing := self._required - fields.keys():
            return f"lacks {_listed(missing)}"
        if extra := [name for name in fields.keys() - self._known if not is_part(name)]:
            known = _listed([name for name in self._known if not is_part(name)])
            return f"has {_listed(extra)}, which the model does not know (it knows {known})"
        return None


class Seen:
    """The values that each field took."""

    def __init__(self, values: Mapping[str, list[Value]]) -> None:
        self._categories = {name: {v for v in seen if type(v) is str} for name, seen in values.items()}
        numbers = {name: [v for v in seen if type(v) is float] for name, seen in values.items()}
        self._ranges = {name: (min(seen), max(seen)) for name, seen in numbers.items() if seen}

    def excess(self, name: str, value: Value) -> float:
        """How many times outside the seen range `value` lies: 1 inside it, infinity for a new category."""
        if isinstance(value, str):
            return 1.0 if value in self._categories.get(name, ()) else math.inf
        if name not in self._ranges:
            return math.inf
        low, high = self._ranges[name]
        edge = min(max(value, low), high)
        return max(value / edge, edge / value) if value * edge > 0 else 1 + abs(value - edge)

    def why_far(self, fields: Fields) -> str | None:
        for name, value in fields.items():
            if self.excess(name, value) > _FAR:
                seen = sorted(self._categories.get(name, ()))
                if name in self._ranges:
                    seen.insert(0, " to ".join(dict.fromkeys(map(_shown, self._ranges[name]))))
                return f"{name}={_shown(value)} is far from what it saw ({_listed(seen) or 'no such field'})"
        return None


@functools.lru_cache(256)
def _closest_device(device: str, *known: str) -> tuple[str, bool]:
    """The most alike of the `known` devices, and whether that is `device` itself."""
    closest = devices_by_closeness(device, known, {})[0]
    return closest, is_same_device(closest, device)


def _shown(value: Value) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"


def _listed(names: Collection[str], most: int = 12) -> str:
    return ", ".join(sorted(names)[:most]) + (", ..." if len(names) > most else "")


def _snapshot(candidate: Candidate) -> Candidate:
    if not isinstance(candidate, Mapping):
        return candidate
    return {name: copy.deepcopy(v) if type(v) in (list, dict) else v for name, v in candidate.items()}
