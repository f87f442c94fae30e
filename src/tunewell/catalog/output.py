"""Writes records as a new database of any format, whole or not at all."""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from tunewell.catalog.open import SQLITE_SUFFIXES, is_folder_database, kind_of
from tunewell.catalog.stream import foreign_format, read_all
from tunewell.core.errors import Error, FormatError, did_you_mean
from tunewell.core.files import make_folder, partial_beside, write_whole
from tunewell.core.records import Measurement
from tunewell.formats import compression, fused_moe, migraphx, tunableop
from tunewell.formats.compression import compressing, pieces_of, uncompressed
from tunewell.formats.export import Export, Files
from tunewell.formats.folders import members
from tunewell.formats.input_file import InputFile, ignore, strictly
from tunewell.formats.registry import FORMATS
from tunewell.store import sqlite
from tunewell.store.codec import Record
from tunewell.store.folder import MARKER
from tunewell.store.folder_swap import replace_folder
from tunewell.store.turns import Turn, in_turn
from tunewell.store.whole_file import MOST_BYTES, signature_of, too_large

_WRITERS = {each.name: each.write for each in FORMATS if each.write}
_EXPORTERS = {each.name: each.export for each in FORMATS if each.export}
_BY_NAME = {each.name: each for each in FORMATS}
FORMAT_NAMES = (*_WRITERS, "sqlite", "folder", *_EXPORTERS)
_ALIASES = {"csv": "table", "db": "sqlite", fused_moe.BLOCK_FP8: "fused-moe"}
_MANY_FILES = {each.name for each in FORMATS if each.holds_one_problem}


class OutputDatabase:
    """A place to write a database. Make it before reading `inputs`, one of which it may be.

    With `like_inputs` and no `to`, inputs in one other tool's format give that format, if the name fits.
    After writing another tool's format, `losses` says what that could not hold, and `counts` what it does.
    """

    def __init__(
        self, path: Path, to: str | None = None, inputs: Sequence[Path] = (), *, like_inputs: bool = False
    ) -> None:
        self.path = path
        self.format = _format_for(path, _shared_format(inputs, path) if like_inputs and to is None else to)
        self.label = self.format  # What its tool would call it.
        self.copies: list[str] = []  # The files that a name with `%d` stood for.
        self.losses: list[str] = []
        self.counts: list[int] | None = None  # Decisions, then measurements.
        self._is_folder = self.format == "folder" or (
            self.format in _MANY_FILES and (path.is_dir() or not path.suffix)
        )
        self._is_for_each_gpu = self.format == "tunableop" and tunableop.ORDINAL in path.name
        self._is_input = path.exists() and any(each.exists() and path.samefile(each) for each in inputs)
        self._seen = _signature(path)
        self._started_ns = time.time_ns()
        time.sleep(0.01 * path.is_dir())  # File times come from a coarser clock, which must catch up.
        self._require_replaceable(is_asked_for=to is not None)

    def write(self, records: Iterable[Record]) -> None:
        path = Path(os.path.realpath(self.path))
        files = self._exported(records) if self.format in _EXPORTERS else None
        make_folder(path.parent)
        if files and self._is_for_each_gpu:
            (data,) = files.values()
            self.copies = tunableop.names_for_each_gpu(path)
            _fill_folder(path.parent, dict.fromkeys(self.copies, data))
            return
        if self._is_folder:
            if files is None:
                replace_folder(path, records, self._started_ns)
            else:
                _fill_folder(path, files)
            return
        with partial_beside(path) as partial:
            if self.format == "sqlite":
                sqlite.write_new(partial, records)
            else:
                with open(partial, "xb") as file, compressing(file, self.path.suffix.lower()) as stream:
                    if files is None:
                        _WRITERS[self.format](records, stream)
                    else:
                        stream.writelines(files.values())
            with open(partial, "rb") as written:
                os.fsync(written.fileno())
                if self.path.suffix.lower() in compression.SUFFIXES:
                    self._require_within_expansion(written)
            in_turn(path, lambda turn: self._put(partial, turn), rewrites=False)

    def _exported(self, records: Iterable[Record]) -> Files:
        """The files, which are read back first, so that nothing is written that could not be read."""
        export = Export(self.format, records, self.path, is_folder=self._is_folder)
        files = _EXPORTERS[self.format](export)
        self.label, self.losses, self.counts = export.name, export.losses, [0, 0]
        for name, data in files.items():
            place = self.path / name if self._is_folder else self.path
            try:
                if len(data) > MOST_BYTES:
                    raise FormatError(too_large(place))
                for each in _BY_NAME[self.format].read(InputFile(place, data)):
                    self.counts[type(each) is Measurement] += 1
            except FormatError as fault:
                raise export.refusal(f"it would not read back ({fault})") from None
        return files

    def _require_within_expansion(self, written: IO[bytes]) -> None:
        try:
            collections.deque(pieces_of(written, self.path), maxlen=0)
        except FormatError:
            raise Error(
                f"{self.path} was not written: it would expand over {compression.MOST_EXPANSION} times, "
                f"which is the limit for reading it. Leave {self.path.suffix} out of the name."
            ) from None

    def _put(self, partial: Path, turn: Turn) -> None:
        if self._is_input and _signature(turn.path) != self._seen:
            raise Error(
                f"Another process wrote to {self.path} meanwhile, so it was left as it is. Run this again."
            )
        if kind_of(turn.path) in ("sqlite", None):
            sqlite.settle(turn.path)
        with contextlib.suppress(OSError):
            shutil.copymode(turn.path, partial)
        turn.ticket.stat()  # Still this writer's turn?
        os.replace(partial, turn.path)

    def _require_replaceable(self, *, is_asked_for: bool) -> None:
        path = self.path
        if not path.exists():
            return
        if not (path.is_dir() if self._is_folder else path.is_file()):
            what = "a folder" if self._is_folder else "an ordinary file"
            raise Error(f"{path} is there already, and is not {what}. Name another output.")
        if self._is_folder and self.format != "folder":
            if (path / MARKER).exists():
                raise Error(
                    f"{path} is a tunewell database, so it takes no other files. Name another folder."
                )
            return
        foreign = foreign_format(path)
        if foreign and foreign.name != self.format and (self._is_folder or not is_asked_for):
            remedy = f"give --to {foreign.name} to keep it so" if foreign.export else "leave it to its tool"
            raise Error(
                f"{path} is there already in the {foreign.name} format, and is not overwritten with another. "
                f"Name another output, or {remedy}."
            )
        if path.is_dir() and not is_folder_database(path) and members(path):
            raise Error(f"{path} holds other tools' files, and is not overwritten. Name another output.")
        if not self._is_input:
            _require_sound(path)


def _shared_format(inputs: Sequence[Path], output: Path) -> str | None:
    """Another tool's format, if all of `inputs` are in it and it suits the name of `output`."""
    found = foreign_format(inputs[0])
    if not found or not found.export or any(foreign_format(each) != found for each in inputs[1:]):
        return None
    if output.is_dir():
        return found.name if "" in found.suffixes and not (output / MARKER).exists() else None
    suffixes = set(found.suffixes)
    if found.name == "migraphx" and any(_suffix(each) in migraphx.SQLITE_SUFFIXES for each in inputs):
        suffixes.update(migraphx.SQLITE_SUFFIXES)
    return found.name if _suffix(output) in suffixes else None


def _suffix(path: Path) -> str:
    return Path(uncompressed(path.name)).suffix.lower()


def _require_sound(path: Path) -> None:
    if path.is_dir() or path.stat().st_size:
        try:
            collections.deque(read_all(path, strictly(ignore)), maxlen=0)
        except FormatError as fault:
            raise type(fault)(f"The output is there already, and is not overwritten: {fault}") from None


def _fill_folder(root: Path, files: Files) -> None:
    """Other files stay. None is replaced until all are written."""
    for name in files:
        if (root / name).exists():
            _require_sound(root / name)
    existed = root.exists()
    with partial_beside(root / "files" if existed else root) as draft:
        try:
            for name, data in files.items():
                write_whole(draft / name, data)
            if not existed:
                draft.rename(root)
                return
            for name in files:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
            for name in files:
                (draft / name).replace(root / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _format_for(path: Path, to: str | None) -> str:
    compressed, suffix = path.suffix.lower() in compression.SUFFIXES, _suffix(path)
    if to is not None:
        name = _ALIASES.get(to.lower(), to.lower().replace("_", "-"))
        if name in _BY_NAME and name not in FORMAT_NAMES:
            raise Error(f"The {name} format is only read. Choose from: {', '.join(FORMAT_NAMES)}.")
        if name not in FORMAT_NAMES:
            raise Error(f"There is no format {to!r} to write. {did_you_mean(to, FORMAT_NAMES)}")
    elif path.is_dir() or not path.suffix:
        name = "folder"
    elif suffix in SQLITE_SUFFIXES:
        name = "sqlite"
    elif not (name := next((each.name for each in FORMATS if each.write and suffix in each.suffixes), "")):
        bundling = " To make a bundle, use `tunewell bundle`." if suffix == ".zip" else ""
        raise Error(
            f"The name {path} does not tell which format to write. End it in .json, .db, .csv or .csv.gz, "
            f"leave out the suffix for a folder, or give --to.{bundling}"
        )
    if compressed and name == "tunableop" and tunableop.ORDINAL in path.name:
        raise Error(f"PyTorch reads no compressed file. Leave {path.suffix} out of {path}.")
    if compressed and name == "sqlite":
        raise Error(f"A SQLite database cannot be compressed. Leave {path.suffix} out of {path}.")
    return name


def _signature(path: Path) -> object:
    return signature_of(path.stat()) if path.is_file() else None
