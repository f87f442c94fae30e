"""What every kernel does: a call that the warm path does not know is resolved, and tuned if it must be."""

from __future__ import annotations

import contextlib
import importlib
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from tunewell.catalog.layers import Catalog
from tunewell.core.errors import Error, warn_once
from tunewell.core.options import after_configure, options_from_anywhere
from tunewell.core.pytorch import random_state_kept, unobserved, untraced
from tunewell.core.records import canonical
from tunewell.core.state import tally
from tunewell.lookup.history import History
from tunewell.lookup.resolver import Plan, Resolver
from tunewell.runtime.problem import bind, can_be_tried, require_memory_in
from tunewell.runtime.warm import WarmPath
from tunewell.solvers.checker import Answer, no_room
from tunewell.solvers.configs import Configs, Offer
from tunewell.solvers.declaration import Declaration

if TYPE_CHECKING:
    from tunewell.core.rules import Rule, Rules, Signature
    from tunewell.runtime.decision import Decision
    from tunewell.runtime.inspection import Inspection

_MANY_SEARCHES = 25
_MOST_KEPT = 1024
# Without buckets a problem is seldom looked up twice, and each object that lives long brings on a full
# garbage collection, which stalls a call.
_MOST_KEPT_UNBUCKETED = 16

DECLARED: weakref.WeakValueDictionary[int, Tunable] = weakref.WeakValueDictionary()


def declared() -> list[Tunable]:
    return [each for reference in DECLARED.valuerefs() if (each := reference())]


def answer_for(configs: Configs, history: History, afresh: bool = False, is_offline: bool = False) -> Answer:
    """Asks the resolver, and runs the search if it says that one is needed, or with `afresh` in any case.

    `is_offline` is for a command: it has made the arguments from the problem, and will not run the winner.
    """
    has_had_search = history.has_had_search  # Another thread may end that search during the lookup.
    with Resolver(configs, history, will_run=not is_offline) as resolver:
        found = resolver.plan_afresh() if afresh else resolver.resolve()
        if isinstance(found, Plan):
            return _searched(configs, history.catalog, resolver, found, afresh, is_offline)
    if not resolver.wants_search or has_had_search:
        return found
    from tunewell.tuning.background import advance

    if advance(configs, history.catalog, found.offer, lambda: _to_search_on(configs, history.catalog)):
        return found._replace(is_lasting=False)  # The next call must come here too, to give its slice.
    history.forget()
    history.has_had_search = True
    return answer_for(configs, history)


def _searched(
    configs: Configs, catalog: Catalog, resolver: Resolver, plan: Plan, afresh: bool, is_offline: bool
) -> Answer:
    from tunewell.check.cases import Untelling
    from tunewell.tuning.job import search

    try:
        outcome = search(configs if is_offline else _to_search_on(configs, catalog), plan, catalog)
    except Untelling as cause:
        return resolver.without_search(cause)
    except MemoryError as cause:
        if afresh:
            raise Error(no_room(configs, cause)) from cause
        return resolver.without_search(cause)
    answer = resolver.after_search(plan, [outcome.standing, outcome.decision])
    return answer._replace(measured=outcome.measured)


def _to_search_on(configs: Configs, catalog: Catalog) -> Configs:
    """The caller's arguments, or with `tune_on_inputs` those that the kernel's `inputs` makes."""
    callbacks = configs.declaration.callbacks
    if not callbacks.tune_on_inputs or callbacks.inputs is None:
        return configs
    with random_state_kept():
        made = bind(configs.declaration, tuple(callbacks.inputs(dict(configs.call.actual))), {}, catalog)
    if made.key != configs.key:
        raise Error(f"For {configs} on {configs.device}, `inputs` made {made} on {made.device}. Correct it.")
    return made


def _tally_cost_of_same_bits(configs: Configs, offer: Offer) -> None:
    """A decision that was made without `reproducible` has no note, and its own winner is the fastest."""
    if offer.decision and not offer.is_guess:
        note = offer.decision.note("reproducible", dict)
        times = {"time_ms": offer.time_ms, "fastest_ms": note.get("fastest_ms", offer.decision.time_ms)}
        tally("reproduced", configs.name, problem=configs.key, repeats=note.get("repeats", True), **times)


def _imported(module: str, variable: str) -> Any:
    """Users' pickles name this function, so it must stay here."""
    return operator.attrgetter(variable)(importlib.import_module(module))


def _signatures(is_wanted: Callable[[str], object]) -> Iterator[Signature]:
    for each in declared():
        if is_wanted(each.name):
            with contextlib.suppress(Error):  # Its source cannot be read, which its own call will report.
                yield each._signature()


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
        self._declaration = self._as_declared = declaration  # They differ where a rule applies.
        self._rules: Rules | None = None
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
        from tunewell.runtime.pickles import place_of

        if place := place_of(self, [self._declaration.module]):
            return _imported, place
        raise Error(
            f"{self.name} cannot be pickled. Keep it in a global variable of the module that declares it."
        )

    @untraced
    def resolve(self, *args: Any, **kwargs: Any) -> Decision:
        """The config that a call would run. It may tune, as a call would, but leaves the arguments alone."""
        return self._decision(args, kwargs, afresh=False)

    @untraced
    def tune(self, *args: Any, **kwargs: Any) -> Decision:
        """Measure afresh, in any mode, and replace the stored decision. The arguments are left alone."""
        return self._decision(args, kwargs, afresh=True)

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
        from tunewell.runtime.inspection import inspect

        return inspect(self._declaration, config, problem)

    def _decision(self, args: tuple[Any, ...], kwargs: dict[str, Any], afresh: bool) -> Decision:
        from tunewell.runtime.decision import Decision, decision_of

        self._follow_rules()
        if self._rules and (pinned := self._declaration.pinned) and not afresh:
            return Decision(dict(pinned), "pinned", None, self._rules.path, [], None)
        catalog = self._declaration.catalog()
        with unobserved():
            configs = bind(self._declaration, args, kwargs, catalog)
            require_memory_in(configs.call.named)
            answer = answer_for(configs, history := History(self._declaration, configs.call, catalog), afresh)
        if answer.measured is not None and not afresh:
            self._note_search(configs.call.problem)
        if answer.measured is not None or afresh:
            self._forget_namesakes()
        return decision_of(answer, configs, history)

    def _follow_rules(self) -> bool:
        """Apply the rules file that is in force here. True if that has replaced the declaration."""
        path = {**self._as_declared.options, **options_from_anywhere()}.get("rules")
        if path is None and self._rules is None:
            return False
        from tunewell.core.rules import NO_RULE, finders, read_rules

        if (rules := path and read_rules(path)) is self._rules:
            return False
        finders.add(_signatures)
        self._declaration = self._under(rules.rule_for(self.name, self._signature) if rules else NO_RULE)
        self._rules = rules
        self._forget()
        return True

    def _signature(self) -> Signature:
        from tunewell.runtime.rules import signature_of

        return signature_of(self._as_declared)

    def _under(self, rule: Rule) -> Declaration:
        from tunewell.runtime.rules import under

        return under(rule, self._as_declared)

    def _forget(self) -> None:
        """Drop every answer, since options or decisions have changed."""

        def changed(path: WarmPath) -> None:
            if path is self._warm:
                self.__call__ = path.call

        def successor() -> Callable[..., Any] | None:
            return self.__call__ if self._follow_rules() else None

        self._has_guessed = False
        self._histories: dict[Hashable, History] = {}
        self._fixed: dict[Hashable, WarmPath] = {}
        self._warm = WarmPath(self._declaration, self._answer, self._declaration.watch, changed, successor)
        self.__call__ = self._warm.call

    def _answer(self, configs: Configs, catalog: Catalog) -> Answer:
        """For a call that the warm path does not know."""
        if pinned := configs.declaration.pinned:
            from tunewell.runtime.exact import exact_answer

            return exact_answer(configs.declaration, pinned)(configs, catalog)
        if not can_be_tried(configs):
            # A gate takes a meta tensor for one on the CPU, so it must not remember this.
            variant = configs.runnable(configs.domain.config(configs.default), catalog)
            return Answer(Offer(configs.stored(configs.default), "default"), variant, is_lasting=False)
        answer = answer_for(configs, self._history(configs, catalog))
        if configs.is_reproducible:
            _tally_cost_of_same_bits(configs, answer.offer)
        if answer.measured is not None:
            self._note_search(configs.call.problem)
            self._forget_namesakes(only_guessers=catalog.options.mode != "retune")
        elif answer.offer.is_guess:
            self._has_guessed = True
        return answer

    def _history(self, configs: Configs, catalog: Catalog) -> History:
        histories, name = self._histories, (catalog.options, configs.device, canonical(configs.call.problem))
        if (history := histories.get(name)) is None:
            if len(histories) >= (_MOST_KEPT if self._declaration.keying.buckets else _MOST_KEPT_UNBUCKETED):
                histories.clear()
            history = histories[name] = History(self._declaration, configs.call, catalog)
        return history

    def _forget_namesakes(self, only_guessers: bool = False) -> None:
        for each in declared():
            if each.name == self.name and (each._has_guessed or not only_guessers):
                each._forget()

    def _note_search(self, tuned: Mapping[str, Any]) -> None:
        if len(self._searched) >= _MOST_KEPT:
            return
        self._searched.append(tuned)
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
