"""Tells of a choice in the ways that Triton does: `configs_timings`, its listener, and its printed line."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Any

from triton import knobs

from tunewell.backends.triton.launch import Launch
from tunewell.backends.triton.program import jitted_in
from tunewell.core.records import Trial


def announce(
    tuner: Any, key: Hashable, best: Any, launch: Launch, trials: Iterable[Trial], searched: bool
) -> None:
    timings = {}
    for trial in trials:
        if (config := launch.configs.live(trial.config)) is not None:
            answer = launch.timings.get(id(config)) if trial.time_ms else None
            timings[config] = [trial.time_ms or math.inf] * 3 if answer is None else answer
    tuner.configs_timings = timings
    if (listener := getattr(knobs.autotuning, "listener", None)) is not None:
        listener(
            fn=jitted_in(tuner.fn),
            key=key,
            best_config=best,
            configs_timings=timings,
            duration=tuner.bench_time if searched else None,
            cache_hit=not searched,
        )
    if searched and knobs.autotuning.print:
        print(  # Scripts read these lines, so they keep Triton's form.
            f"Triton autotuning for function {tuner.base_fn.__name__},\nwith key as {key},\n"
            f"finished after {tuner.bench_time:.2f}s,\nbest config selected: {best};"
        )
