"""Checks every record of a database, and changes nothing."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tunewell.catalog.bundle import Bundle
from tunewell.catalog.bundle_contents import choose
from tunewell.catalog.open import kind_of, open_database
from tunewell.catalog.stream import is_foreign_folder, read_all
from tunewell.catalog.view import selected
from tunewell.core.errors import FormatError, NewerFormat
from tunewell.core.files import bundle_refusal
from tunewell.core.records import Measurement, describe
from tunewell.formats.folders import require_members
from tunewell.formats.registry import UnknownFormat
from tunewell.store.codec import by_kind
from tunewell.store.sqlite_reader import SqliteDatabase

MOST_FAULTS = 1000


class Validation(NamedTuple):
    decisions: int
    measurements: int
    faults: list[str]
    remarks: list[str]  # What is worth knowing but no fault, such as a pending entry.


def validate_database(path: Path, kernel: str | None = None, device: str | None = None) -> Validation:
    """Damage is a finding. It raises for what is missing, newer, or no database at all."""
    if kind_of(path) is None:
        open_database(path)
    elif is_foreign_folder(path):
        require_members(path)
    faults: dict[str, None] = {}
    remarks: list[str] = []

    def report(fault: FormatError) -> None:
        faults[str(fault)] = None
        if len(faults) >= MOST_FAULTS:
            raise FormatError(f"{path}: the check stopped after {MOST_FAULTS} faults.")

    decisions = measurements = 0
    try:
        for each in selected(read_all(path, report, remark=remarks.append), kernel, device):
            if isinstance(each, Measurement):
                measurements += 1
            else:
                decisions += 1
        if kind_of(path) == "sqlite":
            faults |= dict.fromkeys(map(str, SqliteDatabase(path).faults()))
        elif kind_of(path) == "bundle":
            (bundle := Bundle(path)).verify()
            remarks += filter(None, [bundle_refusal(path)])
            remarks += _without_binary(bundle, kernel, device)
    except (NewerFormat, UnknownFormat):
        raise
    except FormatError as fault:
        faults[str(fault)] = None
    return Validation(decisions, measurements, list(faults), remarks[:MOST_FAULTS])


def _without_binary(bundle: Bundle, kernel: str | None, device: str | None) -> list[str]:
    decisions, _ = by_kind(selected(bundle.decisions(), kernel, device))
    return [
        f"{each.kernel}({describe(each.problem)}) on {each.device} has no binary, so it needs a compiler."
        for each in choose(decisions, (), list(bundle.binaries())).without_binary
    ]
