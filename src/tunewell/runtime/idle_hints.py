"""Notices, after a search, the hints that changed nothing."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from tunewell.core.domain import Point
from tunewell.core.errors import warn_once
from tunewell.runtime.declaration import Member
from tunewell.runtime.request import Request
from tunewell.runtime.trials import Trials


def warn_of_idle_hints(request: Request, trials: Trials) -> None:
    """It compiles nothing: the search has already found which configs share a binary."""
    if not trials.twins:
        return
    binaries = {
        point: trials.twins.get(point, point) for point, each in trials.results.items() if each.time_ms
    }
    for member in request.calls:
        hints = [name for name, each in member.outline.parameters.items() if each.hint]
        for name in hints if member.program.has_binaries else ():
            if values := _idle_values(request, member, name, binaries):
                warn_once(
                    ("idle hint", member.name, name),
                    f"The hint {name} of {member.name} had no effect: {' and '.join(values)} gave the same "
                    "binary. `tunewell inspect` says why. Move it, or take it out of the space.",
                )


def _idle_values(request: Request, member: Member, name: str, binaries: Mapping[Point, Point]) -> list[str]:
    """The values that were compared, if none of them ever changed the binary."""
    families: dict[str, dict[Any, Point]] = {}  # Configs that differ in this hint alone.
    for point, binary in binaries.items():
        owner, config = request.member(request.domain.config(point))
        if owner is member and name in config:
            families.setdefault(repr({**config, name: None}), {})[config[name]] = binary
    compared = [family for family in families.values() if len(family) > 1]
    # The compiler's own choice is often one of the others, which proves nothing unless there is no third.
    least = min(2, sum(each is not None for each in member.outline.parameters[name].values))
    is_telling = any(len(family.keys() - {None}) >= least for family in compared)
    if not is_telling or any(len(set(family.values())) > 1 for family in compared):
        return []
    return [str(each) for each in dict.fromkeys(itertools.chain(*compared))]
