"""A Triton kernel's launches: the warm path, and what happens when it does not know the arguments."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import triton

from tunewell.backends.protocol import MOST_ENTRIES, Watch
from tunewell.backends.triton.compiler import Owner, attach
from tunewell.backends.triton.configs import Configs
from tunewell.backends.triton.program import Triton, jitted_in, launch_of, require_no_conflict
from tunewell.backends.warm_keys import WarmKeys
from tunewell.core.arrays import arrays_in, is_stateless
from tunewell.core.options import options
from tunewell.core.pytorch import unobserved, untraced
from tunewell.core.records import NOTHING
from tunewell.core.rules import NO_RULE, Rule, Signature
from tunewell.runtime.decision import decision_of
from tunewell.runtime.problem import bind, require_memory_in
from tunewell.runtime.rules import under
from tunewell.runtime.tunable import Tunable
from tunewell.runtime.warm import Doubts, Mixes
from tunewell.solvers.declaration import (
    Buckets,
    Callbacks,
    Declaration,
    Keying,
    Solver,
    name_of_module,
    require_name,
)
from tunewell.triton.announcement import announce
from tunewell.triton.loaded_kernels import name_of, signature_of
from tunewell.triton.pins import Pins, stock_key
from tunewell.triton.view import View
from tunewell.triton.warm_code import Fire, Guard, Launches, fire_for, launches_for

if TYPE_CHECKING:
    from tunewell.solvers.checker import Answer

Entry = tuple[Any, Fire]  # A live config, and how to launch it.

_CHECKED_AS_USUAL = Callbacks(None, True, None, None)


class Launcher(Tunable):
    """Chooses and launches for one `Autotuner`. The keywords are those of our `autotune`, but for `given`.

    That is what the caller of a plain `triton.jit` kernel has passed for the parameters that are tuned.
    `enter(grid, args, kwargs)` launches. So does `launch(grid, *args, **kwargs)`, once there is one.
    """

    def __init__(
        self,
        tuner: Any,
        *,
        name: str | None = None,
        outputs: tuple[str, ...] | None = None,
        bucket: Buckets | None = None,
        callbacks: Callbacks = _CHECKED_AS_USUAL,
        options: Mapping[str, Any] = NOTHING,
        module: Mapping[str, Any] | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self._tuner, self._name, self._outputs, self._bucket = tuner, name, outputs, bucket
        self._callbacks, self._options = callbacks, options
        self._module = module or tuner.base_fn.__globals__
        self.view, self.pins = View(tuner, given), Pins(tuner)
        self._table: dict[Hashable, Entry] = {}
        self._current_gpu: Callable[[], int] | None = None  # Only where the GPUs are not all one model.
        super().__init__(self._under(NO_RULE))

    def reread(self) -> None:
        """For when the tuner's configs, key or kernel have changed."""
        rule, self.view = self.view.rule, View(self._tuner, self.view.given)
        self._declaration = self._under(rule)
        self._forget()

    def keep_up(self) -> None:
        """Follow the tuner and the rules, since either may have changed."""
        if self.view.is_outdated():
            self.reread()
        self._follow_rules()

    def _signature(self) -> Signature:
        return signature_of(self._tuner, self.name)

    def _under(self, rule: Rule) -> Declaration:
        tuner, view = self._tuner, self.view
        view.rule = rule
        name = require_name(name_of(tuner) if self._name is None else self._name)
        self._offered = [view.pinned()] if rule.config else view.listed
        configs = Configs(self._offered)
        # As in Triton, what a config or an inner heuristic sets is no part of the key.
        derived = {*configs.outline.parameters, *_heuristics_of(tuner.fn)}
        keys = [each for each in tuner.keys if each in tuner.arg_names and each not in derived]
        solver = Solver(
            name, Triton(view, configs, self._outputs), configs.outline, Keying(name, keys, self._bucket)
        )
        declaration = Declaration(
            name, [solver], False, self._callbacks, self._options, self._module, is_borrowed=True
        )
        declaration.module = name_of_module(tuner.base_fn.__globals__)
        key = rule.key and [each for each in rule.key if each not in derived]
        return under(rule._replace(key=key, config=NOTHING), declaration)

    def _forget(self) -> None:
        super()._forget()
        self._table.clear()
        self._grids = self._declaration.kinds.of("(grid)")
        self._doubts: Doubts[Entry] = Doubts(self._tuner.arg_names)
        self._keys: WarmKeys | None = None  # The kernel is not read before its first launch.
        self._mixes: Mixes[Entry] | None = None
        self._offer(None)

    def _offer(self, launches: Launches | None) -> None:
        self.launch = launches and launches.launch
        self.enter: Fire = launches.enter if launches else self._slower

    @untraced
    def _slower(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], warmup: bool = False) -> Any:
        if warmup:  # It has come through heuristics above. It launches nothing, so nothing can be timed.
            return self._tuner.warmup(*args, grid=grid, **kwargs)[0]
        entry = self._table.get(key := self._key(grid, args, kwargs)) or self._doubts.answer(
            key, args, kwargs
        )
        if entry is None and self._mixes and not self._current_gpu:
            entry = self._mixes.answer(key, args, kwargs, grid)
        return self._fired(entry or self._cold(grid, args, kwargs), grid, args, kwargs)

    def _fired(self, entry: Entry, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tuner.__dict__["best_config"], fire = entry
        try:
            return fire(grid, args, kwargs)
        except Exception:
            self._explain(args, kwargs)
            raise

    def _explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A key does not show that a tensor is under `vmap`, so a warm launch asks once it has failed."""
        require_memory_in(self._named(args, kwargs))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._tuner.arg_names, args, strict=False)) | kwargs

    def _key(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """None if the arguments have none, or before the first launch."""
        if (keys := self._keys) is None:
            return None
        try:
            key = *keys.read(args, kwargs), type(grid) is tuple and self._grids[grid]  # type: ignore[misc]
            hash(key)
        except Exception:
            return None
        return (key, self._current_gpu()) if self._current_gpu else key

    def _watch(self) -> Watch:
        declaration = self._declaration
        if len(self._offered) == 1:
            return Watch(frozenset(declaration.keying.names))  # Nothing is chosen, so no size matters.
        watch = declaration.watch()
        # A pruner sees each actual value of the key, and a pin names one.
        if self.view.prunes() or self.pins.all():
            return watch._replace(exact=watch.exact | watch.bucketed, bucketed=frozenset())
        return watch

    def _cold(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        with unobserved():
            self.keep_up()
            return self._entry(grid, args, kwargs)

    def _entry(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        """For a launch that the warm path does not know. It is remembered, as far as its evidence goes."""
        require_memory_in(self._named(args, kwargs))
        attach(jitted_in(self._tuner.fn), self._as_owner())
        name = stock_key(self._tuner, args, kwargs)
        config, answer = self._config_for(name, args, {**kwargs, "grid": grid, "warmup": False})
        require_no_conflict(self.name, config.all_kwargs(), kwargs)
        entry = config, fire_for(self._tuner.fn, config, len(args), kwargs, self._guard(name, config))
        if self._keys is None:
            reading = self._tuner.arg_names, self._watch(), _reader_for
            self._keys, self._mixes = WarmKeys(*reading), Mixes(self._declaration.kinds, *reading)
        # Choosing may have brought new tiles or found other GPUs, which change the key.
        if (key := self._key(grid, args, kwargs)) is None or (answer and not answer.is_lasting):
            return entry
        if answer and answer.is_doubtful:
            self._doubts.note(key, entry, answer)
            return entry
        if len(self._table) >= MOST_ENTRIES:
            self._table.clear()
        self._table[key] = entry
        if self._mixes and answer and answer.basis:
            self._mixes.note(entry, answer.basis, args, kwargs, grid)
        if self.launch is None and not self._current_gpu and (code := self._keys and self._keys.code):
            launches = launches_for(
                code,
                find=self._table.get,
                grids=self._grids.__getitem__,
                attributes=self._tuner.__dict__,
                slower=self._slower,
                explain=self._explain,
            )
            self._offer(launches)
        return entry

    def _as_owner(self) -> Owner:
        declaration = self._declaration
        shelf, key = lambda: declaration.catalog().shelf(), declaration.keying.names
        return Owner(self.name, shelf, lambda: declaration.build, key)

    def _guard(self, name: Hashable, config: Any) -> Guard | None:
        """What a warm launch must look at, where the tuner does not tell of its changes."""
        return None

    def _config_for(
        self, name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Answer | None]:
        """The live config, and the runtime's answer if it was asked. `name` is Triton's key."""
        if len(self._offered) == 1:
            return self._offered[0], None
        if (config := self.pins.pinned(name)) is not None:
            return config, None
        config, answer = self._chosen(name, args, kwargs)
        if (answer is None or answer.is_lasting) and len(self._tuner.cache) < MOST_ENTRIES:
            self.pins.show(name, config)
        return config, answer

    def _chosen(
        self, name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Answer | None]:
        """The live config, and the runtime's answer unless pruning left only one."""
        tuner, started, is_narrowed = self._tuner, time.perf_counter(), self.view.is_narrowed
        catalog = self._declaration.catalog()
        configs = bind(self._declaration, args, kwargs, catalog)
        launch = launch_of(configs.call)
        if (gpu := launch.accelerator) and not self._current_gpu and gpu.is_among_others:
            self._current_gpu = gpu.interface.current_device
        if len(launch.configs.all) == 1 and not is_narrowed:
            return launch.configs.all[0], None
        if is_narrowed and catalog.options.mode != "strict":
            with options(mode="serve"):  # A search among a few configs must not be stored as one among all.
                catalog = self._declaration.catalog()
        answer = self._answer(configs, catalog)
        config, has_searched = launch.configs.live(answer.offer.config), answer.measured is not None
        if has_searched:
            tuner.bench_time = time.perf_counter() - started
            self._after_search(config, args, kwargs)
        if not answer.offer.is_guess and (has_searched or name not in tuner.cache):
            trials = decision_of(answer, configs, self._history(configs, catalog)).measurements
            announce(tuner, name, config, launch, trials, has_searched)
        return config, answer

    def _after_search(self, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.view.hooks().before:
            self._reset(config, args, kwargs)

    def _reset(self, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """As Triton does between its tuning and the launch, on the caller's own tensors."""
        self._tuner.pre_hook(self._named(args, kwargs) | config.all_kwargs(), reset_only=True)


def _heuristics_of(kernel: Any) -> list[str]:
    return [*getattr(kernel, "values", ()), *_heuristics_of(kernel.fn)] if hasattr(kernel, "fn") else []


def _reader_for(value: Any, is_exact: bool) -> str | None:
    if isinstance(value, triton.language.constexpr):
        return "type({0}.value), {0}.value"
    is_plain = is_stateless(value) or (isinstance(value, tuple) and not arrays_in(value))
    return "{0}" if is_exact and is_plain and not isinstance(value, int) else None
