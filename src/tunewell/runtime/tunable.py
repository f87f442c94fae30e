"""The methods that `Kernel` and `Op` share."""

from __future__ import annotations

import importlib
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Self

from tunewell.core.errors import Error, warn_once
from tunewell.core.options import after_configure
from tunewell.core.pytorch import unobserved, untraced
from tunewell.core.records import canonical
from tunewell.runtime.declaration import Declaration
from tunewell.runtime.pickling import place_of
from tunewell.runtime.request import Request
from tunewell.runtime.stand_ins import can_be_tried, request_for, require_memory_in
from tunewell.runtime.warm import Answer, WarmPath

if TYPE_CHECKING:
    from tunewell.runtime.choosing import Choice
    from tunewell.runtime.decision import Decision
    from tunewell.runtime.inspecting import Inspection
    from tunewell.runtime.lookup import Lookup
    from tunewell.runtime.resolving import Resolution

_MANY_SEARCHES = 25
_MOST_KEPT = 1024

DECLARED: weakref.WeakValueDictionary[int, Tunable] = weakref.WeakValueDictionary()


def declared() -> list[Tunable]:
    return [each for reference in DECLARED.valuerefs() if (each := reference())]


def _resolution(request: Request, lookup: Lookup | None = None) -> Resolution:
    # Declaring a kernel needs none of this, and a first call imports it while the compiler is being asked.
    from tunewell.runtime.resolving import Resolution

    return Resolution(request, lookup)


def _imported(module: str, variable: str) -> Any:
    """Users' pickles name this function, so it must stay here."""
    return operator.attrgetter(variable)(importlib.import_module(module))


def _forget_all() -> None:
    for each in declared():
        each._forget()


after_configure.append(_forget_all)


class Tunable:
    # With `__call__` in a slot, a warm call goes from the interpreter straight to the launcher.
    __slots__ = ("__call__", "__dict__", "__weakref__")

    if TYPE_CHECKING:
        __call__: Callable[..., Any]

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration
        self._searched: list[Mapping[str, Any]] = []
        self._forget()
        DECLARED[id(self)] = self

    @property
    def name(self) -> str:
        return self._declaration.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __copy__(self) -> Self:
        return self  # Like a function, it has no state of its own to copy.

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Like a function, it is pickled by its place in a module."""
        if place := place_of(self, [self._declaration.module]):
            return _imported, place
        raise Error(
            f"{self.name} cannot be pickled. Keep it in a global variable of the module that declares it."
        )

    @untraced
    def resolve(self, *args: Any, **kwargs: Any) -> Decision:
        """The config that a call would run. It may tune, as a call would, but leaves the arguments alone."""
        with unobserved():
            resolution = _resolution(self._request_to_try(args, kwargs))
            choice = resolution.choose()
        if resolution.searched:
            self._note_search(resolution.request)
            self._forget_namesakes()
        return resolution.decision(choice)

    @untraced
    def tune(self, *args: Any, **kwargs: Any) -> Decision:
        """Measure afresh, in any mode, and replace the stored decision. The arguments are left alone."""
        with unobserved():
            resolution = _resolution(self._request_to_try(args, kwargs))
            choice = resolution.tune()
        self._forget_namesakes()
        return resolution.decision(choice)

    @untraced
    def run(self, config: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run exactly this config. Nothing is tuned, checked or stored."""
        try:
            name: Hashable = (*config.items(), *map(type, config.values()))
            path = self._fixed.get(name)
        except (TypeError, AttributeError):
            name = path = None
        if path is None:
            from tunewell.runtime.exact import exact_path

            path = exact_path(self._declaration, config)
            if len(self._fixed) >= _MOST_KEPT:
                self._fixed.clear()
            if name is not None:
                self._fixed[name] = path
        return path.call(*args, **kwargs)

    @untraced
    def inspect(self, config: Mapping[str, Any], problem: Mapping[str, Any] | None = None) -> Inspection:
        """What the compiler makes of a config: `.assembly`, `.resources` and `.hints`. It needs no device."""
        from tunewell.runtime.inspecting import inspect

        return inspect(self._declaration, config, problem)

    def _request_to_try(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        request = request_for(self._declaration, args, kwargs)
        require_memory_in(request.call.named)
        return request

    def _forget(self) -> None:
        """Drop every answer, since options or decisions have changed."""

        def answer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
            request = request_for(self._declaration, args, kwargs)
            if not can_be_tried(request):
                # A gate takes a meta tensor for one on the CPU, so it must not remember this.
                return Answer(request, request.runnable(request.domain.config(request.default)), False)
            choice = self._choose(request)[1]
            return Answer(request, choice.variant, choice.is_lasting, choice.doubt, choice.trust)

        def changed(path: WarmPath) -> None:
            if path is self._warm:
                self.__call__ = path.call

        self._has_guessed = False
        self._lookups: dict[Hashable, Lookup] = {}
        self._fixed: dict[Hashable, WarmPath] = {}
        self._warm = WarmPath(answer, self._declaration.watch, changed)
        self.__call__ = self._warm.call

    def _choose(self, request: Request) -> tuple[Resolution, Choice]:
        """For a call that the warm path does not know."""
        lookups, name = self._lookups, (request.options, request.device, canonical(request.problem))
        resolution = _resolution(request, lookups.get(name))
        choice = resolution.choose()
        if resolution.searched:
            self._note_search(request)
            self._forget_namesakes(only_guessers=request.options.mode != "retune")
        elif choice.offer.origin not in ("stored", "tuned"):
            self._has_guessed = True
        if len(lookups) >= _MOST_KEPT:
            lookups.clear()
        lookups[name] = resolution.lookup
        return resolution, choice

    def _forget_namesakes(self, only_guessers: bool = False) -> None:
        for each in declared():
            if each.name == self.name and (each._has_guessed or not only_guessers):
                each._forget()

    def _note_search(self, request: Request) -> None:
        if len(self._searched) >= _MOST_KEPT:
            return
        self._searched.append(request.problem)
        unbucketed = [
            name for name in self._declaration.keying.names if name not in self._declaration.keying.buckets
        ]
        counts = {name: len({canonical(problem[name]) for problem in self._searched}) for name in unbucketed}
        if counts and counts[name := max(counts, key=counts.__getitem__)] >= _MANY_SEARCHES:
            warn_once(
                ("many searches", self.name),
                f"{self.name} has been tuned for {counts[name]} values of its argument {name!r}, and each "
                f"new one costs a search. Let them share decisions with bucket={{{name!r}: tw.pow2}}, or "
                "use mode='serve'.",
            )

    def _source_digest(self) -> str:
        """How it counts in the digest of a Python kernel that calls it."""
        try:
            return self._declaration.build.source
        except Error:
            return self.name
