"""`tw.Op`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunewell.check.standard import Tolerance
from tunewell.core.domain import SOLVER
from tunewell.core.errors import Error
from tunewell.core.records import Problem
from tunewell.runtime.declaration import Callbacks, Declaration, require_name
from tunewell.runtime.kernel import Kernel
from tunewell.runtime.tunable import Tunable


class Op(Tunable):
    """Rival kernels with the same arguments and key, tuned as one, with one reference and one budget.

    Its configs are `{"solver": kernel.name, **parameters}`. A kernel that refuses the arguments, or has
    no valid config for them, is skipped. A callback that is left out is the first that a kernel has.
    """

    def __init__(
        self,
        name: str,
        kernels: Iterable[Kernel],
        *,
        reference: Callable[..., Mapping[str, Any]] | None = None,
        check: bool | Tolerance | Callable[..., object] = True,
        inputs: Callable[[Problem], Sequence[Any]] | None = None,
        work: Callable[[Problem], tuple[float, float]] | None = None,
        tune_on_inputs: bool = False,
        **options: Any,
    ) -> None:
        require_name(name)
        listed = list(kernels) if isinstance(kernels, Iterable) else []
        if not listed or not all(isinstance(kernel, Kernel) for kernel in listed):
            raise Error(f"The Op {name} needs a list of one or more tw.Kernel.")
        members = [kernel._declaration.members[0] for kernel in listed]
        for position, member in enumerate(members):
            first = members[0]
            if member.name in [each.name for each in members[:position]]:
                raise Error(
                    f"Two kernels of the Op {name} are called {member.name!r}. Give each its own name."
                )
            if SOLVER in member.outline.parameters:
                raise Error(
                    f"{member.name} has a parameter called {SOLVER!r}, which an Op needs for itself. Rename "
                    "it."
                )
            if (set(member.keying.names), set(member.keying.buckets)) != (
                set(first.keying.names),
                set(first.keying.buckets),
            ):
                raise Error(
                    f"{first.name} and {member.name} differ in `key` or `bucket`. Give an Op's kernels the "
                    "same."
                )
        theirs = [kernel._declaration.callbacks for kernel in listed]
        callbacks = Callbacks(
            reference or next(filter(None, (each.reference for each in theirs)), None),
            check,
            inputs or next(filter(None, (each.inputs for each in theirs)), None),
            work or next(filter(None, (each.work for each in theirs)), None),
            tune_on_inputs,
        )
        if check is True and not callbacks.reference and any(callable(each.check) for each in theirs):
            raise Error(
                f"A kernel of the Op {name} has its own `check`, which cannot judge its rivals. "
                "Give the Op a `check` or a `reference`."
            )
        super().__init__(Declaration(name, members, True, callbacks, options))
