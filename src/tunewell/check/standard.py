"""What a kernel's configs are held to: its reference, its `check` and its tolerance."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tunewell.core.errors import Error
from tunewell.core.state import lazy


class Tolerance:
    """Floats pass if `|got - want| <= atol + rtol * |want|`.

    By default `rtol` is 1e-2, 1e-4 or 1e-9 for 16, 32 or 64 bits, and `atol` is `rtol` times the typical
    size of `want`. With neither given, a larger difference passes too if it proves to be only rounding.
    """

    def __init__(self, rtol: float | None = None, atol: float | None = None) -> None:
        for name, value in ("rtol", rtol), ("atol", atol):
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= value < math.inf):
                raise Error(f"{name} must be a number, 0 or more, not {value!r}.")
        self.rtol, self.atol = rtol, atol

    def __repr__(self) -> str:
        return f"Tolerance(rtol={self.rtol}, atol={self.atol})"


Reference = Callable[..., Mapping[str, Any]]
Check = bool | Tolerance | Callable[..., object]


class Standard:
    """`is_borrowed` is for a kernel that was written for a tuner which checks nothing, as Triton's are."""

    def __init__(self, reference: Reference | None, check: Check, is_borrowed: bool = False) -> None:
        self.reference, self.check = None if check is False else reference, check
        self.tolerance = check if isinstance(check, Tolerance) else Tolerance()
        # Nobody has said how such configs must agree, so a disagreement narrows the search and is no error.
        self.is_lenient = is_borrowed and reference is None and check is True
        self.scratch: frozenset[str] = frozenset()  # Outputs that are restored, but not compared.

    def with_scratch(self, names: Iterable[str]) -> Standard:
        made = Standard(self.reference, self.check, self.is_lenient)
        made.scratch = frozenset(names)
        return made

    @property
    def against(self) -> str:
        """What a record says that its config was checked against."""
        if self.check is False:
            return "nothing"
        return "reference" if self.reference else "check" if callable(self.check) else "default"

    @property
    def allows_rounding(self) -> bool:
        """A tolerance that the user gave is exactly what they get."""
        return self.tolerance.rtol is None and self.tolerance.atol is None

    @lazy
    def digest(self) -> str:
        """Evidence is stale once this changes."""
        from tunewell.core.records import digest

        parts = [self.against, repr(self.tolerance), *sorted(self.scratch)]
        for function in filter(callable, (self.reference, self.check)):
            from tunewell.toolchain.python_code import code_digest

            parts.append(code_digest(function))
        return digest(*parts)[:16]
