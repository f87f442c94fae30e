"""Holds a large file to the limits on lines and nesting as it streams by, before it is kept in memory."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterable, Iterator
from typing import IO

from tunewell.core.errors import FormatError
from tunewell.core.text import decoded, encoding_of
from tunewell.store import json_text

MOST_LINE_BYTES = 16 << 20
PIECE_BYTES = 1 << 20
_HEAD_BYTES = 1 << 16
_MOST_HELD_UNSCREENED = 32 << 20


def in_pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(PIECE_BYTES), b"")


def screen_if_large(file: IO[bytes], size: int, place: object) -> None:
    """A small file is left to its reader, which checks the same limits. `file` is rewound."""
    if size > _MOST_HELD_UNSCREENED:
        file.seek(0)
        screen(in_pieces(file), place)
    file.seek(0)


def screen(pieces: Iterator[bytes], place: object) -> None:
    """Raises `FormatError` past a limit. What is not text, such as a compressed file, is left unread."""
    first = next(pieces, b"")
    pieces, head = itertools.chain([first], pieces), first[:_HEAD_BYTES]
    if json_text.starts_as_json(start := decoded(head)):
        parts = codecs.iterdecode(pieces, encoding_of(head), "replace")
        json_text.check_nesting_of_file(itertools.chain.from_iterable(map(json_text.pieces, parts)), place)
    elif "\0" not in start:
        require_short_lines(pieces, place)


def require_short_lines(pieces: Iterable[bytes], place: object, most: int = MOST_LINE_BYTES) -> None:
    """Only lines that cross from one piece to the next are measured, so no piece may be over `most`."""
    length = feeds = returns = 0
    for piece in pieces:
        ends = [at for end in (b"\n", b"\r") for at in (piece.find(end), piece.rfind(end)) if at >= 0]
        if (length := length + min(ends, default=len(piece))) > most:
            raise FormatError(
                f"{place}: line {1 + (feeds or returns)}: is over the limit of {most >> 20} MiB for a line. "
                "Split or remove it."
            )
        if ends:
            length = len(piece) - max(ends) - 1
            feeds += piece.count(b"\n")
            returns += 0 if feeds else piece.count(b"\r")
