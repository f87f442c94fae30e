"""`tunewell validate`."""

import typer

from tunewell.catalog.validation import Validation, validate_database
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
from tunewell.cli.inputs import amounts, counted_as
from tunewell.store.memory import without_collection


def validate(
    database: DatabaseArgument = None,
    kernel: KernelOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every record of a database, and change nothing.

    Each fault is given with its file, place and cause, and makes the status 1.

    \b
    Example:
      tunewell validate tuned.json
    """
    path = database or default_database()
    with without_collection():
        found = (
            validate_database(path, kernel, device) if database or path.exists() else Validation(0, 0, [], [])
        )
    for remark in () if as_json else found.remarks:
        tell(f"note: {remark}")
    if as_json:
        print_json({"path": str(path), "valid": not found.faults, **found._asdict()})
    elif found.faults:
        for fault in found.faults:
            tell(fault)
        say(f"{path} is not valid: {counted_as(len(found.faults), 'fault')}.")
    else:
        say(f"{path} is valid: {amounts(found.decisions, found.measurements)}.")
    if found.faults:
        raise typer.Exit(1)
