"""What trials run on in place of a call's arguments, so that everything of the caller's is left alone."""

from __future__ import annotations

import copy
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from typing import Any, NamedTuple, Protocol

from tunewell.core.arrays import DEEPEST, SCALARS, fields_of, is_stateless, items_of
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError

PAGE = 4096
GUARD = 4 * PAGE

Shifts = Mapping[str, int]  # By how many bytes to move each array. Those that overlap move together.
NO_SHIFTS: Shifts = {}

_MUTABLE = (MutableSequence, MutableMapping, MutableSet, Iterator)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]


class Held(NamedTuple):
    """One array of the call. `data` is the caller's, as a plain NumPy array or tensor, and is only read."""

    key: int
    name: str  # of the argument that it is, or is in
    data: Any


class Sandbox(Protocol):
    """Where a method takes `contents`, that is what `altered` gave, or None for the caller's data."""

    @property
    def arrays(self) -> list[Held]: ...

    @property
    def outputs(self) -> list[str]:
        """The arguments that hold something which a candidate can change."""

    def altered(self, fills: Mapping[int, Callable[[Any], None]]) -> Any:
        """The caller's data, with a copy of each of these arrays changed in place by its function."""

    def reset(self, contents: Any = None, shifts: Shifts = NO_SHIFTS) -> None:
        """Get ready for a run. `shifts` are for a candidate in the worker."""

    def arguments(self, copied_up_to: float = -1) -> Arguments:
        """What to pass in this process. Inputs of up to so many bytes are copies, to scribble on."""

    def before(self, contents: Any = None) -> dict[str, Any]:
        """The arguments by name, as a run finds them. No run changes these."""

    def overrun(self) -> str | None:
        """The array that the last run wrote outside of, if any."""

    def note_writes(self) -> None:
        """After a run from the caller's data. Timing then restores only what some candidate has changed."""

    def dirty_spans(self) -> list[tuple[int, int]]: ...

    def close(self) -> None: ...


class Copier:
    """Finds the arrays in a call's arguments, and copies all that holds them around stand-ins for those.

    `stages(value, name)` says whether the sandbox will stand in for a value.
    """

    def __init__(self, call: Call, stages: Callable[[Any, str], bool]) -> None:
        self._call, self._stages = call, stages
        self.arrays: list[tuple[str, Any]] = []  # Each with the name of its argument.
        self.changeable: set[str] = set()  # Outputs that hold more than arrays.
        self.has_state = False  # Whether every run needs a new copy.
        self._kept: dict[int, Any] = {}  # What every run is given for a value, by its id.
        self._holders: set[str] = set()
        for name, value in call.named.items():
            self._walk(value, name, set(), 0, in_object=False)
        for name in self.changeable:
            try:
                copy.deepcopy(call.named[name], self._kept | {id(each): each for _, each in self.arrays})
            except Exception as error:
                raise ArgumentError(
                    f"{name} cannot be copied for the trials ({type(error).__name__}: {error}), so tuning "
                    "could change it. If the function only reads it, name what it does change in tw.Python's "
                    "`outputs=`."
                ) from None

    def copy(self, stand_in: Callable[[Any], Any]) -> Arguments:
        call, made = self._call, dict(self._kept)
        for _, array in self.arrays:
            made[id(array)] = stand_in(array)
        for name in self._holders:
            made[id(call.named[name])] = copy.deepcopy(call.named[name], made)
        return Arguments(
            tuple([made.get(id(value), value) for value in call.args]),
            {name: made.get(id(value), value) for name, value in call.kwargs.items()},
            {name: made.get(id(value), value) for name, value in call.named.items()},
        )

    def _walk(self, value: Any, name: str, met: set[int], depth: int, in_object: bool) -> None:
        if type(value) in SCALARS or id(value) in met:
            return
        met.add(id(value))
        is_output = name in self._call.outputs
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType) and isinstance(
            value.__self__, _MUTABLE
        ):
            self._refuse_iterator(value.__self__, name, depth + 1)
            self._kept[id(value)] = getattr(
                copy.copy(value.__self__), value.__name__
            )  # such as `seen.append`
        elif is_stateless(value):
            self._kept[id(value)] = value
        elif self._stages(value, name):
            if in_object and not is_output:
                self._kept[id(value)] = value
            else:
                self.arrays.append((name, value))
        elif in_object:
            inside = items_of(value) or fields_of(value) if depth < DEEPEST else {}
            for item in itertools.chain(inside, inside.values()):
                self._walk(item, name, met, depth + 1, in_object)
        else:
            self._holders.add(name)
            self._walk_holder(value, name, met, depth)

    @staticmethod
    def _refuse_iterator(value: object, name: str, depth: int) -> None:
        if isinstance(value, Iterator):
            raise ArgumentError(
                f"{name} {'holds' if depth else 'is'} an iterator, which the first trial would use up. "
                "Pass a list of its items."
            )

    def _walk_holder(self, value: Any, name: str, met: set[int], depth: int) -> None:
        if depth > DEEPEST:
            raise ArgumentError(f"{name} is nested over {DEEPEST} deep. Pass something flatter.")
        self._refuse_iterator(value, name, depth)
        items, is_output = items_of(value), name in self._call.outputs
        inside = fields_of(value) if items is None else items
        for key, item in inside.items():
            self._kept[id(key)] = key  # The function may look an item up by the caller's own key.
            self._walk(item, name, met, depth + 1, in_object=items is None)
        if items is None and not is_output and not isinstance(value, bytearray | set):
            # It is no output, so one copy serves all runs, or else the thing itself.
            try:
                self._kept[id(value)] = copy.deepcopy(value, dict(self._kept))
            except Exception:
                self._kept[id(value)] = value
        elif not isinstance(value, tuple):
            self.has_state = True
            self.changeable |= {name} if is_output else set()
