"""`tunewell report`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from tunewell.catalog.stream import read_all
from tunewell.catalog.view import selected
from tunewell.cli.common import DatabaseArgument, DeviceOption, KernelOption, default_database, say
from tunewell.cli.inputs import InputDatabases, amounts, counted_as
from tunewell.core.errors import Error, FormatError, printable
from tunewell.core.files import write_whole
from tunewell.core.options import current_options
from tunewell.formats.input_file import strictly
from tunewell.store.memory import without_collection

_PAGE = re.compile(rb"(?i)(?:\xef\xbb\xbf)?\s*(?:<!doctype html|<html)")


def report(
    database: DatabaseArgument = None,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE.html", help="The page to write.")
    ] = Path("report.html"),
    kernel: KernelOption = None,
    device: DeviceOption = None,
) -> None:
    """Write one page of plots and tables, which works offline.

    \b
    Examples:
      tunewell report -o report.html
      tunewell report timings.csv.gz --device A100 -o a100.html
    """
    from tunewell.report.page import page
    from tunewell.report.results import Survey

    _require_replaceable(output)
    path = database or default_database()
    inputs, faults = InputDatabases([]), set()

    def warn(fault: FormatError) -> None:
        faults.add(str(fault))
        inputs.warn(fault)

    records = read_all(path, warn if path.is_dir() else strictly(warn)) if database or path.exists() else ()
    with without_collection():
        survey = Survey(selected(records, kernel, device))
        inputs.finish()
        if not survey.results and (kernel, device) != (None, None):
            raise Error(
                "No record has that --kernel and --device, so nothing was written. See `tunewell show`."
            )
        remarks = [
            f"Only the {name} {printable(value):.300} is shown."
            for name, value in (("kernel", kernel), ("device", device))
            if value
        ]
        if faults:
            unread = counted_as(len(faults), "part")
            remarks.append(f"{unread} of the database could not be read; `tunewell validate` says why.")
        written = page(survey, path.resolve().name, home=current_options().home, remarks=remarks)
    write_whole(Path(os.path.realpath(output)), written)
    say(f"Wrote a report on {amounts(survey.decisions, survey.measurements)} to {output}.")


def _require_replaceable(output: Path) -> None:
    """A database is known by its content and may have any name, so only a page is ever replaced."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise Error(f"A report is a web page, so {output} is left alone. Name a .html file with -o.")
    if output.is_file():
        with open(output, "rb") as file:
            head = file.read(1024)
        if not head or _PAGE.match(head):
            return
    if output.exists():
        raise Error(f"{output} is there already and is not a web page, so it is left alone. Name another.")
