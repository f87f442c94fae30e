"""`tunewell prune`."""

import re
from typing import Annotated

import typer

from tunewell.catalog import pruner
from tunewell.cli.common import DatabaseArgument, DeviceOption, KernelOption, default_database, say
from tunewell.cli.inputs import InputDatabases, amounts
from tunewell.core.errors import Error
from tunewell.core.options import parse_size
from tunewell.core.records import Measurement
from tunewell.store.codec import Record

_DAY = 86_400
_AGES = {"": _DAY, "s": 1, "min": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY, "y": 365 * _DAY}
_SHORTEST_DIGEST = 4


def prune(
    database: DatabaseArgument = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Drop records older than this: 12h, 30d, 8w, 1y.")
    ] = None,
    build: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIGEST", help="Drop records whose source, target or toolchain digest starts so."
        ),
    ] = None,
    old_builds: Annotated[
        bool, typer.Option("--old-builds", help="Drop records of problems since tuned under another build.")
    ] = False,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Then shrink to this, such as 500MB: binaries first, decisions last."
        ),
    ] = None,
    keep_decisions: Annotated[bool, typer.Option("--keep-decisions", help="Drop only measurements.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count what would go, and change nothing.")
    ] = False,
    kernel: KernelOption = None,
    device: DeviceOption = None,
) -> None:
    """Trim a database by age, build or size. Processes may go on writing to it.

    A record goes if any of --older-than, --build and --old-builds picks it.

    \b
    Example:
      tunewell prune results.db --older-than 90d --keep-decisions
    """
    path = database or default_database()
    rules = [pruner.of_builds(build)] if build else []
    if older_than is not None:
        rules.append(pruner.older_than(_seconds(older_than)))
    most_bytes = None if max_size is None else _bytes(max_size)
    if not rules and not old_builds and most_bytes is None:
        raise Error("Say what to drop: --older-than 30d, --build DIGEST, --old-builds or --max-size 500MB.")
    if any(len(digest) < _SHORTEST_DIGEST for digest in build or ()):
        raise Error(
            f"--build needs at least {_SHORTEST_DIGEST} letters of a digest, or it would match too much."
        )
    if most_bytes is not None and (dry_run or keep_decisions or (kernel, device) != (None, None)):
        raise Error(
            "--max-size trims the whole database. Use it without --dry-run, --keep-decisions, "
            "--kernel or --device."
        )
    if database is None and not path.exists():
        say(f"Nothing is stored in {path} yet.")
        return

    inputs = InputDatabases([])
    target = pruner.Pruner(path, inputs.warn)
    if old_builds:
        rules.append(pruner.of_old_builds(target.records()))

    def doomed(record: Record) -> bool:
        chosen = (not record.kernel or kernel in (None, record.kernel)) and (
            not record.device or device in (None, record.device)
        )
        return (
            chosen
            and (isinstance(record, Measurement) or not keep_decisions)
            and any(rule(record) for rule in rules)
        )

    if rules and dry_run:
        say(f"Would drop {amounts(*target.count(doomed))} from {path}.")
    elif rules:
        say(f"Dropped {amounts(*target.drop(doomed))} from {path}.")
    if most_bytes is not None:
        size = target.fit(most_bytes)
        say(f"{path} now takes {size:,} bytes, and holds {amounts(*target.count())}.")
    inputs.finish()


def _seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _AGES:
        raise Error(f"--older-than takes a number and a unit, such as 12h, 30d or 8w, not {text!r}.")
    return float(match[1]) * _AGES[match[2]]


def _bytes(text: str) -> int:
    try:
        return parse_size(text)
    except (ValueError, KeyError, OverflowError):
        raise Error(f"--max-size takes a number and a unit, such as 500MB or 2GiB, not {text!r}.") from None
