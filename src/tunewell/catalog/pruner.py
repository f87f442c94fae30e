"""Trims a database by age, build or size, while its writers go on."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from tunewell.catalog.home import Home
from tunewell.catalog.open import kind_of
from tunewell.catalog.output import OutputDatabase
from tunewell.catalog.stream import foreign_format, is_foreign_folder, read_all
from tunewell.core.errors import Error
from tunewell.core.records import Measurement, StoredDecision, canonical
from tunewell.formats import compression
from tunewell.formats.input_file import InputFile, strictly
from tunewell.formats.registry import format_of
from tunewell.store.codec import NO_BUILD, Keep, Record, Report
from tunewell.store.folder import FolderStore
from tunewell.store.identity import identity
from tunewell.store.json_file import JsonStore
from tunewell.store.sqlite import SqliteStore
from tunewell.store.whole_file import read_limited

Rule = Callable[[Record], bool]  # True for a record that is to go.


class Count(NamedTuple):
    decisions: int
    measurements: int


def older_than(seconds: float) -> Rule:
    """A record that does not say when it was taken is never old."""
    limit = datetime.now(UTC).timestamp() - seconds
    return lambda record: (_taken(record) or math.inf) < limit


def of_builds(prefixes: list[str]) -> Rule:
    return lambda record: any(digest.startswith(tuple(prefixes)) for digest in record.build)


def of_old_builds(records: Iterator[Record]) -> Rule:
    """Records that a later decision for their problem, under another build, has left behind."""
    latest: dict[object, StoredDecision] = {}
    for each in records:
        if isinstance(each, StoredDecision) and each.build != NO_BUILD:
            case = _case(each)
            latest[case] = max(latest.get(case, each), each, key=_taken)

    def rule(record: Record) -> bool:
        last = latest.get(_case(record))
        return bool(last and record.build not in (last.build, NO_BUILD) and _taken(record) < _taken(last))

    return rule


class Pruner:
    """`report` hears of damaged files in a folder, which stay, and of a table's unusable rows."""

    def __init__(self, path: Path, report: Report) -> None:
        self.path = path
        self._kind = kind_of(path)
        self._report = report if self._kind == "folder" else strictly(report)
        if self._kind == "bundle":
            raise Error(
                f"{path} is a bundle, which is never changed. Prune its database, and bundle that again."
            )

    def records(self) -> Iterator[Record]:
        return read_all(self.path, self._report)

    def count(self, rule: Rule = lambda _: True) -> Count:
        kinds = [isinstance(each, Measurement) for each in self.records() if rule(each)]
        return Count(len(kinds) - sum(kinds), sum(kinds))

    def drop(self, rule: Rule) -> Count:
        doomed = self.count(rule)
        self._require_ours()
        if any(doomed):
            try:
                self._retain(lambda record: not rule(record))
            except OSError as error:
                if not any(left := self.count(rule)):
                    raise  # They are gone, and only the tidying up after them has failed.
                raise Error(
                    f"{self.path} still holds {sum(left):,} of the records that were to go. {_refused(error)}"
                ) from None
        return doomed

    def fit(self, most_bytes: int) -> int:
        """Drop the oldest measurements, and decisions only when none is left. Returns the size reached."""
        self.count()  # Nothing is deleted from what cannot be read.
        self._require_ours()
        if self._kind == "folder":
            refusals: list[OSError] = []
            if (size := Home(self.path).trim(most_bytes, refusals)) > most_bytes and refusals:
                raise Error(f"{self.path} still takes {size:,} bytes. {_refused(refusals[0])}")
            return size
        with tempfile.TemporaryDirectory() as folder:
            OutputDatabase(empty := Path(folder, self.path.name), self._format()).write([])
            least = empty.stat().st_size
        if most_bytes < least:
            raise Error(
                f"Even an empty database like {self.path} takes {least:,} bytes. Allow at least that."
            )
        while (size := self.path.stat().st_size) > most_bytes:
            records = sorted(self.records(), key=_taken)
            share = math.ceil(len(records) * (size - most_bytes) / (size - least))
            oldest = ([each for each in records if isinstance(each, Measurement)] or records)[:share]
            doomed = set(map(identity, oldest))
            self._retain(lambda record, doomed=doomed: identity(record) not in doomed)  # type: ignore[misc]
            if not records:
                break
        return self.path.stat().st_size

    def _require_ours(self) -> None:
        if is_foreign_folder(self.path) or foreign_format(self.path):
            raise Error(
                f"{self.path} is another tool's, so it is not pruned in place. "
                "Convert it to a .db file, prune that, and convert it back."
            )

    def _format(self) -> str:
        return (
            format_of(InputFile(self.path, read_limited(self.path))).name
            if self._kind == "text"
            else str(self._kind)
        )

    def _retain(self, keep: Keep) -> None:
        name = self._format()
        if name == "folder":
            FolderStore(self.path, self._report).retain(keep)
        elif name == "sqlite":
            SqliteStore(self.path).retain(keep)
        elif name == "json" and self.path.suffix.lower() not in compression.SUFFIXES:
            JsonStore(self.path).retain(keep)
        else:
            OutputDatabase(self.path, name, [self.path]).write(filter(keep, self.records()))


def _refused(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}. Put that right, and run this again."


def _case(record: Record) -> object:
    return record.kernel, record.device, canonical(record.problem)


def _taken(record: Record) -> float:
    """Seconds since 1970, or 0 if the record does not say."""
    try:
        moment = datetime.fromisoformat(record.taken)
    except ValueError:
        return 0.0
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
