"""What trials run on in place of a call's arguments, so that everything of the caller's is left alone.

The `Sandbox` knows what to copy, alter and restore, and when. A `Memory` knows how, for one kind of array.
"""

from __future__ import annotations

import copy
import itertools
import types
from collections.abc import (
    Callable,
    Collection,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    MutableSet,
)
from typing import Any, NamedTuple, Protocol

from tunewell.core.arrays import DEEPEST, SCALARS, base_tensor, fields_of, is_stateless, items_of
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError

PAGE = 4096
GUARD = 4 * PAGE  # The bytes on each side of an output that show a write out of bounds.

Shifts = Mapping[str, int]  # By how many bytes to move each array. Those that overlap move together.
NO_SHIFTS: Shifts = {}

_MUTABLE = (MutableSequence, MutableMapping, MutableSet, Iterator)
_BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]  # One of Triton's descriptors shows here as its tensor.


class Held(NamedTuple):
    """One array of the call. `data` is the caller's, as a plain NumPy array or tensor, and is only read."""

    key: int
    name: str  # of the argument that it is, or is in
    data: Any


class Region(Protocol):
    """Arrays that share memory. They are copied as one, so that they still alias each other.

    An `array` is as the caller gave it. A `start` is what `copy` returned, or None for the caller's data.
    """

    outputs: list[str]  # The arguments through which it may be written. With none, it is only read.
    size: int
    is_dirty: bool  # Whether some candidate has changed it.

    def can_alter(self, array: Any) -> bool:
        """Whether this array may be changed in a copy."""

    def copy(self) -> Any:
        """New memory that holds the caller's data."""

    def plain(self, array: Any, start: Any) -> Any:
        """The array within `start`, as a plain NumPy array or tensor."""

    def before(self, array: Any, start: Any) -> Any:
        """The same, of the caller's own kind."""

    def reset(self, start: Any, shift: int) -> None:
        """Make the next run begin from `start`, so many bytes further on."""

    def stand_in(self, array: Any, copied_up_to: float) -> Any:
        """What a run in this process is given. See `Sandbox.arguments`."""

    def is_overrun(self) -> bool:
        """Whether the last run wrote outside its arrays."""

    def has_changed(self) -> bool:
        """Whether the last run left it different from the caller's data."""

    def restore(self) -> None:
        """Quickly put the caller's data back between two timed runs."""


class Memory(Protocol):
    has_state: bool  # Whether an array has more to it than its memory, so each run needs a new stand-in.

    def takes(self, value: Any, name: str) -> bool:
        """Whether this is an array that it will stand in for. `name` is of the argument that holds it."""

    def is_writable(self, array: Any) -> bool: ...

    def lay_out(self, arrays: list[Any], outputs: list[tuple[str, Any]]) -> dict[int, Region]:
        """The region of each array, by its `id`. `outputs` are the names and arrays that may be written."""

    def wait(self) -> None:
        """Wait for the work that Python code has queued on the stand-ins."""

    def close(self) -> None: ...


Contents = dict[Region, Any] | None  # The start of each region that differs from the caller's data.


class Sandbox:
    """The owner of `memory` closes it after the sandbox."""

    def __init__(self, call: Call, memory: Memory) -> None:
        self._call, self.memory, self._copier = call, memory, _Copier(call, memory.takes)
        found = self._copier.arrays
        written = [(name, each) for name, each in found if name in call.outputs and memory.is_writable(each)]
        self._given = {id(each): each for _, each in found}
        self._region_of = memory.lay_out(list(self._given.values()), written)
        self._regions = list(dict.fromkeys(self._region_of.values()))
        self._written = [each for each in self._regions if each.outputs]
        changeable = self._copier.changeable | {name for name, _ in written}
        self.outputs = [name for name in call.named if name in changeable]
        self.arrays = [
            Held(id(each), name, self._region_of[id(each)].plain(each, None)) for name, each in found
        ]
        self.contents: Contents = None
        self.shifts = NO_SHIFTS

    def close(self) -> None:
        """An error's traceback may keep the sandbox alive, but must not keep its memory."""
        self.contents, self.arrays, self._regions, self._written, self._region_of = None, [], [], [], {}

    def altered(self, fills: Mapping[int, Callable[[Any], None]]) -> Contents:
        """The caller's data, with a copy of the array with each key changed in place by its function."""
        contents = {}
        for key, fill in fills.items():
            if (region := self._region_of[key]).can_alter(self._given[key]):
                if region not in contents:
                    contents[region] = region.copy()
                fill(region.plain(self._given[key], contents[region]))
        return contents

    def reset(self, contents: Contents = None, shifts: Shifts = NO_SHIFTS) -> None:
        """Get ready for a run. `shifts` are for a candidate in the worker."""
        self.contents, self.shifts = contents, shifts
        moved = {self._region_of[id(self._call.named[name])]: shift for name, shift in shifts.items()}
        for region in self._regions:
            region.reset((contents or {}).get(region), moved.get(region, 0))

    def arguments(self, copied_up_to: float = -1) -> Arguments:
        """What to pass in this process. Inputs of up to so many bytes are copies, which may be written."""
        return self._copier.copy(lambda each: self._region_of[id(each)].stand_in(each, copied_up_to))

    def before(self, contents: Contents = None) -> dict[str, Any]:
        """The arguments by name, as a run on `contents` finds them. No run changes these."""

        def stand_in(array: Any) -> Any:
            region = self._region_of[id(array)]
            return region.before(array, (contents or {}).get(region))

        return self._copier.copy(stand_in).named

    def overrun(self) -> str | None:
        """The output that the last run wrote outside of, if any."""
        return next((each.outputs[0] for each in self._written if each.is_overrun()), None)

    def note_writes(self) -> None:
        """Call after a run on the caller's data. Timing then restores only what candidates change."""
        for region in self._written:
            region.is_dirty = region.is_dirty or region.has_changed()

    @property
    def dirty_bytes(self) -> int:
        return sum(each.size for each in self._written if each.is_dirty)

    def fresh_arguments(self, only: Collection[str] | None = None) -> Iterator[Arguments]:
        """For one timed run after another. Before each, the outputs are restored, or `only` those named."""
        dirty = [each for each in self._written if each.is_dirty]
        restored = [each for each in dirty if only is None or any(name in only for name in each.outputs)]
        arguments = self.arguments()
        while True:
            for region in restored:
                region.restore()
            yield self.arguments() if self._copier.has_state or self.memory.has_state else arguments


class _Copier:
    """Finds the arrays in a call's arguments, and copies the containers and objects that hold them."""

    def __init__(self, call: Call, takes: Callable[[Any, str], bool]) -> None:
        self._call, self._takes = call, takes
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
        """The arguments, with `stand_in(array)` in place of each array."""
        call, made = self._call, dict(self._kept)
        for _, array in self.arrays:
            made[id(array)] = stand_in(array)
        for name in self._holders:
            made[id(call.named[name])] = copy.deepcopy(call.named[name], made)
        return Arguments(
            tuple([made.get(id(value), value) for value in call.args]),
            {name: made.get(id(value), value) for name, value in call.kwargs.items()},
            {name: base_tensor(made.get(id(value), value)) for name, value in call.named.items()},
        )

    def _walk(self, value: Any, name: str, met: set[int], depth: int, in_object: bool) -> None:
        if type(value) in SCALARS or id(value) in met:
            return
        met.add(id(value))
        is_output = name in self._call.outputs
        if isinstance(value, _BOUND_BUILTINS) and isinstance(
            value.__self__, _MUTABLE
        ):  # Such as `seen.append`.
            self._refuse_iterator(value.__self__, name, depth + 1)
            self._kept[id(value)] = getattr(copy.copy(value.__self__), value.__name__)
        elif is_stateless(value):
            self._kept[id(value)] = value
        elif self._takes(value, name):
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
