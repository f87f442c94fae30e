"""What happens when a call that may not tune finds nothing stored."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from tunewell.catalog.logs import LONGEST_LINE
from tunewell.catalog.misses import Miss, note_miss
from tunewell.core.errors import BuildError, Error, NotTuned
from tunewell.core.records import canonical
from tunewell.core.state import count
from tunewell.runtime.choosing import with_bundles_in_mind
from tunewell.runtime.lookup import Lookup
from tunewell.runtime.problem import layout_of
from tunewell.runtime.request import Request

_MOST_NOTED = 100_000
_MOST_CONFIGS_RECORDED = 4096

_noted: dict[tuple[object, ...], object] = {}


def report_miss(request: Request, served: str) -> None:
    """Once for each problem in a process."""
    if len(_noted) >= _MOST_NOTED:
        _noted.clear()
    name, ticket = (request.name, request.device, canonical(request.problem), request.options.home), object()
    if _noted.setdefault(name, ticket) is ticket:
        count("misses")
        details = request.stored_actual, served, request.declaration.module, _arguments(request)
        note_miss(Miss(request.name, request.device, request.problem, *details), request.catalog.home)


def _arguments(request: Request) -> dict[str, Any]:
    layout, program = layout_of(request.call, request.recordable), request.program
    for name, array in request.call.arrays.items():
        layout[name]["place"] = array.place.partition(":")[0]
    if program.has_replay:
        # It runs the user's code for configs that the call does not use, which must not fail the call.
        with contextlib.suppress(Exception):
            points = request.domain.listing(_MOST_CONFIGS_RECORDED) or [request.default]
            configs = [request.member(request.domain.config(point))[1] for point in points]
            if len(json.dumps(recorded := program.record(request.call, configs))) < LONGEST_LINE // 2:
                layout |= recorded
    return layout


def not_tuned(request: Request, lookup: Lookup, failures: Sequence[Error]) -> NotTuned:
    from tunewell.runtime.explaining import near_misses

    report_miss(request, "")
    message = f"Nothing usable is stored for {request} on {request.device}, and the mode is `strict`."
    for failure in failures[:1]:
        message += (
            f" {failure if isinstance(failure, BuildError) else with_bundles_in_mind(request, failure)}"
        )
    for miss in itertools.islice(near_misses(request, lookup), 1):
        message += f" The closest entry, in {miss.path}, differs in {'; '.join(miss.differences)}."
    return NotTuned(f"{message} Tune it with `tunewell tune`, or use mode='serve' to run a likely config.")
