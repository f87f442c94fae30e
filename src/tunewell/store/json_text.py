"""JSON from any file, within limits that are checked before the parser spends its stack and memory."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tunewell.core.errors import FormatError
from tunewell.core.text import sole_encoding
from tunewell.store.codec import MOST_DEPTH, Invalid, TooDeep

# Up to here a text is parsed, so that the record which is too deep can be named.
_MOST_LEVELS_PARSED = 2 * MOST_DEPTH
# An empty list takes two letters in a file and 64 bytes in memory. Real files are far less dense.
_LEAST_LETTERS_EACH = 8
_ALWAYS_ALLOWED_CONTAINERS = 100_000

_START = re.compile(r'\s*(?:\{\s*(?:["}<]|$)|\[\s*(?:[\[\]{"0-9]|$))')
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_PIECE_LETTERS = 1 << 16


def check_nesting(text: Iterable[bytes], levels: int | None = None) -> int:
    """Raises `Invalid` if the `pieces` of a text are too deep or too dense, or counts unclosed brackets.

    `json` cannot do this: it has no hook for a list, and needs the whole text in memory.
    """
    unclosed = containers = letters = 0
    for length, brackets in _brackets(text):
        opened = brackets.count(b"[")
        if _is_deeper(b"[" * unclosed + brackets, levels or _MOST_LEVELS_PARSED):
            raise TooDeep(levels or MOST_DEPTH)
        unclosed = max(0, unclosed + opened - brackets.count(b"]"))
        containers, letters = containers + opened, letters + length
    if containers > max(_ALWAYS_ALLOWED_CONTAINERS, letters // _LEAST_LETTERS_EACH):
        raise Invalid(
            f"holds too many lists and objects: the limit is one for each {_LEAST_LETTERS_EACH} letters"
        )
    return unclosed


def check_nesting_of_file(text: Iterable[bytes], place: object, levels: int | None = None) -> int:
    try:
        return check_nesting(text, levels)
    except Invalid as cause:
        raise FormatError(f"{place}: {cause}. Correct or restore the file.") from None


def starts_as_json(head: str) -> bool:
    return bool(_START.match(head))


def loads(text: str, decode: Callable[[str], Any] = json.loads) -> Any:
    """As `json.loads`, for a part of a file. Past a limit it raises `Invalid`, which is a `ValueError`."""
    if text.count("[") + text.count("{") > _MOST_LEVELS_PARSED:
        check_nesting(pieces(text))
    return decode(text)


class JsonText:
    """A whole file, in any encoding, that may be `levels` deep. `place` names it in errors."""

    def __init__(self, content: bytes | str, place: object, levels: int | None = None) -> None:
        self._place = place
        try:
            self.text = content if isinstance(content, str) else content.decode(sole_encoding(content, place))
        except UnicodeDecodeError as error:
            raise FormatError(f"{place}: byte {error.start}: is not text. Save the file as UTF-8.") from None
        self.unclosed = check_nesting_of_file(pieces(self.text), place, levels)

    def parse(self, decode: Callable[[str], Any] = json.loads) -> Any:
        try:
            return decode(self.text)
        except json.JSONDecodeError as error:
            cause = f"line {error.lineno}, column {error.colno}: {_explained(error)}"
        except ValueError:
            cause = "holds an integer with thousands of digits. Correct or restore the file"
        raise FormatError(f"{self._place}: {cause}.")


def pieces(text: str) -> Iterator[bytes]:
    """The ASCII of `text`, in parts small enough to stay in the processor's cache."""
    for start in range(0, len(text), _PIECE_LETTERS):
        yield text[start : start + _PIECE_LETTERS].encode("ascii", "replace")


def _brackets(text: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The length of each piece, and its brackets outside strings, with braces turned into square ones."""
    quotes, open_escape = 0, b""
    for piece in text:
        unescaped = open_escape + piece
        if b"\\" in unescaped:
            unescaped = unescaped.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        parts = unescaped.translate(_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield len(piece), b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1


def _is_deeper(brackets: bytes, levels: int) -> bool:
    rest = brackets + b"]" * levels  # These close what is still open.
    # Each pass takes away the innermost level.
    return all(b"[" in (rest := rest.replace(b"[]", b"")) for _ in range(levels))


def _explained(error: json.JSONDecodeError) -> str:
    text, at = error.doc, error.pos
    if not text.strip():
        return "the file is empty. Delete or restore it"
    if text.startswith(("<<<<<<<", "=======", ">>>>>>>"), at):
        return "a merge conflict is unresolved. Combine the two versions with `tunewell merge`"
    if text.startswith(("]", "}"), at) and text[:at].rstrip().endswith(","):
        return "is not valid JSON (a comma stands before the closing bracket). Remove the comma"
    if text.startswith(("//", "/*", "#", "```"), at):
        return "is not valid JSON, which has no comments or code fences. Remove this one"
    if (
        error.msg != "Extra data"
        and "{" in text[:100]
        and not {"\n", "}"} & set(text[at : at + 1000].rstrip())
    ):
        return f"the JSON stops early, so the file seems cut short ({error.msg}). Restore it"
    return f"is not valid JSON ({error.msg}). Correct or restore the file"
