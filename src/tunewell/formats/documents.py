"""Another tool's JSON file as plain data that any store can hold, and back."""

from __future__ import annotations

import collections
import json
import math
from typing import Any

from tunewell.formats.input_file import InputFile, LeftOut
from tunewell.store.codec import MOST_DEPTH
from tunewell.store.json_text import JsonText, pieces

# A record wraps a file's values in a few more levels.
MOST_LEVELS = MOST_DEPTH - 4
# No store holds NaN or Infinity, so they travel as `{"not_finite": "NaN"}`.
NOT_FINITE = "not_finite"

_NUMERALS = bytes.maketrans(b"123456789E+", b"000000000ee")
_MOST_DIGITS = b"0" * 200
_CONSTANTS = ("NaN", "Infinity", "-Infinity")


def _marked(constant: str) -> dict[str, str]:
    return {NOT_FINITE: constant}


def _float(text: str) -> Any:
    return number if math.isfinite(number := float(text)) else _marked(json.dumps(number))


_decode = json.JSONDecoder(parse_constant=_marked).decode
decode_with_care = json.JSONDecoder(parse_constant=_marked, parse_float=_float).decode


class Document:
    """Its limits are checked on the text, at a fraction of the cost of visiting each value."""

    def __init__(self, source: InputFile, text: str | None = None) -> None:
        self._source = source
        self._json = JsonText(source.content if text is None else text, source.path, MOST_LEVELS)
        self.text, self.unclosed = self._json.text, self._json.outline.unclosed

    def parse(self) -> Any:
        # As 1e999 does.
        may_overflow = any(
            b"e000" in (numerals := piece.translate(_NUMERALS)) or _MOST_DIGITS in numerals
            for piece in pieces(self.text, overlap=len(_MOST_DIGITS))
        )
        return self._json.parse(decode_with_care if may_overflow else _decode)

    def report_repeats(self, objects: int) -> None:
        """A parser keeps only the last of a repeated name. `objects` is how many are known to have stayed."""

        def count(pairs: list[tuple[str, Any]]) -> None:
            if len(dict(pairs)) < len(pairs):
                names = collections.Counter(name for name, _ in pairs)
                repeated.extend(name for name in names if names[name] > 1)

        repeated: list[str] = []
        if self._json.outline.objects > objects:
            json.loads(self.text, object_pairs_hook=count, parse_float=str)
        for name in repeated:
            cause = "is given more than once, and only the last counts. Remove the others"
            self._source.report(self._source.fault(json.dumps(name[:200]), cause, LeftOut))


def dumps(value: Any, **style: Any) -> str:
    text = json.dumps(value, **style)
    return json.dumps(_unmarked(value), **style) if f'"{NOT_FINITE}"' in text else text


def is_not_finite(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and value.get(NOT_FINITE) in _CONSTANTS


def _unmarked(value: Any) -> Any:
    if type(value) is dict:
        if is_not_finite(value):
            return float(value[NOT_FINITE])
        return {name: _unmarked(item) for name, item in value.items()}
    return list(map(_unmarked, value)) if type(value) is list else value
