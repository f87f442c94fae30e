"""Moves the evidence of later checks into decisions, for files that hold no measurements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tunewell.check.evidence import evidence_in
from tunewell.core.records import Measurement, StoredDecision, canonical, is_check, is_valid_time


def with_evidence(
    decisions: Sequence[StoredDecision], measurements: Iterable[Measurement]
) -> list[StoredDecision]:
    checks: dict[object, list[Measurement]] = {}
    for each in filter(is_check, measurements):
        checks.setdefault(each[:3], []).append(each)
    return [_extended(each, checks[each[:3]]) if each[:3] in checks else each for each in decisions]


def _extended(decision: StoredDecision, checks: Sequence[Measurement]) -> StoredDecision:
    """With the checks that were made on its behalf, and all others of the same configs in the same scopes."""
    problem = canonical(decision.problem)
    own = [each for each in checks if canonical(each.notes.get("for")) == problem]
    own_records: list[StoredDecision | Measurement] = [decision, *own]
    all_records: list[StoredDecision | Measurement] = [decision, *checks]
    subjects = {
        (canonical(each.config), each.scope) for record in own_records for each in evidence_in(record)
    }
    held = {
        canonical(note := each.as_note(decision.config)): note
        for record in all_records
        for each in evidence_in(record)
        if (canonical(each.config), each.scope) in subjects
    }
    if not held:
        return decision
    notes = {**decision.notes, "evidence": [held[text] for text in sorted(held)]}
    # A config that stood in for the winner must be on offer, and in a bundle, where it has evidence.
    known = {canonical(decision.config), *(canonical(config) for config, _ in decision.alternatives)}
    stand_ins = {
        canonical(each.config): {"config": each.config, "time_ms": each.notes["tuned_ms"]}
        for each in own
        if each.status == "ok" and is_valid_time(each.notes.get("tuned_ms"))
    }
    if added := [stand_ins[text] for text in sorted(stand_ins.keys() - known)]:
        notes["runners_up"] = [*decision.note("runners_up", list), *added]
    return decision._replace(notes=notes)
