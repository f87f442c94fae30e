"""What a call logs when nothing is stored for it, and what it raises when nothing may run."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from tunewell.catalog.layers import Catalog
from tunewell.catalog.logs import LONGEST_LINE
from tunewell.catalog.misses import Miss, note_miss
from tunewell.core.errors import BuildError, Error, NoCompiler, TuningError
from tunewell.core.records import canonical
from tunewell.core.state import count, tally
from tunewell.solvers.configs import Configs
from tunewell.solvers.declaration import as_stored

_MOST_NOTED = 100_000
_MOST_CONFIGS_RECORDED = 4096

_noted: dict[str, int] = {}  # With the ticket of the one thread that reports it.
_tickets = itertools.count()


def report_miss(configs: Configs, catalog: Catalog, served: str) -> None:
    """Once for each problem in a process."""
    if len(_noted) >= _MOST_NOTED:
        _noted.clear()
    # Text and integers are nothing to the garbage collector, however many a server keeps.
    name = canonical([configs.name, configs.device, configs.call.problem, str(catalog.options.home)])
    if _noted.setdefault(name, ticket := next(_tickets)) == ticket:
        count("misses")
        tally("missed", configs.name, problem=configs.key)
        details = as_stored(configs.call.actual), served, configs.declaration.module, _arguments(configs)
        note_miss(Miss(configs.name, configs.device, configs.call.problem, *details), catalog.home)


def _arguments(configs: Configs) -> dict[str, Any]:
    """Enough to make arguments like these again. Never an array's contents."""
    call = configs.call
    layout: dict[str, Any] = {}
    for name, value in call.named.items():
        if array := call.arrays.get(name):
            layout[name] = {
                "shape": list(array.shape),
                "strides": [stride // max(array.itemsize, 1) for stride in array.strides],
                "dtype": array.dtype,
                "library": type(value).__module__.partition(".")[0],
                "place": array.place.partition(":")[0],
            }
        elif value is None or name in configs.recorded_arguments:
            layout[name] = configs.recorded_arguments.get(name)
        else:
            layout[name] = {"type": type(value).__name__}

    if configs.program.has_replay:
        # It runs the user's code for configs that the call does not use, which must not fail the call.
        with contextlib.suppress(Exception):
            points = configs.domain.listing(_MOST_CONFIGS_RECORDED) or [configs.default]
            listed = [configs.declaration.split(configs.domain.config(point))[1] for point in points]
            if len(json.dumps(recorded := configs.program.record(call, listed))) < LONGEST_LINE // 2:
                layout |= recorded
    return layout


def nothing_runs(configs: Configs, catalog: Catalog, failures: Sequence[Error]) -> Error:
    if not failures:
        return TuningError(
            f"Every valid config of {configs} is known to be wrong here. Correct the kernel, or if the "
            "check was at fault, correct that and call `.tune()`."
        )
    if broken := [each for each in failures if isinstance(each, BuildError)]:
        return TuningError(
            f"No config of {configs} builds. Correct the source or its flags. The compiler said:\n{broken[0]}"
        )
    return with_bundles_in_mind(configs, catalog, failures[0])


def with_bundles_in_mind(configs: Configs, catalog: Catalog, missing: Error) -> NoCompiler:
    advice = ""
    for bundle in catalog.bundles:
        lacking = ", ".join(bundle.lacking_features())
        build = configs.declaration.build
        if lacking:
            cause = f"its binaries need {lacking}, which this CPU lacks"
        elif any(each.build.source == build.source for each in bundle.decisions(configs.name)):
            cause = "it has none for these constants and a valid config. Tune this problem, and bundle again"
        else:
            cause = "make it again from today's source"
        advice += f" The bundle {bundle.path} has no usable binary for it: {cause}."
    return NoCompiler(f"{configs} cannot be built. {missing}{advice}")
