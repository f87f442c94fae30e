"""Decisions as the verbs print them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tunewell.core.options import current_options
from tunewell.core.records import StoredDecision, canonical, describe, duration
from tunewell.store.identity import natural_order


def as_object(decision: StoredDecision) -> dict[str, Any]:
    fields = {name: getattr(decision, name) for name in ("kernel", "device", "problem", "config", "time_ms")}
    fields |= {"build": decision.build._asdict(), "taken": decision.taken or None}
    fields |= {name: decision.note(name, str) or None for name in ("checked", "stopped")}
    if share := _roofline(decision):
        fields["roofline"] = {"share": round(share[0], 4), "bound": share[1]}
    return fields


def decision_table(
    decisions: Sequence[StoredDecision], with_device: bool = True
) -> tuple[list[str], list[list[str]]]:
    """Columns and rows. A column that would be empty is left out."""
    # The build is shown only where it is all that tells two rows apart.
    has_twins = len({(each.kernel, each.device, canonical(each.problem)) for each in decisions}) < len(
        decisions
    )
    rows = [
        {
            "kernel": each.kernel,
            "device": each.device if with_device else "",
            "problem": describe(each.problem) if each.problem else "",
            "config": describe(each.config),
            "time": duration(each.time_ms) if each.time_ms else "",
            "gain": f"{each.default[1] / each.time_ms:.2f}x" if each.default and each.time_ms else "",
            "roofline": f"{share[0]:.0%}, {share[1]}-bound" if (share := _roofline(each)) else "",
            "build": _build(each) if has_twins else "",
        }
        for each in decisions
    ]
    columns = [name for name in (rows[0] if rows else ()) if any(row[name].strip() for row in rows)]
    return columns, [[row[name] for name in columns] for row in rows]


def _build(decision: StoredDecision) -> str:
    compiler = decision.note("about", dict).get("compiler", "")
    return f"{decision.build.source[:8]} {compiler} {decision.taken[:10]}"


def by_problem(decision: StoredDecision) -> tuple[Any, ...]:
    """A sort key by which 64 comes before 1024, and one problem's decisions in the order they were made."""
    return *decision[:2], natural_order(decision.problem), decision.taken, decision.build, decision.space


def _roofline(decision: StoredDecision) -> tuple[float, str] | None:
    if "work" not in decision.notes:
        return None
    from tunewell.tuning.limit import share_of_roofline

    return share_of_roofline(decision, current_options().home)
