"""Which arguments a kernel writes and reads, found by following its pointers through its source.

Each variable holds the set of arguments that it may point into, or may have been loaded from. Where a call
cannot be followed, all that goes into it counts as written: a needless copy costs time, and a missing one
would spoil the caller's data.
"""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from tunewell.toolchain.triton_code import UNKNOWN, Body, is_jitted, is_part_of_triton

_Targets = frozenset[str]
_Scope = dict[str, _Targets]

_NOTHING: _Targets = frozenset()
_LOADED = "*"  # Before a name, it stands for a value in that argument.
_FORGED = "<an address made from a number>"  # What that number came from may follow, after spaces.
_FACTS = ("dtype", "type", "shape", "numel", "strides", "block_shape")  # These point nowhere.
_PURE_METHODS = (
    "to",
    "cast",
    "advance",
    "reshape",
    "view",
    "broadcast_to",
    "expand_dims",
    "permute",
    "trans",
)
_OPAQUE = ("inline_asm_elementwise", "extern_elementwise", "map_elementwise")
_GLUON_WRITES = ("store", "atomic", "scatter", "to_global", "warp_specialize", "asm")
_POINTER_KEYWORDS = ("pointer", "desc", "ptr")


class Accesses(NamedTuple):
    written: _Targets
    read: _Targets
    accumulated: _Targets  # written by atomics
    indices: _Targets  # Their values go into addresses.
    is_indirect: bool  # Whether it may write through an address that is no argument.
    stores: frozenset[_Targets] = frozenset()  # For each store, all that goes into its address.
    # For each such address that it both reads and writes, the arguments that went into it as they are.
    forged_updates: frozenset[_Targets] = frozenset()


def accesses_of(jitted: Any) -> Accesses:
    names = frozenset(jitted.arg_names)
    walk = _Walk()
    try:
        walk.call(jitted, [], {name: frozenset([name]) for name in names})
    except (OSError, RecursionError):
        return Accesses(names, names, _NOTHING, _NOTHING, False)
    indices = frozenset(name for name in names if _LOADED + name in walk.addresses)
    roles = names & walk.written, names & walk.read, names & walk.accumulated
    both = (each for each in walk.written & walk.read if each.startswith(f"{_FORGED} "))
    updates = frozenset(names & set(each.removeprefix(_FORGED).split()) for each in both)
    return Accesses(*roles, indices, _FORGED in walk.written, frozenset(walk.stores), updates)


class _Walk:
    def __init__(self) -> None:
        self.written: set[str] = set()
        self.read: set[str] = set()
        self.accumulated: set[str] = set()
        self.addresses: set[str] = set()
        self.stores: set[_Targets] = set()
        self._bodies: dict[object, Body] = {}
        self._returned: dict[object, _Targets] = {}

    def call(self, jitted: Any, args: list[_Targets], kwargs: _Scope) -> _Targets:
        name = jitted.fn, tuple(args), frozenset(kwargs.items())
        if name not in self._returned:
            self._returned[name] = _NOTHING.union(*args, *kwargs.values())  # What a recursive call finds.
            body = self._bodies.get(jitted.fn) or self._bodies.setdefault(jitted.fn, Body(jitted))
            signature = body.tree.args
            names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
            scope = dict(zip(names, args, strict=False)) | kwargs
            if signature.vararg:
                scope[signature.vararg.arg] = scope.get(signature.vararg.arg, _NOTHING).union(
                    *args[len(names) :]
                )
            frame = _Frame(self, body)
            frame.block(body.tree.body, scope)
            self._returned[name] = frame.returned
        return self._returned[name]


class _Frame:
    def __init__(self, walk: _Walk, body: Body) -> None:
        self._walk, self._body = walk, body
        self.returned = _NOTHING

    def block(self, statements: list[ast.stmt], scope: _Scope) -> None:
        for statement in statements:
            self._statement(statement, scope)

    def _statement(self, node: ast.stmt, scope: _Scope) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value, scope)
        elif isinstance(node, ast.AnnAssign) and node.value:
            self._assign(node.target, node.value, scope)
        elif isinstance(node, ast.AugAssign):
            _bind(node.target, self._targets(node.target, scope) | self._targets(node.value, scope), scope)
        elif isinstance(node, ast.Return):
            self.returned |= self._targets(node, scope)
        elif isinstance(node, ast.If):
            self._targets(node.test, scope)
            other = dict(scope)
            self.block(node.body, scope)
            self.block(node.orelse, other)
            _join(scope, other)
        elif isinstance(node, ast.For | ast.While):
            before = None
            while before != scope:  # A pointer may reach a store only on a later turn.
                before = dict(scope)
                if isinstance(node, ast.For):
                    _bind(node.target, self._targets(node.iter, scope), scope)
                else:
                    self._targets(node.test, scope)
                self.block(node.body, scope)
                _join(scope, before)
        elif isinstance(node, ast.With):
            self.block(node.body, scope)
        else:
            self._targets(node, scope)

    def _assign(self, target: ast.expr, value: ast.expr, scope: _Scope) -> None:
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            for each, targets in zip(
                target.elts, [self._targets(item, scope) for item in value.elts], strict=True
            ):
                _bind(each, targets, scope)
        else:
            _bind(target, self._targets(value, scope), scope)

    def _targets(self, node: ast.AST, scope: _Scope) -> _Targets:
        if isinstance(node, ast.Name):
            return scope.get(node.id, _NOTHING)
        if isinstance(node, ast.Call):
            return self._call(node, scope)
        for loop in getattr(node, "generators", ()):
            _bind(loop.target, self._targets(loop.iter, scope), scope)
        inside = _NOTHING.union(*(self._targets(child, scope) for child in ast.iter_child_nodes(node)))
        is_fact = isinstance(node, ast.Compare) or (isinstance(node, ast.Attribute) and node.attr in _FACTS)
        return _NOTHING if is_fact else inside

    def _call(self, node: ast.Call, scope: _Scope) -> _Targets:
        walk, callee = self._walk, self._body.value_of(node.func)
        args = [self._targets(each, scope) for each in node.args]
        kwargs = {each.arg or "": self._targets(each.value, scope) for each in node.keywords}
        if is_method := callee is UNKNOWN and isinstance(node.func, ast.Attribute):
            args.insert(0, self._targets(node.func.value, scope))
        everything = _NOTHING.union(*args, *kwargs.values())
        is_spread = "" in kwargs or any(isinstance(each, ast.Starred) for each in node.args)
        if is_jitted(callee) and not is_part_of_triton(callee) and not is_spread:
            return walk.call(callee, args, kwargs)
        spelt = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        name = spelt if is_method else getattr(callee, "__name__", spelt)
        if name == "<lambda>":  # The interpreter has replaced it.
            name = spelt or getattr(node.func, "id", "")
        is_tritons = callee is not UNKNOWN and is_part_of_triton(callee)
        if is_tritons and "gluon" in str(getattr(callee, "__module__", "")):
            walk.read |= everything
            walk.written |= everything if any(map(name.__contains__, _GLUON_WRITES)) else _NOTHING
            return _NOTHING if name == "load" else everything
        if is_tritons or is_method:
            pointer = (
                args[0] if args else _NOTHING.union(*(kwargs.get(each, ()) for each in _POINTER_KEYWORDS))
            )
            if name.startswith(("store", "atomic_", "scatter")):
                walk.written |= pointer
                walk.stores.add(pointer)
                walk.addresses |= pointer
                if name.startswith("atomic_"):
                    walk.read |= pointer
                    walk.accumulated |= pointer
                return _NOTHING
            if name.startswith("load") or (name == "gather" and is_method):
                walk.read |= pointer
                walk.addresses |= pointer
                return frozenset(_LOADED + each for each in _pointers(pointer))
            # `x.dtype` is a pointer's type, where `x.dtype.element_ty` is a number's.
            is_cast = (
                name in ("to", "cast")
                and not _pointers(pointer)
                and _is_type_of_argument(node.args[-1:], scope)
            )
            if name == "pointer_type":
                return frozenset([_FORGED])
            if is_cast or (name in ("to", "cast") and _FORGED in everything - pointer):
                origin = " ".join(sorted(each for each in pointer if _FORGED not in each))
                return (_NOTHING if is_cast else everything) | {_FORGED, f"{_FORGED} {origin}"}
            if name in _PURE_METHODS or (is_tritons and name not in _OPAQUE):
                return everything
        elif getattr(callee, "__module__", None) in ("builtins", "math"):
            return everything
        walk.written |= everything
        walk.read |= everything
        return everything


def _pointers(targets: _Targets) -> _Targets:
    return frozenset(each for each in targets if not each.startswith(_LOADED))


def _is_type_of_argument(nodes: list[ast.expr], scope: _Scope) -> bool:
    return any(
        isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and _pointers(scope.get(node.value.id, _NOTHING))
        for node in nodes
    )


def _bind(target: ast.expr, targets: _Targets, scope: _Scope) -> None:
    for node in ast.walk(target):
        if isinstance(node, ast.Name):  # Setting a field or an item adds to what its owner holds.
            scope[node.id] = targets | (
                _NOTHING if isinstance(node.ctx, ast.Store) else scope.get(node.id, _NOTHING)
            )


def _join(scope: _Scope, other: _Scope) -> None:
    for name, targets in other.items():
        scope[name] = scope.get(name, _NOTHING) | targets
