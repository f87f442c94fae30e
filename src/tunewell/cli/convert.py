"""`tunewell convert`."""

from pathlib import Path
from typing import Annotated

import typer

from tunewell.catalog.output import OutputDatabase
from tunewell.cli.common import DeviceOption, KernelOption
from tunewell.cli.inputs import InputDatabases, ToOption, ValidatorOption
from tunewell.store.memory import without_collection


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A database in any format.")],
    target: Annotated[
        Path, typer.Argument(metavar="OUT", help="A .json, .db, .csv or .csv.gz file, or a folder.")
    ],
    to: ToOption = None,
    kernel: KernelOption = None,
    device: DeviceOption = None,
    validators: ValidatorOption = None,
) -> None:
    """Write a database in another format.

    The output is written whole or not at all. It replaces a sound database, and never any other file.

    \b
    Examples:
      tunewell convert timings.csv results.db --kernel matmul
      tunewell convert results.db cache.json --to kernel-tuner
    """
    output, inputs = (
        OutputDatabase(target, to, [source]),
        InputDatabases([source], kernel, device, validators=validators),
    )
    with without_collection():
        inputs.write(output, inputs.records(source))
