"""Every format whose file is read whole: how it is known, read and written. A new one is a line here."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tunewell.core.errors import FormatError
from tunewell.formats import (
    fused_moe,
    kernel_tuner,
    migraphx,
    miopen,
    t4,
    table,
    table_writer,
    triton,
    tunableop,
)
from tunewell.formats.export import Export, Files
from tunewell.formats.input_file import InputFile
from tunewell.store import json_file
from tunewell.store.codec import Record, Report, by_kind
from tunewell.store.json_text import JsonText, starts_as_json
from tunewell.store.memory import MemoryStore, RecordList, without_collection
from tunewell.store.protocol import Database
from tunewell.store.whole_file import WholeFile


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]  # Of an output, with "" for a folder. Ours are chosen by theirs.
    detect: Callable[[InputFile], bool]  # From `source.head`, so that it is quick for any size.
    # Checked records. Equal problems and configs should be shared.
    read: Callable[[InputFile], Iterator[Record]]
    write: Callable[[Iterable[Record], IO[bytes]], None] | None = None  # Ours, which hold everything.
    export: Callable[[Export], Files] | None = None  # Another tool's, which hold less.
    is_named_so: Callable[[str], bool] | None = None  # Picks its files from a folder.
    holds_one_problem: bool = False  # Or one shape, so that an output may be a folder of files.

    @property
    def is_foreign(self) -> bool:
        return self.write is None


_OURS = re.compile(r'\s*\{\s*"(?:decisions|measurements)"\s*:')
_OUR_MARK = re.compile(r'"format"\s*:\s*"tunewell"')
_JSON = Format(
    "json",
    (".json",),
    lambda source: bool(
        _OURS.match(source.head) or (source.is_object_with("tunewell") and _OUR_MARK.search(source.head))
    ),
    lambda source: json_file.read_records(source.content, source.path, source.report),
    lambda records, file: file.writelines([json_file.encode_database(*by_kind(records))]),
)
# The first that detects a file reads it. Ours come first, since their notes may quote any other.
FORMATS = (
    _JSON,
    Format("migraphx", (".json",), migraphx.detect, migraphx.read, export=migraphx.export),
    Format(
        "kernel-tuner",
        (".json",),
        kernel_tuner.detect,
        kernel_tuner.read,
        export=kernel_tuner.export,
        holds_one_problem=True,
    ),
    Format("t4", (".json",), t4.detect, t4.read, export=t4.export, holds_one_problem=True),
    Format("triton", (), triton.detect, triton.read, is_named_so=triton.is_named_so),
    Format(
        "fused-moe",
        (".json", ""),
        fused_moe.detect,
        fused_moe.read,
        export=fused_moe.export,
        is_named_so=fused_moe.is_named_so,
        holds_one_problem=True,
    ),
    Format(
        "table",
        (".csv",),
        lambda source: not starts_as_json(source.head) and table.detect(source),
        table.read,
        table_writer.write,
    ),
    Format("tunableop", (".csv",), tunableop.detect, tunableop.read, export=tunableop.export),
    Format("miopen", (), miopen.detect, miopen.read),
)


def read_source(source: InputFile) -> Iterator[Record]:
    return format_of(source).read(source)


def format_of(source: InputFile) -> Format:
    for each in FORMATS:
        if each.detect(source):
            return each
    if starts_as_json(source.head):  # Our own reader says what is wrong with it.
        return _JSON
    if not source.head.strip():
        raise source.fault(1, "the file is empty. Delete or restore it")
    if ".json" in source.path.suffixes:
        JsonText(source.content, source.path).parse()  # Its error is the more precise.
    raise UnknownFormat(
        f"{source.path}: line 1: is not in a format that tunewell reads. "
        "It reads its own JSON and SQLite files, "
        "folders and bundles, tables with a header like device,problem.n,config.BLOCK,time_ms, "
        f"and these of other tools: {', '.join(each.name for each in FORMATS if each.is_foreign)}."
    )


class UnknownFormat(FormatError):
    """The file is not a damaged database but something else."""


class TextDatabase(WholeFile[Database]):
    def __init__(self, path: Path, names: Sequence[str], report: Report) -> None:
        def parse(data: bytes) -> Database:
            with without_collection():
                found = format_of(source := InputFile(path, data, names, report))
                return (RecordList if found.is_foreign else MemoryStore)(path, found.read(source))

        super().__init__(path, parse)
