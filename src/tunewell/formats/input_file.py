"""A file's bytes as every reader gets them: decompressed, within limits, and with its name for errors."""

from __future__ import annotations

import collections
import io
from collections.abc import Callable, Sequence
from pathlib import Path

from tunewell.core.errors import FormatError
from tunewell.core.state import lazy
from tunewell.core.text import decoded, sole_encoding
from tunewell.formats.compression import expanded, head_of, joined, pieces_of, uncompressed
from tunewell.store.codec import NO_BUILD, Report, refuse
from tunewell.store.limits import MOST_LINE_BYTES, in_pieces, require_short_lines

SIGN_WITHIN = 4096  # A format of lines shows itself in this many letters.
_HEAD_BYTES = 1 << 16
_MOST_SPLIT_LINE_BYTES = 1 << 20  # A line that is split into cells takes up to 35 times its size.

Remark = Callable[[str], None]


def ignore(_: object) -> None:
    """For a `Report` or a `Remark` that nobody waits for."""


class LeftOut(FormatError):
    """What is left out of a file that is otherwise sound: a row with a time of zero, or an unclear date."""


def strictly(left_out: Report) -> Report:
    """A `Report` that stops at any damage, and passes on only what is `LeftOut`."""

    def report(fault: FormatError) -> None:
        if not isinstance(fault, LeftOut):
            raise fault
        left_out(fault)

    return report


class InputFile:
    """`names` are spellings that the caller knows. `report` hears of each record that is passed over.

    `remark` hears of what is worth knowing but no fault.
    """

    # For a file of a folder: the subfolder that it is in, and a build that keeps it apart from its namesakes.
    subfolder = ""
    build = NO_BUILD

    def __init__(
        self,
        path: Path,
        data: bytes,
        names: Sequence[str] = (),
        report: Report = refuse,
        remark: Remark = ignore,
    ) -> None:
        self.path, self.names, self.report, self.remark = path, names, report, remark
        self._data = data

    @lazy
    def head(self) -> str:
        """Enough to tell the format by, without decompressing the rest."""
        return decoded(head_of(self._data, _HEAD_BYTES, self.path))

    @property
    def name(self) -> str:
        """The file's name as it was before compression."""
        return uncompressed(self.path.name)

    def is_object_with(self, *names: str) -> bool:
        """Whether it starts as a JSON object, and one of `names` stands in quotes in its head."""
        return self.head.lstrip().startswith("{") and any(f'"{name}"' in self.head for name in names)

    @lazy
    def content(self) -> bytes:
        return expanded(self._data, self.path)

    def split_lines(self) -> list[str]:
        """The lines without their ends. The last is empty if the file's last line has one."""
        text = self.content.decode(self._encoding(self.content, _MOST_SPLIT_LINE_BYTES), "replace")
        return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")

    def lines(self) -> io.TextIOWrapper:
        """The text, with its line ends as they are. It is decompressed as it is read."""
        stream = joined(pieces_of(io.BytesIO(self._data), self.path))
        return io.TextIOWrapper(stream, self._encoding_of_lines, "replace", newline="")

    @lazy
    def unended_line(self) -> int | None:
        """The number of the last line if it has no line end, as in a file that is cut short."""
        for number, line in collections.deque(enumerate(self.lines(), 1), maxlen=1):
            if not line.endswith(("\n", "\r")):
                return number
        return None

    def fault(self, place: int | str, cause: object, kind: type[FormatError] = FormatError) -> FormatError:
        """`place` is a line's number, or says where in other words."""
        return kind(f"{self.path}: {'line ' * isinstance(place, int)}{place}: {cause}.")

    @lazy
    def _encoding_of_lines(self) -> str:
        # Not `content`, which would stay in memory beside all the records.
        return self._encoding(expanded(self._data, self.path), MOST_LINE_BYTES)

    def _encoding(self, content: bytes, most_line_bytes: int) -> str:
        require_short_lines(in_pieces(io.BytesIO(content)), self.path, most_line_bytes)
        return sole_encoding(content, self.path)
