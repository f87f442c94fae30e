"""Tries a call with null pointers in the worker, before a config with no evidence runs it in the caller.

A default config otherwise runs unchecked, and a None that was passed by mistake would end the program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tunewell.backends.protocol import Variant
from tunewell.catalog.layers import Catalog
from tunewell.core.domain import Point
from tunewell.core.errors import ArgumentError
from tunewell.measure.executors import Failed
from tunewell.solvers.configs import Configs
from tunewell.solvers.examiner import Examiner


def require_survival(
    configs: Configs, catalog: Catalog, point: Point, variant: Variant, nulls: Sequence[str]
) -> None:
    """Raises `ArgumentError` if it crashes. Each binary is tried once in a process for each kind of call."""
    tried, name = configs.declaration.ledger.run_here, ("null", configs.scope(configs.solver(point), variant))
    if name in tried or configs.call.place.is_capturing():
        return
    configs.call.place.synchronize()
    with contextlib.suppress(MemoryError), Examiner(configs, catalog) as examiner:
        try:
            with examiner.runner.run(examiner.candidate(point, variant)):
                tried.add(name)
        except Failed as failure:
            if failure.status == "crash":
                raise ArgumentError(
                    f"{configs.name} crashes with None for {' and '.join(nulls)}: {failure.reason}. "
                    "It must be an array, unless the kernel tests for a null pointer."
                ) from None
