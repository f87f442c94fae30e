"""Finds the kernel of an unedited library that a miss is of, so that a command can tune it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from triton.runtime.autotuner import Autotuner

from tunewell.core.errors import Error
from tunewell.runtime.tunable import Tunable
from tunewell.triton.adoption import adopted
from tunewell.triton.loaded_kernels import loaded_kernels, name_of
from tunewell.triton.plain_kernels import stand_in_for


def adopted_namesake(name: str, layout: Mapping[str, Any]) -> Tunable | None:
    """`layout` is the miss's. For a plain kernel it holds what the caller passed, which is the default."""
    grid = layout.get("grid")
    given = grid.get("given") if isinstance(grid, dict) else None
    for kernel in (each for each in loaded_kernels() if name_of(each) == name):
        if isinstance(kernel, Autotuner) and given is None:
            return adopted(kernel)
        if not isinstance(kernel, Autotuner) and isinstance(given, dict):
            if not (ruled := stand_in_for(kernel)) or not given.keys() <= ruled.rule.space.keys():
                raise Error(
                    f"{name} is a plain triton.jit kernel, whose space came from a rules file. Name the same "
                    "file in TUNEWELL_RULES."
                )
            launcher: Tunable = ruled.launcher_for(given)
            return launcher
    return None
