"""What the writers of other tools' formats share: they invent nothing, and say what they leave out."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from tunewell.core.errors import Error
from tunewell.core.records import StoredDecision, describe, is_check
from tunewell.store.codec import NO_BUILD, Invalid, Record, by_kind
from tunewell.store.identity import record_order, sorted_text

# The note that gives a record's place in its file, since no store keeps an order.
POSITION = "position"

Files = dict[str, bytes]  # By the name that each would have in a folder.
Spelt = TypeVar("Spelt")


class Export:
    """Records on their way to `path` in the format `name`. `losses` gathers what the user must be told."""

    def __init__(self, name: str, records: Iterable[Record], path: Path, *, is_folder: bool = False) -> None:
        self.name, self.path, self.is_folder = name, path, is_folder
        # No other tool has a place for the outcome of a check.
        self.decisions, self.measurements = by_kind(itertools.filterfalse(is_check, records))
        self.losses: list[str] = []

    def say(self, loss: str) -> None:
        if (message := f"{self.path}: {loss}.") not in self.losses:
            self.losses.append(message)

    def cannot_hold(self, what: str, count: int) -> None:
        if count:
            self.say(f"the {self.name} format cannot hold {what}: {count:,} left out")

    def refusal(self, cause: object) -> Error:
        return Error(
            f"{self.path} was not written in the {self.name} format: {cause}. "
            "With --to json, table or sqlite, everything is kept."
        )

    def lose_provenance(
        self, records: Iterable[Record], own: Callable[[Record], bool], but: str = ""
    ) -> None:
        """Name the fields that are lost from the records which did not come from this format."""
        lost = {
            name: None
            for each in records
            if not own(each)
            for name in ("build", "space", "spread_ms", "arguments", "run", "taken", "notes")
            if name != but and getattr(each, name, None) not in (None, "", {}, NO_BUILD)
        }
        if lost:
            self.say(f"the {self.name} format has no place for these fields: {', '.join(lost)}")

    def entries(
        self, spell: Callable[[StoredDecision], tuple[object, Spelt]]
    ) -> list[tuple[StoredDecision, Spelt]]:
        """The decisions as `spell` writes them, in their files' order, and one for each key that it gives.

        `spell` raises `Invalid` for a decision that the format cannot hold.
        """
        order = record_order()
        chosen: dict[object, tuple[StoredDecision, Spelt]] = {}
        unfit: collections.Counter[str] = collections.Counter()
        for each in self.decisions:
            try:
                key, spelt = spell(each)
            except Invalid as cause:
                unfit[str(cause)] += 1
                continue
            if key not in chosen or _recency(each) > _recency(chosen[key][0]):
                chosen[key] = each, spelt
        if not chosen and (unfit or self.measurements):
            cause_of_all = f"it cannot hold {next(iter(unfit))}" if unfit else "there is no decision"
            raise self.refusal(cause_of_all)
        for what, count in unfit.items():
            self.cannot_hold(what, count)
        rivals = len(self.decisions) - unfit.total() - len(chosen)
        self.cannot_hold("several decisions for one problem, so the latest stands", rivals)
        return sorted(chosen.values(), key=lambda pair: (position(pair[0]), order(pair[0])))

    def lose_timings(self) -> None:
        """For a format that holds decisions alone."""
        self.cannot_hold("measurements", len(self.measurements))
        self.cannot_hold("times", sum(each.time_ms is not None for each in self.decisions))


def position(record: Record) -> float:
    return number if type(number := record.notes.get(POSITION)) is int else math.inf


def note(record: Record, name: str) -> dict[str, Any]:
    """A format's own note. A database's notes may be anything."""
    return value if type(value := record.notes.get(name)) is dict else {}


def in_order(values: dict[str, Any], names: Any) -> dict[str, Any]:
    """`values` with `names` first, if that is a list of names."""
    first = [name for name in names if type(name) is str and name in values] if type(names) is list else []
    return {**dict.fromkeys(first), **values}


def subject(record: Record) -> str:
    problem = describe(record.problem)[:200]
    return f"{record.kernel or '(no kernel)'} on {record.device or '(no device)'} for {problem}"


def _recency(decision: StoredDecision) -> tuple[str, float, str]:
    return decision.taken, -(decision.time_ms or math.inf), sorted_text(decision.config)
