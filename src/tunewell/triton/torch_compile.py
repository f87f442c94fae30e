"""Steers `torch.compile`, which never calls an autotuner, and tunes whatever is in its `configs`."""

from __future__ import annotations

from typing import Any

from tunewell.backends.triton.configs import Configs
from tunewell.core.errors import Error
from tunewell.runtime.tunable import declared
from tunewell.triton.autotuner import Autotuner
from tunewell.triton.launcher import Launcher


def narrow_configs(*kernels: Any) -> None:
    """Cut these kernels' `configs`, or every kernel's, down to those that have won on this GPU.

    Call it before `torch.compile` traces them. A kernel with nothing stored for today's build is left alone.
    A narrowed kernel is served and never tuned, until its `configs` are set again.
    """
    everyone = [
        vars(each)["_tuner"] for each in declared() if isinstance(getattr(each, "_tuner", None), Autotuner)
    ]
    for tuner in [_tuner_in(kernel) for kernel in kernels] or everyone:
        (launcher := tuner._tunable).keep_up()
        if len(launcher.view.listed) > 1 and (winners := _winners(launcher)):
            tuner.__dict__["configs"], launcher.view.is_narrowed = winners, True
            launcher._forget()


def _tuner_in(kernel: Any) -> Autotuner:
    inner = kernel
    while not isinstance(inner, Autotuner):
        if (inner := getattr(inner, "fn", None)) is None:
            raise Error(f"{kernel!r} is not under tunewell's @autotune. Pass the decorated kernel itself.")
    return inner


def _winners(launcher: Launcher) -> list[Any]:
    declaration, configs = launcher._declaration, Configs(launcher.view.listed)
    catalog = declaration.catalog()
    device = declaration.solvers[0].program.place().device.key
    won = {
        id(configs.live(decision.config))
        for layer in catalog.layers
        for decision in layer.decisions(declaration.name, device)
        if (decision.build, decision.space) == (declaration.build, declaration.space)
    }
    return [each for each in configs.all if id(each) in won]
