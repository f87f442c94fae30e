"""`tw.search`: the tuner's strategy, for any function of a config."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeGuard

from tunewell.core.domain import domain_of
from tunewell.core.errors import Error, TuningError
from tunewell.core.records import Config, Prior, Trial, describe, is_valid_time
from tunewell.core.space import Space, outline_of
from tunewell.strategy.choose import strategy_for

_PRIORS_FORM = "`priors` is a list with one list of (config, time) for each related task"


@dataclass(frozen=True)
class SearchResult:
    """The fastest config found, every trial in the order tried, and why the search stopped."""

    config: Config
    time_ms: float
    measurements: tuple[Trial, ...] = field(repr=False)
    stopped: str


def search(
    space: Space,
    objective: Callable[[Config], float | None],
    *,
    budget: int | Literal["all"] | None,
    seed: int = 0,
    priors: Iterable[Iterable[tuple[Mapping[str, Any], float | None]]] = (),
) -> SearchResult:
    """Find the config of `space` for which `objective` returns the lowest time.

    `objective(config)` returns a time, or None for a failure. `budget` is the most configs to try,
    "all", or None to stop when more trials are unlikely to pay. Each of `priors` is one related
    task's list of `(config, time)`, on a scale of its own.
    """
    outline = outline_of(space)
    if not callable(objective):
        raise Error(f"`objective` must be a function from a config to a time, not {objective!r}.")
    if not _is_whole(seed):
        raise Error(f"`seed` must be a whole number, not {seed!r}.")
    if _is_whole(budget) and budget >= 1:
        budget = int(budget)
    elif budget is not None and not (isinstance(budget, str) and budget == "all"):
        raise Error(f"`budget` must be a whole number of trials from 1 up, 'all' or None, not {budget!r}.")
    tasks = [] if priors is None else [_task(task) for task in _items(priors)]
    domain = domain_of(outline, {})
    first = [point] if outline.default and (point := domain.valid_point(outline.default)) else []
    strategy = strategy_for(domain, budget=budget, seed=int(seed), priors=lambda: tasks, first=first)
    trials = []
    while batch := strategy.ask(1):
        [point] = batch
        config = domain.config(point)
        time_ms = _time(objective(dict(config)), config, "The objective")
        strategy.tell(point, time_ms)
        trials.append(Trial(config, "launch_error" if time_ms is None else "ok", time_ms))
    if not trials:
        raise TuningError("Found no config that meets the space's constraints. Loosen `where`.")
    timed = [(trial.time_ms, at) for at, trial in enumerate(trials) if trial.time_ms is not None]
    if not timed:
        raise TuningError(
            f"Every config failed ({len(trials):,} tried, starting with {describe(trials[0].config)}). "
            "The objective must return a finite time above zero for a config that works."
        )
    time_ms, winner = min(timed)
    return SearchResult(dict(trials[winner].config), time_ms, tuple(trials), strategy.stopped or "")


def _is_whole(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _time(value: Any, config: Mapping[str, Any], source: str) -> float | None:
    """`value` as a float, or None if it is a failure. Scalars of array libraries count as numbers."""
    if value is None:
        return None
    try:
        if isinstance(value, bool) or not hasattr(value, "__float__"):
            raise TypeError
        time_ms = float(value)
    except OverflowError:
        return None
    except (TypeError, ValueError, RuntimeError):
        raise Error(
            f"{source} gave {value!r} as the time of {describe(config)}. "
            "Give a number, or None for a failure."
        ) from None
    return time_ms if is_valid_time(time_ms) else None


def _task(task: Any) -> Prior:
    trials = []
    for trial in _items(task):
        try:
            config, time_ms = trial
        except (TypeError, ValueError):
            config = None
        if type(config) is not dict and not isinstance(config, Mapping):
            raise Error(f"{_PRIORS_FORM}, but {trial!r} stands where a (config, time) should.")
        # Copying a hundred thousand well-formed trials would cost more than a search's suggestions.
        is_plain = type(time_ms) is float and type(trial) is tuple
        trials.append(trial if is_plain else (config, _time(time_ms, config, "A prior")))
    return trials


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise Error(f"{_PRIORS_FORM}, but a {type(value).__name__} stands where a list should.")
    return value
