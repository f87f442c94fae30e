"""A Triton kernel's launches: the warm path, and what happens when it does not know the arguments."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import triton

from tunewell.backends.protocol import MOST_ENTRIES, Watch
from tunewell.backends.triton.configs import unwrapped
from tunewell.backends.triton.program import Tuner, launch_of, require_no_conflict
from tunewell.backends.warm_keys import UNREADABLE, WarmKeys
from tunewell.core.arrays import arrays_in, is_stateless, is_tensor
from tunewell.core.options import options
from tunewell.core.pytorch import unobserved, untraced
from tunewell.runtime.decision import decision_of
from tunewell.runtime.problem import bind, require_memory_in
from tunewell.runtime.tunable import Tunable
from tunewell.runtime.warm import Doubts, Mixes
from tunewell.solvers.declaration import Declaration
from tunewell.triton.announcement import announce
from tunewell.triton.warm_code import Fire, fire_for, launches_for

if TYPE_CHECKING:
    from tunewell.solvers.checker import Answer

_Entry = tuple[Any, Fire]  # A live config, and how to launch it.


class Cache(dict[Hashable, Any]):
    """Triton's `cache`. It shows each choice, and one that the user puts in it is followed."""

    def __init__(self, entries: Mapping[Hashable, Any], changed: Callable[[], None]) -> None:
        super().__init__(entries)
        self._changed = changed
        self._shown: dict[Hashable, Any] = {}

    def show(self, key: Hashable, config: Any) -> None:
        if len(self._shown) < MOST_ENTRIES:
            self._shown[key] = config
            super().__setitem__(key, config)

    def pinned(self, key: Hashable) -> Any:
        return config if (config := self.get(key)) is not self._shown.get(key) else None

    def has_pins(self) -> bool:
        return any(self.pinned(key) is not None for key in list(self))

    def __setitem__(self, key: Hashable, config: Any) -> None:
        self.update({key: config})

    def __delitem__(self, key: Hashable) -> None:
        super().__delitem__(key)
        self._changed()

    def update(self, *entries: Any) -> None:  # type: ignore[override]
        for key, config in dict(*entries).items():
            self._shown.pop(key, None)
            super().__setitem__(key, config)
        self._changed()

    def clear(self) -> None:
        super().clear()
        self._changed()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Decorator(Tuner, Protocol):
    """What a launcher needs of the decorator that owns it."""

    _declared: list[Any]
    _as_declared: list[dict[str, Any]]
    _is_narrowed: bool
    _is_run_replaced: bool
    _tunable: Launcher
    configs: list[Any]
    bench_time: float

    def __getattr__(self, name: str) -> Any:
        """The other attributes are those of Triton's own class, which has no types."""


class Launcher(Tunable):
    def __init__(self, declaration: Declaration, tuner: Decorator) -> None:
        self._tuner = tuner
        self._table: dict[Hashable, _Entry] = {}
        self._grids = declaration.kinds.of("(grid)")
        self._current_gpu: Callable[[], int] | None = None  # Only where the GPUs are not all one model.
        super().__init__(declaration)

    def _forget(self) -> None:
        super()._forget()
        self._table.clear()
        self._doubts: Doubts[_Entry] = Doubts(self._tuner.arg_names)
        self._keys: WarmKeys | None = None  # The kernel is not read before its first launch.
        self._mixes: Mixes[_Entry] | None = None
        self.launch: Callable[..., Any] | None = None  # As `_run` with the grid first, and quicker.
        if not self._tuner._is_run_replaced and self._tuner.__dict__.get("_tunable", self) is self:
            self._tuner.__dict__["run"] = self._run

    @untraced
    def _run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup:  # It has come through heuristics above. It launches nothing, so nothing can be timed.
            return self._tuner.warmup(*args, grid=grid, **kwargs)[0]
        entry = self._table.get(key := self._key(grid, args, kwargs)) or self._doubts.answer(
            key, args, kwargs
        )
        if entry is None and self._mixes and not self._current_gpu:
            entry = self._mixes.answer(key, args, kwargs, grid)
        if entry is None:
            if self._is_replaced():
                return self._tuner.run(*args, grid=grid, **kwargs)
            with unobserved():
                entry = self._miss(grid, args, kwargs)
        self._tuner.__dict__["best_config"], fire = entry
        try:
            return fire(grid, args, kwargs)
        except Exception:
            self._require_memory(args, kwargs)
            raise

    def _require_memory(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A key does not show that a tensor is under `vmap`, so a warm launch asks once it has failed."""
        require_memory_in(dict(zip(self._tuner.arg_names, args, strict=False)) | kwargs)

    def _key(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """None if the arguments have none."""
        if (keys := self._keys) is None:
            reading = self._tuner.arg_names, self._watch(), _reader_for
            keys = self._keys = WarmKeys(*reading)
            self._mixes = Mixes(self._declaration.kinds, *reading)
        try:
            key = *keys.read(args, kwargs), type(grid) is tuple and self._grids[grid]  # type: ignore[misc]
            hash(key)
        except UNREADABLE:
            return None
        return (key, self._current_gpu()) if self._current_gpu else key

    def _watch(self) -> Watch:
        tuner, declaration = self._tuner, self._declaration
        if len(tuner._declared) == 1:
            return Watch(frozenset(declaration.keying.names))  # Nothing is chosen, so no size matters.
        watch = declaration.watch()
        # A pruner sees each actual value of the key, and a pin names one.
        if tuner.early_config_prune or tuner.perf_model or tuner.cache.has_pins():
            return watch._replace(exact=watch.exact | watch.bucketed, bucketed=frozenset())
        return watch

    def _is_replaced(self) -> bool:
        tuner = self._tuner
        if not tuner._is_narrowed and [each.all_kwargs() for each in tuner.configs] != tuner._as_declared:
            tuner.configs = tuner.configs  # They were changed in place.
        return tuner._tunable is not self

    def _miss(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Entry:
        self._require_memory(args, kwargs)
        tuner, name, answer = self._tuner, _stock_key(self._tuner, args, kwargs), None
        config = tuner.configs[0] if len(tuner._declared) == 1 else tuner.cache.pinned(name)
        if config is None:
            config, answer = self._chosen(name, args, {**kwargs, "grid": grid, "warmup": False})
            if answer is None or answer.is_lasting:
                tuner.cache.show(name, config)
        require_no_conflict(self.name, config.all_kwargs(), kwargs)
        entry = config, fire_for(tuner.fn, config, len(args), kwargs)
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
            self.launch, run = launches_for(
                code,
                find=self._table.get,
                grids=self._grids,
                attributes=tuner.__dict__,
                slower=self._run,
                explain=self._require_memory,
            )
            if not tuner._is_run_replaced:
                tuner.__dict__["run"] = run
        return entry

    def _chosen(
        self, name: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Answer | None]:
        """The live config, and the runtime's answer unless there was only one."""
        tuner, started = self._tuner, time.perf_counter()
        catalog = self._declaration.catalog()
        configs = bind(self._declaration, args, kwargs, catalog)
        launch = launch_of(configs.call)
        if (gpu := launch.accelerator) and not self._current_gpu and gpu.is_among_others:
            self._current_gpu = gpu.interface.current_device
        if len(launch.configs.all) == 1 and not tuner._is_narrowed:
            return launch.configs.all[0], None
        if tuner._is_narrowed and catalog.options.mode != "strict":
            with options(mode="serve"):  # A search among a few configs must not be stored as one among all.
                catalog = self._declaration.catalog()
        answer = self._answer(configs, catalog)
        config, has_searched = launch.configs.live(answer.offer.config), answer.measured is not None
        if has_searched:
            tuner.bench_time = time.perf_counter() - started
            if before := tuner._hooks().before:
                before(
                    dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs(),
                    reset_only=True,
                )
        if not answer.offer.is_guess and (has_searched or name not in tuner.cache):
            trials = decision_of(answer, configs, self._history(configs, catalog)).measurements
            announce(tuner, name, config, launch, trials, has_searched)
        return config, answer


def _stock_key(tuner: Decorator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    named = dict(zip(tuner.arg_names, args, strict=False))
    named |= {name: value for name, value in kwargs.items() if name in tuner.arg_names}
    values = [unwrapped(named[name]) for name in tuner.keys if name in named]
    # A tensor in the key must not be kept alive by it.
    values = [tuple(each.shape) if is_tensor(each) else each for each in values]
    values = [tuple(each) if isinstance(each, list) else each for each in values]
    return *values, *(str(each.dtype) for each in named.values() if hasattr(each, "dtype"))


def _reader_for(value: Any, is_exact: bool) -> str | None:
    if isinstance(value, triton.language.constexpr):
        return "type({0}.value), {0}.value"
    is_plain = is_stateless(value) or (isinstance(value, tuple) and not arrays_in(value))
    return "{0}" if is_exact and is_plain and not isinstance(value, int) else None
