"""What an exported header needs of a GPU kernel besides its macros: the launch, and NVIDIA's quirks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunewell.backends.gpu.program import GpuProgram
from tunewell.backends.native.header import Winner, remark
from tunewell.core.device import Device
from tunewell.core.records import Config, describe
from tunewell.toolchain.gpu.nvidia import already_inline
from tunewell.toolchain.inputs import ALWAYS, INLINE_ALWAYS


class _Shaped:
    """All that is recorded of an array."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape, self.ndim, self.size = tuple(shape), len(shape), math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return self.size


def completed(
    winner: Winner,
    program: GpuProgram,
    config: Config,
    recorded: Mapping[str, Any],
    device: Device,
    warn: Callable[[str], None],
) -> Winner:
    """`winner.problem` has the actual values. `recorded` are the arguments that it was tuned with."""
    arguments = {
        name: _Shaped(value) if isinstance(value, list | tuple) else value
        for name, value in {**recorded, **winner.problem}.items()
    }
    read: set[str] = set()
    launch, unknown = program.extents.known({"device": device, **arguments, **config}, read)
    for role, cause in unknown.items():
        warn(
            f"its `{role}` is left out, since it needs more than the numbers and shapes that are stored "
            f"({cause}). Work it out in your program."
        )
    beside = {name: recorded[name] for name in sorted(read & recorded.keys() - winner.problem.keys())}
    remarks = (
        [f"/* The launch is for the arguments that were tuned: {remark(describe(beside))} */"]
        if beside
        else []
    )
    macros = [_with_one_inline(each, program, warn) for each in winner.recipe.macros]
    return winner._replace(
        recipe=winner.recipe._replace(macros=macros, launch=launch),
        preamble=[*remarks, *program.preamble(winner.recipe.macros)],
    )


def _with_one_inline(define: str, program: GpuProgram, warn: Callable[[str], None]) -> str:
    """A build spells the mark for each function, and a header only once."""
    name, _, text = define.partition("=")
    found = already_inline(name, "\n".join(program.bare_texts)) if text == INLINE_ALWAYS else set()
    if len(found) > 1:
        warn(
            f"{name} marks functions with and without `inline`, and nvcc heeds it only on those with. "
            "Write `inline` on all of them, or on none."
        )
    return f"{name}={ALWAYS}" if True in found else define
