"""`tunewell show`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tunewell.catalog.open import open_database
from tunewell.cli.common import (
    DatabaseArgument,
    DeviceOption,
    JsonOption,
    KernelOption,
    default_database,
    print_json,
    say,
    tell,
)
from tunewell.cli.decisions import as_entries, as_object, by_problem
from tunewell.cli.listing import Entry, listing
from tunewell.core.errors import FormatError
from tunewell.core.options import current_options
from tunewell.formats.input_file import strictly


def show(
    database: DatabaseArgument = None,
    kernel: KernelOption = None,
    device: DeviceOption = None,
    misses: Annotated[
        bool, typer.Option("--misses", help="List the misses of a home or a log file.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List a database's decisions by kernel, or its misses.

    \b
    Examples:
      tunewell show results.json --kernel saxpy
      tunewell show --misses server.log
    """
    if misses:
        _show_misses(database, kernel, device, as_json)
        return
    path, decisions = database or default_database(), []
    if database or path.exists():
        report = _warn if path.is_dir() else strictly(_warn)
        decisions = sorted(
            open_database(path, kernel=kernel, device=device, report=report).decisions(), key=by_problem
        )
    if as_json:
        print_json([as_object(each) for each in decisions])
    elif decisions:
        say(*listing(as_entries(decisions)))
    elif kernel or device:
        say(f"No decision in {path} has that kernel and device.")
    else:
        say(f"There are no decisions in {path} yet. Call a kernel, or try `tunewell demo`.")


def _warn(fault: FormatError) -> None:
    tell(f"warning: {fault}")


def _show_misses(given: Path | None, kernel: str | None, device: str | None, as_json: bool) -> None:
    from tunewell.catalog.misses import read_misses

    path = given or current_options().home
    misses = read_misses(path) if given or path.exists() else []
    misses = [each for each in misses if kernel in (None, each.kernel) and device in (None, each.device)]
    if as_json:
        print_json([each._asdict() for each in misses])
    elif misses:
        entries = (
            Entry(
                each.kernel,
                each.device,
                {"problem": each.problem},
                {"times": str(each.times)},
                {"served": each.served or "(raised)", "module": each.module},
            )
            for each in misses
        )
        say(*listing(entries))
    else:
        say(f"There are no misses in {path}.")
