"""`tunewell tune`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tunewell.catalog.misses import Miss, read_misses
from tunewell.cli.common import JsonOption, print_json, print_table, tell
from tunewell.cli.decisions import as_object, decision_table
from tunewell.core.errors import Error, RulesError, printable
from tunewell.core.options import current_options, options
from tunewell.core.records import Problem, StoredDecision, canonical
from tunewell.fleet.namesakes import namesake, submodules_of
from tunewell.formats.problems import parse_assignments, read_problems
from tunewell.runtime.arguments import configs_for, device_for, require_tunable
from tunewell.runtime.finder import load_kernels
from tunewell.runtime.offline import Failure, Outcome, Task, decide, failure_of, modes_of
from tunewell.runtime.tunable import Tunable
from tunewell.solvers.declaration import with_tuples

_MOST_ERRORS_SHOWN = 50


def tune(
    kernel: Annotated[
        str | None, typer.Argument(metavar="[KERNEL]", help="FILE.py:NAME or MODULE:NAME.")
    ] = None,
    problem: Annotated[
        list[str] | None, typer.Option(metavar="m=64,n=64", help="A problem to tune. Repeatable.")
    ] = None,
    problems: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="A table with a problem in each row.")
    ] = None,
    misses: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A home or a log file: tune what it missed.")
    ] = None,
    module: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="With --misses: a package, module or file to import for its kernels. Repeatable.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tune on the workers of this Dask scheduler.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Tune on N workers on this machine, each with its own GPU."),
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Measure afresh what is already stored.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Tune a kernel for some problems. Those that are stored already are skipped, so it resumes.

    \b
    Examples:
      tunewell tune kernels.py:saxpy --problem n=1000 --problem n=1000000
      tunewell tune --misses server.log --module kernels
      tunewell tune kernels.py:saxpy --problems shapes.csv --scheduler tcp://head:8786
    """
    if misses is not None and (problem or problems):
        raise Error("Give --misses, or --problem and --problems, but not both.")
    if misses is None and (kernel is None or module):
        raise Error(
            "Name a KERNEL and its problems; or give --misses PATH, with --module NAME for its kernels."
        )
    if scheduler is not None and workers is not None:
        raise Error(
            "Give --scheduler for a cluster that is running, or --workers to start one, but not both."
        )
    missed = [] if misses is None else read_misses(misses)
    modules, traced = module or [], None
    modules += submodules_of(modules, sorted({miss.kernel for miss in missed}))
    if scheduler is None:
        kernels = load_kernels(kernel, modules)
    else:
        from tunewell.fleet.kernel_files import load_traced

        kernels, traced = load_traced(kernel, modules)
    again = again or current_options().mode == "retune"
    with _Outcomes(as_json) as outcomes:
        if misses is not None:
            tasks = list(_missed(misses, missed, kernels, bool(modules), outcomes))
        else:
            named = kernels[0]
            tasks = [Task(named, each) for each in _problems(named, problem or [], problems)]
            for task in tasks:
                require_tunable(named, task.problem)
        if scheduler is None and workers is None:
            _tune_here(tasks, again, outcomes)
        elif tasks:
            from tunewell.fleet.cluster import connected, started
            from tunewell.fleet.coordinator import Coordinator

            coordinator = Coordinator(kernel, modules, traced, tasks, again, outcomes)
            with started(workers or 0) if scheduler is None else connected(scheduler) as cluster:
                coordinator.run(cluster)
    if outcomes.status:
        raise typer.Exit(outcomes.status)


def _problems(kernel: Tunable, typed: list[str], table: Path | None) -> list[Problem]:
    problems = [parse_assignments(text) for text in typed]
    problems += read_problems(table, kernel._declaration.keying.names) if table else []
    if not problems and (key := kernel._declaration.keying.names):
        example = ",".join(f"{name}=64" for name in key)
        raise Error(
            f"There is no problem to tune. Give --problem {example}, --problems FILE.csv or --misses PATH."
        )
    return problems or [{}]


def _missed(
    path: Path, misses: Sequence[Miss], kernels: Sequence[Tunable], has_modules: bool, outcomes: _Outcomes
) -> Iterator[Task]:
    """A log is data, so nothing is imported on its word."""
    if not misses:
        outcomes.note(f"There are no misses in {path}.")
    elif not (kernels or has_modules):
        raise Error(
            "Say which modules may be imported, with --module NAME. The misses come from: "
            f"{printable(', '.join(sorted({miss.module for miss in misses})))}."
        )
    elif not has_modules and all(miss.kernel != kernels[0].name for miss in misses):
        owners = ", ".join(sorted({f"{miss.kernel} (from {miss.module})" for miss in misses}))
        outcomes.note(f"No miss in {path} is of {kernels[0].name}. They are of {owners}.")
    for miss in misses:
        try:
            if kernel := namesake(kernels, miss.kernel, miss.module, miss.arguments):
                require_tunable(kernel, miss.actual, miss.arguments)
                _note_other_buckets(kernel, miss, outcomes)
                yield Task(kernel, miss.actual, miss.arguments, miss.device)
            elif has_modules:
                reason = f"No module given declares {miss.kernel}. The miss says that {miss.module} does"
                outcomes.finished(0, Failure(f"{printable(reason)}: add it with --module."))
        except RulesError:
            raise
        except Error as error:
            outcomes.finished(0, Failure(printable(f"A miss no longer fits {miss.kernel}. {error}")))


def _note_other_buckets(kernel: Tunable, miss: Miss, outcomes: _Outcomes) -> None:
    if canonical(kernel._declaration.keying.bucketed(with_tuples(miss.actual))) != canonical(miss.problem):
        outcomes.note(
            f"{kernel.name} had other buckets where it was missed. If they came from a rules file, name that "
            "in TUNEWELL_RULES, or those calls will miss again."
        )


def _tune_here(tasks: Sequence[Task], again: bool, outcomes: _Outcomes) -> None:
    with options(mode="retune" if again else "tune", inherit=False):
        for rank, task in enumerate(tasks):
            kernel, problem, layout, device = task
            store = None
            try:
                if device and device != (here := device_for(kernel, problem, layout)):
                    raise Error(
                        f"{kernel.name} was missed on {printable(device)}, and this is {here}. "
                        "Tune it on such a device."
                    )
                with modes_of(problem):
                    catalog = kernel._declaration.catalog()
                    configs = configs_for(kernel, problem, layout, catalog)
                    (store := catalog.store).require_sound()
                    outcome: Outcome = decide(configs, catalog)
            except Exception as error:
                outcome = failure_of(error, task)
            if store:
                store.require_sound()
            outcomes.finished(rank, outcome)


class _Outcomes(contextlib.ExitStack):
    """Prints them at the end, however that comes. For a cluster it also counts them on a terminal."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._failures: dict[Failure, None] = {}
        self._decided: list[tuple[int, StoredDecision, str]] = []  # With each one's rank and origin.
        self._said: set[str] = set()
        self._expected = 0
        self._bar: Any = None
        self.push(
            lambda kind, *_: self._print(as_json and bool(self._decided or (not kind and self.status < 2)))
        )

    @property
    def status(self) -> int:
        """A failure is a finding, unless the command has come to nothing but wrong usage."""
        if not self._failures:
            return 0
        return 1 if self._decided or not all(each.is_wrong_usage for each in self._failures) else 2

    def finished(self, rank: int, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            self._failures[outcome] = None
        else:
            assert outcome.decision is not None
            self._decided.append((rank, outcome.decision, outcome.origin))
        if self._bar:
            self._bar.advance(self._bar.task_ids[0])

    def expect(self, count: int) -> None:
        self._expected += count
        wanted = current_options().progress
        if self._bar is None and (sys.stderr.isatty() if wanted is None else wanted):
            self._bar = self.enter_context(_progress_bar())
        if self._bar:
            self._bar.update(self._bar.task_ids[0], total=self._expected)

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            tell(text)

    def _print(self, as_json: bool) -> None:
        self._decided.sort(key=lambda each: (each[0], each[1].device))
        decided = [(decision, origin) for _, decision, origin in self._decided]
        if as_json:
            print_json([as_object(decision) | {"origin": origin} for decision, origin in decided])
        elif decided:
            columns, rows = decision_table(
                [decision for decision, _ in decided], with_device=self._expected > 0
            )
            searches = [
                decision.note("stopped", str) if origin == "tuned" else "already stored"
                for decision, origin in decided
            ]
            print_table(
                [*columns, "search"], [[*row, search] for row, search in zip(rows, searches, strict=True)]
            )
        for reason, _ in list(self._failures)[:_MOST_ERRORS_SHOWN]:
            tell(f"error: {reason}", quotes=True)
        if len(self._failures) > _MOST_ERRORS_SHOWN:
            tell(f"error: and {len(self._failures) - _MOST_ERRORS_SHOWN:,} more.")


def _progress_bar() -> Any:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bar = progress.Progress(
        "Problems", *columns, console=Console(stderr=True), transient=True, refresh_per_second=1
    )
    bar.add_task("")
    return bar
