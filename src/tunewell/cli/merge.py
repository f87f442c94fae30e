"""`tunewell merge`."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from tunewell.catalog.output import OutputDatabase
from tunewell.check.shipping import with_evidence
from tunewell.cli.common import DeviceOption, KernelOption, tell
from tunewell.cli.inputs import MOST_LISTED, InputDatabases, ToOption, ValidatorOption, counted_as
from tunewell.core.records import NO_PROBLEM
from tunewell.formats.tunableop import differing_validators
from tunewell.store.codec import Record
from tunewell.store.identity import record_order
from tunewell.store.memory import without_collection
from tunewell.store.merge import OnConflict
from tunewell.store.merge import merge as merge_records


def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="IN...", help="Databases in any format.")],
    target: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="It may be one of the inputs.")
    ],
    on_conflict: Annotated[
        OnConflict, typer.Option(help="Which config stands when inputs differ on one exact key.")
    ] = OnConflict.fastest,
    legacy_device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Give this device the entries that name none.")
    ] = None,
    decisions_only: Annotated[
        bool, typer.Option("--decisions-only", help="Leave out the measurements: a small file to review.")
    ] = False,
    to: ToOption = None,
    kernel: KernelOption = None,
    device: DeviceOption = None,
    validators: ValidatorOption = None,
) -> None:
    """Combine databases: all their measurements, and one decision for each key.

    With `--on-conflict error`, a conflict gives status 1 and nothing is written. Files of another
    tool give a file of that tool, if the output's suffix fits.

    \b
    Example:
      tunewell merge laptop.db server.db -o tuned.json --decisions-only
    """
    output = OutputDatabase(target, to, sources, like_inputs=True)
    with without_collection():
        inputs = InputDatabases(sources, kernel, device, legacy_device, validators)
        merged = merge_records(((str(path), inputs.records(path)) for path in sources), on_conflict)
        for conflict in merged.conflicts[:MOST_LISTED]:
            tell(f"conflict: {conflict}")
        if len(merged.conflicts) > MOST_LISTED:
            tell(f"... and {len(merged.conflicts) - MOST_LISTED:,} more. `tunewell diff` lists them all.")
        if merged.conflicts and on_conflict is OnConflict.error:
            tell(
                f"{counted_as(len(merged.conflicts), 'conflict')}, so {target} was not written. "
                "Choose --on-conflict fastest, first or last."
            )
            raise typer.Exit(1)
        if output.format != "tunableop" and (differences := differing_validators(merged.decisions)):
            tell(f"warning: results under different validators are kept apart, as builds: {differences}.")
        records: Iterable[Record] = itertools.chain(merged.measured.measurements(), merged.decisions)
        if decisions_only:
            checks = merged.measured.measurements(problem=NO_PROBLEM)
            records = sorted(with_evidence(merged.decisions, checks), key=record_order())
        inputs.write(output, records)
