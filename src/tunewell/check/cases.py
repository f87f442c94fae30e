"""The data that configs are checked on: the caller's, and seeded copies where that could hide a fault."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tunewell.check import seeding
from tunewell.check.closeness import Numbers
from tunewell.check.conditions import condition, state_of
from tunewell.check.expected import Expected
from tunewell.check.seeding import Fill
from tunewell.check.standard import Standard
from tunewell.check.values import dtype_of, is_constant, is_float
from tunewell.core.call import Call
from tunewell.core.errors import Error
from tunewell.core.state import lazy
from tunewell.measure.executors import Failed, FatalCrash
from tunewell.measure.runner import memory_errors
from tunewell.measure.sandbox import Held, Sandbox

RETURN = "return"
_OUTPUT_SCALE = 4  # A seeded output then seldom equals, or cancels, what is made from seeded inputs.
_MOST_KEPT_BYTES = 32 << 20  # Cases for telling rounding from a fault are many, so large ones are made anew.

Fills = Mapping[int, tuple[Fill, ...]]  # What is done to each array, by its key, in order.
Truth = Callable[[Any], dict[str, Expected]]  # The right outputs for some contents of the sandbox.


class Untelling(Exception):
    """No check on this call could fail, or none may run. `conditions` are on the integers that made it so."""

    def __init__(self, conditions: Iterable[str]) -> None:
        super().__init__()
        self.conditions = frozenset(conditions)


class ReferenceFailed(Error):
    """The reference raised. `summary` quotes nothing of the caller's, so it may be logged."""

    summary = ""


class Case:
    """An `is_optional` case may break what the kernel assumes, so it counts only if the default passes it."""

    def __init__(self, fills: Fills, contents: Any, expected: dict[str, Expected], cause: str = "") -> None:
        self.fills, self.contents, self.expected, self.cause = fills, contents, expected, cause
        self.is_optional = False
        self.derived: dict[str, Case | None] = {}

    def leaves(self) -> Iterator[Numbers]:
        return (leaf for each in self.expected.values() for leaf in each.leaves())

    @lazy
    def finite_share(self) -> float:
        """Of the values in its least finite output."""
        samples = [each.sample for each in self.leaves() if each.changed]
        return min((float(np.isfinite(each).mean()) for each in samples), default=1.0)

    def changes(self, name: str) -> bool:
        return any(leaf.changed for leaf in self.expected[name].leaves())

    @lazy
    def tells(self) -> bool:
        """Whether a config that did nothing, or gave only zeros or NaN, would fail it."""
        for name, expected in self.expected.items():
            for leaf in expected.leaves():
                finite = leaf.sample[np.isfinite(leaf.sample)]
                if leaf.changed and (finite.any() if name == RETURN else finite.size):
                    return True
        return False


class Cases:
    """`own` is on the caller's data, and is all that needs making before the first candidate runs."""

    def __init__(self, standard: Standard, call: Call, sandbox: Sandbox, truth: Truth, own: Case) -> None:
        self._standard, self._call, self._sandbox, self._truth, self.own = standard, call, sandbox, truth, own
        # Signs make sums cancel, which a tolerance that the user chose may not allow for.
        self.allows_signs = standard.allows_rounding and not callable(standard.check)
        is_named = standard.reference is not None
        self._written = {
            *call.declared,
            *(name for name in own.expected if is_named or own.changes(name)),
        }
        arrays = [each for each in sandbox.arrays if math.prod(each.data.shape)]
        floats = [each for each in arrays if is_float(dtype_of(each.data))]
        # Other values in these could send a write astray.
        indices = [each for each in floats if each.name in call.indices]
        self.floats = [each for each in floats if each.name not in call.indices]
        self._poor = {
            each.key
            for each in self.floats
            if seeding.is_poor(each.data) or (own.finite_share < 1 and not seeding.is_finite(each.data))
        }
        self.inputs = [each for each in self.floats if each.name not in self._written]
        self.integers = [
            each for each in arrays if str(dtype_of(each.data)).startswith(("int", "uint", "bool"))
        ]
        constant = [each for each in self.integers if is_constant(each.data)]
        self._constant_integers = [each for each in constant if math.prod(each.data.shape) > 1]
        # The arrays that no case has varied. A single integer counts if it is 0 or 1.
        self.unvaried = [
            each
            for each in (
                *self._constant_integers,
                *(each for each in constant + indices if seeding.is_poor(each.data)),
            )
            if each.name not in self._written
        ]
        # A function that names no outputs may write any array, and the reference says nothing of these.
        self.unnamed = [
            each
            for each in arrays
            if each.name in call.arrays
            and each.name in sandbox.outputs
            and each.name not in self._written | standard.scratch
        ]

    def conditions(self) -> list[str]:
        """What a pass on these cases rests on."""
        tells = any(each.tells for each in self.for_everyone())
        return self._conditions_on([*self.unvaried, *([] if tells else filter(self.is_poor, self.inputs))])

    def _conditions_on(self, arrays: list[Held]) -> list[str]:
        return list(
            {condition(each.name, state_of(each.data)) for each in arrays if each.name in self._call.arrays}
        )

    @lazy
    def _has_good_data(self) -> bool:
        """Whether the caller's floats can show a fault without help."""
        data = self.inputs or self.floats
        return not data or any(each.key not in self._poor and math.prod(each.data.shape) > 2 for each in data)

    def for_everyone(self) -> list[Case]:
        """Where the caller's data is good, only a config that is about to be used needs the seeded cases."""
        own = self.own
        is_enough = (
            self._has_good_data
            and own.tells
            and all(map(own.changes, self._written & own.expected.keys() - {RETURN}))
        )
        return [own] if is_enough else [own, *self.seeded]

    @lazy
    def seeded(self) -> list[Case]:
        """With other inputs, and then with other contents in the outputs too."""
        cases, base = [], self.own
        inputs = [each for each in self.inputs if each.key in self._poor]
        if case := self.seeded_from(base, inputs, " on seeded inputs"):
            # Few values in a pattern, as in an identity matrix, may be all that the kernel is meant for.
            has_pattern = base.tells and not all(is_constant(each.data) for each in inputs)
            self.as_optional(case, self._has_good_data or has_pattern or not self.follows_data(case, base))
            cases.append(base := case)
        else:
            self.unvaried += inputs
        outputs = [
            each for each in self.floats if each.key not in base.fills and self._hides_faults(each, base)
        ]
        if case := self.seeded_from(base, outputs, " when the output starts from other contents"):
            self.as_optional(case, base.tells and not self.follows_data(case, base))
            cases.append(case)
        return cases

    def as_optional(self, case: Case | None, is_optional: bool = True) -> Case | None:
        if case:
            # With no reference or `check`, the default has passed it by setting the standard.
            case.is_optional = is_optional and self._standard.against != "default"
        return case

    def drop(self, case: Case) -> None:
        """Raises `Untelling` if the others tell nothing."""
        if case in self.seeded:
            self.seeded.remove(case)
            if not any(each.key in self.richest().fills for each in self.inputs):
                self.unvaried += [each for each in self.inputs if each.key in case.fills]
            self.require_telling()

    def is_poor(self, array: Held) -> bool:
        return array.key in self._poor

    def richest(self) -> Case:
        return [self.own, *self.seeded][-1]

    def require_telling(self) -> None:
        """Raises `Untelling` if every config would pass, whatever it did."""
        call = self._call
        inputs = [each for name, each in call.arrays.items() if name not in self._written]
        is_empty = bool(inputs) and not any(each.size for each in inputs)
        if not call.arrays or (not is_empty and any(each.tells for each in self.for_everyone())):
            return
        zeros = [each for each in call.named.values() if isinstance(each, numbers.Real) and not each]
        has_no_work = any(isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in zeros)
        has_no_work = has_no_work or not all(each.size for each in call.arrays.values())
        # Evidence from a float argument of 0 counts only for such calls, so that need not hold tuning up.
        is_scaled_to_nothing = any(isinstance(each, float | np.floating) for each in zeros)
        is_suspect = call.declared or self._constant_integers or self.richest().finite_share == 0
        if has_no_work or (is_suspect and not is_scaled_to_nothing):
            raise Untelling(self._conditions_on(self._constant_integers))

    def nudged(self, case: Case, number: int, share: float | None = None) -> Case | None:
        """`case` with all its floats moved a little, in another way for each `number`."""
        fills = {each.key: seeding.nudged(f"{at} {number}", share) for at, each in enumerate(self.floats)}
        return self._kept(case, f"nudged {number} {share}", lambda: self.made(case, fills, case.cause))

    def coarse(self, case: Case) -> Case | None:
        """`case` with floats that bfloat16 holds exactly. Masks and cleared outputs keep their pattern."""
        varied = {*case.fills, *(each.key for each in self.inputs if self.has_equal_terms(case))}
        kept = {each.key for each in self.floats if self.is_poor(each) or seeding.is_mask(each.data)} - varied
        arrays = [each for each in self.floats if each.key not in kept]
        others = dict.fromkeys(kept, (seeding.truncated,))
        base = Case({**case.fills, **others}, None, case.expected)
        return self._kept(
            case,
            "coarse",
            lambda: (
                self.seeded_from(base, arrays, case.cause, is_coarse=True)
                if arrays
                else self.made(base, {}, case.cause)
            ),
        )

    def has_equal_terms(self, case: Case) -> bool:
        return bool(self.inputs) and all(
            each.key not in case.fills and is_constant(each.data) for each in self.inputs
        )

    def with_outputs_negated(self, case: Case) -> Case | None:
        fills = {
            each.key: seeding.negated
            for each in self.floats
            if each.name in self._written and each.key in case.fills
        }
        return self._kept(case, "negated", lambda: self.made(case, fills, case.cause)) if fills else None

    def is_seeded(self, name: str, case: Case) -> bool:
        return any(each.name == name and each.key in case.fills for each in self.floats)

    def before(self, case: Case) -> dict[str, Any]:
        return self._sandbox.before(case.contents)

    def _hides_faults(self, output: Held, base: Case) -> bool:
        """A config that skips its work, or needs a cleared output, would pass on such contents."""
        if (expected := base.expected.get(output.name)) is None:
            return False
        if not base.tells:
            return True
        if output.name not in self._written or output.name in self._call.accumulated:
            return False
        return output.key in self._poor or any(leaf.changed < leaf.size for leaf in expected.leaves())

    def follows_data(self, case: Case, base: Case, exactly: bool = False) -> bool:
        """Whether the reference heeded what was seeded. It may ignore an output, or hold a fixed answer."""
        pairs = zip(case.leaves(), base.leaves(), strict=False)
        return self._standard.reference is not None and any(
            new.size != old.size
            or (not new.equals(old) if exactly else new.first_wrong(old.values, old.dtype) is not None)
            for new, old in pairs
        )

    def seeded_from(self, base: Case, arrays: list[Held], cause: str, is_coarse: bool = False) -> Case | None:
        """Signs show more faults, but a kernel may take only positive numbers."""
        best = None
        for is_signed in ((True, False) if self.allows_signs else (False,)) if arrays else ():
            fills = {
                each.key: seeding.seeded(
                    f"{self._floats_at[each.key]}",
                    is_signed,
                    is_coarse,
                    _OUTPUT_SCALE if each.name in self._written else 1,
                )
                for each in arrays
            }
            try:
                case = self.made(base, fills, cause)
            except MemoryError:
                if not base.tells:
                    raise
                return best
            if case and (best is None or case.finite_share > best.finite_share):
                best = case
            if best and best.finite_share == 1:
                break
        return best

    @lazy
    def _floats_at(self) -> dict[int, int]:
        return {each.key: at for at, each in enumerate(self.floats)}

    def made(self, base: Case, more: Mapping[int, Fill], cause: str) -> Case | None:
        """None if what sets the standard refuses such data."""
        fills = {**base.fills, **{key: (*base.fills.get(key, ()), fill) for key, fill in more.items()}}
        with memory_errors(), np.errstate(all="ignore"):
            contents = self._sandbox.altered({key: _in_turn(steps) for key, steps in fills.items()})
            try:
                return Case(fills, contents, self._truth(contents), cause)
            except FatalCrash:
                raise
            except (Failed, ReferenceFailed):
                return None

    def _kept(self, case: Case, name: str, make: Callable[[], Case | None]) -> Case | None:
        if name in case.derived:
            return case.derived[name]
        made = make() if self.floats else None
        if sum(each.data.nbytes for each in self._sandbox.arrays) <= _MOST_KEPT_BYTES:
            case.derived[name] = made
        return made


def _in_turn(steps: tuple[Fill, ...]) -> Fill:
    def fill(target: Any) -> None:
        for step in steps:
            step(target)

    return fill
