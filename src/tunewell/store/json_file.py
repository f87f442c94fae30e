"""The JSON store: one sorted file, made to be reviewed and edited in a pull request."""

from __future__ import annotations

import json
import marshal
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tunewell.core.errors import Error, FormatError, did_you_mean, refuse_newer
from tunewell.core.records import Measurement, StoredDecision, canonical, describe
from tunewell.core.text import decoded
from tunewell.store.codec import (
    Invalid,
    Keep,
    Record,
    Report,
    decision_of,
    measurement_of,
    refuse,
    to_object,
)
from tunewell.store.identity import PerObject, record_order
from tunewell.store.json_text import JsonText
from tunewell.store.memory import MemoryStore
from tunewell.store.protocol import Store
from tunewell.store.turns import Turn, in_turn
from tunewell.store.whole_file import MOST_BYTES, WholeFile, too_large

FORMAT = "tunewell"
VERSION = 1

_SECTIONS: dict[str, Callable[[Any], Record]] = {"decisions": decision_of, "measurements": measurement_of}
_spell = json.JSONEncoder(sort_keys=True, default=dict).encode


class JsonStore(WholeFile[MemoryStore], Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path, lambda data: decode_database(data, self.path))

    def add(self, measurements: Iterable[Measurement]) -> None:
        if fresh := list(measurements):
            self._change(lambda content: content.add(fresh))

    def publish(self, decision: StoredDecision, *, supersede: bool = False) -> StoredDecision:
        return self._change(lambda content: content.publish(decision, supersede=supersede))  # type: ignore[no-any-return]

    def retain(self, keep: Keep) -> None:
        self._change(lambda content: content.retain(keep))

    def _content(self) -> MemoryStore:
        try:
            return super()._content()
        except FileNotFoundError:
            return MemoryStore(self.path)

    def _change(self, change: Callable[[MemoryStore], Any]) -> Any:
        def rewrite(turn: Turn) -> Any:
            before = self._content()
            after = before.copy()
            result = change(after)
            if list(map(id, after.records())) != list(map(id, before.records())):
                data = encode_database(after.decisions(), after.measurements())
                turn.publish(data)
                self._remember(data, after)
            return result

        return in_turn(self.path, rewrite)


def encode_database(decisions: Iterable[StoredDecision], measurements: Iterable[Measurement]) -> bytes:
    """The same bytes for the same records in any order: a line for each measurement, a few for a decision."""
    order, spell = record_order(), PerObject(_spell)
    spellers: dict[type, Callable[[Any], str]] = {str: json.encoder.encode_basestring_ascii, float: repr}

    def section(records: Iterable[Record], start: str, between: str, end: str) -> str:
        texts = []
        for record in records:
            fields = [
                f'"{name}": {spellers.get(type(value), spell)(value)}'
                for name, value in to_object(record).items()
            ]
            texts.append((*order(record), start + between.join(fields) + end))
        texts.sort()
        return "[\n" + ",\n".join(dict.fromkeys([each[-1] for each in texts])) + "\n  ]" if texts else "[]"

    decided = section(decisions, "    {\n      ", ",\n      ", "\n    }")
    measured = section(measurements, "    {", ", ", "}")
    head = f'"format": "{FORMAT}",\n  "version": {VERSION}'
    data = f'{{\n  {head},\n  "decisions": {decided},\n  "measurements": {measured}\n}}\n'.encode()
    if len(data) > MOST_BYTES:
        raise Error(too_large("The JSON database"))
    return data


def decode_database(data: bytes, place: str | Path) -> MemoryStore:
    """The records of a JSON database. `place` names it in errors."""
    return MemoryStore(place, read_records(data, place))


def read_records(data: bytes, place: str | Path, report: Report = refuse) -> Iterator[Record]:
    document = JsonText(data, place).parse(json.JSONDecoder(object_hook=_sharing()).decode)
    _require_ours(document, place)
    decided: dict[object, tuple[int, StoredDecision]] = {}
    for section, decode in _SECTIONS.items():
        objects = document.pop(section, [])
        for index, fields in enumerate(objects):
            objects[index] = None  # A large file is not held twice.
            try:
                record = decode(fields)
                if isinstance(record, StoredDecision):
                    _require_agreement(record, *decided.setdefault(record.key, (index, record)))
            except Invalid as cause:
                line = _line_of(data, section, index) if report is refuse or len(data) < 1 << 20 else ""
                report(
                    FormatError(f"{place}: {line}{section}[{index}]: {cause}. Correct or remove that record.")
                )
            else:
                yield record


def _sharing() -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Makes equal problems, configs and notes one object, which saves memory and every later step."""
    seen: dict[bytes, dict[str, Any]] = {}
    return lambda found: (
        found if "config" in found or "format" in found else seen.setdefault(marshal.dumps(found, 2), found)
    )


def _require_ours(document: Any, place: str | Path) -> None:
    if type(document) is not dict or document.get("format") != FORMAT:
        raise FormatError(
            f'{place}: is JSON, but not a tunewell database: its top level lacks "format": "{FORMAT}". '
            "Name another file."
        )
    version = document.get("version")
    refuse_newer(place, "the JSON database", version, VERSION)
    if type(version) is not int or version != VERSION:
        raise FormatError(
            f'{place}: "version" must be {VERSION}, not {version!r:.40}. Correct or restore the file.'
        )
    for name in sorted(document.keys() - {"format", "version"}):
        if name not in _SECTIONS:
            raise FormatError(
                f"{place}: the top level has no field {name!r:.40}. {did_you_mean(name, _SECTIONS)}"
            )
        if type(document[name]) is not list:
            raise FormatError(f'{place}: "{name}" must be a list of records. Correct or restore the file.')


def _require_agreement(decision: StoredDecision, index: int, earlier: StoredDecision) -> None:
    if earlier is not decision and canonical(earlier.config) != canonical(decision.config):
        raise Invalid(
            f"it chooses {describe(decision.config)}, but decisions[{index}] chooses "
            f"{describe(earlier.config)} for the same key"
        )


def _line_of(data: bytes, section: str, index: int) -> str:
    """`line 12, ` for a record. The parser keeps no positions, so this steps over those before it."""
    text = decoded(data)
    if not (start := re.search(rf'"{section}"\s*:\s*\[\s*', text)):
        return ""
    position, decoder, comma = start.end(), json.JSONDecoder(), re.compile(r"\s*,\s*")
    for _ in range(index):
        try:
            gap = comma.match(text, decoder.raw_decode(text, position)[1])
        except ValueError:
            return ""
        if not gap:
            return ""
        position = gap.end()
    return f"line {text.count(chr(10), 0, position) + 1}, "
