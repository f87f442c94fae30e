"""Lists the problems that a SQLite database has decisions for, in one query and with no checksums."""

from __future__ import annotations

import itertools
import json
import sqlite3
from collections.abc import Iterable

from tunewell.core.device import current_key
from tunewell.core.records import Build, Problem, StoredDecision
from tunewell.store.codec import Invalid, text_of
from tunewell.store.protocol import Listing

_ROWS = """
SELECT device, json, source, json_extract(notes, '$.rejected', '$.peaks')
FROM cases CROSS JOIN problems ON problems.id = problem_id CROSS JOIN decisions ON case_id = cases.id
WHERE kernel = ? ORDER BY source = ? AND target = ? AND toolchain = ? DESC, taken DESC, cases.id
"""


def skim(connection: sqlite3.Connection, kernels: Iterable[str], build: Build) -> Listing:
    """Raises `ValueError`, `TypeError` or `RecursionError` if a row is damaged."""
    texts: dict[str, dict[str, None]] = {}
    remarks: dict[tuple[str, str, str], None] = {}
    rows = itertools.chain.from_iterable(connection.execute(_ROWS, (each, *build)) for each in kernels)
    for device, same in itertools.groupby(rows, key=lambda row: row[0]):
        own = texts.setdefault(device := current_key(text_of("device", device)), {})
        for _, text, source, notes in same:
            own[text] = remarks[device, source, notes] = None
    noted = []
    for device, source, notes in remarks:
        if notes is not None:
            rejected, peaks = json.loads(notes)
            fields = {"rejected": rejected, "peaks": peaks}
            noted.append(StoredDecision("", device, Build(source), "", {}, {}, notes=fields))
    return Listing({device: _problems(own) for device, own in texts.items()}, noted)


def _problems(texts: Iterable[str]) -> list[Problem]:
    problems: list[Problem] = json.loads(f"[{','.join(texts)}]")  # One long parse is far quicker than many.
    if set(map(type, problems)) - {dict}:
        raise Invalid("a problem is not a JSON object")
    return problems
