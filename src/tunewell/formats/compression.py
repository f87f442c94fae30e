"""Compressed files, read within a limit on how far they expand, and written."""

from __future__ import annotations

import collections
import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO, Any, cast

from tunewell.core.errors import FormatError
from tunewell.store.limits import screen
from tunewell.store.whole_file import MOST_BYTES, too_large

# Real results shrink 10 to 50 times, so a file that swells far more is refused before it fills the memory.
MOST_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 32 << 20
SUFFIXES = (".gz", ".bz2", ".xz")

_PIECE_BYTES = 1 << 20
_MOST_READ_BYTES = 1 << 13  # A decompressor that read far ahead would spoil the count of what it has taken.
_MOST_HELD_UNMEASURED = 256 << 20
_SIGNS = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9])|(?P<xz>\xfd7zXZ\0|\]\0\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<lz4>\x04\x22\x4d\x18)|(?P<lzip>LZIP\1)"
    rb"|(?P<lzop>\x89LZO)|(?P<compress>\x1f\x9d)|(?P<zip>PK\3\4)|(?P<p7zip>7z\xbc\xaf)"
)


def uncompressed(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def is_compressed(start: bytes) -> bool:
    return bool(_SIGNS.match(start))


def head_of(data: bytes, size: int, place: object) -> bytes:
    """The first bytes that `data` holds, compressed or not."""
    return next(_Expansion(io.BytesIO(data), place).pieces(size), b"") if is_compressed(data) else data[:size]


def expanded(data: bytes, place: object) -> bytes:
    """All that `data` holds, compressed or not."""
    if not is_compressed(data):
        return data
    held, size = io.BytesIO(), 0

    def measured() -> Iterator[bytes]:
        nonlocal size
        for piece in pieces_of(io.BytesIO(data), place):
            if (size := size + len(piece)) > MOST_BYTES:
                raise FormatError(too_large(place))
            if size <= _MOST_HELD_UNMEASURED:
                held.write(piece)
            yield piece

    screen(pieces := measured(), place)
    collections.deque(pieces, maxlen=0)  # What the screen has left unread.
    if size > held.tell():  # A very large file is measured first, so that refusing it takes little memory.
        held.seek(0)
        held.writelines(pieces_of(io.BytesIO(data), place))
    return held.getvalue()


def pieces_of(file: IO[bytes], place: object) -> Iterator[bytes]:
    """What a file or pipe of any size holds, compressed or not.

    The limit applies to every stretch of it, so a sound start does not pay for what follows. A stretch is
    held back until it has passed, so no time goes on parsing what will be refused.
    """
    expansion = _Expansion(file, place)
    if not is_compressed(expansion.start):
        yield from expansion.pieces(_PIECE_BYTES)
        return
    stretch: collections.deque[tuple[int, bytes]] = collections.deque()
    taken_before = 0
    for piece in expansion.pieces(_PIECE_BYTES):
        stretch.append((expansion.taken, piece))
        if len(stretch) * _PIECE_BYTES > ALWAYS_ALLOWED_BYTES:
            if (expansion.taken - taken_before) * MOST_EXPANSION < ALWAYS_ALLOWED_BYTES:
                raise FormatError(
                    f"{place}: expands over {MOST_EXPANSION} times, which is the limit. "
                    "If the file is sound, decompress it first."
                )
            taken_before, oldest = stretch.popleft()
            yield oldest
    yield from (piece for _, piece in stretch)


def joined(pieces: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Joined(pieces))


@contextlib.contextmanager
def compressing(file: IO[bytes], suffix: str) -> Iterator[IO[bytes]]:
    """With no name or time in it, the same records give the same bytes."""
    if suffix not in SUFFIXES:
        yield file
        return
    with _opened({".gz": "gzip", ".bz2": "bzip2", ".xz": "xz"}[suffix], file, "wb") as stream:
        yield stream


def _opened(kind: str, file: Any, mode: Any) -> IO[bytes]:
    """Each module is imported only for its own files, since Python may have been built without it."""
    if kind == "gzip":
        import gzip

        return cast(IO[bytes], gzip.GzipFile("", mode, 6, file, 0))
    if kind == "bzip2":
        import bz2

        return bz2.BZ2File(file, mode)
    import lzma

    return lzma.LZMAFile(file, mode)


class _Joined(io.RawIOBase):
    """Pieces as one file."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = pieces, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)


class _Expansion:
    """Stands between a file and its decompressor, to count the bytes that have been `taken`."""

    def __init__(self, file: IO[bytes], place: object) -> None:
        self._file, self._place = file, place
        self.start = self._unread = file.read(8)
        self.taken = 0

    def read(self, size: int) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        data += self._file.read(min(size, _MOST_READ_BYTES) - len(data))
        self.taken += len(data)
        return data

    def pieces(self, size: int) -> Iterator[bytes]:
        if not (sign := _SIGNS.match(self.start)):
            yield self.start + self._file.read(size)
            yield from iter(lambda: self._file.read(size), b"")
            return
        if (kind := str(sign.lastgroup)) not in ("gzip", "bzip2", "xz"):
            raise self._unreadable(f"is packed with {kind}, and only gzip, bzip2 and xz are read")
        given = 0
        while piece := self._next(kind, size, given):
            if not given and is_compressed(piece):
                raise self._unreadable("is compressed twice, and the limit is once")
            given += len(piece)
            yield piece

    def _next(self, kind: str, size: int, given: int) -> bytes:
        try:
            if not given:
                self._stream = _opened(kind, self, "rb")
            return self._stream.read(size)
        except ImportError:
            raise self._unreadable(f"is packed with {kind}, which this Python was built without") from None
        except Exception as error:  # Each decompressor has its own kinds of error.
            raise FormatError(
                f"{self._place}: after {given:,} bytes: the compressed data is damaged or cut short "
                f"({error}). Restore the file."
            ) from None

    def _unreadable(self, cause: str) -> FormatError:
        return FormatError(f"{self._place}: {cause}. Decompress it first.")
