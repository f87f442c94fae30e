"""`tunewell diff`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunewell.catalog.differences import Difference, compare
from tunewell.cli.common import DeviceOption, JsonOption, KernelOption, print_json, print_table, say, tell
from tunewell.cli.inputs import InputDatabases, counted_as
from tunewell.core.records import StoredDecision, describe
from tunewell.store.codec import to_object
from tunewell.store.memory import without_collection


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A database in any format.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The one to compare with it.")],
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Also compare the decisions' times and notes, and the measurements."),
    ] = False,
    kernel: KernelOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the decisions that differ between two databases. The status is 1 if any does.

    \b
    Example:
      tunewell diff tuned.json tonight.db --kernel matmul
    """
    inputs = InputDatabases([first, second], kernel, device)
    with without_collection():
        differences, removed, added = compare(inputs.records(first), inputs.records(second), exact=exact)
    inputs.finish()
    if as_json:
        print_json([_as_object(each) for each in differences])
    elif differences:
        print_table(
            ("change", "kernel", "device", "problem", "A", "B"),
            [
                (
                    each.change,
                    *each.subject[:2],
                    describe(each.subject.problem),
                    _side(each.old),
                    _side(each.new),
                )
                for each in differences
            ],
        )
    else:
        say("The decisions are the same.")
    for count, path in (removed, first), (added, second):
        if count:
            tell(f"{counted_as(count, 'measurement')} only in {path}.")
    if differences or removed or added:
        raise typer.Exit(1)


def _side(decision: StoredDecision | None) -> str:
    if decision is None:
        return ""
    return describe(decision.config) + (f" ({decision.time_ms:.4g} ms)" if decision.time_ms else "")


def _as_object(difference: Difference) -> dict[str, Any]:
    subject = difference.subject
    shared = {"kernel": subject.kernel, "device": subject.device, "problem": subject.problem}
    a, b = (
        each and {name: value for name, value in to_object(each).items() if name not in shared}
        for each in (difference.old, difference.new)
    )
    return {"change": difference.change, **shared, "a": a, "b": b}
