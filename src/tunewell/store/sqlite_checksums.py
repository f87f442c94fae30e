"""The checksums of a SQLite database, since SQLite itself keeps none of what a row holds.

Problems and documents have digests. A record's checksum covers its own columns and the digests of the rows
that it points to, not their ids, so it also fails where an id has come to mean another row.
"""

from __future__ import annotations

import struct
from zlib import crc32

from tunewell.core.records import digest
from tunewell.store.identity import quick_canonical, sorted_text

_pack = struct.Struct("<I16s16sdd").pack


def problem_digest(problem: object) -> bytes:
    return bytes.fromhex(digest(quick_canonical(problem)))


def document_digest(document: object) -> bytes:
    return bytes.fromhex(digest(sorted_text(document)))


def case_checksum(kernel: str, device: str, problem: bytes) -> int:
    return crc32(f"{kernel}\0{device}".encode(), crc32(problem))


def record_checksum(
    case: int, config: bytes, context: bytes, time_ms: float | None, spread_ms: float | None, texts: str
) -> int:
    """`texts` are the row's text columns, with a NUL between them. A decision has no context or spread."""
    # Adding zero turns -0.0 into 0.0, as SQLite does.
    spread = -1.0 if spread_ms is None else spread_ms + 0.0
    return crc32(texts.encode(), crc32(_pack(case, config, context, time_ms or -1.0, spread)))
