"""What the runtime is told of an `Autotuner`, whether that is Triton's, a library's subclass or ours."""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

import triton
from triton.runtime import autotuner as stock

from tunewell.backends.triton.configs import unwrapped
from tunewell.backends.triton.launch import Hooks
from tunewell.core.rules import NO_RULE
from tunewell.core.state import ForkSafeLock

PRUNED_BY = ("early_config_prune", "perf_model", "configs_top_k")

_CONFIG_FIELDS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
# AMD's go among a config's own keywords.
LAUNCH_OPTIONS = (*_CONFIG_FIELDS, "waves_per_eu", "matrix_instr_nonkdim", "kpack")


class View:
    """It holds for as long as the tuner's configs, key and kernel stay as they were."""

    def __init__(self, tuner: Any, given: Mapping[str, Any] | None) -> None:
        self._tuner, self.fn, self.given = tuner, tuner.fn, given
        self.listed = list(tuner.configs)
        self._as_listed, self._keys = [each.all_kwargs() for each in self.listed], list(tuner.keys)
        self.rule = NO_RULE
        self.is_narrowed = False
        self._pruning = ForkSafeLock()

    @property
    def reset_to_zero(self) -> list[str]:
        return list(self._tuner.reset_to_zero)

    @property
    def restore_value(self) -> list[str]:
        return list(self._tuner.restore_value)

    def is_outdated(self) -> bool:
        tuner = self._tuner
        if tuner.fn is not self.fn or list(tuner.keys) != self._keys:
            return True
        return not self.is_narrowed and (
            [each.all_kwargs() for each in tuner.configs] != self._as_listed
            or list(map(id, tuner.configs)) != list(map(id, self.listed))
        )

    def pinned(self) -> Any:
        """The config that the rule asks for, if any. What the rule leaves open comes from a listed one."""
        if not (wanted := self.rule.config):
            return None
        for config, values in zip(self.listed, self._as_listed, strict=True):
            if all(unwrapped(values.get(name)) == value for name, value in wanted.items()):
                return config
        return with_values(self.listed[0], wanted)

    def prunes(self) -> bool:
        tuner = self._tuner
        return bool(tuner.early_config_prune or tuner.perf_model or self._own_pruner())

    def pruned(self, named: dict[str, Any], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        tuner = self._tuner
        if self.rule.config:
            return None
        if not self.prunes():
            return tuner.configs if self.is_narrowed else None
        if prune := self._own_pruner():
            with self._pruning:  # It reads the arguments from the tuner, which threads share.
                tuner.nargs = named
                try:
                    return list(prune(kwargs))
                finally:
                    tuner.nargs = None
        return self.pruned_by_triton(named, kwargs)

    def pruned_by_triton(self, named: dict[str, Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        tuner = self._tuner
        # Some pruners edit configs, which must not change what other calls have chosen.
        copies = [with_values(each, {}) for each in self.listed]
        originals = dict(zip(map(id, copies), self.listed, strict=True))
        # Triton's own rules, on an object of this call's own, since threads share the tuner.
        state = types.SimpleNamespace(
            **{name: getattr(tuner, name) for name in PRUNED_BY}, nargs=named, configs=list(copies)
        )
        if not (pruned := stock.Autotuner.prune_configs(state, kwargs)):
            state.configs_top_k = 1  # In Triton 3.8 a share can round down to none.
            pruned = stock.Autotuner.prune_configs(state, kwargs)
        live = [original if (original := originals.get(id(each), each)) == each else each for each in pruned]
        return [each for each in live if each in tuner.configs] or live if self.is_narrowed else live

    def hooks(self) -> Hooks:
        tuner = self._tuner
        before, after = (None if is_tritons(each) else each for each in (tuner.pre_hook, tuner.post_hook))
        # Triton's own property would ask a driver for its timer.
        is_default = inspect.getattr_static(tuner, "do_bench") is vars(stock.Autotuner)["do_bench"]
        do_bench = (tuner._do_bench if is_default else tuner.do_bench) if self.rule.do_bench else None
        return Hooks(before, after, () if before else tuple(tuner.reset_to_zero), do_bench)

    def _own_pruner(self) -> Any:
        """A `prune_configs` that a library has put in the place of Triton's."""
        prune = self._tuner.prune_configs
        return None if is_tritons(prune) or getattr(prune, "is_like_tritons", False) else prune


def is_tritons(function: Any) -> bool:
    """Whether Triton's autotuner brought it. A wrapper may have copied its name, but not its globals."""
    return getattr(function, "__globals__", None) is vars(stock)


def with_values(config: Any, values: Mapping[str, Any]) -> Any:
    """A copy of a config, with these parameters set."""
    made = copy.copy(config)
    made.kwargs = dict(config.kwargs)
    for name, value in values.items():
        (vars(made) if name in _CONFIG_FIELDS else made.kwargs)[name] = value
    return made


def config_of(values: Mapping[str, Any]) -> Any:
    """A config that sets these parameters, and leaves all others to the launch."""
    return with_values(triton.Config({}, **dict.fromkeys(_CONFIG_FIELDS)), values)
