"""`tunewell run`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tunewell.cli.common import tell
from tunewell.cli.foreground import supervise
from tunewell.cli.run_summary import Summary, events_in
from tunewell.core.options import MODES, as_variables, current_options, options, options_from_anywhere
from tunewell.core.rules import read_rules
from tunewell.core.state import TALLY_FILE
from tunewell.startup.children import adopting_variables

CONTEXT = {"allow_interspersed_args": False}  # Flags after the command's name are the command's.


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="A program and its arguments.")],
    mode: Annotated[str | None, typer.Option(metavar="M", help=f"One of {', '.join(MODES)}.")] = None,
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of settings by kernel name.")
    ] = None,
) -> None:
    """Run a program with its Triton kernels adopted, and exit with its status.

    \b
    Examples:
      tunewell run python train.py
      tunewell run --mode strict --rules rules.toml torchrun --nproc-per-node 8 serve.py
    """
    with options(mode=mode, rules=rules):
        # Their paths are absolute, and so mean the same after a change of folder.
        variables, rules = as_variables(options_from_anywhere()), current_options().rules
    summary = Summary(list(read_rules(rules).entries) if rules else [])
    with tempfile.TemporaryDirectory(prefix="tunewell-run-", ignore_cleanup_errors=True) as folder:
        (events := Path(folder, "events")).touch()
        variables |= adopting_variables() | {TALLY_FILE: str(events)}
        status = supervise(command, os.environ | variables)
        # Neither a cleared temporary folder nor a closed stderr may change the status.
        with contextlib.suppress(OSError):
            for line in summary.lines(events_in(events)):
                tell(line)
    raise typer.Exit(status)
