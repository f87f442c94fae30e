"""How the trials of one call are launched, where they run in the caller on PyTorch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tunewell.backends.accelerator import Accelerator
    from tunewell.backends.protocol import Call, Variant
    from tunewell.core.domain import Outline

Timer = Callable[[Callable[[], object], "Variant"], float]


class Trial(NamedTuple):
    """One run on some copies. `finish` may undo what `run` wrote, so a check reads the outputs in between."""

    run: Callable[[], Any]
    finish: Callable[[], object] = tuple

    def whole(self) -> Callable[[], Any]:
        return self.run if self.finish is tuple else lambda: (self.run(), self.finish())


class Launching:
    """As it stands it suits a Python function. With no `accelerator`, the tensors are on the CPU."""

    outline: Outline | None = None  # The configs for this call, where they are not the space's.
    builds_ahead = False  # Whether making a variant compiles it.
    timer: Timer | None = None  # The user's own, in milliseconds. It is asked once for each candidate.
    updated: Collection[str] = ()  # Outputs that are read too, so that even `timer` must restore them.
    is_indirect = False  # Whether it writes through addresses that it loads, which no copy can stand in for.

    def __init__(self, accelerator: Accelerator | None) -> None:
        self.accelerator = accelerator

    def trial(self, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trial:
        """Raises `BuildError` if the variant cannot be loaded."""
        return Trial(functools.partial(variant.launcher(), *args, **kwargs))

    def programs(self, variant: Variant, call: Call) -> int | None:
        """How many instances of the kernel a launch starts, where that is known."""
        return None

    def status_of(self, error: BaseException) -> str:
        return "launch_error"
