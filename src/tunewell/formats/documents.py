"""Another tool's JSON file as plain data that any store can hold, and back."""

from __future__ import annotations

import collections
import functools
import json
import math
from typing import Any

from tunewell.formats.input_file import InputFile, LeftOut
from tunewell.store.codec import MOST_DEPTH
from tunewell.store.json_text import JsonText

# A record wraps a file's values in a few more levels.
MOST_LEVELS = MOST_DEPTH - 4
# No store holds NaN or Infinity, so they travel as `{"not_finite": "NaN"}`.
NOT_FINITE = "not_finite"

_CONSTANTS = ("NaN", "Infinity", "-Infinity")


def _marked(constant: str) -> dict[str, str]:
    return {NOT_FINITE: constant}


def _float(text: str) -> Any:
    return number if math.isfinite(number := float(text)) else _marked(json.dumps(number))


# `parse_float` is needed too, since a number such as 1e999 overflows to infinity.
_decoder = functools.partial(json.JSONDecoder, parse_constant=_marked, parse_float=_float)
decode = _decoder().decode


class Document(JsonText):
    """The JSON of `source`, or `text` in its place. Making one checks the limits on nesting."""

    def __init__(self, source: InputFile, text: str | None = None) -> None:
        super().__init__(source.content if text is None else text, source.path, MOST_LEVELS)
        self._source = source

    def value(self, *, report_repeats: bool = False) -> Any:
        """With `report_repeats`, a name given twice in one object is reported. Only the last is kept."""
        return self.parse(
            _decoder(object_pairs_hook=self._reporting_dict).decode if report_repeats else decode
        )

    def _reporting_dict(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            for name, count in collections.Counter(name for name, _ in pairs).items():
                if count > 1:
                    cause = "is given more than once, and only the last counts. Remove the others"
                    self._source.report(self._source.fault(json.dumps(name[:200]), cause, LeftOut))
        return fields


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
