"""One call of a kernel: its arguments, its problem, and the place where it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tunewell.core.arrays import Array, HostArray
from tunewell.core.device import Device, host_device
from tunewell.core.errors import Error
from tunewell.core.records import Problem


class Place(Protocol):
    """Where a call runs: the CPU, or one GPU and its current stream."""

    @property
    def device(self) -> Device: ...

    @property
    def lock_name(self) -> str | None:
        """Tells this card from the machine's others, for `device_lock.timing`. None stands for the CPU."""

    def synchronize(self) -> None:
        """Waits for the work that this process has already queued there."""

    def is_capturing(self) -> bool:
        """Whether the device is recording a graph, when nothing may be timed or waited for."""


class Host:
    """The `Place` of a call that runs on the CPU."""

    lock_name = None

    @property
    def device(self) -> Device:
        return host_device()

    def synchronize(self) -> None:
        pass

    def is_capturing(self) -> bool:
        return False


class TrialRun(NamedTuple):
    """One run on some copies. `finish` may undo what `run` wrote, so a check reads the outputs in between."""

    run: Callable[[], Any]
    finish: Callable[[], object] = tuple

    def whole(self) -> Callable[[], Any]:
        return self.run if self.finish is tuple else lambda: (self.run(), self.finish())


class Launching:
    """How to launch a call's trials where they run in the caller, on PyTorch tensors.

    This class suits a Python function. A backend that needs more, as Triton does, derives from it.
    """

    # The user's own timer. It takes a run and its variant, answers in milliseconds, and is asked once.
    timer: Callable[[Callable[[], object], Any], float] | None = None
    updated: Collection[str] = ()  # Outputs that are read too, so that even `timer` must restore them.
    is_indirect = False  # Whether it writes through addresses that it loads, which no copy can stand in for.
    is_irreversible = False  # Whether it also reads those addresses, and nothing restores what is there.

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator  # The tensors' `Accelerator`, or None if they are on the CPU.

    def trial(self, variant: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TrialRun:
        """Raises `BuildError` if the variant cannot be loaded."""
        return TrialRun(functools.partial(variant.launcher(), *args, **kwargs))

    def programs(self, variant: Any, call: Call) -> int | None:
        """How many instances of the kernel a launch starts, where that is known."""
        return None

    def hollow(self) -> Launching:
        """One that keeps none of the caller's arrays alive. It can build variants, but not launch them."""
        return self

    def status_of(self, error: BaseException) -> str:
        """The status to record for a trial that raised this."""
        return "launch_error"


class Call(NamedTuple):
    """Arguments that a program has accepted."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]  # All of them by name, with the defaults of those left out.
    arrays: dict[str, Array]
    outputs: tuple[str, ...] = ()  # What a candidate may write.
    declared: tuple[str, ...] = ()  # Those outputs that the source says it does write.
    open: tuple[str, ...] = ()  # Arrays whose dtype the source leaves open.
    place: Place = Host()
    is_for_worker: bool = False  # Whether all its trials run in the worker, and none in the caller.
    launching: Launching | None = None  # What the backend adds, where trials run in the caller on tensors.
    accumulated: Collection[str] = ()  # Outputs that it may add to by atomics, which their caller clears.
    grid: tuple[int, ...] = ()  # Extents that the kernel can see beside its arguments.
    indices: Collection[str] = ()  # Arrays whose values go into addresses, where the source shows that.
    modes: Mapping[str, Any] = {}  # What else belongs to the problem, such as PyTorch's autocast.
    # The runtime fills in these two after `bind`: the key's real values, and the same put into buckets.
    actual: Problem = {}  # noqa: RUF012 - nothing changes it
    problem: Problem = {}  # noqa: RUF012 - nothing changes it


def merged(calls: Mapping[str, Call], all_accepted: bool) -> Call:
    """One call that stands for those of an Op's solvers, which come by name in the order of declaration.

    `all_accepted` says whether every solver of the Op took the arguments.
    """
    # A Python function's call keeps which arguments are keywords, and a compiled kernel does not mind.
    first, *others = sorted(calls, key=lambda name: calls[name].is_for_worker)
    call, every = calls[first], list(calls.values())
    for other in others:
        if list(calls[other].named) != list(call.named):
            raise Error(
                f"The solvers of an Op must take the same arguments, but {first} takes "
                f"{list(call.named)} and {other} takes {list(calls[other].named)}. Give them the same "
                "names, in the same order."
            )
    outputs, declared, left_open = (
        tuple(name for name in call.named if any(name in getattr(each, role) for each in every))
        for role in ("outputs", "declared", "open")
    )
    # Only a compiled GPU kernel's description of a device array can copy it for the worker.
    copyable = {
        name: array
        for each in every
        for name, array in each.arrays.items()
        if each.is_for_worker and not isinstance(array, HostArray)
    }
    leader = call if call.launching and call.launching.accelerator else every[0]
    return call._replace(
        arrays=call.arrays | copyable,
        outputs=outputs,
        declared=declared,
        # Where dtypes decide which solvers apply, they are part of the problem.
        open=left_open if all_accepted else tuple(call.arrays),
        place=_Places(leader.place, [each.place for each in every]),
        accumulated={name for each in every for name in each.accumulated},
        indices={name for each in every for name in each.indices},
    )


class _Places:
    """The `Place` of an Op. It is that of one solver, but any of them may have queued work."""

    def __init__(self, main: Place, every: Sequence[Place]) -> None:
        self._main, self._every = main, every

    @property
    def device(self) -> Device:
        return self._main.device

    @property
    def lock_name(self) -> str | None:
        return self._main.lock_name

    def synchronize(self) -> None:
        for place in self._every:
            place.synchronize()

    def is_capturing(self) -> bool:
        return self._main.is_capturing()
