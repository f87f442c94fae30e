"""A Fortran procedure's interface, read from gfortran's dump of its parse tree.

Only the compiler can tell it: a kind may come from a compiled module, and a type may be implicit.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from tunewell.backends.native.prototype import (
    BOOL,
    MOST_ARGUMENTS,
    VOID,
    Argument,
    CType,
    NotFound,
    Prototype,
    type_holding,
)
from tunewell.core.errors import Error, did_you_mean

DUMP = "-fdump-fortran-original"

_DTYPES = {"INTEGER": "int", "LOGICAL": "int", "REAL": "float", "COMPLEX": "complex"}
_TERM = r"([^\s()\[\]]+)"
# Each turns one of the dump's prefix forms into C. Braces stand for parentheses until all are done.
_REWRITES = (
    (rf"\(([-+*/]) {_TERM} {_TERM}\)", r"{\2\1\3}"),
    (rf"\(\*\* {_TERM} {_TERM}\)", r"{{\1}**\2}"),
    (rf"\((?:parens|U\+) {_TERM}\)", r"\1"),
    (rf"\(U- {_TERM}\)", r"{-\1}"),
    (rf"__convert_i\d_i\d\[\[\(\({_TERM}\)\)\]\]", r"\1"),
    (rf"__(max|min)_i\d\[\[\(\({_TERM}\) \({_TERM}\)\)\]\]", r"\1{\2,\3}"),
    (rf"__mod_i\d\[\[\(\({_TERM}\) \({_TERM}\)\)\]\]", r"{\1%\2}"),
)


class Dummy(NamedTuple):
    argument: Argument  # As a caller in Python sees it.
    is_by_value: bool
    base: str  # Its type without the kind, as the dump has it, such as `REAL`.


class Procedure(NamedTuple):
    symbol: str  # What the linker knows it by.
    is_bind_c: bool
    dummies: list[Dummy]
    result: Argument
    structs: str  # The derived types that it takes as scalars, in C.

    @property
    def prototype(self) -> Prototype:
        arguments = tuple(each.argument for each in self.dummies)
        return Prototype(arguments, self.result, (_spelling(self.result), *map(_declaration, arguments)))


class _Scope(NamedTuple):
    name: str
    host: _Scope | None
    symbols: dict[str, str]  # What the dump says of each.
    code: str
    everyone: list[_Scope]  # All the scopes of the dump.

    def find(self, name: str) -> str:
        return self.symbols.get(name) or (self.host.find(name) if self.host else "")

    @property
    def dummies(self) -> list[str]:
        return _field(r"Formal arglist:(.*)", self.find(self.name)).split()


def read_procedure(dump: str, entry: str, underscore: str = "_") -> Procedure:
    """`entry` is its name, its binding label, or `module::name`. `underscore` ends an external symbol."""
    module, _, name = entry.rpartition("::")
    callable_ones = [each for each in _scopes(dump) if _is_callable(each)]
    found = [
        each
        for each in callable_ones
        if each.name == name.lower() or _field(r"binding_label: '(\w+)'", each.find(each.name)) == name
        if not module or (each.host and each.host.name == module.lower())
    ]
    if not found:
        raise NotFound(
            f"The source has no subroutine or function {entry!r}. Name it with `entry=`. "
            f"{did_you_mean(name.lower(), [each.name for each in callable_ones])}"
        )
    if len(found) > 1:
        choices = " or ".join(f'entry="{each.host.name}::{each.name}"' for each in found if each.host)
        raise Error(f"The source has several procedures called {name!r}. Say which is meant, with {choices}.")
    return _procedure(found[0], underscore)


def is_never_set(dump: str, name: str) -> bool:
    """Whether the source reads `name` as a local variable that nothing declares, sets or passes on."""
    return any(
        _attributes(scope.symbols.get(name, "")) == {"VARIABLE", "IMPLICIT-TYPE"}
        and not re.search(
            rf"(?m)^\s*(?:\d+\s+)?(?:(?:ASSIGN|DO|TRANSFER) |CALL .*){scope.name}:{name}\b", dump
        )
        for scope in _scopes(dump)
    )


def _scopes(dump: str) -> list[_Scope]:
    scopes: list[_Scope] = []
    around: dict[int, _Scope] = {}  # The latest at each depth.
    for text in re.split(r"(?m)^ *Namespace:.*\n", dump)[1:]:
        if head := re.match(r"( *)procedure name = (\S+)", text):
            table, _, code = text.partition(f"\n{head[1]}  code:")
            entries = re.split(rf"(?m)^{head[1]}  symtree: ", table)[1:]
            # A derived type is listed with a capital, beside its constructor.
            symbols = {_field(r"'(.*?)'", each): each for each in entries if "from namespace" not in each}
            depth = len(head[1])
            around[depth] = _Scope(head[2], around.get(depth - 2), symbols, code, scopes)
            scopes.append(around[depth])
    return scopes


def _is_callable(scope: _Scope) -> bool:
    attributes = _attributes(scope.find(scope.name))
    return bool({"SUBROUTINE", "FUNCTION"} & attributes) and "INTERNAL-PROC" not in attributes


def _field(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""


def _attributes(symbol: str) -> set[str]:
    return set(_field(r"attributes: \((.*)\)", symbol).split())


def _procedure(scope: _Scope, underscore: str) -> Procedure:
    own, name = scope.find(scope.name), scope.name
    names, is_bind_c = scope.dummies, "BIND(C)" in _attributes(own)
    if len(names) > MOST_ARGUMENTS:
        raise Error(
            f"{name} has {len(names)} arguments, and the most is {MOST_ARGUMENTS}. Pass some in an array."
        )
    result = Argument("return", VOID, "")
    if "FUNCTION" in _attributes(own):
        symbol = scope.find(_field(r"result: (\w+)", own) or name)
        if not (kind := _type_in(symbol)) or {"DIMENSION", "POINTER", "ALLOCATABLE"} & _attributes(symbol):
            raise Error(f"What {name} returns cannot be used: it must be a number. {_remedy(name)}")
        result = result._replace(type=kind)
    dummies = [_dummy(scope, each, is_bind_c) for each in names]
    records = dict.fromkeys(each.argument.alias for each in dummies if each.argument.is_record)
    structs = "".join(_struct(scope, each.split()[1]) for each in records)
    mangled = f"__{scope.host.name.partition('.')[0]}_MOD_{name}" if scope.host else name + underscore
    return Procedure(_field(r"binding_label: '(\w+)'", own) or mangled, is_bind_c, dummies, result, structs)


def _remedy(name: str) -> str:
    return f"Wrap {name} in a subroutine that takes numbers and arrays, and name that with `entry=`."


def _type_in(symbol: str) -> CType | None:
    base, kind = re.findall(r"\((\w+) ?(\w*)", symbol.partition("type spec")[2] or symbol)[0]
    if (base, kind) == ("LOGICAL", "1"):
        return BOOL
    if base not in _DTYPES or int(kind) > 8:
        return None
    return type_holding(f"{_DTYPES[base]}{int(kind) * (16 if base == 'COMPLEX' else 8)}")


def _is_set(scope: _Scope, name: str, seen: set[tuple[str, str]]) -> bool:
    """Whether a scalar is an output: by its intent, or because this or a called subroutine assigns to it."""
    attributes, variable = _attributes(scope.symbols.get(name, "")), f"{scope.name}:{name}"
    if {"VALUE", "DUMMY(IN)"} & attributes or (scope.name, name) in seen:
        return False
    seen.add((scope.name, name))
    if {"DUMMY(OUT)", "DUMMY(INOUT)"} & attributes or re.search(
        rf"ASSIGN {re.escape(variable)}[ %]", scope.code
    ):
        return True
    return any(
        _is_set(callee, dummy, seen)
        for called, actuals in re.findall(r"(?m)\bCALL (\w+) \((.*)\)$", scope.code)
        for callee in scope.everyone
        if callee.name == called
        for dummy, actual in zip(callee.dummies, _groups(actuals), strict=False)
        if actual == variable
    )


def _groups(text: str) -> list[str]:
    """What each outermost pair of parentheses holds."""
    groups, depth, start = [], 0, 0
    for at, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if letter == "(" and depth == 1:
            start = at + 1
        elif letter == ")" and depth == 0:
            groups.append(text[start:at])
    return groups


def _dummy(scope: _Scope, name: str, is_bind_c: bool) -> Dummy:
    symbol = scope.symbols.get(name, "type spec : (UNKNOWN 0)")
    attributes, kind = _attributes(symbol), _type_in(symbol)
    base, detail = re.findall(r"type spec : \((\w+) ?(\w*)", symbol)[0]
    rank, form, bounds = re.findall(r"Array spec:\((-?\d+) \[0\] +AS_(\w+) (.*)\)|$", symbol)[0]
    is_by_value, is_read_only = "VALUE" in attributes, bool({"VALUE", "DUMMY(IN)"} & attributes)
    is_output = not is_read_only and (bool(rank) or _is_set(scope, name, set()))
    argument = Argument(
        name, kind, "", bool(rank) or is_output, is_output, is_required="OPTIONAL" not in attributes
    )
    if base == "CHARACTER" and is_bind_c and rank:
        argument = argument._replace(type=CType("char", "int8"))
    elif detail == "c_ptr" and is_by_value:
        argument = Argument(name, None, "", is_array=True, is_output=True, is_opaque=True)
    elif (
        base == "DERIVED" and "BIND(C)" in _attributes(scope.find(detail.capitalize())) and detail[:2] != "c_"
    ):
        is_array = argument.is_array
        argument = argument._replace(alias=f"struct {detail}", is_opaque=is_array, is_record=not is_array)
    if base == "UNKNOWN" and "PROCEDURE" not in attributes:
        raise NotFound(f"The type of the argument {name} of {scope.name} is not known.")
    if (
        not (argument.type or argument.is_opaque or argument.is_record)
        or {"POINTER", "ALLOCATABLE", "PROCEDURE", "CODIMENSION"} & attributes
        or (is_by_value and "OPTIONAL" in attributes)
        or form not in ("", "EXPLICIT", "ASSUMED_SIZE", "ASSUMED_SHAPE" if kind else "")
    ):
        raise Error(
            f"The argument {name} of {scope.name} cannot be passed. Arguments must be numbers, bind(c) types "
            f"or arrays of those, and neither pointers nor allocatable. {_remedy(scope.name)}"
        )
    if form == "ASSUMED_SHAPE":
        argument = argument._replace(rank=int(rank))
    elif argument.is_array and not argument.is_opaque:
        argument = argument._replace(extents=_extents(bounds, int(rank), scope.name) if rank else ("1",))
    return Dummy(argument, is_by_value, base)


def _extents(bounds: str, rank: int, scope: str) -> tuple[str, ...]:
    """From the lower and upper bound of each axis. The last axis is the slowest, so it comes first."""
    text = re.sub(r"\b(\d+)_\d+", r"\1", bounds).replace(f"{scope}:", "").replace("()", "?")
    for _ in bounds:  # No expression is nested more deeply than it is long.
        before = text
        for pattern, replacement in _REWRITES:
            text = re.sub(pattern, replacement, text)
        if text == before:
            break
    if len(terms := text.replace("{", "(").replace("}", ")").split()) != 2 * rank or "[" in text:
        return ("",) * rank
    pairs = list(zip(terms[::2], terms[1::2], strict=True))[::-1]
    return tuple("" if high == "?" else high if low == "1" else f"{high}-({low})+1" for low, high in pairs)


def _struct(scope: _Scope, name: str) -> str:
    """A bind(c) type is laid out as the same struct is in C."""
    inner, members = "", ""
    for member, spec in re.findall(r"(?m)^\s+\((\w+) (\(.*)", scope.find(name.capitalize())):
        if kind := _type_in(spec):
            spelling = kind.spelling
        elif (derived := _field(r"^\(DERIVED (\w+)", spec)) and derived[:2] != "c_":
            inner, spelling = inner + _struct(scope, derived), f"struct {derived}"
        else:
            raise Error(
                f"The type {name} cannot be passed, since {member} is no number. {_remedy(scope.name)}"
            )
        rank, bounds = re.findall(r"\((\d+) \[0\] +AS_EXPLICIT ([^)]*)\)|$", spec)[0]
        members += f"{spelling} {member}{''.join(f'[{e}]' for e in _extents(bounds, int(rank or 0), name))};"
    return f"{inner}#ifndef TUNEWELL_{name}\n#define TUNEWELL_{name}\nstruct {name}{{{members}}};\n#endif\n"


def _spelling(argument: Argument) -> str:
    if not (kind := argument.type):
        return argument.alias if argument.is_record else "void"
    return "bool" if kind == BOOL else f"{kind.dtype}_t" if kind.spelling[:2] == "__" else kind.spelling


def _declaration(argument: Argument) -> str:
    if not argument.is_array:
        return f"{_spelling(argument)} {argument.name}"
    name = argument.name + "[:]" * argument.rank if argument.rank else f"*{argument.name}"
    return f"{'' if argument.is_output else 'const '}{_spelling(argument)} {name}"
