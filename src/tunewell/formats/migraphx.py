"""MIGraphX's problem cache: a solution for each problem, as legacy JSON, JSON by device, or SQLite."""

from __future__ import annotations

import contextlib
import marshal
import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from tunewell.core.records import Build, Problem, StoredDecision, canonical, digest
from tunewell.formats.compression import uncompressed
from tunewell.formats.documents import MOST_LEVELS, Document, decode, dumps
from tunewell.formats.export import POSITION, Export, Files, note
from tunewell.formats.input_file import InputFile
from tunewell.store.codec import MOST_DEPTH, NO_BUILD, Invalid, Record, require_plain, shown, text_of
from tunewell.store.identity import Memo, sorted_text
from tunewell.store.json_text import loads
from tunewell.store.sqlite_file import companions, explained

SQLITE_SUFFIXES = (".db", ".sqlite")

_OWN = "migraphx"
_SQLITE = "SQLite format 3\0"
_SIGN = re.compile(
    r'\s*+\[\s*+(?:\]\s*$|.*?\[\s*\{\s*"(?:name|problem|\w+_name|cu_count|wavefront_size)"\s*:)',
    re.DOTALL,
)
_LABEL = re.compile(r"(.+):cu=([0-9]{1,9}):wave=([0-9]{1,9})", re.DOTALL)
_UNKNOWN_DEVICE = {"cu_count": 0, "device_name": "", "gfx_name": "", "wavefront_size": 0}
_MLIR_TARGET = ("arch", "cu_count", "chiplets")
_SCHEMA = """CREATE TABLE solutions (
    device_key TEXT NOT NULL, problem_key TEXT NOT NULL, solution TEXT NOT NULL,
    PRIMARY KEY (device_key, problem_key)) WITHOUT ROWID"""
_SHAPE_FIELDS = Memo(lambda at: (f"lens{at}", f"strides{at}", f"type{at}"))
_MOST_SHAPES = 256
# Later releases give each shape this key too, and match no shape that lacks it.
_ADDED_KEY = "dyn_strides"
# A cache that outlived an upgrade has one problem in both forms, so the newer form is a build of its own.
_NEWER_SHAPES = Build(toolchain=digest(_OWN, _ADDED_KEY))

# Where it is, for errors; its device, or None in the legacy layout; and its entries.
_Section = tuple[str, Any, Iterable[Any]]


def detect(source: InputFile) -> bool:
    return "problem_key" in source.head if is_sqlite(source) else bool(_SIGN.match(source.head))


def is_sqlite(source: InputFile) -> bool:
    return source.head.startswith(_SQLITE)


def read(source: InputFile) -> Iterator[Record]:
    decided: dict[object, StoredDecision] = {}
    pending, new, words = 0, tuple.__new__, Memo(_word)
    for place, device, entries in _tables(source) if is_sqlite(source) else _lists(source):
        try:
            label, own = _label(device)
        except Invalid as cause:
            source.report(source.fault(place.partition("[1][{")[0], f"{cause}. Correct that device"))
            continue
        for index, entry in enumerate(entries):
            try:
                if type(entry) is not list or len(entry) != 2 or type(key := entry[0]) is not dict:
                    raise Invalid('an entry must be [{"name": ..., "problem": ...}, solution]')
                if type(kernel := key.get("name")) is not str or not kernel.isascii():
                    text_of("name", kernel)
                if "problem" not in key:
                    raise Invalid("it has no problem")
                if (solution := entry[1]) is None:
                    pending += 1
                    continue
                problem, identity = _problem(key, words)
                is_own = type(solution) is dict and (len(solution) != 1 or "solution" not in solution)
                config = solution if is_own else {"solution": solution}
                notes: dict[str, Any] = {POSITION: len(decided), _OWN: own}
                if type(identity) is tuple:  # A store may take 2.0 for 2, which MIGraphX does not.
                    notes[_OWN] = own | {"key": key}
                is_newer = type(identity) is bytes and _ADDED_KEY in key["problem"][0]
                build = _NEWER_SHAPES if is_newer else NO_BUILD
                fields = kernel, label, build, "", problem, config, None, "", "", notes
                earlier = decided.setdefault((label, kernel, is_newer, identity), new(StoredDecision, fields))
                if earlier[5] != config:
                    raise Invalid("an earlier entry has another solution for the same problem")
            except Invalid as cause:
                source.report(source.fault(place.format(index), f"{cause}. Correct or remove that entry"))
    if pending:
        source.remark(f"{source.path}: {pending:,} pending, with no solution yet, and left out.")
    return iter(decided.values())


def _lists(source: InputFile) -> Iterator[_Section]:
    top = Document(source).value()
    if not any(map(_is_section, top[:10])):
        yield "[{}]", None, top
        return
    for index, section in enumerate(top):
        if _is_section(section):
            yield f"[{index}][1][{{}}]", section[0], section[1]
        else:
            cause = "it must be [device, list of entries], like the rest. Correct or remove it"
            source.report(source.fault(f"[{index}]", cause))


def _is_section(item: Any) -> bool:
    return type(item) is list and len(item) == 2 and _is_device(item[0]) and type(item[1]) is list


def _is_device(value: Any) -> bool:
    return type(value) is dict and "problem" not in value and not value.keys().isdisjoint(_UNKNOWN_DEVICE)


def _tables(source: InputFile) -> Iterator[_Section]:
    if any(path.stat().st_size for path in companions(source.path)):
        raise source.fault(
            "its journal", "a write is unfinished. Wait for it, or open the file once in sqlite3"
        )
    data = source.content
    with explained(source.path), contextlib.closing(sqlite3.connect(":memory:")) as connection:
        # A copy in memory leaves the file alone, but cannot be in WAL mode.
        connection.deserialize(data[:18] + b"\1\1" + data[20:])
        connection.execute("PRAGMA trusted_schema = OFF")
        kinds = connection.execute("SELECT type FROM sqlite_master WHERE name = 'solutions'").fetchall()
        if kinds != [("table",)]:
            raise source.fault("its schema", "there is no table named solutions. Name another file")
        columns = connection.execute("SELECT hidden FROM pragma_table_xinfo('solutions')").fetchall()
        if any(hidden for (hidden,) in columns):  # One could expand without limit.
            raise source.fault("its schema", "the table solutions has a computed column. Restore the file")
        rows = connection.execute("SELECT device_key, problem_key, solution FROM solutions").fetchall()
    devices = Memo(_cell)
    for number, (device, *cells) in enumerate(rows, 1):
        place = f"solutions, row {number}"
        try:
            if not _is_device(devices[device]):
                raise Invalid(f"device_key must describe a device, not be {shown(device)}")
            entry = list(map(_cell, cells))
        except Invalid as cause:
            source.report(source.fault(place, f"{cause}. Correct or remove that row"))
        else:
            yield place, devices[device], [entry]


def _cell(text: Any) -> Any:
    try:
        value = loads(text, decode)
    except Invalid as cause:
        raise Invalid(f"a cell {cause}") from None
    except (ValueError, TypeError, AttributeError):
        raise Invalid(f"a cell must be JSON text, not {shown(text)}") from None
    require_plain("a cell", value, MOST_DEPTH - MOST_LEVELS)
    return value


def _label(device: Any) -> tuple[str, dict[str, Any]]:
    """Such as `gfx942:sramecc+:xnack-:cu=304:wave=64`, and a note of whatever the label does not say."""
    if device is None:
        return "", {}
    if device == _UNKNOWN_DEVICE:
        return "", {"device": device}
    for field, empty in _UNKNOWN_DEVICE.items():
        value = device.get(field, empty)
        if not (type(value) is str and value.isprintable() if empty == "" else _is_count(value)):
            raise Invalid(f"{field} must be {'text' if empty == '' else 'a count'}, not {shown(value)}")
    label = device.get("device_name") or device.get("gfx_name") or "unknown"
    units, width = (int(device.get(field, 0)) for field in ("cu_count", "wavefront_size"))
    if units or width:
        label += f":cu={units}:wave={width}"
    if _device(label) == device:
        return label, {}
    label += f":{digest(sorted_text(device))[:8]}"
    return label, {"device": device}


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 10**9 and value == int(value)


def _device(label: str) -> dict[str, Any]:
    name, units, width = parts.groups() if (parts := _LABEL.fullmatch(label)) else (label, 0, 0)
    return dict(zip(_UNKNOWN_DEVICE, (int(units), name, name.partition(":")[0], int(width)), strict=True))


def _problem(key: dict[str, Any], words: Memo[Any]) -> tuple[Problem, object]:
    """The problem with named fields, from which `_key` makes `key` again; and what tells it apart."""
    given = key["problem"]
    if len(key) > 2:
        others = {name: value for name, value in key.items() if name not in ("name", "problem")}
        problem = {"problem": given, "others": others}
    elif type(given) is str:
        return _mlir_fields(given, words), given
    elif type(given) is list and (shapes := _shape_fields(given)):
        return shapes, marshal.dumps([*shapes.values()], 2)
    elif type(given) is dict and given and "problem" not in given and "lens0" not in given:
        problem = given
    else:
        problem = {"problem": given}
    return problem, (canonical(problem),)


def _shape_fields(shapes: list[Any]) -> Problem:
    fields: Problem = {}
    try:
        is_newer = _ADDED_KEY in shapes[0]
        for at, shape in enumerate(shapes):
            if len(shape) != 5 + is_newer or not shape["dynamic_dimensions"] == [] == shape["sub_shapes"]:
                return {}
            if at == _MOST_SHAPES or (is_newer and shape[_ADDED_KEY] != []):
                return {}
            lens, strides, dtype = _SHAPE_FIELDS[at]
            fields[lens], fields[strides], fields[dtype] = shape["lens"], shape["strides"], shape["type"]
    except (TypeError, LookupError):
        return {}
    return fields


def _mlir_fields(text: str, words: Memo[Any]) -> Problem:
    """The target and the flags of `arch<tab>units<tab>-m 64 -n 64`, beside the text, which stays whole."""
    *target, flags = text.split("\t")
    fields: Problem = {}
    if target:
        fields.update(zip(_MLIR_TARGET, map(words.__getitem__, target), strict=False))
        operation, *pairs = f" {flags}".split(" -")
        if operation:
            fields["operation"] = operation.strip()
        fields.update(map(words.__getitem__, map("\t".__add__, pairs)))
        fields.pop("others", None)
    fields["problem"] = text
    return fields


def _word(text: str) -> Any:
    """A value, or after a tab a flag's name and value."""
    if text.startswith("\t"):
        name, _, value = text.lstrip("\t-").partition(" ")
        return name, _word(value)
    if text.isdecimal() and len(text) < 19:
        return int(text)
    return {"true": True, "false": False}.get(text, text)


def export(export: Export) -> Files:
    words = Memo(_word)

    def spell(decision: StoredDecision) -> tuple[object, list[Any]]:
        if not decision.kernel:
            raise Invalid("a decision that names no kernel (give --kernel)")
        if not decision.device.isprintable():
            raise Invalid("a device with a control character in its name")
        config = decision.config
        if (solution := config["solution"] if config.keys() == {"solution"} else config) is None:
            raise Invalid("a null solution, which would mean pending")
        key = _key(decision, words)
        return (decision.device, sorted_text(key)), [key, solution]

    sections: dict[str, tuple[Any, list[Any]]] = {}
    has_devices = is_database = uncompressed(export.path.name).lower().endswith(SQLITE_SUFFIXES)
    for decision, entry in export.entries(spell):
        own = note(decision, _OWN)
        is_kept = _has_label(own.get("device"), decision.device)
        has_devices = has_devices or is_kept or bool(decision.device)
        if decision.device not in sections:
            sections[decision.device] = own["device"] if is_kept else _device(decision.device), []
        sections[decision.device][1].append(entry)
    export.lose_timings()
    export.lose_provenance(export.decisions, lambda each: _OWN in each.notes)
    for label, (device, entries) in sections.items() if has_devices else ():
        if not (device.get("cu_count") and device.get("wavefront_size")):
            export.say(
                f"{len(entries):,} entries are for {label or 'no device'} with cu_count and wavefront_size "
                "unknown, so MIGraphX will match them to no GPU. Name it in full with --legacy-device or "
                "--device, as in gfx942:sramecc+:xnack-:cu=304:wave=64"
            )
    if not has_devices:
        export.say(
            "no entry names a device, so it has the legacy layout, which current MIGraphX does not read. For "
            "that, name the GPU with --device, as in gfx942:sramecc+:xnack-:cu=304:wave=64"
        )
    if any(each.build == _NEWER_SHAPES for each in export.decisions) and (
        older := sum(not _is_newer(each) and "lens0" in each.problem for each in export.decisions)
    ):
        export.say(f"{older:,} entries have shapes without {_ADDED_KEY}, which only older MIGraphX matches")
    if is_database:
        return {"problem_cache.db": _database(sections.values())}
    top = list(map(list, sections.values())) if has_devices else sections.get("", (None, []))[1]
    return {"problem_cache.json": (dumps(top, indent=4, sort_keys=True) + "\n").encode()}


def _has_label(device: Any, label: str) -> bool:
    try:
        return _is_device(device) and _label(device)[0] == label
    except Invalid:
        return False


def _is_newer(decision: StoredDecision) -> bool:
    """Records that never came from MIGraphX are written for the current one."""
    return decision.build == _NEWER_SHAPES or _OWN not in decision.notes


def _key(decision: StoredDecision, words: Memo[Any]) -> dict[str, Any]:
    problem = decision.problem
    candidates = [note(decision, _OWN).get("key")]
    if "problem" in problem:
        others = problem.get("others")
        candidates.append({**(others if type(others) is dict else {}), "problem": problem["problem"]})
    elif "lens0" in problem:
        names = [_SHAPE_FIELDS[at] for at in range(min(len(problem) // 3, _MOST_SHAPES))]
        shapes = [
            dict(zip(("lens", "strides", "type"), map(problem.get, each), strict=True)) for each in names
        ]
        empty: dict[str, Any] = {"dynamic_dimensions": [], "sub_shapes": []}
        empty |= {_ADDED_KEY: []} if _is_newer(decision) else {}
        candidates.append({"problem": [each | empty for each in shapes]})
    for candidate in candidates:
        if type(candidate) is dict and "problem" in candidate:
            key = candidate | {"name": decision.kernel}
            # The first release stored shapes of the newer form whole, under `problem`.
            is_whole = type(key["problem"]) is list and {"name": decision.kernel} | problem == key
            if is_whole or _problem(key, words)[0] == problem:
                return key
    return {"name": decision.kernel, "problem": problem}


def _database(sections: Iterable[tuple[Any, list[Any]]]) -> bytes:
    rows = (
        [dumps(cell, sort_keys=True, separators=(",", ":")) for cell in (device, *entry)]
        for device, entries in sections
        for entry in entries
    )
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(_SCHEMA)
        connection.executemany("INSERT OR REPLACE INTO solutions VALUES (?, ?, ?)", sorted(rows))
        connection.commit()
        return connection.serialize()
