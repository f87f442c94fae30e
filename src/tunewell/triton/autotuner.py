"""The decorator, and Triton's `Autotuner` with its choice of config handed over to the runtime."""

from __future__ import annotations

import copy
import copyreg
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner as StockAutotuner
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import MockTensor

from tunewell.backends.protocol import declaring_module
from tunewell.backends.triton.configs import Configs
from tunewell.backends.triton.launch import Hooks
from tunewell.backends.triton.program import Triton
from tunewell.check.standard import Tolerance
from tunewell.core.errors import Error, did_you_mean
from tunewell.core.pytorch import untraced
from tunewell.core.records import Problem
from tunewell.solvers.declaration import (
    Buckets,
    Callbacks,
    Declaration,
    Keying,
    Solver,
    name_of_module,
    require_name,
)
from tunewell.triton.launcher import Cache, Launcher
from tunewell.triton.pickles import Reduced, by_place

_DECLARED_BY = ("configs", "keys", "fn")
_CHOSEN_BY = ("cache", "early_config_prune", "perf_model", "configs_top_k")


def autotune(
    configs: Sequence[Any],
    key: Iterable[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    name: str | None = None,
    outputs: Iterable[str] | None = None,
    bucket: Buckets | None = None,
    reference: Callable[..., Mapping[str, Any]] | None = None,
    check: bool | Tolerance | Callable[..., object] = True,
    inputs: Callable[[Problem], Sequence[Any]] | None = None,
    work: Callable[[Problem], tuple[float, float]] | None = None,
    **options: Any,
) -> Callable[[Any], Any]:
    """Takes every argument of `triton.autotune`, and `tw.Kernel`'s keywords and options.

    `name` defaults to the kernel's module and function. `outputs` names the arguments that it writes,
    which are otherwise found from its source. Results are always kept, whatever `cache_results` says.
    """
    written = None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
    own = _Own(name, written, bucket, Callbacks(reference, check, inputs, work), options, declaring_module())

    def decorate(fn: Any) -> Autotuner:
        if not hasattr(fn, "arg_names"):
            raise Error(f"{fn!r} is not a Triton kernel. Put @autotune above @triton.jit.")
        return Autotuner(
            own,
            *(fn, fn.arg_names, configs, key, reset_to_zero, restore_value, pre_hook, post_hook),
            *(prune_configs_by, warmup, rep, use_cuda_graph, do_bench, cache_results),
        )

    return decorate


class _Own(NamedTuple):
    """The arguments that `triton.autotune` does not have."""

    name: str | None
    outputs: tuple[str, ...] | None
    bucket: Buckets | None
    callbacks: Callbacks
    options: Mapping[str, Any]
    module: Mapping[str, Any]


class Autotuner(StockAutotuner):  # type: ignore[misc]
    """Each has its launcher's method as `run`, so that a warm launch makes few calls."""

    _is_run_replaced = False

    def __init__(self, own: _Own, *stock: Any) -> None:
        super().__init__(*stock)
        self._own, self._stock = own, stock
        self._default_hooks = [
            None if is_users else hook
            for hook, is_users in [
                (self.pre_hook, self.user_defined_pre_hook),
                (self.post_hook, self.user_defined_post_hook),
            ]
        ]
        for name in own.outputs or ():
            if name not in self.arg_names:
                raise Error(
                    f"`outputs` names {name!r}, which is no argument. {did_you_mean(name, self.arg_names)}"
                )
        self._declare()

    @untraced
    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if (launch := self._tunable.launch) and grid is not None and not self._is_run_replaced:
            return types.MethodType(launch, grid)  # It is several times as quick as a partial.
        return functools.partial(self.run, grid=grid, warmup=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """People change a kernel after decorating it."""
        is_made = "_tunable" in vars(self)
        if name == "run":
            self._is_run_replaced = True
        super().__setattr__(name, Cache(value, self._changed) if name == "cache" else value)
        if is_made and name in (*_DECLARED_BY, *_CHOSEN_BY):
            self._changed()
        if is_made and name in _DECLARED_BY:
            self._declare()

    def __deepcopy__(self, memo: object) -> Autotuner:
        return self  # Like a function, and so that a module that holds one can be copied.

    def __copy__(self) -> Autotuner:
        return _rebuilt(self._own, self.fn, self._stock[1:], self._settings())

    def __reduce__(self) -> tuple[Any, ...]:
        """By its place in a module. One that has none is decorated again, over a kernel that has one."""
        if found := by_place(self, self._modules()):
            return found
        if (inner := by_place(self.fn, self._modules())) is None:
            raise Error(
                f"{self._tunable.name} cannot be pickled. Keep it, or the kernel that it decorates, in a "
                "global variable of the module that declares it."
            )
        module = {name: self._own.module.get(name) for name in ("__name__", "__file__")}
        return _rebuilt, (
            self._own._replace(module=module),
            Reduced(inner),
            self._stock[1:],
            self._settings(),
        )

    def _modules(self) -> list[str]:
        return [self._own.module.get("__name__") or "__main__"]

    def _settings(self) -> dict[str, Any]:
        """What may have been changed since it was decorated."""
        before, after, _, do_bench = self._hooks()
        hooks = {"pre_hook": before, "post_hook": after, "do_bench": do_bench}
        names = "keys", "reset_to_zero", "restore_value", *_CHOSEN_BY, *filter(hooks.get, hooks)
        return {name: getattr(self, name) for name in names} | {
            "configs": list(self._declared if self._is_narrowed else self.configs),
            "cache": {key: config for key, config in self.cache.items() if self.cache.pinned(key)},
        }

    @untraced
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["run"](*args, **kwargs)

    @untraced
    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Through `run`, since the heuristics of Triton 3.4 have no `warmup`."""
        self.nargs: dict[str, Any] = dict(zip(self.arg_names, args, strict=False))
        configs, self.nargs = self.prune_configs(kwargs), {}  # It must not keep the tensors alive.
        mocks = list(map(MockTensor.wrap_dtype, args))
        return [self.fn.run(*mocks, warmup=True, **kwargs, **each.all_kwargs()) for each in configs]

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Any]:
        return list(self._pruned(self.nargs, kwargs) or self.configs)

    def _changed(self) -> None:
        self._tunable._forget()

    def _declare(self) -> None:
        own, function = self._own, self.base_fn
        module = name_of_module(function.__globals__)
        name = require_name(f"{module}.{function.__name__}" if own.name is None else own.name)
        self._declared = list(self.configs)
        self._as_declared = [each.all_kwargs() for each in self._declared]
        self._is_narrowed = False
        configs = Configs(self._declared)
        # As in Triton, what a config or an inner heuristic sets is no part of the key.
        derived = {*configs.outline.parameters, *_heuristics_of(self.fn)}
        keys = [each for each in self.keys if each in self.arg_names and each not in derived]
        solver = Solver(
            name, Triton(self, configs, own.outputs), configs.outline, Keying(name, keys, own.bucket)
        )
        declaration = Declaration(
            name, [solver], False, own.callbacks, own.options, own.module, is_borrowed=True
        )
        declaration.module = module
        self.__dict__.pop("_tunable", None)
        self._tunable = Launcher(declaration, self)

    def _pruned(self, named: dict[str, Any], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        if not self.early_config_prune and not self.perf_model:
            return self.configs if self._is_narrowed else None
        # Some pruners edit configs, which must not change what other calls have chosen.
        copies = list(map(copy.copy, self._declared))
        for each in copies:
            each.kwargs = dict(each.kwargs)
        originals = dict(zip(map(id, copies), self._declared, strict=True))
        # Triton's own rules, on an object of this call's own, since threads share `self`.
        state = types.SimpleNamespace(
            **{name: getattr(self, name) for name in _CHOSEN_BY}, nargs=named, configs=list(copies)
        )
        if not (pruned := StockAutotuner.prune_configs(state, kwargs)):
            state.configs_top_k = 1  # In Triton 3.8 a share can round down to none.
            pruned = StockAutotuner.prune_configs(state, kwargs)
        live = [original if (original := originals.get(id(each), each)) == each else each for each in pruned]
        return [each for each in live if each in self.configs] or live if self._is_narrowed else live

    def _hooks(self) -> Hooks:
        before, after = (
            None if hook is default else hook
            for hook, default in zip((self.pre_hook, self.post_hook), self._default_hooks, strict=True)
        )
        do_bench = vars(self).get("do_bench", self._do_bench)
        return Hooks(before, after, () if before else tuple(self.reset_to_zero), do_bench)


def _rebuilt(own: _Own, fn: Any, stock: tuple[Any, ...], settings: Mapping[str, Any]) -> Autotuner:
    """Users' pickles name this function and `_Own`, so both must stay here."""
    tuner = Autotuner(own, fn, *stock)
    for name, value in settings.items():
        setattr(tuner, name, value)
    return tuner


def _reduce_heuristics(heuristics: Any) -> Any:
    """Those above one of our kernels go by their place, since most hold lambdas. Others go as ever."""
    tuner = heuristics
    while isinstance(tuner, Heuristics):
        tuner = tuner.fn
    found = isinstance(tuner, Autotuner) and by_place(heuristics, tuner._modules())
    return found or heuristics.__reduce_ex__(2)


copyreg.pickle(Heuristics, _reduce_heuristics)


def _heuristics_of(kernel: Any) -> list[str]:
    return [*getattr(kernel, "values", ()), *_heuristics_of(kernel.fn)] if hasattr(kernel, "fn") else []
