"""Finds the kernels that a command names."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from tunewell.core.errors import Error, did_you_mean
from tunewell.runtime.tunable import Tunable, declared

_DEEPEST_WRAPPING = 16


def load_kernels(named: str | None, modules: Sequence[str]) -> list[Tunable]:
    """The kernel that is `named`, and with `modules`, every other that is declared once they are imported."""
    kernels = [load_kernel(named)] if named else []
    for place in modules:
        list(_declaring_modules(place))
    return list(dict.fromkeys([*kernels, *declared()])) if modules else kernels


def load_kernel(named: str) -> Tunable:
    place, colon, name = named.rpartition(":")
    if not colon or not place:
        raise Error(f"{named!r} does not name a kernel. Write FILE.py:NAME or MODULE:NAME.")
    kernels: dict[str, Tunable] = {}
    for module in _declaring_modules(place):
        found = {
            variable: each for variable, value in list(vars(module).items()) if (each := _tunable_in(value))
        }
        kernels |= {each.name: each for each in found.values()} | found
        if name in kernels:
            kernels[name]._follow_rules()
            return kernels[name]
    raise Error(f"{place} has no tw.Kernel or tw.Op called {name!r}. {did_you_mean(name, kernels)}")


def _declaring_modules(place: str) -> Iterator[ModuleType]:
    """A package that imports its kernels on first use, as `tunewell.ops` does, lists their modules."""
    yield (module := load_module(place))
    for name in vars(module).get("_KERNEL_MODULES", ()):
        with contextlib.suppress(ModuleNotFoundError):  # It needs an extra, such as PyTorch.
            yield importlib.import_module(name, module.__name__)


def _tunable_in(value: object) -> Tunable | None:
    """Triton's decorators keep what they wrap as `fn`. A module's other values are not made to run code."""
    for _ in range(_DEEPEST_WRAPPING):
        for each in value, inspect.getattr_static(value, "_tunable", None):
            if issubclass(type(each), Tunable):
                return each  # type: ignore[return-value]
        if not isinstance(value, type) and hasattr(type(value), "_tunable"):  # a property, or a slot
            return value._tunable  # type: ignore[attr-defined,no-any-return]
        if (value := inspect.getattr_static(value, "fn", None)) is None:
            break
    return None


def load_module(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise Error(f"There is no file {place}. Check the path.")
    if (folder := os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _from_file(Path(place).absolute()) if is_file else importlib.import_module(place)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise Error(
            f"{place} cannot be imported: {type(error).__name__}: {error}. Check its name, and keep what "
            'a script does when it is run under `if __name__ == "__main__":`.'
        ) from None


def _from_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
