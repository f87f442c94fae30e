"""What the verbs that read whole databases share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from tunewell.catalog.open import kind_of
from tunewell.catalog.output import FORMAT_NAMES, OutputDatabase
from tunewell.catalog.stream import read_all, spellings
from tunewell.catalog.view import ARCHITECTURE, extends, named, selected
from tunewell.cli.common import tell
from tunewell.core.errors import Error, FormatError, printable
from tunewell.core.records import Measurement
from tunewell.formats import tunableop
from tunewell.formats.fused_moe import BLOCK_FP8
from tunewell.formats.input_file import strictly
from tunewell.store.codec import Record

ToOption = Annotated[
    str | None,
    typer.Option(
        "--to",
        metavar="FORMAT",
        help=f"{', '.join([*FORMAT_NAMES, BLOCK_FP8])}. Default: by the output's suffix.",
    ),
]

ValidatorOption = Annotated[
    list[str] | None,
    typer.Option(
        "--validator", metavar="NAME=VALUE", help="A TunableOp validator for records that have none."
    ),
]

MOST_LISTED = 20


class InputDatabases:
    """Databases to read whole. Damage in one stops the verb; a row that cannot be kept is named."""

    def __init__(
        self,
        paths: Sequence[Path],
        kernel: str | None = None,
        device: str | None = None,
        legacy_device: str | None = None,
        validators: Sequence[str] | None = None,
    ) -> None:
        self._legacy_device = legacy_device
        self._paths, self._kernel, self._device = paths, kernel, device
        self._validators = dict(map(_validator, validators or ()))
        self._spellings = spellings(paths)
        self._told: set[str] = set()
        self._remarks = 0
        self._read: dict[Path, list[Record]] = {}
        if legacy_device and legacy_device.startswith(ARCHITECTURE):
            self._read = {path: list(self._unfiltered(path)) for path in dict.fromkeys(paths)}
            self._legacy_device = _in_full(legacy_device, self._read.values())

    def records(self, path: Path) -> Iterable[Record]:
        records = self._read[path] if path in self._read else self._unfiltered(path)
        if self._legacy_device:
            records = named(records, None, self._legacy_device)
        return selected(records, self._kernel, self._device)

    def _unfiltered(self, path: Path) -> Iterable[Record]:
        records = read_all(path, strictly(self.warn), self._spellings.get(path, ()), self._remark)
        return tunableop.validated(records, self._validators) if self._validators else records

    def _remark(self, remark: str) -> None:
        self._remarks += 1
        if self._remarks <= MOST_LISTED:
            tell(f"note: {remark}")

    def warn(self, fault: FormatError) -> None:
        if str(fault) not in self._told and len(self._told) < MOST_LISTED:
            tell(f"warning: {fault}")
        self._told.add(str(fault))

    def finish(self) -> None:
        if self._remarks > MOST_LISTED:
            tell(f"note: ... and {self._remarks - MOST_LISTED:,} more. `tunewell validate` lists them.")
        if len(self._told) > MOST_LISTED:
            tell(
                f"warning: {len(self._told):,} records in all were left out. `tunewell validate` lists them."
            )

    def write(self, output: OutputDatabase, records: Iterable[Record]) -> None:
        counts = [0, 0]

        def counted() -> Iterator[Record]:
            for each in records:
                counts[type(each) is Measurement] += 1
                yield each
            if not any(counts) and (self._kernel, self._device) != (None, None):
                raise Error(
                    "No record has that --kernel and --device, so nothing was written. See `tunewell show`."
                )

        output.write(counted())
        self.finish()
        for loss in output.losses[:MOST_LISTED]:
            tell(f"warning: {loss}")
        if len(output.losses) > MOST_LISTED:
            tell(f"warning: ... and {len(output.losses) - MOST_LISTED:,} more of the kind.")
        for path in self._paths:
            if path != output.path and kind_of(path) == "bundle":
                tell(
                    f"warning: {output.path} cannot hold the binaries and selectors of {path}, "
                    "only its records."
                )
        layout = f" in the {output.label} format" if output.counts else ""
        if output.copies:
            layout += f", once for each GPU: {output.copies[0]} and {len(output.copies) - 1} more"
        print(printable(f"Wrote {amounts(*(output.counts or counts))} to {output.path}{layout}."))


def _validator(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise Error(f"--validator takes NAME=VALUE, such as PT_VERSION=2.4.0, not {text!r}.")
    return name, value


def _in_full(name: str, inputs: Iterable[list[Record]]) -> str:
    """The device of the inputs that `name` is short for, since MIGraphX matches only a whole one."""
    devices = {each.device for records in inputs for each in records}
    fitting = [] if name in devices else sorted(each for each in devices if extends(each, name))
    if len(fitting) > 1:
        raise Error(f"--legacy-device {name} fits several devices. Choose from: {', '.join(fitting)}.")
    return fitting[0] if fitting else name


def amounts(decisions: int, measurements: int) -> str:
    return f"{counted_as(decisions, 'decision')} and {counted_as(measurements, 'measurement')}"


def counted_as(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
