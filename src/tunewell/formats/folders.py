"""A folder of fused-MoE or block-FP8 configs, or Triton's cache folder, as one database."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tunewell.core.errors import FormatError
from tunewell.core.records import Build, Problem, digest
from tunewell.formats.compression import uncompressed
from tunewell.formats.input_file import InputFile, Remark, ignore
from tunewell.formats.registry import FORMATS, Format
from tunewell.store.codec import AnyRecord, Record, Report
from tunewell.store.memory import RecordList
from tunewell.store.protocol import Database
from tunewell.store.whole_file import read_limited, signature_of, within_memory

MOST_SUBFOLDERS_DEEP = 3
_IN_FOLDERS = [(each.is_named_so, each) for each in FORMATS if each.is_named_so]
# A reading is trusted for this many times what it takes to see whether the files have changed.
_LIFE = 100


class ConfigFile(NamedTuple):
    path: str
    subfolder: str
    format: Format


def members(root: Path, remark: Remark = ignore) -> list[ConfigFile]:
    """The files that another tool would look for, in a fixed order. Links to folders are not followed."""
    found: list[ConfigFile] = []
    strangers: list[str] = []

    def visit(folder: str, subfolder: str, depth: int) -> None:
        with os.scandir(folder) as listing:
            entries = sorted((each.name, each) for each in listing if each.name[0] != ".")
        for name, entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if depth < MOST_SUBFOLDERS_DEEP:
                    visit(entry.path, f"{subfolder}/{name}".lstrip("/"), depth + 1)
            elif (name := uncompressed(name)).endswith(".json") and entry.is_file():
                for is_named_so, kind in _IN_FOLDERS:
                    if is_named_so(name):
                        found.append(ConfigFile(entry.path, subfolder, kind))
                        break
                else:
                    strangers.append(entry.path)

    visit(os.fspath(root), "", 0)
    # Triton's cache is full of other JSON files, but among configs one may be misnamed.
    if strangers and found and all(each.format.name != "triton" for each in found):
        remark(f"{root}: {len(strangers):,} not named like a config and left out, such as {strangers[0]}.")
    return found


def require_members(root: Path, remark: Remark = ignore) -> list[ConfigFile]:
    if not (found := members(root, remark)):
        raise FormatError(
            f"{root}: this folder is not a tunewell database, as it has no file named tunewell-folder, and "
            "it holds no fused-MoE or block-FP8 configs or *.autotune.json files. "
            "Name a home, a store, or a file in it."
        )
    return found


def read_members(
    found: list[ConfigFile], names: Sequence[str], report: Report, remark: Remark = ignore
) -> Iterator[Record]:
    """A subfolder stands for a version of Triton or of the kernel, so it gives its records a build."""
    seen = set()
    for file, subfolder, kind in found:
        path = Path(file)
        try:
            source = InputFile(path, read_limited(path), names, report, remark)
            # vLLM and SGLang spell one name in two ways, and some folders have both.
            is_twin = (spelling := (subfolder, source.name.replace(" ", ""))) in seen
            seen.add(spelling)
            if subfolder or is_twin:
                source.subfolder = subfolder
                source.build = Build("", "", digest(subfolder, path.name) if is_twin else digest(subfolder))
            with within_memory(path):
                records = kind.read(source)
        except FileNotFoundError:  # The other tool is clearing its cache.
            continue
        except FormatError as fault:
            report(fault)
        else:
            yield from records


class ForeignFolder(Database):
    def __init__(self, path: Path, names: Sequence[str], report: Report) -> None:
        self.path, self._names, self._report = path, names, report
        self._last: tuple[float, object, RecordList] | None = None
        self._content()

    def select(
        self, kind: type[AnyRecord], kernel: str | None, device: str | None, problem: Problem | None
    ) -> Iterator[AnyRecord]:
        return self._content().select(kind, kernel, device, problem)

    def _content(self) -> RecordList:
        last, started = self._last, time.monotonic()
        if last and started < last[0]:
            return last[2]
        found = require_members(self.path)
        state = [(each.path, signature_of(os.stat(each.path))) for each in found]
        life = _LIFE * (time.monotonic() - started)
        if last and last[1] == state:
            content = last[2]
        else:
            content = RecordList(self.path, read_members(found, self._names, self._report))
        self._last = time.monotonic() + life, state, content
        return content
