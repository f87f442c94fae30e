"""The one place where a file's bytes become text."""

from __future__ import annotations

import re

from tunewell.core.errors import FormatError

_UTF_8, _WINDOWS = "utf-8-sig", "cp1252"
# The fewer the candidates, the surer the answer on a short file. The last is taken where none fits.
_AS_SAVED = ("utf-8", _UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WINDOWS)
_VERBATIM = ("utf-16", _UTF_8)
# Accents, symbols and the byte-order mark, as they look where UTF-8 is taken for Windows-1252.
_GARBLED = rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xef\xbb\xbf"


def encoding_of(data: bytes, *, verbatim: bool = False) -> str:
    """How an editor or a spreadsheet saved `data`. With `verbatim`, the answer is never a code page."""
    if b"\0" not in data and (verbatim or data.isascii()):
        return _UTF_8  # There is nothing to choose, so a new process is spared the import.
    import chardet

    candidates = _VERBATIM if verbatim else _AS_SAVED
    found = chardet.detect(
        data,
        max_bytes=len(data),
        compat_names=False,
        include_encodings=candidates,
        no_match_encoding=candidates[-1],
    )
    return found["encoding"] or _UTF_8  # It names none for binary data.


def decoded(data: bytes, *, verbatim: bool = False) -> str:
    """The text of any bytes. With `verbatim`, those that are not UTF-8 can be written back unchanged."""
    encoding = encoding_of(data, verbatim=verbatim)
    return data.decode(encoding, "surrogateescape" if verbatim and encoding == _UTF_8 else "replace")


def sole_encoding(data: bytes, place: object) -> str:
    """As `encoding_of`, for a file whose names must not be garbled. `place` names it in errors."""
    encoding = encoding_of(data)
    if encoding == _WINDOWS and (garbled := re.search(_GARBLED, data)):
        line = 1 + data.count(b"\n", 0, garbled.start())
        raise FormatError(
            f"{place}: line {line}: is UTF-8, but other parts of the file are not, as when two files are "
            "joined. Save all of it as UTF-8."
        )
    return encoding
