"""One launch of a Triton kernel: its grid, how each config is tried, and how a miss records it."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.compiler.compiler import max_shared_mem
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from tunewell.backends.accelerator import Accelerator
from tunewell.backends.protocol import Variant
from tunewell.backends.triton.compiler import Compiler
from tunewell.backends.triton.configs import Configs
from tunewell.backends.triton.stock import Warmup
from tunewell.core.arrays import base_tensor, is_tensor
from tunewell.core.call import Call, Launching, TrialRun
from tunewell.core.errors import BuildError, Error, Starved
from tunewell.core.records import canonical, plain
from tunewell.toolchain.binaries import Shelf
from tunewell.toolchain.triton_faults import is_passing, reason_of, with_one_retry

_QUANTILES = (0.5, 0.2, 0.8)


class Hooks(NamedTuple):
    """The user's `pre_hook`, `post_hook`, `reset_to_zero` and `do_bench`. A hook not given is None."""

    before: Callable[..., object] | None
    after: Callable[..., object] | None
    zeroed: tuple[str, ...]
    do_bench: Callable[..., Any] | None


class Launch(Launching):
    """`keywords` are what the launch takes beside the kernel's own arguments: the grid, and options."""

    def __init__(
        self,
        kernel: Any,
        keywords: Mapping[str, Any],
        configs: Configs,
        hooks: Hooks,
        gpu: Accelerator | None,
    ) -> None:
        super().__init__(gpu)
        self._kernel, self.keywords, self.configs, self._hooks = kernel, keywords, configs, hooks
        self.timer = self._time if hooks.do_bench else None
        self.timings: dict[int, Any] = {}  # What `do_bench` answered, by the identity of the config.

    def trial(self, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TrialRun:
        variant.launcher()
        config, hooks, run = _config_of(variant), self._hooks, self._kernel.run
        keywords = {**kwargs, **self.keywords, **config.all_kwargs()}
        named = dict(zip(self._kernel.arg_names, args, strict=False)) | keywords
        zeroed = [base_tensor(named[name]) for name in hooks.zeroed if named.get(name) is not None]

        def once() -> None:
            if config.pre_hook:
                config.pre_hook(named)
            if hooks.before:
                hooks.before(named)
            for tensor in zeroed:
                tensor.detach().zero_()
            try:
                run(*args, **keywords)
            except Exception as error:
                if hooks.after:
                    hooks.after(named, exception=error)
                raise

        return (
            TrialRun(once, functools.partial(hooks.after, named, exception=None))
            if hooks.after
            else TrialRun(once)
        )

    def programs(self, variant: Variant, call: Call) -> int | None:
        return math.prod(grid_of(self._kernel, call, self.keywords["grid"], _config_of(variant)))

    def hollow(self) -> Launch:
        twin = copy.copy(self)
        twin.keywords = {**self.keywords, "grid": None}  # A grid's function often closes over the tensors.
        twin.timer = self.timer and twin._time
        return twin

    def status_of(self, error: BaseException) -> str:
        if is_passing(error):
            return "starved"
        # The interpreter meets a `static_assert` only when it runs.
        return "compile_error" if isinstance(error, CompilationError | PTXASError) else "launch_error"

    def variant(self, config: Any, call: Call, compiler: Compiler | None, shelf: Shelf) -> TritonVariant:
        if (gpu := self.accelerator) is None or compiler is None:
            return TritonVariant(self._kernel, config, None)
        try:
            with self.warming(config, call) as warmup:
                limit = max_shared_mem(triton.runtime.driver.active.get_current_device())
                binary = with_one_retry(lambda: compiler.build(warmup, shelf, limit))
        except OutOfResources as error:
            return TritonVariant(self._kernel, config, None, misfit=reason_of(error))
        except BuildError:
            raise
        except Exception as error:
            raise (Starved if is_passing(error) else BuildError)(reason_of(error)) from error
        return TritonVariant(self._kernel, config, binary, gpu)

    @contextlib.contextmanager
    def warming(self, config: Any, call: Call) -> Iterator[Warmup]:
        """This launch with a config, as one that only compiles. In the block its GPU is the current one."""
        gpu = self.accelerator
        with gpu.interface.device(gpu.place.index):  # Another thread starts on the first GPU.
            args, kwargs = self._as_hooked(config, call)
            yield Warmup(self._kernel, tuple(args), {**kwargs, **self.keywords, **config.all_kwargs()})

    def _as_hooked(self, config: Any, call: Call) -> tuple[list[Any], dict[str, Any]]:
        """A config's hook may set a descriptor's block shape, which the binary is made for."""
        names = self._kernel.arg_names[: len(call.args)]
        named = dict(zip(names, call.args, strict=False)) | call.kwargs
        descriptors = {name: copy.copy(each) for name, each in named.items() if hasattr(each, "block_shape")}
        if not config.pre_hook or not descriptors:
            return list(call.args), call.kwargs
        # It is shown tensors that have no memory, since it may also write to them.
        shown = {name: each.to("meta") if is_tensor(each) else each for name, each in named.items()}
        for descriptor in descriptors.values():
            descriptor.base = descriptor.base.to("meta")
        config.pre_hook(shown | descriptors | {**self.keywords, **config.all_kwargs()})
        for name, descriptor in descriptors.items():
            descriptor.base = named[name].base
        named |= descriptors
        return [named.pop(name) for name in names], named

    def _time(self, run: Callable[[], object], variant: Variant) -> float:
        assert self._hooks.do_bench is not None
        self.timings[id(_config_of(variant))] = answer = self._hooks.do_bench(run, quantiles=_QUANTILES)
        median = answer if isinstance(answer, numbers.Real) else answer[0]
        return float(median) if isinstance(median, numbers.Real) or is_tensor(median) else math.nan


class TritonVariant(Variant):
    """Triton keeps the binaries, and picks one for the arguments at each launch.

    `misfit` says why the GPU could not load it, where that was found without a binary.
    """

    def __init__(
        self, kernel: Any, config: Any, binary: Any, gpu: Accelerator | None = None, misfit: str = ""
    ) -> None:
        self._misfit = misfit
        self._kernel, self.config, self._binary, self._gpu = kernel, config, binary, gpu
        self.identity = id(config)

    def launcher(self) -> Callable[..., Any]:
        if self._misfit:
            raise BuildError(self._misfit)
        if self._gpu and self._binary is not None:  # A `jit_cache_hook` can keep Triton from compiling.
            try:
                with self._gpu.loading():
                    self._binary._init_handles()
            except OutOfResources as error:
                raise BuildError(reason_of(error)) from error
        return self._launch

    def _launch(self, *args: Any, **kwargs: Any) -> Any:
        kwargs |= self.config.all_kwargs()
        if self.config.pre_hook:
            self.config.pre_hook(dict(zip(self._kernel.arg_names, args, strict=False)) | kwargs)
        return self._kernel.run(*args, **kwargs)


def _config_of(variant: Variant) -> Any:
    assert isinstance(variant, TritonVariant)
    return variant.config


def recorded_launch(kernel: Any, call: Call, grid: Any, configs: Iterable[Any]) -> dict[str, Any]:
    """What a miss must hold of a launch, beyond its arrays and scalars, for it to be made again.

    `configs` are `triton.Config` objects. Those that differ only in options like `num_warps` share a grid.
    """
    grids: dict[str, list[Any]] = {}
    for config in configs:
        with contextlib.suppress(Exception):  # Such a config fails when it is tuned, as it would here.
            own = plain(
                {name: value for name, value in config.all_kwargs().items() if name in kernel.arg_names}
            )
            grids[canonical(own)] = [own, grid_of(kernel, call, grid, config)]
    dtypes = {name: each.name for name, each in call.named.items() if isinstance(each, tl.dtype)}
    return {name: {"replay": "dtype", "name": dtype} for name, dtype in dtypes.items()} | {
        "grid": {"replay": "grid", "positional": len(call.args), "grids": list(grids.values())}
    }


def grid_of(kernel: Any, call: Call, grid: Any, config: Any) -> list[int]:
    """The grid that a launch with this config would have. A grid function sees the heuristics' values."""
    meta, wrapper = call.named | config.all_kwargs(), kernel
    while hasattr(wrapper, "fn"):
        for name, heuristic in getattr(wrapper, "values", {}).items():
            meta[name] = heuristic(meta)
        wrapper = wrapper.fn
    return list(map(int, grid(meta) if callable(grid) else grid))


def replayed(name: str, entry: Mapping[str, Any]) -> Any:
    try:
        return tl.dtype(entry["name"]) if entry["replay"] == "dtype" else RecordedGrid(entry)
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise Error(f"The miss's record of {name} is damaged ({error!r}). Serve that call again.") from None


class RecordedGrid:
    """A grid function that is made from a miss, which holds one grid for each config.

    `positional` is how many arguments the launch passed by position. A pruning function sees only those.
    """

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.positional = int(entry["positional"])
        self._grids = [(dict(config), tuple(map(int, grid))) for config, grid in entry["grids"]]
        distinct = {grid for _, grid in self._grids}
        self.fixed = distinct.pop() if len(distinct) == 1 else ()  # The launch may have given it as a tuple.

    def __call__(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        matching = [
            (len(config), grid)
            for config, grid in self._grids
            if all(name in meta and plain(meta[name]) == value for name, value in config.items())
        ]
        if not matching:
            raise Error("The miss has no grid for this config. Serve the call again with today's configs.")
        return max(matching)[1]
