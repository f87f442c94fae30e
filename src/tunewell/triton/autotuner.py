"""The decorator, and Triton's `Autotuner` with its choice of config handed over to the runtime."""

from __future__ import annotations

import copyreg
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from triton.runtime.autotuner import Autotuner as StockAutotuner
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import MockTensor

from tunewell.backends.protocol import declaring_module
from tunewell.check.standard import Tolerance
from tunewell.core.errors import Error, did_you_mean
from tunewell.core.pytorch import untraced
from tunewell.core.records import Problem
from tunewell.solvers.declaration import Buckets, Callbacks
from tunewell.triton.launcher import Launcher
from tunewell.triton.pickles import Reduced, by_place
from tunewell.triton.pins import Cache
from tunewell.triton.view import PRUNED_BY
from tunewell.triton.warm_code import Launches

_DECLARED_BY = ("configs", "keys", "fn")
_CHOSEN_BY = ("cache", *PRUNED_BY)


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
        for name in own.outputs or ():
            if name not in self.arg_names:
                raise Error(
                    f"`outputs` names {name!r}, which is no argument. {did_you_mean(name, self.arg_names)}"
                )
        self._tunable = _OwnLauncher(self, **own._asdict())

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
        if is_made and name in _DECLARED_BY:
            self._tunable.reread()
        elif is_made and name in _CHOSEN_BY:
            self._changed(value if name == "cache" else ())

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
        view = self._tunable.view
        before, after, _, do_bench = view.hooks()
        hooks = {"pre_hook": before, "post_hook": after, "do_bench": do_bench}
        names = "keys", "reset_to_zero", "restore_value", *_CHOSEN_BY, *filter(hooks.get, hooks)
        return {name: getattr(self, name) for name in names} | {
            "configs": list(view.listed if view.is_narrowed else self.configs),
            "cache": self._tunable.pins.all(),
        }

    @untraced
    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        return self._tunable._slower(grid, args, kwargs, warmup)

    @untraced
    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Through `run`, since the heuristics of Triton 3.4 have no `warmup`."""
        self.nargs: dict[str, Any] = dict(zip(self.arg_names, args, strict=False))
        configs, self.nargs = self.prune_configs(kwargs), {}  # It must not keep the tensors alive.
        mocks = list(map(MockTensor.wrap_dtype, args))
        return [self.fn.run(*mocks, warmup=True, **kwargs, **each.all_kwargs()) for each in configs]

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Any]:
        return list(self._tunable.view.pruned_by_triton(self.nargs, kwargs))

    prune_configs.is_like_tritons = True  # type: ignore[attr-defined]

    def _changed(self, pinned: Iterable[Hashable]) -> None:
        self._tunable.pins.disown(pinned)
        self._tunable._forget()


class _OwnLauncher(Launcher):
    def _offer(self, launches: Launches | None) -> None:
        super()._offer(launches)
        if not self._tuner._is_run_replaced:
            self._tuner.__dict__["run"] = (
                launches.run if launches else types.MethodType(Autotuner.run, self._tuner)
            )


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
