"""The warm path's keeper: it answers a gate's misses, and teaches the gate each answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tunewell.backends.protocol import ORDINARY_ALIGNMENT, Gate, Variant, Watch
from tunewell.backends.python_gate import PythonGate
from tunewell.core.arrays import HOST
from tunewell.core.pytorch import unobserved, untraced
from tunewell.runtime.checker import Trust
from tunewell.runtime.doubts import Doubt, Doubts
from tunewell.runtime.mixes import Mixes
from tunewell.runtime.request import Request
from tunewell.toolchain.binaries import Shelf


class Answer(NamedTuple):
    request: Request
    variant: Variant
    is_lasting: bool = True
    doubt: Doubt | None = None
    trust: Trust = Trust()


class WarmPath:
    """`answer` finds the variant for some arguments. `changed` is told when `call` is a new function.

    `watch` is what the answers depend on, to begin with.
    """

    def __init__(
        self,
        answer: Callable[[tuple[Any, ...], dict[str, Any]], Answer],
        watch: Callable[[], Watch],
        changed: Callable[[WarmPath], None] = lambda path: None,
    ) -> None:
        self._find_answer, self._first_watch, self._changed = answer, watch, changed
        self._watch: Watch | None = None
        self._launchers: dict[Variant, Callable[..., Any]] = {}
        self.call: Callable[..., Any] = untraced(lambda *args, **kwargs: self._miss(None, None, args, kwargs))

    def _miss(self, opened: _Opened | None, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if opened and (
            launch := opened.doubts.answer(key, args, kwargs) or opened.mixes.answer(key, args, kwargs)
        ):
            return launch(*args, **kwargs)
        answer = self._answer(args, kwargs)
        request, variant = answer.request, answer.variant
        if answer.is_lasting:
            if (watch := self._widened(answer)) != (opened and opened.watch):
                # The first call, or the answer depends on something that the gate does not tell apart.
                return self._open(request, watch)(*args, **kwargs)
            if opened and key is not None:
                if answer.doubt:
                    opened.doubts.note(
                        key, self._quick_launcher(variant, request.catalog.shelf()), answer.doubt
                    )
                else:
                    opened.gate.remember(key, variant, request.call)
                    # Only a GPU kernel's own gate knows what to read of a device's arrays.
                    is_on_host = all(each.place == HOST for each in request.call.arrays.values())
                    if (basis := answer.trust.basis) and opened.has_missed and is_on_host:
                        launch = self._quick_launcher(variant, request.catalog.shelf())
                        opened.mixes.note(launch, basis, args, kwargs)
                    opened.has_missed = True
        return variant.launcher()(*args, **kwargs)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        with unobserved():
            return self._find_answer(args, kwargs)

    def _widened(self, answer: Answer) -> Watch:
        request, watch = answer.request, self._watch
        if watch is None:
            watch = self._first_watch()
            watch = watch.aligned_to(min(watch.sensitivity.alignment, ORDINARY_ALIGNMENT))
        if not answer.trust.suits_any_alignment:
            watch = watch.aligned_to(request.declaration.sensitivity.alignment)
        self._watch = watch._replace(exact=watch.exact | request.read_exactly(watch.constrained))
        return self._watch

    def _open(self, request: Request, watch: Watch) -> Callable[..., Any]:
        def miss(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return self._miss(opened, key, args, kwargs)

        gate: Gate
        if request.declaration.has_rivals:
            # It picks the solver, whose own gate then checks the arguments as it would for a kernel.
            shelf = request.catalog.shelf()
            gate = PythonGate(
                request.program.names, watch, miss, launcher=lambda each: self._quick_launcher(each, shelf)
            )
        else:
            gate = request.program.gate(watch, miss, request.catalog.shelf())
        opened = _Opened(gate, watch, request)
        self.call = gate.call
        self._changed(self)
        return gate.call

    def _quick_launcher(self, variant: Variant, shelf: Shelf) -> Callable[..., Any]:
        if variant not in self._launchers:
            self._launchers[variant] = variant.quick_launcher(shelf, self._refused)
        return self._launchers[variant]

    def _refused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._answer(args, kwargs).variant.launcher()(*args, **kwargs)


class _Opened:
    def __init__(self, gate: Gate, watch: Watch, request: Request) -> None:
        self.gate, self.watch = gate, watch
        self.doubts: Doubts[Callable[..., Any]] = Doubts(request.program.names)
        self.mixes: Mixes[Callable[..., Any]] = Mixes(request.declaration.kinds, request.program.names, watch)
        self.has_missed = False  # A program with one kind of call need not pay for `mixes`.
