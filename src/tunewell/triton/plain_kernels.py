"""Tunes or pins a plain `triton.jit` kernel, as the rules ask. What its caller passes is the default."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.interpreter import InterpretedFunction

from tunewell.backends.triton.configs import unwrapped
from tunewell.backends.triton.program import constants_of
from tunewell.check.standard import Tolerance
from tunewell.core.options import SCOPE, current_options
from tunewell.core.pytorch import untraced
from tunewell.core.rules import Rule, read_rules
from tunewell.core.state import imported
from tunewell.solvers.declaration import Callbacks
from tunewell.toolchain.triton_code import is_jitted
from tunewell.triton.guest import Guest, Unadoptable, say_left
from tunewell.triton.launcher import Entry
from tunewell.triton.loaded_kernels import name_of, signature_of
from tunewell.triton.view import config_of

_UNSET = object()
# A tolerance makes the check strict. The caller counts on one config's layout, so no partial sums may differ.
_STRICTLY = Callbacks(None, Tolerance(), None, None)

_originals: dict[type, Any] = {}  # Each class's own `__getitem__`.
# By the identity of a kernel, and the scope of options. None where the rules say nothing.
_stand_ins: dict[tuple[int, int], Any] = {}


def forget() -> None:
    _stand_ins.clear()


def watch_if_ruled() -> None:
    """Triton's classes are left alone until a rule asks, so that other programs' launches cost no more."""
    if not _originals and (path := current_options().rules) and read_rules(path).gives_configs():
        for kind in triton.JITFunction, InterpretedFunction, Heuristics:
            _originals[kind] = kind.__getitem__
            kind.__getitem__ = _getitem_over(kind.__getitem__)


def _getitem_over(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Only `kernel[grid]` is taken over. An autotuner above the kernel calls its `run`, and so passes by."""

    def getitem(self: Any, grid: Any) -> Any:
        # Dynamo traces through heuristics, and must find what it always has.
        if (torch := imported("torch")) and torch.compiler.is_dynamo_compiling():
            return original(self, grid)
        if (stand_in := _stand_ins.get((id(self), SCOPE.get()), _UNSET)) is _UNSET:
            stand_in = stand_in_for(self)
        return functools.partial(stand_in.run, grid=grid, warmup=False) if stand_in else original(self, grid)

    return getitem


@untraced
def stand_in_for(kernel: Any) -> Any:
    """What runs in its place, if the rules give it a space or a config."""
    if (place := (id(kernel), SCOPE.get())) not in _stand_ins:
        made = None
        if isinstance(kernel, Heuristics):
            if inner := stand_in_for(kernel.fn):
                made = copy.copy(kernel)
                made.fn = inner
        elif is_jitted(kernel) and (path := current_options().rules):
            name, rules = name_of(kernel), read_rules(path)
            if rules.gives_configs(name):
                rule = rules.rule_for(name, lambda: signature_of(kernel, name))
                made = Ruled(kernel, rule) if rule.adopt and (rule.space or rule.config) else None
        weakref.finalize(kernel, _stand_ins.pop, place, None)
        return _stand_ins.setdefault(place, made)
    return _stand_ins.get(place)


class Ruled:
    """It has a launcher for each set of values that callers pass for the rule's parameters."""

    def __init__(self, jitted: Any, rule: Rule) -> None:
        self.jitted, self.rule = jitted, rule
        self._names = list(rule.config or rule.space)
        places = [at for at, name in enumerate(jitted.arg_names) if name in self._names]
        self._most_positional = min(places, default=len(jitted.arg_names))
        self._launchers: dict[tuple[Any, ...], Plain] = {}

    @untraced
    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if len(args) > (most := self._most_positional):
            later = dict(zip(self.jitted.arg_names[most : len(args)], args[most:], strict=True))
            args, kwargs = args[:most], dict(**later, **kwargs)
        values = tuple([unwrapped(kwargs.pop(name, _UNSET)) for name in self._names])
        if (launcher := self._launchers.get(values)) is None:
            given = {name: each for name, each in zip(self._names, values, strict=True) if each is not _UNSET}
            try:
                launcher = self.launcher_for(given)
            except Exception as error:
                say_left(name_of(self.jitted), error)
                return self.jitted.run(*args, grid=grid, warmup=False, **kwargs, **given)
        return launcher.enter(grid, args, kwargs)

    def launcher_for(self, given: Mapping[str, Any]) -> Plain:
        values = tuple(given.get(name, _UNSET) for name in self._names)
        return self._launchers.get(values) or self._launchers.setdefault(values, Plain(self, given))


class Plain(Guest):
    def __init__(self, ruled: Ruled, given: Mapping[str, Any]) -> None:
        jitted, rule = ruled.jitted, ruled.rule
        self._jitted, self._given, self._pinned = jitted, given, rule.config
        if rule.config:
            listed = [rule.config]
        else:
            firsts = {name: values[0] for name, values in rule.space.items()}
            defaults = {**firsts, **_defaults_of(jitted), **given}
            product = (
                dict(zip(rule.space, each, strict=True)) for each in itertools.product(*rule.space.values())
            )
            listed = [{name: defaults[name] for name in rule.space}, *product]
        # Triton compiles apart for each value of a constant, so each may have another winner.
        key = [*constants_of(jitted), *rule.bucket] if rule.key is None else rule.key
        tuner = Autotuner(jitted, jitted.arg_names, list(map(config_of, listed)), key, None, None)
        super().__init__(tuner, callbacks=_STRICTLY, given=given)

    def _as_before(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._jitted.run(*args, grid=grid, warmup=False, **kwargs, **self._given)

    def _signature(self) -> Any:
        return signature_of(self._jitted, self.name)

    def _entry(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        for name, value in self._pinned.items():
            if (
                name in self._jitted.arg_names
                and self._given.get(name, value) != value
                and not callable(grid)
            ):
                raise Unadoptable(
                    f"its caller worked out the grid for {name}={self._given[name]}, and a pin is not "
                    "checked. Give it a `space` instead"
                )
        return super()._entry(grid, args, kwargs)


def _defaults_of(jitted: Any) -> dict[str, Any]:
    """What a launch takes for the parameters that it is not passed."""
    try:
        target = triton.runtime.driver.active.get_current_target()
        options = triton.compiler.make_backend(target).parse_options({})
    except RuntimeError:  # There is no GPU, as under the interpreter.
        options = triton.Config({})
    parameters = inspect.signature(jitted.fn).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return {**vars(options), **defaults}
