"""`tw.Kernel`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tunewell.backends.protocol import Source
from tunewell.check.standard import Tolerance
from tunewell.core.errors import Error
from tunewell.core.records import Problem
from tunewell.core.space import Space, outline_of
from tunewell.runtime.declaration import Callbacks, Declaration, Member, require_name
from tunewell.runtime.problem import Buckets, Keying
from tunewell.runtime.tunable import Tunable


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
        member = Member(name, source, outline_of(space), Keying(name, key, bucket))
        super().__init__(
            Declaration(
                name, [member], False, Callbacks(reference, check, inputs, work, tune_on_inputs), options
            )
        )
