"""What the verbs share: options, and how they print."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tunewell.core.errors import printable
from tunewell.core.files import naming
from tunewell.core.options import current_options

DatabaseArgument = Annotated[
    Path | None, typer.Argument(metavar="[DB]", help="A database in any format. Default: the writable store.")
]
KernelArgument = Annotated[str, typer.Argument(metavar="KERNEL", help="FILE.py:NAME or MODULE:NAME.")]
KernelOption = Annotated[
    str | None,
    typer.Option("--kernel", help="Names the kernel where a file does not, and filters otherwise."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", help="Names the device where a file does not, and filters otherwise."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]

STANDARD_OUTPUT = "standard output"


def default_database() -> Path:
    """The writable store. It may not exist yet."""
    options = current_options()
    return options.store or options.home


def say(*lines: str) -> None:
    """Print a verb's output. Each is one line, whatever the names and values in it hold."""
    with naming(STANDARD_OUTPUT):
        print("\n".join(map(printable, lines)))


def print_json(value: Any) -> None:
    with naming(STANDARD_OUTPUT):
        print(json.dumps(value, indent=2, default=dict))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Fitted to a terminal, and one line a row in a pipe. Cells are text, never markup or control codes."""
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    if sys.stdout.isatty():
        from tunewell.cli.layout import fitted, terminal_width

        say(*fitted([columns, *cells], terminal_width()))
        return
    widths = [max(len(row[at]) for row in (columns, *cells)) for at in range(len(columns))]
    for line in (columns, *cells):
        say("  ".join(cell.ljust(min(width, 80)) for cell, width in zip(line, widths, strict=True)).rstrip())


def tell(message: str, *, quotes: bool = False) -> None:
    """Say something beside the output, so that `--json` stays clean.

    It is one line, unless it `quotes` another program. Then its further lines are marked, so that none can
    pass for a message of ours.
    """
    print("\n  | ".join(map(printable, message.split("\n") if quotes else [message])), file=sys.stderr)
