"""What differs between two databases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tunewell.core.records import Measurement, StoredDecision, digest
from tunewell.store.codec import Record
from tunewell.store.identity import PerObject, identity, quick_canonical, record_order


class Difference(NamedTuple):
    """`change` is `added`, `removed`, `changed` (the config), `rebuilt` (the build or space) or `retimed`."""

    change: str
    old: StoredDecision | None
    new: StoredDecision | None

    @property
    def subject(self) -> StoredDecision:
        decision = self.old or self.new
        assert decision
        return decision


class Comparison(NamedTuple):
    differences: list[Difference]
    measurements_removed: int
    measurements_added: int


def compare(old: Iterable[Record], new: Iterable[Record], *, exact: bool = False) -> Comparison:
    """Compare what was decided. `exact` also compares the rest of each decision, and the measurements."""
    text_of = PerObject(quick_canonical)
    cases: defaultdict[object, tuple[dict[object, StoredDecision], ...]] = defaultdict(lambda: ({}, {}))
    measured: tuple[set[str], set[str]] = set(), set()
    for side, records in enumerate((old, new)):
        for each in records:
            if not isinstance(each, Measurement):
                cases[each.kernel, each.device, text_of(each.problem)][side].setdefault(
                    (each.build, each.space), each
                )
            elif exact:
                measured[side].add(digest(identity(each)))
    differences = []
    for before, after in cases.values():
        removed = [each for key, each in before.items() if key not in after]
        added = [each for key, each in after.items() if key not in before]
        pairs = [(each, after[key]) for key, each in before.items() if key in after]
        if len(removed) == len(added) == 1:
            pairs.append((removed.pop(), added.pop()))
        differences += [Difference("removed", each, None) for each in removed]
        differences += [Difference("added", None, each) for each in added]
        for first, second in pairs:
            if text_of(first.config) != text_of(second.config):
                differences.append(Difference("changed", first, second))
            elif (first.build, first.space) != (second.build, second.space):
                differences.append(Difference("rebuilt", first, second))
            elif exact and identity(first) != identity(second):
                differences.append(Difference("retimed", first, second))
    order = record_order()
    differences.sort(key=lambda each: order(each.subject))
    return Comparison(differences, len(measured[0] - measured[1]), len(measured[1] - measured[0]))
