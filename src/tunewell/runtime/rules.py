"""Applies a rule from the rules file to a kernel's declaration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tunewell.core.domain import SOLVER
from tunewell.core.records import Config
from tunewell.core.rules import NO_RULE, Rule, Signature
from tunewell.runtime.problem import pow2
from tunewell.solvers.declaration import Declaration, Keying, Solver


def signature_of(declared: Declaration) -> Signature:
    arguments = [name for each in declared.solvers for name in each.program.arguments]
    parameters = [name for each in declared.solvers for name in each.outline.parameters]
    return Signature(
        declared.name,
        [*arguments, *declared.keying.names],
        [*parameters, *[SOLVER] * declared.has_rivals],
        declared.keying.names,
    )


def under(rule: Rule, declared: Declaration) -> Declaration:
    """A new declaration. The rule's options replace the kernel's own keywords, and rank as those do."""
    if rule == NO_RULE:
        return declared
    names = declared.keying.names if rule.key is None else rule.key
    buckets = declared.keying.buckets | dict.fromkeys(rule.bucket, pow2)
    keying = Keying(declared.name, names, {name: each for name, each in buckets.items() if name in names})
    shipped = {role: [*rule.options.get(role, ()), *paths] for role, paths in declared.shipped.items()}
    made = Declaration(
        declared.name,
        [Solver(each.name, each.source, each.outline, keying) for each in declared.solvers],
        declared.has_rivals,
        declared.callbacks,
        {**declared.options, **rule.options, **shipped},
    )
    made.module, made.standard = declared.module, declared.standard.with_scratch(rule.scratch)
    made.pinned = _completed(rule.config, declared) if rule.config else None
    return made


def _completed(pin: Mapping[str, Any], declared: Declaration) -> Config:
    """What a pin leaves open comes from the first listed config that agrees with it, or else the default."""
    own = {name: value for name, value in pin.items() if name != SOLVER}
    fitting = (
        each
        for each in declared.solvers
        if pin.get(SOLVER, each.name) == each.name and own.keys() <= each.outline.parameters.keys()
    )
    outline = (solver := next(fitting, declared.solvers[0])).outline
    firsts = {name: each.values[0] for name, each in outline.parameters.items()}
    listed = outline.listed or [outline.default or firsts]
    base = next((each for each in listed if own.items() <= each.items()), listed[0])
    return {**({SOLVER: solver.name} if declared.has_rivals else {}), **base, **pin}
