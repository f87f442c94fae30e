"""Code that is written for one kernel's warm launches, since every call and every dict of keywords shows."""

from __future__ import annotations

import functools
import keyword
from collections.abc import Callable, Collection
from typing import Any

from tunewell.backends.warm_keys import UNREADABLE, KeyCode
from tunewell.core.pytorch import untraced

Fire = Callable[
    [Any, tuple[Any, ...], dict[str, Any]], Any
]  # It takes the grid, then the launch's arguments.


_LAUNCH = """
def {header}:
    try:
        {unpacking}
        entry = {guard} and find(({parts}, type(grid) is tuple and grids[grid]))
    except unreadable:
        entry = None
    if not entry:
        return slower(*args, grid=grid, {passed_on}**kwargs)
    attributes["best_config"], fire = entry
    try:
        return fire(grid, args, kwargs)
    except Exception:
        explain(args, kwargs)
        raise
"""


def launches_for(code: KeyCode, **scope: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Two functions with the key written in: one that takes the grid first, and one like Triton's `run`.

    `scope` has `find`, `grids`, `attributes`, `slower`, and `explain`, which may raise a clearer error.
    """
    scope |= code.scope | {"unreadable": (*UNREADABLE, ValueError, KeyError)}
    for header, guard, passed_on in (
        ("launch(grid, /, *args, **kwargs)", code.guard, ""),
        ("run(*args, grid, warmup=False, **kwargs)", f"not warmup and {code.guard}", "warmup=warmup, "),
    ):
        parts = {"unpacking": "; ".join(code.unpacking), "parts": code.parts}
        exec(_LAUNCH.format(header=header, guard=guard, passed_on=passed_on, **parts), scope)
    return untraced(scope["launch"]), untraced(scope["run"])


def fire_for(kernel: Any, config: Any, positional: int, named: Collection[str]) -> Fire:
    """For launches that pass so many arguments by position, and these by name."""
    keywords = config.all_kwargs() | {"warmup": False}
    is_spellable = all(
        name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in (*named, *keywords)
    )
    if is_spellable and config.pre_hook is None:
        return _written(positional, tuple(named), tuple(keywords))(kernel, *keywords.values())

    def fire(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = {**kwargs, **keywords, "grid": grid}
        if config.pre_hook is not None:
            config.pre_hook(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        return kernel.run(*args, **kwargs)

    return fire


@functools.lru_cache(1024)
def _written(positional: int, named: tuple[str, ...], configured: tuple[str, ...]) -> Callable[..., Fire]:
    passed = [
        *(f"args[{at}]" for at in range(positional)),
        *(f"{name}=kwargs['{name}']" for name in named),
        *(f"{name}=value{at}" for at, name in enumerate(configured)),
    ]
    values = ", ".join(f"value{at}" for at in range(len(configured)))
    text = f"lambda kernel, {values}: lambda grid, args, kwargs: kernel.run({', '.join(passed)}, grid=grid)"
    return eval(text)  # type: ignore[no-any-return]  # The only users' text in it is identifiers.
