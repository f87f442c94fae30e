"""Decisions as the verbs print them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tunewell.cli.listing import Entry
from tunewell.core.options import current_options
from tunewell.core.records import StoredDecision, canonical, describe, duration
from tunewell.store.identity import natural_order

_CHECKED_AGAINST = {
    "reference": "the reference",
    "check": "the check function",
    "default": "the default config",
    "": "(not recorded)",
}


def as_object(decision: StoredDecision) -> dict[str, Any]:
    fields = {name: getattr(decision, name) for name in ("kernel", "device", "problem", "config", "time_ms")}
    fields |= {"build": decision.build._asdict(), "taken": decision.taken or None}
    fields |= {name: decision.note(name, str) or None for name in ("checked", "stopped")}
    fields["gain"] = _gain(decision)
    if share := _roofline(decision):
        fields["roofline"] = {"share": round(share[0], 4), "bound": share[1]}
    return fields


def as_entries(decisions: Sequence[StoredDecision]) -> list[Entry]:
    """The build is shown only where it is all that tells two rows apart."""
    counts = Counter((each.kernel, each.device, canonical(each.problem)) for each in decisions)
    with_twins = {kernel for (kernel, _, _), count in counts.items() if count > 1}
    return [
        Entry(
            each.kernel,
            each.device,
            {"problem": each.problem, "config": each.config},
            {
                "time": duration(each.time_ms) if each.time_ms else "",
                "gain": f"{gain:.2f}x" if (gain := _gain(each)) else "",
                "roofline": f"{share[0]:.0%}, {share[1]}-bound" if (share := _roofline(each)) else "",
                "build": _build(each) if each.kernel in with_twins else "",
            },
            {"checked against": _CHECKED_AGAINST.get(checked := each.note("checked", str), checked)},
        )
        for each in decisions
    ]


def decision_table(
    decisions: Sequence[StoredDecision], with_device: bool = True
) -> tuple[list[str], list[list[str]]]:
    """Columns, and a row for each decision. A column that would be empty is left out."""
    rows = [
        {
            "kernel": each.kernel,
            "device": each.device if with_device else "",
            **{heading: describe(values) if values else "" for heading, values in each.values.items()},
            **each.figures,
        }
        for each in as_entries(decisions)
    ]
    columns = [name for name in (rows[0] if rows else ()) if any(row[name].strip() for row in rows)]
    return columns, [[row[name] for name in columns] for row in rows]


def _gain(decision: StoredDecision) -> float | None:
    """The winner's speed over the default's. A file's times may be anything."""
    if not (decision.default and decision.time_ms) or decision.default[1] > 1e300:
        return None
    return gain if math.isfinite(gain := decision.default[1] / decision.time_ms) else None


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
