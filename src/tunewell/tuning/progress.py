"""A search's progress on a terminal. In a pipe there is only a line on the logger, at level INFO."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, Self

from tunewell.core.options import Options
from tunewell.core.records import StoredDecision, describe, duration
from tunewell.solvers.configs import Configs
from tunewell.strategy.choose import SMALL_SPACE
from tunewell.tuning.limit import share_of_roofline
from tunewell.tuning.trials import Trials

_REDRAW_SECONDS = 0.1
_MOST_COUNTED = 5000

_showing: dict[str, Progress] = {}  # One search at a time has the terminal.


class Progress(contextlib.ExitStack):
    """It draws only when it is told of a step, so that no thread of its own disturbs a timing."""

    def __init__(self, configs: Configs, options: Options) -> None:
        super().__init__()
        self._configs, self._options = configs, options
        self._drawn, self._phase = 0.0, ""
        self._bar: Any = None
        wanted = options.progress
        self._is_on = _is_terminal() if wanted is None else wanted

    def __enter__(self) -> Self:
        if self._is_on and _showing.setdefault("terminal", self) is self:
            self.callback(_showing.clear)
            self._start()
        return self

    def _start(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        budget = self._options.budget
        points = self._configs.domain.listing(
            min(SMALL_SPACE if budget is None else _MOST_COUNTED, _MOST_COUNTED)
        )
        sizes = [*([len(points)] if points else []), *([budget] if isinstance(budget, int) else [])]
        self._task = self._bar.add_task(f"Tuning {self._configs}", total=min(sizes, default=None), status="")
        # Rich refuses a second live display on old releases, and the program may have its own.
        with contextlib.suppress(Exception):
            self.enter_context(self._bar)

    def update(self, phase: str, trials: Trials) -> None:
        if self._bar is not None and (
            phase != self._phase or time.monotonic() - self._drawn > _REDRAW_SECONDS
        ):
            best = f", best {duration(min(trials.least_ms.values()))}" if trials.least_ms else ""
            self._bar.update(self._task, completed=len(trials.results), status=phase + best, refresh=True)
            self._drawn, self._phase = time.monotonic(), phase

    def finish(self, decision: StoredDecision) -> None:
        self.close()
        line = f"Tuned {self._configs}: {summary(decision)}"
        if self._is_on:
            print(line, file=sys.stderr)
        elif logging := sys.modules.get("logging"):  # A program that has not imported it has no handler.
            logging.getLogger("tunewell").info("%s", line)


def summary(decision: StoredDecision) -> str:
    facts = [duration(decision.time_ms)] if decision.time_ms else []
    if decision.default and decision.time_ms:
        facts.append(f"{decision.default[1] / decision.time_ms:.2f}x the default's speed")
    if share := share_of_roofline(decision):
        facts.append(f"{share[0]:.0%} of the roofline, {share[1]}-bound")
    return f"{describe(decision.config)} ({', '.join(facts)}); {decision.note('stopped', str)}"


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False
