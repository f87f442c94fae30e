"""What a miss must hold of a Triton launch, beyond its arrays and scalars, for it to be made again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import triton.language as tl

from tunewell.core.call import Call
from tunewell.core.errors import Error
from tunewell.core.records import canonical, plain


def recorded(kernel: Any, call: Call, grid: Any, configs: Iterable[Any]) -> dict[str, Any]:
    """`configs` are live ones. Those that differ only in options, such as `num_warps`, share a grid."""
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
    """As a launch works it out, with what the heuristics below the autotuner add."""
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
    """`positional` arguments were passed by position, which pruning functions depend on."""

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
