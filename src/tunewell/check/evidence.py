"""What a config has passed or failed, and the verdict that follows for a call."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tunewell.check.kinds import Fact, Sizes, facts_of, own_tiles
from tunewell.core.records import Config, Measurement, StoredDecision, canonical, is_check

# A config is tried on each new mix of sizes until it has failed this often. Then all that is like a failure
# is avoided, since the mixes of several sizes could be thousands.
_MOST_FAILURES = 12


class Evidence(NamedTuple):
    """One check of one config."""

    config: Config  # in its stored form
    scope: str  # A digest of the standard, the device, the source, the binary and the call's traits.
    sizes: Sizes
    passed: bool
    taken: str
    conditions: Sequence[str] = ()  # It holds only for data that meets these. See `check.conditions`.

    def as_note(self, winner: Config) -> dict[str, Any]:
        """For a decision. A note that names no config is about the winner."""
        note = self._asdict()
        if not self.conditions:
            del note["conditions"]
        if canonical(self.config) == canonical(winner):
            del note["config"]
        return note


def array_in(condition: str) -> str:
    return condition.partition(" ")[0]


class Verdict(enum.Enum):
    TRUSTED = enum.auto()
    CHECK_FIRST = enum.auto()
    WRONG = enum.auto()


class Finding(NamedTuple):
    verdict: Verdict
    conditions: frozenset[str] = frozenset()  # It is trusted only for as long as the data meets these.


def verdict(held: Iterable[Evidence], sizes: Sizes, holds: Callable[[str], bool], *beside: Config) -> Finding:
    """For a call with these sizes, from the evidence on one config in one scope.

    The tiles of the configs `beside` it tell sizes apart too.
    """
    history = sorted(held, key=lambda each: (each.taken, not each.passed))
    if not history:
        return Finding(Verdict.CHECK_FIRST)
    if all(each.passed for each in history) and any(_is_exactly(each, sizes) for each in history):
        return Finding(Verdict.TRUSTED)  # A new process's first call mostly ends here, which saves it time.
    tiles = own_tiles(history[0].config, *beside)
    wanted, (passes, failures) = facts_of(sizes, tiles), _standing(history, tiles)
    shown: frozenset[Fact] = frozenset().union(*(facts for facts, _ in passes))
    for failure in failures:
        # What no pass has shown is to blame. If passes have shown all of it, the combination is.
        suspects = failure - shown or failure
        if suspects <= wanted or (len(failures) >= _MOST_FAILURES and (failure - shown) & wanted):
            return Finding(Verdict.WRONG)
    for usable in (
        [(facts, each) for facts, each in passes if not each.conditions],
        [(facts, each) for facts, each in passes if all(map(holds, each.conditions))],
    ):
        if usable and wanted <= frozenset().union(*(facts for facts, _ in usable)):
            return Finding(Verdict.TRUSTED, frozenset(name for _, each in usable for name in each.conditions))
    return Finding(Verdict.CHECK_FIRST)


def _is_exactly(evidence: Evidence, sizes: Sizes) -> bool:
    return not evidence.conditions and all(
        value in evidence.sizes.get(name, ()) for name, values in sizes.items() for value in values
    )


def _standing(
    history: Sequence[Evidence], tiles: tuple[int, ...]
) -> tuple[list[tuple[frozenset[Fact], Evidence]], list[frozenset[Fact]]]:
    """The passes and failures that nothing later has overruled."""
    passes: list[tuple[frozenset[Fact], Evidence]] = []
    failures: list[frozenset[Fact]] = []
    for each in history:
        facts = facts_of(each.sizes, tiles)
        if each.passed:
            passes.append((facts, each))
            failures = [failure for failure in failures if not failure <= facts]
        else:
            if facts <= frozenset().union(*(earlier for earlier, _ in passes)):
                passes = []  # It failed where it had passed, so something unseen has changed.
            failures.append(facts)
    return passes, failures


def evidence_in(record: StoredDecision | Measurement) -> Iterator[Evidence]:
    """A decision carries its evidence in a note, and a later check is a record of its own."""
    if isinstance(record, StoredDecision):
        notes = record.note("evidence", list)
    else:
        outcome = {"config": record.config, "passed": record.status == "ok", "taken": record.taken}
        notes = [{**record.notes, **outcome}] if is_check(record) else []
    for note in notes:
        if isinstance(note, Mapping) and _is_sound(
            note := {"config": record.config, "conditions": [], **note}
        ):
            yield Evidence(*map(note.get, Evidence._fields))  # type: ignore[arg-type]


def _is_sound(note: Mapping[str, Any]) -> bool:
    """A file's notes may be anything, and what cannot be read is no evidence."""
    kinds = {"config": dict, "scope": str, "sizes": dict, "passed": bool, "taken": str, "conditions": list}
    return (
        all(type(note.get(name)) is kind for name, kind in kinds.items())
        and all(type(name) is str for name in note["conditions"])
        and all(type(values) is list for values in note["sizes"].values())
        and all(type(value) is int for values in note["sizes"].values() for value in values)
    )


class Ledger:
    """The checks of one kernel that this process knows of, whichever problem they were made for."""

    def __init__(self) -> None:
        self._held: dict[str, dict[str, Evidence]] = {}  # by config
        self.run_here: set[tuple[str, str]] = set()  # Each config and scope that passed in this process.

    def add(self, evidence: Evidence) -> None:
        name = canonical([evidence.scope, evidence.taken, evidence.passed, evidence.sizes])
        self._held.setdefault(canonical(evidence.config), {})[name] = evidence

    def on(self, config: str) -> list[Evidence]:
        """`config` is its canonical text."""
        return list(self._held.get(config, {}).values())
