"""What a search tells its user: its progress, why nothing worked, and what it had to leave out."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from tunewell.check.expected import Mismatch
from tunewell.core.domain import Point
from tunewell.core.errors import Error, NoCompiler, TuningError, warn_once
from tunewell.core.hints import Inline, Unroll
from tunewell.core.options import Options
from tunewell.core.records import StoredDecision, describe, duration
from tunewell.core.state import imported
from tunewell.solvers.configs import Configs
from tunewell.solvers.declaration import Solver
from tunewell.strategy.choose import SMALL_SPACE
from tunewell.tuning.limit import share_of_roofline
from tunewell.tuning.trials import Trials

_REDRAW_SECONDS = 0.1
_MOST_COUNTED = 5000
_MOST_PYTHON_TIMEOUTS = 3
_MOST_QUOTED, _MOST_NAMED = 3, 8
_REMEDIES = {
    "compile_error": "Correct the source or its flags.",
    "slow_compile": "Raise `timeout`, which also limits a compile, or unroll less.",
    "wrong_result": "Correct the kernel or the reference. For rounding, pass `check=tw.Tolerance(...)`.",
    "crash": "Check the kernel's bounds against the arrays; `sizes=` checks their lengths for you.",
    "launch_error": "Correct the cause below. Any `outputs` must name each array that is written.",
    "timeout": (
        "Raise `timeout` if the kernel is just slow. One that waits for other ranks cannot be tuned by one "
        "of them: tune it without the barrier, and run all ranks with mode='serve' or 'strict'."
    ),
    "invalid_time": "Check the machine's clock, or that `do_bench` returns milliseconds above 0.",
}

_showing: dict[str, Progress] = {}  # One search at a time has the terminal.


class Progress(contextlib.ExitStack):
    """A bar on a terminal. In a pipe there is only a last line on the logger, at level INFO.

    It draws only when it is told of a step, so that no thread of its own disturbs a timing.
    """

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
        elif logging := imported("logging"):  # A program that has not imported it has no handler.
            logging.getLogger("tunewell").info("%s", line)


def summary(decision: StoredDecision) -> str:
    facts = [duration(decision.time_ms)] if decision.time_ms else []
    if decision.default and decision.time_ms:
        facts.append(f"{decision.default[1] / decision.time_ms:.2f}x the default's speed")
    if decision.time_ms and (note := decision.note("reproducible", dict)).get("left_out"):
        facts.append(f"{decision.time_ms / note['fastest_ms'] - 1:.0%} slower to be reproducible")
    if share := share_of_roofline(decision):
        facts.append(f"{share[0]:.0%} of the roofline, {share[1]}-bound")
    return f"{describe(decision.config)} ({', '.join(facts)}); {decision.note('stopped', str)}"


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


def require_progress(trials: Trials) -> None:
    """A kernel that waits at a barrier would otherwise use up the time limit once for every config."""
    has_had_its_chances = not trials.runs_in_worker and len(trials.results) == _MOST_PYTHON_TIMEOUTS
    if has_had_its_chances and all(each.status == "timeout" for each in trials.results.values()):
        raise nothing_worked(trials)


def require_agreement(trials: Trials) -> None:
    configs, standard = trials.configs, trials.standard
    if standard.against != "default" or standard.is_lenient or trials.baseline is None:
        return
    ran = [each for each in trials.results.values() if each.status in ("ok", "wrong_result")]
    disagreeing = [point for point, each in trials.results.items() if trials.disagrees(each)]
    if len(disagreeing) > sum(each.status == "ok" for each in ran) + (trials.baseline not in trials.results):
        example = disagreeing[0]
        raise TuningError(
            f"{len(disagreeing)} of {len(ran)} configs of {configs} disagree with "
            f"{describe(configs.domain.config(trials.baseline))}, so nobody can tell which is right. With "
            f"{describe(configs.stored(example))}, {trials.detail(example)}. Give a `reference`; or "
            "`check=`, if the output's layout depends on the config or it has more rounding error than usual."
        )


def warn_of_left_out(trials: Trials) -> None:
    """Where nobody has said how configs must agree, one that is left out may be right too."""
    configs = trials.configs
    rejected = list(filter(trials.disagrees, trials.results.values()))
    if rejected and configs.declaration.standard.is_lenient and trials.baseline is not None:
        named = "; ".join(describe(each.config) for each in rejected[:_MOST_NAMED])
        more = f"; and {len(rejected) - _MOST_NAMED} more" if len(rejected) > _MOST_NAMED else ""
        warn_once(
            ("rejected", configs.name),
            f"{len(rejected)} of {len(trials.results)} configs of {configs} disagree with "
            f"{describe(configs.domain.config(trials.baseline))}, and are left out: {named}{more}. With the "
            f"first of those, {rejected[0].notes.get('reason')}. If they are right too, give `check=` or a "
            "`reference`, or in a rules file name that output as `scratch`. Then tune again with "
            "mode='retune'.",
        )


def nothing_worked(trials: Trials) -> Error | MemoryError:
    configs = trials.configs
    failures = [
        (point, each.status, trials.detail(point))
        for point, each in trials.results.items()
        if each.status != "ok"
    ]
    failures += [(point, each.status, each.detail) for point, each in trials.unrecorded.items()]
    causes: dict[str, dict[str, list[str]]] = {}
    for point, status, reason in failures:
        causes.setdefault(status, {}).setdefault(reason, []).append(describe(configs.domain.config(point)))
    if "starved" in causes:
        # It is logged, so it must not quote the caller's data.
        return MemoryError(
            next(each.reason for each in trials.unrecorded.values() if each.status == "starved")
        )
    if causes.keys() == {"no_compiler"}:
        from tunewell.lookup.misses import with_bundles_in_mind

        return with_bundles_in_mind(configs, trials.catalog, NoCompiler(next(iter(causes["no_compiler"]))))
    lines = [f"No config of {configs} worked, of {len(failures)} tried."]
    for status, reasons in causes.items():
        lines.append(f"{status} ({sum(map(len, reasons.values()))}). {_REMEDIES.get(status, '')}")
        for reason, failed in list(reasons.items())[:_MOST_QUOTED]:
            others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
            lines.append(f"  {failed[0]}{others}: " + reason.replace("\n", "\n    "))
    error = TuningError("\n".join(lines))
    # What the user's own code raised comes with its traceback.
    raised = (each.__cause__ for each in trials.failures.values() if isinstance(each.__cause__, Exception))
    error.__cause__ = next((each for each in raised if not isinstance(each, Mismatch)), None)
    return error


def warn_of_idle_hints(trials: Trials) -> None:
    """It compiles nothing: the search has already found which configs share a binary."""
    if not trials.twins:
        return
    configs = trials.configs
    binaries = {
        point: trials.twins.get(point, point) for point, each in trials.results.items() if each.time_ms
    }
    for solver in configs.calls:
        hints = [name for name, each in solver.outline.parameters.items() if each.hint in (Inline, Unroll)]
        for name in hints if solver.program.has_binaries else ():
            if values := _idle_values(configs, solver, name, binaries):
                warn_once(
                    ("idle hint", solver.name, name),
                    f"The hint {name} of {solver.name} had no effect: {' and '.join(values)} gave the same "
                    "binary. `tunewell inspect` says why. Move it, or take it out of the space.",
                )


def _idle_values(configs: Configs, solver: Solver, name: str, binaries: Mapping[Point, Point]) -> list[str]:
    """The values that were compared, if none of them ever changed the binary."""
    families: dict[str, dict[Any, Point]] = {}  # Configs that differ in this hint alone.
    for point, binary in binaries.items():
        owner, config = configs.declaration.split(configs.domain.config(point))
        if owner is solver and name in config:
            families.setdefault(repr({**config, name: None}), {})[config[name]] = binary
    compared = [family for family in families.values() if len(family) > 1]
    # The compiler's own choice is often one of the others, which proves nothing unless there is no third.
    least = min(2, sum(each is not None for each in solver.outline.parameters[name].values))
    is_telling = any(len(family.keys() - {None}) >= least for family in compared)
    if not is_telling or any(len(set(family.values())) > 1 for family in compared):
        return []
    return [str(each) for each in dict.fromkeys(itertools.chain(*compared))]
