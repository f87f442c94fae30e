"""Takes over every `Autotuner` in the process, by replacing two methods of Triton's class.

A library's object stays its own: its class, its attributes and its `cache` are never swapped for ours.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import math
import time
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import autotuner as stock
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.errors import OutOfResources, PTXASError

from tunewell.backends.protocol import Watch
from tunewell.backends.triton.compiler import Owner, attach, attach_to_all, compiler_of
from tunewell.catalog.layers import Catalog
from tunewell.core.options import after_configure, after_rules, current_options
from tunewell.core.pytorch import untraced
from tunewell.startup.children import pass_on
from tunewell.toolchain.triton_code import is_jitted
from tunewell.triton import plain_kernels
from tunewell.triton.guest import Guest, Unadoptable, say_left
from tunewell.triton.loaded_kernels import name_of
from tunewell.triton.pins import stock_key
from tunewell.triton.view import is_tritons
from tunewell.triton.warm_code import Fire, Guard

if TYPE_CHECKING:
    from tunewell.solvers.checker import Answer

# Triton reads these on every launch, and libraries change them in place. So a warm launch looks too.
_IS_UNCHANGED = "tuner.fn is kernel and config.kwargs == values"
_IS_SOLE = "tuner.configs == configs"
_IS_CACHED = "tuner.cache.get(name) is config and len(tuner.configs) > 1"
_TIMES_A_SOLE_CONFIG = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)

_UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # Triton's tuner skips such configs.

_UNSET = object()
_bound = types.MethodType  # It is several times as quick as a partial.

_originals: dict[str, Any] = {}  # Triton's own methods, by name.


def adopt() -> None:
    """Hand every Triton autotuner to tunewell, in this process and in the children that it starts.

    That covers subclasses, kernels that are decorated already, and the plain `triton.jit` kernels to which
    the rules give a space. A kernel that cannot be adopted runs as it did, with one warning.
    """
    if not _originals:
        _originals["__getitem__"] = Autotuner.__getitem__
        Autotuner.__getitem__ = _getitem
        _replace_run()
        _watch_compiles()
        after_rules.append(plain_kernels.watch_if_ruled)
        after_configure.append(plain_kernels.forget)
    pass_on()
    plain_kernels.watch_if_ruled()


def _watch_compiles() -> None:
    """So that plain kernels too are served from bundles, and their compiles are counted."""
    attach_to_all(_owner_of)
    for each in gc.get_referrers(triton.JITFunction):
        # One that has been launched already holds Triton's own compiler.
        if type(each) is triton.JITFunction and "compile" in vars(each) and not compiler_of(each):
            attach(each, _owner_of(each))


def _owner_of(jitted: Any) -> Owner:
    return Owner(name_of(jitted), lambda: Catalog(current_options(), (), ()).shelf())


def _replace_run() -> None:
    if is_tritons(run := Autotuner.run):
        _originals["run"], Autotuner.run = run, _run
        return
    # A library has wrapped it, as fla does to hold a lock. The function inside its wrapper is given new code.
    for each in gc.get_referrers(vars(stock)):
        if isinstance(each, types.FunctionType) and each.__code__.co_qualname == "Autotuner.run":
            _originals["run"] = types.FunctionType(each.__code__, each.__globals__)
            Autotuner._adopted_run = _run
            each.__code__ = (lambda self, *args, **kwargs: self._adopted_run(*args, **kwargs)).__code__


@untraced
def _run(self: Any, *args: Any, grid: Any = _UNSET, warmup: Any = _UNSET, **kwargs: Any) -> Any:
    if not (launcher := self.__dict__.get("_tunable")) or launcher._tuner is not self:
        launcher = adopted(self)
    if launcher and grid is not _UNSET:
        if warmup is False:
            return launcher.enter(grid, args, kwargs)
        if warmup is True:
            return launcher.warm_up(grid, args, kwargs)
    given = {name: each for name, each in (("grid", grid), ("warmup", warmup)) if each is not _UNSET}
    return _originals["run"](self, *args, **given, **kwargs)


@untraced
def _getitem(self: Any, grid: Any) -> Callable[..., Any]:
    try:
        # Where `run` is not ours on this very object, a library has code there that must not be skipped.
        if self.run == (launcher := self._tunable).our_run and (launch := launcher.launch):
            return _bound(launch, grid)
    except AttributeError:
        if vars(self).keys().isdisjoint(("_tunable", "_was_launched")):
            return functools.partial(_launch_first, self, grid)
    return _originals["__getitem__"](self, grid)  # type: ignore[no-any-return]


@untraced
def _launch_first(tuner: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _originals["__getitem__"](tuner, grid)(*args, **kwargs)
    vars(tuner)["_was_launched"] = True
    if "_tunable" not in vars(tuner):
        say_left(_label(tuner), "its `run` has been replaced by one that does not call Triton's")
    return result


def adopted(tuner: Any) -> Adopted | None:
    """Its launcher. That is made at the first launch, when a subclass has finished its `__init__`."""
    state = vars(tuner)
    # A copy has None or its original's launcher. False is for a tuner that cannot be adopted at all.
    if (launcher := state.get("_tunable")) is None or (launcher and launcher._tuner is not tuner):
        try:
            state["_tunable"] = Adopted(tuner)
        except Exception as error:
            state["_tunable"] = False
            say_left(_label(tuner), error)
    return state["_tunable"] or None


def _label(tuner: Any) -> str:
    function = getattr(tuner, "base_fn", type(tuner))
    return f"{function.__module__}.{function.__name__}"


class Adopted(Guest):
    def __init__(self, tuner: Any) -> None:
        if not vars(tuner).keys() >= {"configs", "fn"} or not isinstance(vars(tuner).get("cache"), dict):
            raise Unadoptable("it keeps its configs or its cache in a way of its own")
        self.our_run = types.MethodType(_run, tuner)
        super().__init__(tuner)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unadopted, ()  # A copy of the tuner gets a launcher of its own.

    def __deepcopy__(self, memo: object) -> Any:
        return None

    def warm_up(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For one that comes through heuristics above. Triton would time launches that do nothing."""
        self.keep_up()
        tuner, view, keywords = self._tuner, self.view, {**kwargs, "grid": grid, "warmup": True}
        if not view.rule.adopt:
            return _originals["run"](tuner, *args, **keywords)
        chosen = view.pinned() or tuner.cache.get(stock_key(tuner, args, kwargs))
        configs = [chosen] if chosen else self._unpruned(args, keywords)
        tuner.best_config = configs[0]
        binaries = []
        for each in configs:
            with contextlib.suppress(Exception):  # A search will leave it out.
                binaries.append(tuner.fn.run(*args, **keywords, **each.all_kwargs()))
        return binaries[0] if binaries else tuner.fn.run(*args, **keywords, **configs[0].all_kwargs())

    def _as_before(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _originals["run"](self._tuner, *args, grid=grid, warmup=False, **kwargs)

    def _as_left(self) -> Fire:
        is_reproducible = current_options(self._declaration.options).reproducible
        return self._with_first_config if is_reproducible and len(self.view.listed) > 1 else self._as_before

    def _with_first_config(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Triton's timing would choose the bits, so the first config that can run is pinned instead."""
        tuner = self._tuner
        if (name := stock_key(tuner, args, kwargs)) not in tuner.cache:
            keywords = {**kwargs, "grid": grid, "warmup": False}
            for config in self._unpruned(args, keywords):
                tuner.cache[name] = config
                self._reset(config, args, keywords)
                with contextlib.suppress(*_UNFIT):
                    return self._as_before(grid, args, kwargs)
        return self._as_before(grid, args, kwargs)

    def _unpruned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        positional = dict(zip(self._tuner.arg_names, args, strict=False))
        return self.view.pruned(positional, kwargs) or self.view.listed

    def _watch(self) -> Watch:
        """Each of Triton's keys gets its entry in `cache`, even where a bucket lets them share a decision."""
        watch = super()._watch()
        exact = watch.exact.union(self._tuner.keys if len(self.view.listed) > 1 else ())
        return watch._replace(exact=exact, bucketed=watch.bucketed - exact)

    def _chosen(
        self, name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Answer | None]:
        tuner, inner = self._tuner, self._tuner.fn
        for method in "_bench", *["check_disk_cache"] * bool(tuner.cache_results):
            if not is_tritons(getattr(tuner, method)):
                raise Unadoptable(f"it has a `{method}` of its own")
        while type(inner) is Heuristics:
            inner = inner.fn
        if not is_jitted(inner):
            raise Unadoptable(f"a {type(inner).__name__} stands between its autotuner and its kernel")
        return super()._chosen(name, args, kwargs)

    def _config_for(
        self, name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Answer | None]:
        """On the first launch with a key, the program finds all that Triton's tuning would have left."""
        tuner, started = self._tuner, time.perf_counter()
        is_new = len(self.view.listed) > 1 and name not in tuner.cache
        config, answer = super()._config_for(name, args, kwargs)
        if len(self.view.listed) > 1 and tuner.cache.get(name) is not config:
            self.pins.show(name, config)
        if is_new and (answer or self.view.rule.config or _TIMES_A_SOLE_CONFIG):
            tuner.bench_time = time.perf_counter() - started
            vars(tuner).setdefault("configs_timings", {}).setdefault(config, [math.inf] * 3)
            self._reset(config, args, kwargs)
        tuner.nargs = None
        return config, answer

    def _after_search(self, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Triton resets by its own key, which may not be new although the problem is."""

    def _guard(self, name: Hashable, config: Any) -> Guard:
        tuner, values = self._tuner, dict(config.kwargs)

        def otherwise(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            is_ours = name in tuner.cache and self.pins.pinned(name) is None and config.kwargs == values
            if is_ours and tuner.cache[name] is not config and self.view is view and not view.is_outdated():
                self.pins.show(name, config)  # A call that Triton keys alike has shown its own config since.
                return self._slower(grid, args, kwargs)
            self._table.pop(self._key(grid, args, kwargs), None)
            return self._fired(self._cold(grid, args, kwargs), grid, args, kwargs)

        test = _IS_CACHED if len((view := self.view).listed) > 1 else _IS_SOLE
        scope = {"tuner": tuner, "name": name, "config": config, "values": values}
        return Guard(f"{test} and {_IS_UNCHANGED}", scope | {"configs": copy.copy(tuner.configs)}, otherwise)


def _unadopted() -> None:
    return None
