"""Holds a call's data to what the source declares: the extents of arrays, and the layout of structs."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tunewell.backends.native.prototype import Argument, type_holding
from tunewell.core.arrays import HostArray
from tunewell.core.call import Call
from tunewell.core.errors import ArgumentError, Error
from tunewell.core.expressions import Expression

_PLACE = "<the layout of {}>"  # Where the compiler says that an argument's assertions are.
_OPERATORS = frozenset({*"+-*/%(),", "<<", ">>", "**", "min", "max"})
# The larger or the smaller of two, as MAX and MIN expand.
_CHOICE = r"(?:^|(?<=\())(?P<a>[^?:]+?)(?P<sign>[<>])=?(?P<b>[^?:]+?)\?(?P=a):(?P=b)(?=\)|$)"
_CAST = r"\(\s*(?:(?:unsigned|signed|long|short|int|\w+_t)\s*)+\)"


def extent_of(text: str, integers: Collection[str], defines: Sequence[str]) -> Expression | None:
    """An extent in C as a Python expression of these arguments. None if it needs anything else."""
    macros = dict(each.partition("=")[::2] for each in defines)
    text = re.sub(r"\w+", lambda word: macros.get(word[0], word[0]), text)
    text = re.sub(r"\b(\d+)[uUlL]+\b", r"\1", re.sub(_CAST, "", text))
    text = re.sub(_CHOICE, _min_or_max, re.sub(r"(?<=\W) | (?=\W)", "", text).strip())
    words = re.findall(r"\w+|<<|>>|\*\*|\S", text)
    names = [word for word in words if word not in _OPERATORS and not word.isdecimal()]
    if not words or any(name not in integers or keyword.iskeyword(name) for name in names):
        return None
    return _expression(" ".join("//" if word == "/" else word for word in words))


def _min_or_max(choice: re.Match[str]) -> str:
    return f"{'max' if choice['sign'] == '>' else 'min'}({choice['a']},{choice['b']})"


@functools.lru_cache(1024)
def _expression(text: str) -> Expression | None:
    try:
        extent = Expression(text, "extent")
        # C's grammar is not Python's: `n(1)` and `n, m` parse, but give no length.
        trial = dict.fromkeys(extent.names - {"min", "max"}, 3)
        return extent if type(extent({**trial, "__builtins__": {"min": min, "max": max}})) is int else None
    except Error as error:
        return Expression(text, "extent") if isinstance(error.__cause__, ZeroDivisionError) else None


def assertions(arguments: Sequence[Argument], call: Call, texts: Sequence[str], is_cpp: bool) -> str:
    """Lines that compile only if the call's dtypes are laid out as the compiler lays out the source's types.

    They are for structs, and for rows of an open type, whose pointers the compiler cannot compare.
    """
    lines = []
    for each in arguments:
        if each.is_record:
            dtype = call.named[each.name].dtype
            facts = [*_of_record(each, dtype, _members(each, dtype, texts))]
        elif not each.is_opaque or each.type or not (array := call.arrays.get(each.name)):
            continue
        elif isinstance(array, HostArray) and array.view.dtype.names:
            facts = [*_of_structs(each, array.view.dtype, "\n".join(texts))]
        elif each.extents and _is_plain(array.dtype):
            facts = [*_of_number(f"*({each.alias} *)0", np.dtype(array.dtype), "an element")]
        else:
            continue
        word = "static_assert" if is_cpp else "_Static_assert"
        lines.append(f'#line 1 "{_PLACE.format(each.name)}"')
        lines += [f'{word}({condition}, "{claim}");' for condition, claim in facts]
    return "".join(f"\n{line}\n" for line in lines)


def blame_layout(kernel: str, arguments: Sequence[Argument], call: Call, complaint: str) -> None:
    """Raises `ArgumentError` if the compiler's first complaint is about one of the `assertions`."""
    for each in arguments:
        if _PLACE.format(each.name) in complaint.partition("\n")[0]:
            dtype = call.named[each.name].dtype if each.is_record else call.arrays[each.name].dtype
            remedy = (
                "List the same members, with np.dtype([...], align=True)."
                if each.is_record or not _is_plain(dtype)
                else "Convert it."
            )
            raise ArgumentError(
                f"The argument {each.name} of {kernel} has the dtype {dtype}, which does not fit "
                f"`{each.alias}`. {remedy} The compiler says:\n{complaint}"
            ) from None


def _is_plain(dtype: str) -> bool:
    return dtype != "bfloat16" and type_holding(dtype) is not None


def _of_record(argument: Argument, dtype: np.dtype[Any], members: Sequence[str]) -> Iterator[tuple[str, str]]:
    kind = argument.alias
    yield _of_size(argument, dtype)
    for path, field, offset in _fields(argument, dtype, members, "", 0):
        yield f"__builtin_offsetof({kind}, {path}) == {offset}", f"the dtype has {path} at byte {offset}"
        member = f"(({kind} *)0)->{path}"
        if field.shape:
            yield f"sizeof({member}) == {field.itemsize}", f"the dtype gives {path} {field.itemsize} bytes"
        else:
            yield from _of_number(member, field, path)


def _of_structs(argument: Argument, dtype: np.dtype[Any], code: str) -> Iterator[tuple[str, str]]:
    """Of an array's elements. Where a dtype groups the members in its own way, only its size counts."""
    name, fields = _tag(argument), dtype.names or ()
    members = _declared_members(argument, code, r"\*")
    if len(members) == len(fields) and all(dtype[each].base.kind in "iufc" for each in fields):
        yield from _of_record(argument, dtype, fields if {*fields} == {*members} else members)
    elif name and re.search(
        rf"\bstruct\s{name}\s?\{{|\}}\s?{name}\s?[;,]", code
    ):  # Else it may have no size.
        yield _of_size(argument, dtype)


def _of_size(argument: Argument, dtype: np.dtype[Any]) -> tuple[str, str]:
    return f"sizeof({argument.alias}) == {dtype.itemsize}", f"the dtype has {dtype.itemsize} bytes"


def _of_number(value: str, dtype: np.dtype[Any], name: str) -> Iterator[tuple[str, str]]:
    claim = f"the dtype makes {name} {'a struct' if dtype.names else dtype.name}"
    yield f"sizeof({value}) == {dtype.itemsize}", claim
    if dtype.kind in "iub" or dtype.name in ("float32", "float64"):
        # The types of these two results tell a real from an integer in every dialect. A pointer has neither.
        is_real = f"(sizeof({value} * 1.0f) == 8 || sizeof({value} + 0L) < 8)"
        yield f"{is_real} == {int(dtype.kind == 'f')}", claim


def _fields(
    argument: Argument, dtype: np.dtype[Any], members: Sequence[str], prefix: str, start: int
) -> Iterator[tuple[str, np.dtype[Any], int]]:
    """The path, dtype and offset of each field, of the first element of each array, and of their fields."""
    assert dtype.names is not None and dtype.fields is not None
    for name, member in zip(dtype.names, members, strict=True):
        field, offset = dtype.fields[name][:2]
        element, path = field.base, prefix + member
        if not re.fullmatch(r"[A-Za-z_]\w*", member, re.ASCII) or element.hasobject or not element.isnative:
            raise ArgumentError(
                f"The field {name!r} of {argument.name} cannot be a member of a C struct. Give it the "
                "member's name, and a dtype of plain numbers in this machine's byte order."
            )
        yield path, field, start + offset
        if field.shape:
            yield (path := path + "[0]" * len(field.shape)), element, start + offset
        if element.names:
            yield from _fields(argument, element, element.names, f"{path}.", start + offset)


def _members(argument: Argument, dtype: np.dtype[Any], texts: Sequence[str]) -> Sequence[str]:
    """The struct's member for each field. Fields go by name, or by position if no name is a member's."""
    fields, members = dtype.names or (), _declared_members(argument, "\n".join(texts))
    if len(members) > len(fields):  # The assertions would miss a member that lies in the dtype's padding.
        raise ArgumentError(
            f"{argument.name} has the fields {', '.join(fields)}, but `{argument.alias}` has the members "
            f"{', '.join(members)}. List them all, with np.dtype([...], align=True)."
        )
    return members if len(members) == len(fields) and {*members}.isdisjoint(fields) else fields


def _declared_members(argument: Argument, code: str, barred: str = "") -> list[str]:
    """Empty unless the struct has one plain definition, with none of the `barred` characters."""
    name, body = _tag(argument), rf"\s?\{{([^{{}}()#:{barred}]*)\}}"
    found = re.findall(rf"\bstruct\s{name}{body}|\btypedef struct\s?\w*{body}\s?{name};", code)
    bodies = list({"".join(each) for each in found})
    if not name or len(bodies) != 1 or re.search(r"static|using|typedef|<", bodies[0]):
        return []
    return re.findall(r"(\w+)\s?[,;]", re.sub(r"\[[^\]]*\]|=[^,;]*", "", bodies[0]))


def _tag(argument: Argument) -> str:
    """The last word of its type, as a pattern."""
    return re.escape(argument.alias.rpartition(" ")[2].rpartition("::")[2])
