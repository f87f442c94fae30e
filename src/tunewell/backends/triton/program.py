"""A Triton kernel under an autotuner, as a source."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars

from tunewell.backends.accelerator import Accelerator, HostWithTorch, accelerator_at
from tunewell.backends.protocol import Program, Reading, Sensitivity, Source
from tunewell.backends.python import CallerProgram
from tunewell.backends.triton.accesses import accesses_of
from tunewell.backends.triton.compiler import compiler_of
from tunewell.backends.triton.configs import Configs, unwrapped
from tunewell.backends.triton.launch import (
    Hooks,
    Launch,
    RecordedGrid,
    TritonVariant,
    recorded_launch,
    replayed,
)
from tunewell.backends.triton.stock import Label
from tunewell.core.arrays import base_tensor, is_tensor, tensor_array
from tunewell.core.call import Call, Place
from tunewell.core.domain import Outline
from tunewell.core.errors import ArgumentError
from tunewell.core.records import Build, Config, digest, plain
from tunewell.toolchain.python_code import portable_digest
from tunewell.toolchain.triton_code import is_jitted, kernel_digest

if TYPE_CHECKING:
    from tunewell.toolchain.binaries import Shelf

# These change binaries through options, so Triton's own list leaves them out.
_SETTINGS = ("TRITON_DEBUG", "PTXAS_OPTIONS")


class TunedArgument(ArgumentError, ValueError):
    """A launch passes what a config sets."""


class Tuner(Protocol):
    """The autotuner. It is read at each new launch, since users change its attributes after decorating."""

    fn: Any
    given: Mapping[str, Any] | None  # What the caller of a plain kernel passed for its tuned parameters.

    @property
    def reset_to_zero(self) -> list[str]: ...

    @property
    def restore_value(self) -> list[str]: ...

    def pruned(self, named: dict[str, Any], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        """The configs that pruning leaves for these arguments, or None if the kernel has no pruning."""

    def hooks(self) -> Hooks: ...


class Triton(Source):
    def __init__(self, tuner: Tuner, configs: Configs, outputs: tuple[str, ...] | None) -> None:
        self._given = tuner, configs, outputs

    def _read(self, reading: Reading) -> Program:
        return TritonProgram(reading.kernel, *self._given, reading.parameters, reading.key)


class TritonProgram(CallerProgram):
    has_outlines = has_replay = True

    def __init__(
        self,
        name: str,
        tuner: Tuner,
        configs: Configs,
        outputs: tuple[str, ...] | None,
        tuned: Collection[str],
        key: Collection[str],
    ) -> None:
        self._name, self._tuner, self._configs, self._kernel = name, tuner, configs, tuner.fn
        self._jitted, self._key = jitted_in(tuner.fn), key
        self._accesses = accesses_of(self._jitted)
        self._written = self._accesses.written if outputs is None else frozenset(outputs)
        self._parameters = inspect.signature(self._jitted.fn).parameters
        self._defaults = dict.fromkeys(key) | {
            name: each.default
            for name, each in self._parameters.items()
            if each.default is not each.empty and name not in tuned
        }
        arguments = list(self._parameters)
        self.names = arguments[: min(map(arguments.index, self._parameters.keys() & tuned), default=None)]
        constants = constants_of(self._jitted)
        # Triton itself picks a binary for its tensors' alignment, and launches on the current device.
        self.sensitivity = Sensitivity(sees_extents=True, specialised=frozenset(constants), heeds_place=False)
        self._is_interpreted = not isinstance(self._jitted, triton.JITFunction)
        functions = [value for each in configs.all for value in each.kwargs.values() if is_jitted(value)]
        source = kernel_digest([tuner.fn, sorted(functions, key=lambda each: each.__name__)], portable_digest)
        settings = get_cache_invalidating_env_vars() | {
            name: os.environ[name] for name in _SETTINGS if os.environ.get(name)
        }
        target = " ".join(
            ["interpreter" if self._is_interpreted else "GPU", *sorted(map("=".join, settings.items()))]
        )
        compiler = f"Triton {triton.__version__}{_local_version()}"
        self._build = Build(source, digest(target), digest(compiler))
        self._about = {"compiler": compiler, "target": target}

    @property
    def build(self) -> Build:
        return self._build

    @property
    def about(self) -> Mapping[str, Any]:
        return self._about

    @property
    def builds_ahead(self) -> bool:
        return self.accelerator() is not None

    def accelerator(self) -> Accelerator | None:
        """The GPU that a launch would go to now."""
        if self._is_interpreted:
            return None
        try:
            driver = triton.runtime.driver.active  # In Triton 3.4 it is a proxy, which raises only in use.
            interface = driver.get_device_interface() if hasattr(driver, "get_device_interface") else None
        except RuntimeError:  # There is none, which the launch itself reports.
            return None
        if not hasattr(interface, "get_device_properties"):
            return None
        return accelerator_at(interface, driver.get_active_torch_device())

    def place(self) -> Place:
        return self.accelerator() or HostWithTorch()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        args, kwargs = self._as_launched(args, kwargs)
        positional = dict(zip(self._parameters, args, strict=False))
        pruned = self._tuner.pruned(positional, kwargs)
        configs = self._configs if pruned is None else Configs(pruned, self._configs)
        require_no_conflict(self._name, configs.outline.parameters, (*positional, *kwargs))
        own = {name: value for name, value in kwargs.items() if name in self._parameters}
        given = self._defaults | positional | own
        named = {name: unwrapped(given[name]) for name in self._parameters if name in given}
        arrays = {
            name: tensor_array(base) for name, each in named.items() if is_tensor(base := base_tensor(each))
        }
        kept = {*self._tuner.reset_to_zero, *self._tuner.restore_value}
        outputs = tuple(name for name in named if name in self._written or name in kept)
        keywords = {name: value for name, value in kwargs.items() if name not in own}
        launch = Launch(self._kernel, keywords, configs, hooks := self._tuner.hooks(), self.accelerator())
        launch.updated = self._accesses.read | kept
        launch.is_indirect = self._accesses.is_indirect
        # An address that is made from a tensor argument is only a cast of it.
        if any(not origin & arrays.keys() for origin in self._accesses.forged_updates):
            has_hook = hooks.before or hooks.after or any(each.pre_hook for each in configs.all)
            launch.is_irreversible = not (kept or has_hook or self._written - self._accesses.written)
        declared = tuple(name for name in outputs if name in arrays)
        accumulated = {*self._accesses.accumulated, *self._tuner.reset_to_zero}
        grid = kwargs["grid"].fixed if isinstance(kwargs["grid"], RecordedGrid) else kwargs["grid"]
        extents = tuple(map(int, grid)) if isinstance(grid, tuple | list) else ()
        return Call(
            args,
            own,
            named,
            arrays,
            outputs,
            declared,
            tuple(arrays),
            launch.accelerator or HostWithTorch(),
            launching=launch,
            accumulated=accumulated,
            grid=extents,
            indices=self._accesses.indices,
        )

    def outline_for(self, call: Call) -> Outline | None:
        return launch_of(call).configs.outline if call.launching else None

    def _as_launched(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments in the form that a real launch has.

        `inputs` gives its keywords as a last dict, and a replayed miss gives every argument by position.
        """
        if args and isinstance(args[-1], dict):
            args, kwargs = args[:-1], args[-1] | kwargs
        if "grid" not in kwargs:
            raise ArgumentError(
                f"{self._name} has no grid. Let `inputs` end with a dict of keywords, such as "
                "(x, y, n, {'grid': grid})."
            )
        if isinstance(grid := kwargs["grid"], RecordedGrid):
            named = dict(zip(self._parameters, args, strict=False)) | kwargs
            first = [name for name in self.names[: grid.positional] if name in named]
            args, kwargs = tuple(named.pop(name) for name in first), named
        return args, {"warmup": False} | kwargs

    def variant_name(self, config: Config, call: Call) -> Hashable:
        return object()  # Whether it compiles depends on the arguments, and Triton's own look-up is quick.

    def variant(self, config: Config, call: Call, shelf: Shelf) -> TritonVariant:
        launch = launch_of(call)
        return launch.variant(launch.configs.live(config), call, compiler_of(self._jitted), shelf)

    def is_compiled(self, config: Config, call: Call, shelf: Shelf) -> bool:
        launch = launch_of(call)
        if launch.accelerator and (compiler := compiler_of(self._jitted)):
            # If the user's hook or heuristic fails, `variant` will report it.
            with contextlib.suppress(Exception), launch.warming(launch.configs.live(config), call) as warmup:
                return compiler.is_compiled(warmup, shelf)
        return False

    def stock(self, configs: Iterable[Config], call: Call, shelf: Shelf, for_checks: bool) -> None:
        launch = launch_of(call)
        if launch.accelerator and (compiler := compiler_of(self._jitted)):
            for config in configs:
                label = Label(self._name, self._build, self._key, plain(config), for_checks)
                with (
                    contextlib.suppress(Exception),
                    launch.warming(launch.configs.live(config), call) as warmup,
                ):
                    compiler.stock.add(warmup, label, shelf)

    def preparations(self, shelf: Shelf) -> Sequence[Callable[[], object]]:
        # Triton sets itself up for a GPU on first use, which threads must not race to do.
        if self.accelerator():
            self._jitted.device_caches[triton.runtime.driver.active.get_current_device()]
        return ()

    def record(self, call: Call, configs: Iterable[Config]) -> dict[str, Any]:
        launch = launch_of(call)
        options = {name: value for name, value in launch.keywords.items() if type(value) in (int, bool, str)}
        options.pop("warmup")
        live = map(launch.configs.live, configs)
        recorded = recorded_launch(self._kernel, call, launch.keywords["grid"], live)
        recorded["grid"]["script"] = _script()
        if self._tuner.given is not None:
            recorded["grid"]["given"] = self._tuner.given
        return options | recorded

    def replay(self, name: str, recorded: Mapping[str, Any]) -> Any:
        return replayed(name, recorded)


def jitted_in(kernel: Any) -> Any:
    """The innermost wrapper, whose `fn` is the Python function."""
    while not inspect.isfunction(kernel.fn):
        kernel = kernel.fn
    return kernel


def constants_of(jitted: Any) -> list[str]:
    parameters = inspect.signature(jitted.fn).parameters
    return [name for name, each in parameters.items() if "constexpr" in str(each.annotation)]


def launch_of(call: Call) -> Launch:
    assert isinstance(call.launching, Launch)
    return call.launching


def require_no_conflict(name: str, tuned: Collection[str], passed: Iterable[str]) -> None:
    if conflicts := [each for each in passed if each in tuned]:
        raise TunedArgument(
            f"Conflicting meta-parameters: {', '.join(conflicts)}. The configs of {name} set them, so a "
            "launch cannot pass them."
        )


def _script() -> list[str] | None:
    """The words after `python` that name this process's program."""
    main = vars(sys.modules["__main__"])
    if spec := main.get("__spec__"):
        return ["-m", spec.name.removesuffix(".__main__")]
    return [os.path.basename(main["__file__"])] if "__file__" in main else None


def _local_version() -> str:
    """Builds from Triton's main branch share `__version__`, and differ in a suffix such as `+git1a2b3c4`."""
    try:
        names = os.listdir(os.path.dirname(os.path.dirname(triton.__file__)))
    except OSError:
        return ""
    found = [name for name in sorted(names) if f"-{triton.__version__}+" in name and "triton" in name]
    return "+" + found[0].partition("+")[2].removesuffix(".dist-info") if found else ""
