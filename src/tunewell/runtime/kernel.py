"""`tw.Kernel` and `tw.Op`: how a kernel is declared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunewell.backends.protocol import Source
from tunewell.check.standard import Tolerance
from tunewell.core.domain import SOLVER
from tunewell.core.errors import Error
from tunewell.core.records import Problem
from tunewell.core.space import Space, outline_of
from tunewell.runtime.tunable import Tunable
from tunewell.solvers.declaration import Buckets, Callbacks, Declaration, Keying, Solver, require_name


class Kernel(Tunable):
    """A source with a space of configs. Calling it runs the fastest one for the arguments and the device.

    `key` names the arguments whose values make a problem, and `bucket` lets values share a decision.
    A candidate must match `reference(*arguments)`, a dict of output name to expected value, or else the
    default config; `check` changes that. `inputs(problem)` makes arguments for tuning offline, or with
    `tune_on_inputs` for every search. `work(problem)` returns `(flops, bytes)`. Other keywords are options,
    which give way to the application's.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        *,
        space: Space,
        key: str | Iterable[str] = (),
        bucket: Buckets | None = None,
        reference: Callable[..., Mapping[str, Any]] | None = None,
        check: bool | Tolerance | Callable[..., object] = True,
        inputs: Callable[[Problem], Sequence[Any]] | None = None,
        work: Callable[[Problem], tuple[float, float]] | None = None,
        tune_on_inputs: bool = False,
        **options: Any,
    ) -> None:
        require_name(name)
        if not isinstance(source, Source):
            wrapper = "tw.Python(function)" if callable(source) else "tw.C('file.c')"
            raise Error(f"The source of {name} must say what kind it is. Write {wrapper}.")
        solver = Solver(name, source, outline_of(space), Keying(name, key, bucket))
        super().__init__(
            Declaration(
                name, [solver], False, Callbacks(reference, check, inputs, work, tune_on_inputs), options
            )
        )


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
        solvers = [kernel._as_declared.solvers[0] for kernel in listed]
        for position, solver in enumerate(solvers):
            first = solvers[0]
            if solver.name in [each.name for each in solvers[:position]]:
                raise Error(
                    f"Two kernels of the Op {name} are called {solver.name!r}. Give each its own name."
                )
            if SOLVER in solver.outline.parameters:
                raise Error(
                    f"{solver.name} has a parameter called {SOLVER!r}, which an Op needs for itself. Rename "
                    "it."
                )
            if (set(solver.keying.names), set(solver.keying.buckets)) != (
                set(first.keying.names),
                set(first.keying.buckets),
            ):
                raise Error(
                    f"{first.name} and {solver.name} differ in `key` or `bucket`. Give an Op's kernels the "
                    "same."
                )
        theirs = [kernel._as_declared.callbacks for kernel in listed]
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
        super().__init__(Declaration(name, solvers, True, callbacks, options))
