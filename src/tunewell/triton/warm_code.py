"""Code that is written for one kernel's warm launches, since every call and every dict of keywords shows."""

from __future__ import annotations

import functools
import keyword
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tunewell.backends.warm_keys import UNREADABLE, KeyCode
from tunewell.core.pytorch import untraced

Fire = Callable[
    [Any, tuple[Any, ...], dict[str, Any]], Any
]  # It takes the grid, then the launch's arguments.


_LAUNCH = """
def {header}:
    try:
        {unpacking}
        entry = {guard} and find(({parts}, type(grid) is tuple and grids(grid)))
    except unreadable:
        entry = None
    if not entry:
        return slower(grid, args, kwargs, {warmup})
    attributes["best_config"], fire = entry
    try:
        return fire(grid, args, kwargs)
    except Exception:
        explain(args, kwargs)
        raise
"""


class Launches(NamedTuple):
    """One warm launch, for callers that hold its arguments in three ways."""

    launch: Callable[..., Any]  # It takes the grid first.
    run: Callable[..., Any]  # It takes what Triton's `run` does.
    enter: Fire


_HEADERS = {
    "launch": "grid, /, *args, **kwargs",
    "run": "*args, grid, warmup=False, **kwargs",
    "enter": "grid, args, kwargs",
}


def launches_for(code: KeyCode, **scope: Any) -> Launches:
    """With the key written in.

    `scope` has `find`, `grids`, `attributes`, `slower`, and `explain`, which may raise a clearer error.
    """
    scope |= code.scope | {"unreadable": (*UNREADABLE, ValueError, KeyError)}
    for name, parameters in _HEADERS.items():
        guard, warmup = (f"not warmup and {code.guard}", "warmup") if name == "run" else (code.guard, "False")
        parts = {"unpacking": "; ".join(code.unpacking), "parts": code.parts}
        exec(_LAUNCH.format(header=f"{name}({parameters})", guard=guard, warmup=warmup, **parts), scope)
    return Launches(*(untraced(scope[name]) for name in Launches._fields))


class Guard(NamedTuple):
    """A launch goes ahead while `test` holds. That is an expression of the names in `scope`."""

    test: str
    scope: dict[str, Any]
    otherwise: Fire


def fire_for(kernel: Any, config: Any, positional: int, named: Collection[str], guard: Guard | None) -> Fire:
    """For launches that pass so many arguments by position, and these by name."""
    keywords = config.all_kwargs() | {"warmup": False}

    def generally(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = {**kwargs, **keywords, "grid": grid}
        if config.pre_hook is not None:
            config.pre_hook(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        return kernel.run(*args, **kwargs)

    is_spellable = all(
        name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in (*named, *keywords)
    )
    scope = {"kernel": kernel}
    if is_spellable and config.pre_hook is None:
        scope |= {f"value{at}": value for at, value in enumerate(keywords.values())}
        passed = [
            *(f"args[{at}]" for at in range(positional)),
            *(f"{name}=kwargs['{name}']" for name in named),
            *(f"{name}=value{at}" for at, name in enumerate(keywords)),
        ]
        text = f"kernel.run({', '.join(passed)}, grid=grid)"
    else:
        scope["generally"], text = generally, "generally(grid, args, kwargs)"
    if guard:
        scope |= {**guard.scope, "otherwise": guard.otherwise}
        text = f"{text} if {guard.test} else otherwise(grid, args, kwargs)"
    # Python adapts code to the globals that it runs with, so each function has a copy.
    return types.FunctionType(_compiled(text).replace(), scope)


@functools.lru_cache(1024)
def _compiled(text: str) -> types.CodeType:
    function = eval(f"lambda grid, args, kwargs: {text}")  # The only users' text in it is identifiers.
    return function.__code__  # type: ignore[no-any-return]
