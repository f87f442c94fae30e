"""Why trials of someone else's kernel could lose data or hang. Such a kernel is left as it was.

Trials run on copies, at moments of our choosing, and in one process for all that share a home. That is safe
only where the arguments hold all that a kernel changes, and where it waits for nobody.
"""

from __future__ import annotations

import ast
import functools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tunewell.backends.triton.accesses import accesses_of
from tunewell.backends.triton.configs import unwrapped
from tunewell.backends.triton.launch import Hooks
from tunewell.core.arrays import base_tensor, is_stateless, is_tensor
from tunewell.toolchain.triton_code import Body, is_jitted, is_part_of_triton

_COLLECTIVES = re.compile(r"(?i)barrier|all_?(reduce|gather|to_all)|reduce_scatter|^broadcast(_object.*)?$")
_DEEPEST_HOOK = 3
_INDIRECT = "it writes through addresses that it computes, so trials could not be kept off the program's data"


class Hazards:
    """Raises `OSError` if the kernel's source cannot be read."""

    def __init__(self, jitted: Any) -> None:
        self._accesses = accesses_of(jitted)
        self._in_source = _INDIRECT if self._accesses.is_indirect else _in_source(jitted)

    def of_launch(self, named: Mapping[str, Any], hooks: Hooks) -> str | None:
        """The first one, as a clause. `named` are the kernel's arguments."""
        found = (self._in_source, self._in_arguments(named), _in_hooks(hooks))
        return next(filter(None, found), None)

    def _in_arguments(self, named: Mapping[str, Any]) -> str | None:
        numbers = {name for name, value in named.items() if isinstance(unwrapped(value), int | float)}
        if any(store and not (store & named.keys()) - numbers for store in self._accesses.stores):
            return _INDIRECT
        for name, value in named.items():
            if name in self._accesses.written and not _can_be_copied(value):
                return f"it writes to {name}, and a {type(value).__name__} cannot be copied for trials"
            if is_jitted(unwrapped(value)) and (found := _in_source(unwrapped(value))):
                return found
        return None


def _can_be_copied(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_be_copied, value))
    return is_tensor(base_tensor(value)) or (is_stateless(value) and not hasattr(value, "data_ptr"))


def _in_source(jitted: Any) -> str | None:
    for node, body in _nodes_in(Body(jitted)):
        if isinstance(node, ast.While) and _waits(node, body):
            return "it waits in a loop for memory to change, which on a copy it never would"
        if isinstance(node, ast.Call) and _reaches_outside(node, body):
            return f"its call of {_name(node)} may act on other devices, where no trial can be undone"
    return None


def _nodes_in(body: Body, root: ast.AST | None = None) -> Iterator[tuple[ast.AST, Body]]:
    """Those under `root`, and in every jitted function that they name."""
    pending, met = [(root or body.tree, body)], set()
    while pending:
        tree, body = pending.pop()
        for node in ast.walk(tree):
            yield node, body
            if is_jitted(callee := body.value_of(node)) and not is_part_of_triton(callee):
                if callee.fn not in met:
                    pending.append(((inner := Body(callee)).tree, inner))
                met.add(callee.fn)


def _waits(loop: ast.While, body: Body) -> bool:
    """Whether its condition reads memory, or its body reads memory in a way that sees others' writes."""
    nodes = [node for node, _ in _nodes_in(body, loop)]
    unused = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    in_test = set(map(id, ast.walk(loop.test)))
    for call in (node for node in nodes if isinstance(node, ast.Call) and id(node) not in unused):
        if (name := _name(call)).startswith("atomic_"):
            if not _takes_a_lock(call):
                return True
        elif name == "load" and (id(call) in in_test or _is_volatile(call)):
            return True
    return False


def _takes_a_lock(call: ast.Call) -> bool:
    """The kernel's own programs hold such a lock in turn, and do so on a copy too."""
    return _name(call) == "atomic_cas" and [getattr(each, "value", None) for each in call.args[1:3]] == [0, 1]


def _is_volatile(call: ast.Call) -> bool:
    return bool(_keyword(call, "volatile")) or _keyword(call, "cache_modifier") in (".cv", ".cg")


def _reaches_outside(call: ast.Call, body: Body) -> bool:
    """Assembly with side effects, an atomic for the whole system, or a device library such as NVSHMEM."""
    callee = body.value_of(call.func)
    is_library = getattr(callee, "__triton_builtin__", False) is True and not is_part_of_triton(callee)
    is_impure = _name(call) in ("inline_asm_elementwise", "extern_elementwise") and not _is_pure(call)
    return is_library or is_impure or any(getattr(each, "value", None) == "sys" for each in _given(call))


def _is_pure(call: ast.Call) -> bool:
    by_position = [getattr(each, "value", None) for each in call.args[4:5]]
    return _keyword(call, "is_pure") is True or by_position == [True]


def _given(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _keyword(call: ast.Call, name: str) -> Any:
    """A literal's value, None if it is not passed, and otherwise its tree."""
    found = next((each.value for each in call.keywords if each.arg == name), None)
    return found.value if isinstance(found, ast.Constant) else found


def _name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _in_hooks(hooks: Hooks) -> str | None:
    """Ranks that share a home search only once, so the one that does would wait for the others for ever."""
    for role, hook in {
        "do_bench": hooks.do_bench,
        "pre_hook": hooks.before,
        "post_hook": hooks.after,
    }.items():
        if found := next(filter(_COLLECTIVES.search, _names_used_by(hook, _DEEPEST_HOOK)), None):
            return f"its {role} uses {found}, which waits for other ranks"
    return None


def _names_used_by(function: Any, depth: int) -> Iterator[str]:
    """Also by the functions that it holds, and by those of its own module that it names."""
    if isinstance(function, functools.partial):
        function = function.func
    if callable(function) and not isinstance(function, types.FunctionType | types.MethodType):
        function = type(function).__call__
    if not depth or not hasattr(function, "__code__") or is_part_of_triton(function):
        return
    codes, names = [function.__code__], []
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        names += [*code.co_names, *code.co_freevars]
    yield from names
    held = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    named = [function.__globals__.get(name) for name in names]
    for each in [*held, *(each for each in named if getattr(each, "__module__", 0) == function.__module__)]:
        yield from _names_used_by(each, depth - 1)
