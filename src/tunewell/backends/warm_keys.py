"""The warm path in pure Python. Code written for the arguments' types boils them down to a key."""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tunewell.backends.protocol import MOST_ENTRIES, OnMiss, Variant, Watch, fields_kind, real_kind
from tunewell.core.arrays import (
    SCALARS,
    array_of,
    arrays_in,
    base_tensor,
    full_order_of,
    is_stateless,
    is_tensor,
    layouts_are_known,
    order_of,
    packed_step,
    visible_in,
)
from tunewell.core.call import Call
from tunewell.core.errors import Error
from tunewell.core.options import SCOPE
from tunewell.core.pytorch import untraced
from tunewell.core.state import imported

_MOST_COMPARED = 4
_KNOWN_BY_IDENTITY = (
    "dtype",
    "device",
    "function",
    "builtin_function_or_method",
    "method",
    "partial",
    "ufunc",
)
UNREADABLE = (TypeError, RuntimeError, Error)  # What reading or hashing a key raises if there is none.

Reader = Callable[[Any], Hashable]
ReaderFor = Callable[[Any, bool], Reader | str | None]
_KeyReader = Callable[[tuple[Any, ...], dict[str, Any]], Hashable]


class KeyCode(NamedTuple):
    """Python that reads a key from `args` and `kwargs` of some types. No user's text is in it."""

    unpacking: list[str]  # These lines raise ValueError or KeyError for another number of arguments.
    guard: str  # False for other types.
    parts: str
    scope: dict[str, Any]


class WarmKeys:
    """`read(args, kwargs)` is a key. It is quickest for the types and keywords that it met first.

    A key holds the scope of options, every type, each array's dtype and layout, and what `watch` asks for.
    `names` are the arguments that can be passed by position. `reader_for(value, is_exact)` may know better
    what to read: it gives a function, or expressions of `{0}`.
    """

    def __init__(self, names: Sequence[str], watch: Watch, reader_for: ReaderFor | None = None) -> None:
        self._names, self._watch, self._reader_for = list(names), watch, reader_for
        self.widen(())

    def widen(self, exact: Collection[str]) -> None:
        self._watch = self._watch._replace(exact=self._watch.exact.union(exact))
        self._by_types: dict[Hashable, _KeyReader] = {}
        self.read: _KeyReader = self._read_any
        self.code: KeyCode | None = None  # of `read`, once that is written

    def _read_any(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        kinds, known = (*kwargs, *map(type, args), *map(type, kwargs.values())), self._by_types
        if (reader := known.get(kinds)) is None:
            own = self._reader(code := self._code_for(args, kwargs))
            if (
                (reader := known.setdefault(kinds, own)) is own
                and known is self._by_types
                and len(known) == 1
            ):
                self.read, self.code = reader, code
        return reader(args, kwargs)

    def _reader(self, code: KeyCode) -> _KeyReader:
        lines = [
            "def key(args, kwargs):",
            "try:",
            *(f" {line}" for line in code.unpacking),
            "except (ValueError, KeyError): return other(args, kwargs)",
            f"return ({code.parts}) if {code.guard} else other(args, kwargs)",
        ]
        exec("\n ".join(lines), scope := code.scope | {"other": self._read_any})
        return cast(_KeyReader, scope["key"])

    def _code_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KeyCode:
        # Positions past the last name belong to it: it is a `*args`.
        names = [*self._names, *(self._names[-1:] or [""]) * len(args)][: len(args)]
        values, watch = (*args, *kwargs.values()), self._watch
        scope = {"scope": SCOPE.get, **_HELPERS}
        guards = [f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs"]
        parts = [str(next(_marks)), "scope()"]
        for at, (name, value) in enumerate(zip((*names, *kwargs), values, strict=True)):
            # On a subclass of dict, the bound method is quicker than a subscript.
            scope |= {f"type{at}": type(value), f"kinds{at}": watch.kinds and watch.kinds(name).__getitem__}
            guards.append(f"type(x{at}) is type{at}")
            own = self._reader_for and self._reader_for(value, name in watch.exact or name in watch.bucketed)
            if callable(part := own or _part_for(value, name, watch)):
                scope[f"read{at}"], part = part, f"read{at}({{0}})"
            parts += [part.format(f"x{at}", f"kinds{at}")] if part else []
        if watch.kinds:
            parts += _likenesses(names + list(kwargs), values, watch, ", ".join(parts))
        if watch.sensitivity.heeds_autocast and imported("torch") and any(map(_may_hold_tensors, values)):
            scope["is_autocasting"] = sys.modules["torch"]._C._is_any_autocast_enabled
            parts.append("is_autocasting() and autocast_dtypes()")
        scope |= {f"name{at}": name for at, name in enumerate(kwargs, len(args))}
        unpacking = [
            f"[{', '.join(f'x{at}' for at in range(len(args)))}] = args",
            *(f"x{at} = kwargs[name{at}]" for at in range(len(args), len(values))),
        ]
        return KeyCode(unpacking, " and ".join(guards), ", ".join(parts), scope)


class PythonGate:
    """The `Gate` of Python kernels, of an `Op`, and of any kernel where no launcher in C can be built.

    `miss` is called for a key that it does not know. The other arguments are those of `WarmKeys`.
    """

    def __init__(
        self,
        names: Sequence[str],
        watch: Watch,
        miss: OnMiss,
        reader_for: ReaderFor | None = None,
        launcher: Callable[[Variant], Callable[..., Any]] = lambda variant: variant.launcher(),
    ) -> None:
        keys, self._launcher = WarmKeys(names, watch, reader_for), launcher
        self._table: dict[Hashable, Callable[..., Any]] = {}
        find = self._table.get

        @untraced
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                run = find(key := keys.read(args, kwargs))
            except UNREADABLE:
                key = run = None
            if run is None:
                return miss(key, args, kwargs)
            return run(*args, **kwargs) if kwargs else run(*args)

        self.call, self.widen = call, keys.widen

    def remember(self, key: Any, variant: Variant, call: Call) -> None:
        self.remember_function(key, self._launcher(variant))

    def remember_function(self, key: Any, function: Callable[..., Any]) -> None:
        if len(self._table) >= MOST_ENTRIES:
            self._table.clear()
        self._table[key] = function


def autocast_dtypes() -> tuple[tuple[str, str], ...]:
    """What PyTorch now casts to, on each kind of device where it does."""
    torch = sys.modules["torch"]
    places = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu"))
    return tuple((place, str(torch.get_autocast_dtype(place)).removeprefix("torch.")) for place in places)


def _part_for(value: Any, name: str, watch: Watch) -> str | Reader | None:
    """What the key holds of such a value: a function, or expressions of `{0}` and of its kinds, `{1}`."""
    is_exact, has_kinds = name in watch.exact, watch.kinds is not None
    if isinstance(value, np.void):  # A struct
        is_whole = is_exact or name in watch.bucketed or not value.dtype.names
        return "{0}.dtype, " + ("{0}.tobytes()" if is_whole else "fields_kind({1}, {0}.item())")
    if type(value) in SCALARS or isinstance(value, np.generic | np.dtype | enum.Enum | type):
        if is_exact or not has_kinds:
            return "{0}" if is_exact else None
        if name in watch.bucketed or isinstance(value, int | np.integer | np.bool_):
            return "{1}({0})"
        return "real_kind({0})" if isinstance(value, float | complex | np.inexact) else None
    if isinstance(value, np.ndarray) or is_tensor(value):
        return _array_part(value, name, watch)
    if (base := base_tensor(value)) is not value:
        return _array_part(base, name, watch).replace("{0}.", "{0}.base.").replace("({0})", "({0}.base)")
    try:
        is_array = array_of(value, "") is not None
    except Error:
        is_array = True
    if is_array:
        return functools.partial(_other_array, watch.sensitivity.alignment)
    if type(value).__module__ == "pyopencl.array":  # An `Op` has no driver to say what counts of it.
        return "{0}.dtype, {0}.shape, {0}.strides, {0}.offset"
    if is_exact or name in watch.bucketed:
        return _other_value
    if watch.kinds is None or is_stateless(value):
        return None
    return functools.partial(_contents, watch.kinds(name))


def _likenesses(names: Sequence[str], values: Sequence[Any], watch: Watch, earlier: str) -> list[str]:
    """Expressions for which integers are equal, and which arrays start at one address. Many are counted.

    They use what the `earlier` parts of the key have read already.
    """
    integers = [
        at for at, each in enumerate(values) if isinstance(each, int | np.integer) and type(each) is not bool
    ]
    arrays = [at for at, each in enumerate(values) if isinstance(each, np.ndarray) or is_tensor(each)]
    parts = (
        [] if all(names[at] in watch.exact for at in integers) else _equalities([f"x{at}" for at in integers])
    )
    if all(f"x{at}_address" in earlier for at in arrays):
        return parts + _equalities([f"x{at}_address" for at in arrays])
    by_address = _equalities([_address(values[at]).format(f"x{at}") for at in arrays])
    if len(arrays) < 2 or not all(f"x{at}_flags" in earlier for at in arrays):
        return parts + by_address
    # An address is slow to read, and arrays that own their data, which is flag 4, cannot share one.
    by_identity = _equalities([f"id(x{at})" for at in arrays])
    own_data = " & ".join(f"x{at}_flags" for at in arrays)
    return [*parts, f"({', '.join(by_identity)}) if {own_data} & 4 else ({', '.join(by_address)})"]


def _equalities(expressions: list[str]) -> list[str]:
    if len(expressions) > _MOST_COMPARED:
        return [f"len({{{', '.join(expressions)}}})"]
    # Each is evaluated once, in the first comparison that needs it.
    spellings = [
        itertools.repeat(each)
        if each.isidentifier()
        else itertools.chain([f"(read_{at} := {each})"], itertools.repeat(f"read_{at}"))
        for at, each in enumerate(expressions)
    ]
    return [f"{next(one)} == {next(other)}" for one, other in itertools.combinations(spellings, 2)]


def _address(array: Any) -> str:
    if is_tensor(array):
        return "{0}.data_ptr()"
    # An array's pointer to its data follows the 16 bytes that every object starts with.
    return "peek(id({0}) + 16).value" if layouts_are_known() else "{0}.ctypes.data"


def _array_part(array: Any, name: str, watch: Watch) -> str:
    """For a NumPy array or a tensor."""
    sensitivity = watch.sensitivity
    if is_tensor(array):
        parts = ["{0}.dtype", *["{0}.get_device()"] * sensitivity.heeds_place]
        strides, is_plain = "{0}.stride()", "{0}.is_contiguous()"
    else:
        parts = ["{0}.dtype", "({0}_flags := {0}.flags.num)"]
        strides, is_plain = "{0}.strides", "{0}_flags & 1"  # 1 is C order.
    if name in watch.exact:
        parts += ["{0}.shape", strides]
    elif watch.kinds and (sensitivity.sees_extents or name in watch.bucketed):
        # The kind is negative where an axis has length 1, whose stride only `layout` heeds.
        layout = f"layout({{0}}.shape, {strides})"
        parts.append(f"kind if (kind := {{1}}({{0}}.shape)) > 0 and {is_plain} else (kind, {layout})")
    else:
        parts.append(f"{is_plain} or layout({{0}}.shape, {strides})")
    if sensitivity.alignment > 1:
        parts.append(f"({{0}}_address := {_address(array)}) & {sensitivity.alignment - 1}")
    return ", ".join(parts)


@functools.lru_cache(MOST_ENTRIES)
def _layout(shape: Sequence[int], strides: Sequence[int]) -> Hashable:
    return order_of(shape, strides), full_order_of(shape, strides), packed_step(shape, strides)


def _other_array(alignment: int, value: object) -> Hashable:
    array = array_of(value, "")
    return array and (array.dtype, array.shape, array.strides, array.address % alignment)


def _other_value(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple([item if type(item) in SCALARS else _other_value(item) for item in value])
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value.dtype, value.shape
    if type(value).__name__ in _KNOWN_BY_IDENTITY or isinstance(value, np.generic | enum.Enum):
        return value  # type: ignore[no-any-return]
    raise TypeError  # It may change in place, so such a call is resolved every time.


def _contents(kinds: Mapping[Any, int], value: Any) -> Hashable:
    return tuple(
        [
            kinds[each]
            if type(each) is int
            else (each.dtype, getattr(each, "device", None), kinds[each.shape])
            for each in visible_in(value)
        ]
    )


def _may_hold_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) or any(map(is_tensor, arrays_in(value)))


_marks = iter(range(sys.maxsize))  # Keys that different code has read never match.
_HELPERS: dict[str, Any] = {
    "real_kind": real_kind,
    "fields_kind": fields_kind,
    "layout": _layout,
    "peek": ctypes.c_size_t.from_address,
    "autocast_dtypes": autocast_dtypes,
}
